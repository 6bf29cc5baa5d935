"""How a worker is set up: `--backend-config`, which has one vocabulary for all backends, and the rest."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from tinsmith.errors import UserError


class BackendConfig(BaseModel):
    """A `None` leaves the choice to the backend."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    tensor_parallel_size: PositiveInt = 1
    fully_sharded_data_parallel_size: PositiveInt = 1
    data_parallel_size: PositiveInt = 1
    pipeline_parallel_size: PositiveInt = 1
    virtual_pipeline_parallel_size: PositiveInt = 1
    context_parallel_size: PositiveInt = 1
    expert_parallel_size: PositiveInt = 1
    sampler_tensor_parallel_size: PositiveInt = 1
    num_layers_in_first_pipeline_stage: PositiveInt | None = None
    num_layers_in_last_pipeline_stage: PositiveInt | None = None
    account_for_embedding_in_pipeline_split: bool = False
    account_for_loss_in_pipeline_split: bool = False
    override_transformer_config: dict[str, Any] = {}
    offload: bool = False
    gradient_checkpointing: bool | None = None
    max_tokens_per_micro_batch: PositiveInt | None = None
    train_micro_batch_size: PositiveInt | None = None
    sample_max_num_sequences: PositiveInt | None = None
    max_lora_adapters: PositiveInt | None = None
    """How many adapters stay on the device. Further ones wait in host memory; none is refused."""
    max_lora_rank: PositiveInt = 256
    enforce_eager: bool = False
    num_processes: PositiveInt | None = None
    coordinator_address: str | None = None

    @classmethod
    def parse(cls, text: str) -> "BackendConfig":
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            problem = error.errors()[0]
            if problem["type"] == "extra_forbidden":
                known = ", ".join(cls.model_fields)
                raise UserError(f"--backend-config has no key {problem['loc'][0]}; it knows {known}.") from None
            where = "".join(f" key {key}" for key in problem["loc"][:1])
            raise UserError(f"--backend-config{where}: {problem['msg']}.") from None

    def refuse_all_but(self, honoured: Collection[str], backend: str) -> None:
        """Refuse each key that differs from its default and that the backend would ignore."""
        for key in self.model_dump(exclude_defaults=True):
            if key not in honoured:
                raise UserError(f"The {backend} backend cannot honour the --backend-config key {key}.")


@dataclass(frozen=True)
class WorkerSettings:
    base_model: str
    """A hub name or a folder, as the user gave it."""
    backend: str = "fsdp"
    config: BackendConfig = field(default_factory=BackendConfig)
    dtype: Literal["bfloat16", "float32"] | None = None
    """`None` is bfloat16 on an accelerator and float32 on a CPU."""
    scratch_dir: Path | None = None
    """A folder on the server's machine that the worker may fill, and that is emptied before each start."""
