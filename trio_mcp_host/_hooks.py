"""Defines the types with which an application writes hooks, and checks the `hooks` option.

The names and shapes are those of `claude_agent_sdk`. `_calls/hooks.py` runs the hooks.
"""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, NotRequired, TypeAlias, TypedDict, get_args

import attrs

from ._errors import ConfigError
from ._marks import Holds
from ._records import also_dataclass
from ._values import is_list, is_number

HookEvent: TypeAlias = Literal[
    "PreToolUse",
    "PermissionRequest",
    "PostToolUse",
    "PostToolUseFailure",
    "UserPromptSubmit",
    "Stop",
    "PreCompact",
    "SubagentStart",
    "SubagentStop",
    "Notification",  # Never fires. It is accepted so that programs for claude_agent_sdk still run.
]
"""The name of an event at which hooks run. These are the keys of the `hooks` option."""

_LIST_OF_NAMES = re.compile(r"[\w\-|, ]*")


class BaseHookInput(TypedDict):
    """The keys that the input of every hook has.

    Attributes:
        session_id: The id of the conversation. It is empty for `Host.call_tool`.
        transcript_path: Always empty. It is here for programs written for `claude_agent_sdk`.
        cwd: The working directory of the host or the query.
        permission_mode: The query's permission mode. Only a query has this key.
        prompt_id: The id of the current prompt. Only a query has this key.
    """

    session_id: str
    transcript_path: str
    cwd: str
    permission_mode: NotRequired[str]
    prompt_id: NotRequired[str]


class _ToolHookInput(BaseHookInput):
    """The keys that the four events of a call share. `PreToolUseHookInput` describes them."""

    agent_id: NotRequired[str]
    agent_type: NotRequired[str]
    tool_name: str
    tool_input: dict[str, Any]
    tool_use_id: str
    mcp_server: NotRequired[dict[str, str]]


class PreToolUseHookInput(_ToolHookInput):
    """The input of a hook that runs before a call, and before the rules are applied.

    In its `hookSpecificOutput`, the hook may return a `permissionDecision` of "allow", "ask",
    "defer" or "deny", a `permissionDecisionReason`, and an `updatedInput`. The input also has the
    keys of `BaseHookInput`.

    Attributes:
        hook_event_name: "PreToolUse".
        tool_name: The tool's issued name. For a read from a server it is `ReadMcpResourceTool`,
            `ListMcpResourcesTool` or `GetMcpPromptTool`.
        tool_input: A copy of the arguments, so changing it in place has no effect. For a read from
            a server it has the `server`, which a hook cannot change.
        tool_use_id: The id of the call.
        mcp_server: `{"name": ...}`, if the call goes to a server.
        agent_id: The id of the subagent, if a subagent makes the call.
        agent_type: The name of the subagent's definition, if a subagent makes the call.
    """

    hook_event_name: Literal["PreToolUse"]


class PermissionRequestHookInput(_ToolHookInput):
    """The input of a hook that runs just before a person would be asked about a call.

    The hook may answer in the person's place, with a `decision` in its `hookSpecificOutput`. That
    is `{"behavior": "allow", "updatedInput": ...}` or `{"behavior": "deny", "message": ...,
    "interrupt": ...}`, where only `behavior` is required.

    The input also has the keys of `BaseHookInput`.

    Attributes:
        hook_event_name: "PermissionRequest".
        tool_name: The tool's issued name.
        tool_input: A copy of the arguments, as the `PreToolUse` hooks left them.
        tool_use_id: The id of the call.
        mcp_server: `{"name": ...}`, if the call goes to a server.
        agent_id: The id of the subagent, if a subagent makes the call.
        agent_type: The name of the subagent's definition, if a subagent makes the call.
        permission_suggestions: Always empty.
    """

    hook_event_name: Literal["PermissionRequest"]
    permission_suggestions: list[Any]


class PostToolUseHookInput(_ToolHookInput):
    """The input of a hook that runs after a tool has given a result that is not an error.

    The hook may replace the result with an `updatedToolOutput` in its `hookSpecificOutput`: a list
    of blocks, a string or any other JSON value. That replaces `structuredContent` too, unless the
    output is equal to `tool_response`, which leaves the result as it was.

    The input also has the keys of `BaseHookInput`.

    Attributes:
        hook_event_name: "PostToolUse".
        tool_name: The tool's issued name.
        tool_input: A copy of the arguments that really ran.
        tool_use_id: The id of the call.
        mcp_server: `{"name": ...}`, if the call goes to a server.
        agent_id: The id of the subagent, if a subagent makes the call.
        agent_type: The name of the subagent's definition, if a subagent makes the call.
        tool_response: The result as a model would get it: a list of `text`, `image` and `document`
            (PDF) blocks. Other embedded resources and `structuredContent` are given as text, and
            other binary data only as a description.
        duration_ms: How long the call took.
    """

    hook_event_name: Literal["PostToolUse"]
    tool_response: Any
    duration_ms: int


