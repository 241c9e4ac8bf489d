"""The response to one request over Streamable HTTP."""

import contextlib
import functools

import trio

from ..._json import JsonObject
from ..._jsonrpc.codes import MISSING_CAPABILITY
from .. import messages
from .exchange import Exchange, ResponseHeaders

KEEP_ALIVE = 15.0  # Proxies and HTTP clients give up on a response that stays silent.

_JSON = ((b"content-type", b"application/json"),)
_EVENT_STREAM = (
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)
_HEADERS_OF_STATUS = {
    405: ((b"allow", b"GET, POST, DELETE"),),
    429: ((b"retry-after", b"1"),),
    503: ((b"retry-after", b"1"),),
}


class Response:
    """JSON if the reply is all there is to send, or an event stream if anything comes before it.

    If the client has gone or does not read, nothing more is sent, and no method raises.
    """

    is_modern = False
    is_over = False
    _is_streaming = False

    def __init__(self, exchange: Exchange, headers: ResponseHeaders) -> None:
        self.headers = headers  # Sent beside those that the status and the body call for.
        self._exchange = exchange

    # Only a slow response or a stream needs these, so they are made at their first use.
    watching = functools.cached_property(lambda _: trio.CancelScope())
    is_unwatched = functools.cached_property(lambda _: trio.Event())
    _writing = functools.cached_property(lambda _: trio.StrictFIFOLock())
    _attending = functools.cached_property(lambda _: trio.CancelScope())

    async def attend(self, on_disconnect: trio.CancelScope | None) -> None:
        """Send keep-alive comments until the client is lost, and then cancel the given scope."""
        with self._attending, contextlib.suppress(OSError):
            while True:
                with trio.move_on_after(KEEP_ALIVE):
                    await self._exchange.wait_disconnected()
                    break
                await self.event(b":\n\n")
        self.is_over = True
        if on_disconnect:
            on_disconnect.cancel()

    async def message(self, message: JsonObject, encoded: bytes = b"") -> None:
        """Send a request's reply, or a notification or question that comes before the reply."""
        data = encoded or messages.encode(message)
        if "method" in message or self._is_streaming:
            # A reply is the last event on its stream.
            await self.event(b"event: message\ndata: %s\n\n" % data, more="method" in message)
        elif "error" in message and self.is_modern:
            await self.whole(400 if message["error"]["code"] == MISSING_CAPABILITY else 200, data)
        else:
            await self.whole(200, data)

    async def whole(self, status: int, body: bytes = b"", kind: bytes | None = None) -> None:
        """Send a response that is no stream. `kind` is the body's type, if that is not JSON."""
        if self.is_over:
            return
        self.is_over = True
        headers = self.headers + _HEADERS_OF_STATUS.get(status, ())
        if body:
            headers += ((b"content-type", kind),) if kind else _JSON
        try:
            await self._exchange.respond(status, headers, body)
        except OSError:
            self._attending.cancel()

    async def event(self, data: bytes, *, more: bool = True) -> None:
        """Send a piece of the event stream. The first piece begins the stream."""
        async with self._writing:
            if self.is_over:
                return
            if not self._is_streaming:
                self._exchange.begin_stream(_EVENT_STREAM + self.headers)
            self._is_streaming, self.is_over = True, not more
            try:
                await self._exchange.write(data, more=more)
            except OSError:
                self.is_over = True
                self._attending.cancel()

    async def end(self) -> None:
        """End the response with no reply, unless it has ended already."""
        if not self.is_over:
            await self.event(b"", more=False)
