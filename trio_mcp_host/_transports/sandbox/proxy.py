"""This module carries a sandboxed server's connections out, by an HTTP proxy or a forwarded port.

It runs in the host's process, on listening sockets that `network.py` has opened inside the sandbox.
The *client* here is the sandboxed MCP server. The *upstream* is the destination, or else the user's
own HTTP proxy if one is set.

The proxy takes two kinds of request. After a `CONNECT`, which clients use for HTTPS, it copies
bytes in both directions without reading them. A plain HTTP request is passed on, and the connection
is closed after its response, so that a second request cannot follow it unchecked.

Whether a destination is allowed is decided in `outbound.py`.
"""

import contextlib
import errno
import http
import logging
import re
from collections.abc import Iterable, Mapping

import h11
import trio

from ..._config.domains import Destination
from ..._net.budget import descriptor_limit
from .outbound import ConnectFailed, Outbound, Refused, Upstream

logger = logging.getLogger("trio_mcp_host")

MAX_CONNECTIONS = 256  # For one sandbox. More wait in the listener's queue.
MAX_HEAD = 64 * 1024
READ_SIZE = 64 * 1024
# The limit on each step of opening a connection. An open connection has no idle timeout, because
# only the server knows how long an answer may take.
OPEN_TIMEOUT = 30.0
# The longest silence in one direction once the other direction has ended.
HALF_CLOSED_TIMEOUT = 60.0
LINGER = 1.0  # How long the client has to close first, once it has its response.
ACCEPT_PAUSE = 0.1  # The pause after a failed accept, as when descriptors have run out.

