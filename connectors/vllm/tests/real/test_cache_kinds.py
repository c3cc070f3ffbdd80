"""A tiny model of each kind of KV cache gives the same tokens with the connector as without it."""

import os
import random
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import chain
from types import MappingProxyType
from typing import NamedTuple
from unittest.mock import patch

import numpy
import pytest
from corruption import flip_bit
from fp8_kernels import replace_fp8_kernels
from local_engine import stall_saves, start_engine
from servers import RedisServer
from tiny_models import (
    VOCABULARY_SIZE,
    WINDOW_SIZE,
    write_eagle3_drafter,
    write_eagle_drafter,
    write_model,
    write_mtp_model,
)
from vllm_server import build_counters

from kvrelay_vllm.block import HEADER_SIZE
from kvrelay_vllm.registration import register_layer_sets
from kvrelay_vllm.slow_store_detector import SlowStoreDetector

pytestmark = pytest.mark.long

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def generate_prompt(seed: int, token_count: int) -> list[int]:
    return random.Random(seed).choices(range(VOCABULARY_SIZE), k=token_count)


PROMPT = generate_prompt(1, 261)
# Its prefix in common with PROMPT ends before the attention window of PROMPT's last token starts.
FORKED_PROMPT = PROMPT[:130] + generate_prompt(2, 9)
# Both need another page after 8 tokens, and no page leaves the attention window before then.
COMPETING_PROMPTS = [generate_prompt(3, 88), generate_prompt(4, 88)]
REQUESTS = {
    "prompt": (PROMPT, 4),
    "aligned": (PROMPT[:256], 4),
    "forked": (FORKED_PROMPT, 4),
    "first": (COMPETING_PROMPTS[0], 14),
    "second": (COMPETING_PROMPTS[1], 14),
}


class Kind(NamedTuple):
    model_type: str
    block_sizes: list[int]  # of each layer set
    model_options: Mapping = MappingProxyType({})
    engine_options: Mapping = MappingProxyType({})
    speculative_method: str | None = None
    has_window: bool = False
    logprob_tolerance: float = 1e-3  # vLLM's rounding depends on the batch

    @property
    def reads_next_token(self) -> bool:
        return self.speculative_method in ("eagle", "eagle3", "mtp")


# On a CPU, MLA has no chunked prefill, and its output equals that of transformers only without custom ops.
MLA_OPTIONS = {"max_num_batched_tokens": 512, "compilation_config": {"custom_ops": ["none"]}}
KINDS = {
    "mla": Kind("deepseek_v3", [16], engine_options=MLA_OPTIONS),
    "fp8": Kind("llama", [32], engine_options={"kv_cache_dtype": "fp8"}),
    "gemma3": Kind("gemma3_text", [32, 32, 32], has_window=True),
    "gpt_oss": Kind(
        "gpt_oss", [32, 32], engine_options={"dtype": "bfloat16"}, has_window=True, logprob_tolerance=0.1
    ),
    # In this window, the last token of a block attends to one more block than the next token does.
    "mistral": Kind("mistral", [32], model_options={"sliding_window": 97}, has_window=True),
    "gemma3_fp8": Kind(
        "gemma3_text",
        [32, 32, 64],
        engine_options={
            "kv_cache_dtype": "fp8",
            "kv_cache_dtype_skip_layers": ["sliding_window"],
            "dtype": "bfloat16",
        },
        has_window=True,
        logprob_tolerance=0.1,
    ),
    "llama4": Kind(
        "llama4_text", [32, 32], engine_options={"disable_hybrid_kv_cache_manager": False}, has_window=True
    ),
    "ngram": Kind("llama", [32], speculative_method="ngram"),
    "suffix": Kind("llama", [32], speculative_method="suffix"),
    "draft_model": Kind("llama", [32], speculative_method="draft_model"),
    "eagle": Kind("llama", [32, 32], speculative_method="eagle"),
    "eagle3": Kind("llama", [32], speculative_method="eagle3"),
    "mtp": Kind("deepseek_v3", [16], engine_options=MLA_OPTIONS, speculative_method="mtp"),
}
# vLLM selects its runner when it is imported, and only the GPU's runner has speculative decoding.
KIND_NAMES = [name for name, kind in KINDS.items() if bool(kind.speculative_method) == IS_INTERPRETED]


