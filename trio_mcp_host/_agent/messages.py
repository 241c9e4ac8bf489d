"""This module defines the messages that a query yields, and the blocks within them.

The names, the fields and their order are those of `claude_agent_sdk`, so that its programs run.
"""

from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypeAlias, TypedDict

import attrs

from .._records import also_dataclass


@also_dataclass
@attrs.frozen(slots=False)
class TextBlock:
    """A passage of text.

    Attributes:
        text: The text.
    """

    text: str


@also_dataclass
@attrs.frozen(slots=False)
class ThinkingBlock:
    """The model's reasoning before it answers.

    Attributes:
        thinking: The reasoning, as far as the API shows it. It may be empty.
        signature: An opaque value with which the API recognizes the block later.
    """

    thinking: str
    signature: str


@also_dataclass
@attrs.frozen(slots=False)
class ToolUseBlock:
    """A call that the model asks for. It has not been permitted or run yet.

    Attributes:
        id: The call's id, which its result has as `tool_use_id`.
        name: The tool's name, such as `mcp__db__query`.
        input: The arguments, or an empty dict if they were cut off or malformed.
    """

    id: str
    name: str
    input: dict[str, Any]


@also_dataclass
@attrs.frozen(slots=False)
class ToolResultBlock:
    """The result of a call, as the model gets it.

    Attributes:
        tool_use_id: The `id` of the call's `ToolUseBlock`.
        content: Messages API blocks, such as text and images. For an error that has only text, it
            is a string.
        is_error: `True` if the call failed or was denied, and otherwise `None`.
    """

    tool_use_id: str
    content: str | list[dict[str, Any]] | None = None
    is_error: bool | None = None


@also_dataclass
@attrs.frozen(slots=False)
class ServerToolUseBlock:
    """What the model's provider ran for a call of `WebSearch` or `WebFetch`.

    This block and its `ServerToolResultBlock` come in an `AssistantMessage` of their own, before
    the call's result. That message's `parent_tool_use_id` is the call's id. The blocks have the
    Messages API's shapes on every API. They are not stored, and they are withheld if a hook
    rewrites the result.

    Attributes:
        id: The provider's id for the search or the fetch.
        name: `web_search` or `web_fetch`.
        input: The query or the URL that the provider used.
    """

    id: str
    name: str
    input: dict[str, Any]


@also_dataclass
@attrs.frozen(slots=False)
class ServerToolResultBlock:
    """The provider's own result for a `ServerToolUseBlock`.

    Attributes:
        tool_use_id: The `id` of that block.
        content: The result, whose kind is `content["type"]`. A search's list of results is
            `content["content"]`.
    """

    tool_use_id: str
    content: dict[str, Any]


ContentBlock: TypeAlias = (
    TextBlock
    | ThinkingBlock
    | ToolUseBlock
    | ToolResultBlock
    | ServerToolUseBlock
    | ServerToolResultBlock
)
"""Any block in the `content` of an `AssistantMessage` or a `UserMessage`."""


@also_dataclass
@attrs.frozen(slots=False)
class SystemMessage:
    """A message from the host, and not from the model or a tool.

    Attributes:
        subtype: `init` starts each prompt. `informational` is a hook's message for the user.
            `steering` says that a message has joined the running prompt, and `compact_boundary`
            that the conversation has been summarized. The subtypes that start with `task_` have
            subclasses.
        data: The details. For `init` they are `tools`, `mcp_servers`, `skills`, `agents`, `model`,
            `cwd`, `permissionMode` and `session_id`. `informational` has its text as `content`.
            `steering` has the message's `content`, and whether a hook `blocked` it.
    """

    subtype: str
    data: dict[str, Any]


class TaskUsage(TypedDict):
    """What a subagent has used so far.

    Attributes:
        total_tokens: The tokens of its requests and replies.
        tool_uses: The number of calls that its model has asked for.
        duration_ms: The time since it started, in milliseconds.
    """

    total_tokens: int
    tool_uses: int
    duration_ms: int


