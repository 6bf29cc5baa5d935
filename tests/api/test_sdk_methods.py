"""Walks the public methods of the SDK's clients. Each is exercised here or listed with a reason, as the docs say."""

import asyncio
import inspect
import os
import re
import time
import uuid
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import httpx
import pyrage
import pytest
import tinker
from tinker import types

from tests.api.helpers import BIG_STEP, PROMPT, close, datum, logprobs, new_trainer, text, train, trained
from tinsmith.launch import connect

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*is experimental")
CLIENTS = tinker.ServiceClient, tinker.TrainingClient, tinker.SamplingClient, tinker.RestClient
METHODS = [f"{client.__name__}.{name}" for client in CLIENTS for name in dir(client) if not name.startswith("_")]
NO_REQUEST = {
    "get_console_url": "names a page of the hosted service",
    "get_telemetry": "returns the SDK's own telemetry object",
    "holder": "returns the SDK's own connection pool",
    "on_queue_state_change": "logs a warning in the client",
}
HOSTED_ONLY = {
    "export_session_trace": ("session",),
    "get_audit_log": (),
    "get_billing_usage": ("2026-01-01T00:00:00Z", "2026-01-02T00:00:00Z"),
    "get_current_checkpoint_storage_usage": (),
}
EXERCISES = {}


def exercises(*methods):
    return lambda exercise: EXERCISES.update(dict.fromkeys(methods, exercise))


@pytest.fixture(scope="module")
def world(guarded):
    """A user of their own, with one trained run, which the exercises leave as it is."""
    key = guarded.keys.create("walker")
    service = tinker.ServiceClient({"team": "x"}, "walks", display_name="First Walk", base_url=guarded.url, api_key=key)
    trainer = trained(service, guarded, train_mlp=False, user_metadata={"about": "walking"})
    return SimpleNamespace(
        server=guarded,
        key=key,
        service=service,
        session=service.holder.get_session_id(),
        rest=tinker.RestClient(base_url=guarded.url, api_key=key),
        bob=tinker.RestClient(base_url=guarded.url, api_key=guarded.bob),
        trainer=trainer,
        logprobs=logprobs(trainer),
        state=trainer.save_state("state", user_metadata={"best": "yes"}).result().path,
        weights=trainer.save_weights_for_sampler("weights").result().path,
        export=trainer.save_weights_external("export").result().path,
        sampler=trainer.save_weights_and_get_sampling_client().result(),
        resume=lambda path: service.create_training_client_from_state(path).result(),
        save=lambda **options: trainer.save_state(uuid.uuid4().hex, **options).result().path,
    )


@pytest.mark.parametrize("method", METHODS)
def test_method(world, method):
    """An `_async` twin goes through the same exercise."""
    name, calls = method.partition(".")[2], []
    plain = name.removesuffix("_async")

    def call(*arguments, on=None, **options):
        own = {"Service": world.service, "Training": world.trainer, "Sampling": world.sampler, "Rest": world.rest}
        calls.append(name)
        result = getattr(on or own[method.partition("Client")[0]], name)(*arguments, **options)
        result = asyncio.run(result) if inspect.iscoroutine(result) else result
        return result.result() if hasattr(result, "result") else result

    if plain in HOSTED_ONLY:
        with pytest.raises(tinker.BadRequestError, match="hosted service"):
            call(*HOSTED_ONLY[plain])
    elif plain not in NO_REQUEST:
        assert plain in EXERCISES, f"{method} is neither exercised nor listed"
        EXERCISES[plain](call, world)
        assert calls


def test_the_docs_list_every_method():
    page = (Path(__file__).parents[2] / "docs/compatibility.md").read_text()
    listed = {
        f"{client}.{name}": status
        for client, names, status in re.findall(r"^\| `(\w+Client)` \| (.+?) \| (Works|Refused|Local)", page, re.M)
        for name in re.findall(r"`(\w+)`", names)
    }
    statuses = (
        dict.fromkeys(EXERCISES, "Works") | dict.fromkeys(HOSTED_ONLY, "Refused") | dict.fromkeys(NO_REQUEST, "Local")
    )
    assert listed == {method: statuses[method.partition(".")[2]] for method in METHODS if not method.endswith("_async")}


