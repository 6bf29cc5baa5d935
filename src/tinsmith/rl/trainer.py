"""One step of PPO or GRPO: sample, score, estimate advantages, update."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from threading import Thread
from typing import Any

import numpy as np
import tinker

from tinsmith.losses import kl_estimate
from tinsmith.rl.advantages import adapt_kl_coefficient, gae, group_advantages, whiten
from tinsmith.rl.algorithm import Metrics, Outcome, timed
from tinsmith.rl.checkpoints import State
from tinsmith.rl.config.reinforcement import Config
from tinsmith.rl.learners import Experience, read_values, update_actor, update_critic
from tinsmith.rl.models import adam, open_frozen, open_model
from tinsmith.rl.prompts import Chat, Prompt, generator, prompts_of_step
from tinsmith.rl.rewards import Scorer
from tinsmith.rl.rollouts import Rollouts, sample


@dataclass(frozen=True)
class Task:
    """What a run learns from: the prompts, the tokenizer that they were encoded with, and the reward."""

    chat: Chat
    train: Sequence[Prompt]
    validation: list[Prompt]
    score: Scorer


class Trainer:
    """Takes steps of PPO or GRPO on a server, through the SDK.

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
        self._reference = open_frozen(service, config.model, state.start)
        self._sampler = self._publish_actor()
        self._next_rollouts: Future[Rollouts] | None = None
        """Those of the next step, with `rollout.ahead`."""
        if state.rollouts:
            self._next_rollouts = Future()
            self._next_rollouts.set_result(self._restore_rollouts(state.step + 1, state.rollouts))

    def step(self, step: int) -> Outcome:
        """Sample a batch, learn from it, and give the sampler the new weights."""
        metrics: Metrics = {}
        with timed(metrics, "rollout"):
            rollouts = self._take_rollouts(step)
        if self.config.rollout.ahead:
            self._next_rollouts = self._roll_out_ahead(step + 1)
        with timed(metrics, "reward"):
            rewards, examples = self._score(rollouts, "train")
        experience = self._make_experience(rollouts, rewards, metrics)
        with timed(metrics, "update"):
            metrics |= self._update(step, experience)
        # Publishing may evict the weights that the next step's rollouts still need.
        if self._next_rollouts:
            with timed(metrics, "rollout"):
                wait([self._next_rollouts])
        with timed(metrics, "publish"):
            self._sampler = self._publish_actor()
        kl = self.config.kl
        if kl.target:
            self.kl_coefficient = adapt_kl_coefficient(
                self.kl_coefficient, metrics["kl/reference"], kl.target, len(rewards), kl.horizon
            )
        return _rollout_metrics(rollouts, rewards) | metrics, examples

    def validate(self) -> Outcome:
        """Answer the validation prompts with the latest weights, and with the same seeds each time."""
        if not self.task.validation:
            return {}, []
        metrics: Metrics = {}
        settings = self.config.validation
        with timed(metrics, "validation"):
            rollouts = sample(
                self._sampler,
                self.task.validation,
                settings.samples_per_prompt,
                generator(self.config.seed, "validation", 0),
                max_tokens=self.config.rollout.max_tokens,
                stop=self.task.chat.stop_tokens,
                temperature=settings.temperature,
            )
            rewards, examples = self._score(rollouts, "validation")
        metrics["validation/reward"] = rewards.mean()
        metrics["validation/reply_tokens"] = rollouts.lengths.mean()
        sources = np.array([prompt.problem.data_source for prompt in rollouts.prompts])
        source_names = np.unique(sources)
        if len(source_names) > 1:
            for name in source_names:
                metrics[f"validation/reward/{name}"] = rewards[sources == name].mean()
        return metrics, examples

    def save(self, state: State) -> State:
        return replace(state, kl_coefficient=self.kl_coefficient, rollouts=self.rollouts_ahead())

    def rollouts_ahead(self) -> dict[str, Any] | None:
        """What a checkpoint must keep of the next step's rollouts. The keys are those of `state.json`."""
        if self._next_rollouts is None:
            return None
        rollouts = self._next_rollouts.result()
        return {"replies": rollouts.replies, "logprobs": rollouts.logprobs, "finished": rollouts.finished}

    def _restore_rollouts(self, step: int, stored: dict[str, Any]) -> Rollouts:
        return Rollouts(
            prompts=[prompt for prompt in self._prompts(step) for _ in range(self._group_size)],
            replies=stored["replies"],
            logprobs=stored["logprobs"],
            finished=stored["finished"],
        )

    @property
    def _group_size(self) -> int:
        return self.config.rollout.samples_per_prompt

    def _publish_actor(self) -> tinker.SamplingClient:
        return self.models["actor"].save_weights_and_get_sampling_client().result()

    def _prompts(self, step: int) -> list[Prompt]:
        seed = self.config.seed if self.config.data.shuffle else None
        indices = prompts_of_step(step, self.config.rollout.prompts_per_step, len(self.task.train), seed)
        return [self.task.train[index] for index in indices]

    def _take_rollouts(self, step: int) -> Rollouts:
        """Those that were sampled ahead, or else new ones."""
        if self._next_rollouts is None:
            return self._roll_out(step, self._sampler)
        rollouts = self._next_rollouts.result()
        self._next_rollouts = None
        return rollouts

    def _roll_out(self, step: int, sampler: tinker.SamplingClient) -> Rollouts:
        settings = self.config.rollout
        rollouts = sample(
            sampler,
            self._prompts(step),
            self._group_size,
            generator(self.config.seed, "rollout", step),
            max_tokens=settings.max_tokens,
            stop=self.task.chat.stop_tokens,
            temperature=settings.temperature,
            top_p=settings.top_p,
            top_k=settings.top_k or -1,  # The SDK's way to keep every token.
        )
        # Training scores tokens at temperature 1, and the ratio has to compare like with like.
        if settings.temperature != 1:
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

    def _score(self, rollouts: Rollouts, split: str) -> tuple[np.ndarray, list[dict[str, Any]]]:
        """Each reply's reward, and evenly spaced replies for `rollouts.jsonl`."""
        problems = [prompt.problem for prompt in rollouts.prompts]
        texts = [self.task.chat.decode(reply) for reply in rollouts.replies]
        rewards = self.task.score(problems, texts)
        count = min(self.config.logging.rollouts, len(texts))
        examples = [
            {
                "split": split,
                "prompt": problems[index].messages,
                "reply": texts[index],
                "ground_truth": problems[index].ground_truth,
                "reward": rewards[index],
            }
            for index in np.linspace(0, len(texts), count, endpoint=False, dtype=int)
        ]
        return rewards, examples

    def _make_experience(self, rollouts: Rollouts, rewards: np.ndarray, metrics: Metrics) -> Experience:
        """Estimate the advantages. What is measured on the way is added to `metrics`."""
        config = self.config
        mask = rollouts.mask
        logprobs = rollouts.matrix(rollouts.logprobs)
        # A reply's reward falls on its last token.
        token_rewards = np.zeros(mask.shape)
        token_rewards[np.arange(len(mask)), rollouts.lengths - 1] = rewards

        reference = np.zeros(mask.shape)
        if self.kl_coefficient:
            with timed(metrics, "reference"):
                reference = rollouts.matrix(rollouts.logprobs_under(self._reference))
            kl, _ = kl_estimate(config.kl.estimator, logprobs, reference)
            metrics["kl/reference"] = (kl.sum(axis=1) / rollouts.lengths).mean()
            metrics["kl/coefficient"] = self.kl_coefficient
            if config.kl.apply_to == "reward":
                token_rewards -= self.kl_coefficient * kl

        if config.algorithm == "grpo":
            per_reply = group_advantages(token_rewards.sum(axis=1), self._group_size, config.grpo.divide_by_std)
            unused = np.zeros(mask.shape)
            return Experience(rollouts, logprobs, reference, per_reply[:, None] * mask, values=unused, returns=unused)

        with timed(metrics, "values"):
            # A token's value is that of the text before it.
            inputs = [rollouts.tokens(index)[:-1] for index in range(len(mask))]
            values = rollouts.matrix(read_values(self.models["critic"], inputs))
        metrics["critic/value_mean"] = values[mask].mean()
        advantages, returns = gae(token_rewards, values, mask, config.ppo.gamma, config.ppo.lam)
        if config.ppo.whiten:
            advantages = whiten(advantages, mask)
        return Experience(rollouts, logprobs, reference, advantages, values, returns)

    def _update(self, step: int, experience: Experience) -> Metrics:
        """Send every optimiser step before waiting for any, so that the server never waits for us."""
        config = self.config
        actor = self.models["actor"]
        critic = self.models.get("critic")
        warmup = config.ppo.critic_warmup_steps
        kl_coefficient = self.kl_coefficient if config.kl.apply_to == "loss" else 0.0
        pending = []
        for indices in self._mini_batches(step):
            if critic:
                params = adam(config.critic, step, config.steps)
                pending.append(("critic", update_critic(critic, config, experience, indices, params)))
            if step > warmup:
                params = adam(config.actor, step - warmup, config.steps - warmup)
                pending.append(("actor", update_actor(actor, config, experience, indices, params, kl_coefficient)))
        return _mean_metrics([(role, wait_for_update()) for role, wait_for_update in pending])

    def _mini_batches(self, step: int) -> Iterator[np.ndarray]:
        """The indices of the replies for each optimiser step. Every epoch divides them anew."""
        order = generator(self.config.seed, "mini-batches", step)
        for _ in range(self.config.update.epochs):
            shuffled = order.permutation(self.config.rollout.replies_per_step)
            for indices in np.array_split(shuffled, self.config.update.mini_batches):
                yield np.sort(indices)


def _mean_metrics(updates: Sequence[tuple[str, Metrics]]) -> Metrics:
    collected = defaultdict(list)
    for role, metrics in updates:
        for name, value in metrics.items():
            collected[f"{role}/{name}"].append(value)
    return {name: float(np.mean(values)) for name, values in collected.items()}


def _rollout_metrics(rollouts: Rollouts, rewards: np.ndarray) -> Metrics:
    return {
        "reward/mean": rewards.mean(),
        "reward/std": rewards.std(),
        "length/prompt_mean": float(np.mean([len(prompt.tokens) for prompt in rollouts.prompts])),
        "length/reply_mean": rollouts.lengths.mean(),
        "length/reply_max": rollouts.lengths.max(),
        "length/cut_off_fraction": 1 - float(np.mean(rollouts.finished)),
    }
