"""What SGLang's HTTP server is told, and how its answers are read. Nothing else knows a route or a field."""

import asyncio
import contextlib
import os
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import orjson

from tinsmith.errors import UserError
from tinsmith.protocol.sampling import Completion, PromptScores, PromptScoring, SampleJob, TokenScores
from tinsmith.samplers.remote.client import Advice, ReplyChunk, ServerInfo, UnavailableError
from tinsmith.samplers.remote.http import (
    ANSWER_SECONDS,
    answer_within,
    open_request,
    open_session,
    read_json,
    read_stream,
    require_finite,
)
from tinsmith.samplers.remote.pool import Server, ServerPool
from tinsmith.samplers.sglang.abilities import EXTENDED, Abilities, require_settings

EXTENDED_MODEL = "tinsmith_sglang-1"
"""What a server with this version of the extension calls its model."""
NO_TOP_K = -1
WIDEST_TOP_K = 2**30 - 1
"""Keeps every token, but unlike `NO_TOP_K` makes SGLang sort them."""
NARROWEST_TOP_P = 1e-9
"""Keeps only the likeliest token."""
LEAST_STOCK_LOGPROB = -87.0
"""A stock server reports the logarithms of float32 probabilities, which underflow below this."""
UNKNOWN_ADAPTER = "has never been loaded"
"""In the refusal of a request whose adapter went with a restart."""

Entry = tuple[float | None, int, None]
"""How SGLang reports a token: its logprob, its id, and a place for its text."""