def gone(world, path):
    try:
        world.rest.get_weights_info_by_tinker_path(path).result()
    except tinker.NotFoundError:
        return True
    return False


def checkpoint_at(world, path):
    listed = world.rest.list_checkpoints(path.split("/")[2]).result().checkpoints
    return next(checkpoint for checkpoint in listed if checkpoint.tinker_path == path)


def download(world, path):
    urls = world.rest.get_external_weights_urls(path).result().urls
    return {name: httpx.get(url).raise_for_status().content for name, url in urls.items()}


@exercises("close")
def _(call, world):
    service = connect(world.server.url, world.key)
    search = types.SessionSearchRequest(session_id=service.holder.get_session_id())
    call("errored", "out of coffee", on=service)
    [session] = world.rest.search_sessions(search).result().sessions
    assert (session.status.reason.type, session.status.detail) == ("errored", "out of coffee")


@exercises("copy_weights")
def _(call, world):
    original = world.save()
    with mock.patch.dict(os.environ, TINKER_PROJECT_ID="copies"):  # The SDK insists on a project.
        copy = call(original, ttl_seconds=3600)
    world.rest.delete_checkpoint_from_tinker_path(original).result()
    close(logprobs(world.resume(copy)), world.logprobs)
    assert checkpoint_at(world, copy).expires_at


@exercises("create_custom_loss")
def _(call, world):
    def squared(logprobs, weights):
        return (logprobs * logprobs * weights).sum(), {}

    handle = call(squared, {"logprobs": 1, "weights": 1})
    result = world.resume(world.state).forward_backward_custom([datum()], handle).result()
    assert result.metrics["loss:sum"] == pytest.approx((world.logprobs**2).sum(), rel=1e-4)


@exercises("create_lora_training_client")
def _(call, world):
    same = call(world.server.base_model, rank=4, seed=1, train_mlp=False)
    train(same)
    train(same)
    close(logprobs(same), world.logprobs)


@exercises("create_rest_client")
def _(call, world):
    assert call().whoami().result().user_urn == "walker"


@exercises("create_sampling_client")
def _(call, world):
    close(logprobs(call(world.weights)), world.logprobs)


def third_step(world):
    unbroken = trained(world.service, world.server, train_mlp=False)
    train(unbroken)
    return logprobs(unbroken)


@exercises("create_training_client_from_state")
def _(call, world):
    resumed = call(world.state)
    close(logprobs(resumed), world.logprobs)
    train(resumed)
    assert abs(logprobs(resumed) - third_step(world)).max() > 0.01


@exercises("create_training_client_from_state_with_optimizer")
def _(call, world):
    resumed = call(world.state)
    train(resumed)
    close(logprobs(resumed), third_step(world))


@exercises("get_server_capabilities")
def _(call, world):
    [model] = call().supported_models
    assert (model.model_name, model.max_context_length) == (world.server.base_model, 2048)


@exercises("forward", "forward_backward")
def _(call, world):
    result = call([datum()], "cross_entropy", on=world.resume(world.state))
    close(result.loss_fn_outputs[0]["logprobs"].data, world.logprobs)
    assert result.metrics["loss:sum"] == pytest.approx(-world.logprobs.sum(), abs=1e-3)


@exercises("forward_backward_custom")
def _(call, world):
    custom, plain = world.resume(world.state), world.resume(world.state)
    call([datum()], lambda data, scores: (-scores[0].sum(), {}), on=custom)
    custom.optim_step(BIG_STEP)
    train(plain)
    close(logprobs(custom), logprobs(plain))


@exercises("optim_step")
def _(call, world):
    trainer = new_trainer(world.service, world.server)
    loss = trainer.forward_backward([datum()], "cross_entropy").result().metrics["loss:sum"]
    call(BIG_STEP, on=trainer)
    assert -logprobs(trainer).sum() < loss - 1


