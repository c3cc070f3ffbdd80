"""Derives the namespace inputs from vLLM's configuration."""

import json
from collections.abc import Sequence
from typing import Any

from vllm import envs

from .keys import compute_identifier

# Attention backends that honor tensor strides, so that a payload is independent of the memory order.
_STRIDED_BACKENDS = {"FLASH_ATTN", "FLASHINFER", "TRITON_ATTN"}


def get_dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def describe_model(config: Any) -> str:
    """Returns the settings that determine the values of K and V, except the weights."""
    model_config, multimodal_config = config.model_config, config.model_config.multimodal_config
    description = {
        "config": _remove_provenance(model_config.hf_config.to_dict()),  # with --hf-overrides applied
        "dtype": model_config.dtype,
        "quantization": [model_config.quantization, model_config.quantization_config],
        "batch_invariant": envs.VLLM_BATCH_INVARIANT,  # selects other kernels
        "implementation": model_config.model_impl,
        "sliding_window": not model_config.disable_sliding_window,
        "max_model_len": model_config.max_model_len,  # some rotary embeddings scale by it
        "media": multimodal_config
        and [
            multimodal_config.mm_processor_kwargs,
            multimodal_config.media_io_kwargs,
            multimodal_config.get_video_pruning_spec(),
        ],
    }
    return json.dumps(description, sort_keys=True, default=str)


def describe_drafter(config: Any) -> str:
    """Returns the settings that determine the K and V of a drafter's layers, except its weights."""
    speculative_config = config.speculative_config
    draft_config = speculative_config.draft_model_config
    description = {
        "method": speculative_config.method,
        "config": _remove_provenance(draft_config.hf_config.to_dict()),
        "quantization": [draft_config.quantization, draft_config.quantization_config],
        "max_model_len": draft_config.max_model_len,
        "rank_count": speculative_config.draft_parallel_config.tensor_parallel_size,
        "lookahead_count": config.num_hash_lookahead_tokens,
    }
    return json.dumps(description, sort_keys=True, default=str)


def describe_quantization(attention_layers: Sequence[Any]) -> str:
    """Returns the number formats of FP8 layers, and a digest of their scales, which are fixed once loaded."""
    formats = sorted({layer.kv_cache_dtype for layer in attention_layers})
    scales = [
        (layer.kv_cache_dtype, scale.tolist())
        for layer in attention_layers
        for scale in (layer._k_scale, layer._v_scale, layer._q_scale, layer._prob_scale)
    ]
    return f"{'/'.join(formats)} scales {compute_identifier(json.dumps(scales)).hex()}"


def describe_layout(attention_layer: Any, payload_shape: tuple[int, ...], memory_order: list[int]) -> str:
    """Returns the layout properties that must be equal in the reader and the writer of a payload."""
    backend = attention_layer.get_attn_backend().get_name()
    order = "any" if backend in _STRIDED_BACKENDS else memory_order
    if backend == "CPU_ATTN":  # the page packing depends on the instruction set
        backend += f"/{attention_layer.isa}"
    return f"{backend} {payload_shape} order {order}"


def _remove_provenance(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    provenance_keys = "_name_or_path", "_commit_hash", "transformers_version"
    return {
        str(name): _remove_provenance(value) for name, value in config.items() if name not in provenance_keys
    }
