"""Calling the application's hooks.

The hooks of an event run one after another, in the caller's task, and each sees what the one before
it changed. They are layered around a call: on the way to the server the caller's own come first and
the outermost host's last, and on the way back it is the reverse. So a host's hooks see the input
that no other hook can change any more, and the result that none has changed yet.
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
CANCEL_GRACE = 0.1  # What the hooks after a call have between them, once its caller is cancelled.
OUTER_CANCEL_GRACE = 0.02  # The same after a call that makes calls, whose hooks have had theirs.
_STOPS = ("Stop", "SubagentStop")
_WITHHELD = {
    "PostToolUse": "The call ran and succeeded, so do not repeat it. Its result is withheld",
    "PostToolUseFailure": "The call ended in an error, and may have run. The error is withheld",
}


@attrs.define
class Hooks:
    """The hooks that apply to one caller, and what they have asked of it so far."""

    layers: Sequence[HookTable]  # The caller's own first.
    _cwd: Path
    session_fields: Callable[[], Mapping[str, Any]] = dict
    for_model: list[str] = attrs.field(factory=list, init=False)
    for_user: list[str] = attrs.field(factory=list, init=False)
    # For a subagent, the hooks of its conversation. A hook that ends the prompt ends it for all.
    outer: "Hooks | None" = attrs.field(default=None, kw_only=True)
    _stop_reason: str | None = attrs.field(default=None, init=False)

    @property
    def stop_reason(self) -> str | None:
        return (self.outer or self)._stop_reason

    def reset(self) -> None:
        self.for_model, self.for_user, self._stop_reason = [], [], None

    def take_remarks(self) -> tuple[list[str], list[str]]:
        """What is waiting for the model, and for the user."""
        remarks = self.for_model, self.for_user
        self.for_model, self.for_user = [], []
        return remarks

    def event_for(self, event: HookEvent) -> HookEvent:
        """The event by which this caller's hooks know `event`."""
        return event

    def matching(
        self, event: HookEvent, names: Sequence[str] = ()
    ) -> list[tuple[HookMatcher, HookCallback]]:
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
        # An audit log needs the end of every call, so these hooks outlast a cancellation.
        grace = _Grace(cancel_grace / len(hooks))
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
        grace: "_Grace | None",
    ) -> HookAnswer:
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
                if seen != fields[key]:  # Otherwise the result keeps its `structuredContent`.
                    # A later hook may reword a withheld result, which stays an error.
                    answer.result["isError"] |= bool(merged.result and merged.result["isError"])
                    merged.result, fields[key] = answer.result, seen
            self._note(event, answer)
        return merged

    def _note(self, event: HookEvent, answer: HookAnswer) -> None:
        if answer.decision == "deny" and event in (*AFTER_CALL, *_STOPS):
            # There is nothing left to block, so the reason is feedback.
            self.for_model.append(f"A {event} hook objects: {answer.reason or 'no reason given'}")
        if answer.for_model:
            self.for_model.append(f"From a {event} hook: {answer.for_model}")
        if answer.for_user:
            self.for_user.append(answer.for_user)
        if self.stop_reason is None:
            (self.outer or self)._stop_reason = answer.stop_reason


def names_for_hooks(name: str, tool: ToolInfo) -> list[str]:
    """The names by which a matcher may pick a call.

    As in a rule, it may have the tool's original name, or the server alone. For a read of a
    resource or a prompt, the original name is the server's prefix.
    """
    if not tool.server:
        return [name, "Task"] if name == "Agent" else [name]  # Its older name in Claude Code.
    spellings = tool.server, legal(tool.server)
    originals = (joined(server, tool.tool) for server in spellings)
    return [name, *originals, *(f"mcp__{server}" for server in spellings)]


async def _call(
    event: HookEvent,
    matcher: HookMatcher,
    hook: HookCallback,
    given: dict[str, Any],
    grace: "_Grace | None",
) -> HookAnswer:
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
            # The text of the hook's own exception may quote what the hook was there to hide.
            is_ours = isinstance(error, BadOutput)
            cause = str(error) if is_ours else f"it raised {type(error).__name__}"
    if scope.cancelled_caught:
        logger.warning("the %s hook %s ran out of time", event, name)
        cause = "it timed out"
    # Blocking at `Stop` would send the model back to work, which guards nothing.
    if matcher.on_failure == "continue" or event in _STOPS:
        return HookAnswer()
    reason = (
        f"the hook {name} failed ({cause}). The application must fix the hook, "
        'or set on_failure="continue" on its HookMatcher.'
    )
    if event in AFTER_CALL:
        return HookAnswer(result=result_of(f"{_WITHHELD[event]}, because {reason}", is_error=True))
    return HookAnswer(decision="deny", reason=reason)


class _Grace:
    """Gives each shielded hook `share` more seconds, from when the caller is cancelled."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._allowed = math.inf
        self._scope: trio.CancelScope | None = None

    def limit(self, scope: trio.CancelScope) -> None:
        self._scope = scope
        scope.deadline = min(scope.deadline, trio.current_time() + self._allowed)

    def begin(self) -> None:
        self._allowed = self._share
        if self._scope:
            self.limit(self._scope)

    async def begin_when_cancelled(self) -> None:
        try:
            await trio.sleep_forever()
        finally:
            self.begin()
