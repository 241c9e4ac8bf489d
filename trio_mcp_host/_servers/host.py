"""`open_host` and the `Host`: many servers, under one nursery."""

import contextlib
import difflib
from collections.abc import AsyncIterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import mcp_types
import trio

from .._config.entries import parse_code_entry
from .._config.options import HostOptions
from .._config.servers import ServerConfig, ServerEntry
from .._config.settings import Settings, read_settings
from .._config.sources import load_servers
from .._errors import ConfigError, HostError, UnknownNameError
from .._support.concurrency import hidden_nursery, off_loop
from .._tools.info import ToolInfo
from .._tools.names import could_belong_to
from .._transports.peer import OnProgress
from .calls import call
from .session import Session
from .shared import Shared
from .startup import Startup, start_up
from .status import ServerStatus
from .supervisor import Supervisor


def open_host(options: HostOptions | None = None) -> contextlib.AbstractAsyncContextManager["Host"]:
    """Start every server, and enter once the start-up waits are over.

    A server that fails shows in `Host.servers` and raises nothing. When the block ends, however
    it ends, no server is left running.
    """
    return _open_host(options or HostOptions())


@contextlib.asynccontextmanager
async def _open_host(options: HostOptions) -> AsyncIterator["Host"]:
    settings = read_settings(options)
    async with run_host(options, settings, await read_servers(options, settings)) as host:
        yield host


async def read_servers(options: HostOptions, settings: Settings) -> list[ServerConfig]:
    return await off_loop(lambda: load_servers(options, settings), abandon_on_cancel=True)


@contextlib.asynccontextmanager
async def run_host(
    options: HostOptions, settings: Settings, configs: Sequence[ServerConfig]
) -> AsyncIterator["Host"]:
    shared = Shared(options, settings)
    try:
        async with hidden_nursery() as nursery:
            host = Host(shared, nursery)
            try:
                servers = [host._start(config) for config in configs]
                prompt_tool = options._prompt_tool()
                host._startup = await start_up(servers, shared.board, settings, prompt_tool)
                yield host
                # An error or a cancellation skips this, and the nursery then hurries everyone.
                await host._close()
            finally:
                host._closed = True
                shared.credentials.hurry()
    finally:
        shared.board.close()
        await shared.guard.aclose()
        await shared.outputs.aclose()


