"""This transport speaks the `mcp` WebSocket subprotocol: one JSON-RPC message at a time.

The upgrade request goes through `HttpClient`, like any other request to a remote server. A server
that confirms no subprotocol or a different one, or that sends binary frames, is accepted.

A ping and a pong every 25 s keep proxies from cutting a quiet socket. A server that has no call to
work on and stays silent for 100 s counts as gone.
"""

import contextlib
import contextvars
import logging
from collections.abc import Awaitable, Callable
from typing import Any, cast

import httpcore2
import httpx2
import trio
import trio_websocket

from .._jsonrpc.failures import ConnectionLost, Fault, too_large
from .._jsonrpc.framing import Overflow
from .._jsonrpc.transport import Grace, QueueingTransport, Receiver, ServerEndpoint
from .._jsonrpc.wire import EDGE, Unreadable
from .http.bodies import quoting, read_start
from .http.client import HttpClient

# trio-websocket can refuse a large message only by closing the connection. So we let it take up to
# this many times `max_message_size`, and then fail only the call that the message answers.
OVERSIZE_FACTOR = 2
READ_SIZE = 64 * 1024
HEARTBEAT = 25.0  # Proxies commonly cut a WebSocket that is quiet for 30 or 60 s, calls and all.
MAX_QUIET_BEATS = 4

_ABNORMAL = 1006
_MESSAGE_TOO_BIG = 1009

# At DEBUG level, trio-websocket logs the contents of pings and close frames, which may quote our
# credentials. This filter drops the records about our own connections.
_ours = contextvars.ContextVar("ours", default=False)
logging.getLogger("trio-websocket").addFilter(lambda record: not _ours.get())


class WebSocketTransport(QueueingTransport):
    """Carries messages over a WebSocket, and pings the server to notice when it has gone."""

    def __init__(self, endpoint: ServerEndpoint, peer: Receiver) -> None:
        super().__init__(endpoint, peer)
        self._http = HttpClient(endpoint)
        self._quiet_beats = 0
        self._socket: trio_websocket.WebSocketConnection | None = None

    async def run(self) -> None:
        _ours.set(True)
        try:
            async with self._http.pool, contextlib.AsyncExitStack() as stack:
                await self._converse(
                    _Upgrade(lambda asked: stack.enter_async_context(self._http.open("GET", asked)))
                )
        except* Exception as group:  # trio-websocket does not wrap errors that it did not expect.
            error = group.exceptions[0]
            if not isinstance(error, Fault):
                error = Fault(f"it broke the WebSocket protocol: {error}", transient=True)
            self._peer.close(error.as_drop())

    async def _converse(self, stream: "_Upgrade") -> None:
        """Open the WebSocket on `stream`, and carry messages both ways until it closes."""
        limit = int(self._endpoint.max_message_size)
        async with trio.open_nursery() as nursery:
            socket = self._socket = await trio_websocket.wrap_client_stream(
                nursery,
                cast("trio.SocketStream", stream),
                "unused",  # `_Upgrade` replaces the host and the path.
                "/",
                subprotocols=["mcp"],
                max_message_size=OVERSIZE_FACTOR * limit,
                receive_buffer_size=READ_SIZE,
            )
            stream.is_open = True
            nursery.start_soon(self._write, socket)
            nursery.start_soon(self._ping, socket)
            nursery.start_soon(self._watch_for_silence, socket)
            try:
                while True:
                    message = await socket.get_message()
                    stream.unparsed = min(stream.unparsed - len(message), READ_SIZE)
                    self._receive(message)
            except trio_websocket.ConnectionClosed as closed:
                self._peer.close(_explain(closed.reason, stream.unparsed, limit))

    def _receive(self, message: str | bytes) -> None:
        self._quiet_beats = 0
        data = message.encode() if isinstance(message, str) else bytes(message)
        if len(data) > int(self._endpoint.max_message_size):
            self._peer.receive(Overflow(Unreadable(data[:EDGE], data[-EDGE:]), final=True))
        else:
            self._peer.receive(data)

    async def _write(self, socket: trio_websocket.WebSocketConnection) -> None:
        with contextlib.suppress(trio_websocket.ConnectionClosed):
            while True:
                _, data = await self._next_unsent()
                await socket.send_message(data.decode())

    async def _ping(self, socket: trio_websocket.WebSocketConnection) -> None:
        with contextlib.suppress(trio_websocket.ConnectionClosed):
            while True:
                await trio.sleep(HEARTBEAT)
                await socket.ping()
                self._quiet_beats = 0

    async def _watch_for_silence(self, socket: trio_websocket.WebSocketConnection) -> None:
        """Close the connection if the server answers no pings and sends nothing.

        Time in which it has a request to answer does not count, since a tool may be blocking it.
        """
        with contextlib.suppress(trio_websocket.ConnectionClosed):
            while self._quiet_beats < MAX_QUIET_BEATS:
                await trio.sleep(HEARTBEAT)
                await socket.pong()  # Traffic for the proxies, even while a ping is unanswered.
                self._quiet_beats = 0 if self._peer.awaited() else self._quiet_beats + 1
            self._peer.close(ConnectionLost("it has stopped answering pings", transient=True))

    async def stop(self, grace: Grace) -> None:
        if self._socket and not self._socket.closed:
            with trio.move_on_after(grace.total):
                await self._flush()
                await self._socket.aclose()


