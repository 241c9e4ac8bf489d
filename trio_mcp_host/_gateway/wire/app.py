"""The gateway over Streamable HTTP.

A legacy client (before revision 2026-07-28) opens a session with `initialize`, and names it in a
header from then on. A modern client has no session: each of its requests stands alone.
"""

import base64
import secrets
from collections.abc import Awaitable, Mapping

import trio

from ..._concurrency import hidden_nursery
from ..._json import JsonObject
from ..._jsonrpc.codes import HEADER_MISMATCH, INTERNAL_ERROR, INVALID_PARAMS, INVALID_REQUEST
from ..._protocol.envelope import LEGACY, modern_headers
from .. import messages
from ..clients import Client, Request, revision_in
from ..control import METRICS_TYPE, Control
from ..dispatch import Dispatcher
from ..messages import ProtocolError
from .admission import Admission, Pass, Unauthorized
from .attendant import LEGACY_INTERVAL, MODERN_INTERVAL, Attendant
from .exchange import BODY_TIMEOUT, Exchange
from .response import Response
from .routes import Route, Router

MAX_SESSIONS = 10_000
MAX_SESSIONS_OF_USER = 256
MAX_FORM_SIZE = 16 * 1024  # Small, because a form needs no token.

_SESSION = "mcp-session-id"
_VERSION = "mcp-protocol-version"
_FORM = "application/x-www-form-urlencoded"


