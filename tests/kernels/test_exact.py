"""The exact mode: each cause of a difference between sampler and trainer, by itself. Bits are compared.

Triton's interpreter shows that the kernels do the same steps. Only a GPU shows that they also round alike.
"""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.kernels.test_training_kernels import naive_attention
from tinsmith.batching.forest import Forest
from tinsmith.families.blocks import KVState
from tinsmith.families.delta_net import DeltaNetConfig
from tinsmith.kernels import exact, key_blocks, upload
from tinsmith.kernels.attention import pack_for_attention, packed_attention
from tinsmith.kernels.delta_net import CachedDeltaNet, pack_for_delta_nets, packed_delta_net
from tinsmith.kernels.delta_net_common import DeltaInputs, StateCache, StateSpans
from tinsmith.kernels.experts import top_experts
from tinsmith.kernels.lora import lora_linear
from tinsmith.kernels.paged_attention import prefill_attention
from tinsmith.kernels.paged_attention_common import KVCache, Spans
from tinsmith.kernels.products import float32_linear, grouped_linear, linear, repeated_linear
from tinsmith.kernels.routing import FixedRouting, Routing, Site
from tinsmith.kernels.sampling import as_in_training, draw
from tinsmith.kernels.sampling_common import Draws
from tinsmith.models.softmax import Softmax, TemperedSoftmax

PAGE = 16


@pytest.fixture(autouse=True)
def exact_mode(monkeypatch):
    monkeypatch.setattr(exact, "ENABLED", True)
    torch.manual_seed(0)


def random(device, *shape):
    return torch.randn(shape).to(device, torch.bfloat16 if device.type == "cuda" else torch.float32)


def assert_same_bits(got, wanted):
    assert wanted.isfinite().all()
    assert np.array_equal(got.float().numpy(force=True), wanted.float().numpy(force=True))


def assert_near(got, wanted):
    assert (got.double() - wanted).norm() / wanted.norm() < (1e-5 if got.dtype == torch.float32 else 1e-2)


def batch_sizes(device):
    return (3000, 300, 64, 7, 1) if device.type == "cuda" else (40, 7, 1)


@pytest.mark.parametrize("product", [linear, repeated_linear, float32_linear])
def test_a_product_does_not_depend_on_the_other_rows(device, product):
    most, *fewer = batch_sizes(device)
    inputs, outputs = (3072, 1024) if device.type == "cuda" else (72, 70)
    x, weight = random(device, most, inputs).requires_grad_(), random(device, outputs, inputs)
    whole = product(x, weight)
    assert_near(whole, x.double() @ weight.double().T)
    assert_near(torch.autograd.grad(whole, x, whole.detach())[0], whole.double() @ weight.double())
    for rows in fewer:
        assert_same_bits(product(x[-rows:], weight), whole[-rows:])


def test_an_experts_product_is_the_plain_one(device):
    counts = [0, batch_sizes(device)[0], 1, 0, 5, 0]
    inputs, outputs = (3072, 1024) if device.type == "cuda" else (64, 24)
    x, weights = random(device, sum(counts), inputs), random(device, len(counts), outputs, inputs)
    ends = upload(np.cumsum(counts, dtype=np.int32), device)
    wanted = [linear(rows, weight) for rows, weight in zip(x.split(counts), weights, strict=True) if len(rows)]
    assert_same_bits(grouped_linear(x, weights, ends), torch.cat(wanted))


def test_of_experts_with_equal_scores_the_lower_comes_first(device):
    scores = torch.randint(3, (300, 128), device=device).float()
    wanted = np.argsort(-scores.numpy(force=True), axis=1, kind="stable")[:, :8]
    for rows in (300, 1):
        assert np.array_equal(top_experts(scores[:rows], 8).numpy(force=True), wanted[:rows])


