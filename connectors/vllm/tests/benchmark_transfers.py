"""Times the connector's saves and loads beside plain sockets, and their effect on concurrent model steps.

It needs torch, NumPy and redis-server, and no vLLM: PYTHONPATH=src python tests/benchmark_transfers.py
"""

import argparse
import math
import os
import socket
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from itertools import count, islice, product
from pathlib import Path

import torch
from redis.crc import key_slot
from servers import RedisServer, get_slot_owner, start_masters

from kvrelay_vllm.block import Shape
from kvrelay_vllm.keys import compute_digest, compute_identifier
from kvrelay_vllm.messages import Block, Plan, Step
from kvrelay_vllm.pages import TensorPages
from kvrelay_vllm.settings import read_settings
from kvrelay_vllm.shard import Shard
from kvrelay_vllm.store import Store
from kvrelay_vllm.transfer_worker import TransferWorker

KV_SHAPES = {"8B": (32, 8), "70B/8": (80, 1)}  # layers and KV heads; 70B/8 is one of 8 tensor-parallel ranks
HEAD_SIZE = 128
PLAIN_VALUE_BYTES = 2 << 20
PLAIN_CONNECTION_COUNTS = 1, 2, 4  # per server
PLAIN_PIPELINE_DEPTHS = 1, 2, 8
IDLE_STEP = partial(time.sleep, 0.001)  # as in vLLM's engine loop


class ConnectorClient:
    """Transfers one prompt's blocks between random pages and the store."""

    def __init__(self, store: Store, model: str, block_size: int, token_count: int, device: str):
        layer_count, head_count = KV_SHAPES[model]
        block_count = token_count // block_size
        dimensions = layer_count, 2 * block_count, block_size, head_count, 2 * HEAD_SIZE
        self._cache = torch.randint(-(2**15), 2**15, dimensions, dtype=torch.int16, device=device)
        pages = TensorPages([layer.transpose(1, 2) for layer in self._cache], block_size)
        shape = Shape(
            "bfloat16", layer_count, head_count, block_size, HEAD_SIZE, pages.payload_size, b"benchmark"
        )
        self._worker = TransferWorker(store, (pages, Shard(compute_identifier(str(shape)), shape)))
        self.byte_count = block_count * pages.payload_size
        self._source_pages, self._destination_pages = torch.randperm(2 * block_count).view(2, -1).tolist()
        block_hashes = [compute_digest(str(index)) for index in range(block_count)]
        self._plans = {
            "save": Plan(Step(0, 0), saves={0: list(map(Block, block_hashes, self._source_pages))}),
            "load": Plan(Step(0, 0), loads={"": list(map(Block, block_hashes, self._destination_pages))}),
        }

    def run_transfer(self, direction: str, run_step: Callable[[], None] = IDLE_STEP) -> int:
        """Returns the number of steps that ran meanwhile."""
        self._worker.start_loads(self._plans[direction])
        self._worker.start_saves(self._plans[direction])
        step_count = 0
        while not (report := self._worker.poll().report):
            run_step()
            step_count += 1
        assert not any(save.dropped_count for save in report.saves), report
        assert not any(load.faults for load in report.loads), report
        return step_count

    def verify_loaded_pages(self) -> None:
        assert torch.equal(self._cache[:, self._source_pages], self._cache[:, self._destination_pages])

    def close(self) -> None:
        self._worker.close()


