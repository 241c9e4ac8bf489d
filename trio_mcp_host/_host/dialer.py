"""A `Dialer` opens a server's connections, one at a time, and makes the handshake on each.

One attempt can take two connections. A legacy server may exit on `server/discover`, and a modern
one on `initialize`. And a URL with no `type` may turn out to be an SSE server. In each case the
dialer closes the first connection and tries the other way. A `Greeting` says which of those two
requests a handshake sends.
"""

from collections.abc import Callable

import attrs
import trio

from .._concurrency import preload
from .._config.servers import ServerConfig
from .._jsonrpc.failures import AuthNeeded
from .._jsonrpc.framing import MessageLimit
from .._jsonrpc.transport import ServerEndpoint
from .._protocol.handshake import Greeting, HandshakeError, is_modern_error
from .._secrets import Redactor
from .._transports.in_process import LocalServer
from .connection import Connection, choose_transport
from .shared import Shared


@attrs.define(eq=False, repr=False)
class Dialer:
    """Opens connections to one server, and remembers the latest."""

    _shared: Shared
    _redact: Redactor
    _is_remote: bool
    _on_refused_host: Callable[[str, str], object]  # Takes an address its sandbox refused, and why.
    connection: Connection | None = None  # The latest, which may be open, closing or gone.

    async def load_modules(self, config: ServerConfig) -> None:
        """Import what this server's transport needs, so that no deadline includes that time."""
        shared = self._shared
        await choose_transport(config, shared.guard)  # This imports the transport's module.
        if config.instance is not None:
            if not isinstance(config.instance, LocalServer):  # A server of `mcp` runs on AnyIO.
                await preload("anyio._backends._trio")
        elif config.is_remote:
            await preload("trio_mcp_host._net.connections")
            if config.url.lower().startswith(("https:", "wss:")) and not shared.options.ssl_context:
                from .._net.pool import load_default_ssl_context

                await load_default_ssl_context(shared.settings.env)

    async def release_previous(self) -> None:
        """Drop the previous connection. If its server is local, first wait until it has ended.

        The old process may hold a port or a lock that the new process needs.
        """
        if old := self.connection:
            if not self._is_remote:
                await old.gone.wait()
            if self.connection is old:
                self.connection = None

    async def dial(self, nursery: trio.Nursery, config: ServerConfig) -> Connection:
        """Open a connection in `nursery`, make the handshake, and return the connection.

        Raises `Fault` on failure. The caller must then close `self.connection`, and can first read
        the server's stderr from it.
        """
        is_sse = config.type == "sse"  # Only legacy servers have this transport.
        connection = await self._open(nursery, config)
        try:
            await connection.session.link.greet(Greeting.LEGACY if is_sse else Greeting.EITHER)
        except HandshakeError as error:
            first, greeting = error.fault, error.next_greeting
            # An SSE server refuses a POST to its URL with one of these statuses.
            if (
                config.sse_fallback
                and first.status in (400, 404, 405)
                and not is_modern_error(first)
            ):
                config, greeting = attrs.evolve(config, type="sse"), Greeting.LEGACY
            elif greeting is None or is_sse:
                raise first from None
        else:
            return connection
        connection.close("it is being greeted another way")
        await self.release_previous()
        connection = await self._open(nursery, config)
        try:
            await connection.session.link.greet(greeting)
        except HandshakeError as error:
            second = error.fault
            # If SSE was only a guess and failed too, the first error is the one to report.
            no_sse_either = config.type == "sse" and not isinstance(second, AuthNeeded)
            raise (first if no_sse_either else second) from None
        return connection

    async def _open(self, nursery: trio.Nursery, config: ServerConfig) -> Connection:
        """Start a transport in `nursery` as `self.connection`, without a handshake."""
        options = self._shared.options
        make_transport = await choose_transport(config, self._shared.guard)
        await trio.lowlevel.checkpoint_if_cancelled()
        endpoint = ServerEndpoint(
            config=config,
            settings=self._shared.settings,
            redact=self._redact,
            max_message_size=MessageLimit(self._shared.settings.max_message_size),
            ssl_context=options.ssl_context,
            on_stderr=options.stderr,
            host_files=self._shared.host_files,
            on_refused_host=self._on_refused_host,
        )
        self.connection = Connection(
            endpoint, make_transport, options, lambda: self._shared.sole_client
        )
        nursery.start_soon(self.connection.run)
        return self.connection
