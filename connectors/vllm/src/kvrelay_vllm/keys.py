"""Block keys, as specified in docs/block-format.md."""

import hashlib
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

KEY_PREFIX = "kvrelay:kv:"


def compute_digest(*parts: str) -> bytes:
    """Returns the SHA-256 of parts, each with a length prefix."""
    hasher = hashlib.sha256()
    for part in parts:
        encoded = part.encode(errors="surrogatepass")  # a salt from JSON may contain a lone surrogate
        hasher.update(struct.pack("<Q", len(encoded)) + encoded)
    return hasher.digest()


def compute_identifier(*parts: str) -> bytes:
    """Returns the 16-byte namespace or layout identifier of parts."""
    return compute_digest(*parts)[:16]


def compute_block_hash(parent_hash: bytes, token_ids: Sequence[int]) -> bytes:
    return hashlib.sha256(parent_hash + struct.pack(f"<{len(token_ids)}i", *token_ids)).digest()


class Key(NamedTuple):
    namespace: bytes
    block_hash: bytes

    def __str__(self) -> str:
        return f"{KEY_PREFIX}{self.namespace.hex()}:{self.block_hash.hex()}"


class MultimodalItem(NamedTuple):
    """An image or audio input. Its placeholder tokens do not depend on its content."""

    offset: int
    length: int
    content_identifier: str


class BlockHashChain:
    """Computes and caches the chained block hashes of one sequence.

    A hash also covers the lookahead_count tokens after its block, on which a drafter's K and V depend.
    """

    def __init__(
        self,
        block_size: int,
        salt: str = "",
        adapter_digest: str = "",
        multimodal_items: Iterable[MultimodalItem] = (),
        lookahead_count: int = 0,
    ):
        self.block_size, self.lookahead_count = block_size, lookahead_count
        # The tenant is empty: the gateway includes it in the salt.
        self._root_hash = (
            compute_digest("", salt, "lora", adapter_digest) if adapter_digest else compute_digest("", salt)
        )
        self._block_hashes: list[bytes] = []
        self._items_by_block: dict[int, list[MultimodalItem]] = {}
        for item in sorted(multimodal_items):
            block_index = max(item.offset - lookahead_count, 0) // block_size
            self._items_by_block.setdefault(block_index, []).append(item)

    def get_block_hashes(self, token_ids: Sequence[int], start_index: int, stop_index: int) -> list[bytes]:
        """Returns the hashes of blocks [start_index, stop_index). token_ids must be append-only."""
        for index in range(len(self._block_hashes), stop_index):
            parent_hash = self._block_hashes[-1] if index else self._root_hash
            for item in self._items_by_block.get(index, ()):
                parent_hash = compute_digest(parent_hash.hex(), *map(str, item))
            start_position = index * self.block_size
            stop_position = start_position + self.block_size + self.lookahead_count
            self._block_hashes.append(
                compute_block_hash(parent_hash, token_ids[start_position:stop_position])
            )
        return self._block_hashes[start_index:stop_index]
