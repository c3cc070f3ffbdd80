"""Serves `GET /kvrelay/report`, which tells gateways what determines this server's output.

`--middleware kvrelay_vllm.worker_report.ReportMiddleware` enables it, with or without the connector.
"""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.responses import JSONResponse
from vllm import envs

from .errors import SetupError
from .forced_prefix import ForcedPrefixProcessor
from .identity import describe_model
from .keys import compute_digest
from .log import log
from .shard import Shard
from .weights import compute_weights_digest

_REPORT_PATH = "/kvrelay/report"
_WORKER_METHOD = "build_kvrelay_report"
_SETUP_HINT = (
    "ReportMiddleware needs kvrelay-vllm installed with pip, and kvrelay in VLLM_PLUGINS if that is set"
)


class ReportMiddleware:
    """ASGI middleware. It adds no work to a response's chunks."""

    _response: JSONResponse  # set at start-up

    def __init__(self, app: Callable[..., Awaitable[None]]):
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        # Hashing the weights blocks the engine, so it precedes the first request.
        if scope["type"] == "lifespan":
            try:
                self._response = JSONResponse(await _fetch_report(scope["app"].state))
            except Exception as error:  # the server would take an exception for a lack of lifespan support
                await receive()
                await send({"type": "lifespan.startup.failed", "message": f"{_SETUP_HINT}: {error!r}"})
                return
        handler = self._response if scope.get("path") == _REPORT_PATH else self._app
        await handler(scope, receive, send)


async def _fetch_report(app_state: Any) -> dict[str, Any]:
    engine_client, config = app_state.engine_client, app_state.vllm_config
    ForcedPrefixProcessor.frontend_vocab_size = engine_client.model_config.get_vocab_size()
    rank_reports = await engine_client.collective_rpc(_WORKER_METHOD)
    # With pipeline parallelism only the last stage has a sampler.
    report: dict[str, Any] = rank_reports[0] | {
        "forced_prefix": rank_reports[-1]["forced_prefix"],
        "kv_bytes_per_token": sum(rank_report["kv_bytes_per_token"] for rank_report in rank_reports),
        "flags": {
            "enable_prompt_tokens_details": app_state.args.enable_prompt_tokens_details,
            "reasoning_parser": config.structured_outputs_config.reasoning_parser,
            "shutdown_timeout": config.shutdown_timeout,
        },
    }
    log.info("kvrelay report: %s", report)
    return report


def register_worker_method() -> None:
    """The package's `vllm.general_plugins` entry point, which vLLM calls in each of its processes."""
    from vllm.v1.worker.worker_base import WorkerBase

    setattr(WorkerBase, _WORKER_METHOD, _build_rank_report)


def _build_rank_report(worker: Any) -> dict[str, Any]:
    # A model can replace the sampler by one that applies no processors.
    processors = getattr(worker.model_runner.sampler, "logits_processors", ())
    shards = _list_shards()
    return {
        "weights": _compute_model_digest(worker.vllm_config) if worker.rank == 0 else None,
        "batch_invariant": envs.VLLM_BATCH_INVARIANT,
        "forced_prefix": any(isinstance(processor, ForcedPrefixProcessor) for processor in processors),
        # The first layer set's namespace covers the inputs of the others.
        "namespace": shards[0].namespace.hex() if shards else None,
        "kv_bytes_per_token": sum(shard.payload_size // shard.token_count for shard in shards),
    }


def _compute_model_digest(config: Any) -> str | None:
    """Hashes the weights and the settings that affect the logits. Returns None without weight files."""
    try:
        weights_digest = compute_weights_digest(config.model_config.model, config.model_config.revision)
    except SetupError as error:
        log.warning("Gateways will identify the weights by their path: %s", error)
        return None
    settings = json.loads(describe_model(config))
    del settings["max_model_len"], settings["batch_invariant"]  # gateways compare these separately
    return compute_digest(weights_digest, json.dumps(settings), config.cache_config.cache_dtype).hex()


def _list_shards() -> list[Shard]:
    """Returns this rank's shard of each layer set, or none unless the connector is KVRelayConnector."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group

    from .connector import KVRelayConnector

    if has_kv_transfer_group() and isinstance(connector := get_kv_transfer_group(), KVRelayConnector):
        return [shard for _, shard in connector.get_handshake_metadata().layer_sets]
    return []
