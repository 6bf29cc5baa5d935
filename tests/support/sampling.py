"""Driving the built-in sampler, and checking it against a pass that uses no cache."""

import itertools

import numpy as np
import torch

from tests.support.models import tiny_model
from tinsmith.kernels.delta_net import pack_for_delta_nets, packed_delta_net
from tinsmith.kernels.routing import Routing
from tinsmith.models.adapter import Adapter
from tinsmith.protocol.sampling import PromptScoring, SampleJob, SampleProgress
from tinsmith.samplers.builtin.runner import Limits, common_window
from tinsmith.samplers.builtin.scheduler import Scheduler
from tinsmith.samplers.builtin.torch_runner import TorchRunner
from tinsmith.weights.parameters import ModelSpec, trainable_shapes

LIMITS = dict(pages=200, page_size=4, max_sequences=16, snapshots=4, prefill_tokens=64, context_length=2048)


def random_adapter(arch, rank):
    spec, rng = ModelSpec(rank), np.random.default_rng(rank)
    shapes = trainable_shapes(arch, spec)
    return spec, [(name, 0.04 * rng.standard_normal(shape, np.float32)) for name, shape in shapes.items()]


def make_sampler(decoder, graphs=None, adapter_bytes=2**40, **limits):
    """A sampler with the snapshots "a" to "d", and their adapters."""
    limits |= dict(states=40 if decoder.arch.delta_nets else 0)
    runner = TorchRunner(
        decoder, Limits(**LIMITS | limits, window=common_window(decoder.arch)), 64, graphs, adapter_bytes
    )
    if decoder.device.type == "cuda":
        runner.warm_up()
    sampler, adapters = Scheduler(runner, tiny_model("qwen3")), {}
    for name, rank in zip("abcd", (2, 5, 8, 40), strict=True):
        spec, tensors = random_adapter(decoder.arch, rank)
        sampler.publish(name, spec, tensors)
        adapters[name] = Adapter(decoder.arch, spec, decoder.device, decoder.dtype)
        adapters[name].write(tensors)
    return sampler, adapters


def mixed_jobs():
    text = np.random.default_rng(0).integers(1, 500, 30, np.int32)
    return [
        SampleJob("a", text[:11], 20, 1, num_samples=3, top_k_logprobs=3),
        SampleJob(None, text[:11], 14, 2, temperature=0, top_k_logprobs=1),
        SampleJob("b", text[:1], 18, 3, num_samples=2, temperature=0.6, top_k=4, top_k_logprobs=4),
        SampleJob("a", text, 9, 4, num_samples=2, top_p=0.5, scoring=PromptScoring(first=10)),
        SampleJob("c", text[:9], 25, 5, num_samples=3, stop_tokens=tuple(range(40))),
        SampleJob("d", text[:6], 12, 6),
    ]


def finish(sampler, jobs, between=lambda step: None):
    """Each job's result or error."""
    for number, job in enumerate(jobs):
        sampler.submit(number, job)
    results = {}
    for step in itertools.takewhile(lambda _: sampler.busy, range(20_000)):
        results |= {number: news for number, news in sampler.step() if not isinstance(news, SampleProgress)}
        between(step)
    return [results[number] for number in range(len(jobs))]


def one_pass(decoder, adapter, tokens):
    def attend(layer, *states):
        window = decoder.arch.attentions[layer].window or len(tokens)
        visible = torch.ones(len(tokens), len(tokens), dtype=torch.bool, device=decoder.device).tril().triu(1 - window)
        heads_first = (state.transpose(0, 1)[None] for state in states)
        attended = torch.nn.functional.scaled_dot_product_attention(*heads_first, attn_mask=visible, enable_gqa=True)
        return attended[0].transpose(0, 1)

    def recur(layer, inputs):
        return packed_delta_net(decoder.arch.delta_nets[layer], inputs, packing)

    packing = pack_for_delta_nets(decoder.arch, np.array([len(tokens)]), decoder.device)
    routing, tokens = Routing([(adapter, len(tokens))], decoder.device), torch.tensor(tokens, device=decoder.device)
    hidden = decoder.hidden(tokens, torch.arange(len(tokens), device=decoder.device), routing, attend, recur)
    return decoder.logits(hidden, routing).float().cpu()


def assert_matches_one_pass(decoder, adapter, job, result):
    def check(logits, ids, logprobs):
        assert (ids.dtype, logprobs.dtype, len(ids)) == (np.int32, np.float32, len(logits))
        expected = np.take_along_axis(logits.log_softmax(1).numpy(), ids.clip(min=0), 1) * (ids >= 0)
        np.testing.assert_allclose(logprobs, expected, atol=1e-4, strict=True)

    def check_top(logits, scores, count):
        check(logits, scores.ids, scores.logprobs)
        np.testing.assert_allclose(scores.logprobs, logits.log_softmax(1).topk(count).values, atol=1e-4)

    temperature = job.temperature or 1
    assert len({tuple(completion.tokens) for completion in result.completions}) == job.num_samples
    for completion in result.completions:
        logits = one_pass(decoder, adapter, np.concatenate([job.prompt, completion.tokens[:-1]]))
        reply = logits[len(job.prompt) - 1 :] / temperature
        check(reply, completion.tokens[:, None], completion.logprobs[:, None])
        if kept := 1 if job.temperature == 0 else job.top_k:
            assert (reply.topk(kept).indices.numpy() == completion.tokens[:, None]).any(axis=1).all()
        if job.top_k_logprobs:
            check_top(reply, completion.top_k, job.top_k_logprobs)
    if wanted := job.scoring:
        logits, scores = logits[wanted.first - 1 : len(job.prompt) - 1], result.prompt
        check(logits, job.prompt[wanted.first :, None], scores.logprobs[:, None])
        if wanted.top_k:
            check_top(logits, scores.top_k, wanted.top_k)
            check(logits, wanted.targets, scores.targets)
            check(logits / temperature, scores.alternatives.ids, scores.alternatives.logprobs)
