"""Large, slow and stalled traffic is bounded, and gives the same answers wherever it is decoded or encoded."""

import asyncio
import os
import signal

import numpy as np
import pytest
from fastapi import Request
from tinker import types

from tests.api.helpers import Http, close, datum, new_trainer, text
from tinsmith.api import codec_process, traffic
from tinsmith.engine.errors import BusyError
from tinsmith.errors import UserError
from tinsmith.protocol.wire import limits


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.anyio
async def test_a_codec_process_that_starts_early_has_its_module_before_the_first_call():
    process = codec_process.CodecProcess()
    process.start_early("tinsmith.api.routes.training")
    assert await process.run("ada", eval, "'tinsmith.api.routes.training' in __import__('sys').modules")
    process.close()


@pytest.mark.anyio
async def test_the_codec_process_outlives_errors_and_is_replaced_when_it_dies():
    process = codec_process.CodecProcess()
    first = await process.run("ada", os.getpid)
    with pytest.raises(ValueError, match="invalid literal"):
        await process.run("ada", int, "x")
    with pytest.raises(UserError, match="1,610,612,736 bytes of memory"):
        await process.run("ada", bytearray, codec_process.MEMORY_BYTES)
    assert await process.run("ada", os.getpid) == first != os.getpid()
    with pytest.raises(BusyError):
        await process.run("ada", signal.raise_signal, signal.SIGKILL)

    finished = []

    async def run(owner):
        await process.run(owner, int)
        finished.append(owner)

    await asyncio.gather(*map(run, ["ada", "ada", "ada", "bob"]))
    assert finished == ["ada", "bob", "ada", "ada"]
    process.close()


@pytest.mark.anyio
@pytest.mark.parametrize(("stall_seconds", "body_seconds"), [(0, 600), (60, 0)])
async def test_a_body_that_stops_arriving_is_given_up(monkeypatch, stall_seconds, body_seconds):
    monkeypatch.setattr(traffic, "STALL_SECONDS", stall_seconds)
    messages = asyncio.Queue()
    messages.put_nowait({"type": "http.request", "body": b"{", "more_body": True})
    chunks = traffic.arriving_chunks(Request({"type": "http"}, messages.get), body_seconds)
    assert await anext(chunks) == b"{"
    with pytest.raises(traffic.StalledError):
        await asyncio.wait_for(anext(chunks), 30)


@pytest.mark.anyio
async def test_a_reply_that_is_not_read_gives_up_its_turn(monkeypatch):
    monkeypatch.setattr(traffic, "STALL_SECONDS", 0)
    turn = asyncio.Lock()
    socket = asyncio.Queue(2)

    async def make():
        return memoryview(bytes(5 * traffic.PIECE_BYTES))

    await asyncio.wait_for(traffic.LargeResponse(make, turn, "text/plain")({}, None, socket.put), 30)
    assert socket.full() and not turn.locked()


def test_bodies_are_bounded_for_each_user_and_in_all_but_small_ones_always_pass():
    budget = traffic.BodyBudget()

    def take(owner, size):
        with budget.account(owner) as grown_to:
            grown_to(size)

    with budget.account("ada") as first, budget.account("bob") as second:
        first(traffic.USER_BYTES // 2)
        first(traffic.USER_BYTES)
        with pytest.raises(BusyError, match="268,435,456 bytes"):
            take("ada", 2**20)
        second(traffic.USER_BYTES)
        with pytest.raises(BusyError):
            take("eve", 2**20)
        take("ada", traffic.FREE_BYTES)
    take("ada", traffic.USER_BYTES)


def test_a_large_pass_gives_what_a_small_one_does(server, service):
    trainer = new_trainer(service, server)
    tokens = list(range(2, 402))
    targets = np.tile(np.arange(500), (399, 1))
    wide = datum(tokens, target_tokens=targets, weights=np.ones(targets.shape, np.float32))
    [narrow] = trainer.forward([datum(tokens)], "cross_entropy").result().loss_fn_outputs
    outputs = trainer.forward([wide] * 22, "cross_entropy").result().loss_fn_outputs  # 53 MB in, and 17.5 MB out.
    assert len(outputs) == 22
    for output in outputs:
        close(output["logprobs"].to_numpy()[np.arange(399), tokens[1:]], narrow["logprobs"].to_numpy())


def test_a_huge_sample_reply_arrives_whole(server, service):
    sampler = service.create_sampling_client(base_model=server.base_model).result()
    params = types.SamplingParams(max_tokens=8, temperature=0, stop=[])
    one = sampler.sample(text(), 1, params).result().sequences[0]
    many = sampler.sample(text(), 600, params, topk_sample_logprobs=500).result()
    assert [sequence.tokens for sequence in many.sequences] == [one.tokens] * 600


def test_a_large_openai_reply_is_made_of_the_same_choices(server):
    request = {"model": server.base_model, "prompt": [5] * 100, "echo": True, "logprobs": 20, "temperature": 0}
    url = f"{server.url}/v1/completions"
    with Http(server) as http:
        [one] = http.post(url, json=request).json()["choices"]
        large = http.post(url, json=request | {"n": 9, "user": "x" * 2**18})
        refusal = http.post(url, json=request | {"n": 1024, "prompt": [5] * 2000})
    assert "content-length" not in large.headers
    assert large.json()["usage"]["prompt_tokens"] == 100
    assert [choice["index"] for choice in large.json()["choices"]] == list(range(9))
    for choice in large.json()["choices"]:
        assert (choice["text"], choice["logprobs"]["tokens"]) == (one["text"], one["logprobs"]["tokens"])
        close(choice["logprobs"]["token_logprobs"][1:], one["logprobs"]["token_logprobs"][1:])
    assert refusal.status_code == 400
    assert f"43,352,064 tokens and top logprobs, and may list {limits.OPENAI_ENTRIES:,}" in refusal.text
