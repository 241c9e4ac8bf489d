"""This is the base of both HTTP transports, which send each message as a POST in its own task.

Requests are HTTP/1.1, so each POST has a TCP connection to itself while it runs. Calls past
`max_connections` wait in a `FairQueue`, and calls to all servers share the process's budget of
descriptors. Handshakes, tool lists, subscriptions and notices do not wait behind calls. A *notice*
is any message whose reply nobody waits for.

One failed POST says little about the others, so it usually fails only its own call. See `_is_fatal`
for when it ends the whole connection.
"""

import abc
import contextvars
from collections.abc import Mapping

import attrs
import trio

from ..._json import JsonObject
from ..._jsonrpc.failures import AuthNeeded, Broken, ConnectionLost, Fault, Unreachable
from ..._jsonrpc.transport import (
    DISCOVER,
    HANDSHAKES,
    LISTEN,
    MAX_UNSENT_BYTES,
    MAX_UNSENT_NOTICES,
    Grace,
    Receiver,
    ServerEndpoint,
    Transport,
)
from ..._jsonrpc.wire import encode
from ..._net.budget import Share
from ..._net.pacing import Pacer
from .bodies import DRAIN_TIMEOUT
from .client import HttpClient
from .queue import FairQueue

INITIALIZED = "notifications/initialized"
GREETING_TIMEOUT = 2.0  # For the POST of `INITIALIZED`, which some servers never answer.
MAX_OPEN_NOTICES = 24
# Cancellations come in floods, so they have their own limit. They then delay no answer to a
# server's question, and a stopping host does not open dozens of connections for them.
MAX_OPEN_CANCELLATIONS = 8
CONNECT_RETRIES = 4  # Over 3 s, if a server refuses new connections while it is running calls.
# These set up the session, which all callers share. So they are sent in the connection's context,
# even if a caller found that the session had expired.
_SET_UP = frozenset({*HANDSHAKES, INITIALIZED, "logging/setLevel"})
# Calls depend on these, so they must not wait behind calls.
_NEVER_QUEUED = _SET_UP | {LISTEN, "tools/list"}


@attrs.define(eq=False)
class PostExchange:
    """One message's POST, including any GET that resumes its response.

    `request` is the message's id if a caller waits for the reply, and `None` for a notice.
    """

    method: str | None
    request: int | None
    body: bytes
    headers: Mapping[str, str]
    # The sender's context, since an `auth` object may pick a token by a context variable.
    context: contextvars.Context = attrs.field(factory=contextvars.copy_context)
    scope: trio.CancelScope = attrs.field(factory=trio.CancelScope)
    sent: bool = False

    def note_sent(self) -> None:
        self.sent = True

    def wind_up(self) -> None:
        """Close the response soon. We have what we need, and some servers never end it."""
        self.scope.deadline = min(self.scope.deadline, trio.current_time() + DRAIN_TIMEOUT)