class PostToolUseFailureHookInput(_ToolHookInput):
    """The input of a hook that runs after a call reported an error, failed or was cancelled.

    The hook may replace the error with an `updatedToolOutput` in its `hookSpecificOutput`. If the
    call raised `CallError`, that replaces the error's text and the cause of its `failure`, and both
    lose their `data` and the server's output.

    The input also has the keys of `BaseHookInput`.

    Attributes:
        hook_event_name: "PostToolUseFailure".
        tool_name: The tool's issued name.
        tool_input: A copy of the arguments that really ran.
        tool_use_id: The id of the call.
        mcp_server: `{"name": ...}`, if the call goes to a server.
        agent_id: The id of the subagent, if a subagent makes the call.
        agent_type: The name of the subagent's definition, if a subagent makes the call.
        error: The text of the error.
        is_interrupt: Whether the call was cancelled.
        duration_ms: How long the call took.
    """

    hook_event_name: Literal["PostToolUseFailure"]
    error: str
    is_interrupt: bool
    duration_ms: int


class UserPromptSubmitHookInput(BaseHookInput):
    """The input of a hook that runs before a prompt joins the conversation, or `/compact` runs.

    If the hook returns `"decision": "block"`, the prompt is neither sent nor stored. The input also
    has the keys of `BaseHookInput`.

    Attributes:
        hook_event_name: "UserPromptSubmit".
        prompt: The text of the prompt.
    """

    hook_event_name: Literal["UserPromptSubmit"]
    prompt: str


class StopHookInput(BaseHookInput):
    """The input of a hook that runs when the model has finished its answer.

    If the hook returns `"decision": "block"` with a `reason`, or an `additionalContext`, the model
    is told that and goes on, at most eight times in a row. The input also has the keys of
    `BaseHookInput`.

    Attributes:
        hook_event_name: "Stop".
        stop_hook_active: Whether a `Stop` hook has already made the model go on in this prompt.
        last_assistant_message: The text of the model's last reply.
    """

    hook_event_name: Literal["Stop"]
    stop_hook_active: bool
    last_assistant_message: str


class PreCompactHookInput(BaseHookInput):
    """The input of a hook that runs before a conversation is compacted.

    `"decision": "block"` prevents the compaction. A matcher is compared with `trigger`. The input
    also has the keys of `BaseHookInput`.

    Attributes:
        hook_event_name: "PreCompact".
        trigger: "manual" for `/compact`, and "auto" when the host began the compaction.
        custom_instructions: The text that followed `/compact`, if any.
    """

    hook_event_name: Literal["PreCompact"]
    trigger: Literal["manual", "auto"]
    custom_instructions: str | None


class SubagentStartHookInput(BaseHookInput):
    """The input of a hook that runs before a subagent gets its prompt.

    A matcher is compared with `agent_type`. The input also has the keys of `BaseHookInput`.

    Attributes:
        hook_event_name: "SubagentStart".
        agent_id: The id of the subagent.
        agent_type: The name of the subagent's definition.
        prompt: The task that the subagent was given.
    """

    hook_event_name: Literal["SubagentStart"]
    agent_id: str
    agent_type: str
    prompt: str


class SubagentStopHookInput(BaseHookInput):
    """The input of a hook that runs when a subagent has finished its answer.

    The hook can make the subagent go on, as a `Stop` hook can. A matcher is compared with
    `agent_type`. The input also has the keys of `BaseHookInput`.

    Attributes:
        hook_event_name: "SubagentStop".
        agent_id: The id of the subagent.
        agent_type: The name of the subagent's definition.
        agent_transcript_path: Always empty.
        stop_hook_active: Whether a hook has already made this subagent go on.
        last_assistant_message: The text of the subagent's last reply.
    """

    hook_event_name: Literal["SubagentStop"]
    agent_id: str
    agent_type: str
    agent_transcript_path: str
    stop_hook_active: bool
    last_assistant_message: str


class HookContext(TypedDict):
    """The third argument of a hook.

    Attributes:
        signal: Always `None`. A hook is stopped by cancellation, like any other async code.
    """

    signal: Any


HookInput: TypeAlias = (
    PreToolUseHookInput
    | PermissionRequestHookInput
    | PostToolUseHookInput
    | PostToolUseFailureHookInput
    | UserPromptSubmitHookInput
    | StopHookInput
    | PreCompactHookInput
    | SubagentStartHookInput
    | SubagentStopHookInput
)
"""The first argument of a hook. Its `hook_event_name` says which of these types it is."""

