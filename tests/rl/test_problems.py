import csv
import json
import re

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tinsmith.errors import UserError
from tinsmith.rl.config.reinforcement import Data
from tinsmith.rl.problems import Problem, read_problems


def user(text):
    return [{"role": "user", "content": text}]


def read(path, content=None, **settings):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_problems([str(path)], Data(train=[str(path)], **settings), answers=True)


CSV = 'prompt,answer\n"One, é",42\n"Two\nlines",2.5\n'
JSONL = '{"prompt": "One, é", "answer": "42"}\n{"prompt": "Two\\nlines", "answer": "2.5"}\n'
FINISHED = [*user("One"), {"role": "assistant", "content": "1"}]
SAVED_AS = {
    "clean.csv": CSV,
    "bom_crlf.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "utf16.csv": CSV.encode("utf-16"),
    "blank_lines.csv": '\nprompt,answer\n\n"One, é",42\n,\n"Two\nlines",2.5\n  \n',
    "semicolons.csv": 'sep=;\nprompt;answer\nOne, é;42,0\n"Two\nlines";2,5',
    "tabs.tsv": 'answer\tprompt\n42\tOne, é\n2.5\t"Two\nlines"\n',
    "title.csv": 'My sums,\n,\n Prompt , ANSWER,\n"One, é", 42 ,\n"Two\nlines",2.5,\n',
    "pandas.csv": ',prompt,answer\n0,"One, é",42.0\n1,"Two\nlines",2.5\n',
    "joined.csv": 'prompt,answer\n"One, é",42\n\ufeffprompt,answer\n"Two\nlines",2.5\n',
    "clean.jsonl": JSONL,
    "bom_crlf_blank.jsonl": "\ufeff" + JSONL.replace("}\n", "}\r\n\r\n"),
    "numbers.jsonl": JSONL.replace('"42"', "42.0").replace('"2.5"', "2.5"),
    "list.json": json.dumps([json.loads(line) for line in JSONL.splitlines()], indent=2),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_files_as_people_save_them(tmp_path, name):
    path = tmp_path / f"sums.{name.partition('.')[2]}"
    expected = [Problem(user("One, é"), "42", "sums", {}), Problem(user("Two\nlines"), "2.5", "sums", {})]
    assert read(path, SAVED_AS[name]) == expected


@given(st.text('ab,;"\n\t|\u2028 ', max_size=12), st.sampled_from(",;\t"))
def test_any_text_survives_a_csv_writer(tmp_path_factory, text, delimiter):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("prompt", "answer"), (f"<{text}>", 1)])
    assert [problem.messages for problem in read(path)] == [user(f"<{text}>")]


def test_parquet_in_the_layout_of_verl(tmp_path):
    messages = [{"role": "system", "content": "Count."}, *user("1 + 1?")]
    row = {
        "data_source": "openai/gsm8k",
        "prompt": messages,
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": "2"},
        "extra_info": {"split": "train", "index": 0},
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "train.parquet")
    expected = [Problem(messages, "2", "openai/gsm8k", {"split": "train", "index": 0})]
    assert read(tmp_path / "train.parquet", system_prompt="Only where there is none.") == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "a.jsonl",
            '{"prompt": [{"role": "User ", "content": "One", "tool_calls": null}], "answer": 1, "Data_Source": "b"}',
        ),
        ("a.csv", 'prompt,answer,data_source\n"[{""from"": ""human"", ""value"": ""One""}]",1,b'),
        ("a.csv", 'prompt,answer,data_source\n"{""messages"": [{""role"": ""user"", ""content"": ""One""}]}",1,b'),
        ("a.jsonl", '{"prompt": [{"value": "One", "from": "human"}], "answer": 1, "data_source": "b"}'),
        ("a.jsonl", '{"prompt": "One", "reward_model": {"ground_truth": "1"}, "data_source": "b"}'),
        ("a.csv", 'prompt,answer,Data Source\n"[{""role"": ""user"", ""content"": ""One""}]",1,b'),
    ],
)
def test_spellings_of_one_conversation(tmp_path, name, content):
    assert read(tmp_path / name, content) == [Problem(user("One"), "1", "b", {})]


