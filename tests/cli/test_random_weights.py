"""`serve --random-weights`: a model from its config alone."""

import shutil

import numpy as np
import pytest
import tinker

from tests.support.models import tiny_model
from tinsmith.cli.serve.base_models import choose_base_models
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.launch import LocalServer, connect
from tinsmith.weights.base_model import fetch_served_model, map_weights
from tinsmith.weights.checkpoint import MANIFEST
from tinsmith.weights.identity import fingerprint
from tinsmith.weights.merge import merge
from tinsmith.weights.parameters import stored_shapes


@pytest.fixture
def bare(tmp_path, monkeypatch):
    """A model's folder without its weights."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return shutil.copytree(tiny_model("qwen3.5"), tmp_path / "bare", ignore=shutil.ignore_patterns("model*"))


def test_the_weights_are_repeatable_and_never_taken_for_the_real_ones(bare):
    folder = fetch_served_model(str(bare), None, random_weights=True)
    shapes = stored_shapes(read_description(folder))
    tensors = {name: tensor.astype(np.float32) for name, tensor in map_weights(folder, shapes).items()}
    assert {name: tensor.shape for name, tensor in tensors.items()} == shapes
    again = map_weights(fetch_served_model(str(bare), None, random_weights=True), shapes)
    assert all(np.array_equal(again[name].astype(np.float32), tensor) for name, tensor in tensors.items())

    first, second = (tensors[f"model.layers.{layer}.mlp.up_proj.weight"] for layer in (0, 1))
    assert first.std() == pytest.approx(0.1, rel=0.1)
    assert np.linalg.matrix_rank(first) == 64 and not np.array_equal(first, second)
    assert (tensors["model.norm.weight"] == 0).all() and (tensors["model.layers.0.linear_attn.norm.weight"] == 1).all()

    real = tiny_model("qwen3.5")
    assert fingerprint(fetch_served_model(str(real), None, random_weights=True)) != fingerprint(real)


def test_vllm_is_refused():
    flags = dict(backend="fsdp", backend_config={}, sampler="vllm", random_weights=True)
    with pytest.raises(UserError, match="vLLM would not have the same --random-weights"):
        choose_base_models(["model"], None, flags)


@pytest.mark.slow
def test_the_server_says_so_and_its_sampler_and_trainer_agree(bare):
    with LocalServer(str(bare), "--random-weights") as server:
        trainer = connect(server.url).create_lora_training_client(str(bare), rank=4).result()
        tokens = list(range(5, 45))
        inputs = dict(target_tokens=tokens[1:], weights=[1.0] * 39)
        data = [tinker.Datum(model_input=tinker.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=inputs)]
        before = trainer.forward_backward(data, "cross_entropy").result().loss_fn_outputs[0]["logprobs"].to_numpy()
        trainer.optim_step(tinker.AdamParams(learning_rate=1e-3))
        after = trainer.forward(data, "cross_entropy").result().loss_fn_outputs[0]["logprobs"].to_numpy()
        sampler = trainer.save_weights_and_get_sampling_client().result()
        sampled = sampler.compute_logprobs(tinker.ModelInput.from_ints(tokens)).result()
        assert after.sum() > before.sum() + 1
        np.testing.assert_allclose(sampled[1:], after, atol=1e-4)
        assert server.log.read_text().count("RANDOM WEIGHTS") == 2
        trainer.save_state("saved").result()
        [manifest] = (server.state_dir / "checkpoints").rglob(MANIFEST)
        with pytest.raises(UserError, match="trained on --random-weights"):
            merge(manifest.parent, bare.parent / "merged")
