"""Adapters in PEFT's folder format: out of a checkpoint, and into one."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from tinsmith.errors import UserError
from tinsmith.families.config import read_json
from tinsmith.families.description import ModelDescription
from tinsmith.families.tensors import EMBEDDING, UNEMBEDDING, VALUE_HEAD, Shape
from tinsmith.weights.base_model import fetch_model, map_safetensors, map_weights, read_metadata, require_known_dtypes
from tinsmith.weights.checkpoint import Manifest, map_part, new_folder, read_manifest, write_checkpoint
from tinsmith.weights.identity import BaseIdentity
from tinsmith.weights.parameters import ModelSpec, Part, trainable_shapes
from tinsmith.weights.shards import write_safetensors

CONFIG = "adapter_config.json"
TENSORS = "adapter_model.safetensors"
ADAPTER_FILES = (CONFIG, TENSORS)
BASE_IDENTITY = "tinsmith_base_identity"
"""A key of the metadata of `TENSORS`. In `CONFIG`, PEFT would warn of it."""
PREFIX = "base_model.model."
LORA_NAME = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
FROZEN_COPIES = {f"{PREFIX}lm_head.base_layer.weight": UNEMBEDDING, PREFIX + EMBEDDING: EMBEDDING}
"""PEFT saves these beside an adapter on the output layer."""
CHOICES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "nora"),  # The others change or freeze weights.
}
UNDERSTOOD = {
    *("r", "lora_alpha", "use_rslora", "target_modules", "base_model_name_or_path"),
    # The tensors show what came of these.
    *("task_type", "modules_to_save", "exclude_modules", "layers_to_transform", "layers_pattern"),
    # These leave the adapter's function as it is.
    *("peft_version", "revision", "auto_mapping", "inference_mode", "lora_dropout", "eva_config"),
    *("megatron_core", "qalora_group_size", "runtime_config"),
}
VARIANTS = {
    *CHOICES,
    *("fan_in_fan_out", "rank_pattern", "alpha_pattern", "trainable_token_indices", "layer_replication"),
    *("lora_bias", "target_parameters", "ensure_weight_tying", "alora_invocation_tokens"),
    *("use_dora", "use_qalora", "use_bdlora", "megatron_config", "loftq_config", "corda_config", "astra_config"),
    *("lora_ga_config", "velora_config", "monteclora_config", "arrow_config", "kasa_config"),
}
"""The other keys that PEFT reads, up to the version `KNOWN_PEFT`."""
KNOWN_PEFT = (0, 22)
NOTE_PREFIXES = ("unsloth_", "_")
"""Of keys in which other tools keep notes."""


@dataclass(frozen=True)
class PeftAdapter:
    """An adapter as it was read from a PEFT folder."""

    spec: ModelSpec
    tensors: dict[str, np.ndarray]
    """Some or all of the spec's `trainable_shapes`."""