def select_kinds(condition):
    names = [name for name in KIND_NAMES if condition(KINDS[name])]
    return pytest.mark.parametrize("kind", names, indirect=True)


@pytest.fixture(scope="module", params=KIND_NAMES)
def kind(request):
    with ExitStack() as stack:
        if "kv_cache_dtype" in KINDS[request.param].engine_options:
            stack.enter_context(replace_fp8_kernels())
        yield KINDS[request.param]


@pytest.fixture(scope="module")
def engine_options(kind, tmp_path_factory):
    directory, draft_directory = tmp_path_factory.mktemp("model"), tmp_path_factory.mktemp("drafter")
    speculative_config = {"method": kind.speculative_method, "num_speculative_tokens": 2}
    match kind.speculative_method:
        case None:
            speculative_config = None
        case "ngram":
            speculative_config |= {"prompt_lookup_min": 1, "prompt_lookup_max": 2}
        case "draft_model":  # the noise makes some of its tokens wrong
            speculative_config["model"] = write_model(draft_directory, kind.model_type, noise_scale=0.01)
        case "eagle":
            speculative_config["model"] = write_eagle_drafter(draft_directory)
        case "eagle3":
            speculative_config["model"] = write_eagle3_drafter(draft_directory)
    is_mtp = kind.speculative_method == "mtp"
    model = (
        write_mtp_model(directory)
        if is_mtp
        else write_model(directory, kind.model_type, **kind.model_options)
    )
    return kind.engine_options | {"model": model, "speculative_config": speculative_config}


@pytest.fixture(scope="module")
def assert_expected(kind, engine_options):
    """Returns a function that compares a completion with that of vLLM without the connector or a drafter."""
    with start_engine(None, **engine_options | {"speculative_config": None}) as engine:
        completions = {name: engine.complete_prompt(*request) for name, request in REQUESTS.items()}

    def assert_completion(request_name, completion):
        expected = completions[request_name]
        assert completion.token_ids == expected.token_ids
        assert completion.logprobs == pytest.approx(expected.logprobs, abs=kind.logprob_tolerance)

    return assert_completion


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    yield server
    server.stop()


@pytest.fixture(scope="module", params=["async", "sync"])
def shared_engine(request, kind, engine_options, assert_expected, redis):
    if kind is KINDS["mtp"] and request.param == "async":
        pytest.skip(
            "vLLM's CPU MLA backend gives wrong logits after a rejected draft, also without the connector"
        )
    with (
        patch.object(SlowStoreDetector, "should_load", return_value=True),  # a tiny model outruns any store
        start_engine(redis.url, async_scheduling=request.param == "async", **engine_options) as engine,
    ):
        yield engine


@pytest.fixture
def engine(shared_engine, redis):
    shared_engine.finish_requests()
    shared_engine.clear_cache()
    redis.client.flushall()
    return shared_engine