_URL = re.compile(r"(?i:http)://([^/?#]*)([^#]*)")
# These headers apply to a single hop (RFC 9110, 7.6.1). h11 rewrites the framing headers itself.
_NOT_FORWARDED = frozenset(
    {b"connection", b"keep-alive", b"te", b"upgrade", b"host"}
    | {b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"}
)
_CLOSE = (b"Connection", b"close")
_CONNECTION_ERRORS = (trio.BrokenResourceError, h11.ProtocolError, OSError)


class SandboxProxy:
    """Accepts one sandbox's connections, and carries each in a task of its own."""

    def __init__(self, outbound: Outbound) -> None:
        self._outbound = outbound
        # A connection takes two descriptors, so one server can use an eighth of the host's limit.
        self._slots = trio.Semaphore(int(min(MAX_CONNECTIONS, descriptor_limit() / 16)))

    async def serve(self, listeners: Mapping[trio.socket.SocketType, Destination | None]) -> None:
        """Serve until cancelled. A listener that has no destination speaks HTTP."""
        async with trio.open_nursery() as nursery:
            for listener, destination in listeners.items():
                nursery.start_soon(self._accept, nursery, listener, destination)

    async def _accept(
        self,
        nursery: trio.Nursery,
        listener: trio.socket.SocketType,
        destination: Destination | None,
    ) -> None:
        while True:
            await trio.lowlevel.wait_readable(listener)  # An idle listener must not hold a slot.
            await self._slots.acquire()
            try:
                client, _ = await listener.accept()
            except OSError as error:
                self._slots.release()
                await trio.sleep(0 if error.errno == errno.ECONNABORTED else ACCEPT_PAUSE)
            else:
                nursery.start_soon(self._serve_connection, client, destination)

    async def _serve_connection(
        self, client: trio.socket.SocketType, destination: Destination | None
    ) -> None:
        """Serve one connection to its end, and release its slot."""
        try:
            with client:
                if destination:
                    await self._forward_port(trio.SocketStream(client), destination)
                else:
                    await self._serve_http(_HttpStream(trio.SocketStream(client), h11.SERVER))
        except* (*_CONNECTION_ERRORS, Refused, ConnectFailed, trio.TooSlowError):
            pass  # The client sees its connection close. `Outbound` has reported any refusal.
        except* Exception:  # What a server sends must not be able to end the host.
            logger.exception("the sandbox's proxy dropped a connection")
        finally:
            self._slots.release()

    async def _forward_port(self, client: trio.SocketStream, destination: Destination) -> None:
        """Join a connection on a forwarded port to that port's fixed destination."""
        with trio.fail_after(OPEN_TIMEOUT):
            upstream = await self._outbound.open(destination, None)
        try:
            await _splice(client, upstream.stream)
        finally:
            await trio.aclose_forcefully(upstream.stream)

    async def _serve_http(self, client: "_HttpStream") -> None:
        """Serve one request to the HTTP proxy, and send any failure as an HTTP error."""
        try:
            with trio.fail_after(OPEN_TIMEOUT):
                request = await client.receive()
            if not isinstance(request, h11.Request):
                return None
            destination, path = _target_of(request)
        except (h11.RemoteProtocolError, ValueError) as error:
            return await client.fail(400, f"the sandbox's proxy cannot read the request: {error}")
        try:
            with trio.fail_after(OPEN_TIMEOUT):
                upstream = await self._outbound.open(destination, "http" if path else "https")
            try:
                if path:  # Only `CONNECT` has none.
                    await _relay(client, request, upstream, destination, path)
                else:
                    await _tunnel(client, upstream, destination)
            finally:
                await trio.aclose_forcefully(upstream.stream)
        except* Refused as errors:
            await client.fail(403, str(errors.exceptions[0]))
        except* ConnectFailed as errors:
            await client.fail(502, f"cannot reach {destination}: {errors.exceptions[0]}")
        except* trio.TooSlowError:
            await client.fail(504, f"cannot reach {destination}: it timed out")
        except* _CONNECTION_ERRORS:
            await client.fail(502, f"the connection to {destination} broke")


class _HttpStream:
    """A stream, with the h11 state machine for our end of it."""

    def __init__(self, stream: trio.abc.Stream, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.stream = stream
        self.http = h11.Connection(role, max_incomplete_event_size=MAX_HEAD)

    async def receive(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(bytes(await self.stream.receive_some(READ_SIZE)))
        return event

    async def send(self, event: h11.Event) -> None:
        await self.stream.send_all(self.http.send(event) or b"")

    async def copy_body_to(self, other: "_HttpStream") -> None:
        while isinstance(event := await self.receive(), h11.Data):
            await other.send(event)
        await other.send(h11.EndOfMessage())

    async def fail(self, status: int, text: str) -> None:
        """Send an error, unless a response has begun."""
        if self.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            return
        body = f"{text}\n".encode()
        headers = [(b"Content-Type", b"text/plain"), (b"Content-Length", b"%d" % len(body)), _CLOSE]
        reason = http.HTTPStatus(status).phrase
        with trio.move_on_after(LINGER):
            await self.send(h11.Response(status_code=status, reason=reason, headers=headers))
            await self.send(h11.Data(body))
            # To close with some of the request unread would reset the connection, and the error
            # could be lost.
            await _send_eof(self.stream)
            async for _ in self.stream:
                pass


def _target_of(request: h11.Request) -> tuple[Destination, str | None]:
    """Return a request's destination and path. The path is None for `CONNECT`.

    The `Host` header is ignored, and `_relay` replaces it, so it cannot disagree with the
    destination that was checked.
    """
    target = request.target.decode("ascii")
    if request.method == b"CONNECT":
        return Destination.parse(target), None
    if not (url := _URL.fullmatch(target)):
        raise ValueError("it must be CONNECT, or name a whole http:// URL")
    if {b"content-length", b"transfer-encoding"} <= {name for name, _ in request.headers}:
        raise ValueError("it gives its length in two ways")
    return Destination.parse(url[1], 80), "/" + url[2].removeprefix("/")


def _forwarded(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    """Return the headers that may go on to the next hop."""
    return [(name, value) for name, value in headers if name.lower() not in _NOT_FORWARDED]


async def _relay(
    client: _HttpStream,
    request: h11.Request,
    upstream: Upstream,
    destination: Destination,
    path: str,
) -> None:
    """Pass on one plain HTTP request and its response.

    The two bodies are copied at the same time, because either side may wait for the other.
    """
    remote = _HttpStream(upstream.stream, h11.CLIENT)
    host = str(destination).removesuffix(":80")
    target = f"http://{host}{path}" if upstream.via_proxy else path
    headers = [(b"Host", host.encode()), *_forwarded(request.headers.raw_items())]
    headers += [*upstream.proxy_headers, _CLOSE]

    async def send_body() -> None:
        with contextlib.suppress(trio.BrokenResourceError):  # The remote may have answered early.
            await client.copy_body_to(remote)
        async for _ in client.stream:  # Only to learn that the client has gone.
            pass
        nursery.cancel_scope.cancel()

    with trio.fail_after(OPEN_TIMEOUT):
        await remote.send(h11.Request(method=request.method, target=target, headers=headers))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(send_body)
        while isinstance(response := await remote.receive(), h11.InformationalResponse):
            if client.http.they_are_waiting_for_100_continue and response.status_code == 100:
                await client.send(h11.InformationalResponse(status_code=100, headers=[]))
        assert isinstance(response, h11.Response)  # h11 raises if the stream ends first.
        status, reason = response.status_code, response.reason
        headers = [*_forwarded(response.headers.raw_items()), _CLOSE]
        await client.send(h11.Response(status_code=status, reason=reason, headers=headers))
        await remote.copy_body_to(client)
        await _send_eof(client.stream)
        nursery.cancel_scope.relative_deadline = LINGER


async def _tunnel(client: _HttpStream, upstream: Upstream, destination: Destination) -> None:
    """Answer a `CONNECT`, pass on the bytes that each side has sent early, and join the streams."""
    with trio.fail_after(OPEN_TIMEOUT):
        early = await _ask_for_tunnel(upstream, destination) if upstream.via_proxy else b""
        await client.send(h11.Response(status_code=200, reason="OK", headers=[]))
        await client.stream.send_all(early)
        await upstream.stream.send_all(client.http.trailing_data[0])
    await _splice(client.stream, upstream.stream)


async def _ask_for_tunnel(upstream: Upstream, destination: Destination) -> bytes:
    """Send `CONNECT` to the user's proxy. Returns any bytes that came after its response."""
    proxy = _HttpStream(upstream.stream, h11.CLIENT)
    target = str(destination).encode()
    headers = [(b"Host", target), *upstream.proxy_headers]
    await proxy.send(h11.Request(method="CONNECT", target=target, headers=headers))
    await proxy.send(h11.EndOfMessage())
    while not isinstance(response := await proxy.receive(), h11.Response):
        pass
    if response.status_code >= 300:
        raise ConnectFailed(f"the host's own proxy answered {response.status_code}")
    return proxy.http.trailing_data[0]


async def _splice(one: trio.abc.Stream, other: trio.abc.Stream) -> None:
    """Copy in both directions until both have ended, buffering at most one read in each."""
    half_closed = False

    async def copy(source: trio.abc.Stream, sink: trio.abc.Stream) -> None:
        nonlocal half_closed
        # A broken sink does not cancel the other direction, which may still be delivering what the
        # sink sent before it broke.
        with contextlib.suppress(trio.BrokenResourceError):
            while data := await source.receive_some(READ_SIZE):
                await sink.send_all(data)
                if half_closed:
                    nursery.cancel_scope.relative_deadline = HALF_CLOSED_TIMEOUT
        half_closed = True
        nursery.cancel_scope.relative_deadline = HALF_CLOSED_TIMEOUT
        await _send_eof(sink)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(copy, one, other)
        nursery.start_soon(copy, other, one)


async def _send_eof(stream: trio.abc.Stream) -> None:
    # TLS to the user's proxy cannot half-close.
    if isinstance(stream, trio.abc.HalfCloseableStream):
        with contextlib.suppress(trio.BrokenResourceError):
            await stream.send_eof()
