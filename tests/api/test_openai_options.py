"""What each option of a chat does to its prompt, its job and its reply, and how the others are refused."""

import json

import pytest
import transformers

from tests.api.chats import QUESTION, ChatModel, calls_of, schema_format, tool
from tests.support.chats import TEMPLATES
from tinsmith.api.openai.options import read_body
from tinsmith.api.openai.requests import ChatRequest, CompletionRequest
from tinsmith.errors import UserError
from tinsmith.protocol.sampling import Steering

TOOLS = [tool(properties={"n": {"type": "number"}, "code": {"type": "string"}})]
CALL = '<tool_call>\n{"name": "run", "arguments": {"n": 1}}\n</tool_call>'
THINKING_OFF = "assistant\n<think>\n\n</think>\n\n"


@pytest.fixture(scope="module")
def model_with(tmp_path_factory):
    return lambda family="qwen3", template=None: ChatModel(tmp_path_factory.mktemp("model"), family, template)


@pytest.fixture(scope="module")
def model(model_with):
    return model_with()


@pytest.mark.parametrize("trims", [False, True])
@pytest.mark.parametrize(
    "options", [{"tools": TOOLS}, {"add_generation_prompt": False}, {"continue_final_message": True}]
)
def test_the_prompt_is_that_of_transformers(model_with, trims, options):
    template = TEMPLATES["qwen3"].replace("m.content }}", "m.content | trim }}" if trims else "m.content }}")
    model = model_with(template=template)
    messages = [*QUESTION, {"role": "assistant", "content": "It is "}]
    theirs = transformers.AutoTokenizer.from_pretrained(model.folder).apply_chat_template(
        messages, chat_template=template, tokenize=False, **{"add_generation_prompt": "tools" in options} | options
    )
    assert model.prompt(messages=messages, **options) == theirs


def test_thinking_and_calls_come_apart_from_the_answer(model):
    reply = f"<think>\nHm.\n</think>\n\nSo:\n{CALL}\n{CALL.replace('1', '2')}"
    choice = model.choice(reply, tools=TOOLS)
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == ("Hm.", "So:")
    assert (calls_of(choice), choice["finish_reason"]) == ([("run", {"n": 1}), ("run", {"n": 2})], "tool_calls")
    assert len({call["id"] for call in choice["message"]["tool_calls"]}) == 2
    assert calls_of(model.choice(reply, tools=TOOLS, parallel_tool_calls=False)) == [("run", {"n": 1})]
    plain = model.choice(reply, tools=TOOLS, tool_choice="none", separate_reasoning=False)
    assert (plain["message"], plain["finish_reason"]) == ({"role": "assistant", "content": reply}, "stop")
    assert model.prompt(tools=TOOLS, tool_choice="none") == model.prompt()


def test_arguments_stay_json_whatever_the_model_wrote(model):
    [call] = model.choice(CALL.replace("1", '-1e999, "code": "\\ud800 Infinity"'), tools=TOOLS)["message"]["tool_calls"]
    assert call["function"]["arguments"] == '{"n": -1e999, "code": "\\ud800 Infinity"}'


def test_a_continued_message_goes_on_in_the_part_where_it_ended(model):
    def continued(begun):
        messages = [*QUESTION, {"role": "assistant", "content": begun}]
        message = model.choice("b</think> c", messages=messages, continue_final_message=True)["message"]
        return message.get("reasoning_content"), message["content"]

    assert continued("<think>a") == ("b", "c")
    assert continued("<think>a</think>") == (None, "b</think> c")


def test_thinking_is_turned_on_and_off(model, model_with):
    for off in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        assert model.prompt(**off).endswith(THINKING_OFF)
    off_by_default = model_with(template=TEMPLATES["qwen3.5"].replace("is false", "is not true"))
    assert off_by_default.prompt().endswith(THINKING_OFF)
    assert off_by_default.prompt(reasoning_effort="low").endswith("assistant\n<think>\n")
    assert off_by_default.choice("Hm.</think>Yes.", reasoning_effort=True)["message"]["reasoning_content"] == "Hm."
    with_levels = model_with(template="{{ reasoning_effort }}" + TEMPLATES["qwen3"])
    assert with_levels.prompt(reasoning_effort="low").startswith("low")
    assert with_levels.prompt(reasoning_effort="none") == model.prompt(reasoning_effort="none")

    never_thinks = model_with("qwen2.5")
    always_thinks = model_with(template=TEMPLATES["qwen2.5"] + "<think>")
    assert never_thinks.prompt(reasoning_effort="none") == never_thinks.prompt()
    for one, effort in [(never_thinks, "high"), (always_thinks, "none"), (always_thinks, "low")]:
        with pytest.raises(UserError, match="reasoning_effort cannot be honoured"):
            one.prompt(reasoning_effort=effort)


