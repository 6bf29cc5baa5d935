"""A forward or forward_backward request, checked and packed into `Examples`. The work is by datum, never by token."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import AliasChoices, Field

from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.losses import LOSSES
from tinsmith.protocol.images import Image, moved
from tinsmith.protocol.training import ENTROPY_WEIGHTS, Examples
from tinsmith.protocol.wire import limits, messages
from tinsmith.protocol.wire.bodies import brief
from tinsmith.protocol.wire.fields import NO_OVERRIDE, UNKNOWN_CHUNK, ModelInput, Request, TensorData
from tinsmith.protocol.wire.images import ImageReader, NamedImage, SentImage
from tinsmith.protocol.wire.tensors import check_tokens, naming, read_tensor, read_vector

TARGETS = "target_tokens"
TOKEN = np.dtype("<i4")
SOFTMAX_KEYS = ("temperature", "entropy_coefficient")
"""The config keys that every loss on logits takes besides its own."""
TEMPERATURES = (0.01, 100.0)
"""Further out, the rounding of the logits would show in the logprobs."""


@dataclass(frozen=True)
class Pass:
    """A forward or forward_backward request after its checks."""

    examples: Examples
    widths: np.ndarray
    """int32 [datums]: the K of targets that came as [N, K], or 0 for a vector. Results take the same shape."""
    spans: list[tuple[int, int, int, str, int]]
    """The runs of targets that were sampled: datum, position, length, sequence id, and offset in that sequence."""


class JsonDatum(Request):
    model_input: ModelInput
    loss_fn_inputs: dict[str, TensorData]


class JsonInput(Request):
    data: Annotated[list[JsonDatum], Field(fail_fast=True)]
    loss_fn: str
    loss_fn_config: dict[str, float] | None = None


class JsonPassRequest(Request):
    """The form that SDK 0.22 sends."""

    input: JsonInput = Field(validation_alias=AliasChoices("forward_backward_input", "forward_input"))

    def message(self) -> messages.Message:
        config = [{"name": name, "number": number} for name, number in (self.input.loss_fn_config or {}).items()]
        request = messages.PassRequest(loss_fn=self.input.loss_fn, config=config)
        for index, datum in enumerate(self.input.data):
            with naming(f"Datum {index}: model_input"):
                added = request.data.add(chunks=[chunk.message() for chunk in datum.model_input.chunks])
            for name, tensor in datum.loss_fn_inputs.items():
                with naming(f"Datum {index}: {brief(name)}"):
                    added.inputs.add(name=name, tensor=tensor.message())
        return request


def read_pass(request: messages.Message, arch: ModelDescription) -> Pass:
    """Raises a `UserError` that names the first datum and field at fault."""
    if request.loss_fn not in LOSSES:
        raise UserError(f"The loss '{brief(request.loss_fn)}' is unknown; Tinsmith has {', '.join(LOSSES)}.")
    if request.head_losses:
        raise UserError("Losses on extra heads (head_losses) are not supported.")
    if not 0 < len(request.data) <= limits.DATUMS:
        raise UserError(f"A request needs from 1 to {limits.DATUMS:,} datums, and this has {len(request.data):,}.")
    loss = LOSSES[request.loss_fn]
    config = _read_config(request)
    temperature = config.pop("temperature", 1.0)
    entropy_coefficient = config.pop("entropy_coefficient", None)
    has_entropy = entropy_coefficient is not None
    datums = list(request.data)
    tokens, images = _read_model_inputs(datums, arch)
    lengths = [len(row) for row in tokens]
    max_width = max(1, limits.most_cells(request.ByteSize()) // sum(lengths)) if loss.wide else 1
    inputs = []
    spans = []
    for index, (datum, length) in enumerate(zip(datums, lengths, strict=True)):
        with naming(f"Datum {index}:"):
            inputs.append(_read_inputs(datum, request.loss_fn, length, max_width, arch.vocab_size, has_entropy))
            if loss.needs_sampler_top_k:
                spans += [(index, *span) for span in _read_spans(datum, request.loss_fn, length)]
    if len(spans) > limits.SPANS:
        raise UserError(f"A request may have {limits.SPANS:,} sampled spans, and this has {len(spans):,}.")
    widths = np.array([sum(arrays[TARGETS].shape[1:]) for arrays in inputs], np.int32)
    width = max(1, widths.max())
    packed = {}
    for name in inputs[0]:
        packed[name] = _pack([arrays[name] for arrays in inputs], 1 if name == ENTROPY_WEIGHTS else width)
    targets = packed.pop(TARGETS)
    examples = Examples(
        lengths=np.array(lengths, np.int32),
        tokens=np.concatenate(tokens),
        targets=targets,
        loss=request.loss_fn,
        config=config,
        inputs=packed,
        temperature=temperature,
        entropy_coefficient=entropy_coefficient,
        images=images,
    )
    return Pass(examples, widths, spans)


def named_images(examples: Examples) -> list[NamedImage]:
    """A request's images, as `require_decodable` takes them."""
    named = []
    for image in examples.images:
        datum = examples.offsets.searchsorted(image.start, "right") - 1
        [in_datum] = moved([image], -int(examples.offsets[datum]))
        named.append((f"Datum {datum}: model_input", in_datum))
    return named


