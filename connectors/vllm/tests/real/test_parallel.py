"""Tensor parallelism. The model has three KV heads, so each of three ranks has one."""

import pytest
from corruption import flip_bit, swap_values
from servers import RedisServer
from vllm_server import (
    BLOCK_ALIGNED_FLAGS,
    BLOCK_SIZE,
    VllmServer,
    build_connector_flags,
    build_counters,
    generate_prompt,
)

pytestmark = pytest.mark.long

RANK_COUNT = 3
PROMPT = generate_prompt(1, 4 * BLOCK_SIZE + 3)


@pytest.fixture(scope="module")
def parallel_server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("parallel")
    redis = RedisServer(directory)
    try:
        with VllmServer(
            directory / "log",
            *build_connector_flags(redis.url),
            *BLOCK_ALIGNED_FLAGS,
            f"--tensor-parallel-size={RANK_COUNT}",
        ) as engine:
            reference = engine.complete_prompt(PROMPT, 3)
            assert reference.counters == build_counters()
            engine.reset_prefix_cache()
            shards = [engine.get_key_names(PROMPT, rank) for rank in range(RANK_COUNT)]
            stored_values = {
                key_name: redis.client.get(key_name) for key_names in shards for key_name in key_names
            }
            assert len(set(stored_values.values()) - {None}) == 4 * RANK_COUNT
            yield engine, redis.client, reference, shards, stored_values
    finally:
        redis.stop()


@pytest.mark.parametrize(
    ("corrupt", "expected"),
    [
        (lambda client, shards: None, build_counters(loaded_block_count=4)),
        (lambda client, shards: client.delete(shards[2][3]), build_counters(loaded_block_count=3)),
        (lambda client, shards: flip_bit(1000)(client, shards[1][0]), build_counters(0, 1, 4 * BLOCK_SIZE)),
        (
            lambda client, shards: [flip_bit(1000)(client, shards[rank][3 - rank]) for rank in (0, 2)],
            build_counters(1, 2, 3 * BLOCK_SIZE),
        ),
        (
            lambda client, shards: swap_values(client, shards[0][2], shards[1][2]),
            build_counters(2, 1, 2 * BLOCK_SIZE),
        ),
    ],
    ids=[
        "intact",
        "missing shard",
        "corrupted first block",
        "corruption in two ranks",
        "shards swapped between ranks",
    ],
)
def test_output_is_unchanged_and_every_shard_is_repaired(parallel_server, corrupt, expected):
    engine, client, reference, shards, stored_values = parallel_server
    corrupt(client, shards)
    completion = engine.complete_prompt(PROMPT, 3)
    engine.reset_prefix_cache()
    assert (completion, completion.counters) == (reference, expected)
    assert client.mget(stored_values) == list(stored_values.values())
