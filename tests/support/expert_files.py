"""A tiny mixture of experts, with its experts in either form of file. Only transformers' own names are used."""

import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import tiny_model

FORMS = [
    ("qwen3-moe", "separate"),
    ("qwen3-moe-mixed", "fused"),
    ("qwen3.5-moe", "separate"),
    ("qwen3.5-moe", "fused"),
    ("gpt-oss", "fused"),
]


def file_tensors(folder):
    return {name: tensor for file in folder.glob("model*.safetensors") for name, tensor in load_file(file).items()}


def in_form(variant, form, folder):
    """A copy of the variant in `folder`, with one file of weights."""
    source = tiny_model(variant)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    tensors = file_tensors(source)
    if form == "fused":
        fuse_experts(tensors)
    else:
        separate_experts(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def fuse_experts(tensors):
    for module in _experts_modules(tensors):
        if f"{module}.down_proj" not in tensors:
            _fuse(tensors, module)


def separate_experts(tensors):
    for module in _experts_modules(tensors):
        if f"{module}.down_proj" in tensors:
            _separate(tensors, module)


def _experts_modules(tensors):
    return {name.partition(".experts.")[0] + ".experts" for name in tensors if ".experts." in name}


def _fuse(tensors, module):
    count = sum(name.startswith(module) for name in tensors) // 3
    gate, up, down = (
        torch.stack([tensors.pop(f"{module}.{number}.{kind}_proj.weight") for number in range(count)])
        for kind in ("gate", "up", "down")
    )
    tensors[f"{module}.gate_up_proj"] = torch.cat([gate, up], dim=1)
    tensors[f"{module}.down_proj"] = down


def _separate(tensors, module):
    gate, up = tensors.pop(f"{module}.gate_up_proj").chunk(2, dim=1)
    for kind, stack in dict(gate=gate, up=up, down=tensors.pop(f"{module}.down_proj")).items():
        for number, matrix in enumerate(stack):
            tensors[f"{module}.{number}.{kind}_proj.weight"] = matrix.clone()
