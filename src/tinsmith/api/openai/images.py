"""The images of a chat. They come as data URLs, for the server fetches nothing."""

import re
from collections.abc import Sequence
from typing import Literal

import numpy as np

from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.protocol.images import Image
from tinsmith.protocol.wire.fields import Request
from tinsmith.protocol.wire.images import ImageReader, SentImage, from_base64, require_vision
from tinsmith.protocol.wire.tensors import naming

DATA_URL = re.compile(r"data:[^,]{0,100};base64,", re.IGNORECASE)


class ImageUrl(Request):
    url: str
    detail: str | None = None

    def read(self) -> SentImage:
        header = DATA_URL.match(self.url)
        if header is None:
            raise UserError("holds an image_url that is not a base64 data URL, and Tinsmith fetches nothing")
        if self.detail not in (None, "auto", "high"):
            raise UserError("holds an image whose detail is neither auto nor high; send a smaller image instead")
        return SentImage(from_base64(self.url[header.end() :]))


class ImagePart(Request):
    type: Literal["image_url"]
    image_url: ImageUrl


def read_images(parts: Sequence[ImagePart], arch: ModelDescription) -> list[SentImage]:
    """This comes before the chat template, which would fail in a way of its own if the model takes no images."""
    if not parts:
        return []
    with naming("The prompt"):
        require_vision(arch)
        return [part.image_url.read() for part in parts]


def place_images(
    prompt: np.ndarray, sent: Sequence[SentImage], arch: ModelDescription
) -> tuple[np.ndarray, tuple[Image, ...]]:
    """A chat template writes one image token for each picture. This puts all of a picture's tokens in its place."""
    if not sent:
        return prompt, ()
    with naming("The prompt"):
        places = np.flatnonzero(prompt == require_vision(arch).image_token)
        if len(places) != len(sent):
            raise UserError(
                f"has {len(places)} image tokens for {len(sent)} images: the chat template must write one for each, "
                "and no text beside an image may spell one out"
            )
        first_text, *later_texts = np.split(prompt, places)
        chunks: list[np.ndarray | SentImage] = [first_text]
        for picture, text in zip(sent, later_texts, strict=True):
            chunks += [picture, text[1:]]
        return ImageReader(arch).join(chunks)
