"""This module gathers `query` and its types, so that the package can load them on first use.

A program that uses only `Host` never imports it.
"""

from .approval import PermissionResult as PermissionResult
from .approval import PermissionResultAllow as PermissionResultAllow
from .approval import PermissionResultDefer as PermissionResultDefer
from .approval import PermissionResultDeny as PermissionResultDeny
from .approval import ToolPermissionContext as ToolPermissionContext
from .definitions import AgentDefinition as AgentDefinition
from .messages import AssistantMessage as AssistantMessage
from .messages import DeferredToolUse as DeferredToolUse
from .messages import Message as Message
from .messages import ResultMessage as ResultMessage
from .messages import ServerToolResultBlock as ServerToolResultBlock
from .messages import ServerToolUseBlock as ServerToolUseBlock
from .messages import StreamEvent as StreamEvent
from .messages import SystemMessage as SystemMessage
from .messages import TaskNotificationMessage as TaskNotificationMessage
from .messages import TaskProgressMessage as TaskProgressMessage
from .messages import TaskStartedMessage as TaskStartedMessage
from .messages import TaskUpdatedMessage as TaskUpdatedMessage
from .messages import TextBlock as TextBlock
from .messages import ThinkingBlock as ThinkingBlock
from .messages import ToolResultBlock as ToolResultBlock
from .messages import ToolUseBlock as ToolUseBlock
from .messages import UserMessage as UserMessage
from .options import AgentOptions as AgentOptions
from .query import query as query
from .stores.protocol import SessionStore as SessionStore

ClaudeAgentOptions = AgentOptions
"""Another name for `AgentOptions`, for programs that were written for `claude_agent_sdk`."""
