"""From the bytes of a body to a message. Whatever cannot be read is a `UserError`."""

import re
from collections.abc import Mapping
from typing import TypeVar

import zstandard
from google.protobuf.message import DecodeError
from pydantic import BaseModel, ValidationError

from tinsmith.errors import UserError
from tinsmith.protocol.wire import messages

Model = TypeVar("Model", bound=BaseModel)
FORM = re.compile(r"\.(constrained-str|str|list\[.*\])(?=\.|$)")
"""How pydantic names one of a field's several forms, within the place of an error."""
MOST_FAULTS = 10_000
"""The library lists all faults or none, and more than these would take long."""


class TooLargeError(UserError):
    def __init__(self, limit: int) -> None:
        super().__init__(f"The request's body, uncompressed, exceeds the limit of {limit:,} bytes; send less at once.")


def inflated_size(body: bytes, limit: int) -> int:
    """The size that a zstd frame declares. Only if it does will the library notice bytes that follow the frame."""
    try:
        size = zstandard.frame_content_size(body)
    except zstandard.ZstdError as error:
        raise UserError(f"The body is not one whole zstd frame: {error}.") from None
    if size > limit:
        raise TooLargeError(limit)
    if size <= 0:
        raise UserError("A zstd body must declare its uncompressed size.")
    return size


def decompress(body: bytes, limit: int) -> bytes:
    """Inflate one whole zstd frame."""
    inflated_size(body, limit)
    try:
        return zstandard.ZstdDecompressor().decompress(body, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise UserError(f"The body is not one whole zstd frame: {error}.") from None


def parse(model: type[Model], content: bytes | Mapping[str, object]) -> Model:
    """Read a JSON body, or the parameters of a query."""
    try:
        if isinstance(content, bytes):
            return model.model_validate_json(content)
        return model.model_validate(content)
    except ValidationError as error:
        raise UserError(_first_fault(error)) from None


def _first_fault(error: ValidationError) -> str:
    """A field with several forms fails in each. The one that was meant fails by more than its type."""
    if error.error_count() > MOST_FAULTS:
        return f"The request has {error.error_count():,} invalid values."
    faults = [(".".join(map(str, fault["loc"])), fault) for fault in error.errors(include_input=False)]
    first_place, _ = faults[0]
    field = FORM.split(first_place)[0]
    forms = [(place, fault) for place, fault in faults if FORM.split(place)[0] == field]
    beyond_type = [(place, fault) for place, fault in forms if not fault["type"].endswith("_type")]
    place, fault = (beyond_type or forms)[0]
    name = FORM.sub("", place) or "The request"
    return f"{brief(name)}: {fault['msg'].removeprefix('Value error, ')}."


def parse_pass(body: bytes) -> messages.Message:
    try:
        return messages.PassRequest.FromString(body)
    except DecodeError as error:
        if "alloc" in str(error):
            raise MemoryError from None
        raise UserError("The body is not a protobuf forward_backward request.") from None


def brief(text: str) -> str:
    """A client's text, made fit to stand in a message that is stored and logged."""
    return repr(text[:100])[1:-1]
