"""One HTTP request and its response, as the gateway's app sees them.

This is the seam between the app and a web server. `listener.py` implements it on a socket, and
`asgi.py` on any ASGI server. Each implementation enforces the two timeouts below.
"""

import abc
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from ..clients import ClientAddress

BODY_TIMEOUT = 10.0  # For the whole of a request's body.
WRITE_TIMEOUT = 30.0  # For the client to take one write.

ResponseHeaders: TypeAlias = tuple[tuple[bytes, bytes], ...]


class Exchange(abc.ABC):
    """One request to the gateway, and the means to answer it.

    A method raises `TimeoutError` if the client is too slow, or `OSError` if it has gone.
    """

    method: str
    path: str
    query: bytes
    headers: Mapping[str, str]  # As `joined` gives them. They may lack `Content-Length`.
    length: int  # Of the body, or 0 if the request does not declare it.
    connection: ClientAddress  # The client's end.
    local_address: object  # The IP address at which the client reached us.
    # For the app to keep what it has worked out from the attributes above. A server may leave it
    # in place for a connection's next request if none of them but `length` has changed.
    memo: Any = None

    @abc.abstractmethod
    async def read(self) -> tuple[bytes, bool]:
        """Return the next piece of the request's body, and whether more follows."""

    @abc.abstractmethod
    async def wait_disconnected(self) -> None:
        """Return once the client has closed the connection."""

    @abc.abstractmethod
    async def respond(self, status: int, headers: ResponseHeaders, body: bytes) -> None:
        """Send a whole response. This adds its `Content-Length`."""

    @abc.abstractmethod
    def begin_stream(self, headers: ResponseHeaders) -> None:
        """Begin a 200 response of unknown length. Its head leaves with the first `write`."""

    @abc.abstractmethod
    async def write(self, data: bytes, *, more: bool) -> None:
        """Send a piece of a stream, which ends unless `more` is true."""


def joined(fields: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    """Return headers by their lower-case names, with commas between the values of one name."""
    headers: dict[str, str] = {}
    for raw_name, raw_value in fields:
        name, value = raw_name.decode("latin-1").lower(), raw_value.decode("latin-1")
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers
