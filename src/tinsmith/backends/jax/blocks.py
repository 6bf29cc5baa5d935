"""The JAX implementation of each block that `tinsmith.families` describes.

A block is made for one batch, outside the scan over the layers. Its weights come with each call, by local name.
Activations are [rows, tokens, channels].
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from tinsmith.backends.jax import attention, delta_net, experts, kv_cache
from tinsmith.backends.jax.delta_net import DeltaInputs, StateRows
from tinsmith.backends.jax.kv_cache import KV_ARRAYS, Cache
from tinsmith.backends.jax.layout import Layout
from tinsmith.backends.jax.operations import Adapt, float32_product, lora_factors, product, rms_norm, unit_rms
from tinsmith.backends.jax.stacking import Arrays, stacking_of
from tinsmith.families.blocks import AttentionConfig, MlpConfig
from tinsmith.families.delta_net import DeltaNetConfig
from tinsmith.families.experts import ExpertsConfig
from tinsmith.families.tensors import FusedLinear

QueriesKeysValues = tuple[jax.Array, jax.Array, jax.Array]


@dataclass(frozen=True)
class PackedSequences:
    """Tells a layer's mixer which tokens of a training row belong together."""

    starts: jax.Array
    """int32 [rows, tokens]: where each token's sequence starts."""
    stops: jax.Array
    """int32 [rows, tokens]: where the next one does."""
    window: jax.Array | None


@dataclass(frozen=True)
class PagedSequences:
    """Tells a layer's mixer where its rows lie in the KV cache. Each row is consecutive tokens of one sequence."""

    positions: jax.Array
    """int32 [rows, tokens], with -1 for padding."""
    pages: jax.Array
    """int32 [rows, pages]: each sequence's pages in this layer."""
    cells: jax.Array
    """int32 [rows, tokens]: where each token's key and value go, with `NOWHERE` for padding."""
    window: jax.Array | None


class Block:
    """What all blocks have: linear modules, to whose outputs the batch's adapters add."""

    def __init__(self, layout: Layout, adapt: Adapt) -> None:
        self._layout = layout
        self._adapt = adapt

    def _project(self, weights: Arrays, projection: FusedLinear, x: jax.Array) -> list[jax.Array]:
        """The output of each of the projection's modules."""
        outputs = []
        for linear in projection.linears:
            name = f"{linear.module}.weight"
            y = product(x, weights[name].astype(x.dtype))
            factors = lora_factors(self._layout, weights, name, x, self._adapt) if projection.adapted else None
            if factors is not None:
                y += product(*factors).reshape(y.shape)
            if projection.bias:
                y += weights[f"{linear.module}.bias"].astype(y.dtype)
            outputs.append(y)
        return outputs

    def _swiglu(self, weights: Arrays, gate_up: FusedLinear, down: FusedLinear, x: jax.Array) -> jax.Array:
        gate, up = self._project(weights, gate_up, x)
        activated = jax.nn.silu(gate.astype(jnp.float32)) * up.astype(jnp.float32)
        (y,) = self._project(weights, down, activated.astype(x.dtype))
        return y


