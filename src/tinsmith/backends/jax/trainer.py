"""The trainer: every tenant's state, and the way of a pass through micro-batches."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, get_args

import jax
import numpy as np

from tinsmith import losses
from tinsmith.backends.jax import optimizer, passes
from tinsmith.backends.jax.adapters import Bank, add_gradients
from tinsmith.backends.jax.devices import out_of_memory, room_for
from tinsmith.backends.jax.layout import Layout, power_of_two
from tinsmith.backends.jax.packing import Batch, Limits, Piece, assemble, plan
from tinsmith.backends.jax.stacking import Arrays
from tinsmith.backends.jax.tensors import AdapterTensors, ShardedTensors, load_arrays
from tinsmith.protocol.settings import BackendConfig
from tinsmith.protocol.training import Adam, Segment
from tinsmith.weights.parameters import ModelSpec, Part, trainable_shapes

FLOAT32 = np.dtype(np.float32)
PARTS: tuple[Part, ...] = get_args(Part)


@dataclass(frozen=True)
class Model:
    spec: ModelSpec
    parts: Mapping[Part, Any]
    """Each is `AdapterTensors` or `ShardedTensors`."""


class Kind(NamedTuple):
    """Segments of one kind can share a micro-batch."""

    whole_model: str | None
    """The id of a model that trains all its weights, or `None` for every adapter."""
    head: str
    width: int


class JaxTrainer:
    """Implements `Trainer`. `stored` is the base model's files, and `spare` the bytes that each device has left."""

    def __init__(
        self, layout: Layout, config: BackendConfig, base: Arrays, stored: Mapping[str, np.ndarray], spare: int
    ) -> None:
        self._layout, self._config, self._base, self._stored, self._spare = layout, config, base, stored, spare
        slots = min(layout.sizes.slots, config.max_lora_adapters or layout.sizes.slots)
        self._bank = Bank(layout, FLOAT32, slots, spare // 24)
        self._models: dict[str, Model] = {}
        self._resident: dict[str, int] = {}
        """The bytes of each adapter that is on the device, least recently used first."""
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
                weights = load_arrays(layout, inherited, FLOAT32)
                parts = {
                    part: ShardedTensors(layout, shapes, FLOAT32, weights if part == "weights" else {})
                    for part in PARTS
                }
        self._models[model_id] = Model(spec, parts)

    def delete(self, model_id: str) -> None:
        del self._models[model_id]
        self._resident.pop(model_id, None)
        self._bank.forget(model_id)

    def write(self, model_id: str, part: Part, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
        self._bank.forget(model_id)
        for name, tensor in tensors:
            self._models[model_id].parts[part].write(name, tensor)

    def read(self, model_id: str, part: Part) -> Iterator[tuple[str, np.ndarray]]:
        return ((name, np.array(tensor)) for name, tensor in self._models[model_id].parts[part].read())

    def weights(self, model_id: str) -> Iterator[tuple[str, Any]]:
        return self._models[model_id].parts["weights"].read()

    def run(self, segments: Sequence[Segment], backward: bool) -> list[np.ndarray]:
        kinds: dict[Kind, list[int]] = defaultdict(list)
        for index, segment in enumerate(segments):
            spec = self._models[segment.model_id].spec
            width = power_of_two(segment.examples.targets.shape[1])
            kinds[Kind(None if spec.is_lora else segment.model_id, spec.head, width)].append(index)
        results = [np.empty(segment.examples.targets.shape, np.float32) for segment in segments]
        for kind, members in kinds.items():
            if kind.whole_model is None:
                self._bank.fit(model.spec for model in self._models.values())
            self._compile_ahead(kind, backward)
            self._run_kind(kind, [segments[i] for i in members], [results[i] for i in members], backward)
        return results

    def step(self, model_id: str, adam: Adam, number: int) -> float:
        self._make_resident(model_id)
        parts = self._models[model_id].parts
        gradients = parts["gradients"].on_device()
        norm = float(optimizer.norm(self._layout, gradients))
        if math.isfinite(norm):
            state = [parts[part] for part in ("weights", "first_moments", "second_moments")]
            settings = {name: float(value) for name, value in asdict(adam).items()}
            arguments = [tensors.on_device() for tensors in state], gradients, settings, adam.clip_factor(norm), number
            for tensors, arrays in zip(state, optimizer.adamw(self._layout, *arguments), strict=True):
                tensors.arrays = arrays
            self._bank.forget(model_id)
        parts["gradients"].arrays = optimizer.cleared(self._layout, gradients)
        return norm

    def idle(self) -> None:
        """This backend refuses `offload`, so there is nothing to move."""

    def gauges(self) -> dict[str, float]:
        memory = self._layout.mesh.local_devices[0].memory_stats()
        return {"device_memory_bytes": memory["bytes_in_use"]} if memory else {}

    def _run_kind(self, kind: Kind, segments: list[Segment], results: list[np.ndarray], backward: bool) -> None:
        """Fill in each segment's result. A micro-batch that does not fit in memory is run again in shorter rows."""
        limits = Limits(self.tokens_per_row, self._config.train_micro_batch_size, max(1, self._bank.slots))
        for length, pieces in plan(self._layout, segments, limits):
            parts = [piece.cut_from(segments) for piece in pieces]
            windows = [results[piece.segment][piece.tokens_in(segments)] for piece in pieces]
            scores = self._run_micro_batch(kind, parts, pieces, length, backward)
            if scores is None:
                self.tokens_per_row = max(1, min(self.tokens_per_row, length) // 2)
                print(f"Out of device memory: a row now holds {self.tokens_per_row} tokens.", file=sys.stderr)
                self._run_kind(kind, parts, windows, backward)
                continue
            for piece, window in zip(pieces, windows, strict=True):
                window[:] = scores[piece.cells][:, : window.shape[1]]

    def _run_micro_batch(
        self, kind: Kind, parts: list[Segment], pieces: list[Piece], length: int, backward: bool
    ) -> np.ndarray | None:
        """The scores; or `None`, with nothing changed, if memory ran out and shorter rows may do."""
        layout = self._layout
        models = {part.model_id: self._models[part.model_id] for part in parts}
        slots = {} if kind.whole_model else self._place(models)
        totals = {model_id: model.parts["gradients"].on_device() for model_id, model in models.items() if backward}
        batch = assemble(layout, parts, pieces, slots, length, kind.width)
        try:
            scores, gradients = self._compute(kind, batch, parts, pieces, backward)
        except Exception as error:
            # Other hosts would not know of a retry, and a datum cannot be cut. Rows that only compile have none.
            divisible = sum(len(part.examples.lengths) for part in parts) != 1 and self.tokens_per_row > 1
            if out_of_memory(error) and divisible and jax.process_count() == 1:
                return None
            raise
        for model_id, total in totals.items():
            models[model_id].parts["gradients"].arrays = (
                passes.accumulate(layout, total, gradients)
                if kind.whole_model
                else add_gradients(layout, total, gradients, slots[model_id])
            )
        return scores

    def _compute(
        self, kind: Kind, batch: Batch, parts: list[Segment], pieces: list[Piece], backward: bool
    ) -> tuple[np.ndarray, Arrays]:
        on_device, kept = passes.forward(self._layout, *self._parameters(kind), batch, kind.head)
        scores = np.asarray(on_device)
        if not backward:
            return scores, {}
        of_scores = np.zeros_like(scores)
        for part, piece in zip(parts, pieces, strict=True):
            cells = (*piece.cells, slice(part.examples.targets.shape[1]))
            of_scores[cells] = losses.evaluate(part.examples, scores[cells])[1]
        gradients = passes.backward(self._layout, *self._parameters(kind), batch, kept, of_scores, kind.head)
        return scores, jax.block_until_ready(gradients)

    def _parameters(self, kind: Kind) -> tuple[Arrays, Arrays]:
        """What is frozen, and what is trained."""
        if kind.whole_model is None:
            return self._base, self._bank.arrays
        return {}, self._models[kind.whole_model].parts["weights"].arrays

    def _compile_ahead(self, kind: Kind, backward: bool) -> None:
        """Run every row length once, empty: which of them later passes need depends on how requests arrive."""
        shapes = frozenset(array.shape for array in self._parameters(kind)[1].values())
        variant = shapes, kind.head, kind.width, backward
        if self._layout.sizes.compile_ahead and variant not in self._compiled:
            for length in self._layout.sizes.row_lengths:
                self._run_micro_batch(kind, [], [], length, backward)
            self._compiled.add(variant)

    def _place(self, models: Mapping[str, Model]) -> dict[str, int]:
        self._make_resident(*models)
        return self._bank.place(
            {model_id: (model.parts["weights"].on_device(), model.spec.scale) for model_id, model in models.items()}
        )

    def _make_resident(self, *model_ids: str) -> None:
        """Make room on the device for these models' state, by moving that of the idlest adapters to the host."""
        for model_id in model_ids:
            model = self._models[model_id]
            if model.spec.is_lora:
                self._resident.pop(model_id, None)
                self._resident[model_id] = len(PARTS) * sum(a.nbytes for a in model.parts["weights"].arrays.values())
        most = self._config.max_lora_adapters
        for idlest in [model_id for model_id in self._resident if model_id not in model_ids]:
            if len(self._resident) <= most if most else sum(self._resident.values()) <= self._spare // 5:
                break
            del self._resident[idlest]
            for tensors in self._models[idlest].parts.values():
                tensors.to_host()
