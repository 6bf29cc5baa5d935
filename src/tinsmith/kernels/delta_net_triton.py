"""A delta net token by token, on a GPU: a decode step, and in the exact mode prefill and training too."""

import triton
import triton.language as tl
from torch import Tensor

from tinsmith.families.delta_net import L2_EPS, DeltaNetConfig
from tinsmith.kernels.delta_net_common import DeltaInputs, StateCache
from tinsmith.kernels.early_launch import await_inputs, early_launch
from tinsmith.kernels.pointwise_triton import load_float

CONV_BLOCK = 512
VALUE_BLOCK = 64
"""How many of a memory's columns one program updates."""


class DecodeDeltaNet:
    """The decoder's `Recur` for one row per sequence, with the indices on the device, as a CUDA graph needs them.

    Each state is read and written once, where it lies in the cache.
    """

    def __init__(self, cache: StateCache, positions: Tensor, states: Tensor) -> None:
        self._cache = cache
        self._positions = positions
        self._states = states

    def __call__(self, index: int, inputs: DeltaInputs) -> Tensor:
        config = self._cache.config
        rows, channels = inputs.qkv.shape
        where = self._positions, self._states, self._cache.addresses, index * self._cache.count
        mixed = inputs.qkv.new_empty(rows, channels)
        _convolve[rows, triton.cdiv(channels, CONV_BLOCK)](
            inputs.qkv.contiguous(),
            inputs.filters,
            mixed,
            *where,
            CHANNELS=channels,
            WIDTH=config.conv_width,
            BLOCK=CONV_BLOCK,
            **early_launch(mixed.device),
        )
        return _launch(config, mixed, inputs, rows, None, None, *where)


def delta_rule_in_order(
    config: DeltaNetConfig,
    mixed: Tensor,  # [tokens, channels]: the convolution's output
    inputs: DeltaInputs,
    offsets: Tensor,  # [sequences + 1]: where each starts
    memory: Tensor,  # float32 [sequences, value heads, key_dim, value_dim]: updated in place
) -> Tensor:
    """What each token reads, with the same bits as if it had been decoded. There is no backward pass."""
    return _launch(config, mixed.contiguous(), inputs, len(memory), offsets, memory, None, None, None, 0)


def _launch(
    config: DeltaNetConfig, mixed: Tensor, inputs: DeltaInputs, sequences: int, *where: Tensor | int | None
) -> Tensor:
    output = inputs.qkv.new_empty(len(mixed), config.num_value_heads, config.value_dim)
    _update_memory[sequences, config.num_value_heads, triton.cdiv(config.value_dim, VALUE_BLOCK)](
        mixed,
        inputs.log_decay.contiguous(),
        inputs.beta.contiguous(),
        output,
        *where,
        KEY_HEADS=config.num_key_heads,
        VALUE_HEADS=config.num_value_heads,
        KEY_DIM=config.key_dim,
        VALUE_DIM=config.value_dim,
        KEY_BLOCK=triton.next_power_of_2(config.key_dim),
        VALUE_BLOCK=VALUE_BLOCK,
        EPS=L2_EPS,
        SCALE=config.key_dim**-0.5,
        enable_fp_fusion=False,  # Both uses must round alike.
        **early_launch(mixed.device),
    )
    return output


