"""Conversations in one SQLite file, which any number of processes may share."""

import json
import os
import time
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import platformdirs

from ..._errors import SessionStoreError
from ..._marks import runs_on_trio
from ..transcript.entries import ImageFilter
from . import sqlite_deletion
from .sessions import SessionKey, SessionStoreEntry, SessionStoreListEntry, overtaken
from .sqlite_file import Database, SqliteFile, file_at

STORE_VARIABLE = "TRIO_MCP_HOST_STORE"
_KEY = "project_key = ? AND session_id = ? AND subpath = ?"
_ROWS_PER_READ = 128
_BYTES_PER_READ = 4 * 2**20
_APPENDS_PER_COMMIT = 128
_LAST_ID = 2**63 - 1  # SQLite's largest integer.


@runs_on_trio
class SqliteSessionStore:
    """A `SessionStore` in a file that only the user can read, made when it is first written.

    `path` is by default that in `TRIO_MCP_HOST_STORE`, or else `trio-mcp-host/sessions.sqlite3` in
    the user's data folder. The store holds no connection between calls, so there is nothing to
    close.
    """

    checks_parent = True
    abridges = True
    is_transactional = True

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        if path is None:
            path = os.environ.get(STORE_VARIABLE) or None
        if path is None:
            path = platformdirs.user_data_path("trio-mcp-host") / "sessions.sqlite3"
        self.path = Path(os.path.expanduser(path)).absolute()

    def __repr__(self) -> str:
        return f"SqliteSessionStore({str(self.path)!r})"

    async def append(self, key: SessionKey, entries: list[SessionStoreEntry]) -> None:
        """Store all of `entries` or none. One whose `uuid` is there already is passed over."""
        file, append = file_at(self.path), _Append(key, entries)
        file.waiting_appends[append] = None
        try:
            await file.run(partial(_commit, file, append))
        finally:
            del file.waiting_appends[append]
        if append.error:
            raise append.error

    async def load(self, key: SessionKey) -> list[SessionStoreEntry] | None:
        file, reading = file_at(self.path), _Reading(key)
        while not await file.run(partial(reading.read_more, file)):
            pass
        return reading.newest_first[::-1] or None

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
            "WHERE project_key = ? AND session_id = ? AND subpath > ''",
            *_columns(key)[:2],
        )
        return [subpath for [subpath] in rows]

    async def delete(self, key: SessionKey) -> None:
        """Without a `subpath`, all that is under the key goes. The bytes are overwritten."""
        await sqlite_deletion.delete(file_at(self.path), _columns(key), key.get("cwd"))

    async def count_deletions(self, key: SessionKey) -> int:
        """How often the conversation has been deleted, whether or not it was there."""
        return len(await self._select(*sqlite_deletion.select_tombstones(_columns(key))))

    async def _select(self, query: str, *values: str) -> list[Any]:
        file = file_at(self.path)
        return await file.run(partial(file.select, query, *values))


@attrs.define(eq=False)
class _Append:
    key: SessionKey
    entries: list[SessionStoreEntry]
    is_settled: bool = False
    error: Exception | None = None  # Why it was refused, if it is settled.


def _commit(file: SqliteFile, own: _Append) -> None:
    """Settle `own`. The appends that wait behind it share its transaction, and so its syncs."""
    import sqlite3

    if own.is_settled:
        return
    try:
        _commit_together(file, [own, *(a for a in file.waiting_appends.copy() if a is not own)])
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
            raise
        _commit_together(file, [own])  # It may be another append that the disk has no room for.


def _commit_together(file: SqliteFile, appends: list[_Append]) -> None:
    errors: dict[_Append, Exception | None] = {}
    largest = 0
    with file.writing() as database:
        # Checked under the lock, so that a cancelled append cannot land after a later deletion.
        wanted = [a for a in appends if a in file.waiting_appends and not a.is_settled]
        for append in wanted[:_APPENDS_PER_COMMIT]:
            database.execute("SAVEPOINT append")
            try:
                largest = max(largest, _insert(database, append.key, append.entries))
                errors[append] = None
            except (SessionStoreError, TypeError, ValueError, LookupError, AttributeError) as error:
                database.execute("ROLLBACK TO append")
                errors[append] = error
            database.execute("RELEASE append")
        file.keep_reserve(largest)
    for append, outcome in errors.items():
        append.is_settled, append.error = True, outcome


