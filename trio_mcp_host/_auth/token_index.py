"""This module finds out whether a server has a stored token, without importing OAuth or httpx2.

Those take a third of a second to load, and most servers have no token. So this reads the SQLite
file of `mcp`'s `FileOAuthStore` directly. In any doubt it answers yes, and the caller then loads
`mcp`, which gives the exact answer.
"""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

import trio

from .._concurrency import off_loop, preload
from .._forks import sqlite_connections

STORE_TIMEOUT = 1.0

# A token is stored under its URL as httpx2 normalizes it. A URL that matches this pattern is
# already normal, so it can be compared without httpx2.
_NORMAL_URL = re.compile(
    r"https?://[a-z0-9.-]+(:(?!(80|443)\b)[1-9][0-9]*)?(/[\w-][\w.-]*)*/?", re.ASCII
)


async def may_hold_token(folder: Path, url: str) -> bool:
    """Return False only if the store in `folder` certainly has no token for `url`."""
    await preload("sqlite3")
    with trio.move_on_after(STORE_TIMEOUT):
        return await off_loop(lambda: _look_up(folder, url), abandon_on_cancel=True)
    return True


async def fingerprint(folder: Path) -> int | None:
    """Return a hash of all the stored tokens, or None if the store cannot be read now."""
    import sqlite3

    def read() -> int:
        return hash(frozenset(json.dumps(record["tokens"]) for record in _records(folder)))

    with (
        contextlib.suppress(sqlite3.Error, ValueError, LookupError, TypeError),
        trio.move_on_after(STORE_TIMEOUT),
    ):
        return await off_loop(read, abandon_on_cancel=True)
    return None


def _records(folder: Path) -> list[Any]:
    import sqlite3

    # From Python 3.14, `Path.as_uri` would import all of `urllib.request` within our deadline.
    path = (folder / "oauth.sqlite3").absolute().as_posix().lstrip("/")
    address = f"file:///{quote(os.fsencode(path))}?mode=ro"
    with (
        sqlite_connections,
        contextlib.closing(sqlite3.connect(address, timeout=STORE_TIMEOUT, uri=True)) as store,
    ):
        rows = store.execute("SELECT value FROM entries WHERE key LIKE '%/tokens/%'").fetchall()
    return [json.loads(value) for (value,) in rows]


def _look_up(folder: Path, url: str) -> bool:
    import sqlite3

    if not os.path.exists(folder):
        return False
    try:
        records = _records(folder)
        stored = {_without_query(r["context"]["server_url"]) for r in records if r["tokens"]}
    except (sqlite3.Error, ValueError, LookupError, TypeError):
        return True
    url = _without_query(re.sub("^ws", "http", url))
    return url in stored if _NORMAL_URL.fullmatch(url) else bool(stored)


def _without_query(url: str) -> str:
    return re.split("[?#]", url)[0]
