"""Several base models in one engine, and what adding, removing or damaging one does to the others."""

import asyncio
import contextlib
import random
import shutil
import sqlite3
from dataclasses import replace

import pytest

from tests.engine.fake_worker import CRASH
from tests.engine.rig import ME, STEP, STRANGER, Rig, eventually, forward
from tests.support.hub import NAME, fine_tuned
from tests.support.models import tiny_model
from tinsmith.engine import core
from tinsmith.engine.errors import GoneError
from tinsmith.engine.outcomes import Saved
from tinsmith.engine.requests import SaveCheckpoint
from tinsmith.engine.sampling import samplers
from tinsmith.engine.settings import BaseSettings
from tinsmith.engine.tasks import Tasks
from tinsmith.engine.training import recovery
from tinsmith.errors import NotFoundError, UserError
from tinsmith.protocol.settings import WorkerSettings
from tinsmith.store.folder import digest
from tinsmith.weights.parameters import ModelSpec

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("inline_worker", "shared_statements")]
SOURCES = {"a": tiny_model("qwen3"), "b": tiny_model("llama"), "c": tiny_model("qwen3")}


class On(Rig):
    """The rig's requests, to one base model."""

    def __init__(self, rig, name):
        self.rig, self.name = rig, name

    def __getattr__(self, name):
        return getattr(self.rig, name)

    @property
    def engine(self):
        return self.rig.engine.bases.named(self.name)

    def file(self, name):
        return self.state / "live" / digest(self.name) / name


async def serve(rig, names, meanwhile=lambda: None, **sources):
    """Kill the server, and start one with these base models."""
    first, *further = [BaseSettings(WorkerSettings(str((SOURCES | sources)[name])), name) for name in names]
    settings = {**vars(first), "further_bases": tuple(further)}
    if rig.engine is None:
        return await rig.start(**settings)
    rig.settings = replace(rig.settings, **settings)
    return await rig.kill_server(meanwhile)


@pytest.fixture
async def rig(idle_rig, monkeypatch):
    monkeypatch.setattr(recovery, "REQUESTS", 3)  # So that models have files to lose.
    await serve(idle_rig, "ab")
    return idle_rig


@pytest.fixture
def a(rig):
    return On(rig, "a")


@pytest.fixture
def b(rig):
    return On(rig, "b")


async def trained(base, gain, session=None):
    """A model with the weight 1 + `gain`, and a recovery checkpoint."""
    model = await base.model(session=session)
    await base.do(model, forward([gain]), STEP)
    await eventually(lambda: base.engine.training.models[model].log.origin.seq == 2)
    return model


def rows(path, query):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        return connection.execute(query).fetchall()


async def test_one_session_works_on_both_across_a_kill_and_leaves_nothing(rig, a, b, monkeypatch):
    on_a, on_b = await trained(a, 2), await trained(b, 5)
    sampler = await b.sampler(on_b)
    await a.do(on_a, forward([10]))
    await rig.settled()
    await rig.kill_server()
    await a.do(on_a, STEP)
    assert (await a.weight(on_a), await b.weight(on_b), await b.sampler_weight(sampler)) == (14, 6, 6)
    assert [rig.engine.bases.holding(name).name for name in (on_a, on_b, sampler)] == ["a", "b", "b"]
    assert (await rig.engine.runs.get(ME, on_b)).run.base_model == "b"
    assert (await rig.engine.sessions.get(ME, rig.session)).sampler_ids == [sampler]
    assert rig.stat("models") == 2

    monkeypatch.setattr(core, "LINGER_SECONDS", 0)
    await rig.engine.sessions.sweep(601)
    await eventually(lambda: not rig.engine.sessions.live)
    await rig.stop()
    assert not rig.folders("models") + rig.folders("snapshots")
    assert [rows(base.file("journal.db"), "SELECT * FROM entries") for base in (a, b)] == [[], []]
    assert rows(rig.state / "tinsmith.db", "SELECT * FROM session_journals") == []


async def test_a_crash_of_one_worker_leaves_the_other_alone(rig, a, b):
    on_a, on_b = await trained(a, 2), await trained(b, 5)
    assert "crash" in (await b.do(on_b, forward([CRASH]))).message
    assert (await a.weight(on_a), await b.weight(on_b)) == (3, 6)
    assert a.engine.worker.restarts == 0 < b.engine.worker.restarts == rig.stat("worker_restarts_total")
    assert [command for command in rig.commands("Create") if command[0] == on_a] == [[on_a, False]]


