"""Four RL tenants on the real server and worker, while one or the other is killed at random moments."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.api.helpers import close, logprobs, new_trainer
from tests.engine.rl_tenant import rl_step, worker_of
from tests.support.models import tiny_model
from tinsmith.launch import LocalServer, connect

TENANTS = [
    ("importance_sampling", 4, "snapshot"),
    ("stable_reinforce", 8, "snapshot"),
    ("ppo", 0, "snapshot"),
    ("cispo", 16, "inflight"),
]
CALLS_PER_STEP = 5


def tenant(server, settings, steps, progress):
    """Returns all that it sampled, and its logprobs at the start and at the end. Halfway it saves and resumes."""
    loss, rank, kind = settings
    service, sampled = connect(server.url), []
    trainer = new_trainer(service, server, rank=rank)
    first = logprobs(trainer)
    for step in range(steps):
        sampled += rl_step(trainer, loss, step, kind, progress)
        if step == steps // 2:
            path = trainer.save_state("halfway").result().path
            trainer = service.create_training_client_from_state_with_optimizer(path).result()
    return sampled, first, logprobs(trainer)


def run(server, steps, kills, seed):
    """The kills fall at random points of the tenants' progress, so that all of them hit the run."""
    rng, calls = random.Random(seed), threading.Semaphore(0)
    moments = set(rng.sample(range(len(TENANTS) * (steps - 1) * CALLS_PER_STEP), kills))
    victims = rng.sample(["worker", "server"] * (kills // 2), kills)
    with ThreadPoolExecutor(len(TENANTS)) as pool:
        tenants = [pool.submit(tenant, server, settings, steps, calls.release) for settings in TENANTS]
        for moment in range(max(moments, default=-1) + 1):
            while not calls.acquire(timeout=1):
                [one.result() for one in tenants if one.done()]
            if moment in moments:
                time.sleep(rng.random() * 0.03)
                assert not all(one.done() for one in tenants)
                kill(server, victims.pop())
        return [one.result() for one in tenants]


def kill(server, victim):
    if victim == "server":
        server.process.kill()
        server.process.communicate()
        server.start()
        return
    while not (worker := worker_of(server)):
        time.sleep(0.05)
    worker.kill()


@pytest.mark.parametrize(
    ("steps", "kills"), [pytest.param(8, 4, marks=pytest.mark.slow), pytest.param(24, 20, marks=pytest.mark.long)]
)
@pytest.mark.timeout(1800)
def test_each_tenant_ends_where_an_unbroken_run_ends(steps, kills):
    with LocalServer(str(tiny_model("qwen3")), "--replay-seconds", "0") as server:
        unbroken = run(server, steps, 0, seed=0)
        broken = run(server, steps, kills, seed=0)
        assert "Traceback" not in server.log.read_text()
    for (expected_tokens, first, expected), (tokens, _, last) in zip(unbroken, broken, strict=True):
        print(f"Moved by {abs(expected - first).max():.2f}, and ended {abs(last - expected).max():.1e} apart.")
        assert abs(expected - first).max() > 0.05
        assert tokens == expected_tokens
        close(last, expected)
