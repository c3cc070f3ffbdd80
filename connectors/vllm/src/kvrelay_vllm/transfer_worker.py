"""The worker side: copies blocks between KV cache pages and the store on background threads."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol, TypeVar

from .block import HEADER_SIZE, Fault
from .keys import Key
from .log import log
from .messages import SAVE_TIMEOUT_SECONDS, Block, LoadResult, Plan, Report, SaveResult
from .shard import Part, Shard
from .store import Store, get_timeout_seconds

_BATCH_BYTES = 16 << 20  # one copy and one pipeline; a batch has at least one block
# With pages in host memory, a batch stays in the CPU cache between its copy, checksum and socket call.
_HOST_BATCH_BYTES = 2 << 20
_THREAD_COUNT = min(max(os.cpu_count() or 1, 2), 8)  # for loads, and again for saves

_T = TypeVar("_T")


class PageCopier(Protocol):
    """Copies batches of pages. It is safe for concurrent use, and a copy is complete when it returns."""

    buffers: list[memoryview]  # host memory; only these may be passed to the methods

    def read_pages(self, pages: Sequence[int], buffer: memoryview) -> None:
        """Copies the payloads of pages to the start of buffer, with no padding."""

    def write_pages(self, pages: Sequence[int], buffer: memoryview) -> None: ...


class Pages(Protocol):
    """One layer set of one rank's KV cache."""

    is_in_host_memory: bool

    def create_copier(self, buffer_count: int, pages_per_buffer: int, owner: Any = None) -> PageCopier:
        """If owner is another layer set's copier, with buffers at least as large, the result shares them."""

    def record_fence(self) -> Callable[[], None]:
        """Returns a function with which another thread waits for the model kernels queued so far."""


class PollResult(NamedTuple):
    loaded_request_ids: set[str]  # requests whose load has completed or failed
    bad_pages: set[int]  # pages that those loads failed to fill
    report: Report


class _Batch(NamedTuple):
    blocks: Sequence[Block]  # of one layer set, once _BatchExecutor has split the transfer
    wait_for_model: Callable[[], None]
    deadline: float


class _BatchLoadResult(NamedTuple):
    faults: Sequence[Fault | None]  # one per block
    end_time: float


class _PendingLoad(NamedTuple):
    blocks: Sequence[Block]
    byte_count: int
    start_time: float
    futures: list[Future[_BatchLoadResult]]


class _PendingSave(NamedTuple):
    save_id: int
    block_ids: set[tuple[int, bytes]]
    futures: list[Future[int]]


