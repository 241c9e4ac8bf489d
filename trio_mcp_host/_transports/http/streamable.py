"""This is the streamable HTTP transport. The reply to each POST is JSON or an event stream.

Up to revision 2025-11-25, the server may issue a session id, which a DELETE ends. A response that
breaks off is resumed with `Last-Event-ID`, from its last whole event. If that gets 429 or 5xx, it
is tried seven times over about 15 s, or more slowly if `Retry-After` asks. Revision 2026-07-28 has
no sessions and no resumption, and a call is cancelled by closing its request.

Before 2026-07-28 the host also keeps a GET open for notifications, called the standing stream. It
is reopened at once when it ends. If it is refused, or keeps ending within a second, the pause grows
from 1 s to 30 s, and is never shorter than the server's `retry` or `Retry-After`. Unless the stream
is resumed, the tool list is then read again. Trouble with this stream counts as a lost connection
only if no call is running, and the server cannot be reached, has lost the session or refuses our
credentials.
"""

import contextlib
import itertools
import re
from collections.abc import Mapping
from functools import partial

import httpx2
import trio

from ..._json import JsonObject
from ..._jsonrpc.codes import INTERNAL_ERROR, INVALID_PARAMS, METHOD_NOT_FOUND, RESOURCE_NOT_FOUND
from ..._jsonrpc.failures import (
    AuthNeeded,
    Broken,
    ErrorReply,
    Fault,
    SessionExpired,
    Unreachable,
)
from ..._jsonrpc.framing import Event, EventParser, Overflow
from ..._jsonrpc.transport import DISCOVER, HANDSHAKES, LISTEN, Grace, Receiver, ServerEndpoint
from ..._net.pacing import Pacer
from .bodies import is_event_stream, is_unknown_session, quoting, read_body, read_start
from .posts import PostExchange, PostingTransport

_SESSION = "mcp-session-id"
_VERSION = "mcp-protocol-version"
_POST = {"accept": "application/json, text/event-stream", "content-type": "application/json"}

FIRST_STATELESS_REVISION = "2026-07-28"
MAX_FRUITLESS_TRIES = 3  # To open the standing stream for the first time, or to resume a response.
MAX_REFUSED_RESUMES = 7  # Over 15 s, unless the server asks for more.
TIME_PER_NOTICE = 0.002  # Seconds to send one cancellation, which needs a new TCP connection.

_MIN_MASKED_ID_LENGTH = (
    16  # A shorter session id is not masked, as that would garble ordinary words.
)
_BUSY = (429, 502, 503, 504)
_NO_SESSION = re.compile(r"session|not initiali[sz]ed", re.IGNORECASE)
# With these codes, a 404 or 400 may be about the request and not the session. For -32603, `Link`
# sends a second request to find out.
_ABOUT_THE_REQUEST = (RESOURCE_NOT_FOUND, METHOD_NOT_FOUND, INVALID_PARAMS, INTERNAL_ERROR)


