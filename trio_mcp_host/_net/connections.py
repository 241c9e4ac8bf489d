"""This module keeps the TCP connections to one origin. `Pool` imports it when it is first needed.

It uses httpcore's connections but not httpcore's pool. That pool visits every connection twice for
each request, and leaks a connection whose request was cancelled just as it connected. Here each
request owns its connection until its response is closed.
"""

import collections
import contextlib
import contextvars
import encodings.idna  # noqa: F401  # Or the first connection would import it, within its deadline.
import logging
import math
import socket
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias, cast

import httpcore2
import httpx2
import trio

from .budget import Budget

TcpConnection: TypeAlias = httpcore2.AsyncConnectionInterface

MAX_IDLE = 128
# Node and uvicorn close an idle connection after 5 s, so we stop using it sooner. If it closed just
# as we sent a request, we could not tell whether that had run, and so could not send it again.
IDLE_EXPIRY = 4.0

# An event stream can be silent for weeks. Keep-alive probes stop a NAT from forgetting it, and
# detect a vanished peer within two minutes. The kernel sends no probes while data is
# unacknowledged, and would retransmit that data for a quarter of an hour. TCP_USER_TIMEOUT, in ms,
# limits that. TCP_KEEPALIVE is the name that macOS has for TCP_KEEPIDLE.
_PROBES = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 4}
_PROBES["TCP_USER_TIMEOUT"] = 90_000
_SOCKET_OPTIONS = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in _PROBES.items()
    if hasattr(socket, name)
]
_FAILURES = (
    httpcore2.NetworkError,
    httpcore2.ProtocolError,
    httpcore2.ProxyError,
    httpcore2.TimeoutException,
)

# At DEBUG, httpcore logs every response's headers, with their cookies, session ids and URLs. This
# filter drops the records of our requests, and keeps those of the rest of the program.
_ours = contextvars.ContextVar("ours", default=False)
for _name in ("connection", "http11", "proxy", "socks"):
    logging.getLogger(f"httpcore2.{_name}").addFilter(lambda record: not _ours.get())


class _using_httpcore(contextlib.AbstractContextManager[None]):
    """Silences httpcore's log, and turns its errors into httpx's errors of the same names."""

    def __enter__(self) -> None:
        self._token = _ours.set(True)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        _ours.reset(self._token)
        if isinstance(error, _FAILURES):
            raise getattr(httpx2, type(error).__name__)(str(error)) from error


