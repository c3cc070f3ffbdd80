"""Two vLLM processes share a Redis. Their output must equal that of vLLM without the connector.

Each test runs with the asynchronous scheduler, which is the default on a GPU, and with the synchronous one.
"""

import re
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
from corruption import CORRUPTIONS, flip_bit, swap_values
from servers import FaultProxy, RedisServer, wait_until
from vllm_server import (
    BLOCK_ALIGNED_FLAGS,
    BLOCK_SIZE,
    Completion,
    VllmServer,
    build_connector_flags,
    build_counters,
    generate_prompt,
)

LONG_PREFIX, SHORT_PREFIX = "Hi " * 1000, "Hey " * 500
SHARED_PREFIX_PROMPTS = [LONG_PREFIX + "Hello, my name is", LONG_PREFIX + "The capital of France is"]
SHARED_PREFIX_PROMPTS += [SHORT_PREFIX + "Your name is", SHORT_PREFIX + "The capital of China is"]
SHORT_PROMPT = generate_prompt(1, 6 * BLOCK_SIZE + 3)
BLOCK_ALIGNED_PROMPT = generate_prompt(2, 8 * BLOCK_SIZE)
# These fill the KV cache. The first needs another page a few steps after the second's prefill completes.
COMPETING_PROMPTS = [generate_prompt(3, 19 * BLOCK_SIZE - 23), generate_prompt(4, 20 * BLOCK_SIZE - 10)]


def assert_close(completions, expected):
    """For batches, in which vLLM's own logprobs differ by 1e-4 from those of an unbatched request."""
    for completion, reference in zip(completions, expected, strict=True):
        assert completion.token_ids == reference.token_ids
        assert completion.logprobs == pytest.approx(reference.logprobs, abs=1e-3)


class Fleet:
    def __init__(self, redis: RedisServer, proxy: FaultProxy, prefill: VllmServer, decode: VllmServer):
        self.redis, self.proxy, self.prefill, self.decode = redis, proxy, prefill, decode

    def run_prefill(self, prompt) -> dict[str, bytes]:
        """Returns the prompt's blocks, once the prefill stage has saved them."""
        key_names = self.prefill.get_key_names(prompt)
        self.prefill.complete_prompt(prompt, 1, stream=False)
        wait_until(lambda: self.redis.client.exists(*key_names) == len(key_names))
        return dict(zip(key_names, self.redis.client.mget(key_names), strict=True))

    def decode_uncached(self, prompt, max_tokens: int, **parameters):
        self.decode.reset_prefix_cache()
        return self.decode.complete_prompt(prompt, max_tokens, **parameters)

    def has_blocks(self, blocks: dict[str, bytes]) -> bool:
        self.decode.reset_prefix_cache()  # waits for pending saves
        return self.redis.client.mget(blocks) == list(blocks.values())

    def wait_for_store_state(self, is_up: bool) -> None:
        for engine in self.prefill, self.decode:
            wait_until(
                lambda engine=engine: (
                    engine.complete_prompt([1], 1) and engine.get_metric("vllm:kvrelay_store_up") == is_up
                ),
                60,
            )
            # The scheduler and the worker each have a Store, and the metric covers only the scheduler's.
            wait_until(
                lambda engine=engine: (
                    len(re.findall("The store .* is up", log := engine.log_path.read_text()))
                    == len(re.findall("The store .* is down", log))
                    or not is_up
                ),
                60,
            )


@pytest.fixture(scope="module")
def reference_server(tmp_path_factory):
    """Does not wait for the server, so that it starts concurrently with the fleet."""
    log_path = tmp_path_factory.mktemp("reference") / "log"
    server = VllmServer(log_path, *BLOCK_ALIGNED_FLAGS, "--no-async-scheduling", "--no-enable-prefix-caching")
    yield server
    server.stop()


