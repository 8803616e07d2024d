"""Keeps the state in one SQLite file."""

import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from jagline.configs.common.errors import UserError
from jagline.configs.common.versions import check_format
from jagline.trainer.serving.state.store import FORMAT, Cell, Records, Store, StoreUnavailableError, digest

_APPLICATION_ID = int.from_bytes(b"jagl")
_BUSY_SECONDS = 10
_CACHE_KIB = 64 << 10
_SCHEMA = (
    "CREATE TABLE events (user TEXT, record BLOB, position REAL, PRIMARY KEY (user, record)) WITHOUT ROWID",
    "CREATE TABLE erased (digest TEXT PRIMARY KEY) WITHOUT ROWID",
    "CREATE TABLE cells (version INTEGER PRIMARY KEY AUTOINCREMENT, item TEXT, name TEXT, value, UNIQUE (item, name))",
    "CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)
_TRIM = """
    DELETE FROM events WHERE user = ?1 AND record IN
        (SELECT record FROM events WHERE user = ?1 ORDER BY position, record LIMIT ?2)
"""


class SqliteStore(Store):
    """A store whose file is created by the first write. Reads have their own connection, and never wait for a write."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path.absolute()
        self._writer: sqlite3.Connection | None = None
        self._reader: sqlite3.Connection | None = None
        self._write_lock = threading.RLock()
        self._read_lock = threading.RLock()
        if path.exists():
            self.create()

    def create(self) -> None:
        """Makes the file now, or checks the one that is there."""
        with self._write_lock, self._translating_errors():
            self._writer = self._writer or self._open_checked()

    def add(self, records: Records, limit: int, skip_erased: bool = False) -> int:
        with self._transaction() as database:
            if skip_erased and database.execute("SELECT 1 FROM erased LIMIT 1").fetchone():
                records = {user: events for user, events in records.items() if not _is_erased(database, user)}
            rows = ((user, record, position) for user, events in records.items() for position, record in events)
            added = database.executemany("INSERT OR IGNORE INTO events VALUES (?, ?, ?)", rows).rowcount
            for user in records:
                (count,) = database.execute("SELECT count(*) FROM events WHERE user = ?", [user]).fetchone()
                if count > limit:
                    database.execute(_TRIM, [user, count - limit])
        return added

    def records(self, user: str) -> list[bytes]:
        rows = self._select("SELECT record FROM events WHERE user = ? ORDER BY position, record", user)
        return [record for (record,) in rows]

    def users(self) -> Iterator[tuple[str, list[bytes]]]:
        """Yields every user's records, all from one snapshot of the database."""
        with self._read_lock, self._translating_errors():
            if database := self._read_connection():
                rows = database.execute("SELECT user, position, record FROM events ORDER BY user")
                for user, events in groupby(rows, itemgetter(0)):
                    yield user, [record for _, _, record in sorted(events)]

    def erase(self, user: str) -> int:
        with self._write_lock, self._translating_errors():
            with self._transaction() as database:
                database.execute("INSERT OR IGNORE INTO erased VALUES (?)", [digest(user)])
                removed = database.execute("DELETE FROM events WHERE user = ?", [user]).rowcount
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # the write-ahead log still has the old pages
        return removed

    def put_cells(self, cells: Sequence[Cell]) -> None:
        with self._transaction() as database:
            database.executemany("INSERT OR REPLACE INTO cells (item, name, value) VALUES (?, ?, ?)", cells)

    def cells_after(self, version: int, limit: int) -> tuple[list[Cell], int]:
        query = "SELECT version, item, name, value FROM cells WHERE version > ? ORDER BY version LIMIT ?"
        rows = self._select(query, version, limit)
        cells = [Cell(item, column, value) for _, item, column, value in rows]
        last_version = rows[-1][0] if rows else version
        return cells, last_version

    def setting(self, name: str) -> str | None:
        rows = self._select("SELECT value FROM settings WHERE name = ?", name)
        return rows[0][0] if rows else None

    def set_once(self, name: str, value: str) -> str:
        with self._transaction() as database:
            database.execute("INSERT OR IGNORE INTO settings VALUES (?, ?)", [name, value])
            return str(database.execute("SELECT value FROM settings WHERE name = ?", [name]).fetchone()[0])

    def close(self) -> None:
        with self._read_lock, self._write_lock:
            for connection in filter(None, [self._reader, self._writer]):
                connection.close()
            self._reader = None
            self._writer = None

    def _select(self, query: str, *parameters: object) -> list[tuple]:
        with self._read_lock, self._translating_errors():
            database = self._read_connection()
            return database.execute(query, parameters).fetchall() if database else []

    def _read_connection(self) -> sqlite3.Connection | None:
        """Returns the connection for reads, or None while the file does not exist."""
        if self._reader is None and self._path.exists():
            if self._writer is None:
                self.create()
            self._reader = self._connect()
        return self._reader

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._write_lock, self._translating_errors():
            self._writer = self._writer or self._open_checked()
            with self._writer as database:
                database.execute("BEGIN IMMEDIATE")
                yield database

    def _open_checked(self) -> sqlite3.Connection:
        """Opens the connection for writes. It creates the tables in a new file, and refuses another program's file."""
        if not self._path.exists():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            os.close(os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o600))  # private, as it will hold personal data
        database = self._connect()
        try:
            with database:
                database.execute("BEGIN IMMEDIATE")
                if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
                    for statement in _SCHEMA:
                        database.execute(statement)
            if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
                raise UserError(
                    f"{self.name} is another program's database, so it stays as it is. Choose another --state."
                )
            check_format(database.execute("PRAGMA user_version").fetchone()[0], FORMAT, self.name)
            for pragma in ("journal_mode = WAL", "synchronous = FULL", "secure_delete = ON"):
                database.execute(f"PRAGMA {pragma}")
        except BaseException:
            database.close()
            raise
        return database

    def _connect(self) -> sqlite3.Connection:
        database = sqlite3.connect(self._path, _BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        database.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
        return database

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Turns the errors of SQLite and of the file system into `StoreUnavailableError`."""
        try:
            yield
        except StoreUnavailableError:
            raise
        except (sqlite3.Error, OSError) as error:
            reason = getattr(error, "strerror", None) or error
            raise StoreUnavailableError(f"Cannot use the state in {self.name}: {reason}.") from None


def _is_erased(database: sqlite3.Connection, user: str) -> bool:
    return database.execute("SELECT 1 FROM erased WHERE digest = ?", [digest(user)]).fetchone() is not None
