"""A `Connection` is the task that owns one transport from open to close.

The transport has to outlive a cancellation briefly, to tell the server about cancelled calls and to
end its process. So it runs in a shielded scope, whose deadline is set when the cancellation
arrives.
"""

import sys
from collections.abc import Callable
from functools import partial

import trio

from .._concurrency import preload
from .._config.options import HostOptions
from .._config.servers import ServerConfig
from .._jsonrpc.failures import ConnectionLost
from .._jsonrpc.peer import Peer
from .._jsonrpc.transport import Grace, ServerEndpoint, Transport
from .._protocol.origin import SoleClient
from .._protocol.session import Session
from .._transports.in_process import InProcessTransport
from .._transports.platform import Guard
from .._transports.stdio import StdioTransport, UnconfinableTransport

# A cancelled host must be gone in 0.25 s. The transport gets `CANCEL_LIMIT` to stop the server
# politely, which is more than the steps of `CANCEL_GRACE` need. The rest of the time is for killing
# the process and waiting for it.
CANCEL_LIMIT = 0.17
CANCEL_GRACE = Grace(close=0.06, term=0.04)


async def choose_transport(
    config: ServerConfig, guard: Guard
) -> Callable[[ServerEndpoint, Peer], Transport]:
    """Return the transport class for an entry, importing its module in a thread if need be."""
    if config.instance is not None:
        return InProcessTransport
    if config.sandbox:
        if sys.platform != "linux":
            return partial(UnconfinableTransport, guard=guard)
        await preload("trio_mcp_host._transports.sandbox.transport")
        from .._transports.sandbox.transport import SandboxedTransport

        return partial(SandboxedTransport, guard=guard)
    if config.type == "stdio":
        return partial(StdioTransport, guard=guard)
    if config.type == "ws":
        await preload("trio_mcp_host._transports.websocket")
        from .._transports.websocket import WebSocketTransport

        return WebSocketTransport
    await preload("trio_mcp_host._transports.http.streamable")
    from .._transports.http.sse import SseTransport
    from .._transports.http.streamable import HttpTransport

    return SseTransport if config.type == "sse" else HttpTransport


class Connection:
    """One transport and the protocol session on it. `gone` is set once both have ended."""

    def __init__(
        self,
        endpoint: ServerEndpoint,
        make_transport: Callable[[ServerEndpoint, Peer], Transport],
        options: HostOptions,
        sole_client: Callable[[], SoleClient | None],
    ) -> None:
        self.session = Session(endpoint, make_transport, options, sole_client)
        self.peer = self.session.peer
        self.gone = trio.Event()
        self._grace = CANCEL_GRACE

    def close(self, reason: str, grace: Grace = CANCEL_GRACE) -> None:
        """Fail the calls in flight now, and begin to stop the server with this `grace`."""
        if not self.peer.lost:
            self._grace = grace
            for task in self.session.tasks:
                task.cancel()
            self.peer.close(ConnectionLost(reason, kind="closed"))

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        """Serve the connection until it is closed, lost or cancelled, and then stop the server."""
        # The shield keeps the transport running after a cancellation, until the deadline below.
        transport_scope = trio.CancelScope(shield=True)
        stopped = False
        try:
            async with trio.open_nursery() as nursery:
                try:
                    nursery.start_soon(self._run_transport, transport_scope)
                    await self.session.run()
                    await self.peer.transport.stop(self._grace)
                    stopped = True
                finally:
                    transport_scope.deadline = trio.current_time() + CANCEL_LIMIT
                    if not stopped:
                        self.close("the host was stopped")
                        with trio.move_on_at(transport_scope.deadline, shield=True):
                            await self.peer.transport.stop(CANCEL_GRACE)
                    transport_scope.cancel()
        finally:
            self.gone.set()

    async def _run_transport(self, transport_scope: trio.CancelScope) -> None:
        with transport_scope:
            await self.peer.transport.run()
