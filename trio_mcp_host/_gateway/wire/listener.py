"""The gateway's own HTTP/1.1 server.

A general server costs more for each request than all the rest of a call through the gateway. This
one runs the app in the connection's own task, sends a response in one write, and yields to other
tasks only where it has to wait, which is at least once in each request. One task enforces the read
timeouts of all connections, since a cancel scope for each read would be a tenth of a call's cost.

It has no TLS, HTTP/2 or WebSocket. For those, run the gateway on Hypercorn.
"""

import contextlib
import logging
import math
import os
import socket
import sys
from collections.abc import Awaitable, Callable, Sequence
from urllib.parse import unquote

import trio

from ..._concurrency import hidden_nursery
from ..clients import ClientAddress
from . import exchange, http1
from .exchange import Exchange, ResponseHeaders

logger = logging.getLogger("trio_mcp_host")

MAX_CONNECTIONS = 2048
HEAD_TIMEOUT = 75.0  # For the next request's head. Clients and proxies close idle sockets sooner.
LINGER = 1.0  # How long the rest of a refused request is read and dropped.
DEADLINE_STEP = 0.25  # Deadlines that fall within this of each other are kept together.

_NO_REQUEST = http1.Head(b"", b"", [], keeps_alive=False)


async def serve(
    app: Callable[[Exchange], Awaitable[None]], listeners: Sequence[trio.SocketListener]
) -> None:
    """Give each request that arrives to `app`, until cancelled."""
    connections: set[_ClientConnection] = set()
    is_empty = trio.lowlevel.ParkingLot()
    limit = MAX_CONNECTIONS
    if sys.platform != "win32" and (descriptors := os.sysconf("SC_OPEN_MAX")) > 0:
        limit = min(limit, descriptors // 2)  # The servers need the rest.

    async def handle(stream: trio.SocketStream) -> None:
        if len(connections) >= limit:
            # Make room by closing the connection that has been idle longest.
            idle = (connection for connection in connections if connection.is_idle)
            if not (oldest := min(idle, key=lambda connection: connection.deadline, default=None)):
                return
            connections.remove(oldest)
            oldest.expire()
        # Trio's own socket would go round the event loop once more for each read and write.
        with socket.socket(fileno=stream.socket.detach()) as bare:
            connections.add(connection := _ClientConnection(bare))
            is_empty.unpark()
            try:
                bare.setblocking(False)
                while await connection.next_request():
                    await app(connection)
                await connection.linger()
            except OSError:
                pass  # The client has gone, or was too slow.
            except Exception:
                logger.exception("a request to the gateway failed")
            finally:
                connections.discard(connection)
                trio.lowlevel.notify_closing(bare)

    async def keep_deadlines() -> None:
        while True:
            while not connections:
                await is_empty.park()
            now = trio.current_time()
            for connection in connections:
                if connection.deadline <= now:
                    connection.expire()
            soonest = min(connection.deadline for connection in connections)
            # No deadline that is set during the sleep can be sooner than this.
            shortest = min(HEAD_TIMEOUT, exchange.BODY_TIMEOUT)
            await trio.sleep(min(max(soonest - now, DEADLINE_STEP), shortest))

    async with hidden_nursery() as nursery:
        nursery.start_soon(keep_deadlines)
        await trio.serve_listeners(handle, list(listeners))


class _ClientConnection(Exchange):
    """A client's connection. After `next_request`, it is the `Exchange` of that request."""

    def __init__(self, bare: socket.socket) -> None:
        self.deadline = math.inf  # For the head or the body that it is reading.
        self.is_idle = False
        self._has_expired = False
        self._socket = bare
        self._now = trio.lowlevel.current_clock().current_time
        self._requests = http1.Requests()
        self._head = _NO_REQUEST
        self._unsent = bytearray()
        self._is_reusable = True  # Not while a response is incomplete.
        self._is_refused = False
        self._has_responded = False
        self._closes = False  # Whether the response says that the connection will close.

    async def next_request(self) -> bool:
        """Read the next request's head. Return false if the connection is over."""
        if not self._is_reusable or self._unsent:
            return False
        self._is_reusable = self._has_responded = False
        self.deadline, self.is_idle = self._now() + HEAD_TIMEOUT, True
        requests = self._requests
        if requests.unread:
            await trio.lowlevel.checkpoint()  # Pipelined requests must not starve other clients.
        try:
            while not (head := requests.unread and requests.head()):
                if not await self._receive():
                    return False
        except http1.BadRequest as error:
            self._head, self._is_refused = _NO_REQUEST, True
            await self.respond(error.status, (), b"")
            return False
        if self._has_expired:  # It was closed to make room, just as this request came.
            return False
        self.deadline, self.is_idle, self.length = math.inf, False, requests.length
        if head is not self._head:
            self._take_head(head)
        return True

    def _take_head(self, head: http1.Head) -> None:
        if self._head is _NO_REQUEST:
            self.connection = ClientAddress(*self._socket.getpeername()[:2])
            self.local_address = self._socket.getsockname()[0]
        path, _, self.query = head.target.partition(b"?")
        self.method, self.path = head.method.decode(), unquote(path.decode())
        self.headers = exchange.joined(head.headers)
        self._head, self.memo = head, None

    def expire(self) -> None:
        """Make the read that it waits for, or its next one, raise `TimeoutError`."""
        self.deadline, self._has_expired = math.inf, True
        trio.lowlevel.notify_closing(self._socket)

    async def _receive(self, *, tries_first: bool = False) -> bool:
        """Wait for more bytes. Return false if the client has closed its side."""
        while not self._has_expired:
            try:
                if not tries_first:
                    await trio.lowlevel.wait_readable(self._socket)
                data = self._socket.recv(65536)
            except (BlockingIOError, trio.ClosedResourceError):
                tries_first = False
            else:
                self._requests.unread += data
                return bool(data)
        raise TimeoutError

    async def read(self) -> tuple[bytes, bool]:
        requests, piece = self._requests, b""
        try:
            while requests.is_in_body and not (piece := requests.body()) and requests.is_in_body:
                if requests.awaits_continue and not self._has_responded:
                    requests.awaits_continue = False
                    self._unsent += http1.CONTINUE
                    await self._flush()
                if is_first_wait := self.deadline == math.inf:
                    self.deadline = self._now() + exchange.BODY_TIMEOUT
                # Many clients write the body just after the head, so it has often come by now.
                if not await self._receive(tries_first=is_first_wait):
                    raise ConnectionResetError
        except http1.BadRequest:  # The app's own refusal follows, and closes the connection.
            self._is_refused = True
            raise ConnectionAbortedError from None
        if not requests.is_in_body:
            self.deadline = math.inf
        return piece, requests.is_in_body

    async def wait_disconnected(self) -> None:
        while self._requests.is_in_body:
            await self.read()
        # Any bytes that come now belong to the next request, and are kept for it.
        while await self._receive():
            if len(self._requests.unread) > http1.MAX_HEAD_SIZE:
                await trio.sleep_forever()

    async def respond(self, status: int, headers: ResponseHeaders, body: bytes) -> None:
        self._begin(
            status, headers, b"" if status == 204 else b"content-length: %d\r\n" % len(body)
        )
        if self._head.method != b"HEAD":
            self._unsent += body
        self._is_reusable = not self._closes
        if not self._write_some():
            await self._flush()

    def begin_stream(self, headers: ResponseHeaders) -> None:
        framing = b"transfer-encoding: chunked\r\n" if self._head.takes_chunks else b""
        self._begin(200, headers, framing)

    def _begin(self, status: int, headers: ResponseHeaders, framing: bytes) -> None:
        self._has_responded = True
        self._closes = self._requests.is_in_body or not self._head.keeps_alive
        ending = b"connection: close\r\n\r\n" if self._closes else b"\r\n"
        self._unsent += http1.response_head(status, headers) + framing + ending

    async def write(self, data: bytes, *, more: bool) -> None:
        is_chunked = self._head.takes_chunks
        if data:
            self._unsent += http1.chunk(data) if is_chunked else data
        if not more:
            self._unsent += http1.LAST_CHUNK if is_chunked else b""
            self._is_reusable = not self._closes
        await self._flush()

    async def _flush(self) -> None:
        """Write all that is queued. A cancellation leaves the rest queued, so no event is torn."""
        if self._write_some():
            return
        with (
            trio.move_on_after(exchange.WRITE_TIMEOUT),
            contextlib.suppress(trio.ClosedResourceError),
        ):
            while True:
                await trio.lowlevel.wait_writable(self._socket)
                if self._write_some():
                    return
        raise TimeoutError

    def _write_some(self) -> bool:
        """Write what the socket takes now, and return whether that was all."""
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            return False
        return not self._unsent

    async def linger(self) -> None:
        """Read and drop the rest of a refused request, for a short time.

        Closing a socket that has unread data resets it, and the client would lose our refusal.
        """
        if self._requests.is_in_body or self._is_refused:
            self.deadline, self._has_expired = math.inf, False
            self._socket.shutdown(socket.SHUT_WR)
            with trio.move_on_after(LINGER):
                while await self._receive():
                    self._requests.unread = b""
