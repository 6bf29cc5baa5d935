"""Which tokens SFT and DPO train on. In the expected texts, «these» carry loss."""

import itertools
import json
import re

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Vocabulary
from tokenizers import decoders, models

from tests.support.chats import write_byte_tokenizer
from tests.support.models import SMOL
from tinsmith.errors import UserError
from tinsmith.rl.config.supervised import SftData
from tinsmith.rl.prompts import Chat
from tinsmith.rl.supervised.chats import read_chat
from tinsmith.rl.supervised.masks import MaskedSequence, Masker
from tinsmith.rl.tables import Row
from tinsmith.weights.tokenizer import Tokenizer

CALLS = "{% for c in m.tool_calls %}<tool_call>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
TOOLS = "{% if tools %}[{{ tools[0].function.name }}]{% endif %}"


def template(body="{{ m.content }}" + CALLS, opening="", end="<|end|>~", head=TOOLS):
    """`~` stands for what templates put between turns."""
    return (
        head + "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}"
        "{{ m.role }}:" + body + end + "{% endfor %}"
        "{% if add_generation_prompt %}assistant:" + opening + "{% endif %}"
    )


def thinking_template(shown_when, opening):
    """As Qwen's do, it keeps thinking only after the user's last message, and finds it in the content too."""
    body = (
        "{% set thought = m.reasoning_content or m.content.rpartition('</think>')[0].removeprefix('<think>') %}"
        "{% set is_current = 'user' not in messages[loop.index0:] | map(attribute='role') %}"
        "{% if m.role == 'assistant' and is_current and (" + shown_when + ") %}<think>{{ thought }}</think>{% endif %}"
        "{{ m.content.rpartition('</think>')[2] }}" + CALLS
    )
    return template(body, opening)


PLAIN = template()
QWEN3 = thinking_template("loop.last or thought", "{% if enable_thinking is false %}<think></think>{% endif %}")
QWEN3_5 = thinking_template("true", "<think>{% if enable_thinking is false %}</think>{% endif %}")


def said(role, content, **others):
    return {"role": role, "content": content, **others}


TWO_TURNS = [said("user", "a"), said("assistant", "b"), said("user", "c"), said("assistant", "d")]
THOUGHTS = [
    said("user", "a"),
    said("assistant", "b", reasoning_content="x"),
    said("user", "c"),
    said("assistant", "<think>y</think>d"),
]
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}
TOOL_USE = [said("user", "a"), said("assistant", None, tool_calls=[CALL]), said("tool", "2"), said("assistant", "b")]


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")

    def encode(source, messages, variables=None, notices=None, train_on="assistant", **cells):
        tokenizer = Tokenizer(write_byte_tokenizer(folder, source))
        notify = pytest.fail if notices is None else notices.append
        data = SftData(train=["a.csv"], train_on=train_on)
        chat = read_chat(Row("line 1", {"messages": messages, **cells}), data, notify)
        return [shown(tokenizer, one) for one in Masker(tokenizer, [0], variables or {}, notify).encode(chat)]

    return encode


def shown(tokenizer, sequence):
    runs = itertools.groupby(zip(sequence.tokens, sequence.mask, strict=True), key=lambda pair: pair[1])
    texts = [(trained, tokenizer.decode([token for token, _ in run])) for trained, run in runs]
    return "".join(f"«{text}»" if trained else text for trained, text in texts).replace("<|end|>", "$")


def test_each_reply_carries_loss_up_to_the_end_of_its_turn(masked):
    assert masked(PLAIN, [said("system", "s"), *TWO_TURNS]) == [
        "system:s$~user:a$~assistant:«b$»~user:c$~assistant:«d$»"
    ]


def test_only_the_last_reply_or_those_with_weight(masked):
    expected = ["user:a$~assistant:b$~user:c$~assistant:«d$»"]
    assert masked(PLAIN, TWO_TURNS, train_on="last") == expected
    assert masked(PLAIN, [TWO_TURNS[0], said("assistant", "b", weight=0), *TWO_TURNS[2:]]) == expected
    assert masked(PLAIN, TWO_TURNS[:3], completion="d") == expected


def test_a_tool_call_carries_loss_and_its_result_does_not(masked):
    assert masked(PLAIN, TOOL_USE, tools=[{"name": "add"}]) == [
        '[add]user:a$~assistant:«<tool_call>add{"x": 1}$»~tool:2$~assistant:«b$»'
    ]


