"""This module writes a running conversation to its store, and copies a conversation for a fork.

A `Journal` lasts as long as the conversation, and buffers the entries that are not stored yet. A
`Writer` lasts for one prompt. It lets the prompt's tasks flush the journal one at a time, and
remembers a failure so that no further call begins.

A large result is saved to a file, which is deleted when its host closes. So its text is stored too,
under the subpath `outputs/`. Each subagent's entries go under `subagents/`.
"""

import hashlib
import itertools
import math
import uuid
from collections.abc import Sequence
from functools import partial
from typing import Any

import trio

from ..._concurrency import hidden_nursery
from ..._errors import SessionStoreError
from ..._json import as_json
from ..transcript.entries import Entry, Transcript, live_part, without_dropped_images
from .claims import WriterClaims
from .project import Project, follow_parents, overtaken, subagent_path
from .protocol import SessionKey

# The seconds that a store gets for a prompt's last entries, after an interrupt and after a
# cancellation.
INTERRUPT_GRACE = 1.0
CANCEL_GRACE = 0.0625


class Journal:
    """A conversation's transcript, with the part of it that has yet to be stored.

    Args:
        project: Where to store the conversation. With `None`, nothing is stored.
        session_id: The conversation's id.
        history: The stored entries of a conversation that is being resumed.
        deletions: How many times this id had been deleted when a new conversation began. A
            transactional store refuses the first append if that number has changed.
    """

    def __init__(
        self,
        project: Project | None,
        session_id: str,
        history: Sequence[Entry] = (),
        *,
        deletions: int = 0,
    ) -> None:
        self.session_id = session_id
        self.directory = project.directory if project else ""
        self.has_store = project is not None
        self._project = project
        # Not stored yet: entries, each subagent's entries by its id, and large results by path.
        self._entries: list[Entry] = []
        self._of_subagents: dict[str, list[Entry]] = {}
        self._outputs: dict[str, str] = {}
        self.transcript = Transcript(live_part(history), self._entries.append if project else None)
        self._last_stored = self.transcript.last_uuid
        self._claims = WriterClaims(session_id)
        self._deletions = deletions
        self._has_sent_opening = False

    async def flush(self, *, verify: bool = False) -> None:
        """Store everything that is buffered. Only one task at a time may call this.

        Whatever is not stored because of a failure or a cancellation stays buffered for the next
        flush. With `verify`, also make sure that no other process has continued the conversation
        first, even if the store does not check parents.
        """
        if not (project := self._project) or not (self._entries or self._of_subagents or verify):
            return
        # Copy the entries before storing the outputs. An entry that is added meanwhile could name
        # an output that is not stored yet.
        batch = as_json(self._entries)
        for path, text in list(self._outputs.items()):
            await _store_output(project, self.session_id, _subpath(path), text, self._last_stored)
            del self._outputs[path]
        if batch:
            if not project.checks_parent:
                await self._claims.stake(project, after=self._last_stored)
            if self._last_stored:
                await project.call("append", project.key(self.session_id), batch)
            else:
                await self._append_first(project, batch)
            del self._entries[: len(batch)]
            self._last_stored = batch[-1]["uuid"]
        if self._of_subagents:
            await self._flush_subagents(project)
        if verify and not project.checks_parent:
            await self._claims.verify(project, self._last_stored)

    def add_of_subagent(self, agent_id: str, entry: Entry) -> None:
        if self._project:
            self._of_subagents.setdefault(agent_id, []).append(entry)

    async def _flush_subagents(self, project: Project) -> None:
        """Append each subagent's entries concurrently, so that a store can commit them together."""
        failures: list[SessionStoreError] = []

        async def append(agent_id: str, entries: list[Entry]) -> None:
            key: SessionKey = {**project.key(self.session_id), "subpath": subagent_path(agent_id)}
            batch = as_json(entries)
            # Lets a store refuse the batch if the conversation has been deleted.
            batch[0]["owner"] = self._last_stored
            try:
                await project.call("append", key, batch)
            except SessionStoreError as error:
                failures.append(error)
                return
            del entries[: len(batch)]
            if not entries:
                del self._of_subagents[agent_id]

        async with hidden_nursery() as nursery:
            for agent_id, entries in self._of_subagents.items():
                nursery.start_soon(append, agent_id, entries)
        if failures:
            raise failures[0]

    async def _append_first(self, project: Project, batch: list[Entry]) -> None:
        """Store the first entries of a new conversation, unless it has been deleted meanwhile.

        A later append fails after a deletion because its parent is gone. The opening has no parent,
        so a late or repeated first append could bring a deleted conversation back.
        """
        key = project.key(self.session_id)
        if project.is_transactional:
            key["deletions"] = self._deletions
        if project.is_transactional or not project.can_delete:
            await project.call("append", key, batch)
            return
        # A store that is not transactional does not count deletions, but a deletion removes our
        # claim. So the first append is repeated only while the claim is still there.
        await self._claims.stake(project, after=None)
        is_repeat, self._has_sent_opening = self._has_sent_opening, True
        if not (is_repeat and await self._claims.is_erased(project)):
            await project.call("append", key, batch)
            if not (is_repeat and await self._claims.is_erased(project)):
                return
        await project.discard(self.session_id, batch[0]["uuid"])
        raise overtaken(self.session_id)

    async def keep(self, path: str, text: str) -> None:
        """Record that a large result was saved at `path`, and buffer its text for the store."""
        self.transcript.add("saved", path=path)
        if self._project:
            self._outputs[path] = text

    async def fetch(self, path: str) -> str | None:
        """Return the stored text of the large result that was saved at `path`, if there is any."""
        return (
            await _load_output(self._project, self.session_id, _subpath(path))
            if self._project
            else None
        )


