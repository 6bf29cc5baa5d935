"""One worker process on a fake backend: what the worker itself adds to the contract."""

import math

import numpy as np
import pytest

from tests.support.models import tiny_model
from tests.support.worker import FailedError, Worker
from tests.worker.helpers import SPEC, calls, eventually, examples, fake_worker, sample
from tinsmith.protocol.commands import Cancel, Create, Delete, LoadSnapshot, Publish, Run, Save, Step
from tinsmith.protocol.training import Adam, Segment
from tinsmith.weights.checkpoint import map_part, read_manifest
from tinsmith.weights.parameters import ModelSpec, random_weights

MOMENTS = ("weights", "first_moments", "second_moments")
COUNT = Adam(learning_rate=1.0)
"""The fake's norm is the learning rate times the step's number."""


@pytest.fixture(scope="module")
def worker():
    with fake_worker({"write gradients": {"fault": "refuse"}}) as worker:
        yield worker


@pytest.fixture
def model(worker):
    worker.call(Create(name := worker.new_name(), SPEC))
    yield name
    worker.call(Delete(name))


def test_the_worker_imports_no_framework_of_its_own(worker):
    assert calls(worker)[0][3] == []


def test_gauges_come_and_the_trainer_is_told_when_it_is_idle(worker, model):
    worker.wait_until(lambda: worker.gauges == {"models": 1} and calls(worker)[-1] == ["idle"])


def test_large_arrays_cross_in_both_directions(worker, model):
    array = np.arange(3_000_000)
    np.testing.assert_array_equal(worker.call(Run([Segment(model, examples(len(array)))], False))[0], array)


def test_the_step_count_leaves_out_failed_steps_and_comes_with_the_moments(worker, model):
    assert worker.call(Step(model, COUNT)) == 1
    assert math.isnan(worker.call(Step(model, Adam(learning_rate=math.nan))))
    assert worker.call(Step(model, COUNT)) == 2
    folder = worker.save(model, *MOMENTS)
    for parts, number in ((MOMENTS, 3), (("weights",), 1)):
        worker.call(Create(model, SPEC, folder, parts))
        assert worker.call(Step(model, COUNT)) == number


def test_a_save_holds_the_model_as_it_was_when_asked(worker, model):
    before, folder = worker.read(model), worker.new_path()
    save = worker.submit(Save(model, folder, MOMENTS))
    worker.call(Step(model, COUNT))
    assert worker.result(save) == read_manifest(folder)
    assert read_manifest(folder).steps == 0
    np.testing.assert_equal(map_part(folder, "weights"), before)


def test_a_failed_save_changes_nothing(worker, model):
    (file := worker.new_path()).touch()
    with pytest.raises(FailedError, match="could not be written"):
        worker.call(Save(model, file / "below", MOMENTS))
    assert worker.read(model)


def test_a_failed_replacement_leaves_the_old_model(worker, model):
    folder, damaged = worker.save(model, "weights", "gradients"), worker.save(model, "weights")
    (damaged / "weights-00000.safetensors").write_bytes(b"")
    worker.call(Step(model, COUNT))
    before = worker.read(model)
    for command, message in [
        (Create(model, SPEC, damaged, ("weights",)), "weights-00000.safetensors is corrupt"),
        (LoadSnapshot("snapshot", damaged), "weights-00000.safetensors is corrupt"),
        (Create(model, SPEC, folder, MOMENTS), "no first moments"),
        (Create(model, ModelSpec(rank=8), folder, ("weights",)), "rank 4, but the model 8"),
        (Create(model, ModelSpec(rank=4, alpha=1.0), folder, ("weights",)), "alpha 32.0, but the model 1.0"),
        (Create(model, SPEC, folder, ("weights", "gradients")), "Not this one"),
        (Step("unknown", COUNT), "unknown is not loaded"),
    ]:
        with pytest.raises(FailedError, match=message):
            worker.call(command)
    np.testing.assert_equal(worker.read(model), before)
    assert worker.call(Step(model, COUNT)) == 2
    worker.gauges = None
    worker.wait_until(lambda: worker.gauges == {"models": 1})


def test_a_full_model_that_is_lost_while_it_is_replaced_ends_the_worker():
    with fake_worker({"write gradients": {"fault": "refuse"}}) as worker:
        worker.call(Create("model", spec := ModelSpec(rank=0)))
        fatal = worker.submit(Create("model", spec, worker.save("model", "weights", "gradients"), ("gradients",)))
        assert worker.wait_for_exit() == 1
        assert not worker.answered(fatal)


def test_a_value_model_never_reaches_the_sampler(worker):
    worker.call(Create(name := worker.new_name(), ModelSpec(rank=4, head="value")))
    for command in (Publish("snapshot", name), LoadSnapshot("snapshot", worker.save(name, "weights"))):
        with pytest.raises(FailedError, match="value model"):
            worker.call(command)
    worker.call(Delete(name))


def test_commands_are_answered_while_a_sample_runs_and_a_cancel_ends_it(worker, model):
    endless = worker.submit(sample(10**9))
    worker.call(Run([], True))
    worker.call(sample(3))
    worker.call(Cancel(endless))
    with pytest.raises(FailedError, match="cancelled"):
        worker.result(endless)
    worker.call(Cancel(endless))


@pytest.mark.parametrize(
    ("fault", "message", "by_user"),
    [
        ("memory", "^There is too little memory for [^\n]*$", True),
        ("import", r"needs the package flax; run pip install '\.\[fake\]'", True),
        ("crash", "could not start: RuntimeError: A bug", False),
    ],
)
def test_a_failure_to_start_is_one_sentence(fault, message, by_user):
    with pytest.raises(FailedError, match=message) as caught, fake_worker({"build": {"fault": fault}}):
        pass
    assert caught.value.by_user == by_user


def test_an_unknown_backend_or_an_empty_folder_is_named(tmp_path):
    with pytest.raises(FailedError, match="no backend named other"), Worker(tiny_model("qwen3"), "other"):
        pass
    with pytest.raises(FailedError, match=r"config\.json cannot be read"), Worker(tmp_path):
        pass


def test_a_crash_ends_the_worker_after_the_earlier_answers():
    with fake_worker({"run": {"fault": "crash"}}) as worker:
        earlier, fatal = worker.submit(Create("model", SPEC)), worker.submit(Run([], True))
        assert worker.wait_for_exit() == 1
        assert worker.answered(earlier)
        assert not worker.answered(fatal)


def test_the_worker_exits_in_mid_computation_when_the_socket_closes():
    with fake_worker({"run": {"fault": "hang"}}) as worker:
        worker.submit(Run([], True))
        eventually(lambda: calls(worker)[-1][0] == "run")
    assert worker.process.returncode == 0


def test_a_further_adapter_of_a_known_shape_is_built_from_its_seed_when_first_used(worker, model):
    def built():
        return {call[1] for call in calls(worker) if call[0] == "create"}

    used, unused, wider = (worker.new_name() for _ in range(3))
    spec = ModelSpec(SPEC.rank, seed=7)
    for command in (Create(used, spec), Create(unused, spec), Create(wider, ModelSpec(rank=9)), Delete(unused)):
        worker.call(command)
    assert built() & {used, unused, wider} == {wider}
    weights = worker.read(used)
    for name, expected in random_weights(worker.arch, spec):
        np.testing.assert_array_equal(weights[name], expected)
    assert built() & {used, unused} == {used}
