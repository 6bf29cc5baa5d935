"""The settings of RL: one class for each section of the config file. docs/rl.md explains each key."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from tinsmith.protocol.wire.passes import TEMPERATURES
from tinsmith.rl.config.episodes import Environment, Episodes, OneOrMore, Tools
from tinsmith.rl.config.shared import (
    DataFiles,
    Fraction,
    Learner,
    Located,
    Logging,
    LowerCase,
    RunConfig,
    Section,
    Server,
    ValidationTimes,
)

DEFAULT_CLIPS = {"gspo": {"clip_low": 3e-4, "clip_high": 4e-4}, "cispo": {"clip_low": 1.0, "clip_high": 3.0}}
"""Those of the losses other than `ppo`, which are also the server's."""


class Data(DataFiles):
    """The data files, and how their rows become prompts."""

    prompt_column: str = "prompt"
    answer_column: str = "answer"
    prompt_suffix: str = ""
    max_prompt_tokens: PositiveInt = 512
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_template_kwargs(self) -> Self:
        for name in ("messages", "add_generation_prompt"):
            if name in self.chat_template_kwargs:
                raise ValueError(f"chat_template_kwargs cannot set {name}, which the trainer does")
        return self


class Rollout(Section):
    """How many replies a step samples, and how."""

    prompts_per_step: PositiveInt = 64
    samples_per_prompt: PositiveInt = 8
    max_tokens: PositiveInt = 512
    temperature: PositiveFloat = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: NonNegativeInt = 0
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], OneOrMore] = Field(default_factory=list)
    ahead: bool = False

    @property
    def replies_per_step(self) -> int:
        return self.prompts_per_step * self.samples_per_prompt

    @property
    def scoring_temperature(self) -> float:
        """That at which training scores. It is `temperature`, unless that is beyond what the server's losses take."""
        coldest, hottest = TEMPERATURES
        return self.temperature if coldest <= self.temperature <= hottest else 1.0


class Reward(Section):
    """What judges a reply: a rule, a function in a Python file, or a reward model."""

    rule: Literal["gsm8k", "last_number", "boxed"] = "gsm8k"
    file: Located | None = None
    function: str | Annotated[list[str], Field(min_length=1)] = "compute_score"
    weights: list[float] | None = None
    kwargs: dict[str, Any] = Field(default_factory=dict)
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
            self.refuse("function", "weights", "kwargs", reason="without file")
        names = [self.function] if isinstance(self.function, str) else self.function
        if len(set(names)) < len(names):
            raise ValueError("function names one function twice")
        if self.weights is not None and len(self.weights) != len(names):
            raise ValueError(f"weights must have one number for each of the {len(names)} functions")
        return self


class Teacher(Section):
    """The model that distillation learns from. It is the run's own base model unless `model` names another."""

    model: Located | None = None
    revision: str | None = None
    checkpoint: Located | None = None
    server: Server = Server()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.model:
            self.refuse("revision", "server", reason="without model")
        return self