class Connections:
    """The open and idle connections to the origin of `url`, directly or through `proxy`.

    `on_idle` is called whenever a connection becomes idle, so that the pool can schedule its
    expiry.
    """

    def __init__(
        self,
        url: httpx2.URL,
        context: ssl.SSLContext | None,
        proxy: str | None,
        on_idle: Callable[[], object],
    ) -> None:
        self._on_idle = on_idle
        self._budget = Budget.current()  # Limits idle connections across the whole `trio.run`.
        self._origin = _core_url(url).origin
        self._context = context
        self._proxy = _core_proxy(proxy, context) if proxy else None
        # This pool stays empty. Only its `create_connection` is used, which knows about proxies.
        self._factory = httpcore2.AsyncConnectionPool(
            context, self._proxy, network_backend=_Backend()
        )
        self._open: set[TcpConnection] = set()
        self._idle = collections.deque[tuple[float, TcpConnection]]()  # In order of expiry.

    async def send(
        self, request: httpx2.Request, on_send: Callable[[], object] | None
    ) -> httpx2.Response:
        """Send a request, and return its response with the body unread.

        `on_send` is called just before the request's first byte is written. A request that fails
        before then has certainly not run.
        """
        outgoing = httpcore2.Request(
            request.method,
            _core_url(request.url),
            headers=request.headers.raw,
            content=cast("httpx2.AsyncByteStream", request.stream),
            extensions=request.extensions,
        )
        try:
            with _using_httpcore():
                connection = await self._take(request)
                if on_send and connection.is_available():
                    on_send()
                elif on_send:  # It has yet to connect.
                    outgoing.extensions = {
                        **outgoing.extensions,
                        "trace": partial(_report_send, on_send),
                    }
                try:
                    response = await connection.handle_async_request(outgoing)
                except BaseException:
                    await self._discard(connection)
                    raise
        except httpcore2.ConnectionNotAvailable:
            # The server had closed this idle connection, so nothing was sent. The recursion is
            # bounded by the number of idle connections.
            return await self.send(request, on_send)
        body = _ResponseBody(response, partial(self._release, connection, response))
        return httpx2.Response(
            response.status, headers=response.headers, stream=body, extensions=response.extensions
        )

    @property
    def next_expiry(self) -> float:
        return self._idle[0][0] if self._idle else math.inf

    async def close_expired(self) -> None:
        """Close the idle connections that have expired, and the oldest beyond `MAX_IDLE`."""
        while len(self._idle) > MAX_IDLE or self.next_expiry <= trio.current_time():
            await self._discard(self._idle.popleft()[1])

    async def _take(self, request: httpx2.Request) -> TcpConnection:
        """Return the most recently used idle connection, or else a new one."""
        await self.close_expired()
        while self._idle and self._idle[-1][1].has_expired():  # The server has closed it.
            await self._discard(self._idle.pop()[1])
        if self._proxy and self._needs_tunnel(self._proxy, request):
            connection = await self._tunnel(self._proxy, request.url)
        elif self._idle:
            connection = self._idle.pop()[1]
            self._budget.idle.remove(connection)
        else:
            connection = self._factory.create_connection(self._origin)
        self._open.add(connection)
        return connection

    def _needs_tunnel(self, proxy: httpcore2.Proxy, request: httpx2.Request) -> bool:
        # httpcore opens a tunnel only for TLS. A plain WebSocket needs one too, because a proxy
        # would not pass its upgrade on.
        is_plain_via_http_proxy = self._origin.scheme == b"http" and proxy.url.scheme.startswith(
            b"http"
        )
        return is_plain_via_http_proxy and "upgrade" in request.headers

    async def _tunnel(self, proxy: httpcore2.Proxy, url: httpx2.URL) -> TcpConnection:
        """Send `CONNECT` to the proxy, and return a plain HTTP connection through the tunnel."""
        target = url.netloc if url.port else url.netloc + b":80"
        request = httpcore2.Request(
            "CONNECT",
            proxy.url,
            headers=[(b"Host", target), *proxy.headers],
            extensions={"target": target},
        )
        outer = httpcore2.AsyncHTTPConnection(
            proxy.url.origin, self._context, network_backend=_Backend()
        )
        try:
            response = await outer.handle_async_request(request)
            if response.status >= 300:
                phrase = httpx2.codes.get_reason_phrase(response.status)
                raise httpcore2.ProxyError(f"{response.status} {phrase}")
        except BaseException:
            await self._discard(outer)
            raise
        return httpcore2.AsyncHTTP11Connection(self._origin, response.extensions["network_stream"])

    async def _release(self, connection: TcpConnection, response: httpcore2.Response) -> None:
        """Close a response, and keep its connection for reuse if the budget has room."""
        try:
            await response.aclose()
        finally:
            is_reusable = connection.is_available() and connection in self._open
            if is_reusable and self._budget.has_room_for_idle:
                self._budget.idle.add(connection)
                self._idle.append((trio.current_time() + IDLE_EXPIRY, connection))
                self._on_idle()
            else:
                await self._discard(connection)

    async def _discard(self, connection: TcpConnection) -> None:
        self._open.discard(connection)
        self._budget.idle.discard(connection)
        with _using_httpcore(), trio.move_on_at(-math.inf, shield=True):  # Waits for nothing.
            await connection.aclose()

    async def aclose(self) -> None:
        self._idle.clear()
        for connection in list(self._open):
            await self._discard(connection)


async def _report_send(on_send: Callable[[], object], step: str, details: dict[str, Any]) -> None:
    """A trace hook that calls `on_send` when httpcore writes a request other than `CONNECT`."""
    if step.endswith("send_request_headers.started") and details["request"].method != b"CONNECT":
        on_send()


class _ResponseBody(httpx2.AsyncByteStream):
    """A response's body, which calls `release` once when it is closed."""

    def __init__(
        self, response: httpcore2.Response, release: Callable[[], Awaitable[None]]
    ) -> None:
        self._parts = cast("AsyncGenerator[bytes, None]", aiter(response.stream))  # type: ignore[arg-type]
        self._release: Callable[[], Awaitable[None]] | None = release

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        with _using_httpcore():
            return await anext(self._parts)

    async def aclose(self) -> None:
        if release := self._release:
            self._release = None
            with _using_httpcore():
                try:
                    await self._parts.aclose()  # httpx leaves it to the garbage collector.
                finally:
                    await release()


class _Backend(httpcore2.TrioBackend):
    """Sets our socket options on every connection, including those to a proxy."""

    async def connect_tcp(self, *args: Any, **kwargs: Any) -> httpcore2.AsyncNetworkStream:
        kwargs["socket_options"] = _SOCKET_OPTIONS
        return await super().connect_tcp(*args, **kwargs)


def _core_url(url: httpx2.URL) -> httpcore2.URL:
    return httpcore2.URL(
        scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path
    )


def _core_proxy(setting: str, context: ssl.SSLContext | None) -> httpcore2.Proxy:
    try:
        proxy = httpx2.Proxy(setting)
        if proxy.url.scheme.startswith("socks"):
            __import__("socksio")
    except (ValueError, httpx2.InvalidURL):  # Their text may quote a password.
        raise httpx2.ProxyError("the proxy setting is not an http, https or socks5 URL") from None
    except ImportError:
        raise httpx2.ProxyError("a SOCKS proxy needs `pip install socksio`") from None
    secure = proxy.url.scheme == "https"
    return httpcore2.Proxy(
        _core_url(proxy.url), proxy.raw_auth, ssl_context=context if secure else None
    )
