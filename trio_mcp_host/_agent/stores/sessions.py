"""This module has the public functions that list, read and delete stored conversations.

Their names and results follow `claude_agent_sdk`, which calls a conversation a session. Two folders
can have the same key in a store, so each function checks which folder a conversation belongs to.
"""

import datetime
from typing import Annotated, Any, Literal

import attrs

from ..._errors import SessionStoreError
from ..._marks import Holds
from ..._records import also_dataclass
from ..messages import DeferredToolUse
from ..reports import deferred_tool_use
from ..transcript.entries import Entry, waiting_call
from .project import (
    SESSION_ID,
    Directory,
    Project,
    check_id,
    follow_parents,
    is_claim,
    owner_of,
    subagent_path,
)
from .protocol import SessionStore

_MAX_SUMMARY = 200


@also_dataclass
@attrs.frozen(slots=False)
class SDKSessionInfo:
    """A description of a stored conversation.

    Attributes:
        session_id: The conversation's id, which `resume` takes.
        summary: The first 200 characters of the first prompt, on one line. For a damaged
            conversation, it says in parentheses what is wrong.
        last_modified: When the conversation was last written, in milliseconds since 1970.
        first_prompt: The text of the first prompt.
        cwd: The folder that the conversation belongs to.
        created_at: When the conversation began, in milliseconds since 1970.
        deferred_tool_use: The call that is waiting for approval, if there is one.
        custom_title, file_size, git_branch, tag: Always `None`. They exist because programs for
            `claude_agent_sdk` read them.
    """

    session_id: str
    summary: str
    last_modified: int
    first_prompt: str | None = attrs.field(default=None, kw_only=True)
    cwd: str | None = attrs.field(default=None, kw_only=True)
    created_at: int | None = attrs.field(default=None, kw_only=True)
    deferred_tool_use: DeferredToolUse | None = attrs.field(default=None, kw_only=True)
    custom_title: str | None = attrs.field(default=None, kw_only=True, repr=False)
    file_size: int | None = attrs.field(default=None, kw_only=True, repr=False)
    git_branch: str | None = attrs.field(default=None, kw_only=True, repr=False)
    tag: str | None = attrs.field(default=None, kw_only=True, repr=False)


@also_dataclass
@attrs.frozen(slots=False)
class SessionMessage:
    """A prompt, a reply or a tool's result in a stored conversation.

    Attributes:
        type: `assistant` for a reply, and `user` for a prompt or a result.
        uuid: The id of the transcript entry.
        session_id: The conversation's id.
        message: The `role` and `content`, in the shape of the Messages API.
        parent_tool_use_id: For a subagent's message, the id of the call that started the subagent.
        parent_agent_id: The id of the subagent that made that call, if a subagent made it.
    """

    type: Literal["user", "assistant"]
    uuid: str
    session_id: str
    message: dict[str, Any]
    parent_tool_use_id: str | None = None
    parent_agent_id: str | None = None


async def list_sessions_from_store(
    session_store: Annotated[SessionStore, Holds.OBJECT],
    directory: Directory = None,
    limit: int | None = None,
    offset: int = 0,
) -> list[SDKSessionInfo]:
    """List a folder's stored conversations, the most recently written first.

    Each conversation that is listed is loaded whole, so give a `limit` if there are many.

    Args:
        session_store: The store, which must have `list_sessions`.
        directory: The `cwd` that the conversations ran in. The default is the current folder.
        limit: The most conversations to return.
        offset: How many to skip first.

    Raises:
        SessionStoreError: The store failed, or cannot list conversations.
    """
    project = Project(session_store, directory)
    described: list[SDKSessionInfo] = []
    for session in await project.newest_first():
        # Stop early, unless `limit` or `offset` is negative and so counts from the end.
        if limit is not None and min(limit, offset) >= 0 and len(described) >= offset + limit:
            break
        # Those before `offset` are loaded only to learn which folder they belong to.
        stored = await project.load(session["session_id"], abridged=len(described) < offset)
        if not project.belongs_elsewhere(stored):
            described.append(_describe(session["session_id"], stored, session["mtime"]))
    return described[offset:][:limit]


async def get_session_info_from_store(
    session_store: Annotated[SessionStore, Holds.OBJECT],
    session_id: str,
    directory: Directory = None,
) -> SDKSessionInfo | None:
    """Describe one stored conversation, or return `None` if the folder has none with this id.

    Args:
        session_store: The store.
        session_id: The conversation's id.
        directory: The `cwd` that the conversation ran in. The default is the current folder.

    Raises:
        SessionStoreError: The store failed.
    """
    project = Project(session_store, directory)
    stored = await project.load(session_id) if SESSION_ID.fullmatch(session_id) else []
    # Claims (see `claims.py`) are writers' bookkeeping, and alone they are no conversation.
    if all(map(is_claim, stored)) or project.belongs_elsewhere(stored):
        return None
    return _describe(session_id, stored)


async def get_session_messages_from_store(
    session_store: Annotated[SessionStore, Holds.OBJECT],
    session_id: str,
    directory: Directory = None,
    limit: int | None = None,
    offset: int = 0,
) -> list[SessionMessage]:
    """Return a stored conversation's messages, including those that have been compacted.

    Args:
        session_store: The store.
        session_id: The conversation's id.
        directory: The `cwd` that the conversation ran in. The default is the current folder.
        limit: The most messages to return.
        offset: How many to skip first, from the oldest.

    Raises:
        ConfigError: `session_id` is not a UUID.
        SessionStoreError: The conversation is missing or damaged, or the store failed.
    """
    history = await Project(session_store, directory).history(session_id)
    return _messages_in(_with_kept_entries(history), session_id)[offset:][:limit]


