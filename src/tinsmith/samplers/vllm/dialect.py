"""What vLLM's HTTP server is told, and how its answers are read. Nothing else knows a route or a field."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import orjson

from tinsmith.errors import UserError
from tinsmith.protocol.sampling import Completion, PromptScores, PromptScoring, SampleJob, TokenScores
from tinsmith.samplers.builtin.scheduler import NOT_FINITE

EXTENDED_MODEL = "tinsmith_vllm-1"
"""What a server with this version of the extension calls its model."""
DONE = b"[DONE]"
TEMPERATURES = (0.01, 2.0)
"""vLLM raises a lower one without a word, and refuses a higher one."""
ANSWER_SECONDS = 120
"""For the questions that a server answers at once, however busy its model is."""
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


class UnavailableError(Exception):
    """The server is gone, or no longer holds what it was given. Worth another try."""


class HungError(UnavailableError):
    pass


@dataclass(frozen=True)
class ServerInfo:
    max_tokens: int
    """The longest prompt plus reply."""
    extended: bool
    """The server runs Tinsmith's extension."""
    adapters: set[str]


@dataclass(frozen=True)
class ReplyChunk:
    """The next tokens of one sample. After the last comes a piece with only `cached_tokens`."""

    index: int = 0
    completion: Completion | None = None
    cached_tokens: int | None = None


