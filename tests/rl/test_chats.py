"""The shapes of SFT's and DPO's rows."""

import csv
import json
import re

import pyarrow
import pyarrow.parquet
import pytest

from tinsmith.errors import UserError
from tinsmith.rl.config.supervised import DpoData, SftData
from tinsmith.rl.data.examples import NothingToLearnError
from tinsmith.rl.data.rows import Rows
from tinsmith.rl.supervised.chats import Conversation, key_columns, read_chat, read_pair
from tinsmith.rl.tables import Row


def chat(**turns):
    """Keywords are roles, with a digit where one comes again."""
    return [{"role": role.rstrip("2"), "content": content} for role, content in turns.items()]


def sharegpt(**turns):
    return [{"from": speaker.rstrip("2"), "value": value} for speaker, value in turns.items()]


def saved(folder, suffix, rows, data):
    """The rows as they come back from a file."""
    path = folder / f"rows{suffix}"
    if suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with path.open("w", newline="") as file:
            cells = [[cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()] for row in rows]
            csv.writer(file).writerows([list(rows[0]), *cells])
    return list(Rows([str(path)], key_columns(data)))


def sft(cells, notify=pytest.fail, **settings):
    return read_chat(Row("line 1", cells), SftData(train=["a.csv"], **settings), notify)


def dpo(cells, notify=pytest.fail, **settings):
    return read_pair(Row("line 1", cells), DpoData(train=["a.csv"], **settings), notify)


SUFFIXES = [".jsonl", ".csv", ".parquet"]
WHOLE = chat(system="S", user="Q\n\nI", assistant="42")
SHAPES = {
    "openai": {"messages": WHOLE},
    "parts": {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in WHOLE]},
    "sharegpt": {"conversations": sharegpt(system="S", human="Q\n\nI", gpt="42")},
    "sharegpt with a system column": {"conversations": sharegpt(Human="Q\n\nI", GPT="42"), "system": "S"},
    "alpaca": {"instruction": "Q", "input": "I", "output": "42", "system": "S"},
    "alpaca without input": {"Instruction": "Q\n\nI", "Input": "", "Output": 42, "System": "S"},
    "dolly": {"instruction": "Q", "context": "I", "response": "42", "system_prompt": "S"},
    "input and output": {"input": "Q\n\nI", "output": "42", "system": "S"},
    "prompt and completion": {"prompt": "Q\n\nI", "completion": "42", "system": "S"},
    "both as messages": {"prompt": WHOLE[:2], "completion": WHOLE[2:]},
}


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_in_every_format_is_the_same_chat(tmp_path, shape, suffix):
    data = SftData(train=["a.csv"])
    (row,) = saved(tmp_path, suffix, [SHAPES[shape]], data)
    assert read_chat(row, data, pytest.fail) == Conversation(WHOLE, [2])


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_call_gains_no_arguments_from_other_rows(tmp_path, suffix):
    calls = [call("add", x=1), call("say", word="a")]
    tools = [{"type": "function", "function": {"name": "add"}}, {"type": "function", "function": {"doc": "Says."}}]
    chats = [[*chat(user="Q"), {"role": "assistant", "content": "", "tool_calls": [one]}] for one in calls]
    rows = [{"messages": messages, "tools": [tool]} for messages, tool in zip(chats, tools, strict=True)]
    data = SftData(train=["a.csv"])
    found = [read_chat(row, data, pytest.fail) for row in saved(tmp_path, suffix, rows, data)]
    assert found == [Conversation(row["messages"], [1], row["tools"]) for row in rows]


@pytest.mark.parametrize(
    "turn",
    [
        {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"x": null}'}}]},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "add", "arguments": {"x": None}}]},
        {"role": "assistant", "function_call": {"name": "add", "arguments": '{"x": null}'}},
        {"from": "function_call", "value": '{"name": "add", "arguments": {"x": null}}'},
    ],
)
def test_spellings_of_one_call(turn):
    found = sft({"messages": [*chat(user="Q"), turn], "tools": '[{"name": "add"}]'})
    assert found.messages[1] == {"role": "assistant", "content": "", "tool_calls": [call("add", x=None)]}
    assert found.tools == [{"type": "function", "function": {"name": "add"}}]


def test_alpacas_history_is_context():
    found = sft({"instruction": "c", "output": "d", "history": [["a", "b"]]}, system_prompt="S")
    assert found == Conversation(chat(system="S", user="a", assistant="b", user2="c", assistant2="d"), [4])


