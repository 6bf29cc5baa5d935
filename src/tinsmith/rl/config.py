"""The trainer's settings: a TOML file, then `key=value` overrides. docs/trainer.md explains each key."""

import difflib
import json
import re
import tomllib
import unicodedata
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

from tinsmith.errors import UserError
from tinsmith.protocol.settings import BackendConfig
from tinsmith.rl.text_files import read_text


def _locate(name: str, info: ValidationInfo) -> str:
    """A file or folder in the current folder or else beside the config file; anything else may be a hub name."""
    path = Path(name).expanduser()
    found = [place for place in (path, Path(info.context or ".", path)) if place.exists()]
    return str(found[0].resolve()) if found else name


def _listed(given: Any) -> Any:
    """One name, or a list of them. On the command line it may lack quotes, as in `[a.parquet,b.parquet]`."""
    if not isinstance(given, str):
        return given
    return [name.strip() for name in given[1:-1].split(",")] if given[:1] + given[-1:] == "[]" else [given]


Located = Annotated[str, Field(min_length=1), AfterValidator(_locate)]
Files = Annotated[list[Located], BeforeValidator(_listed)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def refuse(self, *keys: str, reason: str) -> None:
        """Refuse each of these keys that was given, since it would be ignored."""
        for key in keys:
            if key in self.model_fields_set:
                raise ValueError(f"{key} has no effect {reason}")


class Server(Section):
    url: Annotated[str, Field(pattern=r"^https?://")] | None = None
    backend: Literal["fsdp", "megatron", "jax"] = "fsdp"
    dtype: Literal["bfloat16", "float32"] | None = None
    backend_config: BackendConfig = BackendConfig()
    flags: list[str] = []

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.url:
            self.refuse("backend", "dtype", "backend_config", "flags", reason="on the running server that url names")
        return self


class Data(Section):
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
    rule: Literal["gsm8k", "last_number"] = "gsm8k"
    file: Located | None = None
    function: str = "compute_score"
    model: Located | None = None
    chat_template: str | None = None
    server: Server = Server()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.model:
            self.refuse("rule", "file", reason="beside model")
        else:
            self.refuse("chat_template", "server", reason="without model")
        if self.file:
            self.refuse("rule", reason="beside file")
        else:
            self.refuse("function", reason="without file")
        return self


class Learner(Section):
    """What the actor and the critic have in common."""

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
    clip_low: Fraction = 0.2
    clip_high: NonNegativeFloat = 0.2
    dual_clip: NonNegativeFloat = 3.0

    @model_validator(mode="after")
    def _check_dual_clip(self) -> Self:
        if 0 < self.dual_clip <= 1:
            raise ValueError("dual_clip must be above 1, or 0 for none")
        return self


class Critic(Learner):
    clip_range: PositiveFloat = 0.5


class Ppo(Section):
    gamma: Fraction = 1.0
    lam: Fraction = 1.0
    whiten: bool = True
    critic_warmup_steps: NonNegativeInt = 0


class Grpo(Section):
    divide_by_std: bool = True


class Update(Section):
    epochs: PositiveInt = 1
    mini_batches: PositiveInt = 1
    aggregation: Literal["token-mean", "sequence-mean"] = "token-mean"


class Kl(Section):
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
    before_training: bool = True
    every: NonNegativeInt = 0
    max_prompts: PositiveInt | None = None
    samples_per_prompt: PositiveInt = 1
    temperature: NonNegativeFloat = 0.0


class Checkpoint(Section):
    every: NonNegativeInt | None = None
    """`None` goes by the clock."""
    keep: PositiveInt = 2
    export: bool = False


class Logging(Section):
    rollouts: NonNegativeInt = 8
    tensorboard: bool = False
    wandb_project: str | None = None


class Config(Section):
    model: Located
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
        others = ("critic", "ppo") if self.algorithm == "grpo" else ("grpo",)
        self.refuse(*others, reason=f"when algorithm is {self.algorithm}")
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
    text = read_text(path)
    try:
        settings = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}{_lookalike(text, error)}.") from None
    for override in overrides:
        _apply(settings, override)
    try:
        return Config.model_validate(settings, context=path.parent)
    except ValidationError as error:
        # A misspelt key also leaves the right one missing, and the misspelling is the more useful to hear of.
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise UserError(f"{path}: {_explain(dict(problem))}.") from None


def _lookalike(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Text pasted from a web page may hold characters that only look like TOML's own."""
    place = re.search(r"at line (\d+), column (\d+)", str(error))
    found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
    return "" if found.isascii() else f"; retype the {unicodedata.name(found, 'character').lower()} there"


def _apply(settings: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise UserError(f"The override {override} must have the form key=value, such as actor.learning_rate=1e-5.")
    *sections, name = key.strip().split(".")
    for section in sections:
        settings = settings.setdefault(section, {})
        if not isinstance(settings, dict):
            raise UserError(f"The override {override} cannot apply, because {section} is not a section.")
    if not text:
        if settings.pop(name, None) is None:
            raise UserError(f"The override {override} has no value, and the config has no {key} to remove.")
    elif text[0] in "[{\"'" or "backend_config" in sections:  # Other keys convert plain text to their own type.
        settings[name] = _parse_value(text)
    else:
        settings[name] = text


def _parse_value(text: str) -> Any:
    for parse in (lambda: tomllib.loads(f"value = {text}")["value"], lambda: json.loads(text)):
        try:
            return parse()
        except ValueError:
            continue
    return text


def _explain(problem: dict[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"the key {key} is required"
    if problem["type"] == "extra_forbidden":
        known = _keys(Config)
        alike = [other for other in known if other.rpartition(".")[2] == problem["loc"][-1]]
        alike = alike or difflib.get_close_matches(key.lower(), known, n=1)
        return f"there is no key {key}" + (f"; the nearest is {' or '.join(alike)}" if alike else "")
    if problem["type"] == "value_error":
        return f"{key}{'.' if key else ''}{problem['ctx']['error']}"
    expected = "should be a section" if problem["type"] == "model_type" else problem["msg"].partition(" ")[2]
    return f"{key} {expected}, but is {problem['input']!r}"


def _keys(section: type[BaseModel]) -> list[str]:
    keys = list(section.model_fields)
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            keys += [f"{name}.{key}" for key in _keys(field.annotation)]
    return keys
