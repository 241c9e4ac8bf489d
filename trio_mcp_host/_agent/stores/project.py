"""This module calls a session store on behalf of one folder, and checks what it returns.

A store is the application's code, and its content may be damaged or written by two processes at
once. So `Project` gives each call a deadline and turns its errors into `SessionStoreError`, and
`follow_parents` extracts one consistent history from the stored entries.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

import trio

from ..._concurrency import require_trio
from ..._errors import ConfigError, SessionStoreError
from ..transcript.entries import FORMAT, Entry, check_entry
from .protocol import SessionKey, SessionStore, SessionStoreListEntry

DEFAULT_TIMEOUT_MS = 60_000
SESSION_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_MAX_KEY = 200

Directory: TypeAlias = str | os.PathLike[str] | None


class Project:
    """The conversations of one folder in a store."""

    def __init__(
        self, store: SessionStore, directory: Directory, timeout_ms: float = DEFAULT_TIMEOUT_MS
    ) -> None:
        if not all(callable(getattr(store, name, None)) for name in ("append", "load")):
            raise ConfigError("session_store must have the methods append and load")
        self.directory = os.path.realpath(directory or ".")
        self.project_key = _project_key(self.directory)
        self.checks_parent = getattr(store, "checks_parent", False) is True
        self.abridges = getattr(store, "abridges", False) is True
        self.is_transactional = getattr(store, "is_transactional", False) is True
        self.can_delete = hasattr(store, "delete")
        self._store = store
        self._timeout = timeout_ms / 1000

    def key(self, session_id: str) -> SessionKey:
        check_id(session_id)
        return {"project_key": self.project_key, "session_id": session_id}

    async def call(self, method: str, *arguments: object) -> Any:
        """Call a method of the store with a deadline. Any failure is a `SessionStoreError`."""
        require_trio()
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            if not hasattr(self._store, method):
                raise NotImplementedError
            with trio.move_on_after(self._timeout):
                return await getattr(self._store, method)(*arguments)
        except SessionStoreError:
            raise
        except NotImplementedError:
            raise SessionStoreError(f"the session store has no {method} method") from None
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            raise SessionStoreError(f"the session store's {method} failed: {problem}") from error
        raise SessionStoreError(
            f"the session store's {method} took over {self._timeout:g} s (load_timeout_ms)"
        )

    async def newest_first(self) -> list[SessionStoreListEntry]:
        listed = await self.call("list_sessions", self.project_key)
        return sorted(listed, key=lambda session: session["mtime"], reverse=True)

    async def load(self, session_id: str, *, abridged: bool = False) -> list[Any]:
        """Return the stored entries, unchecked. With `abridged`, compacted ones may be missing."""
        key: SessionKey = {"project_key": self.project_key, "session_id": session_id}
        if abridged and self.abridges:
            key["abridged"] = True
        return await self.call("load", key) or []

    def belongs_elsewhere(self, stored: list[Any]) -> bool:
        """Whether these entries belong to another folder that has the same `project_key`.

        Keys are made as in `claude_agent_sdk`, so the folders `a_b`, `a.b` and `a/b` share one.
        """
        owner = owner_of(stored) or self.directory
        return owner != self.directory and _project_key(owner) == self.project_key

    async def check_unused(self, session_id: str) -> int:
        """Raise if a conversation has this id. Otherwise return how many times it was deleted."""
        key = self.key(session_id)
        deletions: int = await self.call("count_deletions", key) if self.is_transactional else 0
        if any(not is_claim(entry) for entry in await self.load(session_id, abridged=True)):
            raise SessionStoreError(f"conversation {session_id} exists already; pass it as resume")
        return deletions

    async def history(self, session_id: str, *, abridged: bool = False) -> list[Entry]:
        """Return a conversation's checked entries. Raise if the folder does not have it."""
        check_id(session_id)
        stored = await self.load(session_id, abridged=abridged)
        if not stored or self.belongs_elsewhere(stored):
            raise SessionStoreError(
                f"the session store has no conversation {session_id} for {self.directory}"
            )
        return follow_parents(session_id, stored, abridged=abridged and self.abridges)

    async def opening_of(self, session_id: str) -> object:
        """The `uuid` of the stored opening, if there is one."""
        stored = await self.load(session_id, abridged=True)
        openings = (e for e in stored if isinstance(e, Mapping) and e.get("type") == "opening")
        return next((entry.get("uuid") for entry in openings), None)

    async def discard(self, session_id: str, opening: str | None = None) -> None:
        """Try to delete what this process stored for a conversation that must not exist.

        `opening` is the `uuid` of our own opening, if we stored one. Nothing is deleted if the
        store has another opening, since a new conversation has then taken the id.
        """
        with contextlib.suppress(SessionStoreError):
            if self.can_delete and await self.opening_of(session_id) in (None, opening):
                await self.call("delete", self.key(session_id))


