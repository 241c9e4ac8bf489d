"""Gathers the public names of `trio_mcp_host`. Those that are slow to import load on first use."""

import importlib
from typing import TYPE_CHECKING

from ._code.limits import CodeLimits
from ._config.options import HostOptions
from ._config.servers import ProjectServer, RemoteServer, StdioServer
from ._errors import (
    AuthError,
    CallError,
    CallTimeoutError,
    CLIJSONDecodeError,
    CLINotFoundError,
    ClosedError,
    ConfigError,
    HostError,
    ModelError,
    ResultError,
    SessionStoreError,
    UnknownNameError,
)
from ._facade.host import Host, open_host
from ._facade.login import login, logout
from ._failure import Failure
from ._hooks import HookMatcher
from ._host.startup import Startup, StartupWait
from ._host.status import ServerStatus
from ._policy.locked import LockChange
from ._protocol.skills import Skill
from ._tools.info import ToolInfo
from ._tools.search import Ranker

if TYPE_CHECKING:
    from ._agent.api import *  # noqa: F403
    from ._agent.client import AgentClient, ClaudeSDKClient
    from ._agent.stores.sessions import (
        SDKSessionInfo,
        SessionMessage,
        delete_session_via_store,
        get_session_info_from_store,
        get_session_messages_from_store,
        get_subagent_messages_from_store,
        list_sessions_from_store,
        list_subagents_from_store,
    )
    from ._agent.stores.sqlite import SqliteSessionStore
    from ._gateway.gateway import Gateway, open_gateway
    from ._gateway.user import GatewayUser
    from ._gateway.users.file import UsersFile
    from ._host.sdk_server import SdkMcpTool, ToolAnnotations, create_sdk_mcp_server, tool
    from ._tools.search._embeddings import EmbeddingRanker
else:
    _ELSEWHERE = {
        "._agent.client": ("AgentClient", "ClaudeSDKClient"),
        "._agent.stores.sessions": (
            "SDKSessionInfo",
            "SessionMessage",
            "delete_session_via_store",
            "get_session_info_from_store",
            "get_session_messages_from_store",
            "get_subagent_messages_from_store",
            "list_sessions_from_store",
            "list_subagents_from_store",
        ),
        "._agent.stores.sqlite": ("SqliteSessionStore",),
        "._gateway.gateway": ("Gateway", "open_gateway"),
        "._gateway.user": ("GatewayUser",),
        "._gateway.users.file": ("UsersFile",),
        "._host.sdk_server": ("SdkMcpTool", "ToolAnnotations", "create_sdk_mcp_server", "tool"),
        "._tools.search._embeddings": ("EmbeddingRanker",),
    }

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__package__!r} has no attribute {name!r}")
        module = next((key for key in _ELSEWHERE if name in _ELSEWHERE[key]), "._agent.api")
        return getattr(importlib.import_module(module, __package__), name)


ClaudeSDKError = HostError
"""Another name for `HostError`, for programs that were written for `claude_agent_sdk`."""

CLIConnectionError = ClosedError
"""Another name for `ClosedError`, for programs that were written for `claude_agent_sdk`."""

ProcessError = ResultError
"""Another name for `ResultError`, for programs that were written for `claude_agent_sdk`."""


# ruff: noqa: F405
__all__ = [
    "AgentClient",
    "AgentDefinition",
    "AgentOptions",
    "AssistantMessage",
    "AuthError",
    "CLIConnectionError",
    "CLIJSONDecodeError",
    "CLINotFoundError",
    "CallError",
    "CallTimeoutError",
    "ClaudeAgentOptions",
    "ClaudeSDKClient",
    "ClaudeSDKError",
    "ClosedError",
    "CodeLimits",
    "ConfigError",
    "DeferredToolUse",
    "EmbeddingRanker",
    "Failure",
    "Gateway",
    "GatewayUser",
    "HookMatcher",
    "Host",
    "HostError",
    "HostOptions",
    "LockChange",
    "Message",
    "ModelError",
    "PermissionResult",
    "PermissionResultAllow",
    "PermissionResultDefer",
    "PermissionResultDeny",
    "ProcessError",
    "ProjectServer",
    "Ranker",
    "RemoteServer",
    "ResultError",
    "ResultMessage",
    "SDKSessionInfo",
    "SdkMcpTool",
    "ServerStatus",
    "ServerToolResultBlock",
    "ServerToolUseBlock",
    "SessionMessage",
    "SessionStore",
    "SessionStoreError",
    "Skill",
    "SqliteSessionStore",
    "Startup",
    "StartupWait",
    "StdioServer",
    "StreamEvent",
    "SystemMessage",
    "TaskNotificationMessage",
    "TaskProgressMessage",
    "TaskStartedMessage",
    "TaskUpdatedMessage",
    "TextBlock",
    "ThinkingBlock",
    "ToolAnnotations",
    "ToolInfo",
    "ToolPermissionContext",
    "ToolResultBlock",
    "ToolUseBlock",
    "UnknownNameError",
    "UserMessage",
    "UsersFile",
    "create_sdk_mcp_server",
    "delete_session_via_store",
    "get_session_info_from_store",
    "get_session_messages_from_store",
    "get_subagent_messages_from_store",
    "list_sessions_from_store",
    "list_subagents_from_store",
    "login",
    "logout",
    "open_gateway",
    "open_host",
    "query",
    "tool",
]