def test_a_reply_that_is_json_stays_text():
    reply = '[{"role": "engineer", "content": "Builds."}]'
    assert sft({"prompt": "Q", "completion": reply}).messages == chat(user="Q", assistant=reply)


def test_named_columns_and_those_that_are_not_used():
    notices = []
    cells = {"ask": "Q", "prompt": "P", "answer": "A", "response": "R", "note": ""}
    found = sft(cells, notices.append, prompt_column="ask", completion_column="response")
    assert found.messages == chat(user="Q", assistant="R")
    assert notices == ["The column prompt is not used.", "The column answer is not used."]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"text": "Q A"}, "has none of the columns messages, "),
        ({"prompt": "Q", "label": "A"}, "has no reply: none of the columns completion, "),
        ({"prompt": "Q", "answer": "A", "response": "R"}, "has both response and answer; choose one with data.comp"),
        ({"messages": "Hello"}, "messages must be a list of messages"),
        ({"messages": str(WHOLE)}, "has chat messages that are not JSON"),
        ({"messages": sharegpt(human="Q", narrator="A")}, "has the role 'narrator'"),
        ({"messages": chat(user=[{"type": "image_url"}], assistant="A")}, "an image or another part"),
        ({"messages": [*chat(user="Q"), {"role": "assistant", "content": "A", "weight": 0.5}]}, "use 0 or 1"),
        ({"messages": [*chat(user="Q"), {"role": "assistant", "tool_calls": ["add"]}]}, "not a list of calls"),
        ({"messages": WHOLE, "tools": "add"}, "tools must be a list"),
        ({"prompt": "Q", "completion": {"city": "Oslo"}}, "completion must be text, or a list of messages"),
    ],
)
def test_a_bad_row_is_named(cells, message):
    with pytest.raises(UserError, match=f"line 1.*{re.escape(message)}") as caught:
        sft(cells)
    assert not isinstance(caught.value, NothingToLearnError)


@pytest.mark.parametrize(
    "cells", [{"instruction": "Q", "output": ""}, {"prompt": None, "completion": "A"}, {"messages": chat(user="Q")}]
)
def test_a_row_without_a_reply_has_nothing_to_learn(cells):
    with pytest.raises(NothingToLearnError):
        sft(cells)


GOOD = chat(user="Q", assistant="good")
BAD = chat(user="Q", assistant="bad")
PAIRS = {
    "text": {"prompt": "Q", "chosen": "good", "rejected": "bad"},
    "messages": {"prompt": GOOD[:1], "chosen": GOOD[1:], "rejected": BAD[1:]},
    "whole chats": {"chosen": GOOD, "rejected": BAD},
    "sharegpt": {
        "conversations": sharegpt(human="Q"),
        "chosen": {"from": "gpt", "value": "good"},
        "rejected": {"from": "gpt", "value": "bad"},
    },
    "alpaca": {"instruction": "Q", "input": "", "chosen": "good", "rejected": "bad"},
}


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("shape", PAIRS)
def test_every_shape_of_pair_is_the_same(tmp_path, shape, suffix):
    data = DpoData(train=["a.csv"])
    (row,) = saved(tmp_path, suffix, [PAIRS[shape]], data)
    assert read_pair(row, data, pytest.fail) == (Conversation(GOOD, [1]), Conversation(BAD, [1]))


def test_the_turns_that_two_chats_share_are_not_compared():
    earlier = chat(user="a", assistant="b")
    notices = []
    cells = {"prompt": "Q", "chosen": earlier + GOOD, "rejected": earlier + BAD + GOOD}
    chosen, rejected = dpo(cells, notices.append, system_prompt="S")
    assert (chosen.trained, rejected.trained) == ([4], [4, 6])
    assert notices == ["The column prompt is not used."]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"prompt": "Q", "chosen": "good"}, "has no column rejected"),
        ({"chosen": "Human: Q Assistant: good", "rejected": "Human: Q Assistant: bad"}, "has no prompt"),
        ({"chosen": GOOD, "rejected": chat(user="R", assistant="bad")}, "with different prompts, in message 1"),
        ({"prompt": "Q", "chosen": GOOD, "rejected": "bad"}, "a whole chat on one side"),
        ({"messages": GOOD, "chosen": "good", "rejected": "bad"}, "a prompt that ends with the assistant's turn"),
        ({"prompt": "Q", "chosen": "good", "rejected": "good"}, "the same reply as chosen and as rejected"),
    ],
)
def test_a_bad_pair_is_named(cells, message):
    with pytest.raises(UserError, match=f"line 1.*{re.escape(message)}"):
        dpo(cells)
