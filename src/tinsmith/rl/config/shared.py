"""The settings that every algorithm has: one class for each section. docs/trainer.md explains each key."""

import glob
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
    ValidationInfo,
    model_validator,
)

from tinsmith.backends import BackendName
from tinsmith.families.quantization import QuantizeFlag
from tinsmith.protocol.settings import BackendConfig
from tinsmith.rl.data.names import hub_set


def _locate(name: str, info: ValidationInfo) -> str:
    """A file or folder in the current folder or else beside the config file; anything else may be a hub name."""
    path = Path(name).expanduser()
    config_folder = Path(info.context or ".")
    for place in (path, config_folder / path):
        if place.exists():
            return str(place.resolve())
    return name


def _locate_data(name: str, info: ValidationInfo) -> str:
    """As `_locate`, and a glob goes to the first of the two folders in which it matches."""
    located = _locate(name, info)
    if Path(located).exists() or not glob.has_magic(name):
        return located
    for folder in (Path.cwd(), Path(info.context or ".").resolve()):
        pattern = str(Path(glob.escape(str(folder)), Path(name).expanduser()))
        if glob.glob(pattern, recursive=True):  # noqa: PTH207 (pathlib takes no absolute pattern)
            return pattern
    return name


def _listed(given: Any) -> Any:
    """One name, or a list of them. On the command line it may lack quotes, as in `[a.parquet,b.parquet]`."""
    if not isinstance(given, str):
        return given
    if given.startswith("[") and given.endswith("]"):
        return [name.strip() for name in given[1:-1].split(",")]
    return [given]


Located = Annotated[str, Field(min_length=1), AfterValidator(_locate)]
Files = Annotated[list[Annotated[str, Field(min_length=1), AfterValidator(_locate_data)]], BeforeValidator(_listed)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
LowerCase = BeforeValidator(lambda name: str(name).lower())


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
    quantize: QuantizeFlag | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.url:
            keys = "backend", "dtype", "backend_config", "flags", "quantize"
            self.refuse(*keys, reason="on the running server that url names")
        return self


class DataFiles(Section):
    """The data files, and what is done alike with the rows of any algorithm."""

    train: Annotated[Files, Field(min_length=1)]
    validation: Files = []
    system_prompt: str | None = None
    chat_template: str | None = None
    overlong: Literal["filter", "refuse"] = "filter"
    shuffle: bool = True
    check_rows: PositiveInt = 100_000

    @model_validator(mode="after")
    def _check_splits(self) -> Self:
        for name in self.validation:
            hub = hub_set(name)
            if hub and not hub.split:
                raise ValueError(f"validation is no file or folder; a hub data set needs its split, as in {name}:test")
        return self


class Learner(Section):
    """A model in training: its adapter's rank, AdamW and the learning rate's schedule."""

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


class ValidationTimes(Section):
    """When the model is tried on the validation data."""

    before_training: bool = True
    every: NonNegativeInt = 0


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


class RunConfig(Section):
    """The settings of one run of `tinsmith train`. Each kind of algorithm adds its own sections in a subclass."""

    model: Located
    revision: str | None = None
    algorithm: str
    steps: PositiveInt = 0
    """Where `epochs` gives the length, this is 0 until the data has been read."""
    epochs: PositiveFloat | None = None
    start_from: Located | None = None
    output_dir: Annotated[Path, AfterValidator(Path.expanduser)]
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    data: DataFiles
    server: Server = Server()
    actor: Learner = Learner()
    validation: ValidationTimes = ValidationTimes()
    checkpoint: Checkpoint = Checkpoint()
    logging: Logging = Logging()

    @model_validator(mode="after")
    def _check_run(self) -> Self:
        if not self.has_validation:
            self.refuse("validation", reason="without data.validation")
        if self.steps:
            self.refuse("epochs", reason="beside steps")
        elif not self.epochs:
            raise ValueError("the key steps is required, or else epochs")
        return self

    @property
    def has_validation(self) -> bool:
        return bool(self.data.validation)
