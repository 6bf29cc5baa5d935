import csv
import re
import runpy
import sys
from pathlib import Path

import pytest
from rich.console import Console

from tinsmith.rl import demo

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["sft", "rl", "dpo"])
def test_a_script_lowers_what_it_prints(name, small_server, monkeypatch, capsys):
    monkeypatch.setenv("TINKER_BASE_URL", small_server.url)
    monkeypatch.setattr(sys, "argv", [name, "--model", small_server.base_model])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    figures = [float(figure) for figure in re.findall(r"step \d+: .* (\S+)", capsys.readouterr().out)]
    assert len(figures) == 8
    assert figures[-1] < 0.7 * figures[0]


def test_the_arithmetic_files_are_right_and_disjoint():
    seen = []
    for name in ("train", "validation"):
        for row in csv.DictReader((EXAMPLES / "arithmetic" / f"{name}.csv").read_text().splitlines()):
            seen.append(frozenset(terms := [int(term) for term in re.findall(r"\d+", row["prompt"])]))
            assert sum(terms) == int(row["answer"])
    assert len(set(seen)) == len(seen) == 720


def test_the_chat_files_are_what_their_generator_writes(tmp_path):
    runpy.run_path(str(EXAMPLES / "write_chats.py"))["write"](tmp_path)
    written = sorted(path.relative_to(tmp_path) for path in tmp_path.glob("*/*.jsonl"))
    assert len(written) == 4
    assert [(tmp_path / name).read_text() for name in written] == [(EXAMPLES / name).read_text() for name in written]


@pytest.mark.parametrize("seed", range(3))
def test_the_demo_holds_sums_out_that_no_constant_reply_answers(seed):
    train, held_out = demo.sums(seed)
    assert not any(problem in train for problem in held_out)
    answers = [problem.ground_truth for problem in held_out]
    assert max(map(answers.count, answers)) <= len(answers) / 10


@pytest.mark.long
@pytest.mark.parametrize(("seed", "quantize"), [(0, None), (1, None), (2, None), (0, "nf4")])
def test_the_demo_gains_thirty_points(seed, quantize, capsys):
    demo.run_demo(seed, Console(), quantize)
    before, after = re.search(r"(\d+)% before, (\d+)% after", capsys.readouterr().out).groups()
    assert int(after) - int(before) >= 30
