"""A gated delta net's convolution and recurrence over sequences packed end to end, in plain torch.

No sequence's rows enter another's arithmetic, not even times zero, since a tenant's numbers may be NaN.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tinsmith.families.delta_net import L2_EPS, DeltaNetConfig
from tinsmith.families.description import ModelDescription
from tinsmith.kernels import upload
from tinsmith.kernels.delta_net_common import DeltaInputs, StateCache, StateSpans
from tinsmith.kernels.grouping import group_by_length

CHUNK = 64
"""How many tokens the recurrence takes in one step."""


class States(NamedTuple):
    """One layer's recurrent state for each sequence of a batch."""

    memory: Tensor
    """float32 [sequences, value heads, key_dim, value_dim]"""
    conv_inputs: Tensor
    """[sequences, conv_width - 1, channels]"""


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
        starts = np.cumsum(lengths) - lengths
        sequence_of_row = np.repeat(np.arange(self.count), lengths)
        positions = np.arange(lengths.sum()) - starts[sequence_of_row]
        earlier = conv_width - 1

        def conv_rows(sequences: np.ndarray, positions: np.ndarray) -> Tensor:
            """Rows of the batch. Positions before 0 lie after the batch, among the states' `conv_inputs`."""
            in_state = len(sequence_of_row) + (sequences + 1) * earlier + positions
            return upload(np.where(positions < 0, in_state, starts[sequences] + positions), device)

        self.taps = conv_rows(sequence_of_row, positions + np.arange(-earlier, 1)[:, None])
        """[conv_width, rows]: what each entry of a filter multiplies."""
        self.last_inputs = conv_rows(np.arange(self.count)[:, None], lengths[:, None] + np.arange(-earlier, 0))
        """[sequences, conv_width - 1]: what the next token's convolution will need."""

        groups, order = group_by_length(lengths)
        self.order = upload(order, device)
        self.groups = []
        for rows in groups:
            sequences = sequence_of_row[rows[:, 0]]
            is_real = np.arange(rows.shape[1]) < lengths[sequences, None]
            self.groups.append(_Group(*(upload(part, device) for part in (sequences, rows, is_real[..., None]))))


def pack_for_delta_nets(arch: ModelDescription, lengths: np.ndarray, device: torch.device) -> DeltaPacking | None:
    """`None` for a model that has none."""
    if not arch.delta_nets:
        return None
    return DeltaPacking(lengths, arch.delta_nets[0].conv_width, device)


def packed_delta_net(config: DeltaNetConfig, inputs: DeltaInputs, packing: DeltaPacking) -> Tensor:
    """What each token reads from the memory, as [tokens, value heads, value_dim]. Every sequence starts afresh."""
    state = config.state
    memory = inputs.log_decay.new_zeros(1).expand(packing.count, *state.memory_shape)
    conv_inputs = inputs.qkv.new_zeros(1).expand(packing.count, *state.conv_shape)
    output, _ = _continue_sequences(config, inputs, packing, States(memory, conv_inputs), keep_states=False)
    return output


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

    def __call__(self, index: int, inputs: DeltaInputs) -> Tensor:
        stored = self._cache.layer(index)
        before = States(*(part.index_select(0, self._sources).index_fill_(0, self._fresh, 0) for part in stored))
        output, after = _continue_sequences(self._cache.config, inputs, self._packing, before, keep_states=True)
        for part, values in zip(stored, after, strict=True):
            part.index_copy_(0, self._targets, values)
        return output


def _continue_sequences(
    config: DeltaNetConfig, inputs: DeltaInputs, packing: DeltaPacking, states: States, keep_states: bool
) -> tuple[Tensor, States]:
    """The output, and with `keep_states` the states after each sequence's last token. It overwrites the memory then."""
    conv_inputs = torch.cat([inputs.qkv, states.conv_inputs.flatten(0, 1)])
    q, k, v = _convolve(conv_inputs, inputs.filters, packing.taps).split(config.qkv_widths, dim=1)
    q = _unit_heads(q, config) * config.key_dim**-0.5
    k = _unit_heads(k, config)
    v = v.unflatten(1, (config.num_value_heads, config.value_dim))

    outputs = []
    for sequences, rows, is_real in packing.groups:
        # Padding neither decays the memory nor writes to it.
        log_decay = torch.where(is_real, inputs.log_decay[rows], 0)
        beta = torch.where(is_real, inputs.beta[rows].float(), 0)
        by_head = [x.transpose(1, 2) for x in (q[rows], k[rows], v[rows], log_decay, beta)]
        memory = states.memory[sequences]
        read = []
        for chunk in zip(*(x.split(CHUNK, dim=2) for x in by_head), strict=True):
            output, memory = _delta_rule(memory, *chunk)
            read.append(output)
        outputs.append(torch.cat(read, dim=2).transpose(1, 2).flatten(0, 1))
        if keep_states:
            states.memory[sequences] = memory
    if keep_states:
        states = States(states.memory, conv_inputs[packing.last_inputs])
    return torch.cat(outputs).index_select(0, packing.order).to(inputs.qkv.dtype), states


def _convolve(conv_inputs: Tensor, filters: Tensor, taps: Tensor) -> Tensor:
    """The depthwise convolution and its SiLU, in float32."""
    weights = filters.squeeze(1).T.float()
    terms = [conv_inputs.index_select(0, rows) * weight for rows, weight in zip(taps, weights, strict=True)]
    return F.silu(sum(terms[1:], start=terms[0]))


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
