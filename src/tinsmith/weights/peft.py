"""Adapters in PEFT's folder format: out of a checkpoint, and into one."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from tinsmith.errors import UserError
from tinsmith.families.config import read_json
from tinsmith.families.description import ModelDescription
from tinsmith.families.tensors import EMBEDDING, UNEMBEDDING, VALUE_HEAD, Shape, lora_names
from tinsmith.weights.base_model import (
    fetch_model,
    map_safetensors,
    map_weights,
    nested_name,
    read_metadata,
    require_known_dtypes,
    table_name,
)
from tinsmith.weights.checkpoint import Manifest, map_part, new_folder, read_manifest, write_checkpoint
from tinsmith.weights.identity import BaseIdentity
from tinsmith.weights.parameters import AdaptedModule, ModelSpec, Part, adapted_weights, at_one_scale, trainable_shapes
from tinsmith.weights.peft_config import (
    CONFIG,
    read_modules,
    read_rank,
    read_target_parameters,
    require_plain_lora,
    require_targeted,
)
from tinsmith.weights.peft_experts import (
    HOSTED_NAMES,
    LORA_NAME,
    fuse_experts,
    name_parameters,
    stack_adapters,
    unshared_shapes,
)
from tinsmith.weights.peft_sections import cut_into_sections, join_sections
from tinsmith.weights.shards import write_safetensors

TENSORS = "adapter_model.safetensors"
ADAPTER_FILES = (CONFIG, TENSORS)
BASE_IDENTITY = "tinsmith_base_identity"
"""A key of the metadata of `TENSORS`. In `CONFIG`, PEFT would warn of it."""
PREFIX = "base_model.model."
OTHER_NAMES = {
    "model.unembed_tokens": "lm_head",
    ".attn.": ".self_attn.",
    **HOSTED_NAMES,
    ".weight.lora_": ".lora_",
    PREFIX + VALUE_HEAD: VALUE_HEAD,
}
"""Parts of names as the hosted service or PEFT has them, and as Tinsmith does."""
FROZEN_COPIES = {
    f"{PREFIX}lm_head.base_layer.weight": UNEMBEDDING,
    PREFIX + UNEMBEDDING: UNEMBEDDING,
    PREFIX + EMBEDDING: EMBEDDING,
}
"""PEFT saves the first beside an adapter on the output layer, and the others under `save_embedding_layers`."""
CLASSIFIERS_WITH_TOWER = ("qwen3_5",)
"""The families whose classifier in transformers has the decoder beside a tower. Their causal LM has no tower."""
PICKLED_TENSORS = "adapter_model.bin"
CONVERSION = (
    'python -c "import torch, safetensors.torch as s; '
    f"s.save_file(torch.load('{PICKLED_TENSORS}', 'cpu'), '{TENSORS}')\""
)


@dataclass(frozen=True)
class PeftAdapter:
    """An adapter as it was read from a PEFT folder."""

    spec: ModelSpec
    tensors: dict[str, np.ndarray]
    """The spec's `trainable_shapes`, but for a matrix that the experts do not share: that is a stack too."""


