"""This module deletes a conversation from the SQLite file without leaving copies of its text.

`PRAGMA secure_delete` is not enough. A DELETE moves the remaining rows between pages, and leaves
copies of them in unused space. Those copies are not overwritten when the rows are later deleted. So
a row is instead blanked in place with an UPDATE, which moves no other row. Once blank rows waste
enough space they are removed, and VACUUM then rewrites the whole file in one transaction.

Deleting needs disk space for SQLite's journal. On a full disk, the reserve file is released and the
rows are blanked in smaller batches.

Each deletion leaves a tombstone: a row that has only a digest of the key. A new conversation's
first append says how many tombstones its writer saw, and is refused if there are more by then.
"""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Callable
from functools import partial

from .sqlite_file import Database, DiskFull, SqliteFile

_ALL = 2**63 - 1  # SQLite's largest integer.
_ROWS_ON_A_FULL_DISK = 1024
# A blank row keeps in `mtime` about how many bytes it wastes. That is capped, because the rest of a
# long entry was in overflow pages, which are freed at once.
_BLANKED = (
    "project_key = '', session_id = '', subpath = 'blank', uuid = NULL, entry = '', "
    "mtime = 100 + min(length(entry), 4000)"
)
_BLANK = "project_key = '' AND session_id = '' AND subpath = 'blank'"
# A marker row that exists from the removal of blank rows until VACUUM has finished. If the process
# dies in between, the next deletion sees the marker and rewrites the file.
_MARK_MOVED = "INSERT OR IGNORE INTO entries VALUES (NULL, '', '', 'moved', '', 0, '')"
_MOVED = "project_key = '' AND session_id = '' AND subpath = 'moved'"


def select_tombstones(columns: tuple[str, str, str]) -> tuple[str, str]:
    """Return the query for a conversation's tombstones, and the value of its parameter."""
    where = "project_key = '' AND session_id = ? AND subpath = 'deleted'"
    return f"SELECT 1 FROM entries WHERE {where}", _digest(columns)


def _digest(columns: tuple[str, str, str]) -> str:
    return hashlib.sha256(json.dumps(columns[:2]).encode()).hexdigest()[:32]


async def delete(file: SqliteFile, columns: tuple[str, str, str], cwd: str | None) -> None:
    """Delete the rows under a key, unless `cwd` is given and they are another folder's."""
    await _in_steps(file, partial(_blank, file, columns, cwd))
    if await file.run(partial(_needs_rebuilding, file)):
        with contextlib.suppress(DiskFull):  # The next deletion tries again.
            await _in_steps(file, partial(_remove_blanks, file))
            await file.run(partial(_rebuild, file))


async def _in_steps(file: SqliteFile, step: Callable[[int], int]) -> None:
    """Call `step(limit)` until it is done, lowering the limit whenever the disk is full.

    `step` changes at most `limit` rows in one transaction, and returns how many it changed.
    """
    limit = _ALL
    while True:
        try:
            if await file.run(partial(step, limit)) < limit:
                return
        except DiskFull:
            if limit == 1:
                raise
            await file.run(file.release_reserve)
            limit = min(limit // 2, _ROWS_ON_A_FULL_DISK)


def _blank(file: SqliteFile, columns: tuple[str, str, str], cwd: str | None, limit: int) -> int:
    """Blank at most `limit` rows, and return how many. The last batch adds the tombstone.

    Subpaths go first, and then the conversation's own entries, oldest first. So a conversation that
    is only partly deleted is still listed, and cannot be resumed at an earlier state.
    """
    with file.writing() as database:
        if cwd and _owner(database, columns) not in (None, cwd):
            return 0
        blanked = database.execute(
            f"UPDATE entries SET {_BLANKED} WHERE id IN (SELECT id FROM entries "
            "WHERE project_key = ? AND session_id = ? AND ? IN ('', subpath) "
            "ORDER BY subpath = '', id LIMIT ?)",
            (*columns, limit),
        ).rowcount
        if blanked < limit and not columns[2]:
            statement = "INSERT INTO entries VALUES (NULL, '', ?, 'deleted', NULL, 0, '')"
            database.execute(statement, [_digest(columns)])
        return blanked


def _owner(database: Database, columns: tuple[str, str, str]) -> str | None:
    """Return the `cwd` of the first entry, or `None` if that entry is missing or damaged."""
    [first] = database.execute(
        "SELECT entry FROM entries WHERE project_key = ? AND session_id = ? AND subpath = '' "
        "ORDER BY id LIMIT 1",
        columns[:2],
    ).fetchone() or ["null"]
    with contextlib.suppress(ValueError):
        match json.loads(first):
            case {"cwd": str(owner)}:
                return owner
    return None


def _needs_rebuilding(file: SqliteFile) -> bool:
    [[wasted]] = file.select(f"SELECT total(mtime) FROM entries WHERE {_BLANK}")
    return bool(
        wasted > min(file.path.stat().st_size / 4, shutil.disk_usage(file.path).free / 16)
        or file.select(f"SELECT 1 FROM entries WHERE {_MOVED}")
        # Version 0.1.0 created this file, and its deletions left copies.
        or file.select("PRAGMA auto_vacuum") == [(0,)]
    )


def _remove_blanks(file: SqliteFile, limit: int) -> int:
    with file.writing() as database:
        database.execute(_MARK_MOVED)
        statement = (
            f"DELETE FROM entries WHERE id IN (SELECT id FROM entries WHERE {_BLANK} LIMIT ?)"
        )
        return database.execute(statement, [limit]).rowcount


def _rebuild(file: SqliteFile) -> None:
    file.vacuum()
    with file.writing() as database:
        database.execute(f"UPDATE entries SET {_BLANKED} WHERE {_MOVED}")
