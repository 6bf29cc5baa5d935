"""Several hosts, as processes with CPU devices, launched as on a pod and driven through the SDK."""

import contextlib
import json
import subprocess
import sys

import numpy as np
import psutil
import pytest
from tinker import types

from tests.contract.tools import assert_scores_close, frozen_reference
from tests.support.models import VOCAB, tiny_model
from tinsmith.launch import LocalServer, connect, free_port

TWO_HOSTS = {"tensor_parallel_size": 2, "fully_sharded_data_parallel_size": 2, "num_processes": 2}
POD = {
    "train_micro_batch_size": 8,
    "sample_max_num_sequences": 256,
    "tensor_parallel_size": 4,
    "fully_sharded_data_parallel_size": 4,
    "num_processes": 4,
}
ADAM = types.AdamParams(learning_rate=3e-3)


@contextlib.contextmanager
def serve(base_model, config):
    """The other hosts start first, the last of them foremost. Yields the server and every host's process."""
    address, count = f"127.0.0.1:{free_port()}", config["num_processes"]
    join = [sys.executable, "-m", "tinsmith", "worker", "--coordinator-address", address, "--num-processes", str(count)]
    flags = "--backend", "jax", "--backend-config", json.dumps(config | {"coordinator_address": address})
    with contextlib.ExitStack() as stack:
        hosts = []
        for process_id in range(count - 1, 0, -1):
            hosts.append(stack.enter_context(subprocess.Popen([*join, "--process-id", str(process_id)])))
            stack.callback(hosts[-1].terminate)
        server = stack.enter_context(LocalServer(str(base_model), *flags))
        stack.callback(lambda: print(server.log.read_text()))
        yield server, [server.process, *hosts]


def datum(tokens):
    inputs = {"target_tokens": np.array(tokens[1:], np.int64), "weights": np.ones(len(tokens) - 1, np.float32)}
    return types.Datum(model_input=types.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=inputs)


def logprobs(future):
    return np.concatenate([output["logprobs"].to_numpy() for output in future.result().loss_fn_outputs])


def train(client, texts):
    backward, step = client.forward_backward(list(map(datum, texts)), "cross_entropy"), client.optim_step(ADAM)
    step.result()
    return logprobs(backward)


@pytest.mark.parametrize(
    "config",
    [pytest.param(TWO_HOSTS, marks=pytest.mark.long, id="2x2"), pytest.param(POD, marks=pytest.mark.long, id="4x4")],
)
def test_hosts_train_sample_save_and_resume_a_tied_model(config):
    folder, generator = tiny_model("qwen3"), np.random.default_rng(0)
    texts = [generator.integers(VOCAB, size=length).tolist() for length in (90, 12, 70, 41, 100, 2, 60)]
    with serve(folder, config) as (server, hosts):
        service = connect(server.url)
        client = service.create_lora_training_client(base_model=str(folder), rank=4).result()
        first, reference = train(client, texts), frozen_reference(folder, None)
        expected = [reference.logprobs(text[:-1])[np.arange(len(text) - 1), text[1:]] for text in texts]
        assert_scores_close(first, np.concatenate(expected))

        saved = client.save_state("one").result().path
        resumed = service.create_training_client_from_state_with_optimizer(saved).result()
        for _ in range(2):
            unbroken = train(client, texts)
            assert_scores_close(train(resumed, texts), unbroken)
        assert unbroken.mean() > first.mean() + 0.3

        sampler = resumed.save_weights_and_get_sampling_client().result()
        prompt, options = texts[3], types.SamplingParams(max_tokens=10, seed=0, stop=[])
        for sequence in sampler.sample(types.ModelInput.from_ints(prompt), 2, options).result().sequences:
            scored = logprobs(client.forward([datum([*prompt, *sequence.tokens])], "cross_entropy"))
            assert_scores_close(np.float32(sequence.logprobs), scored[len(prompt) - 1 :])

        for host in hosts:
            ranks = psutil.Process(host.pid).children(recursive=True)
            libraries = [region.path for rank in ranks for region in rank.memory_maps()]
            assert any("jaxlib" in path for path in libraries)
            assert not any("libtorch" in path for path in libraries)