def check_id(session_id: object) -> None:
    """Raise `ConfigError` unless the id is a UUID. A store may use the id in a file's path."""
    if not (isinstance(session_id, str) and SESSION_ID.fullmatch(session_id)):
        raise ConfigError(f"{session_id!r} is not a conversation's id, which is a UUID")


def subagent_path(agent_id: str) -> str:
    return f"subagents/agent-{agent_id}"


def _project_key(directory: str) -> str:
    """Make a folder's key. A hash is added if the path is too long or is not ASCII."""
    key = re.sub(r"[^A-Za-z0-9]", "-", directory)
    if directory.isascii() and len(key) <= _MAX_KEY:
        return key
    return f"{key[:_MAX_KEY]}-{hashlib.sha256(os.fsencode(directory)).hexdigest()[:16]}"


def owner_of(stored: list[Any]) -> str | None:
    """Return the folder that the stored conversation belongs to, if its first entry says."""
    match next((entry for entry in stored if not is_claim(entry)), None):
        case {"cwd": str(owner)}:
            return owner
    return None


def is_claim(entry: object) -> bool:
    """Whether this is a writer's claim. A store that ignores `subpath` mixes those with entries."""
    return isinstance(entry, Mapping) and entry.get("type") == "claim"


def follow_parents(session_id: str, stored: list[Any], *, abridged: bool = False) -> list[Entry]:
    """Check the stored entries, and return the chain of them that is the conversation.

    Two processes may have appended after the same entry. The first append wins: the second and its
    descendants are skipped, as is an entry that was stored twice.

    Raises:
        SessionStoreError: An entry is damaged or missing, or has a later format.
    """
    history: list[Entry] = []
    seen: set[str | None] = {None}
    for number, entry in enumerate(stored, 1):
        if is_claim(entry):
            continue
        version = entry.get("version") if isinstance(entry, Mapping) else None
        if type(version) is int and version > FORMAT:
            raise SessionStoreError(
                f"conversation {session_id} has format {version}, and this release reads only "
                f"{FORMAT}; upgrade trio-mcp-host"
            )
        try:
            check_entry(entry)
            # An abridged load lacks the compaction's parent, so link it to the opening.
            if abridged and number == 2 and history and entry["type"] == "compaction":
                entry = entry | {"parent": history[0]["uuid"]}
            if entry["parent"] not in seen:
                raise ValueError("the entry before it is missing")
            if entry["parent"] is None and entry["type"] != "opening":
                raise ValueError("it starts the conversation, but is no opening")
        except ValueError as error:
            raise SessionStoreError(
                f"entry {number} of conversation {session_id} is damaged, "
                f"or another program wrote it: {error}"
            ) from None
        if entry["parent"] == (history[-1]["uuid"] if history else None):
            history.append(entry)
        seen.add(entry["uuid"])
    return history


def overtaken(session_id: str) -> SessionStoreError:
    """Return the error for a writer whose conversation was continued or deleted elsewhere."""
    return SessionStoreError(
        f"conversation {session_id} was continued or deleted elsewhere since it was loaded here; "
        "resume it again, or fork it"
    )
