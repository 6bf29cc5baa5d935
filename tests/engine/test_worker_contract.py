"""What the engine relies on in a worker, tested on the real one and on the fake one that the other tests use."""

import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.engine.fake_worker import HOLD
from tests.engine.rig import forward, job
from tests.support import worker as support
from tests.support.models import tiny_model
from tests.support.worker import FailedError
from tinsmith.protocol import commands
from tinsmith.protocol.commands import Cancel, Create, Delete, DropSnapshot, LoadSnapshot, Publish, Run, Sample, Save
from tinsmith.protocol.sampling import PromptScoring
from tinsmith.protocol.training import Adam, Segment
from tinsmith.weights.parameters import ModelSpec

SPEC = ModelSpec(rank=4)
ALL_PARTS = ("weights", "first_moments", "second_moments", "gradients")
ADAM = Adam(learning_rate=0.01, eps=1e-6)
TOKENS = [3, 1, 4, 1, 5]


@pytest.fixture(scope="module", params=["fake", pytest.param("real", marks=pytest.mark.slow)])
def worker(request, tmp_path_factory):
    switches = tmp_path_factory.mktemp("switches")
    (switches / "hold").touch()

    def start_fake(connection, env):
        with connection:
            script = Path(__file__).with_name("fake_worker.py")
            command = [sys.executable, script, switches, str(connection.fileno())]
            return subprocess.Popen(command, env=env, pass_fds=[connection.fileno()])

    with pytest.MonkeyPatch.context() as patch:
        if request.param == "fake":
            patch.setattr(support, "start_rank", start_fake)
        starting = support.Worker(tiny_model("qwen3"))
    with starting as ready:
        yield ready
    assert ready.process.returncode == 0, "It should exit by itself when its socket closes."


@pytest.fixture
def model(worker):
    return create(worker)


def create(worker, checkpoint=None, parts=()):
    name = worker.new_name()
    worker.call(Create(name, SPEC, checkpoint, parts))
    return name


def segment(model, *datums):
    return Segment(model, forward(*datums or [TOKENS]).examples)


def scores(worker, model):
    return worker.call(Run([segment(model)], backward=False))[0]


def backward(worker, model):
    worker.call(Run([segment(model)], backward=True))


def step(worker, model):
    return worker.call(commands.Step(model, ADAM))


def train(worker, model):
    backward(worker, model)
    return step(worker, model)


def publish(worker, model):
    snapshot = worker.new_name()
    worker.call(Publish(snapshot, model))
    return snapshot


def sample(snapshot=None, **options):
    return Sample(replace(job(*TOKENS, **options), snapshot=snapshot))


def logprobs(worker, snapshot):
    return worker.call(sample(snapshot, temperature=0.0)).completions[0].logprobs


def endless_sample(worker, snapshot=None):
    return Sample(replace(job(HOLD, max_tokens=worker.capabilities.max_sample_tokens - 1), snapshot=snapshot))


def refusal(worker, command):
    with pytest.raises(FailedError) as raised:
        worker.call(command)
    return raised.value


def same(first, second):
    return np.allclose(first, second, rtol=1e-4, atol=1e-6)


def test_it_says_what_it_can_do_and_that_it_is_alive(worker):
    assert worker.capabilities.tokens_per_pass > 0
    assert worker.capabilities.max_sample_tokens > 1
    worker.wait_until(lambda: worker.gauges is not None)


def test_a_pass_gives_each_segment_its_scores(worker, model):
    narrow = segment(model, [1, 2], [3])
    targets = np.ones((5, 3), np.int32)
    wide = replace(forward(TOKENS).examples, targets=targets, inputs={"weights": targets.astype(np.float32)})
    answer = worker.call(Run([narrow, Segment(create(worker), wide)], backward=True))
    assert [(array.shape, array.dtype) for array in answer] == [((3, 1), np.float32), ((5, 3), np.float32)]
    assert all((array <= 0).all() for array in answer)


def test_gradients_add_up_over_backward_passes_and_a_step_clears_them(worker, model):
    twice = create(worker)
    worker.call(Run([segment(twice), segment(model), segment(twice)], backward=True))
    before = scores(worker, model)
    norm = step(worker, model)
    assert isinstance(norm, float)
    assert norm > 0
    assert same(step(worker, twice), 2 * norm)
    assert not same(scores(worker, model), before)
    assert step(worker, model) == 0


def test_a_step_that_is_not_finite_changes_nothing_and_drops_the_gradients(worker, model):
    examples = replace(forward(TOKENS).examples, inputs={"weights": np.full((5, 1), np.nan, np.float32)})
    worker.call(Run([Segment(model, examples)], backward=True))
    assert not math.isfinite(step(worker, model))
    untouched = create(worker)
    assert same(train(worker, model), train(worker, untouched))
    assert same(scores(worker, model), scores(worker, untouched))


def test_commands_take_effect_and_are_answered_in_the_order_sent(worker):
    name = worker.new_name()
    run = Run([segment(name)], backward=True)
    calls = [worker.submit(one) for one in (Create(name, SPEC), run, commands.Step(name, ADAM), run, Delete(name))]
    worker.result(calls[-1])
    assert all(map(worker.answered, calls))
    assert not same(worker.result(calls[1])[0], worker.result(calls[3])[0])


def test_a_command_on_an_unknown_model_fails_and_changes_nothing(worker, model):
    gone = create(worker)
    for _ in range(2):
        worker.call(Delete(gone))
    for command in (
        Run([segment(model), segment(gone)], backward=True),
        commands.Step(gone, ADAM),
        Save(gone, worker.new_path(), ("weights",)),
        Publish(worker.new_name(), gone),
    ):
        assert refusal(worker, command).by_user
    assert step(worker, model) == 0


