"""The logits processor, on vLLM's parameter and context objects. The gateway's tests run it in a server."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm import SamplingParams
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext

from kvrelay_vllm.forced_prefix import ForcedPrefixProcessor

SLOT_COUNT, VOCAB_SIZE = 4, 10


def build_params(seed, prefixes_by_seed):
    extra_args = {f"kvrelay_forced_prefix:{key}": prefix for key, prefix in prefixes_by_seed.items()}
    return SamplingParams(seed=seed, extra_args=extra_args or None)


class FakeRunner:
    """Calls a processor as vLLM's model runner does."""

    def __init__(self, device="cpu", speculative_config=None):
        self.device = torch.device(device)
        self.prompt_lengths = np.zeros(SLOT_COUNT, dtype=np.int32)
        states = SimpleNamespace(
            device=self.device,
            vocab_size=VOCAB_SIZE,
            max_num_reqs=SLOT_COUNT,
            prompt_len=SimpleNamespace(np=self.prompt_lengths),
        )
        self.processor = ForcedPrefixProcessor(SimpleNamespace(speculative_config=speculative_config), states)

    def add_request(self, slot, prompt_length, params):
        self.prompt_lengths[slot] = prompt_length
        is_forced = self.processor.add_request(slot, params)
        self.processor.apply_staged_writes()
        return is_forced

    def apply(self, logits, rows):
        """Each row is a slot and the position of the token that it samples."""
        lengths = dict(rows)  # of each slot's last row
        slots, positions = torch.tensor(rows, dtype=torch.int32).to(self.device).unbind(1)
        context = LogitsContext(
            expanded_idx_mapping=slots,
            idx_mapping=None,
            idx_mapping_np=np.array(list(lengths)),
            expanded_local_pos=None,
            input_ids=None,
            pos=positions.long() - 1,
            seq_lens_upper_bound_np=np.array(list(lengths.values())),
        )
        return self.processor.apply(logits, context)

    def get_forced_tokens(self, *rows):
        """Returns each row's only possible token, or None if its logits are unchanged."""
        logits = torch.randn(len(rows), VOCAB_SIZE)
        results = self.apply(logits.clone(), rows)
        return [
            None if torch.equal(result, original) else result.isfinite().nonzero().item()
            for original, result in zip(logits, results, strict=True)
        ]


def test_each_choice_gets_its_prefix_at_its_positions():
    runner, prefixes = FakeRunner(), {7: [3, 4], 8: [5], 10: [6]}
    actual = [runner.add_request(slot, 20, build_params(7 + slot, prefixes)) for slot in range(3)]
    assert actual == [True, True, False]
    assert runner.get_forced_tokens((2, 20), (1, 20), (0, 20)) == [None, 5, 3]
    assert runner.get_forced_tokens((0, 21), (1, 21)) == [4, None]
    assert runner.get_forced_tokens((0, 22), (1, 22)) == [None, None]
    assert runner.get_forced_tokens((0, 19), (1, 20)) == [None, 5]  # slot 0 is in a chunked prefill


def test_preempted_request_continues_in_another_slot_and_leaves_no_state():
    runner, params = FakeRunner(), build_params(7, {7: [3, 4, 5]})
    runner.add_request(0, 20, params)
    runner.add_request(1, 5, build_params(1, {1: [8, 9]}))
    runner.add_request(0, 21, build_params(7, {}))
    runner.add_request(3, 20, params)
    assert runner.get_forced_tokens((0, 21), (1, 6), (3, 22)) == [None, 9, 5]


def test_draft_rows_are_forced_by_their_own_positions():
    runner = FakeRunner(speculative_config=object())
    runner.add_request(0, 20, build_params(7, {7: [3, 4, 5]}))
    assert runner.get_forced_tokens((0, 21), (0, 22), (0, 23), (0, 24)) == [4, 5, None, None]


def test_masked_token_leaves_a_finite_logit():
    runner = FakeRunner()
    runner.add_request(0, 20, build_params(7, {7: [3]}))
    assert runner.apply(torch.full((1, VOCAB_SIZE), -torch.inf), [(0, 20)]).softmax(1)[0, 3] == 1


@pytest.mark.parametrize("prefix", [[VOCAB_SIZE], [2**63], [-1], [1.0], [True], ["1"], "1", 1])
def test_invalid_prefix_is_rejected_and_never_reaches_the_device(prefix, monkeypatch):
    monkeypatch.setattr(ForcedPrefixProcessor, "frontend_vocab_size", VOCAB_SIZE)
    runner, params = FakeRunner(), build_params(7, {7: prefix})
    with pytest.raises(ValueError, match="kvrelay_forced_prefix:7 must be a list of token ids from 0 to 9"):
        ForcedPrefixProcessor.validate_params(params)
    assert not runner.add_request(0, 20, params)
    assert runner.get_forced_tokens((0, 20)) == [None]


def test_step_reads_no_device_value():
    """A tensor on the meta device has no values, so whatever would synchronize a GPU raises an error."""
    runner = FakeRunner("meta")
    runner.add_request(0, 20, build_params(7, {7: [3]}))
    logits = torch.empty(2, VOCAB_SIZE, device="meta")
    assert runner.apply(logits, [(0, 20), (1, 3)]) is logits
