"""Runs the application's hooks, and merges their answers.

The hooks of an event run one after another in the caller's task, and each sees the changes of the
hooks before it. A query and each host above it have a layer of hooks. Before a call, the query's
hooks run first and the outermost host's last. After a call, the order is reversed. So a host's
hooks check the input when no other hook can still change it, and redact the result before a query's
hooks see it.

A hook that fails is treated as if it had refused, because it may be a guard. The hooks after a call
run even if the caller is cancelled, so that an audit log has the end of every call.
"""

import copy
import inspect
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import trio

from .._concurrency import hidden_nursery
from .._hooks import HookCallback, HookEvent, HookMatcher, HookTable, matches
from .._tools import content
from .._tools.info import ToolInfo
from .._tools.names import joined, legal
from .hook_outputs import AFTER_CALL, WEAKEST_FIRST, BadOutput, HookAnswer, read_output, result_of

logger = logging.getLogger("trio_mcp_host")

DEFAULT_TIMEOUT = 60.0
CANCEL_GRACE = 0.1  # Seconds that the hooks after a call share, once the caller is cancelled.
# The same for a call such as `RunCode`, whose inner calls have already used `CANCEL_GRACE`.
OUTER_CANCEL_GRACE = 0.02
_STOPS = ("Stop", "SubagentStop")
_WITHHELD = {
    "PostToolUse": "The call ran and succeeded, so do not repeat it. Its result is withheld",
    "PostToolUseFailure": "The call ended in an error, and may have run. The error is withheld",
}


@attrs.define(eq=False, repr=False)
class Hooks:
    """The hooks that apply to one caller, and the requests that they have made so far.

    `session_fields` gives the fields that a conversation adds to every hook's input. `for_model`
    and `for_user` collect the hooks' messages until the conversation takes them.
    """

    layers: Sequence[HookTable]  # The caller's own hooks first, the outermost host's last.
    _cwd: Path
    session_fields: Callable[[], Mapping[str, Any]] = dict
    for_model: list[str] = attrs.field(factory=list, init=False)
    for_user: list[str] = attrs.field(factory=list, init=False)
    # For a subagent, the hooks of the main conversation. `stop_reason` is kept there, so that a
    # hook which ends the prompt stops the main agent and all subagents.
    outer: "Hooks | None" = attrs.field(default=None, kw_only=True)
    _stop_reason: str | None = attrs.field(default=None, init=False)

    @property
    def stop_reason(self) -> str | None:
        """The reason, perhaps empty, if a hook has ended the prompt. Otherwise `None`."""
        return (self.outer or self)._stop_reason

    def reset(self) -> None:
        self.for_model, self.for_user, self._stop_reason = [], [], None

    def take_remarks(self) -> tuple[list[str], list[str]]:
        """Return and clear the hooks' messages for the model, and those for the user."""
        remarks = self.for_model, self.for_user
        self.for_model, self.for_user = [], []
        return remarks

    def event_for(self, event: HookEvent) -> HookEvent:
        """Return the name of `event` for this caller. For a subagent, `Stop` is `SubagentStop`."""
        return event

    def matching(
        self, event: HookEvent, names: Sequence[str] = ()
    ) -> list[tuple[HookMatcher, HookCallback]]:
        """Return the hooks whose matcher picks one of `names`, in the order in which they run."""
        layers = reversed(self.layers) if event in AFTER_CALL else self.layers
        matchers = (matcher for layer in layers for matcher in layer.get(event, ()))
        return [(m, hook) for m in matchers if matches(m.matcher, names) for hook in m.hooks]

    async def fire(
        self,
        event: HookEvent,
        names: Sequence[str] = (),
        *,
        cancel_grace: float = CANCEL_GRACE,
        **fields: Any,
    ) -> HookAnswer:
        """Call the hooks whose matcher picks one of `names`, and merge their answers."""
        if not (hooks := self.matching(event, names)):
            return HookAnswer()
        if event not in AFTER_CALL:
            return await self._call_all(event, hooks, fields, None)
        # These hooks are shielded. If the caller is cancelled, each gets an equal share of the
        # grace.
        grace = _HookDeadlines(cancel_grace / len(hooks))
        if fields.get("is_interrupt"):
            grace.begin()
            return await self._call_all(event, hooks, fields, grace)
        async with hidden_nursery() as nursery:
            nursery.start_soon(grace.begin_when_cancelled)
            answer = await self._call_all(event, hooks, fields, grace)
            nursery.cancel_scope.cancel()
        return answer

    async def _call_all(
        self,
        event: HookEvent,
        hooks: Sequence[tuple[HookMatcher, HookCallback]],
        fields: dict[str, Any],
        grace: "_HookDeadlines | None",
    ) -> HookAnswer:
        """Call the hooks in order, and merge their answers.

        The strongest decision wins. Each hook sees the arguments or the result as the hooks before
        it left them.
        """
        merged = HookAnswer()
        common = {"session_id": "", "transcript_path": "", "cwd": str(self._cwd)}
        for matcher, hook in hooks:
            given = {**common, **self.session_fields(), "hook_event_name": event, **fields}
            answer = await _call(event, matcher, hook, given, grace)
            if WEAKEST_FIRST.index(answer.decision) > WEAKEST_FIRST.index(merged.decision):
                merged.decision, merged.reason = answer.decision, answer.reason
            merged.interrupt |= answer.interrupt
            if answer.arguments is not None:
                merged.arguments = fields["tool_input"] = answer.arguments
            if answer.result is not None:
                blocks = content.of_result(answer.result)
                key = "tool_response" if event == "PostToolUse" else "error"
                seen = blocks if event == "PostToolUse" else content.text_of(blocks)
                # An unchanged result is not replaced, so that it keeps its `structuredContent`.
                if seen != fields[key]:
                    # A withheld result stays an error, even if a later hook rewrites its text.
                    answer.result["isError"] |= bool(merged.result and merged.result["isError"])
                    merged.result, fields[key] = answer.result, seen
            self._collect_remarks(event, answer)
        return merged

    def _collect_remarks(self, event: HookEvent, answer: HookAnswer) -> None:
        """Keep one hook's messages for the model and the user, and its request to stop."""
        if answer.decision == "deny" and event in (*AFTER_CALL, *_STOPS):
            # It is too late to block anything, so the model is told the reason instead.
            self.for_model.append(f"A {event} hook objects: {answer.reason or 'no reason given'}")
        if answer.for_model:
            self.for_model.append(f"From a {event} hook: {answer.for_model}")
        if answer.for_user:
            self.for_user.append(answer.for_user)
        if self.stop_reason is None:
            (self.outer or self)._stop_reason = answer.stop_reason


