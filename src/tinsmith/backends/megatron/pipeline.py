"""Micro-batches through megatron-core's schedules, with the output layer and the loss on the last stage."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.pipeline_parallel import get_forward_backward_func

from tinsmith.backends.megatron.batches import MicroBatch, count_tokens, within
from tinsmith.backends.megatron.modules import Packed, gather_tokens
from tinsmith.backends.megatron.stage import Stage
from tinsmith.backends.megatron.tenants import Tenant
from tinsmith.batching.packed import positions_in
from tinsmith.devices.collectives import sum_together
from tinsmith.families.tensors import EMBEDDING, UNEMBEDDING, VALUE_HEAD
from tinsmith.kernels import upload
from tinsmith.kernels.attention import Packing
from tinsmith.kernels.routing import Routing
from tinsmith.losses import LOSSES, evaluate
from tinsmith.models.adapter import sites_of
from tinsmith.models.scoring import OutputLayer, SplitOutputLayer, score_values


@dataclass(frozen=True)
class Pass:
    """One run of a schedule. Each last-stage rank writes the scores of its own tokens into the pieces."""

    stage: Stage
    tenants: Mapping[str, Tenant]
    weights: torch.Tensor
    gradients: torch.Tensor | None
    """Of the `weights`, if those are trained."""
    backward: bool
    logit_rows: int

    def run(self, batches: Sequence[MicroBatch]) -> None:
        config, chunks = self.stage.config, self.stage.chunks
        if len(chunks) > 1:  # The interleaved schedule takes whole groups.
            batches = [*batches, *[[]] * (-len(batches) % config.microbatch_group_size_per_vp_stage)]
        with self.stage.bound(self.weights, self.gradients), torch.set_grad_enabled(self.backward):
            get_forward_backward_func()(
                forward_step_func=self._forward,
                data_iterator=[iter(batches) for _ in chunks],
                model=chunks,
                num_microbatches=len(batches),
                seq_length=0,  # Stages tell each other their lengths.
                micro_batch_size=1,
                forward_only=not self.backward,
            )

    def _forward(self, batches: Iterator[MicroBatch], chunk: GPTModel) -> tuple[torch.Tensor, Callable]:
        batch, arch, device = next(batches), self.stage.arch, self.stage.device
        tokens, lengths, rows = self._pad(batch)
        own = within(batch, rows)
        runs = [(self.tenants[piece.segment.model_id].adapter, len(piece)) for piece in own]
        routing = Routing([*runs, (None, rows.stop - rows.start - count_tokens(own))], device)
        positions = upload(positions_in(lengths)[rows], device)
        angles = positions[:, None] * upload(arch.rope.frequencies(arch.head_dim), device)
        packed = Packed(Packing(lengths, device), routing, torch.cat([angles.cos(), angles.sin()], dim=1))
        embedded = None
        if chunk.pre_process:
            embedded = chunk.embedding(upload(tokens[None, rows], device), None)
            if self.backward:  # Adapters are trained as the gradient passes by, so it has to flow down to here.
                embedded.requires_grad_()
        hidden = chunk(
            None, None, None, embedded, packed_seq_params=packed, output_processor=lambda **got: got["hidden_states"]
        )
        return hidden, partial(self._loss, batch, rows)

    def _pad(self, batch: MicroBatch) -> tuple[np.ndarray, np.ndarray, slice]:
        """Tokens and lengths, with one more sequence that makes them divide, and this context-parallel rank's rows."""
        config, count = self.stage.config, count_tokens(batch)
        multiple = config.context_parallel_size * config.tensor_model_parallel_size
        spare = -count % multiple if count else multiple
        examples = [piece.segment.examples for piece in batch]
        tokens = np.concatenate([*(each.tokens for each in examples), np.zeros(spare, np.int64)])
        lengths = np.concatenate([*(each.lengths for each in examples), [spare]])
        share, rank = len(tokens) // config.context_parallel_size, parallel_state.get_context_parallel_rank()
        return tokens, lengths[lengths > 0], slice(rank * share, (rank + 1) * share)

    def _loss(self, batch: MicroBatch, rows: slice, output: torch.Tensor) -> tuple[torch.Tensor, int, None]:
        """The losses give their own gradient, so the schedule gets a product that has the same."""
        hidden = gather_tokens(output, self.stage.config).squeeze(1)
        grad = torch.zeros_like(hidden) if self.backward else None
        if self.backward and self.stage.config.context_parallel_size > 1:
            batch = self._resolve_whole_datums(batch, rows, hidden.detach())
        self._score(within(batch, rows), hidden.detach(), grad)
        return hidden if grad is None else (hidden * grad).sum(), 0, None

    def _resolve_whole_datums(self, batch: MicroBatch, rows: slice, hidden: torch.Tensor) -> MicroBatch:
        """A datum may span ranks. A loss that needs it whole becomes the weighted logprobs with the same gradient."""
        if not any(LOSSES[piece.segment.examples.loss].whole_datums for piece in batch):
            return batch
        trial = [replace(piece, scores=np.zeros_like(piece.scores)) for piece in batch]
        self._score(within(trial, rows), hidden, None)
        sum_together([torch.from_numpy(piece.scores) for piece in trial], parallel_state.get_context_parallel_group())
        resolved = []
        for piece, scored in zip(batch, trial, strict=True):
            weights = -evaluate(piece.segment.examples, scored.scores)[1]
            examples = replace(piece.segment.examples, loss="cross_entropy", config={}, inputs={"weights": weights})
            resolved.append(replace(piece, segment=replace(piece.segment, examples=examples)))
        return resolved

    def _score(self, pieces: MicroBatch, hidden: torch.Tensor, grad: torch.Tensor | None) -> None:
        """Each tensor-parallel rank leaves its term of the gradient in `grad`."""
        tenants = [self.tenants[piece.segment.model_id] for piece in pieces]
        if tenants and tenants[0].spec.head == "logits":
            scored = [(tenant.adapter, piece.segment.examples) for tenant, piece in zip(tenants, pieces, strict=True)]
            for piece, scores in zip(pieces, self._output_layer().score(hidden, scored, grad), strict=True):
                piece.scores[:] = scores
            return
        rows = slice(0, 0)
        for tenant, piece in zip(tenants, pieces, strict=True) if self.stage.shard.rank == 0 else ():
            rows = slice(rows.stop, rows.stop + len(piece))
            grads = None if grad is None else (grad[rows], tenant.tensor("gradients", VALUE_HEAD))
            piece.scores[:] = score_values(
                hidden[rows], tenant.tensor("weights", VALUE_HEAD), piece.segment.examples, grads
            )

    def _output_layer(self) -> OutputLayer:
        stage = self.stage
        slot = stage.slots[EMBEDDING if stage.arch.tied_embeddings else UNEMBEDDING]
        gradient = None if self.gradients is None else slot.view(self.gradients)
        layer = slot.view(self.weights), sites_of(stage.local).unembedding, self.logit_rows, gradient
        if stage.shard.size == 1:
            return OutputLayer(*layer)
        group = parallel_state.get_tensor_model_parallel_group()
        return SplitOutputLayer(*layer, vocabulary=stage.shard.vocabulary, group=group)
