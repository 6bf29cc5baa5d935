"""Adapters on a delta net's `in_proj_qkv`, which is one module in transformers and three sections in Tinsmith.

The hosted service has an adapter on each section, as Tinsmith does. PEFT and vLLM know only the whole module.
"""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.families.tensors import lora_names
from tinsmith.weights.parameters import AdaptedModule, with_rank

WHOLE = "in_proj_qkv"
SECTIONS = ("in_proj_q", "in_proj_k", "in_proj_v")
SECTION_NAME = re.compile(r"base_model\.model\.(.+)\.in_proj_[qkv]\.lora_[AB]\.weight")
A_NAME = ".lora_A.weight"
Matrices = dict[str, np.ndarray]


def join_sections(tensors: Mapping[str, np.ndarray]) -> Matrices:
    """Replace each delta net's three adapters, which have one scale, by one with the same function at that scale.

    Its A is theirs stacked, and its B has theirs on the diagonal. So its rank is three times as large.
    """
    joined = dict(tensors)
    for net in _nets_with_sections(tensors):
        names = [lora_names(f"{net}.{section}") for section in SECTIONS]
        a, bands = join_blocks([(joined.pop(a_name), joined.pop(b_name)) for a_name, b_name in names])
        a_name, b_name = lora_names(f"{net}.{WHOLE}")
        joined[a_name] = a
        joined[b_name] = np.concatenate(bands)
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
        heights = [section.shape[0] for section in sections]
        a, b = take_matrices(cut_tensors, module, sum(heights), sections[0].shape[1])
        bands = np.split(b, np.cumsum(heights)[:-1])
        for section, (own_a, own_b) in zip(sections, cut_blocks(a, bands, default_rank), strict=True):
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


def take_matrices(tensors: Matrices, module: AdaptedModule, outputs: int, inputs: int) -> list[np.ndarray]:
    """Remove a module's A and B from `tensors`."""
    matrices = []
    for name, shape in zip(lora_names(module.name), [(module.rank, inputs), (outputs, module.rank)], strict=True):
        if name not in tensors:
            raise UserError(f"The adapter lacks {name}.")
        if tensors[name].shape != shape:
            raise UserError(f"{name} has the shape {tensors[name].shape}, but its config and the model imply {shape}.")
        matrices.append(tensors.pop(name))
    return matrices


def join_blocks(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, list[np.ndarray]]:
    """One adapter for several on the same input: their As stacked, and each one's rows of a block-diagonal B."""
    rank = max(a.shape[-2] for a, _ in pairs)
    a_blocks = [with_rank(A_NAME, a, rank) for a, _ in pairs]
    bands = []
    for index, (_, b) in enumerate(pairs):
        band = np.zeros((*b.shape[:-1], len(pairs) * rank), b.dtype)
        band[..., index * rank : index * rank + b.shape[-1]] = b
        bands.append(band)
    return np.concatenate(a_blocks, axis=-2), bands


def cut_blocks(a: np.ndarray, bands: Sequence[np.ndarray], default_rank: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The A and B for each band of B's rows. Unless `join_blocks` made the adapter, each gets the whole A."""
    count = len(bands)
    rank = a.shape[-2]
    filled = sum(map(np.count_nonzero, bands))
    # An untrained B of zeros has every pattern, so there only the rank tells.
    may_be_joined = rank % count == 0 and (filled or rank == count * default_rank)
    if may_be_joined:
        diagonal = [np.split(band, count, axis=-1)[index] for index, band in enumerate(bands)]
        if sum(map(np.count_nonzero, diagonal)) == filled:
            return list(zip(np.split(a, count, axis=-2), diagonal, strict=True))
    return [(a, band) for band in bands]
