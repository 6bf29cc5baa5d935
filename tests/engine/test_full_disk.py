"""A real server on a small file system that is really full."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
import tinker

from tests.api.helpers import BIG_STEP, close, datum, logprobs, new_trainer, train
from tests.support.models import tiny_model
from tests.worker.helpers import eventually
from tinsmith.launch import LocalServer, connect

pytestmark = pytest.mark.slow
UNSHARE = ["unshare", "--user", "--map-root-user", "--mount"]
"""In a mount namespace of its own, a process needs no rights to mount a tmpfs, and no other process sees it."""


def test_on_a_full_disk_users_can_start_see_the_cause_delete_and_go_on(tmp_path):
    mount = f'mount -t tmpfs -o size=48m tmpfs "{tmp_path}"'
    if subprocess.run(["sh", "-c", f"{' '.join(UNSHARE)} {mount}"], capture_output=True).returncode:
        pytest.skip("This machine does not let a test mount a file system of its own.")
    script = [sys.executable, "-m", "tests.engine.test_full_disk", str(tmp_path)]
    ended = subprocess.run(
        [*UNSHARE, "sh", "-c", f'{mount} && exec "$@"', "sh", *script],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr


def fill(disk):
    with contextlib.suppress(OSError), (disk / "filler").open("ab", buffering=0) as file:
        while True:
            file.write(os.urandom(4096))


def go_through_a_full_disk(disk):
    with LocalServer(str(tiny_model("qwen3")), state_dir=disk / "state") as server:

        def health():
            return httpx.get(f"{server.url}/api/v1/healthz", trust_env=False)

        def listed():
            return {one.tinker_path for one in rest.list_checkpoints(trainer.model_id).result().checkpoints}

        service = connect(server.url)
        rest = service.create_rest_client()
        trainer, twin = new_trainer(service, server), new_trainer(service, server)
        for one in (trainer, twin):
            train(one)
        paths = [trainer.save_state(f"saved-{index}").result().path for index in range(24)]

        fill(disk)
        assert health().status_code == 503
        assert "is full" in health().json()["detail"]
        with pytest.raises(tinker.RequestFailedError, match=r"space|full"):
            trainer.save_state("no-room").result()

        for stop in (lambda: (server.process.kill(), server.process.wait()), server.stop):
            stop()
            fill(disk)
            server.start()
            server.wait_until_ready()
            fill(disk)
            assert "is full" in health().json()["detail"]
            assert listed() == set(paths)
            assert rest.list_training_runs().result().training_runs
            rest.delete_checkpoint_from_tinker_path(paths.pop()).result()

        fill(disk)
        rest.set_checkpoint_ttl_from_tinker_path(paths.pop(), 1).result()
        time.sleep(1)
        fill(disk)
        eventually(lambda: len([*server.state_dir.glob("checkpoints/*")]) == len(paths))
        while paths:
            rest.delete_checkpoint_from_tinker_path(paths.pop()).result()
        eventually(lambda: health().status_code == 200)
        for one in (trainer, twin):
            one.forward_backward([datum()], "cross_entropy")
            one.optim_step(BIG_STEP).result()
        close(logprobs(trainer), logprobs(twin))
        trainer.save_state("room-again").result()
        assert "Traceback" not in server.log.read_text()


if __name__ == "__main__":
    go_through_a_full_disk(Path(sys.argv[1]))
