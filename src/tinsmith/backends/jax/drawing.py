"""From logits of [rows, vocabulary] to tokens and logprobs."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tinsmith.backends.jax.layout import Layout, Traced, compiled
from tinsmith.samplers.builtin.runner import FORBIDDEN_LOGIT

TOKENS_PER_RANGE = 512
"""A draw picks a range of this many tokens by its mass, then a token in it. That is exact, and needs little noise."""
COLDEST = 1e-30
"""Lower temperatures are raised to this, whose inverse is still finite."""


class Draws(NamedTuple):
    """Each row's sampling parameters. Top-p applies to what top-k leaves; ties with the last token kept stay."""

    keys: Traced
    """uint32 [rows, 2]."""
    temperature: Traced
    top_k: Traced
    top_p: Traced


class Edits(NamedTuple):
    """A `LogitEdits`, padded to fixed shapes."""

    rows: Traced
    min_p: Traced
    allowed: Traced | None
    owners: Traced
    tokens: Traced
    bias: Traced
    divisor: Traced
    penalty: Traced


@compiled()
def edit(layout: Layout, logits: jax.Array, temperature: jax.Array, edits: Edits) -> jax.Array:
    """The logits of a whole step, with some of its rows edited."""
    own = logits[edits.rows]
    biased = own[edits.owners, edits.tokens] + edits.bias
    changed = jnp.where(biased > 0, biased / edits.divisor, biased * edits.divisor) - edits.penalty
    own = own.at[edits.owners, edits.tokens].set(changed, mode="drop")
    if edits.allowed is not None:
        tokens = jnp.arange(logits.shape[1])
        bits = jnp.take(edits.allowed, tokens // 32, axis=1, mode="clip") >> (tokens % 32) & 1
        own = jnp.where(bits == 0, FORBIDDEN_LOGIT, own)
    too_unlikely = _scaled(own, temperature[edits.rows]) < jnp.log(edits.min_p)[:, None]
    own = jnp.where(too_unlikely, FORBIDDEN_LOGIT, own)
    return layout.pin(logits.at[edits.rows].set(own, mode="drop"))


@compiled()
def drawn_logprobs(layout: Layout, logits: jax.Array, temperature: jax.Array, tokens: jax.Array) -> jax.Array:
    """The logprob of each row's token, after temperature."""
    logprobs = jax.nn.log_softmax(_scaled(logits, temperature))
    return layout.pin(jnp.take_along_axis(logprobs, tokens[:, None], axis=1)[:, 0])


@compiled(static=("truncate",))
def draw(layout: Layout, logits: jax.Array, draws: Draws, truncate: bool) -> tuple[jax.Array, jax.Array]:
    """A token for each row, and its logprob before truncation. Top-k and top-p apply only with `truncate`."""
    scaled = _scaled(logits, draws.temperature)
    mass = jnp.exp(scaled)
    log_total = jnp.log(mass.sum(axis=1))
    if truncate:
        mass = _truncated(logits, mass, draws)
    padding = -mass.shape[1] % TOKENS_PER_RANGE
    ranges = jnp.pad(mass, ((0, 0), (0, padding))).reshape(len(mass), -1, TOKENS_PER_RANGE)
    greedy = logits.argmax(axis=1)
    sampled = jax.vmap(_draw_row)(draws.keys, ranges)
    tokens = jnp.where(draws.temperature == 0, greedy, sampled)
    tokens = jnp.minimum(tokens, layout.arch.vocab_size - 1)
    logprobs = jnp.take_along_axis(scaled, tokens[:, None], axis=1)[:, 0] - log_total
    return layout.pin((tokens, logprobs))


@compiled()
def remember(layout: Layout, last_drawn: jax.Array, seats: jax.Array, tokens: jax.Array) -> jax.Array:
    """Keep each sequence's token on the device, so that the next step can start before the host has read it."""
    return layout.pin(last_drawn.at[seats].set(tokens, mode="drop"))


@compiled(static=("count",))
def top_logprobs(layout: Layout, logits: jax.Array, temperature: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The ids and logprobs of each row's `count` likeliest tokens."""
    _, ids = jax.lax.top_k(logits, count)
    logprobs = jax.nn.log_softmax(_scaled(logits, temperature))
    return layout.pin((ids, jnp.take_along_axis(logprobs, ids, axis=1)))


@compiled()
def target_logprobs(layout: Layout, logits: jax.Array, targets: jax.Array) -> jax.Array:
    """The logprobs of `targets`, and 0 for a target of -1."""
    logprobs = jnp.take_along_axis(jax.nn.log_softmax(logits), jnp.maximum(targets, 0), axis=1)
    return layout.pin(jnp.where(targets < 0, 0.0, logprobs))


def _scaled(logits: jax.Array, temperature: jax.Array) -> jax.Array:
    """With the largest at 0. Temperature 0 reports the raw model's logprobs."""
    inverse = jnp.where(temperature == 0, 1.0, 1 / jnp.maximum(temperature, COLDEST))
    return (logits - logits.max(axis=1, keepdims=True)) * inverse[:, None]


def _draw_row(key: jax.Array, ranges: jax.Array) -> jax.Array:
    """`ranges` is the mass of each token, as [ranges, TOKENS_PER_RANGE]."""
    range_key, token_key = jax.random.split(jax.random.wrap_key_data(key, impl="threefry2x32"))
    chosen = jax.random.categorical(range_key, jnp.log(ranges.sum(axis=1)))
    return chosen * TOKENS_PER_RANGE + jax.random.categorical(token_key, jnp.log(ranges[chosen]))


def _truncated(logits: jax.Array, mass: jax.Array, draws: Draws) -> jax.Array:
    """The mass of the tokens that top-k and then top-p keep, and 0 for the others."""
    bits = jax.lax.bitcast_convert_type(logits, jnp.uint32)
    is_negative = bits >> 31
    order = jnp.where(is_negative, ~bits, bits | jnp.uint32(1 << 31))  # Whole numbers in the order of the logits.

    top_k = jnp.where(draws.top_k > 0, draws.top_k, logits.shape[1])
    in_top_k = _fewest(order, lambda kept: kept.sum(axis=1) >= top_k)
    mass = jnp.where(in_top_k, mass, 0.0)

    # The likeliest token has a mass of 1, and is always kept.
    top_p_mass = jnp.maximum(draws.top_p * mass.sum(axis=1), 1.0)
    wanted = jnp.where(draws.top_p < 1, top_p_mass, jnp.inf)
    in_top_p = _fewest(order, lambda kept: jnp.where(kept, mass, 0.0).sum(axis=1) >= wanted)
    return jnp.where(in_top_p, mass, 0.0)


def _fewest(order: jax.Array, enough: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Marks the fewest top tokens that are `enough`, or else all. The threshold is found bit by bit, without a sort."""

    def try_bit(threshold: jax.Array, bit: jax.Array) -> tuple[jax.Array, None]:
        raised = threshold | bit
        return jnp.where(enough(order >= raised[:, None]), raised, threshold), None

    highest_bit_first = jnp.asarray(1 << np.arange(32, dtype=np.uint32)[::-1])
    threshold, _ = jax.lax.scan(try_bit, jnp.zeros(len(order), jnp.uint32), highest_bit_first)
    return order >= threshold[:, None]
