"""The values, options, errors and type names, which are the same on Trio, on asyncio and in `sync`.

The type names are those that programs import from `claude_agent_sdk` for the features that this
package has. docs/api.md lists them.
"""

from typing import Any, Literal, NotRequired, TypeAlias, TypedDict

from ._agent.api import (
    AgentOptions,
    AssistantMessage,
    ClaudeAgentOptions,
    Message,
    PermissionResult,
    PermissionResultAllow,
    PermissionResultDeny,
    ResultMessage,
    StreamEvent,
    SystemMessage,
    TextBlock,
    ThinkingBlock,
    ToolPermissionContext,
    ToolResultBlock,
    ToolUseBlock,
    UserMessage,
)
from ._agent.approval import CanUseTool
from ._agent.cost import ModelUsage
from ._agent.messages import ContentBlock
from ._agent.options import Effort
from ._agent.stores.sessions import (
    SDKSessionInfo,
    SessionKey,
    SessionMessage,
    SessionStore,
    SessionStoreEntry,
    SessionStoreListEntry,
)
from ._api import (
    AuthError,
    CallError,
    CallTimeoutError,
    ClaudeSDKError,
    CLIConnectionError,
    CLIJSONDecodeError,
    CLINotFoundError,
    ClosedError,
    ConfigError,
    Failure,
    HostError,
    HostOptions,
    ModelError,
    ProcessError,
    Ranker,
    RemoteServer,
    ResultError,
    ServerStatus,
    SessionStoreError,
    Skill,
    Startup,
    StartupWait,
    StdioServer,
    ToolInfo,
    UnknownNameError,
)
from ._hooks import (
    BaseHookInput,
    HookCallback,
    HookContext,
    HookEvent,
    HookInput,
    HookJSONOutput,
    HookMatcher,
    PermissionRequestHookInput,
    PostToolUseFailureHookInput,
    PostToolUseHookInput,
    PreCompactHookInput,
    PreToolUseHookInput,
    StopHookInput,
    UserPromptSubmitHookInput,
)
from ._policy.permissions import PermissionMode

EffortLevel: TypeAlias = Effort
SdkBeta: TypeAlias = str
SettingSource: TypeAlias = Literal["user", "project", "local"]


class SessionListSubkeysKey(TypedDict):
    project_key: str
    session_id: str


class SdkPluginConfig(TypedDict):
    type: Literal["local"]
    path: str


# Entries of `mcp_servers`. These have the commonest keys; docs/configuration.md has them all.


class McpStdioServerConfig(TypedDict):
    command: str
    type: NotRequired[Literal["stdio"]]
    args: NotRequired[list[str]]
    env: NotRequired[dict[str, str]]


class _Remote(TypedDict):
    url: str
    headers: NotRequired[dict[str, str]]


class McpHttpServerConfig(_Remote):
    type: Literal["http"]


class McpSSEServerConfig(_Remote):
    type: Literal["sse"]


McpSdkServerConfig: TypeAlias = dict[str, Any]  # What `create_sdk_mcp_server` returns.
McpServerConfig: TypeAlias = (
    McpStdioServerConfig | McpHttpServerConfig | McpSSEServerConfig | McpSdkServerConfig
)

# What `get_mcp_status` and `get_context_usage` return, and the `data` of `init`: JSON objects.

McpStatusResponse: TypeAlias = dict[str, Any]
McpServerStatus: TypeAlias = dict[str, Any]
McpToolAnnotations: TypeAlias = dict[str, Any]
ContextUsageResponse: TypeAlias = dict[str, Any]
SystemInitData: TypeAlias = dict[str, Any]

# What a hook returns. docs/hooks.md has the keys.

