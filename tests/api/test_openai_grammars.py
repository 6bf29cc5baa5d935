"""Replies of a random model fit what was asked for, and what a model would rightly write is never forbidden."""

import json

import jsonschema
import pytest
import torch
from hypothesis import event, given, settings
from hypothesis import strategies as st

from tests.api.chats import QUESTION, ChatModel, calls_of, schema_format, tool
from tests.support.chats import TEMPLATES
from tests.support.sampling import LIMITS, finish
from tinsmith.api.openai.grammar_check import GrammarCheck
from tinsmith.api.openai.replies import Reply
from tinsmith.errors import UserError
from tinsmith.models.loading import load_decoder
from tinsmith.protocol.grammars import compile_grammar
from tinsmith.protocol.wire import limits
from tinsmith.samplers.builtin.runner import Limits
from tinsmith.samplers.builtin.scheduler import Scheduler
from tinsmith.samplers.builtin.torch_runner import TorchRunner
from tinsmith.weights.replies import ReplyParts
from tinsmith.weights.tool_calls import ToolCall

DEFINITIONS = {
    "Colour": {"enum": ["red", "null", "5"], "type": "string"},
    "Tree": {"type": "array", "items": {"$ref": "#/$defs/Tree"}, "maxItems": 1},
}
LEAVES = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer", "minimum": -3, "maximum": 120},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    {"type": "string", "minLength": 1, "maxLength": 3},
    {"type": ["string", "null"], "maxLength": 4},
    {"type": "string", "pattern": "^[0-9]{2}$"},
    {"enum": ['"a"', "true", "é\n", ""]},
    {"enum": ["1", 2]},
    {"const": "x/y\\"},
    {"$ref": "#/$defs/Colour"},
    {"$ref": "#/$defs/Tree"},
]
KEYS = st.sampled_from(["a", "ab", "name", 'q"', "ü /"])


def objects_of(values):
    def with_required(properties):
        required = st.lists(st.sampled_from(sorted(properties)), unique=True, min_size=1)
        closed = {"type": "object", "properties": properties, "additionalProperties": False}
        return required.map(lambda keys: closed | {"required": keys})

    return st.dictionaries(KEYS, values, min_size=1, max_size=3).flatmap(with_required)


def containers_of(values):
    arrays = values.map(lambda items: {"type": "array", "items": items, "minItems": 1, "maxItems": 2})
    unions = st.lists(values, min_size=2, max_size=2).map(lambda members: {"anyOf": members})
    return arrays | unions | objects_of(values)


VALUES = st.recursive(st.sampled_from(LEAVES), containers_of, max_leaves=3)
SCHEMAS = objects_of(VALUES).map(lambda schema: schema | {"$defs": DEFINITIONS})


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: ChatModel(tmp_path_factory.mktemp("model"), family) for family in TEMPLATES}


@pytest.fixture(scope="module")
def sample(models):
    """The choices for a request. The families' models differ only in their templates."""
    first = models["qwen3"]
    decoder = load_decoder(first.folder, first.arch, torch.device("cpu"), torch.float32)
    sampler = Scheduler(TorchRunner(decoder, Limits(**LIMITS | dict(pages=600, page_size=16)), 8), first.folder)

    def sample(model, **options):
        biases = {model.tokenizer.token_id("</think>"): 7, model.tokenizer.token_id("<think>"): 1, 0: 1}
        request, job = model.read(n=4, max_tokens=150, temperature=2, logit_bias=biases, **options)
        [result] = finish(sampler, [job])
        return Reply(request, [job], model.tokenizer).whole([result])["choices"]

    return sample