HookJSONOutput: TypeAlias = Mapping[str, Any]
"""What a hook returns. An unknown or misplaced key counts as a failure of the hook.

Any hook may return these keys:

- `decision`: "block" blocks a call or a prompt, and `reason` says why. After a call, the model is
  only told the reason.
- `continue_`: `False` ends the prompt, and `stopReason` says why. No more calls run, and the
  result is a `success` whose `terminal_reason` is `hook_stopped`, as for a blocked prompt.
- `systemMessage`: text for the user, which arrives as a `SystemMessage` with the subtype
  `informational`.
- `hookSpecificOutput`: a dict with `additionalContext`, which is text for the model, and with the
  keys that the event's input class describes.

The other keys that `claude_agent_sdk` defines for the event are accepted, and have no effect.
"""

# The input is `Any`, so that a hook may be annotated with the input type of its own event.
HookCallback: TypeAlias = Callable[[Any, str | None, HookContext], Awaitable[HookJSONOutput | None]]
"""A hook: an async function of the event's input, the call's id or `None`, and a `HookContext`."""


@also_dataclass
@attrs.frozen(slots=False)
class HookMatcher:
    """A list of hooks, and the tools that they apply to.

    A hook is called as `await hook(input, tool_use_id, context)`, and returns a dict or `None`. The
    class of each event's input, such as `PreToolUseHookInput`, says what the hook may return.

    A matcher for a whole server, such as `mcp__db` or `mcp__db__.*`, also picks the resources and
    prompts that a model or a gateway's client reads from that server. When a model lists every
    server's resources, that is one call for each server. A call that a hook itself makes is subject
    to hooks too, so give such a hook a matcher that leaves that tool out.

    Attributes:
        matcher: `None`, "" or "*" picks every tool, including the built-in tools. Names with `|` or
            `,` between them pick those tools, and `mcp__db` stands for all the tools of `db`.
            Anything else is a regular expression, which is searched for in the tool's issued name.
        hooks: Async functions, which run in this order.
        timeout: The seconds that each hook may take. `None` means 60.
        on_failure: What happens if a hook raises, times out or returns malformed output. With
            "block" or `None`, the call or the prompt is blocked, or the result is withheld. With
            "continue", the hook is skipped.

    Example:
        async def log_call(call, tool_use_id, context):
            print(call["tool_name"], call["tool_input"])

        options = HostOptions(hooks={"PreToolUse": [HookMatcher("mcp__db", [log_call])]})
    """

    matcher: str | None = None
    hooks: Annotated[Sequence[HookCallback], Holds.CALLBACK] = attrs.field(factory=list)
    timeout: float | None = None
    on_failure: Literal["continue", "block"] | None = None


HookTable: TypeAlias = Mapping[HookEvent, Sequence[HookMatcher]]


def matches(matcher: str | None, names: Sequence[str]) -> bool:
    """Whether `matcher` picks a call that has these `names`, of which the first is the issued name.

    An event that is not about a tool has no names, and every matcher picks it.
    """
    if not names or not matcher or matcher == "*":
        return True
    if _LIST_OF_NAMES.fullmatch(matcher):
        return any(name in names for name in re.split(r"[|, ]+", matcher))
    # A read of a resource has the name `mcp__db__`, so that `mcp__db__.*` picks it too.
    prefixes = (name for name in names[1:] if name.endswith("__"))
    return any(re.search(matcher, name) for name in (names[0], *prefixes))


def check_hooks(hooks: object) -> None:
    """Raise `ConfigError` unless `hooks` is a valid value for the option.

    The check is strict, because a hook that is never called may be a guard that is silently off.
    """
    if not isinstance(hooks, Mapping | None):
        raise ConfigError("The option hooks must be a mapping from events to lists of HookMatcher.")
    for event, matchers in (hooks or {}).items():
        if event not in get_args(HookEvent):
            known = ", ".join(get_args(HookEvent))
            raise ConfigError(f"The option hooks has the event {event!r}; the events are {known}.")
        if not (is_list(matchers) and all(isinstance(m, HookMatcher) for m in matchers)):
            raise ConfigError(f"The option hooks[{event!r}] must be a list of HookMatcher.")
        for matcher in matchers:
            if problem := _problem_with(matcher):
                raise ConfigError(f"In the option hooks[{event!r}], {problem}.")


def _problem_with(given: HookMatcher) -> str | None:
    if not (is_list(given.hooks) and all(map(callable, given.hooks))):
        return "hooks must be a list of async functions"
    if not (given.timeout is None or (is_number(given.timeout) and given.timeout > 0)):
        return "timeout must be a number of seconds above 0"
    if given.on_failure not in (None, "continue", "block"):
        return 'on_failure must be "continue" or "block"'
    if not isinstance(given.matcher, str | None):
        return "matcher must be a string; write HookMatcher(hooks=[...]) to match every tool"
    try:
        matches(given.matcher, [""])
    except re.error as error:
        return f"the matcher {given.matcher!r} is not a regular expression: {error}"
    return None