def test_thinking_that_a_template_drops_later_is_learnt_in_a_sequence_of_its_own(masked):
    assert masked(QWEN3, THOUGHTS) == [
        "user:a$~assistant:«<think>x</think>b$»",
        "user:a$~assistant:b$~user:c$~assistant:«<think>y</think>d$»",
    ]
    assert masked(QWEN3_5, THOUGHTS) == [
        "user:a$~assistant:<think>«x</think>b$»",
        "user:a$~assistant:b$~user:c$~assistant:<think>«y</think>d$»",
    ]


@pytest.mark.parametrize("source", [QWEN3, QWEN3_5])
def test_with_thinking_off_the_empty_block_is_prompt(masked, source):
    assert masked(source, TWO_TURNS, {"enable_thinking": False}) == [
        "user:a$~assistant:<think></think>«b$»",
        "user:a$~assistant:b$~user:c$~assistant:<think></think>«d$»",
    ]


def test_a_reply_that_follows_a_reply_has_the_prompt_that_sampling_would_give_it(masked):
    assert masked(QWEN3, [*TWO_TURNS[:2], TWO_TURNS[3]]) == [
        "user:a$~assistant:«<think></think>b$»~assistant:«<think></think>d$»"
    ]


def test_thinking_within_a_tool_loop_stays_in_one_sequence(masked):
    messages = [TOOL_USE[0], TOOL_USE[1] | {"reasoning_content": "x"}, *TOOL_USE[2:]]
    assert masked(QWEN3, messages) == [
        'user:a$~assistant:«<think>x</think><tool_call>add{"x": 1}$»~tool:2$~assistant:«<think></think>b$»'
    ]


def test_thinking_is_learnt_and_reported_where_the_prompt_would_switch_it_off(masked):
    notices = []
    assert masked(QWEN3_5, THOUGHTS[:2], {"enable_thinking": False}, notices) == [
        "user:a$~assistant:<think>«x</think>b$»"
    ]
    assert "may switch thinking on or off" in notices[0]


@pytest.mark.parametrize(
    ("end", "content", "expected"),
    [
        ("<|end|> <|end|>", "b", "user:a$ $assistant:«b$»"),
        ("<|end|>~", "b<|end|>c", "user:a$~assistant:«b$c$»"),
        ("<|end|>~", "b<|end|>", "user:a$~assistant:«b$»"),
    ],
)
def test_a_reply_ends_once_and_whole(masked, end, content, expected):
    assert masked(template(end=end), [said("user", "a"), said("assistant", content)]) == [expected]


def test_a_reply_gets_a_stop_token_where_the_template_writes_none(masked):
    notices = []
    assert masked(template(end="~"), TWO_TURNS[:2], notices=notices) == ["user:a~assistant:«b~$»"]
    assert "<|end|> is added" in notices[0]


def test_no_token_spans_the_prompt_and_the_reply():
    words = Vocabulary(models.BPE({"$": 0, "a": 1, ":": 2, "b": 3, ":b": 4}, [(":", "b")]))
    words.decoder = decoders.Fuse()

    class Merging:
        def render(self, messages, variables):
            return "a:" if len(messages) == 1 else "a:b$"

        def encode(self, text, special):
            return words.encode(text).ids

        decode = words.decode

    chat = read_chat(Row("", {"messages": TWO_TURNS[:2]}), SftData(train=["a.csv"]), pytest.fail)
    assert words.encode("a:b$").ids == [1, 4, 0]
    assert Masker(Merging(), [0], {}, pytest.fail).encode(chat) == [
        MaskedSequence([1, 2, 3, 0], [False, False, True, True])
    ]


@pytest.mark.parametrize("key", ["reasoning_content", "thinking"])
def test_gpt_oss_learns_the_thinking_under_either_name(masked, key):
    harmony = template("<|channel|>{{ m.thinking }}<|message|>{{ m.content }}")
    (text,) = masked(harmony, [said("user", "a"), said("assistant", "b", **{key: "x"})])
    assert text.endswith("assistant:«<|channel|>x<|message|>b$»")


@pytest.mark.parametrize(("thinking", "learnt"), [({}, "b$"), ({"thinking": "y"}, "y;assistant:b$")])
def test_an_answer_is_learnt_whole_where_it_removes_the_thinking_behind_a_call(masked, thinking, learnt):
    """As in gpt-oss's template, where thinking is a message of its own."""
    is_answered = "messages[-1].role == 'assistant' and not messages[-1].tool_calls"
    is_shown = f"m.reasoning_content and (loop.last or not ({is_answered}))"
    source = template("{% if " + is_shown + " %}{{ m.reasoning_content }};assistant:{% endif %}{{ m.content }}" + CALLS)
    messages = [TOOL_USE[0], TOOL_USE[1] | {"thinking": "x"}, TOOL_USE[2], TOOL_USE[3] | thinking]
    call = 'x;assistant:<tool_call>add{"x": 1}$'
    assert masked(source, messages) == [f"user:a$~assistant:«{call}»~tool:2$~assistant:«{learnt}»"]


