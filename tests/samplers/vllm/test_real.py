"""The sampler contract on a real vLLM. Each start takes about a minute, so the tests share as much as they can."""

import os

import pytest

from tests.contract import parity, sampler
from tests.contract.sampler import check_logprobs
from tests.contract.tools import FULL, frozen_reference, make_job
from tests.samplers.remote.real import (
    Everything,
    Parity,
    Supervision,
    check_training_and_sampling_through_the_sdk,
    running_server,
)
from tests.support.models import tiny_model
from tests.support.worker import FailedError, Worker
from tinsmith.launch import LocalServer
from tinsmith.protocol.commands import Sample
from tinsmith.protocol.sampling import PromptScoring
from tinsmith.protocol.settings import RemoteSamplerSettings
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


def running(module, *flags, **environment):
    """A server on the tiny Qwen3."""
    command = [python(), "-m", module, "--model", tiny_model("qwen3"), "--enforce-eager"]
    command += ["--max-lora-rank", "8", "--max-loras", "3", "--max-num-seqs", "64", *flags]
    return running_server(command, ENVIRONMENT | environment)


@pytest.fixture(scope="module")
def url():
    with running("tinsmith_vllm", *CHUNKS, PYTHONPATH=str(EXTENSION)) as url:
        yield url


def external(url, backend="fsdp", model=None, **config):
    return Worker(
        model or tiny_model("qwen3"), backend, settings={"remote_sampler": RemoteSamplerSettings((url,))}, **config
    )


def supervised(model, backend, **config):
    config |= dict(sampler_tensor_parallel_size=2, max_lora_rank=8, sample_max_num_sequences=64, enforce_eager=True)
    settings = {"remote_sampler": RemoteSamplerSettings(python=python(), arguments=CHUNKS)}
    return Worker(model, backend, env=ENVIRONMENT, settings=settings, **config)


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
        check_training_and_sampling_through_the_sdk(server)


class TestSupervisedUnderMegatron(Everything):
    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls):
        layout = dict(pipeline_parallel_size=2, virtual_pipeline_parallel_size=2)
        with supervised(tiny_model("qwen3"), "megatron", **layout) as worker:
            yield worker


class TestSupervisedUnderFsdp(Supervision, Everything):
    """Untied embeddings, and fewer KV heads than sampler ranks."""

    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls):
        with supervised(tiny_model("llama", num_key_value_heads=1, head_dim=32), "fsdp") as worker:
            yield worker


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
