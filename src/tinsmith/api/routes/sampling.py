"""Samplers and their requests."""

from fastapi import APIRouter, Response

from tinsmith.api.call import PREFIX, Caller, off_the_loop, reply
from tinsmith.engine.requests import Rejected
from tinsmith.errors import UserError
from tinsmith.protocol.sampling import SampleJob
from tinsmith.protocol.wire import limits, requests
from tinsmith.protocol.wire.bodies import parse
from tinsmith.protocol.wire.samples import Layout, SampleRequest, SampleTurn, read_sample
from tinsmith.weights.architecture import Architecture

router = APIRouter(prefix=PREFIX)


def _read(body: bytes, arch: Architecture, context: int) -> tuple[SampleTurn, SampleJob | Rejected, Layout]:
    try:
        request = parse(SampleRequest, body)
        return request, *read_sample(request, arch, context)
    except UserError as error:
        return parse(SampleTurn, body), Rejected(str(error)), {}


@router.post("/asample")
async def sample(call: Caller) -> Response:
    body, sampling = await call.body(limits.JSON_BYTES), call.engine.sampling
    turn, job, layout = await off_the_loop(len(body), _read, body, call.engine.architecture, sampling.max_tokens)
    record = bool(turn.record_stability_info)
    ticket = await sampling.submit(call.owner, turn.sampling_session_id, turn.seq_id, job, record=record, layout=layout)
    return reply({"request_id": ticket.request_id, "sample_sequence_ids": ticket.sequence_ids})


@router.post("/create_sampling_session")
async def create(call: Caller) -> Response:
    new = await call.read(requests.CreateSampler)
    call.check_base_model(new.base_model)
    sampler_id = await call.engine.samplers.create(
        call.owner, new.session_id, new.sampling_session_seq_id, new.model_path
    )
    return reply({"sampling_session_id": sampler_id})


@router.post("/join_sampling_session")
async def join(call: Caller) -> Response:
    sampler_id = (await call.read(requests.OfSampler)).sampling_session_id
    return reply({"client_counter": await call.engine.samplers.join(call.owner, sampler_id)})


@router.get("/samplers/{sampler_id}")
async def get(call: Caller, sampler_id: str) -> Response:
    sampler = call.engine.samplers.get(call.owner, sampler_id)
    return reply({"sampler_id": sampler.id, "base_model": call.engine.base_model, "model_path": sampler.path})
