"""What each command means, in calls to a trainer and a sampler."""

import math
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tinsmith.backends.base import Backend
from tinsmith.errors import NotFoundError, UserError
from tinsmith.protocol import commands
from tinsmith.protocol.commands import Call, Done, Failed, Progress, Reply
from tinsmith.protocol.sampling import SampleProgress
from tinsmith.protocol.training import Adam, Segment
from tinsmith.weights.architecture import Architecture
from tinsmith.weights.checkpoint import Manifest, map_part, read_manifest, write_checkpoint
from tinsmith.weights.parameters import ModelSpec, Part, random_weights, trainable_shapes
from tinsmith.worker.process import in_pass
from tinsmith.worker.saving import Saver

Item = TypeVar("Item")


@dataclass
class Model:
    key: str
    """Its id in the trainer, under which it can stand beside the model that it replaces."""
    spec: ModelSpec
    steps: int = 0


class Executor:
    """`pulse` is called for each tensor of a load or a save, to show that a long one is no hang."""

    def __init__(
        self,
        backend: Backend,
        base_model: str,
        arch: Architecture,
        send: Callable[..., None],
        pulse: Callable[[], None],
    ) -> None:
        self._trainer, self._sampler = backend.trainer, backend.sampler
        self._base_model, self._arch = base_model, arch
        self._send, self._pulse = send, pulse
        self._saver = Saver(send)
        self._models: dict[str, Model] = {}
        self._sampling: set[int] = set()

    def execute(self, call: Call) -> None:
        """Any error but a `UserError` may have changed something, and is left to end the process."""
        try:
            match call.command:
                case commands.Sample(job):
                    self._sampler.submit(call.call_id, job)
                    self._sampling.add(call.call_id)
                case commands.Save(model_id, folder, parts):
                    self._save(call.call_id, self._model(model_id), folder, parts)
                case command:
                    self._send(Done(call.call_id, self._answer(command)))
        except UserError as error:
            self._send(Failed(call.call_id, str(error), by_user=True))

    def step_sampler(self) -> None:
        replies: list[Reply] = []
        for call_id, news in self._sampler.step():
            if isinstance(news, SampleProgress):
                replies.append(Progress(call_id, news))
                continue
            self._sampling.remove(call_id)
            replies.append(Failed(call_id, str(news), True) if isinstance(news, UserError) else Done(call_id, news))
        self._send(*replies)

    def _answer(self, command: commands.Command) -> Any:
        match command:
            case commands.Run(segments, backward):
                keyed = [Segment(self._model(segment.model_id).key, segment.examples) for segment in segments]
                with in_pass(segments):
                    return self._trainer.run(keyed, backward)
            case commands.Step(model_id, adam):
                return self._step(self._model(model_id), adam)
            case commands.Create():
                self._create(command)
            case commands.Delete(model_id):
                self._delete(model_id)
            case commands.Publish(snapshot, model_id):
                model = self._model(model_id)
                _require_logits(model.spec)
                self._sampler.publish(snapshot, model.spec, self._trainer.weights(model.key))
            case commands.LoadSnapshot(snapshot, folder):
                manifest = read_manifest(folder)
                manifest.require(self._arch)
                _require_logits(manifest.spec)
                self._sampler.publish(snapshot, manifest.spec, self._copies(map_part(folder, "weights")))
            case commands.DropSnapshot(snapshot):
                self._sampler.drop(snapshot)
            case commands.Cancel(call_id):
                self._cancel(call_id)
            case _:
                raise TypeError(f"{command!r} is not a command.")
        return None

    def _model(self, model_id: str) -> Model:
        if model_id not in self._models:
            raise NotFoundError(f"The model {model_id} is not loaded.")
        return self._models[model_id]

    def _create(self, command: commands.Create) -> None:
        if self._arch.classifier and command.spec.head != "value":
            raise UserError('The base model is a classifier: create models with user_metadata={"head": "value"}.')
        old = self._models.get(command.model_id)
        model = Model(f"{command.model_id}#{uuid.uuid4().hex}" if old else command.model_id, command.spec)
        contents: dict[Part, Iterator[tuple[str, np.ndarray]]] = {"weights": random_weights(self._arch, model.spec)}
        if command.checkpoint:
            manifest = read_manifest(command.checkpoint)
            self._require_fit(manifest, command)
            for part in self._pulsing(command.parts):
                contents[part] = self._copies(map_part(command.checkpoint, part))
            model.steps = manifest.steps if "first_moments" in command.parts else 0
        if old and old.spec == model.spec and not old.spec.is_lora:  # The devices may have room for only one.
            self._delete(command.model_id)
        try:
            self._fill(model, contents)
        except UserError as error:
            if old and command.model_id not in self._models:
                raise RuntimeError(f"The model {command.model_id} was lost while it was replaced.") from error
            raise
        self._delete(command.model_id)
        self._models[command.model_id] = model

    def _fill(self, model: Model, contents: dict[Part, Iterator[tuple[str, np.ndarray]]]) -> None:
        self._trainer.create(model.key, model.spec)
        try:
            for part, tensors in contents.items():
                self._trainer.write(model.key, part, tensors)
        except UserError:
            self._trainer.delete(model.key)
            raise

    def _require_fit(self, manifest: Manifest, command: commands.Create) -> None:
        manifest.require(self._arch, command.parts)
        saved, wanted = manifest.spec, command.spec
        other_scale = wanted.is_lora and saved.alpha != wanted.alpha
        if other_scale or trainable_shapes(self._arch, saved) != trainable_shapes(self._arch, wanted):
            key = next(key for key, value in vars(saved).items() if key != "seed" and value != getattr(wanted, key))
            raise UserError(f"The checkpoint has {key} {getattr(saved, key)}, but the model {getattr(wanted, key)}.")

    def _delete(self, model_id: str) -> None:
        if model := self._models.pop(model_id, None):
            self._trainer.delete(model.key)

    def _step(self, model: Model, adam: Adam) -> float:
        norm = float(self._trainer.step(model.key, adam, model.steps + 1))
        if math.isfinite(norm):
            model.steps += 1
        return norm

    def _save(self, call_id: int, model: Model, folder: Path, parts: tuple[Part, ...]) -> None:
        entries = ((part, name, tensor) for part in parts for name, tensor in self._trainer.read(model.key, part))
        write = partial(write_checkpoint, folder, self._base_model, self._arch, model.spec, model.steps)
        self._saver.save(call_id, self._pulsing(entries), write)

    def _cancel(self, call_id: int) -> None:
        if call_id in self._sampling:
            self._sampling.remove(call_id)
            self._sampler.cancel(call_id)
            self._send(Failed(call_id, "The sample was cancelled.", by_user=True))

    def _copies(self, mapped: dict[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
        """A backend may keep what it is given, which must not hold on to a file. Each shard is unmapped once read."""
        return ((name, mapped.pop(name).copy()) for name in self._pulsing(list(mapped)))

    def _pulsing(self, items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            self._pulse()
            yield item


def _require_logits(spec: ModelSpec) -> None:
    if spec.head != "logits":
        raise UserError("A value model gives no logits, so it cannot be sampled from.")
