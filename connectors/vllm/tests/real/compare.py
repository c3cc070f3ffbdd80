"""Compares this connector with vLLM's ExampleConnector on a warm store and on a corrupted one.

Run it as `PYTHONPATH=tests python tests/real/compare.py`. Both servers get any extra flags.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from corruption import flip_bit
from servers import RedisServer
from vllm_server import VllmServer, build_connector_flags, generate_prompt

ROUND_COUNT = 51
FLIPPED_BYTE_OFFSET = -4096 + 3  # from the end of a value: the exponent byte of a float


def measure_first_token_ms(engine: VllmServer, prompt: list[int]) -> float:
    engine.reset_prefix_cache()
    start_time = time.perf_counter()
    with engine.open_request(
        "/v1/completions", {"prompt": prompt, "max_tokens": 1, "stream": True}
    ) as response:
        response.readline()
        return 1000 * (time.perf_counter() - start_time)


def compare_latency(engines: dict[str, VllmServer], prompt: list[int]) -> None:
    cold_ms = {name: measure_first_token_ms(engine, prompt) for name, engine in engines.items()}
    warm_ms = [
        {name: measure_first_token_ms(engine, prompt) for name, engine in engines.items()}
        for _ in range(ROUND_COUNT)
    ]
    for name in engines:
        first_quartile, median, third_quartile = statistics.quantiles([times[name] for times in warm_ms])
        quartiles = f"{median:.0f} ms ({first_quartile:.0f} to {third_quartile:.0f})"
        print(f"{len(prompt)} tokens, {name}: cold {cold_ms[name]:.0f} ms, warm {quartiles}")


def describe_outcome(engine: VllmServer, prompt: list[int], expected) -> str:
    engine.reset_prefix_cache()
    try:
        completion = engine.complete_prompt(prompt, 8)
    except (OSError, RuntimeError) as error:
        error_count = engine.log_path.read_text().count("EngineDeadError")
        return f"fails ({error}); its log has {error_count} EngineDeadError"
    return (
        f"same tokens {completion.token_ids == expected.token_ids}, "
        f"same logprobs {completion.logprobs == expected.logprobs}, counters {completion.counters}"
    )


def compare_corruption_handling(
    kvrelay_server: VllmServer, redis: RedisServer, example_server: VllmServer, storage_directory: Path
) -> None:
    prompt = generate_prompt(9, 200)
    redis.client.flushall()
    existing_files = set(storage_directory.glob("*/*"))
    expected = {engine: engine.complete_prompt(prompt, 8) for engine in (kvrelay_server, example_server)}
    kvrelay_server.reset_prefix_cache()
    name, file = redis.client.randomkey(), min(set(storage_directory.glob("*/*")) - existing_files)

    def print_outcomes(scenario: str) -> None:
        print(f"{scenario}, kvrelay: {describe_outcome(kvrelay_server, prompt, expected[kvrelay_server])}")
        print(f"{scenario}, example: {describe_outcome(example_server, prompt, expected[example_server])}")
        kvrelay_server.reset_prefix_cache()

    print_outcomes("intact")
    data = bytearray(file.read_bytes())
    data[FLIPPED_BYTE_OFFSET] ^= 1
    file.write_bytes(data)
    flip_bit(redis.client.strlen(name) + FLIPPED_BYTE_OFFSET)(redis.client, name)
    print_outcomes("a flipped bit")
    print_outcomes("the next request")
    file.write_bytes(data[:-1])
    redis.client.set(name, redis.client.get(name)[:-1])
    print_outcomes("truncated")


def main() -> None:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        redis = RedisServer(directory)
        stack.callback(redis.stop)
        config = {
            "kv_connector": "ExampleConnector",
            "kv_role": "kv_both",
            "kv_load_failure_policy": "recompute",
        }
        config["kv_connector_extra_config"] = {"shared_storage_path": str(directory / "files")}

        def start_server(name: str, *flags: str) -> VllmServer:
            # With one thread, ExampleConnector would use one core, and this connector two, with Redis.
            return stack.enter_context(
                VllmServer(directory / name, *flags, *sys.argv[1:], thread_count=os.cpu_count())
            )

        kvrelay_server = start_server("kvrelay", *build_connector_flags(redis.url))
        example_server = start_server("example", "--kv-transfer-config", json.dumps(config))
        for engine in kvrelay_server, example_server:
            engine.complete_prompt([1] * 40, 2)  # the first request is slow
        for length in 260, 1028:
            compare_latency(
                {"kvrelay": kvrelay_server, "example": example_server}, generate_prompt(length, length)
            )
        compare_corruption_handling(kvrelay_server, redis, example_server, directory / "files")


if __name__ == "__main__":
    main()
