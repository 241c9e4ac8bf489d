"""The question before a call that no rule allows."""

import json
import os
import shlex
import sys
from typing import Any

import trio
from rich.text import Text

from trio_mcp_host import PermissionResultAllow, PermissionResultDeny, ToolPermissionContext

from .terminal import Terminal
from .text import exact, one_line

MAX_ANSWER = 4096


class Approval:
    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._always: set[str] = set()

    async def decide(
        self, name: str, arguments: dict[str, Any], context: ToolPermissionContext
    ) -> PermissionResultAllow | PermissionResultDeny:
        await trio.lowlevel.checkpoint()
        tool = context.tool
        if tool.name in self._always and not tool.needs_a_person:
            return PermissionResultAllow()
        if not (self._terminal.err.is_terminal and sys.stdin.isatty()):
            if tool.needs_a_person:
                way_out = "Its server wants a person to confirm each call."
            else:
                way_out = f"To allow it, add: --allow {shlex.quote(tool.name)}"
            self._terminal.warn(f"{name} was denied, with no terminal to ask on\n{way_out}")
            return PermissionResultDeny(message=f"Permission to use {name} has not been granted.")

        self._terminal.hide()
        shown = exact(json.dumps(arguments, indent=2, ensure_ascii=False))
        heading = Text.assemble(("\n? ", "bold yellow"), "The agent wants to call ", (name, "bold"))
        self._terminal.tell(heading, *(Text(f"  {line}") for line in shown.split("\n")))
        choices = ["yes", "no"] if tool.needs_a_person else ["yes", "no", "always"]
        # The name is said again, as a long input may have pushed it off the screen.
        answer = await self._choose(f"Allow {name}?", choices)
        if answer == "no":
            return PermissionResultDeny(message="The user declined this call.")
        if answer == "always":
            self._always.add(tool.name)
        self._terminal.show_busy(lambda: Text(one_line(name), "dim"))
        return PermissionResultAllow()

    async def _choose(self, question: str, choices: list[str]) -> str:
        keys = ", ".join(f"[{choice[0]}]{choice[1:]}" for choice in choices)
        while True:
            _forget_typeahead()
            prompt = Text.assemble((question, "bold"), f" {keys.replace('[n]', '[N]')}: ")
            self._terminal.tell(prompt, end="")
            line = b""
            try:
                line = await trio.to_thread.run_sync(
                    os.read, sys.stdin.fileno(), MAX_ANSWER, abandon_on_cancel=True
                )
            finally:
                if not line.endswith(b"\n"):  # Ctrl-C or Ctrl-D.
                    self._terminal.tell(Text())
            typed = line.decode(errors="replace").strip().lower() or "no"
            for choice in choices:
                if typed in (choice, choice[0]):
                    return choice


def _forget_typeahead() -> None:
    """A key that was pressed before the question appeared is no answer to it."""
    if sys.platform != "win32":
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)
