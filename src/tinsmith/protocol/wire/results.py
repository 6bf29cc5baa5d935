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
    scores: np.ndarray,
    lengths: np.ndarray,
    widths: np.ndarray,
    loss: str,
    metrics: Mapping[str, float],
    token_losses: np.ndarray | None = None,
    entropies: np.ndarray | None = None,
) -> bytes:
    """Each datum gets its rows of `scores` and `token_losses` [T, K], shaped as its targets, and of `entropies` [T]."""
    named = [{"name": name, "number": number} for name, number in metrics.items()]
    result = messages.PassResult(output_type="ArrayRecord", metrics=named)
    tables = {"values" if LOSSES[loss].head == "value" else "logprobs": scores}
    if token_losses is not None:
        tables["elementwise_loss"] = token_losses
    starts = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    width_changes = np.flatnonzero(np.diff(widths)) + 1
    for first, stop in itertools.pairwise([0, *width_changes, len(widths)]):  # A record holds datums of one width.
        record = result.records.add(datum_count=stop - first)
        bounds = starts[first : stop + 1]
        for name, table in tables.items():
            _write_rows(record.fields.add(name=name).batch, table, bounds, int(widths[first]))
        if entropies is not None:
            _write_rows(record.fields.add(name="entropy").batch, entropies[:, None], bounds, width=0)
    return result.SerializeToString()


def _write_rows(batch: messages.Message, table: np.ndarray, bounds: np.ndarray, width: int) -> None:
    """The datums whose rows lie between the `bounds`. With a `width` of 0, each is a vector."""
    rows = table[bounds[0] : bounds[-1], : max(1, width)].astype("<f4", copy=False)
    batch.data = rows.tobytes()
    batch.offsets = ((bounds - bounds[0]) * rows[0].nbytes).tobytes()
    batch.dtype = FLOAT32
    if width:
        batch.trailing_shape.append(width)


def pass_reply_size(scores: np.ndarray, widths: np.ndarray) -> int:
    """What `write_pass` costs, in bytes. A change of width starts a record, which takes as long as a few kilobytes."""
    tables = 2  # The scores, and the losses of the tokens.
    return tables * scores.nbytes + 4096 * int(np.count_nonzero(np.diff(widths)))


def sample_reply_size(result: SampleResult, prompt_length: int, layout: Mapping[str, Any]) -> int:
    """About how many bytes `write_sample` gives."""
    cells = prompt_length * layout["top_k"]
    for completion in result.completions:
        cells += len(completion.tokens)
        if completion.top_k is not None:
            cells += completion.top_k.ids.size
    prompt = result.prompt
    if prompt is not None and prompt.targets is not None:
        cells += prompt.targets.size
    if prompt is not None and prompt.alternatives is not None:
        cells += prompt.alternatives.ids.size
    return 8 * cells


def write_sample(result: SampleResult, prompt_length: int, layout: Mapping[str, Any]) -> bytes:
    message = messages.SampleResult(cached_tokens=result.cached_tokens)
    for completion in result.completions:
        sequence = message.sequences.add(stop_reason=int(completion.stop_reason == "length"))
        sequence.tokens = _bytes(completion.tokens, "<i4")
        sequence.logprobs = _bytes(completion.logprobs, "<f4")
        if completion.top_k is not None:
            _write_top_k(sequence.top_k, completion.top_k)
    _write_prompt_logprobs(message, result.prompt, prompt_length, layout)
    prompt = result.prompt
    if prompt is not None and prompt.targets is not None:
        message.target_logprobs.CopyFrom(_target_logprobs(prompt.targets, layout))
    if prompt is not None and prompt.alternatives is not None:
        message.alternatives.tokens.CopyFrom(write_tensor(prompt.alternatives.ids))
        message.alternatives.logprobs.CopyFrom(write_tensor(prompt.alternatives.logprobs))
    return message.SerializeToString()


def _target_logprobs(logprobs: np.ndarray, layout: Mapping[str, Any]) -> messages.Message:
    """Sparse if the targets were, with the same cells."""
    if "width" not in layout:
        return write_tensor(logprobs)
    pattern = SparsePattern(layout["width"], layout["row_offsets"], layout["columns"])
    return write_tensor(logprobs[pattern.rows, pattern.places], pattern)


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
            top_k.ids[-shown:] = scores.top_k.ids[-shown:]
            top_k.logprobs[-shown:] = scores.top_k.logprobs[-shown:]
        _write_top_k(message.prompt_top_k, top_k)


def _write_top_k(message: messages.Message, scores: TokenScores) -> None:
    message.rows, message.k = scores.ids.shape
    message.ids = _bytes(scores.ids, "<i4")
    message.logprobs = _bytes(scores.logprobs, "<f4")


def _bytes(array: np.ndarray, dtype: str) -> bytes:
    return array.astype(dtype, copy=False).tobytes()
