"""This module asks the application whether a call may run, and defines the possible answers.

The application answers through the callback `can_use_tool`, or through an MCP tool that
`by_prompt_tool` wraps as such a callback.
"""

import json
import logging
from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypeAlias

import attrs

from .._calls.caller import Allow, Call, Defer, Deny
from .._calls.toolset import Toolset
from .._errors import ConfigError, HostError
from .._json import JsonObject, as_json
from .._records import also_dataclass
from .._tools.info import ToolInfo

logger = logging.getLogger("trio_mcp_host")


@also_dataclass
@attrs.frozen(slots=False)
class PermissionRuleValue:
    """A rule in a `PermissionUpdate`.

    Attributes:
        tool_name: The tool that the rule is about.
        rule_content: What stands in brackets after the tool's name, if anything.
    """

    tool_name: str
    rule_content: str | None = None


@also_dataclass
@attrs.frozen(slots=False)
class PermissionUpdate:
    """A change to the rules, as `claude_agent_sdk` takes it. This package does not apply it.

    After an update that would allow more, `can_use_tool` is simply asked again the next time. Any
    other update denies the call that it came with, since ignoring it would allow more than the
    application meant.

    Attributes:
        type: The kind of update, such as `addRules`, `setMode` or `addDirectories`.
        rules: The rules to add, replace or remove.
        behavior: What those rules do: `allow`, `deny` or `ask`.
        mode: The permission mode, for `setMode`.
        directories: The folders, for `addDirectories`.
        destination: Where Claude Code would save the update.
    """

    type: str
    rules: list[PermissionRuleValue] | None = None
    behavior: str | None = None
    mode: str | None = None
    directories: list[str] | None = None
    destination: str | None = None


@also_dataclass
@attrs.frozen(slots=False)
class PermissionResultAllow:
    """An answer from `can_use_tool` that lets the call run. Pass its arguments by keyword.

    Attributes:
        behavior: Always `allow`.
        updated_input: Arguments with which to run the call, in place of those that were shown.
        updated_permissions: Accepted for `claude_agent_sdk` programs. See `PermissionUpdate`.
    """

    behavior: Literal["allow"] = "allow"
    updated_input: dict[str, Any] | None = None
    updated_permissions: list[PermissionUpdate] | None = attrs.field(default=None, repr=False)


@also_dataclass
@attrs.frozen(slots=False)
class PermissionResultDeny:
    """An answer from `can_use_tool` that refuses the call. Pass its arguments by keyword.

    Attributes:
        behavior: Always `deny`.
        message: What the model is told, as the call's error result.
        interrupt: Whether the whole prompt ends too.
    """

    behavior: Literal["deny"] = "deny"
    message: str = ""
    interrupt: bool = False


@also_dataclass
@attrs.frozen(slots=False)
class PermissionResultDefer:
    """An answer from `can_use_tool` that puts off the decision.

    The prompt ends with this call as its `deferred_tool_use`. To decide on the call later, send an
    empty stream of prompts to the same client, or to a query that resumes the conversation.

    Attributes:
        behavior: Always `defer`.
    """

    behavior: Literal["defer"] = "defer"


@also_dataclass
@attrs.frozen(kw_only=True, slots=False)
class ToolPermissionContext:
    """The call that `can_use_tool` is being asked about.

    Attributes:
        tool_use_id: The call's id.
        tool: The tool, as its server lists it.
        title: The question as a sentence, to show to a person.
        display_name: The server's title for the tool, or else its name.
        description: The server's description of the tool.
        decision_reason: The reason that a `PreToolUse` hook gave for asking.
        agent_id: The id of the subagent that makes the call, if a subagent does.
        suggestions, signal, blocked_path, auto_mode_unchecked: Always empty, `None` or `False`.
            Programs for `claude_agent_sdk` read them.
    """

    tool_use_id: str
    tool: ToolInfo
    title: str | None = None
    display_name: str | None = None
    description: str | None = attrs.field(default=None, repr=False)
    decision_reason: str | None = None
    agent_id: str | None = None
    suggestions: list[Any] = attrs.field(factory=list, repr=False)
    signal: None = attrs.field(default=None, repr=False)
    blocked_path: str | None = attrs.field(default=None, repr=False)
    auto_mode_unchecked: bool = attrs.field(default=False, repr=False)


