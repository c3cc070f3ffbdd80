"""Maps one tensor-parallel rank's part of a block to Redis values."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from .block import Shape
from .keys import Key, compute_digest

# Redis transfers much larger values at a third of the rate, and serves no other client meanwhile.
_TARGET_VALUE_BYTES = 2 << 20
# Two workers can each write some parts of a block, with slightly different numbers. A number that took its
# bytes from both could be far from either, so a part starts at a multiple of every element size.
_PART_ALIGNMENT_BYTES = 8


class Part(NamedTuple):
    """A byte range of a block's payload. It is stored as one value, with its own header and checksum."""

    offset: int
    shape: Shape

    def get_payload(self, block_payload: memoryview) -> memoryview:
        return block_payload[self.offset : self.offset + self.shape.payload_size]


class Shard:
    """The namespace and the values of one rank's blocks."""

    def __init__(self, namespace: bytes, shape: Shape):
        self.namespace, self.payload_size = namespace, shape.payload_size
        self.token_count = shape.token_count
        part_count = max((shape.payload_size + _TARGET_VALUE_BYTES // 2) // _TARGET_VALUE_BYTES, 1)
        unaligned_offsets = [shape.payload_size * index // part_count for index in range(part_count)]
        offsets = [offset - offset % _PART_ALIGNMENT_BYTES for offset in unaligned_offsets]
        offsets.append(shape.payload_size)
        self.parts = [
            Part(start, replace(shape, payload_size=stop - start)) for start, stop in pairwise(offsets)
        ]

    def get_keys(self, block_hash: bytes) -> list[Key]:
        """Returns the key of each part."""
        if len(self.parts) == 1:
            return [Key(self.namespace, block_hash)]
        return [
            Key(self.namespace, compute_digest(block_hash.hex(), f"{index}/{len(self.parts)}"))
            for index in range(len(self.parts))
        ]
