"""A delta net token by token, on a GPU: a decode step, and in the exact mode prefill and training too.

A decode step's time goes into moving memories. So it writes one only at every fourth position. In between, it stores
the token's *pending update*, which is 64 times smaller, and later steps apply that again after loading the memory.
They repeat the same arithmetic, and so get the same bits. An update of zeros changes nothing.
"""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.families.delta_net import L2_EPS, PENDING_UPDATES, DeltaNetConfig
from tinsmith.kernels import upload
from tinsmith.kernels.delta_net_common import DeltaInputs, StateCache, StateSpans
from tinsmith.kernels.early_launch import await_inputs, early_launch
from tinsmith.kernels.pointwise_triton import load_float

CONV_BLOCK = 512
TILE = dict(VALUE_BLOCK=32, num_warps=4)
"""One program updates this many of a memory's columns. No column depends on another."""
PENDING = tl.constexpr(PENDING_UPDATES)
EPS = tl.constexpr(L2_EPS)


class DecodeDeltaNet:
    """The decoder's `Recur` for one row per sequence, with the indices on the device, as a CUDA graph needs them.

    Each state is read once, where it lies in the cache.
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
        return _read_memories(_decode, config, mixed, inputs, rows, *where)


def delta_rule_in_order(
    config: DeltaNetConfig,
    mixed: Tensor,  # [tokens, channels]: the convolution's output
    inputs: DeltaInputs,
    offsets: Tensor,  # [sequences + 1]: where each starts
    memory: Tensor,  # float32 [sequences, value heads, key_dim, value_dim]: updated in place
) -> Tensor:
    """What each token reads, with the same bits as if it had been decoded. There is no backward pass."""
    return _read_memories(_walk, config, mixed.contiguous(), inputs, len(memory), offsets, memory)


def settle_states(cache: StateCache, spans: StateSpans) -> None:
    """Before a prefill, which knows only memories: leave its sources and targets without pending updates."""
    pending = cache.allocate().pending
    sources = np.unique(np.column_stack([spans.sources, spans.starts])[spans.starts > 0], axis=0)
    table = upload(sources.astype(np.int64), cache.device)
    layers = len(pending)
    # Also without any source, so that warming up compiles it.
    _launch(_settle, cache.config, len(sources) * layers, table, cache.addresses, layers, cache.count)
    settled = np.union1d(sources[:, 0], spans.targets).astype(np.int64)
    pending.index_fill_(1, upload(settled, cache.device), 0)


def _read_memories(
    kernel: triton.JITFunction,
    config: DeltaNetConfig,
    mixed: Tensor,
    inputs: DeltaInputs,
    sequences: int,
    *where: Tensor | int,
) -> Tensor:
    output = inputs.qkv.new_empty(len(mixed), config.num_value_heads, config.value_dim)
    _launch(kernel, config, sequences, mixed, inputs.log_decay.contiguous(), inputs.beta.contiguous(), output, *where)
    return output


def _launch(
    kernel: triton.JITFunction, config: DeltaNetConfig, memories: int, first: Tensor, *others: Tensor | int
) -> None:
    """Run a program for each block of columns of each head of each of the `memories`."""
    kernel[(memories * config.num_value_heads * triton.cdiv(config.value_dim, TILE["VALUE_BLOCK"]),)](
        first,
        *others,
        KEY_HEADS=config.num_key_heads,
        VALUE_HEADS=config.num_value_heads,
        KEY_DIM=config.key_dim,
        VALUE_DIM=config.value_dim,
        KEY_BLOCK=triton.next_power_of_2(config.key_dim),
        **TILE,
        enable_fp_fusion=False,  # All the kernels must round alike.
        **early_launch(first.device),
    )


@triton.jit(do_not_specialize=["first_state"])
def _convolve(
    qkv: tl.tensor,  # [rows, CHANNELS]
    filters: tl.tensor,  # [CHANNELS, WIDTH]
    mixed: tl.tensor,  # out: [rows, CHANNELS]
    positions: tl.tensor,  # [rows]
    states: tl.tensor,  # [rows]
    addresses: tl.tensor,  # [3]: where the cache's tensors are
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
    stored = tl.multiple_of(tl.load(addresses + 1).to(tl.pointer_type(qkv.dtype.element_ty)), 16)
    stored += state * (WIDTH - 1) * CHANNELS + channels

    values = ()  # type: tuple
    for entry in tl.static_range(WIDTH - 1):
        values += (tl.load(stored + entry * CHANNELS, mask & has_history, 0.0),)
    values += (tl.load(qkv + row * CHANNELS + channels, mask, 0.0),)
    total = tl.zeros((BLOCK,), tl.float32)
    for entry in tl.static_range(WIDTH):  # From the oldest input to the newest, as in prefill.
        total += values[entry].to(tl.float32) * load_float(filters + channels * WIDTH + entry, mask)
    tl.debug_barrier()  # The compiler may give an entry's load and its store to different threads.
    for entry in tl.static_range(1, WIDTH):
        tl.store(stored + (entry - 1) * CHANNELS, values[entry], mask)
    tl.store(mixed + row * CHANNELS + channels, total * tl.sigmoid(total), mask)


@triton.jit
def _locate(
    VALUE_HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's memory and head, and in that its lines [KEY_BLOCK] and columns [VALUE_BLOCK]."""
    BLOCKS: tl.constexpr = (VALUE_DIM + VALUE_BLOCK - 1) // VALUE_BLOCK
    columns = tl.program_id(0) % BLOCKS * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    head = tl.program_id(0) // BLOCKS
    return (head // VALUE_HEADS).to(tl.int64), head % VALUE_HEADS, tl.arange(0, KEY_BLOCK), columns


@triton.jit
def _cells(
    lines: tl.tensor, columns: tl.tensor, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Their offsets in a head's memory, and the mask of those that exist."""
    return lines[:, None] * VALUE_DIM + columns[None, :], (lines[:, None] < KEY_DIM) & (columns[None, :] < VALUE_DIM)


@triton.jit
def _find_head(
    addresses: tl.tensor,  # [3]: where the cache's tensors are
    head: tl.tensor,  # counted over all layers and states
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where a head's memory and its pending updates begin in the cache."""
    memories = tl.multiple_of(tl.load(addresses).to(tl.pointer_type(tl.float32)), 16)
    pending = tl.load(addresses + 2).to(tl.pointer_type(tl.float32))
    return memories + head * KEY_DIM * VALUE_DIM, pending + head * PENDING * (KEY_DIM + VALUE_DIM + 1)


@triton.jit
def _count_pending(position: tl.tensor) -> tl.tensor:
    """How many updates are pending before the token at this position. The one at position 0 writes the memory."""
    return (position + PENDING) % (PENDING + 1)


@triton.jit
def _apply_pending(
    memory: tl.tensor,  # [KEY_BLOCK, VALUE_BLOCK]
    pending: tl.tensor,  # [PENDING, KEY_DIM + VALUE_DIM + 1]
    count: tl.tensor,
    lines: tl.tensor,
    columns: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> tl.tensor:
    """All are loaded before the first is needed, so that their latencies overlap."""
    loaded = ()  # type: tuple
    for number in tl.static_range(PENDING):
        entry = pending + number * (KEY_DIM + VALUE_DIM + 1)
        k = tl.load(entry + lines, (number < count) & (lines < KEY_DIM), 0.0)
        update = tl.load(entry + KEY_DIM + columns, (number < count) & (columns < VALUE_DIM), 0.0)
        loaded += ((k, update, tl.load(entry + KEY_DIM + VALUE_DIM, number < count, 0.0)),)
    for number in tl.static_range(PENDING):
        k, update, log_decay = loaded[number]
        memory = tl.fma(k[:, None], update[None, :], memory * tl.exp(log_decay))
    return memory


@triton.jit
def _load_token(
    mixed: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    lines: tl.tensor,
    columns: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """One head's query, key, value, log of the decay, and beta."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    mixed += row * (2 * KEYS + VALUE_HEADS * VALUE_DIM)
    key_head = head // (VALUE_HEADS // KEY_HEADS)
    q = load_float(mixed + key_head * KEY_DIM + lines, lines < KEY_DIM)
    k = load_float(mixed + KEYS + key_head * KEY_DIM + lines, lines < KEY_DIM)
    v = load_float(mixed + 2 * KEYS + head * VALUE_DIM + columns, columns < VALUE_DIM)
    return q, k, v, tl.load(log_decay + row * VALUE_HEADS + head), tl.load(beta + row * VALUE_HEADS + head)


@triton.jit
def _delta_rule(memory: tl.tensor, token: tl.tuple, KEY_DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tuple]:
    """The memory after a token, what that reads from it, and the three parts of its update."""
    q, k, v, log_decay, beta = token
    q *= tl.rsqrt(tl.sum(q * q) + EPS) * KEY_DIM**-0.5
    k *= tl.rsqrt(tl.sum(k * k) + EPS)
    memory *= tl.exp(log_decay)
    update = beta * (v - tl.sum(memory * k[:, None], 0))
    memory = tl.fma(k[:, None], update[None, :], memory)
    return memory, tl.sum(memory * q[:, None], 0), (k, update, log_decay)


@triton.jit(do_not_specialize=["first_state"])
def _decode(
    mixed: tl.tensor,  # [rows, channels]: queries, then keys, then values
    log_decay: tl.tensor,  # float32 [rows, VALUE_HEADS]
    beta: tl.tensor,  # float32 [rows, VALUE_HEADS]
    output: tl.tensor,  # out: [rows, VALUE_HEADS, VALUE_DIM]
    positions: tl.tensor,  # [rows]
    states: tl.tensor,  # [rows]
    addresses: tl.tensor,
    first_state: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    """One row's token."""
    await_inputs()
    row, head, lines, columns = _locate(VALUE_HEADS, VALUE_DIM, KEY_BLOCK, VALUE_BLOCK)
    cells, mask = _cells(lines, columns, KEY_DIM, VALUE_DIM)
    position = tl.load(positions + row)
    state = (first_state + tl.load(states + row)).to(tl.int64)
    stored, pending = _find_head(addresses, state * VALUE_HEADS + head, KEY_DIM, VALUE_DIM)
    stored += cells
    count = _count_pending(position)

    token = _load_token(mixed, log_decay, beta, row, head, lines, columns, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM)
    memory = tl.load(stored, mask & (position > 0), 0.0)
    memory = _apply_pending(memory, pending, tl.minimum(count, position), lines, columns, KEY_DIM, VALUE_DIM)
    memory, read, own_update = _delta_rule(memory, token, KEY_DIM)
    tl.store(output + (row * VALUE_HEADS + head) * VALUE_DIM + columns, read, columns < VALUE_DIM)
    if count == PENDING:
        tl.store(stored, memory, mask)
    else:
        k, update, own_log_decay = own_update
        entry = pending + count * (KEY_DIM + VALUE_DIM + 1)
        tl.store(entry + lines, k, lines < KEY_DIM)
        tl.store(entry + KEY_DIM + columns, update, columns < VALUE_DIM)
        tl.store(entry + KEY_DIM + VALUE_DIM, own_log_decay)


@triton.jit
def _walk(
    mixed: tl.tensor,  # These four are as in `_decode`.
    log_decay: tl.tensor,
    beta: tl.tensor,
    output: tl.tensor,
    offsets: tl.tensor,  # [sequences + 1]
    memories: tl.tensor,  # float32 [sequences, VALUE_HEADS, KEY_DIM, VALUE_DIM]
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    """All of one sequence's tokens."""
    await_inputs()
    sequence, head, lines, columns = _locate(VALUE_HEADS, VALUE_DIM, KEY_BLOCK, VALUE_BLOCK)
    cells, mask = _cells(lines, columns, KEY_DIM, VALUE_DIM)
    stored = memories + (sequence * VALUE_HEADS + head) * KEY_DIM * VALUE_DIM + cells
    first_row = tl.load(offsets + sequence)
    memory = tl.load(stored, mask, 0.0)
    for step in range((tl.load(offsets + sequence + 1) - first_row).to(tl.int32)):
        row = first_row + step
        token = _load_token(
            mixed, log_decay, beta, row, head, lines, columns, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM
        )
        memory, read, _ = _delta_rule(memory, token, KEY_DIM)
        tl.store(output + (row * VALUE_HEADS + head) * VALUE_DIM + columns, read, columns < VALUE_DIM)
    tl.store(stored, memory, mask)


@triton.jit(do_not_specialize=["layers", "state_count"])
def _settle(
    table: tl.tensor,  # [states, 2]: each one's number, and the position that it stands before
    addresses: tl.tensor,
    layers: tl.tensor,
    state_count: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    """Write the pending updates of one state in one layer to its memory. The caller then clears them."""
    await_inputs()
    job, head, lines, columns = _locate(VALUE_HEADS, VALUE_DIM, KEY_BLOCK, VALUE_BLOCK)
    entry = table + job // layers * 2
    count = _count_pending(tl.load(entry + 1))
    cells, mask = _cells(lines, columns, KEY_DIM, VALUE_DIM)
    mask &= count > 0
    state = job % layers * state_count + tl.load(entry)
    stored, pending = _find_head(addresses, state * VALUE_HEADS + head, KEY_DIM, VALUE_DIM)
    stored += cells
    memory = _apply_pending(tl.load(stored, mask, 0.0), pending, count, lines, columns, KEY_DIM, VALUE_DIM)
    tl.store(stored, memory, mask)
