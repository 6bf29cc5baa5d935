"""One real server with two base models, through the SDK and the OpenAI client."""

import json

import httpx
import numpy as np
import openai
import psutil
import pytest
import tinker
import torch
from prometheus_client.parser import text_string_to_metric_families
from tinker import types

from tests.api.helpers import BIG_STEP, PROMPT, TEACHER, Http, close, datum, json_pass, logprobs, text, train
from tests.api.test_metrics import total
from tests.support.models import tiny_model
from tests.support.reference import Reference, add_lora, load_model
from tinsmith.cli.upload import command as upload
from tinsmith.launch import LocalServer, connect

pytestmark = pytest.mark.slow


@pytest.fixture
def service(two_bases):
    with connect(two_bases.url, two_bases.alice) as client:
        yield client


@pytest.fixture
def http(two_bases):
    with Http(two_bases, two_bases.alice) as client:
        yield client


def new_trainer(service, name):
    return service.create_lora_training_client(name, rank=4, seed=1).result()


def untrained_logprobs(folder):
    return Reference(folder).logprobs(PROMPT[:-1])[np.arange(len(PROMPT) - 1), PROMPT[1:]]


def test_one_session_trains_samples_and_resumes_on_each(two_bases, service):
    rest = tinker.RestClient(base_url=two_bases.url, api_key=two_bases.alice)
    models = rest.get_server_capabilities().result().supported_models
    assert [(one.model_name, one.max_context_length) for one in models] == [(two_bases.base_model, 2048), (TEACHER, 64)]
    for name, folder in two_bases.folders.items():
        trainer = new_trainer(service, f"{name}:peft:262144")
        base_sampler = service.create_sampling_client(base_model=name).result()
        close(logprobs(trainer), untrained_logprobs(folder))
        close(logprobs(base_sampler), untrained_logprobs(folder))
        train(trainer)
        expected = logprobs(trainer)
        assert abs(expected - untrained_logprobs(folder)).max() > 0.01

        path = trainer.save_state("state").result().path
        close(logprobs(trainer.save_weights_and_get_sampling_client().result()), expected)
        close(logprobs(service.create_sampling_client(model_path=path).result()), expected)
        close(logprobs(service.create_training_client_from_state_with_optimizer(path).result()), expected)
        assert len(trainer.get_tokenizer()) == Reference(folder).model.config.vocab_size
        assert rest.get_training_run(trainer.model_id).result().base_model == name


def test_a_request_is_checked_against_its_own_base_model(two_bases, service, http):
    student, teacher = (new_trainer(service, name) for name in two_bases.folders)
    beyond_teacher = [5, 300, 7]
    student.forward([datum(beyond_teacher)], "cross_entropy").result()
    with pytest.raises(tinker.RequestFailedError, match="300"):
        teacher.forward([datum(beyond_teacher)], "cross_entropy").result()
    as_json = http.call("forward", model_id=teacher.model_id, forward_input=json_pass(beyond_teacher))
    assert "300" in http.wait(as_json).json()["error"]
    sampler = service.create_sampling_client(base_model=TEACHER).result()
    with pytest.raises(tinker.RequestFailedError, match="64"):
        sampler.sample(text([5] * 70), 1, types.SamplingParams(max_tokens=1)).result()

    path = student.save_state("state").result().path
    with pytest.raises(Exception, match="another base model"):
        service.create_sampling_client(base_model=TEACHER, model_path=path).result()
    with pytest.raises(Exception, match=f"not served here; use '{two_bases.base_model}' or '{TEACHER}'"):
        new_trainer(service, "someone/else")
    with Http(two_bases, two_bases.keys.create("bob")) as stranger:
        assert stranger.post("get_info", json={"model_id": teacher.model_id}).status_code == 404
        assert stranger.post("retrieve_future", json=as_json).status_code == 404


def test_an_export_names_the_source_and_is_uploaded_onto_its_base_model(two_bases, service, http):
    trainer = new_trainer(service, TEACHER)
    train(trainer)
    expected = logprobs(trainer)
    http.wait(http.call("save_weights_external", model_id=trainer.model_id, path="x"))
    urls = http.get(f"training_runs/{trainer.model_id}/checkpoints/external_weights/x/external_weights_urls").json()
    files = {name: http.get(url).content for name, url in urls["urls"].items()}
    assert json.loads(files["adapter_config.json"])["base_model_name_or_path"] == str(two_bases.folders[TEACHER])

    started = http.call("external_weights_upload_start", base_model=TEACHER, lora_config={"rank": 4})
    for name, link in started["urls_v2"].items():
        http.put(link["url"], content=files[name]).raise_for_status()
    path = http.call("external_weights_upload_finish", upload_id=started["upload_id"])["tinker_path"]
    assert http.call("weights_info", tinker_path=path)["base_model"] == TEACHER
    close(logprobs(service.create_sampling_client(model_path=path).result()), expected)