class Attention(Block):
    """Causal grouped-query attention, over packed rows in training and over the KV cache in sampling."""

    saved_axes = attention.HEADS
    """How what `packed` saves is split over the mesh."""

    def __init__(self, layout: Layout, config: AttentionConfig, positions: jax.Array, adapt: Adapt) -> None:
        super().__init__(layout, adapt)
        self._config = config
        self._qkv, self._output = config.projections
        angles = positions[..., None, None].astype(jnp.float32) * config.rope.frequencies(config.rotary_dim)
        self._cos = jnp.cos(angles) * config.rope.attention_factor
        self._sin = jnp.sin(angles) * config.rope.attention_factor

    @staticmethod
    def split_counts(config: AttentionConfig) -> dict[str, int]:
        """What tensor parallelism must divide. Key-value heads need not divide, as they are repeated."""
        return {"attention heads": config.num_heads, "key channels": config.num_kv_heads * config.head_dim}

    @staticmethod
    def saved_width(config: AttentionConfig) -> int:
        """About how many numbers `packed` saves for one token."""
        return config.num_heads * config.head_dim

    def packed(self, weights: Arrays, x: jax.Array, sequences: PackedSequences, saved: Any) -> tuple[jax.Array, Any]:
        """The output, and what to save for the backward pass.

        The forward pass gives `None` for `saved`. The backward pass gives what was saved, and differentiates the call.
        """
        qkv, gate = self._queries_keys_values(weights, x)
        starts, stops = attention.within_window(sequences.starts, sequences.stops, sequences.window)
        sinks = self._sinks(weights)
        if saved is None:
            saved = attention.packed(self._layout, starts, *qkv, sinks=sinks)
        attended = attention.saved_outputs(self._layout, starts, stops, qkv, saved, sinks)
        return self._project_output(weights, attended, gate), saved

    def paged(self, weights: Arrays, x: jax.Array, sequences: PagedSequences, cache: Cache) -> tuple[jax.Array, Cache]:
        """The output, and the cache with these tokens in it."""
        (q, k, v), gate = self._queries_keys_values(weights, x)
        keys, values = kv_cache.store(self._layout, cache[:KV_ARRAYS], sequences.cells, [k, v])
        attended = attention.paged(
            self._layout, q, keys, values, sequences.pages, sequences.positions, sequences.window, self._sinks(weights)
        )
        return self._project_output(weights, attended, gate), [keys, values, *cache[KV_ARRAYS:]]

    def _sinks(self, weights: Arrays) -> jax.Array | None:
        if not self._config.sinks:
            return None
        (sinks,) = self._config.head_weights
        return weights[sinks.name].astype(jnp.float32)

    def _queries_keys_values(self, weights: Arrays, x: jax.Array) -> tuple[QueriesKeysValues, jax.Array | None]:
        """Those three, and the gates if there are any. Each is [rows, tokens, heads, head_dim]."""
        config = self._config
        by_head = (*x.shape[:2], -1, config.head_dim)
        q, k, v = (y.reshape(by_head) for y in self._project(weights, self._qkv, x))
        gate = None
        if config.gated:
            q, gate = jnp.split(q.reshape(*x.shape[:2], config.num_heads, -1), 2, axis=-1)
        if config.qk_norm:
            q_norm, k_norm = config.norms
            q = rms_norm(self._layout, q, weights[f"{q_norm.module}.weight"])
            k = rms_norm(self._layout, k, weights[f"{k_norm.module}.weight"])
        copies = self._layout.kv_heads // config.num_kv_heads
        return (self._rotate(q), self._rotate(k).repeat(copies, axis=2), v.repeat(copies, axis=2)), gate

    def _rotate(self, x: jax.Array) -> jax.Array:
        pairs = self._config.rotary_dim // 2
        first, second, unrotated = jnp.split(x.astype(jnp.float32), [pairs, 2 * pairs], axis=-1)
        halves = [first * self._cos - second * self._sin, second * self._cos + first * self._sin]
        return jnp.concatenate([*halves, unrotated], axis=-1).astype(x.dtype)

    def _project_output(self, weights: Arrays, attended: jax.Array, gate: jax.Array | None) -> jax.Array:
        if gate is not None:
            attended *= jax.nn.sigmoid(gate)
        (y,) = self._project(weights, self._output, attended.reshape(*attended.shape[:2], -1))
        return y


class DeltaNet(Block):
    """A gated delta net, over packed rows in training and over cached states in sampling. It has no use for RoPE."""

    saved_axes = ()

    def __init__(self, layout: Layout, config: DeltaNetConfig, positions: jax.Array, adapt: Adapt) -> None:
        super().__init__(layout, adapt)
        self._config = config
        self._qkv, self._gate, self._rates, self._output = config.projections
        *self._filters, self._a_log, self._dt_bias = (weight.name for weight in config.head_weights)

    @staticmethod
    def split_counts(config: DeltaNetConfig) -> dict[str, int]:
        """What tensor parallelism must divide."""
        keys, _, _ = config.qkv_widths
        return {"linear value heads": config.num_value_heads, "linear key channels": keys}

    @staticmethod
    def saved_width(config: DeltaNetConfig) -> int:
        """Nothing is saved: the backward pass runs the recurrence again."""
        return 0

    def packed(self, weights: Arrays, x: jax.Array, sequences: PackedSequences, saved: Any) -> tuple[jax.Array, Any]:
        filters, inputs = self._inputs(weights, x)
        read = delta_net.packed(self._config, filters, inputs, sequences.starts, self._layout.sizes.tile)
        return self._project_output(weights, x, read), ()

    def paged(self, weights: Arrays, x: jax.Array, sequences: StateRows, cache: Cache) -> tuple[jax.Array, Cache]:
        """The output, and the cache with these tokens in its states."""
        filters, inputs = self._inputs(weights, x)
        read, states = delta_net.cached(self._config, filters, inputs, sequences, cache[KV_ARRAYS:])
        return self._project_output(weights, x, read), cache[:KV_ARRAYS] + self._layout.pin(states, attention.CACHE)

    def _inputs(self, weights: Arrays, x: jax.Array) -> tuple[jax.Array, DeltaInputs]:
        """The convolution's filters, and what each token gives."""
        qkv = jnp.concatenate(self._project(weights, self._qkv, x), axis=-1)
        a, b = (y.astype(jnp.float32) for y in self._project(weights, self._rates, x))
        rate = jnp.exp(weights[self._a_log].astype(jnp.float32))
        log_decay = -rate * jax.nn.softplus(a + weights[self._dt_bias].astype(jnp.float32))
        filters = jnp.concatenate([weights[name] for name in self._filters])
        return filters, DeltaInputs(qkv, log_decay, jax.nn.sigmoid(b))

    def _project_output(self, weights: Arrays, x: jax.Array, read: jax.Array) -> jax.Array:
        (norm,) = self._config.norms
        (gate,) = self._project(weights, self._gate, x)
        normed = unit_rms(self._layout, read) * weights[f"{norm.module}.weight"].astype(jnp.float32)
        gated = normed.reshape(gate.shape) * jax.nn.silu(gate.astype(jnp.float32))
        (y,) = self._project(weights, self._output, gated.astype(x.dtype))
        return y


