"""`chat/completions`, `completions` and `models`."""

import asyncio
import functools
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

import orjson
from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from tinsmith.api.call import Call, Caller, reply
from tinsmith.api.openai.replies import Json, Reply
from tinsmith.api.openai.requests import ChatRequest, CompletionRequest
from tinsmith.engine.errors import WorkerError
from tinsmith.errors import NotFoundError, UserError
from tinsmith.protocol.sampling import SampleJob, SampleProgress, SampleResult
from tinsmith.protocol.wire import limits
from tinsmith.weights.tokenizer import Tokenizer

router = APIRouter()
PREFIXES = ("/v1", "/oai/api/v1")
LISTED_CHECKPOINTS = 1000
Events = AsyncGenerator[tuple[int, SampleProgress | SampleResult], None]
"""What each job, by its number, reports."""
_tokenizer = functools.cache(Tokenizer)


def error_body(message: str, status: int) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


@router.post("/chat/completions")
async def chat(call: Caller) -> Response:
    return await _answer(call, await call.read(ChatRequest, limits.JSON_BYTES))


@router.post("/completions")
async def complete(call: Caller) -> Response:
    return await _answer(call, await call.read(CompletionRequest, limits.JSON_BYTES))


@router.get("/models")
async def list_models(call: Caller) -> Response:
    saved = await call.engine.checkpoints.search(
        call.owner, kind="sampler_weights", base_models=[call.engine.base_model], limit=LISTED_CHECKPOINTS
    )
    models = [_model(one.path, one.owner, one.created.timestamp()) for one in saved]
    return reply({"object": "list", "data": [_model(call.engine.base_model), *models]})


@router.get("/models/{name:path}")
async def get_model(call: Caller, name: str) -> Response:
    path = _checkpoint_path(call, name)
    if path is None:
        return reply(_model(name))
    checkpoint = await call.engine.checkpoints.get(call.owner, path)
    return reply(_model(name, checkpoint.owner, checkpoint.created.timestamp()))


def _model(name: str, owner: str = "tinsmith", created: float = 0) -> Json:
    return {"id": name, "object": "model", "created": int(created), "owned_by": owner}


def _checkpoint_path(call: Call, model: str) -> str | None:
    """`model` is the base model, a checkpoint's path, or both joined by a semicolon."""
    first, _, rest = model.partition(";")
    if not first.startswith("tinker://"):
        try:
            call.check_base_model(first)
            if not rest.startswith("tinker://"):
                call.check_base_model(rest or None)
                return None
        except UserError as error:
            raise NotFoundError(str(error)) from None
        model = rest
    if ";tinker://" in model:
        raise UserError("The model names more than one checkpoint.")
    # A checkpoint's own name may hold semicolons too.
    return model.removesuffix(f";{call.engine.base_model}")


async def _answer(call: Call, request: ChatRequest | CompletionRequest) -> Response:
    engine = call.engine
    path = _checkpoint_path(call, request.model)
    tokenizer = await asyncio.to_thread(_tokenizer, engine.folder)
    jobs = await asyncio.to_thread(request.jobs, tokenizer, engine.architecture, engine.sampling.max_tokens)
    answer = Reply(request, jobs, tokenizer)
    events = _run(call, path, jobs)
    if request.stream:
        include_usage = bool(request.stream_options and request.stream_options.include_usage)
        chunks = _stream(answer, events, include_usage)
        # Waiting for the first chunk gives a request that fails at once its proper status.
        first = await anext(chunks)
        return StreamingResponse(_server_sent_events(first, chunks), media_type="text/event-stream")
    results = {number: event async for number, event in events if isinstance(event, SampleResult)}
    in_order = [results[number] for number in range(len(jobs))]
    return reply(await asyncio.to_thread(answer.whole, in_order))


async def _run(call: Call, path: str | None, jobs: Sequence[SampleJob]) -> Events:
    """Run the jobs together. They are cancelled if one fails or the client hangs up."""
    queue: asyncio.Queue[tuple[int, SampleProgress | SampleResult] | Exception] = asyncio.Queue()

    async def follow(number: int, job: SampleJob) -> None:
        try:
            async with aclosing(call.engine.sampling.generate(call.owner, path, job)) as events:
                async for event in events:
                    queue.put_nowait((number, event))
        except Exception as error:
            queue.put_nowait(error)

    def cancel(_: object = None) -> None:
        for task in (*tasks, watcher):
            task.cancel()
        queue.put_nowait(ClientDisconnect())

    tasks = [asyncio.create_task(follow(number, job)) for number, job in enumerate(jobs)]
    watcher = asyncio.create_task(_wait_for_disconnect(call.request))
    watcher.add_done_callback(cancel)
    try:
        unfinished = len(jobs)
        while unfinished:
            item = await queue.get()
            if isinstance(item, Exception):
                raise item
            number, event = item
            if isinstance(event, SampleResult):
                unfinished -= 1
            yield number, event
    finally:
        cancel()


async def _wait_for_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def _stream(answer: Reply, events: Events, include_usage: bool) -> AsyncGenerator[Json, None]:
    results = []
    async for number, event in events:
        if isinstance(event, SampleResult):
            results.append(event)
        else:
            yield answer.chunk(number, event)
    if include_usage:
        yield answer.last_chunk(results)


async def _server_sent_events(first: Json, chunks: AsyncGenerator[Json, None]) -> AsyncGenerator[bytes, None]:
    """Once the stream has begun, its status has been sent, so an error becomes an event too."""
    yield _event(first)
    try:
        async for chunk in chunks:
            yield _event(chunk)
    except UserError as error:
        yield _event(error_body(str(error), 400))
    except WorkerError as error:
        yield _event(error_body(str(error), 500))
    except ClientDisconnect:
        return
    yield b"data: [DONE]\n\n"


def _event(content: Json) -> bytes:
    return b"data: " + orjson.dumps(content) + b"\n\n"
