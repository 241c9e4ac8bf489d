"""Streamable HTTP, in both eras: with sessions and a standing stream, and (2026) without."""

import contextlib
from collections.abc import Mapping
from functools import partial

import attrs
import httpx2
import trio
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from .base import MAX_UNSENT_NOTICES, Endpoint, Grace, Transport
from .faults import AuthNeeded, ConnectionLost, Fault, too_large
from .framing import Event, Events, Overflow
from .pacing import Pacer
from .peer import HANDSHAKES, LISTEN, Peer
from .web import Broken, Web, is_event_stream, quote_body, read_events, read_start
from .wire import Message, encode, request_id

_SESSION = "mcp-session-id"
_VERSION = "mcp-protocol-version"
_INITIALIZED = "notifications/initialized"
_POST = {"accept": "application/json, text/event-stream", "content-type": "application/json"}

DRAIN_TIMEOUT = 1.0  # A response is read to its end, so that its connection can be used again.


@attrs.define(eq=False)
class _Exchange:
    """One POST, and the resumptions of its response."""

    method: str | None
    request: int | None
    body: bytes
    headers: Mapping[str, str]
    scope: trio.CancelScope = attrs.field(factory=trio.CancelScope)
    sent: bool = False
    done: trio.Event = attrs.field(factory=trio.Event)


