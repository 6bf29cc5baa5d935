"""Making every rank repeat rank 0's calls to its trainer and sampler, so that only rank 0 decides or opens a file."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, cast

from tinsmith.backends.base import Backend, Trainer
from tinsmith.errors import UserError
from tinsmith.samplers.base import Sampler
from tinsmith.worker.process import in_pass


@dataclass(frozen=True)
class Invocation:
    target: str
    method: str
    arguments: tuple[Any, ...]
    refusals: int
    """How many calls rank 0 has refused so far. A rank that counts otherwise no longer holds the same models."""


@dataclass(frozen=True)
class Stream:
    """Stands for an iterator whose items follow as messages, up to a `None`."""


@dataclass(frozen=True)
class OwnWeights:
    """Stands for `trainer.weights(model_id)`, which each rank has for itself."""

    model_id: str


def relayed(backend: Backend, broadcast: Callable[[object], None]) -> Backend:
    """Rank 0's backend, whose every call is first sent to the other ranks."""
    relay = _Relay(backend, broadcast)
    trainer, sampler = _Proxy(relay, "trainer"), _Proxy(relay, "sampler")
    return Backend(cast(Trainer, trainer), cast(Sampler, sampler), backend.capabilities)


def repeat(backend: Backend, receive: Callable[[], Any]) -> NoReturn:
    """Make the calls that `relayed` sends."""
    refusals, last = 0, ""
    while True:
        invocation: Invocation = receive()
        if invocation.refusals != refusals:
            raise RuntimeError(f"Only some of the ranks refused the last call, {last}.")
        last = invocation.method
        items = _receive_items(receive) if any(isinstance(each, Stream) for each in invocation.arguments) else iter(())
        try:
            with in_pass(invocation.arguments[0]) if invocation.method == "run" else contextlib.nullcontext():
                result = _invoke(backend, invocation, items)
            if isinstance(result, Iterator):
                collections.deque(result, maxlen=0)
        except UserError as error:
            refusals, last = refusals + 1, f"{last}: {error}"
        collections.deque(items, maxlen=0)


def _receive_items(receive: Callable[[], Any]) -> Iterator[Any]:
    while (item := receive()) is not None:
        yield item


def _invoke(backend: Backend, invocation: Invocation, items: Iterator[Any]) -> Any:
    def resolve(argument: Any) -> Any:
        if isinstance(argument, OwnWeights):
            return backend.trainer.weights(argument.model_id)
        return items if isinstance(argument, Stream) else argument

    return getattr(getattr(backend, invocation.target), invocation.method)(*map(resolve, invocation.arguments))


class _Relay:
    def __init__(self, backend: Backend, broadcast: Callable[[object], None]) -> None:
        self.backend = backend
        self._broadcast = broadcast
        self._refusals = 0

    def call(self, target: str, method: str, *arguments: Any) -> Any:
        stream = next((each for each in arguments if isinstance(each, Iterator)), None)
        sent = tuple(Stream() if isinstance(each, Iterator) else each for each in arguments)
        invocation = Invocation(target, method, sent, self._refusals)
        self._broadcast(invocation)
        try:
            result = _invoke(self.backend, invocation, map(self._share, stream or ()))
        except UserError:
            self._refusals += 1
            self._end(stream)
            raise
        self._end(stream)
        return self._counting(result) if isinstance(result, Iterator) else result

    def _share(self, item: Any) -> Any:
        self._broadcast(item)
        return item

    def _end(self, stream: Iterator[Any] | None) -> None:
        if stream is not None:
            self._broadcast(None)

    def _counting(self, result: Iterator[Any]) -> Iterator[Any]:
        try:
            yield from result
        except UserError:
            self._refusals += 1
            raise


class _Proxy:
    def __init__(self, relay: _Relay, target: str) -> None:
        self._relay, self._target = relay, target

    @property
    def busy(self) -> bool:
        return self._relay.backend.sampler.busy

    def weights(self, model_id: str) -> OwnWeights:
        return OwnWeights(model_id)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._relay.call, self._target, method)