@exercises("get_info")
def _(call, world):
    assert (call().lora_rank, call().model_data.model_name) == (4, world.server.base_model)


@exercises("get_tokenizer")
def _(call, world):
    assert call().encode("t5 t6") == [5, 6]


@exercises("save_state")
def _(call, world):
    trainer = new_trainer(world.service, world.server)
    path = call("a name", on=trainer).path
    train(trainer)
    with pytest.raises(tinker.RequestFailedError, match="overwrite=True"):
        call("a name", on=trainer)
    assert call("a name", overwrite=True, on=trainer).path == path == f"tinker://{trainer.model_id}/weights/a name"
    close(logprobs(world.resume(path)), logprobs(trainer))


@exercises("save_weights_and_get_sampling_client")
def _(call, world):
    close(logprobs(call()), world.logprobs)


@exercises("save_weights_for_sampler")
def _(call, world):
    close(logprobs(world.service.create_sampling_client(call(uuid.uuid4().hex).path).result()), world.logprobs)


@exercises("save_weights_external")
def _(call, world):
    identity = pyrage.x25519.Identity.generate()
    files = download(world, call(uuid.uuid4().hex, age_encryption_recipients=[str(identity.to_public())]).path)
    plain = {name.removesuffix(".age"): pyrage.decrypt(content, [identity]) for name, content in files.items()}
    assert plain == download(world, world.export)


@exercises("compute_logprobs")
def _(call, world):
    close(call(text())[1:], world.logprobs)


@exercises("sample")
def _(call, world):
    sequences = call(text(), 2, types.SamplingParams(max_tokens=2, stop=[])).sequences
    close(world.sampler.compute_logprobs(text(PROMPT + sequences[1].tokens)).result()[-2:], sequences[1].logprobs)
    assert len({sequence.sequence_id for sequence in sequences}) == 2


@exercises("create")
def _(call, world):
    close(logprobs(call(world.service.holder, model_path=world.weights)), world.logprobs)


@exercises("get_sampler_handle")
def _(call, world):
    close(logprobs(tinker.SamplingClient.from_sampler_handle(call(), api_key=world.key)), world.logprobs)


@exercises("from_sampler_handle")
def _(call, world):
    close(logprobs(call(world.sampler.get_sampler_handle(), api_key=world.key)), world.logprobs)


@exercises("get_base_model")
def _(call, world):
    assert call() == world.server.base_model


@exercises("assign_session_project")
def _(call, world):
    call(world.session, project := uuid.uuid4().hex)
    assert world.rest.list_training_runs(project_id=project).result().training_runs
    assert not world.rest.list_training_runs(project_id="other").result().training_runs


@exercises("delete_checkpoint")
def _(call, world):
    call(world.trainer.model_id, (path := world.save()).split("/", 3)[3])
    assert gone(world, path)


@exercises("delete_checkpoint_from_tinker_path")
def _(call, world):
    call(path := world.save())
    assert gone(world, path)


def upload(world, start, finish):
    started = start(world.server.base_model, types.LoraConfig(rank=4, train_mlp=False))
    for name, content in download(world, world.export).items():
        (file := world.server.keys.path.with_name(name)).write_bytes(content)
        started.urls[name].upload(file)
    close(logprobs(world.resume(finish(started.upload_id).tinker_path)), world.logprobs)


@exercises("external_weights_upload_start")
def _(call, world):
    upload(world, call, lambda *given: world.rest.external_weights_upload_finish(*given).result())


@exercises("external_weights_upload_finish")
def _(call, world):
    upload(world, lambda *given: world.rest.external_weights_upload_start(*given).result(), call)


@exercises("get_external_weights_urls")
def _(call, world):
    assert httpx.get(call(world.export).urls["adapter_config.json"]).json()["r"] == 4


@exercises("get_sampler")
def _(call, world):
    sampler = world.service.create_sampling_client(world.weights).result()
    assert call(sampler._sampling_session_id).model_path == world.weights


