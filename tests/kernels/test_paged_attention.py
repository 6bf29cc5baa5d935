"""Paged attention, on scattered pages in a cache full of NaN, against attention over each whole sequence."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tinsmith.families.blocks import KVState
from tinsmith.kernels import paged_attention, upload
from tinsmith.kernels.paged_attention import ReferenceAttention, prefill_attention
from tinsmith.kernels.paged_attention_common import KVCache, Spans

PAGE, LAYER = 16, 1
SHAPES = [(4, 2, 128), (3, 1, 24), (2, 1, 256)]
SHAPES_AND_WINDOWS = [*((shape, None) for shape in SHAPES), (SHAPES[0], 40), (SHAPES[1], 1), (SHAPES[1], 100)]


class Case:
    """Sequence i has `starts[i]` tokens in the cache, and `counts[i]` new ones.

    With a window, the cache lacks the tokens that no new one sees, and the layer before has no window.
    The shape with three heads has sinks.
    """

    def __init__(self, starts, counts, shape, window, device):
        heads, kv_heads, dim = shape
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        self.tolerance = dict(atol=2e-2 if device.type == "cuda" else 1e-5, rtol=0)
        lengths = np.add(starts, counts)
        page_counts = -(-lengths // PAGE)
        pages = 1 + np.random.default_rng(0).permutation(page_counts.sum()).astype(np.int32)  # Page 0 stays NaN.
        self.spans = Spans(np.array(starts), np.array(counts), pages, np.cumsum(page_counts) - page_counts)
        mixers = [SimpleNamespace(state=KVState(kv_heads, dim, each)) for each in (None, window)]
        arch = SimpleNamespace(attentions=mixers)
        self.cache = KVCache(arch, 1 + len(pages), PAGE, device, dtype)
        self.cache.allocate().fill_(torch.nan)

        self.sinks = torch.tensor([-1.0, 4.0, 1.5], device=device, dtype=dtype) if heads == 3 else None
        generator, new, expected = torch.Generator().manual_seed(0), [], []
        for sequence, (start, length) in enumerate(zip(starts, lengths, strict=True)):
            states = torch.randn(length, heads + 2 * kv_heads, dim, generator=generator).to(device, dtype)
            q, k, v = states.split([heads, kv_heads, kv_heads], dim=1)
            oldest = max(0, start - window + 1) if window else 0
            slots = self.spans.slots(sequence, np.arange(oldest, start), PAGE)
            self.cache.store(LAYER, upload(slots, device), k[oldest:start], v[oldest:start])
            visible = torch.ones(length, length, dtype=torch.bool, device=device).tril()
            if window:
                visible = visible.triu(1 - window)
            heads_first = (x.transpose(0, 1).float() for x in (q, k, v))
            whole = torch.nn.functional.scaled_dot_product_attention(*heads_first, attn_mask=visible, enable_gqa=True)
            if self.sinks is not None:
                scores = torch.einsum("qhd,kd->hqk", q.float(), k[:, 0].float()) / dim**0.5
                lse = scores.masked_fill(~visible, -torch.inf).logsumexp(dim=2)
                whole = whole * (lse - self.sinks[:, None]).sigmoid()[:, :, None]
            new.append(states[start:])
            expected.append(whole.transpose(0, 1)[start:])
        self.new, self.expected = torch.cat(new).split([heads, kv_heads, kv_heads], dim=1), torch.cat(expected)

    def check(self, attend):
        memory = self.cache.allocate()
        before = memory.clone()
        torch.testing.assert_close(attend(LAYER, *self.new, self.sinks).float(), self.expected, **self.tolerance)
        slots = upload(self.spans.new_slots(PAGE), memory.device)
        before[LAYER].flatten(2, 3)[:, :, slots] = torch.stack(self.new[1:]).transpose(1, 2)
        torch.testing.assert_close(memory, before, equal_nan=True, atol=0, rtol=0)


@pytest.mark.parametrize(("shape", "window"), SHAPES_AND_WINDOWS)
def test_reference(shape, window, monkeypatch):
    monkeypatch.setattr(paged_attention, "GATHER_BYTES", 100 * shape[1] * shape[2] * 4)
    case = Case([0, 3, 40, 17, 0, 33, 130, 5], [1, 1, 1, 1, 9, 9, 70, 9], shape, window, torch.device("cpu"))
    case.check(ReferenceAttention(case.cache, case.spans))


@pytest.mark.parametrize(("shape", "window"), SHAPES_AND_WINDOWS)
def test_prefill(device, shape, window):
    case = Case([0, 70, 16, 150], [67, 5, 1, 66], shape, window, device)
    case.check(prefill_attention(case.cache, case.spans))


def test_prefill_of_wide_heads_in_a_window(device):
    """A tile has more rows than a step has keys, so the window hides the first step from the last rows."""
    case = Case([0, 70], [67, 40], SHAPES[2], 5, device)
    case.check(prefill_attention(case.cache, case.spans))


@pytest.mark.parametrize(("shape", "window"), [(SHAPES[1], None), (SHAPES[2], 20)])
def test_prefill_in_the_tiles_of_a_small_gpu(device, small_gpu, shape, window):
    case = Case([0, 37], [35, 18], shape, window, device)
    case.check(prefill_attention(case.cache, case.spans))


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize(("shape", "window"), SHAPES_AND_WINDOWS)
def test_decode(device, shape, window, splits, monkeypatch):
    from tinsmith.kernels import paged_attention_triton

    case = Case([0, 16, 63, 200], [1] * 4, shape, window, device)
    monkeypatch.setattr(paged_attention_triton, "DECODE_PROGRAMS", 4 * shape[1] * splits)
    indices = (
        upload(x.astype(np.int32), device) for x in (case.spans.starts, case.spans.pages, case.spans.page_starts)
    )
    case.check(paged_attention_triton.DecodeAttention(case.cache, *indices))
