"""The sampler contract on a real SGLang. Each start takes about a minute, so the tests share as much as they can."""

import dataclasses
import socket
from pathlib import Path

import httpx
import psutil
import pytest

from tests.contract import sampler
from tests.contract.sampler import check_logprobs, texts
from tests.contract.tools import FULL, Contract, frozen_reference, make_job, reply_logprobs
from tests.samplers.remote.real import (
    Everything,
    Parity,
    Supervision,
    check_training_and_sampling_through_the_sdk,
    running_server,
    server_processes,
)
from tests.support.models import tiny_model
from tests.support.worker import FailedError, Worker
from tinsmith.launch import LocalServer
from tinsmith.protocol.commands import Sample
from tinsmith.protocol.settings import RemoteSamplerSettings
from tinsmith.weights.parameters import ModelSpec

pytestmark = pytest.mark.sglang

PYTHON = str(Path(__file__).parents[3] / ".venv-sglang" / "bin" / "python")
ENVIRONMENT = {
    **dict.fromkeys(("SGLANG_USE_CPU_ENGINE", "HF_HUB_OFFLINE", "TORCHDYNAMO_DISABLE"), "1"),
    **dict.fromkeys(("SGLANG_HOST_IP", "HOST_IP"), "127.0.0.1"),
    "SGLANG_CPU_OMP_THREADS_BIND": "0|1",
}
KEYS = {"SGLANG_API_KEY": "for-sampling", "SGLANG_ADMIN_API_KEY": "for-weights"}
ON_A_CPU = (
    *("--device", "cpu"),
    *("--attention-backend", "torch_native"),
    *("--lora-backend", "torch_native", "--prefill-max-requests", "1"),
    *("--max-total-tokens", "16384"),
    *("--chunked-prefill-size", "64"),  # Shorter than the contract's longer prompts, which are then scored in pieces.
    "--disable-overlap-schedule",
)
END_TOKEN = 0
UNPADDED = dict(intermediate_size=128)
"""On a CPU, SGLang pads each rank's part of an MLP to a multiple of 32, and then crashes on an adapter for it."""


