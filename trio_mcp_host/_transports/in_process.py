"""This transport runs a server in the host's own process, as tasks of its connection.

The server is a `LocalServer`: either one from `create_sdk_mcp_server`, or an adapter around a
server object of the `mcp` or `fastmcp` package. Each request is handled with the context variables
of the task that sent it.
"""

import abc
import contextvars
import json
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any

import trio

from .._concurrency import is_instance_of, leaves_of, preload
from .._context import callers_loop, on_callers_loop
from .._json import JsonObject
from .._jsonrpc.failures import ConnectionLost
from .._jsonrpc.transport import Grace, QueueingTransport, Receiver, ServerEndpoint

if TYPE_CHECKING:
    from mcp.server import Server
    from mcp.server.mcpserver import MCPServer


class Incoming(dict[str, Any]):
    """A message for the server, with the sender's context variables for its handler."""

    context: contextvars.Context


class LocalServer(abc.ABC):
    """The server's side of an in-process connection."""

    @abc.abstractmethod
    async def _serve(
        self, incoming: trio.MemoryReceiveChannel[Incoming], send: Callable[[JsonObject], None]
    ) -> None:
        """Serve one connection until `incoming` ends. An earlier return counts as a crash."""


class InProcessTransport(QueueingTransport):
    """Connects to a server that is an object in this process, and runs it in a task."""

    def __init__(self, endpoint: ServerEndpoint, peer: Receiver) -> None:
        super().__init__(endpoint, peer)
        self._to_server, self._incoming = trio.open_memory_channel[Incoming](0)
        self._ended = trio.Event()
        # The sender's context for each request that is not yet sent.
        self._contexts: dict[int | None, contextvars.Context] = {}

    def send(self, message: JsonObject, headers: Mapping[str, str], request: int | None) -> None:
        super().send(message, headers, request)
        if request is not None:
            self._contexts[request] = contextvars.copy_context()

    def withdraw(self, request: int) -> bool:
        self._contexts.pop(request, None)
        return super().withdraw(request)

    async def run(self) -> None:
        lost = ConnectionLost("it stopped", transient=True)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._write)
                await _adapt(self._endpoint.config.instance)._serve(
                    self._incoming, self._peer.route
                )
                nursery.cancel_scope.cancel()
        except* Exception as group:
            error = next(leaves_of(group))
            crash = ConnectionLost(f"it raised {type(error).__name__}: {error}")
            lost = error if isinstance(error, ConnectionLost) else crash
        finally:
            self._ended.set()
        self._peer.close(lost)

    async def _write(self) -> None:
        # Parsing the JSON gives the server its own copy, with only what a real transport could
        # carry.
        while True:
            request, data = await self._next_unsent()
            message = Incoming(json.loads(data))
            message.context = self._contexts.pop(request, contextvars.copy_context())
            # Under `aio`, the handler must run on the asyncio loop that the server belongs to, even
            # if the call came from another loop.
            if loop := callers_loop.get(None):
                message.context.run(callers_loop.set, loop)
            try:
                await self._to_server.send(message)
            except (trio.BrokenResourceError, trio.ClosedResourceError):
                return

    async def stop(self, grace: Grace) -> None:
        if not self._ended.is_set():
            with trio.move_on_after(grace.total):
                await self._flush()
                self._to_server.close()
                await self._ended.wait()


def _adapt(instance: Any) -> LocalServer:
    """Return the `instance` of an entry as a `LocalServer`."""
    if isinstance(instance, LocalServer):
        return instance
    if is_instance_of(instance, "mcp.server.mcpserver", "MCPServer"):
        return _McpServer(_unwrap(instance))
    if is_instance_of(instance, "mcp.server", "Server"):
        return _McpServer(instance)
    if is_instance_of(instance, "fastmcp.server.server", "FastMCP"):
        return _McpServer(instance._mcp_server)  # fastmcp has no public accessor for it.
    raise ConnectionLost(
        f"its instance is a {type(instance).__name__}",
        kind="bad-config",
        fix="use create_sdk_mcp_server or a server of the mcp or fastmcp package",
    )


def _unwrap(server: "MCPServer") -> "Server[Any]":
    """Return the low-level server inside an `MCPServer`.

    The only public way to it is the session manager, which exists once the HTTP app has been built.
    """
    try:
        return server.session_manager.app
    except RuntimeError:
        server.streamable_http_app()
        return server.session_manager.app


class _McpServer(LocalServer):
    """Runs a server object of the `mcp` package on in-memory streams."""

    def __init__(self, server: "Server[Any]") -> None:
        self._server = server

    async def _serve(
        self, incoming: trio.MemoryReceiveChannel[Incoming], send: Callable[[JsonObject], None]
    ) -> None:
        await preload("anyio._backends._trio")  # Otherwise AnyIO imports it on the event loop.

        async def receive() -> Incoming | None:
            return await anext(incoming, None)

        async def reply(message: JsonObject) -> None:
            send(message)

        await on_callers_loop(self._run)(receive, reply)

    async def _run(
        self,
        receive: Callable[[], Awaitable[Incoming | None]],
        reply: Callable[[JsonObject], Awaitable[None]],
    ) -> None:
        """Run the server. This uses AnyIO, since under `aio` it runs on the application's loop."""
        import anyio
        import mcp_types
        from mcp.shared.message import SessionMessage

        class Reads(anyio.abc.ObjectReceiveStream[SessionMessage | Exception]):
            """The stream from which a server of `mcp` reads our messages."""

            last_context: contextvars.Context | None = None  # `mcp` runs the handler in this.

            async def receive(self) -> SessionMessage:
                if not (message := await receive()):
                    raise anyio.EndOfStream
                self.last_context = message.context
                return SessionMessage(mcp_types.jsonrpc_message_adapter.validate_python(message))

            async def aclose(self) -> None:
                pass

        reads = Reads()
        writes, from_server = anyio.create_memory_object_stream[SessionMessage]()

        async def pass_out() -> None:
            with from_server:  # Closing it keeps a cancelled server from waiting a second to write.
                async for item in from_server:
                    dump = item.message.model_dump(by_alias=True, mode="json", exclude_unset=True)
                    await reply(dump)

        with writes, from_server:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(pass_out)
                await self._server.run(reads, writes, self._server.create_initialization_options())
                tasks.cancel_scope.cancel()
