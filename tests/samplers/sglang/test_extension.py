"""What can be tested of the extension without SGLang."""

import importlib.metadata

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tinsmith.kernels.sampling import _cut
from tinsmith.samplers.sglang import abilities, dialect
from tinsmith.samplers.sglang.extension import tinsmith_sglang
from tinsmith.samplers.sglang.extension.tinsmith_sglang import apply_cuts

EVERY_TOKEN = 2**30
"""SGLang's top-k for a request that has none."""
TOP_KS = st.sampled_from([2, 3, 7, EVERY_TOKEN])
TOP_PS = st.sampled_from([dialect.NARROWEST_TOP_P, 0.31, 0.83, 1.0])


@given(st.integers(0, 1000), st.lists(st.tuples(TOP_KS, TOP_PS), min_size=1, max_size=4))
def test_the_cuts_keep_the_tokens_that_the_built_in_sampler_keeps(seed, cuts):
    """The logits are whole numbers, so that many tie."""
    logits = torch.randint(6, (len(cuts), 12), generator=torch.Generator().manual_seed(seed)).float()
    probs = logits.softmax(dim=1)
    top_k, top_p = (torch.tensor(column) for column in zip(*cuts, strict=True))
    least = torch.tensor([_cut(row, torch.tensor(1.0), *cut) for row, cut in zip(logits, cuts, strict=True)])
    assert torch.equal(apply_cuts(probs, top_k, top_p), probs * (logits >= least[:, None]))


def test_a_greedy_row_keeps_the_first_of_a_tie():
    probs = torch.tensor([[0.0, 0.5, 0.5]])
    assert apply_cuts(probs, torch.tensor([1]), torch.tensor([1.0])).tolist() == [[0.0, 0.5, 0.0]]


def test_another_version_is_refused_with_those_that_work(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda package: "1.1.0")
    with pytest.raises(SystemExit, match=r"error: .* works with SGLang 1\.0\.x, and this is SGLang 1\.1\.0"):
        tinsmith_sglang.main()


def test_the_dialect_knows_this_extension():
    assert (tinsmith_sglang.MODEL_NAME, tinsmith_sglang.SERIES) == (dialect.EXTENDED_MODEL, abilities.SERIES)
