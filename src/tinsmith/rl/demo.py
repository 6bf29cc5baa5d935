"""`tinsmith demo`: a small model learns by RL to answer sums briefly and correctly. This is the whole loop."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tinker
from rich.console import Console
from rich.table import Table

from tinsmith.families.quantization import QuantizeFlag
from tinsmith.rl.advantages import group_advantages
from tinsmith.rl.config.shared import Server
from tinsmith.rl.problems import Problem
from tinsmith.rl.progress import track_steps
from tinsmith.rl.prompts import Chat, Prompt, generator
from tinsmith.rl.rewards import rule_scorer
from tinsmith.rl.rollouts import Rollouts, sample
from tinsmith.rl.servers import open_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM_PROMPT = "Answer briefly."
MAX_TOKENS = 12
HELD_OUT = 50
STEPS = 5
PROMPTS_PER_STEP = 10
GROUP_SIZE = 4
LEARNING_RATE = 5e-4
SHOWN = 6
"""How many held-out prompts the final table has."""


@dataclass(frozen=True)
class _Scored:
    """Replies as text, and their rewards: 1 for a right one, 0 for a wrong one."""

    replies: list[str]
    rewards: np.ndarray

    @property
    def accuracy(self) -> float:
        return float(self.rewards.mean())

    def describe(self, index: int) -> str:
        verdict = "right" if self.rewards[index] else "wrong"
        return f"{verdict}: {self.replies[index]!r}"


def sums(seed: int) -> tuple[list[Problem], list[Problem]]:
    """Every sum of a two-digit and a one-digit number, shuffled and split into training and held-out problems."""
    system = {"role": "system", "content": SYSTEM_PROMPT}
    all_pairs = [(a, b) for a in range(10, 90) for b in range(1, 10)]
    pairs = generator(seed, "sums", 0).permutation(all_pairs).tolist()
    problems = [Problem([system, {"role": "user", "content": f"What is {a} + {b}?"}], a + b) for a, b in pairs]
    return problems[HELD_OUT:], problems[:HELD_OUT]


def run_demo(seed: int, console: Console, quantize: QuantizeFlag | None = None) -> None:
    started = time.monotonic()
    console.print(f"Teaching {MODEL} to add. A reply of at most {MAX_TOKENS} tokens is right if its last number is.")
    with console.status("Starting a server; the first run downloads 270 MB", spinner="line") as status:
        chat = Chat(MODEL)
        train_problems, held_out_problems = sums(seed)
        train = [Prompt(problem, chat.encode(problem.messages)) for problem in train_problems]
        held_out = [Prompt(problem, chat.encode(problem.messages)) for problem in held_out_problems]
        with open_server(MODEL, Server(quantize=quantize)) as server:
            for line in server.device_report:
                console.print(line)
            client = server.service.create_lora_training_client(MODEL, rank=8, seed=seed, train_unembed=False).result()
            status.update(f"Trying {HELD_OUT} held-out sums")
            before = _evaluate(client, chat, held_out)
            status.stop()
            console.print(f"Held-out accuracy before: {before.accuracy:.0%}")
            with track_steps(console, 0, STEPS) as steps:
                for step in steps:
                    prompts = train[(step - 1) * PROMPTS_PER_STEP : step * PROMPTS_PER_STEP]
                    reward = _learn(client, chat, prompts, generator(seed, "rollout", step))
                    console.print(f"Step {step}: {reward:.0%} of the sampled replies are right")
            after = _evaluate(client, chat, held_out)
    console.print(_comparison(held_out, before, after))
    console.print(
        f"Held-out accuracy: {before.accuracy:.0%} before, {after.accuracy:.0%} after, "
        f"in {time.monotonic() - started:.0f} s."
    )


def _learn(client: tinker.TrainingClient, chat: Chat, prompts: Sequence[Prompt], seeds: np.random.Generator) -> float:
    """One step of GRPO: make the better replies to each prompt likelier. Gives the mean reward."""
    sampler = client.save_weights_and_get_sampling_client().result()
    rollouts = sample(sampler, prompts, GROUP_SIZE, seeds, max_tokens=MAX_TOKENS, stop=chat.stop_tokens)
    scored = _score(chat, rollouts)
    advantages = group_advantages(scored.rewards, GROUP_SIZE)[:, None] * rollouts.mask
    logprobs = rollouts.matrix(rollouts.logprobs)
    # A group whose replies are all right, or all wrong, teaches nothing.
    informative = np.flatnonzero(advantages.any(axis=1)).tolist()
    datums = [rollouts.datum(i, logprobs=logprobs[i], advantages=advantages[i]) for i in informative]
    if datums:
        pass_future = client.forward_backward(datums, "importance_sampling")
        step_future = client.optim_step(tinker.AdamParams(learning_rate=LEARNING_RATE))
        pass_future.result()
        step_future.result()
    return scored.accuracy


def _evaluate(client: tinker.TrainingClient, chat: Chat, prompts: Sequence[Prompt]) -> _Scored:
    """One greedy reply to each prompt, from the latest weights."""
    sampler = client.save_weights_and_get_sampling_client().result()
    seeds = np.random.default_rng(0)
    rollouts = sample(sampler, prompts, 1, seeds, max_tokens=MAX_TOKENS, stop=chat.stop_tokens, temperature=0)
    return _score(chat, rollouts)


def _score(chat: Chat, rollouts: Rollouts) -> _Scored:
    problems = [prompt.problem for prompt in rollouts.prompts]
    replies = [chat.decode(reply) for reply in rollouts.replies]
    score = rule_scorer("last_number")
    return _Scored(replies, score(problems, replies))


def _comparison(prompts: Sequence[Prompt], before: _Scored, after: _Scored) -> Table:
    table = Table("Held-out prompt", "Before", "After")
    for index, prompt in enumerate(prompts[:SHOWN]):
        table.add_row(prompt.problem.messages[-1]["content"], before.describe(index), after.describe(index))
    return table