class App:
    """The gateway's HTTP application, which runs on any web server that gives it an `Exchange`."""

    def __init__(self, admission: Admission, router: Router, control: Control) -> None:
        self.admission = admission
        self.router = router
        self._control = control
        self._activity = control.service.activity
        self._modern_attendant = Attendant(MODERN_INTERVAL)
        self._legacy_attendant = Attendant(LEGACY_INTERVAL)

    async def handle(self, exchange: Exchange) -> None:
        """Answer one HTTP request."""
        route: Route = exchange.memo or self.router.route(exchange)
        exchange.memo = route
        response = Response(exchange, route.cors_headers)
        message: JsonObject = {}
        admitted = None
        try:
            if route.cors_headers and exchange.method == "OPTIONS":
                await response.whole(204)  # A browser sends no token with its preflight.
            elif route.control_page == "healthz":  # A probe may use any name for this machine.
                await response.whole(503 if self._activity.is_draining else 200)
            elif route.foreign_header:
                raise _refusal(403, f"The {route.foreign_header} header is not an allowed host")
            elif self.admission.is_public(exchange.path):
                await self._public_page(exchange, route, response)
            else:
                admitted = await self.admission.admit(exchange.path, route.headers)
                if route.control_page:
                    await self._operate(admitted.dispatcher, exchange, route, response)
                elif exchange.method != "POST":
                    await self._get_or_delete(admitted, exchange.method, route.headers, response)
                else:
                    message = messages.decode(await _read_body(exchange, route))
                    post = self._post(admitted.dispatcher, message, exchange, route, response)
                    is_stream = message.get("method") == "subscriptions/listen"
                    await (_while_valid(admitted, post, response) if is_stream else post)
        except ProtocolError as error:
            self._activity.refusals[error.status] += 1
            if isinstance(error, Unauthorized):
                response.headers += ((b"www-authenticate", error.challenge.encode()),)
            reply = error.reply_to(messages.id_of(message))
            await response.whole(error.status, messages.encode(reply))
        finally:
            if admitted:
                admitted.leave()

    # Pages

    async def _public_page(self, exchange: Exchange, route: Route, response: Response) -> None:
        """Serve a page that needs no token: OAuth metadata, or a step of a sign-in."""
        form = await _read_body(exchange, route, _FORM) if exchange.method == "POST" else None
        page = await self.admission.page(exchange.path, exchange.query, route.headers, form)
        response.headers += tuple((k.encode(), value.encode()) for k, value in page.headers.items())
        await response.whole(page.status, page.body, page.kind)

    async def _operate(
        self, dispatcher: Dispatcher, exchange: Exchange, route: Route, response: Response
    ) -> None:
        """Serve `/metrics`, `/status` or `/restart`."""
        page = route.control_page
        if not dispatcher.account.is_operator:
            raise _refusal(403, f"Only the gateway's operator may use /{page}")
        if exchange.method != (needed := "POST" if page == "restart" else "GET"):
            raise _refusal(400, f"Use {needed} for /{page}")
        response.headers += ((b"cache-control", b"no-store"),)
        if page == "metrics":
            await response.whole(200, self._control.metrics(), METRICS_TYPE)
        elif page == "status":
            await response.whole(200, messages.encode(self._control.status()))
        else:
            name = messages.field(messages.decode(await _read_body(exchange, route)), "server", str)
            await response.whole(200, messages.encode(await self._control.restart(name)))

    # The MCP endpoint

    async def _post(
        self,
        dispatcher: Dispatcher,
        message: JsonObject,
        exchange: Exchange,
        route: Route,
        response: Response,
    ) -> None:
        """Find the client that sent `message`, and answer the message if it is a request."""
        headers, revision = route.headers, revision_in(message)
        opens_session = message.get("method") == "initialize"
        if revision is not None or not (
            opens_session or headers.get(_VERSION, LEGACY[0]) in LEGACY
        ):
            if revision is None and _SESSION in headers:
                raise _refusal(400, "The MCP-Protocol-Version header is not that of the session")
            _check_modern_headers(dispatcher, message, headers)
            client = dispatcher.new_client(sessionless_address=exchange.connection)
            client.addressed = headers.get("host", "")
        elif opens_session:
            client = dispatcher.new_client()
        else:
            client = _live_session(dispatcher, headers) or await _restore(dispatcher, headers)
        if not route.is_from_here:
            client.is_elsewhere = True
        if opens_session:
            _make_room_for_session(dispatcher)
        request = dispatcher.accept(client, message)
        if request is None:
            await response.whole(202)
            return
        if opens_session:
            dispatcher.sessions[session := secrets.token_urlsafe(24)] = client
            client.record = dispatcher.kept.record_of(session)
            response.headers += ((_SESSION.encode(), session.encode()),)
        response.is_modern = request.is_modern
        attendant = self._modern_attendant if request.is_modern else self._legacy_attendant
        attendant.add(response, request)
        try:
            await dispatcher.answer(request, response.message)
        finally:
            was_watched = attendant.remove(response)
        if was_watched:  # The connection's next request cannot be read while its watcher reads.
            await response.is_unwatched.wait()
        if not response.is_over:
            await _end_cancelled(dispatcher, request, response)

    async def attend_slow_requests(self) -> None:
        """Watch the connections of requests that last, until cancelled."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._modern_attendant.run)
            nursery.start_soon(self._legacy_attendant.run)

    async def _get_or_delete(
        self, admitted: Pass, method: str, headers: Mapping[str, str], response: Response
    ) -> None:
        """Open a session's stream of notifications, or end the session."""
        dispatcher = admitted.dispatcher
        if method not in ("GET", "DELETE") or _SESSION not in headers:
            raise _refusal(405, "Send messages by POST. GET and DELETE need a session")
        client = _live_session(dispatcher, headers) or await _restore(dispatcher, headers)
        if method == "GET":
            await _while_valid(admitted, _stream_notifications(client, response), response)
        else:
            del dispatcher.sessions[headers[_SESSION]]
            await dispatcher.kept.end(headers[_SESSION], client).wait()
            await response.whole(200)


def _refusal(status: int, problem: str) -> ProtocolError:
    return ProtocolError(INVALID_REQUEST, problem, status=status)


async def _read_body(exchange: Exchange, route: Route, kind: str = "application/json") -> bytes:
    """Return the whole body, or refuse it if it is not of type `kind`, too long or too slow."""
    # A browser cannot send JSON to another origin without a preflight, so this also stops CSRF.
    if route.content_type != kind:
        raise _refusal(415, f"The Content-Type must be {kind}")
    limit = MAX_FORM_SIZE if kind == _FORM else messages.MAX_REQUEST_SIZE
    body = bytearray()
    try:
        while max(len(body), exchange.length) <= limit:
            piece, has_more = await exchange.read()
            body += piece
            if not has_more and len(body) <= limit:
                return bytes(body)
    except TimeoutError:
        raise _refusal(408, f"The body did not arrive whole within {BODY_TIMEOUT:g} s") from None
    except OSError:
        raise _refusal(400, "The body was cut off") from None
    if kind == _FORM:
        raise _refusal(413, f"The form is over the limit of {MAX_FORM_SIZE} bytes")
    raise messages.too_large()


# Responses that last


