"""Samplers and their requests."""

from fastapi import APIRouter, Response

from tinsmith.api.call import PREFIX, Caller, reply
from tinsmith.engine.requests import Rejected
from tinsmith.engine.sampling.stability import TOP_K
from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.protocol.sampling import SampleJob
from tinsmith.protocol.wire import limits, requests
from tinsmith.protocol.wire.bodies import parse
from tinsmith.protocol.wire.samples import (
    Layout,
    SampleRequest,
    SampleTurn,
    check_result_size,
    prompt_images,
    read_sample,
    result_cells,
)

router = APIRouter(prefix=PREFIX)


def _read(body: bytes, arch: ModelDescription, context: int) -> tuple[SampleTurn, SampleJob | Rejected, Layout]:
    """An invalid request is still acknowledged, and its future fails."""
    try:
        request = parse(SampleRequest, body)
        job, layout = read_sample(request, arch, context)
        if request.record_stability_info:
            check_result_size(result_cells(job, least_top_k=TOP_K))
    except UserError as error:
        return parse(SampleTurn, body), Rejected(str(error)), {}
    turn = SampleTurn(  # The rest of the request is large, and of no further use.
        sampling_session_id=request.sampling_session_id,
        seq_id=request.seq_id,
        record_stability_info=request.record_stability_info,
    )
    return turn, job, layout


def _sampler_id(body: bytes) -> str:
    return parse(SampleTurn, body).sampling_session_id


@router.post("/asample")
async def sample(call: Caller) -> Response:
    async with call.receive(limits.JSON_BYTES) as body:
        runtime = await call.base_of(_sampler_id, body)
        sampling = runtime.sampling
        turn, job, layout = await call.decode(_read, body, runtime.arch, sampling.max_tokens)
        if isinstance(job, SampleJob):
            job = await call.reject_undecodable(prompt_images(job)) or job
        record = bool(turn.record_stability_info)
        accepted = await sampling.submit(
            call.owner, turn.sampling_session_id, turn.seq_id, job, record=record, layout=layout
        )
    return reply({"request_id": accepted.request_id, "sample_sequence_ids": accepted.sequence_ids})


@router.post("/create_sampling_session")
async def create(call: Caller) -> Response:
    new = await call.read(requests.CreateSampler)
    bases = call.engine.bases
    runtime = await bases.of_checkpoint(call.owner, new.model_path, new.base_model)
    bases.require_new_sampler(call.owner, new.session_id, new.sampling_session_seq_id, runtime)
    sampler_id = await runtime.samplers.create(call.owner, new.session_id, new.sampling_session_seq_id, new.model_path)
    return reply({"sampling_session_id": sampler_id})


@router.post("/join_sampling_session")
async def join(call: Caller) -> Response:
    request = await call.read(requests.OfSampler)
    runtime = call.engine.bases.holding(request.sampling_session_id)
    client_number = await runtime.samplers.join(call.owner, request.sampling_session_id)
    return reply({"client_counter": client_number})


@router.get("/samplers/{sampler_id}")
async def get(call: Caller, sampler_id: str) -> Response:
    runtime = call.engine.bases.holding(sampler_id)
    sampler = runtime.samplers.get(call.owner, sampler_id)
    return reply({"sampler_id": sampler.id, "base_model": runtime.name, "model_path": sampler.path})
