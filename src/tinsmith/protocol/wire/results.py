"""The results of passes and samples as protobuf, the only form in which the SDK reads them."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tinsmith.losses import LOSSES
from tinsmith.protocol.sampling import PromptScores, SampleResult, TokenScores
from tinsmith.protocol.wire import messages
from tinsmith.protocol.wire.tensors import FLOAT32, SparsePattern, write_tensor

NO_LOGPROB = -99999.0
"""With token 0, how the SDK knows an empty cell of a top-k."""


def write_pass(
    scores: np.ndarray, lengths: np.ndarray, widths: np.ndarray, loss: str, metrics: Mapping[str, float]
) -> bytes:
    """Each datum gets its rows of `scores` [T, K], shaped as its targets were."""
    named = [{"name": name, "number": number} for name, number in metrics.items()]
    result = messages.PassResult(output_type="ArrayRecord", metrics=named)
    name = "values" if LOSSES[loss].head == "value" else "logprobs"
    starts = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    for first, stop in itertools.pairwise([0, *np.flatnonzero(np.diff(widths)) + 1, len(widths)]):
        width = int(widths[first])
        rows = scores[starts[first] : starts[stop], : max(1, width)].astype("<f4", copy=False)
        offsets = (starts[first : stop + 1] - starts[first]) * rows[0].nbytes
        batch = result.records.add(datum_count=stop - first).fields.add(name=name).batch
        batch.data, batch.offsets, batch.dtype = rows.tobytes(), offsets.tobytes(), FLOAT32
        batch.trailing_shape.extend([width] if width else [])
    return result.SerializeToString()


def write_sample(result: SampleResult, prompt_length: int, layout: Mapping[str, Any]) -> bytes:
    message = messages.SampleResult(cached_tokens=result.cached_tokens)
    for completion in result.completions:
        sequence = message.sequences.add(stop_reason=int(completion.stop_reason == "length"))
        sequence.tokens, sequence.logprobs = _bytes(completion.tokens, "<i4"), _bytes(completion.logprobs, "<f4")
        if completion.top_k is not None:
            _write_top_k(sequence.top_k, completion.top_k)
    _write_prompt_logprobs(message, result.prompt, prompt_length, layout)
    if result.prompt is not None and (targets := result.prompt.targets) is not None:
        pattern = (
            SparsePattern(layout["width"], layout["row_offsets"], layout["columns"]) if "width" in layout else None
        )
        message.target_logprobs.CopyFrom(
            write_tensor(targets[pattern.rows, pattern.places] if pattern else targets, pattern)
        )
    if result.prompt is not None and (alternatives := result.prompt.alternatives) is not None:
        message.alternatives.tokens.CopyFrom(write_tensor(alternatives.ids))
        message.alternatives.logprobs.CopyFrom(write_tensor(alternatives.logprobs))
    return message.SerializeToString()


def _write_prompt_logprobs(
    message: messages.Message, scores: PromptScores | None, length: int, layout: Mapping[str, Any]
) -> None:
    """These have a row for every prompt token, and all but the last `shown` are empty."""
    shown = layout["shown"]
    if layout["logprobs"]:
        logprobs = np.full(length, np.nan, "<f4")
        if scores is not None:
            logprobs[-shown:] = scores.logprobs[-shown:]
        message.prompt_logprobs = logprobs.tobytes()
    if layout["top_k"]:
        shape = length, layout["top_k"]
        top_k = TokenScores(np.zeros(shape, "<i4"), np.full(shape, NO_LOGPROB, "<f4"))
        if scores is not None and scores.top_k is not None:
            top_k.ids[-shown:], top_k.logprobs[-shown:] = scores.top_k.ids[-shown:], scores.top_k.logprobs[-shown:]
        _write_top_k(message.prompt_top_k, top_k)


def _write_top_k(message: messages.Message, scores: TokenScores) -> None:
    message.rows, message.k = scores.ids.shape
    message.ids, message.logprobs = _bytes(scores.ids, "<i4"), _bytes(scores.logprobs, "<f4")


def _bytes(array: np.ndarray, dtype: str) -> bytes:
    return array.astype(dtype, copy=False).tobytes()
