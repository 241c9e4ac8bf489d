"""A session store on PostgreSQL, for workers that share their conversations. It needs psycopg 3."""

import hashlib
import json
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import psycopg
import trio

from trio_mcp_host import SessionStoreError
from trio_mcp_host.types import SessionKey

T = TypeVar("T")
Connection = psycopg.Connection[Any]

# `entry` is text, since a tool's result may hold NUL, which jsonb refuses.
SCHEMA = """
CREATE TABLE IF NOT EXISTS conversation_entries (
    id bigint GENERATED ALWAYS AS IDENTITY,
    project_key text NOT NULL,
    session_id text NOT NULL,
    subpath text NOT NULL,
    uuid text,
    written timestamptz NOT NULL DEFAULT clock_timestamp(),
    entry text NOT NULL,
    PRIMARY KEY (project_key, session_id, subpath, id),
    UNIQUE (project_key, session_id, subpath, uuid)
)
"""
AT_KEY = "FROM conversation_entries WHERE (project_key, session_id, subpath) = (%s, %s, %s)"
# Selects the first entry, and all from the last compaction on. `type` is an entry's first field.
ABRIDGED = f"""
SELECT entry FROM (
    (SELECT id, entry {AT_KEY} ORDER BY id LIMIT 1)
    UNION
    SELECT id, entry {AT_KEY} AND id >= coalesce((
        SELECT id {AT_KEY} AND starts_with(entry, '{{"type": "compaction"') ORDER BY id DESC LIMIT 1
    ), 0)
) AS live ORDER BY id DESC
"""
INSERT = """
INSERT INTO conversation_entries (project_key, session_id, subpath, uuid, entry)
VALUES (%s, %s, %s, %s, %s) ON CONFLICT DO NOTHING
"""
COPY_RESULTS = """
INSERT INTO conversation_entries (project_key, session_id, subpath, uuid, entry)
SELECT project_key, %s, subpath, uuid, entry FROM conversation_entries
WHERE (project_key, session_id) = (%s, %s) AND subpath ~ '^(outputs|subagents)/'
ORDER BY id
ON CONFLICT DO NOTHING
"""


