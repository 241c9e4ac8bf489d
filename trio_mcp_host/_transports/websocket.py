"""A WebSocket with the `mcp` subprotocol, and one message to a frame."""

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
from .._jsonrpc.transport import Endpoint, Grace, QueueingTransport, Receiver
from .._jsonrpc.wire import EDGE, Unreadable
from .http.bodies import quoting, read_start
from .http.client import HttpClient

# trio-websocket can refuse a message only by closing the connection. Up to this many limits we
# take the message in, to learn which call it should cost.
TOLERATED = 2
READ_SIZE = 64 * 1024
HEARTBEAT = 25.0  # Proxies commonly cut a WebSocket that is quiet for 30 or 60 s, calls and all.
MAX_QUIET_BEATS = 4

_ABNORMAL = 1006
_MESSAGE_TOO_BIG = 1009

# At DEBUG it logs what servers put in pings and close frames, which may quote our credentials.
_ours = contextvars.ContextVar("ours", default=False)
logging.getLogger("trio-websocket").addFilter(lambda record: not _ours.get())


class WebSocketTransport(QueueingTransport):
    def __init__(self, endpoint: Endpoint, peer: Receiver) -> None:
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
        except* Exception as group:  # What it does not expect, trio-websocket lets through.
            error = group.exceptions[0]
            if not isinstance(error, Fault):
                error = Fault(f"it broke the WebSocket protocol: {error}", transient=True)
            self._peer.close(error.as_drop())

    async def _converse(self, stream: "_Upgrade") -> None:
        limit = int(self._endpoint.max_message_size)
        async with trio.open_nursery() as nursery:
            socket = self._socket = await trio_websocket.wrap_client_stream(
                nursery,
                cast("trio.SocketStream", stream),
                "unused",
                "/",
                subprotocols=["mcp"],
                max_message_size=TOLERATED * limit,
                receive_buffer_size=READ_SIZE,
            )
            stream.is_open = True
            nursery.start_soon(self._write, socket)
            nursery.start_soon(self._ping, socket)
            nursery.start_soon(self._beat, socket)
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

    async def _beat(self, socket: trio_websocket.WebSocketConnection) -> None:
        """Give up on a server that answers no ping, unless a call may be keeping it from that."""
        with contextlib.suppress(trio_websocket.ConnectionClosed):
            while self._quiet_beats < MAX_QUIET_BEATS:
                await trio.sleep(HEARTBEAT)
                await socket.pong()  # For the proxies, while a ping goes unanswered.
                self._quiet_beats = 0 if self._peer.awaited() else self._quiet_beats + 1
            self._peer.close(ConnectionLost("it has stopped answering pings", transient=True))

    async def stop(self, grace: Grace) -> None:
        if self._socket and not self._socket.closed:
            with trio.move_on_after(grace.total):
                await self._flush()
                await self._socket.aclose()


def _explain(close: trio_websocket.CloseReason | None, unparsed: int, limit: int) -> ConnectionLost:
    if close is None or close.code == _ABNORMAL:
        return ConnectionLost("the WebSocket's connection broke", transient=True)
    if close.code == _MESSAGE_TOO_BIG and unparsed > TOLERATED * limit:
        return too_large(limit).as_drop()  # We closed it, and not the server.
    said = f": {close.reason}" if close.reason else ""
    return ConnectionLost(
        f"it closed the WebSocket with code {int(close.code)}{said}", transient=True
    )


class _Upgrade(trio.abc.Stream):
    """The stream under trio-websocket, which sends its handshake as one of our own requests.

    So a WebSocket has the credentials, redirects, proxies, trust and errors of any other request.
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
        # Only the proof is passed on. Servers are careless about naming the subprotocol.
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
        if not self.is_open:  # trio-websocket would go on waiting for the handshake.
            raise Fault("its WebSocket handshake is not valid")
        await self._wire.aclose()
