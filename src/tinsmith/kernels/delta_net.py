"""A gated delta net's convolution and recurrence over sequences packed end to end.

The recurrence is plain torch, but in bfloat16 on a GPU, where `delta_net_fla` has it.
No sequence's rows enter another's arithmetic, not even times zero, since a tenant's numbers may be NaN.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tinsmith.batching.forest import Forest
from tinsmith.families.delta_net import L2_EPS, DeltaNetConfig
from tinsmith.families.description import ModelDescription
from tinsmith.kernels import exact, upload, uses_triton
from tinsmith.kernels.convolution import convolve
from tinsmith.kernels.delta_net_common import DeltaInputs, StateCache, StateSpans, Taps
from tinsmith.kernels.grouping import group_by_length
from tinsmith.kernels.reordering import Reordering

CHUNK = 64
"""How many tokens the recurrence takes in one step."""
IN_ORDER_TOKENS = 256
"""A prefill of no longer sequences goes token by token: that kernel ends before those for chunks are all launched."""


class _Group(NamedTuple):
    """Sequences of like length, which are computed side by side."""

    sequences: Tensor
    rows: Tensor
    """[sequences, width]. A shorter sequence repeats its last row."""
    is_real: Tensor
    """[sequences, width, 1]: false for those repeats."""


class DeltaPacking:
    """Where the sequences of a packed batch lie, as the delta nets need it. All layers share one."""

    def __init__(self, lengths: np.ndarray, conv_width: int, device: torch.device) -> None:
        self.count = len(lengths)
        self._lengths = lengths
        self._device = device
        starts = np.cumsum(lengths) - lengths
        sequence_of_row = np.repeat(np.arange(self.count), lengths)
        positions = np.arange(lengths.sum()) - starts[sequence_of_row]
        earlier = conv_width - 1

        def conv_rows(sequences: np.ndarray, positions: np.ndarray) -> np.ndarray:
            """Rows of the batch. Positions before 0 lie after the batch, among the inputs that the states hold."""
            in_state = len(sequence_of_row) + (sequences + 1) * earlier + positions
            return np.where(positions < 0, in_state, starts[sequences] + positions)

        self.taps = Taps(conv_rows(sequence_of_row, positions + np.arange(-earlier, 1)[:, None]), device)
        last_positions = lengths[:, None] + np.arange(-earlier, 0)
        self.last_inputs = upload(conv_rows(np.arange(self.count)[:, None], last_positions), device)
        """[sequences, conv_width - 1]: what the next token's convolution will need."""

    @cached_property
    def offsets(self) -> tuple[Tensor, Tensor]:
        """Where each sequence starts, and where the last one ends: on the device, and on the host."""
        offsets = np.concatenate([[0], np.cumsum(self._lengths)]).astype(np.int64)
        return upload(offsets, self._device), torch.from_numpy(offsets)

    @cached_property
    def groups(self) -> tuple[list[_Group], Tensor]:
        """The groups, and where each row of the batch lies among all of theirs."""
        sequence_of_row = np.repeat(np.arange(self.count), self._lengths)
        all_rows, order = group_by_length(self._lengths)
        groups = []
        for rows in all_rows:
            sequences = sequence_of_row[rows[:, 0]]
            is_real = np.arange(rows.shape[1]) < self._lengths[sequences, None]
            groups.append(_Group(*(upload(part, self._device) for part in (sequences, rows, is_real[..., None]))))
        return groups, upload(order, self._device)


class _Level(NamedTuple):
    """The nodes of one depth in a forest, which are computed together as if they were sequences."""

    row_count: int
    packing: DeltaPacking
    parents: Tensor
    """For each node, its parent's index in the level above. Roots have no use for them."""


class DeltaTreePacking:
    """The same for sequences that share prefixes: a branch goes on from its parent's memory and last inputs."""

    def __init__(self, forest: Forest, conv_width: int, device: torch.device) -> None:
        self.taps = _tree_taps(forest, conv_width, device)
        nodes = forest.nodes()
        self.levels: list[_Level] = []
        for depth in range(1 if forest.stem else 0, nodes.depths.max() + 1):
            own = nodes.depths == depth
            parents = upload(np.searchsorted(np.flatnonzero(nodes.depths == depth - 1), nodes.parents[own]), device)
            lengths = nodes.lengths[own]
            self.levels.append(_Level(int(lengths.sum()), DeltaPacking(lengths, conv_width, device), parents))
        row_depths = nodes.depths.repeat(nodes.lengths)[forest.stem :]
        self.by_level = Reordering(np.argsort(row_depths, kind="stable"), device)


