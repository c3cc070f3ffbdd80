"""Finds the blocks that the store has, without blocking the scheduler thread."""

import time
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field

from .messages import SAVE_TIMEOUT_SECONDS
from .session import BASE_TIMEOUT_SECONDS
from .shard import Shard
from .store import Store

_TIMEOUT_SECONDS_PER_KEY = 0.0001  # added to BASE_TIMEOUT_SECONDS
# Pending blocks are queried at this interval, until none has arrived for _PENDING_TIMEOUT_SECONDS.
_PENDING_POLL_INTERVAL_SECONDS = 0.002
_PENDING_TIMEOUT_SECONDS = 1.0
_PENDING_WINDOW_BLOCK_COUNT = 4  # blocks arrive almost in order, so a query starts with the first few


@dataclass
class LookupResult:
    """The blocks for which the store has every value of every rank, by index."""

    present_indices: set[int] = field(default_factory=set)  # a block that fails to load is removed
    wrong_size_indices: set[int] = field(default_factory=set)

    def __contains__(self, index: object) -> bool:
        return index in self.present_indices or index in self.wrong_size_indices


class Lookup:
    """One request's lookup. Not thread-safe; its queries run on executor."""

    def __init__(
        self,
        store: Store,
        shards: Sequence[Shard],
        executor: Executor,
        block_hashes: Sequence[bytes],
        pending_indices: range,
    ):
        """pending_indices are blocks that a prefill stage is still saving, and that poll waits for."""
        self._store, self._shards, self._executor = store, shards, executor
        self._block_hashes, self._pending_indices = block_hashes, list(pending_indices)
        self._expected_sizes = [part.shape.value_size for shard in shards for part in shard.parts]
        self._result = LookupResult()
        self._start_time = self._last_arrival_time = time.monotonic()
        self._start_query(range(len(block_hashes)), len(block_hashes))

    def poll(self) -> LookupResult | None:
        """Returns None while the lookup is in progress. After a timeout, a block counts as missing."""
        now = time.monotonic()
        if not self._future.done():
            if now < self._query_deadline:
                return None
            self.cancel()
            return self._result
        found = self._future.result()
        self._result.present_indices |= found.present_indices
        self._result.wrong_size_indices |= found.wrong_size_indices
        missing_indices = [index for index in self._pending_indices if index not in found]
        if len(missing_indices) < len(self._pending_indices):
            self._pending_indices, self._last_arrival_time = missing_indices, now
        deadline = min(
            self._last_arrival_time + _PENDING_TIMEOUT_SECONDS, self._start_time + SAVE_TIMEOUT_SECONDS
        )
        # The deadline applies to a query's start, since a long step can delay this call.
        if not missing_indices or self._query_start_time >= deadline or not self._store.is_up:
            return self._result
        if now >= self._query_start_time + _PENDING_POLL_INTERVAL_SECONDS:
            self._start_query(missing_indices, _PENDING_WINDOW_BLOCK_COUNT)
        return None

    def cancel(self) -> None:
        self._future.cancel()

    def _start_query(self, indices: Sequence[int], window_length: int) -> None:
        self._future: Future[LookupResult] = self._executor.submit(self._find_blocks, indices, window_length)
        self._query_start_time = time.monotonic()
        key_count = len(indices) * len(self._expected_sizes)
        self._query_deadline = (
            self._query_start_time + BASE_TIMEOUT_SECONDS + key_count * _TIMEOUT_SECONDS_PER_KEY
        )

    def _find_blocks(self, indices: Sequence[int], window_length: int) -> LookupResult:
        """Queries indices in windows that double in length, and stops after a window with a missing block."""
        result, key_count = LookupResult(), len(self._expected_sizes)
        while window := indices[:window_length]:
            sizes = self._store.get_sizes(
                [
                    key
                    for index in window
                    for shard in self._shards
                    for key in shard.get_keys(self._block_hashes[index])
                ]
            )
            for position, index in enumerate(window):
                block_sizes = sizes[position * key_count : (position + 1) * key_count]
                if block_sizes == self._expected_sizes:
                    result.present_indices.add(index)
                elif None not in block_sizes:
                    result.wrong_size_indices.add(index)
            if None in sizes:
                break
            indices, window_length = indices[window_length:], 2 * window_length
        return result
