"""The scheduler side: selects the blocks to load and to save. It never accesses page contents."""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from itertools import count
from typing import NamedTuple, Protocol

from .block import Fault
from .keys import BlockHashChain, Key
from .layer_set import LayerSet, find_longest_prefix, limit_prefix_length
from .lookup import Lookup, LookupResult
from .messages import Block, LoadResult, Plan, Report, SaveResult, Step
from .slow_store_detector import SlowStoreDetector
from .store import Store


class PagePool(Protocol):
    """vLLM's page allocator."""

    def get_pages(self, request_id: str, group_index: int, indices: Sequence[int]) -> Sequence[int | None]:
        """Returns the page of each block in indices, or None for one that is outside the attention window."""

    def retain_pages(self, pages: Sequence[int]) -> None:
        """Adds a reference to each page, so that it is not reused when its request ends or is preempted."""

    def release_pages(self, pages: Sequence[int]) -> None: ...


class Request(Protocol):
    """The attributes of vLLM's Request that the planner reads. vLLM updates them in place."""

    request_id: str
    all_token_ids: Sequence[int]
    max_tokens: int
    num_prompt_tokens: int
    num_computed_tokens: int
    num_preemptions: int


@dataclass
class Counters:
    blocks_loaded: int = 0
    blocks_bad: int = 0
    tokens_recomputed: int = 0


class _BlockIndex(NamedTuple):
    layer_set_index: int
    block_index: int


@dataclass
class _SchedulingState:
    """A request's state since its arrival or its last preemption. A position is a token index."""

    preemption_count: int
    lookups: list[Lookup] = field(default_factory=list)  # by layer set
    lookup_results: list[LookupResult] = field(default_factory=list)  # by layer set, once all are complete
    stored_positions: range = range(0)  # the stored tokens after vLLM's cached prefix
    load_positions: range = range(0)  # the prefix of stored_positions to load
    is_admitted: bool = False
    rank_results: list[LoadResult] = field(default_factory=list)
    next_save_position: int = 0  # blocks that end at or before it are stored or have planned saves


@dataclass
class _Sequence:
    request: Request
    hash_chain: BlockHashChain
    state: _SchedulingState
    pending_key: str | None  # the last block that another process is saving for this request
    counters: Counters = field(default_factory=Counters)
    pending_save_count: int = 0
    is_finished: bool = False


@dataclass
class _PendingSave:
    sequence: _Sequence
    preemption_count: int  # of the request, when the save was planned
    pages: list[int]
    first_blocks: list[_BlockIndex]  # of each layer set
    remaining_rank_count: int