class PostingTransport(Transport):
    """Queues, sends and cancels POSTs. A subclass reads the replies."""

    def __init__(self, endpoint: ServerEndpoint, peer: Receiver) -> None:
        super().__init__(endpoint, peer)
        self._http = HttpClient(endpoint)
        self._context = contextvars.copy_context()
        self._nursery: trio.Nursery | None = None
        self._queue = FairQueue(endpoint.settings.max_connections)
        self._queued: dict[int, PostExchange] = {}
        self._requests: dict[int, PostExchange] = {}  # Those that are out of the queue.
        # Each event is set when its POST has ended.
        self._notices: dict[PostExchange, trio.Event] = {}
        self._share = Share()  # This server's part of the process's budget of descriptors.
        self._notice_bytes = 0
        self._notice_limiter = trio.CapacityLimiter(MAX_OPEN_NOTICES)
        self._cancellation_limiter = trio.CapacityLimiter(MAX_OPEN_CANCELLATIONS)
        # POSTs can overtake each other, so requests wait for this until `INITIALIZED` has arrived.
        self._greeted = trio.Event()
        self._greeted.set()

    @abc.abstractmethod
    async def _deliver(self, exchange: PostExchange) -> None:
        """Send one message, after `_wait_for_greeting`. Raise `Fault` to fail that message."""

    @property
    @abc.abstractmethod
    def _has_open_stream(self) -> bool:
        """Whether a stream is open whose end would tell us that the server has gone."""

    async def _listen(self) -> None:
        """Run for the life of the connection. Raise `Fault` to end the connection."""
        await trio.sleep_forever()

    async def _after_greeting(self) -> None:
        """Run after each legacy handshake, in a task of its own."""

    async def run(self) -> None:
        async with self._http.pool, trio.open_nursery() as self._nursery:
            self._nursery.start_soon(self._http.pool.close_idle_connections)
            for exchange in [*self._requests.values(), *self._notices]:
                self._start(exchange)
            try:
                await self._listen()
            except Fault as fault:
                self._peer.close(fault.as_drop())
                await trio.sleep_forever()
            finally:
                self._nursery = None

    def send(self, message: JsonObject, headers: Mapping[str, str], request: int | None) -> None:
        exchange = PostExchange(message.get("method"), request, encode(message), headers)
        if exchange.method in _SET_UP:
            exchange.context = self._context
        if request is None:
            self._send_notice(exchange)
        elif exchange.method in _NEVER_QUEUED:
            self._requests[request] = exchange
            self._start(exchange)
        else:
            self._queued[request] = exchange
            self._queue.add(request, self._peer.share_of(request))
            self._admit()

    def _send_notice(self, exchange: PostExchange) -> None:
        if len(self._notices) < MAX_UNSENT_NOTICES and self._notice_bytes < MAX_UNSENT_BYTES:
            self._notice_bytes += len(exchange.body)
            exchange.scope.deadline = trio.current_time() + self._endpoint.settings.mcp_timeout
            self._notices[exchange] = trio.Event()
            if exchange.method == INITIALIZED:
                self._hold_requests()
            self._start(exchange)

    def _admit(self) -> None:
        """Start the queued requests whose turn has come."""
        for request in self._queue.admit():
            exchange = self._requests[request] = self._queued.pop(request)
            self._start(exchange)

    def holds(self, request: int) -> bool:
        exchange = self._requests.get(request)
        return not exchange.sent if exchange else request in self._queued

    def withdraw(self, request: int) -> bool:
        if self._queued.pop(request, None):
            self._queue.remove(request)
            return True
        if exchange := self._requests.get(request):
            exchange.scope.cancel()
        return exchange is not None and not exchange.sent

    async def stop(self, grace: Grace) -> None:
        with trio.move_on_after(grace.total):
            for exchange, done in list(self._notices.items()):
                if exchange.method != INITIALIZED:
                    await done.wait()

    def _start(self, exchange: PostExchange) -> None:
        if nursery := self._nursery:
            start = exchange.context.copy().run
            start(nursery.start_soon, self._run_exchange, exchange)
            if exchange.method == INITIALIZED:
                start(nursery.start_soon, self._finish_greeting, self._notices[exchange])

    def _hold_requests(self) -> None:
        if self._greeted.is_set():
            self._greeted = trio.Event()

    async def _finish_greeting(self, done: trio.Event) -> None:
        with trio.move_on_after(GREETING_TIMEOUT):
            await done.wait()
        self._greeted.set()
        await self._after_greeting()

    async def _wait_for_greeting(self, exchange: PostExchange) -> None:
        while exchange.request and exchange.method not in HANDSHAKES and not self._greeted.is_set():
            await self._greeted.wait()

    async def _run_exchange(self, exchange: PostExchange) -> None:
        """Deliver one message, report any fault to the peer, and free the message's place."""
        try:
            with exchange.scope:
                if exchange.request is None:
                    is_cancellation = exchange.method == "notifications/cancelled"
                    async with (
                        self._cancellation_limiter if is_cancellation else self._notice_limiter
                    ):
                        await self._deliver(exchange)
                elif exchange.method in _NEVER_QUEUED:
                    await self._deliver_with_retries(exchange)
                else:
                    async with self._share:
                        await self._deliver_with_retries(exchange)
        except Fault as fault:
            is_fatal = self._is_fatal(fault, exchange)
            if exchange.request is not None:
                self._peer.settle(exchange.request, fault if is_fatal else fault.as_own())
            if is_fatal:
                self._peer.close(fault.as_drop())
        finally:
            if exchange.request is None:
                self._notice_bytes -= len(exchange.body)
                self._notices.pop(exchange).set()
            else:
                del self._requests[exchange.request]
                if exchange.method not in _NEVER_QUEUED:
                    self._queue.remove(exchange.request)
                    self._admit()

    async def _deliver_with_retries(self, exchange: PostExchange) -> None:
        """Deliver a request, trying again if a busy server refuses the TCP connection.

        A server that is draining may be replaced in a moment, or may free a connection.
        """
        pacer = Pacer()
        for _ in range(CONNECT_RETRIES):
            try:
                return await self._deliver(exchange)
            except Unreachable as fault:
                if fault.may_have_run or self._is_fatal(fault, exchange):
                    raise
            exchange.sent = False
            await pacer.wait()
        return await self._deliver(exchange)

    def _is_fatal(self, fault: Fault, exchange: PostExchange) -> bool:
        """Whether one message's fault ends the connection, and with it every call in flight.

        A proxy can cut one request to a healthy server, and a server can refuse new connections
        while it finishes its work. So a network fault is fatal only if no other request or stream
        is open, since any of those may still show that the server is alive.
        """
        if isinstance(fault, AuthNeeded):
            # Some gateways answer 401 to unknown methods.
            if exchange.method in (DISCOVER, LISTEN):
                return False
            is_one_users = self._http.auth.has_many_users and exchange.method != "initialize"
            return fault.status != 403 and not is_one_users  # A 403 asks for a wider scope.
        if isinstance(fault, Broken):
            is_awaited = exchange.request is not None and self._peer.awaits(exchange.request)
            is_call = is_awaited and exchange.method not in (*HANDSHAKES, LISTEN)
            return is_call and not (self._has_open_stream or self._is_at_work(exchange.request))
        if isinstance(fault, Unreachable):
            return not self._is_at_work(exchange.request)
        return isinstance(fault, ConnectionLost)

    def _is_at_work(self, but_for: int | None = None) -> bool:
        """Whether the server has an unanswered request of ours, other than `but_for`."""
        return any(r != but_for and not self.holds(r) for r in self._peer.awaited())
