"""The sampler contract on a real vLLM. Each start takes about a minute, so the tests share as much as they can."""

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
from tests.contract.tools import FULL, LORA, Contract, frozen_reference, make_job
from tests.support.models import tiny_model
from tests.support.worker import PATIENCE_SECONDS, FailedError, Worker
from tinsmith.launch import LocalServer, connect, free_port
from tinsmith.protocol.commands import Sample
from tinsmith.protocol.sampling import PromptScoring
from tinsmith.protocol.settings import VllmSettings
from tinsmith.samplers.remote.process import GUARDED
from tinsmith.samplers.vllm.process import EXTENSION
from tinsmith.weights.parameters import ModelSpec

pytestmark = pytest.mark.vllm

ENVIRONMENT = {
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE", "TORCHDYNAMO_DISABLE"), "1"),
    **dict.fromkeys(("VLLM_HOST_IP", "VLLM_LOOPBACK_IP", "MASTER_ADDR"), "127.0.0.1"),
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
CHUNKS = ("--max-num-batched-tokens", "64")
"""Shorter than the contract's longer prompts, which are then scored in pieces."""


def python():
    if "TINSMITH_VLLM_PYTHON" not in os.environ:
        pytest.fail("Set TINSMITH_VLLM_PYTHON to a Python that has vLLM; docs/vllm.md says how.", pytrace=False)
    return os.environ["TINSMITH_VLLM_PYTHON"]


@contextlib.contextmanager
def running(module, *flags, **environment):
    """The URL of a server on the tiny Qwen3, started as a user would."""
    port = free_port()
    command = [python(), "-m", module, "--model", tiny_model("qwen3"), "--port", str(port), "--enforce-eager"]
    command += ["--max-lora-rank", "8", "--max-loras", "3", "--max-num-seqs", "64", *flags]
    options = dict(env=os.environ | ENVIRONMENT | {"PYTHONPATH": ""} | environment, start_new_session=True)
    with subprocess.Popen(["sh", "-c", GUARDED, "sh", *command], stdin=subprocess.PIPE, **options) as process:
        while process.poll() is None:
            with contextlib.suppress(httpx.TransportError):
                if httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success:
                    break
            time.sleep(1)
        assert process.poll() is None
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def url():
    with running("tinsmith_vllm", *CHUNKS, PYTHONPATH=str(EXTENSION)) as url:
        yield url


def external(url, backend="fsdp", model=None, **config):
    return Worker(model or tiny_model("qwen3"), backend, settings={"vllm": VllmSettings((url,))}, **config)


def supervised(model, backend, **config):
    config |= dict(sampler_tensor_parallel_size=2, max_lora_rank=8, sample_max_num_sequences=64, enforce_eager=True)
    settings = {"vllm": VllmSettings(python=python(), arguments=CHUNKS)}
    return Worker(model, backend, env=ENVIRONMENT, settings=settings, **config)


def vllm_processes(worker):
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


class Everything(sampler.SamplerContract, Sharing):
    @pytest.mark.parametrize("spec", [LORA, FULL], ids=["adapter", "full"])
    def test_parity(self, worker, folder, create, spec):
        self.spec = spec
        parity.SamplerParity.test_greedy_tokens_equal_those_of_transformers(self, worker, folder, create)
        parity.SamplerParity.test_after_a_step_sampled_logprobs_equal_the_trainers(self, worker, folder, create)


class TestRunningServer(Everything):
    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls, url):
        with external(url) as worker:
            yield worker

    def test_a_rank_beyond_the_servers_is_refused_by_name(self, worker, create):
        with pytest.raises(FailedError, match=r"rank 9 .*max.lora.rank"):
            worker.call(Sample(make_job(create(ModelSpec(rank=9)).publish())))


class TestOtherTrainers(Parity):
    @pytest.fixture(scope="class", params=[("fsdp", 2), ("megatron", 2), ("jax", 1)], ids=lambda each: each[0])
    @classmethod
    def worker(cls, request, url):
        backend, size = request.param
        with external(url, backend, tensor_parallel_size=size) as worker:
            yield worker