def test_an_adapter_is_added_alike_in_a_pass_and_in_a_decode_step(device):
    site = Site(0, 1024, (512, 128)) if device.type == "cuda" else Site(0, 32, (32, 16))
    own, other = (
        SimpleNamespace(matrix=random(device, site.end_row, rank), gradient=None, scale=0.03) for rank in (32, 64)
    )
    rows = batch_sizes(device)[0]
    x, weight = random(device, rows, site.inputs), random(device, sum(site.outputs), site.inputs)
    in_pass = lora_linear(x, weight, site, Routing([(other, rows - 5), (None, 2), (own, 3)], device))
    step = FixedRouting(4, 3, 64, device)
    step.update([(None, 1), (own, 3)])
    assert_same_bits(lora_linear(x[-4:], weight, site, step), in_pass[-4:])
    assert_same_bits(lora_linear(x[-4:-3], weight, site, Routing([(None, 1)], device)), in_pass[-4:-3])


@pytest.mark.gpu
@pytest.mark.parametrize(("inputs", "outputs"), [(1024, (3072, 3072)), (3072, (1024,)), (4096, (4096, 1024, 1024))])
def test_no_size_of_a_decode_step_changes_a_product_with_adapters(inputs, outputs):
    device = torch.device("cuda")
    site = Site(0, inputs, outputs)
    adapter = SimpleNamespace(matrix=random(device, site.end_row, 64), gradient=None, scale=0.03)
    x, weight = random(device, 3000, inputs), random(device, sum(outputs), inputs)
    in_pass = lora_linear(x, weight, site, Routing([(adapter, len(x))], device))
    for rows in 1, *range(16, 320, 16):
        step = FixedRouting(rows, 3, 64, device)
        step.update([(adapter, rows)])
        assert_same_bits(lora_linear(x[:rows], weight, site, step), in_pass[:rows])


def test_logits_become_logprobs_by_one_formula(device):
    rows, vocab = (64, 151936) if device.type == "cuda" else (6, 5000)
    logits = 3 * random(device, rows, vocab)
    ones = torch.ones(rows, device=device)
    tokens, logprobs = draw(logits, Draws(torch.arange(rows, device=device), ones, ones.int() * 0, ones))
    targets = tokens[:, None].long()
    in_training = Softmax(logits, targets, None).scores[:, 0]
    assert_same_bits(as_in_training(logits, tokens, ones, logprobs) if exact.ENABLED else logprobs, in_training)
    scales = torch.tensor([1] * (rows - 1) + [0.7], device=device)
    assert_same_bits(TemperedSoftmax(logits, targets, None, scales, with_entropy=True).scores[:-1, 0], in_training[:-1])


