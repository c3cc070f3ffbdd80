"""Copies whole pages between vLLM's KV cache and host memory."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from .errors import SetupError
from .transfer_worker import PageCopier

# Elements are copied as integers, since a float copy need not preserve the bits of a NaN.
_INTEGER_DTYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class TensorPages:
    """A payload is a page of every layer, in the tensors' axis order, regardless of their strides.

    The attention backend defines the meaning of the elements: the CPU backend's packing ignores the axes.
    """

    def __init__(self, layers: Sequence[torch.Tensor], block_size: int):
        """Takes a [kernel block, head, token, content] view of each layer."""
        first_layer = layers[0]
        if first_layer.dim() != 4 or block_size % first_layer.shape[2]:
            raise SetupError(f"the KV cache has the unknown shape {tuple(first_layer.shape)}")
        if len({(layer.shape, layer.stride(), layer.dtype, layer.device) for layer in layers}) != 1:
            raise SetupError("the layers of the KV cache differ in shape, order, dtype or device")
        if first_layer.device.type not in ("cpu", "cuda"):
            raise SetupError(f"the KV cache is on a {first_layer.device.type} device: expected cpu or cuda")
        self._device = first_layer.device
        self.is_in_host_memory = self._device.type == "cpu"
        kernel_blocks_per_page = block_size // first_layer.shape[2]
        page_count = len(first_layer) // kernel_blocks_per_page
        # These are always views. A reshape of the cache could be a copy, and a write to it would be lost.
        self._page_views = [
            stack[:, : page_count * kernel_blocks_per_page].unflatten(1, (page_count, -1)).transpose(0, 1)
            for stack in _stack_layers(_view_as_integers(layers))
        ]
        self.payload_shape = (len(layers), kernel_blocks_per_page, *first_layer.shape[1:])
        self.payload_size = _get_payload_size(self._page_views)
        self.memory_order = sorted((1, 2, 3), key=lambda axis: -first_layer.stride(axis))  # within a page

    def create_copier(self, buffer_count: int, pages_per_buffer: int, owner: Any = None) -> PageCopier:
        copier_class = _CpuCopier if self.is_in_host_memory else _CudaCopier
        with torch.inference_mode():
            return copier_class(self._page_views, buffer_count, pages_per_buffer, owner)

    def record_fence(self) -> Callable[[], None]:
        if self.is_in_host_memory:
            return lambda: None
        return _record_event(torch.cuda.current_stream(self._device))


class _CpuCopier:
    """Copies with NumPy. Tensor.copy_ would start OpenMP threads for each transfer thread, and with more
    OpenMP threads than cores, the model's threads sleep between operations, which slows every later step.
    """

    def __init__(
        self,
        page_views: Sequence[torch.Tensor],
        buffer_count: int,
        pages_per_buffer: int,
        owner: "_CpuCopier | None",
    ):
        self._page_views = [view.numpy() for view in page_views]
        self._memory: list[torch.Tensor] = (
            owner._memory
            if owner
            else [_allocate_memory(page_views, pages_per_buffer, device="cpu") for _ in range(buffer_count)]
        )
        self.buffers: list[memoryview] = (
            owner.buffers if owner else [memoryview(memory.numpy()) for memory in self._memory]
        )
        self._batch_views = {
            id(buffer): [
                view.numpy() for view in _view_as_batch(memory, page_views).chunk(len(page_views), 1)
            ]
            for buffer, memory in zip(self.buffers, self._memory, strict=True)
        }

    def read_pages(self, pages: Sequence[int], buffer: memoryview) -> None:
        for cache, batch in zip(self._page_views, self._batch_views[id(buffer)], strict=True):
            for index, page in enumerate(pages):
                batch[index] = cache[page]

    def write_pages(self, pages: Sequence[int], buffer: memoryview) -> None:
        for cache, batch in zip(self._page_views, self._batch_views[id(buffer)], strict=True):
            for index, page in enumerate(pages):
                cache[page] = batch[index]


class _CudaCopier:
    """Moves a batch with one gather or scatter kernel, and one copy between device and pinned memory.

    All threads share one stream, whose order protects the device buffer. With more streams than the GPU has
    hardware queues, a copy could delay the model's kernels.
    """

    def __init__(
        self,
        page_views: Sequence[torch.Tensor],
        buffer_count: int,
        pages_per_buffer: int,
        owner: "_CudaCopier | None",
    ):
        self._page_views, device = page_views, page_views[0].device
        # Its kernels are short, and the model's long.
        self._stream: torch.cuda.Stream = owner._stream if owner else torch.cuda.Stream(device, priority=-1)
        self._stream_lock: threading.Lock = owner._stream_lock if owner else threading.Lock()
        with torch.cuda.stream(self._stream):
            self._device_memory: torch.Tensor = (
                owner._device_memory
                if owner
                else _allocate_memory(page_views, pages_per_buffer, device=device)
            )
        self._host_memory: list[torch.Tensor] = (
            owner._host_memory
            if owner
            else [
                _allocate_memory(page_views, pages_per_buffer, device="cpu", pin_memory=True)
                for _ in range(buffer_count)
            ]
        )
        self.buffers: list[memoryview] = (
            owner.buffers if owner else [memoryview(memory.numpy()) for memory in self._host_memory]
        )
        self._device_batch = _view_as_batch(self._device_memory, page_views)
        self._host_batches = {
            id(buffer): _view_as_batch(memory, page_views)
            for buffer, memory in zip(self.buffers, self._host_memory, strict=True)
        }

    def read_pages(self, pages: Sequence[int], buffer: memoryview) -> None:
        with self._enqueue_copy(pages) as (page_indices, device_batch):
            for cache, batch in zip(
                self._page_views, device_batch.chunk(len(self._page_views), 1), strict=True
            ):
                torch.index_select(cache, 0, page_indices, out=batch)
            self._host_batches[id(buffer)][: len(pages)].copy_(device_batch, non_blocking=True)

    def write_pages(self, pages: Sequence[int], buffer: memoryview) -> None:
        with self._enqueue_copy(pages) as (page_indices, device_batch):
            device_batch.copy_(self._host_batches[id(buffer)][: len(pages)], non_blocking=True)
            for cache, batch in zip(
                self._page_views, device_batch.chunk(len(self._page_views), 1), strict=True
            ):
                cache.index_copy_(0, page_indices, batch)

    @contextmanager
    def _enqueue_copy(self, pages: Sequence[int]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yields pages as a device tensor, and the device buffer. On exit it waits for the stream."""
        # Only transfer threads call this. Restoring their default stream would create a context on device 0.
        torch.cuda.set_stream(self._stream)
        try:
            # Inference mode is thread-local, and is required to modify inference tensors.
            with self._stream_lock, torch.inference_mode():
                page_indices = torch.tensor(pages).to(self._device_batch.device, non_blocking=True)
                yield page_indices, self._device_batch[: len(pages)]
        finally:
            _record_event(self._stream)()


