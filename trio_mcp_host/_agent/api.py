"""This module gathers the agent's public names, so that the package can load them on first use.

A program that uses only `Host` never imports it.
"""

from .approval import PermissionResult as PermissionResult
from .approval import PermissionResultAllow as PermissionResultAllow
from .approval import PermissionResultDefer as PermissionResultDefer
from .approval import PermissionResultDeny as PermissionResultDeny
from .approval import ToolPermissionContext as ToolPermissionContext
from .client import AgentClient as AgentClient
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
from .stores.sessions import SDKSessionInfo as SDKSessionInfo
from .stores.sessions import SessionMessage as SessionMessage
from .stores.sessions import delete_session_via_store as delete_session_via_store
from .stores.sessions import get_session_info_from_store as get_session_info_from_store
from .stores.sessions import get_session_messages_from_store as get_session_messages_from_store
from .stores.sessions import get_subagent_messages_from_store as get_subagent_messages_from_store
from .stores.sessions import list_sessions_from_store as list_sessions_from_store
from .stores.sessions import list_subagents_from_store as list_subagents_from_store
from .stores.sqlite import SqliteSessionStore as SqliteSessionStore

ClaudeAgentOptions = AgentOptions
"""Another name for `AgentOptions`, for programs that were written for `claude_agent_sdk`."""

ClaudeSDKClient = AgentClient
"""Another name for `AgentClient`, for programs that were written for `claude_agent_sdk`."""
