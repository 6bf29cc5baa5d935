"""Waiting for results, by long polls."""

from fastapi import APIRouter, Response

from tinsmith.api.call import PREFIX, Call, Caller, reply
from tinsmith.engine import outcomes
from tinsmith.protocol.wire import requests
from tinsmith.protocol.wire.results import write_pass, write_sample

router = APIRouter(prefix=PREFIX)
POLL_SECONDS = 30.0
"""The SDK gives up on a poll after 45."""
PROTOBUF = "application/x-protobuf"
SDK_TOO_OLD = (
    "This version of the Tinker SDK is too old: it cannot read the results of passes and samples, which are protobuf. "
    "Upgrade to 0.22.7 or later, with pip install --upgrade tinker."
)


@router.post("/retrieve_future")
async def retrieve(call: Caller) -> Response:
    request = await call.read(requests.OfFuture)
    match await call.engine.futures.wait(call.owner, request.request_id, POLL_SECONDS):
        case None if call.engine.ready:
            return reply({"queue_state": "active"}, 408)
        case None:
            loading = {"queue_state": "paused_capacity", "queue_state_reason": "the server is loading the model"}
            return reply(loading, 408)
        case outcomes.Scored() | outcomes.Sampled() if _reads_only_json(call):
            return reply({"error": SDK_TOO_OLD, "category": "user"})
        case outcomes.Scored(scores=scores, lengths=lengths, loss=loss, metrics=metrics, layout=layout):
            return Response(write_pass(scores, lengths, layout["widths"], loss, metrics), media_type=PROTOBUF)
        case outcomes.Sampled(result=result, prompt_length=prompt_length, layout=layout):
            return Response(write_sample(result, prompt_length, layout), media_type=PROTOBUF)
        case outcome:
            return reply(_as_json(outcome))


def _reads_only_json(call: Call) -> bool:
    """An SDK that can read protobuf asks for it. A client of a user's own need not, and lacks the SDK's header."""
    headers = call.request.headers
    return "X-Tinker-Request-Type" in headers and PROTOBUF not in headers.get("Accept", "")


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
    ended, cursor = await call.engine.sampling.completions(
        call.owner, poll.target.sampling_session_id, poll.target.cloned_sampler_id, poll.prev_cursor, timeout
    )
    completions = [{"request_id": request_id, "state": "finished" if ok else "failed"} for request_id, ok in ended]
    return reply({"completions": completions, "cursor": cursor})


@router.post("/cancel_future")
async def cancel(call: Caller) -> Response:
    request = await call.read(requests.OfFuture)
    call.engine.sampling.cancel(call.owner, request.request_id)
    return reply({})
