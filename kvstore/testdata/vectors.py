"""Prints the test vectors of docs/block-format.md, without using kvrelay's code.

Run `python vectors.py > vectors.txt`; it needs the package xxhash.
"""

import hashlib
import struct

import xxhash

BF16, F32 = 1, 3


def hash_strings(*parts: str) -> bytes:
    encoded_parts = [part.encode() for part in parts]
    return hashlib.sha256(b"".join(struct.pack("<Q", len(part)) + part for part in encoded_parts)).digest()


def compute_block_hash(parent_hash: bytes, tokens: list[int]) -> bytes:
    return hashlib.sha256(parent_hash + struct.pack(f"<{len(tokens)}i", *tokens)).digest()


def encode_header(
    key: bytes,
    dtype: int,
    shape: tuple[int, int, int, int],
    payload_size: int,
    layout: bytes = bytes(16),
) -> bytes:
    payload = bytes(i % 251 for i in range(payload_size))
    fields = struct.pack("<4sHH4IQ16s", b"KVRB", 1, dtype, *shape, payload_size, layout)
    return fields + xxhash.xxh3_128_digest(payload + fields + key)


def main() -> None:
    namespace = hash_strings("example", "bf16", "16")[:16]
    root_hash = hash_strings("acme", "sél")
    first_hash = compute_block_hash(root_hash, [1, 2, 3, 49151])
    second_hash = compute_block_hash(first_hash, list(range(100)))
    key = namespace + first_hash
    vectors = {
        "namespace": namespace.hex(),
        "empty-root": hash_strings("", "").hex(),
        "root": root_hash.hex(),
        "first": first_hash.hex(),
        "second": second_hash.hex(),
        "name": f"kvrelay:kv:{namespace.hex()}:{first_hash.hex()}",
        "small": encode_header(key, F32, (1, 1, 1, 2), 16).hex(),
        "large": encode_header(key, BF16, (30, 3, 16, 64), 368640).hex(),
        "opaque": encode_header(key, BF16, (2, 3, 4, 5), 512, hash_strings("example layout")[:16]).hex(),
    }
    for name, value in vectors.items():
        print(f"{name:<11}{value}")


if __name__ == "__main__":
    main()
