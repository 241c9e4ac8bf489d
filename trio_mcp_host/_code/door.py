"""What differs between a conversation's programs and those of a gateway's client."""

import abc

from .._calls.caller import Call
from .._calls.toolset import Toolset
from .._errors import HostError
from .._json import JsonObject
from .steps import ProgramCall


class Door(abc.ABC):
    search_name: str  # Of the local tool that searches.
    example_name: str  # How the caller spells a server's tool.

    def issued(self, name: str) -> str:
        """The host's name for the tool that a program calls `name`."""
        return name

    @abc.abstractmethod
    async def find(
        self, toolset: Toolset, asked: ProgramCall, arguments: JsonObject, id: str
    ) -> Call:
        """Raises `HostError` for a tool that a program may not call."""

    def obstacle(self) -> str | None:
        """Why no more calls may begin, if that is so."""
        return None

    async def announce(
        self, within: str, id: str, asked: ProgramCall, arguments: JsonObject
    ) -> None:
        """Awaited before a call is looked up. `conclude` follows, even if this is cancelled."""
        return

    def conclude(self, within: str, id: str, outcome: JsonObject | HostError) -> None:
        return

    async def finish(self) -> None:
        """Awaited before the program's result is given."""
        return