def test_blocks_are_loaded_in_a_step_without_a_forward_pass(kind, engine, redis, assert_expected):
    engine.complete_prompt(PROMPT, 1)
    key_names = engine.get_key_names(PROMPT)
    assert sorted(256 // len(names) for names in key_names) == kind.block_sizes
    assert set(map(bytes.decode, redis.client.keys())) == set(chain(*key_names))
    connector, plans = engine.scheduler.connector, []
    build_metadata = connector.build_connector_meta

    def record_plan(scheduler_output):
        metadata = build_metadata(scheduler_output)
        plans.append(metadata.plan)
        return metadata

    with patch.object(connector, "build_connector_meta", record_plan):
        completion = engine.complete_prompt(*REQUESTS["prompt"])
    assert_expected("prompt", completion)
    assert completion.counters == build_counters(256 // engine.block_size)
    assert [plan.step.token_count for plan in plans if plan.loads] == [0]


def test_shorter_prefixes_are_loaded(kind, engine, assert_expected):
    engine.complete_prompt(PROMPT, 1)
    completion = engine.complete_prompt(*REQUESTS["forked"])
    assert_expected("forked", completion)
    assert completion.counters == build_counters(128 // engine.block_size)
    completion = engine.complete_prompt(*REQUESTS["aligned"])
    assert_expected("aligned", completion)
    omits_last_block = kind is KINDS["mistral"] or kind.reads_next_token
    assert completion.counters == build_counters(256 // engine.block_size - omits_last_block)


def test_load_extends_a_locally_cached_prefix(kind, engine, assert_expected):
    engine.complete_prompt(PROMPT, 1)
    engine.add_request(FORKED_PROMPT, 1)
    engine.finish_requests()
    completion = engine.complete_prompt(*REQUESTS["prompt"])
    assert_expected("prompt", completion)
    local_token_count = 0 if kind.model_type == "deepseek_v3" else 128  # its CPU backend has no prefix cache
    assert completion.counters == build_counters((256 - local_token_count) // engine.block_size)


def test_failed_load_in_any_layer_set_is_recomputed_and_repaired(kind, engine, redis, assert_expected):
    engine.complete_prompt(PROMPT, 1)
    block_count = 256 // engine.block_size
    for key_names in engine.get_key_names(PROMPT):
        flip_bit(1000)(redis.client, key_names[len(key_names) * 3 // 4])
        # The other request is decoding when the load fails.
        other_completion = engine.add_request(*REQUESTS["first"])
        engine.run_steps_until(lambda completion=other_completion: completion.token_ids)
        completion = engine.complete_prompt(*REQUESTS["prompt"])
        assert_expected("prompt", completion)
        assert_expected("first", other_completion)
        loaded_count = 0 if kind.has_window else block_count * 3 // 4
        assert completion.counters == build_counters(loaded_count, 1, 256 - loaded_count * engine.block_size)
        assert engine.complete_prompt(PROMPT, 1).counters == build_counters(block_count)


def test_decode_stage_waits_for_the_saves_of_its_prefill_stage(engine, assert_expected):
    with engine.bypass_prefix_cache(), patch("kvrelay_vllm.lookup._PENDING_TIMEOUT_SECONDS", 300):
        with stall_saves():
            prefill = engine.add_request(PROMPT, 1)
            engine.finish_requests()
            completion = engine.add_request(*REQUESTS["prompt"], prefill.transfer_params)
            for _ in range(20):
                engine.run_step()
        engine.finish_requests()
    assert_expected("prompt", completion)
    assert completion.counters == build_counters(256 // engine.block_size)


def test_preempted_request_reloads_the_saves_that_were_queued(engine, assert_expected):
    with stall_saves():
        first, second = (engine.add_request(*REQUESTS[name]) for name in ("first", "second"))
        engine.run_steps_until(lambda: first.token_ids and second.token_ids)
        requests = list(engine.scheduler.running)
        with engine.take_free_pages():
            engine.run_steps_until(lambda: any(request.num_preemptions for request in requests))
        with engine.take_free_pages():  # now also those that the preemption has freed
            assert engine.scheduler.connector.has_pending_block_frees()
    with engine.bypass_prefix_cache():
        engine.finish_requests()
    assert_expected("first", first)
    assert_expected("second", second)
    counters = max(first.counters, second.counters, key=lambda counters: counters["preemptions"])
    assert counters["blocks_loaded"] >= 64 // engine.block_size
    assert counters == build_counters(counters["blocks_loaded"], preemption_count=1)


@select_kinds(lambda kind: kind.has_window)
def test_page_that_leaves_the_window_is_kept_until_it_is_saved(engine, assert_expected):
    with stall_saves():
        completion = engine.add_request(*REQUESTS["prompt"])
        engine.run_steps_until(lambda: completion.token_ids)
        (request,) = engine.scheduler.running
        block_tables = engine.scheduler.kv_cache_manager.get_blocks(request.request_id).blocks
        assert any(block_table[2].is_null for block_table in block_tables)
        with engine.take_free_pages():
            assert engine.scheduler.connector.has_pending_block_frees()
    engine.finish_requests()
    engine.clear_cache()
    completion = engine.complete_prompt(*REQUESTS["forked"])
    assert_expected("forked", completion)
    assert completion.counters == build_counters(128 // engine.block_size)


@select_kinds(lambda kind: kind is KINDS["gemma3"])
def test_only_the_window_of_a_sliding_group_is_needed(engine, redis, assert_expected):
    engine.complete_prompt(PROMPT, 1)
    sliding_key_names, _, _ = engine.get_key_names(PROMPT)
    first_window_index = (256 - WINDOW_SIZE + 1) // 32
    redis.client.delete(sliding_key_names[first_window_index - 1])
    assert engine.complete_prompt(PROMPT, 1).counters == build_counters(8)
    redis.client.delete(sliding_key_names[first_window_index])
    completion = engine.complete_prompt(*REQUESTS["prompt"])
    assert_expected("prompt", completion)
    assert completion.counters == build_counters(first_window_index - 1)
    assert redis.client.exists(*sliding_key_names) == 8


@select_kinds(lambda kind: kind.speculative_method)
def test_blocks_saved_while_drafting_equal_those_of_a_prefill(kind, engine, redis):
    prompt = PROMPT[:247]
    with patch.object(engine.scheduler, "make_spec_decoding_stats", return_value=None) as record_draft:
        token_ids = prompt + engine.complete_prompt(prompt, 20).token_ids
    drafts = [call.kwargs for call in record_draft.call_args_list]
    assert any(draft["num_accepted_tokens"] < draft["num_draft_tokens"] for draft in drafts)
    if kind.speculative_method == "draft_model":
        assert any(draft["num_accepted_tokens"] for draft in drafts)
    key_names = list(chain(*engine.get_key_names(token_ids)))
    assert set(map(bytes.decode, redis.client.keys())) == set(key_names)
    decoded_values = redis.client.mget(key_names)
    redis.client.flushall()
    engine.complete_prompt(token_ids, 1)
    for values in zip(decoded_values, redis.client.mget(key_names), strict=True):
        actual, expected = (numpy.frombuffer(value, numpy.float32, offset=HEADER_SIZE) for value in values)
        numpy.testing.assert_allclose(actual, expected, atol=1e-3)


@select_kinds(lambda kind: kind.speculative_method)
def test_next_token_is_in_the_key_only_if_the_drafter_reads_it(kind, engine):
    engine.complete_prompt([*PROMPT[:64], 5, 6], 1)
    counters = engine.complete_prompt([*PROMPT[:64], 7, 6], 1).counters
    assert counters == build_counters(64 // engine.block_size - kind.reads_next_token)


@select_kinds(lambda kind: "kv_cache_dtype" in kind.engine_options)
def test_fp8_format_and_scales_are_in_every_namespace(engine):
    def get_namespaces():
        group_specs = [group.kv_cache_specs for group in engine.groups]
        layer_sets = register_layer_sets(engine.config, group_specs, engine.get_kv_caches(), 0)
        return {layer_set.shard.namespace for layer_set in layer_sets}

    namespaces = get_namespaces()
    assert get_namespaces() == namespaces
    layers = engine.config.compilation_config.static_forward_context
    layer = next(layers[name] for name in engine.get_kv_caches() if layers[name].kv_cache_dtype == "fp8")
    changes = {"kv_cache_dtype": "fp8_e5m2", "_k_scale": layer._k_scale * 2, "_v_scale": layer._v_scale * 2}
    for name, value in changes.items():
        original_value = getattr(layer, name)
        setattr(layer, name, value)
        changed_namespaces = get_namespaces()
        setattr(layer, name, original_value)
        assert not changed_namespaces & namespaces


@pytest.mark.skipif(IS_INTERPRETED, reason="this process runs the speculative kinds")
def test_speculative_kinds_on_the_gpu_runner():
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-m", "pytest", "-q", __file__], env=environment, check=True)