class PlainClient:
    """Transfers byte_count bytes of host memory with SET and GET, one thread per socket and no checksum."""

    def __init__(self, servers: list[RedisServer], byte_count: int):
        self._servers = servers
        value_count = max(byte_count // PLAIN_VALUE_BYTES // len(servers), 1)  # per server
        self.byte_count = value_count * len(servers) * PLAIN_VALUE_BYTES
        self._entries = []
        for server_index in range(len(servers)):
            keys = (b"plain:%d" % number for number in count())
            own_keys = (key for key in keys if get_slot_owner(key_slot(key), len(servers)) == server_index)
            self._entries.append(
                [(key, bytearray(os.urandom(PLAIN_VALUE_BYTES))) for key in islice(own_keys, value_count)]
            )
        self._sockets = [
            [self._connect(server) for _ in range(max(PLAIN_CONNECTION_COUNTS))] for server in servers
        ]
        self._executor = ThreadPoolExecutor(len(servers) * max(PLAIN_CONNECTION_COUNTS))

    def run_transfer(self, direction: str, connection_count: int, depth: int) -> None:
        run_pipeline = self._save_values if direction == "save" else self._load_values

        def run_connection(connection: socket.socket, entries: list) -> None:
            for index in range(0, len(entries), depth):
                run_pipeline(connection, entries[index : index + depth])

        futures = [
            self._executor.submit(run_connection, sockets[index], entries[index::connection_count])
            for sockets, entries in zip(self._sockets, self._entries, strict=True)
            for index in range(connection_count)
        ]
        for future in futures:
            future.result()

    def close(self) -> None:
        self._executor.shutdown()
        for sockets in self._sockets:
            for connection in sockets:
                connection.close()

    @staticmethod
    def _connect(server: RedisServer) -> socket.socket:
        connection = socket.create_connection(("127.0.0.1", server.port))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    @staticmethod
    def _save_values(connection: socket.socket, entries: list) -> None:
        buffers = []
        for key, value in entries:
            buffers += (
                b"*3\r\n$3\r\nSET\r\n$%d\r\n%b\r\n$%d\r\n" % (len(key), key, len(value)),
                value,
                b"\r\n",
            )
        assert connection.sendmsg(buffers) == sum(map(len, buffers))
        assert connection.recv(5 * len(entries), socket.MSG_WAITALL) == b"+OK\r\n" * len(entries)

    @staticmethod
    def _load_values(connection: socket.socket, entries: list) -> None:
        connection.sendall(b"".join(b"GET %b\r\n" % key for key, _ in entries))
        expected_prefix = b"$%d\r\n" % PLAIN_VALUE_BYTES
        prefix = bytearray(len(expected_prefix))
        for _, value in entries:
            connection.recvmsg_into([prefix, value, bytearray(2)], 0, socket.MSG_WAITALL)
            assert prefix == expected_prefix


def create_model_steps(device: str) -> dict[str, Callable[[], None]]:
    """Returns decode steps of 32 sequences, with Llama-8B's matrix products, or on a CPU a small model's.

    Each step also holds the GIL for a fixed amount of Python work, in place of vLLM's scheduler.
    """
    width, mlp_width, dtype = (
        (4096, 14336, torch.bfloat16) if device == "cuda" else (576, 1536, torch.float32)
    )
    dimensions = (width * 3 // 2, width), (width, width), (2 * mlp_width, width), (width, mlp_width)
    layers = [[torch.randn(size, dtype=dtype, device=device) / 64 for size in dimensions] for _ in range(32)]
    inputs = torch.randn(32, width, dtype=dtype, device=device)
    linear, rms_norm, silu = (
        torch.nn.functional.linear,
        torch.nn.functional.rms_norm,
        torch.nn.functional.silu,
    )

    def run_forward() -> torch.Tensor:
        hidden = inputs
        for qkv_weight, output_weight, up_weight, down_weight in layers:
            hidden = hidden + linear(linear(rms_norm(hidden, [width]), qkv_weight)[:, :width], output_weight)
            gate, up = linear(rms_norm(hidden, [width]), up_weight).chunk(2, 1)
            hidden = hidden + linear(silu(gate) * up, down_weight)
        return hidden.argmax(1)

    def run_step(forward: Callable[[], torch.Tensor]) -> None:
        sum(number * number for number in range(20_000))
        forward().tolist()

    steps = {"eager": partial(run_step, run_forward)}
    if device == "cuda":
        run_forward()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            token_ids = run_forward()
        steps["graph"] = partial(run_step, lambda: graph.replay() or token_ids)
    return steps


def measure_seconds(operation: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    operation()
    return time.perf_counter() - start_time


def measure_rates(connector: ConnectorClient, plain: PlainClient, direction: str, round_count: int) -> str:
    """Selects the best settings of plain, then alternates the two clients."""
    candidates = [
        partial(plain.run_transfer, direction, *settings)
        for settings in product(PLAIN_CONNECTION_COUNTS, PLAIN_PIPELINE_DEPTHS)
    ]
    best_plain = min(candidates, key=lambda candidate: min(measure_seconds(candidate) for _ in range(2)))
    operations = partial(connector.run_transfer, direction), best_plain
    rounds = [list(map(measure_seconds, operations)) for _ in range(1 + round_count)][1:]
    connector_seconds, plain_seconds = map(statistics.median, zip(*rounds, strict=True))
    connector_rate, plain_rate = connector.byte_count / connector_seconds, plain.byte_count / plain_seconds
    return (
        f"{connector_rate / 1e9:5.2f} GB/s, plain {plain_rate / 1e9:5.2f} GB/s "
        f"(connections and depth {best_plain.args[1:]}), ratio {connector_rate / plain_rate:.2f}"
    )


def measure_slowdown(
    connector: ConnectorClient, direction: str, run_step: Callable[[], None], round_count: int
) -> str:
    """Alternates steps during a transfer, including the connector's calls, with as many steps alone."""
    rounds = []
    for _ in range(round_count):
        start_time = time.perf_counter()
        step_count = connector.run_transfer(direction, run_step)
        seconds = time.perf_counter() - start_time
        alone_seconds = math.fsum(measure_seconds(run_step) for _ in range(step_count))
        rounds.append((alone_seconds / step_count, seconds / alone_seconds, connector.byte_count / seconds))
    step_seconds, slowdown, rate = map(statistics.median, zip(*rounds, strict=True))
    return f"{1000 * step_seconds:.1f} ms alone, {slowdown:.2f} times that at {rate / 1e9:.2f} GB/s"


def run_benchmark(
    options: argparse.Namespace, shard_count: int, steps: dict[str, Callable[[], None]]
) -> None:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def start_redis(*config: str) -> RedisServer:
            server = RedisServer(directory, "maxmemory 8gb", *config)
            stack.callback(server.stop)
            return server

        servers = start_masters(start_redis, shard_count) if shard_count > 1 else [start_redis()]
        store = stack.enter_context(closing(Store(read_settings({"store": servers[0].url}, {}))))
        for model, block_size in product(options.models, options.block_sizes):
            with (
                closing(
                    ConnectorClient(store, model, block_size, options.tokens, options.device)
                ) as connector,
                closing(PlainClient(servers, connector.byte_count)) as plain,
            ):
                for direction in "save", "load":
                    label = f"{shard_count} Redis, {model:5} blocks of {block_size}, {direction}:"
                    print(label, measure_rates(connector, plain, direction, options.rounds), flush=True)
                    for name, run_step in steps.items():
                        print(
                            f"    {name} step:",
                            measure_slowdown(connector, direction, run_step, options.rounds),
                        )
                connector.verify_loaded_pages()
            for server in servers:
                server.client.flushall()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--shards", type=int, nargs="+", default=[1, 4], help="more than 1 is a Cluster")
    parser.add_argument("--models", nargs="+", choices=KV_SHAPES, default=list(KV_SHAPES))
    parser.add_argument("--block-sizes", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    torch.set_num_threads(1)
    steps = create_model_steps(options.device)
    for shard_count in options.shards:
        run_benchmark(options, shard_count, steps)


if __name__ == "__main__":
    main()