class Planner:
    """Not thread-safe: only the scheduler thread calls it. Requests never added bypass the store."""

    def __init__(
        self, store: Store, layer_sets: Sequence[LayerSet], page_pool: PagePool, *, keeps_valid_prefix: bool
    ):
        """keeps_valid_prefix is whether vLLM uses a failed load's blocks up to the first bad one."""
        self._store, self._layer_sets, self._page_pool = store, layer_sets, page_pool
        self._keeps_valid_prefix, self._rank_count = keeps_valid_prefix, len(layer_sets[0].shards)
        # A loaded prefix ends at a multiple of this, and the counters count blocks of this size.
        self._block_size = math.lcm(*(layer_set.block_size for layer_set in layer_sets))
        self._sequences: dict[str, _Sequence] = {}
        self._lookup_executor = ThreadPoolExecutor(4, "kvrelay-lookup")
        self._slow_store_detector = SlowStoreDetector()
        self._loads: dict[str, list[Block]] = {}
        self._pending_saves: dict[int, _PendingSave] = {}
        self._save_ids = count()
        self._has_last_save_failed = False
        self._totals: Counter[str] = Counter()
        self.saves_paused = False  # on any rank, at the last step

    @property
    def has_pending_saves(self) -> bool:
        return bool(self._pending_saves)

    @property
    def has_pending_page_releases(self) -> bool:
        """Whether a save retains pages that its request no longer has."""
        return any(
            save.sequence.is_finished
            or save.preemption_count != save.sequence.request.num_preemptions
            or any(
                None in self._get_pages(save.sequence, layer_set_index, [block_index])
                for layer_set_index, block_index in save.first_blocks
            )
            for save in self._pending_saves.values()
        )

    def add_request(
        self, request: Request, hash_chain: BlockHashChain, pending_key: str | None = None
    ) -> None:
        """pending_key is the result of get_pending_key in the process that ran request's prefill stage."""
        self._sequences[request.request_id] = _Sequence(
            request, hash_chain, _SchedulingState(request.num_preemptions), pending_key
        )

    def get_loadable_token_count(self, request_id: str, local_token_count: int) -> int | None:
        """Returns the loadable token count after local_token_count, or None while the lookup is pending."""
        sequence = self._get_sequence(request_id)
        # vLLM calls again after a bad first block, and a second load could repeat indefinitely.
        if sequence is None or sequence.state.is_admitted:
            return 0
        state = sequence.state
        state.lookup_results = state.lookup_results or self._poll_lookups(sequence, local_token_count)
        if not state.lookup_results:
            return None
        max_token_count = max(self._get_max_prefix_length(sequence), local_token_count)
        positions = range(local_token_count, max_token_count + 1, self._block_size)
        stored_token_count = find_longest_prefix(self._layer_sets, state.lookup_results, positions)
        # vLLM accepts only a prefix, so valid blocks after a bad one cannot be used.
        present_indices = [result.present_indices for result in state.lookup_results]
        valid_token_count = find_longest_prefix(self._layer_sets, present_indices, positions)
        state.stored_positions = range(local_token_count, stored_token_count)
        state.load_positions = range(local_token_count, valid_token_count)
        return len(state.load_positions) if self._slow_store_detector.should_load(time.monotonic()) else 0

    def admit_request(self, request_id: str, token_count: int) -> None:
        """Records that vLLM has allocated the request's pages and expects a load of token_count tokens."""
        sequence = self._get_sequence(request_id)
        if sequence is None or sequence.state.is_admitted:  # vLLM calls again after a load completes
            return
        state = sequence.state
        state.is_admitted = True
        state.lookup_results = state.lookup_results or [LookupResult() for _ in self._layer_sets]
        size_faults = {
            self._get_position(block): Fault.SIZE
            for block in self._get_load_blocks(state.stored_positions)
            if block.block_index in state.lookup_results[block.layer_set_index].wrong_size_indices
        }
        self._update_counters(
            sequence, 0, size_faults, len(state.stored_positions) - len(state.load_positions)
        )
        if not token_count:
            self._totals["blocks_skipped"] += len(state.load_positions) // self._block_size
            return
        state.load_positions = state.load_positions[:token_count]  # vLLM can shorten the prefix
        self._loads[request_id] = []
        for layer_set_index, layer_set in enumerate(self._layer_sets):
            indices = layer_set.get_load_indices(state.load_positions.start, state.load_positions.stop)
            blocks = self._build_blocks(sequence, layer_set_index, indices)
            assert len(blocks) == len(indices), "vLLM has allocated no page for a block in the window"
            self._loads[request_id] += blocks.values()

    def build_plan(self, scheduled_token_counts: Mapping[str, int]) -> Plan:
        """Returns the plan of a step that computes scheduled_token_counts[request_id] tokens per request."""
        plan = Plan(Step(sum(scheduled_token_counts.values()), time.monotonic()), loads=self._loads)
        self._loads = {}
        for request_id, token_count in scheduled_token_counts.items():
            if sequence := self._get_sequence(request_id):
                self._plan_saves(plan, sequence, sequence.request.num_computed_tokens + token_count)
        return plan

    def apply_report(self, report: Report) -> None:
        now = time.monotonic()
        if report.steps:  # every rank has reported
            self.saves_paused = report.saves_paused
            step = report.steps[0]
            self._slow_store_detector.record_compute(step.token_count, now - step.planned_at)
        for save_result in report.saves:
            self._finish_save(save_result)
        for load_result in report.loads:
            if sequence := self._sequences.get(load_result.request_id):
                sequence.state.rank_results.append(load_result)
                if len(sequence.state.rank_results) == self._rank_count:
                    self._finish_load(sequence, now)

    def get_pending_key(self, request: Request) -> str | None:
        """Returns the key of a prefill stage's last block, if its decode stage should wait for saves."""
        sequence = self._sequences.get(request.request_id)
        if sequence is None or request.max_tokens > 2 or not sequence.pending_save_count:
            return None
        # The decode stage may have none of the generated tokens in its prompt.
        prompt_token_count = max(request.num_prompt_tokens - sequence.hash_chain.lookahead_count, 0)
        block_count = min(sequence.state.next_save_position, prompt_token_count) // self._block_size
        if not block_count or self._has_last_save_failed or self.saves_paused or not self._store.is_up:
            return None
        (block_hash,) = _get_block_hashes(sequence, self._block_size, [block_count - 1])
        return self._format_key(block_hash)

    def finish_request(self, request: Request) -> dict[str, int]:
        """Removes request, and returns its counters. Its pending saves continue."""
        counters = Counters()
        if sequence := self._sequences.pop(request.request_id, None):
            counters, sequence.is_finished = sequence.counters, True
            for lookup in sequence.state.lookups:
                lookup.cancel()
        return asdict(counters) | {"preemptions": request.num_preemptions}

    def pop_totals(self) -> dict[str, int]:
        """Returns and resets the totals. Bad blocks are keyed by their Fault."""
        totals, self._totals = self._totals, Counter()
        return dict(+totals)

    def close(self) -> None:
        self._lookup_executor.shutdown(cancel_futures=True)

    def _get_sequence(self, request_id: str) -> _Sequence | None:
        sequence = self._sequences.get(request_id)
        if sequence and sequence.state.preemption_count != sequence.request.num_preemptions:
            sequence.state = _SchedulingState(sequence.request.num_preemptions)
        return sequence

    def _get_max_prefix_length(self, sequence: _Sequence) -> int:
        token_count = limit_prefix_length(self._layer_sets, len(sequence.request.all_token_ids))
        return min(token_count, _count_hashable_tokens(sequence)) // self._block_size * self._block_size

    def _poll_lookups(self, sequence: _Sequence, local_token_count: int) -> list[LookupResult]:
        """Returns an empty list until every layer set has a result."""
        if sequence.pending_save_count:  # a preempted request loads the blocks of those saves
            return []
        state, token_count = sequence.state, _count_hashable_tokens(sequence)
        if not state.lookups:
            if token_count < self._block_size or not self._store.is_up:
                return [LookupResult() for _ in self._layer_sets]
            pending_token_count = self._pop_pending_token_count(sequence)
            for layer_set in self._layer_sets:
                # Locally cached blocks are looked up too, so that those that the store lacks are saved.
                indices = range(token_count // layer_set.block_size)
                block_hashes = _get_block_hashes(sequence, layer_set.block_size, indices)
                pending_indices = layer_set.get_load_indices(local_token_count, pending_token_count)
                state.lookups.append(
                    Lookup(
                        self._store, layer_set.shards, self._lookup_executor, block_hashes, pending_indices
                    )
                )
        results = [result for lookup in state.lookups if (result := lookup.poll()) is not None]
        return results if len(results) == len(state.lookups) else []

    def _pop_pending_token_count(self, sequence: _Sequence) -> int:
        """Returns 0 if pending_key belongs to another namespace or prompt, or if loads are being skipped."""
        pending_key, sequence.pending_key = sequence.pending_key, None
        if pending_key and self._slow_store_detector.should_load(time.monotonic()):
            indices = range(_count_hashable_tokens(sequence) // self._block_size)
            block_hashes = _get_block_hashes(sequence, self._block_size, indices)
            for index in reversed(indices):
                if self._format_key(block_hashes[index]) == pending_key:
                    return min((index + 1) * self._block_size, self._get_max_prefix_length(sequence))
        return 0

    def _format_key(self, block_hash: bytes) -> str:
        return str(Key(self._layer_sets[0].shards[0].namespace, block_hash))

    def _finish_save(self, result: SaveResult) -> None:
        self._totals.update(blocks_saved=result.written_count, blocks_dropped=result.dropped_count)
        if result.written_count or result.dropped_count:
            self._has_last_save_failed = result.dropped_count > 0
        save = self._pending_saves[result.save_id]
        save.remaining_rank_count -= 1
        if not save.remaining_rank_count:
            del self._pending_saves[result.save_id]
            save.sequence.pending_save_count -= 1
            self._page_pool.release_pages(save.pages)

    def _finish_load(self, sequence: _Sequence, now: float) -> None:
        state, positions = sequence.state, sequence.state.load_positions
        blocks = self._get_load_blocks(positions)
        faults: dict[int, Fault] = {}
        for rank_result in state.rank_results:
            for index, fault in rank_result.faults.items():
                faults[self._get_position(blocks[index])] = fault
                # Bad blocks count as missing, so that they are saved after recomputation.
                layer_set_index, block_index = blocks[index]
                state.lookup_results[layer_set_index].present_indices.discard(block_index)
        loaded_token_count = len(positions)
        if faults:
            loaded_token_count = min(faults) - positions.start if self._keeps_valid_prefix else 0
        self._update_counters(sequence, loaded_token_count, faults, len(positions) - loaded_token_count)
        elapsed_seconds = max(rank_result.elapsed_seconds for rank_result in state.rank_results)
        self._slow_store_detector.record_load(len(positions), elapsed_seconds, now)

    def _plan_saves(self, plan: Plan, sequence: _Sequence, computed_token_count: int) -> None:
        state = sequence.state
        # A step can compute tokens that are not in all_token_ids: draft tokens, which may be rejected, and
        # with asynchronous scheduling the token that the previous step is sampling.
        stop_position = min(computed_token_count, _count_hashable_tokens(sequence))
        blocks: list[Block] = []
        first_blocks = []
        for layer_set_index, layer_set in enumerate(self._layer_sets):
            indices = range(
                state.next_save_position // layer_set.block_size, stop_position // layer_set.block_size
            )
            present_indices = state.lookup_results[layer_set_index].present_indices
            missing_indices = [index for index in indices if index not in present_indices]
            if blocks_by_index := self._build_blocks(sequence, layer_set_index, missing_indices):
                blocks += blocks_by_index.values()
                first_blocks.append(_BlockIndex(layer_set_index, min(blocks_by_index)))
        state.next_save_position = stop_position
        if blocks:
            save_id = next(self._save_ids)
            plan.saves[save_id] = blocks
            pages = [block.page for block in blocks]
            self._page_pool.retain_pages(pages)
            self._pending_saves[save_id] = _PendingSave(
                sequence, state.preemption_count, pages, first_blocks, self._rank_count
            )
            sequence.pending_save_count += 1

    def _get_load_blocks(self, positions: range) -> list[_BlockIndex]:
        """Returns the blocks of a load of positions, in the load's order."""
        return [
            _BlockIndex(layer_set_index, block_index)
            for layer_set_index, layer_set in enumerate(self._layer_sets)
            for block_index in layer_set.get_load_indices(positions.start, positions.stop)
        ]

    def _get_position(self, block: _BlockIndex) -> int:
        """Returns the largest prefix length that excludes block."""
        position = block.block_index * self._layer_sets[block.layer_set_index].block_size
        return position - position % self._block_size

    def _get_pages(
        self, sequence: _Sequence, layer_set_index: int, indices: Sequence[int]
    ) -> Sequence[int | None]:
        group_index = self._layer_sets[layer_set_index].group_index
        return self._page_pool.get_pages(sequence.request.request_id, group_index, indices)

    def _build_blocks(
        self, sequence: _Sequence, layer_set_index: int, indices: Sequence[int]
    ) -> dict[int, Block]:
        """Returns, by index, the blocks in indices that have a page."""
        if not indices:
            return {}
        block_hashes = _get_block_hashes(sequence, self._layer_sets[layer_set_index].block_size, indices)
        pages = self._get_pages(sequence, layer_set_index, indices)
        return {
            index: Block(block_hash, page, layer_set_index)
            for index, block_hash, page in zip(indices, block_hashes, pages, strict=True)
            if page is not None
        }

    def _update_counters(
        self,
        sequence: _Sequence,
        loaded_token_count: int,
        faults: Mapping[int, Fault],
        recomputed_token_count: int,
    ) -> None:
        """faults is keyed by _get_position, so that a block counts once, whichever layer sets are bad."""
        loaded_block_count = loaded_token_count // self._block_size
        sequence.counters.blocks_loaded += loaded_block_count
        sequence.counters.blocks_bad += len(faults)
        sequence.counters.tokens_recomputed += recomputed_token_count
        self._totals.update(
            map(str, faults.values()),
            blocks_loaded=loaded_block_count,
            tokens_recomputed=recomputed_token_count,
        )


def _count_hashable_tokens(sequence: _Sequence) -> int:
    return max(len(sequence.request.all_token_ids) - sequence.hash_chain.lookahead_count, 0)


def _get_block_hashes(sequence: _Sequence, block_size: int, indices: Sequence[int]) -> list[bytes]:
    """indices must be ascending. A block that spans several of the chain's has the hash of the last one."""
    stride = block_size // sequence.hash_chain.block_size
    block_hashes = sequence.hash_chain.get_block_hashes(
        sequence.request.all_token_ids, indices[0] * stride, (indices[-1] + 1) * stride
    )
    return [block_hashes[(index - indices[0] + 1) * stride - 1] for index in indices]
