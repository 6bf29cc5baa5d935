"""The trainer from end to end on Megatron's layouts. Every run is compared, in numbers, with another."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.rl.runs import PPO, assert_same_run, exported, reward_model, rows, run, small_model
from tinsmith.launch import LocalServer
from tinsmith.weights.checkpoint import MANIFEST, read_manifest

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]

BACKEND = "megatron"
ALWAYS = ("checkpoint.export=true", "kl.coefficient=0.1", "update.mini_batches=2")
TP2, PP2 = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}


def serve(model, layout, state_dir=None):
    return LocalServer(str(model), "--backend", BACKEND, "--backend-config", json.dumps(layout), state_dir=state_dir)


def run_on(layout, folder, name, model, *overrides):
    server = f"server.backend={BACKEND}", f"server.backend_config={json.dumps(layout)}"
    printed = run(folder, name, f"model={model}", *server, *ALWAYS, *overrides)
    assert rows(folder / name)[2]["kl/reference"] > 0.01, "The second step must sample from trained weights."
    return printed


def run_at(server, folder, name, *overrides):
    run(folder, name, f"model={server.base_model}", f"server.url={server.url}", *ALWAYS, *overrides)


def tinsmith(*arguments):
    return subprocess.run([sys.executable, "-m", "tinsmith", *map(str, arguments)], capture_output=True, text=True)


def stored_checkpoint(output_dir, step, role):
    """The newest folder in the store of the run's own server that holds this model after this step."""
    wanted = 2 * step, "value" if role == "critic" else "logits"
    manifests = {
        path.parent: read_manifest(path.parent) for path in output_dir.glob(f"server/checkpoints/*/{MANIFEST}")
    }
    found = [folder for folder, manifest in manifests.items() if (manifest.steps, manifest.spec.head) == wanted]
    return max(found, key=lambda folder: folder.stat().st_mtime)


@pytest.fixture(scope="module")
def judged():
    with serve(reward_model(), TP2 | {"offload": True}) as server:
        yield "reward.file=", f"reward.model={server.base_model}", f"reward.server.url={server.url}"


@pytest.fixture(scope="module")
def one_device():
    """Runs on the `fsdp` backend, which tests/rl/test_steps.py holds against transformers."""
    servers = {}
    with ExitStack() as stack:

        def run_there(folder, model, *overrides):
            if model not in servers:
                servers[model] = stack.enter_context(LocalServer(str(model)))
            run_at(servers[model], folder, "one-device", *overrides)
            return folder / "one-device"

        yield run_there


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_ppo_with_a_reward_model_resumes_merges_and_verifies(tmp_path, judged, one_device, family):
    model, layout, settings = small_model(family), TP2 | PP2 | {"offload": True}, (*PPO, *judged)
    if family == "qwen3":
        settings += "data.validation=validation.jsonl", "validation.every=1"
    with serve(model, layout, tmp_path / "resumed" / "server") as server:
        run_at(server, tmp_path, "unbroken", *settings)
        run_at(server, tmp_path, "resumed", *settings, "steps=1")
    assert "Resuming after step 1" in run_on(layout, tmp_path, "resumed", model, *settings)
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken", model, tolerance=1e-6)
    assert_same_run(tmp_path / "resumed", one_device(tmp_path, model, *settings), model)
    if family == "qwen3":
        assert len({row["validation/reward"] for row in rows(tmp_path / "resumed")}) == 3

    for role in ("actor", "critic"):
        for step, verdict in {2: "It equals", 1: "differs from"}.items():
            source, expected = (
                stored_checkpoint(tmp_path / "resumed", step, role),
                exported(tmp_path / "unbroken", 2, role),
            )
            merged = tinsmith("merge", source, tmp_path / f"{role}-{step}", "--verify", expected)
            assert verdict in merged.stdout + merged.stderr
            assert (merged.returncode == 0) == (step == 2)


def test_grpo_with_fixed_micro_batches_equals_a_token_budget(tmp_path):
    model = small_model("llama")
    run_on(PP2 | {"train_micro_batch_size": 2}, tmp_path, "fixed", model)
    run_on(PP2 | {"max_tokens_per_micro_batch": 48}, tmp_path, "budget", model)
    assert_same_run(tmp_path / "fixed", tmp_path / "budget", model)


@pytest.mark.parametrize(("training", "sampling"), [(2, 1), (1, 2)])
def test_training_and_sampling_on_different_splits(tmp_path, one_device, training, sampling):
    model = small_model("qwen2")
    layout = {"tensor_parallel_size": training, "data_parallel_size": 2 // training}
    run_on(layout | {"sampler_tensor_parallel_size": sampling}, tmp_path, "out", model, "update.mini_batches=1")
    assert rows(tmp_path / "out")[2]["actor/kl"] < 1e-4**2 / 2, "The sampler's logprobs must be the trainer's."
    assert_same_run(tmp_path / "out", one_device(tmp_path, model, "update.mini_batches=1"), model)


def test_uneven_stages_from_a_converted_checkpoint(tmp_path):
    model, stages = small_model("llama", num_hidden_layers=8), {"pipeline_parallel_size": 4}
    converted = tinsmith("convert", model, tmp_path / "converted")
    assert converted.returncode == 0, converted.stderr
    uneven = {"num_layers_in_first_pipeline_stage": 1, "num_layers_in_last_pipeline_stage": 1}
    run_on(stages | uneven, tmp_path, "uneven", tmp_path / "converted")
    run_on(stages, tmp_path, "even", model)
    assert_same_run(tmp_path / "uneven", tmp_path / "even", model)


def test_the_embedding_and_the_loss_count_as_layers(tmp_path, one_device):
    model = small_model("qwen3")
    counted = {"account_for_embedding_in_pipeline_split": True, "account_for_loss_in_pipeline_split": True}
    run_on(PP2 | counted, tmp_path, "out", model, *PPO)
    assert_same_run(tmp_path / "out", one_device(tmp_path, model, *PPO), model)


def test_full_weight_ppo_on_eight_ranks_equals_one_rank(tmp_path):
    model, settings = small_model("qwen3"), (*PPO, "actor.lora_rank=0", "critic.lora_rank=0")
    layout = TP2 | PP2 | {"virtual_pipeline_parallel_size": 2, "context_parallel_size": 2}
    run_on(layout, tmp_path, "eight", model, *settings)
    run_on({}, tmp_path, "one", model, *settings)
    assert_same_run(tmp_path / "eight", tmp_path / "one", model)
