"""What `tinsmith train` sends to the dashboard."""

import io

import httpx
import pytest
from rich.console import Console

from tests.api.helpers import Http
from tests.rl.runs import rows, run
from tinsmith.rl import rl_job
from tinsmith.rl.dashboard import DashboardLog


def newest_run(http):
    return http.get("dashboard/runs").json()["runs"][0]


def test_rewards_validation_and_rollouts_reach_the_actors_run_also_after_a_resume(tmp_path, small_server, on_server):
    settings = (*on_server, "data.validation=validation.jsonl", "update.mini_batches=2")
    logged = {"reward/mean": {}, "validation/reward": {}}
    with Http(small_server) as http:
        for steps in (1, 2):
            run(tmp_path, "shown", *settings, f"steps={steps}")
            actor = newest_run(http)
            for name, values in logged.items():
                curve = http.get(f"training_runs/{actor['id']}/curve", params={"name": f"logged/{name}"}).json()
                values.update(zip(curve["step"], curve["value"], strict=True))
        rollouts = http.get(f"training_runs/{actor['id']}/rollouts").json()["rollouts"]
    assert (actor["name"], actor["step"], bool(actor["parent_id"])) == ("shown actor", 4, True)
    for name, values in logged.items():
        assert values == {2 * row["step"]: row[name] for row in rows(tmp_path / "shown") if name in row}
    written = [row for row in rows(tmp_path / "shown", "rollouts") if row["step"] == 2]
    assert [rollout | {"step": 2, "version": 1} for rollout in rollouts] == written


def test_a_run_that_fails_tells_the_server_why(tmp_path, small_server, on_server, monkeypatch):
    monkeypatch.setattr(rl_job, "function_scorer", lambda *_: lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(tmp_path, "broken", *on_server)
    with Http(small_server) as http:
        failed = newest_run(http)
    assert (failed["status"], failed["detail"]) == ("errored", "ZeroDivisionError: division by zero")


@pytest.mark.parametrize(
    ("status", "requests", "warning"), [(404, 1, "too old"), (400, 3, "lacks"), (None, 3, "lacks")]
)
def test_a_server_that_does_not_take_the_log_gets_one_warning_and_stops_nothing(status, requests, warning):
    sent = []

    def answer(request):
        sent.append(request)
        if status is None:
            raise httpx.ReadTimeout("timed out")
        return httpx.Response(status)

    console = Console(file=io.StringIO(), soft_wrap=True)
    log = DashboardLog(httpx.Client(base_url="http://127.0.0.1", transport=httpx.MockTransport(answer)), "run", console)
    log.metrics(1, {"reward": float("nan")})
    log.rollouts([{"reply": "a"}] * 9)
    [printed] = console.file.getvalue().splitlines()
    assert len(sent) == requests and warning in printed
