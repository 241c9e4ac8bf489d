"""Splits a byte stream into lines or server-sent events, in linear time and bounded memory."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple, SupportsInt

from .wire import EDGE, Unreadable, ends_with_a_message

# A line that is over the size limit is still read to its end, since its id may come last. These two
# multiples of the limit bound that reading.
MAX_OVERRUN_FOR_ID = 4  # At this multiple, we stop waiting for the id.
MAX_OVERRUN = 64  # At this multiple, we close the connection.
_SMALLEST_UNIT = 1024 * 1024  # A smaller limit counts as this size in those multiples.
_OPENERS = (b"{", b"{\r")  # How the first line of pretty-printed JSON ends.


class Overflow(NamedTuple):
    """Reports a line that is over the size limit.

    It is reported once when the line passes the limit. It is reported again, with `final` set, when
    the line ends or we stop waiting for its end.
    """

    ends: Unreadable
    final: bool


class MessageLimit:
    """A connection's current limit on the size of a message. `int()` gives its value."""

    def __init__(self, usual: int) -> None:
        self._sizes = [usual]

    def __int__(self) -> int:
        return max(self._sizes)

    @contextlib.contextmanager
    def at_least(self, size: int) -> Iterator[None]:
        """Raise the limit to `size` within the block, for a reply that is known to be large."""
        self._sizes.append(size)
        try:
            yield
        finally:
            self._sizes.remove(size)


class Lines:
    """Splits bytes into lines. Of a line that is over the limit, only the two ends are kept."""

    def __init__(self, limit: SupportsInt, margin: int = 0) -> None:
        self._given_limit = limit
        self._margin = margin
        self._limit = int(limit) + margin
        self._buffer = bytearray()
        self._size = 0  # The length of the current line, including bytes that were discarded.
        self._head = b""  # The start of the current line, set only once it is over the limit.
        # Whether the final `Overflow` of the current line has been reported.
        self._given_up = False

    @property
    def overrun(self) -> float:
        """The length of the current line, as a multiple of the limit."""
        return self._size / max(self._limit, _SMALLEST_UNIT)

    def feed(self, chunk: bytes) -> list[bytes | Overflow]:
        """Take the next bytes of the stream, and return the lines that they complete."""
        found: list[bytes | Overflow] = []
        self._limit = int(self._given_limit) + self._margin
        *ended, rest = chunk.split(b"\n")
        for piece in ended:
            if not self._size and len(piece) <= self._limit and not piece.endswith(_OPENERS):
                found.append(piece)
            else:
                self._add(piece, found)
                self._newline(found)
        if rest:
            self._add(rest, found)
        return found

    def _add(self, piece: bytes, found: list[bytes | Overflow]) -> None:
        self._size += len(piece)
        self._buffer += piece
        if self._size <= self._limit:
            return
        if not self._head:
            self._head = bytes(self._buffer[:EDGE])
            found.append(Overflow(Unreadable(self._head), final=False))
        self._buffer = self._buffer[-EDGE:]
        if self.overrun > MAX_OVERRUN_FOR_ID and not self._given_up:
            self._given_up = True
            found.append(Overflow(Unreadable(self._head), final=True))

    def _newline(self, found: list[bytes | Overflow]) -> None:
        if not self._head:
            found.append(bytes(self._buffer))
        elif not self._given_up:
            found.append(Overflow(Unreadable(self._head, bytes(self._buffer)), final=True))
        self._buffer = bytearray()
        self._size, self._head, self._given_up = 0, b"", False


