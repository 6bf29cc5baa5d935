"""Waiting for results, by long polls."""

import contextlib
from collections.abc import Callable
from functools import partial

import numpy as np
from fastapi import APIRouter, Response

from tinsmith.api.call import PREFIX, Call, Caller, off_the_loop, reply
from tinsmith.api.traffic import LargeResponse
from tinsmith.engine import outcomes
from tinsmith.protocol.wire import requests
from tinsmith.protocol.wire.results import pass_reply_size, sample_reply_size, write_pass, write_sample

router = APIRouter(prefix=PREFIX)
POLL_SECONDS = 30.0
"""The SDK gives up on a poll after 45."""
PROTOBUF = "application/x-protobuf"
INLINE_REPLY_BYTES = 2**20
THREAD_REPLY_BYTES = 2**24
"""A larger reply is huge, and is encoded by the codec process."""
HUGE_REPLIES = 3
"""How many may be in memory at once."""
SDK_TOO_OLD = (
    "This version of the Tinker SDK is too old: it cannot read the results of passes and samples, which are protobuf. "
    "Upgrade to 0.22.7 or later, with pip install --upgrade tinker."
)


@router.post("/retrieve_future")
async def retrieve(call: Caller) -> Response:
    request = await call.read(requests.OfFuture)
    runtime = call.engine.bases.of_request(request.request_id)
    match await runtime.futures.wait(call.owner, request.request_id, POLL_SECONDS):
        case None if call.engine.is_ready(runtime):
            return reply({"queue_state": "active"}, 408)
        case None:
            loading = {"queue_state": "paused_capacity", "queue_state_reason": "the server is loading the model"}
            return reply(loading, 408)
        case outcomes.Scored() | outcomes.Sampled() if _reads_only_json(call):
            return reply({"error": SDK_TOO_OLD, "category": "user"})
        case outcomes.Scored(scores=scores, lengths=lengths, loss=loss, metrics=metrics, layout=layout) as scored:
            widths = layout["widths"]
            write = partial(write_pass, scores, lengths, widths, loss, metrics, scored.token_losses, scored.entropies)
            return _protobuf_response(call, write, pass_reply_size(scores, widths))
        case outcomes.Sampled(result=result, prompt_length=prompt_length, layout=layout):
            write = partial(write_sample, result, prompt_length, layout)
            return _protobuf_response(call, write, sample_reply_size(result, prompt_length, layout))
        case outcome:
            return reply(_as_json(outcome))


def _reads_only_json(call: Call) -> bool:
    """An SDK that can read protobuf asks for it. A client of a user's own need not, and lacks the SDK's header."""
    headers = call.request.headers
    return "X-Tinker-Request-Type" in headers and PROTOBUF not in headers.get("Accept", "")


def _protobuf_response(call: Call, write: Callable[[], bytes], size: int) -> Response:
    """Run `write` where a reply of this size holds up nobody."""
    state = call.request.app.state

    async def in_thread() -> memoryview:
        return memoryview(await off_the_loop(size, write))

    async def in_process() -> memoryview:
        return (await state.codec_process.run(call.owner, _as_array, write)).data

    if size <= INLINE_REPLY_BYTES:
        return Response(write(), media_type=PROTOBUF)
    if size <= THREAD_REPLY_BYTES:
        return LargeResponse(in_thread, contextlib.nullcontext(), PROTOBUF)
    return LargeResponse(in_process, state.huge_replies, PROTOBUF)


def _as_array(write: Callable[[], bytes]) -> np.ndarray:
    """Unlike bytes, an array crosses between processes without a further copy."""
    return np.frombuffer(write(), np.uint8)


def _as_json(outcome: outcomes.Outcome) -> dict[str, object]:
    match outcome:
        case outcomes.Failure(message=message, by_user=by_user):
            return {"error": message, "category": "user" if by_user else "server"}
        case outcomes.Stepped(metrics=metrics):
            return {"metrics": metrics}
        case outcomes.Saved(path=path, size=size):
            return {"path": path, "size_bytes": size}
        case outcomes.SamplerMade(sampler_id=sampler_id):
            return {"sampling_session_id": sampler_id}
        case outcomes.Loaded(model_id=model_id, path=path):
            return {"model_id": model_id, "path": path}
        case outcomes.Created(model_id=model_id) | outcomes.Unloaded(model_id=model_id):
            return {"model_id": model_id}
    raise TypeError(f"{outcome} has no JSON form")


@router.post("/retrieve_futures")
async def retrieve_many(call: Caller) -> Response:
    """Says which of a sampler's requests have ended; the client then fetches each."""
    poll = await call.read(requests.PollSampler)
    timeout = POLL_SECONDS
    if poll.timeout is not None:
        timeout = min(timeout, poll.timeout)
    runtime = call.engine.bases.holding(poll.target.sampling_session_id)
    ended, cursor = await runtime.sampling.completions(
        call.owner, poll.target.sampling_session_id, poll.target.cloned_sampler_id, poll.prev_cursor, timeout
    )
    completions = [{"request_id": request_id, "state": "finished" if ok else "failed"} for request_id, ok in ended]
    return reply({"completions": completions, "cursor": cursor})


@router.post("/cancel_future")
async def cancel(call: Caller) -> Response:
    request = await call.read(requests.OfFuture)
    runtime = call.engine.bases.of_request(request.request_id)
    runtime.sampling.cancel(call.owner, request.request_id)
    return reply({})
