"""Divides a worker's KV cache into layer sets, and derives the namespace of each."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import vllm
from vllm.v1.kv_cache_interface import KVQuantMode

from .block import Shape
from .identity import describe_drafter, describe_layout, describe_model, describe_quantization, get_dtype_name
from .keys import compute_identifier
from .log import log
from .pages import TensorPages
from .shard import Shard
from .weights import compute_weights_digest


class RegisteredLayerSet(NamedTuple):
    group_index: int
    pages: TensorPages
    shard: Shard


class _LayerSetLayout(NamedTuple):
    group_index: int
    layer_names: list[str]
    pages: TensorPages
    shape: Shape
    description: str


def register_layer_sets(
    config: Any, group_specs: Sequence[Mapping[str, Any]], kv_caches: Mapping[str, Any], rank: int
) -> list[RegisteredLayerSet]:
    """Takes a VllmConfig, and for each KV cache group the KVCacheSpec of each layer, by name."""
    layouts = [
        _build_layout(config, group_index, layer_names, specs[layer_names[0]], kv_caches)
        for group_index, specs in enumerate(group_specs)
        for layer_names in _split_by_page_format(specs, kv_caches)
    ]
    weights = compute_weights_digest(config.model_config.model, config.model_config.revision)
    rank_description = f"{rank}/{config.parallel_config.tensor_parallel_size}"
    # One layer's attention backend and quantization affect the K and V of every later layer.
    inputs = ["vllm", vllm.__version__, weights, describe_model(config)]
    inputs += [text for layout in layouts for text in (layout.shape.dtype, layout.description)]
    inputs.append(rank_description)
    attention_layers = config.compilation_config.static_forward_context
    if any(attention_layers[name].is_draft_layer for specs in group_specs for name in specs):
        draft_config = config.speculative_config.draft_model_config
        inputs += [
            compute_weights_digest(draft_config.model, draft_config.revision),
            describe_drafter(config),
        ]
    layer_sets = []
    for layout in layouts:
        namespace = compute_identifier(*inputs, *(layout.layer_names if len(layouts) > 1 else ()))
        log.info(
            "kvrelay namespace %s: rank %s, weights %s, %s",
            namespace.hex(),
            rank_description,
            weights[:16],
            layout.description,
        )
        layer_sets.append(
            RegisteredLayerSet(layout.group_index, layout.pages, Shard(namespace, layout.shape))
        )
    return layer_sets


def _split_by_page_format(specs: Mapping[str, Any], kv_caches: Mapping[str, Any]) -> list[list[str]]:
    layer_names_by_format: dict[object, list[str]] = {}
    for name, spec in specs.items():
        cache = kv_caches[name]
        page_format = cache.shape, cache.stride(), cache.dtype, spec.kv_quant_mode
        layer_names_by_format.setdefault(page_format, []).append(name)
    return list(layer_names_by_format.values())


def _build_layout(
    config: Any, group_index: int, layer_names: list[str], spec: Any, kv_caches: Mapping[str, Any]
) -> _LayerSetLayout:
    layers = [config.compilation_config.static_forward_context[name] for name in layer_names]
    pages = TensorPages([kv_caches[name] for name in layer_names], spec.block_size)
    descriptions = sorted(
        {describe_layout(layer, pages.payload_shape, pages.memory_order) for layer in layers}
    )
    dtype = spec.dtype
    if spec.kv_quant_mode is not KVQuantMode.NONE:
        descriptions.append(describe_quantization(layers))
        dtype = config.model_config.dtype  # the header has no 8-bit dtype
    description = ", ".join(descriptions)
    dimensions = len(layer_names), spec.num_kv_heads, spec.block_size, spec.head_size
    shape = Shape(get_dtype_name(dtype), *dimensions, pages.payload_size, compute_identifier(description))
    return _LayerSetLayout(group_index, layer_names, pages, shape, description)
