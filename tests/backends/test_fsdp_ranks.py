"""What several ranks promise besides their numbers: refusals, bounded memory, timeouts and recovery."""

import contextlib
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from tinker import types

from tests.contract.tools import TOLERANCE
from tests.support.models import tiny_model
from tests.support.worker import PATIENCE_SECONDS
from tinsmith.backends.base import Ranks
from tinsmith.backends.fsdp import build
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.launch import LocalServer, connect, free_port
from tinsmith.protocol.settings import BackendConfig, WorkerSettings
from tinsmith.weights.parameters import base_shapes


@contextlib.contextmanager
def python(*arguments, **options):
    with subprocess.Popen([sys.executable, *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("config", "size", "message"),
    [
        (dict(tensor_parallel_size=3), 3, "tensor_parallel_size is 3, .* 4 attention heads"),
        (dict(data_parallel_size=3, sampler_tensor_parallel_size=3), 3, "sampler_tensor_parallel_size is 3, .* 4 att"),
        (dict(data_parallel_size=3, sampler_tensor_parallel_size=2), 3, "is 2, which must divide .* ranks, 3"),
        (dict(sampler_tensor_parallel_size=2), 1, "is 2, which must divide .* ranks, 1"),
        (dict(pipeline_parallel_size=2), 2, "cannot honour .* pipeline_parallel_size"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_before_the_ranks_meet(config, size, message):
    folder = tiny_model("qwen3")
    with pytest.raises(UserError, match=message):
        build(WorkerSettings(str(folder), config=BackendConfig(**config)), folder, Ranks(size=size))


@pytest.mark.long
class TestTwoMeasuredRanks:
    @pytest.fixture(scope="class")
    @staticmethod
    def sizes():
        folder = tiny_model("llama", num_hidden_layers=32)
        return folder, [4 * math.prod(shape) for shape in base_shapes(read_description(folder)).values()]

    @pytest.fixture(scope="class")
    @staticmethod
    def figures(sizes):
        command = Path(__file__).with_name("measured_rank.py"), sizes[0], f"127.0.0.1:{free_port()}"
        with python(*command, 0, stdout=subprocess.PIPE) as first, python(*command, 1, stdout=subprocess.PIPE) as other:
            return [json.loads(rank.communicate(timeout=PATIENCE_SECONDS)[0]) for rank in (first, other)]

    def test_a_sync_takes_a_few_tensors_beyond_its_snapshot(self, sizes, figures):
        model, largest = sum(sizes[1]), max(sizes[1])
        assert model > 30 * largest
        for rank in figures:
            assert 0.5 * model <= rank["snapshot"] <= 0.5 * model + 2 * largest
            assert 0 < rank["sync"] - rank["snapshot"] <= 4 * largest

    def test_loading_keeps_half_for_the_trainer_and_half_for_the_sampler_and_needs_little_more(self, sizes, figures):
        model = sum(sizes[1])
        for rank in figures:
            assert model <= rank["loaded"] <= rank["loading"] <= 1.2 * model

    def test_a_stuck_collective_times_out(self, figures):
        assert "Timed out" in figures[0]["stuck"]


@pytest.mark.slow
def test_two_workers_join_a_server_and_training_outlives_the_loss_of_one(service, server):
    tokens = list(range(5, 30))
    inputs = {"target_tokens": np.array(tokens[1:]), "weights": np.ones(len(tokens) - 1, np.float32)}
    data = [types.Datum(types.ModelInput.from_ints(tokens[:-1]), inputs)] * 4

    def train(client, interrupt=lambda: None):
        trainer, losses = client.create_lora_training_client(server.base_model, rank=4, seed=1).result(), []
        for step in range(4):
            losses.append(trainer.forward_backward(data, "cross_entropy").result().loss_fn_outputs[3]["logprobs"].data)
            if step == 1:
                interrupt()
            trainer.optim_step(types.AdamParams(learning_rate=3e-3, eps=1e-2)).result()
        return np.array(losses)

    address = f"127.0.0.1:{free_port()}"
    config = json.dumps({"data_parallel_size": 3, "coordinator_address": address})
    join = "-m", "tinsmith", "worker", "--coordinator-address", address, "--num-processes", 3, "--process-id"
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(python(*join, rank)) for rank in (1, 2)]
        group = stack.enter_context(LocalServer(server.base_model, "--backend-config", config))

        def replace_one():
            for process in (*psutil.Process(workers[1].pid).children(), workers[1]):
                process.kill()
            stack.enter_context(python(*join, 2))

        interrupted = train(connect(group.url), replace_one)
        assert "was lost" in group.log.read_text()
    unbroken = train(service)
    assert np.abs(unbroken[-1] - unbroken[-2]).max() > 100 * TOLERANCE
    np.testing.assert_allclose(interrupted, unbroken, rtol=0, atol=TOLERANCE)
