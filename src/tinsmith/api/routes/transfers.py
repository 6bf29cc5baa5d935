"""Downloading and uploading weights.

The SDK sends no key with the files, so each link is signed, for one file and a limited time.
"""

import re
from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from tinsmith.api.call import PREFIX, Call, Caller, reply
from tinsmith.api.routes.checkpoints import CHECKPOINT, TinkerPath
from tinsmith.api.signing import sign, verify
from tinsmith.api.traffic import arriving_chunks
from tinsmith.engine import Engine
from tinsmith.errors import NotFoundError
from tinsmith.protocol.wire import requests
from tinsmith.store.records import Checkpoint

router = APIRouter(prefix=PREFIX)
DOWNLOAD = "download link"
UPLOAD = "upload link"
DOWNLOAD_LIFETIME = timedelta(hours=1)
NAME_BYTES = 100
"""Of each name within a file's name, which file systems limit to 255."""


def _link(call: Call, purpose: str, expires: datetime, **claims: str | None) -> str:
    lifetime = (expires - datetime.now(UTC)).total_seconds()
    token = sign(call.engine.secret, purpose, lifetime, sub=call.owner, **claims)
    server_url = str(call.request.base_url).rstrip("/")
    return f"{server_url}{PREFIX}/files/{token}"


def _download_link(call: Call, checkpoint: Checkpoint, file: str | None, expires: datetime) -> str:
    return _link(call, DOWNLOAD, expires, path=checkpoint.path, id=checkpoint.id, file=file)


@router.get(f"{CHECKPOINT}/external_weights_urls")
async def file_links(call: Caller, path: TinkerPath) -> Response:
    checkpoint = await call.engine.checkpoints.get(call.owner, path)
    expires = datetime.now(UTC) + DOWNLOAD_LIFETIME
    files = await call.engine.checkpoints.files(call.owner, path)
    urls = {name: _download_link(call, checkpoint, name, expires) for name in files}
    return reply({"urls": urls, "expires": expires})


@router.get(f"{CHECKPOINT}/archive")
async def archive_link(call: Caller, path: TinkerPath) -> Response:
    checkpoint = await call.engine.checkpoints.get(call.owner, path)
    expires = datetime.now(UTC) + DOWNLOAD_LIFETIME
    return reply({"url": _download_link(call, checkpoint, None, expires), "expires": expires})


@router.get("/files/{token}")
async def download(request: Request, token: str) -> Response:
    engine: Engine = request.app.state.engine
    claims = verify(engine.secret, DOWNLOAD, token)
    owner = claims["sub"]
    path = claims["path"]
    file = claims["file"]
    checkpoint = await engine.checkpoints.get(owner, path)
    if checkpoint.id != claims["id"]:
        raise NotFoundError(f"{path} was replaced after this link was made; ask for a new one.")
    headers = {"Content-Disposition": _attachment(file or await _archive_name(engine, owner, checkpoint))}
    content: AsyncIterator[bytes]
    if file is None:
        content = await engine.checkpoints.archive(owner, path)
    else:
        sizes = await engine.checkpoints.files(owner, path)
        headers["Content-Length"] = str(sizes[file])
        content = await engine.checkpoints.read(owner, path, file)
    return StreamingResponse(content, headers=headers, media_type="application/octet-stream")


async def _archive_name(engine: Engine, owner: str, checkpoint: Checkpoint) -> str:
    """The names of the run and of the checkpoint, with only their letters, digits and dots."""
    names = [checkpoint.name]
    if checkpoint.owner == owner:  # Publishing a checkpoint tells nothing of its run.
        family = await engine.runs.family(owner, checkpoint.run_id)
        names.insert(0, family.run.name)
    shortened = [name.encode()[:NAME_BYTES].decode(errors="ignore") for name in names]
    stem = re.sub(r"[^\w.]+", "-", " ".join(shortened)).strip("-.")
    return f"{stem or 'checkpoint'}.tar"


def _attachment(name: str) -> str:
    escaped = quote(name, safe="")
    if escaped == name:
        return f'attachment; filename="{name}"'
    return f"attachment; filename*=UTF-8''{escaped}"


@router.post("/external_weights_upload_start")
async def start_upload(call: Caller) -> Response:
    request = await call.read(requests.StartUpload)
    runtime = call.engine.bases.named(request.base_model)
    upload = await runtime.uploads.start(call.owner, request.lora_config.spec(), request.destination_project_id)
    links = {name: _link(call, UPLOAD, upload.expires, id=upload.id, file=name) for name in upload.files}
    urls = {name: {"url": link, "headers": {}} for name, link in links.items()}
    return reply({"upload_id": upload.id, "urls_v2": urls, "expires": upload.expires})


@router.put("/files/{token}")
async def upload(request: Request, token: str) -> Response:
    engine: Engine = request.app.state.engine
    claims = verify(engine.secret, UPLOAD, token)
    runtime = engine.bases.of_upload(claims["id"])
    await runtime.uploads.receive(claims["sub"], claims["id"], claims["file"], arriving_chunks(request))
    return reply({})


@router.post("/external_weights_upload_finish")
async def finish_upload(call: Caller) -> Response:
    request = await call.read(requests.FinishUpload)
    runtime = call.engine.bases.of_upload(request.upload_id)
    path = await runtime.uploads.finish(call.owner, request.upload_id)
    return reply({"tinker_path": path})