class SubagentJournal(Journal):
    """A subagent's transcript, whose entries are buffered in the conversation's journal.

    The conversation's `Writer` stores them. So if the store fails, or another process takes the
    conversation over, every subagent stops too. A subagent can fetch only its own large results.
    """

    def __init__(self, outer: Journal, agent_id: str) -> None:
        super().__init__(None, outer.session_id)
        self.directory = outer.directory
        self.transcript = Transcript((), partial(outer.add_of_subagent, agent_id))
        self._outer = outer
        self._own_paths: set[str] = set()

    async def keep(self, path: str, text: str) -> None:
        self._own_paths.add(path)
        await super().keep(path, text)
        await self._outer.keep(path, text)

    async def fetch(self, path: str) -> str | None:
        return await self._outer.fetch(path) if path in self._own_paths else None


class Writer:
    """Flushes a journal during one prompt. After a failure, it does not call the store again."""

    def __init__(self, journal: Journal) -> None:
        self.failure: SessionStoreError | None = None
        self._journal = journal
        self._lock = trio.Lock()
        self._begun = 0  # How many flushes have begun, which is also the number of the latest.
        # The number of the last successful flush (key `False`), and of the last that verified (key
        # `True`).
        self._last_done = {False: 0, True: 0}
        self._finish_timeout = math.inf
        self._finishing = trio.CancelScope()

    async def try_flush(self, *, verify: bool = False) -> None:
        """Flush the journal. An error is kept in `failure` instead of being raised."""
        if not self._journal.has_store:
            return
        asked_after = self._begun
        async with self._lock:
            # If another task's flush began while we waited for the lock, it stored our entries too.
            if self.failure or self._last_done[verify] > asked_after:
                return
            self._begun += 1
            try:
                await self._journal.flush(verify=verify)
                self._last_done[False] = self._last_done[verify] = self._begun
            except SessionStoreError as error:
                self.failure = error

    async def flush(self) -> None:
        """Flush the journal. Raise `SessionStoreError` if this or an earlier flush failed."""
        await self.try_flush()
        if self.failure:
            raise self.failure

    def hurry(self) -> None:
        """Limit `finish` to `INTERRUPT_GRACE` seconds, whether or not it has begun."""
        self._finish_timeout = INTERRUPT_GRACE
        deadline = trio.current_time() + INTERRUPT_GRACE
        self._finishing.deadline = min(self._finishing.deadline, deadline)

    async def finish(self) -> None:
        """Store the prompt's last entries."""
        with trio.move_on_after(self._finish_timeout) as self._finishing:
            await self.try_flush(verify=True)

    async def finish_in_haste(self) -> None:
        """Try briefly to store the prompt's last entries, although the task is cancelled."""
        with trio.move_on_after(CANCEL_GRACE, shield=True):
            await self.try_flush(verify=True)


