"""The JAX backend's former key names, packing and layer. `stacking`, `packing` and `decoder` there replace them."""

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tinsmith.backends.jax.adapters import NO_SLOT
from tinsmith.backends.jax.layout import FSDP, TP, Axes, Layout, power_of_two
from tinsmith.backends.jax.operations import Adapt, product, rms_norm
from tinsmith.backends.jax.packing import SHORT_BATCHES, Batch, Limits
from tinsmith.backends.jax.stacking import STACKED, Arrays
from tinsmith.batching.packed import round_up
from tinsmith.families.tensors import EMBEDDING, UNEMBEDDING
from tinsmith.protocol.training import Segment

NAME = re.compile(r"(?:base_model\.model\.)?(?:model\.layers\.(\d+)\.)?(.+)")
VOCABULARY_FIRST = (EMBEDDING, UNEMBEDDING, "lm_head.lora_B.weight")


def locate(name: str) -> tuple[str, int | None]:
    """A tensor's key, and its layer if it has one."""
    [(layer, rest)] = NAME.findall(name)
    return (STACKED + rest, int(layer)) if layer else (rest, None)


def split_layers(arrays: Arrays) -> tuple[Arrays, Arrays]:
    """What to scan over, under names such as `mlp.up_proj.weight`, and the rest."""
    layers = {key.removeprefix(STACKED): array for key, array in arrays.items() if key.startswith(STACKED)}
    return layers, {key: array for key, array in arrays.items() if not key.startswith(STACKED)}


def axes_of(key: str) -> Axes:
    """The base model's matrices are split both ways. Adapters, norms and biases are whole on every device."""
    if key in (EMBEDDING, UNEMBEDDING):
        return TP, FSDP
    if key.endswith(("o_proj.weight", "down_proj.weight")):
        return None, FSDP, TP
    return (None, TP, FSDP) if key.endswith("_proj.weight") else ()


