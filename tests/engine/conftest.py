import sys
from pathlib import Path

import pytest
import sqlalchemy

from tests.engine.inline_worker import OrderlyWorker
from tests.engine.rig import Rig
from tinsmith.engine import core
from tinsmith.engine.supervisor import process, worker
from tinsmith.store import database, reserve


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@pytest.fixture
async def idle_rig(tmp_path, monkeypatch, caplog):
    """Not started yet, so that a test can choose the settings."""
    script = Path(__file__).with_name("fake_worker.py")
    monkeypatch.setattr(process, "COMMAND", [sys.executable, str(script), str(tmp_path)])
    monkeypatch.setattr(core, "TICK_SECONDS", 0.05)
    monkeypatch.setattr(core, "STORE_SECONDS", 0.1)
    monkeypatch.setattr(reserve, "RESERVE_BYTES", 4096)  # A kill copies the state folder.
    rig = Rig(tmp_path)
    yield rig
    await rig.stop()
    assert not [record for record in caplog.get_records("call") if record.exc_info]


@pytest.fixture
async def rig(idle_rig):
    await idle_rig.start()
    return idle_rig


@pytest.fixture
def inline_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "WorkerProcess", lambda: OrderlyWorker(tmp_path))


@pytest.fixture(scope="module")
def shared_statements():
    """Most of a server's start goes into compiling SQL. With this, all starts on SQLite share that work."""
    connect = database._connect
    template = connect(sqlalchemy.make_url("sqlite://"))
    template.connect().close()  # The dialect learns the version of SQLite.

    def connect_and_share(url):
        engine = connect(url)
        engine.dialect = template.dialect
        engine._compiled_cache = template._compiled_cache
        return engine

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(database, "_connect", connect_and_share)
        yield
