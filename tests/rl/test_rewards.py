import pytest

from tinsmith.errors import UserError
from tinsmith.rl.problems import Problem
from tinsmith.rl.rewards import function_scorer, rule_scorer

PROBLEM = Problem([], "2", "sums", {"bonus": 10}, "sums.csv, line 2")


@pytest.mark.parametrize(
    ("rule", "reply", "answer", "reward"),
    [
        ("gsm8k", "So #### 72", "48 + 24 = <<48+24=72>>72\n#### 72", 1),
        ("gsm8k", "#### 1\n#### 72. That took 3 steps.", 72, 1),
        ("gsm8k", "#### 72\n#### 1", 72, 0),
        ("gsm8k", "It is 72", 72, 0),
        ("gsm8k", "####$1,200.00", "1200", 1),
        ("gsm8k", "#### 1200", "#### 1,200", 1),
        ("gsm8k", "#### 1200", "1\u00a0200", 1),
        ("gsm8k", "#### -3", "3", 0),
        ("gsm8k", "#### -3", "-3", 1),
        ("gsm8k", "#### 72.5", 72, 0),
        ("gsm8k", "#### .5", "5e-01", 1),
        ("last_number", "34 + 7 = 41.", 41, 1),
        ("last_number", "41 = 34 + 7", 41, 0),
        ("last_number", "It is 141", 41, 0),
        ("last_number", "48-41", -41, 0),
        ("last_number", "", 0, 0),
    ],
)
def test_rules(rule, reply, answer, reward):
    assert rule_scorer(rule)([Problem([], answer)], [reply]).tolist() == [reward]


@pytest.mark.parametrize("answer", ["Paris", "1/2", "3,5", "12 or 13"])
def test_a_rule_refuses_an_answer_that_no_reply_could_match(answer):
    with pytest.raises(UserError, match=f"line 2: the answer '{answer}' is not a number"):
        rule_scorer("gsm8k")([Problem([], answer, where="line 2")], ["#### 1"])


def scorer(folder, source):
    (folder / "mine.py").write_text(source)
    return function_scorer(folder / "mine.py", "f")


@pytest.mark.parametrize(
    ("source", "rewards"),
    [
        (
            "def f(data_source, solution_str, ground_truth, extra_info=None):\n"
            "    return {'score': len(data_source) + (solution_str == ground_truth) * extra_info['bonus']}",
            [14, 4],
        ),
        ("def f(solution_str): return solution_str == '3'", [0, 1]),
        ("def f(**facts): return len(facts)", [4, 4]),
        ("def f(extra_info): return extra_info.pop('bonus', 0)", [10, 10]),
        (
            "import asyncio\nboth = asyncio.Barrier(2)\n"
            "async def f(solution_str):\n    await asyncio.wait_for(both.wait(), 5)\n    return int(solution_str)",
            [2, 3],
        ),
    ],
)
def test_a_function_gets_what_it_asks_for(tmp_path, source, rewards):
    assert scorer(tmp_path, source)([PROBLEM] * 2, ["2", "3"]).tolist() == rewards


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def g(): pass", "has no function f"),
        ("def f(:", "(?s)failed to load.*SyntaxError"),
        ("def f(reply): pass", "can only be given data_source, solution_str"),
        ("def f(): return 1 / 0", "(?s)failed on a reply to sums.csv, line 2.*ZeroDivisionError"),
        ("async def f(): return 1 / 0", "(?s)failed on a reply to sums.csv, line 2.*ZeroDivisionError"),
        ("def f(): raise SystemExit(0)", "(?s)failed on a reply to sums.csv, line 2.*SystemExit"),
        ("raise SystemExit(0)", "(?s)failed to load.*SystemExit"),
        ("def f(): return '1'", "must give a finite number, but gave '1'"),
        ("import numpy\ndef f(): return numpy.ones(2)", "must give a finite number, but gave array"),
        ("def f(): pass", "must give a finite number, but gave None"),
        ("def f(): return float('nan')", "must give a finite number, but gave nan"),
    ],
)
def test_a_bad_function_is_named(tmp_path, source, message):
    with pytest.raises(UserError, match=message):
        scorer(tmp_path, source)([PROBLEM], ["2"])


def test_a_function_that_seems_stuck_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tinsmith.rl.rewards.SLOW_REWARD_SECONDS", 0.01)
    assert scorer(tmp_path, "import time\ndef f(): return time.sleep(0.3) or 1")([PROBLEM], ["2"]) == [1]
    assert "f has been judging a reply to sums.csv, line 2" in capsys.readouterr().err