async def test_work_on_a_base_model_that_is_left_out_waits_for_it(rig, a, b, monkeypatch):
    monkeypatch.setattr(core, "LINGER_SECONDS", 0)
    only_a, only_b, unused = [await rig.engine.sessions.create(ME) for _ in range(3)]
    on_a, on_b = await trained(a, 2), await trained(b, 5)
    await trained(a, 3, only_a)
    alone_on_b = await trained(b, 7, only_b)

    await serve(rig, "a")
    assert set(rig.engine.sessions.live) == {rig.session, only_a, unused}
    with pytest.raises(NotFoundError, match="has work on b, which waits"):
        await a.submit(on_b, STEP)
    await rig.engine.sessions.sweep(10_000)
    await eventually(lambda: set(rig.engine.sessions.live) == {rig.session})
    assert await a.weight(on_a) == 3

    await serve(rig, "cba")
    assert (await a.weight(on_a), await b.weight(on_b), await b.weight(alone_on_b)) == (3, 6, 8)
    assert not On(rig, "c").engine.training.models
    await rig.engine.sessions.sweep(10_000)
    await eventually(lambda: not rig.engine.sessions.live)


async def test_a_session_that_ends_meanwhile_still_gets_its_checkpoint(rig, a, b, monkeypatch, tmp_path):
    monkeypatch.setattr(core, "LINGER_SECONDS", 0)
    await trained(a, 2)
    on_b = await trained(b, 5)
    rig.switch("hold-saves", True)
    await b.submit(on_b, SaveCheckpoint("weights", "last"))
    await serve(rig, "a", lambda: rig.switch("hold-saves", False))
    await rig.engine.sessions.finish(ME, rig.session, "errored")
    await eventually(lambda: not rig.engine.sessions.live)

    with pytest.raises(UserError, match="Put the earlier model back"):  # The save must not replay on other weights.
        await serve(rig, "ab", b=fine_tuned(tmp_path / "tuned"))
    await serve(rig, "ab")
    await eventually(lambda: not rig.engine.sessions.live and not rig.folders("models"))
    rig.session = await rig.engine.sessions.create(ME)
    assert await b.sampler_weight(await b.base_sampler(f"tinker://{on_b}/weights/last")) == 6


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 6))])
async def test_any_order_of_starts_keeps_every_models_weights(idle_rig, seed, monkeypatch):
    rig, rng = idle_rig, random.Random(seed)
    monkeypatch.setattr(recovery, "REQUESTS", 3)
    weights = {}
    for names in [*("".join(rng.sample("abc", rng.randint(1, 3))) for _ in range(5)), "abc"]:
        await serve(rig, names)
        for (name, model), weight in weights.items():
            if name in names:
                assert rig.engine.bases.holding(model).name == name
                assert await On(rig, name).weight(model) == weight
        sessions = [*rig.engine.sessions.live, await rig.engine.sessions.create(ME)]
        for name in rng.choices(names, k=2):
            gain = rng.randint(1, 99)
            weights[name, await trained(On(rig, name), gain, rng.choice(sessions))] = 1 + gain


async def test_a_damaged_journal_ends_only_the_sessions_that_used_it(rig, a, b):
    only_a = await rig.engine.sessions.create(ME)
    bystander = await trained(a, 3, only_a)
    on_a, on_b = await trained(a, 2), await trained(b, 5)
    rig.switch("hold-saves", True)
    save = await a.submit(on_a, SaveCheckpoint("weights", "last"))

    def harm():
        rig.switch("hold-saves", False)
        b.file("journal.db-wal").unlink()

    await rig.kill_server(harm)
    assert await a.weight(bystander) == 4
    assert isinstance(await a.outcome(save), Saved)
    for base, model in ((a, on_a), (b, on_b)):
        with pytest.raises(UserError, match=r"journal\.db is damaged"):
            await base.submit(model, STEP)
    with pytest.raises(GoneError, match=r"journal\.db is damaged"):
        await b.outcome(f"{on_b}:2")
    corrupted = [(await rig.engine.runs.get(ME, model)).run.corrupted for model in (bystander, on_a, on_b)]
    assert corrupted == [False, False, True]
    assert len([*rig.state.glob("damaged/*/models/*")]) == 1


async def test_journals_whose_ids_have_all_changed_are_not_mixed_up(rig, a, b):
    only_b = await rig.engine.sessions.create(ME)
    on_a, on_b, alone_on_b = await trained(a, 2), await trained(b, 5), await trained(b, 7, only_b)

    def harm():
        for file in (rig.state / "secret", a.file("id"), b.file("id")):
            file.unlink()

    await serve(rig, "a", harm)
    assert set(rig.engine.sessions.live) == {rig.session}
    await serve(rig, "ba")
    assert (await a.weight(on_a), await b.weight(on_b), await b.weight(alone_on_b)) == (3, 6, 8)
    assert not rig.engine.sessions.live[rig.session].absent_bases


async def test_a_database_that_lost_a_sessions_last_commit_loses_no_model(rig, a, b):
    await trained(a, 2)
    on_b = await trained(b, 5)

    def harm():
        with contextlib.closing(sqlite3.connect(rig.state / "tinsmith.db")) as database, database:
            assert database.execute("DELETE FROM session_journals WHERE base_model = 'b'").rowcount
        (rig.state / "tinsmith.db-commits").unlink()

    await serve(rig, "b", harm)
    assert await b.weight(on_b) == 6


