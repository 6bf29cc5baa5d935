"""What gets compiled: no weights as constants, no copy of the cache, and nothing new once a workload has run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import core

from tests.backends.jax.tools import add_model, make_backend, make_layout, sample
from tests.contract.tools import (
    FULL,
    FULL_VALUE,
    LORA,
    VALUE,
    Tenant,
    expected_pass,
    frozen_reference,
    make_examples,
    make_job,
    trained_weights,
)
from tests.support.models import tiny_model
from tests.support.worker import Worker
from tinsmith.backends.jax import decoding
from tinsmith.backends.jax.layout import Compiled
from tinsmith.protocol import commands
from tinsmith.protocol.sampling import PromptScoring
from tinsmith.protocol.training import Adam, Segment

pytestmark = pytest.mark.slow
LOWERING = "/jax/core/compile/jaxpr_to_mlir_module_duration"


def largest_constant(value):
    """In numbers, among all that a traced function and the functions inside it hold."""
    if isinstance(value, core.Literal):
        return np.size(value.val)
    if isinstance(value, tuple | list):
        return max(map(largest_constant, value), default=0)
    if not hasattr(value, "eqns"):
        return 0
    inner = [[*equation.invars, *equation.params.values()] for equation in value.eqns]
    return max([largest_constant(inner), *map(np.size, getattr(value, "consts", ()))])


def test_a_captured_weight_is_found():
    weight = jnp.ones((509, 64))
    inner = jax.jit(lambda x: x @ weight.T)
    assert largest_constant(jax.jit(lambda x: jax.lax.map(inner, x)).trace(np.ones((2, 64))).jaxpr) == weight.size


def test_no_traced_function_holds_a_weight(monkeypatch):
    folder, constants = tiny_model("qwen3"), {}

    def trace_only(function, layout, *args):
        traced = function.jitted.trace(layout, *args)
        name = function.jitted.__name__
        constants[name] = max(constants.get(name, 0), largest_constant(traced.jaxpr))
        return jax.tree.map(lambda shape: jax.device_put(np.zeros(shape.shape, shape.dtype)), traced.out_info)

    monkeypatch.setattr(Compiled, "__call__", trace_only)
    layout = make_layout(folder)
    assert layout.arch.tied_embeddings
    backend = make_backend(folder, layout)
    for spec in (LORA, FULL, VALUE, FULL_VALUE):
        backend.trainer.create("model", spec)
        backend.trainer.run([Segment("model", make_examples(folder, spec, lengths=(9,)))], backward=True)
        backend.trainer.step("model", Adam(), 1)
        if spec.head == "logits":
            backend.sampler.publish("snapshot", spec, backend.trainer.weights("model"))
            sample(backend, make_job("snapshot", max_tokens=1, num_samples=2, top_k=3, scoring=PromptScoring(top_k=2)))
        backend.trainer.delete("model")
    assert {"forward", "backward", "adamw", "advance", "output_layer", "draw"} <= constants.keys()
    # The smallest weight is a head's norm.
    assert max(constants.values()) <= layout.arch.layers[0].mixer.head_dim, constants


def test_decoding_updates_the_cache_in_place(monkeypatch):
    folder, seen = tiny_model("qwen3"), []
    advance = decoding.advance

    def measured(layout, weights, cache, *rest):
        memory = advance.jitted.lower(layout, weights, cache, *rest).compile().memory_analysis()
        seen.append((memory, cache[0].nbytes))
        return advance(layout, weights, cache, *rest)

    monkeypatch.setattr(decoding, "advance", measured)
    layout = make_layout(folder)
    sample(make_backend(folder, layout), make_job(prompt=1, max_tokens=1))
    ((memory, array_bytes),) = seen
    assert memory.alias_size_in_bytes == 2 * array_bytes
    assert memory.temp_size_in_bytes < array_bytes / layout.arch.num_layers


def assert_near_float32(folder, scores, gradients, job, completion):
    """For bfloat16: rounding gives errors of a few hundredths, and a mistake gives errors near 1."""
    expected = expected_pass(folder, LORA)
    assert np.abs(scores - expected.scores).mean() < 0.05
    for name, gradient in expected.gradients.items():
        assert np.linalg.norm(gradients[name] - gradient) < 0.15 * np.linalg.norm(gradient), name
    logprobs = frozen_reference(folder, LORA).logprobs(np.concatenate([job.prompt, completion.tokens[:-1]]))
    chosen = logprobs[len(job.prompt) - 1 :][np.arange(job.max_tokens), completion.tokens]
    assert np.abs(completion.logprobs - chosen).mean() < 0.05


@pytest.mark.parametrize("variant", ["llama-linear", pytest.param("gpt-oss", marks=pytest.mark.long)])
def test_an_accelerators_path_is_right_and_compiles_only_on_its_first_run(request, variant):
    # The published limit. At the tiny model's, rounding takes many activations past the clamp, where gradients jump.
    overrides = dict(swiglu_limit=7.0) if variant == "gpt-oss" else {}
    folder = tiny_model(variant, num_hidden_layers=2, max_position_embeddings=256, **overrides)
    lowered = []
    layout = make_layout(folder, "bfloat16", True, row_lengths=(32, 128), decode_sizes=(4,), compile_ahead=True)
    backend = make_backend(folder, layout)

    def note(event, *_, **details):
        lowered.extend([details] * (event == LOWERING))

    def run_workload(lengths_by_model, prompts):
        for model_id in lengths_by_model:
            add_model(backend, folder, model_id, LORA)
        segments = [Segment(name, make_examples(folder, LORA, **own)) for name, own in lengths_by_model.items()]
        scores = backend.trainer.run(segments, backward=True)[0]
        gradients = dict(backend.trainer.read(segments[0].model_id, "gradients"))
        jobs = []
        for number, (model_id, prompt) in enumerate(zip(lengths_by_model, prompts, strict=True), 1):
            backend.sampler.publish(model_id, LORA, backend.trainer.weights(model_id))
            backend.trainer.step(model_id, Adam(1e-3 * number, grad_clip_norm=number - 1), number)
            jobs.append(make_job(model_id, prompt, max_tokens=8, num_samples=1 + number))
        return scores, gradients, jobs[0], sample(backend, *jobs)[0].completions[1]

    jax.monitoring.register_event_duration_secs_listener(note)
    request.addfinalizer(lambda: jax.monitoring.unregister_event_duration_listener(note))
    assert_near_float32(folder, *run_workload({"first": {}}, [45]))
    assert lowered
    lowered.clear()
    run_workload({"short": {"lengths": (3,)}}, [2])
    run_workload({"long": {"lengths": (120, 100, 7)}, "other": {"lengths": (31, 2)}}, [150, 1])
    assert lowered == []


@pytest.mark.gpu
@pytest.mark.parametrize("enforce_eager", [False, True])
def test_bfloat16_on_a_gpu(enforce_eager):
    folder, env = tiny_model("qwen3"), {"JAX_PLATFORMS": "cuda", "XLA_FLAGS": ""}
    with Worker(folder, "jax", env=env, settings={"dtype": "bfloat16"}, enforce_eager=enforce_eager) as worker:
        tenant = Tenant(worker, LORA)
        tenant.load(worker.checkpoint(LORA, trained_weights(folder, LORA)), "weights")
        scores, job = tenant.run(make_examples(folder, LORA)), make_job(tenant.publish(), 150, 60, num_samples=2)
        completion = worker.call(commands.Sample(job)).completions[1]
        assert_near_float32(folder, scores, tenant.read("gradients"), job, completion)