def _explain(close: trio_websocket.CloseReason | None, unparsed: int, limit: int) -> ConnectionLost:
    """Return why the WebSocket closed."""
    if close is None or close.code == _ABNORMAL:
        return ConnectionLost("the WebSocket's connection broke", transient=True)
    if close.code == _MESSAGE_TOO_BIG and unparsed > OVERSIZE_FACTOR * limit:
        return too_large(limit).as_drop()  # We closed it, and not the server.
    said = f": {close.reason}" if close.reason else ""
    return ConnectionLost(
        f"it closed the WebSocket with code {int(close.code)}{said}", transient=True
    )


class _Upgrade(trio.abc.Stream):
    """The stream under trio-websocket, which turns its handshake into one of our HTTP requests.

    That gives a WebSocket the same credentials, redirects, proxies, TLS settings and error messages
    as the other remote transports. After the handshake, bytes pass straight through.
    """

    def __init__(self, get: Callable[[dict[str, str]], Awaitable[httpx2.Response]]) -> None:
        self.is_open = False
        self.unparsed = 0  # About how many bytes have come that are not yet a message.
        self._get = get
        self._wire: Any = None
        self._answer = b""

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        if self._wire is None:
            await self._shake_hands(bytes(data).decode())
            return
        try:
            await self._wire.write(bytes(data))
        except httpcore2.NetworkError as error:
            raise trio.BrokenResourceError from error

    async def _shake_hands(self, request: str) -> None:
        headers = dict(line.split(": ", 1) for line in request.strip().splitlines()[1:])
        del headers["Host"]
        response = await self._get(headers)
        if response.status_code != 101:
            cause = f"it opened no WebSocket, but answered HTTP {response.status_code}"
            raise quoting(cause, await read_start(response))
        self._wire = response.extensions["network_stream"]
        # Pass on only `Sec-WebSocket-Accept`. Many servers name no subprotocol or a wrong one,
        # which trio-websocket would refuse.
        self._answer = (
            "HTTP/1.1 101 \r\nConnection: upgrade\r\nUpgrade: websocket\r\n"
            f"Sec-WebSocket-Accept: {response.headers.get('sec-websocket-accept')}\r\n\r\n"
        ).encode()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if self._answer:
            await trio.lowlevel.checkpoint()
            answer, self._answer = self._answer, b""
            return answer
        try:
            data: bytes = await self._wire.read(max_bytes)
        except httpcore2.NetworkError as error:
            raise trio.BrokenResourceError from error
        self.unparsed += len(data)
        return data

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        # Without an error, trio-websocket would wait for the handshake for ever.
        if not self.is_open:
            raise Fault("its WebSocket handshake is not valid")
        await self._wire.aclose()
