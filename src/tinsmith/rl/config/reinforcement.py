"""The settings of RL: one class for each section of the config file. docs/rl.md explains each key."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from tinsmith.rl.config.shared import (
    DataFiles,
    Fraction,
    Learner,
    Located,
    LowerCase,
    RunConfig,
    Section,
    Server,
    ValidationTimes,
)


class Data(DataFiles):
    """The data files, and how their rows become prompts."""

    prompt_column: str = "prompt"
    answer_column: str = "answer"
    prompt_suffix: str = ""
    max_prompt_tokens: PositiveInt = 512


class Rollout(Section):
    """How many replies a step samples, and how."""

    prompts_per_step: PositiveInt = 64
    samples_per_prompt: PositiveInt = 8
    max_tokens: PositiveInt = 512
    temperature: PositiveFloat = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: NonNegativeInt = 0
    ahead: bool = False

    @property
    def replies_per_step(self) -> int:
        return self.prompts_per_step * self.samples_per_prompt


class Reward(Section):
    """What judges a reply: a rule, a function in a Python file, or a reward model."""

    rule: Literal["gsm8k", "last_number"] = "gsm8k"
    file: Located | None = None
    function: str = "compute_score"
    model: Located | None = None
    revision: str | None = None
    chat_template: str | None = None
    server: Server = Server()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.model:
            self.refuse("rule", "file", reason="beside model")
        else:
            self.refuse("revision", "chat_template", "server", reason="without model")
        if self.file:
            self.refuse("rule", reason="beside file")
        else:
            self.refuse("function", reason="without file")
        return self


class Actor(Learner):
    """The policy, and the clipping of its probability ratio."""

    clip_low: Fraction = 0.2
    clip_high: NonNegativeFloat = 0.2
    dual_clip: NonNegativeFloat = 3.0

    @model_validator(mode="after")
    def _check_dual_clip(self) -> Self:
        if 0 < self.dual_clip <= 1:
            raise ValueError("dual_clip must be above 1, or 0 for none")
        return self


class Critic(Learner):
    """PPO's value model."""

    clip_range: PositiveFloat = 0.5


class Ppo(Section):
    """How PPO estimates advantages."""

    gamma: Fraction = 1.0
    lam: Fraction = 1.0
    whiten: bool = True
    critic_warmup_steps: NonNegativeInt = 0


class Grpo(Section):
    """How GRPO estimates advantages."""

    divide_by_std: bool = True


class Update(Section):
    """How a step's replies are divided into optimiser steps, and how their loss is averaged."""

    epochs: PositiveInt = 1
    mini_batches: PositiveInt = 1
    aggregation: Literal["token-mean", "sequence-mean"] = "token-mean"


class Kl(Section):
    """The penalty for moving away from the base model."""

    coefficient: NonNegativeFloat = 0.0
    apply_to: Literal["loss", "reward"] = "loss"
    estimator: Literal["k1", "k2", "k3"] = "k3"
    target: PositiveFloat | None = None
    horizon: PositiveInt = 10_000

    @model_validator(mode="after")
    def _check(self) -> Self:
        if "coefficient" not in self.model_fields_set:
            self.refuse("apply_to", "estimator", reason="without a coefficient")
        if not self.coefficient:
            self.refuse("target", reason="unless coefficient is above 0")
        if not self.target:
            self.refuse("horizon", reason="without a target")
        return self


class Validation(ValidationTimes):
    """When the validation prompts are answered, and how."""

    max_prompts: PositiveInt | None = None
    samples_per_prompt: PositiveInt = 1
    temperature: NonNegativeFloat = 0.0


class Config(RunConfig):
    """All the settings of an RL run."""

    algorithm: Annotated[Literal["grpo", "ppo"], LowerCase]
    data: Data
    rollout: Rollout = Rollout()
    reward: Reward = Reward()
    actor: Actor = Actor()
    critic: Critic = Critic()
    ppo: Ppo = Ppo()
    grpo: Grpo = Grpo()
    update: Update = Update()
    kl: Kl = Kl()
    validation: Validation = Validation()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.algorithm == "grpo":
            self.refuse("critic", "ppo", reason="when algorithm is grpo")
        else:
            self.refuse("grpo", reason="when algorithm is ppo")
        if self.algorithm == "grpo" and self.rollout.samples_per_prompt < 2:
            raise ValueError("grpo compares the replies to a prompt, so rollout.samples_per_prompt must be at least 2")
        replies = self.rollout.replies_per_step
        if self.update.mini_batches > replies:
            raise ValueError(f"update.mini_batches must not exceed the {replies} replies of a step")
        if self.kl.target and self.kl.horizon < replies:
            raise ValueError(f"kl.horizon must be at least the {replies} replies of a step")
        return self