@pytest.mark.parametrize(
    ("cell", "answer"),
    [
        ("1.234.567", "1234567"),
        ("-1.200,75", "-1200.75"),
        ("1\u00a0200,5", "1200.5"),
        ("0.125", "0.125"),
        ("1.5", "1.5"),
    ],
)
def test_numbers_in_a_file_with_semicolons(tmp_path, cell, answer):
    assert read(tmp_path / "a.csv", f"prompt;answer\nOne;{cell}")[0].ground_truth == answer


def test_a_prompt_that_only_looks_like_messages_stays_text(tmp_path):
    text = '[{"from": "Paris", "to": "Rome"}] How far?'
    assert read(tmp_path / "a.jsonl", json.dumps({"prompt": text, "answer": 1}))[0].messages == user(text)


def test_named_columns_with_a_system_prompt_and_a_suffix(tmp_path):
    settings = {"prompt_column": "question", "answer_column": "sum", "system_prompt": "Add.", "prompt_suffix": " Go."}
    messages = [{"role": "system", "content": "Add."}, *user("1 + 1? Go.")]
    found = read(tmp_path / "a.csv", "question,sum,level\n1 + 1?,2,easy\n", **settings)
    assert found == [Problem(messages, "2", "a", {"level": "easy"})]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV + "Three,\n", "line 5 has an empty answer"),
        ("a.csv", CSV + "Three\n", "line 5 has an empty answer"),
        ("a.csv", CSV + "Three,1,200\n", "line 5 has more cells than the header"),
        ("a.csv", CSV + '"Three,3\nFour,4\n', "line 5 has a misplaced or unclosed quote"),
        ("a.csv", "prompt;answer\nOne;1.200\n", "line 2: 1.200 may have a decimal mark or a thousands separator"),
        ("a.csv", "question,answer\nOne,1\n", "has no column prompt (it starts with 'question,answer')"),
        ("a.csv", "prompt,answer,Answer\nOne,1,2\n", "line 1 names the column answer twice"),
        ("a.csv", "prompt,answer\n", "has no rows"),
        ("a.csv", "", "is empty"),
        ("a.csv", CSV + "[{'content': 'Three'}],3", "line 5 has chat messages that are not JSON"),
        ("a.jsonl", '{"prompt": [{"role": "human", "content": "One"}], "answer": 1}', "line 1 has the role 'human'"),
        ("a.jsonl", '{"prompt": "One \\ud83d", "answer": 1}', "line 1 has half of a Unicode surrogate pair"),
        ("a.csv", CSV + "\"[{'from': 'human', 'value': 'Three'}]\",3", "line 5 has chat messages that are not JSON"),
        ("a.jsonl", json.dumps({"prompt": FINISHED, "answer": 1}), "line 1 ends with the assistant's turn"),
        ("a.jsonl", '{"prompt": [{"from": "gpt", "value": "1"}], "answer": 1}', "line 1 ends with the assistant's"),
        ("a.csv", CSV.encode("cp1252"), "line 2 is not UTF-8 text"),
        ("a.jsonl", JSONL + '\n{"prompt": "Three"}\n', "line 4 has no column answer, only prompt"),
        ("a.jsonl", JSONL + '{"prompt": "Three", "answer": NaN}\n', "line 3 has an empty answer"),
        ("a.jsonl", JSONL + '{"prompt": "Thr', "line 3 is not valid JSON"),
        ("a.jsonl", '"Three"\n', "line 1 must be a JSON object"),
        ("a.jsonl", '{"prompt": [{"role": "user"}], "answer": 1}', "line 1: prompt must be text, or a list"),
        ("a.jsonl", '{"prompt": "One", "reward_model": {}}', "line 1 has no reward_model.ground_truth"),
        ("a.parquet", "text", "is not a readable parquet file"),
        ("a.parquet", None, "cannot be read: No such file"),
        ("a.csv", None, "cannot be read: No such file"),
        ("a.xlsx", "", "must be a .parquet, .jsonl or .csv file"),
    ],
)
def test_a_bad_row_is_named(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{re.escape(message)}"):
        read(tmp_path / name, content)
