"""The agent's public names. A program that uses only `Host` never loads them."""

from .approval import (
    PermissionResult,
    PermissionResultAllow,
    PermissionResultDeny,
    ToolPermissionContext,
)
from .client import AgentClient
from .messages import (
    AssistantMessage,
    Message,
    ResultMessage,
    StreamEvent,
    SystemMessage,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    UserMessage,
)
from .options import AgentOptions
from .query import query
from .stores.sessions import (
    SDKSessionInfo,
    SessionMessage,
    SessionStore,
    delete_session_via_store,
    get_session_messages_from_store,
    list_sessions_from_store,
)
from .stores.sqlite import SqliteSessionStore

# For programs that were written for claude_agent_sdk.
ClaudeAgentOptions = AgentOptions
ClaudeSDKClient = AgentClient

__all__ = [
    "AgentClient",
    "AgentOptions",
    "AssistantMessage",
    "ClaudeAgentOptions",
    "ClaudeSDKClient",
    "Message",
    "PermissionResult",
    "PermissionResultAllow",
    "PermissionResultDeny",
    "ResultMessage",
    "SDKSessionInfo",
    "SessionMessage",
    "SessionStore",
    "SqliteSessionStore",
    "StreamEvent",
    "SystemMessage",
    "TextBlock",
    "ThinkingBlock",
    "ToolPermissionContext",
    "ToolResultBlock",
    "ToolUseBlock",
    "UserMessage",
    "delete_session_via_store",
    "get_session_messages_from_store",
    "list_sessions_from_store",
    "query",
]
