"""Which base models a server runs, and how: from `--base-model` and the other flags, and from the `--config` file."""

import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, ValidationError

from tinsmith.backends import BackendName
from tinsmith.engine.settings import BaseSettings
from tinsmith.errors import UserError
from tinsmith.families.quantization import QuantizeFlag
from tinsmith.launch import split_base_model
from tinsmith.protocol.settings import BackendConfig, RemoteSamplerSettings, WorkerSettings
from tinsmith.rl.config_file import explain_invalid, read_settings

FOR_ONE_MODEL = ("revision", "external_inference_url")
"""The flags whose value can only be right for one base model. They go with `--base-model`, and never with a table."""
Filled = Annotated[str, Field(min_length=1)]


class Table(BaseModel):
    """A `[[base_model]]` of the file. Keys that are also flags mean the same, and take the flag's value by default."""

    model_config = ConfigDict(extra="forbid")

    source: Filled
    name: Filled | None = None
    revision: Filled | None = None
    backend: BackendName
    backend_config: BackendConfig
    dtype: Literal["bfloat16", "float32"] | None = None
    sampler: Literal["builtin", "vllm", "sglang"] | None = None
    external_inference_url: list[str] | None = None
    vllm_python: str | None = None
    vllm_args: str | None = None
    sglang_python: str | None = None
    sglang_args: str | None = None
    devices: Annotated[list[Annotated[StrictInt, Field(ge=0)]], Field(min_length=1)] | None = None
    memory_share: Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)] = 1
    random_weights: StrictBool = False
    device: Literal["auto", "cuda", "cpu"] = "auto"
    tiny_layers: int | None = None
    quantize: QuantizeFlag | None = None
    exact: StrictBool = False

    def settings(self) -> BaseSettings:
        urls = self.external_inference_url or ()
        remote = RemoteSamplerSettings.from_flags(
            self.sampler, urls, self.vllm_python, self.vllm_args, self.sglang_python, self.sglang_args
        )
        if remote and self.random_weights:
            raise UserError(f"{remote.name} would not have the same --random-weights; use the built-in sampler.")
        if self.devices and self.device == "cpu":
            raise UserError("devices names GPUs, but device is cpu; leave out one of the two.")
        if self.tiny_layers and not self.random_weights:
            raise UserError("tiny_layers is for `tinsmith check`, and needs random weights.")
        worker = WorkerSettings(
            self.source,
            self.backend,
            self.backend_config,
            self.dtype,
            remote_sampler=remote,
            devices=tuple(self.devices or ()),
            random_weights=self.random_weights,
            device=self.device,
            tiny_layers=self.tiny_layers,
            quantize=self.quantize,
            exact=self.exact,
        )
        return BaseSettings(worker, self._own_name(), self.revision, self.memory_share)

    def _own_name(self) -> str | None:
        if self.name is None or os.path.normpath(self.name) == os.path.normpath(self.source):
            return None
        if ";" in self.name or "://" in self.name or not self.name.isprintable():
            raise UserError(f"{self.name!r} cannot name a base model; leave out ; and :// and control characters.")
        return self.name


def choose_base_models(arguments: Sequence[str], file: Path | None, flags: Mapping[str, Any]) -> list[BaseSettings]:
    """Those of `--base-model`, and then those of the file. `flags` has the other flags under the keys of a `Table`."""
    distinct = list(dict.fromkeys(arguments))
    if not distinct and not file:
        raise UserError("Name a model to serve, with --base-model or in a --config file.")
    for key in FOR_ONE_MODEL:
        if flags.get(key) and len(distinct) != 1:
            flag = "--" + key.replace("_", "-")
            raise UserError(f"{flag} goes with exactly one --base-model; give {key} for each in a --config file.")
    bases = []
    for argument in distinct:
        name, source = split_base_model(argument)
        bases.append(_checked({**flags, "name": name, "source": source}, "--base-model"))
    if file:
        defaults = {key: value for key, value in flags.items() if key not in FOR_ONE_MODEL}
        for number, table in enumerate(_read_tables(file), 1):
            bases.append(_checked({**defaults, **table}, f"{file}, base model {number}"))
    _require_own_addresses(bases)
    return bases


def _read_tables(file: Path) -> list[dict[str, Any]]:
    content = read_settings(file.expanduser(), overrides=())
    tables = content.pop("base_model", None)
    if not tables or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise UserError(f"{file} must have a [[base_model]] table, in double brackets, for each base model.")
    if content:
        raise UserError(f"{file} has {', '.join(content)} outside the [[base_model]] tables, which are all it takes.")
    return tables


def _checked(keys: Mapping[str, Any], where: str) -> BaseSettings:
    try:
        return Table.model_validate(keys).settings()
    except ValidationError as error:
        raise UserError(f"{where}: {explain_invalid(error, Table)}.") from None


def _require_own_addresses(bases: Sequence[BaseSettings]) -> None:
    for one, other in itertools.combinations([base.worker for base in bases], 2):
        shared = _addresses(one) & _addresses(other)
        if shared:
            raise UserError(
                f"{one.base_model} and {other.base_model} cannot both use {min(shared)}; "
                "give each its own in a --config file."
            )


def _addresses(worker: WorkerSettings) -> set[str]:
    """Where its ranks meet, and the running servers that sample for it."""
    addresses = set(worker.remote_sampler.urls) if worker.remote_sampler else set()
    if worker.config.coordinator_address:
        addresses.add(worker.config.coordinator_address)
    return addresses
