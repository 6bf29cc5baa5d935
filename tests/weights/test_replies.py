"""Splitting replies into thinking, answer and tool calls, for each family's template."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.chats import TEMPLATES, write_byte_tokenizer
from tests.support.models import CHAT_TEMPLATE
from tinsmith.weights.replies import ReplyFormat, ReplyParts
from tinsmith.weights.tokenizer import Tokenizer
from tinsmith.weights.tool_calls import BareJson, JsonList, TaggedJson, TaggedParameters, ToolCall

PARAMETERS = {
    "type": "object",
    "properties": {
        "code": {"type": "string"},
        "count": {"type": "integer"},
        "dry": {"type": "boolean"},
        "limit": {"anyOf": [{"type": "number"}, {"type": "null"}]},
        "place": {"$ref": "#/$defs/Place"},
    },
    "$defs": {"Place": {"type": "object"}},
}
TOOLS = [{"type": "function", "function": {"name": "run", "parameters": PARAMETERS}}]
QUESTION = [{"role": "user", "content": "Go."}]
CALL = '<tool_call>\n{"name": "run", "arguments": {"count": 1}}\n</tool_call>'
RUN = ToolCall("run", {"count": 1})
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "</function>"]
texts = st.lists(st.sampled_from([*MARKERS, *' \n"\\{}<é', "12", "null"]), max_size=6).map("".join)
arguments = st.fixed_dictionaries(
    {},
    optional={
        "code": texts,
        "count": st.integers(),
        "dry": st.booleans(),
        "limit": st.none() | st.floats(allow_nan=False, allow_infinity=False),
        "place": st.dictionaries(texts, st.lists(texts, max_size=2), max_size=2),
    },
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_byte_tokenizer(tmp_path_factory.mktemp("tokenizer"), CHAT_TEMPLATE)


@pytest.fixture(scope="module")
def models(folder):
    tokenizers = {family: Tokenizer(folder, template) for family, template in TEMPLATES.items()}
    return {family: (tokenizer, ReplyFormat.of(tokenizer)) for family, tokenizer in tokenizers.items()}


def parsed(model, reply, tools=TOOLS, **variables):
    """The reply's parts, which must be the same when it arrives a character at a time."""
    tokenizer, reply_format = model
    prompt = tokenizer.render(QUESTION, variables)
    parser = reply_format.parser(prompt, tools)
    streamed = ReplyParts()
    for character in reply:
        streamed.add(parser.feed(character))
    streamed.add(parser.feed("", last=True))
    assert streamed == reply_format.parse(reply, prompt, tools)
    return streamed


def test_the_format_follows_from_the_template(models, folder):
    found = {family: (one.thinks, type(one.calls), one.parallel_calls) for family, (_, one) in models.items()}
    assert found == {
        "qwen2.5": (False, TaggedJson, True),
        "qwen3": (True, TaggedJson, True),
        "qwen3.5": (True, TaggedParameters, True),
        "llama3": (False, BareJson, False),
        "mistral": (False, JsonList, True),
    }
    assert ReplyFormat.of(Tokenizer(folder)) == ReplyFormat(False, None, False)
    shows_no_tools = TEMPLATES["qwen3"].replace("{{ tools | tojson }}", "")
    assert ReplyFormat.of(Tokenizer(folder, shows_no_tools)).calls is None
    unknown_marker = TEMPLATES["llama3"].replace("{{ {'name'", "<call>{{ {'name'")
    assert ReplyFormat.of(Tokenizer(folder, unknown_marker)).calls is None


def test_a_second_template_for_tools_is_used_with_them(tmp_path):
    named = [{"name": "default", "template": CHAT_TEMPLATE}, {"name": "tool_use", "template": TEMPLATES["qwen2.5"]}]
    tokenizer = Tokenizer(write_byte_tokenizer(tmp_path, named))
    assert isinstance(ReplyFormat.of(tokenizer).calls, TaggedJson)
    assert tokenizer.render(QUESTION, {}) == "t3 Go. t0 t4 "


@pytest.mark.parametrize("family", TEMPLATES)
@given(st.lists(arguments, min_size=1, max_size=3))
def test_the_calls_that_a_template_writes_are_read_back(models, family, all_arguments):
    tokenizer, reply_format = models[family]
    calls = [ToolCall("run", one) for one in all_arguments[: 3 if reply_format.parallel_calls else 1]]
    turn = ReplyParts(tool_calls=calls).for_template()
    chat = tokenizer.render([*QUESTION, turn], {"add_generation_prompt": False})
    reply = chat.partition("assistant\n")[2].removesuffix("<|end|>")
    assert parsed(models[family], reply, enable_thinking=False) == ReplyParts(tool_calls=calls)


@pytest.mark.parametrize("family", TEMPLATES)
@given(st.lists(texts | st.just(CALL), max_size=4).map("".join))
def test_any_text_is_split_alike_whole_and_streamed(models, family, reply):
    parsed(models[family], reply)


@given(texts)
def test_without_thinking_and_tools_the_answer_is_the_reply(models, reply):
    assert parsed(models["qwen2.5"], reply, tools=[]) == ReplyParts(answer=reply)


@pytest.mark.parametrize(
    ("family", "reply", "expected"),
    [
        ("qwen3", "<think>\nHm.\n</think>\n\nYes. ", ReplyParts("Hm.", "Yes. ")),
        ("qwen3", " No <think>.", ReplyParts("", " No <think>.")),
        ("qwen3", "<think>\nCut off", ReplyParts("Cut off")),
        ("qwen3", f"<think>{CALL}</think>So:\n{CALL}\n{CALL}", ReplyParts(CALL, "So:", [RUN, RUN])),
        ("qwen3.5", "Hm.\n</think>\n\nYes.", ReplyParts("Hm.", "Yes.")),
        ("qwen2.5", CALL.removesuffix("</tool_call>"), ReplyParts(tool_calls=[RUN])),
        ("qwen2.5", CALL[:30], ReplyParts("", CALL[:30], [], 1)),
        ("qwen2.5", "<tool_call>[]</tool_call>" + CALL, ReplyParts("", "<tool_call>[]</tool_call>", [RUN], 1)),
        ("llama3", '<|python_tag|>{"name": "run", "parameters": {"count": 1}}', ReplyParts(tool_calls=[RUN])),
        ("llama3", '{"name": "Ada"}', ReplyParts(answer='{"name": "Ada"}')),
        ("llama3", 'Say {"name": "run"}', ReplyParts(answer='Say {"name": "run"}')),
        ("mistral", 'Well. [TOOL_CALLS][{"name":"run","arguments":{"count":1}}]', ReplyParts("", "Well.", [RUN])),
    ],
)
def test_replies(models, family, reply, expected):
    assert parsed(models[family], reply) == expected


def test_a_prompt_that_closes_the_thinking_leaves_only_an_answer(models):
    assert parsed(models["qwen3.5"], "Yes.", enable_thinking=False) == ReplyParts(answer="Yes.")


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "null"]}, '"quoted"', '"quoted"'),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "string", "pattern": "1"}, "12", "12"),
        ({"type": "integer"}, "many", "many"),
        ({"anyOf": [{"$ref": "#/properties/a"}, {"type": "boolean"}]}, "True", True),
        ({"oneOf": [{"const": number} for number in range(300)]}, "299", 299),
    ],
)
def test_a_parameters_text_gets_the_type_of_its_schema(schema, text, value):
    block = f"<tool_call><function=f><parameter=a>\n{text}\n</parameter></function></tool_call>"
    assert TaggedParameters().read(block, {"f": {"properties": {"a": schema}}}) == [ToolCall("f", {"a": value})]
