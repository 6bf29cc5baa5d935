"""The journal's names never change, and what a newer Tinsmith wrote is refused and left alone."""

import contextlib
import dataclasses
import shutil
import sqlite3
import subprocess
import sys
from typing import get_args

import pytest

from tests.engine.rig import STEP, forward
from tinsmith.engine import Engine, core
from tinsmith.engine.journal_format import CODEC, KINDS, RECORDS
from tinsmith.engine.outcomes import Outcome
from tinsmith.engine.requests import Load, Optimize, Request
from tinsmith.errors import UserError
from tinsmith.protocol.sampling import Grammar, SampleJob, Steering
from tinsmith.protocol.training import Adam
from tinsmith.store.codec import Codec, StoredRecord
from tinsmith.store.formats import RecordFormat

pytestmark = pytest.mark.anyio
STORED = {
    "Adam": "learning_rate beta1 beta2 eps weight_decay grad_clip_norm",
    "Begin": "",
    "Completion": "tokens logprobs stop_reason top_k",
    "Created": "model_id",
    "Examples": "lengths tokens targets loss config inputs temperature entropy_coefficient images",
    "Failure": "message by_user",
    "Forward": "examples backward layout spans",
    "Image": "start rows columns content sha256",
    "Load": "path optimizer",
    "Loaded": "model_id path",
    "MakeSampler": "number inflight",
    "ModelSpec": "rank seed train_attn train_mlp train_unembed head alpha modules",
    "Optimize": "adam",
    "Origin": "spec key seq parts",
    "PromptScores": "logprobs top_k targets alternatives",
    "PromptScoring": "first top_k targets alternatives",
    "Rejected": "message",
    "SampleJob": "snapshot prompt max_tokens seed num_samples temperature top_k top_p stop_tokens stop_strings "
    "top_k_logprobs scoring stream steering images",
    "Steering": "logit_bias repetition_penalty frequency_penalty presence_penalty grammar min_p",
    "Grammar": "lark end_tokens vocab_size option",
    "SampleRequest": "job record layout",
    "SampleResult": "completions prompt cached_tokens",
    "Sampled": "result prompt_length layout",
    "Sampler": "id snapshot full source model_id seq inflight joined unpublished",
    "SamplerMade": "sampler_id",
    "SaveCheckpoint": "kind name ttl_seconds overwrite user_metadata recipients",
    "Saved": "path kind size",
    "Scored": "scores lengths loss metrics layout token_losses entropies",
    "Source": "path blob exported",
    "Stepped": "metrics",
    "TokenScores": "ids logprobs",
    "Unload": "",
    "Unloaded": "model_id",
    "StepRecord": "seq step time total_tokens loss_fn loss_sum figures",
    "OpenStep": "seq sums loss_fn forwards",
    "Upload": "id owner spec project_id deadline files",
}
"""Users' journals hold these. Names may be added; to change or remove one takes an upgrade step."""


def test_the_stored_names_are_those_that_were_released():
    assert {record.tag: " ".join(record.attributes) for record in RECORDS} == STORED
    assert KINDS[:8] == ("origin", "request", "finished", "outcome", "sampler", "sample", "record", "upload")
    assert KINDS[8:] == ("finished_up_to", "broken", "deaths", "step", "open_step")
    assert CODEC.version == 1


def test_every_request_and_outcome_has_a_format():
    assert {*get_args(Request), *get_args(Outcome)} <= {record.cls for record in RECORDS}


def test_a_sample_jobs_steering_is_stored():
    steering = Steering(((5, -1.5),), 1.1, 0.2, 0.3, Grammar('start: "a"', (0,), 9, "tools"), 0.05)
    assert CODEC.decode(CODEC.encode(SampleJob(None, None, 1, 0, steering=steering))).steering == steering


@dataclasses.dataclass
class Novelty:
    momentum: float = 0.5


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def execute_and_die(path, statement, *parameters):
    """Commit a statement, and leave it in the write-ahead log, as a kill does."""
    original = path.with_name("original")
    path.rename(original)
    with contextlib.closing(sqlite3.connect(original)) as connection:
        with connection:
            assert connection.execute(statement, parameters).rowcount
        for suffix in ("", "-wal"):
            shutil.copyfile(f"{original}{suffix}", f"{path}{suffix}")
    original.unlink()