class Client:
    """`address` is a URL, or the path of a Unix socket. At most `sequences` requests generate at once."""

    def __init__(self, address: str, sequences: int) -> None:
        local = address.startswith("/")
        options: dict[str, Any] = {"limit": 0, "keepalive_timeout": 2}  # vLLM hangs up after 5 idle seconds.
        key = os.environ.get("VLLM_API_KEY")
        self._root = "http://localhost" if local else address
        self._session = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(address, **options) if local else aiohttp.TCPConnector(**options),
            headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=aiohttp.ClientTimeout(sock_connect=30),
        )
        self._room = asyncio.Semaphore(sequences)

    async def close(self) -> None:
        await self._session.close()

    async def models(self) -> ServerInfo:
        try:
            cards = (await asyncio.wait_for(self._call("/v1/models"), ANSWER_SECONDS))["data"]
            adapters = {card["id"] for card in cards if card.get("parent")}
            return ServerInfo(int(cards[0]["max_model_len"]), cards[0]["id"] == EXTENDED_MODEL, adapters)
        except TimeoutError:
            raise HungError(f"no answer for {ANSWER_SECONDS} s") from None
        except (LookupError, TypeError, ValueError):
            raise UserError("Its /v1/models is not that of a vLLM server.") from None

    async def load_adapter(self, name: str, folder: Path) -> None:
        await self._call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    async def unload_adapter(self, name: str) -> None:
        await self._call("/v1/unload_lora_adapter", {"lora_name": name})

    async def prepare_extension(self) -> int:
        """Afterwards the server holds its own weights. Returns the highest rank that it takes."""
        return int((await self._call_extension("tinsmith_prepare"))["max_rank"])

    async def load_weights(self, folder: Path | None) -> None:
        """`None` brings back the base model."""
        await self._call_extension("tinsmith_load", str(folder or ""))
        await self._call("/reset_prefix_cache?reset_running_requests=true", {})

    async def generate(self, model: str, job: SampleJob, interval: int) -> AsyncGenerator[ReplyChunk, None]:
        """Pieces of about `interval` tokens, with no stop reason. Stop strings are left to the caller."""
        body = _request(model, job) | {"stream": True, "stream_interval": interval}
        body["stream_options"] = {"include_usage": True}
        async with self._room, self._open("/v1/completions", body) as response:
            unread, last = bytearray(), bytearray()
            async for received in response.content.iter_any():
                unread += received
                if b"\n" not in received:
                    continue
                *lines, unread = unread.split(b"\n")
                for last in (line[5:].strip() for line in lines if line.startswith(b"data:")):
                    for piece in [] if last == DONE else await self._read_chunk(orjson.loads(last), job.top_k_logprobs):
                        yield piece
            if last != DONE:
                raise UnavailableError("a reply broke off")

    async def score(self, model: str, prompt: np.ndarray, wanted: PromptScoring) -> PromptScores:
        """All but the alternatives, for a prompt of at least two tokens."""
        body = _request(model, SampleJob(None, prompt, 1, 0, temperature=0.0)) | {"prompt_logprobs": wanted.top_k}
        if wanted.targets is not None:
            every_row = np.pad(wanted.targets.clip(min=0), ((wanted.first - 1, 0), (0, 0)))
            body["prompt_logprobs"] += every_row.shape[1]
            body["vllm_xargs"] = {"tinsmith_targets": every_row.ravel().tolist()}
        async with self._room:
            found = (await self._call("/v1/completions", body))["choices"][0]["prompt_logprobs"][wanted.first :]
        rows = [{int(token): entry["logprob"] for token, entry in row.items()} for row in found]
        targets = None
        if wanted.targets is not None:
            targets = np.where(wanted.targets < 0, np.float32(0), _look_up(rows, wanted.targets.clip(min=0)))
        return PromptScores(_look_up(rows, prompt[wanted.first :, None])[:, 0], _top(rows, wanted.top_k), targets)

    async def _read_chunk(self, chunk: dict[str, Any], top_k: int) -> list[ReplyChunk]:
        if "error" in chunk:
            raise await self._explain(500, orjson.dumps(chunk))
        if not chunk["choices"]:
            return [
                ReplyChunk(cached_tokens=(chunk["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0))
            ]
        if any(choice.get("finish_reason") == "abort" for choice in chunk["choices"]):
            raise UnavailableError("it aborted a request")
        return [ReplyChunk(choice["index"], _read_logprobs(choice["logprobs"], top_k)) for choice in chunk["choices"]]

    async def _call_extension(self, method: str, *arguments: str) -> Any:
        results = (await self._call("/collective_rpc", {"method": method, "args": arguments}))["results"]
        for result in results:
            if problem := result.get("problem"):
                raise UserError(problem)
        return results[0]

    async def _call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        async with self._open(route, body) as response:
            content = await response.read()
            return orjson.loads(content) if response.content_type == "application/json" else None

    @contextlib.asynccontextmanager
    async def _open(self, route: str, body: dict[str, Any] | None) -> AsyncIterator[aiohttp.ClientResponse]:
        method, data = ("GET", None) if body is None else ("POST", orjson.dumps(body))
        try:
            async with self._session.request(method, self._root + route, data=data, allow_redirects=False) as response:
                if response.status == 404 and route == "/v1/completions":
                    raise UnavailableError("it has lost its adapters")
                if response.status != 200:
                    raise await self._explain(response.status, await response.read())
                yield response
        except (aiohttp.ClientError, OSError) as error:
            raise UnavailableError(str(error) or type(error).__name__) from None

    async def _explain(self, status: int, content: bytes) -> Exception:
        try:
            message = str(orjson.loads(content)["error"]["message"])
        except (ValueError, LookupError, TypeError):
            message = f"HTTP {status} {content[:200].decode(errors='replace')}"
        if status == 500:  # Both a bad adapter and a dead engine.
            async with self._session.get(f"{self._root}/health", allow_redirects=False) as health:
                status = 400 if health.status == 200 else 503
        if status > 500 or status == 429:
            return UnavailableError(message)
        return UserError(NOT_FINITE if "not JSON compliant" in message else f"vLLM refused: {message.rstrip('.')}.")


def _request(model: str, job: SampleJob) -> dict[str, Any]:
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
        body |= {"temperature": 1.0, "vllm_xargs": {"tinsmith_temperature": job.temperature}}
    return body


def is_native(temperature: float) -> bool:
    return not temperature or TEMPERATURES[0] <= temperature <= TEMPERATURES[1]


def _read_logprobs(found: dict[str, Any], top_k: int) -> Completion:
    """Tokens are named like `token_id:17`."""
    tokens = np.array([int(name[9:]) for name in found["tokens"]], np.int32)
    logprobs = _finite(found["token_logprobs"])
    rows = [{int(name[9:]): value for name, value in row.items()} for row in found["top_logprobs"]] if top_k else []
    return Completion(tokens, logprobs, None, _top(rows, top_k))


def _top(rows: list[dict[int, float]], width: int) -> TokenScores | None:
    if not width:
        return None
    ids = np.array([sorted(row, key=row.__getitem__, reverse=True)[:width] for row in rows], np.int32)
    return TokenScores(ids.reshape(-1, width), _look_up(rows, ids).reshape(-1, width))


def _look_up(rows: list[dict[int, float]], ids: np.ndarray) -> np.ndarray:
    return _finite([[row[token] for token in wanted] for row, wanted in zip(rows, ids.tolist(), strict=True)])


def _finite(values: list[Any]) -> np.ndarray:
    """NaN arrives as null."""
    if not np.isfinite(array := np.array(values, np.float32)).all():
        raise UserError(NOT_FINITE)
    return array