SyncHookJSONOutput: TypeAlias = dict[str, Any]
PermissionRequestHookSpecificOutput: TypeAlias = dict[str, Any]
PostToolUseFailureHookSpecificOutput: TypeAlias = dict[str, Any]
PostToolUseHookSpecificOutput: TypeAlias = dict[str, Any]
PreToolUseHookSpecificOutput: TypeAlias = dict[str, Any]
StopHookSpecificOutput: TypeAlias = dict[str, Any]
UserPromptSubmitHookSpecificOutput: TypeAlias = dict[str, Any]

# The inputs of hooks that are accepted, and never called.

NotificationHookInput: TypeAlias = dict[str, Any]
SubagentStartHookInput: TypeAlias = dict[str, Any]
SubagentStopHookInput: TypeAlias = dict[str, Any]


class _Thinking(TypedDict):
    display: NotRequired[Literal["summarized", "omitted"]]


class ThinkingConfigAdaptive(_Thinking):
    type: Literal["adaptive"]


class ThinkingConfigEnabled(_Thinking):
    type: Literal["enabled"]
    budget_tokens: int


class ThinkingConfigDisabled(TypedDict):
    type: Literal["disabled"]


ThinkingConfig: TypeAlias = ThinkingConfigAdaptive | ThinkingConfigEnabled | ThinkingConfigDisabled

__all__ = [
    "AgentOptions",
    "AssistantMessage",
    "AuthError",
    "BaseHookInput",
    "CLIConnectionError",
    "CLIJSONDecodeError",
    "CLINotFoundError",
    "CallError",
    "CallTimeoutError",
    "CanUseTool",
    "ClaudeAgentOptions",
    "ClaudeSDKError",
    "ClosedError",
    "ConfigError",
    "ContentBlock",
    "ContextUsageResponse",
    "EffortLevel",
    "Failure",
    "HookCallback",
    "HookContext",
    "HookEvent",
    "HookInput",
    "HookJSONOutput",
    "HookMatcher",
    "HostError",
    "HostOptions",
    "McpHttpServerConfig",
    "McpSSEServerConfig",
    "McpSdkServerConfig",
    "McpServerConfig",
    "McpServerStatus",
    "McpStatusResponse",
    "McpStdioServerConfig",
    "McpToolAnnotations",
    "Message",
    "ModelError",
    "ModelUsage",
    "NotificationHookInput",
    "PermissionMode",
    "PermissionRequestHookInput",
    "PermissionRequestHookSpecificOutput",
    "PermissionResult",
    "PermissionResultAllow",
    "PermissionResultDeny",
    "PostToolUseFailureHookInput",
    "PostToolUseFailureHookSpecificOutput",
    "PostToolUseHookInput",
    "PostToolUseHookSpecificOutput",
    "PreCompactHookInput",
    "PreToolUseHookInput",
    "PreToolUseHookSpecificOutput",
    "ProcessError",
    "Ranker",
    "RemoteServer",
    "ResultError",
    "ResultMessage",
    "SDKSessionInfo",
    "SdkBeta",
    "SdkPluginConfig",
    "ServerStatus",
    "SessionKey",
    "SessionListSubkeysKey",
    "SessionMessage",
    "SessionStore",
    "SessionStoreEntry",
    "SessionStoreError",
    "SessionStoreListEntry",
    "SettingSource",
    "Skill",
    "Startup",
    "StartupWait",
    "StdioServer",
    "StopHookInput",
    "StopHookSpecificOutput",
    "StreamEvent",
    "SubagentStartHookInput",
    "SubagentStopHookInput",
    "SyncHookJSONOutput",
    "SystemInitData",
    "SystemMessage",
    "TextBlock",
    "ThinkingBlock",
    "ThinkingConfig",
    "ThinkingConfigAdaptive",
    "ThinkingConfigDisabled",
    "ThinkingConfigEnabled",
    "ToolInfo",
    "ToolPermissionContext",
    "ToolResultBlock",
    "ToolUseBlock",
    "UnknownNameError",
    "UserMessage",
    "UserPromptSubmitHookInput",
    "UserPromptSubmitHookSpecificOutput",
]
