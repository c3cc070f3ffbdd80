"""Generates the tiny random models and their reference logits from transformers.

    pip install torch transformers
    python make.py

Together, the models cover each architecture, weight type and file layout.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

OUTPUT_DIRECTORY = Path(__file__).parent
BASE_CONFIG: dict[str, Any] = {
    "vocab_size": 330,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": None,
    "eos_token_id": None,
}
LLAMA3_ROPE: dict[str, Any] = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def save_random_model(
    name: str, config: transformers.PretrainedConfig, dtype: torch.dtype, max_shard_size: str = "1GB"
) -> None:
    """Saves a model of random weights, each exactly representable in bf16."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter_name, weight in model.named_parameters():
        if "norm" in parameter_name:
            weight.uniform_(0.5, 1.5)
        else:
            weight.normal_(0, 0.5 if "bias" in parameter_name else 1.3 / weight.shape[-1] ** 0.5)
        weight.copy_(weight.bfloat16())
    shutil.rmtree(OUTPUT_DIRECTORY / name, ignore_errors=True)
    model.to(dtype).save_pretrained(OUTPUT_DIRECTORY / name, max_shard_size=max_shard_size)
    (OUTPUT_DIRECTORY / name / "generation_config.json").unlink()


def convert_config_to_version_4(name: str) -> None:
    """Rewrites config.json in the format of transformers 4."""
    path = OUTPUT_DIRECTORY / name / "config.json"
    config = json.loads(path.read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope, "torch_dtype": config.pop("dtype")}
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def save_reference_logits(name: str) -> None:
    """Saves random tokens, their logits in float32, and the RMS error of the bf16 logits."""
    tokens = torch.randint(BASE_CONFIG["vocab_size"], (1, 41))
    float32_logits, bf16_logits = (
        transformers.AutoModelForCausalLM.from_pretrained(OUTPUT_DIRECTORY / name, dtype=dtype)(tokens)
        .logits[0]
        .float()
        for dtype in (torch.float32, torch.bfloat16)
    )
    rms_error = (float32_logits - bf16_logits).square().mean().sqrt().reshape(1)
    save_file(
        {"tokens": tokens[0].float(), "logits": float32_logits, "bf16_error": rms_error},
        OUTPUT_DIRECTORY / f"{name}.safetensors",
    )


def main() -> None:
    torch.set_grad_enabled(False)
    llama = transformers.LlamaConfig(
        **BASE_CONFIG,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        tie_word_embeddings=True,
        attention_bias=True,
        mlp_bias=True,
        rms_norm_eps=1e-2,
        rope_parameters=LLAMA3_ROPE | {"rope_theta": 500.0},
    )
    save_random_model("llama", llama, torch.bfloat16)
    convert_config_to_version_4("llama")

    qwen2 = transformers.Qwen2Config(
        **BASE_CONFIG | {"hidden_size": 128, "intermediate_size": 32},
        num_attention_heads=2,
        num_key_value_heads=1,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    )
    save_random_model("qwen2", qwen2, torch.float16, max_shard_size="200KB")

    qwen3 = transformers.Qwen3Config(
        **BASE_CONFIG | {"intermediate_size": 32},
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=128,
        tie_word_embeddings=True,
        rope_parameters={"rope_type": "default", "rope_theta": 1e3},
    )
    save_random_model("qwen3", qwen3, torch.float32)

    for name in ("llama", "qwen2", "qwen3"):
        save_reference_logits(name)


if __name__ == "__main__":
    main()
