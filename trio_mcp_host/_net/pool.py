"""This module provides the HTTP transport for MCP servers and model APIs.

It chooses the proxy and the trusted certificates for each origin, and explains why a connection has
failed. `connections.py` has the connections themselves.
"""

import contextlib
import functools
import ipaddress
import math
import os
import ssl
from collections.abc import Mapping
from typing import TYPE_CHECKING

import httpx2
import trio

from .._concurrency import off_loop, preload
from .._failure import Failure

if TYPE_CHECKING:
    from .connections import Connections

# The key of a request extension. Its value is a function that is called just before the request is
# written to a connection.
ON_SEND = "trio_mcp_host.on_send"


@functools.lru_cache(maxsize=8)
def _ssl_context_for(cafile: str | None, capath: str | None) -> ssl.SSLContext:
    if cafile or capath:
        return ssl.create_default_context(cafile=cafile, capath=None if cafile else capath)
    return httpx2.create_ssl_context(trust_env=False)


async def default_ssl_context(env: Mapping[str, str]) -> ssl.SSLContext:
    """Return the context that `SSL_CERT_FILE` or `SSL_CERT_DIR` asks for.

    Building a context takes 50 ms, so it is built in a thread and cached.
    """
    cafile, capath = env.get("SSL_CERT_FILE"), env.get("SSL_CERT_DIR")
    try:
        return await off_loop(lambda: _ssl_context_for(cafile or None, capath or None))
    except OSError as error:
        raise httpx2.ConnectError(f"cannot read SSL_CERT_FILE ({cafile}): {error}") from None


async def load_default_ssl_context(env: Mapping[str, str]) -> None:
    """Build the context ahead of time, so that it does not count against a request's deadline."""
    with contextlib.suppress(httpx2.ConnectError):  # The first request reports it.
        await default_ssl_context(env)


def proxy_for(url: httpx2.URL, env: Mapping[str, str]) -> str | None:
    """The proxy that `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY` name for `url`.

    This machine is reached directly, unless `NO_PROXY` has `<-loopback>`, as Chromium spells it.
    """

    def variable(name: str) -> str:
        return env.get(name) or env.get(name.upper(), "")

    proxy = (variable(f"{url.scheme}_proxy") or variable("all_proxy")).strip()
    exemptions = variable("no_proxy").lower().replace(",", " ").split()
    if not proxy or any(_exempts(entry, url) for entry in exemptions):
        return None
    if _is_this_machine(url.host) and "<-loopback>" not in exemptions:
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return f".{host}".removesuffix(".").endswith(".localhost")
    address = getattr(address, "ipv4_mapped", None) or address
    # Local servers print 0.0.0.0 as their address, and people paste that.
    return address.is_loopback or address.is_unspecified


def _exempts(entry: str, url: httpx2.URL) -> bool:
    """Whether one item of `NO_PROXY` matches `url`: `*`, an address range, or a domain."""
    try:
        return ipaddress.ip_address(url.host) in ipaddress.ip_network(entry, strict=False)
    except ValueError:
        domain = "." + entry.lstrip("*.")
    host = f".[{url.host}]" if ":" in url.host else f".{url.host}"
    port = url.port or (443 if url.scheme == "https" else 80)
    return entry == "*" or host.endswith(domain) or f"{host}:{port}".endswith(domain)


class Pool(httpx2.AsyncBaseTransport):
    """Connections, pooled by origin, that follow the proxy and trust settings of `env`.

    httpx's own client reads only the process environment, and builds an SSL context on the event
    loop whether or not it needs one.
    """

    def __init__(self, env: Mapping[str, str], ssl_context: ssl.SSLContext | None = None) -> None:
        self._env = env
        self._ssl_context = ssl_context
        self._origins: dict[tuple[str, bytes], Connections] = {}
        self._waiting_for_idle = trio.lowlevel.ParkingLot()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        origin = request.url.scheme, request.url.netloc
        if origin not in self._origins:
            self._origins.setdefault(origin, await self._open(request.url))
        return await self._origins[origin].send(request, request.extensions.get(ON_SEND))

    async def _open(self, url: httpx2.URL) -> "Connections":
        if url.scheme not in ("http", "https"):
            raise httpx2.UnsupportedProtocol("the URL must start with http:// or https://")
        await preload("httpcore2")
        from .connections import Connections

        proxy = proxy_for(url, self._env)
        context = None
        if url.scheme == "https" or (proxy or "").lower().startswith("https:"):
            context = self._ssl_context or await default_ssl_context(self._env)
        return Connections(url, context, proxy, self._waiting_for_idle.unpark)

    async def close_idle_connections(self) -> None:
        """Close each idle connection as it expires, until cancelled.

        If this task is not running, expired connections are closed by the next request.
        """
        while True:
            for connections in list(self._origins.values()):
                await connections.close_expired()
            due = min((each.next_expiry for each in self._origins.values()), default=math.inf)
            await (self._waiting_for_idle.park() if due == math.inf else trio.sleep_until(due))

    async def aclose(self) -> None:
        for connections in list(self._origins.values()):
            await connections.aclose()


def diagnose(error: BaseException) -> Failure:
    """Describe a network error by its root cause. The outer errors say only that it failed."""
    chain = [error]
    while len(chain) < 16 and (inner := _cause_of(chain[-1])):
        chain.append(inner)
    for link in reversed(chain):
        if isinstance(link, ssl.SSLCertVerificationError):
            cause = f"its certificate was refused ({link.verify_message})"
            fix = "if a private CA signed it, set SSL_CERT_FILE"
            return Failure(kind="certificate", cause=cause, fix=fix)
        if isinstance(link, ssl.SSLError) and isinstance(error, httpx2.ConnectError):
            cause = f"the TLS handshake failed ({link.reason or link})"
            return Failure(kind="tls", cause=cause, fix="check the scheme of its URL")
        if isinstance(link, ConnectionError) and link.errno:
            cause = os.strerror(link.errno).lower()
            refused = isinstance(link, ConnectionRefusedError)
            return Failure(kind="connection-refused" if refused else "unreachable", cause=cause)
        if isinstance(link, OSError) and link.strerror:
            return Failure(kind="unreachable", cause=link.strerror)
    return Failure(kind="unreachable", cause=str(error) or type(error).__name__)


def _cause_of(error: BaseException) -> BaseException | None:
    if isinstance(error, BaseExceptionGroup):
        return error.exceptions[0]
    return error.__cause__ or (None if error.__suppress_context__ else error.__context__)
