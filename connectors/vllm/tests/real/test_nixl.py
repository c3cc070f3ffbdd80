"""The NIXL connector's scheduler side, in vLLM's own scheduler and checksum verifier.

The tests supply the workers' output, because vLLM computes checksums only on a GPU.
"""

import json
from copy import deepcopy

import numpy as np
import pytest
import torch
from vllm import EngineArgs, SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_checksum.checksum import KVChecksumGroup, KVChecksumRecord
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm_server import MODEL

from kvrelay_vllm.errors import SetupError

BLOCK_SIZE, PROMPT_LEN = 32, 100
CHECKSUMS = [11, 22, 33, 2**64 - 1]  # one for each block of the prompt


@pytest.fixture(scope="module")
def config():
    transfer = KVTransferConfig(
        kv_connector="NixlConnector",
        kv_connector_module_path="kvrelay_vllm.nixl",
        kv_role="kv_consumer",
        kv_load_failure_policy="recompute",
    )
    config = EngineArgs(
        model=MODEL,
        enforce_eager=True,
        block_size=BLOCK_SIZE,
        async_scheduling=False,
        enable_prefix_caching=False,
        kv_transfer_config=transfer,
    ).create_engine_config()
    config.cache_config.num_gpu_blocks = 16
    config.kv_transfer_config.enable_kv_checksum = True  # create_engine_config rejects it on a CPU
    return config


def create_scheduler(config, **transfer_settings):
    config = deepcopy(config)
    for name, value in transfer_settings.items():
        setattr(config.kv_transfer_config, name, value)
    spec = AttentionSpec(block_size=BLOCK_SIZE, num_kv_heads=3, head_size=64, dtype=torch.float32)
    group = KVCacheGroup.from_layers({"layer": FullAttentionManager.layer_config(spec)})
    return Scheduler(config, KVCacheConfig(16, [], [group]), StructuredOutputManager(config), BLOCK_SIZE)


def add_request(scheduler, transfer_params):
    sampling_params = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": transfer_params})
    scheduler.add_request(Request("r", list(range(PROMPT_LEN)), sampling_params, None))


def run_step(scheduler, checksums=None, **connector_output):
    """Returns the number of tokens that the step computed, and the request's outputs."""
    scheduled = scheduler.schedule()
    if checksums:
        group = KVChecksumGroup(0, [(1, 0)], np.array(checksums, dtype=np.uint64).reshape(-1, 1))
        record = KVChecksumRecord((0, 0, 0), {"r": {0: group}}, frozenset(), {0: 1})
        connector_output["kv_checksums"] = [record]
    request_ids = list(scheduled.num_scheduled_tokens)
    runner_output = ModelRunnerOutput(
        request_ids, [[7] for _ in request_ids], kv_connector_output=KVConnectorOutput(**connector_output)
    )
    outputs = scheduler.update_from_output(scheduled, runner_output).values()
    return scheduled.total_num_scheduled_tokens, [output for batch in outputs for output in batch.outputs]


def run_prefill_stage(config):
    """Returns the stage's kv_transfer_params, as a gateway receives them."""
    scheduler = create_scheduler(config, kv_role="kv_producer")
    add_request(scheduler, {"do_remote_decode": True, "do_remote_prefill": False})
    _, [output] = run_step(scheduler, CHECKSUMS)
    return json.loads(json.dumps(output.kv_transfer_params))


@pytest.mark.parametrize("fault", [None, "mismatch", "no_checksums", "transfer_error"])
def test_load_is_counted_and_recomputed_unless_verified(config, fault):
    transfer_params = run_prefill_stage(config)
    assert isinstance(transfer_params["kv_checksums"], str)
    if fault == "no_checksums":
        del transfer_params["kv_checksums"]
    scheduler = create_scheduler(config)
    add_request(scheduler, transfer_params)
    assert run_step(scheduler) == (0, [])

    loaded_checksums = [11, 23, 33, 2**64 - 1] if fault == "mismatch" else CHECKSUMS
    failed_ids = {"r"} if fault == "transfer_error" else set()
    run_step(scheduler, loaded_checksums, finished_recving={"r"}, failed_recving=failed_ids)
    computed_count, [output] = run_step(scheduler)

    expected = {"blocks_loaded": 0, "blocks_bad": 0, "tokens_recomputed": 0, "preemptions": 0}
    expected |= {"blocks_bad": 4, "tokens_recomputed": PROMPT_LEN} if fault else {"blocks_loaded": 4}
    assert output.kv_transfer_params == {"kvrelay": expected}
    assert computed_count == (PROMPT_LEN if fault else 1)


@pytest.mark.parametrize(
    ("name", "value", "expected_message"),
    [
        ("enable_kv_checksum", False, "enable_kv_checksum"),
        ("kv_load_failure_policy", "fail", "recompute"),
        ("kv_connector_extra_config", {"transfer_mode": "push"}, "pull"),
    ],
)
def test_unsupported_transfer_setting_is_rejected(config, name, value, expected_message):
    with pytest.raises(SetupError, match=expected_message):
        create_scheduler(config, **{name: value})
