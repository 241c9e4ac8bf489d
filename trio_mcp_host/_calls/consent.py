"""Whether a call may run: what its verdict means, given what the hooks said, and who is asked."""

import logging
from typing import Any

from .._hooks import HookEvent
from .._policy.policy import Verdict
from .caller import Allow, Call, Caller, Defer, Deny
from .hook_outputs import HookAnswer
from .hooks import Hooks, names_for_hooks

logger = logging.getLogger("trio_mcp_host")


async def fire(hooks: Hooks, event: HookEvent, call: Call, **fields: Any) -> HookAnswer:
    """Call the hooks for one of the four events of a call."""
    if call.tool.server:
        fields["mcp_server"] = {"name": call.tool.server}
    fields |= {"tool_name": call.name, "tool_input": call.arguments, "tool_use_id": call.shown_id}
    return await hooks.fire(event, names_for_hooks(call.name, call.tool), **fields)


def needs_approval(call: Call, verdict: Verdict) -> bool:
    """Raises `Denied` if no approval could help, or `Deferred` if a hook wants it to come later.

    A `PreToolUse` hook may ask where a rule allows, and allow where none does. It lifts no denial.
    """
    decision = call.hooks_said.decision
    if decision == "deny":
        raise call.denied(f"A PreToolUse hook blocked {call.name}{_because(call.hooks_said)}")
    if verdict is Verdict.HIDE:
        raise call.denied(f"Permission to use {call.name} is denied.")
    if verdict is Verdict.DENY:
        raise call.denied(f"{call.name} is not read-only, and this is plan mode.")
    if decision == "defer":
        raise call.deferred(call.hooks_said.reason)
    is_open = verdict is Verdict.ASK and decision != "allow"
    return (is_open or verdict is Verdict.CONFIRM or decision == "ask") and not call.is_approved


async def approved(caller: Caller, call: Call) -> Call:
    """The call as it was approved. Raises `Denied` if it was not, or if nobody can be asked."""
    answer: Allow | Deny | Defer | None = None
    if caller.approver:
        answer = await _ask_hooks(caller.hooks, call)
        if answer is None and caller.approver.ask:
            answer = await caller.approver.ask(call)
    if isinstance(answer, Allow):
        return with_arguments(call, answer.arguments)._replace(is_approved=True)
    if isinstance(answer, Deny):
        raise call.denied(answer.message, interrupt=answer.interrupt)
    if isinstance(answer, Defer):
        raise call.deferred()
    if call.hooks_said.decision == "ask":
        message = f"A hook wants {call.name} confirmed, and there is nobody to ask"
        raise call.denied(f"{message}{_because(call.hooks_said)}")
    if call.tool.needs_a_person:
        logger.warning("%s was denied: it needs a person, so pass can_use_tool", call.name)
    else:
        rule = call.tool.name
        logger.warning("%s was denied; to allow it, add %r to allowed_tools", call.name, rule)
    raise call.denied(f"Permission to use {call.name} has not been granted.")


def with_arguments(call: Call, arguments: dict[str, Any] | None) -> Call:
    """The call with the arguments that a hook or a person put in place of its own, if any."""
    if arguments is None:
        return call
    if call.is_local and (server := call.tool.server or None) != arguments.get("server", server):
        # The rules and the hooks that have been consulted are not those of the other server.
        raise call.denied(f"{call.name} did not run: its server cannot be changed.")
    kept = {"server": call.tool.server} if call.is_local and call.tool.server else {}
    return call._replace(arguments=arguments | kept)


async def _ask_hooks(hooks: Hooks, call: Call) -> Allow | Deny | None:
    said = await fire(hooks, "PermissionRequest", call, permission_suggestions=[])
    if said.decision == "deny" or hooks.stop_reason is not None:
        message = f"A hook refused permission to use {call.name}{_because(said)}"
        return Deny(message, said.interrupt)
    return Allow(said.arguments) if said.decision else None


def _because(said: HookAnswer) -> str:
    return f": {said.reason}" if said.reason else "."
