import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import pytest
from corruption import replace_with_set
from servers import create_certificate, find_free_port, start_masters, wait_until

from kvrelay_vllm.block import Fault
from kvrelay_vllm.errors import SetupError
from kvrelay_vllm.keys import Key, compute_digest

KEYS = [Key(bytes(16), compute_digest(str(number))) for number in range(12)]
ENTRIES = [(key, bytearray(key.block_hash * 4)) for key in KEYS]
VALUES, VALUE_SIZE = [value for _, value in ENTRIES], 128
MANUAL_PATH = Path(__file__).parents[3] / "docs/vllm-connector.md"


def read_values(store, keys, size):
    """Returns each value, or its Fault."""
    buffers = [bytearray(size) for _ in keys]
    faults = store.read_values(
        [(key, [memoryview(buffer)]) for key, buffer in zip(keys, buffers, strict=True)]
    )
    return [fault or buffer for fault, buffer in zip(faults, buffers, strict=True)]


def write_values(store, entries):
    """Returns the number of entries written."""
    return sum(store.write_values([(key, [memoryview(value)]) for key, value in entries]))


def can_round_trip(store):
    return write_values(store, ENTRIES) == len(KEYS) and read_values(store, KEYS, VALUE_SIZE) == VALUES


def apply_documented_acl(server):
    for rules in re.findall(r"^ACL SETUSER (.*)", MANUAL_PATH.read_text(), re.MULTILINE):
        server.execute_command("ACL", "SETUSER", *rules.split())


def test_missing_and_wrong_size_values_are_distinguished(server, open_store):
    store = open_store(server.url)
    server.client.mset({str(KEYS[0]): b"1234", str(KEYS[1]): b"", str(KEYS[2]): b"123456789"})
    replace_with_set(server.client, str(KEYS[3]))
    assert store.get_sizes(KEYS[:5]) == [4, 0, 9, 0, None]
    assert read_values(store, KEYS[:5], 4) == [
        b"1234",
        Fault.VANISHED,
        Fault.SIZE,
        Fault.SIZE,
        Fault.VANISHED,
    ]
    assert can_round_trip(store)


def assert_sizes_round_trip(store):
    sizes = [*range(4096 - 20, 4096 + 3), 1, 3 << 20, 40_000, 2]  # around the size of a line read
    entries = [(Key(bytes(16), compute_digest(str(size))), Random(size).randbytes(size)) for size in sizes]
    assert write_values(store, entries) == len(sizes)
    for start_index in range(len(sizes)):
        buffers = [memoryview(bytearray(size)) for size in sizes]
        reads = [(key, [buffer[:1], buffer[1:]]) for (key, _), buffer in zip(entries, buffers, strict=True)]
        assert not any(store.read_values(reads[start_index:]))
        assert list(map(bytes, buffers[start_index:])) == [value for _, value in entries[start_index:]]
    # A discarded value of another size does not affect the next reply.
    assert read_values(store, [key for key, _ in entries[-3:]], 40_000) == [
        Fault.SIZE,
        entries[-2][1],
        Fault.SIZE,
    ]
    assert read_values(store, [key for key, _ in entries[-4:-2]], 4 << 20) == [Fault.SIZE] * 2


def test_values_around_the_read_buffer_size_round_trip(server, open_store):
    assert_sizes_round_trip(open_store(server.url))


def test_a_pipeline_with_more_buffers_than_one_system_call_takes_is_sent(server, open_store):
    entries = [(Key(bytes(16), compute_digest(str(number))), b"%04d" % number) for number in range(2500)]
    assert write_values(open_store(server.url), entries) == len(entries)
    assert server.client.mget(str(key) for key, _ in entries) == [value for _, value in entries]


def test_a_transfer_continues_after_a_pause_within_a_value(proxy, open_store):
    store, value = (
        open_store(proxy.url),
        Random(0).randbytes(8 << 20) + b"pause" + Random(1).randbytes(24 << 20),
    )
    proxy.on_request = proxy.on_reply = lambda data: (b"pause" in data and time.sleep(0.35)) or data
    assert write_values(store, [(KEYS[0], value)]) == 1
    assert read_values(store, KEYS[:1], len(value)) == [value]


def test_connections_that_the_server_has_closed_are_replaced(server, open_store):
    store = open_store(server.url)
    assert can_round_trip(store)
    server.client.client_kill_filter(_type="normal", skipme=True)
    assert can_round_trip(store)


def test_a_lookup_of_several_pipelines_keeps_its_order(server, open_store):
    keys = [Key(bytes(16), compute_digest(str(number))) for number in range(2500)]
    server.client.mset({str(key): bytes(number % 7) for number, key in enumerate(keys)})
    assert open_store(server.url).get_sizes(keys) == [number % 7 for number in range(2500)]


