"""Where conversations are stored: the protocol of `claude_agent_sdk`, and reading what it holds."""

import contextlib
import datetime
import hashlib
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NotRequired, Protocol, TypeAlias, TypedDict

import attrs
import trio

from ..._concurrency import require_trio
from ..._errors import ConfigError, SessionStoreError
from ..._marks import Holds
from ..._records import also_dataclass
from ..messages import DeferredToolUse
from ..reports import of_deferral
from ..transcript.entries import FORMAT, Entry, check_entry, waiting_call

DEFAULT_TIMEOUT_MS = 60_000
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_MAX_KEY = 200
_MAX_SUMMARY = 200

SessionStoreEntry: TypeAlias = dict[str, Any]
Directory: TypeAlias = str | os.PathLike[str] | None


class SessionKey(TypedDict):
    """A conversation, or with `subpath` something that is kept beside it."""

    project_key: str
    session_id: str
    subpath: NotRequired[str]
    abridged: NotRequired[bool]  # Only in a `load`, and only for a store that `abridges`.
    # The rest are only for a store that `is_transactional`.
    deletions: NotRequired[int]  # Refuse this `append` unless `count_deletions` still gives this.
    fork_of: NotRequired[tuple[str, str]]  # The source's id, and the `uuid` of its first entry.
    cwd: NotRequired[str]  # Skip this `delete` if the first entry has another `cwd`.


class SessionStoreListEntry(TypedDict):
    session_id: str
    mtime: int  # Milliseconds since 1970.


class SessionStore(Protocol):
    """Keeps lists of JSON objects. It may also have `list_sessions(project_key)` and `delete(key)`.

    If it refuses an entry whose `parent` is not the `uuid` of the last one under its key, it should
    say so with a true attribute `checks_parent`. Otherwise we load the conversation to find out.

    A store with a true attribute `abridges` has `list_subkeys(key)`. When a `load`'s key is
    `abridged`, it leaves out the entries between the first one and the last of type `compaction`.

    A store with a true attribute `is_transactional` has `count_deletions(key)`, and acts on a key's
    `deletions`, `fork_of` and `cwd` in the transaction that writes. See docs/conversations.md.
    """

    async def append(self, key: SessionKey, entries: list[SessionStoreEntry]) -> None:
        """Return when `entries` are safe. Some may have been appended before: `uuid` tells."""

    async def load(self, key: SessionKey) -> list[SessionStoreEntry] | None:
        """All that was appended, in order, or `None` if nothing was."""


@also_dataclass
@attrs.frozen(slots=False)
class SDKSessionInfo:
    """A stored conversation. Times are milliseconds since 1970."""

    session_id: str
    summary: str
    last_modified: int
    first_prompt: str | None = attrs.field(default=None, kw_only=True)
    cwd: str | None = attrs.field(default=None, kw_only=True)
    created_at: int | None = attrs.field(default=None, kw_only=True)
    deferred_tool_use: DeferredToolUse | None = attrs.field(default=None, kw_only=True)
    # These never have another value. Programs for claude_agent_sdk read them.
    custom_title: str | None = attrs.field(default=None, kw_only=True, repr=False)
    file_size: int | None = attrs.field(default=None, kw_only=True, repr=False)
    git_branch: str | None = attrs.field(default=None, kw_only=True, repr=False)
    tag: str | None = attrs.field(default=None, kw_only=True, repr=False)


@also_dataclass
@attrs.frozen(slots=False)
class SessionMessage:
    """A prompt, a reply or a tool's result. `message` has its `role` and `content`."""

    type: Literal["user", "assistant"]
    uuid: str
    session_id: str
    message: dict[str, Any]
    # Of a subagent's message: the call that started it, and the subagent that made that call.
    parent_tool_use_id: str | None = None
    parent_agent_id: str | None = None


async def list_sessions_from_store(
    session_store: Annotated[SessionStore, Holds.OBJECT],
    directory: Directory = None,
    limit: int | None = None,
    offset: int = 0,
) -> list[SDKSessionInfo]:
    """The conversations held in `directory`, by default the current one. The newest is first."""
    project = Project(session_store, directory)
    described: list[SDKSessionInfo] = []
    for session in await project.newest_first():
        if limit is not None and min(limit, offset) >= 0 and len(described) >= offset + limit:
            break
        # Those before `offset` are loaded only to learn whose they are.
        stored = await project.load(session["session_id"], abridged=len(described) < offset)
        if not project.is_anothers(stored):
            described.append(_describe(session["session_id"], stored, session["mtime"]))
    return described[offset:][:limit]


