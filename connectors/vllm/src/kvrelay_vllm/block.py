"""Encoding and verification of block values, as specified in docs/block-format.md."""

import enum
import struct
from dataclasses import dataclass
from functools import cached_property

import xxhash

from .keys import Key

HEADER_SIZE = 64
DTYPE_CODES = {"bfloat16": 1, "float16": 2, "float32": 3}

_HEADER_STRUCT = struct.Struct("<4sHH4IQ16s")  # the header fields before the checksum


class Fault(enum.StrEnum):
    """The reason why a block that a lookup found cannot be used."""

    TIMEOUT = "timeout"
    ERROR = "error"
    VANISHED = "vanished"
    SIZE = "size"
    HEADER = "header"
    CHECKSUM = "checksum"


@dataclass(frozen=True)
class Shape:
    """The header fields of a block, except the checksum."""

    dtype: str
    layer_count: int
    head_count: int
    token_count: int
    head_size: int
    payload_size: int
    layout: bytes = bytes(16)

    @property
    def value_size(self) -> int:
        return HEADER_SIZE + self.payload_size

    def build_header(self, key: Key, payload: bytes | memoryview) -> bytes:
        hasher = xxhash.xxh3_128(payload)
        hasher.update(self._header_fields + key.namespace + key.block_hash)
        return self._header_fields + hasher.digest()

    def verify(self, key: Key, header: bytes | memoryview, payload: bytes | memoryview) -> Fault | None:
        """Returns None if header and payload are a valid block for key, and otherwise the Fault."""
        if (len(header), len(payload)) != (HEADER_SIZE, self.payload_size):
            return Fault.SIZE
        if header[: _HEADER_STRUCT.size] != self._header_fields:
            return Fault.HEADER
        if header != self.build_header(key, payload):
            return Fault.CHECKSUM
        return None

    @cached_property
    def _header_fields(self) -> bytes:
        dimensions = self.layer_count, self.head_count, self.token_count, self.head_size
        return _HEADER_STRUCT.pack(
            b"KVRB", 1, DTYPE_CODES[self.dtype], *dimensions, self.payload_size, self.layout
        )
