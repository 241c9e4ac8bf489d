"""The last word on a call: the rules and the hooks, then whoever the application lets us ask."""

import copy
import json
import logging
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import attrs
import trio

from .._calls.hook_outputs import Answer
from .._calls.hooks import Hooks
from .._errors import HostError
from .._facade.host import Host
from .._host.calls import Call
from .._tools.info import ToolInfo
from .._tools.permissions import PermissionMode, Rules, Verdict

if TYPE_CHECKING:
    import mcp_types

logger = logging.getLogger("trio_mcp_host")


@attrs.frozen
class PermissionResultAllow:
    """Run the call, with `updated_input` in place of its input if that is given."""

    behavior: Literal["allow"] = "allow"
    updated_input: dict[str, Any] | None = None


@attrs.frozen
class PermissionResultDeny:
    """Tell the model `message` instead. With `interrupt`, the whole prompt ends there."""

    behavior: Literal["deny"] = "deny"
    message: str = ""
    interrupt: bool = False


@attrs.frozen(kw_only=True)
class ToolPermissionContext:
    """The call that `can_use_tool` is being asked about."""

    tool_use_id: str
    tool: ToolInfo
    suggestions: list[Any] = attrs.field(factory=list)  # Always empty; programs read it.


PermissionResult: TypeAlias = PermissionResultAllow | PermissionResultDeny
CanUseTool: TypeAlias = Callable[
    [str, dict[str, Any], ToolPermissionContext], Awaitable[PermissionResult]
]


@attrs.define
class Approver:
    _host: Host
    _hooks: Hooks
    _can_use_tool: CanUseTool | None
    _prompt_tool: str | None
    mode: PermissionMode
    _one_at_a_time: trio.Lock = attrs.field(factory=trio.Lock, init=False)  # A person answers.

    @property
    def _can_ask(self) -> bool:
        someone = self._can_use_tool or self._prompt_tool
        return self.mode != "dontAsk" and bool(someone or self._hooks.matching("PermissionRequest"))

    @property
    def might_allow(self) -> bool:
        """Whether a call that no rule allows has a chance."""
        return self._can_ask or bool(self._hooks.matching("PreToolUse"))

    def _judge(self, rules: Rules, tool: ToolInfo, hooks_said: Answer) -> Verdict:
        """A hook may ask where a rule allows, and allow where none does. It lifts no denial."""
        verdict = rules.judge(tool, self.mode)
        if verdict is Verdict.ALLOW and hooks_said.decision == "ask":
            return Verdict.ASK
        if verdict is Verdict.ASK and hooks_said.decision == "allow" and not tool.needs_a_person:
            return Verdict.ALLOW
        return verdict

    async def decide(
        self, rules: Rules, call: Call, tool: ToolInfo, hooks_said: Answer
    ) -> PermissionResult:
        """`tool` is what the rules judge: the call's own, or the resources that it reads."""
        name, reason = call.tool.name, f": {hooks_said.reason}" if hooks_said.reason else "."
        if hooks_said.decision == "deny":
            return PermissionResultDeny(message=f"A PreToolUse hook blocked {name}{reason}")
        verdict = self._judge(rules, tool, hooks_said)
        if verdict is Verdict.ASK and self._can_ask:
            async with self._one_at_a_time:
                # The last answer may have interrupted the prompt, or changed the mode.
                await trio.lowlevel.checkpoint_if_cancelled()
                verdict = self._judge(rules, tool, hooks_said)
                if verdict is Verdict.ASK and self._can_ask:
                    if answer := await self._ask_hooks(call) or await self._ask(call, tool):
                        return answer
        if verdict is Verdict.ALLOW:
            return PermissionResultAllow()
        if verdict is Verdict.FORBIDDEN:
            return PermissionResultDeny(message=f"Permission to use {name} is denied.")
        if verdict is Verdict.PLANNING:
            return PermissionResultDeny(message=f"{name} is not read-only, and this is plan mode.")
        if hooks_said.decision == "ask":
            message = f"A hook wants {name} confirmed, and there is nobody to ask{reason}"
            return PermissionResultDeny(message=message)
        if tool.needs_a_person:
            logger.warning("%s was denied: it needs a person, so pass can_use_tool", name)
        else:
            logger.warning("%s was denied; to allow it, add %r to allowed_tools", name, tool.name)
        return PermissionResultDeny(message=f"Permission to use {name} has not been granted.")

    async def _ask_hooks(self, call: Call) -> PermissionResult | None:
        said = await call.fire("PermissionRequest", permission_suggestions=[])
        if said.decision == "deny" or self._hooks.stop_reason is not None:
            message = f"A hook refused permission to use {call.tool.name}"
            message += f": {said.reason}" if said.reason else "."
            return PermissionResultDeny(message=message, interrupt=said.interrupt)
        return PermissionResultAllow(updated_input=said.arguments) if said.decision else None

    async def _ask(self, call: Call, tool: ToolInfo) -> PermissionResult | None:
        if not (self._can_use_tool or self._prompt_tool):
            return None
        name, arguments = call.tool.name, dict(call.arguments)
        context = ToolPermissionContext(tool_use_id=call.id, tool=tool)
        answer: object = None
        try:
            if self._can_use_tool:
                answer = await self._can_use_tool(name, copy.deepcopy(arguments), context)
            elif self._prompt_tool:
                asked = {"tool_name": name, "input": arguments, "tool_use_id": context.tool_use_id}
                answer = _read_answer(await self._host.call_tool(self._prompt_tool, asked))
        except Exception as error:
            trace = not isinstance(error, HostError)
            logger.warning("%s was denied, as asking failed: %r", name, error, exc_info=trace)
        else:
            if isinstance(answer, PermissionResultDeny):
                message = str(answer.message).strip() or f"Permission to use {name} was refused."
                return attrs.evolve(answer, message=message)
            if isinstance(answer, PermissionResultAllow) and answer.behavior == "allow":
                if isinstance(answer.updated_input, dict | None):
                    return answer
            logger.warning("%s was denied, as the answer was neither an allow nor a deny", name)
        return PermissionResultDeny(message=f"Permission to use {name} could not be obtained.")


def _read_answer(result: "mcp_types.CallToolResult") -> PermissionResult | None:
    texts = [block.text for block in result.content if block.type == "text"]
    if result.is_error:
        return None
    answer = json.loads(texts[0]) if texts else result.structured_content
    behavior = answer.get("behavior") if isinstance(answer, dict) else None
    if behavior == "allow":
        return PermissionResultAllow(updated_input=answer.get("updatedInput"))
    if behavior == "deny":
        message, interrupt = answer.get("message") or "", answer.get("interrupt") is True
        return PermissionResultDeny(message=message, interrupt=interrupt)
    return None
