"""A long prompt that is computed once for several micro-batches, forward and backward.

The *stem* is the prefix that all their datums share. Its activations stay, while each micro-batch computes only the
rows after it. Those read the stem's keys, values and recurrent states, and leave gradients there. The stem's own
backward pass comes last, and takes the sum of these.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tinsmith.backends.fsdp.trunk import Activations, Mixers, final_states
from tinsmith.batching.packed import PackedBatch
from tinsmith.kernels.delta_net import DeltaTreePacking, tree_delta_net
from tinsmith.kernels.delta_net_common import DeltaInputs
from tinsmith.kernels.routing import Run
from tinsmith.models.blocks import ExpertContext
from tinsmith.models.decoder import Decoder, ImageEmbeddings


class Stem:
    """The forward pass of a stem, until its backward pass."""

    def __init__(
        self,
        decoder: Decoder,
        batch: PackedBatch,
        runs: Sequence[Run],
        images: ImageEmbeddings | None,
        experts: ExpertContext,
    ) -> None:
        self._decoder = decoder
        self._outputs = _Outputs()
        make_mixers = partial(_StemMixers, outputs=self._outputs)
        with torch.enable_grad():
            self._hidden = self._outputs.cut_off(final_states(decoder, batch, runs, make_mixers, 0, images, experts))

    def run_after(
        self,
        batch: PackedBatch,
        runs: Sequence[Run],
        recompute: float,
        images: ImageEmbeddings | None,
        experts: ExpertContext,
    ) -> Activations:
        """For the rows after the stem. The result has the stem's rows too, as each datum scores them for itself."""
        make_mixers = partial(_BranchMixers, outputs=self._outputs)
        with torch.enable_grad():
            own = final_states(self._decoder, batch, runs, make_mixers, recompute, images, experts)
            hidden = torch.cat([self._hidden, own])
        return Activations(hidden.detach(), hidden.backward)

    def backward(self) -> None:
        self._outputs.backward()


class _Outputs:
    """What later rows read of a stem. Their backward passes end at these tensors."""

    def __init__(self) -> None:
        self.keys_and_values: dict[int, tuple[Tensor, Tensor]] = {}
        """By attention layer."""
        self.states: dict[int, tuple[Tensor, Tensor]] = {}
        """By delta net: the memory, and the convolution's last inputs."""
        self._computed: list[Tensor] = []
        self._leaves: list[Tensor] = []

    def cut_off(self, computed: Tensor) -> Tensor:
        """The same memory, as a leaf that collects gradients."""
        self._computed.append(computed)
        self._leaves.append(computed.detach().requires_grad_())
        return self._leaves[-1]

    def backward(self) -> None:
        torch.autograd.backward(self._computed, [leaf.grad for leaf in self._leaves])


@dataclass(frozen=True, kw_only=True)
class _StemMixers(Mixers):
    outputs: _Outputs

    def attend(self, index: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        self.outputs.keys_and_values[index] = self.outputs.cut_off(k), self.outputs.cut_off(v)
        return super().attend(index, q, k, v, sinks)

    def recur(self, index: int, inputs: DeltaInputs) -> Tensor:
        assert isinstance(self.delta_packing, DeltaTreePacking)
        config = self.arch.delta_nets[index]
        read, memory = tree_delta_net(config, inputs, self.delta_packing)
        last_inputs = inputs.qkv[len(inputs.qkv) - (config.conv_width - 1) :]
        self.outputs.states[index] = self.outputs.cut_off(memory), self.outputs.cut_off(last_inputs)
        return read


@dataclass(frozen=True, kw_only=True)
class _BranchMixers(Mixers):
    outputs: _Outputs

    def attend(self, index: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        stem_k, stem_v = self.outputs.keys_and_values[index]
        return super().attend(index, q, torch.cat([stem_k, k]), torch.cat([stem_v, v]), sinks)

    def recur(self, index: int, inputs: DeltaInputs) -> Tensor:
        assert isinstance(self.delta_packing, DeltaTreePacking)
        read, _ = tree_delta_net(self.arch.delta_nets[index], inputs, self.delta_packing, *self.outputs.states[index])
        return read
