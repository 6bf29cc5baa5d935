"""One step of PPO, GRPO or distillation: collect a batch, estimate advantages, update."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tinker

from tinsmith.losses import kl_estimate
from tinsmith.rl import batches
from tinsmith.rl.advantages import (
    adapt_kl_coefficient,
    gae,
    group_advantages,
    groups_that_vary,
    leave_one_out_advantages,
    overlong_penalties,
    whiten,
)
from tinsmith.rl.algorithm import Metrics, Outcome, timed
from tinsmith.rl.batches import Batch
from tinsmith.rl.checkpoints import State
from tinsmith.rl.collector import Collector, Task
from tinsmith.rl.config.reinforcement import Config
from tinsmith.rl.frozen import Frozen
from tinsmith.rl.learners import Experience, read_values, update_actor, update_critic
from tinsmith.rl.models import adam, open_model
from tinsmith.rl.prompts import generator
from tinsmith.rl.rollouts import Rollouts
from tinsmith.rl.stopping import abandonable


class Trainer:
    """Takes steps of PPO, GRPO or distillation on a server, through the SDK.

    It holds the actor, for PPO the critic, and a sampler on the actor's latest weights. It starts from `state`.
    """

    def __init__(self, config: Config, task: Task, service: tinker.ServiceClient, state: State) -> None:
        self.config = config
        self.task = task
        roles = ("actor", "critic") if config.algorithm == "ppo" else ("actor",)
        self.models = {role: open_model(service, config, role, state.models.get(role), state.start) for role in roles}
        self.kl_coefficient = config.kl.coefficient
        if config.kl.target and state.kl_coefficient:
            self.kl_coefficient = state.kl_coefficient
        self._reference = Frozen(service, config.model, state.start)
        self._sampler = self._publish_actor()
        self._collector = Collector(config, task)
        if state.rollouts:
            self._collector.restore(state.step + 1, state.rollouts)

    def step(self, step: int) -> Outcome:
        """Sample a batch, learn from it, and give the sampler the new weights."""
        metrics: Metrics = {}
        with abandonable():
            sampled, kept = self._collector.collect(step, self._sampler, metrics)
        metrics |= batches.training_metrics(sampled, self.config) | self._signal_metrics(sampled)
        if kept:
            experience = self._make_experience(kept, metrics)
            with timed(metrics, "update"):
                metrics |= self._update(step, experience)
            kl = self.config.kl
            if kl.target:
                self.kl_coefficient = adapt_kl_coefficient(
                    self.kl_coefficient, metrics["kl/reference"], kl.target, len(kept.replies), kl.horizon
                )
        with timed(metrics, "rollout"):
            self._collector.wait()  # Publishing may evict the weights that the next step's rollouts still need.
        with timed(metrics, "publish"):
            self._sampler = self._publish_actor()
        return metrics, batches.examples(sampled, self.config, "train")

    def validate(self) -> Outcome:
        """Answer the validation prompts with the latest weights, and with the same seeds each time."""
        if not self.task.validation:
            return {}, []
        metrics: Metrics = {}
        with timed(metrics, "validation"), abandonable():
            batch = self._collector.validate(self._sampler)
            if self.task.teacher:
                metrics["validation/teacher_kl"] = _token_mean(self._teacher_kl(batch.rollouts), batch.rollouts.mask)
        metrics |= batches.validation_metrics(batch, self.config)
        return metrics, batches.examples(batch, self.config, "validation")

    def save(self, state: State) -> State:
        return replace(state, kl_coefficient=self.kl_coefficient, rollouts=self.rollouts_ahead())

    def rollouts_ahead(self) -> dict[str, Any] | None:
        """What a checkpoint must keep of the next step's rollouts."""
        return self._collector.stored()

    def _publish_actor(self) -> tinker.SamplingClient:
        return self.models["actor"].save_weights_and_get_sampling_client().result()

    def _penalties(self, rollouts: Rollouts) -> np.ndarray:
        """What each reply loses for its length."""
        dapo = self.config.dapo
        if not dapo.overlong_buffer:
            return np.zeros(len(rollouts.replies))
        max_tokens = self.config.rollout.max_tokens
        lengths = np.where(rollouts.finished, rollouts.lengths, max_tokens)  # An episode may be cut off sooner.
        return dapo.overlong_penalty * overlong_penalties(lengths, max_tokens, dapo.overlong_buffer)

    def _signal_metrics(self, batch: Batch) -> Metrics:
        """How much the rewards have to teach."""
        metrics = {}
        penalties = self._penalties(batch.rollouts)
        if self.config.dapo.overlong_buffer:
            metrics["reward/overlong_penalty"] = penalties.mean()
        if self.config.algorithm == "grpo":
            varying = groups_that_vary(batch.rewards - penalties, self.config.rollout.samples_per_prompt)
            metrics["groups/no_advantage_fraction"] = 1 - varying.mean()
        return metrics

    def _teacher_kl(self, rollouts: Rollouts) -> np.ndarray:
        """Each sampled token's estimate of KL(student, teacher)."""
        assert self.task.teacher
        return rollouts.matrix(rollouts.logprobs) - self.task.teacher.logprobs(rollouts)

    def _make_experience(self, batch: Batch, metrics: Metrics) -> Experience:
        """Estimate the advantages. What is measured on the way is added to `metrics`."""
        config = self.config
        rollouts = batch.rollouts
        mask = rollouts.mask
        logprobs = rollouts.matrix(rollouts.logprobs)
        token_rewards = self._token_rewards(batch, metrics)

        reference = np.zeros(mask.shape)
        if self.kl_coefficient:
            with timed(metrics, "reference"):
                reference = self._reference.logprobs(rollouts)
            kl, _ = kl_estimate(config.kl.estimator, logprobs, reference)
            metrics["kl/reference"] = (kl.sum(axis=1) / mask.sum(axis=1).clip(min=1)).mean()
            metrics["kl/coefficient"] = self.kl_coefficient
            if config.kl.apply_to == "reward":
                token_rewards -= self.kl_coefficient * kl

        values = np.zeros(mask.shape)
        returns = np.zeros(mask.shape)
        if config.algorithm == "distill":
            advantages = token_rewards
        elif config.algorithm == "grpo":
            advantages = self._group_advantages(token_rewards.sum(axis=1))[:, None] * mask
        else:
            with timed(metrics, "values"):
                # A token's value is that of the text before it.
                inputs = [rollouts.tokens(index)[:-1] for index in range(len(mask))]
                values = rollouts.matrix(read_values(self.models["critic"], inputs))
            metrics["critic/value_mean"] = _token_mean(values, mask)
            advantages, returns = gae(token_rewards, values, mask, config.ppo.gamma, config.ppo.lam)
            if config.ppo.whiten and mask.any():
                advantages = whiten(advantages, mask)
        return Experience(rollouts, logprobs, reference, advantages, values, returns)

    def _token_rewards(self, batch: Batch, metrics: Metrics) -> np.ndarray:
        """A teacher judges every token. A reply's reward falls on its last one."""
        rollouts = batch.rollouts
        if self.task.teacher:
            with timed(metrics, "teacher"):
                kl = self._teacher_kl(rollouts)
            metrics["kl/teacher"] = _token_mean(kl, rollouts.mask)
            return -kl
        token_rewards = np.zeros(rollouts.mask.shape)
        token_rewards[np.arange(len(token_rewards)), rollouts.lengths - 1] = batch.rewards - self._penalties(rollouts)
        return token_rewards

    def _group_advantages(self, rewards: np.ndarray) -> np.ndarray:
        group_size = self.config.rollout.samples_per_prompt
        if self.config.grpo.baseline == "leave-one-out":
            return leave_one_out_advantages(rewards, group_size)
        return group_advantages(rewards, group_size, self.config.grpo.divide_by_std)

    def _update(self, step: int, experience: Experience) -> Metrics:
        """Send every optimiser step before waiting for any, so that the server never waits for us."""
        config = self.config
        actor = self.models["actor"]
        critic = self.models.get("critic")
        warmup = config.ppo.critic_warmup_steps
        kl_coefficient = self.kl_coefficient if config.kl.apply_to == "loss" else 0.0
        pending = []
        for indices in self._mini_batches(step, len(experience.rollouts.replies)):
            if critic:
                params = adam(config.critic, step, config.steps)
                pending.append(("critic", update_critic(critic, config, experience, indices, params)))
            if step > warmup:
                params = adam(config.actor, step - warmup, config.steps - warmup)
                pending.append(("actor", update_actor(actor, config, experience, indices, params, kl_coefficient)))
        return _mean_metrics([(role, wait_for_update()) for role, wait_for_update in pending])

    def _mini_batches(self, step: int, replies: int) -> Iterator[np.ndarray]:
        """The indices of the replies for each optimiser step. Every epoch divides them anew."""
        order = generator(self.config.seed, "mini-batches", step)
        count = min(self.config.update.mini_batches, replies)  # Dynamic sampling may leave few.
        for _ in range(self.config.update.epochs):
            for indices in np.array_split(order.permutation(replies), count):
                yield np.sort(indices)


def _token_mean(matrix: np.ndarray, mask: np.ndarray) -> float:
    return float(matrix[mask].sum() / max(mask.sum(), 1))


def _mean_metrics(updates: Sequence[tuple[str, Metrics]]) -> Metrics:
    collected = defaultdict(list)
    for role, metrics in updates:
        for name, value in metrics.items():
            collected[f"{role}/{name}"].append(value)
    return {name: float(np.mean(values)) for name, values in collected.items()}
