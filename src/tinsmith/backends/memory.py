"""How a torch backend shares out the memory that the base model leaves: activations, the KV cache and tenants."""

import sys
from collections.abc import Collection
from dataclasses import astuple, dataclass, replace

import torch

from tinsmith.batching.packed import round_up
from tinsmith.batching.prefixes import STRETCH
from tinsmith.batching.stems import Room
from tinsmith.devices.collectives import largest, smallest
from tinsmith.devices.device import free_bytes, in_gib
from tinsmith.errors import UserError
from tinsmith.families.blocks import MlpConfig
from tinsmith.families.description import ModelDescription
from tinsmith.kernels.routing import padded_rank
from tinsmith.models.scoring import LOGIT_CHUNKS
from tinsmith.samplers.builtin.sizing import USUAL_RANK, usual_snapshot_bytes
from tinsmith.weights.parameters import count_adapter_weights, count_weights

ACTIVATION_SHARE = 0.45
CACHE_SHARE = 0.30
ADAPTER_SHARE = 0.13
SNAPSHOT_SHARE = 0.075
"""What the sampler's adapters take. The rest is for CUDA graphs and the libraries' own needs."""
MOST_EXCESS_SHARE = 0.5
"""The most that one adapter and its snapshots are given beyond their shares."""
HOST_SHARE = 0.5
"""Of a CPU machine's available memory, which others need too."""
MAX_TOKENS = {"cuda": 32768, "cpu": 1024}
MAX_LOGIT_BYTES = {"cuda": 1536 << 20, "cpu": 48 << 20}
"""Nothing gets faster beyond these, while other tenants wait longer."""
STATE_BYTES = 16
"""For each weight: its master copy, two moments and its gradient, all in float32."""
SAVED_GRADIENT_BYTES = 4
"""For each weight of an adapter: the copy of its gradient that undoes a micro-batch which runs out of memory."""
SNAPSHOTS = 3
"""How many of a full model's snapshots the sampler is left room for."""
UNFUSED = 1.25
"""How much more a full model keeps for the backward pass, as its norms are trained and so not fused."""
FEW_TOKENS = 4096
"""Below this a micro-batch is slow enough to be worth emptying the KV cache for."""
MOST_BORROWED_TOKENS = 49152
MOST_RECOMPUTED_TOKENS = 16384
"""For a micro-batch that has the KV cache's memory too. At these sizes a GPU no longer waits for its launches."""
EXPERT_ROWS = 256
"""With fewer tokens for each expert, a product waits for the expert's weights rather than for its arithmetic."""
WEIGHTS_PER_LAYER_LAUNCH = 6e11
"""An H100 takes one token through this many weights and back in the 5 ms that launching an attention layer takes."""
DELTA_NET_LAUNCHES = 2.5
"""How many times as long launching a delta net's layer takes, for a tree of datums."""


