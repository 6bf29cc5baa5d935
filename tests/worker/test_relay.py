"""The relay between ranks, with a list in the place of the sockets."""

import inspect
from types import SimpleNamespace

import numpy as np
import pytest

from tinsmith.backends.base import Backend, Trainer
from tinsmith.errors import UserError
from tinsmith.protocol.commands import OutOfMemory
from tinsmith.protocol.training import Segment
from tinsmith.samplers.base import Sampler
from tinsmith.worker.process import PassTooLargeError
from tinsmith.worker.ranks.relay import relayed, repeat

TENSORS = [("a", 1), ("b", 2)]


class Recorder:
    """A trainer or a sampler that notes its calls. `faults` maps a method to the error that it raises."""

    def __init__(self, role, log, faults):
        self.role, self.log, self.faults = role, log, faults

    def __getattr__(self, method):
        def call(*arguments):
            if method in self.faults:
                raise self.faults[method]
            self.log.append((self.role, method, [list(a) if hasattr(a, "__next__") else a for a in arguments]))

        return call

    def read(self, *arguments):
        yield from TENSORS
        self.__getattr__("read")(*arguments)

    def weights(self, model_id):
        return iter([(model_id, 3)])


def recording_backend(**faults):
    log = []
    return Backend(Recorder("trainer", log, faults), Recorder("sampler", log, faults), None), log


def follow(messages, **faults):
    """The calls that another rank makes for these messages."""
    backend, log = recording_backend(**faults)

    def receive():
        if not messages:
            raise EOFError
        return messages.pop(0)

    with pytest.raises(EOFError):
        repeat(backend, receive)
    return log


def test_every_method_of_the_two_protocols_is_repeated_with_its_arguments():
    backend, log = recording_backend()
    messages, expected = [], []
    leader = relayed(backend, messages.append)
    for role, protocol in {"trainer": Trainer, "sampler": Sampler}.items():
        for name, method in inspect.getmembers(protocol, inspect.isfunction):
            if not name.startswith("_") and name != "weights":
                arguments = [TENSORS if key == "tensors" else key for key in inspect.signature(method).parameters][1:]
                list(getattr(getattr(leader, role), name)(*arguments) or ())
                expected.append((role, name, arguments))
    assert log == expected
    assert follow(messages) == expected


def test_a_trainers_weights_are_published_without_being_sent():
    backend, log = recording_backend()
    messages = []
    leader = relayed(backend, messages.append)
    leader.sampler.publish("snapshot", None, leader.trainer.weights("model"))
    assert len(messages) == 1
    assert follow(messages) == log == [("sampler", "publish", ["snapshot", None, [("model", 3)]])]
    with pytest.raises(TypeError, match="only be given to the sampler"):
        list(leader.trainer.weights("model"))


@pytest.mark.parametrize("method", ["write", "read", "delete"])
def test_ranks_stay_in_step_only_if_all_refuse(method):
    fault = {method: UserError("No.")}
    messages = []
    leader = relayed(recording_backend(**fault)[0], messages.append)
    arguments = {"write": ("model", "weights", TENSORS), "read": ("model", "weights"), "delete": ("model",)}[method]
    with pytest.raises(UserError):
        list(getattr(leader.trainer, method)(*arguments))
    leader.trainer.idle()
    assert follow(list(messages), **fault) == [("trainer", "idle", [])]
    with pytest.raises(RuntimeError, match="Only some of the ranks refused"):
        follow(messages)


def test_a_follower_that_runs_out_of_memory_reports_the_size_of_the_pass():
    messages = []
    segments = [Segment("model", SimpleNamespace(lengths=np.array([3, 4])))]
    relayed(recording_backend()[0], messages.append).trainer.run(segments, True)
    with pytest.raises(PassTooLargeError) as caught:
        follow(messages, run=MemoryError())
    assert caught.value.report == OutOfMemory(tokens=7, datums=2)