@also_dataclass
@attrs.frozen(slots=False)
class TaskStartedMessage(SystemMessage):
    """A subagent has started. `data` also has its `subagent_type`, `prompt` and `spawn_depth`.

    Attributes:
        task_id: The subagent's id, which `stop_task` takes and hooks see as `agent_id`.
        description: The task in a few words of the model's, or else the subagent's type.
        uuid: This message's id.
        session_id: The conversation's id.
        tool_use_id: The id of the `Agent` call. The subagent's own messages have it as their
            `parent_tool_use_id`.
        task_type: Always `local_agent`.
    """

    task_id: str
    description: str
    uuid: str
    session_id: str
    tool_use_id: str | None = None
    task_type: str | None = None


@also_dataclass
@attrs.frozen(slots=False)
class TaskProgressMessage(SystemMessage):
    """A subagent's model has asked for calls. The reply that has them follows.

    Attributes:
        task_id, description, tool_use_id: As in the subagent's `TaskStartedMessage`.
        usage: What the subagent has used so far.
        uuid: This message's id.
        session_id: The conversation's id.
        last_tool_name: The tool of the reply's last call.
    """

    task_id: str
    description: str
    usage: TaskUsage
    uuid: str
    session_id: str
    tool_use_id: str | None = None
    last_tool_name: str | None = None


@also_dataclass
@attrs.frozen(slots=False)
class TaskUpdatedMessage(SystemMessage):
    """A subagent has ended. Its `TaskNotificationMessage` follows, and says more.

    Attributes:
        task_id: The subagent's id.
        patch: `{"status": status}`.
        status: How it ended. `killed` is what the notification calls `stopped`.
        session_id: The conversation's id.
        uuid: This message's id.
    """

    task_id: str
    patch: dict[str, Any]
    status: Literal["completed", "failed", "killed"] | None = None
    session_id: str | None = None
    uuid: str | None = None


@also_dataclass
@attrs.frozen(slots=False)
class TaskNotificationMessage(SystemMessage):
    """A subagent has ended, with or without a report.

    Attributes:
        task_id, tool_use_id: As in the subagent's `TaskStartedMessage`.
        status: `completed` if it has a report, `stopped` if the application or a hook ended it, and
            otherwise `failed`.
        output_file: Always empty.
        summary: Its report, or why it has none.
        uuid: This message's id.
        session_id: The conversation's id.
        usage: What it used in all.
    """

    task_id: str
    status: Literal["completed", "failed", "stopped"]
    output_file: str
    summary: str
    uuid: str
    session_id: str
    tool_use_id: str | None = None
    usage: TaskUsage | None = None


@also_dataclass
@attrs.frozen(slots=False)
class AssistantMessage:
    """One whole reply of the model.

    Attributes:
        content: The reply's text, thinking and calls, in order.
        model: The name of the model that replied.
        parent_tool_use_id: `None` for the conversation's own replies. Otherwise the id of the
            `Agent`, `RunCode`, `WebSearch` or `WebFetch` call within which this happened.
        error: Always `None`. A failure of the API is reported in the `ResultMessage`.
        usage: The reply's token counts, by the Messages API's names.
        message_id: The API's id for the reply.
        stop_reason: Why the model stopped, such as `end_turn` or `tool_use`.
        session_id: The conversation's id.
        uuid: This message's id.
    """

    content: list[ContentBlock]
    model: str
    parent_tool_use_id: str | None = None
    error: str | None = None
    usage: dict[str, Any] | None = None
    message_id: str | None = None
    stop_reason: str | None = None
    session_id: str | None = None
    uuid: str | None = None


@also_dataclass
@attrs.frozen(slots=False)
class UserMessage:
    """The results of one reply's calls, or the prompt of a subagent.

    Attributes:
        content: A `ToolResultBlock` for each call, in the calls' order. A subagent's prompt is a
            `TextBlock`.
        uuid: This message's id.
        parent_tool_use_id: The id of the `Agent` or `RunCode` call within which this happened.
        tool_use_result: The result as data, or a list of those for several calls. It is the
            result's blocks, or `{"content": ..., "structuredContent": ...}` if the tool gave
            structured content, or for an error `"Error: ..."`. `WebSearch` gives `query`, `results`
            (the links of each search, then the answer), `citations`, `searchCount` and
            `durationSeconds`. `WebFetch` gives `url`, `result`, `citations` and `durationMs`. A
            citation has a `url` and what else the provider gave, such as `title` and `cited_text`.
            Citations are not stored, and are withheld if a hook rewrites the result.
    """

    content: str | list[ContentBlock]
    uuid: str | None = None
    parent_tool_use_id: str | None = None
    tool_use_result: Any = None


