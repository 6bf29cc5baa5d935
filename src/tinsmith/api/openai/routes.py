"""`chat/completions`, `completions` and `models`."""

import asyncio
import functools
from collections.abc import AsyncGenerator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from pathlib import Path

import orjson
from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from tinsmith.api.call import THREAD_JSON_BYTES, Call, Caller, reply
from tinsmith.api.openai.grammar_check import GrammarCheck
from tinsmith.api.openai.model_names import base_model_of, find_model
from tinsmith.api.openai.options import read_body
from tinsmith.api.openai.replies import Json, Reply
from tinsmith.api.openai.requests import ChatRequest, CompletionRequest, check_reply_size
from tinsmith.api.sampleable import is_sampleable
from tinsmith.engine.errors import WorkerError
from tinsmith.engine.runtime import Runtime
from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.protocol.sampling import SampleJob, SampleProgress, SampleResult
from tinsmith.protocol.wire import limits
from tinsmith.protocol.wire.samples import prompt_images
from tinsmith.weights.tokenizer import Tokenizer

router = APIRouter()
PREFIXES = ("/v1", "/oai/api/v1")
LISTED_CHECKPOINTS = 1000
"""How many are read from the database at a time."""
Events = AsyncGenerator[tuple[int, SampleProgress | SampleResult], None]
"""What each job, by its number, reports."""
AnyRequest = ChatRequest | CompletionRequest
SMALL_REPLY_ENTRIES = 2**14
"""A reply with more tokens and top logprobs is made and sent one choice at a time."""
MOST_UNREAD_EVENTS = 2**16
_LARGE_REPLIES = ThreadPoolExecutor(1, "large-replies")
_GRAMMAR_CHECK = GrammarCheck()
_tokenizer = functools.cache(Tokenizer)


def error_body(message: str, status: int) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


@router.post("/chat/completions")
async def chat(call: Caller) -> Response:
    return await _answer(call, ChatRequest)


@router.post("/completions")
async def complete(call: Caller) -> Response:
    return await _answer(call, CompletionRequest)


@router.get("/models")
async def list_models(call: Caller) -> Response:
    """The base models that can be sampled, and then the caller's own and the published checkpoints, newest first."""
    models = [_model(runtime.name) for runtime in call.engine.bases if not runtime.arch.classifier]
    search = functools.partial(call.engine.checkpoints.search, call.owner, published_too=True, limit=LISTED_CHECKPOINTS)
    after = None
    while page := await search(after=after):
        for checkpoint in page:
            if await is_sampleable(call, checkpoint):
                models.append(_model(checkpoint.path, checkpoint.owner, checkpoint.created.timestamp()))
        after = page[-1].created, page[-1].id
    return reply({"object": "list", "data": models})


@router.get("/models/{name:path}")
async def get_model(call: Caller, name: str) -> Response:
    _, path = await find_model(call, name)
    if path is None:
        return reply(_model(name))
    checkpoint = await call.engine.checkpoints.get(call.owner, path)
    return reply(_model(name, checkpoint.owner, checkpoint.created.timestamp()))


def _model(name: str, owner: str = "tinsmith", created: float = 0) -> Json:
    return {"id": name, "object": "model", "created": int(created), "owned_by": owner}


def _read(
    body: bytes, kind: type[AnyRequest], folder: Path, arch: ModelDescription, context: int
) -> tuple[AnyRequest, list[SampleJob] | UserError]:
    """The request without its large parts, and its jobs or what is wrong with them."""
    request = read_body(kind, body)
    try:
        jobs = request.jobs(_tokenizer(folder), arch, context)
        check_reply_size(request, jobs)
    except UserError as error:
        problem = UserError(str(error)[:1000])  # A template may quote a whole message.
        return kind.model_construct(model=request.model), problem
    return request.for_reply(), jobs


async def _receive(call: Call, kind: type[AnyRequest]) -> tuple[Runtime, AnyRequest, list[SampleJob] | UserError]:
    async with call.receive(limits.JSON_BYTES) as body:
        runtime = await base_model_of(call, body)
        model = runtime.folder, runtime.arch, runtime.sampling.max_tokens
        if len(body) > THREAD_JSON_BYTES:
            request, jobs = await call.decode(_read, body, kind, *model)
        else:  # Even the smallest may have to load the tokenizer.
            request, jobs = await asyncio.to_thread(_read, body, kind, *model)
    return runtime, request, jobs


async def _answer(call: Call, kind: type[AnyRequest]) -> Response:
    runtime, request, jobs = await _receive(call, kind)
    _, path = await find_model(call, request.model)
    if isinstance(jobs, UserError):
        raise jobs
    rejected = await call.reject_undecodable([image for job in jobs for image in prompt_images(job)])
    if rejected:
        raise UserError(rejected.message)
    steering = jobs[0].steering  # A request's jobs share it.
    if steering and steering.grammar:
        await _GRAMMAR_CHECK.require(call.owner, runtime.folder, steering.grammar)
    tokenizer = await asyncio.to_thread(_tokenizer, runtime.folder)
    answer = await asyncio.to_thread(Reply, request, jobs, tokenizer)
    events = _run(call, runtime, path, jobs)
    if request.stream:
        include_usage = bool(request.stream_options and request.stream_options.include_usage)
        chunks = _stream(answer, events, include_usage)
        # Waiting for the first chunk gives a request that fails at once its proper status.
        first = await anext(chunks)
        return StreamingResponse(_server_sent_events(first, chunks), media_type="text/event-stream")
    results = {number: event async for number, event in events if isinstance(event, SampleResult)}
    in_order = [results[number] for number in range(len(jobs))]
    if answer.size(in_order) <= SMALL_REPLY_ENTRIES:
        return reply(await asyncio.to_thread(answer.whole, in_order))
    return StreamingResponse(_made_off_the_loop(answer.whole_in_pieces(in_order)), media_type="application/json")


async def _made_off_the_loop(pieces: Iterator[bytes]) -> AsyncGenerator[bytes, None]:
    loop = asyncio.get_running_loop()
    while piece := await loop.run_in_executor(_LARGE_REPLIES, next, pieces, b""):
        yield piece


async def _run(call: Call, runtime: Runtime, path: str | None, jobs: Sequence[SampleJob]) -> Events:
    """Run the jobs together. They are cancelled if one fails or the client hangs up."""
    queue: asyncio.Queue[tuple[int, SampleProgress | SampleResult] | Exception] = asyncio.Queue()

    async def follow(number: int, job: SampleJob) -> None:
        try:
            async with aclosing(runtime.sampling.generate(call.owner, path, job)) as events:
                async for event in events:
                    if queue.qsize() >= MOST_UNREAD_EVENTS:
                        raise UserError(f"The stream was ended, as {MOST_UNREAD_EVENTS:,} of its chunks lay unread.")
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
    opening_chunks = answer.opening_chunks()
    async for number, event in events:
        if isinstance(event, SampleResult):
            results.append(event)
            continue
        for chunk in opening_chunks:  # Only the first token finds any left.
            yield chunk
            await asyncio.sleep(0)
        yield answer.chunk(number, event)
        await asyncio.sleep(0)  # A backlog of events would never let others run.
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