@pytest.fixture(scope="module")
def get_expected(reference_server):
    """Returns a function that returns the completion of vLLM without the connector."""
    reference_server.wait_until_ready()
    complete_once = cache(reference_server.complete_prompt)
    return lambda prompt, max_tokens: complete_once(
        prompt if isinstance(prompt, str) else tuple(prompt), max_tokens
    )


@pytest.fixture(scope="module", params=["async", pytest.param("sync", marks=pytest.mark.long)])
def scheduler(request):
    return request.param


@pytest.fixture(scope="module")
def shared_fleet(scheduler, reference_server, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fleet")
    flags = *BLOCK_ALIGNED_FLAGS, "--async-scheduling" if scheduler == "async" else "--no-async-scheduling"
    with ExitStack() as stack:
        redis = RedisServer(directory)
        stack.callback(redis.stop)
        proxy = FaultProxy(redis.port)
        stack.callback(proxy.stop)
        prefill = VllmServer(directory / "prefill", *build_connector_flags(redis.url), *flags)
        stack.callback(prefill.stop)
        decode = VllmServer(directory / "decode", *build_connector_flags(proxy.url), *flags)
        stack.callback(decode.stop)
        prefill.wait_until_ready()
        decode.wait_until_ready()
        yield Fleet(redis, proxy, prefill, decode)


@pytest.fixture
def fleet(shared_fleet):
    """Flushes Redis but not the prefill server's cache, so tests also cover saving locally cached blocks."""
    shared_fleet.redis.client.flushall()
    yield shared_fleet
    shared_fleet.proxy.clear_fault()
    shared_fleet.decode.reset_prefix_cache()


@pytest.mark.parametrize("stream", [False, True])
def test_a_second_process_loads_the_blocks_of_the_first(fleet, get_expected, stream):
    fleet.run_prefill(SHORT_PROMPT)
    initial_count = fleet.decode.get_metric("vllm:kvrelay_kv_blocks_loaded_total")
    completion = fleet.decode_uncached(SHORT_PROMPT, 4, stream=stream)
    assert (completion, completion.counters) == (
        get_expected(SHORT_PROMPT, 4),
        build_counters(loaded_block_count=6),
    )
    wait_until(lambda: fleet.decode.get_metric("vllm:kvrelay_kv_blocks_loaded_total") == initial_count + 6)


def test_prefill_stage_responds_before_its_saves_and_the_decode_stage_waits(fleet, get_expected):
    # The servers swap roles, since only fleet.decode is behind the proxy.
    prompt = generate_prompt(6, 2 * BLOCK_SIZE + 1)
    expected, last_key = get_expected(prompt, 4), fleet.decode.get_key_names(prompt)[1]
    released = threading.Event()

    def stall_save(data):
        if b"SET" in data and last_key.encode() in data:
            released.wait(30)
        return data

    def count_key_lookups():
        return fleet.redis.client.info("commandstats").get("cmdstat_strlen", {"calls": 0})["calls"]

    fleet.proxy.on_request = stall_save
    transfer_params = fleet.decode.complete_prompt(prompt, 1).transfer_params
    assert (transfer_params["kvrelay_pending_key"], fleet.redis.client.exists(last_key)) == (last_key, 0)
    fleet.redis.client.config_resetstat()
    with ThreadPoolExecutor() as executor:
        decode_stage = executor.submit(
            fleet.prefill.complete_prompt, prompt, 4, kv_transfer_params=transfer_params
        )
        wait_until(lambda: count_key_lookups() > 2)  # the first lookup has two keys
        released.set()
    completion = decode_stage.result()
    assert (completion, completion.counters) == (expected, build_counters(loaded_block_count=2))


def test_chat_stream_has_counters_on_its_final_chunk(fleet):
    body = {"messages": [{"role": "user", "content": "Count. " * 30}]}
    (response,) = fleet.prefill.fetch_chunks("/v1/chat/completions", max_tokens=1, **body)
    prompt_tokens = response["usage"]["prompt_tokens"]
    body["kv_transfer_params"] = response["kv_transfer_params"]
    chunks = fleet.decode.fetch_chunks("/v1/chat/completions", max_tokens=3, stream=True, **body)
    assert chunks[-1]["kv_transfer_params"] == {
        "kvrelay": build_counters(loaded_block_count=prompt_tokens // BLOCK_SIZE)
    }
    assert not any(chunk.get("kv_transfer_params") for chunk in chunks[:-1])


@pytest.mark.parametrize("is_batched", [False, True])
@pytest.mark.parametrize("is_corrupted", [False, True])
@pytest.mark.long
def test_load_failure_recovery(fleet, get_expected, is_corrupted, is_batched):
    blocks = [fleet.run_prefill(prompt) for prompt in SHARED_PREFIX_PROMPTS]
    corrupted_blocks = blocks[0] if is_corrupted else {}
    for key_name in corrupted_blocks:
        flip_bit(1000)(fleet.redis.client, key_name)
    if is_batched:
        completions = fleet.decode.complete_prompts(SHARED_PREFIX_PROMPTS, 11)
        assert_close(completions, [get_expected(prompt, 11) for prompt in SHARED_PREFIX_PROMPTS])
        assert max(completion.counters["blocks_bad"] for completion in completions) == len(corrupted_blocks)
    else:
        completions = [fleet.decode_uncached(prompt, 11) for prompt in SHARED_PREFIX_PROMPTS]
        assert completions == [get_expected(prompt, 11) for prompt in SHARED_PREFIX_PROMPTS]
        first_counters = (
            build_counters(
                bad_block_count=len(corrupted_blocks),
                recomputed_token_count=len(corrupted_blocks) * BLOCK_SIZE,
            )
            if is_corrupted
            else build_counters(len(blocks[0]))
        )
        assert [completion.counters for completion in completions] == [first_counters] + [
            build_counters(len(prompt_blocks)) for prompt_blocks in blocks[1:]
        ]
    fleet.decode.reset_prefix_cache()
    assert fleet.decode_uncached(SHARED_PREFIX_PROMPTS[0], 1).counters == build_counters(len(blocks[0]))


def test_a_preempted_request_reloads_the_saves_that_were_queued(fleet, get_expected):
    delayed_key = fleet.decode.get_key_names(COMPETING_PROMPTS[1])[16].encode()

    def delay_save(data):
        if re.search(rb"SET\r\n\$\d+\r\n" + delayed_key, data):
            time.sleep(1.5)  # its page stays allocated during the preemption
        return data

    fleet.proxy.on_request = delay_save
    dropped_count = fleet.decode.get_metric("vllm:kvrelay_kv_blocks_dropped_total")
    completions = fleet.decode.complete_prompts(COMPETING_PROMPTS, 90)
    assert_close(completions, [get_expected(prompt, 90) for prompt in COMPETING_PROMPTS])
    preempted_counters = max(completions, key=lambda completion: completion.counters["preemptions"]).counters
    assert preempted_counters["blocks_loaded"] >= 2
    assert preempted_counters == build_counters(preempted_counters["blocks_loaded"], preemption_count=1)
    fleet.decode.reset_prefix_cache()
    assert fleet.decode.get_metric("vllm:kvrelay_kv_blocks_dropped_total") == dropped_count
    for prompt, completion in zip(COMPETING_PROMPTS, completions, strict=True):
        assert all(
            map(fleet.redis.client.exists, fleet.decode.get_key_names(prompt + completion.token_ids[:-1]))
        )


def test_block_completed_by_the_last_step_is_saved_only_if_its_token_ids_are_known(fleet, scheduler):
    # The asynchronous scheduler plans the last step before the previous step's token has been sampled.
    prompt = generate_prompt(5, 2 * BLOCK_SIZE - 1)
    completion = fleet.decode_uncached(prompt, 2)
    fleet.decode.reset_prefix_cache()  # waits for pending saves
    key_names = fleet.decode.get_key_names(prompt + completion.token_ids)
    assert list(map(fleet.redis.client.exists, key_names)) == [True, scheduler == "sync"]


@pytest.mark.long
def test_prompt_logprobs_are_computed_although_the_prompt_is_stored(fleet, reference_server):
    fleet.run_prefill(SHORT_PROMPT)
    reference_server.wait_until_ready()
    body = {"prompt": SHORT_PROMPT, "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
    (actual,) = fleet.decode.fetch_chunks("/v1/completions", **body)
    (expected,) = reference_server.fetch_chunks("/v1/completions", **body)
    assert len(expected["choices"][0]["prompt_logprobs"]) == len(SHORT_PROMPT)
    assert actual["choices"][0]["prompt_logprobs"] == expected["choices"][0]["prompt_logprobs"]
    assert actual["kv_transfer_params"]["kvrelay"] == build_counters()


@pytest.mark.long
def test_fully_stored_prompt_computes_one_token(fleet, get_expected):
    # A one-token step rounds differently from a longer one. So the prompt ends with a generated token,
    # which the reference has also computed in a one-token step.
    reference = get_expected(BLOCK_ALIGNED_PROMPT[:-1], 5)
    fleet.prefill.complete_prompt(BLOCK_ALIGNED_PROMPT[:-1], 3)
    fleet.prefill.reset_prefix_cache()  # waits for pending saves
    completion = fleet.decode_uncached(BLOCK_ALIGNED_PROMPT[:-1] + reference.token_ids[:1], 4)
    assert (completion, completion.counters) == (
        Completion(reference.token_ids[1:], reference.logprobs[1:]),
        build_counters(loaded_block_count=8),
    )


@pytest.mark.parametrize("index", [0, 3, pytest.param(5, marks=pytest.mark.long)])
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=() if kind == "payload bit flip" else pytest.mark.long)
        for kind in CORRUPTIONS
    ],
)
def test_corrupted_block_is_recomputed_and_repaired(fleet, get_expected, kind, index):
    corrupt, reason = CORRUPTIONS[kind]
    blocks = fleet.run_prefill(SHORT_PROMPT)
    corrupt(fleet.redis.client, list(blocks)[index])
    bad_block_series = "vllm:kvrelay_kv_blocks_bad_total", f'reason="{reason}"'
    initial_count = fleet.decode.get_metric(*bad_block_series)
    completion = fleet.decode_uncached(SHORT_PROMPT, 4)
    assert (completion, completion.counters) == (
        get_expected(SHORT_PROMPT, 4),
        build_counters(index, 1, (6 - index) * BLOCK_SIZE),
    )
    assert fleet.has_blocks(blocks)
    wait_until(lambda: fleet.decode.get_metric(*bad_block_series) == initial_count + 1)


