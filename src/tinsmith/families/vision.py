"""What a model with a vision tower makes of a picture's size, and why any other model takes no images."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tinsmith.errors import UserError
from tinsmith.families.config import Config, read_json

TIME, ROW, COLUMN = 0, 1, 2
"""The three axes of a token's position. They differ only within an image."""
MAX_ASPECT_RATIO = 200
"""The image processor refuses a narrower picture."""


@dataclass(frozen=True)
class NoVision:
    """Stands in for the `VisionConfig` of a model that takes no images."""

    reason: str
    """A clause, to stand in a refusal."""


@dataclass(frozen=True)
class VisionConfig:
    """How a picture becomes tokens. It is resized to a grid of squares, and each square is one token."""

    image_token: int
    """The token that stands for each square. The tower's output replaces its embedding."""
    token_side: int
    """A square's side, in pixels."""
    min_pixels: int
    max_pixels: int
    """A picture is scaled to an area between these two."""
    rope_sections: tuple[int, ...]
    """How many pairs of a head's channels follow time, row and column."""

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """A picture's rows and columns of tokens, rounded at the same places as in transformers' image processor."""
        side = self.token_side
        rows = round(height / side)
        columns = round(width / side)
        area = rows * columns * side**2
        if area > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            rows = max(1, math.floor(height / shrink / side))
            columns = max(1, math.floor(width / shrink / side))
        elif area < self.min_pixels:
            stretch = math.sqrt(self.min_pixels / (height * width))
            rows = math.ceil(height * stretch / side)
            columns = math.ceil(width * stretch / side)
        return rows, columns

    def rope_axes(self, pairs: int) -> np.ndarray:
        """The axis that each pair of channels follows. They take turns, and time has those that are left over."""
        axes = np.full(pairs, TIME)
        for axis in (ROW, COLUMN):
            axes[axis : 3 * self.rope_sections[axis] : 3] = axis
        return axes


def read_image_processor(folder: Path) -> Config:
    """The image processor's settings. Newer folders nest them in those of the whole processor."""
    nesting = folder / "processor_config.json"
    if nesting.exists():
        nested = read_json(nesting).get("image_processor")
        if nested:
            return nested
    own = folder / "preprocessor_config.json"
    if not own.exists():
        raise UserError(f"this model's folder lacks {own.name}")
    return read_json(own)
