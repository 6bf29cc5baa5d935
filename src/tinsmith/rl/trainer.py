"""One step of PPO or GRPO: sample, score, estimate advantages, update."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Thread
from typing import Any

import numpy as np
import tinker

from tinsmith.losses import kl_estimate
from tinsmith.rl.advantages import adapt_kl_coefficient, gae, group_advantages, whiten
from tinsmith.rl.checkpoints import State
from tinsmith.rl.config import Config
from tinsmith.rl.learners import Experience, Metrics, adam, open_model, read_values, update_actor, update_critic
from tinsmith.rl.prompts import Chat, Prompt, generator, prompts_of_step
from tinsmith.rl.rewards import Scorer
from tinsmith.rl.rollouts import Rollouts, sample

Outcome = tuple[Metrics, list[dict[str, Any]]]
"""The metrics of a step or a validation, and some of its replies for people to read."""


@dataclass(frozen=True)
class Task:
    chat: Chat
    train: list[Prompt]
    validation: list[Prompt]
    score: Scorer


class Trainer:
    def __init__(self, config: Config, task: Task, service: tinker.ServiceClient, state: State) -> None:
        self.config, self.task = config, task
        roles = ("actor", "critic") if config.algorithm == "ppo" else ("actor",)
        self.models = {role: open_model(service, config, role, state.models.get(role)) for role in roles}
        adapted = state.kl_coefficient if config.kl.target else 0.0
        self.kl_coefficient = adapted or config.kl.coefficient
        self._reference = service.create_sampling_client(base_model=config.model).result()
        self._sampler = self.models["actor"].save_weights_and_get_sampling_client().result()
        self._ahead: Future[Rollouts] | None = None
        if state.rollouts:
            self._ahead = Future()
            prompts = [prompt for prompt in self._prompts(state.step + 1) for _ in range(self._group_size)]
            self._ahead.set_result(Rollouts(prompts, **state.rollouts))

    def step(self, step: int) -> Outcome:
        metrics: Metrics = {}
        with timed(metrics, "rollout"):
            rollouts = self._ahead.result() if self._ahead else self._roll_out(step, self._sampler)
        self._ahead = self._roll_out_ahead(step + 1) if self.config.rollout.ahead else None
        with timed(metrics, "reward"):
            rewards, examples = self._judge(rollouts, "train")
        experience = self._experience(rollouts, rewards, metrics)
        with timed(metrics, "update"):
            metrics |= self._update(step, experience)
        if self._ahead:  # Publishing may evict the weights that those rollouts still need.
            with timed(metrics, "rollout"):
                wait([self._ahead])
        with timed(metrics, "publish"):
            self._sampler = self.models["actor"].save_weights_and_get_sampling_client().result()
        if kl := self.config.kl.target:
            replies, horizon = len(rewards), self.config.kl.horizon
            self.kl_coefficient = adapt_kl_coefficient(
                self.kl_coefficient, metrics["kl/reference"], kl, replies, horizon
            )
        return _describe(rollouts, rewards) | metrics, examples

    def validate(self) -> Outcome:
        metrics: Metrics = {}
        settings, seeds = self.config.validation, generator(self.config.seed, "validation", 0)
        options = {"max_tokens": self.config.rollout.max_tokens, "temperature": settings.temperature}
        with timed(metrics, "validation"):
            rollouts = sample(self._sampler, self.task.validation, settings.samples_per_prompt, seeds, **options)
            rewards, examples = self._judge(rollouts, "validation")
        metrics |= {"validation/reward": rewards.mean(), "validation/reply_tokens": rollouts.lengths.mean()}
        sources = np.array([prompt.problem.data_source for prompt in rollouts.prompts])
        if len(names := np.unique(sources)) > 1:
            metrics |= {f"validation/reward/{name}": rewards[sources == name].mean() for name in names}
        return metrics, examples

    def rollouts_ahead(self) -> dict[str, Any] | None:
        """What a checkpoint must keep of the next step's rollouts."""
        if self._ahead is None:
            return None
        return {name: getattr(self._ahead.result(), name) for name in ("replies", "logprobs", "finished")}

    @property
    def _group_size(self) -> int:
        return self.config.rollout.samples_per_prompt

    def _prompts(self, step: int) -> list[Prompt]:
        config, train = self.config, self.task.train
        seed = config.seed if config.data.shuffle else None
        return [train[index] for index in prompts_of_step(step, config.rollout.prompts_per_step, len(train), seed)]

    def _roll_out(self, step: int, sampler: tinker.SamplingClient) -> Rollouts:
        settings, seeds = self.config.rollout, generator(self.config.seed, "rollout", step)
        options = settings.model_dump(include={"max_tokens", "temperature", "top_p"})
        rollouts = sample(sampler, self._prompts(step), self._group_size, seeds, top_k=settings.top_k or -1, **options)
        if settings.temperature != 1:  # Training scores tokens at temperature 1, and the ratio needs like with like.
            rollouts.logprobs[:] = rollouts.logprobs_under(sampler)
        return rollouts

    def _roll_out_ahead(self, step: int) -> Future[Rollouts]:
        future: Future[Rollouts] = Future()

        def work(sampler: tinker.SamplingClient) -> None:
            try:
                future.set_result(self._roll_out(step, sampler))
            except BaseException as error:
                future.set_exception(error)

        # An executor's thread would keep an interrupted run waiting for a server that has stopped.
        Thread(target=work, args=(self._sampler,), daemon=True).start()
        return future

    def _judge(self, rollouts: Rollouts, split: str) -> tuple[np.ndarray, list[dict[str, Any]]]:
        problems = [prompt.problem for prompt in rollouts.prompts]
        texts = [self.task.chat.decode(reply) for reply in rollouts.replies]
        rewards = self.task.score(problems, texts)
        shown = np.linspace(0, len(texts), min(self.config.logging.rollouts, len(texts)), endpoint=False, dtype=int)
        return rewards, [
            {
                "split": split,
                "prompt": problems[index].messages,
                "reply": texts[index],
                "ground_truth": problems[index].ground_truth,
                "reward": rewards[index],
            }
            for index in shown
        ]

    def _experience(self, rollouts: Rollouts, rewards: np.ndarray, metrics: Metrics) -> Experience:
        config, mask = self.config, rollouts.mask
        logprobs = rollouts.matrix(rollouts.logprobs)
        reference = values = returns = np.zeros(mask.shape)
        token_rewards = np.zeros(mask.shape)
        token_rewards[np.arange(len(mask)), rollouts.lengths - 1] = rewards
        if self.kl_coefficient:
            with timed(metrics, "reference"):
                reference = rollouts.matrix(rollouts.logprobs_under(self._reference))
            kl = kl_estimate(config.kl.estimator, logprobs, reference)[0]
            metrics["kl/reference"] = (kl.sum(axis=1) / rollouts.lengths).mean()
            metrics["kl/coefficient"] = self.kl_coefficient
            if config.kl.apply_to == "reward":
                token_rewards -= self.kl_coefficient * kl
        if config.algorithm == "grpo":
            advantages = group_advantages(token_rewards.sum(axis=1), self._group_size, config.grpo.divide_by_std)
            return Experience(rollouts, logprobs, reference, advantages[:, None] * mask, values, returns)
        with timed(metrics, "values"):
            # A token's value is that of the text before it.
            before = [rollouts.tokens(index)[:-1] for index in range(len(mask))]
            values = rollouts.matrix(read_values(self.models["critic"], before))
        advantages, returns = gae(token_rewards, values, mask, config.ppo.gamma, config.ppo.lam)
        metrics["critic/value_mean"] = values[mask].mean()
        advantages = whiten(advantages, mask) if config.ppo.whiten else advantages
        return Experience(rollouts, logprobs, reference, advantages, values, returns)

    def _update(self, step: int, experience: Experience) -> Metrics:
        """Send every optimiser step before waiting for any, so that the server never waits for us."""
        config, order, pending = self.config, generator(self.config.seed, "mini-batches", step), []
        warmup = config.ppo.critic_warmup_steps
        kl_coefficient = self.kl_coefficient if config.kl.apply_to == "loss" else 0.0
        for _ in range(config.update.epochs):
            for part in np.array_split(order.permutation(config.rollout.replies_per_step), config.update.mini_batches):
                indices = np.sort(part)
                if critic := self.models.get("critic"):
                    params = adam(config.critic, step, config.steps)
                    pending.append(("critic", update_critic(critic, config, experience, indices, params)))
                if step > warmup:
                    actor, params = self.models["actor"], adam(config.actor, step - warmup, config.steps - warmup)
                    pending.append(("actor", update_actor(actor, config, experience, indices, params, kl_coefficient)))
        return _means([(role, finish()) for role, finish in pending])


@contextmanager
def timed(metrics: Metrics, phase: str) -> Iterator[None]:
    started = time.monotonic()
    yield
    metrics[f"time/{phase}"] = metrics.get(f"time/{phase}", 0.0) + time.monotonic() - started


def _means(updates: Sequence[tuple[str, Metrics]]) -> Metrics:
    collected = defaultdict(list)
    for role, metrics in updates:
        for name, value in metrics.items():
            collected[f"{role}/{name}"].append(value)
    return {name: float(np.mean(values)) for name, values in collected.items()}


def _describe(rollouts: Rollouts, rewards: np.ndarray) -> Metrics:
    return {
        "reward/mean": rewards.mean(),
        "reward/std": rewards.std(),
        "length/prompt_mean": float(np.mean([len(prompt.tokens) for prompt in rollouts.prompts])),
        "length/reply_mean": rollouts.lengths.mean(),
        "length/reply_max": rollouts.lengths.max(),
        "length/cut_off_fraction": 1 - float(np.mean(rollouts.finished)),
    }