def names_for_hooks(name: str, tool: ToolInfo) -> list[str]:
    """Return the names by which a matcher may pick a call, with the issued name first.

    As in a rule, the others are `mcp__<server>__<original name>` and `mcp__<server>`. For a read of
    a resource or a prompt, the original name is empty.
    """
    if not tool.server:
        return [name, "Task"] if name == "Agent" else [name]  # Claude Code once called it `Task`.
    spellings = tool.server, legal(tool.server)
    originals = (joined(server, tool.tool) for server in spellings)
    return [name, *originals, *(f"mcp__{server}" for server in spellings)]


async def _call(
    event: HookEvent,
    matcher: HookMatcher,
    hook: HookCallback,
    given: dict[str, Any],
    grace: "_HookDeadlines | None",
) -> HookAnswer:
    """Call one hook within its timeout. If it fails, return the answer that takes its place."""
    name = getattr(hook, "__qualname__", type(hook).__name__)
    with trio.move_on_after(matcher.timeout or DEFAULT_TIMEOUT, shield=bool(grace)) as scope:
        if grace:
            grace.limit(scope)
        try:
            output = hook(copy.deepcopy(given), given.get("tool_use_id"), {"signal": None})
            answer = await output if inspect.isawaitable(output) else output
            return HookAnswer() if answer is None else read_output(event, answer)
        except Exception as error:
            logger.exception("the %s hook %s failed", event, name)
            # Name only the exception's class. Its text may quote the data that the hook should
            # hide.
            is_ours = isinstance(error, BadOutput)
            cause = str(error) if is_ours else f"it raised {type(error).__name__}"
    if scope.cancelled_caught:
        logger.warning("the %s hook %s ran out of time", event, name)
        cause = "it timed out"
    # A failed `Stop` hook is ignored: a block would only send the model back to work.
    if matcher.on_failure == "continue" or event in _STOPS:
        return HookAnswer()
    reason = (
        f"the hook {name} failed ({cause}). The application must fix the hook, "
        'or set on_failure="continue" on its HookMatcher.'
    )
    if event in AFTER_CALL:
        return HookAnswer(result=result_of(f"{_WITHHELD[event]}, because {reason}", is_error=True))
    return HookAnswer(decision="deny", reason=reason)


class _HookDeadlines:
    """Shortens the deadlines of shielded hooks once their caller is cancelled.

    The hook that is running then gets `share` more seconds, and so does each hook after it.
    """

    def __init__(self, share: float) -> None:
        self._share = share
        self._allowed = math.inf
        self._scope: trio.CancelScope | None = None

    def limit(self, scope: trio.CancelScope) -> None:
        """Register the cancel scope of the hook that is about to run."""
        self._scope = scope
        scope.deadline = min(scope.deadline, trio.current_time() + self._allowed)

    def begin(self) -> None:
        """Start to apply the shorter deadlines."""
        self._allowed = self._share
        if self._scope:
            self.limit(self._scope)

    async def begin_when_cancelled(self) -> None:
        """Run as an unshielded task beside the hooks, to notice the caller's cancellation."""
        try:
            await trio.sleep_forever()
        finally:
            self.begin()
