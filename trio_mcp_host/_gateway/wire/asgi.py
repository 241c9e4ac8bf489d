"""Runs the gateway's app on an ASGI server, such as Hypercorn."""

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, TypeAlias

import trio

from ..._concurrency import hidden_nursery
from ..clients import ClientAddress
from . import exchange
from .exchange import Exchange, ResponseHeaders

Event: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Event]]
SendEvent: TypeAlias = Callable[[Event], Awaitable[None]]

CANCEL_GRACE = 0.2  # For a write to finish after a cancellation. A whole stop may take 0.25 s.


async def serve(
    app: Callable[[Exchange], Awaitable[None]], scope: Event, receive: Receive, send: SendEvent
) -> None:
    """Answer one ASGI call. A WebSocket is refused."""
    if scope["type"] == "http":
        await app(_AsgiExchange(scope, receive, send))
    elif scope["type"] == "lifespan":
        await answer_lifespan(receive, send)
    else:
        await send({"type": "websocket.close"})


async def answer_lifespan(receive: Receive, send: SendEvent) -> None:
    """Acknowledge the server's start and its stop. This runs on any event loop."""
    for _ in ("startup", "shutdown"):
        await send({"type": f"{(await receive())['type']}.complete"})


class _AsgiExchange(Exchange):
    """An `Exchange` on the `receive` and `send` of one ASGI call."""

    def __init__(self, scope: Event, receive: Receive, send: SendEvent) -> None:
        self.method, self.path = scope["method"], scope["path"]
        self.query = scope.get("query_string", b"")
        self.headers = exchange.joined(scope["headers"])
        declared = self.headers.get("content-length", "")
        # 18 digits are over any limit already, and `int` refuses a very long number.
        self.length = int(declared[:18]) if declared.isdecimal() else 0
        # A client with no address, as on a Unix socket, must not be taken for any other.
        self.connection = ClientAddress(*scope.get("client") or (None, object()))
        self.local_address = (scope.get("server") or [None])[0]
        self._receive = receive
        self._send = send
        self._body_deadline: float | None = None
        self._unsent_start: Event | None = None
        self._is_torn = False  # A write has begun and has not finished.

    async def read(self) -> tuple[bytes, bool]:
        if self._body_deadline is None:
            self._body_deadline = trio.current_time() + exchange.BODY_TIMEOUT
        with trio.move_on_at(self._body_deadline):
            if (event := await self._receive())["type"] != "http.request":
                raise ConnectionResetError
            return event.get("body", b""), bool(event.get("more_body"))
        raise TimeoutError

    async def wait_disconnected(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def respond(self, status: int, headers: ResponseHeaders, body: bytes) -> None:
        length = () if status == 204 else ((b"content-length", b"%d" % len(body)),)
        self._begin(status, headers + length)
        await self.write(body, more=False)

    def begin_stream(self, headers: ResponseHeaders) -> None:
        self._begin(200, headers)

    def _begin(self, status: int, headers: ResponseHeaders) -> None:
        """Keep the response's head for the next `write` to send, under that write's timeout."""
        self._unsent_start = {
            "type": "http.response.start",
            "status": status,
            "headers": [*headers],
        }

    async def write(self, data: bytes, *, more: bool) -> None:
        """Send in a task of its own, which a cancellation reaches only after `CANCEL_GRACE`.

        A server whose `send` is cancelled half way cannot finish the response, and the client would
        wait on. The grace is short, so that a client that does not read delays nothing for long.
        """
        if self._is_torn:
            raise ConnectionAbortedError
        start, self._unsent_start, self._is_torn = self._unsent_start, None, True
        sending = trio.move_on_at(trio.current_time() + exchange.WRITE_TIMEOUT, shield=True)
        ended = trio.Event()

        async def send() -> None:
            with sending:
                if start:
                    await self._send(start)
                await self._send({"type": "http.response.body", "body": data, "more_body": more})
                self._is_torn = False
            ended.set()

        async with hidden_nursery() as nursery:
            nursery.start_soon(send)
            try:
                await ended.wait()
            finally:
                sending.deadline = min(sending.deadline, trio.current_time() + CANCEL_GRACE)
        if self._is_torn:
            raise TimeoutError