class _BatchExecutor:
    """A thread pool with one buffer per thread, which bounds the host memory of transfers."""

    def __init__(self, layer_sets: Sequence[tuple[Pages, Shard]], thread_name: str):
        largest_pages, largest_shard = max(layer_sets, key=lambda layer_set: layer_set[1].payload_size)
        batch_bytes = (
            min(_BATCH_BYTES, _HOST_BATCH_BYTES) if largest_pages.is_in_host_memory else _BATCH_BYTES
        )
        owner = largest_pages.create_copier(_THREAD_COUNT, max(batch_bytes // largest_shard.payload_size, 1))
        self._batch_lengths = [len(owner.buffers[0]) // shard.payload_size for _, shard in layer_sets]
        self.copiers = [
            owner if pages is largest_pages else pages.create_copier(_THREAD_COUNT, batch_length, owner)
            for (pages, _), batch_length in zip(layer_sets, self._batch_lengths, strict=True)
        ]
        self._executor = ThreadPoolExecutor(_THREAD_COUNT, thread_name)
        self._free_buffers: SimpleQueue[memoryview] = SimpleQueue()
        for buffer in owner.buffers:
            self._free_buffers.put(buffer)

    def submit(self, run_batch: Callable[[_Batch, memoryview], _T], transfer: _Batch) -> list[Future[_T]]:
        """Splits transfer into batches that fit a buffer."""

        def run_with_buffer(blocks: Sequence[Block]) -> _T:
            buffer = self._free_buffers.get()
            try:
                return run_batch(transfer._replace(blocks=blocks), buffer)
            finally:
                self._free_buffers.put(buffer)

        futures = []
        for layer_set_index, block_iterator in groupby(transfer.blocks, lambda block: block.layer_set_index):
            blocks, batch_length = list(block_iterator), self._batch_lengths[layer_set_index]
            for start in range(0, len(blocks), batch_length):
                futures.append(self._executor.submit(run_with_buffer, blocks[start : start + batch_length]))
        return futures

    def close(self, *, cancel_futures: bool) -> None:
        self._executor.shutdown(cancel_futures=cancel_futures)


class TransferWorker:
    """Not thread-safe. In each step the model thread calls start_loads, start_saves and poll; none blocks.

    The planner keeps a transfer's pages allocated until poll has reported that transfer.
    """

    def __init__(self, store: Store, *layer_sets: tuple[Pages, Shard]):
        self._store, self._shards = store, [shard for _, shard in layer_sets]
        self._record_fence = layer_sets[0][0].record_fence  # all layers are on one device
        self._load_executor = _BatchExecutor(layer_sets, "kvrelay-load")
        self._save_executor = _BatchExecutor(layer_sets, "kvrelay-save")
        # Transfers retain pages, so the KV cache size bounds these collections.
        self._loads: dict[str, _PendingLoad] = {}
        self._saves: deque[_PendingSave] = deque()
        self._queued_block_ids: set[tuple[int, bytes]] = set()
        self._report = Report()

    def start_loads(self, plan: Plan) -> None:
        for request_id, blocks in plan.loads.items():
            # The timeout also covers the loads that are ahead in the queue.
            byte_count = sum(self._get_shard(block).payload_size for block in blocks)
            queued_byte_count = sum(load.byte_count for load in self._loads.values())
            now = time.monotonic()
            deadline = now + get_timeout_seconds(byte_count + queued_byte_count)
            transfer = _Batch(blocks, self._record_fence(), deadline)
            futures = self._load_executor.submit(self._load_batch, transfer)
            self._loads[request_id] = _PendingLoad(blocks, byte_count, now, futures)

    def start_saves(self, plan: Plan) -> None:
        """Runs after the kernels of the step's forward pass have been queued."""
        for save_id, requested_blocks in plan.saves.items():
            # Another request may have queued the blocks of a shared prefix.
            blocks = [
                block for block in requested_blocks if _get_block_id(block) not in self._queued_block_ids
            ]
            transfer = _Batch(blocks, self._record_fence(), time.monotonic() + SAVE_TIMEOUT_SECONDS)
            futures = self._save_executor.submit(self._save_batch, transfer)
            self._saves.append(_PendingSave(save_id, set(map(_get_block_id, blocks)), futures))
            self._queued_block_ids |= self._saves[-1].block_ids
        if plan.step.token_count:
            self._report.steps.append(plan.step)

    def poll(self) -> PollResult:
        """Returns the transfers completed since the last call."""
        report, self._report = self._report, Report()
        report.saves_paused = self._store.saves_paused
        bad_pages: set[int] = set()
        for request_id in [request_id for request_id, load in self._loads.items() if _are_done(load.futures)]:
            load = self._loads.pop(request_id)
            results = [future.result() for future in load.futures]
            block_faults = (fault for result in results for fault in result.faults)
            faults = {index: fault for index, fault in enumerate(block_faults) if fault}
            elapsed_seconds = max(result.end_time for result in results) - load.start_time
            report.loads.append(LoadResult(request_id, faults, elapsed_seconds))
            bad_pages.update(load.blocks[index].page for index in faults)
        # Saves are reported in order, so a save that skipped queued blocks is reported after they are stored.
        while self._saves and _are_done(self._saves[0].futures):
            save = self._saves.popleft()
            self._queued_block_ids -= save.block_ids
            written_count = sum(future.result() for future in save.futures)
            report.saves.append(SaveResult(save.save_id, written_count, len(save.block_ids) - written_count))
        return PollResult({load_result.request_id for load_result in report.loads}, bad_pages, report)

    def close(self) -> None:
        self._load_executor.close(cancel_futures=True)
        self._save_executor.close(cancel_futures=False)

    def _load_batch(self, batch: _Batch, buffer: memoryview) -> _BatchLoadResult:
        """Verifies the blocks after a bad one too, so that one request repairs every bad block."""
        faults: Sequence[Fault | None] = [Fault.TIMEOUT] * len(batch.blocks)
        try:
            if time.monotonic() <= batch.deadline:
                faults = self._read_blocks(batch.blocks, buffer)
            # vLLM discards the pages after a bad one.
            if valid_count := next((index for index, fault in enumerate(faults) if fault), len(faults)):
                batch.wait_for_model()
                pages = [block.page for block in batch.blocks[:valid_count]]
                self._load_executor.copiers[batch.blocks[0].layer_set_index].write_pages(pages, buffer)
        except Exception:
            log.exception("A load failed; its blocks are recomputed")
            faults = [Fault.ERROR] * len(batch.blocks)
        return _BatchLoadResult(faults, time.monotonic())

    def _read_blocks(self, blocks: Sequence[Block], buffer: memoryview) -> list[Fault | None]:
        """Reads and verifies the payloads of blocks. Returns each block's first fault."""
        parts = list(self._split_into_parts(blocks, buffer))
        entries = [(key, (memoryview(bytearray(HEADER_SIZE)), payload)) for key, _, payload in parts]
        read_faults = self._store.read_values(entries)
        part_faults = [
            fault or part.shape.verify(key, *value)
            for (_, part, _), (key, value), fault in zip(parts, entries, read_faults, strict=True)
        ]
        return [next(filter(None, faults), None) for faults in self._group_by_block(blocks, part_faults)]

    def _save_batch(self, batch: _Batch, buffer: memoryview) -> int:
        """Returns the number of blocks written."""
        if time.monotonic() > batch.deadline or not self._store.is_up or self._store.saves_paused:
            return 0
        try:
            batch.wait_for_model()
            copier = self._save_executor.copiers[batch.blocks[0].layer_set_index]
            copier.read_pages([block.page for block in batch.blocks], buffer)
            entries = [
                (key, (part.shape.build_header(key, payload), payload))
                for key, part, payload in self._split_into_parts(batch.blocks, buffer)
            ]
            return sum(map(all, self._group_by_block(batch.blocks, self._store.write_values(entries))))
        except Exception:
            log.exception("A save failed; its blocks are dropped")
            return 0

    def _split_into_parts(
        self, blocks: Sequence[Block], buffer: memoryview
    ) -> Iterator[tuple[Key, Part, memoryview]]:
        shard = self._get_shard(blocks[0])
        for index, block in enumerate(blocks):
            block_payload = buffer[index * shard.payload_size :]
            for key, part in zip(shard.get_keys(block.block_hash), shard.parts, strict=True):
                yield key, part, part.get_payload(block_payload)

    def _group_by_block(self, blocks: Sequence[Block], part_results: list[_T]) -> Iterator[list[_T]]:
        part_count = len(self._get_shard(blocks[0]).parts)
        return (part_results[index : index + part_count] for index in range(0, len(part_results), part_count))

    def _get_shard(self, block: Block) -> Shard:
        return self._shards[block.layer_set_index]


def _get_block_id(block: Block) -> tuple[int, bytes]:
    return block.layer_set_index, block.block_hash


def _are_done(futures: Sequence[Future[Any]]) -> bool:
    return all(future.done() for future in reversed(futures))  # the last batch usually completes last