@exercises("get_session")
def _(call, world):
    session = call(world.session)
    assert world.trainer.model_id in session.training_run_ids
    assert world.sampler._sampling_session_id in session.sampler_ids
    assert (session.user_metadata, session.display_name) == ({"team": "x"}, "First Walk")


@exercises("get_training_run")
def _(call, world):
    run = call(world.trainer.model_id)
    assert (run.model_owner, run.lora_rank, run.user_metadata) == ("walker", 4, {"about": "walking"})
    assert (run.last_checkpoint.checkpoint_type, run.last_sampler_checkpoint.checkpoint_type) == ("training", "sampler")


@exercises("get_training_run_by_tinker_path")
def _(call, world):
    assert call(world.state).training_run_id == world.trainer.model_id


@exercises("get_weights_info_by_tinker_path")
def _(call, world):
    info = call(world.weights)
    assert (info.lora_rank, info.train_attn, info.train_mlp, info.train_unembed) == (4, True, False, True)


@exercises("list_checkpoints")
def _(call, world):
    listed = {one.checkpoint_id: one.checkpoint_type for one in call(world.trainer.model_id).checkpoints}
    kinds = {"weights/state": "training", "sampler_weights/weights": "sampler", "external_weights/export": "external"}
    assert listed.items() >= kinds.items()


@exercises("list_sessions")
def _(call, world):
    newest = connect(world.server.url, world.key).holder.get_session_id()
    assert call(limit=1).sessions == [newest]
    assert call(limit=100, offset=1).sessions[-1] == world.session


@exercises("list_training_runs")
def _(call, world):
    last = call(limit=1, offset=call().cursor.total_count - 1)
    assert [run.training_run_id for run in last.training_runs] == [world.trainer.model_id]


@exercises("list_user_checkpoints")
def _(call, world):
    newest = world.save()
    assert [one.tinker_path for one in call(limit=1).checkpoints] == [newest]
    assert call(offset=call().cursor.total_count - 1).checkpoints[0].tinker_path == world.state


@exercises("publish_checkpoint_from_tinker_path")
def _(call, world):
    call(path := world.save())
    assert checkpoint_at(world, path).public
    theirs = connect(world.server.url, world.server.bob).create_training_client_from_state(path).result()
    close(logprobs(theirs), world.logprobs)


@exercises("unpublish_checkpoint_from_tinker_path")
def _(call, world):
    world.rest.publish_checkpoint_from_tinker_path(path := world.save()).result()
    call(path)
    with pytest.raises(tinker.NotFoundError):
        world.bob.get_weights_info_by_tinker_path(path).result()


@exercises("set_checkpoint_ttl_from_tinker_path")
def _(call, world):
    call(path := world.save(ttl_seconds=3600), None)
    assert checkpoint_at(world, path).expires_at is None
    call(path, 1)
    while not gone(world, path):
        time.sleep(0.2)


@exercises("search_checkpoints")
def _(call, world):
    paths = [world.save(user_metadata={"sweep": "7"}) for _ in range(2)]
    query = {"user_metadata": {"sweep": "7"}, "checkpoint_type": "training", "limit": 1}
    first = call(types.CheckpointSearchRequest(**query))
    second = call(types.CheckpointSearchRequest(**query, cursor=first.next_cursor))
    assert [one.tinker_path for one in second.checkpoints + first.checkpoints] == paths
    assert second.next_cursor is None
    assert not call(types.CheckpointSearchRequest(**query, base_models=["other"])).checkpoints


@exercises("search_sessions")
def _(call, world):
    def found(**query):
        return [session.session_id for session in call(types.SessionSearchRequest(**query)).sessions]

    assert found(display_name="walk first") == found(user_metadata={"team": "x"}) == [world.session]
    assert found(session_id=world.session, statuses=[{"type": "active"}]) == [world.session]
    assert not found(session_id=world.session, statuses=[{"type": "client_finished"}, {"type": "failed"}])
    connect(world.server.url, world.key).holder.get_session_id()
    assert found(cursor=call(types.SessionSearchRequest(limit=1)).next_cursor) == found()[1:]


@exercises("whoami")
def _(call, world):
    assert call().user_urn == "walker"
