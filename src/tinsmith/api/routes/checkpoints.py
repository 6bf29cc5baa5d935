"""Listing runs, and listing, copying, publishing and deleting checkpoints."""

from typing import Annotated

from fastapi import APIRouter, Depends, Response

from tinsmith.api.call import PREFIX, Caller, reply
from tinsmith.protocol.wire import requests
from tinsmith.store.records import Checkpoint, Kind
from tinsmith.store.runs import RunInfo

router = APIRouter(prefix=PREFIX)
CHECKPOINT = "/training_runs/{run_id}/checkpoints/{kind}/{name}"
KINDS: dict[str, Kind] = {"training": "weights", "sampler": "sampler_weights", "external": "external_weights"}
TYPES = {kind: name for name, kind in KINDS.items()}


async def _tinker_path(run_id: str, kind: str, name: str) -> str:
    return f"tinker://{run_id}/{kind}/{name}"


TinkerPath = Annotated[str, Depends(_tinker_path)]


def describe_checkpoint(checkpoint: Checkpoint) -> dict[str, object]:
    return {
        "checkpoint_id": f"{checkpoint.kind}/{checkpoint.name}",
        "checkpoint_type": TYPES[checkpoint.kind],
        "time": checkpoint.created,
        "tinker_path": checkpoint.path,
        "size_bytes": checkpoint.size,
        "public": checkpoint.public,
        "user_metadata": checkpoint.user_metadata or None,
        "expires_at": checkpoint.expires,
        "base_model": checkpoint.base_model,
    }


def describe_run(info: RunInfo) -> dict[str, object]:
    run = info.run
    return {
        "training_run_id": run.id,
        "base_model": run.base_model,
        "model_owner": run.owner,
        "is_lora": run.spec.is_lora,
        "lora_rank": run.spec.rank or None,
        "corrupted": run.corrupted,
        "last_request_time": run.last_request,
        "last_checkpoint": info.last_checkpoint and describe_checkpoint(info.last_checkpoint),
        "last_sampler_checkpoint": info.last_sampler_checkpoint and describe_checkpoint(info.last_sampler_checkpoint),
        "user_metadata": run.user_metadata or None,
    }


def _cursor(query: requests.Listing, total: int) -> dict[str, int]:
    return {"offset": query.offset, "limit": query.limit, "total_count": total}


@router.get("/training_runs")
async def list_runs(call: Caller) -> Response:
    query = call.query(requests.Listing)
    page = await call.engine.runs.page(call.owner, query.limit, query.offset, query.project_id)
    return reply({"training_runs": [describe_run(info) for info in page.items], "cursor": _cursor(query, page.total)})


@router.get("/training_runs/{run_id}")
async def get_run(call: Caller, run_id: str) -> Response:
    return reply(describe_run(await call.engine.runs.get(call.owner, run_id)))


@router.get("/training_runs/{run_id}/checkpoints")
async def list_of_run(call: Caller, run_id: str) -> Response:
    checkpoints = await call.engine.checkpoints.of_run(call.owner, run_id)
    return reply({"checkpoints": [describe_checkpoint(checkpoint) for checkpoint in checkpoints]})


@router.get("/checkpoints")
async def list_all(call: Caller) -> Response:
    query = call.query(requests.Listing)
    page = await call.engine.checkpoints.page(call.owner, query.limit, query.offset)
    checkpoints = [describe_checkpoint(checkpoint) for checkpoint in page.items]
    return reply({"checkpoints": checkpoints, "cursor": _cursor(query, page.total)})


@router.post("/checkpoints/search")
async def search(call: Caller) -> Response:
    request = await call.read(requests.SearchCheckpoints)
    owners = None
    if request.owner.type == "user":
        owners = request.owner.owner_urns
    after = None
    if request.cursor:
        after = (request.cursor.last_created_at, request.cursor.last_checkpoint_uuid)
    found = await call.engine.checkpoints.search(
        call.owner,
        **request.model_dump(include={"user_metadata", "base_models", "project_ids"}),
        kind=request.checkpoint_type and KINDS[request.checkpoint_type],
        published_too=request.owner.type != "own",
        owners=owners,
        limit=request.limit + 1,  # One more shows whether another page follows.
        after=after,
    )
    cursor = None
    if len(found) > request.limit:
        last = found[request.limit - 1]
        cursor = {"last_created_at": last.created, "last_checkpoint_uuid": last.id}
    return reply({"checkpoints": [describe_checkpoint(one) for one in found[: request.limit]], "next_cursor": cursor})


@router.post("/weights_info")
async def weights_info(call: Caller) -> Response:
    request = await call.read(requests.OfCheckpoint)
    checkpoint = await call.engine.checkpoints.get(call.owner, request.tinker_path)
    spec = checkpoint.spec
    trained = {"train_attn": spec.train_attn, "train_mlp": spec.train_mlp, "train_unembed": spec.train_unembed}
    return reply({"base_model": checkpoint.base_model, "is_lora": spec.is_lora, "lora_rank": spec.rank, **trained})


@router.post("/copy_weights")
async def copy(call: Caller) -> Response:
    request = await call.read(requests.CopyWeights)
    options = request.model_dump(include={"session_id", "model_seq_id", "ttl_seconds"})
    options["idempotency_key"] = call.request.headers.get("x-idempotency-key")
    path = await call.engine.checkpoints.copy(
        call.owner, request.source_path, project_id=request.destination_project_id, **options
    )
    return reply({"tinker_path": path})


@router.delete(CHECKPOINT)
async def delete(call: Caller, path: TinkerPath) -> Response:
    await call.engine.checkpoints.delete(call.owner, path)
    return reply({})


@router.post(f"{CHECKPOINT}/publish")
@router.delete(f"{CHECKPOINT}/publish")
async def publish(call: Caller, path: TinkerPath) -> Response:
    public = call.request.method == "POST"
    await call.engine.checkpoints.publish(call.owner, path, public)
    return reply({})


@router.put(f"{CHECKPOINT}/ttl")
async def set_ttl(call: Caller, path: TinkerPath) -> Response:
    request = await call.read(requests.SetTimeToLive)
    await call.engine.checkpoints.set_ttl(call.owner, path, request.ttl_seconds)
    return reply({})
