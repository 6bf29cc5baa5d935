"""Every rank loads the base model that the server started with, or says why it cannot."""

import shutil
import socket

import pytest

from tests.support.hub import NAME, fine_tuned
from tests.support.models import tiny_model
from tests.support.worker import FailedError, Worker
from tests.worker.helpers import ENV, SPEC
from tinsmith.backends.base import Ranks
from tinsmith.protocol.channel import receive, send
from tinsmith.protocol.commands import Alive, Create
from tinsmith.protocol.settings import WorkerSettings
from tinsmith.weights.base_model import fetch_model
from tinsmith.weights.checkpoint import read_manifest
from tinsmith.weights.identity import identity_of
from tinsmith.weights.parameters import ModelSpec
from tinsmith.worker.process import start_rank
from tinsmith.worker.ranks.follower import START, Assignment, Fetched


def worker_on(identity, **config):
    return Worker(identity.name, "fake", env=ENV, settings={"base_identity": identity}, **config)


def test_all_ranks_download_the_commit_and_checkpoints_record_it(hub, tmp_path):
    first = hub.push(tiny_model("qwen3"))
    identity = identity_of(NAME, fetch_model(NAME))
    hub.push(fine_tuned(tmp_path / "tuned"))
    shutil.rmtree(tmp_path / "hub-cache")
    with worker_on(identity, tensor_parallel_size=2) as worker:
        worker.call(Create("a", SPEC))
        assert read_manifest(worker.save("a", "weights")).base_identity == identity
    assert [folder.name for folder in tmp_path.glob("hub-cache/*/snapshots/*")] == [first]


def test_a_replaced_folder_is_not_read_again(tmp_path):
    folder = shutil.copytree(tiny_model("qwen3"), tmp_path / "m")
    identity = identity_of(str(folder), folder)
    with worker_on(identity) as worker:
        fine_tuned(folder)
        worker.call(Create("adapter", SPEC))
        with pytest.raises(FailedError, match="holds another model"):
            worker.call(Create("full", ModelSpec(0)))
    with pytest.raises(FailedError, match=f"{identity.fingerprint[:12]}.*holds another model"), worker_on(identity):
        pass


def test_a_follower_whose_machine_has_other_weights_at_that_path_says_so(tmp_path):
    identity = identity_of(str(tiny_model("qwen3")), tiny_model("qwen3"))
    settings = WorkerSettings(str(fine_tuned(tmp_path / "m")), base_identity=identity)
    ours, theirs = socket.socketpair()
    with start_rank(theirs), ours:
        send(ours, Assignment(settings, Ranks(rank=1, size=2)))
        while isinstance(reply := receive(ours), Alive):
            pass
        assert "holds another model" in reply.message


def test_a_follower_fetches_the_model_before_any_rank_builds_its_backend(hub, tmp_path):
    hub.push(tiny_model("qwen3"))
    ours, theirs = socket.socketpair()
    with start_rank(theirs), ours:
        send(ours, Assignment(WorkerSettings(NAME, backend="missing"), Ranks(rank=1, size=2)))
        while isinstance(reply := receive(ours), Alive):
            pass
        assert reply == Fetched() and list(tmp_path.glob("hub-cache/*/snapshots/*/*.safetensors"))
        assert isinstance(receive(ours), Alive)  # Without leave to start, it has not yet found that it has no backend.
        send(ours, START)
        while isinstance(reply := receive(ours), Alive):
            pass
        assert "no backend named missing" in reply.message
