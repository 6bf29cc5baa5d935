"""Turning a checkpoint or an adapter into a whole Hugging Face model, one tensor at a time, and comparing two such."""

import dataclasses
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.families.config import read_json
from tinsmith.families.description import ModelDescription
from tinsmith.families.tensors import EMBEDDING, UNEMBEDDING, lora_names
from tinsmith.weights import megatron, peft
from tinsmith.weights.base_model import (
    INDEX,
    SMALL_FILES,
    WEIGHT_FILES,
    fetch_model,
    is_folder,
    map_safetensors,
    map_weights,
    nested_name,
    require_known_dtypes,
    table_name,
)
from tinsmith.weights.checkpoint import MANIFEST, map_part, new_folder, read_manifest
from tinsmith.weights.experts import stored_expert_names
from tinsmith.weights.identity import BaseIdentity, identity_of, require_same_base
from tinsmith.weights.parameters import ModelSpec, base_tensors
from tinsmith.weights.published import has_tower, published_config, published_tensors
from tinsmith.weights.quantized import rounded
from tinsmith.weights.shards import Tensors, group_by_size, write_safetensors

SHARD_BYTES = 1 << 30
NOT_COPIED = ("config.json", INDEX, *megatron.JSON_FILES)
NOT_ROUNDED = "--unrounded is only for an adapter that was trained under --quantize."
TOLERANCE = 1e-6
"""Absolute and relative: enough for float32 sums in another order, and less than a step of training."""


def merge(
    source: Path,
    folder: Path,
    base_model: str | Path | None = None,
    dtype: str | None = None,
    revision: str | None = None,
    allow_other_base: bool = False,
    unrounded: bool = False,
) -> None:
    """Write a checkpoint or a PEFT adapter into a new folder.

    `base_model` and `revision` replace those that the source names. Other weights than an adapter was trained on are
    refused, unless `allow_other_base` is set.

    The result is never packed. An adapter that was trained under `--quantize` is added to the rounded weights that it
    was trained on, or with `unrounded` to those of the files.

    The default is float32, because bfloat16 would round away much of what an adapter has learnt. A converted
    Megatron checkpoint keeps its types.
    """
    if megatron.is_converted(source):
        if unrounded:
            raise UserError(NOT_ROUNDED)
        _restore_converted(source, folder, base_model or revision, dtype)
        return
    dtype = dtype or "float32"
    if (source / MANIFEST).exists():
        manifest = read_manifest(source)
        trained_on = manifest.base_identity
        if trained_on and trained_on.is_random:
            raise UserError("That was trained on --random-weights, so there is no real model to write.")
        name = str(base_model or _locate(manifest.base_model, trained_on))
        revision = revision or _recorded_commit(name, trained_on)
        base = fetch_model(name, weights=manifest.spec.is_lora, revision=revision)
        if has_tower(base):  # Even a whole checkpoint lacks that.
            base = fetch_model(name, revision=revision)
        arch = read_description(base)
        manifest.require(arch)
        spec = manifest.spec
        trained = map_part(source, "weights")
    elif (source / peft.CONFIG).exists():
        trained_on = peft.recorded_base(source)
        name, named_revision = _base_of_adapter(source, base_model, trained_on)
        revision = revision or named_revision
        base = fetch_model(name, revision=revision)
        arch = read_description(base)
        adapter = peft.read_adapter(source, str(base), arch)
        spec = adapter.spec
        trained = adapter.tensors
    elif (source / "config.json").exists():
        raise UserError("The source is a whole Hugging Face model already, and needs no merging.")
    else:
        raise UserError(f"{source} holds neither a checkpoint ({MANIFEST}) nor a PEFT adapter ({peft.CONFIG}).")

    quantize = trained_on.quantize if trained_on and spec.is_lora else None
    if spec.is_lora and trained_on and not allow_other_base:
        require_same_base("The adapter", trained_on, identity_of(name, base, quantize))
    if not unrounded:
        arch = arch.quantized(quantize)
    elif not quantize:
        raise UserError(NOT_ROUNDED)

    # An adapter on the output layer leaves the embedding alone, so the two can no longer be one tensor.
    tied = arch.tied_embeddings and lora_names("lm_head")[0] not in trained
    config = published_config(base, arch, spec.head, dtype, tied)
    decoder = _add_adapter(base, arch, tied, spec, trained) if spec.is_lora else trained.items()
    tensors = published_tensors(base, arch, decoder)
    write_model(folder, base, config, ((name, tensor.astype(dtype, copy=False)) for name, tensor in tensors))


