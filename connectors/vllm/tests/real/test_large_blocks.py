"""Blocks of 5.6 MiB on real vLLM. Each is stored as three values."""

import json
import subprocess
from pathlib import Path

import pytest
from corruption import flip_bit
from servers import RedisServer
from vllm_server import VllmServer, build_connector_flags, build_counters, generate_prompt

pytestmark = pytest.mark.long

BLOCK_SIZE = 128
PROMPT = generate_prompt(1, 2 * BLOCK_SIZE + 3)
# Keys and values that the connector of release 1bf6bb3 has written.
RELEASED_BLOCKS_PATH = Path(__file__).parents[1] / "testdata/released_blocks.json"


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    directory = tmp_path_factory.mktemp("large_blocks")
    redis = RedisServer(directory)
    flags = f"--block-size={BLOCK_SIZE}", f"--max-num-batched-tokens={BLOCK_SIZE}", "--max-num-seqs=16"
    try:
        with VllmServer(directory / "log", *build_connector_flags(redis.url), *flags) as engine:
            yield engine, redis
    finally:
        redis.stop()


def complete_and_save(engine):
    completion = engine.complete_prompt(PROMPT, 3)
    engine.reset_prefix_cache()  # waits for pending saves
    return completion


def test_output_is_unchanged_and_every_part_is_repaired(servers):
    engine, redis = servers
    redis.client.flushall()
    expected = complete_and_save(engine)
    stored_values = {key_name: redis.client.get(key_name) for key_name in redis.client.scan_iter()}
    assert (expected.counters, len(stored_values)) == (build_counters(), 6)
    completion = complete_and_save(engine)
    assert (completion, completion.counters) == (expected, build_counters(2))
    loaded_counts = []
    for key_name in stored_values:
        flip_bit(1000)(redis.client, key_name)
        completion = complete_and_save(engine)
        assert (completion, completion.counters["blocks_bad"]) == (expected, 1)
        assert redis.client.mget(stored_values) == list(stored_values.values())
        loaded_counts.append(completion.counters["blocks_loaded"])
    assert sorted(loaded_counts) == [0, 0, 0, 1, 1, 1]


def test_kv_commands_handle_parts_and_released_blocks(servers):
    engine, redis = servers

    def run_kv_command(*arguments):
        command = ["go", "run", "./cmd/kvrelay", "kv", *arguments, "--store", redis.url]
        result = subprocess.run(command, cwd=Path(__file__).parents[4], capture_output=True, text=True)
        return result.returncode, result.stdout

    redis.client.flushall()
    complete_and_save(engine)
    part_key = redis.client.randomkey().decode()
    released_blocks = json.loads(RELEASED_BLOCKS_PATH.read_text())
    redis.client.mset({key_name: bytes.fromhex(value) for key_name, value in released_blocks.items()})
    released_key = next(iter(released_blocks))

    stats_rows = [line.split()[:2] for line in run_kv_command("stats")[1].splitlines()]
    for key_name, value_count in (part_key, "6"), (released_key, "2"):
        assert [key_name.split(":")[2], value_count] in stats_rows
    assert run_kv_command("verify")[0] == 0
    for key_name in part_key, released_key:
        flip_bit(70)(redis.client, key_name)
    exit_code, output = run_kv_command("verify")
    assert (exit_code, part_key in output, released_key in output) == (1, True, True)
    assert (run_kv_command("purge", "--yes")[0], redis.client.dbsize()) == (0, 0)
