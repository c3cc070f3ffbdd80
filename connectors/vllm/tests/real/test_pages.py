"""TensorPages on CPU tensors that vLLM's allocator creates in each KVCacheLayout."""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheLayout,
    KVCacheTensor,
    compute_layout_strides,
    create_kv_cache_views,
)

from kvrelay_vllm.errors import SetupError
from kvrelay_vllm.pages import TensorPages

LAYER_COUNT, PAGE_COUNT = 3, 5


def allocate_cache(layout, head_count, block_size, head_size, dtype, kernel_block_size=None):
    """Fills the cache with random bits, including NaNs."""
    spec = AttentionSpec(block_size=block_size, num_kv_heads=head_count, head_size=head_size, dtype=dtype)
    layer_stride, block_stride, *_ = compute_layout_strides(spec, PAGE_COUNT, LAYER_COUNT, layout)
    size = LAYER_COUNT * PAGE_COUNT * spec.page_size_bytes
    names = [str(layer) for layer in range(LAYER_COUNT)]
    tensor = KVCacheTensor(size=size, layers=names, layer_stride=layer_stride, block_stride=block_stride)
    with torch.inference_mode():
        raw = torch.randint(-128, 128, (size,), dtype=torch.int8, generator=torch.manual_seed(layer_stride))
        return create_kv_cache_views(raw, spec, PAGE_COUNT, layout, tensor, kernel_block_size)


def get_bytes(layers):
    """Returns a copy, as [layer, page, byte]."""
    return torch.stack([layer.contiguous().view(torch.int8).view(PAGE_COUNT, -1) for layer in layers])


def assert_page_is_copied(source, destination, block_size):
    expected = get_bytes(destination)
    assert not torch.equal(expected[:, 3], get_bytes(source)[:, 1])
    expected[:, 3] = get_bytes(source)[:, 1]
    reader, writer = (TensorPages(layers, block_size).create_copier(1, 1) for layers in (source, destination))

    def copy_page():
        reader.read_pages([1], reader.buffers[0])
        writer.buffers[0][:] = reader.buffers[0]
        writer.write_pages([3], writer.buffers[0])

    with ThreadPoolExecutor() as executor:
        executor.submit(copy_page).result()
    assert torch.equal(get_bytes(destination), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("dimensions", [(2, 16, 12), (8, 8, 8), (8, 8, 4), (1, 16, 8)])
def test_pages_are_copied_between_all_cache_layouts(dimensions, dtype):
    for source_layout, destination_layout in product(KVCacheLayout, repeat=2):
        assert_page_is_copied(
            allocate_cache(source_layout, *dimensions, dtype),
            allocate_cache(destination_layout, *dimensions, dtype),
            dimensions[1],
        )


def test_page_with_several_kernel_blocks_is_copied():
    caches = [
        allocate_cache(layout, 2, 64, 8, torch.bfloat16, 16)
        for layout in (KVCacheLayout.LBHNC, KVCacheLayout.LBNHC)
    ]
    assert len(caches[0][0]) == 4 * PAGE_COUNT
    assert_page_is_copied(*caches, 64)


def test_unevenly_spaced_layers_are_copied():
    source, destination = (allocate_cache(KVCacheLayout.LBNHC, 2, 16, 12, torch.float32) for _ in range(2))
    assert_page_is_copied(
        [layer.clone() for layer in source], [destination[index] for index in (1, 2, 0)], 16
    )


def test_copies_start_no_openmp_threads(cleanup):
    cleanup.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(2)
    pages = TensorPages(
        allocate_cache(KVCacheLayout.LBHNC, 8, 32, 128, torch.float32), 32
    )  # torch would split it
    copier = pages.create_copier(1, 1)

    def get_threads_started_by_copies():
        initial_threads = set(os.listdir("/proc/self/task"))
        copier.read_pages([1], copier.buffers[0])
        copier.write_pages([2], copier.buffers[0])
        return set(os.listdir("/proc/self/task")) - initial_threads

    with ThreadPoolExecutor() as executor:
        assert not executor.submit(get_threads_started_by_copies).result()


@pytest.mark.parametrize(
    "layers",
    [
        [torch.zeros(2, 5, 16, 2, 8)],
        [torch.zeros(5, 2, 16, 8), torch.zeros(5, 4, 16, 8)],
        [torch.zeros(5, 2, 16, 8, device="meta")],
    ],
)
def test_unknown_cache_layout_is_rejected(layers):
    with pytest.raises(SetupError):
        TensorPages(layers, 16)
