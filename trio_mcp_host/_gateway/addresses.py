"""This module puts a server's name into a resource's URI, so that a read finds its way back.

A client sees `mcp://SERVER/URI`. The URI of an MCP Apps view must keep its scheme, so `ui://REST`
is served as `ui://SERVER/REST`.
"""

from urllib.parse import quote, unquote

SCHEME = "mcp://"
VIEW_SCHEME = "ui://"
NOTICE_URI = "notice://lost-state"  # Of the part that the gateway itself adds to a read.


def served_uri(server: str, uri: str) -> str:
    scheme = VIEW_SCHEME if uri.startswith(VIEW_SCHEME) else SCHEME
    return f"{scheme}{quote(server, safe='')}/{uri.removeprefix(VIEW_SCHEME)}"


def read_uri(served: str) -> tuple[str, str] | None:
    """Undo `served_uri`: return the server's name and its own URI, or None for any other URI."""
    scheme, divider, rest = served.partition("://")
    server, _, own = rest.partition("/")
    if not own or scheme + divider not in (SCHEME, VIEW_SCHEME):
        return None
    return unquote(server), VIEW_SCHEME + own if scheme + divider == VIEW_SCHEME else own
