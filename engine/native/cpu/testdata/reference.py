"""Records what transformers makes of the default model, in float32 and in bf16.

    pip install torch transformers
    python reference.py

The text is 1,024 tokens of this project's prose and 1,024 of its code.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HERE = Path(__file__).parent
ROOT = HERE.parents[3]


def main() -> None:
    torch.set_grad_enabled(False)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(MODEL)
    texts = [(ROOT / name).read_text() for name in ("docs/architecture.md", "engine/native/scheduler/step.go")]
    tokens = torch.tensor([token for text in texts for token in tokenizer.encode(text)[:1024]])
    tensors = {"tokens": tokens.float()}
    for name, dtype in (("float32", torch.float32), ("bf16", torch.bfloat16)):
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
        logprobs = model(tokens[None]).logits[0, :-1].double().log_softmax(-1)
        tensors[f"{name}_top"] = logprobs.argmax(-1).float()
        tensors[f"{name}_logprob"] = logprobs.gather(1, tokens[1:, None])[:, 0].float()
    save_file(tensors, HERE / "reference.safetensors")


if __name__ == "__main__":
    main()
