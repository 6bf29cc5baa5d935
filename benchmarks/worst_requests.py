"""The costliest request at each limit of docs/server.md, for `load.py`. Each is sent by a function of a `Client`."""

import contextlib
import socket
from collections.abc import Callable

import httpx
import numpy as np
import orjson
import zstandard

from tinsmith.api import call, traffic
from tinsmith.launch import LocalServer
from tinsmith.protocol.wire import limits, messages
from tinsmith.protocol.wire.tensors import SparsePattern, write_tensor

CONTEXT = 2048
TOP_K = 512
"""With `CONTEXT`, the sizes of the tiny models."""


class Client:
    """Plain HTTP, with one model and one sampler. Each method waits for the outcome, and describes it."""

    def __init__(self, server: LocalServer) -> None:
        self.http = httpx.Client(base_url=f"{server.url}/api/v1", trust_env=False, timeout=900)
        self.server = server
        self.session = self.http.post("create_session", json={}).json()["session_id"]
        new = {"session_id": self.session, "model_seq_id": 0, "sampling_session_seq_id": 0, "lora_config": {"rank": 1}}
        self.model = self.wait(self.http.post("create_model", json=new)).json()["model_id"]
        self.sampler = self.http.post("create_sampling_session", json=new).json()["sampling_session_id"]
        self.samples = 0

    def wait(self, response: httpx.Response) -> httpx.Response:
        if not response.content.startswith(b'{"request_id"'):
            return response
        future = response.json()
        while (response := self.http.post("retrieve_future", json=future)).status_code == 408:
            pass
        return response

    def post(self, route: str, body: bytes, headers: dict[str, str] | None = None) -> str:
        response = self.wait(self.http.post(route, content=body, headers=headers))
        if response.status_code >= 500 or b'"category":"server"' in response.content[:2000]:
            raise RuntimeError(f"The server failed: {response.text[:2000]}")
        if response.is_success and not response.content.startswith(b'{"error"'):
            return f"{len(body) / 1e6:.1f} MB served, with a reply of {len(response.content) / 1e6:.1f} MB"
        return f"{len(body) / 1e6:.1f} MB refused: {response.text[:120]}"

    def forward(self, datums: bytes, compress: bool = False) -> str:
        body = messages.PassRequest(model_id=self.model, loss_fn="cross_entropy", forward_only=True).SerializeToString()
        body += datums
        headers = {"Content-Type": "application/x-protobuf"}
        if compress:
            body = zstandard.compress(body)
            headers["Content-Encoding"] = "zstd"
        return self.post("forward_backward", body, headers)

    def sample_body(self, prompt_tokens: int, max_tokens: int = 1, stop: list[str] | None = None, **options) -> bytes:
        self.samples += 1
        request = {
            "sampling_session_id": self.sampler,
            "seq_id": self.samples,
            "prompt": {"chunks": [{"tokens": [5] * prompt_tokens}]},
            "sampling_params": {"max_tokens": max_tokens, "stop": stop or []},
        }
        return orjson.dumps(request | options)

    def sample(self, *arguments, **options) -> str:
        return self.post("asample", self.sample_body(*arguments, **options))

    def openai(self, route: str, **options) -> str:
        return self.post(f"{self.server.url}/v1/{route}", orjson.dumps({"model": self.server.base_model, **options}))


def datum(tokens: int, width: int = 0, filled: int | None = None) -> bytes:
    """One datum as it stands in a request. With `filled`, it is sparse, and has that many cells in each row."""
    shape = (tokens, width) if width else (tokens,)
    pattern = None
    if filled is not None:
        shape = (tokens * filled,)
        pattern = SparsePattern(width, np.arange(tokens + 1) * filled, np.tile(np.arange(filled), tokens))
    inputs = [
        {"name": "target_tokens", "tensor": write_tensor(np.ones(shape, np.int64), pattern)},
        {"name": "weights", "tensor": write_tensor(np.ones(shape, np.float32), pattern)},
    ]
    chunks = [{"text": {"tokens": np.ones(tokens, np.int32).tobytes()}}]
    return messages.PassRequest(data=[{"chunks": chunks, "inputs": inputs}]).SerializeToString()


