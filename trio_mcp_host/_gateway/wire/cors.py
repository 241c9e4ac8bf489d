"""Lets the web pages of named origins use the gateway from a browser (CORS).

A request from such a page is served as if no page had made it, so it still needs a token.
"""

import re
from collections.abc import Mapping, Sequence

from ..._errors import ConfigError
from .exchange import ResponseHeaders

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9._-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?/?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_HEADER_NAMES = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z, ]+")
_EXPOSED = "mcp-session-id, mcp-protocol-version, www-authenticate, retry-after"


def read_origins(given: Sequence[str]) -> frozenset[str]:
    """Check each origin, and return it as a browser writes it."""
    if isinstance(given, str):
        raise ConfigError("allowed_origins must be a list, such as ['https://app.example.com']")
    origins = set()
    for origin in given:
        if not (match := _ORIGIN.fullmatch(str(origin).lower())):
            raise ConfigError(
                f"{origin!r} is not an origin. Give a scheme and a host, with no path or "
                "wildcard, such as 'https://app.example.com' or 'http://localhost:6274'"
            )
        scheme, host, port = match.groups("")
        origins.add(f"{scheme}://{host}{'' if port == _DEFAULT_PORTS.get(scheme) else port}")
    return frozenset(origins)


def grant(method: str, asked: Mapping[str, str]) -> ResponseHeaders:
    """Return the headers that let the page which made a request read the response."""
    granted = {"access-control-allow-origin": asked["origin"], "vary": "origin"}
    if method != "OPTIONS":
        granted["access-control-expose-headers"] = _EXPOSED
    else:
        granted["access-control-allow-methods"] = "GET, POST, DELETE"
        granted["access-control-max-age"] = "600"
        # A tool may name headers of its own (`Mcp-Param-*`), so no fixed list would do.
        if _HEADER_NAMES.fullmatch(names := asked.get("access-control-request-headers", "")):
            granted["access-control-allow-headers"] = names
        if asked.get("access-control-request-private-network") == "true":
            granted["access-control-allow-private-network"] = "true"
    return tuple((name.encode(), value.encode()) for name, value in granted.items())
