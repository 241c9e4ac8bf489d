"""An HTTP/1.1 server for one ASGI app, on h11.

A general server costs more for each request than all the rest of a call through the gateway
(docs/performance.md). This one runs the app in the connection's own task, and sends a response in
one write. It has no TLS, HTTP/2 or WebSocket: for those, run the gateway on Hypercorn.
"""

import contextlib
import logging
import os
import sys
from collections.abc import Awaitable, Callable, Sequence
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote

import h11
import trio

from .asgi import Event, Receive, SendEvent

logger = logging.getLogger("trio_mcp_host")

MAX_CONNECTIONS = 2048
MAX_HEAD_SIZE = 64 * 1024
HEAD_PATIENCE = 75.0  # For the next request's head. Clients and proxies close idle sockets sooner.
LINGER = 1.0


async def serve(
    app: Callable[[Event, Receive, SendEvent], Awaitable[None]],
    listeners: Sequence[trio.SocketListener],
) -> None:
    connections: set[_Connection] = set()
    limit = MAX_CONNECTIONS
    if sys.platform != "win32" and (descriptors := os.sysconf("SC_OPEN_MAX")) > 0:
        limit = min(limit, descriptors // 2)  # The servers need the rest.

    async def handle(stream: trio.SocketStream) -> None:
        if len(connections) >= limit:
            # Whoever has gone longest without sending a request makes room.
            oldest = min(connections, key=lambda connection: connection.waiting.deadline)
            if not oldest.is_idle:
                return
            connections.remove(oldest)
            oldest.waiting.cancel()
        connections.add(connection := _Connection(stream.socket))
        try:
            while scope := await connection.next_request():
                await app(scope, connection.receive, connection.send)
            await connection.linger()
        except OSError:
            pass  # The client has gone.
        except Exception:
            logger.exception("a request to the gateway failed")
        finally:
            connections.discard(connection)

    await trio.serve_listeners(handle, list(listeners))


class _Connection:
    def __init__(self, socket: trio.socket.SocketType) -> None:
        self.waiting = trio.CancelScope()
        self.is_idle = False
        self._socket = socket
        self._address = socket.getsockname()[:2]
        self._peer: object = None  # Asked for late, since that fails if the client has gone.
        self._http = h11.Connection(h11.SERVER, MAX_HEAD_SIZE)
        self._unsent = bytearray()
        self._is_head = False

    async def next_request(self) -> Event | None:
        """The ASGI scope of the next request, or `None` if the connection is over."""
        if self._http.our_state is h11.DONE and self._http.their_state is h11.DONE:
            self._http.start_next_cycle()
        if self._http.our_state is not h11.IDLE or self._unsent:
            return None
        request = None
        self.is_idle = True
        with trio.move_on_after(HEAD_PATIENCE) as self.waiting:
            request = await self._next_event()
        self.waiting, self.is_idle = trio.CancelScope(), False
        if not isinstance(request, h11.Request):
            return None
        self._is_head = request.method == b"HEAD"
        self._peer = self._peer or self._socket.getpeername()[:2]
        path, _, query = request.target.partition(b"?")
        return {
            "type": "http",
            "method": request.method.decode(),
            "path": unquote(path),
            "query_string": query,
            "headers": request.headers,
            "server": self._address,
            "client": self._peer,
        }

    async def _next_event(self) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                if self._http.they_are_waiting_for_100_continue:
                    self._queue(h11.InformationalResponse(status_code=100, headers=[]))
                    await self._flush()
                self._http.receive_data(await self._socket.recv(65536))
        except h11.RemoteProtocolError as error:
            if self._http.our_state is h11.IDLE:
                self._start(error.error_status_hint, [("content-length", "0")])
                await self._flush()
            return None
        return event

    async def receive(self) -> Event:
        with contextlib.suppress(OSError):
            if self._http.their_state is h11.SEND_BODY:
                event = await self._next_event()
                if isinstance(event, h11.Data | h11.EndOfMessage):
                    body = event.data if isinstance(event, h11.Data) else b""
                    return {"type": "http.request", "body": body, "more_body": bool(body)}
            else:
                # The app is waiting to hear of a disconnect. What comes is the next request.
                while data := await self._socket.recv(65536):
                    self._http.receive_data(data)
                    if len(self._http.trailing_data[0]) > MAX_HEAD_SIZE:
                        await trio.sleep_forever()
        return {"type": "http.disconnect"}

    async def send(self, event: Event) -> None:
        if event["type"] == "http.response.start":
            self._start(event["status"], event["headers"])
            return
        if event["body"] and not self._is_head:
            self._queue(h11.Data(event["body"]))
        if not event.get("more_body"):
            self._queue(h11.EndOfMessage())
        await self._flush()

    def _start(self, status: int, headers: list[Any]) -> None:
        if self._http.their_state is h11.SEND_BODY:
            with contextlib.suppress(h11.RemoteProtocolError):
                self._http.next_event()  # The end of a request that has no body.
        if self._http.their_state is not h11.DONE:
            headers = [*headers, ("connection", "close")]
        reason = HTTPStatus(status).phrase
        self._queue(h11.Response(status_code=status, headers=headers, reason=reason))

    def _queue(self, event: h11.Event) -> None:
        self._unsent += self._http.send(event) or b""

    async def _flush(self) -> None:
        # After a cancellation the rest stays queued, so no event is ever cut in two.
        while self._unsent:
            sent = await self._socket.send(self._unsent)
            del self._unsent[:sent]

    async def linger(self) -> None:
        """Closing a socket with unread data resets it, and the client would lose our refusal."""
        if self._http.their_state in (h11.SEND_BODY, h11.ERROR):
            self._socket.shutdown(trio.socket.SHUT_WR)
            with trio.move_on_after(LINGER):
                while await self._socket.recv(65536):
                    pass
