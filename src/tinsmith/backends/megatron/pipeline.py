"""Micro-batches through megatron-core's schedules, with the output layer and the loss on the last stage."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.pipeline_parallel import get_forward_backward_func

from tinsmith.backends.megatron.dispatch import GroupTokens
from tinsmith.backends.megatron.modules import Packed
from tinsmith.backends.megatron.stage import Stage
from tinsmith.backends.megatron.tensor_parallel import gather_tokens
from tinsmith.backends.replay import RouteReplay, sampled_routes
from tinsmith.backends.tenant import TenantState
from tinsmith.batching.chunks import rows_by_segment
from tinsmith.batching.packed import ModelRun, PackedBatch, pack, round_up
from tinsmith.batching.planner import MicroBatch
from tinsmith.batching.slices import PassScores, SegmentSlice, count_rows, whole_slices
from tinsmith.devices.collectives import from_every_rank, sum_together
from tinsmith.families.tensors import VALUE_HEAD
from tinsmith.kernels import upload
from tinsmith.kernels.attention import pack_for_attention
from tinsmith.kernels.delta_net import pack_for_delta_nets
from tinsmith.kernels.routing import Routing, Run
from tinsmith.losses import LOSSES, evaluate
from tinsmith.models.blocks import ExpertContext
from tinsmith.models.scoring import OutputLayer, SplitOutputLayer, score_values
from tinsmith.protocol.training import ENTROPY_WEIGHTS, Segment


@dataclass(frozen=True)
class PipelineRun:
    """One run of a pipeline schedule: some micro-batches, all on the same base model or full model."""

    stage: Stage
    tenants: Mapping[str, TenantState]
    weights: torch.Tensor
    gradients: torch.Tensor | None
    """Of the `weights`, if those are trained."""
    backward: bool
    logit_rows: int
    scores: PassScores
    """Each token's score is written on exactly one rank, of the last stage."""
    replay: RouteReplay

    def run(self, batches: Sequence[MicroBatch]) -> None:
        chunks = self.stage.chunks
        packed = [self._pack(batch) for batch in batches]
        if len(chunks) > 1:  # The interleaved schedule takes whole groups of micro-batches.
            missing = -len(packed) % self.stage.config.microbatch_group_size_per_vp_stage
            packed += [self._pack([])] * missing
        inputs = list(zip(packed, self._group_tokens(packed), strict=True))
        schedule = get_forward_backward_func()
        with self.stage.bound(self.weights, self.gradients), torch.set_grad_enabled(self.backward):
            schedule(
                forward_step_func=self._forward,
                data_iterator=[iter(inputs) for _ in chunks],
                model=chunks,
                num_microbatches=len(packed),
                seq_length=0,  # Stages tell each other their lengths.
                micro_batch_size=1,
                forward_only=not self.backward,
            )

    def _pack(self, batch: MicroBatch) -> PackedBatch:
        """Padded, so that context and sequence parallelism give every rank equally many rows, and at least one."""
        config = self.stage.config
        multiple = config.context_parallel_size * config.tensor_model_parallel_size
        return pack(batch, rows=round_up(max(count_rows(batch), 1), multiple))

    def _own_rows(self, batch: PackedBatch) -> slice:
        """Those of this context-parallel rank."""
        count = len(batch) // self.stage.config.context_parallel_size
        start = parallel_state.get_context_parallel_rank() * count
        return slice(start, start + count)

    def _routed_rows(self, batch: PackedBatch) -> slice:
        """Those whose experts this rank chooses. Only expert parallelism divides them among tensor-parallel ranks."""
        rows = self._own_rows(batch)
        shard = self.stage.shard
        if shard.expert_size == 1:
            return rows
        count = (rows.stop - rows.start) // shard.size
        start = rows.start + shard.rank * count
        return slice(start, start + count)

    def _group_tokens(self, batches: Sequence[PackedBatch]) -> Sequence[GroupTokens | None]:
        """Ranks that dispatch tokens to each other first say whose those are, for all their micro-batches at once."""
        stage = self.stage
        if stage.shard.expert_size == 1:
            return [None] * len(batches)
        group = parallel_state.get_expert_tensor_and_model_parallel_group()
        own = [batch.runs_within(self._routed_rows(batch)) for batch in batches]
        return [
            GroupTokens([self._runs(runs) for runs in runs_by_rank], group.rank(), stage.config, stage.device)
            for runs_by_rank in zip(*from_every_rank(own, group), strict=True)
        ]

    def _expert_context(self, batch: PackedBatch) -> ExpertContext:
        routes = sampled_routes(batch)
        if routes is None:
            return ExpertContext()
        return ExpertContext(review=self.replay.review_for(routes[self._routed_rows(batch)]))

    def _forward(
        self, inputs: Iterator[tuple[PackedBatch, GroupTokens | None]], chunk: GPTModel
    ) -> tuple[torch.Tensor, Callable]:
        """The next micro-batch through one chunk. On the last stage, the schedule then calls the function returned."""
        batch, group_tokens = next(inputs)
        device = self.stage.device
        rows = self._own_rows(batch)
        rotations = self.stage.rotary(upload(batch.positions[rows], device))
        routing = Routing(self._runs(batch.runs_within(rows)), device)
        delta_packing = pack_for_delta_nets(self.stage.arch, batch.lengths, device, batch.forest)
        experts = self._expert_context(batch)
        packed = Packed(pack_for_attention(batch, device), routing, rotations, delta_packing, group_tokens, experts)
        embedded = None
        if chunk.pre_process:
            embedded = chunk.embedding(upload(batch.tokens[None, rows], device), None)
            if self.backward:  # Adapters are trained as the gradient passes by, so it has to flow down to here.
                embedded.requires_grad_()
        output = chunk(
            input_ids=None,
            position_ids=None,
            attention_mask=None,
            decoder_input=embedded,
            packed_seq_params=packed,
            output_processor=_hidden_states,
        )
        return output, partial(self._loss, batch)

    def _runs(self, model_runs: Sequence[ModelRun]) -> list[Run]:
        runs: list[Run] = []
        for model_id, count in model_runs:
            adapter = None if model_id is None else self.tenants[model_id].adapter
            runs.append((adapter, count))
        return runs

    def _loss(self, batch: PackedBatch, output: torch.Tensor) -> tuple[torch.Tensor, int, None]:
        """Score this rank's rows. The losses give their own gradient, so the schedule gets a product with the same."""
        config = self.stage.config
        rows = self._own_rows(batch)
        slices, scored_rows = batch.scored_within(rows)
        hidden = gather_tokens(output, config).squeeze(1)
        needs_whole_datums = any(LOSSES[part.examples.loss].whole_datums for part in batch.slices)
        if self.backward and needs_whole_datums and config.context_parallel_size > 1:
            slices, _ = self._as_weighted_logprobs(batch, hidden.detach()).scored_within(rows)

        grad = torch.zeros_like(hidden) if self.backward else None
        scores = self._score(slices, hidden.detach(), scored_rows, grad)
        if self.stage.shard.rank == 0:
            self.scores.write(slices, scores)
        if grad is None:
            return hidden, 0, None
        return (hidden * grad).sum(), 0, None

    def _as_weighted_logprobs(self, batch: PackedBatch, hidden: torch.Tensor) -> PackedBatch:
        """The batch with each loss replaced by a weighted sum of logprobs that has the same gradient.

        A datum may span context-parallel ranks, so a loss that needs it whole takes a forward pass of its own first.
        """
        segments = [Segment(part.model_id, part.examples) for part in batch.slices]
        logprobs = PassScores(segments)
        own, rows = replace(batch, slices=tuple(whole_slices(segments))).scored_within(self._own_rows(batch))
        logprobs.write(own, self._score(own, hidden, rows, None))
        sum_together([torch.from_numpy(logprobs.flat)], parallel_state.get_context_parallel_group())

        slices = []
        for part, whole in zip(batch.slices, logprobs.by_segment, strict=True):
            _, gradient = evaluate(part.examples, whole)
            inputs = {"weights": -gradient[:, : part.examples.targets.shape[1]]}
            if part.examples.has_entropy:
                inputs[ENTROPY_WEIGHTS] = part.examples.inputs[ENTROPY_WEIGHTS]
            examples = replace(part.examples, loss="cross_entropy", config={}, inputs=inputs)
            slices.append(replace(part, examples=examples))
        return replace(batch, slices=tuple(slices))

    def _score(
        self, slices: list[SegmentSlice], hidden: torch.Tensor, rows: np.ndarray, grad: torch.Tensor | None
    ) -> list[np.ndarray]:
        """`rows` has the row of `hidden` for each token. Each tensor-parallel rank leaves its term in `grad`."""
        if not slices:
            return []
        if self.tenants[slices[0].model_id].spec.head == "value":
            return self._values(slices, hidden, rows, grad)
        segments = [(self.tenants[part.model_id].adapter, part.examples) for part in slices]
        return self._output_layer().score(hidden, segments, grad, rows)

    def _values(
        self, slices: list[SegmentSlice], hidden: torch.Tensor, rows: np.ndarray, grad: torch.Tensor | None
    ) -> list[np.ndarray]:
        """A value head is not split, so the first tensor-parallel rank computes all, and the others' terms are zero."""
        if self.stage.shard.rank > 0:
            return [np.zeros(part.examples.targets.shape, np.float32) for part in slices]
        values = []
        for part, own_rows in zip(slices, rows_by_segment([part.examples for part in slices], rows), strict=True):
            tenant = self.tenants[part.model_id]
            grads = None if grad is None else (grad, tenant.tensor("gradients", VALUE_HEAD))
            values.append(score_values(hidden, tenant.tensor("weights", VALUE_HEAD), part.examples, grads, own_rows))
        return values

    def _output_layer(self) -> OutputLayer:
        stage = self.stage
        buffer_range = stage.ranges[stage.unembedding_name]
        weight = buffer_range.view(self.weights)
        gradient = None if self.gradients is None else buffer_range.view(self.gradients)
        site = stage.sites.unembedding
        if stage.shard.size == 1:
            return OutputLayer(weight, site, self.logit_rows, gradient)
        group = parallel_state.get_tensor_model_parallel_group()
        return SplitOutputLayer(weight, site, self.logit_rows, gradient, vocabulary=stage.shard.vocabulary, group=group)


def _hidden_states(hidden_states: torch.Tensor, **_: Any) -> torch.Tensor:
    """Takes the place of megatron-core's output layer, which would hold all of a micro-batch's logits at once."""
    return hidden_states
