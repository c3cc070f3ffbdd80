"""PyTorch replacements for vLLM's FP8 attention kernels, which need AVX-512."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
from vllm.v1.attention.backends import cpu_attn

_write_cache = cpu_attn.ops.cpu_attn_reshape_and_cache
_get_metadata = cpu_attn.ops.cpu_attn_get_scheduler_metadata
_compute_attention = cpu_attn.ops.cpu_attention_with_kv_cache


@contextmanager
def replace_fp8_kernels() -> Iterator[None]:
    """Layers with another KV cache dtype keep vLLM's kernels."""
    with (
        patch.object(cpu_attn.CPUAttentionBackend, "supports_kv_cache_dtype", return_value=True),
        patch.object(cpu_attn, "_get_attn_isa", return_value="vec"),
        patch.object(cpu_attn.ops, "cpu_attn_get_scheduler_metadata", _get_unquantized_metadata),
        patch.object(cpu_attn.ops, "cpu_attn_reshape_and_cache", _write_fp8_cache),
        patch.object(cpu_attn.ops, "cpu_attention_with_kv_cache", _compute_fp8_attention),
    ):
        yield


def _get_unquantized_metadata(**arguments) -> torch.Tensor:
    return _get_metadata(**arguments | {"kv_cache_dtype": "auto"})


def _write_fp8_cache(key, value, key_cache, value_cache, slots, isa, **options) -> None:
    if key_cache.element_size() > 1:
        _write_cache(key, value, key_cache, value_cache, slots, isa, **options)
        return
    block_size = key_cache.shape[2]
    for states, cache, scale in (
        (key, key_cache, options["k_scale"]),
        (value, value_cache, options["v_scale"]),
    ):
        quantized = (states[: len(slots)] / scale).to(torch.float8_e4m3fn).view(torch.uint8)
        cache.view(torch.uint8)[slots // block_size, :, slots % block_size] = quantized


def _compute_fp8_attention(**arguments) -> None:
    """Computes full causal attention."""
    if arguments["key_cache"].element_size() > 1:
        _compute_attention(**arguments)
        return
    offsets = arguments["query_start_loc"].tolist()
    for index, token_count in enumerate(arguments["seq_lens"].tolist()):
        pages = arguments["block_table"][index][: -(-token_count // arguments["key_cache"].shape[2])]
        keys, values = (
            arguments[cache]
            .view(torch.float8_e4m3fn)
            .float()[pages]
            .transpose(0, 1)
            .flatten(1, 2)[:, :token_count]
            * arguments[scale]
            for cache, scale in (("key_cache", "k_scale"), ("value_cache", "v_scale"))
        )
        rows = slice(offsets[index], offsets[index + 1])
        queries = arguments["query"][rows].transpose(0, 1)
        mask = torch.ones(queries.shape[1], token_count, dtype=torch.bool).tril(
            token_count - queries.shape[1]
        )
        arguments["output"][rows] = torch.nn.functional.scaled_dot_product_attention(
            queries.float(), keys, values, mask, scale=arguments["scale"], enable_gqa=True
        ).transpose(0, 1)