def test_a_save_and_a_lookup_renew_the_ttl(server, open_store):
    store = open_store(server.url, store_ttl="10m")
    for operation in (lambda: write_values(store, ENTRIES)), (lambda: store.get_sizes(KEYS)):
        operation()
        assert 500 < server.client.ttl(str(KEYS[0])) <= 600
        server.client.expire(str(KEYS[0]), 100)


@pytest.mark.parametrize("setting", [("maxmemory", 1), ("min-replicas-to-write", 1)])
def test_reads_succeed_when_redis_rejects_writes(server, open_store, setting):
    store = open_store(server.url)
    write_values(store, ENTRIES)
    server.client.config_set(*setting)
    assert (write_values(store, ENTRIES), read_values(store, KEYS, VALUE_SIZE), store.is_up) == (
        0,
        VALUES,
        True,
    )
    assert store.get_sizes([KEYS[0], Key(bytes(16), bytes(32))]) == [VALUE_SIZE, None]


def test_store_reconnects_when_the_master_becomes_a_replica(server, proxy, start_redis, open_store, caplog):
    store, new_master = open_store(proxy.url), start_redis()
    assert can_round_trip(store)
    read_started, read_released = threading.Event(), threading.Event()

    def block_read(data):
        if b"GETRANGE" in data:
            read_started.set()
            read_released.wait()
        return data

    proxy.on_request = block_read
    with ThreadPoolExecutor() as executor:
        pending_read = executor.submit(read_values, store, KEYS, VALUE_SIZE)
        assert read_started.wait(30)
        assert write_values(store, ENTRIES) == len(KEYS)  # opens a second connection to the old master
        # The master is unreachable, so the replica keeps its data.
        server.execute_command("REPLICAOF", "127.0.0.1", find_free_port())
        proxy.upstream_port = new_master.port
        written_count = write_values(store, ENTRIES)
        read_released.set()
        assert (written_count, pending_read.result()) == (0, VALUES)
    wait_until(lambda: len(server.client.client_list()) == 1)  # including the connection of pending_read
    assert can_round_trip(store)
    assert new_master.client.dbsize() == len(KEYS)
    assert "is a read-only replica" in caplog.text


def test_permanent_replica_serves_reads_with_limited_reconnects(server, open_store, monkeypatch, caplog):
    monkeypatch.setattr("kvrelay_vllm.session._READ_ONLY_RECONNECT_INTERVAL_SECONDS", 3600)
    store = open_store(server.url)
    assert can_round_trip(store)
    server.execute_command("REPLICAOF", "127.0.0.1", find_free_port())
    server.client.config_resetstat()
    for _ in range(20):
        assert (write_values(store, ENTRIES), store.get_sizes(KEYS[:1])) == (0, [VALUE_SIZE])
        assert (read_values(store, KEYS, VALUE_SIZE), store.is_up) == (VALUES, True)
    # The caller, the probe and the memory check can each hold one connection.
    assert 1 <= server.client.info("stats")["total_connections_received"] <= 3
    assert caplog.text.count("is a read-only replica") == 1


def test_store_tracks_redis_availability_in_the_background(server, open_store):
    server.stop()
    store = open_store(server.url)
    assert (store.is_up, write_values(store, ENTRIES), store.get_sizes(KEYS[:1])) == (False, 0, [None])
    server.start()
    wait_until(lambda: store.is_up)
    assert can_round_trip(store)
    server.stop()
    wait_until(lambda: not store.is_up)


def test_truncated_reply_does_not_mark_the_store_down(proxy, open_store):
    store = open_store(proxy.url)
    value = bytearray(4 << 20) + b"the end"
    write_values(store, [(KEYS[0], value)])
    proxy.on_reply = lambda data: None if b"end" in data or b"the" in data else data
    assert read_values(store, KEYS[:1], len(value)) == [Fault.ERROR]
    assert store.get_sizes(KEYS[:1]) == [len(value)]


def test_calls_fail_immediately_after_a_timeout(proxy, open_store):
    store, size = open_store(proxy.url), 8 << 20
    write_values(store, [(KEYS[0], bytearray(size))])

    def throttle_reply(data):  # no single read times out
        time.sleep(0.5)
        return data[:1000]

    proxy.on_reply = throttle_reply
    assert read_values(store, KEYS[:1], size) == [Fault.TIMEOUT]
    assert (store.is_up, read_values(store, KEYS[:1], size)) == (False, [Fault.ERROR])
    proxy.clear_fault()
    wait_until(lambda: can_round_trip(store))


def test_close_releases_threads_and_connections(server, open_store):
    initial_threads = set(threading.enumerate())
    store = open_store(server.url)
    assert can_round_trip(store)
    store.close()
    wait_until(
        lambda: set(threading.enumerate()) <= initial_threads and len(server.client.client_list()) == 1
    )
    assert not store.is_up


