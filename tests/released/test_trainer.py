"""The output folder of a `tinsmith train` that was killed after it had logged step 3, with a checkpoint of step 2."""

import json

import pytest

from tests.released.checks import assert_as_recorded, tinsmith
from tests.released.fixtures import contents, recorded, unpack
from tests.rl.runs import rows


@pytest.mark.slow
def test_it_resumes_as_the_release_ran_unbroken(hub_env, tmp_path):
    folder = unpack("trainer", tmp_path)
    assert "Resuming after step 2" in tinsmith("train", "run.toml", env=hub_env, cwd=folder)
    expected = recorded("trainer-expected")
    metrics = [{name: row[name] for name in row if not name.startswith("time/")} for row in expected["metrics"]]
    assert_as_recorded(rows(folder / "out"), metrics)
    assert_as_recorded(rows(folder / "out", "rollouts"), expected["rollouts"])


def test_a_newer_state_is_refused_and_left_alone(hub_env, tmp_path):
    folder = unpack("trainer", tmp_path)
    state = folder / "out" / "checkpoints" / "step_000002" / "state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"version": 1000}))
    stored = contents(folder / "out")
    printed = tinsmith("train", "run.toml", env=hub_env, cwd=folder, status=1)
    assert "step_000002 has format version 1000" in printed
    assert contents(folder / "out") == stored
