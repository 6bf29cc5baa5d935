import pytest

from tinsmith.errors import UserError
from tinsmith.rl.judging import Reply, Verdict, extra_means
from tinsmith.rl.problems import Problem
from tinsmith.rl.reward_functions import function_scorer
from tinsmith.rl.rewards import check_answer, rule_scorer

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
        ("boxed", r"So \boxed{\dfrac{2}{4}}.", "0.5", 1),
        ("boxed", r"\boxed{2\sqrt{2}}", r"$\sqrt{8}$", 1),
        ("boxed", r"\boxed{\{2, 1\}}", r"Both work: $\boxed{\{1,2\}}$.", 1),
        ("boxed", r"\boxed{1,200}", "6 * 200\n#### 1200", 1),
        ("boxed", r"\boxed{\text{Evelyn}}", r"\text{Evelyn}", 1),
        ("boxed", r"\boxed{(1, 2)}", "(2, 1)", 0),
        ("boxed", r"\boxed{3} or rather \boxed{4}", 4, 1),
        ("boxed", r"\boxed{4} or rather \boxed{3}", 4, 0),
        ("boxed", r"\boxed{4} or rather \boxed{4", 4, 0),
        ("boxed", r"\boxed{}", 0, 0),
        ("boxed", "The answer is 4.", 4, 0),
    ],
)
def test_rules(rule, reply, answer, reward):
    assert rule_scorer(rule)([Problem([], answer)], [reply]).tolist() == [reward]


@pytest.mark.parametrize("answer", ["Paris", "1/2", "3,5", "12 or 13"])
def test_a_rule_refuses_an_answer_that_no_reply_could_match(answer):
    with pytest.raises(UserError, match=f"line 2: the answer '{answer}' is not a number"):
        rule_scorer("gsm8k")([Problem([], answer, where="line 2")], ["#### 1"])


@pytest.mark.parametrize("answer", [None, "", ["1", "2"], "First we add. " * 20])
def test_the_boxed_rule_refuses_an_answer_that_is_no_formula(answer):
    with pytest.raises(UserError, match=r"line 2: the answer .* is neither a short formula"):
        check_answer("boxed", Problem([], answer, where="line 2"))


def scorer(folder, source, name="f", **options):
    (folder / "mine.py").write_text(source)
    return function_scorer(folder / "mine.py", name, **options)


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
    monkeypatch.setattr("tinsmith.rl.reward_functions.SLOW_REWARD_SECONDS", 0.01)
    assert scorer(tmp_path, "import time\ndef f(): return time.sleep(0.3) or 1")([PROBLEM], ["2"]) == [1]
    assert "f has been judging a reply to sums.csv, line 2" in capsys.readouterr().err


QUESTION = [{"role": "user", "content": "1 + 1?"}]
TURNS = [{"role": role, "content": text} for role, text in [("assistant", "f"), ("tool", "2"), ("assistant", "Hm")]]
SINGLE = Reply(Problem(QUESTION, "2", "sums", {"level": 3}), "2", [7, 0], own_tokens=2)
EPISODE = Reply(SINGLE.problem, "f 2 Hm", [5, 0, 7, 0, 9], own_tokens=3, cut_off=True, episode=TURNS)


def test_a_rule_does_not_take_a_tools_result_for_the_models_answer():
    assert rule_scorer("last_number").judge([SINGLE, EPISODE]) == [Verdict(1), Verdict(0)]


def test_a_function_is_told_of_the_reply_and_its_extra_keys_are_kept(tmp_path):
    source = """
def f(reply_tokens, cut_off, num_turns, messages, extra_info, scale):
    return dict(score=scale * reply_tokens, cut=cut_off, turns=num_turns, verl=extra_info.get("num_turns"),
                last=messages[-1]["content"], messages=len(messages))
"""
    verdicts = scorer(tmp_path, source, kwargs={"scale": 10}).judge([SINGLE, EPISODE])
    assert verdicts == [
        Verdict(20, dict(cut=False, turns=2, verl=None, last="2", messages=2)),
        Verdict(30, dict(cut=True, turns=4, verl=4, last="Hm", messages=4)),
    ]
    assert extra_means(verdicts) == dict(cut=0.5, turns=3, verl=4, messages=3)


def test_kwargs_that_the_function_does_not_take_are_refused(tmp_path):
    with pytest.raises(UserError, match="unexpected keyword argument 'scale'"):
        scorer(tmp_path, "def f(solution_str): return 1", kwargs={"scale": 10})


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_trls_signature(tmp_path, kind):
    source = f"""
{kind} right(prompts, completions, solution, **kwargs):
    assert prompts[0] == {QUESTION} and kwargs["level"] == [3, 3] and kwargs["completion_ids"][0] == [7, 0]
    return [float(completion[-1]["content"] == truth) for completion, truth in zip(completions, solution)]

def short(completions, cut_off):
    return [None if cut else 1 for cut in cut_off]
"""
    judge = scorer(tmp_path, source, ["right", "short"], weights=[2, 0.5], answer_column="solution")
    assert judge.judge([SINGLE, EPISODE]) == [Verdict(2.5, dict(right=1, short=1)), Verdict(0, dict(right=0))]


def test_trl_gets_text_where_the_prompt_was_text(tmp_path):
    source = "def f(prompts, completions, **_): return [len(p + c) for p, c in zip(prompts, completions)]"
    assert scorer(tmp_path, source)([Problem(QUESTION, is_text=True)], ["2"]) == [7]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(completions): return 1", "a reward for each of its 1 completions"),
        ("def f(completions): return [None]", "gave only None"),
        ("def f(completions, solution): return [1]", "can only be given .*missing a required argument: 'solution'"),
    ],
)
def test_a_bad_trl_function_is_named(tmp_path, source, message):
    with pytest.raises(UserError, match=message):
        scorer(tmp_path, source).judge([SINGLE])
