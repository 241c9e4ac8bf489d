"""What a request's method, path and headers say, before anyone is identified. There is no I/O here.

A client's requests on one connection mostly have the same head. So a `Route` holds only what
depends on the head and the connection, and is worked out once for all of those requests. Anything
that can change between two requests, such as whether a token is valid, does not belong here.
"""

import contextlib
import ipaddress
from collections.abc import Collection, Mapping
from functools import lru_cache
from urllib.parse import urlsplit

import attrs

from ..control import control_page
from . import cors
from .exchange import Exchange, ResponseHeaders

_HEADERS_OF_A_PROXY = ("forwarded", "x-forwarded-for", "x-real-ip")


@attrs.define(kw_only=True, repr=False)
class Route:
    """What a request's head says, in the form that the app needs to answer or refuse it."""

    headers: Mapping[str, str]  # The request's, without an `Origin` that is allowed.
    cors_headers: ResponseHeaders  # For the response. Empty unless its origin is allowed.
    control_page: str | None
    foreign_header: str | None  # "Host" or "Origin", if that names a host that is not allowed.
    content_type: str
    is_from_here: bool  # Whether the request began on this machine, and not just at a proxy on it.


class Router:
    """Makes each request's `Route`, and knows by which names the gateway may be addressed.

    `accepts_ip` lets a client name the gateway by the IP address at which it reached it.
    """

    def __init__(
        self, allowed_hosts: Collection[str], origins: Collection[str], *, accepts_ip: bool
    ) -> None:
        self._allowed_hosts = {*map(str.lower, allowed_hosts), *map(_host_in, allowed_hosts)} - {""}
        self._origins = origins
        self._accepts_ip = accepts_ip

    def allows(self, host: str | None) -> bool:
        """Whether `host` is one of the gateway's own names."""
        return host in self._allowed_hosts or is_loopback(host or "")

    def route(self, exchange: Exchange) -> Route:
        """Work out the `Route` of a request."""
        headers = exchange.headers
        cors_headers: ResponseHeaders = ()
        if headers.get("origin") in self._origins:
            cors_headers = cors.grant(exchange.method, headers)
            headers = {name: value for name, value in headers.items() if name != "origin"}
        client = exchange.connection.address
        return Route(
            headers=headers,
            cors_headers=cors_headers,
            control_page=control_page(exchange.path),
            foreign_header=self._foreign_header(headers, exchange.local_address),
            content_type=headers.get("content-type", "").partition(";")[0].strip().lower(),
            is_from_here=(client is None or is_loopback(client))
            and is_loopback(_host_in(headers.get("host", "")))
            and headers.keys().isdisjoint(_HEADERS_OF_A_PROXY),
        )

    def _foreign_header(self, headers: Mapping[str, str], local_address: object) -> str | None:
        """Return "Host" or "Origin" if that header names a host that is not allowed."""
        # A web page can reach a loopback port under a name of its own (DNS rebinding).
        for header in ("host", "origin") if "origin" in headers else ("host",):
            host = _host_in(headers.get(header, ""))
            if not (host and (self.allows(host) or (self._accepts_ip and host == local_address))):
                return header.title()
        return None


@lru_cache(maxsize=16)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@lru_cache(maxsize=16)  # Nearly every request has the same one.
def _host_in(text: str) -> str:
    """Return the name or address in `host`, `host:port` or a URL."""
    with contextlib.suppress(ValueError):
        return urlsplit(text if "//" in text else f"//{text}").hostname or ""
    return ""
