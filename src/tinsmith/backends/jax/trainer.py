"""The trainer: every tenant's state, and the way of a pass through micro-batches."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, get_args

import jax
import numpy as np

from tinsmith import losses
from tinsmith.backends.jax import optimizer, passes
from tinsmith.backends.jax.adapters import AdapterSlots, add_gradients, rescale, stacked_ratios
from tinsmith.backends.jax.devices import out_of_memory, room_for
from tinsmith.backends.jax.layout import Layout, power_of_two
from tinsmith.backends.jax.packing import Batch, Limits, empty_rows, plan_rows, scored_cells, stack_rows
from tinsmith.backends.jax.stacking import Arrays
from tinsmith.backends.jax.tensors import AdapterTensors, ShardedTensors, load_arrays, numbers_per_device
from tinsmith.batching.packed import PackedBatch
from tinsmith.batching.slices import PassScores, SegmentSlice, whole_slices
from tinsmith.protocol.settings import BackendConfig
from tinsmith.protocol.training import Adam, Segment
from tinsmith.weights.parameters import ModelSpec, Part, trainable_shapes

FLOAT32 = np.dtype(np.float32)
PARTS: tuple[Part, ...] = get_args(Part)


@dataclass(frozen=True)
class Tenant:
    """One client's model in training: its weights, their gradients and Adam's two moments."""

    spec: ModelSpec
    parts: Mapping[Part, Any]
    """Each is `AdapterTensors` or `ShardedTensors`."""
    ratios: Arrays = field(default_factory=dict)
    """From `stacked_ratios`: empty, unless some modules have scales of their own."""


class BatchKind(NamedTuple):
    """What segments must have in common to share a micro-batch."""

    whole_model: str | None
    """The id of a model that trains all its weights, or `None` for every adapter."""
    head: str
    width: int
    """The targets of each token, rounded up to a power of two."""
    tempered: bool = False
    """Whether they need a temperature or the entropy, for which the passes are compiled apart."""


class JaxTrainer:
    """Implements `Trainer`: holds every tenant, and runs their passes and optimiser steps on the mesh.

    `stored` is the base model's files, and `spare` the bytes that each device has left.
    """

    def __init__(
        self, layout: Layout, config: BackendConfig, base: Arrays, stored: Mapping[str, np.ndarray], spare: int
    ) -> None:
        self._layout = layout
        self._config = config
        self._base = base
        self._stored = stored
        self._spare = spare
        slots = min(layout.sizes.slots, config.max_lora_adapters or layout.sizes.slots)
        self._slots = AdapterSlots(layout, FLOAT32, slots, spare // 24)
        self._tenants: dict[str, Tenant] = {}
        self._resident: dict[str, int] = {}
        """The bytes of each adapter whose training state is on the device, least recently used first."""
        self._compiled: set[tuple[Any, ...]] = set()
        self.tokens_per_row = config.max_tokens_per_micro_batch or layout.sizes.row_lengths[-1]

    def create(self, model_id: str, spec: ModelSpec) -> None:
        layout = self._layout
        shapes = trainable_shapes(layout.arch, spec)
        inherited = {name: self._stored[name] for name in shapes if name in self._stored}
        parts: dict[Part, Any]
        if spec.is_lora:
            parts = {part: AdapterTensors(layout, shapes, FLOAT32) for part in PARTS}
            for name, tensor in inherited.items():
                parts["weights"].write(name, tensor)
        else:
            with room_for("another model that trains all its weights"):
                given = {"weights": load_arrays(layout, inherited, FLOAT32)}
                parts = {part: ShardedTensors(layout, shapes, FLOAT32, given.get(part, {})) for part in PARTS}
        self._tenants[model_id] = Tenant(spec, parts, stacked_ratios(layout, spec))

    def delete(self, model_id: str) -> None:
        del self._tenants[model_id]
        self._resident.pop(model_id, None)
        self._slots.forget(model_id)

    def write(self, model_id: str, part: Part, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
        self._slots.forget(model_id)
        for name, tensor in tensors:
            self._tenants[model_id].parts[part].write(name, tensor)

    def read(self, model_id: str, part: Part) -> Iterator[tuple[str, np.ndarray]]:
        return ((name, np.array(tensor)) for name, tensor in self._tenants[model_id].parts[part].read())

    def weights(self, model_id: str) -> Iterator[tuple[str, Any]]:
        return self._tenants[model_id].parts["weights"].read()

    def run(self, segments: Sequence[Segment], backward: bool) -> list[np.ndarray]:
        by_kind: dict[BatchKind, list[SegmentSlice]] = defaultdict(list)
        for part in whole_slices(segments):
            by_kind[self._kind_of(part)].append(part)
        scores = PassScores(segments)
        for kind, slices in by_kind.items():
            if kind.whole_model is None:
                self._slots.fit(tenant.spec for tenant in self._tenants.values())
            self._compile_ahead(kind, backward)
            self._run_slices(kind, slices, scores, backward)
        return scores.by_segment

    def step(self, model_id: str, adam: Adam, number: int) -> float:
        self._make_resident(model_id)
        parts = self._tenants[model_id].parts
        gradients = parts["gradients"].on_device()
        norm = float(optimizer.norm(self._layout, gradients))
        if math.isfinite(norm):
            state = [parts["weights"], parts["first_moments"], parts["second_moments"]]
            before = [tensors.on_device() for tensors in state]
            settings = {name: float(value) for name, value in asdict(adam).items()}
            after = optimizer.adamw(self._layout, before, gradients, settings, adam.clip_factor(norm), number)
            for tensors, arrays in zip(state, after, strict=True):
                tensors.arrays = arrays
            self._slots.forget(model_id)
        parts["gradients"].arrays = optimizer.cleared(self._layout, gradients)
        return norm

    def idle(self) -> None:
        """This backend refuses `offload`, so there is nothing to move."""

    def gauges(self) -> dict[str, float]:
        memory = self._layout.mesh.local_devices[0].memory_stats()
        if not memory:
            return {}
        return {"device_memory_bytes": memory["bytes_in_use"]}

    def _kind_of(self, part: SegmentSlice) -> BatchKind:
        spec = self._tenants[part.model_id].spec
        whole_model = None if spec.is_lora else part.model_id
        width = power_of_two(part.examples.targets.shape[1])
        return BatchKind(whole_model, spec.head, width, part.examples.is_tempered)

    def _run_slices(self, kind: BatchKind, slices: list[SegmentSlice], scores: PassScores, backward: bool) -> None:
        """Fill in the slices' scores. A micro-batch that does not fit in memory is run again in shorter rows.

        A row takes the same memory however much of it is padding, so it is the length that is halved.
        """
        limits = Limits(self.tokens_per_row, self._config.train_micro_batch_size, max(1, self._slots.slots))
        for rows in plan_rows(self._layout, slices, limits):
            row_scores = self._run_micro_batch(kind, rows, backward)
            if row_scores is None:
                self.tokens_per_row = max(1, min(self.tokens_per_row, len(rows[0])) // 2)
                print(f"Out of device memory: a row now holds {self.tokens_per_row} tokens.", file=sys.stderr)
                self._run_slices(kind, _slices_in(rows), scores, backward)
                continue
            for part, cells in scored_cells(rows):
                scores.of(part)[:] = row_scores[cells]

    def _run_micro_batch(self, kind: BatchKind, rows: list[PackedBatch], backward: bool) -> np.ndarray | None:
        """The scores; or `None`, with nothing changed, if memory ran out and shorter rows may do."""
        layout = self._layout
        tenants = {part.model_id: self._tenants[part.model_id] for part in _slices_in(rows)}
        slots = {}
        if kind.whole_model is None:
            slots = self._place(tenants)
        totals = {}
        if backward:
            totals = {model_id: tenant.parts["gradients"].on_device() for model_id, tenant in tenants.items()}
        batch = stack_rows(layout, rows, slots, kind.width, kind.tempered)
        try:
            scores, gradients = self._compute(kind, batch, rows, backward)
        except Exception as error:
            if out_of_memory(error) and self._can_shorten(rows):
                return None
            raise
        for model_id, total in totals.items():
            if kind.whole_model is None:
                total = add_gradients(layout, total, gradients, slots[model_id], tenants[model_id].ratios)
            else:
                total = passes.accumulate(layout, total, gradients)
            tenants[model_id].parts["gradients"].arrays = total
        return scores

    def _can_shorten(self, rows: list[PackedBatch]) -> bool:
        """Other hosts would not know of a retry, and a lone datum cannot be cut. Rows that only compile have none."""
        datums = sum(len(part.examples.lengths) for part in _slices_in(rows))
        return jax.process_count() == 1 and datums != 1 and self.tokens_per_row > 1

    def _compute(
        self, kind: BatchKind, batch: Batch, rows: list[PackedBatch], backward: bool
    ) -> tuple[np.ndarray, Arrays]:
        """The scores and the gradients."""
        frozen, trained = self._parameters(kind)
        device_scores, kept = passes.forward(self._layout, frozen, trained, batch, kind.head)
        scores = np.asarray(device_scores)
        if not backward:
            return scores, {}
        of_scores = np.zeros_like(scores)
        for part, cells in scored_cells(rows):
            _, of_scores[cells] = losses.evaluate(part.examples, scores[cells])
        gradients = passes.backward(self._layout, frozen, trained, batch, kept, of_scores, kind.head)
        return scores, jax.block_until_ready(gradients)

    def _parameters(self, kind: BatchKind) -> tuple[Arrays, Arrays]:
        """What is frozen, and what is trained."""
        if kind.whole_model is None:
            return self._base, self._slots.arrays
        return {}, self._tenants[kind.whole_model].parts["weights"].arrays

    def _compile_ahead(self, kind: BatchKind, backward: bool) -> None:
        """Run every row length once, empty: which of them later passes need depends on how requests arrive."""
        _, trained = self._parameters(kind)
        shapes = frozenset(array.shape for array in trained.values())
        variant = (shapes, kind.head, kind.width, kind.tempered, backward)
        if self._layout.sizes.compile_ahead and variant not in self._compiled:
            for length in self._layout.sizes.row_lengths:
                self._run_micro_batch(kind, empty_rows(self._layout, length), backward)
            self._compiled.add(variant)

    def _place(self, tenants: Mapping[str, Tenant]) -> dict[str, int]:
        """Put these tenants' adapters in slots."""
        self._make_resident(*tenants)
        adapters = {}
        for model_id, tenant in tenants.items():
            weights = tenant.parts["weights"].on_device()
            if tenant.ratios:
                weights = rescale(self._layout, weights, tenant.ratios)
            adapters[model_id] = (weights, tenant.spec.scale)
        return self._slots.place(adapters)

    def _make_resident(self, *model_ids: str) -> None:
        """Make room on the device for these tenants' state, by moving that of the idlest adapters to the host."""
        for model_id in model_ids:
            tenant = self._tenants[model_id]
            if tenant.spec.is_lora:
                shapes = {key: array.shape for key, array in tenant.parts["weights"].arrays.items()}
                weight_bytes = numbers_per_device(self._layout, shapes) * FLOAT32.itemsize
                self._resident.pop(model_id, None)
                self._resident[model_id] = len(PARTS) * weight_bytes
        idle = [model_id for model_id in self._resident if model_id not in model_ids]
        for model_id in idle:
            if self._resident_fit():
                break
            del self._resident[model_id]
            for tensors in self._tenants[model_id].parts.values():
                tensors.to_host()

    def _resident_fit(self) -> bool:
        if self._config.max_lora_adapters:
            return len(self._resident) <= self._config.max_lora_adapters
        return sum(self._resident.values()) <= self._spare // 5


def _slices_in(rows: Iterable[PackedBatch]) -> list[SegmentSlice]:
    return [part for row in rows for part in row.slices]