def export_adapter(checkpoint: Path, folder: Path) -> None:
    """Write a LoRA checkpoint's weights into a new folder, as `ADAPTER_FILES`."""
    manifest = read_manifest(checkpoint)
    spec = manifest.spec
    tensors = map_part(checkpoint, "weights")
    if not spec.is_lora:
        raise UserError("The checkpoint holds a whole model and no adapter; `tinsmith merge` exports it.")
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if spec.head == "value" else "CAUSAL_LM",
        "base_model_name_or_path": manifest.base_model,
        "r": spec.rank,
        "lora_alpha": int(spec.alpha) if spec.alpha == int(spec.alpha) else spec.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted({module.rpartition(".")[2] for module in _modules(tensors)}),
        "modules_to_save": ["score"] if spec.head == "value" else None,
    }
    metadata = {}
    identity = manifest.base_identity
    if identity:
        config["revision"] = identity.commit
        metadata[BASE_IDENTITY] = json.dumps(identity.to_json())
    named = {PREFIX + name.removeprefix(PREFIX): tensor for name, tensor in tensors.items()}
    with new_folder(folder):
        (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        write_safetensors(folder / TENSORS, named, metadata)


def recorded_base(adapter: Path) -> BaseIdentity | None:
    """What an adapter was trained on, if Tinsmith exported it."""
    text = read_metadata(adapter / TENSORS).get(BASE_IDENTITY)
    if text is None:
        return None
    try:
        return TypeAdapter(BaseIdentity).validate_json(text)
    except ValidationError:
        raise UserError(f"{TENSORS} is corrupt: its {BASE_IDENTITY} cannot be read.") from None


def import_adapter(
    adapter: Path, folder: Path, base_model: str, arch: ModelDescription, revision: str | None = None
) -> Manifest:
    """Write a PEFT adapter into a new folder, as a checkpoint of weights."""
    found = read_adapter(adapter, base_model, arch, revision)
    missing = [name for name in trainable_shapes(arch, found.spec) if name not in found.tensors]
    if missing:
        raise UserError(
            f"The adapter leaves out {_modules(missing)[0]}; Tinsmith trains all attention projections or none, "
            "and all MLP projections or none, in every layer."
        )
    dropout = read_json(adapter / CONFIG).get("lora_dropout")
    if dropout:  # The SDK has no way to show a mere warning.
        raise UserError(
            f"{CONFIG} sets lora_dropout to {dropout!r:.60}, and Tinsmith trains without dropout; "
            "set it to 0, which changes none of the adapter's outputs, and upload that file again."
        )
    part: Part = "weights"
    entries = ((part, name, tensor.astype(np.float32)) for name, tensor in found.tensors.items())
    return write_checkpoint(folder, base_model, arch, found.spec, 0, entries)


def read_adapter(adapter: Path, base_model: str, arch: ModelDescription, revision: str | None = None) -> PeftAdapter:
    """Refuses by name whatever is not plain LoRA on this base model."""
    config = read_json(adapter / CONFIG)
    rank, alpha = _read_rank_and_alpha(config)
    require_known_dtypes(adapter / TENSORS)
    # The hosted service has a name of its own for the output layer.
    tensors = {
        name.replace("model.unembed_tokens", "lm_head").replace(PREFIX + VALUE_HEAD, VALUE_HEAD): tensor
        for name, tensor in map_safetensors(adapter / TENSORS).items()
    }
    for name in FROZEN_COPIES.keys() & tensors.keys():
        _require_unchanged(name, tensors.pop(name), base_model, arch, revision)
    modules = _modules(tensors)
    adapted = {f"{module}.weight" for module in modules}
    groups = {tensor.lora_group for name, tensor in arch.tensors.items() if name in adapted}
    spec = ModelSpec(
        rank,
        train_attn="attn" in groups,
        train_mlp="mlp" in groups,
        train_unembed="unembed" in groups,
        head="value" if VALUE_HEAD in tensors else "logits",
        alpha=alpha,
    )
    _require_fit(tensors, trainable_shapes(arch, spec), base_model)
    if not modules:
        raise UserError(f"{TENSORS} holds no LoRA matrices.")
    _require_targeted(modules, config.get("target_modules"))
    return PeftAdapter(spec, tensors)


def _modules(names: Iterable[str]) -> list[str]:
    return [match[1] for name in names if (match := LORA_NAME.fullmatch(name))]


def _is_ignored_by_peft(key: str, config: dict[str, Any]) -> bool:
    """From a newer PEFT, or one that is not named, an unknown key may turn on a variant of LoRA."""
    if key.startswith(NOTE_PREFIXES):
        return True
    release = re.fullmatch(r"(\d{1,4})\.(\d{1,4})\.\d+", str(config.get("peft_version")))
    if release is None:
        return False
    written_by = (int(release[1]), int(release[2]))
    return written_by <= KNOWN_PEFT and key not in VARIANTS


def _read_rank_and_alpha(config: dict[str, Any]) -> tuple[int, float]:
    for key, value in config.items():
        is_plain = not value or key in UNDERSTOOD or value in CHOICES.get(key, ())
        if not is_plain and not _is_ignored_by_peft(key, config):
            raise UserError(f"{CONFIG} sets {key} to {value!r:.60}, which is not supported: only plain LoRA is.")
    rank = config.get("r")
    alpha = config.get("lora_alpha")
    if type(rank) is not int or not 0 < rank < 2**31:
        raise UserError(f"r in {CONFIG} must be a positive integer, not {rank!r:.60}.")
    if not isinstance(alpha, int | float) or isinstance(alpha, bool) or not 0 < alpha < 2**63:
        raise UserError(f"lora_alpha in {CONFIG} must be a positive number, not {alpha!r:.60}.")
    stabilised = config.get("use_rslora") or False
    if not isinstance(stabilised, bool):
        raise UserError(f"use_rslora in {CONFIG} must be true or false, not {stabilised!r:.60}.")
    if stabilised:
        return rank, alpha * math.sqrt(rank)
    return rank, float(alpha)


def _require_unchanged(
    name: str, tensor: np.ndarray, base_model: str, arch: ModelDescription, revision: str | None
) -> None:
    original = EMBEDDING if arch.tied_embeddings else FROZEN_COPIES[name]
    base = map_weights(fetch_model(base_model, revision=revision), {original: (arch.vocab_size, arch.hidden_size)})[
        original
    ]
    if not np.array_equal(base.astype(tensor.dtype, copy=False), tensor):
        raise UserError(f"The adapter's {name} differs from that of {base_model}; only LoRA matrices may.")


def _require_fit(tensors: dict[str, np.ndarray], shapes: dict[str, Shape], base_model: str) -> None:
    for name, tensor in tensors.items():
        if name not in shapes:
            raise UserError(f"The adapter's tensor {name:.200} is no LoRA matrix of a linear layer of {base_model}.")
        if tensor.shape != shapes[name]:
            raise UserError(f"{name} has the shape {tensor.shape}, but r and {base_model} imply {shapes[name]}.")
        if not np.isfinite(tensor).all():
            raise UserError(f"{name} holds NaN or infinity.")
        for partner in (name.replace("lora_A", "lora_B"), name.replace("lora_B", "lora_A")):
            if partner not in tensors:
                raise UserError(f"The adapter lacks {partner}.")


def _require_targeted(modules: list[str], targets: object) -> None:
    """PEFT would ignore the tensors of other modules. A regular expression is not run: it could take for ever."""
    if isinstance(targets, list):
        endings = tuple(f".{target}".replace("unembed_tokens", "lm_head") for target in targets)
        stray = [module for module in modules if not f".{module}".endswith(endings)]
        if stray:
            raise UserError(f"The adapter has tensors for {stray[0]}, which target_modules in {CONFIG} leaves out.")
