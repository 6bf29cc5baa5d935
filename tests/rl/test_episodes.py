"""Episodes with the user's code in real processes, and a model that says what its script says."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from tests.support.chats import TEMPLATES, write_byte_tokenizer
from tests.support.models import tiny_model
from tinsmith.errors import UserError
from tinsmith.rl.batches import judge_rollouts
from tinsmith.rl.config.reinforcement import Config
from tinsmith.rl.episodes.partners import Environment, Tools
from tinsmith.rl.episodes.play import play
from tinsmith.rl.episodes.template import tokens_between
from tinsmith.rl.problems import Problem
from tinsmith.rl.prompts import Chat, Prompt
from tinsmith.rl.rewards import rule_scorer

pytestmark = pytest.mark.slow

CODE = '''
import asyncio, ctypes, os, pathlib, subprocess, time
HERE = pathlib.Path(__file__).parent

def add(a: int, b: int = 1):
    """Add two numbers."""
    return a + b

async def meet(name: str, other: str):
    (HERE / name).touch()
    while not (HERE / other).exists():
        await asyncio.sleep(0.01)
    return "met"

def misbehave(how: str):
    if how == "hang":
        (HERE / "pids").write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}")
        ctypes.PyDLL(None).sleep(600)  # Like 9 ** 9 ** 9 ** 9, it lets no other thread run.
    if how == "crash":
        os._exit(1)
    raise KeyError(how)

class Environment:
    def __init__(self, ground_truth, seed, cost):
        self.secret, self.seed, self.cost = int(ground_truth), seed, cost

    def reset(self):
        return f"Game {self.seed}." if self.secret else 1 / 0

    async def step(self, reply):
        if int(reply) == self.secret:
            return None, 1, True
        return "higher", -self.cost, False

    def close(self):
        (HERE / f"closed-{self.secret}").touch()
'''
CALLS = {
    "qwen3": '<tool_call>\n{"name":"add",  "arguments": {"a": 12, "b": 30}}\n</tool_call>',
    "qwen3.5": "Hm</think><tool_call>\n<function=add>\n<parameter=a>\n41\n</parameter>\n</function>\n</tool_call>",
    "llama3": '{"name": "add", "parameters": {"a": "41"}}',
    "mistral": '[TOOL_CALLS] [{"name": "add", "arguments": {"a": 41}}]',
}


class Scripted:
    """A sampler that has a list of turns for each question. It spells them out, as the tokenizer would not."""

    def __init__(self, chat, scripts):
        self.chat, self.scripts = chat, scripts

    def spell(self, text):
        return [token for letter in text for token in self.chat.tokenizer.encode(letter)] + [0]

    async def sample(self, prompt, count, params):
        await asyncio.sleep(0)
        text = self.chat.tokenizer.decode(prompt.to_ints())
        turns = next(turns for question, turns in self.scripts.items() if f"user\n{question}" in text)
        tokens = self.spell(turns[text.count("<|turn|>assistant") - 1])[: params.max_tokens]
        reason = "length" if tokens[-1] else "stop"
        sequence = SimpleNamespace(tokens=tokens, logprobs=[-1.0] * len(tokens), stop_reason=reason)
        return SimpleNamespace(sequences=[sequence])


def chat_of(folder, template):
    model = shutil.copytree(tiny_model("llama"), folder / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    return Chat(str(write_byte_tokenizer(model, TEMPLATES.get(template, template))))


def config_of(folder, **sections):
    (folder / "code.py").write_text(CODE)
    for name in sections.keys() & {"tools", "environment"}:
        sections[name] = {"file": str(folder / "code.py")} | sections[name]
    required = dict(model="m", algorithm="grpo", steps=1, output_dir=folder, data={"train": "none"})
    return Config.model_validate(required | sections)


def played(folder, scripts, template="qwen3", answers=None, count=1, **sections):
    """The judged batch, and its sampler."""
    config, chat = config_of(folder, **sections), chat_of(folder, template)
    partner = Tools(config.tools, chat) if config.tools else Environment(config.environment, chat)
    problems = [Problem([{"role": "user", "content": q}], (answers or {}).get(q, "42")) for q in scripts]
    prompts = [Prompt(problem, chat.encode(problem.messages)) for problem in problems]
    sampler = Scripted(chat, scripts)
    try:
        rollouts = play(config, chat, partner, sampler, prompts, count, np.random.default_rng(0))
        if (folder / "pids").exists():
            assert_ended(map(int, (folder / "pids").read_text().split()))
    finally:
        partner.host.close()
    return judge_rollouts(rollouts, config, chat, rule_scorer("last_number") if config.tools else None), sampler


def assert_ended(pids):
    def runs(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    pids, deadline = list(pids), time.monotonic() + 60
    while any(map(runs, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("template", CALLS)
def test_tokens_stay_as_sampled_and_only_the_models_own_are_marked(tmp_path, template):
    batch, sampler = played(tmp_path, {"Q": [CALLS[template], "</think>42"]}, template, tools={"functions": "add"})
    tokenizer, rollouts = sampler.chat.tokenizer, batch.rollouts
    call, answer = sampler.spell(CALLS[template]), sampler.spell("</think>42")
    assert call[:-1] != tokenizer.encode(CALLS[template])
    between = tokenizer.encode("<|turn|>tool\n42<|end|><|turn|>assistant\n" + "<think>\n" * (template == "qwen3.5"))
    assert rollouts.replies == [call + between + answer]
    own = [True] * len(call) + [False] * len(between) + [True] * len(answer)
    assert rollouts.mask.tolist() == [own]
    assert rollouts.matrix(rollouts.logprobs).tolist() == [[-float(each) for each in own]]
    assert (batch.rewards, rollouts.finished, rollouts.episodes[0].tool_calls) == ([1], [True], 1)
    shown = tokenizer.decode(rollouts.prompts[0].tokens)
    assert '"description": "Add two numbers."' in shown and '"a": {"type": "integer"}' in shown


def call(name, /, **arguments):
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'.replace("'", '"')


def test_a_tool_that_fails_ends_its_own_episode_and_the_others_run_together(tmp_path):
    scripts = {how: [call("misbehave", how=how), "42"] for how in ("hang", "crash", "raise")}
    scripts |= {name: [call("meet", name=name, other=other), "42"] for name, other in ("ab", "ba")}
    tools = {"functions": ["meet", "misbehave"], "timeout": 10, "failure_reward": -2}
    batch, sampler = played(tmp_path, scripts, tools=tools)
    assert batch.rewards.tolist() == [-2, -2, -2, 1, 1]
    hung, crashed, raised, *others = batch.failures
    assert "within 10 s" in hung and "ended without an answer" in crashed and "KeyError: 'raise'" in raised
    assert others == [None, None]
    assert batch.rollouts.replies[0] == sampler.spell(scripts["hang"][0])


def test_the_model_is_told_of_its_own_mistakes_and_limits_cut_an_episode_off(tmp_path):
    scripts = {
        "mistakes": [call("sub", a=1) + call("add", a="x") + call("add", a=1), "42"],
        "malformed": ["<tool_call>{</tool_call>"],
        "endless": [call("add", a=1)] * 3,
        "long": [call("add", a=1) + " " * 325],
    }
    batch, _ = played(tmp_path, scripts, tools={"functions": "add", "max_turns": 3}, rollout={"max_tokens": 400})
    episodes = batch.rollouts.episodes
    unknown, invalid, result = (message["content"] for message in episodes[0].messages[1:4])
    assert "no tool sub, only add" in unknown and "a: Input should be a valid integer" in invalid and result == "2"
    assert [(episode.tool_calls, episode.invalid_calls) for episode in episodes] == [(1, 2), (0, 1), (2, 0), (1, 0)]
    assert batch.rollouts.finished == [True, True, False, False]
    assert all(episode.own[-1] and episode.messages[-1]["role"] == "assistant" for episode in episodes)


def test_an_environment_opens_answers_and_rewards(tmp_path):
    scripts = {"win": ["1", "2", "3"], "lose": ["1", "1", "1"], "broken": []}
    answers = {"win": "3", "lose": "4", "broken": "0"}
    environment = {"kwargs": {"cost": 0.25}, "max_turns": 3, "failure_reward": -9}
    batch, sampler = played(tmp_path, scripts, answers=answers, count=2, environment=environment)
    assert batch.rewards.tolist() == [0.5, 0.5, -0.75, -0.75, -9, -9]
    assert batch.rollouts.finished[:4] == [True, True, False, False]
    assert batch.rollouts.mask.sum(axis=1).tolist() == [6, 6, 6, 6, 0, 0]
    assert "ZeroDivisionError" in batch.failures[4]
    decode = sampler.chat.tokenizer.decode
    assert decode(batch.rollouts.replies[0]).startswith(
        "1<|end|><|turn|>user\nhigher<|end|><|turn|>assistant\n2<|end|>"
    )
    first, second, third = (decode(prompt.tokens).partition("\n\nGame ")[2] for prompt in batch.rollouts.prompts[:3])
    assert first and first == second != third
    assert {path.name for path in tmp_path.glob("closed-*")} == {"closed-3", "closed-4", "closed-0"}


PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}assistant: "
SPACED = "{% for m in messages %}{{ m.content }} <|end|>{% endfor %}>"


@pytest.mark.parametrize(
    ("template", "sampled", "between"),
    [
        ("qwen3", "go;", "<|end|><|turn|>user\nok<|end|><|turn|>assistant\n"),
        (PLAIN, "go;", "user: ok;assistant: "),
        (SPACED, "go<|end|>", "ok <|end|>>"),
    ],
)
def test_a_turn_is_closed_once(tmp_path, template, sampled, between):
    chat = chat_of(tmp_path, template)
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "go"}]
    tokens = tokens_between(chat, messages, [{"role": "user", "content": "ok"}], chat.tokenizer.encode(sampled), [";"])
    assert chat.tokenizer.decode(tokens) == between


@pytest.mark.parametrize(
    ("template", "sections", "message"),
    [
        (PLAIN, {"tools": {"functions": "add"}}, "no tool calls in a form"),
        ("qwen3", {"tools": {"functions": "sub"}}, "has no function sub"),
        ("qwen3", {"environment": {}}, "missing a required argument: 'cost'"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(tmp_path, template, sections, message):
    with pytest.raises(UserError, match=message):
        played(tmp_path, {}, template, **sections)


def test_no_process_outlives_a_trainer_that_is_killed(tmp_path):
    (tmp_path / "code.py").write_text(CODE)
    script = f"""
import asyncio, functools, pathlib
from tinsmith.rl.episodes import processes, user_side
host = processes.Host(functools.partial(user_side.Toolbox, pathlib.Path("{tmp_path}/code.py"), ["misbehave"]), "")
asyncio.run(processes.EpisodeProcess(host, 0, 600).call("call", "misbehave", dict(how="hang")))
"""
    with subprocess.Popen([sys.executable, "-c", script]) as trainer:
        while not (tmp_path / "pids").exists():
            assert trainer.poll() is None
            time.sleep(0.05)
        started = [process.pid for process in psutil.Process(trainer.pid).children(recursive=True)]
        os.kill(trainer.pid, signal.SIGKILL)
    assert len(started) == 3
    assert_ended(started)
