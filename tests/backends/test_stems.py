"""A group that is too large for the activations' memory is trained in parts, on one stem, with the same results."""

import contextlib
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.backends.test_shared_prefixes import EVERYTHING, REQUESTS, compare, request_for, trainers
from tests.contract.tools import LORA, VALUE
from tests.support.models import tiny_model
from tests.support.trees import TREES, group, paths_of, plain_examples
from tinsmith.backends.fsdp import stem, trunk
from tinsmith.backends.fsdp import trainer as fsdp_trainer
from tinsmith.batching import stems
from tinsmith.batching.stems import Room
from tinsmith.families import read_description
from tinsmith.models import decoder
from tinsmith.protocol.training import ROUTES, Segment

ONE_BATCH = dict(max_tokens_per_micro_batch=10_000)


@contextlib.contextmanager
def with_room_for(tokens, variant, **config):
    """The sharing trainer keeps this many tokens' activations. Yields the rows of each stem and part."""
    trainer, _ = trainers(variant, **config)
    rows = []

    def final_states(model, batch, *others, real=stem.final_states):
        rows.append(len(batch))
        return real(model, batch, *others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer, "_plan", replace(trainer._plan, activation_tokens=tokens, micro_batch_tokens=tokens))
        patch.setattr(stem, "final_states", final_states)
        yield rows


def check_tree(variant, tree, spec, requests, **config):
    """The longest datum only just fits, and parts are chosen however small they are."""
    paths = [*paths_of(tree, prompt=(3, 2)), [3, 2, 6, 4], [3, 2, 4, 6]]
    if spec.head == "value":
        requests = [dict(loss="value")] * 2
    halves = enumerate(zip((paths[::2], paths[1::2]), requests, strict=True))
    segments = [Segment("a", request_for(own, variant == "qwen3.5", seed, **rest)) for seed, (own, rest) in halves]
    longest = max(int(segment.examples.lengths.max()) for segment in segments)
    config |= ONE_BATCH
    with with_room_for(longest, variant, **config) as rows, pytest.MonkeyPatch.context() as patch:
        patch.setattr(stems, "RECOMPUTING", 1000)
        patch.setattr(fsdp_trainer, "room_for", lambda *_: Room(longest, gain=1))
        compare(variant, spec, segments, **config)
    assert len(rows) >= 3


CASES = dict(
    tree=TREES,
    spec=st.sampled_from([LORA, VALUE]),
    requests=st.lists(st.sampled_from(REQUESTS), min_size=2, max_size=2),
)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["qwen2-windows", "qwen3.5", "gpt-oss"])
@settings(max_examples=5)
@example(EVERYTHING, LORA, REQUESTS[::2])
@given(**CASES)
def test_random_trees(variant, tree, spec, requests):
    check_tree(variant, tree, spec, requests)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["qwen2-windows", "qwen3.5"])
@settings(max_examples=5)
@given(**CASES)
def test_random_trees_on_a_gpu(variant, tree, spec, requests):
    check_tree(variant, tree, spec, requests, enforce_eager=True)


def test_a_long_prompt_is_computed_once_for_all_the_parts():
    with with_room_for(400, "qwen3") as rows:
        compare("qwen3", LORA, [Segment("a", plain_examples(group(prompt=150, replies=5, length=90)))])
    assert rows == [150, 180, 180, 90]


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_choice_of_gradient_checkpointing_is_kept(recomputes):
    config = dict(gradient_checkpointing=recomputes)
    with with_room_for(400, "qwen3", **config) as rows:
        compare("qwen3", LORA, [Segment("a", plain_examples(group(prompt=150, replies=6, length=90)))], **config)
    assert rows == []


def test_a_stem_and_its_parts_replay_their_own_routes():
    examples = plain_examples(group(prompt=150, replies=6, length=90))
    mixtures = read_description(tiny_model("qwen3-moe")).mixtures
    first_choices = examples.tokens[:, None]
    routes = np.hstack([(first_choices + np.arange(each.top_k)) % each.num_experts for each in mixtures])
    examples = replace(examples, inputs=examples.inputs | {ROUTES: routes.astype(np.int16)})
    with with_room_for(400, "qwen3-moe") as rows:
        compare("qwen3-moe", LORA, [Segment("a", examples)])
    assert len(rows) > 2


def test_a_lack_of_memory_after_the_parts_leaves_no_gradient_twice(monkeypatch):
    def backward_or_fail(self, real=stem.Stem.backward):
        attempts.append(self)
        if len(attempts) == 1:
            raise torch.OutOfMemoryError
        real(self)

    attempts = []
    monkeypatch.setattr(stem.Stem, "backward", backward_or_fail)
    with with_room_for(400, "qwen3"):
        compare("qwen3", LORA, [Segment("a", plain_examples(group(prompt=150, replies=8, length=90)))])
    assert attempts


@pytest.mark.parametrize("prompt", [150, 400], ids=["on a stem", "with some layers recomputed"])
def test_a_group_that_overfills_the_planned_memory_stays_whole_and_recomputes_all(prompt, monkeypatch):
    def only_with_all_recomputed(model, inputs, routing, mixers, recompute, *others, real=trunk._run_layers):
        if model is trainers("qwen3")[0]._decoder:
            attempts.append((len(inputs), recompute == 1))
            if recompute < 1:
                raise torch.OutOfMemoryError
        return real(model, inputs, routing, mixers, recompute, *others)

    attempts = []
    monkeypatch.setattr(trunk, "_run_layers", only_with_all_recomputed)
    length = (510 - prompt) // 5
    with with_room_for(400, "qwen3"):
        compare("qwen3", LORA, [Segment("a", plain_examples(group(prompt, replies=5, length=length)))])
    assert attempts == [(150 if prompt == 150 else 510, False), (510, True)]


@pytest.mark.parametrize(("tokens", "recomputed"), [(400, 0), (410, 1), (800, None)])
def test_a_long_datum_recomputes_only_the_layers_that_it_must(tokens, recomputed, monkeypatch):
    monkeypatch.setattr(decoder, "checkpoint", Mock(wraps=decoder.checkpoint))
    with with_room_for(400, "qwen3"):
        compare("qwen3", LORA, [Segment("a", plain_examples([np.arange(tokens) % 500]))])
    layers = list(trainers("qwen3")[0]._decoder.layers)
    assert [call.args[0] for call in decoder.checkpoint.call_args_list] == layers[:recomputed]


@pytest.mark.parametrize("variant", ["qwen2-windows", "qwen3.5"])
def test_parts_may_recompute_layers_too(variant, monkeypatch):
    monkeypatch.setattr(fsdp_trainer, "room_for", lambda *_: Room(kept_tokens=300, gain=2, launch_tokens=180))
    monkeypatch.setattr(decoder, "checkpoint", Mock(wraps=decoder.checkpoint))
    with with_room_for(300, variant, **ONE_BATCH) as rows:
        compare(variant, LORA, [Segment("a", plain_examples(group(prompt=150, replies=4, length=90)))], **ONE_BATCH)
    assert rows == [150, 180, 180] and decoder.checkpoint.called