def test_roles_that_the_template_skips_get_their_older_names(masked):
    messages = [said("developer", "s"), *TOOL_USE[:2], said("ipython", "2"), TOOL_USE[3]]
    (text,) = masked(PLAIN, messages)
    assert text.startswith("system:s$") and "tool:2$" in text


@pytest.mark.parametrize(
    ("source", "messages", "cells", "message"),
    [
        (template("{{ m.content }}"), TOOL_USE, {}, "leaves out the call of add in message 2"),
        (template(head=""), TWO_TURNS, {"tools": [{"name": "add"}]}, "leaves out the tools"),
        (PLAIN.replace("'system', ", ""), [said("system", "s"), *TWO_TURNS], {}, "leaves out message 1"),
        (PLAIN.replace(", 'tool'", ""), TOOL_USE, {}, "leaves out message 3"),
        (template(head="{{ messages | length }}", opening="?"), TWO_TURNS, {}, "changes the prompt for message 2"),
    ],
)
def test_what_the_template_would_drop_is_refused(masked, source, messages, cells, message):
    with pytest.raises(UserError, match=message):
        masked(source, messages, **cells)


@pytest.mark.parametrize(
    ("source", "messages", "notice"),
    [
        (PLAIN, THOUGHTS[:2], "leaves out a reply's thinking"),
        (thinking_template("false", ""), [THOUGHTS[0], THOUGHTS[3]], "leaves out a reply's thinking"),
        (
            template("{{ m.content if not m.tool_calls }}" + CALLS),
            [TOOL_USE[0], said("assistant", "b", tool_calls=[CALL])],
            "leaves out the text beside a tool call",
        ),
        (PLAIN, TWO_TURNS[:3], "after a chat's last reply"),
        (PLAIN, TWO_TURNS[1:], "before the user's first"),
        (PLAIN, [TWO_TURNS[0], said("assistant", " "), *TWO_TURNS[2:]], "that is empty"),
    ],
)
def test_a_part_that_is_not_learnt_is_reported(masked, source, messages, notice):
    notices = []
    masked(source, messages, notices=notices)
    assert [notice in one for one in notices] == [True]


@given(st.sampled_from([PLAIN, QWEN3, QWEN3_5]), st.lists(st.sampled_from(["user", "tool", "assistant"]), max_size=6))
def test_every_reply_and_nothing_else_is_trained_on_once(masked, source, roles):
    messages = [said(role, f"{role}{i}") for i, role in enumerate(["user", *roles, "assistant"])]
    trained = re.findall("«(.*?)»", "".join(masked(source, messages)))
    replies = [message["content"] + "$" for message in messages if message["role"] == "assistant"]
    assert [re.sub("</?think>", "", text) for text in trained] == replies


def test_the_datum_scores_each_trained_token_from_the_one_before():
    datum = MaskedSequence([5, 6, 7, 8], [False, False, True, False]).datum(0.5)
    assert datum.model_input.to_ints() == [5, 6, 7]
    inputs = {name: tensor.to_numpy().tolist() for name, tensor in datum.loss_fn_inputs.items()}
    assert inputs == {"target_tokens": [6, 7, 8], "weights": [0, 0.5, 0]}


def test_a_real_tokenizer_and_template_give_the_tokens_of_transformers():
    chat = Chat(SMOL)
    tokenizer = Tokenizer(chat.folder)
    messages = [
        said("user", "Hi"),
        said("assistant", "Hello!"),
        said("user", "Sum?"),
        said("assistant", json.dumps([1])),
    ]
    conversation = read_chat(Row("", {"messages": messages}), SftData(train=["a.csv"]), pytest.fail)
    (sequence,) = Masker(tokenizer, chat.stop_tokens, {}, pytest.fail).encode(conversation)
    theirs = transformers.AutoTokenizer.from_pretrained(chat.folder).apply_chat_template(messages, return_dict=False)
    assert sequence.tokens == theirs[:-1]
    assert re.findall("«(.*?)»", shown(tokenizer, sequence)) == ["Hello!<|im_end|>", "[1]<|im_end|>"]