@dataclass(frozen=True)
class Decoder:
    """The two halves of a layer, for a model whose layers are all alike. `DecoderLayer` replaces it."""

    layout: Layout
    cos: jax.Array
    sin: jax.Array
    adapt: Adapt

    @classmethod
    def at(cls, layout: Layout, positions: jax.Array, adapt: Adapt) -> "Decoder":
        attention = layout.arch.attentions[0]
        angles = positions[..., None, None].astype(jnp.float32) * attention.rope.frequencies(attention.head_dim)
        return cls(layout, jnp.cos(angles), jnp.sin(angles), adapt)

    def before_attention(self, layer: Arrays, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Queries, keys and values, each [rows, tokens, heads, head_dim]."""
        attention = self.layout.arch.attentions[0]
        x = rms_norm(self.layout, x, layer["input_layernorm.weight"])
        q, k, v = (
            self._linear(layer, f"self_attn.{name}_proj", x).reshape(*x.shape[:2], -1, attention.head_dim)
            for name in "qkv"
        )
        if attention.qk_norm:
            q = rms_norm(self.layout, q, layer["self_attn.q_norm.weight"])
            k = rms_norm(self.layout, k, layer["self_attn.k_norm.weight"])
        copies = self.layout.kv_heads // attention.num_kv_heads
        return self._rotate(q), self._rotate(k).repeat(copies, axis=2), v.repeat(copies, axis=2)

    def after_attention(self, layer: Arrays, x: jax.Array, attended: jax.Array) -> jax.Array:
        x = x + self._linear(layer, "self_attn.o_proj", attended.reshape(*x.shape[:2], -1))
        normed = rms_norm(self.layout, x, layer["post_attention_layernorm.weight"])
        gate, up = (self._linear(layer, f"mlp.{name}_proj", normed).astype(jnp.float32) for name in ("gate", "up"))
        return x + self._linear(layer, "mlp.down_proj", (jax.nn.silu(gate) * up).astype(x.dtype))

    def _linear(self, layer: Arrays, module: str, x: jax.Array) -> jax.Array:
        y = product(x, layer[f"{module}.weight"].astype(x.dtype))
        if f"{module}.lora_A.weight" in layer:
            factors = self.adapt(x, layer[f"{module}.lora_A.weight"], layer[f"{module}.lora_B.weight"])
            y += product(*factors).reshape(y.shape)
        return y + layer[f"{module}.bias"].astype(y.dtype) if f"{module}.bias" in layer else y

    def _rotate(self, x: jax.Array) -> jax.Array:
        first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        halves = first * self.cos - second * self.sin, second * self.cos + first * self.sin
        return jnp.concatenate(halves, axis=-1).astype(x.dtype)


@dataclass
class Piece:
    """The datums `first` to `stop` of a segment, which lie in one row from `start` to `end`."""

    segment: int
    first: int
    stop: int
    row: int
    start: int
    end: int

    @property
    def cells(self) -> tuple[int, slice]:
        return self.row, slice(self.start, self.end)

    def cut_from(self, segments: Sequence[Segment]) -> Segment:
        whole = segments[self.segment]
        return Segment(whole.model_id, whole.examples.datums(self.first, self.stop))

    def tokens_in(self, segments: Sequence[Segment]) -> slice:
        """Which of its segment's tokens it has."""
        offsets = segments[self.segment].examples.offsets
        return slice(offsets[self.first], offsets[self.stop])


class _Datum(NamedTuple):
    model_id: str
    segment: int
    number: int
    length: int


def plan(layout: Layout, segments: Sequence[Segment], limits: Limits) -> Iterator[tuple[int, list[Piece]]]:
    """The row length and the pieces of each micro-batch. Datums stay whole and in order."""
    waiting = deque(
        _Datum(segment.model_id, index, number, length)
        for index, segment in enumerate(segments)
        for number, length in enumerate(segment.examples.lengths.tolist())
    )
    left = sum(datum.length for datum in waiting)
    while waiting:
        length = _row_length(layout, waiting, left, limits)
        models: set[str] = set()
        pieces = [piece for row in range(layout.rows) for piece in _fill(layout, waiting, row, length, models, limits)]
        left -= sum(piece.end - piece.start for piece in pieces)
        yield length, pieces


def assemble(
    layout: Layout,
    parts: Sequence[Segment],
    pieces: Sequence[Piece],
    slots: Mapping[str, int],
    length: int,
    width: int,
) -> Batch:
    """`parts` has the datums of each piece."""
    block, shape = layout.sizes.block, (layout.rows, length)
    places = np.broadcast_to(np.arange(length, dtype=np.int32), shape)
    no_slots = np.full((layout.rows, length // block), NO_SLOT, np.int32)
    targets = np.zeros((*shape, width), np.int32)
    batch = Batch(np.zeros(shape, np.int32), places.copy(), places + 1, targets, no_slots, positions=places)
    for part, piece in zip(parts, pieces, strict=True):
        examples = part.examples
        batch.tokens[piece.cells] = examples.tokens
        batch.starts[piece.cells] = piece.start + examples.offsets[:-1].repeat(examples.lengths)
        batch.stops[piece.cells] = piece.start + examples.offsets[1:].repeat(examples.lengths)
        batch.targets[piece.cells][:, : examples.targets.shape[1]] = examples.targets
        batch.slots[piece.row, piece.start // block : -(-piece.end // block)] = slots.get(part.model_id, NO_SLOT)
    return batch._replace(positions=places - batch.starts)


def _row_length(layout: Layout, waiting: deque[_Datum], left: int, limits: Limits) -> int:
    longest = round_up(limits.tokens, layout.sizes.block)
    if waiting[0].length > longest:
        return max(layout.sizes.block, power_of_two(waiting[0].length))
    for length in (length for length in layout.sizes.row_lengths if length < longest):
        if left <= SHORT_BATCHES * layout.rows * length and all(datum.length <= length for datum in waiting):
            return length
        if limits.datums:
            count = min(len(waiting), limits.datums * layout.rows)
            if max(waiting[index].length for index in range(count)) * limits.datums <= length:
                return length
    return longest


def _fill(
    layout: Layout, waiting: deque[_Datum], row: int, length: int, models: set[str], limits: Limits
) -> list[Piece]:
    """Take datums for one row, and add their models to `models`. A datum over the limit of tokens goes by itself."""
    pieces: list[Piece] = []
    end, count, model_id = 0, 0, None
    while waiting and count != limits.datums:
        datum = waiting[0]
        start = end if datum.model_id == model_id else round_up(end, layout.sizes.block)
        end, count, model_id = start + datum.length, count + 1, datum.model_id
        if end > length or (pieces and end > limits.tokens) or len(models | {model_id}) > limits.models:
            break
        models.add(waiting.popleft().model_id)
        if pieces and pieces[-1].segment == datum.segment:
            pieces[-1].stop, pieces[-1].end = datum.number + 1, end
        else:
            pieces.append(Piece(datum.segment, datum.number, datum.number + 1, row, start, end))
    return pieces