def check_replies(models, sample, examples):
    finished = []

    @settings(max_examples=examples)
    @given(st.sampled_from(list(TEMPLATES) + ["qwen3.5"] * 2), st.booleans(), SCHEMAS, SCHEMAS, st.integers(0, 99))
    def check(family, with_tools, schema, other_schema, seed):
        schemas = {"run": schema, "run_all": other_schema}
        options = {"response_format": schema_format(schema)}
        if with_tools:
            options = {"tools": [tool(name, True, **one) for name, one in schemas.items()], "tool_choice": "required"}
        for choice in sample(models[family], seed=seed, **options):
            event(choice["finish_reason"])
            finished.append(choice["finish_reason"] != "length")
            if not finished[-1]:
                continue
            if not with_tools:
                jsonschema.validate(json.loads(choice["message"]["content"]), schema)
                continue
            assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
            for name, arguments in calls_of(choice):
                jsonschema.validate(arguments, schemas[name])

    check()
    assert sum(finished) > len(finished) / 2


@pytest.mark.slow
def test_a_random_models_replies_fit_their_schema_unless_they_are_cut(models, sample):
    check_replies(models, sample, 12)


@pytest.mark.long
def test_many_of_a_random_models_replies_fit_their_schema(models, sample):
    check_replies(models, sample, 150)


PARAMETERS = {
    "properties": {"code": {"type": "string"}, "tags": {"type": "array"}, "n": {"type": ["integer", "null"]}},
    "required": ["code"],
}
TOOLS = [tool("run", True, **PARAMETERS), tool("free", properties={"a": {"type": "integer"}}), tool("now")]
RUN = ToolCall("run", {"code": '  if a < b:\n    print("é")\n', "tags": ["x", {"y": 1.5}], "n": 3})
NOW = ToolCall("now", {})


def written(model, *calls, text=""):
    """A turn as the model's template writes it."""
    turn = ReplyParts(answer=text, tool_calls=list(calls)).for_template()
    chat = model.tokenizer.render([*QUESTION, turn], {"add_generation_prompt": False})
    reply = chat.partition("assistant\n")[2].removesuffix("<|end|>")
    for call in calls:  # Ids are the server's to give.
        reply = reply.replace(f', "id": "{call.id}"', "")
    return reply


def allows(model, reply, **options):
    matcher = compile_grammar(model.folder, model.read(**options)[1].steering.grammar)
    tokens = model.tokenizer.encode(reply)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@pytest.mark.parametrize("family", TEMPLATES)
def test_each_tool_choice_allows_what_it_means(models, family):
    model = models[family]
    parallel = family != "llama3"
    replies = {
        "run": written(model, RUN),
        "now": written(model, NOW),
        "unfit run": written(model, ToolCall("run", {"n": 3})),
        "unfit free": written(model, ToolCall("free", {"a": "b"})),
        "unknown": written(model, ToolCall("other", {})),
        "text": "It is <b>sunny</b>.",
        "json": '{\n  "a": 1\n}',
    }
    if parallel:
        replies |= {"both": written(model, RUN, NOW), "text and run": written(model, RUN, text="So:")}

    def allowed(**options):
        options |= {"tools": TOOLS, "reasoning_effort": "none"}
        return {name for name, reply in replies.items() if allows(model, reply, **options)}

    both = {"both"} if parallel else set()
    with_text = {"text", "text and run", "json"} if parallel else {"text"}
    only_run = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "run"}}]}
    assert allowed() == {"run", "now", "unfit free"} | both | with_text
    assert allowed(tool_choice="required") == {"run", "now"} | both
    assert allowed(tool_choice="required", parallel_tool_calls=False) == {"run", "now"}
    assert allowed(tool_choice={"type": "function", "function": {"name": "now"}}) == {"now"}
    assert allowed(tool_choice={"type": "allowed_tools", "allowed_tools": only_run}) == {"run"} | with_text
    closed = {"type": "object", "properties": {"a": {}}, "additionalProperties": False}
    assert allowed(response_format=schema_format(closed)) == {"run", "now", "unfit free", "json"} | both


