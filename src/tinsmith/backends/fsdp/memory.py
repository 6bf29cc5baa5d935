"""What FSDP's weights and full models take on each rank."""

import torch

from tinsmith.backends.memory import SNAPSHOTS, STATE_BYTES
from tinsmith.families.description import ModelDescription
from tinsmith.weights.parameters import count_weights
from tinsmith.weights.quantized import frozen_bytes, unpacking_bytes

GATHERED_LAYERS = 3
"""A layer, the next one, and the buffer that it arrives in."""


def gathered_weights(arch: ModelDescription, shards: int) -> int:
    """How many weights FSDP holds whole during a pass: a few layers, and all that is outside the layers."""
    if shards == 1:
        return 0
    return count_weights(arch.with_layers(arch.layers[:GATHERED_LAYERS]))


def passing_bytes(arch: ModelDescription, dtype: torch.dtype, shards: int) -> int:
    """What the base model takes only during a pass: the weights that FSDP has gathered, and those that are unpacked."""
    unpacked = unpacking_bytes(arch, dtype.itemsize)
    if shards == 1:
        return unpacked
    return unpacked + frozen_bytes(arch.with_layers(arch.layers[:GATHERED_LAYERS]), dtype.itemsize)


def full_model_bytes(arch: ModelDescription, dtype: torch.dtype, shards: int, snapshot_weights: int) -> int:
    """`arch` is a tensor-parallel part, and `snapshot_weights` is how many weights the sampler holds of one model."""
    float32 = torch.float32.itemsize
    # Beside the float32 state: the weights that passes read, and their gradient of one pass.
    state = count_weights(arch) * (STATE_BYTES + 2 * dtype.itemsize) // shards
    unscattered_gradients = gathered_weights(arch, shards) * (float32 + dtype.itemsize)
    if arch.classifier:
        return state + unscattered_gradients
    head_gradient = arch.vocab_size * arch.hidden_size * float32
    snapshots = SNAPSHOTS * snapshot_weights * dtype.itemsize
    return state + unscattered_gradients + head_gradient + snapshots
