"""A logits processor that forces a request's first output tokens.

After a failover the gateway sends the original request again, with the tokens that the client already has.
vLLM generates them one by one, which rebuilds its penalty, grammar and parser state, and then samples.

The token ids are the `vllm_xargs` member `kvrelay_forced_prefix:SEED`, which applies to the sequence with
that seed. The choices of one request share their `vllm_xargs`, and choice i has the request's seed plus i.
"""

import os
from typing import Any, ClassVar

import numpy as np
import torch
import vllm

from .vllm_version import check_vllm_version

# In another version of vLLM, the imports below can fail with an error that does not name the cause.
check_vllm_version(vllm.__version__, os.environ)

from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

_PARAMETER_PREFIX = "kvrelay_forced_prefix:"
_NO_TOKENS = np.zeros(0, dtype=np.int64)


class ForcedPrefixProcessor(LogitsProcessor):
    """Forces by absolute position, so it needs no update for a step, a draft token or a preemption."""

    # vLLM gives validate_params no model configuration, so ReportMiddleware sets this in the API server.
    frontend_vocab_size: ClassVar[int] = 2**31

    def __init__(self, vllm_config: Any, req_states: Any):
        self._device, self._vocab_size = req_states.device, req_states.vocab_size
        self._prompt_lengths = req_states.prompt_len.np
        self._has_exact_lengths = vllm_config.speculative_config is None
        # By request slot: the token ids, and the position after the last of them, or 0 if there are none.
        self._prefixes = [_NO_TOKENS] * req_states.max_num_reqs
        self._end_positions = np.zeros(req_states.max_num_reqs, dtype=np.int64)
        self._are_tensors_stale = False
        # The concatenated prefixes, and by slot: the start position, end position and offset in _token_ids.
        self._token_ids: torch.Tensor
        self._ranges: torch.Tensor

    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        for name, token_ids in (sampling_params.extra_args or {}).items():
            if name.startswith(_PARAMETER_PREFIX) and not _are_token_ids(token_ids, cls.frontend_vocab_size):
                raise ValueError(
                    f"{name} must be a list of token ids from 0 to {cls.frontend_vocab_size - 1}"
                )

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        token_ids = (sampling_params.extra_args or {}).get(f"{_PARAMETER_PREFIX}{sampling_params.seed}", [])
        # An exception here, or an invalid index on the GPU, would stop the engine. If validate_params
        # lacked the vocabulary size, the request runs unforced and fails the gateway's comparison.
        if not _are_token_ids(token_ids, self._vocab_size):
            token_ids = []
        if token_ids or self._end_positions[req_idx]:
            self._prefixes[req_idx] = np.array(token_ids, dtype=np.int64)
            self._end_positions[req_idx] = self._prompt_lengths[req_idx] + len(token_ids) if token_ids else 0
            self._are_tensors_stale = True
        return bool(token_ids)

    def apply_staged_writes(self) -> None:
        if not self._are_tensors_stale:
            return
        self._are_tensors_stale = False
        lengths = np.array([len(prefix) for prefix in self._prefixes])
        ranges = [self._end_positions - lengths, self._end_positions, np.cumsum(lengths) - lengths]
        self._ranges = async_tensor_h2d(np.stack(ranges, axis=1), self._device)
        self._token_ids = async_tensor_h2d(np.concatenate(self._prefixes), self._device)

    def apply(self, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
        """Reads no device value on the host, so it never synchronizes."""
        end_positions = self._end_positions[ctx.idx_mapping_np]
        min_positions = ctx.seq_lens_upper_bound_np[: len(end_positions)] if self._has_exact_lengths else 0
        if not np.any(min_positions < end_positions):
            return logits

        starts, ends, offsets = self._ranges[ctx.expanded_idx_mapping].unbind(1)
        positions = ctx.pos + 1  # of the token that each row samples
        is_forced = (starts <= positions) & (positions < ends)
        # A row that is not forced reads and rewrites the logit of an arbitrary token.
        token_ids = self._token_ids[(offsets + positions - starts) * is_forced].unsqueeze(1)
        is_forced = is_forced.unsqueeze(1)
        # 0 also replaces -inf, so that a row always has one finite logit. vLLM fails a request whose
        # grammar forbids the token.
        token_logits = logits.gather(1, token_ids).masked_fill_(is_forced, 0)
        return logits.masked_fill_(is_forced, -torch.inf).scatter_(1, token_ids, token_logits)


def _are_token_ids(value: object, vocab_size: int) -> bool:
    return isinstance(value, list) and all(type(item) is int and 0 <= item < vocab_size for item in value)
