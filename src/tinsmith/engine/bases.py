"""The base models of a server, and finding the one that a name, a checkpoint or an id belongs to."""

import os
import re
from collections.abc import Iterator, Sequence

from tinsmith.engine.runtime import Runtime
from tinsmith.engine.sampling.samplers import sampler_id
from tinsmith.engine.sessions import Sessions, model_id_of
from tinsmith.errors import UserError
from tinsmith.protocol.wire.bodies import brief
from tinsmith.store.records import Checkpoint

CONTEXT_SUFFIX = re.compile(r":peft:\d+\Z")
"""The hosted service names a model's longer context so, as in `Qwen/Qwen3.5-4B:peft:262144`."""


class Bases:
    """The `Runtime` of each base model, in the order that they were given.

    Requests about a model, a sampler or a future name no base model, so each runtime is asked whether it has that id.
    An id that none has goes to the first, which then says what is wrong with it.
    """

    def __init__(self, runtimes: Sequence[Runtime], sessions: Sessions) -> None:
        self._runtimes = runtimes
        self._sessions = sessions
        self.first = runtimes[0]
        self.several = len(runtimes) > 1

    def __iter__(self) -> Iterator[Runtime]:
        return iter(self._runtimes)

    def _choices(self) -> str:
        return " or ".join(f"'{runtime.name}'" for runtime in self)

    def named(self, name: str | None) -> Runtime:
        """The base model that a client asks for. It may leave the name out if there is only one."""
        if name is None:
            if self.several:
                raise UserError(f"This server has several base models; name {self._choices()}.")
            return self.first
        runtime = self.find(name)
        if runtime is None:
            raise UserError(f"The base model '{brief(name)}' is not served here; use {self._choices()}.")
        return runtime

    def find(self, name: str) -> Runtime | None:
        return self._called(name) or self._called(CONTEXT_SUFFIX.sub("", name))

    def _called(self, name: str) -> Runtime | None:
        """A base model also answers to its source and its folder, unless another one has the same."""
        name = os.path.normpath(name)
        for runtime in self:
            if name == os.path.normpath(runtime.name):
                return runtime
        by_source = [one for one in self if name in (os.path.normpath(one.source), str(one.folder))]
        if len(by_source) == 1:
            return by_source[0]
        return None

    async def of_checkpoint(self, owner: str, path: str | None, name: str | None = None) -> Runtime:
        """The base model to load a checkpoint on: the one that the client names, or else the one it was trained on."""
        if name is not None or not path or not self.several:
            return self.named(name)
        return self.trained_on(await self.first.checkpoints.get(owner, path))

    def trained_on(self, checkpoint: Checkpoint) -> Runtime:
        """The weights decide, and among equal weights the name. Whoever loads the checkpoint checks that it fits."""
        if not self.several:
            return self.first
        namesake = self._called(checkpoint.base_model)
        fitting = [runtime for runtime in self if runtime.checkpoints.has_weights_of(checkpoint)]
        if not fitting:
            fitting = [runtime for runtime in self if runtime.checkpoints.is_own(checkpoint)]
        if fitting and namesake not in fitting:
            return fitting[0]
        if namesake is None:
            raise UserError(
                f"{checkpoint.path} was trained on {checkpoint.base_model}, which this server does not run. "
                "Start the server with that --base-model too."
            )
        return namesake

    def holding(self, name: str) -> Runtime:
        """The base model of a model or a sampler."""
        if not self.several:
            return self.first
        return self._holder(name) or self.first

    def _holder(self, name: str) -> Runtime | None:
        for runtime in self:
            if name in runtime.training or runtime.samplers.knows(name):
                return runtime
        for runtime in self:  # An unloaded model or an evicted sampler may still have results to fetch.
            if runtime.futures.has_any_of(name):
                return runtime
        return None

    def of_request(self, request_id: str) -> Runtime:
        return next((runtime for runtime in self if request_id in runtime.futures), self.first)

    def of_upload(self, upload_id: str) -> Runtime:
        return next((runtime for runtime in self if upload_id in runtime.uploads), self.first)

    def require_new_model(self, owner: str, session_id: str, number: int, runtime: Runtime) -> None:
        """Refuse a number that the session has already given to a model on another base model."""
        self._require_not_elsewhere(owner, model_id_of(session_id, number), runtime)

    def require_new_sampler(self, owner: str, session_id: str, number: int, runtime: Runtime) -> None:
        """As `require_new_model`."""
        self._require_not_elsewhere(owner, sampler_id(session_id, number), runtime)

    def _require_not_elsewhere(self, owner: str, name: str, runtime: Runtime) -> None:
        if not self.several:
            return
        self._sessions.touch(owner, name)
        holder = self._holder(name)
        if holder and holder is not runtime:
            raise UserError(f"{name} already exists on {holder.name}; give the new one another number.")
