"""What vLLM's HTTP server is told, and how its answers are read. Nothing else knows a route or a field."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterator
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import orjson

from tinsmith.errors import UserError
from tinsmith.protocol.sampling import Completion, PromptScores, PromptScoring, SampleJob, TokenScores
from tinsmith.samplers.builtin.scheduler import NOT_FINITE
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
from tinsmith.samplers.vllm.abilities import Abilities, is_native

EXTENDED_MODEL = "tinsmith_vllm-1"
"""What a server with this version of the extension calls its model."""
NEUTRAL = {
    "ignore_eos": True,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "min_p": 0.0,
    "watermarking": False,
    "return_tokens_as_token_ids": True,
}
"""Whatever is left out, a server may take from the model's generation_config.json."""


class VllmClient:
    """The `InferenceClient` for vLLM.

    `address` is a URL, or the path of a Unix socket. At most `sequences` requests generate at once.
    """

    name = "vLLM"
    advice = Advice(
        cannot_load_adapters="--enable-lora, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1",
        reports_logits="leave out its --logprobs-mode",
        ignores_output_adapter="leave out its --lora-target-modules",
        cuts_replies_short="start it with --generation-config vllm",
    )

    def __init__(self, address: str, sequences: int) -> None:
        self._session, self._root = open_session(address, os.environ.get("VLLM_API_KEY"))
        self._slots = asyncio.Semaphore(sequences)

    async def close(self) -> None:
        await self._session.close()

    async def models(self) -> ServerInfo:
        try:
            answer = await answer_within(self._call("/v1/models"), ANSWER_SECONDS)
            cards = answer["data"]
            if cards[0].get("owned_by") == "sglang":
                raise UserError("It is an SGLang server; add --sampler sglang.")
            return ServerInfo(
                max_tokens=int(cards[0]["max_model_len"]),
                extended=cards[0]["id"] == EXTENDED_MODEL,
                adapters={card["id"] for card in cards if card.get("parent")},
            )
        except (LookupError, TypeError, ValueError):
            raise UserError("Its /v1/models is not that of a vLLM server.") from None

    async def prepare(self, info: ServerInfo) -> int | None:
        """Without the extension, a server's weights cannot have changed, and it does not tell its highest rank."""
        if not info.extended:
            return None
        return await self.prepare_extension()

    async def prepare_extension(self) -> int:
        """Afterwards the server holds its own weights. Returns the highest rank that it takes."""
        result = await self._call_extension("tinsmith_prepare")
        return int(result["max_rank"])

    def limits(self, info: ServerInfo, tempered: bool, uncut: bool) -> Abilities:
        return Abilities(info, tempered, uncut)

    async def load_adapter(self, name: str, folder: Path) -> None:
        await self._call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    async def unload_adapter(self, name: str) -> None:
        await self._call("/v1/unload_lora_adapter", {"lora_name": name})

    async def load_weights(self, folder: Path | None) -> None:
        await self._call_extension("tinsmith_load", str(folder or ""))
        await self._call("/reset_prefix_cache?reset_running_requests=true", {})

    async def generate(self, model: str, job: SampleJob, interval: int) -> AsyncGenerator[ReplyChunk, None]:
        body = _completion_body(model, job)
        body["stream"] = True
        body["stream_interval"] = interval
        body["stream_options"] = {"include_usage": True}
        async with (
            self._slots,
            self._open("/v1/completions", body) as response,
            contextlib.aclosing(read_stream(response)) as events,
        ):
            async for event in events:
                for chunk in await self._read_event(event, job.top_k_logprobs):
                    yield chunk

    async def score(self, model: str, prompt: np.ndarray, wanted: PromptScoring) -> PromptScores:
        body = _completion_body(model, SampleJob(None, prompt, max_tokens=1, seed=0, temperature=0.0))
        body["prompt_logprobs"] = wanted.top_k
        if wanted.targets is not None:
            # The extension takes targets for every position, and reports them in further columns of the top-k.
            every_position = np.pad(wanted.targets.clip(min=0), ((wanted.first - 1, 0), (0, 0)))
            body["prompt_logprobs"] += every_position.shape[1]
            body["vllm_xargs"] = {"tinsmith_targets": every_position.ravel().tolist()}
        async with self._slots:
            answer = await self._call("/v1/completions", body)

        positions = answer["choices"][0]["prompt_logprobs"][wanted.first :]
        rows = [{int(token): entry["logprob"] for token, entry in position.items()} for position in positions]
        targets = None
        if wanted.targets is not None:
            found = _look_up(rows, wanted.targets.clip(min=0))
            targets = np.where(wanted.targets < 0, np.float32(0), found)
        logprobs = _look_up(rows, prompt[wanted.first :, None])[:, 0]
        return PromptScores(logprobs, _top_k(rows, wanted.top_k), targets)

    async def _read_event(self, event: dict[str, Any], top_k: int) -> list[ReplyChunk]:
        if "error" in event:
            raise await self._error_for(500, orjson.dumps(event))
        choices = event["choices"]
        if not choices:
            details = event["usage"].get("prompt_tokens_details") or {}
            return [ReplyChunk(cached_tokens=details.get("cached_tokens", 0))]
        if any(choice.get("finish_reason") == "abort" for choice in choices):
            raise UnavailableError("it aborted a request")
        return [ReplyChunk(choice["index"], _read_completion(choice["logprobs"], top_k)) for choice in choices]

    async def _call_extension(self, method: str, *arguments: str) -> Any:
        """Call a method of the extension in each of vLLM's workers, and return the first one's result."""
        answer = await self._call("/collective_rpc", {"method": method, "args": arguments})
        for result in answer["results"]:
            if result.get("problem"):
                raise UserError(result["problem"])
        return answer["results"][0]

    async def _call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        async with self._open(route, body) as response:
            return await read_json(response)

    @contextlib.asynccontextmanager
    async def _open(self, route: str, body: dict[str, Any] | None) -> AsyncIterator[aiohttp.ClientResponse]:
        """The successful response to a POST of `body`, or without one to a GET."""
        async with open_request(self._session, self._root + route, body) as response:
            if response.status == 404 and route == "/v1/completions":
                raise UnavailableError("it has lost its adapters")
            if response.status != 200:
                raise await self._error_for(response.status, await response.read())
            yield response

    async def _error_for(self, status: int, content: bytes) -> Exception:
        """An `UnavailableError` if the server is at fault, and a `UserError` if the request is."""
        try:
            message = str(orjson.loads(content)["error"]["message"])
        except (ValueError, LookupError, TypeError):
            message = f"HTTP {status} {content[:200].decode(errors='replace')}"
        if status > 500 or status == 429:
            return UnavailableError(message)
        # Both a bad adapter and a dead engine give a 500.
        if status == 500 and not await self._is_healthy():
            return UnavailableError(message)
        if "not JSON compliant" in message:
            return UserError(NOT_FINITE)
        return UserError(f"vLLM refused: {message.rstrip('.')}.")

    async def _is_healthy(self) -> bool:
        async with self._session.get(f"{self._root}/health", allow_redirects=False) as response:
            return response.status == 200


