"""The pictures of a request: their headers say how many tokens they take, and decoding them proves them whole."""

import base64
import hashlib
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.families.vision import MAX_ASPECT_RATIO, NoVision, VisionConfig
from tinsmith.protocol.images import Image, decode_picture, open_picture
from tinsmith.protocol.wire import limits
from tinsmith.protocol.wire.tensors import naming

JPEG_SCAN = b"\xff\xda"
"""The marker that begins a scan. Each may be a few bytes long, and still cost a pass over all pixels."""
TOO_MANY_PIXELS = f"has over {limits.IMAGE_PIXELS:,} pixels, which is the limit"
NamedImage = tuple[str, Image]
"""What holds an image, such as "The prompt", and the image, whose start is counted from the start of that."""


@dataclass(frozen=True)
class SentImage:
    """A picture as a client sent it."""

    content: bytes
    expected_tokens: int | None = None


def from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        raise UserError("holds an image whose data is not base64") from None


def require_vision(arch: ModelDescription) -> VisionConfig:
    if isinstance(arch.vision, NoVision):
        raise UserError(f"holds an image, but {arch.vision.reason}")
    return arch.vision


class ImageReader:
    """Lays out the prompts or datums of one request, within the limits on all its pictures together.

    It reads only their headers, which is quick. The request is not checked until `require_decodable` has passed too.
    """

    def __init__(self, arch: ModelDescription) -> None:
        self._arch = arch
        self._count = 0
        self._pixels = 0
        self._seconds = 0.0

    def join(self, chunks: Iterable[np.ndarray | SentImage]) -> tuple[np.ndarray, tuple[Image, ...]]:
        """The tokens of text and pictures in a row, and the images among them."""
        runs = []
        images = []
        length = 0
        for chunk in chunks:
            if isinstance(chunk, SentImage):
                vision = require_vision(self._arch)
                with naming(_describe(length)):
                    image = self._measure(chunk, length, vision)
                images.append(image)
                runs.append(np.full(image.stop - image.start, vision.image_token, np.int32))
            else:
                runs.append(chunk)
            length += len(runs[-1])
        return np.concatenate(runs), tuple(images)

    def _measure(self, sent: SentImage, start: int, vision: VisionConfig) -> Image:
        content = np.frombuffer(sent.content, np.uint8)
        began = time.thread_time()
        width, height = _read_size(content)
        self._seconds += time.thread_time() - began
        _require_in_time(self._seconds)
        self._count += 1
        self._pixels += width * height
        if self._count > limits.IMAGES or self._pixels > limits.REQUEST_PIXELS:
            raise UserError(
                f"takes the request past its limit of {limits.IMAGES:,} images or {limits.REQUEST_PIXELS:,} pixels; "
                "send less at once"
            )
        rows, columns = vision.grid(width, height)
        if sent.expected_tokens not in (None, rows * columns):
            raise UserError(
                f"makes {rows * columns} tokens of its {width} x {height} pixels, "
                f"but has expected_tokens {sent.expected_tokens}"
            )
        return Image(start, rows, columns, content, hashlib.sha256(sent.content).hexdigest())


def require_decodable(images: Sequence[NamedImage]) -> None:
    """Decode each of a request's pictures, and refuse the first that fails. This may take seconds."""
    began = time.thread_time()
    decoded = set()
    for holder, image in images:
        if image.sha256 in decoded:
            continue
        with naming(f"{holder} {_describe(image.start)}"):
            _require_in_time(time.thread_time() - began)
            try:
                decode_picture(image.content)
            except Exception as error:  # A damaged file makes Pillow raise errors of many kinds.
                raise UserError(f"cannot be decoded: {error!s:.100}") from None
        decoded.add(image.sha256)


def _describe(start: int) -> str:
    return f"holds an image at position {start} that"


def _read_size(content: np.ndarray) -> tuple[int, int]:
    from PIL.Image import DecompressionBombError

    try:
        picture = open_picture(content)
    except DecompressionBombError:
        raise UserError(TOO_MANY_PIXELS) from None
    except Exception:  # A damaged file makes Pillow raise errors of many kinds.
        raise UserError("cannot be decoded as PNG or JPEG") from None
    width, height = picture.size
    if width * height > limits.IMAGE_PIXELS:
        raise UserError(TOO_MANY_PIXELS)
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise UserError(f"has {width} x {height} pixels; one side may be at most {MAX_ASPECT_RATIO} times the other")
    if picture.format != "PNG" and content.tobytes().count(JPEG_SCAN) > limits.JPEG_SCANS:
        raise UserError(f"is a JPEG of over {limits.JPEG_SCANS} scans, which is the limit")
    return width, height


def _require_in_time(seconds: float) -> None:
    if seconds > limits.IMAGE_SECONDS:
        raise UserError(f"takes the request past {limits.IMAGE_SECONDS} seconds of decoding; send less at once")