async def fork(
    project: Project, source: str, history: list[Entry], target: str, deletions: int
) -> list[Entry]:
    """Copy the conversation `source` to the new id `target`, and return the copy's entries.

    The copy has the opening, the entries from the last compaction on, the saved results, and the
    subagents that those entries name. It appears whole or not at all.

    The entries get new ids, since a store may skip a `uuid` that it has seen before. A `deferred`
    entry is not copied, or one approval could run the call in both conversations.
    """

    def renamed(entry: Entry) -> Entry:
        keys = "uuid", "parent", "task_uuid"
        ids: dict[str, Any] = {
            key: _derived_id(target, entry[key]) for key in keys if entry.get(key)
        }
        if "replace" in entry:
            ids["replace"] = {_derived_id(target, id): new for id, new in entry["replace"].items()}
        if "kept" in entry:
            ids["kept"] = list(map(renamed, entry["kept"]))
        return entry | ids

    live = without_dropped_images(live_part(history))
    earlier = history[: len(history) - len(live)]
    live = [entry for entry in live if entry["type"] != "deferred"]
    copy = list(map(renamed, [*earlier[:1], *(e for e in earlier if e["type"] == "saved"), *live]))
    for parent, entry in itertools.pairwise(copy):
        entry["parent"] = parent["uuid"]
    key, opening = project.key(target), history[0]["uuid"]
    if project.is_transactional:
        key["deletions"], key["fork_of"] = deletions, (source, opening)
        await project.call("append", key, as_json(copy))
        return copy
    if project.abridges:
        subpaths = await project.call("list_subkeys", project.key(source))
    else:
        subpaths = [_subpath(entry["path"]) for entry in copy if entry["type"] == "saved"]
    try:  # The entries go last, since the fork exists as soon as they do.
        for subpath in subpaths:
            if (text := await _load_output(project, source, subpath)) is not None:
                await _store_output(project, target, subpath, text, None)
        for subpath in (subagent_path(e["agent_id"]) for e in copy if e["type"] == "subagent"):
            stored = await project.call("load", {**project.key(source), "subpath": subpath}) or []
            its = follow_parents(source, stored)
            if its := [renamed({k: v for k, v in e.items() if k != "owner"}) for e in its]:
                await project.call("append", {**key, "subpath": subpath}, as_json(its))
        # The source was deleted during the copy, so some results may be missing.
        if await project.opening_of(source) != opening:
            raise overtaken(source)
        await project.call("append", key, as_json(copy))
    except BaseException as error:
        grace = INTERRUPT_GRACE if isinstance(error, SessionStoreError) else CANCEL_GRACE
        with trio.move_on_after(grace, shield=True):
            await project.discard(target)
        raise
    return copy


def _derived_id(session_id: str, name: str) -> str:
    """Return a UUID that is always the same for this name in this conversation."""
    return str(uuid.uuid5(uuid.UUID(session_id), ascii(name)))


def _subpath(path: str) -> str:
    return f"outputs/{hashlib.sha256(ascii(path).encode()).hexdigest()[:32]}"


async def _store_output(
    project: Project, session_id: str, subpath: str, text: str, owner: str | None
) -> None:
    """Store a large result. A store may refuse it if the entry `owner` has been deleted."""
    entry = {
        "type": "output",
        "uuid": _derived_id(session_id, subpath),
        "text": text,
        **({"owner": owner} if owner else {}),
    }
    await project.call("append", {**project.key(session_id), "subpath": subpath}, [entry])


async def _load_output(project: Project, session_id: str, subpath: str) -> str | None:
    match await project.call("load", {**project.key(session_id), "subpath": subpath}):
        case [{"text": str(text)}, *_]:
            return text
    return None
