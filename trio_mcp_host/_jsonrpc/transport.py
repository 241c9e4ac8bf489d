"""The interface between a JSON-RPC `Peer` and a transport, such as stdio or HTTP."""

import abc
import itertools
import ssl
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import attrs
import trio

from .._config.servers import ServerConfig
from .._config.settings import Settings
from .._json import JsonObject
from .._secrets import Redactor
from .failures import ConnectionLost, Fault
from .framing import MessageLimit, Overflow
from .wire import encode

# In revision 2026-07-28, a request that stays open to carry notifications.
LISTEN = "subscriptions/listen"
DISCOVER = "server/discover"
HANDSHAKES = ("initialize", DISCOVER)

# Unsent requests need no limit, because each has a caller that waits for it. Nobody waits for the
# other messages, called "notices" here. Without a limit they would pile up for a server that keeps
# sending requests and never reads our replies.
MAX_UNSENT_NOTICES = 1024
MAX_UNSENT_BYTES = 4 * 1024 * 1024  # A reply repeats its request's id, which can be any size.


class Grace(NamedTuple):
    """The seconds that a server gets to exit after its input is closed, and then after TERM."""

    close: float
    term: float

    @property
    def total(self) -> float:
        return self.close + self.term


class HostFiles(NamedTuple):
    """The host's own files, which a sandbox must protect from servers."""

    config: tuple[Path, ...] = ()  # A server must not change these.
    locks: tuple[Path, ...] = ()  # A server must not create or change these.
    secret_files: tuple[Path, ...] = ()  # A server must not read these.
    secret_folders: tuple[Path, ...] = ()
    copied_files: tuple[Path, ...] = ()  # Also secret, as are their rotated copies and backups.
    cache: Path | None = None


@attrs.frozen(eq=False, kw_only=True, repr=False)
class ServerEndpoint:
    """All that a transport needs to reach one server."""

    config: ServerConfig
    settings: Settings
    redact: Redactor
    max_message_size: MessageLimit
    ssl_context: ssl.SSLContext | None = None
    on_stderr: Callable[[str], object] | None = None
    host_files: Callable[[], HostFiles] = HostFiles
    # Called when the server's sandbox refuses a connection to a host.
    on_refused_host: Callable[[str, str], object] = lambda host, reason: None


class Receiver(Protocol):
    """The part of `Peer` that a transport may use. The methods are documented there."""

    lost: ConnectionLost | None
    last_abandoned: float  # When we last told the server to stop some work.

    def awaited(self) -> list[int]: ...
    def awaits(self, request: int) -> bool: ...
    def note_begun(self, request: int) -> None: ...
    def share_of(self, request: int) -> Hashable: ...
    def receive(
        self, data: bytes | Overflow, reply_to: int | None = None, *, last: bool = False
    ) -> bool: ...
    def route(self, message: JsonObject) -> None: ...
    def settle(self, request: int, outcome: JsonObject | Fault) -> None: ...
    def gap(self) -> None: ...
    def close(self, cause: ConnectionLost) -> None: ...


class Transport(abc.ABC):
    """Carries one connection's messages, and passes what arrives to `peer`.

    Sending never waits, so that no server can delay a deadline or a cancellation.
    """

    def __init__(self, endpoint: ServerEndpoint, peer: Receiver) -> None:
        self._endpoint = endpoint
        self._peer = peer

    @abc.abstractmethod
    async def run(self) -> None:
        """Open the connection and serve it. Cancelling this releases all its resources at once.

        If the connection fails, close the peer with the cause.
        """

    @abc.abstractmethod
    def send(self, message: JsonObject, headers: Mapping[str, str], request: int | None) -> None:
        """Accept a message to send, even if the connection is not open yet.

        `request` is the message's id if a caller waits for its reply, and otherwise `None`.
        """

    @abc.abstractmethod
    def holds(self, request: int) -> bool:
        """Return whether the request is still queued, with no part of it sent."""

    @abc.abstractmethod
    def withdraw(self, request: int) -> bool:
        """Give up on a request. Return true if no part of it has been sent, or ever will be."""

    @abc.abstractmethod
    async def stop(self, grace: Grace) -> None:
        """Close the connection gracefully, while `run` is still running.

        This may be cancelled and then called again.
        """

    def last_output(self) -> tuple[str, str]:
        """Return the end of a process's stderr and of its stray stdout, to explain a failure."""
        return "", ""


class QueueingTransport(Transport):
    """A transport with one outgoing stream, whose messages are queued for a writer task.

    Callers never wait on the stream themselves, so cancelling a caller cannot leave half a message
    on it.
    """

    def __init__(self, endpoint: ServerEndpoint, peer: Receiver) -> None:
        super().__init__(endpoint, peer)
        # A request's key is its id, and a notice's is negative.
        self._unsent: dict[int, bytes] = {}
        self._notice_keys = itertools.count(-1, -1)
        self._notices = 0
        self._notice_bytes = 0
        # The writer task parks here while the queue is empty.
        self._writer = trio.lowlevel.ParkingLot()
        self._flushers = trio.lowlevel.ParkingLot()  # Tasks in `_flush` park here.

    def send(self, message: JsonObject, headers: Mapping[str, str], request: int | None) -> None:
        self._enqueue(request, encode(message))

    def holds(self, request: int) -> bool:
        return request in self._unsent

    def withdraw(self, request: int) -> bool:
        return self._unsent.pop(request, None) is not None

    @property
    def _idle(self) -> bool:
        """Whether the writer task is waiting, with nothing left to write."""
        return bool(self._writer)

    def _enqueue(self, request: int | None, data: bytes) -> None:
        """Queue a message. A notice is dropped if too many are queued already."""
        if request is None:
            if self._notices >= MAX_UNSENT_NOTICES or self._notice_bytes >= MAX_UNSENT_BYTES:
                return
            self._notices += 1
            self._notice_bytes += len(data)
            request = next(self._notice_keys)
        self._unsent[request] = data
        self._writer.unpark()

    async def _next_unsent(self) -> tuple[int | None, bytes]:
        """Wait for the next message to write, and return its id (`None` for a notice) and bytes."""
        await trio.lowlevel.checkpoint()
        while not self._unsent:
            self._flushers.unpark_all()
            await self._writer.park()
        key = next(iter(self._unsent))
        data = self._unsent.pop(key)
        if key >= 0:
            return key, data
        self._notices -= 1
        self._notice_bytes -= len(data)
        return None, data

    async def _flush(self) -> None:
        """Wait until the writer task has written everything in the queue."""
        if not self._idle:
            await self._flushers.park()
