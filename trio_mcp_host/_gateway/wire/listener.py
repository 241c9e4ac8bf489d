"""An HTTP/1.1 server for one ASGI app.

A general server costs more for each request than all the rest of a call through the gateway
(docs/evidence/performance.md). This one runs the app in the connection's own task, sends a response
in one write, and yields to other tasks only where it has to wait, at least once in each request.
It has no TLS, HTTP/2 or WebSocket: for those, run the gateway on Hypercorn.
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
from . import asgi, http1
from .asgi import Event, Receive, SendEvent

logger = logging.getLogger("trio_mcp_host")

MAX_CONNECTIONS = 2048
HEAD_PATIENCE = 75.0  # For the next request's head. Clients and proxies close idle sockets sooner.
LINGER = 1.0
DEADLINE_STEP = 0.25  # Deadlines that fall within this of each other are kept together.

_NO_REQUEST = http1.Head(b"", b"", [], keeps_alive=False)


async def serve(
    app: Callable[[Event, Receive, SendEvent], Awaitable[None]],
    listeners: Sequence[trio.SocketListener],
) -> None:
    connections: set[_Connection] = set()
    is_empty = trio.lowlevel.ParkingLot()
    limit = MAX_CONNECTIONS
    if sys.platform != "win32" and (descriptors := os.sysconf("SC_OPEN_MAX")) > 0:
        limit = min(limit, descriptors // 2)  # The servers need the rest.

    async def handle(stream: trio.SocketStream) -> None:
        if len(connections) >= limit:
            # Whoever has gone longest without sending a request makes room.
            idle = (connection for connection in connections if connection.is_idle)
            if not (oldest := min(idle, key=lambda connection: connection.deadline, default=None)):
                return
            connections.remove(oldest)
            oldest.expire()
        # Trio's own socket would go round the event loop once more for each read and write.
        with socket.socket(fileno=stream.socket.detach()) as bare:
            connections.add(connection := _Connection(bare))
            is_empty.unpark()
            try:
                bare.setblocking(False)
                while scope := await connection.next_request():
                    await app(scope, connection.receive, connection.send)
                await connection.linger()
            except OSError:
                pass  # The client has gone, or was too slow.
            except Exception:
                logger.exception("a request to the gateway failed")
            finally:
                connections.discard(connection)
                trio.lowlevel.notify_closing(bare)

    async def keep_deadlines() -> None:
        """A cancel scope for each head and body would be a tenth of the cost of a call."""
        while True:
            while not connections:
                await is_empty.park()
            now = trio.current_time()
            for connection in connections:
                if connection.deadline <= now:
                    connection.expire()
            soonest = min(connection.deadline for connection in connections)
            shortest = min(HEAD_PATIENCE, asgi.BODY_PATIENCE)  # Of any that is set meanwhile.
            await trio.sleep(min(max(soonest - now, DEADLINE_STEP), shortest))

    async with hidden_nursery() as nursery:
        nursery.start_soon(keep_deadlines)
        await trio.serve_listeners(handle, list(listeners))


class _Connection:
    def __init__(self, bare: socket.socket) -> None:
        self.deadline = math.inf  # For the head or the body that it is reading.
        self.is_idle = False
        self._has_expired = False
        self._socket = bare
        self._now = trio.lowlevel.current_clock().current_time
        self._ends: tuple[object, object] | None = None
        self._requests = http1.Requests()
        self._request = _NO_REQUEST
        self._request_has_more = False  # For the app to receive.
        self._unsent = bytearray()
        self._is_reusable = True  # Not while a response is incomplete.
        self._is_refused = False
        self._has_responded = False
        self._closes = False
        self._has_body = True
        self._is_chunked = False

    async def next_request(self) -> Event | None:
        """The ASGI scope of the next request, or `None` if the connection is over."""
        if not self._is_reusable or self._unsent:
            return None
        self._request, self._is_reusable, self._has_responded = _NO_REQUEST, False, False
        self.deadline, self.is_idle = self._now() + HEAD_PATIENCE, True
        if self._requests.unread:
            await trio.lowlevel.checkpoint()  # Pipelined requests must not starve other clients.
        try:
            while not (request := self._requests.head()):
                if not await self._read():
                    return None
        except http1.BadRequest as error:
            await self._refuse(error)
            return None
        if self._has_expired:  # It made room for another just as this request came.
            return None
        self.deadline, self.is_idle = math.inf, False
        self._request, self._request_has_more = request, True
        self._ends = self._ends or (self._socket.getsockname()[:2], self._socket.getpeername()[:2])
        path, _, query = request.target.partition(b"?")
        return {
            "type": "http",
            "method": request.method.decode(),
            "path": unquote(path.decode()),
            "query_string": query,
            "headers": request.headers,
            "server": self._ends[0],
            "client": self._ends[1],
            asgi.KEEPS_DEADLINES: True,
        }

    def expire(self) -> None:
        """Make the read that it waits for, or its next one, raise `TimeoutError`."""
        self.deadline, self._has_expired = math.inf, True
        trio.lowlevel.notify_closing(self._socket)

    async def _read(self, *, tries_first: bool = False) -> bool:
        """Wait for more bytes. False if the client has closed its side."""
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

    async def _refuse(self, error: http1.BadRequest) -> None:
        self._is_refused = True
        self._start(error.status, [(b"content-length", b"0")])
        await self._flush()

    async def receive(self) -> Event:
        try:
            if self._request_has_more:
                return await self._receive_body()
            # The app is waiting to hear of a disconnect. What comes is the next request.
            while not self._is_refused and await self._read():
                if len(self._requests.unread) > http1.MAX_HEAD_SIZE:
                    await trio.sleep_forever()
        except TimeoutError:
            raise
        except OSError:
            pass
        except http1.BadRequest:  # The app's own refusal follows, and closes the connection.
            self._is_refused = True
        self._request_has_more = False
        return {"type": "http.disconnect"}

    async def _receive_body(self) -> Event:
        requests, body = self._requests, b""
        while requests.is_in_body and not (body := requests.body()) and requests.is_in_body:
            if requests.awaits_continue and not self._has_responded:
                requests.awaits_continue = False
                self._unsent += http1.CONTINUE
                await self._flush()
            if is_first_wait := self.deadline == math.inf:
                self.deadline = self._now() + asgi.BODY_PATIENCE
            # Many clients write the body just after the head, so it has often come by now.
            if not await self._read(tries_first=is_first_wait):
                raise ConnectionResetError
        if not requests.is_in_body:
            self.deadline, self._request_has_more = math.inf, False
        return {"type": "http.request", "body": body, "more_body": requests.is_in_body}

    async def send(self, event: Event) -> None:
        if event["type"] == "http.response.start":
            self._start(event["status"], event["headers"])
            return
        if (body := event.get("body")) and self._has_body:
            self._unsent += http1.chunk(body) if self._is_chunked else body
        if not event.get("more_body"):
            if self._is_chunked and self._has_body:
                self._unsent += http1.LAST_CHUNK
            self._is_reusable = not self._closes
        await self._flush()

    def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        request, is_empty = self._request, status in (204, 304)
        self._has_responded = True
        self._has_body = not is_empty and request.method != b"HEAD"
        self._is_chunked = (
            request.takes_chunks and not is_empty and b"content-length" not in dict(headers)
        )
        self._closes = self._requests.is_in_body or not request.keeps_alive
        if self._is_chunked:
            headers = [*headers, (b"transfer-encoding", b"chunked")]
        if self._closes:
            headers = [*headers, (b"connection", b"close")]
        self._unsent += http1.response_head(status, headers)

    async def _flush(self) -> None:
        # After a cancellation the rest stays queued, so no event is ever cut in two.
        if self._write_some():
            return
        with trio.move_on_after(asgi.WRITE_PATIENCE), contextlib.suppress(trio.ClosedResourceError):
            while True:
                await trio.lowlevel.wait_writable(self._socket)
                if self._write_some():
                    return
        raise TimeoutError

    def _write_some(self) -> bool:
        """Whether nothing is left to write."""
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            return False
        return not self._unsent

    async def linger(self) -> None:
        """Closing a socket with unread data resets it, and the client would lose our refusal."""
        if self._requests.is_in_body or self._is_refused:
            self.deadline, self._has_expired = math.inf, False
            self._socket.shutdown(socket.SHUT_WR)
            with trio.move_on_after(LINGER):
                while await self._read():
                    self._requests.unread = b""