def test_credentials_and_database_numbers_are_validated(start_redis, open_store):
    server = start_redis(password="s3cret")
    apply_documented_acl(server)
    server.execute_command("ACL", "SETUSER", "idle", "on", ">s3cret")
    assert can_round_trip(open_store(f"redis://kvrelay:PASSWORD@{server.address}/2"))
    assert server.client.info("keyspace")["db2"]["keys"] == len(KEYS)
    for url, expected_message in {
        server.url: "authentication failed",
        f"redis://:s3cret2@{server.address}": "authentication failed",
        f"redis://idle:s3cret@{server.address}": "lacks a permission",
        f"redis://:s3cret@{server.address}/99": "no database 99",
        f"redis://:s3cret@{server.address},127.0.0.1:{find_free_port()}": "not a Cluster node",
        f"redis+sentinel://{server.address}/main?sentinel_password=s3cret": "not a Sentinel",
    }.items():
        with pytest.raises(SetupError, match=expected_message) as raised:
            open_store(url)
        assert "s3cret" not in str(raised.value)


def test_tls_verifies_the_ca_and_the_hostname(start_redis, open_store, tmp_path):
    (certificate, key), port = create_certificate(tmp_path, "server"), find_free_port()
    tls_config = f'tls-cert-file "{certificate}"', f'tls-key-file "{key}"'
    start_redis(f"tls-port {port}", *tls_config, "tls-auth-clients no")
    assert_sizes_round_trip(open_store(f"rediss://localhost:{port}", store_ca=certificate))
    for host, ca_file in ("localhost", ""), ("127.0.0.1", certificate):
        with pytest.raises(SetupError, match="certificate was not accepted"):
            open_store(f"rediss://{host}:{port}", store_ca=ca_file)


def start_cluster(start_redis):
    """Returns two masters, and a replica of the first."""
    first_master, _, replica = nodes = start_masters(start_redis, 2, empty_count=1)
    for node in nodes:
        apply_documented_acl(node)
    wait_until(
        lambda: replica.execute_command(
            "CLUSTER", "REPLICATE", first_master.execute_command("CLUSTER", "MYID")
        )
    )
    return nodes


def test_cluster_discovery_from_one_node_and_failover(start_redis, open_store):
    first_master, _, replica = start_cluster(start_redis)
    store = open_store(f"redis://kvrelay:PASSWORD@127.0.0.1:{find_free_port()},{first_master.address}")
    assert can_round_trip(store)
    assert 0 < first_master.client.dbsize() < len(KEYS)
    replace_with_set(first_master.client, first_master.client.randomkey())
    assert sorted(store.get_sizes(KEYS)) == [0] + [VALUE_SIZE] * (len(KEYS) - 1)
    with pytest.raises(SetupError, match="only database 0"):
        open_store(f"{first_master.url}/1")

    first_master.stop()
    replica.execute_command("CLUSTER", "FAILOVER", "TAKEOVER")
    wait_until(lambda: can_round_trip(store))


def test_pipelines_follow_a_slot_migration(start_redis, open_store):
    nodes = source, destination = start_masters(start_redis, 1, empty_count=1)
    for node in nodes:
        apply_documented_acl(node)
    store = open_store(f"redis://kvrelay:PASSWORD@{source.address}")
    source_id, destination_id = (node.execute_command("CLUSTER", "MYID") for node in nodes)
    slot = source.execute_command("CLUSTER", "KEYSLOT", str(KEYS[3]))
    destination.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    source.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", destination_id)
    assert can_round_trip(store)
    assert destination.client.dbsize() == 1
    for node in destination, source:
        node.execute_command("CLUSTER", "SETSLOT", slot, "NODE", destination_id)
    assert can_round_trip(store)
    source.client.config_resetstat()
    assert can_round_trip(store)
    assert source.client.info("commandstats")["cmdstat_set"]["rejected_calls"] == 0


def test_store_reconnects_to_the_master_that_sentinel_reports(start_redis, open_store):
    old_master, new_master = start_redis(), start_redis()
    sentinel = start_redis(
        f"sentinel monitor main 127.0.0.1 {old_master.port} 1", sentinel=True, password="s3cret"
    )
    url = f"redis+sentinel://{sentinel.address}/%s?sentinel_password=s3cret"
    store = open_store(url % "main")
    assert can_round_trip(store)
    assert old_master.client.dbsize() == len(KEYS)
    # The old master is still up, so only the Sentinel reveals the change.
    sentinel.execute_command("SENTINEL", "REMOVE", "main")
    sentinel.execute_command("SENTINEL", "MONITOR", "main", "127.0.0.1", new_master.port, 1)
    wait_until(lambda: can_round_trip(store) and new_master.client.dbsize())
    for invalid_url, expected_message in (
        (url % "other", "no master named"),
        (f"redis://:s3cret@{sentinel.address}", "is a Sentinel"),
    ):
        with pytest.raises(SetupError, match=expected_message):
            open_store(invalid_url)