async def _end_cancelled(dispatcher: Dispatcher, request: Request, response: Response) -> None:
    """End the response to a request that got no reply."""
    if request.scope.cancelled_caught and dispatcher.is_closed and not request.account.is_operator:
        # The client did not cancel it, and would wait on.
        problem = "The request was cut off, as its user's access has changed. It may have run"
        await response.message(ProtocolError(INTERNAL_ERROR, problem).reply_to(request.id))
    await response.end()


async def _stream_notifications(client: Client, response: Response) -> None:
    if client.stream:  # A client opens a second stream when it believes the first to be lost.
        client.stream.cancel()
    scope = client.stream = trio.CancelScope()
    try:
        with scope:
            async with hidden_nursery() as nursery:
                nursery.start_soon(response.attend, scope)
                await response.event(b":\n\n")
                await client.subscription.deliver(response.message)
    finally:
        if client.stream is scope:
            client.stream = None
    await response.end()


async def _while_valid(admitted: Pass, stream: Awaitable[None], response: Response) -> None:
    """Run a stream until it ends, or until the credential that opened it expires."""
    with trio.move_on_at(admitted.deadline) as valid:
        await stream
    if valid.cancelled_caught:
        await response.end()


# The headers of a modern request


def _check_modern_headers(
    dispatcher: Dispatcher, message: JsonObject, headers: Mapping[str, str]
) -> None:
    """Check that the headers agree with the body, since a proxy may have routed by them."""
    method, params = message.get("method"), message.get("params")
    if "id" not in message or not isinstance(method, str):
        return
    if (revision := revision_in(message)) is None or not isinstance(params, dict):
        raise ProtocolError(INVALID_PARAMS, "params._meta lacks the protocol version")
    mirrors = dispatcher.offer.mirrors(params.get("name"))
    every = {str(params.get("name")): mirrors}
    try:
        needed = modern_headers(method, {"arguments": {}} | params, every)
    except UnicodeEncodeError:
        raise ProtocolError(INVALID_PARAMS, "A name or a value is not valid text") from None
    needed[_VERSION] = str(revision)
    for name in (*needed, *mirrors):
        if _decoded(headers.get(name.lower())) != _decoded(needed.get(name)):
            raise ProtocolError(HEADER_MISMATCH, f"The {name} header does not match the body")


def _decoded(value: object) -> object:
    """Return a header's value, decoded if it came in Base64. Bad Base64 equals nothing."""
    if isinstance(value, str) and value.startswith("=?base64?") and value.endswith("?="):
        try:
            return base64.b64decode(value[9:-2], validate=True).decode()
        except ValueError:
            return object()
    return value


# The sessions of legacy clients


def _live_session(dispatcher: Dispatcher, headers: Mapping[str, str]) -> Client | None:
    """Return the client if its session is in memory, and mark it as the most recently used."""
    if (id := headers.get(_SESSION)) is None:
        raise _refusal(400, "The Mcp-Session-Id header is missing; begin with `initialize`")
    if client := dispatcher.sessions.pop(id, None):
        dispatcher.sessions[id] = client
    return client


async def _restore(dispatcher: Dispatcher, headers: Mapping[str, str]) -> Client:
    """Take up a session that an earlier process has stored."""
    record = await dispatcher.kept.find(id := headers[_SESSION])
    if dispatcher.is_closed:  # A 404 would end a session that the next process can take up.
        raise ProtocolError(INTERNAL_ERROR, "The gateway has closed", status=503)
    if client := _live_session(dispatcher, headers):  # Another request was quicker.
        return client
    if not record:
        raise _refusal(404, "The session has ended; begin again with `initialize`")
    _make_room_for_session(dispatcher)
    client = dispatcher.sessions[id] = dispatcher.new_client()
    dispatcher.kept.restore(client, record)
    return client


def _make_room_for_session(dispatcher: Dispatcher) -> None:
    """At the limit, end the session that has been idle longest. Few clients end their own."""
    sessions = dispatcher.sessions
    limit = MAX_SESSIONS if dispatcher.account.is_operator else MAX_SESSIONS_OF_USER
    if len(sessions) >= limit:
        resting = next((id for id, old in sessions.items() if old.is_resting), None)
        if resting is None:
            problem = f"The gateway is at its limit of {limit} sessions"
            raise ProtocolError(INTERNAL_ERROR, problem, status=503)
        dispatcher.kept.end(resting, sessions.pop(resting))
