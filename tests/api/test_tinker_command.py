"""The SDK's own command line, and weights going out through it and coming back in."""

import json
import subprocess
import sys

import peft
import pytest
import tinker
import torch
from click.testing import CliRunner
from tinker import types
from tinker.cli.__main__ import main_cli
from tinker.lib.internal_client_holder import sessionless_holder_cache

from tests.api.helpers import PROMPT, close, logprobs, train, trained
from tests.support.reference import add_lora, load_model, sequence_logits
from tinsmith.launch import connect

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*is experimental", "ignore:.*tie_word")


@pytest.fixture
def run(guarded, monkeypatch, tmp_path):
    """Runs `tinker ...` as a new user, with an empty home."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TINKER_BASE_URL", guarded.url)
    monkeypatch.setenv("TINKER_API_KEY", guarded.keys.create(tmp_path.name))
    monkeypatch.setattr(sessionless_holder_cache, "_holders", {})

    def run(*arguments, **options):
        result = CliRunner().invoke(main_cli, [str(one) for one in arguments], catch_exceptions=False, **options)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "json" in arguments else result.stdout

    return run


def scores(model):
    with torch.no_grad():
        return sequence_logits(model, PROMPT[:-1]).log_softmax(-1)[range(5), PROMPT[1:]].numpy()


def test_runs_checkpoints_and_models(run, guarded):
    trainer = trained(tinker.ServiceClient(), guarded)
    path = trainer.save_state("kept").result().path
    assert [one["training_run_id"] for one in run("-f", "json", "run", "list")["runs"]] == [trainer.model_id]
    assert run("-f", "json", "run", "info", trainer.model_id)["lora_rank"] == 4
    assert guarded.base_model in json.dumps(run("-f", "json", "model", "list"))
    assert "Training" in run("run", "list") + run("checkpoint", "list") + run("run", "info", trainer.model_id)
    run("checkpoint", "publish", path)
    run("checkpoint", "set-ttl", path, "--ttl", 3600)
    info = run("-f", "json", "checkpoint", "info", path)
    assert info["public"] and info["expires_at"]
    run("checkpoint", "unpublish", path)
    assert [one["public"] for one in run("-f", "json", "checkpoint", "list")["checkpoints"]] == [False]
    run("checkpoint", "delete", "--yes", path)
    assert not run("-f", "json", "checkpoint", "list", "--run-id", trainer.model_id)["checkpoints"]


def test_logging_in(run, guarded, monkeypatch):
    monkeypatch.delenv("TINKER_API_KEY")
    assert "Logged in as bob" in run("auth", "login", input=f"{guarded.bob}\n")
    assert "accessible: yes" in run("auth", "status")
    assert run("-f", "json", "auth", "whoami")["user_urn"] == "bob"
    assert "Removed" in run("auth", "logout")


@pytest.mark.parametrize("save", ["save_state", "save_weights_for_sampler"])
def test_a_download_loads_in_peft_and_merges_with_the_same_logprobs(run, guarded, tmp_path, save):
    trainer = trained(tinker.ServiceClient(), guarded)
    run("checkpoint", "download", getattr(trainer, save)("out").result().path, "--output", tmp_path / "downloads")
    [adapter] = (tmp_path / "downloads").iterdir()
    model = peft.PeftModel.from_pretrained(load_model(guarded.base_model), adapter)
    assert any("lm_head.lora_B" in name and tensor.any() for name, tensor in model.named_parameters())
    close(scores(model), logprobs(trainer))
    subprocess.run([sys.executable, "-m", "tinsmith", "merge", adapter, tmp_path / "merged"], check=True)
    close(scores(load_model(tmp_path / "merged")), logprobs(trainer))


def test_an_adapter_made_by_peft_is_uploaded_and_trained_on(guarded, tmp_path):
    torch.manual_seed(0)
    model = add_lora(
        load_model(guarded.base_model), r=2, lora_alpha=5, target_modules="all-linear", init_lora_weights=False
    )
    model.save_pretrained(tmp_path)
    rest = tinker.RestClient(base_url=guarded.url, api_key=guarded.alice)
    upload = rest.external_weights_upload_start(
        guarded.base_model, types.LoraConfig(rank=2, train_unembed=False)
    ).result()
    for name, url in upload.urls.items():
        url.upload(tmp_path / name)
    path = rest.external_weights_upload_finish(upload.upload_id).result().tinker_path
    trainer = connect(guarded.url, guarded.alice).create_training_client_from_state(path).result()
    close(logprobs(trainer), scores(model))
    train(trainer)
    assert logprobs(trainer).sum() > scores(model).sum() + 1
