"""Conversations in one SQLite file, which any number of processes may share."""

import contextlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import platformdirs

from ..._concurrency import create_private_file, off_loop, preload, require_trio
from ..._errors import SessionStoreError
from ..._marks import runs_on_trio
from .sessions import SessionKey, SessionStoreEntry, SessionStoreListEntry, overtaken

if TYPE_CHECKING:
    import sqlite3

T = TypeVar("T")

SCHEMA_VERSION = 1
_APPLICATION_ID = 0x544D4853
# SQLite waits for a lock in a thread, which cannot be cancelled. So it waits in short turns.
_LOCK_TURN = 0.125
_LOCK_TURNS = 240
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
_KEY = "project_key = ? AND session_id = ? AND subpath = ?"


@runs_on_trio
class SqliteSessionStore:
    """A `SessionStore` in a file that only the user can read, made when it is first written.

    `path` is by default `trio-mcp-host/sessions.sqlite3` in the user's data folder. The store
    holds no connection between calls, so there is nothing to close.
    """

    checks_parent = True

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        if path is None:
            path = platformdirs.user_data_path("trio-mcp-host") / "sessions.sqlite3"
        self.path = Path(os.path.expanduser(path)).absolute()

    def __repr__(self) -> str:
        return f"SqliteSessionStore({str(self.path)!r})"

    async def append(self, key: SessionKey, entries: list[SessionStoreEntry]) -> None:
        """Store all of `entries` or none. One whose `uuid` is there already is passed over."""
        columns = _columns(key)

        def insert(database: "sqlite3.Connection") -> None:
            query = f"SELECT uuid FROM entries WHERE {_KEY} ORDER BY id DESC LIMIT 1"
            [last] = database.execute(query, columns).fetchone() or [None]
            for entry in entries:
                row = *columns, entry.get("uuid"), round(time.time() * 1000), json.dumps(entry)
                statement = "INSERT OR IGNORE INTO entries VALUES (NULL, ?, ?, ?, ?, ?, ?)"
                if database.execute(statement, row).rowcount:
                    if entry.get("parent", last) != last:
                        raise overtaken(key["session_id"])
                    last = entry.get("uuid")

        await self._transact(insert, None, writes=True, creates=True)

    async def load(self, key: SessionKey) -> list[SessionStoreEntry] | None:
        def select(database: "sqlite3.Connection") -> list[Any]:
            query = f"SELECT entry FROM entries WHERE {_KEY} ORDER BY id"
            entries: list[Any] = []
            for [text] in database.execute(query, _columns(key)):
                try:
                    entries.append(json.loads(text))
                except ValueError:  # Whoever reads the list says which entry is damaged.
                    entries.append(text)
            return entries

        return await self._transact(select, []) or None

    async def list_sessions(self, project_key: str) -> list[SessionStoreListEntry]:
        rows = await self._select(
            "SELECT session_id, max(mtime) FROM entries WHERE project_key = ? AND subpath = '' "
            "GROUP BY session_id ORDER BY max(id) DESC",
            project_key,
        )
        return [{"session_id": session_id, "mtime": mtime} for session_id, mtime in rows]

    async def list_subkeys(self, key: SessionKey) -> list[str]:
        rows = await self._select(
            "SELECT DISTINCT subpath FROM entries "
            "WHERE project_key = ? AND session_id = ? AND subpath != ''",
            *_columns(key)[:2],
        )
        return [subpath for [subpath] in rows]

    async def delete(self, key: SessionKey) -> None:
        """Without a `subpath`, all that is under the key goes. The bytes are overwritten."""

        def erase(database: "sqlite3.Connection") -> None:
            database.execute("PRAGMA secure_delete = ON")
            database.execute(
                "DELETE FROM entries "
                "WHERE project_key = ? AND session_id = ? AND ? IN ('', subpath)",
                _columns(key),
            )

        await self._transact(erase, None, writes=True)

    async def _select(self, query: str, *values: str) -> list[Any]:
        return await self._transact(lambda database: database.execute(query, values).fetchall(), [])

    async def _transact(
        self,
        work: Callable[["sqlite3.Connection"], T],
        if_empty: T,
        *,
        writes: bool = False,
        creates: bool = False,
    ) -> T:
        def attempt() -> T:
            import sqlite3

            try:
                if creates:
                    create_private_file(self.path)
                elif not self.path.exists():
                    return if_empty
                connection = sqlite3.connect(self.path, timeout=_LOCK_TURN, isolation_level=None)
                with contextlib.closing(connection) as database:
                    database.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                    result = work(database) if self._has_schema(database, creates) else if_empty
                    database.execute("COMMIT")
                    return result
            except (sqlite3.Error, OSError) as error:
                if getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
                    raise BlockingIOError from None
                raise SessionStoreError(f"cannot use {self.path}: {error}") from None

        require_trio()
        await preload("sqlite3")
        for _ in range(_LOCK_TURNS):
            with contextlib.suppress(BlockingIOError):
                return await off_loop(attempt, abandon_on_cancel=True)
        raise SessionStoreError(f"cannot use {self.path}: another process keeps it locked")

    def _has_schema(self, database: "sqlite3.Connection", creates: bool) -> bool:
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
        for statement in _SCHEMA if creates else ():
            database.execute(statement)
        return creates


def _columns(key: SessionKey) -> tuple[str, str, str]:
    return key["project_key"], key["session_id"], key.get("subpath", "")