@also_dataclass
@attrs.frozen(slots=False)
class DeferredToolUse:
    """A call that has not run, because it waits for an answer.

    Attributes:
        id: The call's id. Hooks and `can_use_tool` see it again when the call is decided on, unless
            the tool has changed by then.
        name: The tool's name.
        input: The arguments, as the hooks left them.
    """

    id: str
    name: str
    input: dict[str, Any]


@also_dataclass
@attrs.frozen(slots=False)
class ResultMessage:
    """The last message of each prompt: how it ended, its answer and its cost.

    Attributes:
        subtype: `success`, `error_max_turns`, `error_max_budget_usd`,
            `error_max_structured_output_retries` or `error_during_execution`.
        duration_ms: How long the prompt took, in milliseconds.
        duration_api_ms: How long its requests to the model took, added up.
        is_error: Whether `subtype` is anything but `success`.
        num_turns: The number of the model's replies to this prompt, without subagents.
        session_id: The conversation's id, which the option `resume` takes.
        stop_reason: That of the last reply. If a call is waiting, it is `tool_deferred` or
            `tool_deferred_unavailable`.
        total_cost_usd: The estimated cost of the whole conversation so far, with its subagents. It
            is `None` if the price of any reply is not known.
        usage: The token counts of this prompt alone, without subagents.
        result: The answer, a hook's reason for ending the prompt, or the error's text. It is `None`
            for the three subtypes that start with `error_max_`.
        structured_output: With the option `output_format`, the answer as data.
        model_usage: The whole conversation's tokens and cost, by the name of each model.
        permission_denials: The `tool_name`, `tool_use_id` and `tool_input` of each denied call.
        deferred_tool_use: The call that waits for an answer, if there is one.
        errors: The error's text in a list, or `None` after a success.
        api_error_status: The HTTP status, if the model's API failed with one.
        uuid: This message's id.
        terminal_reason: Why the prompt ended. A success has `completed`, `hook_stopped` or
            `tool_deferred`. The three limits have `max_turns`, `budget_exhausted` and
            `structured_output_retry_exhausted`. `error_during_execution` has one of those below.

    The reasons for `error_during_execution`:

    - `api_error`: the model's API failed, or the request was too long.
    - `refusal`, `model_context_window_exceeded`: the model stopped for that reason.
    - `model_error`: the answer was still unfinished after three more requests, five replies in a
      row had no call that could be read, or thinking used up `max_tokens`.
    - `store_error`: the store failed, or another process went on with the conversation.
    - `nothing_deferred`: an empty stream of prompts found no call to decide on.
    - `tool_deferred_unavailable`: the deferred call's tool is not there, and the call still waits.
    - `aborted`: the application called `interrupt()`, or denied a call with `interrupt=True`.
    """

    subtype: str
    duration_ms: int
    duration_api_ms: int
    is_error: bool
    num_turns: int
    session_id: str
    stop_reason: str | None = None
    total_cost_usd: float | None = None
    usage: dict[str, Any] | None = None
    result: str | None = None
    structured_output: Any = None
    model_usage: dict[str, Any] | None = None
    permission_denials: list[Any] | None = None
    deferred_tool_use: DeferredToolUse | None = None
    errors: list[str] | None = None
    api_error_status: int | None = None
    uuid: str | None = None
    terminal_reason: str | None = None


@also_dataclass
@attrs.frozen(slots=False)
class StreamEvent:
    """A piece of a reply that is being written. It needs the option `include_partial_messages`.

    Attributes:
        uuid: This message's id.
        session_id: The conversation's id.
        event: A stream event in the Messages API's shape, such as a `content_block_delta`.
        parent_tool_use_id: The id of the `Agent` call, if a subagent is replying.
    """

    uuid: str
    session_id: str
    event: dict[str, Any]
    parent_tool_use_id: str | None = None


Message: TypeAlias = SystemMessage | AssistantMessage | UserMessage | ResultMessage | StreamEvent
"""Anything that `query` and `AgentClient` yield."""

# Hands a message to the application, and returns when the application asks for the next.
Emit: TypeAlias = Callable[[Message], Awaitable[None]]
