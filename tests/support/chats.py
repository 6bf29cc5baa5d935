"""Chat templates that write thinking and tool calls as the served families' do, and a byte-level tokenizer for them."""

import json
import shutil

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tests.support.models import tiny_model

SPECIAL = ["<|end|>", "<|turn|>", "<|python_tag|>", "[TOOL_CALLS]"]
"""The first has the id 0, and ends a turn."""
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
"""As in Qwen's tokenizers, each is one token but not a special one."""
MERGES = ['{ "', '" :', '" ,', '" }', "} }", 'Ġ "', "t r", "tr u", "tru e", "n a", "na m", "nam e", "> Ċ", "< /", "1 2"]


def _template(calls, generation_prompt=""):
    """`calls` writes the `tool_calls` of the message `m`."""
    return (
        "{% if tools %}<|turn|>system\n{{ tools | tojson }}<|end|>{% endif %}"
        "{% for m in messages %}<|turn|>{{ m.role }}{{ '\\n' }}"
        "{% if m.reasoning_content %}{{ m.reasoning_content }} {% endif %}{{ m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant{{ '\\n' }}" + generation_prompt + "{% endif %}"
    )


_TAGGED_JSON = (
    "{% for c in m.tool_calls %}{{ '\\n' if m.content or not loop.first }}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}'
)
_TAGGED_PARAMETERS = (
    "{% for c in m.tool_calls %}{{ '\\n' if m.content or not loop.first }}<tool_call>\n"
    "<function={{ c.function.name }}>\n"
    "{% for key, value in c.function.arguments | items %}<parameter={{ key }}>\n"
    "{{ value | tojson if value is mapping or (value is sequence and value is not string) else value }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>{% endfor %}"
)
_BARE_JSON = (
    "{% if m.tool_calls | length > 1 %}{{ raise_exception('One call at a time.') }}{% endif %}"
    "{{ {'name': m.tool_calls[0].function.name, 'parameters': m.tool_calls[0].function.arguments} | tojson }}"
)
_JSON_LIST = (
    "[TOOL_CALLS] [{% for c in m.tool_calls %}{% if c.id | length != 9 %}{{ raise_exception('Bad id.') }}{% endif %}"
    "{{ dict(c.function, id=c.id) | tojson }}{{ ', ' if not loop.last }}{% endfor %}]"
)
_THINKING_OFF = "{% if enable_thinking is false %}<think>\n\n</think>\n\n"
TEMPLATES = {
    "qwen2.5": _template(_TAGGED_JSON),
    "qwen3": _template(_TAGGED_JSON, _THINKING_OFF + "{% endif %}"),
    "qwen3.5": _template(_TAGGED_PARAMETERS, _THINKING_OFF + "{% else %}<think>\n{% endif %}"),
    "llama3": _template(_BARE_JSON),
    "mistral": _template(_JSON_LIST),
}


def write_byte_tokenizer(folder, template):
    """A tokenizer of under 300 tokens that can spell any text."""
    merges = [tuple(merge.split(" ")) for merge in MERGES]
    words = [*SPECIAL, *ADDED, *sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in merges)]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in ADDED])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": SPECIAL[0], "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    return folder


def write_chat_model(folder, family="qwen3", **overrides):
    """The tiny random Qwen3, with the byte-level tokenizer and one family's template."""
    shutil.copytree(tiny_model("qwen3", **overrides), folder, dirs_exist_ok=True)
    return write_byte_tokenizer(folder, TEMPLATES[family])
