"""The options, messages, errors and type names that Trio, `aio` and `sync` programs all share.

The type names are those that programs import from `claude_agent_sdk`, for the features that this
package has. Where one is an alias of `dict[str, Any]`, a type checker does not know its keys.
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
"""An item of `betas`: the name of a beta feature of Anthropic's API."""

SettingSource: TypeAlias = Literal["user", "project", "local"]
"""An item of `setting_sources`: a kind of config file to read."""


class SessionListSubkeysKey(TypedDict):
    """The key that a store's `list_subkeys` is given.

    Attributes:
        project_key: Stands for the folder in which the conversation was held.
        session_id: The conversation's id.
    """

    project_key: str
    session_id: str


class SystemPromptPreset(TypedDict):
    """A `system_prompt` as `claude_agent_sdk` programs write it. Only `append` is used.

    Attributes:
        type: Always `"preset"`.
        preset: Always `"claude_code"`. This package does not have that prompt.
        append: The text that becomes the system prompt.
        exclude_dynamic_sections: Has no effect.
    """

    type: Literal["preset"]
    preset: Literal["claude_code"]
    append: NotRequired[str]
    exclude_dynamic_sections: NotRequired[bool]


class RateLimitInfo:
    """The limits of a Claude subscription. This package never uses one, so the class is empty."""


class RateLimitEvent:
    """A message that is never yielded, for `claude_agent_sdk` programs that test for it.

    Attributes:
        rate_limit_info: Declared only so that such programs pass a type check.
    """

    rate_limit_info: RateLimitInfo


class SdkPluginConfig(TypedDict):
    """An item of `plugins`.

    Attributes:
        type: Always `"local"`.
        path: The plugin's folder.
    """

    type: Literal["local"]
    path: str


class McpStdioServerConfig(TypedDict):
    """An entry of `mcp_servers` for a local program. docs/configuration.md has more keys.

    Attributes:
        command: The program to run.
        type: `"stdio"`, which may be left out.
        args: The program's arguments.
        env: Environment variables to set for it.
    """

    command: str
    type: NotRequired[Literal["stdio"]]
    args: NotRequired[list[str]]
    env: NotRequired[dict[str, str]]


class _Remote(TypedDict):
    """The keys that the entries of all remote servers have."""

    url: str
    headers: NotRequired[dict[str, str]]


class McpHttpServerConfig(_Remote):
    """An entry of `mcp_servers` for Streamable HTTP. docs/configuration.md has more keys.

    Attributes:
        type: Always `"http"`.
        url: The server's endpoint.
        headers: Headers to send with each request.
    """

    type: Literal["http"]


class McpSSEServerConfig(_Remote):
    """An entry of `mcp_servers` for the older SSE transport. docs/configuration.md has more keys.

    Attributes:
        type: Always `"sse"`.
        url: The server's endpoint.
        headers: Headers to send with each request.
    """

    type: Literal["sse"]


McpSdkServerConfig: TypeAlias = dict[str, Any]
"""An entry of `mcp_servers` for an in-process server, as `create_sdk_mcp_server` returns."""

McpServerConfig: TypeAlias = (
    McpStdioServerConfig | McpHttpServerConfig | McpSSEServerConfig | McpSdkServerConfig
)
"""Any entry of `mcp_servers` that is written as a dict."""


McpStatusResponse: TypeAlias = dict[str, Any]
"""What `AgentClient.get_mcp_status` returns."""

McpServerStatus: TypeAlias = dict[str, Any]
"""One item of the `mcpServers` list in an `McpStatusResponse`."""

McpToolAnnotations: TypeAlias = dict[str, Any]
"""The hints of one tool in an `McpServerStatus`."""

ContextUsageResponse: TypeAlias = dict[str, Any]
"""What `AgentClient.get_context_usage` returns."""

SystemInitData: TypeAlias = dict[str, Any]
"""The `data` of the `SystemMessage` whose subtype is `init`."""


SyncHookJSONOutput: TypeAlias = dict[str, Any]
"""What a hook returns. docs/rules.md has the keys."""

PermissionRequestHookSpecificOutput: TypeAlias = dict[str, Any]
"""The `hookSpecificOutput` that a `PermissionRequest` hook returns."""

PostToolUseFailureHookSpecificOutput: TypeAlias = dict[str, Any]
"""The `hookSpecificOutput` that a `PostToolUseFailure` hook returns."""

PostToolUseHookSpecificOutput: TypeAlias = dict[str, Any]
"""The `hookSpecificOutput` that a `PostToolUse` hook returns."""

PreToolUseHookSpecificOutput: TypeAlias = dict[str, Any]
"""The `hookSpecificOutput` that a `PreToolUse` hook returns."""

StopHookSpecificOutput: TypeAlias = dict[str, Any]
"""The `hookSpecificOutput` that a `Stop` hook returns."""

UserPromptSubmitHookSpecificOutput: TypeAlias = dict[str, Any]
"""The `hookSpecificOutput` that a `UserPromptSubmit` hook returns."""


NotificationHookInput: TypeAlias = dict[str, Any]
"""The input of a `Notification` hook. Such a hook is accepted, but is never called."""


class _Thinking(TypedDict):
    """The key that the `thinking` options share."""

    display: NotRequired[Literal["summarized", "omitted"]]


class ThinkingConfigAdaptive(_Thinking):
    """A `thinking` option that lets the model decide how much to think.

    Attributes:
        type: Always `"adaptive"`.
        display: Whether the model's thinking comes back `summarized`, or is `omitted`.
    """

    type: Literal["adaptive"]


class ThinkingConfigEnabled(_Thinking):
    """A `thinking` option that gives the model a fixed budget.

    Attributes:
        type: Always `"enabled"`.
        budget_tokens: The most tokens that the model may spend on thinking in one reply.
        display: Whether the model's thinking comes back `summarized`, or is `omitted`.
    """

    type: Literal["enabled"]
    budget_tokens: int


class ThinkingConfigDisabled(TypedDict):
    """A `thinking` option that turns thinking off.

    Attributes:
        type: Always `"disabled"`.
    """

    type: Literal["disabled"]


ThinkingConfig: TypeAlias = ThinkingConfigAdaptive | ThinkingConfigEnabled | ThinkingConfigDisabled
"""Any value of the `thinking` option."""


# Without `__all__`, a type checker exports the same names: those defined here or imported `as`.
if not typing.TYPE_CHECKING:
    __all__ = [name for name in dir() if name[0].isupper() and name not in typing.__all__]