class Text:
    """One sequence's queries, keys and values, and what training makes of them."""

    def __init__(self, device, window, has_sinks):
        on_gpu = device.type == "cuda"
        self.length, self.cut, dim = (2900, 555, 128) if on_gpu else (75, 37, 16)
        self.device, self.window, self.split = device, window, [6, 2, 2] if on_gpu else [3, 1, 1]
        self.qkv = random(device, self.length, sum(self.split), dim)
        self.sinks = random(device, self.split[0]) if has_sinks else None
        self.trained = self.train(self.qkv, [self.length])
        arch = SimpleNamespace(attentions=[SimpleNamespace(state=KVState(self.split[1], dim, window))])
        self.pages = np.random.default_rng(0).permutation(-(-self.length // PAGE)).astype(np.int32)
        self.cache = KVCache(arch, len(self.pages), PAGE, device, self.qkv.dtype)
        self.cache.allocate().fill_(torch.nan)

    def train(self, qkv, lengths, shared=None):
        forest = None if shared is None else Forest(np.array(lengths), np.array(shared))
        packing = pack_for_attention(SimpleNamespace(lengths=np.array(lengths), forest=forest), self.device)
        return packed_attention(*qkv.split(self.split, dim=1), packing, self.window, self.sinks)

    def prefill(self, start, stop):
        spans = Spans(np.array([start]), np.array([stop - start]), self.pages, np.array([0]))
        return prefill_attention(self.cache, spans)(0, *self.qkv[start:stop].split(self.split, dim=1), self.sinks)


@pytest.fixture(params=[(None, False), (40, True)], ids=["whole", "window-and-sinks"])
def text(device, request, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(key_blocks, "SHORTEST", 32)
    return Text(device, *request.param)


def test_attention_and_its_gradient_are_right(text):
    qkv = text.qkv.clone().requires_grad_()
    got = text.train(qkv, [text.length])
    wanted = naive_attention(*qkv.double().split(text.split, dim=1), [text.length], text.window or 9999, text.sinks)
    assert_near(got, wanted)
    assert_near(*(torch.autograd.grad(each, qkv, got.detach().to(each))[0] for each in (got, wanted)))


def test_a_shared_prefix_changes_no_attention_in_training_or_prefill(text):
    other_branch = random(text.device, 3, *text.qkv.shape[1:])
    rows = torch.cat([text.qkv[: text.cut], other_branch, text.qkv[text.cut :]])
    as_branch = text.train(rows, [text.cut + 3, text.length], shared=[0, text.cut])
    assert_same_bits(as_branch[text.cut + 3 :], text.trained[text.cut :])
    text.prefill(0, text.cut)
    assert_same_bits(as_branch[text.cut + 3 :], text.prefill(text.cut, text.length))


def test_prefill_in_chunks_attends_as_training_does(text):
    assert_same_bits(torch.cat([text.prefill(0, text.cut), text.prefill(text.cut, text.length)]), text.trained)


@pytest.mark.parametrize("rows", ["alone", "sharing"])
def test_decoding_attends_as_training_does(text, rows):
    from tinsmith.kernels.decode_attention_triton import DecodeAttention

    slots = Spans(np.array([0]), np.array([text.length - 1]), text.pages, np.array([0])).new_slots(PAGE)
    text.cache.store(0, upload(slots, text.device), *text.qkv[:-1].split(text.split, dim=1)[1:])
    page_ends = [PAGE - 1, text.cut | PAGE - 1]  # A row owns the rest of its page.
    positions = [*page_ends, text.length - 1] if rows == "sharing" else [text.length - 1]
    indices = (upload(np.int32(each), text.device) for each in (positions, text.pages, [0] * len(positions)))
    decode = DecodeAttention(text.cache, *indices)
    assert_same_bits(decode(0, *text.qkv[positions].split(text.split, dim=1), text.sinks), text.trained[positions])


def test_a_delta_net_trains_prefills_and_decodes_alike(device, monkeypatch):
    from tinsmith.kernels.delta_net_triton import DecodeDeltaNet

    length, cut, dim = (200, 70, 128) if device.type == "cuda" else (9, 4, 16)
    config = DeltaNetConfig(0, num_key_heads=1, num_value_heads=2, key_dim=dim, value_dim=dim, conv_width=4)
    arch = SimpleNamespace(delta_nets=[config])
    qkv, filters = random(device, length, 4 * dim).requires_grad_(), random(device, 4 * dim, 1, 4)
    log_decay, beta = -torch.rand(length, 2, device=device) / 4, torch.rand(length, 2, device=device)

    def inputs(rows):
        return DeltaInputs(qkv[rows], filters, log_decay[rows], beta[rows])

    def train():
        """The second sequence is the whole text. It branches off the first after `cut` tokens."""
        forest = Forest(np.array([cut + 1, length]), np.array([0, cut]))
        rows = [*range(cut), 0, *range(cut, length)]
        output = packed_delta_net(config, inputs(rows), pack_for_delta_nets(arch, forest.lengths, device, forest))
        return torch.cat([output[:cut], output[cut + 1 :]])

    trained = train()
    assert_same_bits(
        packed_delta_net(config, inputs(slice(None)), pack_for_delta_nets(arch, np.array([length]), device)), trained
    )
    cache = StateCache(arch, 1, device, qkv.dtype)
    with torch.no_grad():
        for start, stop in ((0, cut - 1), (cut - 1, length - 2)):
            prefill = CachedDeltaNet(cache, StateSpans(*np.array([[start], [stop - start], [0], [0]])))
            assert_same_bits(prefill(0, inputs(slice(start, stop))), trained[start:stop])
        for position in (length - 2, length - 1):
            decode = DecodeDeltaNet(cache, *upload(np.int32([[position], [0]]), device))
            assert_same_bits(decode(0, inputs([position])), trained[[position]])

    monkeypatch.setattr(exact, "ENABLED", False)
    in_chunks = train()
    assert_near(trained, in_chunks.double())
    got, wanted = (torch.autograd.grad(each, qkv, trained.detach())[0] for each in (trained, in_chunks))
    assert_near(got, wanted.double())
