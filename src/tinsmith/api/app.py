"""The application: its routes, and the status that each kind of error gets."""

import asyncio
from collections.abc import Mapping

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tinsmith.api import metrics
from tinsmith.api.call import reply
from tinsmith.api.codec_process import CodecProcess
from tinsmith.api.dashboard import routes as dashboard
from tinsmith.api.keys import KeyFile
from tinsmith.api.openai import routes as openai
from tinsmith.api.routes import checkpoints, futures, sampling, service, sessions, training, transfers
from tinsmith.api.signing import UnauthorizedError
from tinsmith.api.traffic import BodyBudget, StalledError
from tinsmith.engine import Engine
from tinsmith.engine.errors import BusyError, GoneError, WorkerError
from tinsmith.errors import NotFoundError, UserError
from tinsmith.protocol.wire.bodies import TooLargeError

# The SDK retries 408, 409, 429 and 5xx for minutes, so none of them may answer a lasting error.
STATUSES = {
    GoneError: 410,
    NotFoundError: 404,
    BusyError: 429,
    UnauthorizedError: 401,
    TooLargeError: 413,
    StalledError: 408,
    WorkerError: 500,
}
TOPICS = (futures, training, sampling, sessions, service, transfers, checkpoints, metrics, dashboard)
"""The busiest first, as paths are tried in order."""


def create_app(
    engine: Engine, keys: KeyFile | None = None, client_flags: Mapping[str, object] = {}, loopback_only: bool = False
) -> FastAPI:
    """The ASGI application of one engine. With `loopback_only`, it refuses a `Host` that is not a loopback name."""
    app = FastAPI(title="Tinsmith", openapi_url=None, redirect_slashes=False)
    app.state.engine = engine
    app.state.keys = keys
    app.state.client_flags = client_flags
    app.state.loopback_only = loopback_only
    app.state.body_budget = BodyBudget()
    app.state.codec_process = CodecProcess()
    app.state.image_process = CodecProcess()
    app.state.huge_replies = asyncio.Semaphore(futures.HUGE_REPLIES)
    for topic in TOPICS:
        app.include_router(topic.router)
    for prefix in openai.PREFIXES:
        app.include_router(openai.router, prefix=prefix)
    for kind in (UserError, WorkerError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _error_response)
    app.add_middleware(metrics.MeasureRequests)
    return app


def _status_of(error: Exception) -> int:
    for kind, status in STATUSES.items():
        if isinstance(error, kind):
            return status
    return 400


async def _error_response(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        status = error.status_code
        message = f"Tinsmith has no route {request.method} {path[:200]!a}."
    else:
        status = _status_of(error)
        message = str(error)
    if path.startswith(openai.PREFIXES):
        response = reply(openai.error_body(message, status), status)
    else:
        response = reply({"detail": message}, status)
    if isinstance(error, StalledError):
        response.headers["Connection"] = "close"
    if status == 401:  # The SDK then swaps its key for a new token, once.
        response.headers["WWW-Authenticate"] = 'Bearer error="invalid_token"'
    return response