PermissionResult: TypeAlias = PermissionResultAllow | PermissionResultDeny | PermissionResultDefer
"""What `can_use_tool` returns."""

CanUseTool: TypeAlias = Callable[
    [str, dict[str, Any], ToolPermissionContext], Awaitable[PermissionResult]
]
"""An async callback that takes a tool's name, the call's arguments and a context, and decides."""


async def ask(can_use_tool: CanUseTool, call: Call) -> Allow | Deny | Defer:
    """Ask the callback about `call`. An exception or an answer of another type is a denial."""
    name, context = call.name, _context_of(call)
    try:
        answer: object = await can_use_tool(name, as_json(call.arguments), context)
        if isinstance(answer, PermissionResultDeny):
            message = str(answer.message).strip() or f"Permission to use {name} was refused."
            return Deny(message, answer.interrupt)
        if isinstance(answer, PermissionResultDefer):
            return Defer()
        if isinstance(answer, PermissionResultAllow) and answer.behavior == "allow":
            if not all(map(_only_allows, answer.updated_permissions or ())):
                raise ConfigError(
                    "updated_permissions cannot restrict later calls; deny them in can_use_tool "
                    "or a hook, or use set_permission_mode"
                )
            if isinstance(answer.updated_input, dict | None):
                return Allow(as_json(answer.updated_input))
        logger.warning("%s was denied, as the answer was neither an allow nor a deny", name)
    except Exception as error:
        trace = not isinstance(error, HostError)
        logger.warning("%s was denied, as asking failed: %r", name, error, exc_info=trace)
    return Deny(f"Permission to use {name} could not be obtained.")


def _only_allows(update: PermissionUpdate) -> bool:
    """Whether an update could only widen what is permitted, so that ignoring it is safe."""
    if update.type == "setMode":
        return update.mode in ("acceptEdits", "bypassPermissions")
    return update.type == "addDirectories" or (update.type, update.behavior) == (
        "addRules",
        "allow",
    )


def _context_of(call: Call) -> ToolPermissionContext:
    tool, said = call.tool, call.hooks_said
    return ToolPermissionContext(
        tool_use_id=call.shown_id,
        tool=tool,
        title=f"The agent wants to use {call.name}",
        display_name=tool.title or tool.tool or call.name,
        description=tool.description or None,
        decision_reason=said.reason if said.decision == "ask" and said.reason else None,
    )


def by_prompt_tool(toolset: Callable[[], Toolset], prompt_tool: str) -> CanUseTool:
    """A `can_use_tool` callback that puts each question to the MCP tool `prompt_tool`.

    `toolset` returns the application's own toolset. The agent's would not do, since its policy
    hides the prompt tool.
    """

    async def can_use_tool(name: str, input: JsonObject, context: ToolPermissionContext) -> Any:
        asked = {"tool_name": name, "input": input, "tool_use_id": context.tool_use_id}
        return _read_answer(await toolset().call(prompt_tool, asked))

    return can_use_tool


def _read_answer(result: JsonObject) -> PermissionResult | None:
    """The prompt tool's answer, or `None` if it gave no clear one."""
    texts = [block["text"] for block in result["content"] if block["type"] == "text"]
    if result["isError"]:
        return None
    answer = json.loads(texts[0]) if texts else result.get("structuredContent")
    if not isinstance(answer, dict):
        return None
    behavior = answer.get("behavior")
    if behavior == "allow":
        return PermissionResultAllow(updated_input=answer.get("updatedInput"))
    if behavior == "deny":
        message, interrupt = answer.get("message") or "", answer.get("interrupt") is True
        return PermissionResultDeny(message=message, interrupt=interrupt)
    return PermissionResultDefer() if behavior == "defer" else None
