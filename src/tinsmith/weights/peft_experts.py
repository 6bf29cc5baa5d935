"""Adapters on experts, between Tinsmith's layout and those of PEFT and the hosted service.

- Tinsmith has an adapter each on the stacks `gate_proj`, `up_proj` and `down_proj`. The experts share the matrix that
  touches the model's width, which is 2-D. The other is a stack.
- The hosted service has the same, named `w1`, `w3` and `w2`, with the shared matrix as a stack of one.
- PEFT adapts the fused parameters `gate_up_proj` and `down_proj`, and shares nothing.
  Its A is [experts * rank, inputs], expert after expert, and its B is [outputs, rank * experts], rank after rank.
- Before transformers 5, PEFT had a module for each expert, such as `experts.7.up_proj`. The cookbook writes those too.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.families.tensors import Shape, TensorSpec, lora_names, lora_tensors
from tinsmith.weights.experts import ExpertStack, gate_up_rows
from tinsmith.weights.parameters import AdaptedModule, ModelSpec, adapted_weights
from tinsmith.weights.peft_config import is_listed
from tinsmith.weights.peft_sections import cut_blocks, join_blocks, take_matrices
from tinsmith.weights.shards import Deferred

GATE, UP, DOWN = "gate_proj", "up_proj", "down_proj"
GATE_UP = "gate_up_proj"
PARAMETERS = ("weight", GATE_UP, DOWN)
"""Those of a router and of the experts that an adapter may be on, in the order in which PEFT wraps them."""
INNER = ".base_layer"
"""PEFT's wrapper for a second parameter of a module holds the first one's under this name."""
HOSTED_NAMES = {".experts.w1": f".experts.{GATE}", ".experts.w3": f".experts.{UP}", ".experts.w2": f".experts.{DOWN}"}
LORA_NAME = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
Matrices = dict[str, Any]


def fuse_experts(tensors: Mapping[str, np.ndarray], family: str) -> tuple[Matrices, dict[str, int]]:
    """The tensors, which have one scale, in PEFT's layout, and the rank on each fused parameter.

    Gate and up become one adapter of twice the rank. A copy of the shared matrices for every expert makes the adapter
    about four times as large, so each fused matrix is made only when it is written.
    """
    fused: Matrices = dict(tensors)
    ranks = {}
    for experts in _experts_modules(tensors):
        wrapper = experts
        for parameter, projections in ((DOWN, [DOWN]), (GATE_UP, [GATE, UP])):
            names = [lora_names(f"{experts}.{projection}") for projection in projections]
            pairs = [(fused.pop(a_name), fused.pop(b_name)) for a_name, b_name in names if a_name in tensors]
            if not pairs:
                continue
            a, b = pairs[0]
            count = len(a if parameter == DOWN else b)
            rank = len(pairs) * max(own_a.shape[-2] for own_a, _ in pairs)
            a_name, b_name = lora_names(wrapper)
            fused[a_name] = Deferred((count * rank, a.shape[-1]), partial(_fused_a, pairs, count))
            fused[b_name] = Deferred((len(pairs) * b.shape[-2], rank * count), partial(_fused_b, pairs, count, family))
            ranks[f"{experts}.{parameter}"] = rank
            wrapper += INNER
    return fused, ranks


def _experts_modules(names: Iterable[str]) -> list[str]:
    """Such as `model.layers.0.mlp.experts`."""
    modules = (match[1].rpartition(".")[0] for name in names if (match := LORA_NAME.fullmatch(name)))
    return list(dict.fromkeys(module for module in modules if module.endswith(".experts")))


def _fused_a(pairs: Sequence[tuple[np.ndarray, np.ndarray]], count: int) -> np.ndarray:
    a, _ = join_blocks(pairs)
    return np.broadcast_to(a, (count, *a.shape[-2:])).reshape(-1, a.shape[-1])


def _fused_b(pairs: Sequence[tuple[np.ndarray, np.ndarray]], count: int, family: str) -> np.ndarray:
    _, bands = join_blocks(pairs)
    outputs, rank = bands[0].shape[-2:]
    fused = np.empty((len(bands) * outputs, rank, count), np.float32)
    by_expert = fused.transpose(2, 0, 1)
    places = gate_up_rows(family, outputs) if len(bands) == 2 else [slice(None)]
    for rows, band in zip(places, bands, strict=True):
        by_expert[:, rows] = band
    return fused.reshape(len(fused), -1)


def count_fused_weights(arch: ModelDescription, spec: ModelSpec) -> int:
    """At most how many numbers an adapter's experts take in PEFT's layout."""
    stacks = [weight.shape for weight in adapted_weights(arch, spec) if weight.by_expert]
    return sum(count * spec.rank * (inputs + 2 * outputs) for count, outputs, inputs in stacks)


def name_parameters(tensors: Mapping[str, np.ndarray], targets: Sequence[str]) -> Matrices:
    """Name the matrices on `target_parameters` after their parameter. PEFT says only how deeply each is wrapped."""
    named = {}
    for name, tensor in tensors.items():
        match = LORA_NAME.fullmatch(name)
        if match:
            module = match[1].replace(INNER, "")
            candidates = PARAMETERS[1:] if module.endswith(".experts") else PARAMETERS[:1]
            outermost_first = [each for each in reversed(candidates) if is_listed(f"{module}.{each}", targets)]
            depth = match[1].count(INNER)
            if depth < len(outermost_first):
                name = name.replace(match[1], f"{module}.{outermost_first[depth]}")
        if name in named:
            raise UserError(f"The adapter has {name:.200} twice, under two names.")
        named[name] = tensor
    return named


def stack_adapters(
    modules: Sequence[AdaptedModule], tensors: Mapping[str, np.ndarray], arch: ModelDescription, default_rank: int
) -> tuple[list[AdaptedModule], Matrices]:
    """The way back, from any of the layouts. A matrix that the experts ought to share, and do not, stays a stack."""
    by_name = {module.name: module for module in modules}
    matrices: Matrices = dict(tensors)
    weights = [weight for weight in arch.tensors.values() if weight.by_expert and weight.lora_group]
    for weight in weights:
        experts, _, projection = weight.module.rpartition(".")
        if f"{experts}.0.{projection}" in by_name:
            _stack_separate(weight, by_name, matrices)
        if projection == GATE and f"{experts}.{GATE_UP}" in by_name:
            _cut_gate_up(weight, by_name, matrices, arch.family, default_rank)
        if projection == DOWN and weight.module in by_name and _is_flat(weight.module, matrices):
            down = by_name.pop(weight.module)
            _put(down, *_take_fused(down, matrices, weight.shape), by_name, matrices)
        if weight.module in by_name:
            _share(weight, by_name[weight.module].rank, matrices)
    for experts in _experts_modules(matrices):
        if (f"{experts}.{GATE}" in by_name) != (f"{experts}.{UP}" in by_name):
            raise UserError(f"On {experts:.200}, an adapter must have both {GATE} and {UP}, or neither.")
    return list(by_name.values()), matrices


def _is_flat(module: str, matrices: Matrices) -> bool:
    return all(name in matrices and matrices[name].ndim == 2 for name in lora_names(module))


def _take_fused(module: AdaptedModule, matrices: Matrices, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """PEFT's A and B on a parameter of this shape, as views that are stacks."""
    count, outputs, inputs = shape
    a, b = take_matrices(matrices, module._replace(rank=count * module.rank), outputs, inputs)
    return a.reshape(count, module.rank, inputs), b.reshape(outputs, module.rank, count).transpose(2, 0, 1)


