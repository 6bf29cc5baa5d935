"""Training work after validation, as packed arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tinsmith.protocol.images import Image, images_within, moved

ENTROPY_WEIGHTS = "entropy_weights"
"""The input [T, 1] that says how much each token's entropy counts."""
ROUTES = "routes"
"""An input that only the worker adds, for the model and not the loss: `Completion.routes` for each token."""
NO_ROUTE = -1
"""Fills the routes of a token that was not sampled here."""


@dataclass(frozen=True)
class Examples:
    """Datums laid end to end, T tokens in all, with the loss that applies to them."""

    lengths: np.ndarray
    """int32 [datums], each at least 1."""
    tokens: np.ndarray
    """int32 [T]."""
    targets: np.ndarray
    """int32 [T, K]. Narrower datums are padded with token 0 at weight 0. A value model has zeros [T, 1]."""
    loss: str
    config: Mapping[str, float]
    """Every key of the loss, defaults filled in."""
    inputs: Mapping[str, np.ndarray]
    """float32 [T, 1] or [T, K] for every input of the loss, defaults filled in."""
    temperature: float = 1.0
    """What the logits are divided by."""
    entropy_coefficient: float | None = None
    """The size of the entropy bonus. Unless it is `None`, the entropy is scored, and `inputs` has `ENTROPY_WEIGHTS`."""
    images: tuple[Image, ...] = ()
    """Those among the T tokens, in order."""

    @property
    def has_entropy(self) -> bool:
        return self.entropy_coefficient is not None

    @property
    def is_tempered(self) -> bool:
        """Whether the plain softmax will not do."""
        return self.temperature != 1 or self.has_entropy

    @property
    def score_columns(self) -> list[int]:
        """Where its scores lie in a table that has padded logprobs, and the entropy in its last column."""
        columns = list(range(self.targets.shape[1]))
        if self.has_entropy:
            columns.append(-1)
        return columns

    @property
    def score_shape(self) -> tuple[int, int]:
        """Each token has a score for each target, and then its entropy, if that is asked for."""
        return len(self.tokens), self.targets.shape[1] + self.has_entropy

    @cached_property
    def offsets(self) -> np.ndarray:
        """Where each datum starts. One more entry at the end is T."""
        return np.concatenate([[0], np.cumsum(self.lengths)])

    def datums(self, start: int, stop: int) -> "Examples":
        """The datums from `start` up to `stop`, as views of these arrays."""
        rows = slice(self.offsets[start], self.offsets[stop])
        inputs = {name: values[rows] for name, values in self.inputs.items()}
        return replace(
            self,
            lengths=self.lengths[start:stop],
            tokens=self.tokens[rows],
            targets=self.targets[rows],
            inputs=inputs,
            images=images_within(self.images, rows.start, rows.stop),
        )

    def token_indices(self, datums: np.ndarray) -> np.ndarray:
        """The indices of these datums' tokens, one datum after the other."""
        lengths = self.lengths[datums]
        shifts = self.offsets[datums] - (np.cumsum(lengths) - lengths)
        return np.arange(lengths.sum()) + shifts.repeat(lengths)

    def select(self, datums: np.ndarray) -> "Examples":
        """These datums in this order. Unless they are consecutive, they are copied."""
        if (np.diff(datums) == 1).all():
            return self.datums(datums[0], datums[-1] + 1)
        images: list[Image] = []
        image_starts = np.array([image.start for image in self.images])
        start = 0
        for datum in datums.tolist():
            first, end = image_starts.searchsorted(self.offsets[datum : datum + 2])
            images += moved(self.images[first:end], start - int(self.offsets[datum]))
            start += int(self.lengths[datum])
        rows = self.token_indices(datums)
        return replace(
            self,
            lengths=self.lengths[datums],
            tokens=self.tokens[rows],
            targets=self.targets[rows],
            inputs={name: values[rows] for name, values in self.inputs.items()},
            images=tuple(images),
        )


@dataclass(frozen=True)
class Segment:
    """One model's whole datums within a pass."""

    model_id: str
    examples: Examples


@dataclass(frozen=True)
class Adam:
    """One step of `torch.optim.AdamW`, after `clip_grad_norm_` if `grad_clip_norm` is above 0."""

    learning_rate: float = 1e-4
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-12
    weight_decay: float = 0.0
    grad_clip_norm: float = 0.0

    def clip_factor(self, norm: float) -> float:
        """What gradients of this norm are multiplied by."""
        if self.grad_clip_norm > 0:
            return min(1.0, self.grad_clip_norm / (norm + 1e-6))
        return 1.0
