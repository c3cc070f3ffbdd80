"""A fake vLLM engine that drives a Planner and its TransferWorkers one step at a time."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import count

from servers import wait_until

from kvrelay_vllm.block import Shape
from kvrelay_vllm.keys import BlockHashChain, Key, compute_digest, compute_identifier
from kvrelay_vllm.layer_set import LayerSet
from kvrelay_vllm.messages import Report
from kvrelay_vllm.planner import Planner
from kvrelay_vllm.shard import Shard
from kvrelay_vllm.transfer_worker import TransferWorker

BLOCK_SIZE = 4
PAGE_SIZE = 32
BLOCK_SHAPE = Shape("float32", 1, 1, BLOCK_SIZE, 1, PAGE_SIZE)


def get_key_names(token_ids, rank=0):
    block_hashes = BlockHashChain(BLOCK_SIZE).get_block_hashes(token_ids, 0, len(token_ids) // BLOCK_SIZE)
    return [str(Key(compute_identifier(str(rank)), block_hash)) for block_hash in block_hashes]


class FakeCopier:
    def __init__(self, cache, buffer_count, pages_per_buffer):
        self._cache = cache
        self.buffers = [memoryview(bytearray(pages_per_buffer * PAGE_SIZE)) for _ in range(buffer_count)]

    def read_pages(self, pages, buffer):
        self._cache.before_copy()
        buffer[: len(pages) * PAGE_SIZE] = b"".join(self._cache[page] for page in pages)

    def write_pages(self, pages, buffer):
        self._cache.before_copy()
        for index, page in enumerate(pages):
            self._cache[page] = bytes(buffer[index * PAGE_SIZE : (index + 1) * PAGE_SIZE])


class FakePages(dict):
    is_in_host_memory = True

    def create_copier(self, buffer_count, pages_per_buffer):
        return FakeCopier(self, buffer_count, pages_per_buffer)

    def record_fence(self):
        return lambda: None

    def before_copy(self):
        """A hook for fault injection."""


@dataclass
class FakeRequest:
    request_id: str
    all_token_ids: list[int]
    max_tokens: int
    num_prompt_tokens: int
    num_computed_tokens: int = 0
    num_preemptions: int = 0
    pages: list[int] = field(default_factory=list)


class FakeEngine:
    """The fake model fills each page with a hash of the token prefix, and verifies all earlier pages.

    It is also the planner's PagePool, and overwrites a page as soon as its last reference is released.
    """

    def __init__(self, store, rank_count=1):
        self.requests: dict[str, FakeRequest] = {}
        self.caches = [FakePages() for _ in range(rank_count)]
        self.shards = [Shard(compute_identifier(str(rank)), BLOCK_SHAPE) for rank in range(rank_count)]
        self.planner = Planner(
            store,
            [LayerSet(0, BLOCK_SIZE, self.shards, lambda token_count: 0)],
            self,
            keeps_valid_prefix=True,
        )
        self._workers = [TransferWorker(store, pair) for pair in zip(self.caches, self.shards, strict=True)]
        self._id_counter = count()
        self.reference_counts: Counter[int] = Counter()  # by allocated page
        self.loaded_request_ids: list[str] = []  # once for each rank
        self._bad_pages: set[int] = set()

    def close(self):
        for component in self.planner, *self._workers:
            component.close()

    def get_pages(self, request_id, group_index, indices):
        return [self.requests[request_id].pages[index] for index in indices]

    def retain_pages(self, pages):
        self.reference_counts.update(pages)

    def release_pages(self, pages):
        assert all(self.reference_counts[page] for page in pages)
        self.reference_counts -= Counter(pages)
        for cache in self.caches:
            cache.update({page: bytes(PAGE_SIZE) for page in pages if not self.reference_counts[page]})

    def add_request(self, token_ids, max_tokens=1, pending_key=None) -> FakeRequest:
        request = FakeRequest(str(next(self._id_counter)), list(token_ids), max_tokens, len(token_ids))
        self.requests[request.request_id] = request
        self.planner.add_request(request, BlockHashChain(BLOCK_SIZE), pending_key)
        return request

    def allocate_pages(self, request, local_token_count=0) -> int:
        """Returns the token count of the planned load."""

        def poll_loadable_token_count():
            token_count = self.planner.get_loadable_token_count(request.request_id, local_token_count)
            return self.run_step() if token_count is None else [token_count]

        (token_count,) = wait_until(poll_loadable_token_count)
        request.pages = [next(self._id_counter) for _ in range(len(request.all_token_ids) // BLOCK_SIZE + 8)]
        self.retain_pages(request.pages)
        self._compute_pages(request, 0, local_token_count)
        self.planner.admit_request(request.request_id, token_count)
        request.num_computed_tokens = local_token_count + token_count
        return token_count

    def admit_request(self, request, local_token_count=0):
        if not self.allocate_pages(request, local_token_count):
            return
        self.loaded_request_ids.clear()
        self.run_steps_until(lambda: self.loaded_request_ids.count(request.request_id) == len(self.caches))
        bad_offsets = [
            index * BLOCK_SIZE for index, page in enumerate(request.pages) if page in self._bad_pages
        ]
        request.num_computed_tokens = min(
            [request.num_computed_tokens, len(request.all_token_ids) - 1, *bad_offsets]
        )
        if request.num_computed_tokens:
            self.planner.admit_request(request.request_id, 0)
        else:
            self.release_pages(request.pages)
            self.admit_request(request)

    def preempt_request(self, request):
        self.release_pages(request.pages)
        request.num_computed_tokens, request.num_preemptions = 0, request.num_preemptions + 1

    def finish_request(self, request) -> dict[str, int]:
        self.release_pages(request.pages)
        return self.planner.finish_request(request)

    def run_step(self, request=None, token_count=0):
        plan = self.planner.build_plan({request.request_id: token_count} if request else {})
        report = Report()
        if request:
            self._compute_pages(
                request, request.num_computed_tokens, request.num_computed_tokens + token_count
            )
            request.num_computed_tokens += token_count
        for worker in self._workers:
            worker.start_loads(plan)
            worker.start_saves(plan)
            poll_result = worker.poll()
            self.loaded_request_ids += poll_result.loaded_request_ids
            self._bad_pages |= poll_result.bad_pages
            report += poll_result.report
        self.planner.apply_report(report)

    def run_steps_until(self, condition):
        wait_until(lambda: self.run_step() or condition())

    def wait_for_saves(self):
        self.run_steps_until(lambda: not self.planner.has_pending_saves)

    def run_prefill(self, request, chunk_size=1000):
        while remaining_count := len(request.all_token_ids) - request.num_computed_tokens:
            self.run_step(request, min(remaining_count, chunk_size))

    def serve_prefill(self, token_ids, local_token_count=0, chunk_size=1000) -> tuple[int, ...]:
        """Runs a prefill stage and its saves. Returns (blocks_loaded, blocks_bad, tokens_recomputed)."""
        request = self.add_request(token_ids)
        self.admit_request(request, local_token_count)
        self.run_prefill(request, chunk_size)
        counters = self.finish_request(request)
        self.wait_for_saves()
        return counters["blocks_loaded"], counters["blocks_bad"], counters["tokens_recomputed"]

    def _compute_pages(self, request, start_position, stop_position):
        for rank, cache in enumerate(self.caches):
            for index, page in enumerate(request.pages[: -(-stop_position // BLOCK_SIZE)]):
                block_end = min((index + 1) * BLOCK_SIZE, stop_position)
                content = compute_digest(str(rank), str(request.all_token_ids[:block_end]))
                assert block_end > start_position or cache[page] == content, (
                    f"rank {rank} has a wrong block {index}"
                )
                cache[page] = content
