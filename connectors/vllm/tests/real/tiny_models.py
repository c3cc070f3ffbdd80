"""Writes tiny models with random weights, one for each kind of KV cache."""

from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

VOCABULARY_SIZE = 256
WINDOW_SIZE = 70  # spans 3 blocks of 32 tokens

_HIDDEN_SIZE = 64
# With this initializer_range, attention is selective and the greedy output depends on the whole context.
_COMMON_OPTIONS = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": _HIDDEN_SIZE,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_HEAD_OPTIONS = {"num_key_value_heads": 1, "head_dim": 32}
_LATENT_OPTIONS = {  # the only head size that vLLM's CPU kernel has
    "num_key_value_heads": 2,
    "kv_lora_rank": 512,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
}
_SLIDING, _FULL = "sliding_attention", "full_attention"

_MODEL_OPTIONS = {
    "llama": _HEAD_OPTIONS | {"num_hidden_layers": 2},
    "deepseek_v3": _LATENT_OPTIONS | {"num_hidden_layers": 2, "first_k_dense_replace": 2},
    # vLLM makes groups of 2 full, 2 sliding and 1 sliding layers.
    "gemma3_text": _HEAD_OPTIONS
    | {
        "num_hidden_layers": 5,
        "layer_types": [_SLIDING, _SLIDING, _FULL, _SLIDING, _FULL],
        "sliding_window": WINDOW_SIZE,
    },
    "gpt_oss": _HEAD_OPTIONS
    | {
        "num_hidden_layers": 2,
        "layer_types": [_SLIDING, _FULL],
        "sliding_window": WINDOW_SIZE,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
    },
    "llama4_text": _HEAD_OPTIONS
    | {
        "num_hidden_layers": 2,
        "no_rope_layers": [1, 0],
        "attention_chunk_size": 160,
        "moe_layers": [],
        "interleave_moe_layer_step": 0,
        "intermediate_size_mlp": 64,
    },
    "mistral": _HEAD_OPTIONS | {"num_hidden_layers": 2, "sliding_window": WINDOW_SIZE},
}


def write_model(directory: Path, model_type: str, noise_scale: float = 0, **options) -> str:
    """Models of one type and options have the same weights, except for Gaussian noise of noise_scale."""
    model = _build_model(model_type, **options)
    for parameter in model.parameters():
        parameter.data += noise_scale * torch.randn_like(parameter)
    model.save_pretrained(directory)
    return str(directory)


def write_eagle_drafter(directory: Path) -> str:
    """Writes an EAGLE head for the llama model, with twice its KV heads."""
    model = _build_model("llama", num_hidden_layers=1, num_key_value_heads=2)
    weights = model.model.state_dict()
    del weights["norm.weight"], weights["layers.0.input_layernorm.weight"]
    weights["fc.weight"] = _generate_projection(_HIDDEN_SIZE, 2)
    return _write_weights(directory, model.config, "LlamaForCausalLM", weights)


def write_eagle3_drafter(directory: Path) -> str:
    """Writes an EAGLE-3 head for the llama model."""
    model = _build_model("llama", num_hidden_layers=1, draft_vocab_size=VOCABULARY_SIZE)
    model.config.eagle_config = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    weights = model.model.state_dict() | {"lm_head.weight": model.lm_head.weight.data}
    weights["fc.weight"] = _generate_projection(_HIDDEN_SIZE, 3)
    weights["layers.0.hidden_norm.weight"] = torch.ones(_HIDDEN_SIZE)
    for name in [f"layers.0.self_attn.{letter}_proj.weight" for letter in "qkv"]:
        weights[name] = _generate_projection(len(weights[name]), 2)
    return _write_weights(directory, model.config, "Eagle3LlamaForCausalLM", weights)


def write_mtp_model(directory: Path) -> str:
    """Writes a deepseek_v3 model whose third layer is a multi-token prediction module."""
    model = _build_model("deepseek_v3", num_hidden_layers=3, first_k_dense_replace=3)
    model.config.num_hidden_layers, model.config.num_nextn_predict_layers = 2, 1
    module_weights = {name: torch.ones(_HIDDEN_SIZE) for name in ("enorm", "hnorm", "shared_head.norm")}
    module_weights["eh_proj"] = _generate_projection(_HIDDEN_SIZE, 2)
    module_weights["embed_tokens"] = model.model.embed_tokens.weight.data.clone()
    module_weights["shared_head.head"] = model.lm_head.weight.data.clone()
    weights = model.state_dict() | {
        f"model.layers.2.{name}.weight": weight for name, weight in module_weights.items()
    }
    return _write_weights(directory, model.config, "DeepseekV3ForCausalLM", weights)


def _build_model(model_type: str, **options):
    config = transformers.AutoConfig.for_model(
        model_type, **_COMMON_OPTIONS | _MODEL_OPTIONS[model_type] | options
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)


def _generate_projection(row_count: int, input_count: int) -> torch.Tensor:
    """Returns a matrix for the concatenation of input_count hidden states."""
    return 0.2 * torch.randn(row_count, input_count * _HIDDEN_SIZE)


def _write_weights(directory: Path, config, architecture: str, weights: dict[str, torch.Tensor]) -> str:
    config.architectures = [architecture]
    config.save_pretrained(directory)
    save_file(weights, directory / "model.safetensors")
    return str(directory)
