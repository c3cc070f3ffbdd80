"""Planner and TransferWorker together, on a real Redis."""

import threading
import time

import pytest
from corruption import CORRUPTIONS, flip_bit, swap_values
from fake_engine import BLOCK_SIZE, PAGE_SIZE, FakeEngine, get_key_names
from servers import wait_until

from kvrelay_vllm import lookup, memory, shard, slow_store_detector, transfer_worker
from kvrelay_vllm.keys import BlockHashChain
from kvrelay_vllm.slow_store_detector import SlowStoreDetector

PROMPT = list(range(6 * BLOCK_SIZE + 3))
KEY_NAMES = get_key_names(PROMPT)


@pytest.fixture
def start_engine(proxy, open_store, cleanup, monkeypatch):
    # Each transfer has several batches, and no load counts as slower than the fake model.
    monkeypatch.setattr(transfer_worker, "_BATCH_BYTES", 2 * PAGE_SIZE)
    monkeypatch.setattr(slow_store_detector, "_MIN_SLOW_LOAD_SECONDS", float("inf"))
    store = open_store(proxy.url)

    def create_engine(rank_count=1):
        engine = FakeEngine(store, rank_count)
        cleanup.callback(engine.close)
        return engine

    return create_engine


@pytest.fixture
def stored_values(start_engine, server):
    """Returns the values that a prefill stage has saved."""
    assert start_engine().serve_prefill(PROMPT) == (0, 0, 0)
    values = server.client.mget(KEY_NAMES)
    assert all(values)
    return values


class RequestBarrier:
    """Blocks the Redis requests that contain command until released_event is set."""

    def __init__(self, proxy, command):
        self.reached_event, self.released_event = threading.Event(), threading.Event()

        def block_request(data):
            if command in data:
                self.reached_event.set()
                self.released_event.wait()
            return data

        proxy.on_request = block_request


def start_prefill_stage(engine, token_ids=PROMPT, chunk_size=1000):
    """Returns the stage's pending key, without waiting for its saves."""
    request = engine.add_request(token_ids)
    engine.admit_request(request)
    engine.run_prefill(request, chunk_size)
    pending_key = engine.planner.get_pending_key(request)
    engine.finish_request(request)
    return pending_key


def test_another_engine_loads_the_blocks_and_writes_none(start_engine, stored_values):
    engine = start_engine()
    assert engine.serve_prefill(PROMPT) == (6, 0, 0)
    assert engine.serve_prefill(PROMPT[: 6 * BLOCK_SIZE]) == (6, 0, 0)
    assert engine.serve_prefill(PROMPT, local_token_count=2 * BLOCK_SIZE) == (4, 0, 0)
    assert engine.serve_prefill(PROMPT[: BLOCK_SIZE - 1]) == (0, 0, 0)
    assert engine.planner.pop_totals() == {"blocks_loaded": 16}


@pytest.mark.parametrize("chunk_size", [1, 3, 9])
def test_chunked_prefill_saves_every_block(start_engine, chunk_size):
    start_engine().serve_prefill(PROMPT, chunk_size=chunk_size)
    assert start_engine().serve_prefill(PROMPT) == (6, 0, 0)


@pytest.mark.parametrize("kind", CORRUPTIONS)
def test_corrupted_block_is_recomputed_and_repaired(start_engine, server, stored_values, kind):
    corrupt, reason = CORRUPTIONS[kind]
    for index in 0, 3, 5:
        corrupt(server.client, KEY_NAMES[index])
        engine = start_engine()
        assert engine.serve_prefill(PROMPT) == (index, 1, (6 - index) * BLOCK_SIZE)
        assert server.client.mget(KEY_NAMES) == stored_values
        totals = engine.planner.pop_totals()
        assert (totals[reason], totals["blocks_saved"]) == (1, 1)


def test_swapped_and_missing_blocks_are_repaired(start_engine, server, stored_values):
    swap_values(server.client, KEY_NAMES[1], KEY_NAMES[4])
    assert start_engine().serve_prefill(PROMPT) == (1, 2, 5 * BLOCK_SIZE)
    server.client.delete(KEY_NAMES[3])
    assert start_engine().serve_prefill(PROMPT) == (3, 0, 0)
    assert server.client.mget(KEY_NAMES) == stored_values


def test_block_deleted_between_lookup_and_read_is_recomputed(start_engine, server, proxy, stored_values):
    proxy.on_request = lambda data: (b"GETRANGE" in data and server.client.delete(KEY_NAMES[2]), data)[1]
    engine = start_engine()
    assert engine.serve_prefill(PROMPT) == (2, 1, 4 * BLOCK_SIZE)
    assert engine.planner.pop_totals()["vanished"] == 1