@pytest.mark.parametrize("route", [{}, {"kind": CompletionRequest, "prompt": "Go."}], ids=["chat", "completions"])
def test_sampling_options_reach_the_job_and_neutral_ones_leave_it_plain(model, route):
    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": -0.3, "min_p": 0.4}
    _, job = model.read(**route, **penalties, logit_bias={"7": -2, "8": 0}, stop_token_ids=[9])
    assert (job.steering, job.stop_tokens) == (Steering(((7, -2),), **penalties), (0, 9))
    assert model.read(**route, ignore_eos=True)[1].stop_tokens == ()
    assert model.read(**route, response_format={"type": "json_object"})[1].steering.grammar.end_tokens == (0,)

    neutral = {"repetition_penalty": 1, "frequency_penalty": 0, "min_p": 0, "logit_bias": {}, "best_of": 1, "tools": []}
    harmless = {"service_tier": "auto", "store": False, "modalities": ["text"], "unheard_of": None, "min_tokens": 0}
    assert model.read(**route, **neutral, **harmless, response_format={"type": "text"})[1].steering is None


def test_both_limits_of_a_chat_hold(model):
    assert model.read(max_tokens=2, max_completion_tokens=9)[1].max_tokens == 2
    assert model.read(max_tokens=9, max_completion_tokens=2)[1].max_tokens == 2


def test_tools_that_are_not_strict_need_no_grammar(model):
    assert model.read(tools=TOOLS, tool_choice="auto", parallel_tool_calls=False)[1].steering is None


@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        ({"unheard_of": False}, "Tinsmith does not support the option unheard_of; leave it out."),
        ({"store": True}, "Tinsmith does not support this value of the option store; leave the option out."),
        ({"stream_options": {"x": 0}}, "Tinsmith does not support the option x; leave it out."),
        ({"temperature": -1}, "temperature must be at least 0."),
        ({"temperature": "hot"}, "temperature must be a number."),
        ({"frequency_penalty": 2.5}, "frequency_penalty must be at most 2."),
        ({"n": 1.5}, "n must be a whole number."),
        ({"stop": 5}, "stop must be a string or a list."),
        ({"stop": ["a", ""]}, "stop[1] must not be empty."),
        ({"messages": []}, "messages must not be empty."),
        ({"messages": [{"content": "a"}]}, "messages[0].role must be given."),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content must be a list or a string."),
        ({"logit_bias": {"a": 1}}, "Each key of logit_bias must be a whole number."),
        ({"logit_bias": {"5": 101}}, "logit_bias.5 must be at most 100."),
        ({"max_tokens": 0}, "max_tokens must be at least 1, except in a completion with echo."),
        ({"response_format": {"type": "xml"}}, "response_format.type must be 'text', 'json_object' or 'json_schema'."),
        ({"response_format": {"type": "json_schema"}}, "response_format must have a json_schema if"),
        ({"response_format": schema_format({"title": "a" * 2**19})}, "response_format has 524,301 characters"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos cannot be combined"),
        ({"response_format": {"type": "json_object"}, "continue_final_message": True}, "response_format cannot be"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message cannot be"),
        (
            {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
            "chat_template_kwargs.enable",
        ),
        ({"stop_token_ids": [509]}, "stop_token_ids has the token 509"),
        ({"best_of": 2}, "best_of must not differ from n"),
        ({"tool_choice": "any"}, "tool_choice must be 'none', 'auto' or 'required'."),
        ({"tool_choice": "required"}, "This tool_choice needs tools."),
        ({"tools": TOOLS, "tool_choice": {"type": "function"}}, "tool_choice.function must be given."),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {}}}, "tool_choice.function.name must be"),
        ({"tools": TOOLS, "tool_choice": tool("other")}, "tool_choice names other, which is not among the tools."),
        ({"tools": TOOLS * 2}, "tools has two functions named run."),
        ({"tools": [{"type": "custom"}]}, "tools[0] must have the type 'function'"),
        ({"tools": [tool('a"b')]}, "tools[0].function.name must have"),
        ({"tools": [tool(type="array")]}, "tools[0].function.parameters must be the JSON schema of an object."),
    ],
)
def test_a_refusal_is_a_sentence_that_names_the_option(model, options, refusal):
    with pytest.raises(UserError) as raised:
        model.read(**options)
    assert str(raised.value).startswith(refusal)


@pytest.mark.parametrize(("body", "refusal"), [("{", "body is not JSON"), (json.dumps([]), "must be an object")])
def test_a_body_that_is_no_object_is_refused(body, refusal):
    with pytest.raises(UserError, match=refusal):
        read_body(ChatRequest, body.encode())
