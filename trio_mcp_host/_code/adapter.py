"""Defines the part of code mode that the agent and the gateway each implement in their own way."""

import abc

from .._calls.caller import Call
from .._calls.toolset import Toolset
from .._errors import HostError
from .._json import JsonObject
from .steps import ProgramCall


class ProgramAdapter(abc.ABC):
    """Connects a program to its caller: finds the tools that it calls, and reports those calls.

    For each call, `announce`, `find` and `conclude` are called in that order. In the methods, `id`
    is the id of the program's call, and `within` is the id of the `RunCode` call.
    """

    search_name: str  # The name of the local tool that `search_tools` calls.
    example_name: str  # How this caller spells a tool's name, for the description of `RunCode`.

    def issued(self, name: str) -> str:
        """Return the issued name of the tool that a program calls `name`."""
        return name

    @abc.abstractmethod
    async def find(
        self, toolset: Toolset, asked: ProgramCall, arguments: JsonObject, id: str
    ) -> Call:
        """Look up the tool. Raises `HostError` if there is none, or a program may not call it."""

    def obstacle(self) -> str | None:
        """Return the reason why the program must stop now, or `None` if it may go on."""
        return None

    async def announce(
        self, within: str, id: str, asked: ProgramCall, arguments: JsonObject
    ) -> None:
        """Report that a call begins. `conclude` follows, even if this is cancelled."""
        return

    def conclude(self, within: str, id: str, outcome: JsonObject | HostError) -> None:
        """Report a call's result or error."""
        return

    async def finish(self) -> None:
        """Finish reporting. This is awaited after the last call, before `RunCode` returns."""
        return