def test_unrepairable_first_block_is_loaded_only_once(start_engine, server, stored_values):
    flip_bit(70)(server.client, KEY_NAMES[0])
    server.client.config_set("maxmemory", 1)
    engine = start_engine()
    assert engine.serve_prefill(PROMPT) == (0, 1, 6 * BLOCK_SIZE)
    assert engine.planner.pop_totals()["blocks_dropped"] == 1


def test_paused_saves_are_dropped_and_reported_while_loads_continue(
    start_engine, server, stored_values, monkeypatch
):
    engine, prompts = start_engine(rank_count=2), ([number] * BLOCK_SIZE for number in range(10_000))

    def get_paused_after_step():
        engine.serve_prefill(next(prompts))
        return engine.planner.saves_paused

    assert not get_paused_after_step()
    monkeypatch.setattr(memory, "HOST_FRACTION", 1e-9)
    wait_until(get_paused_after_step)
    other_engine = start_engine()
    assert other_engine.serve_prefill(PROMPT + [7] * BLOCK_SIZE) == (6, 0, 0)
    assert other_engine.planner.pop_totals() == {"blocks_loaded": 6, "blocks_dropped": 1}
    server.client.config_set("maxmemory", "1gb")
    wait_until(lambda: not get_paused_after_step())


def test_blocks_of_the_local_cache_are_written_to_a_flushed_store(start_engine, server, stored_values):
    server.client.flushall()
    start_engine().serve_prefill(PROMPT, local_token_count=6 * BLOCK_SIZE)
    assert server.client.mget(KEY_NAMES) == stored_values


def test_a_hit_needs_every_rank_and_one_bad_shard_recomputes_on_all(start_engine, server):
    start_engine(rank_count=2).serve_prefill(PROMPT)
    assert start_engine(rank_count=2).serve_prefill(PROMPT) == (6, 0, 0)
    server.client.delete(get_key_names(PROMPT, rank=1)[4])
    assert start_engine(rank_count=2).serve_prefill(PROMPT) == (4, 0, 0)
    flip_bit(70)(server.client, get_key_names(PROMPT, rank=1)[2])
    assert start_engine(rank_count=2).serve_prefill(PROMPT) == (2, 1, 4 * BLOCK_SIZE)
    assert start_engine(rank_count=2).serve_prefill(PROMPT) == (6, 0, 0)


def test_a_large_block_is_a_hit_only_with_all_its_parts(start_engine, server, monkeypatch):
    monkeypatch.setattr(shard, "_TARGET_VALUE_BYTES", 10)
    engine = start_engine()
    engine.serve_prefill(PROMPT)
    block_hashes = BlockHashChain(BLOCK_SIZE).get_block_hashes(PROMPT, 0, 6)
    key_names = [list(map(str, engine.shards[0].get_keys(block_hash))) for block_hash in block_hashes]
    assert ([server.client.strlen(name) - 64 for name in key_names[0]], server.client.dbsize()) == (
        [8, 8, 16],
        18,
    )
    assert engine.serve_prefill(PROMPT) == (6, 0, 0)
    server.client.delete(key_names[4][1])
    assert engine.serve_prefill(PROMPT) == (4, 0, 0)
    swap_values(server.client, *key_names[3][1:])
    assert engine.serve_prefill(PROMPT) == (3, 1, 3 * BLOCK_SIZE)
    server.client.append(key_names[1][2], "x")
    assert engine.serve_prefill(PROMPT) == (1, 1, 5 * BLOCK_SIZE)
    assert engine.serve_prefill(PROMPT) == (6, 0, 0)


def test_a_chunk_is_saved_before_the_prefill_ends(start_engine, server):
    engine = start_engine()
    request = engine.add_request(PROMPT)
    engine.admit_request(request)
    engine.run_step(request, 2 * BLOCK_SIZE + 1)
    wait_until(lambda: server.client.exists(*KEY_NAMES) == 2)


@pytest.mark.parametrize("rank_count", [1, 2])
def test_decode_stage_waits_for_the_saves_of_its_prefill_stage(
    start_engine, server, proxy, monkeypatch, rank_count
):
    monkeypatch.setattr(lookup, "_PENDING_TIMEOUT_SECONDS", 60)
    prefill, decode, barrier = (
        start_engine(rank_count),
        start_engine(rank_count),
        RequestBarrier(proxy, b"SET"),
    )
    pending_key = start_prefill_stage(
        prefill, chunk_size=6 * BLOCK_SIZE
    )  # its last step saves nothing itself
    assert (pending_key, server.client.dbsize()) == (KEY_NAMES[-1], 0)
    request = decode.add_request([*PROMPT, 7], 9, pending_key)

    def has_repeated_lookup():
        assert decode.planner.get_loadable_token_count(request.request_id, 0) is None
        return server.client.info("commandstats")["cmdstat_strlen"]["calls"] > 30 * rank_count

    wait_until(has_repeated_lookup)
    barrier.released_event.set()
    decode.admit_request(request)
    decode.run_prefill(request)
    assert decode.finish_request(request)["blocks_loaded"] == 6


