"""The whole GPU path (Triton kernels, CUDA graphs, bfloat16) against transformers + PEFT on the same device."""

import gc
from typing import get_args

import numpy as np
import pytest
import torch

from tests.contract import tools
from tests.contract.experts import as_datums
from tests.support.models import tiny_model
from tests.support.reference import Reference
from tests.support.sampling import finish
from tests.support.tenants import add_tenant, backend_for, distance, flat
from tinsmith.batching.packed import positions_in
from tinsmith.protocol.sampling import SampleJob
from tinsmith.protocol.training import Adam, Segment
from tinsmith.weights.parameters import ModelSpec, Part

pytestmark = pytest.mark.gpu

WIDE = dict(
    vocab_size=32000,
    hidden_size=1024,
    intermediate_size=3072,
    num_hidden_layers=6,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=128,
    initializer_range=0.02,
)
PUBLISHED_HEADS = dict(
    WIDE,
    num_hidden_layers=4,
    num_key_value_heads=4,
    head_dim=256,
    linear_num_key_heads=16,
    linear_num_value_heads=32,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    rms_norm_eps=1e-6,
    rope_parameters=dict(rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25, mrope_section=[11, 11, 10]),
)
"""Those of Qwen3.5-4B."""
SIZES = {
    "qwen3": WIDE,
    "qwen3.5": PUBLISHED_HEADS,
    **{variant: {} for variant in ("qwen2", "llama", "qwen2-windows", "qwen3-moe", "qwen3.5-moe")},
    "gpt-oss": dict(swiglu_limit=7.0),  # As published. Older transformers takes no other.
}
LARGE_BATCH = [700, 129, 1500, 64]
BATCHES = {
    "graph": ([31, 1, 200], (8, 48)),
    "eager": (LARGE_BATCH, (8, 48)),
    "fused": (LARGE_BATCH, (8, 32)),
    "widened": (4 * LARGE_BATCH, (32,)),
}
"""The lengths of the datums, and the tenants' ranks. Only ranks of up to 32 take the fused MLP."""
PROMPT_TOKENS = 300
REPLY_TOKENS = 150


@pytest.fixture(autouse=True)
def empty_device():
    yield
    gc.collect()
    torch.cuda.empty_cache()


def reference(folder, spec, weights, examples, dtype):
    """Logprobs and flat gradients. As PEFT does by default, the adapter stays in float32."""
    peft = Reference(folder, spec, weights)
    for parameter in peft.model.cuda().parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
    tokens, targets = (torch.tensor(ids, device="cuda").long() for ids in (examples.tokens, examples.targets))
    logits = torch.cat([peft.model(own[None]).logits[0] for own in tokens.split(examples.lengths.tolist())])
    scores = logits.float().log_softmax(-1).gather(1, targets)
    scores.backward(-torch.tensor(examples.inputs["weights"], device="cuda"))
    return scores.detach().cpu().numpy(), flat({name: p.grad.cpu().numpy() for name, p in peft.parameters.items()})


def trained_together(folder, trainer, lengths, ranks):
    """For each of the tenants in one pass: what the reference needs, then its own logprobs and gradients."""
    tenants = [add_tenant(trainer, folder, rank, lengths) for rank in ranks]
    scores = trainer.run([segment for *_, segment in tenants], backward=True)
    for (spec, weights, segment), own in zip(tenants, scores, strict=True):
        yield (folder, spec, weights, segment.examples), (own, flat(trainer.read(segment.model_id, "gradients")))
        trainer.delete(segment.model_id)


def sampled(folder, backend, replies):
    """What the reference needs for a group of replies, and the logprobs with which they were drawn."""
    spec, weights, segment = add_tenant(backend.trainer, folder, 8, [PROMPT_TOKENS])
    backend.sampler.publish("snapshot", spec, backend.trainer.weights(segment.model_id))
    backend.trainer.delete(segment.model_id)
    prompt = segment.examples.tokens
    (result,) = finish(backend.sampler, [SampleJob("snapshot", prompt, REPLY_TOKENS, seed=0, num_samples=replies)])
    examples = as_datums([np.append(prompt, reply.tokens) for reply in result.completions])
    return (folder, spec, weights, examples), np.concatenate([reply.logprobs for reply in result.completions])


