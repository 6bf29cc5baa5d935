"""Rollouts with their rewards, and the figures and examples that describe them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tinsmith.errors import UserError
from tinsmith.rl.advantages import groups_that_vary, pass_at_k
from tinsmith.rl.algorithm import Metrics
from tinsmith.rl.config.reinforcement import Config, Validation
from tinsmith.rl.judging import Reply, Scorer, Verdict, extra_means, is_number, judge_replies, scores
from tinsmith.rl.prompts import Chat
from tinsmith.rl.rollouts import Episode, Rollouts


@dataclass(frozen=True)
class Batch:
    """Rollouts, each with its text and its verdict."""

    rollouts: Rollouts
    replies: list[Reply]
    verdicts: list[Verdict]

    @cached_property
    def rewards(self) -> np.ndarray:
        return scores(self.verdicts)

    def select(self, indices: Sequence[int]) -> "Batch":
        replies = [self.replies[index] for index in indices]
        return Batch(self.rollouts.select(indices), replies, [self.verdicts[index] for index in indices])

    def __add__(self, other: "Batch") -> "Batch":
        return Batch(self.rollouts + other.rollouts, self.replies + other.replies, self.verdicts + other.verdicts)

    def varying(self, group_size: int, key: str | None) -> np.ndarray:
        """The indices of the replies in those groups whose rewards, or values of an extra `key`, are not all equal."""
        values = self.rewards if key is None else self._extra_values(key)
        return np.flatnonzero(groups_that_vary(values, group_size).repeat(group_size))

    def _extra_values(self, key: str) -> np.ndarray:
        values = []
        for reply, verdict, failure in zip(self.replies, self.verdicts, self.failures, strict=True):
            value: Any = verdict.score if failure else verdict.extra.get(key)
            if not is_number(value):
                raise UserError(f"dapo.filter_by needs a number {key}, and a reply to {reply.problem.where} got none.")
            values.append(value)
        return np.array(values, float)

    @property
    def failures(self) -> list[str | None]:
        if self.rollouts.episodes is None:
            return [None] * len(self.replies)
        return [episode.failure for episode in self.rollouts.episodes]


def judge_rollouts(rollouts: Rollouts, config: Config, chat: Chat, scorer: Scorer | None) -> Batch:
    """The scorer's reward, plus the environment's. An episode that failed gets `failure_reward` and is not judged."""
    replies = [_reply(rollouts, index, chat) for index in range(len(rollouts.replies))]
    episodes = rollouts.episodes or [Episode()] * len(replies)
    failure_reward = config.episodes.failure_reward if config.episodes else 0.0
    verdicts = [Verdict(failure_reward if episode.failure else episode.reward) for episode in episodes]
    if scorer:
        sound = [index for index, episode in enumerate(episodes) if not episode.failure]
        for index, verdict in zip(sound, judge_replies(scorer, [replies[index] for index in sound]), strict=True):
            verdicts[index] = Verdict(verdict.score + episodes[index].reward, verdict.extra)
    return Batch(rollouts, replies, verdicts)


def _reply(rollouts: Rollouts, index: int, chat: Chat) -> Reply:
    tokens = rollouts.replies[index]
    return Reply(
        problem=rollouts.prompts[index].problem,
        text=chat.decode(tokens),
        tokens=tokens,
        own_tokens=int(rollouts.mask[index].sum()),
        cut_off=not rollouts.finished[index],
        episode=rollouts.episodes[index].messages if rollouts.episodes else None,
    )


def training_metrics(batch: Batch, config: Config) -> Metrics:
    rollouts = batch.rollouts
    own_tokens = rollouts.mask.sum(axis=1)
    metrics = {
        "length/prompt_mean": float(np.mean([len(prompt.tokens) for prompt in rollouts.prompts])),
        "length/reply_mean": own_tokens.mean(),
        "length/reply_max": own_tokens.max(),
        "length/cut_off_fraction": 1 - float(np.mean(rollouts.finished)),
    }
    if config.has_reward:
        metrics["reward/mean"] = batch.rewards.mean()
        metrics["reward/std"] = batch.rewards.std()
    metrics |= _prefixed("reward/extra", extra_means(batch.verdicts))
    return metrics | _prefixed("episodes", _episode_metrics(batch, config))


def validation_metrics(batch: Batch, config: Config) -> Metrics:
    metrics = {"reply_tokens": batch.rollouts.mask.sum(axis=1).mean()}
    if config.has_reward:
        metrics |= _reward_figures(batch.rewards, config.validation)
        sources = np.array([reply.problem.data_source for reply in batch.replies])
        if len(set(sources)) > 1:
            for source in np.unique(sources):
                figures = _reward_figures(batch.rewards[sources == source], config.validation)
                metrics |= {f"{name}/{source}": value for name, value in figures.items()}
    metrics |= _prefixed("extra", extra_means(batch.verdicts))
    return _prefixed("validation", metrics | _episode_metrics(batch, config))


def _reward_figures(rewards: np.ndarray, settings: Validation) -> Metrics:
    passed = (rewards >= settings.pass_reward).reshape(-1, settings.samples_per_prompt)
    return {"reward": rewards.mean()} | {f"pass@{k}": pass_at_k(passed, k) for k in settings.pass_at}


def _episode_metrics(batch: Batch, config: Config) -> Metrics:
    episodes = batch.rollouts.episodes
    if episodes is None:
        return {}
    metrics = {
        "turns": np.mean([sum(message["role"] == "assistant" for message in episode.messages) for episode in episodes]),
        "failed_fraction": np.mean([episode.failure is not None for episode in episodes]),
    }
    if config.tools:
        metrics["tool_calls"] = np.mean([episode.tool_calls for episode in episodes])
        metrics["invalid_calls"] = np.mean([episode.invalid_calls for episode in episodes])
    return {name: float(value) for name, value in metrics.items()}


def _prefixed(prefix: str, metrics: Metrics) -> Metrics:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def examples(batch: Batch, config: Config, split: str) -> list[dict[str, Any]]:
    """Evenly spaced replies, for `rollouts.jsonl`."""
    total = len(batch.replies)
    failures = batch.failures
    rows = []
    for index in np.linspace(0, total, min(config.logging.rollouts, total), endpoint=False, dtype=int):
        reply = batch.replies[index]
        verdict = batch.verdicts[index]
        row = {
            "split": split,
            "prompt": reply.problem.messages,
            "reply": reply.text,
            "ground_truth": reply.problem.ground_truth,
        }
        if config.has_reward:
            row["reward"] = verdict.score
        if verdict.extra:
            row["extra"] = {key: _loggable(value) for key, value in verdict.extra.items()}
        if failures[index]:
            row["failure"] = failures[index]
        rows.append(row)
    return rows


def _loggable(value: Any) -> float | str:
    return float(value) if is_number(value) else str(value)
