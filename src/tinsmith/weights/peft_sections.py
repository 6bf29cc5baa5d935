"""Adapters on a delta net's `in_proj_qkv`, which is one module in transformers and three sections in Tinsmith.

The hosted service has an adapter on each section, as Tinsmith does. PEFT and vLLM know only the whole module.
"""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.families.tensors import TensorSpec, lora_names
from tinsmith.weights.parameters import AdaptedModule, with_rank

WHOLE = "in_proj_qkv"
SECTIONS = ("in_proj_q", "in_proj_k", "in_proj_v")
SECTION_NAME = re.compile(r"base_model\.model\.(.+)\.in_proj_[qkv]\.lora_[AB]\.weight")
Matrices = dict[str, np.ndarray]


def join_sections(tensors: Mapping[str, np.ndarray]) -> Matrices:
    """Replace each delta net's three adapters, which have one scale, by one with the same function at that scale.

    Its A is theirs stacked, and its B has theirs on the diagonal. So its rank is three times as large.
    """
    joined = dict(tensors)
    for net in _nets_with_sections(tensors):
        names = [lora_names(f"{net}.{section}") for section in SECTIONS]
        rank = max(len(tensors[a_name]) for a_name, _ in names)
        a_blocks = []
        b_blocks = []
        for index, (a_name, b_name) in enumerate(names):
            a_blocks.append(with_rank(a_name, joined.pop(a_name), rank))
            margins = (index * rank, (len(names) - 1 - index) * rank)
            b_blocks.append(np.pad(with_rank(b_name, joined.pop(b_name), rank), [(0, 0), margins]))
        a_name, b_name = lora_names(f"{net}.{WHOLE}")
        joined[a_name] = np.concatenate(a_blocks)
        joined[b_name] = np.concatenate(b_blocks)
    return joined


def cut_into_sections(
    modules: Sequence[AdaptedModule], tensors: Mapping[str, np.ndarray], arch: ModelDescription, default_rank: int
) -> tuple[list[AdaptedModule], Matrices]:
    """The way back. Of an adapter that `join_sections` did not make, each section gets a copy of the whole A."""
    for net in _nets_with_sections(tensors):
        has_all = all(lora_names(f"{net}.{section}")[0] in tensors for section in SECTIONS)
        if not has_all or lora_names(f"{net}.{WHOLE}")[0] in tensors:
            raise UserError(f"On {net:.200}, an adapter must have either {WHOLE} or all of {', '.join(SECTIONS)}.")
    cut_modules = []
    cut_tensors = dict(tensors)
    for module in modules:
        sections = arch.sections.get(f"{module.name}.weight")
        if sections is None or not module.name.endswith(WHOLE):
            cut_modules.append(module)
            continue
        a, b = _take_matrices(cut_tensors, module, sections)
        for section, (own_a, own_b) in zip(sections, _cut(a, b, sections, default_rank), strict=True):
            rank = len(own_a)
            cut_modules.append(AdaptedModule(section.module, rank, module.alpha / (module.rank // rank)))
            a_name, b_name = lora_names(section.module)
            cut_tensors[a_name] = own_a
            cut_tensors[b_name] = own_b
    return cut_modules, cut_tensors


def _nets_with_sections(tensors: Mapping[str, np.ndarray]) -> list[str]:
    """Such as `model.layers.0.linear_attn`."""
    matches = (SECTION_NAME.fullmatch(name) for name in tensors)
    return list(dict.fromkeys(match[1] for match in matches if match))


def _take_matrices(tensors: Matrices, module: AdaptedModule, sections: Sequence[TensorSpec]) -> list[np.ndarray]:
    outputs = sum(section.shape[0] for section in sections)
    inputs = sections[0].shape[1]
    matrices = []
    for name, shape in zip(lora_names(module.name), [(module.rank, inputs), (outputs, module.rank)], strict=True):
        if name not in tensors:
            raise UserError(f"The adapter lacks {name}.")
        if tensors[name].shape != shape:
            raise UserError(f"{name} has the shape {tensors[name].shape}, but its config and the model imply {shape}.")
        matrices.append(tensors.pop(name))
    return matrices


def _cut(
    a: np.ndarray, b: np.ndarray, sections: Sequence[TensorSpec], default_rank: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each section's A and B."""
    count = len(sections)
    bands = np.split(b, np.cumsum([section.shape[0] for section in sections])[:-1])
    # An untrained B of zeros has every pattern, so there only the rank tells.
    may_be_joined = len(a) % count == 0 and (b.any() or len(a) == count * default_rank)
    if may_be_joined:
        diagonal = [np.hsplit(band, count)[index] for index, band in enumerate(bands)]
        if sum(map(np.count_nonzero, diagonal)) == np.count_nonzero(b):
            return list(zip(np.split(a, count), diagonal, strict=True))
    return [(a, band) for band in bands]
