"""The trainer on several ranks.

FSDP shards the base model and full models. Adapters are small, so they are split by tensor parallelism only. Between
steps a gradient is the sum of what its copies hold: those are added up once, by the step, and not in every pass.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from tinsmith.backends.fsdp.budget import Budget
from tinsmith.backends.fsdp.layout import REPLICAS, SHARDS, Layout
from tinsmith.backends.fsdp.trainer import Model, TorchTrainer
from tinsmith.backends.full_model import FullModel
from tinsmith.backends.micro_batches import rejoin
from tinsmith.backends.trained_adapter import TrainedAdapter
from tinsmith.devices.collectives import Share, assemble_all, global_norm, neighbours, smallest, sum_together
from tinsmith.devices.offload import Parked
from tinsmith.models.decoder import Decoder
from tinsmith.models.loading import local_weights
from tinsmith.protocol.settings import BackendConfig
from tinsmith.protocol.training import Examples, Segment
from tinsmith.weights.parameters import Part, trainable_shapes

BLANK = Examples(
    np.ones(1, np.int32),
    np.zeros(1, np.int32),
    np.zeros((1, 1), np.int32),
    "cross_entropy",
    {},
    {"weights": np.zeros((1, 1), np.float32)},
)
"""What a rank computes when it has run out of datums, for the others still need its shards."""


class ParallelTrainer(TorchTrainer):
    def __init__(
        self,
        decoder: Decoder,
        folder: Path,
        config: BackendConfig,
        budget: Budget,
        layout: Layout,
        release_memory: Callable[[], None],
        shares_base: bool,
    ) -> None:
        """With `shares_base` the sampler computes on the same `decoder`, which therefore is never offloaded."""
        super().__init__(decoder, folder, config, budget, layout, [], release_memory)
        self._shard, self._shares_base = decoder.shard, shares_base
        self._data = layout.new_group(REPLICAS, SHARDS)
        """The ranks that hold the same part of an adapter, and each get their own datums."""
        self._replicas = layout.new_group(REPLICAS)
        """The ranks that hold the same part of a full model."""
        self._parked_base = Parked([])

    def write(self, model_id: str, part: Part, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
        model = self._model(model_id)
        if part == "gradients":
            tensors = ((name, whole if self._brings(model, name) else np.zeros_like(whole)) for name, whole in tensors)
        if isinstance(model, FullModel):
            model.write_part(part, tensors)
        else:
            model.write_part(part, ((name, self._shard.cut(name, whole)) for name, whole in tensors))

    def read(self, model_id: str, part: Part) -> Iterator[tuple[str, np.ndarray]]:
        for name, whole in self._gather(model_id, part):
            if dist.get_rank() == 0:
                yield name, whole.cpu().numpy()

    def weights(self, model_id: str) -> Iterator[tuple[str, torch.Tensor]]:
        return self._gather(model_id, "weights")

    def idle(self) -> None:
        if self._config.offload and not self._shares_base and not self._parked_base.nbytes:
            self._parked_base = Parked(local_weights(self._decoder).values())
        super().idle()

    def gauges(self) -> dict[str, float]:
        gauges = super().gauges()
        return gauges | {"offloaded_bytes": gauges["offloaded_bytes"] + self._parked_base.nbytes}

    def run(self, segments: Sequence[Segment], backward: bool) -> list[np.ndarray]:
        max_tokens = self._make_room(segments)
        sizes = [segment.examples.targets.size for segment in segments]
        everything = np.zeros(sum(sizes), np.float32)
        parts = np.split(everything, np.cumsum(sizes)[:-1])
        scores = [part.reshape(each.examples.targets.shape) for part, each in zip(parts, segments, strict=True)]
        by_decoder = defaultdict(list)
        for index, segment in enumerate(segments):
            by_decoder[self._decoder_of(self._model(segment.model_id))].append(index)
        for decoder, indices in by_decoder.items():
            self._run_share(decoder, [segments[i] for i in indices], [scores[i] for i in indices], max_tokens, backward)
        if self._shard.rank == 0 and self._data.size() > 1:
            dist.reduce(torch.from_numpy(everything), dst=0, group=self._data)
        return scores

    def _run_share(
        self, decoder: Decoder, segments: list[Segment], scores: list[np.ndarray], max_tokens: int, backward: bool
    ) -> None:
        """Fill in the scores of this rank's datums. Running out of memory is fatal: the others could not start over."""
        if decoder is self._decoder:
            self._parked_base.restore()
        own, outputs, data = [], [], self._data
        for segment, out, (start, stop) in zip(
            segments, scores, share(segments, data.rank(), data.size()), strict=True
        ):
            if start < stop:
                own.append(Segment(segment.model_id, segment.examples.datums(start, stop)))
                outputs.append(out[segment.examples.offsets[start] : segment.examples.offsets[stop]])
        batches, pieces = list(self._micro_batches(own, max_tokens)), []
        if self._layout.shards > 1:
            rounds = -smallest(-len(batches))[0]
            batches += [[Segment(segments[0].model_id, BLANK)]] * (rounds - len(batches))
        for batch in batches:
            models = [self._models[segment.model_id] for segment in batch]
            self._residents.require([model for model in models if isinstance(model, TrainedAdapter)])
            pieces += self._compute(batch, backward, self._recomputes(batch))
        self._layout.reshard(decoder)
        for out, values in zip(outputs, rejoin(own, pieces), strict=True):
            out[:] = values

    def _no_room(self) -> Exception:
        return MemoryError("This rank has no memory left for a model, and the others cannot be told.")

    def _decoder_of(self, model: Model) -> Decoder:
        return model.decoder if isinstance(model, FullModel) else self._decoder

    def _copies(self, model: Model) -> dist.ProcessGroup:
        return self._replicas if isinstance(model, FullModel) else self._data

    def _is_first(self, model: Model, name: str) -> bool:
        return self._copies(model).rank() == 0 and self._shard.owns(name)

    def _brings(self, model: Model, name: str) -> bool:
        """Whether a loaded gradient goes to this rank. Of the copies that the step adds up, only one may have it."""
        return self._copies(model).rank() == 0 and (self._shard.owns(name) or not self._shard.is_partial(name))

    def _is_term(self, name: str) -> bool:
        """Whether this rank's gradient is one of those that add up to the whole."""
        return self._shard.owns(name) or self._shard.is_partial(name)

    def _piece(self, model: Model, part: Part, name: str) -> torch.Tensor:
        return self._shard.unpad(name, model.tensor(part, name))

    def _gather(self, model_id: str, part: Part) -> Iterator[tuple[str, torch.Tensor]]:
        return assemble_all(self._shares(self._model(model_id), part), self._decoder.device)

    def _shares(self, model: Model, part: Part) -> Iterator[Share]:
        for name, shape in trainable_shapes(self._shard.arch, model.spec).items():
            region = model.placement.places[name].region if isinstance(model, FullModel) else self._shard.region(name)
            counts = self._is_term(name) if part == "gradients" else self._is_first(model, name)
            yield Share(name, shape, region, self._piece(model, part, name) if counts else None)

    def _gradient_norm(self, model: Model) -> float:
        """First make every copy of the gradient whole."""
        if isinstance(model, TrainedAdapter):
            self._residents.require([model])
        for gradient in model.gradients if self._copies(model).size() > 1 else ():
            dist.all_reduce(gradient, group=self._copies(model))
        partial = defaultdict(list)
        for name in filter(self._shard.is_partial, model.names):
            partial[self._shard.copies(name)].append(model.tensor("gradients", name))
        for copies, gradients in partial.items():
            sum_together(gradients, neighbours(copies))
        owned = (self._piece(model, "gradients", name) for name in model.names if self._is_first(model, name))
        return global_norm(owned, self._decoder.device)


def share(segments: Sequence[Segment], rank: int, size: int) -> Iterator[tuple[int, int]]:
    """The first and the end datum of each segment that a rank takes. Ranks get about equally many tokens."""
    total, done = sum(len(segment.examples.tokens) for segment in segments), 0
    for segment in segments:
        offsets = done + segment.examples.offsets
        takers = (offsets[:-1] + offsets[1:]) * size // (2 * total)
        yield int(np.searchsorted(takers, rank)), int(np.searchsorted(takers, rank + 1))
        done = offsets[-1]
