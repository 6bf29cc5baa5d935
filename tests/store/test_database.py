import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tinsmith.errors import UserError
from tinsmith.launch import free_port
from tinsmith.store.blobs import Blobs
from tinsmith.store.database import Database
from tinsmith.store.folder import StateFolder
from tinsmith.store.records import Record


@pytest.mark.parametrize("kind", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def test_the_migrations_give_the_tables_that_the_records_describe(tmp_path, request, kind):
    url = request.getfixturevalue("postgres_url") if kind == "postgres" else None
    Database(tmp_path, url).close()
    again = Database(tmp_path, url)
    with again.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Record.metadata) == []
    again.close()


def test_stores_that_cannot_be_used_are_refused_in_a_sentence(tmp_path):
    for url in ("nonsense", "nosuch://x", f"postgresql://test:hunter2@127.0.0.1:{free_port()}/x"):
        with pytest.raises(UserError, match="--database-url") as raised:
            Database(tmp_path, url)
        assert "\n" not in str(raised.value) and "hunter2" not in str(raised.value)
    (tmp_path / "file").touch()
    for base in ("nosuch://x", str(tmp_path / "file" / "folder")):
        with pytest.raises(UserError, match="--checkpoints-base"):
            Blobs(tmp_path, base)
    (tmp_path / "version").write_text("2")
    with pytest.raises(UserError, match="format version 2"):
        StateFolder(tmp_path, "model")
