"""Configuration checks and namespace inputs, on vLLM's real configuration objects."""

import sys
from copy import deepcopy
from functools import reduce
from importlib import import_module
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest
import torch
from vllm import EngineArgs
from vllm.config import KVTransferConfig, LoadConfig, MultiModalConfig
from vllm.model_executor.layers import attention
from vllm.v1.core.single_type_kv_cache_manager import (
    CrossAttentionManager,
    FullAttentionManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    HiddenStateCacheSpec,
    KVCacheConfig,
    KVCacheGroup,
    KVQuantMode,
    MLAAttentionSpec,
    SparseCacheRole,
)
from vllm_server import MODEL

from kvrelay_vllm.errors import SetupError
from kvrelay_vllm.identity import describe_model
from kvrelay_vllm.support import check_attention_layers, check_config

SHAPE = {"block_size": 32, "num_kv_heads": 3, "head_size": 64, "dtype": torch.float32}
FULL_ATTENTION = FullAttentionManager.layer_config(AttentionSpec(**SHAPE))


@pytest.fixture(scope="module")
def config():
    transfer = KVTransferConfig(
        kv_connector="ExampleConnector", kv_role="kv_both", kv_load_failure_policy="recompute"
    )
    return EngineArgs(model=MODEL, enforce_eager=True, kv_transfer_config=transfer).create_engine_config()


def copy_with_setting(config, path, value):
    config = deepcopy(config)
    *parents, name = path.split(".")
    owner = reduce(getattr, parents, config)
    assert getattr(owner, name) != value
    setattr(owner, name, value)
    return config


def build_cache_config(*layer_configs):
    """Returns a KVCacheConfig with one group for each KVCacheLayerConfig."""
    return KVCacheConfig(8, [], [KVCacheGroup.from_layers({"layer": layer}) for layer in layer_configs])


@pytest.mark.parametrize(
    ("path", "value", "expected_message"),
    [
        ("kv_transfer_config.kv_load_failure_policy", "fail", "recompute"),
        ("kv_transfer_config.kv_role", "kv_producer", "kv_both"),
        ("parallel_config.pipeline_parallel_size", 2, "pipeline"),
        ("parallel_config.decode_context_parallel_size", 2, "context parallelism"),
        ("model_config.runner_type", "pooling", "generates text"),
        ("attention_config.use_non_causal", True, "causal"),
        ("model_config.enable_sleep_mode", True, "sleep mode"),
        ("load_config.load_format", "dummy", "local files"),
    ],
)
def test_unsupported_setting_is_rejected(config, path, value, expected_message):
    check_config(config, build_cache_config(FULL_ATTENTION))
    with pytest.raises(SetupError, match=expected_message):
        check_config(copy_with_setting(config, path, value), build_cache_config(FULL_ATTENTION))


@pytest.mark.parametrize(
    ("layer_configs", "expected_message"),
    [
        ([], "no layers"),
        (
            [FULL_ATTENTION, CrossAttentionManager.layer_config(AttentionSpec(**SHAPE))],
            "has CrossAttentionManager",
        ),
        ([FullAttentionManager.layer_config(HiddenStateCacheSpec(**SHAPE))], "has HiddenStateCacheSpec"),
        (
            [
                SlidingWindowManager.layer_config(
                    AttentionSpec(**SHAPE), sliding_window=64, bounded_replay=True
                )
            ],
            "prefix caching",
        ),
        (
            [FullAttentionManager.layer_config(MLAAttentionSpec(**SHAPE, cache_role=SparseCacheRole.SPARSE))],
            "sparse",
        ),
        ([FullAttentionManager.layer_config(MLAAttentionSpec(**SHAPE, tokens_per_state=4))], "compressed"),
        (
            [
                FullAttentionManager.layer_config(
                    AttentionSpec(**SHAPE, kv_quant_mode=KVQuantMode.FP8_PER_TOKEN_HEAD)
                )
            ],
            "fixed scales",
        ),
        ([FullAttentionManager.layer_config(AttentionSpec(**SHAPE | {"dtype": torch.uint8}))], "bfloat16"),
    ],
)
def test_unsupported_cache_is_rejected(config, layer_configs, expected_message):
    with pytest.raises(SetupError, match=expected_message):
        check_config(config, build_cache_config(*layer_configs))


