"""Several ranks on a fake backend, started by rank 0 or by hand."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

from tests.support.worker import PATIENCE_SECONDS, FailedError
from tests.worker.helpers import ENV, SPEC, calls, ended, eventually, examples, fake_worker, sample
from tinsmith.errors import UserError
from tinsmith.launch import free_port
from tinsmith.protocol.channel import frame
from tinsmith.protocol.commands import Create, LoadSnapshot, Publish, Run, Step
from tinsmith.protocol.settings import BackendConfig, WorkerSettings
from tinsmith.protocol.training import Adam, Segment
from tinsmith.worker.ranks import handshake, joining
from tinsmith.worker.ranks.group import count_ranks

SECRET = {handshake.SECRET: "a secret of some length"}


def pids(worker, size):
    return [calls(worker, rank)[0][1] for rank in range(size)]


def exercise(worker, size):
    """Send every kind of call, and see that all ranks made the same ones with the same tensors."""
    worker.call(Create("model", SPEC))
    worker.call(Step("model", Adam()))
    folder = worker.save("model", "weights", "first_moments")
    worker.call(Create("copy", SPEC, folder, ("weights", "first_moments")))
    worker.call(Publish("published", "copy"))
    worker.call(LoadSnapshot("loaded", folder))
    job = worker.submit(sample(50, "loaded"))
    worker.call(Run([Segment("model", examples())], True))
    worker.result(job)
    eventually(lambda: [call for call in calls(worker) if call[0] in ("run", "idle")][-1] == ["idle"])
    for rank in range(1, size):
        eventually(lambda rank=rank: len(calls(worker, rank)) == len(calls(worker)))
        assert calls(worker, rank)[1:] == calls(worker)[1:]


@contextlib.contextmanager
def joiner(address, *flags, env=SECRET):
    command = [sys.executable, "-m", "tinsmith", "worker", "--coordinator-address", address, *flags]
    with subprocess.Popen(command, env=os.environ | ENV | env, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.slow
def test_local_ranks_repeat_rank_0_and_end_with_it():
    with fake_worker(data_parallel_size=3) as worker:
        places = [calls(worker, rank)[0][2] for rank in range(3)]
        rendezvous = places[0]["rendezvous"]
        assert places == [dict(rank=rank, size=3, local_rank=rank, rendezvous=rendezvous) for rank in range(3)]
        assert rendezvous.startswith("127.0.0.1:")
        exercise(worker, 3)
        group = pids(worker, 3)
        worker.process.kill()
        eventually(lambda: all(map(ended, group)))


@pytest.mark.slow
def test_a_lost_rank_ends_the_group_in_mid_computation():
    with fake_worker({"run": {"fault": "hang"}}, data_parallel_size=3) as worker:
        worker.submit(Run([], True))
        eventually(lambda: calls(worker, 2)[-1][0] == "run")
        group = pids(worker, 3)
        os.kill(group[1], signal.SIGKILL)
        assert worker.wait_for_exit() == 1
        eventually(lambda: all(map(ended, group)))


@pytest.mark.slow
def test_a_refusal_by_all_ranks_is_an_answer_and_by_one_a_crash():
    faults = {"begin": {"fault": "refuse"}, "run": {"fault": "refuse", "rank": 1}}
    with fake_worker(faults, tensor_parallel_size=2) as worker:
        worker.call(Create("model", SPEC))
        with pytest.raises(FailedError, match="Not this one"):
            worker.call(LoadSnapshot("loaded", worker.save("model", "weights")))
        worker.call(Step("model", Adam()))
        eventually(lambda: ["step", "model", 1] in calls(worker, 1))
        worker.submit(Run([], True))
        assert worker.wait_for_exit() == 1


@pytest.mark.slow
def test_why_another_rank_could_not_start_reaches_the_engine():
    worker = fake_worker({"build": {"fault": "memory", "rank": 1}}, pipeline_parallel_size=2)
    with pytest.raises(FailedError, match="Rank 1: There is too little memory"), worker:
        pass


@pytest.mark.slow
def test_ranks_started_by_hand_join_in_any_order_and_rejoin_after_a_kill():
    address = f"127.0.0.1:{free_port()}"
    layout = dict(data_parallel_size=3, coordinator_address=address, env=SECRET)
    second = ["--num-processes", "3", "--process-id", "2"]
    with joiner(address, env=SECRET | {"RANK": "1", "WORLD_SIZE": "3", "CUDA_VISIBLE_DEVICES": "7"}) as early:
        assert "waiting" in early.stderr.readline()
        worker = fake_worker(**layout)
        with joiner(address, *second) as late, worker:
            assert [calls(worker, rank)[0][2]["local_rank"] for rank in range(3)] == [0, 0, 1]
            exercise(worker, 3)
            group = pids(worker, 3)
            late.kill()
            assert worker.wait_for_exit() == 1
            assert worker.lost_a_rank
            eventually(lambda: all(map(ended, group)))
        with joiner(address, *second), fake_worker(**layout) as worker:
            exercise(worker, 3)
            group = pids(worker, 3)
        eventually(lambda: all(map(ended, group)))


@pytest.mark.slow
def test_strangers_and_misfits_are_turned_away_and_the_group_still_forms(tmp_path):
    class Trace:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    address = f"127.0.0.1:{(port := free_port())}"
    worker = fake_worker(data_parallel_size=2, coordinator_address=address, env=SECRET)
    with contextlib.ExitStack() as stack:
        stack.push(worker)
        for size, env, message in [("2", {handshake.SECRET: "other"}, "is not the same"), ("4", SECRET, "has 2 proc")]:
            with joiner(address, "--num-processes", size, "--process-id", "1", env=env) as process:
                assert message in process.communicate(timeout=PATIENCE_SECONDS)[1]
                assert process.returncode == 1
        with socket.create_connection(("127.0.0.1", port)) as stranger, contextlib.suppress(ConnectionError):
            stranger.sendall(bytes(2 * handshake.TOKEN_BYTES) + b"".join(frame(Trace())))
            stranger.makefile("rb").read()
        stack.enter_context(joiner(address, "--num-processes", "2", "--process-id", "1"))
        worker.result(0)
        assert not (tmp_path / "unpickled").exists()
        pickle.loads(pickle.dumps(Trace()))
        assert (tmp_path / "unpickled").exists()


def test_a_rank_whose_id_stays_taken_says_so_and_in_the_end_gives_up(monkeypatch, capsys):
    monkeypatch.setattr(joining, "ID_TAKEN_SECONDS", 0.1)
    address = f"127.0.0.1:{free_port()}"
    hellos = [joining.Hello(rank, 3, "machine", joining._hash_source()) for rank in (1, 2)]
    with ThreadPoolExecutor() as threads:
        admitting = threads.submit(joining.admit_followers, address, 3)
        twins = [threads.submit(joining._join, address, hellos[0]) for _ in range(2)]
        refusal = next(as_completed(twins)).exception()
        threads.submit(joining._join, address, hellos[1])
        for follower in admitting.result():
            follower.connection.sendall(b"its assignment")
    assert isinstance(refusal, UserError) and "already joined with the id 1" in str(refusal)
    assert capsys.readouterr().err.count("may have been lost. Rank 1 keeps trying.") == 1


def test_beyond_loopback_a_secret_is_required(monkeypatch):
    monkeypatch.setenv(handshake.SECRET, "short")
    assert handshake.read_secret("127.0.0.1") == b"short"
    with pytest.raises(UserError, match=handshake.SECRET):
        handshake.read_secret("192.0.2.1")


@pytest.mark.parametrize("address", ["localhost", ":80", "localhost:http", "localhost:99999"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(UserError, match="HOST:PORT"):
        joining.resolve(address)


@pytest.mark.parametrize(
    ("rank", "size", "env", "place"),
    [
        (2, 4, {"RANK": "0", "WORLD_SIZE": "9"}, (2, 4)),
        (None, None, {"SLURM_PROCID": "3", "SLURM_NTASKS": "4"}, (3, 4)),
        (None, None, {"RANK": "5", "WORLD_SIZE": "8", "SLURM_PROCID": "1", "SLURM_NTASKS": "2"}, (5, 8)),
        (None, 16, {"RANK": "0", "WORLD_SIZE": "15"}, (1, 16)),
    ],
)
def test_the_place_in_the_group_comes_from_flags_or_the_launcher(rank, size, env, place):
    assert joining.place_in_group(rank, size, env) == place


def test_a_missing_or_impossible_place_is_refused():
    with pytest.raises(UserError, match="--process-id"):
        joining.place_in_group(None, 4, {})
    with pytest.raises(UserError, match="ids 0 to 3"):
        joining.place_in_group(4, 4, {})


def test_the_number_of_ranks_follows_from_the_layout():
    def count(backend, **config):
        return count_ranks(WorkerSettings("model", backend, BackendConfig(tensor_parallel_size=2, **config)))

    assert count("megatron", pipeline_parallel_size=3, virtual_pipeline_parallel_size=2, context_parallel_size=2) == 12
    assert (count("jax"), count("jax", num_processes=4)) == (1, 4)
    with pytest.raises(UserError, match="num_processes is 3, but the parallel sizes multiply to 2"):
        count("fsdp", num_processes=3)
