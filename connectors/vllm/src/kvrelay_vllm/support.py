"""Rejects vLLM configurations in which a block key would not determine the block's content.

Attributes of vLLM's objects are never read with a default, and classes are compared by identity, so that a
change in vLLM raises an error instead of disabling a check.
"""

from collections.abc import Mapping
from typing import Any

from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention, MLAAttention
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode, MLAAttentionSpec
from vllm.v1.worker.gpu.spec_decode.eagle.config import Eagle3SpeculatorConfig, EagleSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.mtp.config import MTPSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.ngram.config import NgramGPUSpeculatorConfig, NgramSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.standalone_ar.config import StandaloneARSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.suffix.config import SuffixSpeculatorConfig

from .block import DTYPE_CODES
from .errors import SetupError
from .identity import get_dtype_name

# Load formats that use the model's weight files unmodified.
_LOAD_FORMATS = {"auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt"}
# In other attention classes, a token's KV can depend on later tokens, on the prompt length or on other state.
_CAUSAL_LAYER_CLASSES = Attention, ChunkedLocalAttention, MLAAttention
# Other managers, and subclasses of these, store other state or free pages by other rules.
_MANAGER_CLASSES = FullAttentionManager, SlidingWindowManager, ChunkedLocalAttentionManager
# These drafters have no KV cache, or one in which a token's slot is final once the next token is known.
_SPECULATOR_CLASSES = (
    NgramSpeculatorConfig,
    NgramGPUSpeculatorConfig,
    SuffixSpeculatorConfig,
    StandaloneARSpeculatorConfig,
    EagleSpeculatorConfig,
    Eagle3SpeculatorConfig,
    MTPSpeculatorConfig,
)


def check_config(config: Any, cache_config: Any) -> None:
    """Takes a VllmConfig and a KVCacheConfig, and raises a SetupError with all unmet requirements."""
    requirements = _evaluate_engine_requirements(config) | _evaluate_cache_requirements(cache_config)
    if config.speculative_config is not None:
        requirements |= _evaluate_drafter_requirements(config.speculative_config)
    if unmet_requirements := [requirement for requirement, is_met in requirements.items() if not is_met]:
        raise SetupError(f"to use the kvrelay connector, {'; '.join(unmet_requirements)}")


def check_attention_layers(layers: Mapping[str, Any]) -> None:
    """Raises SetupError if a layer is not causal, which its KVCacheSpec does not show."""
    for name, layer in layers.items():
        if type(layer) not in _CAUSAL_LAYER_CLASSES:
            raise SetupError(
                "to use the kvrelay connector, serve a model with standard causal attention: "
                f"layer {name} is a {type(layer).__name__}"
            )


def can_keep_valid_prefix(cache_config: Any) -> bool:
    """Returns whether a failed load may be reported by its bad pages, so that vLLM keeps those before them.

    vLLM rejects bad pages if it has several groups, and a shorter prefix's window has not been loaded.
    """
    return [group.manager_cls for group in cache_config.kv_cache_groups] == [FullAttentionManager]


def _evaluate_engine_requirements(config: Any) -> dict[str, bool]:
    transfer_config, parallel_config = config.kv_transfer_config, config.parallel_config
    model_config, multimodal_config = config.model_config, config.model_config.multimodal_config
    is_causal = not config.attention_config.use_non_causal and not model_config.is_diffusion
    parallel_sizes = {
        parallel_config.pipeline_parallel_size,
        parallel_config.decode_context_parallel_size,
        parallel_config.prefill_context_parallel_size,
    }
    has_fixed_weights = not model_config.enable_sleep_mode and config.weight_transfer_config is None
    is_loaded_from_files = config.load_config.load_format in _LOAD_FORMATS and not model_config.model_weights
    # With both caches off, vLLM identifies media by a counter, which restarts in every process.
    hashes_media = (
        not multimodal_config
        or multimodal_config.mm_processor_cache_gb > 0
        or config.cache_config.enable_prefix_caching
    )
    return {
        'set "kv_load_failure_policy": "recompute"': transfer_config.kv_load_failure_policy == "recompute",
        'set "kv_role": "kv_both"': transfer_config.kv_role == "kv_both",
        "serve a causal model that generates text": is_causal and model_config.runner_type == "generate",
        "turn off pipeline and context parallelism": parallel_sizes == {1},
        "use another executor": parallel_config.distributed_executor_backend != "external_launcher",
        "turn off --kv-sharing-fast-prefill": not config.cache_config.kv_sharing_fast_prefill,
        "turn off sleep mode and weight transfer, since weights must not change": has_fixed_weights,
        "load the weights from local files or the hub": is_loaded_from_files,
        "turn on prefix caching or the multimodal processor cache, so that media are hashed": hashes_media,
    }


def _evaluate_drafter_requirements(speculative_config: Any) -> dict[str, bool]:
    speculator_class, load_config = (
        type(speculative_config.speculator_config),
        speculative_config.draft_load_config,
    )
    return {
        "use the speculative method ngram, ngram_gpu, suffix, draft_model, eagle, eagle3 or "
        f"single-module mtp, not {speculator_class.__name__}": speculator_class in _SPECULATOR_CLASSES,
        "load the drafter's weights from local files or the hub": load_config is None
        or load_config.load_format in _LOAD_FORMATS,
    }


def _evaluate_cache_requirements(cache_config: Any) -> dict[str, bool]:
    groups = cache_config.kv_cache_groups
    specs = [spec for group in groups for spec in group.kv_cache_specs.values()]
    unknown_classes = {group.manager_cls for group in groups} - set(_MANAGER_CLASSES)
    unknown_classes |= set(map(type, specs)) - {AttentionSpec, MLAAttentionSpec}
    if unknown_classes or not groups:
        names = ", ".join(sorted(unknown_class.__name__ for unknown_class in unknown_classes))
        return {
            "serve a model with only full, sliding-window, chunked or latent attention: "
            f"its KV cache has {names or 'no layers'}": False
        }
    quantization_modes = {spec.kv_quant_mode for spec in specs} - {
        KVQuantMode.NONE,
        KVQuantMode.FP8_PER_TENSOR,
    }
    return {
        "use a KV cache of bfloat16, float16, float32 or FP8 with fixed scales": not quantization_modes
        and all(
            get_dtype_name(spec.dtype) in DTYPE_CODES
            for spec in specs
            if spec.kv_quant_mode is KVQuantMode.NONE
        ),
        "serve a model without sparse attention or a compressed KV cache": all(
            spec.cache_role is None and spec.tokens_per_state == 1 for spec in specs
        ),
        "serve a model whose KV cache groups all support prefix caching and transfer": all(
            group.prefix_cacheable and group.enable_kv_transfer and not group.host_resident
            for group in groups
        ),
    }
