"""Deleting from the SQLite file so that no copy stays, even when the disk is full.

`secure_delete` is not enough. A DELETE moves the rows that remain between pages, and leaves copies
of them in unused space, which nothing overwrites when their own turn comes. So a row is blanked
where it is, which moves no other. When blank rows waste enough room they are removed, and VACUUM
then writes the whole file afresh, in one transaction.

Each deletion leaves a tombstone: a row with only a digest of the key. By the count of these, an
append is refused if it would begin a conversation that has been deleted since its writer began.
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
# A blank row's `mtime` is about how many bytes it wastes. The rest of a long entry had pages of
# its own, which are freed at once.
_BLANKED = (
    "project_key = '', session_id = '', subpath = 'blank', uuid = NULL, entry = '', "
    "mtime = 100 + min(length(entry), 4000)"
)
_BLANK = "project_key = '' AND session_id = '' AND subpath = 'blank'"
# This row is there from when rows are first moved until VACUUM has cleared their copies.
_MARK_MOVED = "INSERT OR IGNORE INTO entries VALUES (NULL, '', '', 'moved', '', 0, '')"
_MOVED = "project_key = '' AND session_id = '' AND subpath = 'moved'"


def select_tombstones(columns: tuple[str, str, str]) -> tuple[str, str]:
    """A query and its one value."""
    where = "project_key = '' AND session_id = ? AND subpath = 'deleted'"
    return f"SELECT 1 FROM entries WHERE {where}", _digest(columns)


def _digest(columns: tuple[str, str, str]) -> str:
    return hashlib.sha256(json.dumps(columns[:2]).encode()).hexdigest()[:32]


async def delete(file: SqliteFile, columns: tuple[str, str, str], cwd: str | None) -> None:
    """With `cwd`, a conversation of another folder is left as it is."""
    await _in_steps(file, partial(_blank, file, columns, cwd))
    if await file.run(partial(_needs_rebuilding, file)):
        with contextlib.suppress(DiskFull):  # The next deletion tries again.
            await _in_steps(file, partial(_remove_blanks, file))
            await file.run(partial(_rebuild, file))


async def _in_steps(file: SqliteFile, step: Callable[[int], int]) -> None:
    """`step` changes up to so many rows, and says how many. It gets all, if its journal fits."""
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
    """The conversation's own entries go last, and oldest first.

    So if only some go, it is still listed for deletion, and cannot be resumed at an earlier state.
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
    """The folder that the first entry names. A damaged entry names none."""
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
        or file.select("PRAGMA auto_vacuum") == [(0,)]  # Made by 0.1.0, which left copies.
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