def write_model(folder: Path, base: Path, config: Mapping[str, Any], tensors: Tensors) -> None:
    """Make a new Hugging Face folder, with the tokenizer and generation settings of `base`."""
    with new_folder(folder):
        files: dict[str, str] = {}
        size = 0
        for number, group in enumerate(group_by_size(tensors, SHARD_BYTES), 1):
            path = folder / f"model-{number:05}.safetensors"
            write_safetensors(path, group)
            files |= dict.fromkeys(group, path.name)
            size += sum(tensor.nbytes for tensor in group.values())
        if number == 1:
            path.rename(folder / "model.safetensors")
        else:
            (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": files}, indent=2))
        for pattern in SMALL_FILES:
            for path in base.glob(pattern):
                if path.name not in NOT_COPIED:
                    shutil.copyfile(path, folder / path.name)
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def differences(folder: Path, other: Path) -> list[str]:
    """A line for each tensor that only one of two Hugging Face models has, or in which they differ."""
    ours = _map_model(folder)
    theirs = _map_model(other)
    found = [f"{name} is only in {folder if name in ours else other}" for name in sorted(ours.keys() ^ theirs.keys())]
    for name in sorted(ours.keys() & theirs.keys()):
        left = ours[name].astype(np.float32, copy=False)
        right = theirs[name].astype(np.float32, copy=False)
        if left.shape != right.shape:
            found.append(f"{name} has the shapes {left.shape} and {right.shape}")
        elif not np.allclose(left, right, TOLERANCE, TOLERANCE):
            found.append(f"{name} differs by up to {np.abs(left - right).max():.3g}")
    return found


def _locate(name: str, trained_on: BaseIdentity | None) -> str:
    """A relative path meant a folder beside the server. If that has gone, it may have moved to the current one."""
    if trained_on and trained_on.name == name and trained_on.folder and is_folder(trained_on.folder):
        return trained_on.folder
    return name


def _recorded_commit(name: str, trained_on: BaseIdentity | None) -> str | None:
    if trained_on and trained_on.name == name and not is_folder(name):
        return trained_on.commit
    return None


def _base_of_adapter(
    adapter: Path, base_model: str | Path | None, trained_on: BaseIdentity | None
) -> tuple[str, str | None]:
    """The name of the base model, and the revision that the adapter's config gives for that one."""
    config = read_json(adapter / peft.CONFIG)
    named = config.get("base_model_name_or_path")
    if not base_model and not named:
        raise UserError(f"{adapter / peft.CONFIG} names no base model; give --base-model.")
    name = str(base_model or _locate(str(named), trained_on))
    if name == named and config.get("revision") and not is_folder(name):
        return name, str(config["revision"])
    return name, None


def _restore_converted(source: Path, folder: Path, base_model: str | Path | None, dtype: str | None) -> None:
    if base_model:
        raise UserError(f"{source} is a whole model, so it takes no --base-model or --revision.")
    config = read_json(source / "config.json") | ({"dtype": dtype} if dtype else {})
    stored = published_tensors(source, read_description(source), megatron.ConvertedWeights(source).items())
    tensors = ((name, tensor.astype(dtype or tensor.dtype, copy=False)) for name, tensor in stored)
    write_model(folder, source, config, tensors)


def _add_adapter(
    base: Path, arch: ModelDescription, tied: bool, spec: ModelSpec, adapter: Mapping[str, np.ndarray]
) -> Tensors:
    """Each tensor of the merged model: the frozen one plus its adapter's product, or a trained value head."""
    ratios = spec.relative_scales
    merged = base_tensors(dataclasses.replace(arch, tied_embeddings=tied), spec.head)
    sources = {name: name for name in merged if name not in adapter}
    if arch.tied_embeddings and UNEMBEDDING in sources:
        sources[UNEMBEDDING] = EMBEDDING
    frozen = map_weights(base, {source: merged[name].shape for name, source in sources.items()})
    for name, entry in merged.items():
        tensor = adapter[name] if name in adapter else frozen[sources[name]]
        if arch.rounded_to:
            tensor = rounded(arch, name, tensor)
        a_name, b_name = lora_names(entry.module)
        if name.endswith(".weight") and a_name in adapter:
            a, b = (np.ascontiguousarray(adapter[each], np.float32) for each in (a_name, b_name))
            update = (spec.scale * (b * ratios.get(b_name, 1.0))) @ a
            tensor = np.add(update, tensor, out=update)
        yield name, np.asarray(tensor)


def _map_model(folder: Path) -> dict[str, np.ndarray]:
    """A tied output layer counts as present, whether or not the files repeat it."""
    arch = read_description(folder)
    names = [*arch.tensors, *arch.sections, *stored_expert_names(arch)]
    tensors: dict[str, np.ndarray] = {}
    for path in folder.glob(WEIGHT_FILES):
        require_known_dtypes(path, {*names, *map(nested_name, names)})
        tensors |= {table_name(name): tensor for name, tensor in map_safetensors(path).items()}
    if arch.tied_embeddings and not arch.classifier and EMBEDDING in tensors:
        tensors.setdefault(UNEMBEDDING, tensors[EMBEDDING])
    return tensors