@dataclass(frozen=True)
class MemoryPlan:
    """The memory budget of one rank. Every number is the tightest rank's, so that all ranks decide alike.

    Full models take their memory from the activations' share. The methods take `claimed`, the bytes of the full
    models that are on the device.
    """

    activation_tokens: int
    """How many tokens' activations fit beside no full model."""
    micro_batch_tokens: int
    logit_rows: int
    adapter_bytes: int
    cache_bytes: int
    token_bytes: int = 1
    """What each token of a micro-batch adds to the activations."""
    recomputed_tokens: int = 0
    """If not 0, adapters' micro-batches are cut to this size, although their activations must then be recomputed."""
    adapter_room: int = sys.maxsize
    """The most that one adapter can take, beside the KV cache."""
    rank_bytes: int = 1
    """What an adapter in training takes for each unit of its rank."""
    rank_block: int = 1
    """The kernels pad a rank to a multiple of this."""

    @property
    def largest_rank(self) -> int:
        return self.adapter_room // (self.rank_bytes * self.rank_block) * self.rank_block

    def require_adapter(self, rank: int, remedy: str) -> None:
        """Refuse an adapter that does not fit even alone. Other adapters do not count, since they can be offloaded."""
        if rank <= self.largest_rank:
            return
        if self.largest_rank:
            remedy = f"lower the rank to {self.largest_rank}, or {remedy}"
        needed = round_up(rank, self.rank_block) * self.rank_bytes
        raise UserError(
            f"An adapter of rank {rank} needs {in_gib(needed)} on each device, with its gradient and "
            f"Adam's moments, and {in_gib(self.adapter_room)} are left for it; {remedy}."
        )

    def require_full_model(self, needed: int, others: Collection[int], remedy: str) -> None:
        """Refuse a full model of `needed` bytes that does not fit beside the `others`, given by their bytes."""
        left = self.activation_tokens * self.token_bytes + self.adapter_bytes - sum(others)
        if needed > left:
            raise UserError(
                f"Full fine-tuning of this model needs {in_gib(needed)} on each device, and {in_gib(left)} are left "
                f"for it beside {len(others)} other full models; {remedy}."
            )

    def tokens_kept(self, claimed: int) -> int:
        """How many tokens' activations a micro-batch may keep. A longer one recomputes them in the backward pass."""
        if self._is_cramped(claimed):
            return max(1, self._tokens_beside(claimed, self.cache_bytes))
        return max(1, self._tokens_beside(claimed))

    def max_tokens(self, claimed: int) -> int:
        """The size to cut micro-batches to."""
        return min(self.micro_batch_tokens, self._tokens_held(claimed))

    def stretched_tokens(self, claimed: int, max_tokens: int, gain: float) -> int:
        """The size of a micro-batch that a group with a long prompt has to itself, where `max_tokens` is the usual.

        Such a batch may recompute its activations, so that `gain` times as many tokens fit.
        """
        return min(STRETCH * max_tokens, max(int(gain * self.tokens_kept(claimed)), self._tokens_held(claimed)))

    def with_cache_borrowed(self, gain: float) -> "MemoryPlan":
        """The plan for a pass that has the KV cache's memory too. Recomputing lets `gain` times as many tokens fit."""
        kept = self.activation_tokens + self.cache_bytes // self.token_bytes
        recomputed = min(int(gain * kept), MOST_RECOMPUTED_TOKENS) if self.recomputed_tokens else 0
        tokens = max(self.micro_batch_tokens, min(kept, MOST_BORROWED_TOKENS), recomputed)
        return replace(
            self, activation_tokens=kept, micro_batch_tokens=tokens, recomputed_tokens=recomputed, cache_bytes=0
        )

    def holding(self, tokens: int) -> "MemoryPlan":
        """The plan for a pass that is to be one micro-batch."""
        kept = max(self.activation_tokens, tokens)
        return replace(self, activation_tokens=kept, micro_batch_tokens=max(self.micro_batch_tokens, tokens))

    def needs_cache(self, claimed: int, longest_datum: int) -> bool:
        """Whether the sampler must give up its KV cache for a pass."""
        return self._is_cramped(claimed) or longest_datum > self._tokens_held(claimed)

    def _tokens_held(self, claimed: int) -> int:
        """How many tokens of a micro-batch the activations' share is planned for."""
        if self.recomputed_tokens and not claimed:
            return self.recomputed_tokens
        return self.tokens_kept(claimed)

    def _is_cramped(self, claimed: int) -> bool:
        return claimed > 0 and self._tokens_beside(claimed) < min(FEW_TOKENS, self.micro_batch_tokens // 2)

    def _tokens_beside(self, claimed: int, freed: int = 0) -> int:
        if not claimed:
            return self.activation_tokens
        taken_tokens = (claimed - freed) / self.token_bytes
        return int((self.activation_tokens - taken_tokens) / UNFUSED)


def activation_bytes(arch: ModelDescription, dtype: torch.dtype) -> int:
    """What the backward pass keeps for one token: every layer's activations, one more layer at work, and 5% spare."""
    widths = _layer_widths(arch)
    return int(1.05 * (sum(widths) + max(widths, default=0)) * dtype.itemsize)


def recomputation_gain(arch: ModelDescription, layers: int) -> float:
    """How many times as many tokens fit if `layers` layers keep only their two inputs, and two more are at work."""
    widths = _layer_widths(arch)
    return max(1.0, layers * min(widths) / (layers * 2 * arch.hidden_size + 2 * max(widths)))


def fused_mlp_gain(arch: ModelDescription, fused_mlps: int) -> float:
    """How many times as many tokens fit if so many of the dense MLPs do not keep SwiGLU's result."""
    widths = [layer.mlp.intermediate_size for layer in arch.layers if isinstance(layer.mlp, MlpConfig)]
    kept = sum(_layer_widths(arch)) + max(_layer_widths(arch))
    return kept / (kept - sum(sorted(widths)[:fused_mlps]))


def room_for(arch: ModelDescription, device: torch.device, kept_tokens: int) -> Room:
    """What a stem hands on to its parts also has a gradient, and a copy in the part that is under way."""
    handed_on = arch.hidden_size + sum(attention.state.numbers_per_token for attention in arch.attentions)
    stem_cost = 1 + 2 * handed_on / sum(_layer_widths(arch))
    launch_tokens = _launch_tokens(arch) if device.type == "cuda" else 0
    return Room(kept_tokens, recomputation_gain(arch, arch.num_layers), stem_cost, launch_tokens)


def _launch_tokens(arch: ModelDescription) -> int:
    """About how many tokens a GPU trains on in the time that the host needs to launch a pass."""
    launches = len(arch.attentions) + DELTA_NET_LAUNCHES * len(arch.delta_nets)
    tokens = int(launches * WEIGHTS_PER_LAYER_LAUNCH / count_weights(arch))
    return max(tokens, _sparse_tokens(arch)) if arch.mixtures else tokens


def _layer_widths(arch: ModelDescription) -> list[int]:
    """How many numbers each layer keeps for one token."""
    return [sum(2 * arch.hidden_size + block.activation_width for block in layer.blocks) for layer in arch.layers]


def plan_memory(
    arch: ModelDescription,
    device: torch.device,
    dtype: torch.dtype,
    *,
    kv_cache: bool = True,
    token_bytes: int | None = None,
    context_ranks: int = 1,
    stages: int = 1,
) -> MemoryPlan:
    """All ranks call it together, once their frozen weights are on the device. `arch` is this rank's part.

    Without a `kv_cache`, its share goes to the activations. A pipeline gives its own `token_bytes`, and its
    `stages` each hold a part of an adapter. Context parallelism spreads each micro-batch over `context_ranks`.
    """
    token_bytes = token_bytes and largest(token_bytes)
    own = divide_memory(free_bytes(device), arch, device, dtype, kv_cache, token_bytes, context_ranks, stages)
    return MemoryPlan(*smallest(*astuple(own)))


def divide_memory(
    available: int,
    arch: ModelDescription,
    device: torch.device,
    dtype: torch.dtype,
    kv_cache: bool = True,
    token_bytes: int | None = None,
    context_ranks: int = 1,
    stages: int = 1,
) -> MemoryPlan:
    """The arithmetic of `plan_memory`, for a device that has these bytes `available`. It need not be present."""
    free = available * (1 if device.type == "cuda" else HOST_SHARE)
    adapter_rows = count_adapter_weights(arch, rank=1) // stages
    rank_bytes = adapter_rows * (STATE_BYTES + dtype.itemsize + SAVED_GRADIENT_BYTES)
    adapter_bytes = free * ADAPTER_SHARE
    if arch.mixtures:
        # An adapter on experts outgrows its share, so the others shrink until one of the usual rank has room.
        snapshot_bytes = usual_snapshot_bytes(arch, dtype.itemsize) // stages * kv_cache
        adapter_excess = max(0, USUAL_RANK * rank_bytes - adapter_bytes)
        excess = min(adapter_excess + max(0, snapshot_bytes - free * SNAPSHOT_SHARE), free * MOST_EXCESS_SHARE)
        adapter_bytes += min(adapter_excess, excess)
        free -= excess / (ACTIVATION_SHARE + CACHE_SHARE)

    cache_bytes = int(free * CACHE_SHARE) if kv_cache else 0
    logit_bytes = min(MAX_LOGIT_BYTES[device.type], free * ACTIVATION_SHARE / 8)
    for_activations = free * (ACTIVATION_SHARE + CACHE_SHARE) - cache_bytes - 2 * logit_bytes
    most_tokens = MAX_TOKENS[device.type] * context_ranks
    kept_bytes = token_bytes or activation_bytes(arch, dtype)
    recomputed_tokens = 0
    if arch.mixtures and not token_bytes and for_activations / kept_bytes < min(most_tokens, _sparse_tokens(arch)) / 2:
        # Running the layers twice is then faster than reading every expert's weights for a few tokens each.
        each = int(kept_bytes / recomputation_gain(arch, arch.num_layers))
        recomputed_tokens = min(int(for_activations / each), most_tokens, max(FEW_TOKENS, _sparse_tokens(arch)))
        if kv_cache:
            cache_bytes += int(for_activations - recomputed_tokens * each)
            for_activations = recomputed_tokens * each

    tokens = max(1, int(for_activations / kept_bytes))
    return MemoryPlan(
        activation_tokens=tokens,
        micro_batch_tokens=max(min(tokens, most_tokens), recomputed_tokens),
        logit_rows=max(1, int(2 * logit_bytes / LOGIT_CHUNKS / (arch.vocab_size * dtype.itemsize))),
        adapter_bytes=int(adapter_bytes),
        cache_bytes=cache_bytes,
        token_bytes=kept_bytes,
        recomputed_tokens=recomputed_tokens,
        adapter_room=int(available - cache_bytes - 2 * logit_bytes),
        rank_bytes=rank_bytes,
        rank_block=padded_rank(1, device),
    )


def _sparse_tokens(arch: ModelDescription) -> int:
    """How many tokens a micro-batch needs for each expert's products to run well."""
    return max(EXPERT_ROWS * mixture.local_experts // mixture.top_k for mixture in arch.mixtures)