@pytest.mark.parametrize(
    ("class_path", "load_format", "expected_message"),
    [
        ("dflash.config:DFlashSpeculatorConfig", "auto", "not DFlashSpeculatorConfig"),
        ("multi_module_mtp.config:MultiModuleMTPSpeculatorConfig", "auto", "single-module mtp, not"),
        ("eagle.config:EagleSpeculatorConfig", "dummy", "drafter's weights"),
    ],
)
def test_unsupported_drafter_is_rejected(config, class_path, load_format, expected_message):
    speculative_config = SimpleNamespace(draft_load_config=LoadConfig(load_format=load_format))
    speculator_class = resolve_name(f"vllm.v1.worker.gpu.spec_decode.{class_path}")
    speculative_config.speculator_config = speculator_class(speculative_config)
    with pytest.raises(SetupError, match=expected_message):
        check_config(
            copy_with_setting(config, "speculative_config", speculative_config),
            build_cache_config(FULL_ATTENTION),
        )


@pytest.mark.parametrize("layer_class", [attention.PrefillPrefixLMAttention, attention.RSWAAttention])
def test_non_causal_attention_layer_is_rejected(layer_class):
    # The constructors need a running worker, and only the class is checked.
    layers = {
        "layers.0": object.__new__(attention.Attention),
        "layers.1": object.__new__(attention.ChunkedLocalAttention),
    }
    check_attention_layers(layers)
    with pytest.raises(SetupError, match=f"causal attention: layer layers.2 is a {layer_class.__name__}"):
        check_attention_layers(layers | {"layers.2": object.__new__(layer_class)})


@pytest.mark.parametrize(
    ("path", "value", "should_differ"),
    [
        ("model_config.dtype", torch.float16, True),
        ("model_config.quantization", "fp8", True),
        ("model_config.max_model_len", 99, True),
        ("model_config.hf_config.rms_norm_eps", 0.5, True),
        ("model_config.hf_config._name_or_path", "/elsewhere", False),
        ("model_config.served_model_name", "alias", False),
    ],
)
def test_only_settings_that_affect_kv_values_change_the_namespace(config, path, value, should_differ):
    assert (describe_model(copy_with_setting(config, path, value)) != describe_model(config)) == should_differ


def test_batch_invariance_changes_the_namespace(config, monkeypatch):
    default_description = describe_model(config)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert describe_model(config) != default_description


def test_multimodal_model_without_content_hashing_is_rejected(config):
    config = copy_with_setting(config, "model_config.multimodal_config", MultiModalConfig())
    uncached_config = copy_with_setting(config, "model_config.multimodal_config.mm_processor_cache_gb", 0)
    for single_cache_config in (
        uncached_config,
        copy_with_setting(config, "cache_config.enable_prefix_caching", False),
    ):
        check_config(single_cache_config, build_cache_config(FULL_ATTENTION))
    with pytest.raises(SetupError, match="media are hashed"):
        check_config(
            copy_with_setting(uncached_config, "cache_config.enable_prefix_caching", False),
            build_cache_config(FULL_ATTENTION),
        )


def test_media_decoding_options_change_the_namespace(config):
    config = copy_with_setting(config, "model_config.multimodal_config", MultiModalConfig())
    other_config = copy_with_setting(
        config, "model_config.multimodal_config.media_io_kwargs", {"video": {"num_frames": 4}}
    )
    assert describe_model(other_config) != describe_model(config)


def test_video_pruning_method_changes_the_namespace(config):
    config = copy_with_setting(
        config, "model_config.multimodal_config", MultiModalConfig(video_pruning_rate=0.5)
    )
    other_config = copy_with_setting(config, "model_config.multimodal_config.video_pruning_method", "vidcom2")
    assert describe_model(other_config) != describe_model(config)


def test_untested_vllm_version_is_rejected_when_the_connector_is_imported(monkeypatch):
    monkeypatch.setattr("vllm.__version__", "0.37.0")
    monkeypatch.delitem(sys.modules, "kvrelay_vllm.connector", raising=False)
    with pytest.raises(SetupError, match=r"this is vLLM 0\.37\.0"):
        import_module("kvrelay_vllm.connector")
