"""The values, options, errors and type names, which are the same on Trio, on asyncio and in `sync`.

The type names are those that programs import from `claude_agent_sdk` for the features that this
package has. docs/api.md lists them.
"""

import typing
from typing import Any, Literal, NotRequired, TypeAlias, TypedDict

from ._agent.api import AgentDefinition as AgentDefinition
from ._agent.api import AgentOptions as AgentOptions
from ._agent.api import AssistantMessage as AssistantMessage
from ._agent.api import ClaudeAgentOptions as ClaudeAgentOptions
from ._agent.api import DeferredToolUse as DeferredToolUse
from ._agent.api import Message as Message
from ._agent.api import PermissionResult as PermissionResult
from ._agent.api import PermissionResultAllow as PermissionResultAllow
from ._agent.api import PermissionResultDefer as PermissionResultDefer
from ._agent.api import PermissionResultDeny as PermissionResultDeny
from ._agent.api import ResultMessage as ResultMessage
from ._agent.api import ServerToolResultBlock as ServerToolResultBlock
from ._agent.api import ServerToolUseBlock as ServerToolUseBlock
from ._agent.api import StreamEvent as StreamEvent
from ._agent.api import SystemMessage as SystemMessage
from ._agent.api import TaskNotificationMessage as TaskNotificationMessage
from ._agent.api import TaskProgressMessage as TaskProgressMessage
from ._agent.api import TaskStartedMessage as TaskStartedMessage
from ._agent.api import TaskUpdatedMessage as TaskUpdatedMessage
from ._agent.api import TextBlock as TextBlock
from ._agent.api import ThinkingBlock as ThinkingBlock
from ._agent.api import ToolPermissionContext as ToolPermissionContext
from ._agent.api import ToolResultBlock as ToolResultBlock
from ._agent.api import ToolUseBlock as ToolUseBlock
from ._agent.api import UserMessage as UserMessage
from ._agent.approval import CanUseTool as CanUseTool
from ._agent.approval import PermissionRuleValue as PermissionRuleValue
from ._agent.approval import PermissionUpdate as PermissionUpdate
from ._agent.cost import ModelUsage as ModelUsage
from ._agent.definitions import EffortLevel as EffortLevel
from ._agent.messages import ContentBlock as ContentBlock
from ._agent.messages import TaskUsage as TaskUsage
from ._agent.stores.protocol import SessionKey as SessionKey
from ._agent.stores.protocol import SessionStore as SessionStore
from ._agent.stores.protocol import SessionStoreEntry as SessionStoreEntry
from ._agent.stores.protocol import SessionStoreListEntry as SessionStoreListEntry
from ._agent.stores.sessions import SDKSessionInfo as SDKSessionInfo
from ._agent.stores.sessions import SessionMessage as SessionMessage
from ._api import AuthError as AuthError
from ._api import CallError as CallError
from ._api import CallTimeoutError as CallTimeoutError
from ._api import ClaudeSDKError as ClaudeSDKError
from ._api import CLIConnectionError as CLIConnectionError
from ._api import CLIJSONDecodeError as CLIJSONDecodeError
from ._api import CLINotFoundError as CLINotFoundError
from ._api import ClosedError as ClosedError
from ._api import CodeLimits as CodeLimits
from ._api import ConfigError as ConfigError
from ._api import Failure as Failure
from ._api import GatewayUser as GatewayUser
from ._api import HostError as HostError
from ._api import HostOptions as HostOptions
from ._api import LockChange as LockChange
from ._api import ModelError as ModelError
from ._api import ProcessError as ProcessError
from ._api import ProjectServer as ProjectServer
from ._api import Ranker as Ranker
from ._api import RemoteServer as RemoteServer
from ._api import ResultError as ResultError
from ._api import ServerStatus as ServerStatus
from ._api import SessionStoreError as SessionStoreError
from ._api import Skill as Skill
from ._api import Startup as Startup
from ._api import StartupWait as StartupWait
from ._api import StdioServer as StdioServer
from ._api import ToolInfo as ToolInfo
from ._api import UnknownNameError as UnknownNameError
from ._api import UsersFile as UsersFile
from ._hooks import BaseHookInput as BaseHookInput
from ._hooks import HookCallback as HookCallback
from ._hooks import HookContext as HookContext
from ._hooks import HookEvent as HookEvent
from ._hooks import HookInput as HookInput
from ._hooks import HookJSONOutput as HookJSONOutput
from ._hooks import HookMatcher as HookMatcher
from ._hooks import PermissionRequestHookInput as PermissionRequestHookInput
from ._hooks import PostToolUseFailureHookInput as PostToolUseFailureHookInput
from ._hooks import PostToolUseHookInput as PostToolUseHookInput
from ._hooks import PreCompactHookInput as PreCompactHookInput
from ._hooks import PreToolUseHookInput as PreToolUseHookInput
from ._hooks import StopHookInput as StopHookInput
from ._hooks import SubagentStartHookInput as SubagentStartHookInput
from ._hooks import SubagentStopHookInput as SubagentStopHookInput
from ._hooks import UserPromptSubmitHookInput as UserPromptSubmitHookInput
from ._policy.permissions import PermissionMode as PermissionMode

SdkBeta: TypeAlias = str
SettingSource: TypeAlias = Literal["user", "project", "local"]


class SessionListSubkeysKey(TypedDict):
    project_key: str
    session_id: str


class SystemPromptPreset(TypedDict):
    """As a `system_prompt`, this stands for the text in `append`."""

    type: Literal["preset"]
    preset: Literal["claude_code"]
    append: NotRequired[str]
    exclude_dynamic_sections: NotRequired[bool]


class RateLimitInfo:
    """The limits of a Claude subscription, which is never used here."""


class RateLimitEvent:
    """A message that is never yielded, for programs that test for it."""

    rate_limit_info: RateLimitInfo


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

# What a hook returns. docs/rules.md has the keys.

SyncHookJSONOutput: TypeAlias = dict[str, Any]
PermissionRequestHookSpecificOutput: TypeAlias = dict[str, Any]
PostToolUseFailureHookSpecificOutput: TypeAlias = dict[str, Any]
PostToolUseHookSpecificOutput: TypeAlias = dict[str, Any]
PreToolUseHookSpecificOutput: TypeAlias = dict[str, Any]
StopHookSpecificOutput: TypeAlias = dict[str, Any]
UserPromptSubmitHookSpecificOutput: TypeAlias = dict[str, Any]

# The input of a hook that is accepted, and never called.

NotificationHookInput: TypeAlias = dict[str, Any]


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

if not typing.TYPE_CHECKING:  # Type checkers see the same names: those defined, or imported `as`.
    __all__ = [name for name in dir() if name[0].isupper() and name not in typing.__all__]