def repeated(part: bytes, size: int) -> bytes:
    """As many copies of `part` as leave some room in `size` bytes."""
    return part * ((size - 1000) // len(part))


def json_list(item: bytes, size: int) -> orjson.Fragment:
    return orjson.Fragment(b"[" + repeated(item + b",", size) + item + b"]")


def json_forward(client: Client, datums: orjson.Fragment) -> str:
    request = {"model_id": client.model, "forward_input": {"data": datums, "loss_fn": "cross_entropy"}}
    return client.post("forward", orjson.dumps(request))


def json_datum(width: int) -> bytes:
    tensor = {"data": [1] * width, "shape": [1, width]}
    inputs = {"target_tokens": tensor | {"dtype": "int64"}, "weights": tensor | {"dtype": "float32"}}
    return orjson.dumps({"model_input": {"chunks": [{"tokens": [1]}]}, "loss_fn_inputs": inputs})


def stalled_bodies(client: Client) -> str:
    """Forty bodies of the largest size, each of which stops just before its end."""
    address = httpx.URL(client.server.url)
    head = (
        f"POST /api/v1/forward_backward HTTP/1.1\r\nHost: {address.host}\r\n"
        f"Content-Type: application/x-protobuf\r\nContent-Length: {limits.BODY_BYTES}\r\n\r\n"
    )
    almost_all = head.encode() + bytes(limits.BODY_BYTES - 1)
    refused = 0
    with contextlib.ExitStack() as connections:
        for _ in range(40):
            connection = connections.enter_context(socket.create_connection((address.host, address.port)))
            connection.sendall(almost_all)
            with contextlib.suppress(BlockingIOError):
                refused += b" 429 " in connection.recv(100, socket.MSG_DONTWAIT)
    return f"{refused} refused with 429, and the rest held for at most {traffic.STALL_SECONDS} s"


EMPTY_DATUM = messages.PassRequest(data=[{}]).SerializeToString()
LONGEST_STOPS = [f"{number:03} ".ljust(limits.STOP_LENGTH - 1, "t") + "5" for number in range(limits.STOPS)]
ECHOED = limits.OPENAI_ENTRIES // limits.SAMPLES // 21 - 1
REQUESTS: dict[str, Callable[[Client], str]] = {
    "protobuf body of dense targets": lambda c: c.forward(repeated(datum(64, 512), limits.BODY_BYTES)),
    "protobuf body of empty datums": lambda c: c.forward(repeated(EMPTY_DATUM, limits.BODY_BYTES), compress=True),
    "empty datums that a thread reads": lambda c: c.forward(repeated(EMPTY_DATUM, call.THREAD_PROTOBUF_BYTES)),
    "datums, of alternating widths": lambda c: c.forward((datum(1) + datum(1, 2)) * (limits.DATUMS // 2)),
    "tokens x targets": lambda c: c.forward(datum(1024, limits.CELLS // 8192, filled=10) * 8),
    "one wide token beside 2,047": lambda c: c.forward(datum(1, 16_384) + datum(1) * 2047),
    "JSON body of targets": lambda c: json_forward(c, json_list(json_datum(256), limits.JSON_BYTES)),
    "JSON body of tokens": lambda c: c.sample(limits.JSON_BYTES // 2 - 1000),
    "JSON body of empty chunks": lambda c: c.sample(1, prompt={"chunks": json_list(b"{}", limits.JSON_BYTES)}),
    "4 MiB of empty chunks": lambda c: c.sample(1, prompt={"chunks": json_list(b"{}", 2**22)}),
    "empty chunks that a thread reads": lambda c: c.sample(1, prompt={"chunks": json_list(b"{}", 3 * limits.CHUNKS)}),
    "JSON body of chat messages": lambda c: c.openai(
        "chat/completions", messages=json_list(b'{"role":""}', limits.JSON_BYTES)
    ),
    "JSON body of text": lambda c: c.openai("completions", prompt=["t5 " * (CONTEXT * 42)] * 128),
    "other body, of faults": lambda c: c.post(
        "sessions/search", orjson.dumps({"statuses": json_list(b"1", limits.SMALL_BYTES)})
    ),
    "user_metadata": lambda c: c.post(
        "create_session", orjson.dumps({"user_metadata": {chr(0x4E00 + key): "" for key in range(30_000)}})
    ),
    "samples x max_tokens x top-k": lambda c: c.sample(
        1, limits.SAMPLED_CELLS // limits.SAMPLES // TOP_K, num_samples=limits.SAMPLES, topk_sample_logprobs=TOP_K
    ),
    "prompt tokens x scores": lambda c: c.sample(
        CONTEXT - 1,
        topk_prompt_logprobs=TOP_K,
        prompt_alt_tokens_k=limits.TOP_K,
        target_prompt_logprobs={"data": [1] * (CONTEXT - 2) * 6144, "dtype": "int64", "shape": [CONTEXT - 2, 6144]},
    ),
    "stops": lambda c: c.sample(1, 4, LONGEST_STOPS, num_samples=limits.SAMPLES),
    "echo, logprobs=20, n=1024, whole context": lambda c: c.openai(
        "completions", prompt=[5] * (CONTEXT - 1), echo=True, logprobs=20, n=limits.SAMPLES, max_tokens=1
    ),
    "echo, logprobs=20, n=1024, at the limit": lambda c: c.openai(
        "completions", prompt=[5] * ECHOED, echo=True, logprobs=20, n=limits.SAMPLES, max_tokens=1
    ),
    "stream, logprobs=20, n=1024": lambda c: c.openai(
        "completions", prompt=[5], logprobs=20, n=limits.SAMPLES, max_tokens=8, stream=True
    ),
    "40 stalled bodies": stalled_bodies,
}
