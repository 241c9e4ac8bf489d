"""All the servers of one host. `Host` is its public face, and `HostView` the agent's."""

import collections
import contextlib
import difflib
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import trio

from .._concurrency import context_key, hidden_nursery
from .._config.options import HostOptions
from .._config.servers import ServerConfig
from .._config.settings import Settings
from .._errors import CallError, ClosedError, HostError, UnknownNameError
from .._protocol.callbacks import answerers_for
from .._protocol.origin import Origin
from .._tools.info import ToolInfo
from .._tools.names import could_belong_to
from .calls import wait_for_tools
from .shared import Shared
from .startup import Startup, start_up
from .supervisor import Supervisor

_MAX_SUGGESTED_FROM = 500


@contextlib.asynccontextmanager
async def open_fleet(
    options: HostOptions,
    settings: Settings,
    configs: Sequence[ServerConfig],
    parent: "Fleet | None",
) -> AsyncIterator["Fleet"]:
    if parent:
        parent.check_open()
    shared = Shared(options, settings, parent.shared if parent else None)
    try:
        async with hidden_nursery() as nursery:
            fleet = Fleet(shared, nursery, parent)
            try:
                fleet.loaded = {config.name: config for config in configs}
                servers = [fleet.start(config) for config in configs]
                prompt_tool = options._prompt_tool()
                fleet.startup = await start_up(
                    servers, shared.status_changes, settings, prompt_tool
                )
                yield fleet
                # An error or a cancellation skips this, and the nursery then hurries everyone.
                await fleet.close()
            finally:
                fleet.leave()
                shared.credentials.hurry()
    finally:
        await shared.aclose()


class Fleet:
    def __init__(self, shared: Shared, nursery: trio.Nursery, parent: "Fleet | None") -> None:
        self.shared = shared
        self.catalogue = shared.catalogue
        self.own: dict[str, Supervisor] = {}
        inherited: Any = parent and parent.servers
        self.servers: Mapping[str, Supervisor] = (
            collections.ChainMap(self.own, inherited) if parent else self.own
        )
        self.loaded: dict[str, ServerConfig] = {}  # As the options and the files last gave them.
        self.reloading = trio.Lock()
        self.startup = Startup(duration=0, waits=())
        self.is_closed = False
        self._nursery = nursery
        self._parent = parent
        self._children: set[Fleet] = set()
        if parent:
            parent._children.add(self)

    def lineage(self) -> Iterator["Fleet"]:
        fleet: Fleet | None = self
        while fleet:
            yield fleet
            fleet = fleet._parent

    def start(self, config: ServerConfig) -> Supervisor:
        self.check_open()
        self.catalogue.server_names.add(config.name)
        server = self.own[config.name] = Supervisor(config, self.shared)
        self._nursery.start_soon(server.run, name=f"MCP server {config.name!r}")
        return server

    def add(self, config: ServerConfig) -> Supervisor:
        """Start a server on a host that is open, and tell its watchers."""
        hidden = self.servers.get(config.name)
        server = self.start(config)
        self._announce(server, hidden)
        return server

    def remove(self, name: str) -> Supervisor:
        removed = self.own_server(name)
        del self.own[name]
        removed.disable("it was removed")
        removed.retire("it was removed")
        self.catalogue.forget(name)
        if uncovered := self.servers.get(name):
            self._announce(uncovered, uncovered)
        return removed

    def _announce(self, server: Supervisor, inherited: Supervisor | None) -> None:
        name = server.config.name
        self.shared.status_changes.publish(name, server.status)
        if inherited and inherited.status.tools:
            self.shared.tool_changes.publish(name, name)

    async def close(self) -> None:
        servers = self._retire_all("the host closed")
        with trio.move_on_after(self.shared.grace.total):
            for server in servers:
                await server.gone.wait()

    def leave(self) -> None:
        """The block is ending. The nursery sees to our own servers, but not to a child's."""
        self.is_closed = True
        if self._parent:
            self._parent._children.discard(self)
        for child in self._children:
            child._retire_all("its parent host was stopped")

    def _retire_all(self, reason: str) -> list[Supervisor]:
        self.is_closed = True
        for server in self.own.values():
            server.retire(reason)
        theirs = [server for child in self._children for server in child._retire_all(reason)]
        return [*self.own.values(), *theirs]

    def check_open(self) -> None:
        if self.is_closed:
            raise ClosedError("the host has closed")

    def server(self, name: str) -> Supervisor:
        if (server := self.servers.get(name)) is None:
            raise UnknownNameError(f"there is no server named {name!r}{_hint(name, self.servers)}")
        if self.is_closed and name not in self.own:  # Our own say for themselves that they are.
            self.check_open()
        return server

    def own_server(self, name: str) -> Supervisor:
        """For a command, which one user's host must not give to everybody's server."""
        server = self.server(name)
        if name not in self.own:
            raise HostError(f"server {name!r} is the parent host's, so only that can change it")
        return server

    def identify(self, caller: Origin, server: Supervisor) -> Origin:
        """Fill in what this host and `server` know of a call that is made from this task."""
        caller.idle = server.idle_timeout
        # The application knows a user by a child host, or else by context variables.
        if self._parent:
            caller.share = self
            own = answerers_for(self.shared.on_elicitation, self.shared.on_sampling)
            caller.answerers = {**own, **caller.answerers}
        elif server.config.is_remote:  # Only there do users wait for their turn.
            caller.share = context_key(caller.context)
        caller.user = (self, caller.user or context_key(caller.context))
        return caller

    def possible_owners(self, tool_name: str) -> list[Supervisor]:
        return [s for name, s in self.servers.items() if could_belong_to(tool_name, name)]

    async def find_tool(self, name: str, owners: Sequence[Supervisor], since: float) -> ToolInfo:
        """Wait for those of `owners` that may yet list `name`. If one cannot, say why."""
        await trio.lowlevel.checkpoint()
        failure = None
        for server in sorted(owners, key=lambda server: -len(server.config.name)):
            if not self.catalogue.find(name):
                try:
                    await wait_for_tools(server, f"Tool {name!r}", since)
                except CallError as error:
                    failure = error
        if tool := self.catalogue.find(name):
            return tool
        known = [tool.name for server in owners for tool in server.status.tools]
        raise failure or UnknownNameError(f"there is no tool named {name!r}{_hint(name, known)}")


def _hint(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name[:100], list(known)[:_MAX_SUGGESTED_FROM], 1)
    return f"; did you mean {close[0]!r}?" if close else ""
