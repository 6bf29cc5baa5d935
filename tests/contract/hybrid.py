"""What a model with delta nets must get right beyond the rest of the contract."""

import numpy as np

from tests.contract.tools import (
    LORA,
    Contract,
    assert_scores_close,
    assert_tensors_close,
    check_logprobs,
    expected_pass,
    frozen_reference,
    make_job,
)
from tinsmith.protocol.commands import Sample
from tinsmith.worker.ranks.group import count_ranks


class HybridParity(Contract):
    spec = LORA

    def test_datums_longer_than_a_chunk_match_the_reference(self, folder, create):
        expected, tenant = expected_pass(folder, self.spec, lengths=(150, 3, 64, 65, 129)), create(self.spec)
        assert_scores_close(tenant.run(expected.examples), expected.scores)
        assert_tensors_close(tenant.read("gradients"), expected.gradients)

    def test_later_turns_and_branches_go_on_from_saved_states(self, worker, folder, create):
        snapshot, reference = create(self.spec).publish(), frozen_reference(folder, self.spec)
        text, computed = make_job(prompt=70).prompt, 0
        for turn in range(3):
            jobs = [make_job(snapshot, text, 9, seed=10 * turn + seed, num_samples=2) for seed in range(3)]
            results = [worker.result(call) for call in [worker.submit(Sample(job)) for job in jobs]]
            for job, result in zip(jobs, results, strict=True):
                check_logprobs(reference, job, result)
            first, *others = sorted(result.cached_tokens for result in results)
            if count_ranks(worker.settings) == worker.settings.config.sampler_tensor_parallel_size:
                assert first >= computed and min(others) >= len(text) - 20  # Replicas would each have their own cache.
            text = np.concatenate([text, results[-1].completions[1].tokens, np.arange(turn, 25, dtype=np.int32)])
            computed = len(jobs[0].prompt) + 8
