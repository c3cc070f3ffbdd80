"""The class that vLLM loads. It adapts vLLM's connector API to a Planner or a TransferWorker."""

import math
import os
from dataclasses import dataclass
from typing import Any

import vllm

from .vllm_version import check_vllm_version

# In another version of vLLM, the imports below can fail with an error that does not name the cause.
check_vllm_version(vllm.__version__, os.environ)

from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1 import base

from .keys import BlockHashChain, MultimodalItem
from .layer_set import LayerSet
from .messages import Plan, Report
from .metrics import Metrics, Stats
from .page_pool import VllmPagePool
from .planner import Planner
from .registration import register_layer_sets
from .settings import read_settings
from .shard import Shard
from .store import Store
from .support import can_keep_valid_prefix, check_attention_layers, check_config
from .transfer_worker import PollResult, TransferWorker
from .weights import AdapterDigestCache

# In kv_transfer_params: set in a prefill stage's response, and read from its decode stage's request.
_PENDING_KEY_PARAMETER = "kvrelay_pending_key"


@dataclass
class _HandshakeMetadata(base.KVConnectorHandshakeMetadata):
    layer_sets: list[tuple[int, Shard]]  # the index of each one's KV cache group, and this rank's shard


@dataclass
class _SchedulerMetadata(base.KVConnectorMetadata):
    plan: Plan


@dataclass
class _WorkerMetadata(base.KVConnectorWorkerMetadata):
    report: Report

    def aggregate(self, other: "_WorkerMetadata") -> "_WorkerMetadata":
        return _WorkerMetadata(self.report + other.report)


class KVRelayConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    _planner: Planner  # scheduler role, set by set_xfer_handshake_metadata
    _transfer_worker: TransferWorker  # worker role, set by register_kv_caches
    _poll_result: PollResult  # worker role, set by get_transfer_results in each step

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any):
        super().__init__(vllm_config, role, kv_cache_config)
        check_config(vllm_config, kv_cache_config)
        groups = kv_cache_config.kv_cache_groups
        # These are copies, since vLLM later adds the layers that share another layer's cache.
        self._group_specs = [dict(group.kv_cache_specs) for group in groups]
        self._block_sizes: list[int] = [group.block_size for group in groups]
        self._keeps_valid_prefix = can_keep_valid_prefix(kv_cache_config)
        settings = read_settings(self._kv_transfer_config.kv_connector_extra_config, os.environ)
        self._store = Store(settings, saves_blocks=role is base.KVConnectorRole.WORKER)
        self._adapter_digests = AdapterDigestCache()
        self._reported_gauges: dict[str, int] = {}

    @property
    def requires_kv_delivery(self) -> bool:
        return False  # a dropped save only causes a cache miss

    def shutdown(self) -> None:
        for attribute_name in "_planner", "_transfer_worker":
            if hasattr(self, attribute_name):
                getattr(self, attribute_name).close()
        self._store.close()

    # Scheduler methods.

    def set_xfer_handshake_metadata(self, metadata: dict[int, _HandshakeMetadata]) -> None:
        ranks = range(self._vllm_config.parallel_config.tensor_parallel_size)
        managers = self._kv_cache_manager.coordinator.single_type_managers
        layer_sets = []
        for entries in zip(*(metadata[rank].layer_sets for rank in ranks), strict=True):
            (group_index,), shards = {index for index, _ in entries}, [shard for _, shard in entries]
            block_size, manager = self._block_sizes[group_index], managers[group_index]
            layer_sets.append(LayerSet(group_index, block_size, shards, manager.get_num_skipped_tokens))
        page_pool = VllmPagePool(self._kv_cache_manager)
        self._planner = Planner(
            self._store, layer_sets, page_pool, keeps_valid_prefix=self._keeps_valid_prefix
        )

    def on_new_request(self, request: Any) -> None:
        lora_request = request.lora_request
        adapter_digest = (
            self._adapter_digests.get_digest(lora_request.lora_int_id, lora_request.lora_path)
            if lora_request
            else ""
        )
        # Prompt embeddings have no token ids, and a resumable request may discard tokens.
        if adapter_digest is None or request.prompt_embeds is not None or request.resumable:
            return
        multimodal_items = [
            MultimodalItem(feature.mm_position.offset, feature.mm_position.length, feature.identifier)
            for feature in request.mm_features
        ]
        transfer_params = request.kv_transfer_params  # from the client, so it can have any type
        self._planner.add_request(
            request,
            BlockHashChain(
                math.gcd(*self._block_sizes),
                request.cache_salt or "",
                adapter_digest,
                multimodal_items,
                self._vllm_config.num_hash_lookahead_tokens,
            ),
            transfer_params.get(_PENDING_KEY_PARAMETER) if isinstance(transfer_params, dict) else None,
        )

    def may_load_async(self, request: Any) -> bool:
        return bool(request.num_tokens >= math.lcm(*self._block_sizes) and self._store.is_up)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        if request.skip_reading_external_kv:  # set for prompt logprobs, and after a failed load
            return 0, False
        token_count = self._planner.get_loadable_token_count(request.request_id, num_computed_tokens)
        return token_count, bool(token_count)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._planner.admit_request(request.request_id, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> _SchedulerMetadata:
        return _SchedulerMetadata(self._planner.build_plan(scheduler_output.num_scheduled_tokens))

    def has_pending_push_work(self) -> bool:
        """Keeps an idle engine stepping, since only a step reports the saves whose pages can be released."""
        return self._planner.has_pending_saves

    def has_pending_block_frees(self) -> bool:
        """Keeps vLLM from preempting a request to get pages that are about to be released."""
        return self._planner.has_pending_page_releases

    def update_connector_output(self, connector_output: Any) -> None:
        if message := connector_output.kv_connector_worker_meta:
            self._planner.apply_report(message.report)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any]]:
        pending_key = self._planner.get_pending_key(request)
        transfer_params: dict[str, Any] = {"kvrelay": self._planner.finish_request(request)}
        if pending_key:
            transfer_params[_PENDING_KEY_PARAMETER] = pending_key
        return False, transfer_params  # pending saves hold their own references to pages

    def get_kv_connector_stats(self) -> Stats | None:
        if self.role is base.KVConnectorRole.WORKER:
            return None
        totals = self._planner.pop_totals()
        gauges = {"store_up": int(self._store.is_up), "store_saves_paused": int(self._planner.saves_paused)}
        if not totals and gauges == self._reported_gauges:
            return None
        self._reported_gauges = gauges
        return Stats(totals | gauges)

    # Worker methods.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        attention_layers = self._vllm_config.compilation_config.static_forward_context
        check_attention_layers({name: attention_layers[name] for name in kv_caches})
        layer_sets = register_layer_sets(
            self._vllm_config, self._group_specs, kv_caches, get_tensor_model_parallel_rank()
        )
        self._handshake_metadata = _HandshakeMetadata(
            [(entry.group_index, entry.shard) for entry in layer_sets]
        )
        self._transfer_worker = TransferWorker(
            self._store, *((entry.pages, entry.shard) for entry in layer_sets)
        )

    def get_handshake_metadata(self) -> _HandshakeMetadata:
        return self._handshake_metadata

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._transfer_worker.start_loads(self._get_connector_metadata().plan)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Does nothing: vLLM schedules a request only after its asynchronous load has completed."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        """Does nothing: full CUDA graphs skip this call, so saves start in wait_for_save."""

    def wait_for_save(self) -> None:
        self._transfer_worker.start_saves(self._get_connector_metadata().plan)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        # The next two methods use the same poll, so a load is never reported before its bad pages.
        self._poll_result = self._transfer_worker.poll()
        failed_request_ids = {load.request_id for load in self._poll_result.report.loads if load.faults}
        return base.KVConnectorTransferResults(
            finished_recving=self._poll_result.loaded_request_ids,
            failed_recving=set() if self._keeps_valid_prefix else failed_request_ids,
        )

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._poll_result.bad_pages if self._keeps_valid_prefix else set()

    def build_connector_worker_meta(self) -> _WorkerMetadata | None:
        return _WorkerMetadata(self._poll_result.report) if self._poll_result.report else None

    # API server methods.

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, int] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> Metrics:
        return Metrics(*args, **kwargs)