async def list_subagents_from_store(
    session_store: Annotated[SessionStore, Holds.OBJECT],
    session_id: str,
    directory: Directory = None,
) -> list[str]:
    """Return the ids of a conversation's subagents at any depth, in the order that they started.

    Args:
        session_store: The store.
        session_id: The conversation's id.
        directory: The `cwd` that the conversation ran in. The default is the current folder.

    Raises:
        ConfigError: `session_id` is not a UUID.
        SessionStoreError: The conversation is missing or damaged, or the store failed.
    """
    return list(await _subagents_of(Project(session_store, directory), session_id))


async def get_subagent_messages_from_store(
    session_store: Annotated[SessionStore, Holds.OBJECT],
    session_id: str,
    agent_id: str,
    directory: Directory = None,
    limit: int | None = None,
    offset: int = 0,
) -> list[SessionMessage]:
    """Return the messages of one subagent of a stored conversation.

    Args:
        session_store: The store.
        session_id: The conversation's id.
        agent_id: The subagent's id, from `list_subagents_from_store`.
        directory: The `cwd` that the conversation ran in. The default is the current folder.
        limit: The most messages to return.
        offset: How many to skip first, from the oldest.

    Raises:
        ConfigError: `session_id` is not a UUID.
        SessionStoreError: The conversation or the subagent is missing or damaged, or the store
            failed.
    """
    project = Project(session_store, directory)
    if not (start := (await _subagents_of(project, session_id)).get(agent_id)):
        raise SessionStoreError(f"conversation {session_id} has no subagent {agent_id!r}")
    key = {**project.key(session_id), "subpath": subagent_path(agent_id)}
    history = follow_parents(session_id, await project.call("load", key) or [])
    parents = start["tool_use_id"], start.get("parent_agent_id")
    return _messages_in(history, session_id, *parents)[offset:][:limit]


async def _subagents_of(project: "Project", session_id: str) -> dict[str, Entry]:
    """Return the entry that records each subagent's start, by the subagent's id."""
    history = await project.history(session_id)
    return {entry["agent_id"]: entry for entry in history if entry["type"] == "subagent"}


def _messages_in(entries: list[Entry], session_id: str, *parents: Any) -> list[SessionMessage]:
    """Convert prompts, replies and results. `parents` are `SessionMessage`'s last two fields."""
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
    """Delete a stored conversation, with its saved results and its subagents.

    It is not an error if the conversation does not exist. A prompt that is running in it ends with
    `store_error`, as does any later prompt of a client that has it open. The id can be used for a
    new conversation.

    Args:
        session_store: The store, which must have `delete`.
        session_id: The conversation's id.
        directory: The `cwd` that the conversation ran in. The default is the current folder.

    Raises:
        ConfigError: `session_id` is not a UUID.
        SessionStoreError: The store failed, or cannot delete.
    """
    project = Project(session_store, directory)
    check_id(session_id)
    stored, key = await project.load(session_id, abridged=True), project.key(session_id)
    if not project.belongs_elsewhere(stored):
        # Have the store check the folder again as it deletes, since a conversation of another
        # folder may take this id meanwhile.
        if project.is_transactional:
            key["cwd"] = owner_of(stored) or project.directory
        await project.call("delete", key)


def _forked_at(history: list[Entry]) -> Entry | None:
    """Return the compaction that a fork starts from, if its source had been compacted."""
    # The opening comes first, and the paths of saved results may follow it.
    first = next((entry for entry in history[1:] if entry["type"] != "saved"), None)
    return first if first and first["type"] == "compaction" else None


def _with_kept_entries(history: list[Entry]) -> list[Entry]:
    """Return `history`, preceded by the entries that a fork has only inside its first compaction.

    A compaction holds copies of the recent entries that it kept. A fork lacks their originals.
    """
    compaction = _forked_at(history)
    return [*compaction["kept"], *history] if compaction else history


def _describe(id: str, stored: list[Any], mtime: int = 0) -> SDKSessionInfo:
    """Summarize stored entries. Without the store's `mtime`, the last entry gives the time."""
    try:
        history = follow_parents(id, stored)
    # A damaged conversation is still listed, so that it can be deleted.
    except SessionStoreError as error:
        return SDKSessionInfo(id, f"({error})", mtime)
    if not history:
        return SDKSessionInfo(id, "", mtime)
    prompts = [entry["content"] for entry in history if entry["type"] == "prompt"]
    blocks = prompts[0] if prompts else []
    prompt = "\n".join(str(block.get("text")) for block in blocks if block["type"] == "text")
    if compaction := _forked_at(history):  # It keeps the source's first prompt as `task`.
        prompt = str(compaction.get("task") or prompt)
    return SDKSessionInfo(
        id,
        " ".join(prompt.split())[:_MAX_SUMMARY],
        mtime or _time_of(history[-1]),
        first_prompt=prompt,
        cwd=history[0]["cwd"],
        created_at=_time_of(history[0]),
        deferred_tool_use=deferred_tool_use(waiting_call(history)),
    )


def _time_of(entry: Entry) -> int:
    return round(datetime.datetime.fromisoformat(entry["timestamp"]).timestamp() * 1000)
