"""The settings of SFT and DPO: one class for each section of the config file. docs/sft.md explains each key."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from tinsmith.rl.config.shared import DataFiles, Learner, LowerCase, RunConfig, Section, ValidationTimes


class ChatData(DataFiles):
    """The data files, and how their rows become chats."""

    prompt_column: str | None = None
    max_tokens: PositiveInt = 4096
    held_out: NonNegativeInt | None = None
    """`None` goes by the number of rows."""
    chat_template_kwargs: dict[str, Any] = Field(default={})

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.validation:
            self.refuse("held_out", reason="beside validation")
        return self


class SftData(ChatData):
    """The chats that SFT learns, and which of their turns."""

    completion_column: str | None = None
    train_on: Literal["assistant", "last"] = "assistant"


class DpoData(ChatData):
    """The pairs of replies that DPO compares."""

    chosen_column: str = "chosen"
    rejected_column: str = "rejected"


class SftActor(Learner):
    """The model that SFT trains, at a rate that suits an adapter."""

    learning_rate: PositiveFloat = 1e-4


class Batches(Section):
    """How many rows an optimiser step learns from."""

    batch_size: PositiveInt = 16


class SftUpdate(Batches):
    """How many rows an optimiser step learns from, and how their loss is averaged."""

    aggregation: Literal["token-mean", "sequence-mean"] = "token-mean"


class Dpo(Section):
    """DPO's loss."""

    beta: PositiveFloat = 0.1
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    sft_coefficient: NonNegativeFloat = 0.0


class ChatValidation(ValidationTimes):
    """When the held-out rows are scored, and how many of them."""

    max_rows: PositiveInt | None = None


class SupervisedConfig(RunConfig):
    """What SFT and DPO have in common: they learn from the replies in the data, and sample none."""

    epochs: PositiveFloat | None = 1.0
    data: ChatData
    update: Batches = Batches()
    validation: ChatValidation = ChatValidation()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if "rollouts" in self.logging.model_fields_set:
            raise ValueError(f"logging.rollouts has no effect when algorithm is {self.algorithm}")
        return self

    @property
    def has_validation(self) -> bool:
        return bool(self.data.validation) or self.data.held_out != 0


class SftConfig(SupervisedConfig):
    """All the settings of an SFT run."""

    algorithm: Annotated[Literal["sft"], LowerCase]
    data: SftData
    actor: SftActor = SftActor()
    update: SftUpdate = SftUpdate()


class DpoConfig(SupervisedConfig):
    """All the settings of a DPO run."""

    algorithm: Annotated[Literal["dpo"], LowerCase]
    data: DpoData
    dpo: Dpo = Dpo()