def _cut_gate_up(
    gate: TensorSpec, modules: dict[str, AdaptedModule], matrices: Matrices, family: str, default_rank: int
) -> None:
    experts = gate.module.rpartition(".")[0]
    count, outputs, inputs = gate.shape
    fused = modules.pop(f"{experts}.{GATE_UP}")
    a, b = _take_fused(fused, matrices, (count, 2 * outputs, inputs))
    bands = [b[:, rows] for rows in gate_up_rows(family, outputs)]
    for projection, (own_a, own_b) in zip((GATE, UP), cut_blocks(a, bands, default_rank), strict=True):
        rank = own_a.shape[-2]
        module = AdaptedModule(f"{experts}.{projection}", rank, fused.alpha / (fused.rank // rank))
        _put(module, own_a, own_b, modules, matrices)


def _stack_separate(weight: TensorSpec, modules: dict[str, AdaptedModule], matrices: Matrices) -> None:
    experts, _, projection = weight.module.rpartition(".")
    count, outputs, inputs = weight.shape
    first = modules[f"{experts}.0.{projection}"]
    pairs = []
    for number in range(count):
        expected = first._replace(name=f"{experts}.{number}.{projection}")
        if modules.pop(expected.name, None) != expected:
            raise UserError(f"The adapter must be on {expected.name} too, with the rank and alpha of {first.name}.")
        pairs.append(take_matrices(matrices, expected, outputs, inputs))
    a, b = (ExpertStack((count, *own[0].shape), own[0].dtype, own.__getitem__) for own in zip(*pairs, strict=True))
    _put(first._replace(name=weight.module), a, b, modules, matrices)


def _put(module: AdaptedModule, a: Any, b: Any, modules: dict[str, AdaptedModule], matrices: Matrices) -> None:
    if module.name in modules:
        raise UserError(f"The adapter is on {module.name} twice, in two layouts.")
    modules[module.name] = module
    matrices.update(zip(lora_names(module.name), (a, b), strict=True))


def _share(weight: TensorSpec, rank: int, matrices: Matrices) -> None:
    """Keep one copy of the matrix that the experts share, if all of its copies are the same."""
    shared = next(matrix for matrix in lora_tensors(weight, rank) if not matrix.by_expert)
    stack = matrices.get(shared.name)
    if stack is not None and stack.shape in ((1, *shared.shape), (weight.shape[0], *shared.shape)):
        first = stack[0]
        if (np.asarray(stack) == first).all():
            matrices[shared.name] = first


def unshared_shapes(arch: ModelDescription, spec: ModelSpec, tensors: Mapping[str, Any]) -> dict[str, Shape]:
    """The shapes of the matrices that Tinsmith's experts share, and of which this adapter's each have their own."""
    ranks = {module.name: module.rank for module in spec.modules}
    shapes = {}
    for weight in adapted_weights(arch, spec):
        for matrix in lora_tensors(weight, ranks.get(weight.module, spec.rank)):
            is_shared = weight.by_expert and not matrix.by_expert
            if is_shared and matrix.name in tensors and tensors[matrix.name].ndim == 3:
                shapes[matrix.name] = (weight.shape[0], *matrix.shape)
    return shapes
