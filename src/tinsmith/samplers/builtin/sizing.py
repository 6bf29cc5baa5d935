"""Dividing the sampler's memory between KV pages, recurrent states and adapters."""

import math
from dataclasses import dataclass

from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.samplers.builtin.hybrid_cache import FEWEST_STATES
from tinsmith.weights.parameters import count_adapter_weights

STATE_SHARE = 0.7
"""The most that recurrent states take. One is as large as the keys and values of about 1,500 tokens in Qwen3.5."""
RUNNING_SHARE = 0.875
"""Of the states, how many the running batch may hold. The others are left for prefills and saved prefixes."""
ADAPTER_BYTES_PER_CACHE_BYTE = 0.25
"""How much device memory the snapshots' adapters may keep, beside the KV cache and in proportion to it."""
USUAL_RANK = 32
"""The SDK's default."""
ADAPTER_SNAPSHOTS = 2
"""The sampler holds one of a run's snapshots while it takes in the next."""


@dataclass(frozen=True)
class StateRoom:
    """How many recurrent states the scheduler gets, and what follows from that."""

    states: int
    max_sequences: int
    page_bytes: int
    """What is left for the KV pages."""


def state_bytes(arch: ModelDescription, itemsize: int) -> int:
    """The size of one sequence's recurrent state, over all layers. `itemsize` is that of the model's number type."""
    states = [delta_net.state for delta_net in arch.delta_nets]
    float32_numbers = sum(math.prod(state.memory_shape) for state in states)
    return 4 * float32_numbers + itemsize * sum(math.prod(state.conv_shape) for state in states)


def room_for_states(
    arch: ModelDescription, itemsize: int, max_sequences: int, cache_bytes: int, pending_updates: bool = False
) -> StateRoom:
    """`arch` is one device's part of the model. The runner keeps one more state for itself.

    Triton's kernels keep `pending_updates` with each state.
    """
    if not arch.delta_nets:
        return StateRoom(0, max_sequences, cache_bytes)
    each = state_bytes(arch, itemsize)
    if pending_updates:
        each += 4 * sum(math.prod(delta_net.state.pending_shape) for delta_net in arch.delta_nets)
    affordable = int(cache_bytes * STATE_SHARE) // each - 1
    if affordable < FEWEST_STATES:
        needed = math.ceil((FEWEST_STATES + 1) * each / STATE_SHARE)
        raise UserError(f"The sampler's cache needs at least {needed} bytes, and only {cache_bytes} are free.")
    # Each sequence may have a saved prompt and a saved reply beside its own state.
    states = min(affordable, 3 * max_sequences + FEWEST_STATES)
    return StateRoom(states, min(max_sequences, int(states * RUNNING_SHARE)), cache_bytes - (states + 1) * each)


def usual_snapshot_bytes(arch: ModelDescription, itemsize: int) -> int:
    """What one RL run's snapshots take in the sampler."""
    return ADAPTER_SNAPSHOTS * USUAL_RANK * count_adapter_weights(arch, rank=1) * itemsize


def room_for_adapters(arch: ModelDescription, itemsize: int, cache_bytes: int) -> int:
    """The bytes beyond which idle snapshots move to host memory. The memory plan gives adapters on experts more."""
    share = int(cache_bytes * ADAPTER_BYTES_PER_CACHE_BYTE)
    if arch.mixtures:
        return max(share, usual_snapshot_bytes(arch, itemsize))
    return share