class HttpTransport(PostingTransport):
    """Streamable HTTP: each message is a POST, whose response carries the reply."""

    def __init__(self, endpoint: ServerEndpoint, peer: Receiver) -> None:
        super().__init__(endpoint, peer)
        self._version: str | None = None
        self._session: str | None = None
        # Around the standing stream. It is cancelled once the server clearly offers none.
        self._standing: trio.CancelScope | None = None
        self._standing_open = False
        # Requests that got a 202, and await a reply on that stream.
        self._deferred: set[int] = set()

    def send(self, message: JsonObject, headers: Mapping[str, str], request: int | None) -> None:
        method = message.get("method")
        if method == "initialize":
            self._version = None
            self._forget_session()
        elif method != DISCOVER:
            self._version = headers.get(_VERSION, self._version)
            if not self._has_sessions:  # The server may have had a session before it was upgraded.
                self._forget_session()
                self._greeted.set()
        # From 2026-07-28 a client sends only requests, and cancels one by closing it.
        if (method and "id" in message) or self._has_sessions:
            super().send(message, headers, request)

    @property
    def _has_sessions(self) -> bool:
        return (self._version or "") < FIRST_STATELESS_REVISION

    async def stop(self, grace: Grace) -> None:
        with trio.move_on_after(grace.total):
            # If there is no time to cancel each call, ending the session cancels them all.
            if len(self._notices) * TIME_PER_NOTICE > grace.close and await self._end_session():
                return
            with trio.move_on_after(grace.close):
                await super().stop(grace)
            await self._end_session()

    async def _end_session(self) -> bool:
        if self._session:
            with contextlib.suppress(Fault):
                async with self._http.open("DELETE", self._session_headers()):
                    self._session = None
                    return True
        return False

    def _session_headers(self) -> dict[str, str]:
        headers = {_SESSION: self._session, _VERSION: self._version}
        return {name: value for name, value in headers.items() if value}

    @property
    def _has_open_stream(self) -> bool:
        exchanges = self._requests.values()
        return self._standing_open or any(e.method == LISTEN and e.sent for e in exchanges)

    # One message

    async def _deliver(self, exchange: PostExchange) -> None:
        events = EventParser(self._endpoint.max_message_size)
        request = exchange.request
        try:
            await self._post(exchange, events)
        except Broken:
            if not self._can_resume(events):
                raise
        if request is not None and self._peer.awaits(request) and request not in self._deferred:
            self._peer.note_begun(request)
            await self._resume(exchange, request, events)

    async def _post(self, exchange: PostExchange, events: EventParser) -> None:
        """POST one message and read the response. Repeat it if its session was replaced."""
        await self._wait_for_greeting(exchange)
        session = self._session
        headers = {**_POST, **self._session_headers(), **exchange.headers}
        try:
            post = self._http.open("POST", headers, exchange.body, on_send=exchange.note_sent)
            async with post as response:
                if exchange.method == "initialize":
                    self._session = response.headers.get(_SESSION)
                    if self._session and len(self._session) >= _MIN_MASKED_ID_LENGTH:
                        # The id is a secret: whoever has it can use our session.
                        self._endpoint.redact.add(self._session)
                if exchange.request is None:
                    await read_start(response)
                else:
                    await self._read(response, exchange, exchange.request, events)
        except Fault as fault:
            if not (session and _says_expired(fault)):
                raise
            if session == self._session or exchange.request is None:
                raise _expired(fault) from None
            exchange.sent = False  # Another request has begun a new session, so wait and use that.
            await self._post(exchange, events)

    async def _read(
        self, response: httpx2.Response, exchange: PostExchange, request: int, events: EventParser
    ) -> None:
        """Pass a response's messages to the peer. Raises `Fault` for a body that has no reply."""
        body = await read_body(response, events, partial(self._take, exchange))
        if body and not body.startswith(b"<"):
            self._peer.receive(body, request, last=True)
        if not self._peer.awaits(request):
            return
        if response.status_code == 202 and self._standing and not self._standing.cancel_called:
            self._deferred = {*filter(self._peer.awaits, self._deferred), request}
        elif body is not None:
            empty = "" if body else ", empty"
            raise quoting(f"it answered HTTP {response.status_code}{empty}", body)

    def _take(self, exchange: PostExchange | None, event: Event | Overflow) -> None:
        request = exchange.request if exchange else None
        if isinstance(event, Event) and event.name == b"endpoint":
            # A legacy SSE server took our POST for its GET.
            if exchange and exchange.method in HANDSHAKES:
                raise Fault("it speaks legacy SSE", fix='set its type to "sse"', status=405)
            return
        self._peer.receive(event.data if isinstance(event, Event) else event, request)
        if exchange and request and not self._peer.awaits(request):
            exchange.wind_up()

    def _can_resume(self, events: EventParser) -> bool:
        return bool(events.last_id) and self._has_sessions

    async def _resume(self, exchange: PostExchange, request: int, events: EventParser) -> None:
        """Ask for the rest of a response. The request itself is never sent again."""
        polls, refusals = Pacer(longest=1), Pacer()
        fruitless = refused = 0
        while self._peer.awaits(request):
            if not self._can_resume(events) or fruitless == MAX_FRUITLESS_TRIES:
                raise Fault("it ended its response without a reply", kind="disconnected")
            await polls.wait(events.retry)
            before = events.last_id
            try:
                async with self._http.open("GET", self._get_headers(events)) as response:
                    refused = 0
                    await self._read(response, exchange, request, events)
            except Broken:
                pass
            except Fault as fault:
                # A refused connection means that the process has gone, and the response with it.
                refused += 1
                hopeless = fault.kind == "connection-refused" or refused == MAX_REFUSED_RESUMES
                if hopeless or not fault.transient:
                    raise fault.for_request(may_have_run=True) from None
                await refusals.wait(fault.retry_after)
                continue
            # An empty try is not fruitless if the server sent `retry`, which asks us to poll, or if
            # the stream lasted a while, since proxies cut quiet streams.
            hopeful = events.last_id != before or events.retry or polls.has_lasted
            fruitless = 0 if hopeful else fruitless + 1

    def _get_headers(self, events: EventParser) -> dict[str, str]:
        headers = {"accept": "text/event-stream", **self._session_headers()}
        if events.last_id:
            headers["last-event-id"] = events.last_id
        return headers

    # The session

    def _forget_session(self) -> None:
        if self._standing:
            self._standing.cancel()
        if self._session:  # New requests must wait for the next session.
            self._hold_requests()
        self._session = None

    # The standing stream. Besides carrying notifications, it shows when the server is gone.

    async def _after_greeting(self) -> None:
        with trio.CancelScope() as self._standing:
            await self._keep_standing_stream()
            self._standing.cancel()
        self._fail_deferred()

    async def _keep_standing_stream(self) -> None:
        """Open the standing stream again and again. Return if the server offers none or is gone."""
        events = EventParser(self._endpoint.max_message_size)
        pacer = Pacer()
        offered = False
        delay = 0.0
        for tries in itertools.count(1):
            await pacer.wait(max(delay, events.retry or 0))
            if self._peer.lost:
                return
            try:
                await self._read_standing_stream(events, is_late=tries > 1)
                offered, delay = True, 0.0
            except Fault as refusal:
                if self._shows_a_drop(refusal, offered) and not self._is_at_work():
                    self._peer.close(refusal.as_drop())
                    return
                may_pass = refusal.status in _BUSY or isinstance(refusal, Unreachable)
                may_pass |= refusal.transient and tries < MAX_FRUITLESS_TRIES
                if refusal.status == 405 or not (offered or may_pass):
                    return  # The stream is optional.
                if not refusal.transient:
                    events.last_id = None  # The server may no longer have the events since that id.
                delay = refusal.retry_after or 0.0
            if not events.last_id:
                self._fail_deferred()

    async def _read_standing_stream(self, events: EventParser, *, is_late: bool) -> None:
        """Open the standing stream and read it to its end. Raises `Fault` if it does not open.

        `is_late` says that this is not the first try, so notifications may have been missed.
        """
        body: bytes | None = b""
        try:
            async with self._http.open("GET", self._get_headers(events)) as response:
                if is_event_stream(response):
                    if is_late and not events.last_id:
                        self._peer.gap()
                    self._standing_open = True
                    body = await read_body(response, events, partial(self._take, None))
        except Fault as fault:
            if self._standing_open:
                return
            # A GET runs no tool, so the error in a 404 cannot be about anything but the session.
            is_expired = self._session and (fault.status == 404 or _says_expired(fault))
            raise (_expired(fault) if is_expired else fault) from None
        finally:
            self._standing_open = False
        if body is not None:
            raise Fault("its answer to GET is not an event stream")

    def _shows_a_drop(self, refusal: Fault, offered: bool) -> bool:
        """Whether a refusal of the standing stream means that the connection is lost.

        If the server has never `offered` a stream, most refusals mean only that it has none.
        """
        if isinstance(refusal, AuthNeeded):
            return offered and not self._http.auth.has_many_users
        is_gone = isinstance(refusal, Broken | SessionExpired)
        return isinstance(refusal, Unreachable) or (offered and is_gone)

    def _fail_deferred(self) -> None:
        """Fail the requests whose replies were due on a standing stream that is now lost."""
        while self._deferred:
            cause = "it answered HTTP 202, and its reply did not follow on its event stream"
            self._peer.settle(self._deferred.pop(), Fault(cause, kind="disconnected"))


def _says_expired(fault: Fault) -> bool:
    """Whether `fault` means that the server no longer knows our session."""
    if is_unknown_session(fault):
        return True
    if fault.may_have_run or (isinstance(fault, ErrorReply) and fault.code in _ABOUT_THE_REQUEST):
        return False
    # The specification says 404, but servers modelled on the TypeScript SDK's examples say 400.
    # Other servers say 400 for a live session that "already" has a stream.
    names_the_session = _NO_SESSION.search(fault.said) and "already" not in fault.said.lower()
    return fault.status == 404 or (fault.status == 400 and bool(names_the_session))


def _expired(refusal: Fault) -> SessionExpired:
    fault = SessionExpired(f"it lost our session: {refusal.cause}")
    fault.said = refusal.said
    return fault
