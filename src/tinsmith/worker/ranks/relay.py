"""Making every rank repeat rank 0's calls to its trainer and sampler, so that only rank 0 decides or opens a file.

Rank 0 computes through `relayed`, and each other rank runs `repeat`. The messages between them are in `calls.py`.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, assert_never

import numpy as np

from tinsmith.backends.base import Backend, Trainer
from tinsmith.errors import UserError
from tinsmith.protocol.sampling import SampleJob
from tinsmith.protocol.training import Adam, Segment
from tinsmith.samplers.base import Event, Sampler
from tinsmith.weights.parameters import ModelSpec, Part
from tinsmith.worker.process import in_pass
from tinsmith.worker.ranks import calls
from tinsmith.worker.ranks.calls import BackendCall, Invocation, OwnWeights, Stream

NamedTensor = tuple[str, Any]


def relayed(backend: Backend, broadcast: Callable[[object], None]) -> Backend:
    """Rank 0's backend, whose every call is first sent to the other ranks."""
    relay = Relay(broadcast)
    trainer = RelayedTrainer(backend.trainer, relay)
    sampler = RelayedSampler(backend.sampler, backend.trainer, relay)
    return Backend(trainer, sampler, backend.capabilities)


class Relay:
    """Sends rank 0's calls to the other ranks, and counts those that rank 0 refuses with a `UserError`."""

    def __init__(self, broadcast: Callable[[object], None]) -> None:
        self._broadcast = broadcast
        self._refusals = 0

    @contextlib.contextmanager
    def call(self, call: BackendCall) -> Iterator[None]:
        """Send a call. Rank 0 makes its own within the block."""
        self._broadcast(Invocation(call, self._refusals))
        with self._counting_refusal():
            yield

    @contextlib.contextmanager
    def call_with_stream(self, call: BackendCall, tensors: Iterable[NamedTensor]) -> Iterator[Iterator[NamedTensor]]:
        """As `call`. The block gets the tensors, and each is sent to the other ranks at the moment that it is taken."""
        try:
            with self.call(call):
                yield map(self._send_tensor, tensors)
        except UserError:
            self._end_stream()
            raise
        self._end_stream()

    def count_late_refusal(self, tensors: Iterator[NamedTensor]) -> Iterator[NamedTensor]:
        """For a call that returns an iterator, and so may still be refused while that is read."""
        with self._counting_refusal():
            yield from tensors

    @contextlib.contextmanager
    def _counting_refusal(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            self._refusals += 1
            raise

    def _send_tensor(self, tensor: NamedTensor) -> NamedTensor:
        self._broadcast(tensor)
        return tensor

    def _end_stream(self) -> None:
        self._broadcast(None)


class RelayedTrainer:
    """The `Trainer` of rank 0 in a group: it sends each call to the other ranks, and then makes it itself."""

    def __init__(self, trainer: Trainer, relay: Relay) -> None:
        self._trainer = trainer
        self._relay = relay

    def create(self, model_id: str, spec: ModelSpec) -> None:
        with self._relay.call(calls.TrainerCreate(model_id, spec)):
            self._trainer.create(model_id, spec)

    def delete(self, model_id: str) -> None:
        with self._relay.call(calls.TrainerDelete(model_id)):
            self._trainer.delete(model_id)

    def write(self, model_id: str, part: Part, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
        with self._relay.call_with_stream(calls.TrainerWrite(model_id, part, Stream()), tensors) as stream:
            self._trainer.write(model_id, part, stream)

    def read(self, model_id: str, part: Part) -> Iterator[tuple[str, np.ndarray]]:
        with self._relay.call(calls.TrainerRead(model_id, part)):
            tensors = self._trainer.read(model_id, part)
        return self._relay.count_late_refusal(tensors)

    def weights(self, model_id: str) -> OwnWeights:
        return OwnWeights(model_id)

    def run(self, segments: Sequence[Segment], backward: bool) -> list[np.ndarray]:
        with self._relay.call(calls.TrainerRun(segments, backward)):
            return self._trainer.run(segments, backward)

    def step(self, model_id: str, adam: Adam, number: int) -> float:
        with self._relay.call(calls.TrainerStep(model_id, adam, number)):
            return self._trainer.step(model_id, adam, number)

    def idle(self) -> None:
        with self._relay.call(calls.TrainerIdle()):
            self._trainer.idle()

    def gauges(self) -> dict[str, float]:
        with self._relay.call(calls.TrainerGauges()):
            return self._trainer.gauges()


class RelayedSampler:
    """The `Sampler` of rank 0 in a group: it sends each call to the other ranks, and then makes it itself."""

    def __init__(self, sampler: Sampler, trainer: Trainer, relay: Relay) -> None:
        self._sampler = sampler
        self._trainer = trainer
        self._relay = relay

    def publish(self, snapshot: str, spec: ModelSpec, tensors: Iterable[NamedTensor]) -> None:
        if isinstance(tensors, OwnWeights):
            with self._relay.call(calls.SamplerPublish(snapshot, spec, tensors)):
                self._sampler.publish(snapshot, spec, self._trainer.weights(tensors.model_id))
        else:
            with self._relay.call_with_stream(calls.SamplerPublish(snapshot, spec, Stream()), tensors) as stream:
                self._sampler.publish(snapshot, spec, stream)

    def drop(self, snapshot: str) -> None:
        with self._relay.call(calls.SamplerDrop(snapshot)):
            self._sampler.drop(snapshot)

    def submit(self, job_id: int, job: SampleJob) -> None:
        with self._relay.call(calls.SamplerSubmit(job_id, job)):
            self._sampler.submit(job_id, job)

    def cancel(self, job_id: int) -> None:
        with self._relay.call(calls.SamplerCancel(job_id)):
            self._sampler.cancel(job_id)

    @property
    def busy(self) -> bool:
        """Only rank 0 needs to know, so this is not sent."""
        return self._sampler.busy

    def step(self) -> list[Event]:
        with self._relay.call(calls.SamplerStep()):
            return self._sampler.step()

    def sleep(self) -> None:
        with self._relay.call(calls.SamplerSleep()):
            self._sampler.sleep()

    def gauges(self) -> dict[str, float]:
        with self._relay.call(calls.SamplerGauges()):
            return self._sampler.gauges()


def repeat(backend: Backend, receive: Callable[[], Any]) -> NoReturn:
    """Make the calls that `relayed` sends, and raise once this rank and rank 0 differ on whether one was refused."""
    refusals = 0
    last_call = ""
    while True:
        invocation: Invocation = receive()
        if invocation.refusals != refusals:
            raise RuntimeError(f"Only some of the ranks refused the last call, {last_call}.")
        last_call = type(invocation.call).__name__
        try:
            _make_call(backend, invocation.call, receive)
        except UserError as error:
            refusals += 1
            last_call = f"{last_call}: {error}"


def _make_call(backend: Backend, call: BackendCall, receive: Callable[[], Any]) -> None:
    """Results are dropped, as only those of rank 0 count."""
    trainer = backend.trainer
    sampler = backend.sampler
    match call:
        case calls.TrainerCreate(model_id, spec):
            trainer.create(model_id, spec)
        case calls.TrainerDelete(model_id):
            trainer.delete(model_id)
        case calls.TrainerWrite(model_id, part):
            with _received_stream(receive) as stream:
                trainer.write(model_id, part, stream)
        case calls.TrainerRead(model_id, part):
            _exhaust(trainer.read(model_id, part))
        case calls.TrainerRun(segments, backward):
            with in_pass(segments):
                trainer.run(segments, backward)
        case calls.TrainerStep(model_id, adam, number):
            trainer.step(model_id, adam, number)
        case calls.TrainerIdle():
            trainer.idle()
        case calls.TrainerGauges():
            trainer.gauges()
        case calls.SamplerPublish(snapshot, spec, tensors):
            if isinstance(tensors, OwnWeights):
                sampler.publish(snapshot, spec, trainer.weights(tensors.model_id))
            else:
                with _received_stream(receive) as stream:
                    sampler.publish(snapshot, spec, stream)
        case calls.SamplerDrop(snapshot):
            sampler.drop(snapshot)
        case calls.SamplerSubmit(job_id, job):
            sampler.submit(job_id, job)
        case calls.SamplerCancel(job_id):
            sampler.cancel(job_id)
        case calls.SamplerStep():
            sampler.step()
        case calls.SamplerSleep():
            sampler.sleep()
        case calls.SamplerGauges():
            sampler.gauges()
        case _:
            assert_never(call)


@contextlib.contextmanager
def _received_stream(receive: Callable[[], Any]) -> Iterator[Iterator[NamedTensor]]:
    """The tensors that follow a call. Those that the block leaves are read too, so that the next message is a call."""
    stream = iter(receive, None)
    try:
        yield stream
    except UserError:
        _exhaust(stream)
        raise
    _exhaust(stream)


def _exhaust(tensors: Iterator[NamedTensor]) -> None:
    for _ in tensors:
        pass
