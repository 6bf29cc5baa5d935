"""Paged attention, on scattered pages in a cache full of NaN, against attention over each whole sequence."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tinsmith.families.blocks import KVState
from tinsmith.kernels import key_blocks, paged_attention, upload
from tinsmith.kernels.paged_attention import ReferenceAttention, prefill_attention
from tinsmith.kernels.paged_attention_common import KVCache, Spans
from tinsmith.samplers.builtin.build import partial_result_bytes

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

    def check(self, attend, clears_pages=False):
        """With `clears_pages`, the values after each new one in its page must have become zeros."""
        memory = self.cache.allocate()
        before = memory.clone()
        torch.testing.assert_close(attend(LAYER, *self.new, self.sinks).float(), self.expected, **self.tolerance)
        slots = upload(self.spans.new_slots(PAGE), memory.device)
        before[LAYER].flatten(2, 3)[:, :, slots] = torch.stack(self.new[1:]).transpose(1, 2)
        for slot in slots.tolist() * clears_pages:
            before[LAYER, 1, :, slot // PAGE, slot % PAGE + 1 :] = 0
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


@pytest.mark.parametrize(("shape", "window"), SHAPES_AND_WINDOWS)
def test_decode(device, shape, window, monkeypatch):
    from tinsmith.kernels import decode_attention_triton

    monkeypatch.setattr(decode_attention_triton, "DECODE_PROGRAMS", 3)
    case = Case([0, 16, 127, 128, 2400 if device.type == "cuda" else 200], [1] * 5, shape, window, device)
    case.check(decode_attention(case.cache, case.spans), clears_pages=window is None)


@pytest.mark.parametrize("keys", [32, 64])
@pytest.mark.parametrize("window", [None, 20])
def test_decode_of_many_rows_in_steps_of_several_pages(device, window, keys, monkeypatch):
    """The interpreter computes in float32, which otherwise takes a page at a time."""
    from tinsmith.kernels import decode_attention_triton, decode_merge_triton

    monkeypatch.setattr(decode_attention_triton, "MODEST_DECODE", dict(ROWS=16, KEYS=keys))
    for module in decode_attention_triton, decode_merge_triton:
        monkeypatch.setattr(module, "FEW_ROWS", 0)
    case = Case([0, 15, 16, 40, 63, 150], [1] * 6, SHAPES[0], window, device)
    case.check(decode_attention(case.cache, case.spans), clears_pages=window is None)


@pytest.mark.parametrize("few_rows", [0, 1])
def test_decode_of_more_blocks_than_are_merged_at_once(device, few_rows, monkeypatch):
    from tinsmith.kernels import decode_merge_triton

    monkeypatch.setattr(decode_merge_triton, "FEW_ROWS", few_rows)
    monkeypatch.setattr(decode_merge_triton, "TOGETHER", dict(SPAN=4, AT_ONCE=1))
    case = Case([1200], [1], SHAPES[1], None, device)
    case.check(decode_attention(case.cache, case.spans), clears_pages=True)


def decode_attention(cache, spans):
    from tinsmith.kernels.decode_attention_triton import DecodeAttention

    indices = (upload(x.astype(np.int32), cache.device) for x in (spans.starts, spans.pages, spans.page_starts))
    return DecodeAttention(cache, *indices)


@pytest.mark.parametrize("window", [None, 20])
def test_rows_that_share_pages_read_them_in_one_task(device, window, monkeypatch):
    """Blocks have one page here. Rows 0 to 5 share one, rows 0 to 2 a second, and the last row shares nothing."""
    from tinsmith.kernels import decode_attention_triton

    monkeypatch.setattr(key_blocks, "SHORTEST", PAGE)
    monkeypatch.setattr(decode_attention_triton, "MODEST_DECODE", dict(ROWS=16, KEYS=16))
    page_lists = [[0, 1, 2], [0, 1, 3], [0, 1, 4], [0, 5], [0, 6], [0, 7, 8], [9, 10]]
    positions = np.array([32, 40, 47, 16, 31, 33, 20])
    counts = np.array([len(pages) for pages in page_lists])
    spans = Spans(positions, np.ones_like(counts), np.concatenate(page_lists), np.cumsum(counts) - counts)
    arch = SimpleNamespace(attentions=[SimpleNamespace(state=KVState(1, 16, window))])
    generator = torch.Generator().manual_seed(0)
    memory = torch.randn(1, 2, 1, 11, PAGE, 16, generator=generator)
    new = torch.randn(len(positions), 6, 16, generator=generator)

    def attend(kind, device):
        cache = KVCache(arch, 11, PAGE, device, torch.float32)
        cache.allocate().copy_(memory)
        attention = kind(cache, spans)
        return attention, attention(0, *new.to(device).split([4, 1, 1], dim=1)).cpu()

    attention, got = attend(decode_attention, device)
    _, wanted = attend(ReferenceAttention, torch.device("cpu"))
    torch.testing.assert_close(got, wanted, atol=1e-5, rtol=0)
    shared = [(0, 0, 4), (0, 4, 2), (1, 0, 3)]  # The block, the first row and the number of rows, of which 4 fit.
    alone = [(0, 6, 1), *((1, row, 1) for row in (3, 4, 5, 6)), *((2, row, 1) for row in (0, 1, 2, 5))]
    assert sorted(listed_tasks(attention)) == sorted(shared + alone)


def listed_tasks(attention):
    table, (first, end) = attention._tasks
    return [tuple(task) for task in table[first:end].tolist()]


def test_long_tasks_come_first(device, monkeypatch):
    """The first 16 blocks have one page here, and later ones have two."""
    monkeypatch.setattr(key_blocks, "SHORTEST", PAGE)
    spans = Spans(np.array([19 * PAGE]), np.array([1]), np.arange(20), np.array([0]))
    arch = SimpleNamespace(attentions=[SimpleNamespace(state=KVState(1, 16, None))])
    cache = KVCache(arch, 20, PAGE, device, torch.float32)
    values = cache.allocate().normal_()[0, 1, 0].flatten(0, 1)
    attention = decode_attention(cache, spans)
    evenly_weighted = attention(0, *torch.zeros(3, 1, 1, 16, device=device))
    torch.testing.assert_close(evenly_weighted[0, 0], values[: 19 * PAGE + 1].mean(0))
    blocks = [block for block, _, _ in listed_tasks(attention)]
    assert (sorted(blocks[:2]), sorted(blocks[2:])) == ([16, 17], list(range(16)))


def test_the_memory_that_is_set_aside_is_what_a_decode_step_takes(monkeypatch):
    case = Case([0, 130], [1, 1], SHAPES[0], None, torch.device("cpu"))
    sizes, new_empty = [], torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *a, **k: sizes.append(new_empty(*a, **k)) or sizes[-1])
    decode_attention(case.cache, case.spans)(LAYER, *case.new)
    arch = SimpleNamespace(attentions=[SimpleNamespace(num_heads=4, head_dim=128)])
    by_block = {tensor.nbytes for tensor in sizes if tensor.ndim == 4}  # The interpreter makes copies of each.
    assert sum(by_block) == partial_result_bytes(arch, 2, case.cache.pages * PAGE)


def test_blocks_are_counted_as_the_kernels_cut_them():
    starts = [0, *range(128, 2048, 128), *(eighths << shift for shift in range(8, 16) for eighths in range(8, 16))]
    for block, start in enumerate(starts):
        assert key_blocks.count_blocks(start) == block
        assert key_blocks.count_blocks(start + 1) == block + 1