def test_a_save_holds_the_model_as_it_was_when_asked(worker, model):
    train(worker, model)
    backward(worker, model)
    folder = worker.new_path()
    saving = worker.submit(Save(model, folder, ALL_PARTS))
    norm = step(worker, model)
    worker.result(saving)
    restored = create(worker, folder, ALL_PARTS)
    assert same(step(worker, restored), norm)
    assert same(scores(worker, restored), scores(worker, model))


def test_a_creation_replaces_the_model_and_takes_only_the_parts_asked_for(worker, model):
    fresh = scores(worker, model)
    train(worker, model)
    backward(worker, model)
    trained = scores(worker, model)
    folder = worker.save(model, *ALL_PARTS)
    worker.call(Create(model, SPEC))
    assert same(scores(worker, model), fresh)
    worker.call(Create(model, SPEC, folder, ("weights",)))
    assert step(worker, model) == 0
    assert same(scores(worker, model), trained)


def test_a_failed_creation_leaves_the_old_model(worker, model):
    folder = worker.save(model, "weights")
    train(worker, model)
    trained = scores(worker, model)
    for command in (
        Create(model, SPEC, worker.new_path(), ("weights",)),
        Create(model, SPEC, folder, ALL_PARTS),
        Create(model, ModelSpec(rank=8), folder, ("weights",)),
    ):
        assert refusal(worker, command).by_user
    assert same(scores(worker, model), trained)


def test_a_save_that_cannot_be_written_is_not_the_clients_fault(worker, model):
    file = worker.new_path()
    file.touch()
    assert not refusal(worker, Save(model, file / "folder", ("weights",))).by_user
    assert train(worker, model) > 0


def test_a_snapshot_never_changes_and_is_the_same_from_memory_and_from_disk(worker, model):
    train(worker, model)
    published = publish(worker, model)
    folder = worker.save(model, "weights")
    before = logprobs(worker, published)
    train(worker, model)
    assert not same(logprobs(worker, publish(worker, model)), before)
    worker.call(Delete(model))
    loaded = worker.new_name()
    worker.call(LoadSnapshot(loaded, folder))
    assert same(logprobs(worker, published), before)
    assert same(logprobs(worker, loaded), before)


def test_a_dropped_snapshot_finishes_its_samples_and_takes_no_more(worker, model):
    snapshot = publish(worker, model)
    running = worker.submit(sample(snapshot, max_tokens=20))
    for _ in range(2):
        worker.call(DropSnapshot(snapshot))
    assert len(worker.result(running).completions[0].tokens) == 20
    assert refusal(worker, sample(snapshot)).by_user
    assert refusal(worker, LoadSnapshot(snapshot, worker.new_path())).by_user


def test_a_sample_has_the_shapes_asked_for(worker):
    scoring = PromptScoring(first=2, top_k=2, targets=np.array([[1, -1]] * 3, np.int32), alternatives=4)
    result = worker.call(sample(num_samples=2, top_k_logprobs=5, scoring=scoring))
    assert len(result.completions) == 2
    for completion in result.completions:
        assert (completion.tokens.shape, completion.tokens.dtype) == ((3,), np.int32)
        assert (completion.logprobs.shape, completion.logprobs.dtype) == ((3,), np.float32)
        assert completion.top_k.ids.shape == completion.top_k.logprobs.shape == (3, 5)
        assert completion.stop_reason == "length"
    assert result.prompt.logprobs.shape == (3,)
    assert result.prompt.top_k.ids.shape == (3, 2)
    assert result.prompt.alternatives.ids.shape == (3, 4)
    assert result.prompt.targets[:, 1].tolist() == [0, 0, 0]
    plain = worker.call(sample())
    assert plain.prompt is None
    assert plain.completions[0].top_k is None


def test_a_seed_repeats_a_sample_and_a_stop_token_ends_it(worker):
    tokens = worker.call(sample(max_tokens=8, seed=7)).completions[0].tokens.tolist()
    stopped = worker.call(sample(max_tokens=8, seed=7, stop_tokens=(tokens[4],))).completions[0]
    assert stopped.tokens.tolist() == tokens[: tokens.index(tokens[4]) + 1]
    assert len(stopped.logprobs) == len(stopped.tokens)
    assert stopped.stop_reason == "stop"


def test_a_sample_that_cannot_fit_is_refused(worker):
    assert refusal(worker, sample(max_tokens=worker.capabilities.max_sample_tokens)).by_user


def test_only_a_stream_reports_progress_which_adds_up_to_the_result(worker):
    quiet, streamed = [worker.submit(sample(num_samples=2, stream=stream)) for stream in (False, True)]
    worker.result(quiet)
    for index, completion in enumerate(worker.result(streamed).completions):
        reported = [report.piece.tokens for report in worker.progress[streamed] if report.index == index]
        assert np.concatenate(reported).tolist() == completion.tokens.tolist()
    assert not worker.progress[quiet]


def test_training_goes_on_beside_a_sample_and_a_cancel_ends_that(worker, model):
    running = worker.submit(endless_sample(worker))
    assert train(worker, model) > 0
    assert not worker.answered(running)
    worker.call(Cancel(running))
    with pytest.raises(FailedError, match="cancelled"):
        worker.result(running)


def test_a_cancel_of_anything_but_a_running_sample_does_nothing(worker, model):
    answered = worker.submit(sample())
    worker.result(answered)
    saving = worker.submit(Save(model, worker.new_path(), ("weights",)))
    for call_id in (saving, answered, 10**9):
        worker.call(Cancel(call_id))
    worker.result(saving)
