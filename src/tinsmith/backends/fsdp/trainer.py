"""Many tenants' adapters, trained together on one copy of the frozen weights."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch

from tinsmith.backends.fsdp.memory import MemoryPlan
from tinsmith.backends.fsdp.trunk import GraphedTrunk, run_eagerly
from tinsmith.backends.micro_batches import micro_batches, rejoin
from tinsmith.errors import UserError
from tinsmith.models.decoder import Decoder
from tinsmith.models.optimizer import squared_norm
from tinsmith.models.scoring import OutputLayer, score_values
from tinsmith.models.trained_adapter import HOST, Residents, TrainedAdapter
from tinsmith.protocol.settings import BackendConfig
from tinsmith.protocol.training import Adam, Segment
from tinsmith.weights.parameters import VALUE_HEAD, ModelSpec, Part

log = logging.getLogger(__name__)


class TorchTrainer:
    def __init__(
        self,
        decoder: Decoder,
        config: BackendConfig,
        plan: MemoryPlan,
        graphs: Sequence[GraphedTrunk],
        release_memory: Callable[[], None],
    ) -> None:
        """`release_memory` asks whoever shares the device to give some up."""
        self._decoder, self._config, self._plan = decoder, config, plan
        self._graphs, self._release_memory = graphs, release_memory
        self._models: dict[str, TrainedAdapter] = {}
        self._residents = Residents(decoder.device, plan.adapter_bytes, config.max_lora_adapters)
        self.micro_batch_tokens = config.max_tokens_per_micro_batch or plan.micro_batch_tokens

    def create(self, model_id: str, spec: ModelSpec) -> None:
        decoder = self._decoder
        if decoder.arch.classifier and spec.head != "value":
            raise UserError('The base model is a classifier: create models with user_metadata={"head": "value"}.')
        try:
            model = TrainedAdapter(decoder.arch, spec, decoder.device, decoder.dtype)
            self._residents.require([model])
        except torch.OutOfMemoryError:
            model = TrainedAdapter(decoder.arch, spec, HOST, decoder.dtype)
        if decoder.arch.classifier:
            model.write_part("weights", [(VALUE_HEAD, decoder.score)])
        self._models[model_id] = model

    def delete(self, model_id: str) -> None:
        self._residents.forget(self._models.pop(model_id))

    def write(self, model_id: str, part: Part, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
        self._models[model_id].write_part(part, tensors)

    def read(self, model_id: str, part: Part) -> Iterator[tuple[str, np.ndarray]]:
        return self._models[model_id].read_part(part)

    def weights(self, model_id: str) -> Iterator[tuple[str, torch.Tensor]]:
        model = self._models[model_id]
        return ((name, model.tensor("weights", name)) for name in model.layout.names)

    def step(self, model_id: str, adam: Adam, number: int) -> float:
        model = self._models[model_id]
        norm = squared_norm(model.parts["gradients"]).sqrt().item()
        model.step(adam, number, norm)
        return norm

    def idle(self) -> None:
        if self._config.offload:
            self._residents.evict_all()

    def gauges(self) -> dict[str, float]:
        gauges = {"adapters_on_device": float(len(self._residents))}
        if self._decoder.device.type == "cuda":
            gauges["device_memory_bytes"] = torch.cuda.memory_reserved(self._decoder.device)
        return gauges

    def run(self, segments: Sequence[Segment], backward: bool) -> list[np.ndarray]:
        return rejoin(segments, self._run_within(segments, self.micro_batch_tokens, backward))

    def _run_within(self, segments: Sequence[Segment], max_tokens: int, backward: bool) -> list[np.ndarray]:
        batches = micro_batches(segments, max_tokens, self._config.train_micro_batch_size, self._may_join)
        return [scores for batch in batches for scores in self._run_or_split(batch, backward)]

    def _may_join(self, batch: list[Segment], segment: Segment) -> bool:
        models = [self._models[each.model_id] for each in (*batch, segment)]
        return models[0].spec.head == models[-1].spec.head and self._residents.fit(models)

    def _run_or_split(self, batch: list[Segment], backward: bool) -> list[np.ndarray]:
        """Out of memory, halve the batch; a single datum gets all the memory that can be had instead."""
        tokens = sum(len(segment.examples.tokens) for segment in batch)
        recompute = self._config.gradient_checkpointing
        if scores := self._attempt(
            batch, backward, tokens > self._plan.activation_tokens if recompute is None else recompute
        ):
            return scores
        log.warning("A micro-batch of %d tokens ran out of memory, and is run again in less.", tokens)
        if len(batch) > 1 or len(batch[0].examples.lengths) > 1:
            return self._run_within(batch, tokens // 2, backward)
        self._release_memory()
        self._residents.evict_all(but=[self._models[batch[0].model_id]])
        if scores := self._attempt(batch, backward, recompute is not False):
            return scores
        # Earlier micro-batches have added their gradients, so this cannot be a refusal that changed nothing.
        raise MemoryError(f"A datum of {tokens} tokens does not fit on the device, even by itself.")

    def _attempt(self, batch: list[Segment], backward: bool, recompute: bool) -> list[np.ndarray] | None:
        """The scores; or, out of memory, `None` with every gradient as it was."""
        models = [self._models[segment.model_id] for segment in batch]
        before: dict[TrainedAdapter, torch.Tensor | None] = {}
        try:
            self._residents.require(models)
            for model in dict.fromkeys(models) if backward else ():
                before[model] = model.parts["gradients"].clone() if model.has_gradient else None
                model.has_gradient = True
            return self._compute(batch, models, backward, recompute)
        except torch.OutOfMemoryError:
            for model, gradient in before.items():
                model.parts["gradients"][:] = 0 if gradient is None else gradient
            return None

    def _compute(
        self, batch: list[Segment], models: list[TrainedAdapter], backward: bool, recompute: bool
    ) -> list[np.ndarray]:
        decoder = self._decoder
        scored = [(model, segment.examples) for model, segment in zip(models, batch, strict=True)]
        tokens = np.concatenate([examples.tokens for _, examples in scored])
        lengths = np.concatenate([examples.lengths for _, examples in scored])
        runs = [(model, len(examples.tokens)) for model, examples in scored]
        if graph := next((graph for graph in self._graphs if graph.holds(lengths, runs)), None):
            activations = graph.run(tokens, lengths, runs)
        else:
            activations = run_eagerly(decoder, tokens, lengths, runs, backward, recompute)
        hidden = activations.hidden
        grad = torch.zeros_like(hidden) if backward else None
        if models[0].spec.head == "logits":
            layer = OutputLayer(decoder.unembedding, decoder.unembedding_site, self._plan.logit_rows)
            scores = layer.score(hidden, scored, grad)
        else:
            scores, rows = [], slice(0, 0)
            for model, examples in scored:
                rows = slice(rows.stop, rows.stop + len(examples.tokens))
                grads = None if grad is None else (grad[rows], model.tensor("gradients", VALUE_HEAD))
                scores.append(score_values(hidden[rows], model.tensor("weights", VALUE_HEAD), examples, grads))
        if grad is not None:
            activations.backward(grad)
        return scores
