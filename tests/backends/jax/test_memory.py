"""Device memory: what stays resident, and what follows when it runs out."""

import jax
import pytest

from tests.backends.jax.tools import add_model, make_backend, make_layout
from tests.contract.tools import FULL, LORA, assert_scores_close, assert_tensors_close, expected_pass
from tests.support.models import tiny_model
from tinsmith.backends.jax import passes, tensors
from tinsmith.errors import UserError
from tinsmith.protocol.training import Segment

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder():
    return tiny_model("qwen3")


def exhausted(*_):
    raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1GiB.")


@pytest.mark.parametrize("ahead", [(), (128, 256)])
def test_a_micro_batch_that_does_not_fit_is_split_and_counted_once(folder, monkeypatch, ahead):
    backward, lengths = passes.backward, []

    def within_memory(layout, frozen, trained, batch, *rest):
        lengths.append(batch.tokens.shape[1])
        return (exhausted if lengths[-1] > 128 else backward)(layout, frozen, trained, batch, *rest)

    monkeypatch.setattr(passes, "backward", within_memory)
    layout = make_layout(folder, row_lengths=(128, 256), compile_ahead=bool(ahead))
    backend = make_backend(folder, layout, max_tokens_per_micro_batch=256)
    add_model(backend, folder, "model", LORA)
    expected = expected_pass(folder, LORA, lengths=(100, 90, 30, 120, 80))
    assert_scores_close(backend.trainer.run([Segment("model", expected.examples)], True)[0], expected.scores)
    assert_tensors_close(dict(backend.trainer.read("model", "gradients")), expected.gradients)
    assert lengths == [*ahead, 256, 128, 128, 128, 128]


def test_a_full_model_that_does_not_fit_is_refused(folder, monkeypatch):
    backend = make_backend(folder, make_layout(folder))
    monkeypatch.setattr(tensors, "zeros", exhausted)
    with pytest.raises(UserError, match="no memory for another model"):
        backend.trainer.create("model", FULL)


def test_idle_adapters_leave_the_device_and_come_back_whole(folder):
    backend, expected = make_backend(folder, make_layout(folder), max_lora_adapters=4), expected_pass(folder, LORA)
    used = []
    for model_id in "abcdefa":
        if len(used) < 6:
            add_model(backend, folder, model_id, LORA)
        backend.trainer.run([Segment(model_id, expected.examples)], True)
        used.append(sum(array.nbytes for array in jax.live_arrays()))
    assert used[2] < used[3] == used[6]
    doubled = {name: 2 * gradient for name, gradient in expected.gradients.items()}
    assert_tensors_close(dict(backend.trainer.read("a", "gradients")), doubled)
