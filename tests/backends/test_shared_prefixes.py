"""Random trees of datums give the same scores and gradients whether or not their prefixes are shared."""

import contextlib
import functools
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.contract.tools import FULL, LORA, VALUE, assert_scores_close, assert_tensors_close
from tests.support.images import END, START, join, picture
from tests.support.models import VOCAB, tiny_model
from tests.support.tenants import backend_for
from tests.support.trees import NESTED, TREES, paths_of, plain_examples, words_of
from tinsmith.backends import warm_up
from tinsmith.backends.fsdp import micro_batches
from tinsmith.batching.planner import share_prefixes
from tinsmith.batching.slices import count_rows, whole_slices
from tinsmith.families import read_description
from tinsmith.losses import LOSSES
from tinsmith.models.loading import map_base
from tinsmith.protocol.images import moved
from tinsmith.protocol.training import Examples, Segment
from tinsmith.weights.parameters import trainable_shapes

PICTURES = {0: picture(224, 160, seed=0), 1: picture(224, 160, seed=1), 3: picture(64, 160)}
"""The parts that begin with one. The first two have the same 35 tokens, enough to share but for their digests."""
REQUESTS = [
    dict(loss="cross_entropy"),
    dict(loss="cross_entropy", width=3),
    dict(loss="gspo"),
    dict(loss="importance_sampling", temperature=0.7, entropy=0.5),
]


@functools.cache
def trainers(variant, **config):
    """One that shares prefixes, and one that does not."""
    options = (config, config | {"share_prefixes": False})
    return [backend_for(tiny_model(variant), "float32", **each).trainer for each in options]


def request_for(paths, with_images, seed, loss, width=1, temperature=1.0, entropy=None):
    """Every token has a weight, shared or not. Most targets are the next token, and the others differ by datum."""
    generator = np.random.default_rng(seed)
    datums = []
    images = []
    for path in paths:
        chunks = []
        for part in path:
            if with_images and part in PICTURES:
                chunks += [[START], PICTURES[part], [END]]
            chunks.append(words_of(part))
        tokens, own_images = join(*chunks) if with_images else (np.concatenate(chunks), ())
        images += moved(own_images, sum(map(len, datums)))
        datums.append(tokens)
    tokens = np.concatenate(datums).astype(np.int32)
    targets = (np.roll(tokens, -1)[:, None] + np.arange(width)) % VOCAB
    targets = np.where(generator.random(targets.shape) < 0.1, generator.integers(VOCAB, size=targets.shape), targets)
    names = [*LOSSES[loss].inputs, *LOSSES[loss].optional_inputs, *["entropy_weights"] * (entropy is not None)]
    inputs = {name: generator.normal(0.5, 1, targets.shape) for name in names}
    if "logprobs" in inputs:
        inputs["logprobs"] -= 7
    if "sequence_ratio_mask" in inputs:
        inputs["sequence_ratio_mask"] = np.ones(targets.shape)
    config = dict.fromkeys(LOSSES[loss].config, 1e3) | ({"clip_low_threshold": 0.0} if loss == "gspo" else {})
    inputs = {name: values.astype(np.float32) for name, values in inputs.items()}
    lengths = np.int32([len(datum) for datum in datums])
    targets = np.int32(targets * (loss != "value"))
    return Examples(lengths, tokens, targets, loss, config, inputs, temperature, entropy, tuple(images))


@functools.cache
def weights_of(variant, spec, seed):
    folder = tiny_model(variant)
    arch = read_description(folder)
    base = map_base(folder, arch)
    generator = np.random.default_rng(seed)
    shapes = trainable_shapes(arch, spec)
    return {name: base.get(name, 0) + np.float32(generator.normal(0, 0.04, shape)) for name, shape in shapes.items()}


def outcome(trainer, variant, spec, segments):
    """The scores of a pass, and each tenant's gradients."""
    model_ids = sorted({segment.model_id for segment in segments})
    with contextlib.ExitStack() as stack:
        for seed, model_id in enumerate(model_ids):
            trainer.create(model_id, spec)
            stack.callback(trainer.delete, model_id)
            trainer.write(model_id, "weights", weights_of(variant, spec, seed).items())
        scores = trainer.run(segments, backward=True)
        return scores, [dict(trainer.read(model_id, "gradients")) for model_id in model_ids]


def compare(variant, spec, segments, **config):
    together, apart = (outcome(trainer, variant, spec, segments) for trainer in trainers(variant, **config))
    for got, wanted in zip(together[0], apart[0], strict=True):
        assert_scores_close(got, wanted)
    for got, wanted in zip(together[1], apart[1], strict=True):
        assert_tensors_close(got, wanted)


