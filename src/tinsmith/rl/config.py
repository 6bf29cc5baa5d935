"""The trainer's settings: one class for each section of the config file. docs/trainer.md explains each key."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from tinsmith.backends import BackendName
from tinsmith.errors import UserError
from tinsmith.protocol.settings import BackendConfig
from tinsmith.rl.config_file import explain_invalid, read_settings


def _locate(name: str, info: ValidationInfo) -> str:
    """A file or folder in the current folder or else beside the config file; anything else may be a hub name."""
    path = Path(name).expanduser()
    config_folder = Path(info.context or ".")
    for place in (path, config_folder / path):
        if place.exists():
            return str(place.resolve())
    return name


def _listed(given: Any) -> Any:
    """One name, or a list of them. On the command line it may lack quotes, as in `[a.parquet,b.parquet]`."""
    if not isinstance(given, str):
        return given
    if given.startswith("[") and given.endswith("]"):
        return [name.strip() for name in given[1:-1].split(",")]
    return [given]


Located = Annotated[str, Field(min_length=1), AfterValidator(_locate)]
Files = Annotated[list[Located], BeforeValidator(_listed)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    """A table of the config. It refuses keys that it does not know, and keys that would have no effect."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def refuse(self, *keys: str, reason: str) -> None:
        """Refuse each of these keys that was given, since it would be ignored."""
        for key in keys:
            if key in self.model_fields_set:
                raise ValueError(f"{key} has no effect {reason}")


class Server(Section):
    """A running server to use, or how to start one for the run."""

    url: Annotated[str, Field(pattern=r"^https?://")] | None = None
    backend: BackendName = "fsdp"
    dtype: Literal["bfloat16", "float32"] | None = None
    backend_config: BackendConfig = BackendConfig()
    flags: list[str] = []

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.url:
            self.refuse("backend", "dtype", "backend_config", "flags", reason="on the running server that url names")
        return self


class Data(Section):
    """The data files, and how their rows become prompts."""

    train: Annotated[Files, Field(min_length=1)]
    validation: Files = []
    prompt_column: str = "prompt"
    answer_column: str = "answer"
    system_prompt: str | None = None
    prompt_suffix: str = ""
    chat_template: str | None = None
    max_prompt_tokens: PositiveInt = 512
    overlong: Literal["filter", "refuse"] = "filter"
    shuffle: bool = True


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


class Learner(Section):
    """What the actor and the critic have in common: the adapter's rank, AdamW and the learning rate's schedule."""

    lora_rank: NonNegativeInt = 32
    learning_rate: PositiveFloat = 1e-5
    warmup_steps: NonNegativeInt = 0
    decay: Literal["constant", "linear", "cosine"] = "constant"
    final_fraction: Fraction = 0.0
    beta1: Beta = 0.9
    beta2: Beta = 0.999
    eps: NonNegativeFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    grad_clip_norm: NonNegativeFloat = 1.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.decay == "constant":
            self.refuse("final_fraction", reason="without a decay")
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


class Validation(Section):
    """When the validation prompts are answered, and how."""

    before_training: bool = True
    every: NonNegativeInt = 0
    max_prompts: PositiveInt | None = None
    samples_per_prompt: PositiveInt = 1
    temperature: NonNegativeFloat = 0.0


class Checkpoint(Section):
    """When a checkpoint is saved, and how many are kept."""

    every: NonNegativeInt | None = None
    """`None` goes by the clock."""
    keep: PositiveInt = 2
    export: bool = False


class Logging(Section):
    """What is logged beside the metrics file."""

    rollouts: NonNegativeInt = 8
    tensorboard: bool = False
    wandb_project: str | None = None


class Config(Section):
    """All the settings of one run of `tinsmith train`."""

    model: Located
    revision: str | None = None
    algorithm: Annotated[Literal["grpo", "ppo"], BeforeValidator(lambda name: str(name).lower())]
    steps: PositiveInt
    output_dir: Annotated[Path, AfterValidator(Path.expanduser)]
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    data: Data
    server: Server = Server()
    rollout: Rollout = Rollout()
    reward: Reward = Reward()
    actor: Actor = Actor()
    critic: Critic = Critic()
    ppo: Ppo = Ppo()
    grpo: Grpo = Grpo()
    update: Update = Update()
    kl: Kl = Kl()
    validation: Validation = Validation()
    checkpoint: Checkpoint = Checkpoint()
    logging: Logging = Logging()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.algorithm == "grpo":
            self.refuse("critic", "ppo", reason="when algorithm is grpo")
        else:
            self.refuse("grpo", reason="when algorithm is ppo")
        if not self.data.validation:
            self.refuse("validation", reason="without data.validation")
        if self.algorithm == "grpo" and self.rollout.samples_per_prompt < 2:
            raise ValueError("grpo compares the replies to a prompt, so rollout.samples_per_prompt must be at least 2")
        replies = self.rollout.replies_per_step
        if self.update.mini_batches > replies:
            raise ValueError(f"update.mini_batches must not exceed the {replies} replies of a step")
        if self.kl.target and self.kl.horizon < replies:
            raise ValueError(f"kl.horizon must be at least the {replies} replies of a step")
        return self


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """Read and check a config file, with overrides such as `actor.learning_rate=1e-5`."""
    settings = read_settings(path, overrides)
    try:
        return Config.model_validate(settings, context=path.parent)
    except ValidationError as error:
        raise UserError(f"{path}: {explain_invalid(error, Config)}.") from None
