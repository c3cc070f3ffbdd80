"""Real Redis servers on loopback, and a fault-injecting proxy."""

import random
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import combinations
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

SLOT_COUNT = 16384

# Each is returned at most once. The Go tests use the ports from 12000.
_CANDIDATE_PORTS = iter(random.sample(range(7000, 12000), 5000))


def find_free_port() -> int:
    """Returns an unused port below the ephemeral range, where no connection can take it."""
    for port in _CANDIDATE_PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError("found no free port on loopback")


def wait_until(condition: Callable[[], object], timeout_seconds: float = 30, interval_seconds: float = 0.005):
    """Polls condition and returns its first truthy result. A RedisError counts as false."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        with suppress(redis.RedisError):
            if result := condition():
                return result
        assert time.monotonic() < deadline, f"the condition is still false after {timeout_seconds} s"
        time.sleep(interval_seconds)


def create_certificate(directory: Path, name: str) -> tuple[Path, Path]:
    """Returns the paths of a new self-signed certificate for localhost, and of its key."""
    certificate, key = directory / f"{name}.crt", directory / f"{name}.key"
    command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}"
    extensions = ["-addext", "subjectAltName=DNS:localhost"]
    subprocess.run([*command.split(), *extensions, "-keyout", key, "-out", certificate], check=True)
    return certificate, key


class RedisServer:
    def __init__(self, directory: Path, *config: str, password: str | None = None, sentinel: bool = False):
        self.port = find_free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"redis://{self.address}"
        directory = directory / str(self.port)
        directory.mkdir()
        lines = [f"port {self.port}", "bind 127.0.0.1", f'dir "{directory}"', "logfile log", *config]
        lines += [] if sentinel else ['save ""', "repl-diskless-sync-delay 0"]
        lines += [f'requirepass "{password}"'] if password else []
        (directory / "redis.conf").write_text("\n".join(lines) + "\n")
        self._command = ["redis-server", str(directory / "redis.conf"), *["--sentinel"] * sentinel]
        self.client = redis.Redis(
            "127.0.0.1", self.port, password=password, protocol=2, retry=Retry(NoBackoff(), 0)
        )
        self.start()

    def start(self) -> None:
        self._process = subprocess.Popen(self._command)
        wait_until(self.client.ping)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self.client.close()

    def execute_command(self, *command: object):
        return self.client.execute_command(*command)


def get_slot_owner(slot: int, master_count: int) -> int:
    return slot * master_count // SLOT_COUNT


def start_masters(
    start_redis: Callable[..., RedisServer], master_count: int, empty_count: int = 0
) -> list[RedisServer]:
    """Returns a Cluster's nodes: master_count that share the slots, then empty_count with none."""
    bus_ports = [find_free_port() for _ in range(master_count + empty_count)]
    nodes = [start_redis("cluster-enabled yes", f"cluster-port {bus_port}") for bus_port in bus_ports]
    for index, node in enumerate(nodes):
        if slots := [slot for slot in range(SLOT_COUNT) if get_slot_owner(slot, master_count) == index]:
            node.execute_command("CLUSTER", "ADDSLOTSRANGE", slots[0], slots[-1])
        node.execute_command("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
    for (node, bus_port), (peer, _) in combinations(zip(nodes, bus_ports, strict=True), 2):
        peer.execute_command("CLUSTER", "MEET", "127.0.0.1", node.port, bus_port)
    wait_until(lambda: all(b"cluster_state:ok" in node.execute_command("CLUSTER", "INFO") for node in nodes))
    return nodes


class FaultProxy:
    """Passes each chunk of request data through on_request, and of reply data through on_reply.

    A hook may block, and it breaks the connection by returning None.
    """

    def __init__(self, port: int):
        self.upstream_port = port  # a change applies only to new connections
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"
        self.clear_fault()
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def clear_fault(self) -> None:
        self.on_request = self.on_reply = lambda data: data

    def stop(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_connections(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(
                    target=self._serve_connection, args=self._listener.accept()[:1], daemon=True
                ).start()

    def _serve_connection(self, client: socket.socket) -> None:
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self.upstream_port)) as server:
            for endpoint in client, server:
                endpoint.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            reply_thread = threading.Thread(
                target=self._forward_data, args=(server, client, "on_reply"), daemon=True
            )
            reply_thread.start()
            self._forward_data(client, server, "on_request")
            reply_thread.join()

    def _forward_data(self, source: socket.socket, sink: socket.socket, hook_name: str) -> None:
        with suppress(OSError), ExitStack() as exit_stack:
            for endpoint in source, sink:
                exit_stack.callback(endpoint.shutdown, socket.SHUT_RDWR)
            while (data := source.recv(1 << 20)) and (data := getattr(self, hook_name)(data)):
                sink.sendall(data)