def test_an_adapter_finds_a_renamed_base_model_by_its_source(two_bases, http, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TINKER_API_KEY", two_bases.alice)
    add_lora(load_model(two_bases.folders[TEACHER]), r=2).save_pretrained(tmp_path)
    upload(tmp_path, two_bases.url)
    assert http.call("weights_info", tinker_path=capsys.readouterr().out.strip())["base_model"] == TEACHER


def test_the_openai_routes_answer_with_the_model_that_is_named(two_bases, service):
    client = openai.OpenAI(
        base_url=f"{two_bases.url}/v1", api_key=two_bases.alice, http_client=httpx.Client(trust_env=False)
    )

    def scores(model):
        reply = client.completions.create(model=model, prompt=PROMPT, max_tokens=0, echo=True, logprobs=0)
        return reply.choices[0].logprobs.token_logprobs[1:]

    trainer = new_trainer(service, TEACHER)
    train(trainer)
    path = trainer.save_weights_for_sampler("tuned").result().path
    assert {*two_bases.folders, path} <= {model.id for model in client.models.list()}
    for name, folder in two_bases.folders.items():
        close(scores(name), untrained_logprobs(folder))
    for model in (path, f"{TEACHER};{path}", f"{path};{TEACHER}:peft:262144"):
        close(scores(model), logprobs(trainer))
    for model in (f"{two_bases.base_model};{path}", f"{two_bases.base_model};{TEACHER}"):
        with pytest.raises(openai.BadRequestError, match="base model"):
            scores(model)
    with pytest.raises(openai.NotFoundError):
        scores("someone/else")
    with pytest.raises(openai.BadRequestError, match="model must be a string"):
        scores(5)


def test_metrics_are_labelled_by_base_model(two_bases, service, http):
    def scrape():
        return list(text_string_to_metric_families(http.get(f"{two_bases.url}/metrics").text))

    trainer = new_trainer(service, TEACHER)
    before = scrape()
    train(trainer)
    after = scrape()
    name = "training_tokens_total"
    rises = [total(after, name, base_model=base) - total(before, name, base_model=base) for base in two_bases.folders]
    assert rises == [0, len(PROMPT) - 1]
    stats = http.get("stats").json()
    assert stats[name] == total(after, name) == sum(own[name] for own in stats["base_models"].values())


@pytest.mark.long
def test_a_kill_of_one_worker_or_of_the_server_loses_nothing(two_bases, service, http):
    def restarts():
        return sorted(own["worker_restarts_total"] for own in http.get("stats").json()["base_models"].values())

    def begin_step(trainers):
        return [trainer.forward_backward([datum()], "cross_entropy") for trainer in trainers]

    def end_step(trainers):
        return [trainer.optim_step(BIG_STEP) for trainer in trainers]

    twins = [new_trainer(service, name) for name in two_bases.folders]
    for _ in range(2):
        begin_step(twins)
        end_step(twins)
    expected = [logprobs(twin) for twin in twins]

    trainers = [new_trainer(service, name) for name in two_bases.folders]
    for future in begin_step(trainers):
        future.result()
    children = psutil.Process(two_bases.process.pid).children()
    next(child for child in children if "tinsmith.worker" in child.cmdline()).kill()
    end_step(trainers)
    for future in begin_step(trainers):
        future.result()
    assert restarts() == [0, 1]

    two_bases.process.kill()
    two_bases.process.communicate()
    two_bases.start()
    end_step(trainers)
    for trainer, scores in zip(trainers, expected, strict=True):
        close(logprobs(trainer), scores)


@pytest.mark.gpu
def test_two_base_models_train_and_sample_on_one_gpu():
    folders = [tiny_model("qwen3"), tiny_model("llama")]
    with LocalServer(str(folders[0]), "--base-model", str(folders[1])) as server, Http(server) as http:
        service = connect(server.url)
        for folder in folders:
            trainer = new_trainer(service, str(folder))
            np.testing.assert_allclose(logprobs(trainer), untrained_logprobs(folder), atol=0.1)
            train(trainer)
            sampler = trainer.save_weights_and_get_sampling_client().result()
            np.testing.assert_allclose(logprobs(sampler), logprobs(trainer), atol=0.1)
        _, card_bytes = torch.cuda.mem_get_info()
        for own in http.get("stats").json()["base_models"].values():
            assert 0 < own["device_memory_bytes"] < card_bytes / 2