def _record_event(stream: "torch.cuda.Stream") -> Callable[[], None]:
    """Returns a function that waits, without spinning, for the operations that stream has queued."""
    synchronize: Callable[[], None] = stream.record_event(torch.cuda.Event(blocking=True)).synchronize
    return synchronize


def _get_payload_size(page_views: Sequence[torch.Tensor]) -> int:
    return sum(view[0].nbytes for view in page_views)


def _allocate_memory(page_views: Sequence[torch.Tensor], page_count: int, **options: Any) -> torch.Tensor:
    return torch.empty(page_count * _get_payload_size(page_views), dtype=torch.uint8, **options)


def _view_as_batch(memory: torch.Tensor, page_views: Sequence[torch.Tensor]) -> torch.Tensor:
    """Returns a contiguous [page, layer, ...] view with as many pages as fit in memory."""
    layer_count = sum(view.shape[1] for view in page_views)
    byte_count = len(memory) - len(memory) % _get_payload_size(page_views)
    return memory[:byte_count].view(page_views[0].dtype).view(-1, layer_count, *page_views[0].shape[2:])


def _view_as_integers(layers: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Uses the widest integer that the layout allows, since a kernel's cost is per element."""
    first_layer = layers[0]
    width = element_size = first_layer.element_size()
    if first_layer.stride(-1) == 1:
        offsets = [layer.storage_offset() for layer in layers]
        width = math.gcd(
            8, element_size * math.gcd(first_layer.shape[-1], *first_layer.stride()[:-1], *offsets)
        )
    return [layer.view(_INTEGER_DTYPES[width]) for layer in layers]


def _stack_layers(layers: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Returns [layer, ...] views: one, if the layers are evenly spaced in a buffer, or else one for each."""
    first_layer = layers[0]
    layer_stride = layers[1].storage_offset() - first_layer.storage_offset() if len(layers) > 1 else 0
    if layer_stride > 0 and all(
        layer.untyped_storage().data_ptr() == first_layer.untyped_storage().data_ptr()
        and layer.storage_offset() == first_layer.storage_offset() + index * layer_stride
        for index, layer in enumerate(layers)
    ):
        return [
            first_layer.as_strided((len(layers), *first_layer.shape), (layer_stride, *first_layer.stride()))
        ]
    return [layer.unsqueeze(0) for layer in layers]