@pytest.mark.long
def test_swapped_blocks_are_repaired(fleet, get_expected):
    blocks = fleet.run_prefill(SHORT_PROMPT)
    swap_values(fleet.redis.client, *list(blocks)[2:5:2])
    completion = fleet.decode_uncached(SHORT_PROMPT, 4)
    assert (completion, completion.counters) == (
        get_expected(SHORT_PROMPT, 4),
        build_counters(2, 2, 4 * BLOCK_SIZE),
    )
    assert fleet.has_blocks(blocks)


@pytest.mark.long
def test_missing_block_is_saved_again(fleet, get_expected):
    blocks = fleet.run_prefill(SHORT_PROMPT)
    fleet.redis.client.delete(list(blocks)[3])
    completion = fleet.decode_uncached(SHORT_PROMPT, 4)
    assert (completion, completion.counters) == (
        get_expected(SHORT_PROMPT, 4),
        build_counters(loaded_block_count=3),
    )
    assert fleet.has_blocks(blocks)


@pytest.mark.long
def test_another_process_continues_from_generated_blocks(fleet, get_expected):
    expected = get_expected(SHORT_PROMPT, BLOCK_SIZE + 2)
    # The last of these tokens ends a block, and its K and V were never computed.
    first_part = fleet.decode_uncached(SHORT_PROMPT, BLOCK_SIZE - 3)
    fleet.decode.reset_prefix_cache()
    fleet.prefill.reset_prefix_cache()
    second_part = fleet.prefill.complete_prompt(SHORT_PROMPT + first_part.token_ids, 5)
    assert second_part.counters == build_counters(loaded_block_count=6)
    assert first_part.token_ids + second_part.token_ids == expected.token_ids
    assert first_part.logprobs + second_part.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    assert fleet.decode_uncached(SHORT_PROMPT + expected.token_ids, 1).counters == build_counters(
        loaded_block_count=7
    )