class PostgresSessionStore:
    checks_parent = True  # `append` refuses a write if another worker has written since.
    abridges = True  # `load` can leave out what has been compacted.
    is_transactional = True  # Each write acts on its key's `deletions`, `fork_of` and `cwd`.

    def __init__(self, url: str, max_connections: int = 10) -> None:
        self._url = url
        self._connections = trio.CapacityLimiter(max_connections)

    async def create_table(self) -> None:
        def create(database: Connection) -> None:
            lock(database, "the schema")  # Workers may start at the same moment.
            database.execute(SCHEMA)

        await self._transact(create)

    async def append(self, key: SessionKey, entries: list[dict[str, Any]]) -> None:
        def insert(database: Connection) -> None:
            lock(database, key["session_id"])
            trio.from_thread.check_cancelled()  # A late write might undo a deletion.
            if "deletions" in key and key["deletions"] != count_tombstones(database, key):
                raise SessionStoreError("the conversation has been deleted")
            if "fork_of" in key:
                source, opening = key["fork_of"]
                database.execute(COPY_RESULTS, [key["session_id"], key["project_key"], source])
                # Checked after the copy, since the source is not locked.
                require_entry(database, key["project_key"], source, opening)
            query = f"SELECT uuid {AT_KEY} ORDER BY id DESC LIMIT 1"
            [last] = database.execute(query, columns(key)).fetchone() or [None]
            for entry in entries:
                if key.get("subpath") and "owner" in entry:
                    require_entry(database, *columns(key)[:2], entry["owner"])
                row = *columns(key), entry.get("uuid"), json.dumps(entry)
                if database.execute(INSERT, row).rowcount:  # 0 if it is already stored.
                    if entry.get("parent", last) != last:
                        raise SessionStoreError("another worker has gone on with the conversation")
                    last = entry.get("uuid")

        await self._transact(insert)

    async def load(self, key: SessionKey) -> list[dict[str, Any]] | None:
        def select(database: Connection) -> list[dict[str, Any]]:
            if key.get("abridged"):
                stream = database.cursor().stream(ABRIDGED, columns(key) * 3)
                return without_dropped_images(json.loads(entry) for [entry] in stream)
            rows = database.execute(f"SELECT entry {AT_KEY} ORDER BY id", columns(key))
            return [json.loads(entry) for [entry] in rows]

        return await self._transact(select) or None

    async def list_sessions(self, project_key: str) -> list[dict[str, Any]]:
        query = """
        SELECT session_id, (extract(epoch FROM max(written)) * 1000)::bigint
        FROM conversation_entries WHERE project_key = %s AND subpath = '' GROUP BY session_id
        """
        rows = await self._transact(lambda db: db.execute(query, [project_key]).fetchall())
        return [{"session_id": session_id, "mtime": mtime} for session_id, mtime in rows]

    async def list_subkeys(self, key: SessionKey) -> list[str]:
        query = """
        SELECT DISTINCT subpath FROM conversation_entries
        WHERE project_key = %s AND session_id = %s AND subpath > ''
        """
        rows = await self._transact(lambda db: db.execute(query, columns(key)[:2]).fetchall())
        return [subpath for [subpath] in rows]

    async def delete(self, key: SessionKey) -> None:
        def erase(database: Connection) -> None:
            lock(database, key["session_id"])
            if "cwd" in key:
                query = f"SELECT entry {AT_KEY} ORDER BY id LIMIT 1"
                [first] = database.execute(query, columns(key)).fetchone() or ["{}"]
                if json.loads(first).get("cwd", key["cwd"]) != key["cwd"]:
                    return
            if not key.get("subpath"):
                database.execute(INSERT, [*tombstone(key), None, ""])
            database.execute(
                "DELETE FROM conversation_entries "
                "WHERE project_key = %s AND session_id = %s AND %s IN ('', subpath)",
                columns(key),
            )

        await self._transact(erase)

    async def count_deletions(self, key: SessionKey) -> int:
        return await self._transact(lambda database: count_tombstones(database, key))

    async def _transact(self, work: Callable[[Connection], T]) -> T:
        """Run `work` in one transaction, in a thread: psycopg's async interface is for asyncio.

        A busy service would add a connection pool here.
        """

        def run() -> T:
            # A cancelled caller leaves this thread behind, so it needs limits of its own.
            limits = "-c statement_timeout=30s -c idle_in_transaction_session_timeout=30s"
            with psycopg.connect(self._url, connect_timeout=10, options=limits) as database:
                return work(database)

        return await trio.to_thread.run_sync(run, abandon_on_cancel=True, limiter=self._connections)


def without_dropped_images(newest_first: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the entries oldest first, without the images that later entries have dropped.

    A later entry can replace the `content` of an earlier one. Applying that while reading keeps the
    old images out of memory.
    """
    entries: list[dict[str, Any]] = []
    contents: dict[str, Any] = {}
    for entry in newest_first:
        if entry.get("reason") == "images":
            replace = entry.get("replace", {})
            replace.update({uuid: contents.setdefault(uuid, replace[uuid]) for uuid in replace})
        elif entry.get("uuid") in contents:
            entry["content"] = contents[entry["uuid"]]
        entries.append(entry)
    return entries[::-1]


def columns(key: SessionKey) -> tuple[str, str, str]:
    return key["project_key"], key["session_id"], key.get("subpath", "")


def tombstone(key: SessionKey) -> tuple[str, str, str]:
    """The key under which each deletion adds an empty row. It is hashed, to keep no name."""
    return "", hashlib.sha256(json.dumps(columns(key)[:2]).encode()).hexdigest(), "deleted"


def count_tombstones(database: Connection, key: SessionKey) -> int:
    return len(database.execute(f"SELECT 1 {AT_KEY}", tombstone(key)).fetchall())


def require_entry(database: Connection, project_key: str, session_id: str, uuid: str) -> None:
    query = f"SELECT 1 {AT_KEY} AND uuid = %s"
    if not database.execute(query, [project_key, session_id, "", uuid]).fetchone():
        raise SessionStoreError("the conversation has been deleted")


def lock(database: Connection, name: str) -> None:
    """Take a lock on `name` until the transaction ends."""
    database.execute("SELECT pg_advisory_xact_lock(hashtextextended(%s, 0))", [name])
