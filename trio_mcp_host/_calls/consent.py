"""Decides whether a call may run, and asks for approval where that is needed.

`needs_approval` combines the policy's verdict with the answer of the `PreToolUse` hooks. If that
leaves the call open, `approved` asks the `PermissionRequest` hooks and then the caller's approver.
`toolset.py` calls both again if the tool or the policy changes before the call is sent.
"""

import logging
from typing import Any

from .._hooks import HookEvent
from .._policy.policy import Verdict
from .caller import Allow, Call, Caller, Defer, Deny
from .hook_outputs import HookAnswer
from .hooks import Hooks, names_for_hooks

logger = logging.getLogger("trio_mcp_host")


async def fire(hooks: Hooks, event: HookEvent, call: Call, **fields: Any) -> HookAnswer:
    """Run the hooks for one of the four events of a call, and return their merged answer."""
    if call.tool.server:
        fields["mcp_server"] = {"name": call.tool.server}
    fields |= {"tool_name": call.name, "tool_input": call.arguments, "tool_use_id": call.shown_id}
    return await hooks.fire(event, names_for_hooks(call.name, call.tool), **fields)


def needs_approval(call: Call, verdict: Verdict) -> bool:
    """Whether somebody must approve the call before it runs.

    A `PreToolUse` hook may ask about a call that a rule allows, and may allow a call that has no
    rule. It cannot override a denial.

    Raises:
        Denied: If a rule or a hook forbids the call.
        Deferred: If a hook has put off the decision.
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
    lacks_permission = verdict is Verdict.ASK and decision != "allow"
    return (
        lacks_permission or verdict is Verdict.CONFIRM or decision == "ask"
    ) and not call.is_approved


async def approved(caller: Caller, call: Call) -> Call:
    """Ask for approval, and return the call with the arguments that were approved.

    Raises:
        Denied: If the answer is no, or there is nobody to ask.
        Deferred: If the answer will come later.
    """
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
    """Return the call with the arguments that a hook or a person gave, if they gave any."""
    if arguments is None:
        return call
    if call.is_local and (server := call.tool.server or None) != arguments.get("server", server):
        # This call reads from a server, and only that server's rules and hooks have been applied.
        raise call.denied(f"{call.name} did not run: its server cannot be changed.")
    kept = {"server": call.tool.server} if call.is_local and call.tool.server else {}
    return call._replace(arguments=arguments | kept)


async def _ask_hooks(hooks: Hooks, call: Call) -> Allow | Deny | None:
    """Run the `PermissionRequest` hooks. Returns `None` if they leave the decision to a person."""
    said = await fire(hooks, "PermissionRequest", call, permission_suggestions=[])
    if said.decision == "deny" or hooks.stop_reason is not None:
        message = f"A hook refused permission to use {call.name}{_because(said)}"
        return Deny(message, said.interrupt)
    return Allow(said.arguments) if said.decision else None


def _because(said: HookAnswer) -> str:
    return f": {said.reason}" if said.reason else "."
