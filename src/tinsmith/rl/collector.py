"""Getting a step's batch: choosing prompts, sampling or playing them, sampling ahead, and dynamic sampling."""

import sys
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import asdict, dataclass, replace
from threading import Thread
from typing import Any

import numpy as np
import tinker

from tinsmith.rl.algorithm import Metrics, timed
from tinsmith.rl.batches import Batch, judge_rollouts
from tinsmith.rl.config.reinforcement import Config
from tinsmith.rl.episodes.partners import Partner
from tinsmith.rl.episodes.play import play
from tinsmith.rl.frozen import Frozen
from tinsmith.rl.judging import Scorer
from tinsmith.rl.prompts import Chat, Prompt, generator, prompts_of_step
from tinsmith.rl.rollouts import Episode, Rollouts, sample


@dataclass(frozen=True)
class Task:
    """What a run learns from: the prompts, the tokenizer that they were encoded with, and the reward."""

    chat: Chat
    train: Sequence[Prompt]
    validation: list[Prompt]
    score: Scorer | None
    """`None` where only an environment or a teacher judges."""
    partner: Partner | None = None
    teacher: Frozen | None = None


class Collector:
    """Samples and judges replies. What it gives depends only on the step's number and on the samplers' weights."""

    def __init__(self, config: Config, task: Task) -> None:
        self._config = config
        self._task = task
        self._group_size = config.rollout.samples_per_prompt
        self._ahead: Future[Rollouts] | None = None
        """The next step's rollouts, with `rollout.ahead`."""

    def collect(self, step: int, sampler: tinker.SamplingClient, metrics: Metrics) -> tuple[Batch, Batch | None]:
        """All that was sampled for a step, and the part of it to learn from, if there is any."""
        with timed(metrics, "rollout"):
            rollouts = self._ahead.result() if self._ahead else self._roll_out(step, sampler)
        self._ahead = self._roll_out_ahead(step + 1, sampler) if self._config.rollout.ahead else None
        with timed(metrics, "reward"):
            sampled = self._judge(rollouts)
        if not self._config.dapo.dynamic_sampling:
            return sampled, sampled
        return self._fill_up(sampled, step, sampler, metrics)

    def _fill_up(
        self, sampled: Batch, step: int, sampler: tinker.SamplingClient, metrics: Metrics
    ) -> tuple[Batch, Batch | None]:
        """Dynamic sampling: draw more prompts until there are enough groups whose replies differ in reward."""
        dapo = self._config.dapo
        wanted = self._config.rollout.replies_per_step
        draws = generator(self._config.seed, "dynamic sampling", step)
        count = self._config.rollout.prompts_per_step
        available = len(self._task.train)
        kept = sampled.varying(self._group_size, dapo.filter_by)
        for _ in range(dapo.max_rounds - 1):
            if len(kept) >= wanted:
                break
            prompts = [self._task.train[int(index)] for index in draws.choice(available, count, count > available)]
            with timed(metrics, "rollout"):
                rollouts = self._sample_for_training(sampler, prompts, draws)
            with timed(metrics, "reward"):
                sampled += self._judge(rollouts)
            kept = sampled.varying(self._group_size, dapo.filter_by)
        kept = kept[:wanted]
        metrics["groups/sampled"] = len(sampled.replies) // self._group_size
        metrics["groups/kept"] = len(kept) // self._group_size
        if len(kept) < wanted:
            found = f"Step {step} found {len(kept) // self._group_size} of {count} groups whose rewards differ"
            print(f"{found} within dapo.max_rounds, and learns from no others.", file=sys.stderr)
        return sampled, sampled.select(kept.tolist()) if len(kept) else None

    def validate(self, sampler: tinker.SamplingClient) -> Batch:
        """The replies to the validation prompts, with the same seeds each time."""
        settings = self._config.validation
        seeds = generator(self._config.seed, "validation", 0)
        prompts = self._task.validation
        rollouts = self._sample(sampler, prompts, settings.samples_per_prompt, seeds, temperature=settings.temperature)
        return self._judge(rollouts)

    def wait(self) -> None:
        """Until nothing is being sampled ahead."""
        if self._ahead:
            wait([self._ahead])

    def stored(self) -> dict[str, Any] | None:
        """What a checkpoint must keep of the next step's rollouts. The keys are those of `state.json`."""
        if self._ahead is None:
            return None
        rollouts = self._ahead.result()
        stored: dict[str, Any] = {
            "replies": rollouts.replies,
            "logprobs": rollouts.logprobs,
            "finished": rollouts.finished,
            "temperature": rollouts.temperature,
        }
        if rollouts.episodes:
            stored["episodes"] = [asdict(episode) for episode in rollouts.episodes]
        if self._config.environment:  # It may have added to the prompts.
            stored["prompts"] = [(prompt.problem.messages, prompt.tokens) for prompt in rollouts.prompts]
        return stored

    def restore(self, step: int, stored: dict[str, Any]) -> None:
        """Take up the rollouts of `step`. The first release stored no temperature, and scored them at 1."""
        temperature = stored.get("temperature", 1.0)
        if self._config.dapo.dynamic_sampling and temperature != self._config.rollout.scoring_temperature:
            return  # The config has changed, and they could not share a batch with the later rounds.
        prompts = [prompt for prompt in self._prompts(step) for _ in range(self._group_size)]
        for index, (messages, tokens) in enumerate(stored.get("prompts", [])):
            prompts[index] = Prompt(replace(prompts[index].problem, messages=messages), tokens)
        rollouts = Rollouts(
            prompts=prompts,
            replies=stored["replies"],
            logprobs=stored["logprobs"],
            finished=stored["finished"],
            temperature=temperature,
            episodes=[Episode(**episode) for episode in stored.get("episodes", [])] or None,
        )
        self._ahead = Future()
        self._ahead.set_result(rollouts)

    def _prompts(self, step: int) -> list[Prompt]:
        seed = self._config.seed if self._config.data.shuffle else None
        indices = prompts_of_step(step, self._config.rollout.prompts_per_step, len(self._task.train), seed)
        return [self._task.train[index] for index in indices]

    def _roll_out(self, step: int, sampler: tinker.SamplingClient) -> Rollouts:
        seeds = generator(self._config.seed, "rollout", step)
        return self._sample_for_training(sampler, self._prompts(step), seeds)

    def _roll_out_ahead(self, step: int, sampler: tinker.SamplingClient) -> Future[Rollouts]:
        future: Future[Rollouts] = Future()

        def work() -> None:
            try:
                future.set_result(self._roll_out(step, sampler))
            except BaseException as error:
                future.set_exception(error)

        # An executor's thread would keep an interrupted run waiting for a server that has stopped.
        Thread(target=work, daemon=True).start()
        return future

    def _sample_for_training(
        self, sampler: tinker.SamplingClient, prompts: Sequence[Prompt], seeds: np.random.Generator
    ) -> Rollouts:
        settings = self._config.rollout
        top_k = settings.top_k or -1  # The SDK's way to keep every token.
        options = {"temperature": settings.temperature, "top_p": settings.top_p, "top_k": top_k}
        rollouts = self._sample(sampler, prompts, self._group_size, seeds, **options)
        if settings.scoring_temperature != settings.temperature:  # The ratio has to compare like with like.
            return replace(rollouts, logprobs=rollouts.logprobs_under(sampler), temperature=1.0)
        return rollouts

    def _sample(
        self,
        sampler: tinker.SamplingClient,
        prompts: Sequence[Prompt],
        count: int,
        seeds: np.random.Generator,
        **options: Any,
    ) -> Rollouts:
        config = self._config
        task = self._task
        options["stop"] = task.chat.stops(config.rollout.stop)
        if task.partner:
            return play(config, task.chat, task.partner, sampler, prompts, count, seeds, **options)
        return sample(sampler, prompts, count, seeds, max_tokens=config.rollout.max_tokens, **options)

    def _judge(self, rollouts: Rollouts) -> Batch:
        batch = judge_rollouts(rollouts, self._config, self._task.chat, self._task.score)
        failed = [(reply, failure) for reply, failure in zip(batch.replies, batch.failures, strict=True) if failure]
        if failed:
            reply, failure = failed[0]
            count = f"{len(failed)} of {len(batch.replies)} episodes failed"
            print(f"{count}. The first was on {reply.problem.where}:\n{failure}", file=sys.stderr)
        return batch
