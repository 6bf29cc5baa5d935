"""What each command means, in calls to a trainer and a sampler."""

import math
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tinsmith.backends.base import Backend
from tinsmith.errors import NotFoundError, UserError
from tinsmith.families.description import ModelDescription
from tinsmith.families.vision import NoVision
from tinsmith.protocol import commands
from tinsmith.protocol.commands import Call, Done, Failed, Progress, Reply
from tinsmith.protocol.sampling import SampleJob, SampleProgress
from tinsmith.protocol.training import Adam, Segment
from tinsmith.weights.checkpoint import Manifest, map_part, read_manifest, write_checkpoint
from tinsmith.weights.identity import BaseIdentity
from tinsmith.weights.parameters import ModelSpec, Part, random_weights, trainable_shapes
from tinsmith.worker.process import in_pass
from tinsmith.worker.routes import SampledRoutes
from tinsmith.worker.saving import Entry, Saver

Item = TypeVar("Item")
Tensors = Iterator[tuple[str, np.ndarray]]


@dataclass
class Model:
    """What the worker knows of one tenant's model. Its tensors are in the trainer."""

    key: str
    """Its id in the trainer, under which it can stand beside the model that it replaces."""
    spec: ModelSpec
    steps: int = 0
    """The optimiser steps that it has taken."""
    is_deferred: bool = False
    """Whether it is a new adapter that is only its seed so far. The trainer gets it when it is first used."""


