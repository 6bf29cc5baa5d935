"""What a client asks before it works: health, flags, the base models, and who it is."""

import asyncio
from collections.abc import Mapping

import orjson
from fastapi import APIRouter, Request, Response

from tinsmith.api.call import LOGIN, PREFIX, Caller, is_loopback, reply
from tinsmith.api.signing import sign
from tinsmith.errors import UserError
from tinsmith.protocol.wire import limits

router = APIRouter(prefix=PREFIX)
LOGIN_SECONDS = 30 * 24 * 3600
"""Long, so that no renewal falls into an outage. Revoking a key ends its tokens at once."""
CLIENT_FLAGS: Mapping[str, bool | int] = {
    # The SDK's `whoami` only reads a token.
    "pjwt_auth_enabled": True,
    "proto_write_fwdbwd": True,
    "proto_compress_fwdbwd": False,
    # If one chunk of a split batch is invalid, the others still add their gradients, so splits should be rare.
    # The SDK counts only arrays toward this size, and the rest of the body limit is left for what surrounds them.
    "fwdbwd_max_chunk_bytes_count": limits.BODY_BYTES * 5 // 8,
    "fwdbwd_max_chunk_len": limits.DATUMS,
    "fwdbwd_dispatch_bytes_semaphore_size": 2 * limits.BODY_BYTES,
    "sample_max_concurrent_requests": 2000,
    "sample_use_retrieve_futures": False,
    "sample_join_sampling_session": True,
    "use_pyqwest_transport": True,
}


def parse_client_flags(text: str) -> dict[str, object]:
    """Read `--client-config`."""
    try:
        flags = dict(orjson.loads(text))
    except (ValueError, TypeError):
        raise UserError("--client-config must be a JSON object.") from None
    for name, value in flags.items():
        if name not in CLIENT_FLAGS:
            raise UserError(f"--client-config has no key {name}; it knows {', '.join(CLIENT_FLAGS)}.")
        default = CLIENT_FLAGS[name]
        if type(value) is not type(default) or (type(value) is int and value < 1):
            raise UserError(f"--client-config key {name} takes a value such as {str(default).lower()}.")
        if name.startswith("fwdbwd_max_chunk") and value > default:  # A refused chunk hangs the SDK.
            raise UserError(f"--client-config key {name} can only be lowered, from {default}.")
    return flags


@router.get("/healthz")
async def healthz(request: Request) -> Response:
    engine = request.app.state.engine
    if not engine.ready:
        return reply({"status": "starting"}, 503)
    problem = engine.storage_problem
    if problem:
        return reply({"status": "cannot_store", "detail": problem}, 503)
    return reply({"status": "ok"})


@router.post("/client/config")
async def client_config(call: Caller) -> Response:
    remote = call.request.client is not None and not is_loopback(call.request.client.host)
    return reply({**CLIENT_FLAGS, "proto_compress_fwdbwd": remote, **call.request.app.state.client_flags})


@router.post("/client/dynamic_config")
async def client_dynamic_config(call: Caller) -> Response:
    return reply({"sample_cancel_enabled": True})


@router.get("/get_server_capabilities")
async def get_server_capabilities(call: Caller) -> Response:
    models = [
        {
            "model_name": runtime.name,
            "max_context_length": runtime.arch.context_length,
            "trainable": True,
            "sampleable": not runtime.arch.classifier,
        }
        for runtime in call.engine.bases
    ]
    return reply({"supported_models": models})


@router.post("/telemetry")
async def telemetry(call: Caller) -> Response:
    """The SDK's telemetry is neither read nor kept."""
    return reply({"status": "accepted"})


@router.post("/auth/token")
async def token(call: Caller) -> Response:
    claims = {"sub": call.owner, "org_id": "tinsmith", "key": call.key.sha256}
    return reply({"jwt": sign(call.engine.secret, LOGIN, LOGIN_SECONDS, **claims)})


@router.get("/auth/apikey/me")
async def describe_key(call: Caller) -> Response:
    details = {"org_details": {"name": "tinsmith"}, "user_details": {"email": call.owner}}
    return reply({"key_id": call.key.id, "name": call.owner, "note": call.key.note, "details": details})


@router.delete("/auth/apikey/me")
async def revoke_key(call: Caller) -> Response:
    keys = call.request.app.state.keys
    if keys is None:
        raise UserError("This server has no API keys, so there is none to revoke.")
    await asyncio.to_thread(keys.revoke, call.key.id)
    return reply({})


@router.get("/audit")
@router.get("/billing/usage/events")
@router.get("/billing/usage/checkpoints/current")
@router.get("/sessions/{session_id}/trace_export")
async def hosted_only(call: Caller) -> Response:
    raise UserError("Billing, audit logs and trace exports belong to the hosted service; Tinsmith keeps none.")
