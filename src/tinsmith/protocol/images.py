"""The images among a run of tokens. They travel and are stored as the PNG or JPEG files that the client sent."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from tinsmith.families.vision import COLUMN, ROW

if TYPE_CHECKING:
    import PIL.Image

FORMATS = ("PNG", "JPEG")


@dataclass(frozen=True)
class Image:
    """A picture, and the tokens that stand for it: `rows` times `columns` of them, row by row, from index `start` on.

    Only this makes tokens an image. The model's image token is ordinary text anywhere else.
    """

    start: int
    rows: int
    columns: int
    content: np.ndarray
    """uint8: the file."""
    sha256: str
    """Of the file, in hexadecimal."""

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.columns

    @property
    def lag(self) -> int:
        """How far it sets later positions back. It advances the position by its longer side, and not by its tokens."""
        return self.rows * self.columns - max(self.rows, self.columns)


def moved(images: Iterable[Image], by: int) -> tuple[Image, ...]:
    return tuple(replace(image, start=image.start + by) for image in images)


def images_within(images: Iterable[Image], start: int, stop: int) -> tuple[Image, ...]:
    """Those with tokens in a range, counted from its start. One that is cut there begins at a negative index."""
    return moved((image for image in images if image.start < stop and image.stop > start), -int(start))


def rotary_positions(images: Sequence[Image], start: int, stop: int) -> np.ndarray:
    """int64 [stop - start, 3]: time, row and column for some tokens of a sequence, given all its images in order."""
    indices = np.arange(start, stop)
    lags = np.cumsum([0, *(image.lag for image in images)])
    images_before = np.searchsorted([image.stop for image in images], indices, side="right")
    positions = (indices - lags[images_before])[:, None].repeat(3, axis=1)
    for image, lag in zip(images, lags[:-1], strict=True):
        inside = np.arange(max(image.start, start), min(image.stop, stop))
        rows, columns = np.divmod(inside - image.start, image.columns)
        positions[inside - start] = image.start - lag
        positions[inside - start, ROW] += rows
        positions[inside - start, COLUMN] += columns
    return positions


def open_picture(content: np.ndarray) -> "PIL.Image.Image":
    """Read a file's header, and none of its pixels."""
    import PIL.Image  # A server that sees only text does without it.

    return PIL.Image.open(io.BytesIO(content.tobytes()), formats=FORMATS)


def decode_picture(content: np.ndarray) -> "PIL.Image.Image":
    """A file's pixels, as RGB or RGBA. The server does this too, so that no worker gets a file for which it fails."""
    with open_picture(content) as picture:
        picture.load()
        return picture.convert("RGBA" if picture.has_transparency_data else "RGB")