def _read_config(request: messages.Message) -> dict[str, float]:
    """The loss's own keys with their defaults, and those of the `SOFTMAX_KEYS` that are given."""
    loss = LOSSES[request.loss_fn]
    config = dict(loss.config)
    known = [*config, *SOFTMAX_KEYS] if loss.head == "logits" else list(config)
    for name, number in _given_config(request).items():
        if name not in known:
            raise UserError(
                f"The loss {request.loss_fn} has no loss_fn_config key '{brief(name)}'; it has {', '.join(known)}."
            )
        if not math.isfinite(number):
            raise UserError(f"The loss_fn_config key {name} must be a finite number.")
        config[name] = number
    low = config.get("clip_low_threshold", 1)
    high = config.get("clip_high_threshold", 1)
    if not low <= 1 <= high:
        raise UserError(
            f"clip_low_threshold and clip_high_threshold of {low:g} and {high:g} would clip an unchanged policy; "
            "they bound the ratio itself, as in 0.8 and 1.2."
        )
    dual_clip = config.get("dual_clip", 0)
    if dual_clip != 0 and dual_clip <= 1:
        raise UserError("The loss_fn_config key dual_clip must be above 1, or 0 for none.")
    if config.get("clip_range", 0) < 0:
        raise UserError("The loss_fn_config key clip_range cannot be negative.")
    coldest, hottest = TEMPERATURES
    if not coldest <= config.get("temperature", 1) <= hottest:
        raise UserError(
            f"The loss_fn_config key temperature must be from {coldest:g} to {hottest:g}. "
            "Leave it out for samples drawn at temperature 0, whose logprobs are the raw model's."
        )
    return config


def _given_config(request: messages.Message) -> dict[str, float]:
    """The newer form wins. It may hold text, which no loss takes, and which becomes NaN to be refused as no number."""
    if not request.config_v2:
        return {entry.name: entry.number for entry in request.config}
    return {entry.name: math.nan if entry.setting.text else entry.setting.number for entry in request.config_v2}


def _read_model_inputs(
    datums: Sequence[messages.Message], arch: ModelDescription
) -> tuple[list[np.ndarray], tuple[Image, ...]]:
    """Each datum's tokens, and the images among all of them."""
    reader = ImageReader(arch)
    tokens_by_datum = []
    images: list[Image] = []
    offset = 0
    for index, datum in enumerate(datums):
        with naming(f"Datum {index}: model_input"):
            if len(datum.chunks) > limits.CHUNKS:
                raise UserError(f"has {len(datum.chunks):,} chunks, but may have {limits.CHUNKS:,}")
            if all(chunk.HasField("text") for chunk in datum.chunks):
                tokens = read_vector(b"".join(chunk.text.tokens for chunk in datum.chunks), TOKEN)
            else:
                tokens, own_images = reader.join(map(_read_chunk, datum.chunks))
                images += moved(own_images, offset)
            if not 0 < len(tokens) <= arch.context_length:
                raise UserError(f"has {len(tokens)} tokens, but the model takes from 1 to {arch.context_length}")
            check_tokens(tokens, arch.vocab_size)
        tokens_by_datum.append(tokens)
        offset += len(tokens)
    return tokens_by_datum, tuple(images)


def _read_chunk(chunk: messages.Message) -> np.ndarray | SentImage:
    if chunk.HasField("text"):
        return read_vector(chunk.text.tokens, TOKEN)
    if not chunk.HasField("image"):
        raise UserError(UNKNOWN_CHUNK)
    if chunk.image.override_dimensions:
        raise UserError(NO_OVERRIDE)
    return SentImage(chunk.image.data, next(iter(chunk.image.expected_tokens), None))


