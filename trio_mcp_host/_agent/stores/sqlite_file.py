"""This module manages the SQLite file: its schema, its settings, its thread and its spare space.

The file uses a rollback journal. A write-ahead log would keep deleted text until its next
checkpoint, and needs free disk space even for reading. With a rollback journal, readers hold up
writers. So every transaction is short, and this process runs one at a time, in order of arrival.
"""

import contextlib
import shutil
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import trio

from ..._concurrency import off_loop, preload, require_trio
from ..._errors import SessionStoreError
from ..._forks import create_private_file, sqlite_connections

if TYPE_CHECKING:
    import sqlite3

T = TypeVar("T")
Database: TypeAlias = "sqlite3.Connection"

SCHEMA_VERSION = 1
_APPLICATION_ID = 0x544D4853
# SQLite's own wait for a lock cannot be cancelled. So it waits only `_LOCK_TURN` seconds at a time,
# and `SqliteFile.run` tries again for up to `_LOCK_TIMEOUT` seconds.
_LOCK_TURN = 0.125
_LOCK_TIMEOUT = 30.0
_MIN_RESERVE = 256 * 1024  # Bytes.
# See https://sqlite.org/pragma.html. These settings last only as long as a connection.
_WRITE_SETTINGS = (
    # A transaction commits when its journal is unlinked, and only EXTRA syncs the folder then.
    "PRAGMA synchronous = EXTRA",
    "PRAGMA fullfsync = ON",  # On macOS, a plain fsync leaves the data in the drive's cache.
    "PRAGMA secure_delete = ON",  # An append moves rows too, and would leave copies behind.
)
_SHRINK_ON_DELETE = "PRAGMA auto_vacuum = FULL"
_SCHEMA = (
    """CREATE TABLE entries (
        id INTEGER PRIMARY KEY,
        project_key TEXT NOT NULL,
        session_id TEXT NOT NULL,
        subpath TEXT NOT NULL,
        uuid TEXT,
        mtime INTEGER NOT NULL,
        entry TEXT NOT NULL
    )""",
    "CREATE INDEX in_order ON entries (project_key, session_id, subpath, id, mtime)",
    "CREATE UNIQUE INDEX once ON entries (project_key, session_id, subpath, uuid)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {SCHEMA_VERSION}",
)

_in_use = trio.lowlevel.RunVar["weakref.WeakValueDictionary[Path, SqliteFile]"]("sqlite_files")


class DiskFull(SessionStoreError):
    """A write failed, probably for lack of disk space."""


def file_at(path: Path) -> "SqliteFile":
    """Return the `SqliteFile` for a path. All stores on that path share it, and so its queue."""
    require_trio()
    try:
        files = _in_use.get()
    except LookupError:
        _in_use.set(files := weakref.WeakValueDictionary())
    if (file := files.get(path)) is None:
        file = files[path] = SqliteFile(path)
    return file


class SqliteFile:
    """One database file, which is used from one thread at a time.

    Only `run` may be called on the event loop. The other methods block, so call them from the
    function that is passed to `run`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        # An ordered set of the appends that are waiting for the thread.
        self.waiting_appends: dict[Any, None] = {}
        self._reserve = path.with_name(f"{path.name}-reserve")
        self._thread = trio.CapacityLimiter(1)

    async def run(self, work: Callable[[], T]) -> T:
        """Run `work` in the file's thread, retrying while another process has the file locked."""
        await preload("sqlite3")
        import sqlite3

        deadline = None
        while True:  # noqa: ASYNC913 - `off_loop` checks for cancellation before it runs `work`.
            try:
                return await off_loop(work, abandon_on_cancel=True, limiter=self._thread)
            except (sqlite3.Error, OSError) as error:
                name = getattr(error, "sqlite_errorname", "")
                if not name.startswith("SQLITE_BUSY"):
                    # A quota shows as a failed write, and a lack of inodes as a failed open.
                    is_full = name in ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_CANTOPEN")
                    kind = DiskFull if is_full else SessionStoreError
                    raise kind(f"cannot use {self.path}: {error}") from None
            deadline = deadline or time.monotonic() + _LOCK_TIMEOUT  # SQLite waits in real time.
            if time.monotonic() > deadline:
                raise SessionStoreError(f"cannot use {self.path}: another process keeps it locked")

    def select(self, query: str, *values: object) -> list[Any]:
        with self.rows(query, *values) as rows:
            return list(rows)

    @contextlib.contextmanager
    def rows(self, query: str, *values: object) -> Iterator[Iterator[Any]]:
        """Run a query, and give an iterator that reads its rows lazily. A missing file has none."""
        if not self.path.exists():
            yield iter(())
            return
        with self._connect() as database:
            database.execute("BEGIN")
            if not self._has_schema(database):
                yield iter(())
                return
            with contextlib.closing(database.execute(query, values)) as cursor:
                yield cursor

    @contextlib.contextmanager
    def writing(self) -> Iterator[Database]:
        """A transaction that holds the write lock. It is rolled back if the block raises."""
        create_private_file(self.path)
        with self._connect(*_WRITE_SETTINGS) as database:
            if not self.path.stat().st_size:
                database.execute(_SHRINK_ON_DELETE)
            # EXCLUSIVE waits for readers once. With IMMEDIATE, each statement of a large write
            # would wait for them again.
            database.execute("BEGIN EXCLUSIVE")
            for statement in () if self._has_schema(database) else _SCHEMA:
                database.execute(statement)
            yield database
            database.execute("COMMIT")

    def vacuum(self) -> None:
        with self._connect(*_WRITE_SETTINGS) as database:
            database.execute(_SHRINK_ON_DELETE)
            database.execute("VACUUM")

    def keep_reserve(self, entry_size: int) -> None:
        """Grow the reserve file so that an entry of this size can be deleted on a full disk.

        The journal of that deletion holds the entry's pages, and the pages that move into their
        place. Nothing is reserved if the disk is too full already.
        """
        with contextlib.suppress(OSError), self._reserve.open("ab") as reserve:
            missing = _MIN_RESERVE + 2 * entry_size - reserve.tell()
            if 0 < 2 * missing < shutil.disk_usage(self.path).free:
                reserve.write(bytes(missing))

    def release_reserve(self) -> None:
        self._reserve.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _connect(self, *settings: str) -> Iterator[Database]:
        import sqlite3

        connect = partial(sqlite3.connect, self.path, timeout=_LOCK_TURN, isolation_level=None)
        with sqlite_connections, contextlib.closing(connect()) as database:
            for setting in settings:
                database.execute(setting)
            yield database

    def _has_schema(self, database: Database) -> bool:
        """Whether the file has our tables. Raise if it is another program's, or a later format."""
        [owner], [version] = (
            database.execute(f"PRAGMA {name}").fetchone()
            for name in ("application_id", "user_version")
        )
        if owner == _APPLICATION_ID:
            if version > SCHEMA_VERSION:
                raise SessionStoreError(
                    f"{self.path} has format {version}, and this release reads only "
                    f"{SCHEMA_VERSION}; upgrade trio-mcp-host"
                )
            return True
        if database.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise SessionStoreError(f"{self.path} is some other program's database")
        return False
