"""Writes the small tokenizer and chat template that need no download."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

OUTPUT_DIRECTORY = Path(__file__).parent
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]

# "_" is a space, "$" a newline. The last merges form "é", the first two bytes of "世", and "世".
MERGES = """
_+t h+e _+a i+n _t+he e+r o+n r+e _+s _+w a+t e+n o+r _+o n+d i+s e+s _+c i+t _+b
a+n o+u _+f in+g _+p e+d _a+nd _o+f _t+o a+r _+m _+in l+l _+d _+h l+e s+t _+is u+s us+er
s+s a+ss is+t an+t He+llo H+e ll+o _w+or l+d _wor+ld _+_ __+__ $+$ '+s .+$ "+: ,+_ {+"
Ã+© ä+¸ ä¸+ĸ
"""

TEMPLATE = """\
{% if tools %}
<|im_start|>system
Tools:
{% for tool in tools %}
{{ tool | tojson }}
{% endfor %}
<|im_end|>
{% endif %}
{% for message in messages %}
{% if message.role == "system" and not loop.first %}
{{ raise_exception("A system message must come first.") }}
{% endif %}
<|im_start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls %}
<tool_call>{{ call.function | tojson }}</tool_call>
{%- endfor %}
{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{{ answer_prefix }}
{%- endif %}
"""


def get_byte_characters() -> list[str]:
    """Returns the byte-level BPE character for each byte value."""
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    substitutes = iter(sorted(character for character in alphabet if ord(character) > 255))
    return [chr(byte) if chr(byte) in alphabet else next(substitutes) for byte in range(256)]


def main() -> None:
    rules = MERGES.replace("_", "Ġ").replace("$", "Ċ").split()
    merges = [tuple(rule.split("+")) for rule in rules]
    vocabulary = get_byte_characters() + [left + right for left, right in merges]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    assert tokenizer.get_vocab_size() == 320, tokenizer.get_vocab_size()
    (OUTPUT_DIRECTORY / "tokenizer.json").write_text(tokenizer.to_str() + "\n")
    config = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "chat_template": TEMPLATE}
    (OUTPUT_DIRECTORY / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")


if __name__ == "__main__":
    main()
