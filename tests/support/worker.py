"""A real worker process, driven through the command protocol as the engine drives it."""

import collections
import contextlib
import itertools
import os
import socket
import tempfile
import time
from pathlib import Path

from tinsmith.families import read_description
from tinsmith.protocol import commands
from tinsmith.protocol.channel import receive, send
from tinsmith.protocol.settings import BackendConfig, WorkerSettings
from tinsmith.weights.checkpoint import map_part, write_checkpoint
from tinsmith.worker.process import start_rank

PATIENCE_SECONDS = 600


class FailedError(Exception):
    """The worker answered `Failed`."""

    def __init__(self, reply):
        super().__init__(reply.message)
        self.by_user = reply.by_user


class Worker:
    """Starts at once; `with` waits until it is ready. `config` is the backend's, and `settings` further fields."""

    def __init__(self, base_model, backend="fsdp", *, env=None, settings=None, **config):
        self._scratch = tempfile.TemporaryDirectory(prefix="tinsmith-")
        self._numbers = itertools.count(1)
        self._answers = {}
        self.base_model = Path(base_model)
        self.scratch = Path(self._scratch.name)
        self.progress = collections.defaultdict(list)
        self.gauges = None
        self.lost_a_rank = False
        self.connection, theirs = socket.socketpair()
        self.process = start_rank(theirs, os.environ | (env or {}))
        fields = {"dtype": "float32", "scratch_dir": self.new_path()} | (settings or {})
        fields["scratch_dir"].mkdir(exist_ok=True)
        self.settings = WorkerSettings(str(base_model), backend, BackendConfig(**config), **fields)
        send(self.connection, self.settings)

    def __enter__(self):
        try:
            self.capabilities = self.result(0)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.connection.close()
        try:
            self.process.wait(PATIENCE_SECONDS)
        finally:
            self.process.kill()
            self._scratch.cleanup()

    @property
    def arch(self):
        return read_description(self.base_model)

    def new_name(self):
        return f"name-{next(self._numbers)}"

    def new_path(self):
        return self.scratch / self.new_name()

    def submit(self, command):
        call_id = next(self._numbers)
        send(self.connection, commands.Call(call_id, command))
        return call_id

    def answered(self, call_id):
        return call_id in self._answers

    def wait_until(self, condition):
        """Read replies until the condition holds. `Alive` makes sure that it is checked every second."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            self.connection.settimeout(max(deadline - time.monotonic(), 1e-3))
            assert time.monotonic() < deadline
            match reply := receive(self.connection):
                case commands.Alive(gauges):
                    self.gauges = gauges
                case commands.Progress(call_id, progress):
                    assert not self.answered(call_id), "progress after the answer"
                    self.progress[call_id].append(progress)
                case commands.Ready(capabilities):
                    self._answers[0] = commands.Done(0, capabilities)
                case commands.RankLost():
                    self.lost_a_rank = True
                case _:
                    assert not self.answered(reply.call_id), "a second answer"
                    self._answers[reply.call_id] = reply

    def result(self, call_id):
        self.wait_until(lambda: self.answered(call_id))
        if isinstance(reply := self._answers[call_id], commands.Failed):
            raise FailedError(reply)
        return reply.value

    def call(self, command):
        return self.result(self.submit(command))

    def checkpoint(self, spec, weights):
        """A new checkpoint that holds these weights."""
        folder = self.new_path()
        entries = (("weights", name, tensor) for name, tensor in weights.items())
        write_checkpoint(folder, str(self.base_model), self.arch, spec, 0, entries)
        return folder

    def save(self, model_id, *parts):
        folder = self.new_path()
        self.call(commands.Save(model_id, folder, parts))
        return folder

    def read(self, model_id, part="weights"):
        return map_part(self.save(model_id, part), part)

    def wait_for_exit(self):
        with contextlib.suppress(EOFError, ConnectionResetError):
            self.wait_until(lambda: False)
        return self.process.wait(PATIENCE_SECONDS)