def test_a_server_with_another_model_is_refused(url):
    with pytest.raises(FailedError, match="does not hold the base model"), external(url, model=tiny_model("qwen2")):
        pass


def test_the_sdk_trains_and_samples_through_a_running_server(url):
    with LocalServer(str(tiny_model("qwen3")), "--external-inference-url", f"{url}/v1") as server:
        trainer = connect(server.url).create_lora_training_client(server.base_model, rank=4)
        tokens = list(range(5, 25))
        inputs = {"target_tokens": tokens[1:], "weights": [1.0] * 19}
        datum = tinker.Datum(model_input=tinker.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=inputs)
        before = trainer.forward_backward([datum], "cross_entropy").result().loss_fn_outputs[0]["logprobs"].tolist()
        trainer.optim_step(tinker.AdamParams(learning_rate=0.01))
        after = trainer.forward([datum], "cross_entropy").result().loss_fn_outputs[0]["logprobs"].tolist()
        client = trainer.save_weights_and_get_sampling_client()
        scored = client.compute_logprobs(tinker.ModelInput.from_ints(tokens)).result()
        np.testing.assert_allclose(scored[1:], after, rtol=0, atol=1e-4)
        assert sum(after) > sum(before) + 1


class TestSupervisedUnderMegatron(Everything):
    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls):
        layout = dict(pipeline_parallel_size=2, virtual_pipeline_parallel_size=2)
        with supervised(tiny_model("qwen3"), "megatron", **layout) as worker:
            yield worker


class TestSupervisedUnderFsdp(Everything):
    """Untied embeddings, and fewer KV heads than sampler ranks. The last two tests are destructive."""

    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls):
        with supervised(tiny_model("llama", num_key_value_heads=1, head_dim=32), "fsdp") as worker:
            yield worker

    def test_jobs_outlast_the_death_of_vllm_while_training_goes_on(self, worker, folder, create):
        tenant = create(LORA)
        jobs = {LORA: make_job(tenant.publish()), FULL: make_job(create(FULL).publish())}
        unbroken = [texts(worker.call(Sample(job))) for job in jobs.values()]
        long_job = make_job(jobs[FULL].snapshot, max_tokens=200, stream=True)
        streamed = worker.submit(Sample(long_job))
        worker.wait_until(lambda: worker.progress[streamed])
        old = vllm_processes(worker)
        next(each for each in old if each.pid == os.getsid(each.pid)).kill()
        calls = [worker.submit(Sample(job)) for job in jobs.values()]
        tenant.publish()
        assert not worker.answered(streamed)
        check_logprobs(frozen_reference(folder, FULL), long_job, worker.result(streamed))
        assert [texts(worker.result(call)) for call in calls] == unbroken
        assert_gone(old)

    def test_nothing_outlives_a_killed_worker(self, worker):
        processes = vllm_processes(worker)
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


class TestStockServer(parity.SamplerParity):
    """Without the extension, what vLLM can do is right and the rest is refused."""

    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls):
        flags = "--host", "127.0.0.1", "--dtype", "float32", "--enable-lora"
        server = running("vllm.entrypoints.openai.api_server", *flags, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1")
        with server as url, external(url) as worker:
            yield worker

    test_adapters = sampler.SamplerContract.test_adapters_share_a_batch_and_a_prompt_but_not_its_cache
    test_stop_strings = sampler.SamplerContract.test_a_stop_string_may_span_tokens_and_end_within_one

    def test_cuts_leave_the_logprobs_alone(self, worker, folder):
        job = make_job(top_k=5, top_p=0.8)
        check_logprobs(frozen_reference(folder, None), job, worker.call(Sample(job)))

    def test_the_rest_is_refused_by_name(self, worker, create):
        jobs = {
            "temperature": make_job(temperature=0.7),
            "prompt logprobs": make_job(scoring=PromptScoring()),
            "full weights": make_job(create(FULL).publish()),
        }
        for name, job in jobs.items():
            with pytest.raises(FailedError, match=name):
                worker.call(Sample(job))