class SglangClient:
    """The `InferenceClient` for SGLang. At most `sequences` requests generate at once.

    `api_key` is for sampling, and `admin_key` for the routes that change the server.
    """

    name = "SGLang"
    advice = Advice(
        cannot_load_adapters="--enable-lora, --lora-target-modules all, the same SGLANG_ADMIN_API_KEY as Tinsmith",
        reports_logits="leave out its --sampling-backend",
        ignores_output_adapter="start it with --lora-target-modules all",
        cuts_replies_short="give it a larger KV cache, and no SGLANG_MAX_NEW_TOKENS_LIMIT",
    )

    def __init__(self, url: str, sequences: int, api_key: str | None, admin_key: str | None) -> None:
        self._session, self._root = open_session(url, api_key)
        self._admin_key = admin_key
        self._slots = asyncio.Semaphore(sequences)
        self._settings: dict[str, Any] = {}
        """What the server was started with. A server that restarts gets a new client."""

    async def close(self) -> None:
        await self._session.close()

    async def models(self) -> ServerInfo:
        try:
            if not self._settings:
                self._settings = await answer_within(self._call("/server_info"), ANSWER_SECONDS)
            require_settings(self._settings)
            answer = await answer_within(self._call("/v1/models"), ANSWER_SECONDS)
            return ServerInfo(
                max_tokens=int(self._settings["max_req_len"]),
                extended=self._settings["served_model_name"] == EXTENDED_MODEL,
                adapters={card["id"] for card in answer["data"] if card.get("parent")},
            )
        except (LookupError, TypeError, ValueError):
            raise UserError("Its /server_info is not that of an SGLang server.") from None

    async def prepare(self, info: ServerInfo) -> int | None:
        held = await self._call("/model_info")
        if held["model_path"] != self._settings["model_path"]:
            await self.load_weights(None)
        max_rank: int | None = self._settings["max_lora_rank"]
        return max_rank

    def limits(self, info: ServerInfo, tempered: bool, uncut: bool) -> Abilities:
        if not uncut:
            raise UserError("Its logprobs come after top-k and top-p; leave out its --sampling-backend.")
        return Abilities(info, self._settings["max_req_input_len"], tempered)

    async def load_adapter(self, name: str, folder: Path) -> None:
        await self._call("/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)}, self._admin_key)

    async def unload_adapter(self, name: str) -> None:
        await self._call("/unload_lora_adapter", {"lora_name": name}, self._admin_key)

    async def load_weights(self, folder: Path | None) -> None:
        """The cache is flushed apart. If that failed within the update, /model_info would name the old weights."""
        path = str(folder or self._settings["model_path"])
        update = {"model_path": path, "abort_all_requests": True, "flush_cache": False}
        await self._call("/update_weights_from_disk", update, self._admin_key)
        await self._call(f"/flush_cache?timeout={ANSWER_SECONDS}", {}, self._admin_key)

    async def generate(self, model: str, job: SampleJob, interval: int) -> AsyncGenerator[ReplyChunk, None]:
        """SGLang obeys stop tokens only together with the model's end tokens.

        So a reply that ends at one of those, unasked, goes on in another request. Its draws are the same as in an
        unbroken one, because they depend only on the seed and the position.
        """
        assert job.num_samples == 1 or not job.stop_tokens
        async with self._slots:
            while True:
                reply: list[int] = []
                finish = None
                async with contextlib.aclosing(self._stream(model, job, interval)) as events:
                    async for index, completion, news in events:
                        yield ReplyChunk(index, completion)
                        reply += completion.tokens.tolist()
                        finish = news["finish_reason"]
                        if finish:
                            yield ReplyChunk(cached_tokens=news["cached_tokens"])
                if finish is None:
                    raise UnavailableError("a reply broke off")
                left = job.max_tokens - len(reply)
                if finish["type"] != "stop" or left <= 0 or reply[-1] in job.stop_tokens:
                    return
                job = replace(job, prompt=np.append(job.prompt, np.array(reply, np.int32)), max_tokens=left)

    async def score(self, model: str, prompt: np.ndarray, wanted: PromptScoring) -> PromptScores:
        body = {
            "lora_path": model,
            "input_ids": prompt.tolist(),
            "sampling_params": {"max_new_tokens": 0, "temperature": 0},
            "return_logprob": True,
            "logprob_start_len": wanted.first - 1,  # The first position that it reports has no scores.
            "top_logprobs_num": wanted.top_k,
        }
        if wanted.targets is not None:
            body["token_ids_logprob_rows"] = wanted.targets.clip(min=0).tolist()
        async with self._slots:
            answer = await self._call("/generate", body)
        news = answer["meta_info"]
        _raise_if_aborted(news)

        logprobs = require_finite([logprob for logprob, _, _ in news["input_token_logprobs"][1:]])
        top_k = None
        if wanted.top_k:
            top_k = _token_scores(news["input_top_logprobs"][1:], wanted.top_k)
        targets = None
        if wanted.targets is not None:
            found = _token_scores(news["input_token_ids_logprobs"][1:], wanted.targets.shape[1])
            targets = np.where(wanted.targets < 0, np.float32(0), found.logprobs)
        return PromptScores(logprobs, top_k, targets)

    async def _stream(
        self, model: str, job: SampleJob, interval: int
    ) -> AsyncGenerator[tuple[int, Completion, dict[str, Any]], None]:
        """For each event of one request: the sample's index, its new tokens, and the event's `meta_info`."""
        extended = self._settings["served_model_name"] == EXTENDED_MODEL
        body = {
            "lora_path": model,
            "input_ids": job.prompt.tolist(),
            "sampling_params": _sampling_params(job, extended) | {"stream_interval": interval},
            "return_logprob": True,
            "logprob_start_len": -1,
            "top_logprobs_num": job.top_k_logprobs,
            "stream": True,
        }
        repeated: Counter[int] = Counter()
        async with self._open("/generate", body) as response, contextlib.aclosing(read_stream(response)) as events:
            async for event in events:
                if "error" in event:
                    raise _error_for(event["error"]["code"], event["error"]["message"])
                index = event.get("index", 0)
                news = event["meta_info"]
                _raise_if_aborted(news)
                completion = _read_completion(news, repeated[index], job.top_k_logprobs)
                if not extended and completion.top_k and (completion.top_k.logprobs < LEAST_STOCK_LOGPROB).any():
                    raise UserError(
                        f"This SGLang cannot honour {job.top_k_logprobs} top logprobs at this temperature; {EXTENDED}."
                    )
                if not self._settings["incremental_streaming_output"]:  # Each event then has all the tokens so far.
                    repeated[index] += len(completion.tokens)
                yield index, completion, news

    async def _call(self, route: str, body: dict[str, Any] | None = None, key: str | None = None) -> Any:
        async with self._open(route, body, key) as response:
            return await read_json(response)

    @contextlib.asynccontextmanager
    async def _open(
        self, route: str, body: dict[str, Any] | None, key: str | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """The successful response to a POST of `body`, or without one to a GET."""
        async with open_request(self._session, self._root + route, body, key) as response:
            if response.status == 404 and route == "/server_info":
                raise UserError("It has no /server_info, as an SGLang server would.")
            if response.status != 200:
                raise _error_for(response.status, _error_message(await response.read()))
            yield response


class SglangPool(ServerPool):
    """A pool of SGLang servers. The keys of running ones come from the environment."""

    name = SglangClient.name

    def open_client(self, server: Server, sequences: int) -> SglangClient:
        api_key = server.key or os.environ.get("SGLANG_API_KEY")
        admin_key = server.key or os.environ.get("SGLANG_ADMIN_API_KEY")
        return SglangClient(server.address, sequences, api_key, admin_key)


def _sampling_params(job: SampleJob, extended: bool) -> dict[str, Any]:
    # A stock server draws by rank if any request of the batch is cut, and otherwise by token id. A seed gives the
    # same samples in every batch only if its own request is always cut.
    whole_vocabulary = NO_TOP_K if extended else WIDEST_TOP_K
    top_k = job.top_k or whole_vocabulary
    top_p = job.top_p
    if top_k == 1:  # SGLang would take it for greedy, and then its logprobs may come before the temperature.
        top_k = whole_vocabulary
        top_p = NARROWEST_TOP_P
    return {
        "n": job.num_samples,
        "max_new_tokens": job.max_tokens,
        "sampling_seed": job.seed,
        "temperature": job.temperature,
        "top_k": top_k,
        "top_p": top_p,
        "stop_token_ids": job.stop_tokens,
        "ignore_eos": not job.stop_tokens,
    }


def _read_completion(news: dict[str, Any], first: int, top_k: int) -> Completion:
    """The tokens of an event, from number `first` on."""
    entries: list[Entry] = news["output_token_logprobs"][first:]
    tokens = np.array([token for _, token, _ in entries], np.int32)
    logprobs = require_finite([logprob for logprob, _, _ in entries])
    likeliest = None
    if top_k:
        likeliest = _token_scores(news["output_top_logprobs"][first:], top_k)
    return Completion(tokens, logprobs, stop_reason=None, top_k=likeliest)


def _token_scores(rows: list[list[Entry]], width: int) -> TokenScores:
    ids = np.array([[token for _, token, _ in row] for row in rows], np.int32)
    logprobs = require_finite([[logprob for logprob, _, _ in row] for row in rows])
    return TokenScores(ids.reshape(len(rows), width), logprobs.reshape(len(rows), width))


def _raise_if_aborted(news: dict[str, Any]) -> None:
    """An aborted request is answered like any other, with the tokens that it had."""
    finish = news["finish_reason"]
    if finish and finish["type"] == "abort":
        raise _error_for(finish.get("status_code") or 503, finish.get("message") or "it aborted a request")


def _error_message(content: bytes) -> str:
    """Each of SGLang's routes words a refusal in its own way."""
    try:
        answer = orjson.loads(content)
    except ValueError:
        answer = None
    match answer:
        case {"error": {"message": str(message)}} | {"error": str(message)}:
            return message
        case {"error_message": str(message)} | {"message": str(message)}:
            return message
    return content[:200].decode(errors="replace")


def _error_for(status: int, message: str) -> Exception:
    """An `UnavailableError` if the server is at fault, and a `UserError` if the request is."""
    if UNKNOWN_ADAPTER in message:
        return UnavailableError("it has lost its adapters")
    if status >= 500 or status == 429:
        return UnavailableError(message or f"HTTP {status}")
    if status == 401:
        return UserError("SGLang refused Tinsmith's key; see SGLANG_API_KEY and SGLANG_ADMIN_API_KEY.")
    return UserError(f"SGLang refused: {message.strip().rstrip('.')}.")
