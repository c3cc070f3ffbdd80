"""The scheduler's view of vLLM's page allocator."""

from collections.abc import Sequence
from typing import Any


class VllmPagePool:
    """Implements planner.PagePool with the reference counts of a KVCacheManager's BlockPool."""

    def __init__(self, kv_cache_manager: Any):
        self._manager, self._block_pool = kv_cache_manager, kv_cache_manager.block_pool

    def get_pages(self, request_id: str, group_index: int, indices: Sequence[int]) -> list[int | None]:
        blocks = self._manager.get_blocks(request_id).blocks[group_index]
        return [None if blocks[index].is_null else blocks[index].block_id for index in indices]

    def retain_pages(self, pages: Sequence[int]) -> None:
        self._block_pool.touch([self._block_pool.blocks[page] for page in pages])

    def release_pages(self, pages: Sequence[int]) -> None:
        # vLLM evicts pages in the order of their release, and a prefix is more reusable than its tail.
        self._block_pool.free_blocks([self._block_pool.blocks[page] for page in reversed(pages)])
