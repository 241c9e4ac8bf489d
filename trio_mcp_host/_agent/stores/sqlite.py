"""This module implements `SqliteSessionStore`, which keeps conversations in one SQLite file.

Each entry is a row. Appends that are waiting at the same time are committed together, since syncing
the disk is most of a commit's cost. A load reads in short transactions, so that it does not hold up
writers. `sqlite_file.py` manages the file, and `sqlite_deletion.py` deletes from it.
"""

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
from .project import overtaken
from .protocol import STORE_VARIABLE, SessionKey, SessionStoreEntry, SessionStoreListEntry
from .sqlite_file import Database, SqliteFile, file_at

_KEY = "project_key = ? AND session_id = ? AND subpath = ?"
_ROWS_PER_READ = 128
_BYTES_PER_READ = 4 * 2**20
_APPENDS_PER_COMMIT = 128
_LAST_ID = 2**63 - 1  # SQLite's largest integer.


@runs_on_trio
class SqliteSessionStore:
    """A `SessionStore` that keeps conversations in one SQLite file.

    The file is created at the first write, readable only by its owner. Any number of processes may
    share it. It holds prompts, replies and tool results unencrypted, and nothing in it expires. The
    store has no open connection between calls, so there is nothing to close.

    An append has reached the disk when it returns, and survives a power failure. Each file is used
    from a thread of its own, so a slow or locked file delays only its own users. A call waits up to
    30 s for another process's lock. `os.fork()` waits up to 10 s for transactions in progress, so
    that the child process can use the file. A resume or a fork does not read the entries that have
    been compacted, or keep the images that requests no longer contain.

    A second file, with `-reserve` after the name, holds only zeros. It reserves the space that a
    deletion needs on a full disk: 256 KiB plus twice the largest entry. It needs no backup.

    The methods raise `SessionStoreError` if the file cannot be used.

    Args:
        path: The file. The default is the path in `TRIO_MCP_HOST_STORE`, or else
            `trio-mcp-host/sessions.sqlite3` in the user's data folder.

    Attributes:
        path: The file's absolute path.

    Example:
        options = AgentOptions(session_store=SqliteSessionStore("chats.sqlite3"))
        async for message in query(prompt="Hello", options=options):
            print(message)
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
        """Store all of `entries`, or none of them.

        Args:
            key: The conversation, or a `subpath` of it.
            entries: JSON objects. One whose `uuid` is stored already is skipped.

        Raises:
            SessionStoreError: Another process has continued or deleted the conversation, or the
                file cannot be written.
        """
        file, append = file_at(self.path), _Append(key, entries)
        file.waiting_appends[append] = None
        try:
            await file.run(partial(_commit, file, append))
        finally:
            del file.waiting_appends[append]
        if append.error:
            raise append.error

    async def load(self, key: SessionKey) -> list[SessionStoreEntry] | None:
        """Return the entries under a key in order, or `None` if there are none.

        Args:
            key: The conversation, or a `subpath` of it. If it is `abridged`, compacted entries and
                dropped images are left out.
        """
        file, reading = file_at(self.path), _LoadProgress(key)
        while not await file.run(partial(reading.read_more, file)):
            pass
        return reading.newest_first[::-1] or None

    async def list_sessions(self, project_key: str) -> list[SessionStoreListEntry]:
        """Return the id and the time of the last write of each conversation, newest first.

        Args:
            project_key: The folder whose conversations are listed, as a `SessionKey` names it.
        """
        rows = await self._select(
            "SELECT session_id, max(mtime) FROM entries WHERE project_key = ? AND subpath = '' "
            "GROUP BY session_id ORDER BY max(id) DESC",
            project_key,
        )
        return [{"session_id": session_id, "mtime": mtime} for session_id, mtime in rows]

    async def list_subkeys(self, key: SessionKey) -> list[str]:
        """Return each `subpath` that has entries under a conversation.

        Args:
            key: The conversation.
        """
        rows = await self._select(
            "SELECT DISTINCT subpath FROM entries "
            "WHERE project_key = ? AND session_id = ? AND subpath > ''",
            *_columns(key)[:2],
        )
        return [subpath for [subpath] in rows]

    async def delete(self, key: SessionKey) -> None:
        """Delete the entries under a key, and overwrite their bytes in the file.

        The file system may still keep old blocks. A digest of the folder and the id stays in the
        file, so that a late append cannot bring the conversation back.

        A deletion also rewrites the whole file if a quarter of it is waste, if the disk is nearly
        full, or if version 0.1.0 created it and it has not been rewritten since. Other calls wait
        meanwhile. On a full disk the file cannot be rewritten, so fragments of deleted text can
        remain until a later deletion has the room.

        Args:
            key: What to delete. Without a `subpath`, it is the conversation and all its subpaths.
        """
        await sqlite_deletion.delete(file_at(self.path), _columns(key), key.get("cwd"))

    async def count_deletions(self, key: SessionKey) -> int:
        """Return how many times a conversation was deleted, even while it did not exist.

        Args:
            key: The conversation.
        """
        return len(await self._select(*sqlite_deletion.select_tombstones(_columns(key))))

    async def _select(self, query: str, *values: str) -> list[Any]:
        file = file_at(self.path)
        return await file.run(partial(file.select, query, *values))


@attrs.define(eq=False)
class _Append:
    """One call of `append`. Another call's transaction may carry it out."""

    key: SessionKey
    entries: list[SessionStoreEntry]
    is_settled: bool = False
    error: Exception | None = None  # Set if the append was settled by refusing it.


def _commit(file: SqliteFile, own: _Append) -> None:
    """Commit `own`, and in the same transaction the other appends that are waiting."""
    import sqlite3

    if own.is_settled:
        return
    try:
        _commit_together(file, [own, *(a for a in file.waiting_appends.copy() if a is not own)])
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
            raise
        # Try alone, in case the disk only lacks room for one of the other appends.
        _commit_together(file, [own])


def _commit_together(file: SqliteFile, appends: list[_Append]) -> None:
    """Commit appends in one transaction. Each has a savepoint, so it can be refused alone."""
    errors: dict[_Append, Exception | None] = {}
    largest = 0
    with file.writing() as database:
        # A cancelled append has left `waiting_appends`. Check that while holding the write lock, so
        # that it cannot be stored after a later deletion.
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
    """Check the key's conditions and insert the entries. Return the size of the largest."""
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


class _LoadProgress:
    """The state of one load, which reads in short transactions so that writers get their turn.

    It reads from the newest entry back. An abridged load can then stop at the last compaction, and
    meets each revision before the images that the revision drops.
    """

    def __init__(self, key: SessionKey) -> None:
        self.newest_first: list[Any] = []
        self._key = key
        self._images = ImageFilter()
        self._oldest_row: tuple[int, str] | None = None  # The last row that was read.

    def read_more(self, file: SqliteFile) -> bool:
        """Read the next batch of rows, and return whether the load is complete.

        Each batch starts by reading the previous batch's last row again, to notice a deletion.
        """
        columns, known = _columns(self._key), self._oldest_row
        select = f"SELECT id, entry FROM entries WHERE {_KEY}"
        abridged = self._key.get("abridged")
        is_at_start = abridged and any(map(_is_compaction, self.newest_first[-1:]))
        # An abridged load that has reached a compaction needs only the first entry now.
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
    except ValueError:  # `follow_parents` will report which entry is damaged.
        return text


def _columns(key: SessionKey) -> tuple[str, str, str]:
    return key["project_key"], key["session_id"], key.get("subpath", "")
