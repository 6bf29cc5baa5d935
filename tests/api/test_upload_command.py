"""`tinsmith upload`, and the life of an adapter from elsewhere on the server."""

import json

import httpx
import peft
import pytest
import torch
from tinker import types

from tests.api.helpers import PROMPT, close, datum, logprobs, train, trained
from tests.support.models import tiny_model
from tests.support.reference import add_lora, load_model, sequence_logits
from tinsmith.cli.upload import command as upload
from tinsmith.errors import UserError
from tinsmith.launch import LocalServer, connect, free_port

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*is experimental")


def scores(model):
    return sequence_logits(model, PROMPT[:-1]).log_softmax(-1)[range(5), PROMPT[1:]]


def download(service, trainer, folder):
    exported = trainer.save_weights_external("out").result().path
    folder.mkdir(exist_ok=True)
    for name, link in service.create_rest_client().get_external_weights_urls(exported).result().urls.items():
        (folder / name).write_bytes(httpx.get(link, trust_env=False).content)


@pytest.fixture
def model(guarded, tmp_path, monkeypatch):
    """PEFT's default modules, in two layers, with two ranks. It is saved in `tmp_path`."""
    monkeypatch.setenv("TINKER_API_KEY", guarded.alice)
    torch.manual_seed(0)
    options = dict(layers_to_transform=[0, 2], rank_pattern={"v_proj": 6}, lora_dropout=0.1, init_lora_weights=False)
    model = add_lora(load_model(guarded.base_model), r=2, lora_alpha=5, **options)
    model.save_pretrained(tmp_path)
    return model.eval()


@pytest.fixture
def alice(guarded):
    with connect(guarded.url, guarded.alice) as service:
        yield service


def test_an_upload_trains_resumes_samples_and_downloads_as_in_peft(guarded, alice, model, tmp_path, capsys):
    upload(tmp_path, guarded.url)
    printed = capsys.readouterr()
    assert "trains without dropout" in printed.err
    (path,) = printed.out.splitlines()
    close(logprobs(alice.create_sampling_client(model_path=path)), scores(model).detach())

    trainer = alice.create_training_client_from_state(path).result()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, (0.9, 0.95), 1e-3, weight_decay=0)
    for step in range(2):
        trainer.forward_backward([datum()], "cross_entropy")
        trainer.optim_step(types.AdamParams(learning_rate=0.01, beta1=0.9, beta2=0.95, eps=1e-3, weight_decay=0))
        (-scores(model).sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        saved = trainer.save_state(f"step-{step}").result().path
        trainer = alice.create_training_client_from_state_with_optimizer(saved).result()
    close(logprobs(trainer), scores(model).detach())

    download(alice, trainer, tmp_path / "download")
    downloaded = peft.PeftModel.from_pretrained(load_model(guarded.base_model), tmp_path / "download")
    close(scores(downloaded).detach(), scores(model).detach())


@pytest.mark.long
def test_a_qwen3_5_download_is_uploaded_and_trains_on_like_the_original(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("TINKER_API_KEY", raising=False)
    with LocalServer(str(tiny_model("qwen3.5"))) as server, connect(server.url) as service:
        original = trained(service, server)
        download(service, original, tmp_path)
        downloaded = peft.PeftModel.from_pretrained(load_model(server.base_model), tmp_path)
        close(scores(downloaded).detach(), logprobs(original))
        upload(tmp_path, server.url)
        paths = (capsys.readouterr().out.strip(), original.save_state("weights").result().path)
        uploaded, resumed = (service.create_training_client_from_state(path).result() for path in paths)
        for trainer in (uploaded, resumed):
            train(trainer)
        close(logprobs(uploaded), logprobs(resumed))
        assert abs(logprobs(uploaded) - logprobs(original)).max() > 0.01


def test_what_stops_an_upload_is_said_in_a_sentence(guarded, model, tmp_path):
    def edit(**changes):
        config = tmp_path / "adapter_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))

    with pytest.raises(UserError, match="is not the folder of a PEFT adapter"):
        upload(tmp_path / "nowhere", guarded.url)
    with pytest.raises(UserError, match=r"No server answers .* --url"):
        upload(tmp_path, f"http://127.0.0.1:{free_port()}")
    edit(base_model_name_or_path="another/model", rank_pattern={})
    with pytest.raises(UserError, match=r"'another/model' is not served here; use .* --base-model"):
        upload(tmp_path, guarded.url)
    with pytest.raises(UserError, match=r"The upload failed: .*v_proj.lora_A.weight has the shape"):
        upload(tmp_path, guarded.url, guarded.base_model)


def test_a_pattern_cannot_raise_a_rank_past_the_servers_limit(guarded, model, tmp_path):
    add_lora(load_model(guarded.base_model), r=2, rank_pattern={"0.self_attn.q_proj": 257}).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="from 1 to 256, not 257"):
        upload(tmp_path, guarded.url)