class HttpTransport(Transport):
    def __init__(self, endpoint: Endpoint, peer: Peer) -> None:
        super().__init__(endpoint, peer)
        self._web = Web(endpoint)
        self._nursery: trio.Nursery | None = None
        self._requests: dict[int, _Exchange] = {}
        self._notices: dict[_Exchange, None] = {}
        self._version: str | None = None
        self._session: str | None = None
        self._initialize: Message = {}
        # POSTs can overtake each other, so requests wait here until the handshake's last is in.
        self._greeted = trio.Event()
        self._greeted.set()
        self._standing = trio.CancelScope()
        self._standing_open = False

    async def run(self) -> None:
        async with self._web.pool, trio.open_nursery() as self._nursery:
            for exchange in [*self._requests.values(), *self._notices]:
                self._nursery.start_soon(self._carry, exchange)
            await trio.sleep_forever()

    def send(self, message: Message, headers: Mapping[str, str]) -> None:
        method = message.get("method")
        if method == "initialize":
            self._initialize, self._version, self._session = message["params"], None, None
        elif method != "server/discover" or self._version in MODERN_PROTOCOL_VERSIONS:
            self._version = headers.get(_VERSION, self._version)
        exchange = _Exchange(method, request_id(message), encode(message), headers)
        if exchange.request is not None:
            self._requests[exchange.request] = exchange
        elif self._version in MODERN_PROTOCOL_VERSIONS or len(self._notices) > MAX_UNSENT_NOTICES:
            return  # In 2026 there are no notices: closing a request is what cancels it.
        else:
            exchange.scope.relative_deadline = self._endpoint.settings.mcp_timeout
            self._notices[exchange] = None
            if method == _INITIALIZED and self._greeted.is_set():
                self._greeted = trio.Event()
        if self._nursery:
            self._nursery.start_soon(self._carry, exchange)

    def withdraw(self, request: int) -> bool:
        if exchange := self._requests.get(request):
            exchange.scope.cancel()
        return exchange is not None and not exchange.sent

    async def stop(self, grace: Grace) -> None:
        self._standing.cancel()
        with trio.move_on_after(grace.total), contextlib.suppress(Fault):
            for notice in list(self._notices):
                await notice.done.wait()
            if self._session:
                async with self._web.open("DELETE", self._session_headers()):
                    self._session = None

    def _session_headers(self) -> dict[str, str]:
        headers = {_SESSION: self._session, _VERSION: self._version}
        return {name: value for name, value in headers.items() if value}

    # One message

    async def _carry(self, exchange: _Exchange) -> None:
        try:
            with exchange.scope:
                await self._deliver(exchange)
        except Fault as fault:
            if exchange.request is not None:
                self._peer.settle(exchange.request, fault)
            if lost := self._as_drop(fault, exchange):
                self._peer.close(lost)
        finally:
            self._requests.pop(exchange.request or 0, None)
            self._notices.pop(exchange, None)
            exchange.done.set()
        if exchange.method == _INITIALIZED and self._nursery:
            self._greeted.set()
            self._standing = trio.CancelScope()
            self._nursery.start_soon(self._keep_standing_stream, self._standing)

    def _as_drop(self, fault: Fault, exchange: _Exchange) -> ConnectionLost | None:
        if isinstance(fault, AuthNeeded) and fault.status == 403:
            return None  # Our token is good, but not for this one request.
        if isinstance(fault, ConnectionLost):
            return fault
        # A proxy can cut one request of a healthy server. Whatever else is open will show
        # whether it lives, so the connection is given up only with the last of them.
        alone = not self._standing_open and self._requests.keys() == {exchange.request}
        if isinstance(fault, Broken) and alone and exchange.method not in (LISTEN, *HANDSHAKES):
            return ConnectionLost(str(fault), passing=True)
        return None

    async def _deliver(self, exchange: _Exchange) -> None:
        events = Events(self._endpoint.max_message_size)
        try:
            try:
                await self._post(exchange, events)
            except _SessionExpired as expired:
                if exchange.request is None:
                    return
                exchange.sent = False
                self._begin_renewal(expired.session)
                await self._post(exchange, events)
        except Broken:
            if not self._can_resume(events):
                raise
        if exchange.request is not None and self._peer.awaits(exchange.request):
            await self._resume(exchange, exchange.request, events)

    async def _post(self, exchange: _Exchange, events: Events) -> None:
        if exchange.request and exchange.method not in HANDSHAKES and not self._greeted.is_set():
            await self._greeted.wait()
        session = self._session
        headers = {**_POST, **self._session_headers(), **exchange.headers}
        exchange.sent = True
        try:
            async with self._web.open("POST", headers, exchange.body) as response:
                if exchange.method == "initialize":
                    self._session = response.headers.get(_SESSION)
                if exchange.request is None:
                    with trio.move_on_after(DRAIN_TIMEOUT):
                        await read_start(response, 1024)
                else:
                    await self._read(response, exchange, exchange.request, events)
        except Fault as fault:
            if session and _says_expired(fault):
                raise _SessionExpired(session, fault) from None
            raise

    async def _read(
        self, response: httpx2.Response, exchange: _Exchange, request: int, events: Events
    ) -> None:
        take = partial(self._take, exchange)
        if is_event_stream(response):
            await read_events(response, events, take)
            return
        body = await read_start(response, events.limit)
        if len(body) > events.limit:
            raise Fault(too_large(events.limit))
        if body.lstrip().startswith((b"event:", b"data:", b"id:")):  # Mislabelled.
            for event in events.feed(body + b"\n\n"):
                take(event)
        elif not body.lstrip().startswith(b"<"):
            self._peer.receive(body, request)
        if response.status_code == 202 and self._standing_open:
            exchange.scope.cancel()  # Some servers accept a request here and answer it there.
            await trio.lowlevel.checkpoint()
        if self._peer.awaits(request):
            raise Fault(f"it answered HTTP {response.status_code}{quote_body(body) or ', empty'}")

    def _take(self, exchange: _Exchange | None, event: Event | Overflow) -> None:
        request = exchange.request if exchange else None
        self._peer.receive(event.data if isinstance(event, Event) else event, request)
        if exchange and request and not self._peer.awaits(request):
            deadline = trio.current_time() + DRAIN_TIMEOUT
            exchange.scope.deadline = min(exchange.scope.deadline, deadline)

    def _can_resume(self, events: Events) -> bool:
        return bool(events.last_id) and self._version not in MODERN_PROTOCOL_VERSIONS

    async def _resume(self, exchange: _Exchange, request: int, events: Events) -> None:
        """Ask for the rest of a response. The request itself is never sent again."""
        if not self._can_resume(events):
            raise Fault("it ended its response without a reply")
        pacer = Pacer(longest=1)
        while self._peer.awaits(request):
            await pacer.wait(events.retry)
            opened = False
            try:
                async with self._web.open("GET", self._get_headers(events)) as response:
                    opened = True
                    await self._read(response, exchange, request, events)
            except Fault as fault:
                if not (opened and isinstance(fault, Broken)):
                    raise fault.for_request(may_have_run=True) from None

    def _get_headers(self, events: Events) -> dict[str, str]:
        headers = {"accept": "text/event-stream", **self._session_headers()}
        if events.last_id and events.last_id.isascii():
            headers["last-event-id"] = events.last_id
        return headers

    # The session

    def _begin_renewal(self, expired: str) -> None:
        if self._session == expired and self._nursery:  # Else another request was first.
            self._session = None
            self._greeted = trio.Event()
            self._standing.cancel()
            self._nursery.start_soon(self._renew)

    async def _renew(self) -> None:
        version = self._version
        reason = "it lost our session, and a new one could not be had"
        with trio.move_on_after(self._endpoint.settings.mcp_timeout), contextlib.suppress(Fault):
            result = await self._peer.request("initialize", self._initialize, {})
            if version and result.get("protocolVersion") == version:
                self._peer.notify(_INITIALIZED, None, {_VERSION: version})
                self._peer.gap()
                return
        self._peer.close(ConnectionLost(reason, passing=True))

    async def _keep_standing_stream(self, scope: trio.CancelScope) -> None:
        """Hold a GET open. Besides carrying notifications, it shows when the server is gone."""
        events = Events(self._endpoint.max_message_size)
        pacer = Pacer()
        offered = False
        with scope:
            while not self._peer.lost:
                await pacer.wait(events.retry)
                opened = False
                try:
                    async with self._web.open("GET", self._get_headers(events)) as response:
                        if not is_event_stream(response):
                            return
                        if offered and not events.last_id:
                            self._peer.gap()
                        offered = opened = self._standing_open = True
                        await read_events(response, events, partial(self._take, None))
                except Fault as fault:
                    events.retry = None  # It was for a close that the server meant.
                    if not opened:
                        if offered and fault.status != 405:
                            lost = ConnectionLost(str(fault), passing=True)
                            self._peer.close(fault if isinstance(fault, AuthNeeded) else lost)
                        return
                finally:
                    self._standing_open = False


class _SessionExpired(ConnectionLost):
    """Renewed the first time that a request meets it, and a drop the second."""

    def __init__(self, session: str, fault: Fault) -> None:
        super().__init__(f"it lost our session: {fault}", may_have_run=False, passing=True)
        self.session = session


def _says_expired(fault: Fault) -> bool:
    # The protocol says 404. Servers modelled on the TypeScript SDK's examples say 400.
    return fault.status == 404 or (fault.status == 400 and "session" in str(fault).lower())
