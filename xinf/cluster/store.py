"""What must outlive the supervisor, in one SQLite file. Values are JSON, never pickle."""

import fcntl
import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Literal, Self

from xinf.errors import XinfError

# Entry N takes a file from schema version N to N + 1. Add to the list, and never edit it.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        "CREATE TABLE launches (name TEXT PRIMARY KEY, json TEXT NOT NULL)",
        "CREATE TABLE registrations (name TEXT PRIMARY KEY, json TEXT NOT NULL)",
        "CREATE TABLE workers (name TEXT PRIMARY KEY, json TEXT NOT NULL)",
        """CREATE TABLE keys (
            name TEXT PRIMARY KEY,
            role TEXT,
            secret_hash TEXT UNIQUE,
            created INTEGER,
            revoked INTEGER,
            requests INTEGER DEFAULT 0,
            prompt_tokens INTEGER DEFAULT 0,
            completion_tokens INTEGER DEFAULT 0
        )""",
    ),
)

Table = Literal["launches", "registrations", "workers"]

_PATIENT_MS, _IMPATIENT_MS = 5000, 20  # how long a write waits for a file that is locked


class Store:
    """JSON documents by name. It holds a lock, so that a file has one supervisor."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with ExitStack() as stack:
            stack.enter_context(_lock(path))
            self._database = stack.enter_context(closing(open_database(path)))
            self._resources = stack.pop_all()

    def read(self, table: Table) -> dict[str, str]:
        """Every document, oldest first."""
        with explained(self.path):
            return dict(self._database.execute(f"SELECT name, json FROM {table} ORDER BY rowid"))

    def put(self, table: Table, name: str, document: str, *, sync: bool = True) -> None:
        """Without `sync` it is much quicker, and outlives a crash but perhaps not a power cut."""
        upsert = f"INSERT INTO {table} VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET json = ?"
        with self._transaction(sync):
            self._database.execute(upsert, (name, document, document))

    def replace(self, table: Table, documents: Mapping[str, str]) -> None:
        """Make these the whole table, in one transaction."""
        with self._transaction():
            self._database.execute(f"DELETE FROM {table}")
            self._database.executemany(f"INSERT INTO {table} VALUES (?, ?)", documents.items())

    def delete(self, table: Table, name: str) -> None:
        with self._transaction():
            self._database.execute(f"DELETE FROM {table} WHERE name = ?", (name,))

    @contextmanager
    def impatient(self) -> Iterator[None]:
        """Within this, a write to a locked file fails almost at once."""
        with explained(self.path):
            self._database.execute(f"PRAGMA busy_timeout = {_IMPATIENT_MS}")
            try:
                yield
            finally:
                self._database.execute(f"PRAGMA busy_timeout = {_PATIENT_MS}")

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @contextmanager
    def _transaction(self, sync: bool = True) -> Iterator[None]:
        with explained(self.path), self._database:
            self._database.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
            yield


def open_database(path: Path) -> sqlite3.Connection:
    """A connection to the file at the current schema. A file that is refused is left as it was."""
    with explained(path), ExitStack() as on_failure:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.touch(mode=0o600)
        database = on_failure.enter_context(closing(sqlite3.connect(path)))
        if (verdict := database.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(verdict)
        _migrate(database, path)
        database.execute("PRAGMA journal_mode = WAL")
        on_failure.pop_all()
    return database


def _migrate(database: sqlite3.Connection, path: Path) -> None:
    with database:
        database.execute("BEGIN IMMEDIATE")  # another process may be migrating too
        version = database.execute("PRAGMA user_version").fetchone()[0]
        if version > len(MIGRATIONS):
            raise XinfError(
                f"{path} has schema version {version}, and this xinf knows up to "
                f"{len(MIGRATIONS)}. Upgrade xinf, or set XINF_HOME to another folder."
            )
        for reached, statements in enumerate(MIGRATIONS[version:], version + 1):
            for statement in statements:
                database.execute(statement)
            database.execute(f"PRAGMA user_version = {reached}")


@contextmanager
def _lock(path: Path) -> Iterator[None]:
    # A file of its own, since closing any descriptor of the database would drop SQLite's locks.
    with explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT, 0o600)
    with os.fdopen(descriptor) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise XinfError(
                f"Another xinf server is using {path}. Stop it, or give this one a folder of its "
                "own with XINF_HOME."
            ) from None
        yield


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.OperationalError, OSError) as error:  # no room, no permission, or busy
        raise XinfError(f"Cannot use {path}: {error}.") from error
    except sqlite3.DatabaseError as error:
        raise XinfError(
            f"{path} is damaged: {error}. Restore it from a backup, or move it away to start "
            "without its launches, registrations and keys."
        ) from error