class Mlp(Block):
    """A dense SwiGLU MLP."""

    def __init__(self, layout: Layout, config: MlpConfig, adapt: Adapt) -> None:
        super().__init__(layout, adapt)
        self._gate_up, self._down = config.projections

    @staticmethod
    def split_counts(config: MlpConfig) -> dict[str, int]:
        """What tensor parallelism must divide."""
        return {"MLP channels": config.intermediate_size}

    def packed(self, weights: Arrays, x: jax.Array, saved: Any) -> tuple[jax.Array, Any]:
        """The output, and nothing to save."""
        return self._swiglu(weights, self._gate_up, self._down, x), ()

    def paged(self, weights: Arrays, x: jax.Array, repeat: jax.Array) -> jax.Array:
        return self._swiglu(weights, self._gate_up, self._down, x)


class Experts(Block):
    """A mixture of experts: the router, the routed experts, and perhaps a shared one."""

    def __init__(self, layout: Layout, config: ExpertsConfig, adapt: Adapt) -> None:
        super().__init__(layout, adapt)
        self._config = config
        self._router, self._gate, self._up, self._down, *self._shared = config.projections

    @staticmethod
    def split_counts(config: ExpertsConfig) -> dict[str, int]:
        """What tensor parallelism must divide."""
        return {"channels of an expert": config.intermediate_size, "channels of a shared expert": config.shared_size}

    def packed(self, weights: Arrays, x: jax.Array, saved: Any) -> tuple[jax.Array, Any]:
        """The output, and each token's experts. They are saved, as scores that are recomputed may round otherwise."""
        scores = self._scores(weights, x)
        chosen = experts.choose(self._config, scores) if saved is None else saved
        return self._mix(weights, x, scores, chosen, repeat=None), chosen

    def paged(self, weights: Arrays, x: jax.Array, repeat: jax.Array) -> jax.Array:
        """Here `weights` has the experts' tensors of all the repeats, and `repeat` says which to use."""
        scores = self._scores(weights, x)
        return self._mix(weights, x, scores, experts.choose(self._config, scores), repeat)

    def _scores(self, weights: Arrays, x: jax.Array) -> jax.Array:
        """In float32. Trained weights are first rounded as the sampler's copy is, so that both choose alike."""
        module = self._config.router_module
        scores = float32_product(x, weights[f"{module}.weight"].astype(x.dtype))
        if self._router.bias:
            scores += weights[f"{module}.bias"].astype(x.dtype)
        return scores

    def _mix(
        self, weights: Arrays, x: jax.Array, scores: jax.Array, chosen: jax.Array, repeat: jax.Array | None
    ) -> jax.Array:
        gate, gate_a = self._stack(weights, self._gate)
        up, up_a = self._stack(weights, self._up)
        down, down_b = self._stack(weights, self._down)
        routed = experts.Routed(
            chosen=chosen,
            shares=experts.shares(self._config, scores, chosen),
            slots=self._adapt.token_slots(x.shape[1]),
            gate_low_rank=None if gate_a is None else self._adapt.through_a(x, gate_a),
            up_low_rank=None if up_a is None else self._adapt.through_a(x, up_a),
        )
        if repeat is None:
            y, low_rank = experts.packed(self._layout, self._config, [gate, up, down], x, routed)
        else:
            y, low_rank = experts.paged(self._layout, self._config, [gate, up, down], repeat, x, routed)
        if down_b is not None:
            y += self._adapt.through_b(low_rank, down_b)
        if self._shared:
            y += self._shared_expert(weights, x)
        return y

    def _stack(self, weights: Arrays, projection: FusedLinear) -> tuple[experts.Stack, jax.Array | None]:
        """What each expert has of a projection, and the adapters' matrix that they share, if there are adapters."""
        (linear,) = projection.linears
        name = f"{linear.module}.weight"
        shared, own = stacking_of(self._layout).lora_names[name]
        if projection is self._down:
            shared, own = own, shared
        return experts.Stack(weights[name], weights.get(f"{linear.module}.bias"), weights.get(own)), weights.get(shared)

    def _shared_expert(self, weights: Arrays, x: jax.Array) -> jax.Array:
        gate_up, down, shared_gate = self._shared
        (gate,) = self._project(weights, shared_gate, x)
        gated = self._swiglu(weights, gate_up, down, x) * jax.nn.sigmoid(gate.astype(jnp.float32))
        return gated.astype(x.dtype)


MIXERS: dict[type, Any] = {AttentionConfig: Attention, DeltaNetConfig: DeltaNet}
MLPS: dict[type, Any] = {MlpConfig: Mlp, ExpertsConfig: Experts}
"""The blocks that this backend has, by the type of their config."""