@pytest.mark.parametrize("variant", SIZES)
def test_bfloat16_is_within_twice_transformers_error(variant):
    folder = tiny_model(variant, **SIZES[variant])
    backend = backend_for(folder)
    is_dense = variant in ("qwen3", "qwen2", "llama", "qwen2-windows")
    assert (backend.capabilities.graph_limits.tokens > 0) == is_dense
    ratios = {}
    for path, batch in BATCHES.items():
        for case, own in trained_together(folder, backend.trainer, *batch):
            exact, theirs = reference(*case, torch.float32), reference(*case, torch.bfloat16)
            for i, name in enumerate(["logprobs", "gradients"]):
                ratios[f"{path} {case[1].rank} {name}"] = distance(own[i], exact[i]) / distance(theirs[i], exact[i])

    for replies in 8, 32:  # Each takes other kernels.
        case, own = sampled(folder, backend, replies)
        is_reply = positions_in(case[-1].lengths) >= PROMPT_TOKENS - 1
        exact, theirs = (reference(*case, dtype)[0][is_reply, 0] for dtype in (torch.float32, torch.bfloat16))
        ratios[f"{replies} sampled logprobs"] = distance(own, exact) / distance(theirs, exact)
    print(f"{variant}, error over transformers' own:", ", ".join(f"{key} {ratio:.2f}" for key, ratio in ratios.items()))
    assert all(ratio <= 2 for ratio in ratios.values()), ratios


@pytest.mark.parametrize("variant", ["qwen3", "qwen3-yarn", "qwen2-windows"])
def test_float32_matches_also_after_a_stay_in_host_memory(variant):
    folder = tiny_model(variant)
    backend = backend_for(folder, "float32", max_lora_adapters=1, offload=True)
    trainer, sampler = backend.trainer, backend.sampler
    for batch in BATCHES.values():
        for case, (scores, gradients) in trained_together(folder, trainer, *batch):
            exact = reference(*case, torch.float32)
            np.testing.assert_allclose(scores, exact[0], atol=1e-4)
            assert distance(gradients, exact[1]) < 1e-4

    spec, weights, segment = add_tenant(trainer, folder, 4, [40])
    peft, adam = Reference(folder, spec, weights), Adam(1e-2, eps=1e-3, grad_clip_norm=1.0)
    for number in (1, 2):
        np.testing.assert_allclose(trainer.run([segment], True)[0], peft.run(segment.examples, True), atol=1e-4)
        if number == 1:
            trainer.idle()
        assert trainer.step("4", adam, number) == pytest.approx(peft.step(adam), rel=1e-4)
    sampler.publish("snapshot", spec, trainer.weights("4"))
    sampler.submit(1, SampleJob("snapshot", segment.examples.tokens, 30, seed=0, temperature=0))
    while not (events := sampler.step()):
        pass
    assert events[0][1].completions[0].tokens.tolist() == peft.greedy(segment.examples.tokens, 30)


@pytest.mark.parametrize("variant", ["qwen3", "llama-linear"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_full_weights_train_survive_offloading_and_are_sampled(variant, dtype, tolerance):
    folder = tiny_model(variant)
    backend, base = backend_for(folder, dtype, offload=True), tools.trained_weights(folder, tools.FULL)
    trainer, sampler = backend.trainer, backend.sampler
    trainer.create("full", tools.FULL)
    trainer.write("full", "weights", base.items())
    outcomes = tools.expected_steps(folder, tools.FULL)
    for number, (adam, expected) in enumerate(zip(tools.STEPS, outcomes, strict=True), 1):
        (scores,) = trainer.run([Segment("full", expected.examples)], True)
        assert distance(scores, expected.scores) < tolerance / 10
        trainer.idle()
        assert distance(flat(trainer.read("full", "gradients")), flat(expected.gradients)) < tolerance
        assert trainer.step("full", adam, number) == pytest.approx(expected.norm, rel=tolerance)

        sampler.publish("snapshot", tools.FULL, trainer.weights("full"))  # The third inherits the first one's graphs.
        sampler.submit(number, job := tools.make_job("snapshot"))
        while not (events := sampler.step()):
            pass
        (reply,) = events[0][1].completions
        exact = Reference(folder, tools.FULL, dict(trainer.read("full", "weights")))
        logprobs = exact.logprobs(np.concatenate([job.prompt, reply.tokens[:-1]]))[len(job.prompt) - 1 :]
        assert distance(reply.logprobs, logprobs[np.arange(len(logprobs)), reply.tokens]) < tolerance / 10


def test_saving_an_adapter_pins_no_further_memory():
    folder = tiny_model("qwen3", **WIDE)
    trainer = backend_for(folder).trainer
    trainer.create("model", ModelSpec(rank=100))
    pinned = torch.cuda.host_memory_stats()["num_host_alloc"]
    copies = [dict(trainer.read("model", part)) for part in get_args(Part)]
    assert all(copies)
    assert torch.cuda.host_memory_stats()["num_host_alloc"] == pinned > 0
