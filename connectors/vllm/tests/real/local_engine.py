"""A real vLLM engine in the test's process, which the test steps. Only one can exist at a time."""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from unittest.mock import patch

import torch
from servers import wait_until
from vllm import EngineArgs, SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.engine.llm_engine import LLMEngine
from vllm_server import Completion, build_transfer_config

from kvrelay_vllm import pages
from kvrelay_vllm.keys import BlockHashChain

_ENGINE_OPTIONS = {
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "dtype": "float32",
    "max_model_len": 512,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 64,
    "block_size": 32,
    "kv_cache_memory_bytes": 16 << 20,
    "num_gpu_blocks_override": 128,
}


@contextmanager
def start_engine(store_url: str | None, **options) -> Iterator["LocalEngine"]:
    """options are EngineArgs. Without store_url the engine has no connector."""
    if store_url:
        options["kv_transfer_config"] = KVTransferConfig(**build_transfer_config(store_url))
    with patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"):  # also reverts vLLM's changes
        engine = LLMEngine.from_engine_args(EngineArgs(**_ENGINE_OPTIONS | options))
        try:
            yield LocalEngine(engine)
        finally:
            engine.engine_core.shutdown()
            cleanup_dist_env_and_memory()


@contextmanager
def stall_saves() -> Iterator[None]:
    """Blocks each save before it reads its pages, with no timeout."""
    resumed, read_pages = threading.Event(), pages._CpuCopier.read_pages
    with (
        patch.object(
            pages._CpuCopier, "read_pages", lambda *arguments: resumed.wait() and read_pages(*arguments)
        ),
        patch("kvrelay_vllm.transfer_worker.SAVE_TIMEOUT_SECONDS", 300),
    ):
        try:
            yield
        finally:
            resumed.set()


class LocalEngine:
    def __init__(self, engine: LLMEngine):
        self._engine, self.config = engine, engine.vllm_config
        self.scheduler = engine.engine_core.engine_core.scheduler
        self.groups = self.scheduler.kv_cache_config.kv_cache_groups
        self.block_size = math.lcm(*(group.block_size for group in self.groups))
        self._completions: dict[str, Completion] = {}
        self._request_ids = map(str, count())

    def add_request(
        self, prompt: list[int], max_tokens: int, transfer_params: dict | None = None
    ) -> Completion:
        """Returns a greedy completion, which later steps fill in."""
        parameters = SamplingParams(
            temperature=0,
            max_tokens=max_tokens,
            logprobs=0,
            ignore_eos=True,
            detokenize=False,
            extra_args={"kv_transfer_params": transfer_params},
        )
        request_id = next(self._request_ids)
        self._engine.add_request(request_id, {"prompt_token_ids": prompt}, parameters)
        return self._completions.setdefault(request_id, Completion())

    def run_step(self) -> None:
        for output in self._engine.step():
            completion, (choice,) = self._completions[output.request_id], output.outputs
            completion.token_ids = list(choice.token_ids)
            completion.logprobs = [
                entry[token_id].logprob
                for token_id, entry in zip(choice.token_ids, choice.logprobs, strict=True)
            ]
            completion.transfer_params = output.kv_transfer_params or {}
            completion.counters = completion.transfer_params.get("kvrelay")

    def run_steps_until(self, condition) -> None:
        wait_until(lambda: self.run_step() or condition(), 300, interval_seconds=0.001)

    def finish_requests(self) -> None:
        self.run_steps_until(lambda: not self._engine.has_unfinished_requests())

    def complete_prompt(self, prompt: list[int], max_tokens: int) -> Completion:
        """Waits for the request's saves too, and leaves nothing in vLLM's cache."""
        completion = self.add_request(prompt, max_tokens)
        self.finish_requests()
        self.clear_cache()
        return completion

    def clear_cache(self) -> None:
        self.run_steps_until(lambda: not self.scheduler.has_requests())
        with self.take_free_pages():
            assert self.scheduler.kv_cache_manager.usage == 1
        assert self.scheduler.kv_cache_manager.usage == 0

    @contextmanager
    def take_free_pages(self) -> Iterator[None]:
        """Allocates and overwrites every free page and the null page, as other requests would."""
        pool = self.scheduler.kv_cache_manager.block_pool
        blocks = pool.get_new_blocks(pool.get_num_free_blocks())
        page_indices = [block.block_id for block in (pool.null_block, *blocks)]
        with torch.inference_mode():
            for cache in self.get_kv_caches().values():
                cache.view(torch.uint8)[page_indices] = 0x40  # 2 to 3 in each dtype
        try:
            yield
        finally:
            pool.free_blocks(blocks)

    def bypass_prefix_cache(self):
        """Returns a context in which requests get no blocks from vLLM's own cache."""
        return patch.object(
            self.scheduler.kv_cache_manager, "prefix_cache_lookup_enabled", return_value=False
        )

    def get_kv_caches(self) -> dict[str, torch.Tensor]:
        layers = self.config.compilation_config.static_forward_context
        return {name: layers[name].kv_cache for group in self.groups for name in group.layer_names}

    def get_key_names(self, token_ids: list[int]) -> list[list[str]]:
        """Returns the Redis keys of each layer set's blocks."""
        lookahead_count = self.config.num_hash_lookahead_tokens
        hash_size = math.gcd(*(group.block_size for group in self.groups))
        block_hashes = BlockHashChain(hash_size, lookahead_count=lookahead_count).get_block_hashes(
            token_ids, 0, (len(token_ids) - lookahead_count) // hash_size
        )
        key_names = []
        for group_index, shard in get_kv_transfer_group().get_handshake_metadata().layer_sets:
            stride = self.groups[group_index].block_size // hash_size
            key_names.append(
                [str(*shard.get_keys(block_hash)) for block_hash in block_hashes[stride - 1 :: stride]]
            )
        return key_names
