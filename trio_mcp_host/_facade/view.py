"""All that an agent or the gateway may know or ask of a host, beyond the public `Host`."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Protocol

import trio

from .._calls.hooks import Hooks
from .._config.options import HostOptions
from .._hooks import HookTable
from .._host.calls import Call, call_tool, wait_for_tools
from .._host.shared import layer_hooks
from .._host.status import ServerStatus
from .._tools.info import ToolInfo
from .._tools.search import Ranker
from .host import Host

if TYPE_CHECKING:
    import mcp_types

logger = logging.getLogger("trio_mcp_host")

MAX_SEARCH_RESULTS = 50


class ServerView(Protocol):
    status: ServerStatus
    has_resources: bool
    has_settled: bool  # It has left `pending` at least once.


class HostView:
    def __init__(self, host: Host) -> None:
        self.host = host
        self._fleet = fleet = host._fleet
        self.options = fleet.shared.options
        self.settings = fleet.shared.settings
        self.catalogue = fleet.catalogue
        self.outputs = fleet.shared.outputs
        self.for_child = fleet.shared.for_child
        self.check_open = fleet.check_open

    def hooks_with(self, own: HookTable | None) -> Hooks:
        return Hooks(layer_hooks(own, self._fleet.shared.hooks), self.settings.cwd)

    def all_options(self) -> list[HostOptions]:
        """The host's, its parent's, and so on."""
        return [fleet.shared.options for fleet in self._fleet.lineage()]

    @property
    def servers(self) -> Mapping[str, ServerView]:
        return self._fleet.servers

    def possible_owners(self, tool_name: str) -> list[str]:
        return [server.config.name for server in self._fleet.possible_owners(tool_name)]

    async def wait_settled(self, names: Iterable[str], limit: float) -> None:
        """Connect these servers, and wait until none is `pending`, or for `limit` seconds."""
        servers = [self._fleet.server(name) for name in names]
        for server in servers:
            server.want()
        for server in servers:
            if not server.session:
                await server.load_modules()
        with trio.move_on_after(limit):
            for server in servers:
                await server.wait_settled()

    async def start_if_unknown(self, name: str) -> None:
        """Start a lazy server, unless its tools turn out to be in the cache."""
        if server := self._fleet.servers.get(name):
            await server.prepared.wait()
            if not server.status.cached:
                server.want()

    def retry(self, name: str) -> None:
        """Start a server that has failed afresh, if it is ours and its entry is not at fault."""
        if (server := self._fleet.own.get(name)) and not server.config.error:
            if server.status.status in ("failed", "needs-auth"):
                server.restart()

    async def wait_refreshed(self, name: str) -> None:
        """If the server has said that its tools changed, wait for the new list."""
        if server := self._fleet.servers.get(name):
            await server.wait_refreshed()

    async def search(
        self, query: str, limit: int, may_see: Callable[[ToolInfo], bool], ranker: Ranker | None
    ) -> list[ToolInfo]:
        index, limit = self.catalogue.index, min(limit, MAX_SEARCH_RESULTS)
        if ranker:
            try:
                with trio.fail_after(self.settings.mcp_timeout):
                    return await index.search_with(ranker, query, limit, may_see)
            except Exception as error:
                logger.warning("the ranker failed, so keywords alone decide: %r", error)
        return index.search(query, limit, may_see)

    async def embed_in_background(self, ranker: object) -> None:
        """Run until cancelled, so that an `EmbeddingRanker` has its vectors before a search."""
        # By name, since the asyncio and synchronous doors hand over a proxy.
        if embed := getattr(ranker, "_embed_in_background", None):
            shared = self._fleet.shared
            folder = shared.cache_folder.path if self.settings.discovery_cache else None
            with shared.tool_changes.watch() as changes:
                await embed(lambda: self.catalogue.tools, changes, folder)

    async def find_tool(
        self, name: str, may_start: Callable[[str], bool], could_run: Callable[[ToolInfo], bool]
    ) -> ToolInfo:
        """The tool as its server lists it now, since rules must not go by an old list's hints.

        No server is started for a tool that could not run anyway.
        """
        fleet = self._fleet
        for owner in fleet.possible_owners(name):
            if not owner.session and may_start(owner.config.name):
                await owner.load_modules()
        since = trio.current_time()
        if tool := self.catalogue.tools.get(name):
            server = fleet.server(tool.server)
            if server.session or not could_run(tool):
                return tool
            await wait_for_tools(server, f"Tool {tool.tool!r}", since)
        owners = [s for s in fleet.possible_owners(name) if may_start(s.config.name)]
        return await fleet.find_tool(name, owners, since)

    async def call_tool(self, call: Call) -> "mcp_types.CallToolResult":
        server = self._fleet.server(call.tool.server)
        self._fleet.identify(call.caller, server)
        return await call_tool(server, call)