async def get_session_info_from_store(
    session_store: Annotated[SessionStore, Holds.OBJECT],
    session_id: str,
    directory: Directory = None,
) -> SDKSessionInfo | None:
    """One conversation as it would be listed, or `None` if `directory` has none with that id."""
    project = Project(session_store, directory)
    stored = await project.load(session_id) if _UUID.fullmatch(session_id) else []
    if all(map(_is_claim, stored)) or project.is_anothers(stored):
        return None
    return _describe(session_id, stored)


async def get_session_messages_from_store(
    session_store: Annotated[SessionStore, Holds.OBJECT],
    session_id: str,
    directory: Directory = None,
    limit: int | None = None,
    offset: int = 0,
) -> list[SessionMessage]:
    """A conversation's whole history, with what compaction has since taken out of requests."""
    history = await Project(session_store, directory).history(session_id)
    return _messages_in(_with_kept(history), session_id)[offset:][:limit]


async def list_subagents_from_store(
    session_store: Annotated[SessionStore, Holds.OBJECT],
    session_id: str,
    directory: Directory = None,
) -> list[str]:
    """The ids of a conversation's subagents, at any depth, in the order in which they started."""
    return list(await _subagents_of(Project(session_store, directory), session_id))


async def get_subagent_messages_from_store(
    session_store: Annotated[SessionStore, Holds.OBJECT],
    session_id: str,
    agent_id: str,
    directory: Directory = None,
    limit: int | None = None,
    offset: int = 0,
) -> list[SessionMessage]:
    """The whole history of one of a conversation's subagents."""
    project = Project(session_store, directory)
    if not (start := (await _subagents_of(project, session_id)).get(agent_id)):
        raise SessionStoreError(f"conversation {session_id} has no subagent {agent_id!r}")
    key = {**project.key(session_id), "subpath": subagent_path(agent_id)}
    history = follow_parents(session_id, await project.call("load", key) or [])
    parents = start["tool_use_id"], start.get("parent_agent_id")
    return _messages_in(history, session_id, *parents)[offset:][:limit]


async def _subagents_of(project: "Project", session_id: str) -> dict[str, Entry]:
    history = await project.history(session_id)
    return {entry["agent_id"]: entry for entry in history if entry["type"] == "subagent"}


def subagent_path(agent_id: str) -> str:
    return f"subagents/agent-{agent_id}"


def _messages_in(entries: list[Entry], session_id: str, *parents: Any) -> list[SessionMessage]:
    messages = []
    for entry in entries:
        if entry["type"] in ("prompt", "reply", "result"):
            content = entry["content"]
            if entry["type"] == "result":
                fields = {k: entry[k] for k in ("tool_use_id", "content", "is_error") if k in entry}
                content = [{"type": "tool_result", **fields}]
            role: Literal["user", "assistant"] = "assistant" if entry["type"] == "reply" else "user"
            message = {"role": role, "content": content}
            messages.append(SessionMessage(role, entry["uuid"], session_id, message, *parents))
    return messages


async def delete_session_via_store(
    session_store: Annotated[SessionStore, Holds.OBJECT],
    session_id: str,
    directory: Directory = None,
) -> None:
    """Delete a conversation, its saved results and its subagents. An absent one is no error."""
    project = Project(session_store, directory)
    check_id(session_id)
    stored, key = await project.load(session_id, abridged=True), project.key(session_id)
    if not project.is_anothers(stored):
        if project.is_transactional:  # Another folder may take the id before the deletion.
            key["cwd"] = _owner(stored) or project.directory
        await project.call("delete", key)


def _forked_at(history: list[Entry]) -> Entry | None:
    """The compaction with which a fork's copy begins, if its source had been compacted."""
    first = next((entry for entry in history[1:] if entry["type"] != "saved"), None)
    return first if first and first["type"] == "compaction" else None


def _with_kept(history: list[Entry]) -> list[Entry]:
    compaction = _forked_at(history)
    return [*compaction["kept"], *history] if compaction else history


