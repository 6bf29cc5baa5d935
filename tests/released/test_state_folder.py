"""A state folder whose server was killed in mid-step goes on as the release did without the kill."""

import contextlib
import hashlib
import shutil
import sqlite3

import peft
import pytest
import tinker
from tinker import types

from tests.api.helpers import datum
from tests.released import scenario
from tests.released.checks import assert_as_recorded, scores_of, tinsmith
from tests.released.client import ADAM, TOKENS, Client
from tests.released.fixtures import DATA, KEYS, MODEL, recorded, unpack
from tests.support.reference import load_model
from tinsmith.launch import LocalServer, connect

IDS = recorded("state-ids")
EXPECTED = recorded("state-expected")


@pytest.fixture(scope="module")
def server(hub_env, tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    keys = shutil.copyfile(DATA / "keys.json", folder / "keys.json")
    with LocalServer(MODEL, "--api-keys", str(keys), state_dir=unpack("state", folder), env=hub_env) as running:
        running.results = scenario.after(running, IDS)
        yield running
        assert "Traceback" not in running.log.read_text()


def saved_scores(name):
    """Of a checkpoint as it was saved."""
    first_pass = EXPECTED["checkpoints"][name]["backward"]
    return first_pass["values" if name == "value" else "logprobs"]


@pytest.mark.parametrize("topic", EXPECTED)
def test_clients_are_told_the_same_as_without_the_kill(server, topic):
    assert_as_recorded(server.results[topic], EXPECTED[topic])


def test_a_stored_history_goes_on_as_curves_and_its_loss_is_kept_apart(server):
    alice = Client(server, KEYS["alice"])
    steps_from_release = 0
    for run, _ in IDS["models"].values():
        points = alice.get(f"training_runs/{run}/history")["points"]
        names = ("grad_norm", "old_loss_sum", "loss_sum", "loss")
        norms, old, new, per_token = (alice.get(f"training_runs/{run}/curve?name={name}") for name in names)
        assert norms["step"] == old["step"] + new["step"] == [point["step"] for point in points]
        assert norms["value"] == [point["grad_norm"] for point in points]
        assert old["value"] + new["value"] == [point["loss"] for point in points]
        assert per_token["step"] == new["step"]
        steps_from_release += len(old["step"])
    assert steps_from_release


def as_if_served_from(folder, state):
    """Give a state folder the names that the release derives from the path of a base model's folder."""

    def digest(text):
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    live = digest(str(folder.resolve()))
    (state / "live" / digest(MODEL)).rename(state / "live" / live)
    journal = digest((state / "secret").read_text() + live)
    with contextlib.closing(sqlite3.connect(state / "tinsmith.db")) as database, database:
        database.execute("UPDATE sessions SET journal = ? WHERE journal IS NOT NULL", [journal])
        for table in ("sessions", "runs", "checkpoints"):
            database.execute(f"UPDATE {table} SET base_model = ?", [str(folder)])
    return state


@pytest.mark.slow
def test_the_work_on_a_base_model_in_a_folder_is_found_too(base_folder, tmp_path):
    state = as_if_served_from(base_folder, unpack("state", tmp_path))
    keys = shutil.copyfile(DATA / "keys.json", tmp_path / "keys.json")
    with LocalServer(str(base_folder), "--api-keys", str(keys), state_dir=state) as server:
        alice = Client(server, KEYS["alice"])
        results = {name: alice.result(future) for name, future in IDS["pending"].items()}
    assert_as_recorded(scenario.comparable(results), EXPECTED["pending futures"])


def test_the_sdk_resumes_a_checkpoint_with_its_optimiser(server):
    service = connect(server.url, KEYS["alice"])
    trainer = service.create_training_client_from_state_with_optimizer(IDS["paths"]["lora"]).result()
    trainer.forward_backward([datum(TOKENS)], "cross_entropy")
    trainer.optim_step(types.AdamParams(**ADAM))
    output = trainer.forward([datum(TOKENS)], "cross_entropy").result().loss_fn_outputs[0]
    expected = EXPECTED["checkpoints"]["lora with optimiser"]["forward"]["logprobs"]
    assert_as_recorded(output["logprobs"].to_numpy().tolist(), expected)


def test_a_revoked_key_stays_revoked(server):
    assert Client(server, KEYS["revoked"]).http.get("training_runs").status_code == 401
    rest = tinker.RestClient(base_url=server.url, api_key=KEYS["bob"])
    assert IDS["ended"] in rest.list_sessions().result().sessions


@pytest.mark.parametrize("name", ["lora-export", "uploaded", "full-export"])
def test_an_export_loads_in_transformers_and_peft(server, base_folder, tmp_path, name):
    for file, content in Client(server, KEYS["alice"]).download(IDS["paths"][name]).items():
        (tmp_path / file).write_bytes(content)
    if name == "full-export":
        assert_as_recorded(scores_of(load_model(tmp_path)), saved_scores("full"))
    else:
        model = peft.PeftModel.from_pretrained(load_model(base_folder), tmp_path)
        assert_as_recorded(scores_of(model), saved_scores("lora"))


@pytest.mark.parametrize("name", ["lora", "full-sampler", "value", "uploaded"])
def test_merge_reads_a_state_folder_that_no_newer_server_has_opened(hub_env, tmp_path, name):
    state = unpack("state", tmp_path)
    tinsmith("merge", IDS["paths"][name], tmp_path / "merged", "--state-dir", state, env=hub_env)
    model = load_model(tmp_path / "merged", "value" if name == "value" else "logits")
    assert_as_recorded(scores_of(model), saved_scores(name))