def _tree_taps(forest: Forest, conv_width: int, device: torch.device) -> Taps:
    """After the batch's rows come the last inputs of a stem, or else a row that stands for zeros."""
    taps = np.stack([forest.ancestors(distance) for distance in reversed(range(conv_width))])[:, forest.stem :]
    rows = taps.shape[1]
    if not forest.stem:
        return Taps(np.where(taps < 0, rows, taps), device)
    taps -= forest.stem
    stem_inputs = conv_width - 1
    return Taps(np.where(taps < 0, rows + stem_inputs + taps, taps), device, stem_inputs)


AnyDeltaPacking = DeltaPacking | DeltaTreePacking


def pack_for_delta_nets(
    arch: ModelDescription, lengths: np.ndarray, device: torch.device, forest: Forest | None = None
) -> AnyDeltaPacking | None:
    """`None` for a model that has none. A batch whose sequences share prefixes brings its `forest`."""
    if not arch.delta_nets:
        return None
    if forest is not None:
        return DeltaTreePacking(forest, arch.delta_nets[0].conv_width, device)
    return DeltaPacking(lengths, arch.delta_nets[0].conv_width, device)


def packed_delta_net(config: DeltaNetConfig, inputs: DeltaInputs, packing: AnyDeltaPacking) -> Tensor:
    """What each token reads from the memory, as [tokens, value heads, value_dim]. Every sequence starts afresh."""
    if isinstance(packing, DeltaTreePacking):
        output, _ = tree_delta_net(config, inputs, packing)
        return output
    mixed = convolve(inputs.qkv, inputs.filters, packing.taps)
    output, _ = _recur(config, mixed, inputs, packing, memory=None)
    return output


def tree_delta_net(
    config: DeltaNetConfig,
    inputs: DeltaInputs,
    packing: DeltaTreePacking,
    memory: Tensor | None = None,  # [1, value heads, key_dim, value_dim], at the end of a stem
    stem_inputs: Tensor | None = None,  # [conv_width - 1, channels], its last ones
) -> tuple[Tensor, Tensor]:
    """What each token reads, and the memories that the deepest nodes end with.

    It goes a level at a time. Autograd adds up what the branches owe to the memory that they started from.
    """
    conv_inputs = inputs.qkv if stem_inputs is None else torch.cat([inputs.qkv, stem_inputs])
    by_row = convolve(conv_inputs, inputs.filters, packing.taps), inputs.log_decay, inputs.beta
    sizes = [level.row_count for level in packing.levels]
    by_level = [packing.by_level.apply(tensor).split(sizes) for tensor in by_row]
    outputs = []
    for level, mixed, log_decay, beta in zip(packing.levels, *by_level, strict=True):
        if memory is None:
            memory = beta.new_zeros(level.packing.count, *config.state.memory_shape)
        else:
            memory = memory.index_select(0, level.parents)
        output, memory = _recur(config, mixed, inputs._replace(log_decay=log_decay, beta=beta), level.packing, memory)
        outputs.append(output)
    assert memory is not None
    return packing.by_level.undo(torch.cat(outputs)), memory


class CachedDeltaNet:
    """The decoder's `Recur` in sampling: each sequence goes on from one state of the cache, and leaves another.

    It is made once for a batch, and called for each delta net.
    """

    def __init__(self, cache: StateCache, spans: StateSpans) -> None:
        self._cache = cache
        self._packing = DeltaPacking(spans.counts, cache.config.conv_width, cache.device)
        self._sources = upload(spans.sources.astype(np.int64), cache.device)
        self._targets = upload(spans.targets.astype(np.int64), cache.device)
        self._fresh = upload(np.flatnonzero(spans.starts == 0), cache.device)
        self._in_order = uses_triton(cache.device) and int(spans.counts.max()) <= IN_ORDER_TOKENS
        if uses_triton(cache.device):
            from tinsmith.kernels.delta_net_triton import settle_states

            settle_states(cache, spans)

    def __call__(self, index: int, inputs: DeltaInputs) -> Tensor:
        memories, stored_inputs = self._cache.layer(index)
        conv_inputs = torch.cat([inputs.qkv, self._read(stored_inputs).flatten(0, 1)])
        stored_inputs.index_copy_(0, self._targets, conv_inputs[self._packing.last_inputs])
        mixed = convolve(conv_inputs, inputs.filters, self._packing.taps)
        output, memory = _recur(self._cache.config, mixed, inputs, self._packing, self._read(memories), self._in_order)
        assert memory is not None
        memories.index_copy_(0, self._targets, memory)
        return output

    def _read(self, stored: Tensor) -> Tensor:
        return stored.index_select(0, self._sources).index_fill_(0, self._fresh, 0)