def _describe(id: str, stored: list[Any], mtime: int = 0) -> SDKSessionInfo:
    """Without the store's `mtime`, the last entry gives the time."""
    try:
        history = follow_parents(id, stored)
    except SessionStoreError as error:  # It is still listed, so that it can be deleted.
        return SDKSessionInfo(id, f"({error})", mtime)
    if not history:
        return SDKSessionInfo(id, "", mtime)
    prompts = [entry["content"] for entry in history if entry["type"] == "prompt"]
    blocks = prompts[0] if prompts else []
    prompt = "\n".join(str(block.get("text")) for block in blocks if block["type"] == "text")
    if compaction := _forked_at(history):
        prompt = str(compaction.get("task") or prompt)
    return SDKSessionInfo(
        id,
        " ".join(prompt.split())[:_MAX_SUMMARY],
        mtime or _time_of(history[-1]),
        first_prompt=prompt,
        cwd=history[0]["cwd"],
        created_at=_time_of(history[0]),
        deferred_tool_use=of_deferral(waiting_call(history)),
    )


def _time_of(entry: Entry) -> int:
    return round(datetime.datetime.fromisoformat(entry["timestamp"]).timestamp() * 1000)


class Project:
    """One directory's part of a store. Each call has a deadline, and fails with our own error."""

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
        """What the store holds, unchecked. `abridged` permits it to leave out what is compacted."""
        key: SessionKey = {"project_key": self.project_key, "session_id": session_id}
        if abridged and self.abridges:
            key["abridged"] = True
        return await self.call("load", key) or []

    def is_anothers(self, stored: list[Any]) -> bool:
        """Whether a conversation is here only because its directory has the same key as ours.

        The keys are those of `claude_agent_sdk`, in which `a_b`, `a.b` and `a/b` are alike.
        """
        owner = _owner(stored) or self.directory
        return owner != self.directory and _project_key(owner) == self.project_key

    async def check_unused(self, session_id: str) -> int:
        """Check that the id is free for a new conversation. Return how often it was deleted."""
        key = self.key(session_id)
        deletions: int = await self.call("count_deletions", key) if self.is_transactional else 0
        if any(not _is_claim(entry) for entry in await self.load(session_id, abridged=True)):
            raise SessionStoreError(f"conversation {session_id} exists already; pass it as resume")
        return deletions

    async def history(self, session_id: str, *, abridged: bool = False) -> list[Entry]:
        check_id(session_id)
        stored = await self.load(session_id, abridged=abridged)
        if not stored or self.is_anothers(stored):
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
        """Delete what we should not have stored, unless the id has an opening that is not ours."""
        with contextlib.suppress(SessionStoreError):
            if self.can_delete and await self.opening_of(session_id) in (None, opening):
                await self.call("delete", self.key(session_id))


def check_id(session_id: object) -> None:
    """A store may make a path of it, so nothing but a UUID gets that far."""
    if not (isinstance(session_id, str) and _UUID.fullmatch(session_id)):
        raise ConfigError(f"{session_id!r} is not a conversation's id, which is a UUID")


def _project_key(directory: str) -> str:
    key = re.sub(r"[^A-Za-z0-9]", "-", directory)
    if directory.isascii() and len(key) <= _MAX_KEY:
        return key
    return f"{key[:_MAX_KEY]}-{hashlib.sha256(os.fsencode(directory)).hexdigest()[:16]}"


def _owner(stored: list[Any]) -> str | None:
    match next((entry for entry in stored if not _is_claim(entry)), None):
        case {"cwd": str(owner)}:
            return owner
    return None


def _is_claim(entry: object) -> bool:
    """A store may file a key's `subpath` with the conversation itself."""
    return isinstance(entry, Mapping) and entry.get("type") == "claim"


def follow_parents(session_id: str, stored: list[Any], *, abridged: bool = False) -> list[Entry]:
    """The one line of history in what a store holds.

    Two processes may have appended to the same entry. The first to do so goes on, and whatever
    descends from the second is passed over, as is an entry that was appended twice.
    """
    history: list[Entry] = []
    seen: set[str | None] = {None}
    for number, entry in enumerate(stored, 1):
        if _is_claim(entry):
            continue
        version = entry.get("version") if isinstance(entry, Mapping) else None
        if type(version) is int and version > FORMAT:
            raise SessionStoreError(
                f"conversation {session_id} has format {version}, and this release reads only "
                f"{FORMAT}; upgrade trio-mcp-host"
            )
        try:
            check_entry(entry)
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
    return SessionStoreError(
        f"conversation {session_id} was continued or deleted elsewhere since it was loaded here; "
        "resume it again, or fork it"
    )
