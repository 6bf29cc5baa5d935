"""The types that the JSON requests are made of."""

import json
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from tinsmith.errors import UserError
from tinsmith.protocol.wire import limits, messages, tensors
from tinsmith.protocol.wire.bodies import brief
from tinsmith.protocol.wire.images import SentImage, from_base64

TEXT_ONLY = "holds a chunk that is not text"
UNKNOWN_CHUNK = "holds audio, a pointer to an image or an unknown chunk; Tinsmith takes text and the bytes of images"
NO_OVERRIDE = "holds an image with override_dimensions, which is not supported; resize the image itself"


def _as_strings(metadata: dict[str, Any]) -> dict[str, str]:
    """Requests may hold any JSON, but the SDK reads back only strings."""
    strings = {key: value if isinstance(value, str) else json.dumps(value) for key, value in metadata.items()}
    text = "".join([*strings, *strings.values()])
    if len(text) > limits.METADATA_CHARACTERS or "\0" in text:
        raise ValueError(f"Metadata may hold {limits.METADATA_CHARACTERS:,} characters, none of them NUL")
    return strings


Text = Annotated[str, Field(max_length=1024, pattern=r"^[^\x00]*$")]
"""Short, and without the character that PostgreSQL cannot store."""
Count = Annotated[int, Field(ge=0, lt=2**63)]
Metadata = Annotated[dict[str, Any], BeforeValidator(lambda given: given or {}), AfterValidator(_as_strings)]
Numbers = Annotated[list[float], Field(fail_fast=True)]
Indices = Annotated[list[Annotated[int, Field(ge=-(2**63), lt=2**63)]], Field(fail_fast=True)]
Tokens = Annotated[list[Annotated[int, Field(ge=-(2**31), lt=2**31)]], Field(fail_fast=True)]


class Request(BaseModel):
    """A JSON body or a part of one. Unknown fields are ignored, so that a newer SDK's bookkeeping does no harm."""

    model_config = ConfigDict(protected_namespaces=(), defer_build=True)


class Options(Request):
    """A part of a request that decides what is computed, so an unknown field is refused, unless it is switched off."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    @model_validator(mode="after")
    def _refuse_unknown(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value and name != "type":
                raise ValueError(f"Tinsmith does not support the option {brief(name)}")
        return self


class Chunk(Request):
    """Some tokens, or an image."""

    type: str = "encoded_text"
    tokens: Tokens | None = None
    data: str | None = None
    """An image's file, in base64."""
    expected_tokens: Annotated[int, Field(ge=-(2**31), lt=2**31)] | None = None
    override_dimensions: Any = None

    def read(self) -> np.ndarray | SentImage:
        if self.type == "encoded_text" and self.tokens is not None:
            return np.array(self.tokens, np.int32)
        if self.type != "image" or self.data is None:
            raise UserError(UNKNOWN_CHUNK)
        if self.override_dimensions is not None:
            raise UserError(NO_OVERRIDE)
        return SentImage(from_base64(self.data), self.expected_tokens)

    def message(self) -> dict[str, Any]:
        """The fields of the same chunk in protobuf."""
        content = self.read()
        if isinstance(content, np.ndarray):
            return {"text": {"tokens": content.tobytes()}}
        expected = [] if content.expected_tokens is None else [content.expected_tokens]
        return {"image": {"data": content.content, "expected_tokens": expected}}


class ModelInput(Request):
    """A prompt, or the input of a datum."""

    chunks: Annotated[list[Chunk], Field(fail_fast=True, max_length=limits.CHUNKS)]

    @property
    def is_text(self) -> bool:
        return all(chunk.type == "encoded_text" and chunk.tokens is not None for chunk in self.chunks)

    def tokens(self) -> np.ndarray:
        if not self.is_text:
            raise UserError(TEXT_ONLY)
        if not self.chunks:
            return np.empty(0, np.int32)
        return np.concatenate([np.array(chunk.tokens, np.int32) for chunk in self.chunks])


class TensorData(Request):
    """A tensor as JSON: dense, or compressed sparse rows."""

    data: Numbers
    dtype: Literal["int64", "float32"]
    shape: Indices | None = None
    sparse_crow_indices: Indices | None = None
    sparse_col_indices: Indices | None = None

    def message(self) -> messages.Message:
        """The same tensor as protobuf, so that both encodings are checked by one piece of code."""
        dtype = tensors.INT64 if self.dtype == "int64" else tensors.FLOAT32
        given = np.array(self.data)
        with np.errstate(all="ignore"):
            values = given.astype(tensors.DTYPES[dtype])
        if dtype == tensors.INT64 and (values != given).any():
            raise UserError("has the dtype int64, but holds other numbers")
        if self.sparse_crow_indices is None:
            return messages.Tensor(dense=values.tobytes(), dtype=dtype, shape=self.shape)
        sparse = {
            "values": values.tobytes(),
            "row_offsets": np.array(self.sparse_crow_indices, np.int64).tobytes(),
            "columns": np.array(self.sparse_col_indices or [], np.int64).tobytes(),
        }
        return messages.Tensor(sparse=sparse, dtype=dtype, shape=self.shape)
