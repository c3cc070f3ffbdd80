"""A real `vllm serve` process on loopback."""

import json
import os
import re
import signal
import subprocess
import sys
import urllib.request
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from servers import find_free_port, wait_until

from kvrelay_vllm.keys import BlockHashChain, Key

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_SIZE = 32
PAGE_COUNT = 39  # excludes vLLM's null block
# vLLM's rounding depends on the prefill chunk boundaries. With these flags each chunk is one block, so the
# arithmetic is the same whichever blocks were loaded.
BLOCK_ALIGNED_FLAGS = f"--max-num-batched-tokens={BLOCK_SIZE}", "--max-num-seqs=16"

SERVER_ENVIRONMENT = {
    "PYTHONPATH": str(Path(__file__).parents[2] / "src"),
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


def build_transfer_config(store: str) -> dict:
    return {
        "kv_connector": "KVRelayConnector",
        "kv_connector_module_path": "kvrelay_vllm.connector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"store": store},
    }


def build_connector_flags(store: str) -> list[str]:
    return ["--kv-transfer-config", json.dumps(build_transfer_config(store))]


def generate_prompt(seed: int, token_count: int) -> list[int]:
    return [100 + (seed * 1009 + 37 * index * (seed + 1)) % 5003 for index in range(token_count)]


def build_counters(loaded_block_count=0, bad_block_count=0, recomputed_token_count=0, preemption_count=0):
    return {
        "blocks_loaded": loaded_block_count,
        "blocks_bad": bad_block_count,
        "tokens_recomputed": recomputed_token_count,
        "preemptions": preemption_count,
    }


@dataclass
class Completion:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    counters: dict[str, int] | None = field(default=None, compare=False)
    transfer_params: dict = field(default_factory=dict, compare=False)


class VllmServer:
    """The constructor starts the process, __enter__ waits until it is ready, and __exit__ stops it."""

    def __init__(self, log_path: Path, *flags: str, thread_count: int = 1):
        port = find_free_port()
        self._url, self.log_path = f"http://127.0.0.1:{port}", log_path
        command = [str(Path(sys.executable).with_name("vllm")), "serve", MODEL, "--enforce-eager"]
        command += ["--host=127.0.0.1", f"--port={port}", "--dtype=float32", "--max-model-len=1100"]
        command += [f"--block-size={BLOCK_SIZE}", f"--num-gpu-blocks-override={PAGE_COUNT + 1}"]
        command += ["--kv-cache-memory-bytes=268435456", *flags]
        environment = os.environ | SERVER_ENVIRONMENT | {"OMP_NUM_THREADS": str(thread_count)}
        with log_path.open("w") as output:
            self._process = subprocess.Popen(
                command, env=environment, stdout=output, stderr=output, start_new_session=True
            )

    def __enter__(self) -> "VllmServer":
        try:
            self.wait_until_ready()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def wait_until_ready(self) -> None:
        wait_until(self._is_ready, 600, interval_seconds=0.2)

    def stop(self) -> None:
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def open_request(self, path: str, body: dict | None = None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + path, data, {"Content-Type": "application/json"})
        return urllib.request.urlopen(request, timeout=300)

    def fetch_chunks(self, path: str, **body) -> list[dict]:
        with self.open_request(path, body) as response:
            if not body.get("stream"):
                return [json.load(response)]
            return [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]

    def complete_prompts(
        self, prompts: list, max_tokens: int, stream: bool = True, **parameters
    ) -> list[Completion]:
        """Sends prompts in one request, with greedy sampling."""
        completions = [Completion() for _ in prompts]
        parameters |= {"temperature": 0, "logprobs": 0, "return_token_ids": True, "ignore_eos": True}
        for chunk in self.fetch_chunks(
            "/v1/completions", prompt=prompts, max_tokens=max_tokens, stream=stream, **parameters
        ):
            if "error" in chunk:
                raise RuntimeError(chunk["error"])
            for choice in chunk["choices"]:
                completion = completions[choice["index"]]
                completion.token_ids += choice["token_ids"]
                completion.logprobs += choice["logprobs"]["token_logprobs"]
                completion.transfer_params = chunk.get("kv_transfer_params") or {}
                completion.counters = completion.transfer_params.get("kvrelay")
        return completions

    def complete_prompt(self, prompt, max_tokens: int, **parameters) -> Completion:
        return self.complete_prompts([prompt], max_tokens, **parameters)[0]

    def get_key_names(self, prompt, rank: int = 0) -> list[str]:
        """Returns the Redis keys of a prompt's blocks."""
        if isinstance(prompt, str):
            prompt = self.fetch_chunks("/tokenize", prompt=prompt)[0]["tokens"]
        namespace = bytes.fromhex(
            re.search(rf"kvrelay namespace (\w+): rank {rank}/", self.log_path.read_text())[1]
        )
        return [
            str(Key(namespace, block_hash))
            for block_hash in BlockHashChain(BLOCK_SIZE).get_block_hashes(
                prompt, 0, len(prompt) // BLOCK_SIZE
            )
        ]

    def reset_prefix_cache(self) -> None:
        """Empties vLLM's prefix cache, which succeeds only when every page has been freed."""
        wait_until(lambda: self.fetch_chunks("/reset_prefix_cache")[0]["success"])

    def get_metric(self, name: str, label: str = "") -> float:
        with self.open_request("/metrics") as response:
            values = re.findall(rf"^{name}\{{.*{label}.*\}} (\S+)$", response.read().decode(), re.MULTILINE)
        assert values, f"/metrics has no series {name}"
        return sum(map(float, values))

    def _is_ready(self) -> bool:
        assert self._process.poll() is None, self.log_path.read_text()
        with suppress(OSError), self.open_request("/health"):
            return True
        return False