@pytest.mark.parametrize("timeout_name", ["_PENDING_TIMEOUT_SECONDS", "SAVE_TIMEOUT_SECONDS"])
def test_decode_stage_computes_the_pending_blocks_that_never_arrive(
    start_engine, server, stored_values, monkeypatch, timeout_name
):
    monkeypatch.setattr(lookup, "_PENDING_TIMEOUT_SECONDS", 3600)
    monkeypatch.setattr(lookup, "SAVE_TIMEOUT_SECONDS", 3600)
    monkeypatch.setattr(lookup, timeout_name, 0.05)
    server.client.delete(KEY_NAMES[4])
    engine = start_engine()
    assert engine.allocate_pages(engine.add_request(PROMPT, 9, KEY_NAMES[-1])) == 4 * BLOCK_SIZE


def test_pending_key_of_a_two_token_prefill_stage_covers_only_the_prompt(start_engine, proxy):
    engine, barrier = start_engine(), RequestBarrier(proxy, b"SET")
    request = engine.add_request(PROMPT[: 6 * BLOCK_SIZE - 1], max_tokens=2)
    engine.admit_request(request)
    request.all_token_ids.append(7)  # the first generated token, which completes a block
    engine.run_prefill(request)
    assert engine.planner.get_pending_key(request) == KEY_NAMES[4]
    barrier.released_event.set()


@pytest.mark.parametrize(
    ("pending_key", "local_block_count"),
    [
        (get_key_names(PROMPT, rank=1)[-1], 0),
        (get_key_names([7] * 30)[-1], 0),
        ({"a": 1}, 0),
        (KEY_NAMES[-1], 6),
    ],
    ids=["other namespace", "other prompt", "malformed", "locally cached"],
)
def test_decode_stage_does_not_wait_for_blocks_that_it_cannot_use(
    start_engine, monkeypatch, pending_key, local_block_count
):
    monkeypatch.setattr(lookup, "_PENDING_TIMEOUT_SECONDS", 3600)
    monkeypatch.setattr(lookup, "SAVE_TIMEOUT_SECONDS", 3600)
    engine = start_engine()
    assert (
        engine.allocate_pages(engine.add_request(PROMPT, 9, pending_key), local_block_count * BLOCK_SIZE) == 0
    )


def test_prefill_stage_has_no_pending_key_if_its_blocks_are_stored_or_saves_fail(
    start_engine, server, proxy, stored_values
):
    engine, prompts = start_engine(), ([number] * BLOCK_SIZE for number in range(10))

    def has_pending_key(token_ids):
        barrier = RequestBarrier(proxy, b"SET")
        pending_key = start_prefill_stage(engine, token_ids)
        barrier.released_event.set()
        engine.wait_for_saves()
        return pending_key is not None

    assert not has_pending_key(PROMPT)
    server.client.config_set("maxmemory", 1)
    assert [has_pending_key(next(prompts)) for _ in range(2)] == [True, False]
    server.client.config_set("maxmemory", 0)
    assert [has_pending_key(next(prompts)) for _ in range(2)] == [False, True]


def test_finished_request_retains_pages_until_every_rank_has_saved_them(start_engine, server):
    engine, copy_released = start_engine(rank_count=2), threading.Event()
    engine.caches[1].before_copy = lambda: copy_released.wait(30)
    request = engine.add_request(PROMPT, max_tokens=2)
    engine.admit_request(request)
    engine.run_prefill(request)
    assert not engine.planner.has_pending_page_releases
    engine.finish_request(request)
    engine.run_steps_until(engine.planner.pop_totals)  # the first rank's result
    assert (set(engine.reference_counts), server.client.dbsize()) == (set(request.pages[:6]), 6)
    assert engine.planner.has_pending_page_releases
    copy_released.set()
    engine.wait_for_saves()
    assert not engine.reference_counts
    assert engine.serve_prefill(PROMPT) == (6, 0, 0)


def test_a_prefix_that_is_being_saved_is_not_saved_again(start_engine, proxy):
    engine = start_engine()
    first_request, second_request = engine.add_request(PROMPT, max_tokens=2), engine.add_request(PROMPT)
    engine.admit_request(first_request)
    engine.admit_request(second_request)
    barrier = RequestBarrier(proxy, b"SET")
    engine.run_prefill(first_request)
    engine.run_prefill(second_request)
    assert engine.planner.get_pending_key(second_request) == KEY_NAMES[-1]
    barrier.released_event.set()
    engine.wait_for_saves()
    assert engine.planner.pop_totals() == {"blocks_saved": 6}


