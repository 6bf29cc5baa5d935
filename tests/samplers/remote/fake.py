"""What the fake inference servers share: a table of next-token logits in place of a model, and an HTTP server."""

import asyncio
import threading
from pathlib import Path

import numpy as np
from aiohttp import web
from safetensors.numpy import load_file

from tests.support.models import VOCAB
from tinsmith.launch import free_port

TABLE = np.random.default_rng(0).normal(size=(VOCAB, VOCAB))
MAX_TOKENS, MAX_RANK = 100, 8


def logprobs_after(token, tensors=(), temperature=1.0, table=TABLE):
    """Each tensor, of an adapter or of full weights, moves the logits in a way of its own."""
    logits = table[token] + sum(np.resize(tensor.ravel(), VOCAB) for tensor in tensors)
    logits = logits / (temperature or 1.0)
    return logits - np.logaddexp.reduce(logits)


def read_tensors(folder=""):
    files = Path(folder).glob("*.safetensors") if folder else []
    return [tensor for file in files for tensor in load_file(file).values()]


class FakeServer:
    """Answers with a subclass's `_route`. `before_token` is awaited with the count of a reply's tokens so far."""

    def __init__(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.requests = []
        self.swaps = 0
        self.generating = 0
        self.before_token = None
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self.start()

    def start(self):
        self.forget()
        app = web.Application()
        app.router.add_route("*", "/{route:.*}", self._route)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.001)
        self._call(self._runner.setup())
        self._call(web.TCPSite(self._runner, "127.0.0.1", self.port).start())

    def forget(self):
        """A restart that nobody saw."""
        self.adapters, self.weights = {}, []

    def stop(self):
        self._call(self._runner.cleanup())

    def close(self):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _call(self, work):
        asyncio.run_coroutine_threadsafe(work, self._loop).result()
