"""A checksum of everything in a SQLite database. SQLite's own checks cover its structure, but not what rows say."""

import sqlite3

import xxhash

ROWS_SEEN = {"INSERT": ("NEW",), "UPDATE": ("OLD", "NEW"), "DELETE": ("OLD",)}
"""The versions of a row that each kind of change adds to the database or takes from it."""


class RowChecksum:
    """Keeps a database's checksum, which lies in its `application_id`, right through every transaction.

    The checksum is the exclusive or of the hashes of all rows. So a transaction only has to hash the rows that it
    changes, and temporary triggers report those.
    """

    def __init__(self) -> None:
        self._change = 0

    def watch(self, connection: sqlite3.Connection) -> None:
        """Call this on each new connection, once the tables exist."""
        connection.create_function("note_row", -1, self._note_row)
        connection.execute("PRAGMA recursive_triggers = ON")  # Or a REPLACE would not report the row that it removes.
        for table in _tables(connection):
            columns = [name for (name,) in connection.execute("SELECT name FROM pragma_table_info(?)", [table])]
            for change, rows in ROWS_SEEN.items():
                notes = " ".join(_note_statement(table, row, columns) for row in rows)
                connection.execute(f"CREATE TEMP TRIGGER {table}_{change} AFTER {change} ON {table} BEGIN {notes} END")

    def _note_row(self, *table_and_values: object) -> None:
        self._change ^= _hash(table_and_values)

    def begin(self) -> None:
        self._change = 0

    @property
    def changed(self) -> bool:
        """Since `begin`."""
        return self._change != 0

    def update(self, connection: sqlite3.Connection) -> None:
        """Call this last in a transaction."""
        _store(connection, _stored(connection) ^ self._change)


def reset_checksum(connection: sqlite3.Connection) -> None:
    """Take the database as it is now for right."""
    _store(connection, _compute(connection))


def checksum_matches(connection: sqlite3.Connection) -> bool:
    return _stored(connection) == _compute(connection)


def _note_statement(table: str, row: str, columns: list[str]) -> str:
    values = ", ".join(f'{row}."{column}"' for column in columns)
    return f"SELECT note_row('{table}', {values});"


def _tables(connection: sqlite3.Connection) -> list[str]:
    query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
    return [name for (name,) in connection.execute(query)]


def _compute(connection: sqlite3.Connection) -> int:
    checksum = 0
    for definition in connection.execute("SELECT name, sql FROM sqlite_master WHERE name NOT LIKE 'sqlite%'"):
        checksum ^= _hash(definition)
    for table in _tables(connection):
        for values in connection.execute(f'SELECT * FROM "{table}"'):
            checksum ^= _hash((table, *values))
    return checksum


def _hash(values: tuple[object, ...]) -> int:
    """In 31 bits, as SQLite keeps the checksum in a signed 32-bit number."""
    return xxhash.xxh32_intdigest(ascii(values).encode()) >> 1


def _stored(connection: sqlite3.Connection) -> int:
    return connection.execute("PRAGMA application_id").fetchone()[0]


def _store(connection: sqlite3.Connection, checksum: int) -> None:
    connection.execute(f"PRAGMA application_id = {checksum}")
