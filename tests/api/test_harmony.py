"""gpt-oss's chat format on the OpenAI chat route. The cookbook's renderer is the witness for what the model writes."""

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tests.api.chats import QUESTION, ChatModel, calls_of, schema_format, tool
from tests.api.test_openai_grammars import allows
from tinsmith.errors import UserError
from tinsmith.weights import harmony
from tinsmith.weights.replies import ReplyParts
from tinsmith.weights.tokenizer import Tokenizer

MARKERS = [harmony.START, harmony.CHANNEL, harmony.CONSTRAIN, harmony.MESSAGE, *harmony.ENDS]
TEMPLATE = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort | default('medium') }}<|end|>"
    "{% if tools %}<|start|>developer<|message|>{{ '// ' + tools[0].function.description }}<|end|>{% endif %}"
    "{% for m in messages %}{% if m.tool_calls %}"
    "{% if m.content and m.thinking %}{{ raise_exception('Not both.') }}{% endif %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>"
    "<|start|>assistant to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json<|message|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
THINKING = "<|channel|>analysis<|message|>Is 1 < 2?<|end|><|start|>assistant"
ANSWER = "<|channel|>final<|message|>"
CALL = "<|channel|>commentary to=functions.run <|constrain|>json<|message|>"
TOOLS = [tool("run", True, properties={"n": {"type": "integer"}, "m": {"const": 2}}, required=["n"])]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    model = ChatModel(tmp_path_factory.mktemp("model"), "qwen3")
    file = str(model.folder / "tokenizer.json")
    words = tokenizers.Tokenizer.from_file(file)
    words.add_special_tokens(MARKERS)
    # Token 0 ends a reply, and here `<|end|>` ends only a message.
    swapped = words.to_str().replace("<|end|>", "\0").replace("<|return|>", "<|end|>").replace("\0", "<|return|>")
    tokenizers.Tokenizer.from_str(swapped).save(file)
    (model.folder / "tokenizer_config.json").write_text('{"eos_token": "<|return|>"}')
    model.tokenizer = Tokenizer(model.folder, TEMPLATE)
    return model


def test_thinking_comes_apart_from_the_answer(model):
    message = model.choice(f"{THINKING}{ANSWER}Yes <b>.")["message"]
    assert (message["reasoning_content"], message["content"]) == ("Is 1 < 2?", "Yes <b>.")
    assert model.choice(f"{THINKING}{ANSWER}Yes.", separate_reasoning=False)["message"]["content"].startswith(THINKING)
    assert model.choice("<|channel|>analysis<|message|>Cut off<|end|><|start|>ass")["message"]["content"] == ""


def test_a_continued_message_is_answer(model):
    messages = [*QUESTION, {"role": "assistant", "content": "It is"}]
    assert (
        model.choice(" too late.", messages=messages, continue_final_message=True)["message"]["content"] == " too late."
    )


@pytest.mark.parametrize("header", [CALL, " to=functions.run<|channel|>commentary json<|message|>"])
def test_a_call_is_read_with_its_recipient_in_either_place(model, header):
    choice = model.choice(THINKING + header + '{"n":1}', tools=TOOLS)
    assert (calls_of(choice), choice["finish_reason"]) == ([("run", {"n": 1})], "tool_calls")
    assert choice["message"]["content"] is None
    assert model.tokenizer.token_id("<|call|>") in model.read(tools=TOOLS)[1].stop_tokens


@pytest.mark.parametrize(
    ("header", "text", "tools"),
    [(CALL, '{"n":', TOOLS), (CALL, "{}", None), ("<|channel|>analysis to=python code<|message|>", "{}", TOOLS)],
)
def test_what_is_no_call_of_a_given_tool_stays_in_the_content(model, header, text, tools):
    choice = model.choice(header + text, tools=tools)
    assert (calls_of(choice), choice["message"]["content"]) == ([], text)


def test_the_cookbooks_rendering_of_a_turn_is_read_back(model):
    from tinker_cookbook.renderers import ToolCall
    from tinker_cookbook.renderers.gpt_oss import GptOssRenderer

    words = transformers.PreTrainedTokenizerFast(tokenizer_file=str(model.folder / "tokenizer.json"))
    call = ToolCall(function=ToolCall.FunctionBody(name="run", arguments='{"n": 1}'))
    turn = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}], "tool_calls": [call]}
    tokens, _ = GptOssRenderer(words).build_supervised_example([*QUESTION, turn])
    reply = model.tokenizer.decode(tokens.to_ints()).partition("<|start|>assistant")[2]
    choice = model.choice(reply, tools=TOOLS)
    assert (calls_of(choice), choice["message"]["reasoning_content"]) == ([("run", {"n": 1})], "Hm.")


def test_a_turn_goes_back_into_the_template_with_its_thinking(model):
    turn = model.choice(THINKING + CALL + '{"n":1}', tools=TOOLS)["message"]
    result = {"role": "tool", "content": "Done."}
    assert "analysis<|message|>Is 1 < 2?<|end|>" in model.prompt(messages=[*QUESTION, turn, result], tools=TOOLS)
    assert "So:" in model.prompt(messages=[*QUESTION, turn | {"content": "So:"}, result], tools=TOOLS)
    with pytest.raises(UserError, match="one tool call in a message"):
        model.prompt(messages=[*QUESTION, turn | {"tool_calls": turn["tool_calls"] * 2}, result], tools=TOOLS)


def test_only_what_the_model_can_honour_is_accepted(model):
    assert "Reasoning: high" in model.prompt(reasoning_effort="high")
    with pytest.raises(UserError, match="always thinks"):
        model.prompt(reasoning_effort="none")
    with pytest.raises(UserError, match="separate_reasoning"):
        model.prompt(tools=TOOLS, separate_reasoning=False)


def test_formats_and_calls_are_enforced_behind_free_thinking(model):
    replies = {
        "call": CALL + '{"n":1,"m":2}',
        "spaced call": CALL + '{"n": 1, "m": 2}',
        "unfit call": CALL + '{"n":"1"}',
        "text": ANSWER + "Yes.",
        "json": ANSWER + '{"a": 1}',
        "bare json": '{"a": 1}',
    }

    def allowed(**options):
        without, behind = (
            {name for name, reply in replies.items() if allows(model, start + reply, **options)}
            for start in ("", THINKING)
        )
        assert without == behind
        return without

    assert allowed(tools=TOOLS, tool_choice="required") == {"call", "spaced call"}
    assert allowed(tools=TOOLS) == {"call", "spaced call", "text", "json"}
    assert allowed(response_format=schema_format({"type": "object"})) == {"json"}


@given(st.lists(st.sampled_from([*MARKERS, THINKING, ANSWER, CALL, " to=", " t", "<", "{}", "a"]), max_size=8))
def test_any_reply_comes_to_the_same_whole_or_a_character_at_a_time(pieces):
    reply = "".join(pieces)
    parser = harmony.HarmonyParser(reads_calls=True)
    streamed = ReplyParts()
    for character in reply:
        streamed.add(parser.feed(character))
    streamed.add(parser.feed("", last=True))
    assert streamed == harmony.HarmonyParser(reads_calls=True).feed(reply, last=True)
