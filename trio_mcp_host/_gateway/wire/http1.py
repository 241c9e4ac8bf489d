"""HTTP/1.1 requests from bytes, and responses to bytes. There is no I/O here.

h11 decides what a valid request is, but costs about as much as the rest of a call. Nearly every
request is plain: its head arrives whole, is printable ASCII, and frames its body by one
`Content-Length`. Such a head can mean only one thing, and is read here. Any other goes to h11.

A client's plain heads often differ only in the body's length. A connection therefore remembers its
last one, and recognises the next by comparing bytes.
"""

import functools
import re
from http import HTTPStatus
from typing import NamedTuple

import h11

MAX_HEAD_SIZE = 64 * 1024
MAX_PLAIN_HEAD_SIZE = 8 * 1024  # A connection keeps its last one.

CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"
LAST_CHUNK = b"0\r\n\r\n"

_FIELDS = rb"(?:[\w!#$%&'*+.^`|~-]++: (?! )[ -~]++(?<! )\r\n)*+"
_PLAIN_HEAD = re.compile(rb"POST ([!-~]++) HTTP/1\.1\r\n(%s)\r\n" % _FIELDS)
_LENGTH_FIELD = b"\r\ncontent-length: "
_LENGTH = re.compile(rb"[0-9]{1,15}")
_NOT_PLAIN = frozenset({b"transfer-encoding", b"expect", b"upgrade"})
_SENDABLE = re.compile(rb"(?:[\w-]++: [^\0\r\n]*+\r\n)*+")
_STATUS_LINES = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n".encode() for s in HTTPStatus}


class BadRequest(Exception):
    """The bytes are not a valid request. `status` is the one to refuse them with."""

    def __init__(self, status: int) -> None:
        self.status = status


class Head(NamedTuple):
    """A request's line and headers, and what they say about the connection."""

    method: bytes
    target: bytes
    headers: list[tuple[bytes, bytes]]  # With lower-case names, and without `Content-Length`.
    keeps_alive: bool = True
    takes_chunks: bool = True  # An HTTP/1.0 client cannot read a chunked response.


class _PlainHead(NamedTuple):
    """A plain head: its bytes before and after the digits of the length, and what they mean."""

    before: bytes
    after: bytes
    parsed: Head


def _read_plain_head(data: bytes) -> _PlainHead | None:
    if not (match := _PLAIN_HEAD.match(data, 0, MAX_PLAIN_HEAD_SIZE)):
        return None
    head, lines, fields = match[0], match[2].splitlines(), {}
    for line in lines:
        name, _, value = line.partition(b": ")
        fields[name.lower()] = value
    if not (
        len(fields) == len(lines)
        and (length := fields.pop(b"content-length", b"")).isdigit()
        and b"host" in fields
        and _NOT_PLAIN.isdisjoint(fields)
        and fields.get(b"connection", b"keep-alive").lower() == b"keep-alive"
    ):
        return None
    start = head.lower().index(_LENGTH_FIELD) + len(_LENGTH_FIELD)
    parsed = Head(b"POST", match[1], list(fields.items()))
    return _PlainHead(head[:start], head[start + len(length) :], parsed)


class Requests:
    """One connection's requests. Nothing may be read from it after a `BadRequest`."""

    def __init__(self) -> None:
        self.unread = b""
        self.length = 0  # Of the current request's body, if its head declares that.
        self.is_in_body = False
        self.awaits_continue = False
        self._last_plain: _PlainHead | None = None
        self._body_left = 0  # Of a plain request.
        self._h11: h11.Connection | None = None  # While a request that is not plain is read.

    def head(self) -> Head | None:
        """Return the next request's head, or `None` until more is in `unread`.

        The result is the same object as last time if only the body's length has changed.
        """
        if not self._h11:
            if not self.unread:
                return None
            if head := self._repeated_head():
                return head
            self._last_plain = _read_plain_head(self.unread)
            if head := self._repeated_head():
                return head
            self._h11 = h11.Connection(h11.SERVER, MAX_HEAD_SIZE)
        request = self._next_event(self._h11)
        if not isinstance(request, h11.Request):
            return None
        headers, is_current = list(request.headers), request.http_version >= b"1.1"
        fields = dict(headers)
        if b"transfer-encoding" in fields and (b"content-length" in fields or not is_current):
            raise BadRequest(400)  # A proxy may have taken the body to end elsewhere.
        self.is_in_body = True
        self.awaits_continue = self._h11.they_are_waiting_for_100_continue
        self.length = int(fields.get(b"content-length", 0))
        if b"transfer-encoding" not in fields and not self.length:
            self.body()
        options = b",".join(value for name, value in headers if name == b"connection")
        closes = b"close" in map(bytes.strip, options.lower().split(b","))
        headers = [header for header in headers if header[0] != b"content-length"]
        return Head(request.method, request.target, headers, is_current and not closes, is_current)

    def _repeated_head(self) -> Head | None:
        """Take the last plain head from `unread`, if it is there again with any length."""
        if not self._last_plain:
            return None
        unread, (before, after, parsed) = self.unread, self._last_plain
        digits = unread.startswith(before) and _LENGTH.match(unread, len(before))
        if not (digits and unread.startswith(after, end := digits.end())):
            return None
        self.unread = unread[end + len(after) :]
        self.length = self._body_left = int(digits[0])
        self.is_in_body = self.length > 0
        return parsed

    def body(self) -> bytes:
        """Return as much of the body as has come. After the last piece, `is_in_body` is false."""
        if not self._h11:
            piece, self.unread = self.unread[: self._body_left], self.unread[self._body_left :]
            self._body_left -= len(piece)
            self.is_in_body = self._body_left > 0
            return piece
        pieces = []
        while isinstance(event := self._next_event(self._h11), h11.Data):
            pieces.append(event.data)
        if isinstance(event, h11.EndOfMessage):
            self.unread, self._h11 = self._h11.trailing_data[0], None
            self.is_in_body = self.awaits_continue = False
        return b"".join(pieces)

    def _next_event(self, parser: h11.Connection) -> object:
        if self.unread:
            parser.receive_data(self.unread)
            self.unread = b""
        try:
            return parser.next_event()
        except h11.RemoteProtocolError as error:
            raise BadRequest(error.error_status_hint) from None


@functools.lru_cache(maxsize=16)  # Nearly every response has the same one.
def response_head(status: int, headers: tuple[tuple[bytes, bytes], ...]) -> bytes:
    """Return the status line and these headers. The caller adds the rest, and the blank line."""
    lines = [b"%s: %s\r\n" % header for header in headers]
    fields = b"".join(lines)
    if fields.count(b"\n") != len(lines) or not _SENDABLE.fullmatch(fields):
        raise ValueError("a response's header is not valid in HTTP")
    return _STATUS_LINES[status] + fields


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)
