"""Many tenants' adapters, trained together on one copy of the frozen weights; and full models beside them."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from tinsmith.backends.fsdp.budget import Budget
from tinsmith.backends.fsdp.heads import Heads
from tinsmith.backends.fsdp.layout import Layout
from tinsmith.backends.fsdp.trunk import GraphedTrunk, run_eagerly
from tinsmith.backends.full_model import FullModel
from tinsmith.backends.micro_batches import micro_batches, rejoin
from tinsmith.backends.optimizer import squared_norm
from tinsmith.backends.trained_adapter import Residents, TrainedAdapter
from tinsmith.errors import UserError
from tinsmith.families.tensors import VALUE_HEAD
from tinsmith.models.decoder import Decoder
from tinsmith.models.loading import map_base
from tinsmith.protocol.settings import BackendConfig
from tinsmith.protocol.training import Adam, Segment
from tinsmith.weights.parameters import ModelSpec, Part

log = logging.getLogger(__name__)

Model = TrainedAdapter | FullModel


class TorchTrainer:
    def __init__(
        self,
        decoder: Decoder,
        folder: Path,
        config: BackendConfig,
        budget: Budget,
        layout: Layout,
        graphs: Sequence[GraphedTrunk],
        release_memory: Callable[[], None],
    ) -> None:
        """`release_memory` asks whoever shares the device to give some up."""
        plan = budget.plan
        self._decoder, self._folder, self._config, self._budget = decoder, folder, config, budget
        self._layout, self._graphs, self._release_memory = layout, graphs, release_memory
        self._models: dict[str, Model] = {}
        self._residents = Residents(decoder.device, plan.adapter_bytes, config.max_lora_adapters)
        self.micro_batch_tokens = config.max_tokens_per_micro_batch or plan.micro_batch_tokens

    def create(self, model_id: str, spec: ModelSpec) -> None:
        for _ in range(2):
            with contextlib.suppress(torch.OutOfMemoryError):
                self._models[model_id] = self._new_adapter(spec) if spec.is_lora else self._new_full(model_id, spec)
                return
            self._budget.release(model_id)
            self._residents.evict_all()
        raise self._no_room()

    def delete(self, model_id: str) -> None:
        if isinstance(model := self._models.pop(model_id), FullModel):
            self._budget.release(model_id)
            model.free()
        else:
            self._residents.forget(model)
            for graph in self._graphs:
                graph.release_adapters()

    def write(self, model_id: str, part: Part, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
        self._model(model_id).write_part(part, tensors)

    def read(self, model_id: str, part: Part) -> Iterator[tuple[str, np.ndarray]]:
        return self._model(model_id).read_part(part)

    def weights(self, model_id: str) -> Iterator[tuple[str, torch.Tensor]]:
        model = self._model(model_id)
        return ((name, model.tensor("weights", name)) for name in model.names)

    def step(self, model_id: str, adam: Adam, number: int) -> float:
        model = self._model(model_id)
        norm = self._gradient_norm(model)
        model.step(adam, number, norm)
        return norm

    def idle(self) -> None:
        if self._config.offload:
            self._residents.evict_all()
            for model in self._full_models():
                model.offload()
            torch.cuda.empty_cache()  # Or another process on the GPU would gain nothing.

    def gauges(self) -> dict[str, float]:
        gauges = {"adapters_on_device": float(len(self._residents))}
        gauges["offloaded_bytes"] = sum(model.offloaded_bytes for model in self._full_models())
        if self._decoder.device.type == "cuda":
            gauges["device_memory_bytes"] = torch.cuda.memory_reserved(self._decoder.device)
        return gauges

    def run(self, segments: Sequence[Segment], backward: bool) -> list[np.ndarray]:
        return rejoin(segments, self._run_within(segments, self._make_room(segments), backward))

    def _new_adapter(self, spec: ModelSpec) -> TrainedAdapter:
        decoder = self._decoder
        model = TrainedAdapter(decoder.arch, spec, decoder.device, decoder.dtype)
        if decoder.arch.classifier:
            model.write_part("weights", [(VALUE_HEAD, map_base(self._folder, decoder.shard.arch)[VALUE_HEAD])])
        self._residents.require([model])
        return model

    def _new_full(self, model_id: str, spec: ModelSpec) -> FullModel:
        base = self._decoder.shard
        weights = map_base(self._folder, base.arch)
        shard = replace(base, arch=replace(base.arch, classifier=spec.head == "value"))
        self._budget.claim(model_id, shard.local)
        return FullModel(self._layout.new_decoder(shard, trained=True), spec, weights)

    def _no_room(self) -> Exception:
        return UserError("The device has no memory left for this model; delete some models or sampler weights.")

    def _full_models(self) -> list[FullModel]:
        return [model for model in self._models.values() if isinstance(model, FullModel)]

    def _model(self, model_id: str) -> Model:
        if isinstance(model := self._models[model_id], FullModel):
            model.restore()
        return model

    def _gradient_norm(self, model: Model) -> float:
        return torch.stack([squared_norm(gradient) for gradient in model.gradients]).sum().sqrt().item()

    def _make_room(self, segments: Sequence[Segment]) -> int:
        """Put the sampler to sleep if this pass needs its memory. Returns the size of a micro-batch."""
        if self._budget.needs_cache(max(int(segment.examples.lengths.max()) for segment in segments)):
            self._release_memory()
        return self._config.max_tokens_per_micro_batch or min(self.micro_batch_tokens, self._budget.tokens)

    def _micro_batches(self, segments: Sequence[Segment], max_tokens: int) -> Iterator[list[Segment]]:
        return micro_batches(segments, max_tokens, self._config.train_micro_batch_size, self._may_join)

    def _run_within(self, segments: Sequence[Segment], max_tokens: int, backward: bool) -> list[np.ndarray]:
        batches = self._micro_batches(segments, max_tokens)
        return [scores for batch in batches for scores in self._run_or_split(batch, backward)]

    def _may_join(self, batch: list[Segment], segment: Segment) -> bool:
        models = [self._models[each.model_id] for each in (*batch, segment)]
        if len(adapters := _adapters(models)) < len(models):
            return models[0] is models[-1]
        return models[0].spec.head == models[-1].spec.head and self._residents.fit(adapters)

    def _recomputes(self, batch: list[Segment]) -> bool:
        if self._config.gradient_checkpointing is None:
            return sum(len(segment.examples.tokens) for segment in batch) > self._budget.tokens
        return self._config.gradient_checkpointing

    def _run_or_split(self, batch: list[Segment], backward: bool) -> list[np.ndarray]:
        """Out of memory, halve the batch; a single datum gets all the memory that can be had instead."""
        if scores := self._attempt(batch, backward, self._recomputes(batch)):
            return scores
        tokens = sum(len(segment.examples.tokens) for segment in batch)
        log.warning("A micro-batch of %d tokens ran out of memory, and is run again in less.", tokens)
        if len(batch) > 1 or len(batch[0].examples.lengths) > 1:
            return self._run_within(batch, tokens // 2, backward)
        self._release_memory()
        self._residents.evict_all(but=_adapters([self._models[batch[0].model_id]]))
        if scores := self._attempt(batch, backward, self._config.gradient_checkpointing is not False):
            return scores
        # Earlier micro-batches have added their gradients, so this cannot be a refusal that changed nothing.
        raise MemoryError(f"A datum of {tokens} tokens does not fit on the device, even by itself.")

    def _attempt(self, batch: list[Segment], backward: bool, recompute: bool) -> list[np.ndarray] | None:
        """The scores; or, out of memory, `None` with every gradient as it was."""
        adapters = _adapters([self._models[segment.model_id] for segment in batch])
        before: dict[TrainedAdapter, torch.Tensor | None] = {}
        try:
            self._residents.require(adapters)
            for model in dict.fromkeys(adapters) if backward else ():
                before[model] = model.parts["gradients"].clone() if model.has_gradient else None
                model.has_gradient = True
            return self._compute(batch, backward, recompute)
        except torch.OutOfMemoryError:
            for model, gradient in before.items():
                model.parts["gradients"][:] = 0 if gradient is None else gradient
            for full in self._full_models():
                full.decoder.zero_grad()
            return None

    def _compute(self, batch: list[Segment], backward: bool, recompute: bool) -> list[np.ndarray]:
        """One micro-batch, of one full model or of adapters that are on the device."""
        models, data = [self._model(segment.model_id) for segment in batch], [segment.examples for segment in batch]
        tokens = np.concatenate([examples.tokens for examples in data])
        lengths = np.concatenate([examples.lengths for examples in data])
        if isinstance(full := models[0], FullModel):
            activations = run_eagerly(full.decoder, tokens, lengths, [(None, len(tokens))], backward, recompute)
        else:
            runs = [(model, len(examples.tokens)) for model, examples in zip(_adapters(models), data, strict=True)]
            if graph := next((graph for graph in self._graphs if graph.holds(lengths, runs)), None):
                activations = graph.run(tokens, lengths, runs)
            else:
                activations = run_eagerly(self._decoder, tokens, lengths, runs, backward, recompute)
        grad = torch.zeros_like(activations.hidden) if backward else None
        heads = Heads(data, activations.hidden, grad, self._budget.plan.logit_rows)
        if isinstance(full, FullModel):
            scores = heads.score_full(full)
        else:
            scores = heads.score_adapters(self._decoder, _adapters(models))
        if grad is not None:
            activations.backward(grad)
            if isinstance(full, FullModel):
                full.collect_gradients()
        return scores


def _adapters(models: list[Model]) -> list[TrainedAdapter]:
    return [model for model in models if isinstance(model, TrainedAdapter)]
