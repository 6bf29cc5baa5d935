"""Steering in the built-in sampler on torch: in one process, as a GPU runs it, and over several ranks."""

import threading
from dataclasses import replace

import pytest
import torch

from tests.contract.sampler import texts
from tests.contract.steering import FEW_TOKENS, SteeringContract, constrained
from tests.contract.tools import make_job
from tests.kernels.test_sampler_steps import Replays
from tests.support.chats import write_chat_model
from tests.support.sampling import LIMITS, finish
from tests.support.worker import FailedError, Worker
from tinsmith import kernels
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.models.loading import load_decoder
from tinsmith.protocol import grammars
from tinsmith.protocol.commands import Sample
from tinsmith.protocol.sampling import SampleResult, Steering
from tinsmith.samplers.builtin import compiling, running
from tinsmith.samplers.builtin.graphs import Graphs
from tinsmith.samplers.builtin.runner import Limits
from tinsmith.samplers.builtin.scheduler import Scheduler
from tinsmith.samplers.builtin.torch_runner import TorchRunner


def sampler_of(folder, device="cpu", graphs=None, least=lambda own: own, **limits):
    decoder = load_decoder(folder, read_description(folder), torch.device(device), torch.float32)
    return Scheduler(TorchRunner(decoder, Limits(**LIMITS | limits), 64, graphs), folder, least)


def mixed_jobs(max_tokens=12):
    return [
        make_job(None, 5, max_tokens, num_samples=2),
        make_job(None, 6, max_tokens, steering=Steering(FEW_TOKENS, 1.1, 0.5, 0.5, min_p=0.05)),
        constrained(prompt=3, max_tokens=max_tokens, num_samples=3, top_k=30, top_p=0.95),
    ]


def replies(sampler, jobs, **options):
    return [texts(result) for result in finish(sampler, jobs, **options)]


def on_worker(worker, jobs):
    results = []
    for call in [worker.submit(Sample(job)) for job in jobs]:
        try:
            results.append(worker.result(call))
        except FailedError as error:
            results.append(UserError(str(error)))
    return results


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("shallow"), num_hidden_layers=1)


class TestOneProcess(SteeringContract):
    @pytest.fixture(params=[False, True], ids=["serial", "overlapped"])
    def sample(self, request, folder):
        sampler = sampler_of(folder, overlap=request.param, max_sequences=48)
        return lambda jobs: finish(sampler, jobs)


@pytest.mark.gpu
class TestGpu(SteeringContract):
    @pytest.fixture
    def sample(self, folder):
        sampler = sampler_of(folder, "cuda", Graphs(torch.device("cuda")), overlap=True, max_sequences=48)
        return lambda jobs: finish(sampler, jobs)


@pytest.mark.long
class TestRanks(SteeringContract):
    @pytest.fixture(scope="class", params=["split", "replicas", "jax"])
    @classmethod
    def sample(cls, request, folder):
        backend, layout = {
            "split": ("fsdp", dict(data_parallel_size=2, sampler_tensor_parallel_size=2)),
            "replicas": ("fsdp", dict(data_parallel_size=2)),
            "jax": ("jax", dict(tensor_parallel_size=2, num_processes=2)),
        }[request.param]
        with Worker(folder, backend, **layout) as worker:
            yield lambda jobs: on_worker(worker, jobs)


@pytest.mark.long
def test_triton_and_replayed_steps_draw_what_the_reference_does(shallow, monkeypatch):
    expected = replies(sampler_of(shallow), mixed_jobs(3))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    monkeypatch.setattr(kernels, "TRITON_DEVICES", {device})
    assert replies(sampler_of(shallow, device, Replays(), overlap=True, max_sequences=7), mixed_jobs(3)) == expected


def test_preemption_and_taking_turns_change_no_reply(shallow, monkeypatch):
    expected = replies(sampler_of(shallow), mixed_jobs())
    monkeypatch.setattr(running, "SHARED_STEP_MASKS", 1)
    sampler = sampler_of(shallow, overlap=True, pages=10)
    assert replies(sampler, mixed_jobs(), between=lambda step: step % 5 or sampler.sleep()) == expected
    assert sampler.gauges()["sequences_preempted"] > 3


def test_a_step_with_other_rows_has_few_masks_and_all_get_their_turn(shallow, monkeypatch):
    monkeypatch.setattr(running, "SHARED_STEP_MASKS", 2)
    sampler = sampler_of(shallow)
    sampler.submit(0, constrained("start: /a{500}/", max_tokens=100, num_samples=4, stream=True))
    while not sampler.step():
        pass
    sampler.submit(1, make_job(stream=True))
    steps = [sorted((job_id, progress.index) for job_id, progress in sampler.step()) for _ in range(4)]
    assert steps == [[(0, 0), (0, 1), (1, 0)], [(0, 2), (0, 3), (1, 0)]] * 2


def test_steps_without_steered_rows_take_the_plain_path(shallow, monkeypatch):
    monkeypatch.setattr(TorchRunner, "decode_steered", lambda *_: pytest.fail("No row asked for it."))
    sampler = sampler_of(shallow, least=lambda _: pytest.fail("The ranks have nothing to agree on."))
    assert len(replies(sampler, [make_job()])[0][0]) == 12


def test_other_jobs_go_on_while_a_grammar_compiles(shallow, monkeypatch):
    may_finish = threading.Event()
    monkeypatch.setattr(
        compiling, "compile_grammar", lambda *given: may_finish.wait() and grammars.compile_grammar(*given)
    )
    sampler = sampler_of(shallow)
    for job_id, job in enumerate([constrained(), constrained(), make_job(max_tokens=3)]):
        sampler.submit(job_id, job)
    ended = [job_id for _ in range(5) for job_id, _ in sampler.step()]
    sampler.cancel(1)
    may_finish.set()
    while sampler.busy:
        ended += [job_id for job_id, news in sampler.step() if isinstance(news, SampleResult)]
    assert ended == [2, 0]


def test_a_job_waits_for_the_slowest_ranks_grammar(shallow):
    own_counts = []
    sampler = sampler_of(shallow, least=lambda own: own_counts.append(own) or 0)
    sampler.submit(0, constrained(stream=True))
    while own_counts[-3:] != [1, 1, 1]:
        assert sampler.step() == []


def test_a_grammar_that_fails_midway_fails_its_own_job(shallow):
    dead_end = constrained('start: "ab" loop\nloop: "c" loop2\nloop2: loop2 "d"', num_samples=2)
    error, result = finish(sampler_of(shallow), [dead_end, replace(constrained(), seed=1)])
    assert str(error) == "the_option cannot be enforced: no text can complete the reply."
    assert result.completions[0].stop_reason == "stop"
