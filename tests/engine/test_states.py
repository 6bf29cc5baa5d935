"""The states that a training request passes through."""

import re
from collections import defaultdict
from pathlib import Path

import pytest

from tests.engine.fake_worker import HOLD, REFUSE
from tests.engine.rig import STEP, eventually, forward
from tinsmith.engine.requests import Rejected, SaveCheckpoint
from tinsmith.engine.training.job import TRANSITIONS, Job, RequestState

pytestmark = pytest.mark.anyio


@pytest.fixture
def path_of(monkeypatch):
    """The states that a request has entered after `RECEIVED`."""
    paths, move_to = defaultdict(list), Job.move_to

    def note(job, state):
        move_to(job, state)
        paths[job.id].append(state.name)

    monkeypatch.setattr(Job, "move_to", note)
    return lambda request_id: " ".join(paths[request_id])


def test_a_transition_outside_the_table_is_refused():
    assert set(TRANSITIONS) == set(RequestState)
    job = Job("model:1", 1, STEP, state=RequestState.APPLIED)
    with pytest.raises(RuntimeError, match="from APPLIED to RUNNING"):
        job.move_to(RequestState.RUNNING)


async def test_each_kind_of_request_takes_its_own_path(rig, path_of):
    model = await rig.model()
    expected = [
        (forward([1]), "BLOCKED WAITING RUNNING APPLIED"),
        (forward([1], backward=False), "BLOCKED WAITING RUNNING DONE"),
        (SaveCheckpoint("weights", "a"), "BLOCKED WAITING RUNNING COMMITTING DONE"),
        (forward([REFUSE]), "BLOCKED WAITING RUNNING FAILING DONE"),
        (Rejected("Bad."), "BLOCKED WAITING FAILING DONE"),
    ]
    for request, path in expected:
        request_id = await rig.submit(model, request)
        await rig.outcome(request_id)
        assert path_of(request_id) == path


async def test_a_rebuild_requeues_what_was_running_and_leaves_the_rest_as_it_is(rig, path_of):
    model = await rig.model()
    applied = await rig.submit(model, forward([1]), 1)
    await rig.outcome(applied)
    rig.switch("hold", True)
    running = await rig.submit(model, forward([HOLD]), 2)
    blocked = await rig.submit(model, forward([1]), 4)
    await eventually(lambda: len(rig.commands("Run")) == 2)
    await rig.kill_worker()
    rig.switch("hold", False)
    await rig.outcome(running)
    assert path_of(applied) == "BLOCKED WAITING RUNNING APPLIED"
    assert path_of(running) == "BLOCKED WAITING RUNNING WAITING RUNNING APPLIED"
    assert path_of(blocked) == "BLOCKED"


def test_the_manual_draws_and_explains_exactly_these_states():
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    _, drawing, rest = page.partition("### The states of a training request")[2].split("```", 2)
    assert set(re.findall("[A-Z]+", drawing)) == set(RequestState.__members__)
    assert re.findall(r"^\| `([A-Z]+)` \|", rest, re.MULTILINE) == list(RequestState.__members__)