@pytest.mark.parametrize("marker_is_a_token", [True, False])
def test_thinking_is_free_and_only_the_answer_is_held(models, monkeypatch, marker_is_a_token):
    model = models["qwen3"]
    if not marker_is_a_token:
        encode = model.tokenizer.encode
        monkeypatch.setattr(model.tokenizer, "token_id", lambda text: None)
        monkeypatch.setattr(
            model.tokenizer, "encode", lambda text, **_: [one for letter in text for one in encode(letter)]
        )
    json_object = {"response_format": {"type": "json_object"}}
    assert allows(model, "<think>\nNot </thin JSON.\n</think>\n\n{}", **json_object)
    assert allows(model, "{}", **json_object)
    assert not allows(model, "<think></think>No.</think>{}", **json_object)
    assert not allows(model, "<think></think>{}", reasoning_effort="none", **json_object)
    assert allows(model, "<think>Hm.</think>\n\n" + written(model, RUN, NOW, text="So <t:"), tools=TOOLS)
    assert not allows(models["qwen3.5"], "{}", **json_object)
    assert allows(models["qwen3.5"], "Hm.\n</think>\n\n{}", **json_object)


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "array", "uniqueItems": True}, 'Unimplemented keys: \\["uniqueItems"\\]'),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "text"}, "Invalid type: text"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "Unsatisfiable"),
    ],
)
@pytest.mark.parametrize("family", ["qwen3", "qwen3.5"])
def test_a_bad_schema_is_refused_by_name(models, family, schema, reason):
    with pytest.raises(UserError, match=f"^The schema of response_format cannot be enforced: .*{reason}[^|]*$"):
        allows(models[family], "", response_format=schema_format(schema))
    with pytest.raises(UserError, match=r"^The schema of the tool bad cannot be enforced: "):
        allows(models[family], "", tools=[*TOOLS, tool("bad", True, properties={"a": schema}, required=["a"])])


def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(models):
    parameters = {"properties": {"a": {"type": "array", "uniqueItems": True}}, "minProperties": 1}
    model = models["qwen3.5"]
    reply = written(model, ToolCall("run", {"a": [1]}))
    assert allows(model, reply, tools=[tool(**parameters)], tool_choice="required", reasoning_effort="none")
    with pytest.raises(UserError, match="minProperties"):
        model.read(tools=[tool(strict=True, **parameters)])


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_schema_that_compiles_for_too_long_is_refused_and_the_next_is_not(models, monkeypatch):
    model = models["qwen2.5"]
    wide = {"properties": {f"key{number}": {"enum": [number, str(number)]} for number in range(3000)}}
    slow, quick = (model.read(response_format=schema_format(one))[1].steering.grammar for one in (wide, {}))
    check = GrammarCheck()
    try:
        with monkeypatch.context() as patch:
            patch.setattr(limits, "GRAMMAR_SECONDS", 0.001)
            with pytest.raises(UserError, match="response_format has a schema that is too complex"):
                await check.require("ada", model.folder, slow)
        await check.require("ada", model.folder, quick)
    finally:
        check.close()


KEYWORDS = [
    "type",
    "properties",
    "required",
    "additionalProperties",
    "enum",
    "const",
    "anyOf",
    "$ref",
    "maxLength",
    "a",
]
SCALARS = [None, True, False, -1, 2, 0.5, "", "string", "object", "null", "a", "#", "#/properties/a", '"\n\u2028\x7f']
NONSENSE = st.recursive(
    st.sampled_from(SCALARS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=200)
@given(st.dictionaries(st.sampled_from(KEYWORDS), NONSENSE, max_size=3), st.booleans(), st.booleans())
def test_any_schema_is_enforced_or_refused(models, schema, strict, nested):
    model = models["qwen3.5"]
    tools = [tool("run", strict, **({"properties": {"a": schema}} if nested else schema))]
    reply = written(model, ToolCall("run", {"a": 2}))
    try:
        allows(model, reply, tools=tools, tool_choice="required")
    except UserError as error:
        assert "tool" in str(error)
    else:
        assert calls_of(model.choice(reply, tools=tools, reasoning_effort="none")) in (
            [("run", {"a": 2})],
            [("run", {"a": "2"})],
        )
