"""A sampling request, checked and turned into a `SampleJob`."""

import secrets
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.protocol.images import Image
from tinsmith.protocol.sampling import PromptScoring, SampleJob
from tinsmith.protocol.wire import limits
from tinsmith.protocol.wire.fields import Count, ModelInput, Options, Request, TensorData, Text
from tinsmith.protocol.wire.images import ImageReader, NamedImage
from tinsmith.protocol.wire.tensors import check_tokens, check_width, naming, read_sparse, read_tensor

NEGLIGIBLE = 1e-6
"""A smaller temperature or top-p is taken as 0, since float32 cannot work with it."""
Layout = dict[str, Any]
"""What the reply's shape depends on besides the result. It is journalled, so it holds only arrays and scalars."""
TopK = Annotated[int, Field(ge=0, le=limits.TOP_K)]
Samples = Annotated[int, Field(ge=1, le=limits.SAMPLES)]
StopString = Annotated[str, Field(min_length=1, max_length=limits.STOP_LENGTH)]
StopStrings = Annotated[list[StopString], Field(max_length=limits.STOPS)]


class SamplingParams(Options):
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    seed: int | None = None
    stop: StopString | StopStrings | Annotated[list[Count], Field(max_length=limits.STOPS)] | None = None
    temperature: float = Field(1.0, ge=0, le=1e6)
    top_k: int = Field(-1, ge=-1)
    top_p: float = Field(1.0, ge=0, le=1)


class SampleTurn(Request):
    """Enough of a request to acknowledge it."""

    sampling_session_id: Text
    seq_id: Count
    record_stability_info: bool | None = None


class SampleRequest(SampleTurn, Options):
    prompt: ModelInput
    sampling_params: SamplingParams
    num_samples: Samples = 1
    prompt_logprobs: bool | None = None
    prompt_logprobs_last_n: Annotated[int, Field(ge=1)] | None = None
    topk_prompt_logprobs: TopK = 0
    topk_sample_logprobs: TopK = 0
    target_prompt_logprobs: TensorData | None = None
    prompt_alt_tokens_k: TopK = 0


def plain_job(
    prompt: np.ndarray,
    params: SamplingParams,
    samples: int,
    top_k_logprobs: int,
    arch: ModelDescription,
    context: int,
    images: tuple[Image, ...] = (),
) -> SampleJob:
    """A job that scores no prompt token. `context` is the longest prompt plus reply."""
    with naming("The prompt"):
        if not len(prompt):
            raise UserError("is empty")
        check_tokens(prompt, arch.vocab_size)
        if images and images[-1].stop == len(prompt):
            raise UserError("ends in an image; add the text that follows it, such as the token that ends an image")
    max_tokens = params.max_tokens or max(1, context - len(prompt))
    if len(prompt) + max_tokens > context:
        raise UserError(
            f"The prompt's {len(prompt)} tokens and max_tokens of {max_tokens} exceed the context length of {context}."
        )
    check_result_size(samples * max_tokens * max(1, top_k_logprobs))
    check_top_k(top_k_logprobs, arch)
    stop_tokens, stop_strings = _read_stops(params, arch)
    top_k = params.top_k
    top_p = params.top_p
    if top_p < NEGLIGIBLE:  # Only the likeliest token is left.
        top_k = 1
        top_p = 1.0
    return SampleJob(
        snapshot=None,
        prompt=prompt.astype(np.int32, copy=False),
        max_tokens=max_tokens,
        seed=secrets.randbits(63) if params.seed is None else params.seed % 2**63,
        num_samples=samples,
        temperature=params.temperature if params.temperature >= NEGLIGIBLE else 0.0,
        top_k=top_k if 0 < top_k < arch.vocab_size else 0,
        top_p=top_p,
        stop_tokens=stop_tokens,
        stop_strings=stop_strings,
        top_k_logprobs=top_k_logprobs,
        images=images,
    )


def prompt_images(job: SampleJob) -> list[NamedImage]:
    """A job's images, as `require_decodable` takes them."""
    return [("The prompt", image) for image in job.images]


def _read_stops(params: SamplingParams, arch: ModelDescription) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The stop tokens and the stop strings. Unless any are given, the model's end tokens stop a reply."""
    if params.stop is None:
        return tuple(arch.end_tokens), ()
    if isinstance(params.stop, str):
        return (), (params.stop,)
    tokens = tuple(stop for stop in params.stop if isinstance(stop, int))
    strings = tuple(stop for stop in params.stop if isinstance(stop, str))
    with naming("stop"):
        check_tokens(np.array(tokens, np.int64), arch.vocab_size)
    return tokens, strings


