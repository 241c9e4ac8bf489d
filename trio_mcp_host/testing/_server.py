"""An in-process server for tests, which can be slow, hang or crash on Trio's clock."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import trio

from .._config.servers import Scope, ServerConfig, ServerType, StandIn
from .._host.sdk_server import SdkMcpTool, ToolServer
from .._json import JsonObject
from .._jsonrpc.failures import AuthNeeded, ConnectionLost
from .._marks import runs_on_trio
from .._transports.in_process import Incoming


class FakeServer(ToolServer, StandIn):
    """An entry for `mcp_servers` that runs in process, and behaves like a real server.

    `ready_after`, `down` and `needs_auth` are also attributes, which a test may change at any time.

    Args:
        tools: Tools made with `tool`. By default they are `echo(text)`, `sleep(seconds)` and
            `crash()`.
        ready_after: Seconds from each start until the server answers. `math.inf` makes it hang.
        down: Refuse connections.
        needs_auth: Ask for a sign-in, as with HTTP 401.
        type: The transport that the host should take it to have, such as `"stdio"` or `"http"`.
        scope: Where the host should take its entry to come from. `"project"` is `.mcp.json`, whose
            servers connect in the background.
        url: The address that it should seem to have. With one, its tools are cached.
        always_load, share, disabled: As in any entry.
        timeout: The deadline for its calls in milliseconds, as in any entry.

    Attributes:
        starts: The time on Trio's clock of each attempt to connect.
        calls: Each `(tool, arguments)` that has reached the server.

    Example:
        async with open_host(HostOptions(mcp_servers={"db": FakeServer(ready_after=2)})) as host:
            await host.call_tool("mcp__db__echo", {"text": "hi"})
    """

    def __init__(
        self,
        tools: Sequence[SdkMcpTool] | None = None,
        *,
        ready_after: float = 0,
        down: bool = False,
        needs_auth: bool = False,
        type: ServerType = "stdio",
        scope: Scope = "dynamic",
        url: str = "",
        always_load: bool = False,
        share: bool | None = None,
        timeout: float | None = None,
        disabled: bool = False,
    ) -> None:
        super().__init__("fake", "1.0.0", self._default_tools() if tools is None else tools)
        self.ready_after = ready_after
        self.down = down
        self.needs_auth = needs_auth
        self.starts: list[float] = []
        self.calls: list[tuple[str, Mapping[str, Any]]] = []
        self._open: dict[trio.CancelScope, Callable[[JsonObject], None]] = {}
        self._fields: dict[str, Any] = {
            "type": type,
            "scope": scope,
            "url": url,
            "always_load": always_load,
            "share": share,
            "timeout": timeout and timeout / 1000,
            "disabled": disabled,
        }

    @property
    def connections(self) -> int:
        """How many connections to the server are open."""
        return len(self._open)

    def crash(self) -> None:
        """Drop every connection, as a process that is killed does."""
        for scope in list(self._open):
            self._on_trio(scope.cancel)

    def set_tools(self, tools: Sequence[SdkMcpTool]) -> None:
        """Replace the server's tools, and notify every connected host.

        Args:
            tools: The new tools, made with `tool`.
        """
        self._set_tools(tools)
        for send in list(self._open.values()):
            self._on_trio(send, {"jsonrpc": "2.0", "method": "notifications/tools/list_changed"})

    def _on_trio(self, function: Callable[..., object], *arguments: object) -> None:
        """Call `function` in Trio's thread. A test that uses `aio` or `sync` is in another one."""
        if trio.lowlevel.in_trio_run():
            function(*arguments)
        else:
            trio.from_thread.run_sync(function, *arguments, trio_token=self._token)

    def _as_config(self, name: str) -> ServerConfig:
        return ServerConfig(name=name, instance=self, **self._fields)

    async def _serve(
        self, incoming: trio.MemoryReceiveChannel[Incoming], send: Callable[[JsonObject], None]
    ) -> None:
        """Serve one connection, unless the server is set to be down or to need a login."""
        self.starts.append(trio.current_time())
        self._token = trio.lowlevel.current_trio_token()
        if self.down:
            raise ConnectionLost(
                "the connection was refused", kind="connection-refused", transient=True
            )
        if self.needs_auth:
            raise AuthNeeded("it answered HTTP 401 Unauthorized", "Bearer")
        # Calls are recorded as they arrive, but are served only after `ready_after`.
        backlog, when_ready = trio.open_memory_channel[Incoming](math.inf)

        async def boot(serve: Callable[..., Any]) -> None:
            await trio.sleep(self.ready_after)
            await serve(when_ready, send)

        async with trio.open_nursery() as nursery:
            self._open[nursery.cancel_scope] = send
            try:
                nursery.start_soon(boot, super()._serve)
                async for message in incoming:
                    if message.get("method") == "tools/call":
                        params = message["params"]
                        self.calls.append((params["name"], params.get("arguments", {})))
                    backlog.send_nowait(message)
            finally:
                del self._open[nursery.cancel_scope]
            nursery.cancel_scope.cancel()

    def _default_tools(self) -> list[SdkMcpTool]:
        """Return `echo`, `sleep` and `crash`."""

        @runs_on_trio
        async def echo(arguments: Mapping[str, str]) -> str:
            await trio.lowlevel.checkpoint()
            return arguments["text"]

        @runs_on_trio
        async def sleep(arguments: Mapping[str, float]) -> str:
            await trio.sleep(arguments["seconds"])
            return "Done."

        @runs_on_trio
        async def crash(arguments: object) -> str:
            self.crash()
            await trio.sleep_forever()

        def schema(**types: str) -> dict[str, Any]:
            properties = {name: {"type": kind} for name, kind in types.items()}
            return {"type": "object", "properties": properties, "required": list(types)}

        read_only = {"readOnlyHint": True}
        return [
            SdkMcpTool("echo", "Return the text.", schema(text="string"), echo, read_only),
            SdkMcpTool("sleep", "Wait a while.", schema(seconds="number"), sleep, read_only),
            SdkMcpTool("crash", "Make the server crash.", schema(), crash),
        ]
