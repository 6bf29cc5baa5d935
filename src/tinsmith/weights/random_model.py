"""A base model of random weights, made from a config alone, for benchmarks and capacity planning.

Its folder has the real model's config and tokenizer, and a marker in place of the weights. Every process that reads it
gets the same values, so trainer, sampler and a restarted worker agree.
"""

import contextlib
import json
import os
import uuid
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import xxhash
from numpy.lib.stride_tricks import as_strided

from tinsmith.families import read_description
from tinsmith.families.config import decoder_config, read_json
from tinsmith.families.description import ModelDescription
from tinsmith.families.tensors import TensorSpec

MARKER = "random-weights-1"
"""An empty file. Its number is the version of the values, which a checkpoint's fingerprint depends on."""
DEVIATION = 0.02
ROW_STEP = 37
"""Each row of a matrix starts this many numbers after the one before, in one stream of random numbers."""
START_RANGE = 1 << 20
TINY_VOCABULARY = 1031
TINY = {
    "vocab_size": TINY_VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "initializer_range": 0.05,  # Large enough for every block to change the logprobs.
    "eos_token_id": 0,
    "architectures": None,
}
TINY_EXPERTS = {
    "num_experts": 32,
    "num_local_experts": 32,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
"""The most that a narrow mixture of experts keeps of each of these settings."""


def is_random(folder: Path) -> bool:
    return (folder / MARKER).exists()


def random_model(source: Path, patterns: list[str]) -> Path:
    """The folder of a random model like `source`, with links to those of its files that match the `patterns`."""
    folder = _new_folder(source, "whole")
    for pattern in patterns:
        for path in source.glob(pattern):
            with contextlib.suppress(FileExistsError):  # From an earlier start, or from another rank.
                (folder / path.name).symlink_to(path)
    return folder


def tiny_random_model(source: Path, layers: int) -> Path:
    """The folder of a narrow one, without a tokenizer. It keeps the heads, which decide its kernels and layouts."""
    config = decoder_config(read_json(source / "config.json"))
    config |= TINY | {"num_hidden_layers": layers, "head_dim": read_description(source).attentions[0].head_dim}
    config |= {key: min(config[key], most) for key, most in TINY_EXPERTS.items() if config.get(key)}
    if config.get("layer_types"):
        config["layer_types"] = config["layer_types"][:layers]
    folder = _new_folder(source, f"tiny-{layers}")
    draft = folder / f"config-{uuid.uuid4()}"  # Another rank may be reading the file.
    draft.write_text(json.dumps(config))
    draft.replace(folder / "config.json")
    return folder


def _new_folder(source: Path, size: str) -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    # The last part keeps its name, which for a hub model is the commit.
    folder = caches / "tinsmith" / "random-weights" / f"{xxhash.xxh3_64_hexdigest(bytes(source))}-{size}" / source.name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MARKER).touch()
    return folder


def random_tensors(folder: Path) -> dict[str, np.ndarray]:
    """Every tensor of the table. A matrix is a view whose rows overlap, so the largest model takes a few megabytes."""
    arch = read_description(folder)
    deviation = decoder_config(read_json(folder / "config.json")).get("initializer_range", DEVIATION)
    longest = max(_steps(tensor)[0] * tensor.shape[0] + tensor.shape[-1] for tensor in arch.tensors.values())
    numbers = np.random.default_rng(0).standard_normal(START_RANGE + longest, np.float32)
    stream = (numbers * deviation).astype(ml_dtypes.bfloat16)
    tensors = {}
    for name, tensor in arch.tensors.items():
        if len(tensor.shape) == 1 and not name.endswith(".sinks"):
            tensors[name] = np.full(tensor.shape, _neutral_value(arch, tensor), stream.dtype)
        else:
            start = zlib.crc32(name.encode()) % START_RANGE
            strides = [step * stream.itemsize for step in _steps(tensor)]
            tensors[name] = as_strided(stream[start:], tensor.shape, strides)
    return tensors


def _steps(tensor: TensorSpec) -> list[int]:
    """How far the stream advances along each axis. An expert's rows go on where those of the one before end."""
    if tensor.by_expert and len(tensor.shape) == 3:
        return [ROW_STEP * tensor.shape[1], ROW_STEP, 1]
    return [ROW_STEP] + [1] * (len(tensor.shape) - 1)


def _neutral_value(arch: ModelDescription, vector: TensorSpec) -> float:
    """The weight with which a norm scales by 1, and 0 for a bias or a rate."""
    if not vector.name.endswith(".weight"):
        return 0.0
    plain_norms = {f"{norm.module}.weight" for delta_net in arch.delta_nets for norm in delta_net.norms}
    if vector.local_name in plain_norms:
        return 1.0
    return 1.0 - arch.norm_offset
