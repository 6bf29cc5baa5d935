"""The format of `state.json`."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tinsmith.errors import UserError
from tinsmith.rl.checkpoints import Checkpoints, State
from tinsmith.rl.config.reinforcement import Config

ROLLOUTS = {"replies": [[5, 0]], "logprobs": [[-1.5, -0.25]], "finished": [True]}
STORED = {
    "version": 1,
    "run_id": "abc",
    "identity": {"seed": 0},
    "kl_coefficient": 0.5,
    "step": 3,
    "models": {"actor": "tinker://run/weights/step-3"},
    "rollouts": ROLLOUTS,
}
STATE = State("abc", {"seed": 0}, 0.5, 3, {"actor": "tinker://run/weights/step-3"}, ROLLOUTS)


@pytest.fixture
def checkpoints(tmp_path):
    return Checkpoints(Config(model="org/name", algorithm="grpo", steps=5, output_dir=tmp_path, data={"train": "a"}))


@pytest.fixture
def file(tmp_path):
    (tmp_path / "checkpoints" / "step_000003").mkdir(parents=True)
    return tmp_path / "checkpoints" / "step_000003" / "state.json"


def test_the_state_is_written_and_read_under_the_keys_of_version_2(checkpoints, file):
    rest = SimpleNamespace(set_checkpoint_ttl_from_tinker_path=lambda *_: SimpleNamespace(result=lambda: None))
    added = {"start": "tinker://other/weights/start"}
    checkpoints.commit(replace(STATE, **added), rest)
    assert json.loads(file.read_text()) == STORED | added | {"version": 2}
    assert checkpoints.latest({"seed": 0}) == replace(STATE, **added)


def test_a_state_of_version_1_is_read(checkpoints, file):
    file.write_text(json.dumps(STORED))
    assert checkpoints.latest({"seed": 0}) == STATE


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"version": 3}, "format version 3"),
        ({key: value for key, value in STORED.items() if key != "models"}, "is damaged"),
        ([], "is damaged"),
    ],
)
def test_a_newer_or_damaged_state_is_refused_and_kept(checkpoints, file, stored, message):
    file.write_text(json.dumps(stored))
    with pytest.raises(UserError, match=message):
        checkpoints.latest({"seed": 0})
    assert json.loads(file.read_text()) == stored