def export_adapter(checkpoint: Path, folder: Path) -> None:
    """Write a LoRA checkpoint's weights into a new folder, as `ADAPTER_FILES`."""
    manifest = read_manifest(checkpoint)
    spec = manifest.spec
    tensors = map_part(checkpoint, "weights")
    if not spec.is_lora:
        raise UserError("The checkpoint holds a whole model and no adapter; `tinsmith merge` exports it.")
    tensors = join_sections(dict(at_one_scale(spec, tensors.items())))
    tensors, fused_ranks = fuse_experts(tensors, manifest.architecture["family"])
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if spec.head == "value" else "CAUSAL_LM",
        "base_model_name_or_path": manifest.base_model,
        "lora_dropout": 0.0,
        "bias": "none",
        "modules_to_save": ["score"] if spec.head == "value" else None,
        **_describe_modules(spec, tensors, fused_ranks),
    }
    metadata = {}
    identity = manifest.base_identity
    if identity:
        config["revision"] = identity.commit
        metadata[BASE_IDENTITY] = json.dumps(identity.to_json())
    named = {name.removeprefix(PREFIX): tensor for name, tensor in tensors.items()}
    if spec.head == "value" and manifest.architecture["family"] in CLASSIFIERS_WITH_TOWER:
        named = {nested_name(name): tensor for name, tensor in named.items()}
    named = {PREFIX + name: tensor for name, tensor in named.items()}
    with new_folder(folder):
        (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        write_safetensors(folder / TENSORS, named, metadata)


def _describe_modules(
    spec: ModelSpec, tensors: Mapping[str, np.ndarray], fused_ranks: Mapping[str, int]
) -> dict[str, Any]:
    """The keys of the config that say which modules are adapted, and how.

    Every module gets the same scale, since vLLM and the cookbook know nothing of `alpha_pattern`.
    """
    ranks = {}
    for module in _modules(tensors):
        # The shortest end of the name that PEFT takes for exactly the adapted modules.
        ending = module.removeprefix("model.") if spec.modules else module.rpartition(".")[2]
        if ".experts" not in module:
            ranks[ending] = len(tensors[lora_names(module)[0]])
    config = {"r": spec.rank, "lora_alpha": _as_written(spec.alpha), "target_modules": sorted(ranks)}
    if fused_ranks:
        start = "model." if spec.modules else ".mlp."
        on_parameters = {parameter.partition(start)[2]: rank for parameter, rank in fused_ranks.items()}
        config["target_parameters"] = sorted(on_parameters)
        ranks |= on_parameters
    other_ranks = {ending: rank for ending, rank in ranks.items() if rank != spec.rank}
    if other_ranks:
        config["rank_pattern"] = other_ranks
        config["alpha_pattern"] = {
            ending: _as_written(spec.alpha * rank / spec.rank) for ending, rank in other_ranks.items()
        }
    return config


def _as_written(alpha: float) -> float:
    """Some readers take only an integer."""
    return int(alpha) if alpha == int(alpha) else alpha


def recorded_base(adapter: Path) -> BaseIdentity | None:
    """What an adapter was trained on, if Tinsmith exported it."""
    text = read_metadata(_tensor_file(adapter)).get(BASE_IDENTITY)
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
    for weight in adapted_weights(arch, found.spec):
        if weight.lora_group is None:
            raise UserError(
                f"The adapter is on {weight.module}, on which Tinsmith runs no adapter. "
                "`tinsmith merge` makes a model of it, which can be served and trained on."
            )
    unshared = [name.removeprefix(PREFIX) for name in unshared_shapes(arch, found.spec, found.tensors)]
    if unshared:
        raise UserError(
            f"Each expert has its own {unshared[0]}, and Tinsmith runs only adapters whose experts share that "
            "matrix. `tinsmith merge` makes a model of it, which can be served and trained on."
        )
    part: Part = "weights"
    entries = ((part, name, tensor.astype(np.float32)) for name, tensor in found.tensors.items())
    return write_checkpoint(folder, base_model, arch, found.spec, 0, entries)


def read_adapter(adapter: Path, base_model: str, arch: ModelDescription, revision: str | None = None) -> PeftAdapter:
    """Refuses by name whatever is not plain LoRA on this base model."""
    config = read_json(adapter / CONFIG)
    require_plain_lora(config)
    stored = name_parameters(map_adapter(adapter), read_target_parameters(config))
    stored_modules = read_modules(config, _modules(stored))
    tensors = _under_own_names(stored)
    for name in FROZEN_COPIES.keys() & tensors.keys():
        _require_unchanged(name, tensors.pop(name), base_model, arch, revision)
    modules = [module._replace(name=_own_name(module.name).removesuffix(".weight")) for module in stored_modules]
    modules, tensors = cut_into_sections(modules, tensors, arch, read_rank(config))
    modules, tensors = stack_adapters(modules, tensors, arch, read_rank(config))
    spec = _spec_of(modules, VALUE_HEAD in tensors, arch, base_model)
    _require_fit(tensors, trainable_shapes(arch, spec) | unshared_shapes(arch, spec, tensors), base_model)
    require_targeted(config, _modules(stored))
    return PeftAdapter(spec, tensors)


def map_adapter(adapter: Path) -> dict[str, np.ndarray]:
    """The tensors of an adapter's folder, under the names that they have there."""
    path = _tensor_file(adapter)
    require_known_dtypes(path)
    tensors = map_safetensors(path)
    if not _modules(tensors):
        raise UserError(f"{TENSORS} holds no LoRA matrices.")
    return tensors


def _tensor_file(adapter: Path) -> Path:
    if (adapter / PICKLED_TENSORS).exists() and not (adapter / TENSORS).exists():
        raise UserError(
            f"The adapter's weights are in {PICKLED_TENSORS}, a pickle, and Tinsmith reads only safetensors. "
            f"To convert them, run this in its folder: {CONVERSION}"
        )
    return adapter / TENSORS


def _modules(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(match[1] for name in names if (match := LORA_NAME.fullmatch(name))))


def _own_name(name: str) -> str:
    """Of a tensor or a module."""
    if name.startswith(PREFIX):
        name = PREFIX + table_name(name.removeprefix(PREFIX))
    name = table_name(name)
    for other, own in OTHER_NAMES.items():
        name = name.replace(other, own)
    return name


def _under_own_names(stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    tensors = {}
    for name, tensor in stored.items():
        if _own_name(name) in tensors:
            raise UserError(f"The adapter has {_own_name(name):.200} twice, under two names.")
        tensors[_own_name(name)] = tensor
    return tensors


def _spec_of(
    modules: Sequence[AdaptedModule], has_value_head: bool, arch: ModelDescription, base_model: str
) -> ModelSpec:
    """It lists the modules only if the SDK's settings cannot describe them."""
    in_layers = [tensor for tensor in arch.tensors.values() if tensor.layer is not None]
    linears = [tensor for tensor in in_layers if len(tensor.shape) == (3 if tensor.by_expert else 2)]
    groups = {tensor.module: tensor.lora_group for tensor in (*linears, arch.tensors[UNEMBEDDING])}
    if has_value_head:
        del groups[arch.tensors[UNEMBEDDING].module]
    by_name = {module.name: module for module in modules}
    for name in by_name:
        if name not in groups:
            raise UserError(f"The adapter is on {name:.200}, which is no linear layer of the decoder of {base_model}.")
    in_order = tuple(by_name[name] for name in groups if name in by_name)
    widest = max(in_order, key=lambda module: module.rank)
    adapted_groups = {groups[name] for name in by_name}
    spec = ModelSpec(
        widest.rank,
        train_attn="attn" in adapted_groups,
        train_mlp="mlp" in adapted_groups,
        train_unembed="unembed" in adapted_groups,
        head="value" if has_value_head else "logits",
        alpha=widest.alpha,
    )
    whole_groups = tuple(widest._replace(name=name) for name, group in groups.items() if group in adapted_groups)
    if in_order == whole_groups and None not in adapted_groups:
        return spec
    return replace(spec, modules=in_order)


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
            raise UserError(f"{name} has the shape {tensor.shape}, but {CONFIG} and {base_model} imply {shapes[name]}.")
        if not np.isfinite(tensor).all():
            raise UserError(f"{name} holds NaN or infinity.")
        for partner in (name.replace("lora_A", "lora_B"), name.replace("lora_B", "lora_A")):
            if partner not in tensors:
                raise UserError(f"The adapter lacks {partner}.")