class Executor:
    """Carries out the engine's commands on a backend, one at a time, and sends their replies through `send`.

    It does all that is the same for every backend: first values, checkpoints and step counts. `pulse` sends a
    heartbeat. It is called for each tensor of a load or a save, to show that a long one is no hang.
    """

    def __init__(
        self,
        backend: Backend,
        base_model: str,
        arch: ModelDescription,
        send: Callable[..., None],
        pulse: Callable[[], None],
        base_identity: BaseIdentity | None = None,
    ) -> None:
        self._trainer = backend.trainer
        self._sampler = backend.sampler
        self._base_model = base_model
        self._base_identity = base_identity
        self._arch = arch
        self._send = send
        self._send_heartbeat = pulse
        self._saver = Saver(send)
        self._models: dict[str, Model] = {}
        self._routes = SampledRoutes()
        self._open_samples: dict[int, SampleJob] = {}
        """The `Sample` calls that have not been answered. A call's id is also its job's id in the sampler."""

    def execute(self, call: Call) -> None:
        """Any error but a `UserError` may have changed something, and is left to end the process."""
        try:
            match call.command:
                case commands.Sample(job):
                    if job.images:
                        self._require_vision()
                    self._sampler.submit(call.call_id, job)
                    self._open_samples[call.call_id] = job
                case commands.Save(model_id, folder, parts):
                    self._start_save(call.call_id, self._model(model_id), folder, parts)
                case command:
                    self._send(Done(call.call_id, self._answer(command)))
        except UserError as error:
            self._send(Failed(call.call_id, str(error), by_user=True))

    def step_sampler(self) -> None:
        """Let the sampler do one piece of work, and send what comes of it."""
        replies: list[Reply] = []
        for call_id, event in self._sampler.step():
            if isinstance(event, SampleProgress):
                replies.append(Progress(call_id, event))
                continue
            job = self._open_samples.pop(call_id)
            if isinstance(event, UserError):
                replies.append(Failed(call_id, str(event), by_user=True))
            elif self._arch.mixtures:
                replies.append(Done(call_id, self._routes.take_from(job, event)))
            else:
                replies.append(Done(call_id, event))
        self._send(*replies)

    def _answer(self, command: commands.Command) -> Any:
        """Carry out a command that is answered at once, and return the answer's value."""
        match command:
            case commands.Run(segments, backward):
                if any(segment.examples.images for segment in segments):
                    self._require_vision()
                keyed = [self._for_trainer(segment) for segment in segments]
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
                self._routes.add_snapshot(snapshot, model.key)
            case commands.LoadSnapshot(snapshot, folder):
                manifest = read_manifest(folder)
                manifest.require(self._arch)
                _require_logits(manifest.spec)
                self._sampler.publish(snapshot, manifest.spec, self._read_part(folder, "weights"))
                self._routes.drop_snapshot(snapshot)
            case commands.DropSnapshot(snapshot):
                self._sampler.drop(snapshot)
                self._routes.drop_snapshot(snapshot)
            case commands.Cancel(call_id):
                self._cancel(call_id)
            case _:
                raise TypeError(f"{command!r} is not a command.")
        return None

    def _for_trainer(self, segment: Segment) -> Segment:
        key = self._model(segment.model_id).key
        return Segment(key, self._routes.add_to(key, segment.examples))

    def _require_vision(self) -> None:
        """A request in the journal may have been accepted by a server with other flags."""
        if isinstance(self._arch.vision, NoVision):
            raise UserError(f"The request holds an image, but {self._arch.vision.reason}.")

    def _model(self, model_id: str) -> Model:
        if model_id not in self._models:
            raise NotFoundError(f"The model {model_id} is not loaded.")
        model = self._models[model_id]
        if model.is_deferred:
            self._create_in_trainer(model, {"weights": random_weights(self._arch, model.spec)})
            model.is_deferred = False
            self._send_heartbeat()
        return model

    def _create(self, command: commands.Create) -> None:
        """A model that replaces another is built beside it where possible, so that a failure leaves the old one."""
        if self._arch.classifier and command.spec.head != "value":
            raise UserError('The base model is a classifier: create models with user_metadata={"head": "value"}.')
        trains_base_tensors = not command.spec.is_lora or self._arch.classifier
        if trains_base_tensors and not command.checkpoint and self._base_identity:  # They are read from its files.
            self._base_identity.require_unchanged()
        old = self._models.get(command.model_id)
        model = Model(command.model_id, command.spec)
        if not old and not command.checkpoint and not trains_base_tensors and self._has_one_like(model.spec):
            # Building it now could push another adapter off the device, and it might be pushed off itself unused.
            model.is_deferred = True
            self._models[command.model_id] = model
            return
        if old:
            model.key = f"{command.model_id}#{uuid.uuid4().hex}"

        contents: dict[Part, Tensors] = {"weights": random_weights(self._arch, model.spec)}
        if command.checkpoint:
            manifest = read_manifest(command.checkpoint)
            self._require_fit(manifest, command)
            for part in self._with_heartbeats(command.parts):
                contents[part] = self._read_part(command.checkpoint, part)
            if "first_moments" in command.parts:
                model.steps = manifest.steps

        # The devices may have room for only one copy of all the weights.
        if old and old.spec == model.spec and not old.spec.is_lora:
            self._delete(command.model_id)
        try:
            self._create_in_trainer(model, contents)
        except UserError as error:
            if old and command.model_id not in self._models:
                raise RuntimeError(f"The model {command.model_id} was lost while it was replaced.") from error
            raise
        self._delete(command.model_id)
        self._models[command.model_id] = model

    def _has_one_like(self, spec: ModelSpec) -> bool:
        """Whether the trainer has accepted a model that differs only in its seed, and so has no objection to this."""
        return any(replace(model.spec, seed=spec.seed) == spec for model in self._models.values())

    def _create_in_trainer(self, model: Model, contents: dict[Part, Tensors]) -> None:
        self._trainer.create(model.key, model.spec)
        try:
            for part, tensors in contents.items():
                self._trainer.write(model.key, part, tensors)
        except UserError:
            self._trainer.delete(model.key)
            raise

    def _require_fit(self, manifest: Manifest, command: commands.Create) -> None:
        """Refuse a checkpoint whose tensors or LoRA scale are not the model's, naming the first field that differs."""
        manifest.require(self._arch, command.parts)
        saved = manifest.spec
        wanted = command.spec
        if saved.modules != wanted.modules:
            raise UserError(
                "The checkpoint and the model differ in the modules that they adapt, or in their ranks or alphas; "
                "start from it with a current SDK's create_training_client_from_state."
            )
        same_scale = not wanted.is_lora or saved.alpha == wanted.alpha
        if same_scale and trainable_shapes(self._arch, saved) == trainable_shapes(self._arch, wanted):
            return
        key = next(key for key, value in vars(saved).items() if key != "seed" and value != getattr(wanted, key))
        raise UserError(f"The checkpoint has {key} {getattr(saved, key)}, but the model {getattr(wanted, key)}.")

    def _delete(self, model_id: str) -> None:
        model = self._models.pop(model_id, None)
        if model and not model.is_deferred:
            self._trainer.delete(model.key)
            self._routes.forget(model.key)

    def _step(self, model: Model, adam: Adam) -> float:
        grad_norm = float(self._trainer.step(model.key, adam, model.steps + 1))
        if math.isfinite(grad_norm):
            model.steps += 1
            self._routes.forget(model.key)
        return grad_norm

    def _start_save(self, call_id: int, model: Model, folder: Path, parts: tuple[Part, ...]) -> None:
        write = partial(
            write_checkpoint,
            folder,
            self._base_model,
            self._arch,
            model.spec,
            model.steps,
            base_identity=self._base_identity,
        )
        self._saver.save(call_id, self._with_heartbeats(self._entries(model, parts)), write)

    def _entries(self, model: Model, parts: tuple[Part, ...]) -> Iterator[Entry]:
        for part in parts:
            for name, tensor in self._trainer.read(model.key, part):
                yield part, name, tensor

    def _cancel(self, call_id: int) -> None:
        if call_id in self._open_samples:
            del self._open_samples[call_id]
            self._sampler.cancel(call_id)
            self._send(Failed(call_id, "The sample was cancelled.", by_user=True))

    def _read_part(self, checkpoint: Path, part: Part) -> Tensors:
        """A damaged part is refused at once. Its tensors are copied as they are asked for.

        A backend may keep what it is given, which must not hold on to a file. Each shard is unmapped once read.
        """
        mapped = map_part(checkpoint, part)
        return ((name, mapped.pop(name).copy()) for name in self._with_heartbeats(list(mapped)))

    def _with_heartbeats(self, items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            self._send_heartbeat()
            yield item


def _require_logits(spec: ModelSpec) -> None:
    if spec.head != "logits":
        raise UserError("A value model gives no logits, so it cannot be sampled from.")
