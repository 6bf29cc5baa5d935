"""How a worker is set up: `--backend-config`, which has one vocabulary for all backends, and the rest."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.families.description import ModelDescription
from tinsmith.families.quantization import QuantizeFlag
from tinsmith.families.vision import NoVision
from tinsmith.protocol.device_share import DeviceShare
from tinsmith.weights.identity import BaseIdentity

UNUSED_GPU = "WARNING: This machine has a GPU, but training runs on the CPU"
"""How the line begins that a worker logs in that case. A command that starts a server repeats it."""
ServerKind = Literal["vllm", "sglang"]
SERVER_NAMES = {"vllm": "vLLM", "sglang": "SGLang"}


class BackendConfig(BaseModel):
    """The keys of `--backend-config`: the parallel layout and the limits of a worker.

    A `None` leaves the choice to the backend.
    """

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
    share_prefixes: bool | None = None
    sample_max_num_sequences: PositiveInt | None = None
    max_lora_adapters: PositiveInt | None = None
    """How many adapters stay on the device. Further ones wait in host memory, within `--adapter-memory-gb`."""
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
            where = "--backend-config"
            if problem["loc"]:
                where += f" key {problem['loc'][0]}"
            raise UserError(f"{where}: {problem['msg']}.") from None

    def refuse_all_but(self, honoured: Collection[str], backend: str) -> None:
        """Refuse each key that differs from its default and that the backend would ignore."""
        for key in self.model_dump(exclude_defaults=True):
            if key not in honoured:
                raise UserError(f"The {backend} backend cannot honour the --backend-config key {key}.")


@dataclass(frozen=True)
class RemoteSamplerSettings:
    """Which inference servers sample in place of the built-in sampler."""

    urls: tuple[str, ...] = ()
    """Running servers. Without any, the worker starts one."""
    python: str | None = None
    """The interpreter that has the server; `None` is the worker's own."""
    arguments: tuple[str, ...] = ()
    """Further flags for the server that the worker starts."""
    kind: ServerKind = "vllm"

    @property
    def name(self) -> str:
        """The kind of server, for messages."""
        return SERVER_NAMES[self.kind]

    @classmethod
    def from_flags(
        cls,
        sampler: str | None,
        urls: Sequence[str],
        python: str | None,
        arguments: str | None,
        sglang_python: str | None = None,
        sglang_arguments: str | None = None,
    ) -> "RemoteSamplerSettings | None":
        """The settings that `tinsmith serve`'s flags ask for, or `None` for the built-in sampler.

        `python` and `arguments` are vLLM's. Running servers are vLLM's too, unless `sampler` says otherwise.
        """
        if urls and sampler == "builtin":
            raise UserError("--external-inference-url replaces the built-in sampler; leave out --sampler builtin.")
        own_flags = {"vllm": (python, arguments), "sglang": (sglang_python, sglang_arguments)}
        for name, values in own_flags.items():
            if any(values) and (urls or sampler != name):
                raise UserError(
                    f"--{name}-python and --{name}-args need --sampler {name}, and no --external-inference-url."
                )
        if not urls and sampler not in SERVER_NAMES:
            return None
        kind: ServerKind = "sglang" if sampler == "sglang" else "vllm"
        python, arguments = own_flags[kind]
        roots = [_server_root(url) for listed in urls for url in listed.split(",")]
        distinct_roots = tuple(dict.fromkeys(roots))
        try:
            return cls(distinct_roots, python, tuple(shlex.split(arguments or "")), kind)
        except ValueError as error:
            raise UserError(f"--{kind}-args cannot be split into flags: {error}.") from None


def _server_root(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.strip().rstrip("/").removesuffix("/v1")
    except ValueError:
        pass
    raise UserError(f"--external-inference-url takes a URL such as http://127.0.0.1:8001, not {url!r}.")


@dataclass(frozen=True)
class WorkerSettings:
    """All that a worker needs to start. It is the engine's first message."""

    base_model: str
    """A hub name or a folder, as the user gave it."""
    backend: str = "fsdp"
    config: BackendConfig = field(default_factory=BackendConfig)
    dtype: Literal["bfloat16", "float32"] | None = None
    """`None` is bfloat16 on an accelerator and float32 on a CPU."""
    scratch_dir: Path | None = None
    """A folder on the server's machine that the worker may fill, and that is emptied before each start."""
    remote_sampler: RemoteSamplerSettings | None = None
    """If set, it stands in for the backend's sampler, which is then not built and gets no memory."""
    base_identity: BaseIdentity | None = None
    """What `base_model` stood for when the server started. Every rank loads that, or refuses to start."""
    devices: tuple[int, ...] = ()
    """The GPUs of its ranks, counted among those that the server sees. Without any, it takes the first ones."""
    device_shares: Mapping[int, DeviceShare] = field(default_factory=dict, hash=False)
    """By local rank, its part of each device that the workers of other base models use too."""
    random_weights: bool = False
    """Whether to draw the base model's weights, and read only its config and tokenizer."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """`auto` is an accelerator if one can be used, and otherwise the CPU."""
    tiny_layers: int | None = None
    """With `random_weights`: serve a narrow model of the same family with this many layers, for `tinsmith check`."""
    quantize: QuantizeFlag | None = None
    """The format to round the frozen weights to, and to keep them in."""
    exact: bool = False
    """Whether sampler and trainer must give the same logprobs, bit for bit, under any load."""

    def __post_init__(self) -> None:
        if self.quantize and self.backend != "fsdp":
            raise UserError(f"The {self.backend} backend cannot honour --quantize; use --backend fsdp.")
        if self.quantize and self.remote_sampler:
            raise UserError("Only the built-in sampler has the weights that --quantize gives the trainer; use that.")
        if self.exact and self.backend != "fsdp":
            raise UserError(f"The {self.backend} backend cannot honour --exact; use --backend fsdp.")
        if self.exact and self.remote_sampler:
            raise UserError("--exact needs the built-in sampler, which has the trainer's kernels.")


def served_description(folder: Path, settings: WorkerSettings) -> ModelDescription:
    """The base model as a worker with these settings runs it, which may be quantised, or without its vision tower."""
    arch = read_description(folder).quantized(settings.quantize)
    if arch.quantization and settings.remote_sampler:
        raise UserError(
            f"An inference server would round the activations of a model in {arch.quantization.format} in its own "
            "way, and so differ from the trainer; use the built-in sampler."
        )
    if isinstance(arch.vision, NoVision):
        return arch
    if settings.backend != "fsdp":
        return replace(arch, vision=NoVision(f"the {settings.backend} backend takes no images; use --backend fsdp"))
    if settings.random_weights:
        return replace(arch, vision=NoVision("a model with --random-weights has no vision tower"))
    return arch