def result_cells(job: SampleJob, least_top_k: int = 1) -> int:
    """The most logprobs that a job's result can hold, not counting one for each prompt token."""
    cells = job.num_samples * job.max_tokens * max(least_top_k, job.top_k_logprobs)
    scoring = job.scoring
    if scoring is not None:
        cells += len(job.prompt) * (scoring.top_k + scoring.alternatives)
        if scoring.targets is not None:
            cells += scoring.targets.size
    return cells


def check_result_size(cells: int) -> None:
    if cells > limits.SAMPLED_CELLS:
        raise UserError(
            f"Samples times max_tokens times top-k logprobs, with the prompt's scores, must stay within "
            f"{limits.SAMPLED_CELLS:,}, and come to {cells:,}; lower max_tokens, or split the request."
        )


def check_top_k(top_k: int, arch: ModelDescription) -> None:
    if top_k > arch.vocab_size:
        raise UserError(f"There are no top {top_k} logprobs in a vocabulary of {arch.vocab_size}.")


def read_sample(request: SampleRequest, arch: ModelDescription, context: int) -> tuple[SampleJob, Layout]:
    prompt, images = _read_prompt(request.prompt, arch)
    params = request.sampling_params
    job = plain_job(prompt, params, request.num_samples, request.topk_sample_logprobs, arch, context, images)
    positions = len(prompt) - 1  # The first token has nothing before it to be scored from.
    top_k = request.topk_prompt_logprobs
    alternatives = request.prompt_alt_tokens_k
    shown = request.prompt_logprobs_last_n or positions
    if request.prompt_logprobs_last_n and (shown > positions or not request.prompt_logprobs):
        raise UserError(f"prompt_logprobs_last_n needs prompt logprobs, and at most {positions} for this prompt.")
    check_top_k(top_k, arch)
    layout: Layout = {"logprobs": bool(request.prompt_logprobs), "top_k": top_k, "shown": shown}
    scores_whole_prompt = bool(alternatives) or request.target_prompt_logprobs is not None
    if scores_whole_prompt and not positions:
        raise UserError("Target logprobs and alternative tokens need a prompt of at least two tokens.")
    max_width = limits.CELLS // len(prompt)
    with naming("topk_prompt_logprobs with prompt_alt_tokens_k"):
        check_width(top_k + alternatives, max_width)
    targets = None
    if request.target_prompt_logprobs is not None:
        with naming("target_prompt_logprobs"):
            targets, pattern = _read_targets(request.target_prompt_logprobs, positions, max_width, arch.vocab_size)
        layout |= pattern
    if positions and (scores_whole_prompt or top_k or request.prompt_logprobs):
        first = 1 if scores_whole_prompt else len(prompt) - shown
        job = replace(job, scoring=PromptScoring(first, top_k, targets, alternatives))
    check_result_size(result_cells(job))
    return job, layout


def _read_prompt(prompt: ModelInput, arch: ModelDescription) -> tuple[np.ndarray, tuple[Image, ...]]:
    with naming("The prompt"):
        if prompt.is_text:
            return prompt.tokens(), ()
        return ImageReader(arch).join(chunk.read() for chunk in prompt.chunks)


def _read_targets(given: TensorData, rows: int, max_width: int, vocab_size: int) -> tuple[np.ndarray, Layout]:
    """The cells of a sparse row are moved to its left, so that a wide matrix costs only what it holds."""
    tensor = given.message()
    layout: Layout = {}
    if tensor.HasField("sparse"):
        values, pattern = read_sparse(tensor, rows)
        width = max(1, np.diff(pattern.row_offsets).max())
        check_width(width, min(max_width, limits.most_cells(tensor.ByteSize()) // rows))
        targets = np.full((rows, width), -1, values.dtype)
        targets[pattern.rows, pattern.places] = values
        layout = {"width": pattern.width, "row_offsets": pattern.row_offsets, "columns": pattern.columns}
    else:
        targets = read_tensor(tensor, rows, max_width).reshape(rows, -1)
    check_tokens(targets, vocab_size, lowest=-1)
    return targets.astype(np.int32), layout