def add_entry(state, kind, content):
    """Under a session that has ended, so that recovery itself would never read it."""
    journal = next(state.glob("live/*/journal.db"))
    execute_and_die(journal, "INSERT INTO entries VALUES ('ended:train:0', ?, ?)", kind, content)


def newer_folder(state):
    (state / "version").write_text("2")
    return "format version 2"


def newer_database(state):
    execute_and_die(state / "tinsmith.db", "UPDATE alembic_version SET version_num = '99'")
    return "revision 99"


def newer_entry(state):
    add_entry(state, "request", Codec(RECORDS, [lambda record: record]).encode(STEP))
    return "request of ended:train:0 .* format version 2"


def unknown_tag(state):
    add_entry(state, "request", Codec([*RECORDS, Novelty]).encode(Optimize([{"nested": Novelty()}])))
    return "unknown tag 'Novelty'"


def unknown_field(state):
    add_entry(
        state, "request", Codec([Optimize, RecordFormat("Adam", Novelty, ["momentum"])]).encode(Optimize(Novelty()))
    )
    return "Adam has the unknown field 'momentum'"


def unknown_kind(state):
    add_entry(state, "lease", CODEC.encode(True))
    return "unknown kind 'lease'"


async def leave_work_and_litter(rig):
    """A stopped server's folder, with a model to lose and with files that a start would clean up."""
    model = await rig.model()
    await rig.do(model, forward([2]), STEP, Load(await rig.save(model, "a"), optimizer=False))
    await rig.stop()
    live = next(rig.state.glob("live/*"))
    for parent in (rig.state / "staging", live / "models", live / "snapshots", live / "uploads"):
        (parent / "litter").mkdir()
    return model


@pytest.mark.parametrize(
    "change", [newer_folder, newer_database, newer_entry, unknown_tag, unknown_field, unknown_kind]
)
async def test_what_a_newer_server_wrote_refuses_the_start_by_name_and_nothing_changes(rig, change):
    await leave_work_and_litter(rig)
    name = change(rig.state)
    before = contents(rig.state)
    with pytest.raises(UserError, match=name):
        Engine(rig.settings)
    assert contents(rig.state) == before


async def test_a_newer_database_elsewhere_refuses_the_start_before_the_folder_is_cleaned(idle_rig):
    rig = idle_rig
    await rig.start(database_url=f"sqlite:///{rig.folder}/tinsmith.db")
    await leave_work_and_litter(rig)
    name = newer_database(rig.folder)
    before = contents(rig.state)
    with pytest.raises(UserError, match=name):
        Engine(rig.settings)
    assert contents(rig.state) == before


@pytest.mark.slow
async def test_the_command_says_why_it_refuses_without_a_traceback(rig):
    await leave_work_and_litter(rig)
    name = unknown_tag(rig.state)
    flags = ["--base-model", rig.settings.worker.base_model, "--state-dir", str(rig.state), "--port", "0"]
    command = [sys.executable, "-m", "tinsmith", "serve", *flags]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=600)  # noqa: ASYNC221
    assert ended.returncode != 0
    assert name in ended.stderr
    assert "Traceback" not in ended.stderr


async def test_a_server_with_an_upgrade_step_replays_old_and_new_entries(rig, monkeypatch):
    def double_the_rate(record):
        if record.tag != "Adam":
            return record
        return StoredRecord("Adam", {**record.fields, "learning_rate": 2 * record.fields["learning_rate"]})

    model = await rig.model()
    await rig.do(model, forward([2]), STEP)
    await rig.kill_server(lambda: monkeypatch.setattr(core, "CODEC", Codec(RECORDS, [double_the_rate])))
    await rig.do(model, forward([3]), Optimize(Adam(learning_rate=1.0)))
    await rig.kill_server()
    assert await rig.weight(model) == 1 + 2 * 2 + (2 / 2 + 3)
