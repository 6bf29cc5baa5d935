"""Chats of several turns through the scheduler, while delta nets hold updates back as they do on a GPU."""

import numpy as np
import pytest
import torch

from tests.support.models import tiny_model
from tests.support.sampling import assert_matches_one_pass, finish, make_sampler
from tinsmith.families import read_description
from tinsmith.kernels import delta_net, delta_net_common, delta_net_triton
from tinsmith.models.loading import load_decoder
from tinsmith.protocol.sampling import SampleJob
from tinsmith.samplers.builtin import decode


@pytest.fixture
def settled_with_updates(monkeypatch):
    """Only delta nets go through the interpreter, which is slow. Counts the prefills that find updates pending."""

    def decode_step(cache, spans):
        return delta_net_triton.DecodeDeltaNet(cache, torch.tensor(spans.starts), torch.tensor(spans.sources))

    def settle_states(cache, spans, real=delta_net_triton.settle_states):
        may_be_pending = (spans.starts > 0) & (spans.starts % 4 != 1)  # At position 0, a source is unwritten memory.
        found.append(bool(cache.allocate().pending[:, spans.sources[may_be_pending], :, 0].any()))
        real(cache, spans)

    found = []
    for module in (delta_net, delta_net_common):
        monkeypatch.setattr(module, "uses_triton", lambda device: True)
    monkeypatch.setattr(decode, "CachedDeltaNet", decode_step)
    monkeypatch.setattr(delta_net_triton, "settle_states", settle_states)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("pages", [9, 200], ids=["preempted", "roomy"])
def test_later_turns_match_one_pass(settled_with_updates, pages):
    folder = tiny_model("qwen3.5")
    decoder = load_decoder(folder, read_description(folder), torch.device("cpu"), torch.float32)
    sampler, adapters = make_sampler(decoder, pages=pages, overlap=True, prefill_tokens=7, max_sequences=4)
    generator = np.random.default_rng(0)
    for lengths in (1, 6, 11), (1, 2):  # With few pages, only the short chats find their last turn in the cache.
        prompts = [generator.integers(1, 500, length, np.int32) for length in lengths]
        for _ in range(3):
            jobs = [
                SampleJob("a", prompt, 3 + number, seed=number, num_samples=2) for number, prompt in enumerate(prompts)
            ]
            results = finish(sampler, jobs)
            prompts = []
            for number, (job, result) in enumerate(zip(jobs, results, strict=True)):
                assert_matches_one_pass(decoder, adapters["a"], job, result)
                answer = generator.integers(1, 500, number, np.int32)
                prompts.append(np.concatenate([job.prompt, result.completions[0].tokens, answer]))
    assert any(settled_with_updates)
    assert (sampler.gauges()["sequences_preempted"] > 0) == (pages == 9)