def check_tree(variant, tree, spec, requests, **config):
    """One tenant sends the datums in two requests. Another sends the first datum too, and must not share it."""
    paths = paths_of(tree, prompt=(3, 2))
    if spec.head == "value":
        requests = [dict(loss="value")] * 2
    with_images = variant == "qwen3.5"
    middle = len(paths) // 2
    segments = [
        Segment("a", request_for(paths[middle:], with_images, 0, **requests[0])),
        Segment("b", request_for(paths[:1], with_images, 1, **requests[0])),
        Segment("a", request_for(paths[:middle], with_images, 2, **requests[1])),
    ]
    assert any(part.shared for part in share_prefixes(whole_slices(segments)))
    compare(variant, spec, segments, **config)


CASES = dict(
    tree=TREES,
    spec=st.sampled_from([LORA, FULL, VALUE]),
    requests=st.lists(st.sampled_from(REQUESTS), min_size=2, max_size=2),
)
EVERYTHING = ((0, [0, 2]), (0, [1, 2]), (1, []), (0, []), (1, [3]))
"""Two pictures in one place, a duplicate, and datums that are prefixes of others."""


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["qwen2-windows", "qwen3.5"])
@settings(max_examples=8)
@example(EVERYTHING, FULL, REQUESTS[1::2])
@example(EVERYTHING, LORA, REQUESTS[::2])
@given(**CASES)
def test_random_trees(variant, tree, spec, requests):
    check_tree(variant, tree, spec, requests)


@pytest.mark.long
@pytest.mark.parametrize(
    ("variant", "config"),
    [
        ("qwen3", {}),
        ("gpt-oss", {}),
        ("mistral", dict(max_tokens_per_micro_batch=200, gradient_checkpointing=True)),
        ("qwen3.5", dict(train_micro_batch_size=3, gradient_checkpointing=True)),
    ],
)
@settings(max_examples=40)
@given(**CASES)
def test_more_random_trees(variant, config, tree, spec, requests):
    check_tree(variant, tree, spec, requests, **config)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["qwen3", "qwen2-windows", "qwen3.5"])
@settings(max_examples=10)
@given(**CASES)
def test_random_trees_on_a_gpu(variant, tree, spec, requests):
    check_tree(variant, tree, spec, requests, enforce_eager=True)


@pytest.fixture
def computed_rows(monkeypatch):
    """The rows of each micro-batch. One of over `computed_rows.limit` runs out of memory."""

    class Rows(list):
        limit = np.inf

    def run_eagerly(decoder, batch, *others, real=micro_batches.run_eagerly, **options):
        if len(batch) > rows.limit:
            raise torch.OutOfMemoryError
        rows.append(len(batch))
        return real(decoder, batch, *others, **options)

    rows = Rows()
    monkeypatch.setattr(micro_batches, "run_eagerly", run_eagerly)
    return rows


def test_a_prompt_that_is_longer_than_a_micro_batch_is_computed_once(computed_rows):
    prompt = np.random.default_rng(0).integers(VOCAB, size=1100).tolist()
    compare("qwen3", LORA, [Segment("a", plain_examples([prompt + [reply] * 10 for reply in range(3)]))])
    assert computed_rows == [1130, 1110, 1110, 1110]


def test_a_group_that_runs_out_of_memory_is_split(computed_rows):
    segments = [Segment("a", plain_examples(NESTED))]
    computed_rows.limit = 250
    assert count_rows(share_prefixes(whole_slices(segments))) > computed_rows.limit
    compare("qwen3", LORA, segments)


def test_a_group_that_fits_a_graph_is_computed_apart_by_it(monkeypatch):
    trainer, _ = trainers("qwen3")
    batches = []

    def run(batch, runs):
        batches.append((len(batch), batch.forest, [rows for _, rows in runs]))
        return micro_batches.run_eagerly(trainer._decoder, batch, runs, backward=True, recompute=False)

    # Only a GPU can capture one.
    graph = Mock(rows=128, holds=lambda lengths, runs: lengths.sum() <= 128, run=run)
    monkeypatch.setattr(trainer._runner, "graphs", [graph])
    for replies in (2, 3):
        compare("qwen3", LORA, [Segment("a", plain_examples([[*range(50), reply] for reply in range(replies)]))])
    assert batches == [(128, None, [102])]


def test_warming_up_takes_both_kinds_of_kernel(monkeypatch):
    passes = []
    trainer, _ = trainers("qwen3")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(trainer, "run", lambda segments, backward: passes.append(segments))
    warm_up.warm_up(trainer, replace(LORA, rank=1), 32768)
    shares = [any(part.shared for part in share_prefixes(whole_slices(segments))) for segments in passes]
    assert shares == [False, False, True]
