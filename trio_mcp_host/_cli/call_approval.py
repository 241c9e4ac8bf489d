"""This module asks the user of `run` whether the agent may make a tool call."""

import shlex
from typing import TYPE_CHECKING, Any

from .questions import announce, choose, show_exactly
from .terminal import Terminal

if TYPE_CHECKING:
    from trio_mcp_host import PermissionResult, ToolPermissionContext


class CallApproval:
    """Decides on the tool calls that no rule allows, by asking the user.

    It also handles a resumed conversation in which a call was deferred and is still waiting for an
    answer. The user can leave that call waiting, and no other.
    """

    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._always: set[str] = set()
        self._expects_waiting = False
        self._waiting: str | None = None  # The id of the waiting call.

    def expect_waiting_call(self) -> None:
        """Treat the next call that `before_call` sees as the one that is waiting."""
        self._expects_waiting = True

    async def ask_to_decline(self) -> bool:
        """Ask whether to decline a waiting call whose tool is no longer available."""
        self._expects_waiting = False
        async with self._terminal.interview():
            answer = await choose(self._terminal, "Decline it and go on?", ["yes", "no"], "no")
        return answer == "yes"

    async def before_call(self, call: object, tool_use_id: str | None, context: object) -> Any:
        """A `PreToolUse` hook that has the user asked about the waiting call, whatever rules say.

        The waiting call is recognised by being the first to reach this hook. Its stored id cannot
        be used, as the id changes if the call's tool has changed.
        """
        if self._expects_waiting:
            self._expects_waiting, self._waiting = False, tool_use_id
            if self._terminal.can_ask:
                return {"hookSpecificOutput": {"permissionDecision": "ask"}}
        return {}

    async def decide(
        self, name: str, arguments: dict[str, Any], context: "ToolPermissionContext"
    ) -> "PermissionResult":
        """The agent's `can_use_tool` callback. With no terminal, a new call is denied."""
        # Imported late: these names load the agent, which other commands do not need.
        from trio_mcp_host import PermissionResultAllow, PermissionResultDefer, PermissionResultDeny

        terminal, tool = self._terminal, context.tool
        can_wait = context.tool_use_id == self._waiting
        async with terminal.interview():
            if tool.name in self._always and not tool.needs_a_person:
                return PermissionResultAllow()
            if not terminal.can_ask:
                if tool.needs_a_person:
                    way_out = "Its server, or a config file, wants a person to confirm each call."
                else:
                    way_out = f"To allow it, add: --allow {shlex.quote(tool.name)}"
                fate = "is not approved" if can_wait else "was denied"
                terminal.warn(f"{name} {fate}, with no terminal to ask on\n{way_out}")
                if can_wait:
                    return PermissionResultDefer()
                return PermissionResultDeny(
                    message=f"Permission to use {name} has not been granted."
                )

            announce(terminal, "The agent wants to call ", (name, "bold"))
            show_exactly(terminal, arguments)
            choices = ["yes", "no"] if tool.needs_a_person else ["yes", "no", "always"]
            choices += ["later"] * can_wait
            # The question repeats the name, as a long input may have pushed it off the screen.
            answer = await choose(terminal, f"Allow {name}?", choices, "no")
            if can_wait and answer in ("later", None):
                return PermissionResultDefer()
            if answer == "always":
                self._always.add(tool.name)
            if answer in ("yes", "always"):
                return PermissionResultAllow()
            return PermissionResultDeny(message="The user declined this call.")
