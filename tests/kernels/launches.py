"""Calls that between them launch every Triton kernel, in the shapes of published models.

`compiling.py` makes them on the CPU. Their kernels are compiled and never run, so only shapes and types matter.
To cover a new kernel, call what launches it from a function here, and list that function in `LAUNCHES`.
"""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch

from tinsmith.batching.forest import Forest
from tinsmith.families.blocks import KVState
from tinsmith.families.delta_net import DeltaNetConfig
from tinsmith.families.experts import ClampedSwiGlu
from tinsmith.families.quantization import BLOCKS, Quantization
from tinsmith.kernels import pointwise, step_logits_triton
from tinsmith.kernels.attention import Packing, packed_attention
from tinsmith.kernels.convolution import convolve
from tinsmith.kernels.decode_attention_triton import DecodeAttention
from tinsmith.kernels.delta_net_common import DeltaInputs, StateCache, StateSpans, Taps
from tinsmith.kernels.delta_net_triton import DecodeDeltaNet, delta_rule_in_order, settle_states
from tinsmith.kernels.exact_attention_triton import attend_in_batch, cut_tiles
from tinsmith.kernels.expert_routing import route_pairs
from tinsmith.kernels.experts import sort_pairs, sum_over_pairs, weighted_activation
from tinsmith.kernels.long_prefixes_triton import add_to_sums, empty_sums
from tinsmith.kernels.lora import lora_linear, takes_split_kernels
from tinsmith.kernels.lora_finish_triton import finish_add_norm, finish_rotated
from tinsmith.kernels.lora_split_triton import multiply_segments
from tinsmith.kernels.mlp import lora_mlp
from tinsmith.kernels.paged_attention_common import KVCache, Spans
from tinsmith.kernels.paged_attention_triton import PrefillAttention
from tinsmith.kernels.products_triton import ordered_linear
from tinsmith.kernels.rotated_attention import PackedAttend
from tinsmith.kernels.routing import SMALL_BATCH, FixedRouting, Routing, Site
from tinsmith.kernels.sampling import draw
from tinsmith.kernels.sampling_common import Draws
from tinsmith.kernels.tree_attention import TreePacking
from tinsmith.kernels.tree_attention_triton import TreeAttention
from tinsmith.kernels.unpacking import PackedWeight, unpack
from tinsmith.models.softmax import FusedSoftmax, Softmax, TemperedSoftmax

CPU = torch.device("cpu")
TOKENS = 4
HEADS = 32
KV_HEADS = 8
HIDDEN = 2560
VOCAB = 151936
PAGE = 16


@dataclass(frozen=True)
class Model:
    """What decides a kernel's tiles, or the memory that they take."""

    dtype: torch.dtype
    head_dim: int
    window: int | None
    has_sinks: bool = False

    def zeros(self, *shape):
        return torch.zeros(shape, dtype=self.dtype)

    def sinks(self):
        return self.zeros(HEADS) if self.has_sinks else None

    def heads(self):
        """Queries, keys and values, as views of a fused projection's output."""
        qkv = self.zeros(TOKENS, HEADS + 2 * KV_HEADS, self.head_dim).requires_grad_()
        return qkv.split([HEADS, KV_HEADS, KV_HEADS], dim=1)


def backward(*outputs):
    torch.autograd.backward(outputs, [torch.zeros_like(output) for output in outputs])


