"""A server whose ranks are on separate hosts, through a slow download, partitions, and hosts that lose power.

The hosts share no files. Each fetches the model from a stand-in hub into its own cache. No timeout is shortened for the
test, so it mostly waits: a silent host counts as lost after a minute.
"""

import contextlib
import json
import sys
import time

import httpx
import numpy as np
import pytest
from tinker import types

from tests.api.helpers import close, datum, logprobs, text
from tests.support.hub import NAME, serving_hub
from tests.support.models import VOCAB, tiny_model
from tests.support.network import OWN_ADDRESS, Network, in_own_network, wait_until
from tinsmith.launch import LocalServer, connect
from tinsmith.worker.ranks.handshake import SECRET

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

LAYOUTS = {
    "fsdp": {"fully_sharded_data_parallel_size": 2},
    "megatron": {"pipeline_parallel_size": 2, "sampler_tensor_parallel_size": 2},
    "jax": {"fully_sharded_data_parallel_size": 2, "num_processes": 2},
}
ADAM = types.AdamParams(learning_rate=3e-3, eps=1e-2)
QUICK_COMPILATION = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
BRIEF_SECONDS = 10
RESTART = "starting another"
JOINED = "has joined"


class Cluster:
    """The first host runs `tinsmith serve`, and each other one `tinsmith worker`."""

    def __init__(self, hosts, hub, backend, layout):
        self.hosts = hosts
        self.hub = hub
        self.url = f"http://{hosts[0].address}:8000"
        self.processes = {}
        """Each rank's latest `tinsmith` command."""
        self._backend = backend
        self._layout = layout

    def start(self, rank, coordinator=None):
        host = self.hosts[rank]
        if rank == 0:
            config = self._layout | {"coordinator_address": f"{coordinator or host.address}:7777"}
            flags = ["serve", "--base-model", NAME, "--backend", self._backend, "--backend-config", json.dumps(config)]
            flags += ["--host", host.address, "--allow-no-keys", "--device", "cpu"]
        else:
            flags = ["worker", "--coordinator-address", "node0:7777", "--process-id", str(rank)]
            flags += ["--num-processes", str(len(self.hosts))]
        env = {"HF_ENDPOINT": self.hub.url, SECRET: "a secret of some length", "XLA_FLAGS": QUICK_COMPILATION}
        self.processes[rank] = host.start(sys.executable, "-m", "tinsmith", *flags, env=env)

    def reboot(self, rank):
        self.hosts[rank].power_on()
        self.start(rank)

    def wait_until(self, condition):
        """No `tinsmith` command may end meanwhile."""

        def holds():
            assert all(process.poll() is None for process in self.processes.values()), "A tinsmith command has ended."
            return condition()

        wait_until(holds)

    def wait_for_log(self, rank, words, times=1):
        self.wait_until(lambda: self.hosts[rank].log().count(words) >= times)

    def power_off(self, rank):
        self.hosts[rank].power_off()
        self.processes.pop(rank).wait()

    def is_ready(self):
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/api/v1/healthz").status_code == 200
        return False

    def restarts(self):
        return self.hosts[0].log().count(RESTART)


@contextlib.contextmanager
def cluster_of(count, folder, backend="fsdp", layout=None):
    with Network(folder, count) as network, serving_hub(OWN_ADDRESS) as hub:
        hub.push(tiny_model("qwen3"))
        yield Cluster(network.hosts, hub, backend, layout or {"data_parallel_size": count})


class Run:
    """An adapter and a full model that train side by side. `seen` has every logprob that they were told."""

    def __init__(self, url, base_model):
        self._service = connect(url)
        futures = [self._service.create_lora_training_client(base_model, rank=rank, seed=1) for rank in (4, 0)]
        self._trainers = [future.result() for future in futures]
        self._random = np.random.default_rng(0)
        self.seen = []

    def step(self, trouble=None):
        """Two passes and an update. `trouble` begins when the ranks hold the first's gradients, and ends later."""
        self._note(self._start_pass())
        with trouble or contextlib.nullcontext():
            passes = self._start_pass()
            updates = [trainer.optim_step(ADAM) for trainer in self._trainers]
        self._note(passes)
        for update in updates:
            update.result()

    def save_and_resume(self):
        paths = [trainer.save_state("halfway").result().path for trainer in self._trainers]
        self._trainers = [self._service.create_training_client_from_state_with_optimizer(p).result() for p in paths]

    def sample(self):
        for trainer in self._trainers:
            sampler = trainer.save_weights_and_get_sampling_client().result()
            options = types.SamplingParams(max_tokens=6, temperature=0, stop=[])
            for request in [sampler.sample(text(prompt), 1, options) for prompt in ([5, 6, 7], [8, 9])]:
                (sequence,) = request.result().sequences
                self.seen += [sequence.tokens, sequence.logprobs]
            self.seen.append(logprobs(trainer))

    def _start_pass(self):
        data = [datum(self._random.integers(VOCAB, size=length)) for length in (20, 7, 13)] + [datum()]
        return [trainer.forward_backward(data, "cross_entropy") for trainer in self._trainers]

    def _note(self, passes):
        for future in passes:
            self.seen += [output["logprobs"].to_numpy() for output in future.result().loss_fn_outputs]


