"""vLLM's NIXL connector, with kvrelay's counters in each decode stage's response.

vLLM verifies a load against the producer's checksums, but reports a mismatch only in its log. A connector
sees it as a failed load, without the indices of the mismatching blocks.
"""

import os
from dataclasses import asdict
from typing import Any

import vllm

from .vllm_version import check_vllm_version

check_vllm_version(vllm.__version__, os.environ)

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.connector import NixlPullConnector
from vllm.utils.math_utils import cdiv

from .errors import SetupError
from .planner import Counters


class NixlConnector(NixlPullConnector):
    """It has the name of vLLM's class, because vLLM enables some NIXL features by `kv_connector`'s value."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any):
        _check_transfer_config(vllm_config.kv_transfer_config)
        super().__init__(vllm_config, role, kv_cache_config)
        self._counted_block_size: int = vllm_config.cache_config.block_size
        # Both are keyed by request id. A request has at most one load.
        self._loading_token_counts: dict[str, int] = {}
        self._load_counters: dict[str, Counters] = {}

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        super().update_state_after_alloc(request, blocks, num_external_tokens)
        if num_external_tokens > 0:
            self._loading_token_counts[request.request_id] = num_external_tokens

    def update_connector_output(self, connector_output: Any) -> None:
        """vLLM has already added the loads that failed verification to failed_recving."""
        super().update_connector_output(connector_output)
        for request_id in connector_output.failed_recving.union(connector_output.finished_recving or ()):
            if token_count := self._loading_token_counts.pop(request_id, 0):
                block_count = cdiv(token_count, self._counted_block_size)
                self._load_counters[request_id] = (
                    Counters(blocks_bad=block_count, tokens_recomputed=token_count)
                    if request_id in connector_output.failed_recving
                    else Counters(blocks_loaded=block_count)
                )

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        should_delay_free, transfer_params = super().request_finished_all_groups(request, block_ids)
        self._loading_token_counts.pop(request.request_id, None)
        if counters := self._load_counters.pop(request.request_id, None):
            report = asdict(counters) | {"preemptions": request.num_preemptions}
            transfer_params = (transfer_params or {}) | {"kvrelay": report}
        return should_delay_free, transfer_params


def _check_transfer_config(config: Any) -> None:
    requirements = {
        '"enable_kv_checksum": true': config.enable_kv_checksum,
        '"kv_load_failure_policy": "recompute"': config.kv_load_failure_policy == "recompute",
        '"transfer_mode": "pull"': config.get_from_extra_config("transfer_mode", "pull") == "pull",
    }
    if unmet_requirements := [requirement for requirement, is_met in requirements.items() if not is_met]:
        raise SetupError(f"to use {__name__}, set {' and '.join(unmet_requirements)} in --kv-transfer-config")
