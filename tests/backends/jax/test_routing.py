"""How experts are chosen, where they lie, and what they cost."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.backends.jax.tools import SPARE_BYTES, make_backend, make_layout, sample
from tests.contract.tools import FULL, LORA, make_examples, make_job
from tests.support.models import tiny_model
from tinsmith.backends.base import Ranks
from tinsmith.backends.jax import build_on, decoding
from tinsmith.backends.jax.adapters import NO_SLOT, ByBlock
from tinsmith.backends.jax.blocks import Experts
from tinsmith.backends.jax.devices import choose_layout, start_jax
from tinsmith.families import read_description
from tinsmith.protocol.settings import BackendConfig, WorkerSettings
from tinsmith.protocol.training import Adam, Segment

pytestmark = pytest.mark.slow


def test_the_router_tells_apart_scores_that_are_equal_in_bfloat16():
    layout = make_layout(tiny_model("gpt-oss"), "bfloat16")
    layer = layout.arch.layers[0]
    weights = {tensor.local_name: np.zeros(tensor.shape, jnp.bfloat16) for tensor in layer.tensors(0)}
    weights["mlp.router.weight"][:, 0] = 1
    weights["mlp.router.weight"][[6, 3], 1] = 2**-10, 2**-11
    block = Experts(layout, layer.mlp, ByBlock(None, np.int32([[NO_SLOT]])))
    x = np.ones((1, 1, layout.arch.hidden_size), jnp.bfloat16)
    chosen = jax.jit(lambda weights, x: block.packed(weights, x, None)[1])(weights, x)
    assert chosen.tolist() == [[[6, 3]]]


@pytest.mark.long
def test_a_decoding_step_neither_multiplies_nor_copies_the_experts_that_it_does_not_use(monkeypatch):
    advance, programs = decoding.advance, []

    def measured(layout, *arguments):
        programs.append(advance.jitted.lower(layout, *arguments).compile())
        return advance(layout, *arguments)

    monkeypatch.setattr(decoding, "advance", measured)
    for count in (8, 128):
        folder = tiny_model("gpt-oss", num_local_experts=count, num_hidden_layers=2, intermediate_size=128)
        sample(make_backend(folder, make_layout(folder)), make_job(prompt=1, max_tokens=1))
    few, many = programs
    assert many.cost_analysis()["flops"] < 1.5 * few.cost_analysis()["flops"]
    one_stack_bytes = 128 * 128 * 64 * 4
    assert many.memory_analysis().temp_size_in_bytes < one_stack_bytes / 4


def expert_shards(folder, examples):
    """After some work at EP2: the dimensions of each array of experts, and how many experts one device has of it."""
    config = BackendConfig(expert_parallel_size=2)
    settings = WorkerSettings(str(folder), "jax", config, "float32")
    start_jax(config, Ranks())
    layout, _ = choose_layout(settings, read_description(folder))
    backend = build_on(layout, 10 * SPARE_BYTES, settings, folder)
    for model_id, spec in (("adapter", LORA), ("whole", FULL)):
        backend.trainer.create(model_id, spec)
        backend.trainer.run([Segment(model_id, examples)], True)
        backend.trainer.step(model_id, Adam(), 1)
        backend.sampler.publish(model_id, spec, backend.trainer.weights(model_id))
    sample(backend, make_job("adapter", max_tokens=1))
    stacks = [array for array in jax.live_arrays() if array.ndim >= 4 and array.shape[1] == 8]
    return [(array.ndim, array.sharding.shard_shape(array.shape)[1]) for array in stacks]


@pytest.mark.long
def test_a_device_holds_only_its_own_experts_and_their_adapters():
    folder = tiny_model("gpt-oss")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:  # This one has one device.
        shards = fresh_process.submit(expert_shards, folder, make_examples(folder, LORA)).result()
    # Three projections each: the base, a snapshot and two tenants' four parts; and trainer's and sampler's slots.
    assert sorted(shards) == [(4, 4)] * 3 * 10 + [(5, 4)] * 3 * 2