class Actor(Learner):
    """The policy, its loss, and the clipping of its probability ratio."""

    loss: Annotated[Literal["ppo", "gspo", "cispo"], LowerCase] = "ppo"
    clip_low: Fraction = 0.2
    clip_high: NonNegativeFloat = 0.2
    dual_clip: NonNegativeFloat = 3.0
    entropy_coefficient: NonNegativeFloat = 0.0

    @model_validator(mode="before")
    @classmethod
    def _clip_as_the_loss_does(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return DEFAULT_CLIPS.get(str(given.get("loss")).lower(), {}) | given

    @model_validator(mode="after")
    def _check_dual_clip(self) -> Self:
        if self.loss != "ppo":
            self.refuse("dual_clip", reason=f"when loss is {self.loss}")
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

    baseline: Literal["mean", "leave-one-out"] = "mean"
    divide_by_std: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.baseline == "leave-one-out" and self.divide_by_std:
            self.refuse("divide_by_std", reason="with the leave-one-out baseline, which never divides")
        return self


class Dapo(Section):
    """DAPO's dynamic sampling, and its two ways to treat long replies."""

    dynamic_sampling: bool = False
    max_rounds: PositiveInt = 10
    filter_by: str | None = None
    overlong_buffer: NonNegativeInt = 0
    overlong_penalty: PositiveFloat = 1.0
    mask_cut_off: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.dynamic_sampling:
            self.refuse("max_rounds", "filter_by", reason="without dynamic_sampling")
        if not self.overlong_buffer:
            self.refuse("overlong_penalty", reason="without an overlong_buffer")
        return self


class Update(Section):
    """How a step's replies are divided into optimiser steps, and how their loss is averaged."""

    epochs: PositiveInt = 1
    mini_batches: PositiveInt = 1
    aggregation: Literal["token-mean", "sequence-mean", "constant"] = "token-mean"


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
    pass_at: Annotated[list[PositiveInt], OneOrMore] = Field(default_factory=list)
    pass_reward: float = 1.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.pass_at:
            self.refuse("pass_reward", reason="without pass_at")
        largest = max(self.pass_at, default=1)
        if largest > self.samples_per_prompt:
            raise ValueError(f"samples_per_prompt must be at least {largest} for pass@{largest}")
        if largest > 1 and not self.temperature:
            raise ValueError(f"temperature must be above 0 for pass@{largest}, or all samples are the same")
        return self


class RlLogging(Logging):
    """What an RL run logs beside the usual."""

    entropy: bool = False


class Config(RunConfig):
    """All the settings of an RL run."""

    algorithm: Annotated[Literal["grpo", "ppo", "distill"], LowerCase]
    data: Data
    rollout: Rollout = Rollout()
    reward: Reward = Reward()
    actor: Actor = Actor()
    critic: Critic = Critic()
    ppo: Ppo = Ppo()
    grpo: Grpo = Grpo()
    dapo: Dapo = Dapo()
    teacher: Teacher = Teacher()
    tools: Tools | None = None
    environment: Environment | None = None
    update: Update = Update()
    kl: Kl = Kl()
    validation: Validation = Validation()
    logging: RlLogging = RlLogging()

    @property
    def episodes(self) -> Episodes | None:
        """The settings of whatever answers the model between its turns."""
        return self.tools or self.environment

    @property
    def judges_replies(self) -> bool:
        """Whether `[reward]` is used. Beside a teacher or an environment, it is only if it is given."""
        return "reward" in self.model_fields_set or not (self.algorithm == "distill" or self.environment)

    @property
    def has_reward(self) -> bool:
        return self.judges_replies or self.environment is not None

    @model_validator(mode="before")
    @classmethod
    def _add_dependent_defaults(cls, given: Any) -> Any:
        """GSPO averages over replies. A KL can only be estimated from replies that are drawn at random."""
        if str(_given(given, "actor", "loss")).lower() == "gspo":
            given = _with_default(given, "update", "aggregation", "sequence-mean")
        if str(_given(given, "algorithm")).lower() == "distill" and _given(given, "data", "validation"):
            given = _with_default(given, "validation", "temperature", _given(given, "rollout", "temperature") or 1.0)
        return given

    @model_validator(mode="after")
    def _check_sections(self) -> Self:
        unused = {
            "grpo": ("critic", "ppo", "teacher"),
            "ppo": ("grpo", "teacher"),
            "distill": ("critic", "ppo", "grpo", "dapo"),
        }
        self.refuse(*unused[self.algorithm], reason=f"when algorithm is {self.algorithm}")
        if self.algorithm == "distill" and not (self.teacher.model or self.teacher.checkpoint):
            raise ValueError("distill needs teacher.model, teacher.checkpoint or both")
        if self.tools and self.environment:
            raise ValueError("tools and environment cannot be combined; let the environment run the tools")
        if self.tools and "tools" in self.data.chat_template_kwargs:
            raise ValueError("data.chat_template_kwargs cannot set tools beside the section tools")
        if self.validation.pass_at and not self.has_reward:
            raise ValueError("validation.pass_at has no effect without a reward")
        if self.dapo.filter_by and not self.reward.file:
            raise ValueError("dapo.filter_by names a key that a function gives, so it needs reward.file")
        return self

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.dapo.overlong_buffer > self.rollout.max_tokens:
            raise ValueError("dapo.overlong_buffer must not exceed rollout.max_tokens")
        if self.dapo.dynamic_sampling and self.rollout.samples_per_prompt < 2:
            raise ValueError("dapo.dynamic_sampling needs a rollout.samples_per_prompt of at least 2")
        if self.algorithm == "grpo" and self.rollout.samples_per_prompt < 2:
            raise ValueError("grpo compares the replies to a prompt, so rollout.samples_per_prompt must be at least 2")
        replies = self.rollout.replies_per_step
        if self.update.mini_batches > replies:
            raise ValueError(f"update.mini_batches must not exceed the {replies} replies of a step")
        if self.kl.target and self.kl.horizon < replies:
            raise ValueError(f"kl.horizon must be at least the {replies} replies of a step")
        return self


def _given(settings: Any, *keys: str) -> Any:
    """A value of settings that have not been checked yet, or `None`."""
    for key in keys:
        settings = settings.get(key) if isinstance(settings, dict) else getattr(settings, key, None)
    return settings


def _with_default(settings: dict[str, Any], section: str, key: str, value: Any) -> dict[str, Any]:
    table = settings.get(section, {})
    if not isinstance(table, dict):
        return settings
    return settings | {section: {key: value} | table}
