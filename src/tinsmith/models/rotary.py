"""The cosines and sines by which attention rotates its queries and keys."""

import torch

from tinsmith.families.blocks import AttentionConfig
from tinsmith.families.description import ModelDescription
from tinsmith.families.rope import Rope
from tinsmith.families.vision import VisionConfig

RotaryKey = tuple[Rope, int]
Rotations = dict[RotaryKey, torch.Tensor]
"""For each kind of RoPE in a model, float32 [T, rotary_dim]: each token's cosines, then its sines."""


def rotary_key(attention: AttentionConfig) -> RotaryKey:
    """Layers with the same key share their rotation."""
    return attention.rope, attention.rotary_dim


class Rotary:
    """A model's RoPE frequencies on a device. Called with a batch's positions, it gives all layers their rotations."""

    def __init__(self, arch: ModelDescription, device: torch.device) -> None:
        keys = dict.fromkeys(rotary_key(attention) for attention in arch.attentions)
        self._frequencies = {
            (rope, width): torch.from_numpy(rope.frequencies(width)).to(device) for rope, width in keys
        }
        self._vision = arch.vision

    def __call__(self, positions: torch.Tensor) -> Rotations:
        """`positions` is [T], or in a batch with images [T, 3]."""
        rotations = {}
        for (rope, width), frequencies in self._frequencies.items():
            angles = self._for_each_pair(positions, len(frequencies)) * frequencies
            rotation = torch.cat([angles.cos(), angles.sin()], dim=1)
            if rope.attention_factor != 1:
                rotation *= rope.attention_factor
            rotations[rope, width] = rotation
        return rotations

    def _for_each_pair(self, positions: torch.Tensor, pairs: int) -> torch.Tensor:
        if positions.ndim == 1:
            return positions[:, None]
        assert isinstance(self._vision, VisionConfig)
        return positions[:, self._vision.rope_axes(pairs).tolist()]
