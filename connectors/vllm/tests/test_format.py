from pathlib import Path

import pytest

from kvrelay_vllm.block import Fault, Shape
from kvrelay_vllm.keys import (
    BlockHashChain,
    Key,
    MultimodalItem,
    compute_block_hash,
    compute_digest,
    compute_identifier,
)
from kvrelay_vllm.shard import Shard

VECTORS_PATH = Path(__file__).parents[3] / "kvstore/testdata/vectors.txt"
KEY = Key(
    compute_identifier("example", "bf16", "16"),
    compute_block_hash(compute_digest("acme", "sél"), [1, 2, 3, 49151]),
)
SMALL_SHAPE = Shape("float32", 1, 1, 1, 2, 16)


def build_value(shape):
    payload = bytes(index % 251 for index in range(shape.payload_size))
    return bytearray(shape.build_header(KEY, payload) + payload)


def verify_value(key, value):
    return SMALL_SHAPE.verify(key, value[:64], value[64:])


def test_encoding_matches_the_go_test_vectors():
    assert dict(line.split() for line in VECTORS_PATH.read_text().splitlines()) == {
        "namespace": KEY.namespace.hex(),
        "empty-root": compute_digest("", "").hex(),
        "root": compute_digest("acme", "sél").hex(),
        "first": KEY.block_hash.hex(),
        "second": compute_block_hash(KEY.block_hash, range(100)).hex(),
        "name": str(KEY),
        "small": build_value(SMALL_SHAPE)[:64].hex(),
        "large": build_value(Shape("bfloat16", 30, 3, 16, 64, 368640))[:64].hex(),
        "opaque": build_value(Shape("bfloat16", 2, 3, 4, 5, 512, compute_identifier("example layout")))[
            :64
        ].hex(),
    }


def test_verify_detects_every_flipped_bit():
    assert verify_value(KEY, build_value(SMALL_SHAPE)) is None
    for bit in range(8 * SMALL_SHAPE.value_size):
        value = build_value(SMALL_SHAPE)
        value[bit // 8] ^= 1 << bit % 8
        assert verify_value(KEY, value) == (Fault.HEADER if bit < 8 * 48 else Fault.CHECKSUM)


def test_verify_rejects_a_wrong_key_or_length():
    value = build_value(SMALL_SHAPE)
    assert verify_value(KEY._replace(block_hash=bytes(32)), value) == Fault.CHECKSUM
    assert verify_value(KEY._replace(namespace=bytes(16)), value) == Fault.CHECKSUM
    assert {verify_value(KEY, resized_value) for resized_value in (b"", value[:-1], value + b"\0")} == {
        Fault.SIZE
    }


@pytest.mark.parametrize(
    ("payload_size", "expected"),
    [(16, [16]), ((3 << 20) - 1, [(3 << 20) - 1]), (3 << 20, [3 << 19] * 2), (20 << 20, [2 << 20] * 10)],
)
def test_payload_is_split_into_parts_near_2_mib(payload_size, expected):
    shard = Shard(KEY.namespace, Shape("float32", 1, 1, 1, 2, payload_size))
    assert [part.shape.payload_size for part in shard.parts] == expected


def test_no_element_is_split_between_parts():
    shard = Shard(KEY.namespace, Shape("bfloat16", 36, 8, 64, 128, 9 << 20))  # a block of Qwen3-8B
    assert [part.offset for part in shard.parts] == [0, 1887432, 3774872, 5662304, 7549744]
    assert sum(part.shape.payload_size for part in shard.parts) == 9 << 20


def test_part_keys_match_the_documented_format():
    assert Shard(KEY.namespace, SMALL_SHAPE).get_keys(KEY.block_hash) == [KEY]
    assert Shard(KEY.namespace, Shape("float32", 1, 1, 1, 2, 4 << 20)).get_keys(KEY.block_hash) == [
        Key(KEY.namespace, compute_digest(KEY.block_hash.hex(), suffix)) for suffix in ("0/2", "1/2")
    ]


def test_text_block_hashes_match_the_documented_format():
    first_hash = compute_block_hash(compute_digest("", "salt"), [1, 2])
    hash_chain = BlockHashChain(2, "salt")
    assert hash_chain.get_block_hashes([1, 2, 3], 0, 1) == [first_hash]
    assert hash_chain.get_block_hashes([1, 2, 3, 4], 1, 2) == [compute_block_hash(first_hash, [3, 4])]


def test_salts_and_adapters_produce_distinct_hashes():
    chains = [
        BlockHashChain(2),
        BlockHashChain(2, "a"),
        BlockHashChain(2, "\ud800"),
        BlockHashChain(2, adapter_digest="a"),
        BlockHashChain(2, "a", "a"),
    ]
    assert len(
        {block_hash for hash_chain in chains for block_hash in hash_chain.get_block_hashes([0] * 4, 0, 2)}
    ) == 2 * len(chains)


def test_multimodal_item_changes_hashes_from_its_first_block():
    media = [
        [],
        [MultimodalItem(2, 2, "cat")],
        [MultimodalItem(2, 2, "dog")],
        [MultimodalItem(3, 2, "cat")],
        [MultimodalItem(2, 1, "cat")],
    ]
    hashes_by_block = zip(
        *(BlockHashChain(2, multimodal_items=items).get_block_hashes([0] * 6, 0, 3) for items in media),
        strict=True,
    )
    assert [len(set(block_hashes)) for block_hashes in hashes_by_block] == [1, 5, 5]
