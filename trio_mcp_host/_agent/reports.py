"""This module turns transcript entries into the messages that a query yields.

Each message is a copy, so an application that changes it does not change the transcript.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .._json import as_json
from .._tools.content import text_of
from .._tools.info import ToolInfo
from .messages import (
    AssistantMessage,
    ContentBlock,
    DeferredToolUse,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    UserMessage,
)
from .transcript.calls import calls_in
from .transcript.entries import Entry, new_id


class ToolUseResult(NamedTuple):
    """A value to use as the whole `tool_use_result`, and not as its `structuredContent`."""

    value: object


class Extras(NamedTuple):
    """What a built-in tool's result holds beside the model's text. It is the result's `DETAIL`."""

    found: Sequence[ToolInfo] = ()  # Tools whose definitions the result loads.
    tool_use_result: ToolUseResult | None = None
    message: AssistantMessage | None = None  # Is yielded once the result has been stored.


def of_reply(reply: Entry, session_id: str) -> AssistantMessage:
    """Convert a transcript's `reply` entry into the message that the application sees."""
    calls = iter(calls_in(reply))
    content: list[ContentBlock] = []
    for block in reply["content"]:
        match block.get("type"):
            case "text" if str(block.get("text") or "").strip():
                content.append(TextBlock(block["text"]))
            case "thinking":
                content.append(ThinkingBlock(block.get("thinking", ""), block.get("signature", "")))
            case "tool_use":
                call = next(calls)
                content.append(ToolUseBlock(call.id, call.name, as_json(call.input or {})))
    return AssistantMessage(
        content=content,
        model=reply["model"],
        usage=as_json(reply["usage"]),
        message_id=reply.get("id"),
        stop_reason=reply.get("stop_reason"),
        session_id=session_id,
        uuid=reply["uuid"],
    )


def deferred_tool_use(waiting: Entry | None) -> DeferredToolUse | None:
    """Describe for the application the call that a `deferred` entry records."""
    if waiting is None:
        return None
    return DeferredToolUse(waiting["id"], waiting["name"], as_json(waiting["input"]))


def of_results(entries: Sequence[Mapping[str, Any]], structured: Mapping[str, Any]) -> UserMessage:
    """One message for several `result` entries.

    `structured` has, by each call's id, its `structuredContent` or its `ToolUseResult`.
    """
    results = [_of_result(entry, structured.get(entry["tool_use_id"])) for entry in entries]
    details = [detail for _, detail in results]
    return UserMessage(
        [block for block, _ in results],
        new_id(),
        tool_use_result=details[0] if len(details) == 1 else details,
    )


def _of_result(result: Mapping[str, Any], structured: object) -> tuple[ToolResultBlock, object]:
    """A result's block and its `tool_use_result`."""
    id, content, is_error = (
        result["tool_use_id"],
        as_json(result["content"]),
        result.get("is_error"),
    )
    if isinstance(structured, ToolUseResult):
        return ToolResultBlock(
            id, text_of(content) if is_error else content, is_error
        ), structured.value
    if is_error and all(block["type"] == "text" for block in content):
        return ToolResultBlock(id, text_of(content), is_error=True), f"Error: {text_of(content)}"
    detail = (
        content if structured is None else {"content": content, "structuredContent": structured}
    )
    return ToolResultBlock(id, content, is_error), detail