def _insert(database: Database, key: SessionKey, entries: list[SessionStoreEntry]) -> int:
    """Return the size of the largest entry."""
    columns, largest = _columns(key), 0
    if "deletions" in key:
        query, digest = sqlite_deletion.select_tombstones(columns)
        if len(database.execute(query, [digest]).fetchall()) != key["deletions"]:
            raise overtaken(key["session_id"])
    if "fork_of" in key:
        source, opening = key["fork_of"]
        _require_entry(database, columns[0], source, opening)
        database.execute(
            "INSERT OR IGNORE INTO entries SELECT NULL, project_key, ?, subpath, uuid, mtime, "
            "entry FROM entries WHERE project_key = ? AND session_id = ? "
            "AND (subpath GLOB 'outputs/*' OR subpath GLOB 'subagents/*') ORDER BY id",
            (key["session_id"], columns[0], source),
        )
    query = f"SELECT uuid FROM entries WHERE {_KEY} ORDER BY id DESC LIMIT 1"
    [last] = database.execute(query, columns).fetchone() or [None]
    for entry in entries:
        if key.get("subpath") and "owner" in entry:
            _require_entry(database, *columns[:2], entry["owner"])
        text = json.dumps(entry)
        row = *columns, entry.get("uuid"), round(time.time() * 1000), text
        statement = "INSERT OR IGNORE INTO entries VALUES (NULL, ?, ?, ?, ?, ?, ?)"
        if database.execute(statement, row).rowcount:
            if entry.get("parent", last) != last:
                raise overtaken(key["session_id"])
            last, largest = entry.get("uuid"), max(largest, len(text))
    return largest


def _require_entry(database: Database, project_key: str, session_id: str, uuid: str) -> None:
    query = f"SELECT 1 FROM entries WHERE {_KEY} AND uuid = ?"
    if not database.execute(query, (project_key, session_id, "", uuid)).fetchone():
        raise overtaken(session_id)


class _Reading:
    """One load. It goes from the newest entry back, in short transactions that let writers in."""

    def __init__(self, key: SessionKey) -> None:
        self.newest_first: list[Any] = []
        self._key = key
        self._images = ImageFilter()
        self._oldest_row: tuple[int, str] | None = None  # Of those that have been read.

    def read_more(self, file: SqliteFile) -> bool:
        """Return whether the load is complete."""
        columns, known = _columns(self._key), self._oldest_row
        select = f"SELECT id, entry FROM entries WHERE {_KEY}"
        abridged = self._key.get("abridged")
        is_at_start = abridged and any(map(_is_compaction, self.newest_first[-1:]))
        if known and is_at_start:
            query = f"{select} AND id IN (?, (SELECT min(id) FROM entries WHERE {_KEY}))"
            reading = file.rows(f"{query} ORDER BY id DESC", *columns, known[0], *columns)
        else:
            query = f"{select} AND id <= ? ORDER BY id DESC"
            reading = file.rows(query, *columns, known[0] if known else _LAST_ID)
        with reading as rows:
            if known and next(rows, None) != known:  # The conversation has been deleted meanwhile.
                self.newest_first, self._oldest_row, self._images = [], None, ImageFilter()
                return False
            size = 0
            for count, row in enumerate(rows, 1):
                self._oldest_row, entry, size = row, _parse(row[1]), size + len(row[1])
                self.newest_first.append(self._images.apply(entry) if abridged else entry)
                if abridged and _is_compaction(entry) and not is_at_start:
                    return False
                if count == _ROWS_PER_READ or size >= _BYTES_PER_READ:
                    return False
        return True


def _is_compaction(entry: object) -> bool:
    return isinstance(entry, dict) and entry.get("type") == "compaction"


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:  # Whoever reads the list says which entry is damaged.
        return text


def _columns(key: SessionKey) -> tuple[str, str, str]:
    return key["project_key"], key["session_id"], key.get("subpath", "")