def _read_inputs(
    datum: messages.Message, loss_name: str, length: int, max_width: int, vocab_size: int, has_entropy: bool
) -> dict[str, np.ndarray]:
    """The targets as int32, every input of the loss as float32 of their shape, and the entropy's weights."""
    loss = LOSSES[loss_name]
    given = {entry.name: entry.tensor for entry in datum.inputs}
    entropy_weights = given.pop(ENTROPY_WEIGHTS, None)
    if entropy_weights is not None and not has_entropy:
        raise UserError(f"the input {ENTROPY_WEIGHTS} needs the loss_fn_config key entropy_coefficient")
    _check_names(given, loss_name)
    if datum.head_inputs:
        raise UserError("inputs for extra heads (head_loss_fn_inputs) are not supported")
    targets = np.zeros(length, np.int32)
    if TARGETS in given:
        with naming(TARGETS):
            sent = read_tensor(given.pop(TARGETS), length, max_width)
            check_tokens(sent, vocab_size)
        targets = sent.astype(np.int32) if loss.head == "logits" else np.zeros(sent.shape, np.int32)
    arrays = {name: np.full(targets.shape, default, np.float32) for name, default in loss.optional_inputs.items()}
    for name, tensor in given.items():
        with naming(name):
            values = _read_floats(tensor, length, max_width)
            if values.shape != targets.shape:
                raise UserError(f"has the shape {list(values.shape)}, but {TARGETS} has {list(targets.shape)}")
        arrays[name] = values
    if entropy_weights is not None:
        with naming(ENTROPY_WEIGHTS):
            arrays[ENTROPY_WEIGHTS] = _read_floats(entropy_weights, length, max_width=1)
    elif has_entropy:
        arrays[ENTROPY_WEIGHTS] = _default_entropy_weights(arrays)
    return {TARGETS: targets, **arrays}


def _read_floats(tensor: messages.Message, length: int, max_width: int) -> np.ndarray:
    values = read_tensor(tensor, length, max_width).astype(np.float32, copy=False)
    if not np.isfinite(values).all():
        where = np.argwhere(~np.isfinite(values))[0]
        raise UserError(f"has {values[tuple(where)]} at position {where[0]}; every value must be finite")
    return values


def _default_entropy_weights(inputs: Mapping[str, np.ndarray]) -> np.ndarray:
    """Clients give the tokens of a prompt no weight, or else no logprob and no advantage."""
    if "weights" in inputs:
        weights = inputs["weights"]
        return weights.reshape(len(weights), -1).sum(axis=1)
    return ((inputs["logprobs"] != 0) | (inputs["advantages"] != 0)).astype(np.float32)


def _check_names(given: Collection[str], loss_name: str) -> None:
    loss = LOSSES[loss_name]
    known = (TARGETS, *loss.inputs, *loss.optional_inputs)
    required = loss.inputs
    if loss.head != "value":
        required = (TARGETS, *required)
    for name in required:
        if name not in given:
            raise UserError(f"the loss {loss_name} needs the input {name}")
    for name in given:
        if name not in known:
            raise UserError(f"the loss {loss_name} has no input '{brief(name)}'; it takes {', '.join(known)}")


def _read_spans(datum: messages.Message, loss_name: str, length: int) -> list[tuple[int, int, str, int]]:
    """The position, length, sequence id and offset of each run of targets that was sampled."""
    sampled = []
    position = 0
    for span in datum.target_spans:
        run = span.sampled if span.HasField("sampled") else span.prompt
        if min(run.length, run.offset) < 0 or len(run.sequence_id) > 1024 or "\0" in run.sequence_id:
            raise UserError("loss_fn_input_spans holds a span that is not valid")
        if span.HasField("sampled") and run.length:
            sampled.append((position, run.length, run.sequence_id, run.offset))
        position += run.length
    if position != length:
        raise UserError(
            f"loss_fn_input_spans covers {position} of {length} targets, but {loss_name} needs to know where "
            "each came from; use Datum.with_provenance"
        )
    return sampled


def _pack(arrays: Sequence[np.ndarray], width: int) -> np.ndarray:
    """Rows laid end to end, the narrower ones padded with zeros."""
    matrices = []
    for array in arrays:
        matrix = array.reshape(len(array), -1)
        missing = width - matrix.shape[1]
        if missing:
            matrix = np.pad(matrix, [(0, 0), (0, missing)])
        matrices.append(matrix)
    return np.concatenate(matrices)
