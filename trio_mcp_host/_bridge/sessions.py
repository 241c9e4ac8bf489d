"""The session functions of `claude_agent_sdk` that take no store.

They work on the SQLite store whose path is in `TRIO_MCP_HOST_STORE`. They block, in `aio` too,
because they do so in `claude_agent_sdk`.
"""

import os
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from .._agent.stores import sessions
from .._agent.stores.project import Directory, Project
from .._agent.stores.protocol import STORE_VARIABLE
from .._agent.stores.sessions import SDKSessionInfo, SessionMessage
from .._agent.stores.sqlite import SqliteSessionStore
from .._errors import ConfigError
from .crossing import BlockingCrossing, block

T = TypeVar("T")


def list_sessions(
    directory: Directory = None,
    limit: int | None = None,
    offset: int = 0,
    include_worktrees: bool = True,
) -> list[SDKSessionInfo]:
    """List the conversations in the store at `TRIO_MCP_HOST_STORE`, newest first. This blocks.

    Args:
        directory: The folder whose conversations to list. By default, the current one.
        limit: The most conversations to return.
        offset: How many conversations to skip.
        include_worktrees: Accepted for `claude_agent_sdk` programs. It has no effect.

    Raises:
        ConfigError: `TRIO_MCP_HOST_STORE` is not set.
        SessionStoreError: The store cannot be read.
    """
    return _on_store(sessions.list_sessions_from_store, directory, limit, offset)


def get_session_info(session_id: str, directory: Directory = None) -> SDKSessionInfo | None:
    """Describe a conversation in the store at `TRIO_MCP_HOST_STORE`. This blocks.

    Args:
        session_id: The conversation's id.
        directory: The folder in which the conversation was held. By default, the current one.

    Returns:
        The conversation as `list_sessions` would give it, or None if there is no such conversation.

    Raises:
        ConfigError: `TRIO_MCP_HOST_STORE` is not set.
        SessionStoreError: The store cannot be read.
    """
    return _on_store(sessions.get_session_info_from_store, session_id, directory)


def get_session_messages(
    session_id: str, directory: Directory = None, limit: int | None = None, offset: int = 0
) -> list[SessionMessage]:
    """Read a conversation's whole history from the store at `TRIO_MCP_HOST_STORE`. This blocks.

    Args:
        session_id: The conversation's id. If there is no such conversation, the list is empty.
        directory: The folder in which the conversation was held. By default, the current one.
        limit: The most messages to return.
        offset: How many messages to skip.

    Raises:
        ConfigError: `TRIO_MCP_HOST_STORE` is not set.
        SessionStoreError: The store cannot be read.
    """
    return _if_stored(
        sessions.get_session_messages_from_store, directory, session_id, limit=limit, offset=offset
    )


def list_subagents(session_id: str, directory: Directory = None) -> list[str]:
    """List the ids of a conversation's subagents, from `TRIO_MCP_HOST_STORE`. This blocks.

    Args:
        session_id: The conversation's id. If there is no such conversation, the list is empty.
        directory: The folder in which the conversation was held. By default, the current one.

    Raises:
        ConfigError: `TRIO_MCP_HOST_STORE` is not set.
        SessionStoreError: The store cannot be read.
    """
    return _if_stored(sessions.list_subagents_from_store, directory, session_id)


def get_subagent_messages(
    session_id: str,
    agent_id: str,
    directory: Directory = None,
    limit: int | None = None,
    offset: int = 0,
) -> list[SessionMessage]:
    """Read a subagent's whole history from the store at `TRIO_MCP_HOST_STORE`. This blocks.

    Args:
        session_id: The conversation's id.
        agent_id: An id from `list_subagents`. If there is no such subagent, the list is empty.
        directory: The folder in which the conversation was held. By default, the current one.
        limit: The most messages to return.
        offset: How many messages to skip.

    Raises:
        ConfigError: `TRIO_MCP_HOST_STORE` is not set.
        SessionStoreError: The store cannot be read.
    """
    if agent_id not in list_subagents(session_id, directory):
        return []
    read = sessions.get_subagent_messages_from_store
    return _on_store(read, session_id, agent_id, directory, limit, offset)


def delete_session(session_id: str, directory: Directory = None) -> None:
    """Delete a conversation and its saved results from `TRIO_MCP_HOST_STORE`. This blocks.

    Args:
        session_id: The conversation's id. It is no error if there is no such conversation.
        directory: The folder in which the conversation was held. By default, the current one.

    Raises:
        ConfigError: `TRIO_MCP_HOST_STORE` is not set.
        SessionStoreError: The store cannot be written.
    """
    _on_store(sessions.delete_session_via_store, session_id, directory)


def _if_stored(
    read: Callable[..., Awaitable[list[T]]], directory: Directory, session_id: str, **page: Any
) -> list[T]:
    """Call `read`, or return an empty list if `directory` has no such conversation."""

    async def read_if_stored(store: SqliteSessionStore) -> list[T]:
        project = Project(store, directory)
        stored = await project.load(session_id, abridged=True)
        if not stored or project.belongs_elsewhere(stored):
            return []
        return await read(store, session_id, directory, **page)

    return _on_store(read_if_stored)


def _on_store(function: Callable[..., Awaitable[T]], *arguments: object) -> T:
    if not os.environ.get(STORE_VARIABLE):
        raise ConfigError(
            f"no conversation is stored without a store: set {STORE_VARIABLE} to a file's path, "
            "or pass your own store to a function such as list_sessions_from_store"
        )
    store = SqliteSessionStore()
    return block(BlockingCrossing().run(lambda: function(store, *arguments)))