class VllmPool(ServerPool):
    """A pool of vLLM servers."""

    name = VllmClient.name

    def open_client(self, server: Server, sequences: int) -> VllmClient:
        return VllmClient(server.address, sequences)


def _completion_body(model: str, job: SampleJob) -> dict[str, Any]:
    body = NEUTRAL | {
        "model": model,
        "prompt": job.prompt.tolist(),
        "n": job.num_samples,
        "max_tokens": job.max_tokens,
        "seed": job.seed >> 1,  # vLLM adds each sample's index, and the sum must fit 63 bits.
        "temperature": job.temperature,
        "top_k": job.top_k,
        "top_p": job.top_p,
        "stop_token_ids": job.stop_tokens,
        "logprobs": job.top_k_logprobs,
    }
    if not is_native(job.temperature):
        body["temperature"] = 1.0
        body["vllm_xargs"] = {"tinsmith_temperature": job.temperature}
    return body


def _read_completion(reported: dict[str, Any], top_k: int) -> Completion:
    tokens = np.array([_token_id(name) for name in reported["tokens"]], np.int32)
    logprobs = require_finite(reported["token_logprobs"])
    rows = []
    if top_k:
        rows = [{_token_id(name): logprob for name, logprob in row.items()} for row in reported["top_logprobs"]]
    return Completion(tokens, logprobs, stop_reason=None, top_k=_top_k(rows, top_k))


def _token_id(name: str) -> int:
    """Tokens are named like `token_id:17`."""
    return int(name.removeprefix("token_id:"))


def _top_k(rows: list[dict[int, float]], width: int) -> TokenScores | None:
    """The likeliest tokens of each row, which maps the tokens that vLLM reported for a position to their logprobs."""
    if not width:
        return None
    ids = np.array([sorted(row, key=row.__getitem__, reverse=True)[:width] for row in rows], np.int32)
    return TokenScores(ids.reshape(-1, width), _look_up(rows, ids).reshape(-1, width))


def _look_up(rows: list[dict[int, float]], ids: np.ndarray) -> np.ndarray:
    """The logprobs of the tokens `ids` [positions, k]."""
    return require_finite([[row[token] for token in wanted] for row, wanted in zip(rows, ids.tolist(), strict=True)])