@pytest.fixture(scope="module", autouse=True)
def only_loopback():
    """While it starts, SGLang binds a port on every interface for a moment."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.fail("Run these tests with `scripts/test sglang`, which gives them a network of their own.", False)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """SGLang as it comes, on the tiny Qwen3. Each event of its streams repeats the tokens so far."""
    command = [PYTHON, "-m", "sglang.launch_server", "--model-path", tiny_model("qwen3"), *ON_A_CPU]
    command += ["--host", "127.0.0.1", "--api-key", KEYS["SGLANG_API_KEY"], "--dtype", "float32", "--sleep-on-idle"]
    command += ["--grammar-backend", "none", "--disable-prefill-cuda-graph", "--disable-decode-cuda-graph"]
    command += ["--enable-lora", "--lora-target-modules", "all", "--max-lora-rank", "8", "--max-device-loras", "4"]
    command += ["--max-running-requests", "64", "--mem-fraction-static", "0.4"]
    rendezvous = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{tmp_path_factory.mktemp('sglang')}/rendezvous"}
    with running_server(command, ENVIRONMENT | KEYS | rendezvous) as url:
        yield url


def external(url, backend="fsdp", model=None, keys=KEYS, **config):
    settings = {"remote_sampler": RemoteSamplerSettings((url,), kind="sglang")}
    return Worker(model or tiny_model("qwen3"), backend, env=keys, settings=settings, **config)


def supervised(model, backend, **config):
    config |= dict(sampler_tensor_parallel_size=2, max_lora_rank=8, sample_max_num_sequences=64, enforce_eager=True)
    settings = {"remote_sampler": RemoteSamplerSettings(python=PYTHON, arguments=ON_A_CPU, kind="sglang")}
    return Worker(model, backend, env=ENVIRONMENT, settings=settings, **config)


class Traps(Contract):
    """Where SGLang's own options mean something else than Tinsmith's."""

    def test_a_reply_with_stop_tokens_goes_on_past_the_models_end_token(self, worker, folder):
        job = make_job(prompt=1, max_tokens=32, num_samples=64, temperature=20.0)
        free = texts(worker.call(Sample(job)))
        text = next(text for text in free if END_TOKEN in text[:-2])
        stop = text[text.index(END_TOKEN) + 2]
        job = dataclasses.replace(job, stop_tokens=(stop,))
        result = worker.call(Sample(job))
        assert texts(result) == [text[: text.index(stop) + 1] if stop in text else text for text in free]
        check_logprobs(frozen_reference(folder, None), job, result)

    def test_a_top_k_of_one_leaves_the_temperature_in_the_logprobs(self, worker, folder):
        job = make_job(temperature=2.0, top_k=1)
        result = worker.call(Sample(job))
        check_logprobs(frozen_reference(folder, None), job, result)
        assert texts(result) == [frozen_reference(folder, None).greedy(job.prompt, job.max_tokens)]

    def test_a_seed_gives_the_same_samples_beside_a_request_that_is_cut(self, worker):
        job = make_job(num_samples=2)
        alone = texts(worker.call(Sample(job)))
        neighbour = worker.submit(Sample(make_job(max_tokens=150, top_k=3, stream=True)))
        worker.wait_until(lambda: worker.progress[neighbour])
        assert texts(worker.call(Sample(job))) == alone
        worker.result(neighbour)


class Extended(Traps, Everything):
    def test_top_logprobs_do_not_underflow_at_a_low_temperature(self, worker, folder):
        job = make_job(max_tokens=1, temperature=0.01, top_k_logprobs=100)
        (completion,) = worker.call(Sample(job)).completions
        expected = sampler.pick(reply_logprobs(frozen_reference(folder, None), job, completion), completion.top_k.ids)
        assert expected.min() < -110
        assert completion.top_k.logprobs == pytest.approx(expected, abs=1e-4 / job.temperature)


class TestRunningServer(Traps, Everything):
    """Without the extension. Two cases of the contract have top-k and top-p together, and here have one at a time."""

    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls, url):
        with external(url) as worker:
            yield worker

    @pytest.mark.parametrize("options", [{"temperature": 0.0}, {"temperature": 0.7, "top_k": 5}, {"top_p": 0.8}])
    def test_logprobs_come_after_temperature_and_before_the_cuts(self, worker, snapshot, reference, options):
        super().test_logprobs_come_after_temperature_and_before_the_cuts(worker, snapshot, reference, options)

    @pytest.mark.parametrize("case", [(0.4, 0, 0), (1.5, 4, 0), (2.0, 0, 6)])
    def test_draws_follow_the_cut_distribution(self, worker, snapshot, reference, case):
        super().test_draws_follow_the_cut_distribution(worker, snapshot, reference, *case)

    def test_the_rest_is_refused_by_name(self, worker, create):
        jobs = {
            "top_k and top_p together": make_job(top_k=5, top_p=0.8),
            "100 top logprobs at this temperature": make_job(temperature=0.01, top_k_logprobs=100),
            "rank 9 .*max-lora-rank": make_job(create(ModelSpec(rank=9)).publish()),
            "prompt of 2047 tokens": make_job(prompt=2047, max_tokens=1),
        }
        for name, job in jobs.items():
            with pytest.raises(FailedError, match=name):
                worker.call(Sample(job))

    def test_a_reply_may_fill_the_context(self, worker):
        longest = worker.capabilities.max_sample_tokens
        assert len(texts(worker.call(Sample(make_job(prompt=longest - 8, max_tokens=8))))[0]) == 8

    def test_a_job_that_the_server_aborts_is_run_again(self, worker, folder, url):
        job = make_job(max_tokens=200, stream=True)
        call = worker.submit(Sample(job))
        worker.wait_until(lambda: worker.progress[call])
        headers = {"Authorization": f"Bearer {KEYS['SGLANG_ADMIN_API_KEY']}"}
        httpx.post(f"{url}/abort_request", json={"abort_all": True}, headers=headers, trust_env=False)
        check_logprobs(frozen_reference(folder, None), job, worker.result(call))
        assert len(texts(worker.result(call))[0]) == 200
        worker.wait_until(lambda: worker.gauges["sglang_jobs_retried"] == 1)

    def test_full_weights_are_left_for_the_next_worker_to_undo(self, worker, folder, create):
        job = make_job(create(FULL).publish())
        check_logprobs(frozen_reference(folder, FULL), job, worker.call(Sample(job)))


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


def test_a_missing_admin_key_is_named(url):
    with (
        pytest.raises(FailedError, match="SGLANG_ADMIN_API_KEY"),
        external(url, keys=KEYS | {"SGLANG_ADMIN_API_KEY": ""}),
    ):
        pass


def test_the_sdk_trains_and_samples_through_a_running_server(url, monkeypatch):
    for name, key in KEYS.items():
        monkeypatch.setenv(name, key)
    with LocalServer(str(tiny_model("qwen3")), "--sampler", "sglang", "--external-inference-url", url) as server:
        check_training_and_sampling_through_the_sdk(server)


class TestSupervisedUnderMegatron(Extended):
    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls):
        layout = dict(pipeline_parallel_size=2, virtual_pipeline_parallel_size=2)
        with supervised(tiny_model("qwen3", **UNPADDED), "megatron", **layout) as worker:
            yield worker

    def test_it_listens_only_on_loopback_and_asks_for_a_key_that_no_command_line_shows(self, worker):
        processes = server_processes(worker)
        sockets = [each for process in processes for each in process.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        server = next(process for process in processes if process.cmdline()[1:3] == ["-m", "tinsmith_sglang"])
        assert server.environ()["SGLANG_API_KEY"] not in " ".join(server.cmdline())
        assert httpx.get(f"http://127.0.0.1:{server.cmdline()[-1]}/v1/models", trust_env=False).status_code == 401


class TestSupervisedUnderFsdp(Supervision, Extended):
    """Untied embeddings."""

    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls):
        with supervised(tiny_model("llama", head_dim=32, **UNPADDED), "fsdp") as worker:
            yield worker