async def test_a_name_keeps_its_work_when_its_source_moves_but_not_when_the_weights_change(rig, a, hub, tmp_path):
    hub.push(SOURCES["a"])
    model = await trained(a, 2)
    for source in (NAME, shutil.copytree(SOURCES["a"], tmp_path / "moved")):
        await serve(rig, "ab", a=source)
        assert await a.weight(model) == 3
    await serve(rig, "ab", b=SOURCES["a"])  # No session has used this one.
    with pytest.raises(UserError, match="Put the earlier model back"):
        await serve(rig, "ab", a=fine_tuned(tmp_path / "tuned"))
    await serve(rig, "ab")
    assert await a.weight(model) == 3


async def test_a_checkpoint_finds_its_base_model_by_its_weights_and_then_by_its_name(rig, a, b):
    await serve(rig, "abc")
    c = On(rig, "c")
    paths = {base.name: await base.save(await base.model(), "x") for base in (a, b, c)}

    async def found(name):
        return (await rig.engine.bases.of_checkpoint(ME, paths[name])).name

    assert [await found(name) for name in "abc"] == ["a", "b", "c"]
    with pytest.raises(UserError, match="another base model"):
        await b.base_sampler(paths["a"])
    with pytest.raises(NotFoundError):
        await rig.engine.bases.of_checkpoint(STRANGER, paths["a"])
    await serve(rig, "bc")
    assert await found("a") == "c"
    await serve(rig, "ac")
    with pytest.raises(UserError, match="trained on b, which this server does not run"):
        await found("b")


async def test_a_base_model_answers_to_its_name_a_context_suffix_and_a_source_of_its_own(rig):
    await serve(rig, "abc")
    bases = rig.engine.bases
    names = ["c", "b:peft:262144", str(SOURCES["b"]), f"{SOURCES['b']}/"]
    assert [bases.named(name).name for name in names] == ["c", "b", "b", "b"]
    for name in ("d", "b:peft:", "b:fp8", str(SOURCES["a"]), None):
        with pytest.raises(UserError, match="'a' or 'b' or 'c'"):
            bases.named(name)
    with pytest.raises(UserError, match="a is given twice"):
        await serve(rig, "aba")


async def test_what_has_gone_is_still_found_while_it_has_results(rig, a, b, monkeypatch):
    monkeypatch.setattr(samplers, "UNNAMED_KEPT", 2)
    bases = rig.engine.bases
    model = await b.model()
    evicted = await b.sampler(model)
    request = (await b.ask(evicted)).request_id
    for _ in range(3):
        await b.sampler(model)
    await b.outcome(await b.engine.training.unload(ME, model))
    upload = await b.engine.uploads.start(ME, ModelSpec(4))
    assert evicted not in b.engine.samplers and model not in b.engine.training
    found = [bases.holding(evicted), bases.holding(model), bases.of_request(request), bases.of_upload(upload.id)]
    assert found == [b.engine] * 4


async def test_a_number_names_one_model_or_sampler_in_the_whole_server(rig, a, b):
    bases = rig.engine.bases
    await b.engine.training.create(ME, rig.session, 0, ModelSpec(4))
    await b.engine.samplers.create(ME, rig.session, 0, None)
    for require_new in (bases.require_new_model, bases.require_new_sampler):
        require_new(ME, rig.session, 0, b.engine)
        require_new(ME, rig.session, 1, a.engine)
        with pytest.raises(UserError, match="already exists on b"):
            require_new(ME, rig.session, 0, a.engine)
        with pytest.raises(NotFoundError):
            require_new(STRANGER, rig.session, 0, a.engine)


async def test_a_whole_model_goes_to_its_weights_and_not_to_whatever_has_their_old_name(rig, a, tmp_path):
    path = await a.save(await a.model(rank=0), "whole")
    await rig.engine.sessions.finish(ME, rig.session, "success")
    await eventually(lambda: not rig.folders("models") and not a.engine.journal.holds_blocking("origin"))
    await serve(rig, "ac", a=fine_tuned(tmp_path / "tuned"))
    assert (await rig.engine.bases.of_checkpoint(ME, path)).name == "c"


async def test_suspects_of_different_base_models_run_apart(rig, a, b):
    deaths = [base.engine._deaths for base in (a, b)]
    for each, name in zip(deaths, "xy", strict=True):
        each._deaths[name] = 3
    ended, tasks = asyncio.Event(), Tasks()
    await deaths[0].watch_until("x", ended, tasks)
    second = asyncio.ensure_future(deaths[1].watch_until("y", ended, tasks))
    assert not (await asyncio.wait([second], timeout=0.2))[0]
    ended.set()
    await second
    await eventually(lambda: not deaths[1].count("y"))