@triton.jit(do_not_specialize=["first_state"])
def _convolve(
    qkv: tl.tensor,  # [rows, CHANNELS]
    filters: tl.tensor,  # [CHANNELS, WIDTH]
    mixed: tl.tensor,  # out: [rows, CHANNELS]
    positions: tl.tensor,  # [rows]
    states: tl.tensor,  # [rows]
    addresses: tl.tensor,  # [2]: where the cache's memories and convolution inputs are
    first_state: tl.tensor,  # this layer's, counted over all layers
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The convolution and its SiLU for some channels of one row. The stored inputs move on by one token."""
    await_inputs()
    row = tl.program_id(0)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = channels < CHANNELS
    has_history = tl.load(positions + row) > 0
    state = (first_state + tl.load(states + row)).to(tl.int64)
    stored = tl.load(addresses + 1).to(tl.pointer_type(qkv.dtype.element_ty))
    stored += state * (WIDTH - 1) * CHANNELS + channels

    # From the oldest input to the newest, as in prefill. Each takes the place of the one before it.
    total = tl.zeros((BLOCK,), tl.float32)
    for entry in tl.static_range(WIDTH):
        if entry < WIDTH - 1:
            value = tl.load(stored + entry * CHANNELS, mask & has_history, 0.0)
        else:
            value = tl.load(qkv + row * CHANNELS + channels, mask, 0.0)
        total += value.to(tl.float32) * tl.load(filters + channels * WIDTH + entry, mask, 0.0).to(tl.float32)
        if entry > 0:
            tl.debug_barrier()  # The compiler may give an entry's load and its store to different threads.
            tl.store(stored + (entry - 1) * CHANNELS, value, mask)
    tl.store(mixed + row * CHANNELS + channels, total * tl.sigmoid(total), mask)


@triton.jit(do_not_specialize=["first_state"])
def _update_memory(
    mixed: tl.tensor,  # [rows, channels]: queries, then keys, then values
    log_decay: tl.tensor,  # float32 [rows, VALUE_HEADS]
    beta: tl.tensor,  # float32 [rows, VALUE_HEADS]
    output: tl.tensor,  # out: [rows, VALUE_HEADS, VALUE_DIM]
    offsets: tl.tensor,  # [sequences + 1], or None in a decode step, where each row is a sequence
    memories: tl.tensor,  # float32 [sequences, VALUE_HEADS, KEY_DIM, VALUE_DIM], or None in a decode step
    positions: tl.tensor,  # In a decode step: [rows]
    states: tl.tensor,  # In a decode step: [rows]
    addresses: tl.tensor,  # In a decode step: [2]
    first_state: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    EPS: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    """The delta rule for some columns of one head's memory, over one sequence's rows. No column depends on another."""
    await_inputs()
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    sequence = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    key_head = head // (VALUE_HEADS // KEY_HEADS)
    key_channels = tl.arange(0, KEY_BLOCK)
    value_channels = tl.program_id(2) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    is_key = key_channels < KEY_DIM
    is_value = value_channels < VALUE_DIM
    mask = is_key[:, None] & is_value[None, :]

    if offsets is None:
        first_row = sequence
        count = 1
        stored = tl.multiple_of(tl.load(addresses).to(tl.pointer_type(tl.float32)), 16)
        state = (first_state + tl.load(states + sequence)).to(tl.int64)
        has_history = mask & (tl.load(positions + sequence) > 0)
    else:
        first_row = tl.load(offsets + sequence)
        count = (tl.load(offsets + sequence + 1) - first_row).to(tl.int32)
        stored = memories
        state = sequence
        has_history = mask
    stored += ((state * VALUE_HEADS + head) * KEY_DIM + key_channels[:, None]) * VALUE_DIM + value_channels[None, :]

    memory = tl.load(stored, has_history, 0.0)
    for step in range(count):
        row = mixed + (first_row + step) * (2 * KEYS + VALUE_HEADS * VALUE_DIM)
        rate = (first_row + step) * VALUE_HEADS + head
        q = load_float(row + key_head * KEY_DIM + key_channels, is_key)
        k = load_float(row + KEYS + key_head * KEY_DIM + key_channels, is_key)
        v = load_float(row + 2 * KEYS + head * VALUE_DIM + value_channels, is_value)
        q *= tl.rsqrt(tl.sum(q * q) + EPS) * SCALE
        k *= tl.rsqrt(tl.sum(k * k) + EPS)
        memory *= tl.exp(tl.load(log_decay + rate))
        update = tl.load(beta + rate) * (v - tl.sum(memory * k[:, None], 0))
        memory += k[:, None] * update[None, :]
        tl.store(output + rate * VALUE_DIM + value_channels, tl.sum(memory * q[:, None], 0), is_value)
    tl.store(stored, memory, mask)
