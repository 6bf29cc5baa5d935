"""What is asked of every real inference server, beyond the sampler contract."""

import contextlib
import os
import signal
import subprocess
import time

import httpx
import numpy as np
import psutil
import pytest
import tinker

from tests.contract import parity, sampler
from tests.contract.sampler import check_logprobs, texts
from tests.contract.tools import FULL, LORA, UNEVEN_LORA, Contract, frozen_reference, make_job
from tests.support.worker import PATIENCE_SECONDS
from tinsmith.launch import connect, free_port
from tinsmith.protocol.commands import Cancel, DropSnapshot, Sample
from tinsmith.protocol.sampling import PromptScoring
from tinsmith.samplers.remote.process import GUARDED
from tinsmith.weights.parameters import ModelSpec


@contextlib.contextmanager
def running_server(command, environment):
    """The URL of a server that was started as a user would, once it is healthy."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    guarded = ["sh", "-c", GUARDED, "sh", *command, "--port", str(port)]
    options = dict(env=os.environ | {"PYTHONPATH": ""} | environment, start_new_session=True)
    with subprocess.Popen(guarded, stdin=subprocess.PIPE, **options) as process:
        while process.poll() is None:
            with contextlib.suppress(httpx.TransportError):
                if httpx.get(f"{url}/health", trust_env=False).is_success:
                    break
            time.sleep(1)
        assert process.poll() is None
        yield url


def check_training_and_sampling_through_the_sdk(server):
    trainer = connect(server.url).create_lora_training_client(server.base_model, rank=4).result()
    tokens = list(range(5, 25))
    inputs = {"target_tokens": tokens[1:], "weights": [1.0] * 19}
    datum = tinker.Datum(model_input=tinker.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=inputs)
    before = trainer.forward_backward([datum], "cross_entropy").result().loss_fn_outputs[0]["logprobs"].tolist()
    trainer.optim_step(tinker.AdamParams(learning_rate=0.01))
    after = trainer.forward([datum], "cross_entropy").result().loss_fn_outputs[0]["logprobs"].tolist()
    client = trainer.save_weights_and_get_sampling_client().result()
    scored = client.compute_logprobs(tinker.ModelInput.from_ints(tokens)).result()
    np.testing.assert_allclose(scored[1:], after, rtol=0, atol=1e-4)
    assert sum(after) > sum(before) + 1


def server_processes(worker):
    """The worker's other descendants are in its own session."""
    own = os.getsid(worker.process.pid)
    return [each for each in psutil.Process(worker.process.pid).children(recursive=True) if os.getsid(each.pid) != own]


class Parity(parity.SamplerParity):
    @pytest.fixture(autouse=True, params=[LORA, FULL], ids=["adapter", "full"])
    def each_spec(self, request):
        self.spec = request.param


class Sharing(Contract):
    def test_jobs_on_full_weights_adapters_and_the_base_model_each_get_their_own(self, worker, folder, create):
        specs = [FULL, None, LORA, ModelSpec(rank=0, seed=1)]
        jobs = [(spec, make_job(spec and create(spec).publish(), 70, num_samples=2)) for spec in specs] * 2
        for (spec, job), call in zip(jobs, [worker.submit(Sample(job)) for _, job in jobs], strict=True):
            check_logprobs(frozen_reference(folder, spec), job, worker.result(call))

    def test_prompts_scored_in_a_shared_batch_get_their_own_output_layer(self, worker, folder, create):
        specs = [None, LORA, ModelSpec(rank=3, seed=2)]
        snapshots = [spec and create(spec).publish() for spec in specs]
        neighbour = worker.submit(Sample(make_job(snapshots[1], 5, 60, stream=True)))
        worker.wait_until(lambda: worker.progress[neighbour])
        targets = np.random.default_rng(0).integers(500, size=(89, 2), dtype=np.int32)
        jobs = [make_job(snapshot, 90, 1, scoring=PromptScoring(targets=targets)) for snapshot in snapshots]
        for spec, job, call in zip(specs, jobs, [worker.submit(Sample(job)) for job in jobs], strict=True):
            expected = sampler.pick(frozen_reference(folder, spec).logprobs(job.prompt)[:-1], targets)
            sampler.assert_scores_close(worker.result(call).prompt.targets, expected)
        worker.result(neighbour)

    def test_an_adapter_on_some_modules_keeps_nothing_of_those_before_it(self, worker, folder, create):
        """The first adapters fill every slot of the server."""
        for spec in [LORA] * 6 + [UNEVEN_LORA]:
            job = make_job(create(spec).publish(), max_tokens=3)
            check_logprobs(frozen_reference(folder, spec), job, worker.call(Sample(job)))

    def test_abandoned_requests_hold_up_no_later_weights(self, worker, folder, create):
        tenant = create(LORA)
        for pause in (0, 0.01, 0.03, 0.1, 0.3):
            snapshot = tenant.publish()
            jobs = make_job(snapshot, max_tokens=1500, num_samples=4), make_job(snapshot, 900, scoring=PromptScoring())
            calls = [worker.submit(Sample(job)) for job in jobs]
            time.sleep(pause)
            for command in (*map(Cancel, calls), DropSnapshot(snapshot)):
                worker.call(command)
        job = make_job(create(FULL).publish())
        check_logprobs(frozen_reference(folder, FULL), job, worker.call(Sample(job)))


class Everything(sampler.SamplerContract, Sharing):
    @pytest.mark.parametrize("spec", [LORA, FULL], ids=["adapter", "full"])
    def test_parity(self, worker, folder, create, spec):
        self.spec = spec
        parity.SamplerParity.test_greedy_tokens_equal_those_of_transformers(self, worker, folder, create)
        parity.SamplerParity.test_after_a_step_sampled_logprobs_equal_the_trainers(self, worker, folder, create)


class Supervision(Contract):
    """These tests are destructive, and must come last."""

    def test_jobs_outlast_the_death_of_the_server_while_training_goes_on(self, worker, folder, create):
        tenant = create(LORA)
        jobs = {LORA: make_job(tenant.publish()), FULL: make_job(create(FULL).publish())}
        unbroken = [texts(worker.call(Sample(job))) for job in jobs.values()]
        long_job = make_job(jobs[FULL].snapshot, max_tokens=200, stream=True)
        streamed = worker.submit(Sample(long_job))
        worker.wait_until(lambda: worker.progress[streamed])
        old = server_processes(worker)
        next(each for each in old if each.pid == os.getsid(each.pid)).kill()
        calls = [worker.submit(Sample(job)) for job in jobs.values()]
        tenant.publish()
        assert not worker.answered(streamed)
        check_logprobs(frozen_reference(folder, FULL), long_job, worker.result(streamed))
        assert [texts(worker.result(call)) for call in calls] == unbroken
        assert_gone(old)

    def test_nothing_outlives_a_killed_worker(self, worker):
        processes = server_processes(worker)
        assert len(processes) >= 4
        worker.process.send_signal(signal.SIGKILL)
        assert_gone(processes)


def assert_gone(processes):
    deadline = time.monotonic() + PATIENCE_SECONDS
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.1)