def train(url, base_model, troubles):
    run = Run(url, base_model)
    run.step()
    run.save_and_resume()
    for trouble in troubles:
        run.step(trouble)
    run.sample()
    return run.seen


def assert_as_on_one_host(seen, steps):
    with LocalServer(str(tiny_model("qwen3")), "--device", "cpu") as server:
        unbroken = train(server.url, server.base_model, [None] * steps)
    close(np.concatenate(seen), np.concatenate(unbroken))
    before_training, after_training = unbroken[3], unbroken[-6]  # The adapter's, for the datum of every pass.
    assert after_training.mean() > before_training.mean() + 0.1


@contextlib.contextmanager
def brief_partition(cluster):
    restarts = cluster.restarts()
    cluster.hosts[1].disconnect()
    yield
    time.sleep(BRIEF_SECONDS)
    cluster.hosts[1].connect()
    assert cluster.restarts() == restarts


@contextlib.contextmanager
def long_partition(cluster):
    assert cluster.restarts() == 0  # The brief one was sat out.
    cluster.hosts[1].disconnect()
    yield
    cluster.wait_for_log(0, RESTART)
    cluster.hosts[1].connect()
    cluster.wait_for_log(1, JOINED, times=2)
    cluster.wait_until(cluster.is_ready)


@contextlib.contextmanager
def power_cut(cluster, rank):
    joins = cluster.hosts[1].log().count(JOINED)
    cluster.power_off(rank)
    yield
    time.sleep(BRIEF_SECONDS)
    cluster.reboot(rank)
    cluster.wait_for_log(1, JOINED, times=joins + 1)
    cluster.wait_until(cluster.is_ready)


@pytest.mark.parametrize("backend", LAYOUTS)
@in_own_network
def test_a_troubled_run_on_two_hosts_ends_where_an_unbroken_one_on_one_host_does(backend, tmp_path):
    with cluster_of(2, tmp_path, backend, LAYOUTS[backend]) as cluster:
        first, second = cluster.hosts
        cluster.hub.slow_clients.add(second.address)
        cluster.start(1)
        cluster.start(0)
        cluster.wait_for_log(0, "still fetching the base model: 1.")
        cluster.hub.slow_clients.clear()
        cluster.wait_until(cluster.is_ready)

        troubles = [brief_partition(cluster), long_partition(cluster), power_cut(cluster, 1), power_cut(cluster, 0)]
        seen = train(cluster.url, NAME, troubles)
        assert cluster.restarts() == 2

        for host in cluster.hosts:
            assert any(host.disk.glob(".cache/huggingface/hub/*/snapshots/*/*.safetensors"))
        assert second.start("test", "-e", "tinsmith-state").wait() == 1
        assert first.start("test", "-e", "tinsmith-state").wait() == 0
    assert_as_on_one_host(seen, len(troubles))


@in_own_network
def test_the_group_forms_though_hosts_are_lost_meanwhile(tmp_path):
    with cluster_of(3, tmp_path) as cluster:
        cluster.start(0)
        cluster.start(1)
        cluster.wait_for_log(0, "with the process ids 2.")

        # It is back before the server knows that it has gone, and finds its id taken.
        # A packet that the server sends while the host boots tells it sooner, so this may take several tries.
        joins = 1
        while "already joined with the id 1" not in cluster.hosts[1].log():
            assert joins < 5, "The host never found its id taken."
            cluster.power_off(1)
            cluster.reboot(1)
            joins += 1
            cluster.wait_for_log(0, "with the process ids 2.", times=joins)

        # It goes again, and the server assigns it its place before noticing.
        cluster.power_off(1)
        cluster.hub.slow_clients.add(cluster.hosts[2].address)
        cluster.start(2)
        cluster.wait_for_log(0, f"{RESTART}. Rank 1 was lost")
        cluster.reboot(1)

        # Another loses power in the middle of its download.
        cluster.wait_for_log(0, "still fetching the base model: 2.")
        cluster.power_off(2)
        cluster.hub.slow_clients.clear()
        cluster.reboot(2)
        cluster.wait_for_log(0, f"{RESTART}. Rank 2 was lost")

        cluster.wait_until(cluster.is_ready)
        seen = train(cluster.url, NAME, [None] * 2)
    assert_as_on_one_host(seen, 2)


@in_own_network
def test_both_hosts_say_why_they_cannot_meet_at_a_name_that_means_loopback(tmp_path):
    with cluster_of(2, tmp_path) as cluster:
        cluster.start(0, coordinator="node0")
        cluster.start(1)
        cluster.wait_for_log(0, "On this machine node0 stands for 127.0.1.1")
        cluster.wait_for_log(1, "Connection refused")
