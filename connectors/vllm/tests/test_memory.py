"""The policy for a Redis with no maxmemory, and MemoryGuard on real servers."""

import logging
from itertools import count

import pytest
from servers import wait_until
from test_store import (
    ENTRIES,
    KEYS,
    VALUE_SIZE,
    VALUES,
    can_round_trip,
    read_values,
    start_cluster,
    write_values,
)

from kvrelay_vllm import memory, memory_guard
from kvrelay_vllm.keys import Key, compute_digest
from kvrelay_vllm.memory import MemoryState, MemoryUsage, ServerMemory, assess_memory
from kvrelay_vllm.settings import read_settings
from kvrelay_vllm.store import Store

MIB = 1 << 20
LIMITED = ServerMemory("limited", 23_000, 23_000, 24_000, 0)


def build_server(address, used_bytes, replica_count=0):
    return ServerMemory(address, used_bytes, 0, 24_000, replica_count)


@pytest.fixture
def set_memory_budget(server, monkeypatch, caplog):
    """Returns a function that sets how many bytes of this host all nodes together may use."""
    caplog.set_level(logging.INFO, "vllm.kvrelay")
    host_bytes = server.client.info("memory")["total_system_memory"]
    return lambda budget_bytes: monkeypatch.setattr(memory, "HOST_FRACTION", budget_bytes / host_bytes)


def save_until_paused(store):
    numbers = count()

    def save_block():
        write_values(
            store, [(Key(bytes(16), compute_digest("burst", str(next(numbers)))), bytearray(360 << 10))]
        )
        return store.saves_paused

    wait_until(save_block)


@pytest.mark.parametrize(
    ("masters", "was_paused", "expected"),
    [
        ([build_server("a", 5999)], False, (MemoryState.UNLIMITED, "a", 5999, 6000)),
        ([build_server("a", 6000)], False, (MemoryState.PAUSED, "a", 6000, 6000)),
        ([build_server("a", 5400)], True, (MemoryState.PAUSED, "a", 5400, 6000)),
        ([build_server("a", 5399)], True, (MemoryState.UNLIMITED, "a", 5399, 6000)),
        ([LIMITED], True, (MemoryState.LIMITED,)),
        ([ServerMemory("a", 1 << 40, 0, 0, 0)], True, (MemoryState.UNKNOWN,)),
        ([build_server("a", 2000, 2)], False, (MemoryState.PAUSED, "a", 2000, 2000)),
        (
            [build_server("a", 10, 1), build_server("b", 1500), LIMITED, build_server("c", 20)],
            False,
            (MemoryState.PAUSED, "b", 1500, 1500),
        ),
    ],
)
def test_nodes_without_maxmemory_share_a_quarter_of_host_memory(masters, was_paused, expected):
    assert assess_memory(masters, was_paused) == MemoryUsage(*expected)


def test_saves_pause_and_resume(server, open_store, set_memory_budget, caplog):
    set_memory_budget(16 * MIB)
    store = open_store(server.url)
    assert can_round_trip(store)
    save_until_paused(store)
    assert 15 * MIB < server.client.info("memory")["used_memory"] < 19 * MIB
    assert (write_values(store, ENTRIES), read_values(store, KEYS, VALUE_SIZE), store.is_up) == (
        0,
        VALUES,
        True,
    )

    server.client.flushall()
    wait_until(lambda: not store.saves_paused)
    assert can_round_trip(store)
    save_until_paused(store)
    server.client.config_set("maxmemory", "1gb")
    wait_until(lambda: not store.saves_paused)
    assert can_round_trip(store)

    expected = ["will pause", "are paused", "have resumed", "are paused", "has a maxmemory"]
    assert all(text in line for text, line in zip(expected, caplog.messages, strict=True))
    assert caplog.text.count("set maxmemory") == 3


def test_a_burst_triggers_a_check_and_stops_at_the_headroom(
    server, open_store, set_memory_budget, monkeypatch
):
    monkeypatch.setattr(memory_guard, "_CHECK_INTERVAL_SECONDS", 3600)
    set_memory_budget(16 * MIB)
    entry = [(KEYS[0], bytearray(MIB))]
    store = open_store(server.url)
    assert (
        sum(
            write_values(store, [(Key(bytes(16), compute_digest(str(index))), bytearray(MIB))])
            for index in range(64)
        )
        <= 16
    )
    wait_until(lambda: store.saves_paused)
    assert write_values(open_store(server.url), entry) == 0

    server.client.config_set("maxmemory", "1gb")
    store = open_store(server.url)
    server.client.config_set("maxmemory", 0)
    assert sum(write_values(store, entry) for _ in range(32)) == 32
    wait_until(lambda: store.saves_paused)


def test_one_full_shard_pauses_saves(start_redis, open_store, set_memory_budget, caplog):
    first_master, second_master, _ = start_cluster(start_redis)
    wait_until(lambda: first_master.client.info("replication")["connected_slaves"])
    set_memory_budget(48 * MIB)
    store = open_store(f"redis://kvrelay:PASSWORD@{first_master.address}")
    assert can_round_trip(store)
    second_master.client.setrange(second_master.client.randomkey(), 17 * MIB, "x")
    wait_until(lambda: store.saves_paused)
    assert (write_values(store, ENTRIES), store.is_up) == (0, True)
    assert f"{second_master.address} has no maxmemory" in caplog.messages[-1]
    assert "threshold of 16 MiB" in caplog.messages[-1]


def test_saves_pause_on_a_new_master_without_maxmemory(server, start_redis, open_store, set_memory_budget):
    set_memory_budget(8 * MIB)
    old_master = start_redis("maxmemory 1gb")
    sentinel = start_redis(f"sentinel monitor main 127.0.0.1 {old_master.port} 1", sentinel=True)
    store = open_store(f"redis+sentinel://{sentinel.address}/main")
    assert can_round_trip(store)
    server.client.setrange("other", 9 * MIB, "x")
    sentinel.execute_command("SENTINEL", "REMOVE", "main")
    sentinel.execute_command("SENTINEL", "MONITOR", "main", "127.0.0.1", server.port, 1)
    wait_until(lambda: store.saves_paused and store.is_up)


@pytest.mark.parametrize(("error", "command"), [("NOPERM", "INFO"), ("ERR", "STATS")])
def test_saves_continue_without_info(start_redis, open_store, set_memory_budget, caplog, error, command):
    set_memory_budget(MIB)
    renames = ["rename-command INFO STATS"] if command == "STATS" else []
    server = start_redis("user kvrelay on >pw ~* +@all" + ("" if renames else " -info"), *renames)
    server.client.config_resetstat()
    store = open_store(f"redis://kvrelay:pw@{server.address}")
    assert sum(write_values(store, [(KEYS[0], bytearray(MIB))]) for _ in range(100)) == 100
    store.close()
    assert f"errorstat_{error}:count=1\r".encode() in server.client.eval(
        "return redis.call(ARGV[1], 'errorstats')", 0, command
    )
    assert ["grant +info" in line for line in caplog.messages] == [True]


def test_a_store_that_saves_no_blocks_sends_no_info(server):
    Store(read_settings({"store": server.url}, {}), saves_blocks=False).close()
    assert "cmdstat_info" not in server.client.info("commandstats")