def indices(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def attention(model):
    packing = Packing(np.array([TOKENS]), CPU)
    backward(packed_attention(*model.heads(), packing, model.window, model.sinks()))


def tree_attention(model):
    packing = TreePacking(Forest(np.array([TOKENS - 1] * 2), np.array([0, TOKENS - 2])), CPU)
    backward(packed_attention(*model.heads(), packing, model.window, model.sinks()))


def attention_after_a_long_prefix(model):
    """The prefix's own part is not computed, as that takes cuDNN."""
    q, k, v = model.heads()
    sums = empty_sums(indices(TOKENS), TOKENS, k)
    add_to_sums(sums, indices(TOKENS).long(), k, v)
    prefixes = SimpleNamespace(forward=lambda *_: None, backward=lambda *_: (q.contiguous(), sums))
    tables = TreePacking(Forest(np.array([TOKENS]), np.array([0])), CPU).tables(None, q, k)
    backward(TreeAttention.apply(q, k, v, tables._replace(prefixes=prefixes)))


def attention_with_rotation(model):
    norms = (model.zeros(model.head_dim), model.zeros(model.head_dim))
    for packing in Packing(np.array([TOKENS]), CPU), TreePacking(Forest(np.array([TOKENS]), np.array([0])), CPU):
        qkv = torch.cat(model.heads(), dim=1).flatten(1)
        rotating = KV_HEADS, torch.zeros(TOKENS, model.head_dim), norms, 1e-6
        backward(PackedAttend(packing, [model.window]).with_rotation(0, qkv, *rotating, model.sinks()))


def paged_attention(model):
    mixer = SimpleNamespace(state=KVState(KV_HEADS, model.head_dim, model.window))
    cache = KVCache(SimpleNamespace(attentions=[mixer]), 1, PAGE, CPU, model.dtype)
    spans = Spans(np.array([0]), np.array([TOKENS]), np.zeros(1, np.int32), np.array([0]))
    with torch.no_grad():
        PrefillAttention(cache, spans)(0, *model.heads(), model.sinks())
        for rows in 1, 64:
            new = (heads[:1].expand(rows, -1, -1) for heads in model.heads())
            DecodeAttention(cache, indices(rows), indices(rows), indices(rows))(0, *new, model.sinks())


def lora(model):
    for outputs in (64, 32, 32), (4096,):
        site = Site(0, 64, outputs)
        matrix = model.zeros(site.end_row, 32)
        weight = model.zeros(sum(outputs), 64)
        adapter = SimpleNamespace(matrix=matrix, gradient=matrix.float(), scale=1.0)
        in_graph = FixedRouting(TOKENS, 1, 32, CPU)
        for rows in (SMALL_BATCH + 1, TOKENS):
            backward(lora_linear(model.zeros(rows, 64).requires_grad_(), weight, site, Routing([(adapter, rows)], CPU)))
        lora_linear(model.zeros(TOKENS, 64).requires_grad_(), weight, site, in_graph)
        lora_linear(model.zeros(TOKENS, 64), weight, site, in_graph)


def lora_in_the_product(model):
    site = Site(0, 256, (256, 128, 128))
    routing = Routing([(SimpleNamespace(matrix=model.zeros(site.end_row, 32), gradient=None, scale=1.0), 2048)], CPU)
    lora_linear(model.zeros(2048, 256), model.zeros(512, 256), site, routing)


def lora_in_decoding(model):
    """A small model's products, at the sizes at which they take each of the tiles."""
    for inputs, outputs in (1024, (3072, 3072)), (3072, (1024,)):
        site = Site(0, inputs, outputs)
        weight = torch.empty(sum(outputs), inputs, dtype=model.dtype)
        for rows in 1, 32, 64, 128, 256:
            lora_linear(model.zeros(rows, inputs), weight, site, FixedRouting(rows, 1, 32, CPU))


def fused_layers(model):
    output = Site(0, HIDDEN, (HIDDEN,))
    qkv = Site(0, HIDDEN, tuple(heads * model.head_dim for heads in (HEADS, KV_HEADS, KV_HEADS)))
    norms = (model.zeros(model.head_dim), model.zeros(model.head_dim))
    for rows in 1, 512:
        routing = FixedRouting(rows, 1, 32, CPU)
        x = model.zeros(rows, HIDDEN)
        if not takes_split_kernels(x, routing):
            return
        terms = multiply_segments(x, model.zeros(HIDDEN, HIDDEN), output, routing)
        normed, _ = finish_add_norm(terms, x, model.zeros(HIDDEN), 1e-6, 0.0)
        terms = multiply_segments(normed, torch.empty(sum(qkv.outputs), HIDDEN, dtype=model.dtype), qkv, routing)
        finish_rotated(terms, model.dtype, torch.zeros(rows, model.head_dim), norms, 1e-6)


def mlp(model):
    sites = Site(0, 64, (128, 128)), Site(384, 128, (64,))
    weights = model.zeros(256, 64), model.zeros(64, 128)
    matrix = model.zeros(sites[1].end_row, 32)
    adapter = SimpleNamespace(matrix=matrix, gradient=matrix.float(), scale=1.0)
    rows = SMALL_BATCH + 1
    backward(lora_mlp(model.zeros(rows, 64).requires_grad_(), weights, sites, Routing([(adapter, rows)], CPU)))
    for rows in 1, 512:
        lora_mlp(model.zeros(rows, 64), weights, sites, FixedRouting(rows, 1, 32, CPU))


def between_products(model):
    x = model.zeros(TOKENS, HIDDEN).requires_grad_()
    backward(*pointwise.add_norm(x, x, model.zeros(HIDDEN), 1e-6))
    backward(pointwise.swiglu(x))
    qkv = torch.cat(model.heads(), dim=1).flatten(1)
    norms = (model.zeros(model.head_dim), model.zeros(model.head_dim))
    backward(*pointwise.split_rotate(qkv, KV_HEADS, torch.zeros(TOKENS, model.head_dim), norms, 1e-6))


def gated_mixers(model):
    dim = model.head_dim
    qkv = model.zeros(TOKENS, 2 * (HEADS + KV_HEADS) * dim).requires_grad_()
    norms = (model.zeros(dim), model.zeros(dim))
    backward(*pointwise.split_rotate_gated(qkv, KV_HEADS, torch.zeros(TOKENS, dim // 4), norms, 1e-6, 1.0))
    x = model.zeros(TOKENS, HEADS, 128).requires_grad_()
    backward(pointwise.sigmoid_gate(x, x))
    backward(pointwise.gated_norm(x, x.flatten(1), model.zeros(128), 1e-6))
    backward(convolve(x.flatten(1), model.zeros(HEADS * 128, 1, 4), Taps(np.tile(np.arange(TOKENS), (4, 1)), CPU)))
    with torch.no_grad():
        pointwise.delta_rates(model.zeros(TOKENS, 2 * HEADS), model.zeros(HEADS), model.zeros(HEADS))


def experts(model):
    x = model.zeros(TOKENS, 2880).requires_grad_()
    backward(weighted_activation(x, x, torch.zeros(TOKENS), ClampedSwiGlu(1.702, 7.0) if model.has_sinks else None))
    pairs = sort_pairs(indices(TOKENS, 1).long(), experts=8)
    sum_over_pairs(x, pairs)
    adapter = SimpleNamespace(matrix=model.zeros(1, 32), gradient=None, scale=1.0)
    route_pairs(Routing([(adapter, TOKENS)], CPU), pairs, 2880, model.dtype)


def exact_mode(model):
    x = model.zeros(TOKENS, HIDDEN)
    for rows in (1, 100, 2000):
        ordered_linear(model.zeros(rows, HIDDEN), model.zeros(HIDDEN, HIDDEN), None, model.dtype)
    ordered_linear(x, model.zeros(8, 64, HIDDEN), indices(8), model.dtype)

    spans = Spans(np.array([0]), np.array([TOKENS]), np.zeros(TOKENS, np.int32), np.array([0]))
    with torch.no_grad():
        q, k, v = model.heads()
        tiles = cut_tiles(spans, q, KV_HEADS)
        attend_in_batch(q.contiguous(), k.contiguous(), v, tiles, model.window, model.sinks(), torch.zeros(HEADS, 16))


def softmax(model):
    logits = model.zeros(TOKENS, VOCAB)
    targets = indices(TOKENS, 1).long()
    rows = torch.arange(TOKENS)
    Softmax(logits, targets, None).logit_gradients(rows, torch.zeros(TOKENS, 1))
    weight = torch.empty(VOCAB, 1024, dtype=model.dtype)
    site = Site(0, 1024, (VOCAB,))
    if FusedSoftmax.takes(rows=4096, runs=1, weight=weight):
        adapter = SimpleNamespace(matrix=model.zeros(site.end_row, 32), gradient=None, scale=1.0)
        routing = Routing([(adapter, TOKENS)], CPU)
        FusedSoftmax(model.zeros(TOKENS, 1024), weight, site, routing, targets, backward=True)
    tempered = TemperedSoftmax(logits, targets, None, torch.ones(TOKENS), with_entropy=True)
    tempered.logit_gradients(rows, torch.zeros(TOKENS, 2))


def sampling(model):
    draws = Draws(indices(TOKENS).long(), torch.ones(TOKENS), indices(TOKENS), torch.ones(TOKENS))
    draw(model.zeros(TOKENS, VOCAB), draws)
    weight = torch.empty(VOCAB, 1024, dtype=model.dtype)
    for rows in 32, 128:
        routing = FixedRouting(rows, 1, 32, CPU)
        if step_logits_triton.takes(rows, weight, routing):
            operands = model.zeros(rows, 1024), weight, Site(0, 1024, (VOCAB,)), routing, torch.ones(rows)
            logits, masses = step_logits_triton.weighed_logits(*operands)
            draw(logits, draws, masses)


def delta_net(model):
    config = DeltaNetConfig(HIDDEN, num_key_heads=16, num_value_heads=32, key_dim=128, value_dim=128, conv_width=4)
    cache = StateCache(SimpleNamespace(delta_nets=[config]), 1, CPU, model.dtype)
    channels = sum(config.qkv_widths)
    rates = torch.zeros(TOKENS, config.num_value_heads)
    inputs = DeltaInputs(model.zeros(TOKENS, channels), model.zeros(channels, 1, config.conv_width), rates, rates)
    DecodeDeltaNet(cache, indices(TOKENS), indices(TOKENS))(0, inputs)
    settle_states(cache, StateSpans(*np.array([[2], [1], [0], [0]])))
    delta_rule_in_order(config, inputs.qkv, inputs, indices(2).long(), torch.zeros(1, *config.state.memory_shape))


def unpacking(model):
    for format, block in BLOCKS.items():
        row_bytes = Quantization(format, block).row_bytes(HIDDEN)
        stack = [torch.zeros(2, 64, size, dtype=torch.uint8) for size in row_bytes]
        unpack(PackedWeight(format, *stack), model.dtype, ends=indices(2))
    unpack(PackedWeight(format, *(tensor[0] for tensor in stack)), model.dtype)


LAUNCHES = [
    attention,
    tree_attention,
    attention_after_a_long_prefix,
    attention_with_rotation,
    paged_attention,
    mlp,
    lora,
    lora_in_the_product,
    lora_in_decoding,
    fused_layers,
    between_products,
    gated_mixers,
    experts,
    exact_mode,
    softmax,
    sampling,
    delta_net,
    unpacking,
]
