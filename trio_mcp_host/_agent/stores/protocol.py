"""This module defines what a session store must do.

The required part is the protocol of `claude_agent_sdk`, so a store that was written for that
package works here. Three optional attributes let a store take on checks that otherwise cost extra
loads, or leave short windows for races.
"""

from typing import Any, NotRequired, Protocol, TypeAlias, TypedDict

STORE_VARIABLE = "TRIO_MCP_HOST_STORE"  # Names a SQLite file, for options that have no store.

SessionStoreEntry: TypeAlias = dict[str, Any]
"""One stored JSON object. A store should give it back unchanged, in any order of keys."""


class SessionKey(TypedDict):
    """Names a list of entries in a store: a conversation, or something stored beside it.

    A store gets the last four keys only if it has asked for them (see `SessionStore`). It must act
    on the last three in the same transaction as the write.

    Attributes:
        project_key: A name made from the folder that the conversation belongs to.
        session_id: The conversation's id, which is a UUID.
        subpath: Names a list beside the conversation: `outputs/...` for a large result,
            `subagents/...` for a subagent's entries, or `claims`.
        abridged: In a `load`, for a store that `abridges`. If true, leave out the entries between
            the first one and the last whose `type` is `compaction`. To save memory, the store may
            also give an entry the `content` that is listed for it under `replace` in the last
            `revision` whose `reason` is `images`.
        deletions: In a conversation's first `append`, for a store that `is_transactional`. Raise
            unless `count_deletions` still returns this number.
        fork_of: In a fork's `append`, for such a store. It is the source's `session_id` and the
            `uuid` of its first entry. Raise unless the source still has that entry. Then copy, in
            order, each `subpath` of the source that starts with `outputs/` or `subagents/`.
        cwd: In a `delete`, for such a store. Do nothing if the first entry has another `cwd`.
    """

    project_key: str
    session_id: str
    subpath: NotRequired[str]
    abridged: NotRequired[bool]
    deletions: NotRequired[int]
    fork_of: NotRequired[tuple[str, str]]
    cwd: NotRequired[str]


class SessionStoreListEntry(TypedDict):
    """One conversation in the result of a store's `list_sessions`.

    Attributes:
        session_id: The conversation's id.
        mtime: When it was last written, in milliseconds since 1970.
    """

    session_id: str
    mtime: int


class SessionStore(Protocol):
    """Where conversations are stored: an object that keeps lists of JSON objects under keys.

    Only `append` and `load` are required. A store may also have these async methods:

    - `list_sessions(project_key)` returns a `SessionStoreListEntry` for each conversation. Listing
      and `continue_conversation` need it.
    - `delete(key)` deletes a list. Without a `subpath`, it deletes every list of the conversation.
    - `list_subkeys(key)` returns each `subpath` of a conversation.
    - `count_deletions(key)` returns how many times `delete` has been called for the whole
      conversation, whether or not the conversation existed.

    A store can set three attributes to `True`, each of which is a promise:

    `checks_parent` promises that `append` raises if a new entry has a `parent` that is not the last
    `uuid` under its key. In the same transaction, it refuses an entry under a `subpath` whose
    `owner` is not the `uuid` of one of the conversation's entries, since the conversation has then
    been deleted. Without this, each writer appends a claim under the subpath `claims` and loads
    that short list before each tool call. It loads the whole conversation if another process has a
    claim too. A writer that finds its conversation deleted calls `delete` again, and what it has
    appended meanwhile stays if it is killed first.

    `abridges` promises that `load` follows `SessionKey.abridged`, and needs `list_subkeys`. Without
    this, a resume loads the whole history.

    `is_transactional` promises that the store follows `deletions`, `fork_of` and `cwd` in a
    `SessionKey`, and needs `count_deletions`. Without this, three races remain. A deletion goes
    unnoticed if it comes before a new conversation's claim is acknowledged. A kill in the middle of
    a fork leaves copied results that are not listed, until the fork's id is deleted. And a
    conversation's folder is checked just before `delete`, and not as part of it.
    """

    async def append(self, key: SessionKey, entries: list[SessionStoreEntry]) -> None:
        """Add entries to the end of a list, and return once they are durably stored.

        An append that is cancelled must not take effect after a later `delete`.

        Args:
            key: The list.
            entries: The entries. After a timeout, the same entries may be given again. The store
                may skip an entry whose `uuid` it already has, or keep both. Their text may contain
                NUL, which PostgreSQL's `jsonb` refuses.
        """

    async def load(self, key: SessionKey) -> list[SessionStoreEntry] | None:
        """Return a list's entries in order, or `None` if nothing has been appended to it.

        The result must include the entries of every `append` that has returned.

        Args:
            key: The list.
        """