@pytest.mark.long
def test_another_salt_misses(fleet):
    fleet.prefill.complete_prompt(SHORT_PROMPT, 1, cache_salt="a")
    fleet.prefill.reset_prefix_cache()  # waits for pending saves
    assert [
        fleet.decode_uncached(SHORT_PROMPT, 1, cache_salt=salt).counters["blocks_loaded"] for salt in "ba"
    ] == [0, 6]


@pytest.mark.long
def test_request_cancelled_during_a_load_frees_its_pages(fleet, get_expected):
    fleet.run_prefill(SHORT_PROMPT)
    read_started, cancelled = threading.Event(), threading.Event()

    def stall_read(data):
        if b"GETRANGE" in data:
            read_started.set()
            cancelled.wait()
        return data

    fleet.proxy.on_request = stall_read
    with fleet.decode.open_request("/v1/completions", {"prompt": SHORT_PROMPT, "stream": True}):
        assert read_started.wait(30)
    wait_until(lambda: fleet.decode.get_metric("vllm:num_requests_waiting") == 0)
    cancelled.set()
    assert fleet.decode.complete_prompt(BLOCK_ALIGNED_PROMPT, 4) == get_expected(BLOCK_ALIGNED_PROMPT, 4)


@pytest.mark.long
def test_kv_verify_command_checks_connector_blocks(fleet):
    corrupted_key = next(iter(fleet.run_prefill(SHORT_PROMPT)))
    verify_command = ["go", "run", "./cmd/kvrelay", "kv", "verify", "--store", fleet.redis.url]
    root = Path(__file__).parents[4]
    subprocess.run(verify_command, cwd=root, check=True)
    flip_bit(1000)(fleet.redis.client, corrupted_key)
    result = subprocess.run(verify_command, cwd=root, capture_output=True, text=True)
    assert (result.returncode, corrupted_key in result.stdout) == (1, True)