def test_a_preempted_request_reloads_the_saves_that_were_queued(start_engine):
    engine, copy_released = start_engine(), threading.Event()
    engine.caches[0].before_copy = lambda: copy_released.wait(30)
    request = engine.add_request(PROMPT, max_tokens=9)
    engine.admit_request(request)
    engine.run_prefill(request)
    request.all_token_ids.append(7)
    engine.preempt_request(request)
    engine.run_step()
    assert engine.planner.has_pending_page_releases
    assert engine.planner.get_loadable_token_count(request.request_id, 0) is None
    copy_released.set()
    engine.admit_request(request)
    engine.run_prefill(request)
    expected = {"blocks_loaded": 6, "blocks_bad": 0, "tokens_recomputed": 0, "preemptions": 1}
    assert engine.finish_request(request) == expected
    engine.run_steps_until(lambda: start_engine().serve_prefill(request.all_token_ids) == (7, 0, 0))


def test_a_block_is_saved_only_when_all_its_ids_are_known_and_computed(start_engine, server):
    engine = start_engine()
    request = engine.add_request(PROMPT[:3], max_tokens=9)
    engine.admit_request(request)
    assert not engine.planner.build_plan({request.request_id: 4}).saves  # the fourth is still being sampled
    request.all_token_ids.append(3)
    assert not engine.planner.build_plan({request.request_id: 3}).saves
    assert engine.planner.build_plan({request.request_id: 4}).saves


def test_cancelled_load_is_reported_exactly_once(start_engine, proxy, stored_values):
    engine, barrier = start_engine(), RequestBarrier(proxy, b"GETRANGE")
    request = engine.add_request(PROMPT)
    engine.allocate_pages(request)
    engine.run_steps_until(barrier.reached_event.is_set)
    engine.planner.finish_request(request)
    barrier.released_event.set()
    engine.run_steps_until(lambda: engine.loaded_request_ids)
    engine.run_step()
    assert engine.loaded_request_ids == [request.request_id]


def test_failed_copy_falls_back_to_recomputation(start_engine, stored_values):
    def fail_copy():
        raise MemoryError

    engine = start_engine()
    engine.caches[0].before_copy = fail_copy
    assert engine.serve_prefill(PROMPT) == (0, 6, 6 * BLOCK_SIZE)
    assert engine.planner.pop_totals() == {
        "error": 6,
        "blocks_dropped": 6,
        "tokens_recomputed": 6 * BLOCK_SIZE,
    }


def test_transfers_time_out_at_their_deadlines(start_engine, stored_values, monkeypatch):
    monkeypatch.setattr(transfer_worker, "get_timeout_seconds", lambda size: -1)
    monkeypatch.setattr(transfer_worker, "SAVE_TIMEOUT_SECONDS", -1)
    engine = start_engine()
    engine.serve_prefill(PROMPT)
    assert engine.planner.pop_totals() == {
        "timeout": 6,
        "blocks_dropped": 6,
        "tokens_recomputed": 6 * BLOCK_SIZE,
    }


def test_lookup_timeout_is_a_miss(start_engine, proxy, stored_values, monkeypatch):
    monkeypatch.setattr(lookup, "BASE_TIMEOUT_SECONDS", 0)
    engine, barrier = start_engine(), RequestBarrier(proxy, b"STRLEN")
    assert engine.allocate_pages(engine.add_request(PROMPT)) == 0
    barrier.released_event.set()


def test_outage_falls_back_to_recomputation(start_engine, server, stored_values):
    server.stop()
    assert start_engine().serve_prefill(PROMPT) == (0, 0, 0)


def test_loads_that_are_slower_than_computing_are_skipped(start_engine, proxy, stored_values, monkeypatch):
    monkeypatch.setattr(slow_store_detector, "_MIN_SLOW_LOAD_SECONDS", 0)
    engine = start_engine()
    engine.serve_prefill(range(1000, 1400))  # measures the compute rate
    proxy.on_request = lambda data: (b"GETRANGE" in data and time.sleep(0.05)) or data
    for _ in range(2):
        assert engine.serve_prefill(PROMPT) == (6, 0, 0)
    assert engine.serve_prefill(PROMPT) == (0, 0, 0)
    assert engine.planner.pop_totals()["blocks_skipped"] == 6


def test_detector_ignores_one_latency_spike_and_reenables_loads():
    detector = SlowStoreDetector()
    detector.record_compute(1000, elapsed_seconds=1)
    detector.record_load(100, elapsed_seconds=2, now=10)
    detector.record_load(100, elapsed_seconds=2, now=11)  # in flight with the first
    assert detector.should_load(11)
    detector.record_load(100, elapsed_seconds=2, now=13)
    assert [detector.should_load(now) for now in (13, 22, 23)] == [False, False, True]
    detector.record_load(100, elapsed_seconds=0.05, now=24)
    detector.record_load(100, elapsed_seconds=2, now=27)
    assert detector.should_load(27)
