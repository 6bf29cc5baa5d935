"""Bad neighbours, a full disk, corrupt files and signals, on the real server and worker through the SDK."""

import resource
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import tinker
from tinker import types

from tests.api.helpers import BIG_STEP, Http, close, datum, logprobs, new_trainer, text, train, trained
from tests.engine.rl_tenant import descendants, worker_of
from tests.support.models import tiny_model
from tests.worker.helpers import ended, eventually
from tinsmith.launch import LocalServer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    """The tests here harm their server, so it is not the shared one."""
    with LocalServer(str(tiny_model("qwen3"))) as running:
        yield running


def test_a_tenant_whose_weights_turn_nan_is_told_and_harms_no_other(server, service):
    healthy, diverged = new_trainer(service, server), trained(service, server)
    diverged.forward_backward([datum()], "cross_entropy")
    diverged.optim_step(types.AdamParams(learning_rate=1e30)).result()
    for _ in range(2):
        passes = [one.forward_backward([datum()], "cross_entropy") for one in (diverged, healthy)]
        steps = [one.optim_step(BIG_STEP) for one in (diverged, healthy)]
        for future in (passes[0], steps[0]):
            with pytest.raises(tinker.RequestFailedError, match="not finite"):
                future.result()
    expected = logprobs(trained(service, server))
    samplers = [one.save_weights_and_get_sampling_client().result() for one in (diverged, healthy)]
    doomed = samplers[0].sample(text(), 2, types.SamplingParams(max_tokens=8))
    close(logprobs(samplers[1]), expected)
    close(logprobs(healthy), expected)
    with pytest.raises(tinker.RequestFailedError, match=r"finite|NaN"):
        doomed.result()


def test_heartbeats_are_answered_while_512_samples_wait(server, service):
    sampler = service.create_sampling_client(base_model=server.base_model).result()
    with Http(server) as http:

        def accepted():
            stats = http.get("stats").json()
            return stats["queued_sample_requests"] + stats["sampled_tokens_total"]

        session, before = http.call("create_session")["session_id"], accepted()
        worker_of(server).suspend()  # So that all of them are under way at once.
        samples = [sampler.sample(text(), 1, types.SamplingParams(max_tokens=1)) for _ in range(512)]
        while accepted() < before + len(samples):
            time.sleep(0.1)
        http.call("session_heartbeat", session_id=session)
        eventually(lambda: worker_of(server))  # On a slow machine, the server has replaced the stopped one.
        worker_of(server).resume()
    assert all(len(sample.result().sequences) == 1 for sample in samples)


def test_a_corrupt_checkpoint_is_named(server, service):
    before = set(server.state_dir.glob("checkpoints/*/weights-*"))
    path = trained(service, server).save_state("a").result().path
    (file,) = set(server.state_dir.glob("checkpoints/*/weights-*")) - before
    content = bytearray(file.read_bytes())
    content[-5] ^= 1
    file.write_bytes(content)
    with pytest.raises(tinker.RequestFailedError, match=f"{path}.*{file.name}.*checksum"):
        service.create_training_client_from_state(path).result()


def test_a_full_disk_fails_what_needed_it_and_damages_nothing(server, service):
    def limit(process, size):
        process.rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    trainer, untroubled = trained(service, server), trained(service, server)
    path, saved = trainer.save_state("a").result().path, logprobs(trainer)
    limit(worker_of(server), 20_000)
    with pytest.raises(tinker.RequestFailedError, match="could not be written"):
        trainer.save_state("a", overwrite=True).result()
    limit(worker_of(server), resource.RLIM_INFINITY)

    limit(psutil.Process(server.process.pid), 0)
    with pytest.raises(tinker.RequestFailedError, match="journal could not be written"):
        trainer.forward_backward([datum(np.arange(1, 100))], "cross_entropy").result()
    limit(psutil.Process(server.process.pid), resource.RLIM_INFINITY)

    train(trainer)
    train(untroubled)
    children = descendants(server)
    worker_of(server).suspend()  # So that it cannot notice the server's death by itself.
    server.process.kill()
    server.process.communicate()
    eventually(lambda: all(ended(child.pid) for child in children))
    server.start()
    close(logprobs(trainer), logprobs(untroubled))
    close(logprobs(service.create_training_client_from_state(path).result()), saved)


def test_a_second_server_on_the_state_folder_is_refused(server):
    flags = ["--base-model", server.base_model, "--state-dir", server.state_dir, "--port", "0"]
    second = subprocess.run([sys.executable, "-m", "tinsmith", "serve", *flags], capture_output=True, text=True)
    assert second.returncode == 1
    assert "Another server is using" in second.stderr and "Traceback" not in second.stderr


def test_sigterm_drains_and_leaves_no_child(server, service):
    trainer, children = trained(service, server), descendants(server)
    folders = len(list(server.state_dir.glob("checkpoints/*")))
    worker_of(server).suspend()
    trainer.save_state("last")
    with pytest.raises(tinker.RequestFailedError):  # Once this is refused, the save before it has been acknowledged.
        trainer.save_state("../x").result()
    server.process.send_signal(signal.SIGTERM)
    worker_of(server).resume()
    assert server.process.wait(120) == 0
    assert all(ended(child.pid) for child in children)
    assert len(list(server.state_dir.glob("checkpoints/*"))) == folders + 1
