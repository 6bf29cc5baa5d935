"""The curves of runs in both databases, from a history as the first revision stored it."""

import asyncio
import contextlib
import uuid
from datetime import datetime

import pytest
import sqlalchemy as sa
from alembic import command, config

from tinsmith.store import rollouts
from tinsmith.store.database import DEFAULT_FILE, MIGRATIONS, Database
from tinsmith.store.formats import MODEL_SPEC
from tinsmith.store.runs import RunTable
from tinsmith.weights.parameters import ModelSpec

POINTS = [
    {"step": 2, "time": 10.0, "tokens": 5, "loss": 30.0, "grad_norm": 1.5, "learning_rate": 0.1},
    {"step": 300, "time": 20.0, "tokens": 1, "loss": None, "grad_norm": 0.5, "learning_rate": 0.1},
]


def new_postgres_database(url):
    server = sa.make_url(url).set(drivername="postgresql+psycopg")
    name = f"test_{uuid.uuid4().hex}"
    with sa.create_engine(server, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool).connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
    return str(server.set(database=name))


def write_first_revision(url):
    settings = config.Config()
    settings.set_main_option("script_location", str(MIGRATIONS))
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        settings.attributes["connection"] = connection
        command.upgrade(settings, "1")
        tables = sa.MetaData()
        tables.reflect(connection)
        owned = {"owner": "me", "base_model": "m", "created": datetime(2020, 1, 1)}
        session = {"id": "s", "tags": ["old"], "sdk_version": "", "status": "success", **owned}
        connection.execute(tables.tables["sessions"].insert(), session)
        run = {"session_id": "s", "spec": MODEL_SPEC.to_fields(ModelSpec(4)), "corrupted": False, **owned}
        history = {"seq": 9, "steps": 300, "stride": 2, "points": POINTS}
        for run_id, stored in [("s:train:0", history), ("s:train:1", None)]:
            row = {"id": run_id, "history": stored, "last_request": owned["created"], **run}
            connection.execute(tables.tables["runs"].insert(), row)


@pytest.mark.parametrize("kind", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def test_an_old_history_becomes_curves_and_its_run_can_be_edited_and_logged_to(tmp_path, request, kind, monkeypatch):
    url = f"sqlite:///{tmp_path / DEFAULT_FILE}"
    if kind == "postgres":
        url = new_postgres_database(request.getfixturevalue("postgres_url"))
    write_first_revision(url)
    monkeypatch.setattr(rollouts, "KEPT", 3)

    async def check(runs):
        _, curve = await runs.curve("me", "s:train:0", "grad_norm")
        assert curve.tolist() == [(2, 10.0, 10, 1.5), (300, 20.0, 308, 0.5)]
        untrained, old = await runs.overviews("me")
        assert (untrained.step, untrained.latest, old.step, old.tags) == (0, {}, 300, ["old"])
        assert old.latest == {"old_loss_sum": None, "grad_norm": 0.5, "learning_rate": 0.1}

        await runs.edit("me", old.id, "50%", ["new"], True)
        for step in (1, None):
            await runs.log("me", old.id, step, {"reward": 1.0}, ["{}", "{}"])
        edited = (await runs.family("me", old.id)).run
        assert (edited.name, edited.tags, edited.hidden, edited.latest["logged/reward"]) == ("50%", ["new"], True, 1)
        assert await runs.rollouts("me", old.id, 1) == rollouts.RolloutsOfStep([1, 300], 1, ["{}"])
        assert not (await runs.checkpoints("me", None, ["50%"], None, 10, 0)).checkpoints

    with contextlib.closing(Database(tmp_path, url)) as database:
        asyncio.run(check(RunTable(database)))