@pytest.mark.long
def test_connector_recovers_after_redis_restarts_empty(fleet, get_expected):
    blocks = fleet.run_prefill(SHORT_PROMPT)
    fleet.redis.stop()
    fleet.prefill.complete_prompt(SHORT_PROMPT, 1)
    completion = fleet.decode_uncached(SHORT_PROMPT, 4)
    assert (completion, completion.counters) == (get_expected(SHORT_PROMPT, 4), build_counters())
    fleet.wait_for_store_state(is_up=False)
    fleet.redis.start()
    fleet.wait_for_store_state(is_up=True)
    assert fleet.run_prefill(SHORT_PROMPT) == blocks
    assert fleet.decode_uncached(SHORT_PROMPT, 4).counters == build_counters(loaded_block_count=6)


@pytest.mark.long
def test_load_timeout_falls_back_to_recomputation(fleet, get_expected):
    fleet.run_prefill(SHORT_PROMPT)
    resumed = threading.Event()
    fleet.proxy.on_reply = lambda data: data if b"KVRB" not in data or resumed.wait() else None
    completion = fleet.decode_uncached(SHORT_PROMPT, 4)
    resumed.set()
    assert (completion, completion.counters) == (
        get_expected(SHORT_PROMPT, 4),
        build_counters(0, 6, 6 * BLOCK_SIZE),
    )
    fleet.wait_for_store_state(is_up=True)
    assert fleet.decode_uncached(SHORT_PROMPT, 4).counters == build_counters(loaded_block_count=6)