class JsonLines(Lines):
    """Splits bytes into lines, but keeps a pretty-printed JSON object together as one line.

    Such an object starts at a line that ends with its only `{`, and goes on while the following
    lines are indented.
    """

    _indented = False  # Whether we are inside a pretty-printed object.
    _at_line_start = False  # Whether the next byte starts a line of that object.

    @property
    def unfinished(self) -> bytes:
        """The bytes since the last whole line, or nothing if they are over the limit."""
        return b"" if self._head else bytes(self._buffer)

    def flush(self) -> list[bytes | Overflow]:
        """End the current line as if its newline had arrived, and return it."""
        found: list[bytes | Overflow] = []
        self._indented = self._at_line_start = False
        super()._newline(found)
        return found

    def _add(self, piece: bytes, found: list[bytes | Overflow]) -> None:
        if self._at_line_start and piece:
            self._at_line_start = False
            self._indented = piece[0] in b' \t\r"'
            if not self._indented and not piece.startswith(b"}"):  # The object was never closed.
                super()._newline(found)
        super()._add(piece, found)

    def _newline(self, found: list[bytes | Overflow]) -> None:
        opens = not self._head and self._buffer.endswith(_OPENERS)
        if self._indented or (opens and self._buffer.count(b"{") == 1):
            super()._add(b"\n", found)
            self._indented = self._at_line_start = True
        else:
            super()._newline(found)


class Event(NamedTuple):
    """One server-sent event."""

    name: bytes
    data: bytes


class EventParser:
    """Parses `text/event-stream`. `last_id` and `retry` say how to resume the stream."""

    def __init__(self, limit: SupportsInt) -> None:
        self.last_id: str | None = None
        self.retry: float | None = None
        self._limit = limit
        self.restart()

    @property
    def limit(self) -> int:
        return int(self._limit)

    def restart(self) -> None:
        """Begin a new response, dropping what the last one left unfinished."""
        self.lines = Lines(self._limit, len(b"data: "))
        self._after_cr = False  # Whether the last chunk ended with CR, perhaps half of a CRLF.
        self._refusing = False  # Whether the current overlong line is being reported.
        self._reset()

    def _reset(self) -> None:
        self._name = b""
        self._id: bytes | None = None
        self._data = bytearray()
        self._overflowed = False

    def feed(self, chunk: bytes) -> list[Event | Overflow]:
        if not chunk:
            return []
        split_crlf, self._after_cr = self._after_cr, chunk.endswith(b"\r")
        if split_crlf:
            chunk = chunk.removeprefix(b"\n")
        lines = self.lines.feed(chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n"))
        return [item for item in map(self._take, lines) if item]

    def finish(self) -> list[Event | Overflow]:
        """Return the last event of a stream that has ended.

        Servers often leave out the blank line after their last event, so a whole message is
        accepted without it. A truncated event is dropped together with its id, so that the server
        sends it again when the stream is resumed.
        """
        last_id, next_id = self.last_id, self._id
        found = self.feed(b"\n\n")
        whole = [e for e in found if isinstance(e, Overflow) or ends_with_a_message(e.data)]
        # An id that was on the unfinished last line may be truncated, so it is dropped too.
        if not whole or next_id is None:
            self.last_id = last_id
        return whole

    def _take(self, line: bytes | Overflow) -> Event | Overflow | None:
        """Handle one line, and return any event that it completes or overflow that it causes."""
        if isinstance(line, Overflow):
            if not line.final:  # Report only a `data` line, and only once for each event.
                self._refusing = line.ends.head.startswith(b"data:") and not self._overflowed
            if not self._refusing:
                return None
            self._overflowed = True
            head = line.ends.head.removeprefix(b"data:")
            return Overflow(Unreadable(head, line.ends.tail), line.final)
        if not line:
            return self._dispatch()
        field, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
        value = value.removeprefix(b" ")
        if field == b"data" and not self._overflowed:
            self._data += value + b"\n"
            if len(self._data) > self.limit + 1:
                self._overflowed = True
                return Overflow(Unreadable(bytes(self._data[:EDGE])), final=True)
        elif field == b"event":
            self._name = value.strip()
        elif field == b"id" and b"\0" not in value:
            self._id = value.strip()
        elif field == b"retry" and value.isdigit() and len(value) < 10:
            self.retry = int(value) / 1000
        return None

    def _dispatch(self) -> Event | None:
        if self._id is not None:
            self.last_id = self._id.decode(errors="replace") or None
        data = b"" if self._overflowed else bytes(self._data[:-1])
        name = self._name or b"message"
        self._reset()
        return Event(name, data) if data else None