class Host:
    """The servers that `open_host` runs. Any number of tasks may use it at once."""

    def __init__(self, shared: Shared, nursery: trio.Nursery) -> None:
        self._shared = shared
        self._nursery = nursery
        self._servers: dict[str, Supervisor] = {}
        self._startup = Startup(duration=0, waits=())
        self._closed = False

    def __repr__(self) -> str:
        return f"<Host { ({name: s.status for name, s in self.servers.items()}) }>"

    def _start(self, config: ServerConfig) -> Supervisor:
        server = self._servers[config.name] = Supervisor(config, self._shared)
        self._nursery.start_soon(server.run, name=f"MCP server {config.name!r}")
        return server

    async def _close(self) -> None:
        self._closed = True
        for server in self._servers.values():
            server.retire("the host closed")
        with trio.move_on_after(self._shared.grace.total):
            for server in list(self._servers.values()):
                await server.gone.wait()

    def _server(self, name: str) -> Supervisor:
        if name not in self._servers:
            close = difflib.get_close_matches(name, self._servers, 1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise UnknownNameError(f"there is no server named {name!r}{hint}")
        return self._servers[name]

    def _check_open(self) -> None:
        if self._closed:
            raise HostError("the host has closed")

    # Status

    @property
    def servers(self) -> Mapping[str, ServerStatus]:
        """Every server's status, by name. A snapshot."""
        return MappingProxyType({name: server.status for name, server in self._servers.items()})

    @property
    def tools(self) -> Mapping[str, ToolInfo]:
        """Every tool, by issued name, those from the cache included. A snapshot."""
        return self._shared.catalogue.tools

    @property
    def startup(self) -> Startup:
        """Which servers start-up waited for, why, and for how long."""
        return self._startup

    async def wait_ready(self, server: str) -> ServerStatus:
        """Connect `server` if it is not yet connecting, and wait until it is not `pending`."""
        return await self._server(server).wait_settled()

    @contextlib.asynccontextmanager
    async def watch(self) -> AsyncIterator[trio.abc.ReceiveChannel[ServerStatus]]:
        """Every change of status from now on, in order. A slow reader holds up no server."""
        with self._shared.board.watch() as changes:
            yield changes

    # Live control

    async def add_server(self, name: str, config: ServerEntry) -> ServerStatus:
        """Start another server, and return its status once it has settled."""
        await trio.lowlevel.checkpoint()
        self._check_open()
        if name in self._servers:
            raise ConfigError(f"there is already a server named {name!r}; remove it first")
        server = self._start(parse_code_entry(name, config, self._shared.settings))
        self._shared.board.publish(server.status)
        return await server.wait_settled()

    async def remove_server(self, server: str) -> None:
        """Stop `server` and forget it. Watchers last see it as `disabled`."""
        await trio.lowlevel.checkpoint()
        removed = self._server(server)
        del self._servers[server]
        removed.disable("it was removed")
        removed.retire("it was removed")
        await removed.wait_closed()

    async def reconnect(self, server: str) -> ServerStatus:
        """Start `server` afresh, whatever its status, and return that once it has settled."""
        await trio.lowlevel.checkpoint()
        self._check_open()
        target = self._server(server)
        target.restart()
        return await target.wait_settled()

    async def set_enabled(self, server: str, enabled: bool) -> ServerStatus:
        """Start a disabled server, or stop one and withdraw its tools."""
        await trio.lowlevel.checkpoint()
        self._check_open()
        target = self._server(server)
        if not enabled:
            target.disable("it was disabled")
            await target.wait_closed()
            return target.status
        if target.status.status == "disabled":
            target.restart()
        return await target.wait_settled()

    # Tools

    def search_tools(self, query: str, max_results: int = 5) -> list[ToolInfo]:
        """The best matches for keywords, `+word` (required) or `select:name,name`."""
        return self._shared.catalogue.index.search(query, max_results)

    async def call_tool(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        on_progress: OnProgress | None = None,
    ) -> mcp_types.CallToolResult:
        """Call `mcp__<server>__<tool>`. No permission rule or output limit applies.

        A tool that reports an error returns normally, with `is_error` set. `CallError` means that
        there is no result. `on_progress(progress, total, message)` is awaited in this task.
        """
        since = trio.current_time()
        tool = self._shared.catalogue.tools.get(name) or await self._find_tool(name, since)
        return await self._call(tool, arguments or {}, on_progress, since)

    async def _call(
        self,
        tool: ToolInfo,
        arguments: Mapping[str, Any],
        progress: OnProgress | None,
        since: float,
    ) -> mcp_types.CallToolResult:
        server = self._server(tool.server)
        return await call(
            server,
            f"Tool {tool.tool!r}",
            lambda session: session.call_tool(tool.tool, arguments, server.idle_timeout, progress),
            since,
        )

    async def _find_tool(self, name: str, since: float) -> ToolInfo:
        """Wait for the servers that may yet list `name`. If one cannot, say why."""
        await trio.lowlevel.checkpoint()
        find = self._shared.catalogue.find
        failure = None
        for server in sorted(self._servers.values(), key=lambda s: -len(s.config.name)):
            if could_belong_to(name, server.config.name) and not find(name):
                try:
                    await _wait_for_list(server, name, since)
                except HostError as error:
                    failure = error
        if tool := find(name):
            return tool
        raise failure or UnknownNameError(
            f"there is no tool named {name!r}; `Host.tools` has the names"
        )

    # Resources and prompts. A server that has none gives empty lists.

    async def list_resources(self, server: str) -> list[mcp_types.Resource]:
        """The resources that `server` lists."""
        return await call(self._server(server), "Listing resources", Session.list_resources)

    async def list_resource_templates(self, server: str) -> list[mcp_types.ResourceTemplate]:
        """The URI templates under which `server` has more resources."""
        return await call(
            self._server(server), "Listing templates", Session.list_resource_templates
        )

    async def read_resource(self, server: str, uri: str) -> mcp_types.ReadResourceResult:
        """The contents of one of `server`'s resources."""
        return await call(
            self._server(server), "Reading a resource", lambda s: s.read_resource(uri)
        )

    async def list_prompts(self, server: str) -> list[mcp_types.Prompt]:
        """The prompts that `server` lists."""
        return await call(self._server(server), "Listing prompts", Session.list_prompts)

    async def get_prompt(
        self, server: str, name: str, arguments: Mapping[str, str] | None = None
    ) -> mcp_types.GetPromptResult:
        """One of `server`'s prompts, filled in with `arguments`."""
        return await call(
            self._server(server),
            f"Prompt {name!r}",
            lambda session: session.get_prompt(name, arguments or {}),
        )


async def _wait_for_list(server: Supervisor, tool: str, since: float) -> None:
    await call(server, f"Tool {tool!r}", lambda session: server.wait_refreshed(), since)
