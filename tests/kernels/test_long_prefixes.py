"""Finding long prefixes, and attention that leaves them to cuDNN."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.test_trees import check_attention
from tests.support.trees import TREES, datums_of, forest_of, paths_of
from tinsmith.batching.forest import Forest
from tinsmith.kernels import exact, long_prefixes, long_prefixes_cudnn
from tinsmith.kernels.attention import packed_attention
from tinsmith.kernels.long_prefixes import LongPrefix, find_long_prefixes
from tinsmith.kernels.tree_attention import TreePacking
from tinsmith.kernels.tree_blocks import key_tables, query_table

SMALL_SIZES = dict(SHORTEST=32, LENGTH_STEP=32, ROW_STEP=16, MOST_ROWS=48)
TWO_TASKS = Forest(lengths=np.array([100, 105, 90, 96, 20]), shared=np.array([0, 70, 35, 66, 0]))
"""At the small sizes, each task has a long prefix of 64 tokens, and the two have 35 rows in common."""


def tasks_on_a_system_prompt(system, task, reply, tasks=4, replies=8):
    shared = np.tile([system, *[system + task] * (replies - 1)], tasks)
    return Forest(np.full(len(shared), system + task + reply), np.append(0, shared[1:]))


def use_small_sizes(monkeypatch):
    for name, value in SMALL_SIZES.items():
        monkeypatch.setattr(long_prefixes, name, value)


@pytest.fixture
def calls(monkeypatch):
    """Torch's flash attention for CPUs stands in for cuDNN's. Lists the numbers of queries and keys in each call."""
    aten = torch.ops.aten
    made = []

    def attend(q, k, v):
        made.append((q.shape[2], k.shape[2]))
        output, lse = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)
        return output, lse.contiguous()

    def attend_backward(grad, q, k, v, output, lse):
        made.append((q.shape[2], k.shape[2]))
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(grad, q, k, v, output, lse[..., 0], 0.0, False)

    use_small_sizes(monkeypatch)
    monkeypatch.setattr("tinsmith.kernels.TRITON_DEVICES", {"cpu"})
    monkeypatch.setattr(long_prefixes_cudnn, "takes", lambda q, k: True)
    monkeypatch.setattr(long_prefixes_cudnn, "_attend", attend)
    monkeypatch.setattr(long_prefixes_cudnn, "_attend_backward", attend_backward)
    return made


def test_long_tasks_have_a_prefix_each():
    found = find_long_prefixes(tasks_on_a_system_prompt(system=3000, task=1000, reply=1280))
    assert [(prefix.length, prefix.start) for prefix in found] == [(3840, 3840 + 11240 * task) for task in range(4)]
    assert found[0].chunks() == [slice(3840, 3840 + 10240)]


def test_short_tasks_share_the_system_prompt():
    found = find_long_prefixes(tasks_on_a_system_prompt(system=5000, task=200, reply=100))
    assert found == [LongPrefix(length=4608, last_row=4607, start=4608, stop=4608 + 4096)]


def test_only_the_start_of_a_huge_prompt_is_taken():
    [found] = find_long_prefixes(tasks_on_a_system_prompt(system=100_000, task=0, reply=100, tasks=1))
    assert found.length == long_prefixes.LONGEST


@pytest.mark.parametrize(("prompt", "reply"), [(1023, 4000), (1024, 255)])
def test_a_short_prompt_or_few_rows_have_none(prompt, reply):
    assert not find_long_prefixes(tasks_on_a_system_prompt(system=0, task=prompt, reply=reply))


@given(TREES, st.sampled_from([0, 33, 40]))
def test_each_row_gets_each_of_its_ancestors_once(tree, stem):
    forest = replace(forest_of([*datums_of(paths_of(tree)), *datums_of([[2], [2, 1]])]), stem=stem)
    rows = np.arange(len(forest.positions))
    sees = (rows <= rows[:, None]) & (rows[:, None] < forest.subtree_ends) & (rows[:, None] >= stem)
    by_cudnn, by_queries, by_keys = np.zeros((3, *sees.shape), int)
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_small_sizes(monkeypatch)
        prefixes = find_long_prefixes(forest)
        for prefix in prefixes:
            ancestors = (rows <= prefix.last_row) & (prefix.last_row < forest.subtree_ends)
            assert ancestors.sum() == prefix.length
            for chunk in prefix.chunks():
                by_cudnn[chunk] += ancestors
    for start, end, first, prefix_length in query_table(forest, prefixes):
        path = forest.paths[start:]
        for position in range(first, min(first + 128, end)):
            by_queries[path[position], path[prefix_length : position + 1]] += 1
    blocks, viewers = key_tables(forest, None, prefixes)
    for first, end, first_entry, end_entry in blocks:
        for start, stop in viewers[first_entry:end_entry]:
            by_keys[start:stop, first:end] += sees[start:stop, first:end]
    assert np.array_equal(by_cudnn + by_queries, sees)
    assert np.array_equal(by_cudnn + by_keys, sees)


@pytest.mark.parametrize("has_sinks", [False, True])
def test_attention(calls, has_sinks):
    check_attention(TWO_TASKS, torch.device("cpu"), (2, 1, 16), None, torch.float32, 1e-5, has_sinks)
    assert calls == [(48, 64), (16, 64), (48, 64)] * 2


def test_attention_after_a_stem(calls):
    forest = Forest(lengths=np.array([100, 105]), shared=np.array([0, 75]), stem=70)
    check_attention(forest, torch.device("cpu"), (4, 2, 16), None, torch.float32, 1e-5)
    assert calls == [(48, 64)] * 2


def test_the_exact_mode_leaves_them_to_cudnn_only_backward(calls, monkeypatch):
    monkeypatch.setattr(exact, "ENABLED", True)
    check_attention(TWO_TASKS, torch.device("cpu"), (1, 1, 16), None, torch.float32, 1e-5)
    assert len(calls) == 3


def test_a_window_has_none(calls):
    check_attention(TWO_TASKS, torch.device("cpu"), (1, 1, 16), 40, torch.float32, 1e-5)
    assert not calls


def test_nan_stays_inside_its_tree(calls):
    forest = Forest(lengths=np.array([50, 50] * 2), shared=np.array([0, 33] * 2))
    qkv = torch.randn(2 * 67, 3, 16)
    qkv[:67] = torch.nan
    output = packed_attention(*qkv.requires_grad_().split(1, dim=1), TreePacking(forest, qkv.device))
    (grad,) = torch.autograd.grad(output, qkv, output.detach())
    assert calls == [(32, 32)] * 4
    for result in (output, grad):
        assert result.isnan().flatten(1).any(dim=1).tolist() == [True] * 67 + [False] * 67


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(16, 8, 128), (8, 1, 64), (4, 2, 256)])
def test_attention_by_cudnn(sizes, monkeypatch):
    """On another GPU than Hopper, or with heads that are too wide for its cuDNN, Triton computes it all."""
    device = torch.device("cuda")
    forest = tasks_on_a_system_prompt(system=800, task=300, reply=700, tasks=2, replies=3)
    q, k = (torch.zeros(2048, heads, sizes[2], dtype=torch.bfloat16, device=device) for heads in sizes[:2])
    if torch.cuda.get_device_capability(device)[0] == 9 and sizes[2] <= 128:
        assert TreePacking(forest, device).tables(None, q, k).prefixes is not None
    check_attention(forest, device, sizes, None, torch.bfloat16, 1e-2)
    check_attention(replace(forest, stem=790), device, sizes, None, torch.bfloat16, 1e-2, has_sinks=True)
    monkeypatch.setattr(exact, "ENABLED", True)
    check_attention(forest, device, sizes, None, torch.bfloat16, 1e-2)