def _recur(
    config: DeltaNetConfig,
    mixed: Tensor,  # [tokens, channels]: the convolution's output
    inputs: DeltaInputs,  # Of its `qkv`, only the type counts.
    packing: DeltaPacking,
    memory: Tensor | None,  # float32 [sequences, value heads, key_dim, value_dim]. It may be overwritten.
    in_order: bool = False,  # Token by token, as the exact mode always goes.
) -> tuple[Tensor, Tensor | None]:
    """What each token reads. Given the `memory` that each sequence starts with, also the one that it ends with."""
    if not (in_order or exact.ENABLED) or inputs.filters.requires_grad:
        return _recur_in_chunks(config, mixed, inputs, packing, memory)
    from tinsmith.kernels.delta_net_triton import delta_rule_in_order

    last_memory = inputs.beta.new_zeros(packing.count, *config.state.memory_shape)
    if memory is not None:
        last_memory.copy_(memory.detach())
    output = delta_rule_in_order(config, mixed, inputs, packing.offsets[0], last_memory)
    if mixed.requires_grad:  # The chunks then serve only for the backward pass.
        chunked_output, chunked_memory = _recur_in_chunks(config, mixed, inputs, packing, memory)
        output = exact.with_value(chunked_output, output)
        if chunked_memory is not None:
            last_memory = exact.with_value(chunked_memory, last_memory)
    return output, None if memory is None else last_memory


def _recur_in_chunks(
    config: DeltaNetConfig, mixed: Tensor, inputs: DeltaInputs, packing: DeltaPacking, memory: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    dtype = inputs.qkv.dtype
    if mixed.is_cuda and dtype == torch.bfloat16:  # In float32, fla's products would be rounded to TF32.
        from tinsmith.kernels.delta_net_fla import delta_rule

        return delta_rule(config, mixed.to(dtype), inputs, packing.offsets, memory)

    q, k, v = mixed.float().split(config.qkv_widths, dim=1)
    q = _unit_heads(q, config) * config.key_dim**-0.5
    k = _unit_heads(k, config)
    v = v.unflatten(1, (config.num_value_heads, config.value_dim))
    groups, order = packing.groups
    outputs = []
    for sequences, rows, is_real in groups:
        # Padding neither decays the memory nor writes to it.
        log_decay = torch.where(is_real, inputs.log_decay[rows], 0)
        beta = torch.where(is_real, inputs.beta[rows], 0)
        by_head = [x.transpose(1, 2) for x in (q[rows], k[rows], v[rows], log_decay, beta)]
        own_memory = q.new_zeros(len(rows), *config.state.memory_shape) if memory is None else memory[sequences]
        read = []
        for chunk in zip(*(x.split(CHUNK, dim=2) for x in by_head), strict=True):
            output, own_memory = _delta_rule(own_memory, *chunk)
            read.append(output)
        outputs.append(torch.cat(read, dim=2).transpose(1, 2).flatten(0, 1))
        if memory is not None:
            memory[sequences] = own_memory
    return torch.cat(outputs).index_select(0, order).to(dtype), memory


def _unit_heads(x: Tensor, config: DeltaNetConfig) -> Tensor:
    """Queries or keys of length 1, repeated for each value head that they serve."""
    heads = x.unflatten(1, (config.num_key_heads, config.key_dim))
    heads = heads * torch.rsqrt(heads.square().sum(2, keepdim=True) + L2_EPS)
    return heads.repeat_interleave(config.num_value_heads // config.num_key_heads, dim=1)


def _delta_rule(
    memory: Tensor,  # [sequences, heads, key_dim, value_dim]
    q: Tensor,  # [sequences, heads, tokens, key_dim]
    k: Tensor,  # [sequences, heads, tokens, key_dim]
    v: Tensor,  # [sequences, heads, tokens, value_dim]
    log_decay: Tensor,  # [sequences, heads, tokens]
    beta: Tensor,  # [sequences, heads, tokens]
) -> tuple[Tensor, Tensor]:
    """What a chunk's tokens read, and the memory after them.

    Token i adds `outer(k[i], update[i])` to the memory, where its update is `beta[i] * (v[i] - k[i] @ memory)`.
    That depends on the updates before it in the chunk, so all of them are the solution of one triangular system.
    """
    total = log_decay.cumsum(-1)
    is_later = torch.ones(total.shape[-1], total.shape[-1], dtype=torch.bool, device=total.device).triu(1)
    decay_between = (total[..., :, None] - total[..., None, :]).masked_fill(is_later, -torch.inf).exp()
    decay_since_start = total.exp()[..., None]
    decay_until_end = decay_between[..., -1, :, None]
    beta = beta[..., None]

    errors = beta * (v - decay_since_start * (k @ memory))
    overlaps = beta * decay_between * (k @ k.mT)
    updates = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)

    output = decay_since_start * (q @ memory) + (decay_between * (q @ k.mT)) @ updates
    memory = decay_since_start[..., -1:, :] * memory + (decay_until_end * k).mT @ updates
    return output, memory
