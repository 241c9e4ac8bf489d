"""A conversation's link to its store: choosing it, loading it, and appending what is new."""

import hashlib
import math
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import trio

from ..._errors import ConfigError, SessionStoreError
from ..._json import as_json
from ..options import AgentOptions
from ..transcript.entries import Entry, Transcript, new_id
from ..transcript.render import render
from .claims import Claims
from .sessions import Project, SessionKey, check_id

# How long a store may take over a prompt's last entries, after an interrupt and a cancellation.
INTERRUPT_GRACE = 1.0
CANCEL_GRACE = 0.0625


class Journal:
    """Without a `project` nothing is stored, and it only names the conversation."""

    def __init__(
        self, project: Project | None, session_id: str, history: Iterable[Entry] = ()
    ) -> None:
        self.session_id = session_id
        self.directory = project.directory if project else ""
        self.has_store = project is not None
        self._project = project
        self._entries: list[Entry] = []  # These two wait to be stored.
        self._outputs: dict[str, str] = {}
        self.transcript = Transcript(history, self._entries.append if project else None)
        self._last_stored = self.transcript.last_uuid
        self._claims = Claims(session_id)

    async def flush(self, *, verify: bool = False) -> None:
        """Store what is new, for one task at a time. What fails or is cancelled goes with the next.

        With `verify`, make sure that no other process got in first, even if the store cannot say.
        """
        if not (project := self._project) or not (self._entries or verify):
            return
        batch = as_json(self._entries)  # First, so that it names no output that comes later.
        for path, text in list(self._outputs.items()):
            await _store_output(project, self.session_id, path, text)
            del self._outputs[path]
        if batch:
            if not project.checks_parent:
                await self._claims.stake(project, after=self._last_stored)
            await project.call("append", project.key(self.session_id), batch)
            del self._entries[: len(batch)]
            self._last_stored = batch[-1]["uuid"]
        if verify and not project.checks_parent:
            await self._claims.verify(project, self._last_stored)

    # A large result's file goes with its host, so the store has the text too.

    async def keep(self, path: str, text: str) -> None:
        self.transcript.add("saved", path=path)
        if self._project:
            self._outputs[path] = text

    async def fetch(self, path: str) -> str | None:
        return await _load_output(self._project, self.session_id, path) if self._project else None


class Writer:
    """One prompt's appends. A store that has failed is left alone until the next prompt."""

    def __init__(self, journal: Journal) -> None:
        self.failure: SessionStoreError | None = None
        self._journal = journal
        self._lock = trio.Lock()
        self._patience = math.inf
        self._finishing = trio.CancelScope()

    async def try_flush(self, *, verify: bool = False) -> None:
        if not self._journal.has_store:
            return
        async with self._lock:
            try:
                if self.failure is None:
                    await self._journal.flush(verify=verify)
            except SessionStoreError as error:
                self.failure = error

    async def flush(self) -> None:
        await self.try_flush()
        if self.failure:
            raise self.failure

    def hurry(self) -> None:
        """Limit `finish`, whether or not it has begun."""
        self._patience = INTERRUPT_GRACE
        deadline = trio.current_time() + INTERRUPT_GRACE
        self._finishing.deadline = min(self._finishing.deadline, deadline)

    async def finish(self) -> None:
        with trio.move_on_after(self._patience) as self._finishing:
            await self.try_flush(verify=True)

    async def finish_in_haste(self) -> None:
        with trio.move_on_after(CANCEL_GRACE, shield=True):
            await self.try_flush()


async def open_journal(options: AgentOptions, cwd: Path) -> Journal:
    _check(options)
    session_id = options.session_id or new_id()
    check_id(session_id)
    if options.session_store is None:
        return Journal(None, session_id)
    project = Project(options.session_store, cwd, options.load_timeout_ms)
    if options.session_id and await project.call("load", project.key(session_id)):
        raise SessionStoreError(f"conversation {session_id} exists already; pass it as resume")
    if options.resume:
        source, history = options.resume, await project.history(options.resume)
    elif options.continue_conversation and (latest := await _latest(project)):
        source, history = latest
    else:
        return Journal(project, session_id)
    journal = _resumed(project, source, history)
    if options.fork_session:
        return Journal(project, session_id, await _fork(project, source, history, session_id))
    return journal


def _check(options: AgentOptions) -> None:
    wanted = [name for name in ("resume", "continue_conversation") if getattr(options, name)]
    if options.resume == "":
        raise ConfigError("resume is empty; it must be a conversation's id")
    if wanted and options.session_store is None:
        raise ConfigError(
            f"{wanted[0]} needs a session_store, such as SqliteSessionStore(): "
            "without one, no conversation is stored"
        )
    if wanted and options.session_id and not options.fork_session:
        raise ConfigError(
            f"session_id names a new conversation; with {wanted[0]}, set fork_session"
        )
    timeout = options.load_timeout_ms
    if type(timeout) not in (int, float) or not timeout > 0:
        raise ConfigError(f"load_timeout_ms is {timeout!r}; it must be a positive number")


async def _latest(project: Project) -> tuple[str, list[Entry]] | None:
    for session in await project.newest_first():
        history = await project.history(session["session_id"])
        if history[0]["cwd"] == project.directory:  # Two directories can have the same key.
            return session["session_id"], history
    return None


def _resumed(project: Project, session_id: str, history: list[Entry]) -> Journal:
    try:
        journal = Journal(project, session_id, history)
        render(journal.transcript.entries)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        problem = f"{type(error).__name__}: {error}"
        raise SessionStoreError(f"conversation {session_id} is damaged ({problem})") from None
    return journal


async def _fork(project: Project, source: str, history: list[Entry], target: str) -> list[Entry]:
    """Store a copy of a conversation. A store may take a `uuid` that it knows for a repeat."""

    def renamed(entry: Entry) -> Entry:
        ids: dict[str, Any] = {
            key: _derived_id(target, entry[key]) for key in ("uuid", "parent") if entry.get(key)
        }
        if "replace" in entry:
            ids["replace"] = {_derived_id(target, id): new for id, new in entry["replace"].items()}
        if "kept" in entry:
            ids["kept"] = list(map(renamed, entry["kept"]))
        return entry | ids

    for path in (entry["path"] for entry in history if entry["type"] == "saved"):
        if (text := await _load_output(project, source, path)) is not None:
            await _store_output(project, target, path, text)
    history = list(map(renamed, history))
    await project.call("append", project.key(target), as_json(history))
    return history


def _derived_id(session_id: str, name: str) -> str:
    return str(uuid.uuid5(uuid.UUID(session_id), ascii(name)))


def _output_key(project: Project, session_id: str, path: str) -> SessionKey:
    digest = hashlib.sha256(ascii(path).encode()).hexdigest()[:32]
    return {**project.key(session_id), "subpath": f"outputs/{digest}"}


async def _store_output(project: Project, session_id: str, path: str, text: str) -> None:
    entry = {"type": "output", "uuid": _derived_id(session_id, path), "text": text}
    await project.call("append", _output_key(project, session_id, path), [entry])


async def _load_output(project: Project, session_id: str, path: str) -> str | None:
    match await project.call("load", _output_key(project, session_id, path)):
        case [{"text": str(text)}, *_]:
            return text
    return None
