"""The gateway over Streamable HTTP, in both eras, as an ASGI app."""

import base64
import contextlib
import functools
import ipaddress
import logging
import math
import secrets
from collections.abc import Awaitable, Callable, Collection, Mapping, MutableMapping
from typing import Any, TypeAlias
from urllib.parse import urlsplit

import trio

from ..._concurrency import hidden_nursery
from ..._json import JsonObject
from ..._jsonrpc.codes import (
    HEADER_MISMATCH,
    INTERNAL_ERROR,
    INVALID_PARAMS,
    INVALID_REQUEST,
    MISSING_CAPABILITY,
)
from ..._protocol.envelope import LEGACY, modern_headers
from ..._protocol.repair import dig
from .. import messages
from ..clients import Client, RemoteEndpoint, Request, revision_in
from ..control import METRICS_TYPE, Control, control_page
from ..dispatch import Dispatcher
from ..messages import ProtocolError
from .admission import Admission, Pass, Unauthorized

logger = logging.getLogger("trio_mcp_host")

Event: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Event]]
SendEvent: TypeAlias = Callable[[Event], Awaitable[None]]

MAX_SESSIONS = 10_000
MAX_SESSIONS_OF_USER = 256
MAX_FORM_SIZE = 16 * 1024  # Anybody may send one.
BODY_PATIENCE = 10.0
WRITE_PATIENCE = 30.0
ATTEND_AFTER = 0.03125  # At most. From then on, a disconnect is noticed at once.
KEEP_ALIVE = 15.0  # Proxies and HTTP clients give up on a response that stays silent.
# In the scope of a server whose `receive` and `send` raise `TimeoutError` after the times above.
KEEPS_DEADLINES = "trio_mcp_host.keeps_deadlines"

_SESSION = "mcp-session-id"
_VERSION = "mcp-protocol-version"
_OF_A_PROXY = ("forwarded", "x-forwarded-for", "x-real-ip")
_EVENT_STREAM = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_HEADERS_OF_STATUS = {
    405: [(b"allow", b"GET, POST, DELETE")],
    429: [(b"retry-after", b"1")],
    503: [(b"retry-after", b"1")],
}


@functools.lru_cache(maxsize=16)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@functools.lru_cache(maxsize=16)  # Nearly every request has the same one.
def _host_in(text: str) -> str:
    """The name or address in `host`, `host:port` or a URL."""
    with contextlib.suppress(ValueError):
        return urlsplit(text if "//" in text else f"//{text}").hostname or ""
    return ""


def _is_from_here(connection: RemoteEndpoint, headers: Mapping[str, str]) -> bool:
    """Whether a request began on this machine, and not just at a proxy on it."""
    return (
        (connection.address is None or is_loopback(connection.address))
        and is_loopback(_host_in(headers.get("host", "")))
        and headers.keys().isdisjoint(_OF_A_PROXY)
    )


def _refusal(status: int, problem: str) -> ProtocolError:
    return ProtocolError(INVALID_REQUEST, problem, status=status)


class App:
    def __init__(
        self, admission: Admission, allowed_hosts: Collection[str], control: Control
    ) -> None:
        self.admission = admission
        self._control = control
        self._activity = control.service.activity
        self._allowed_hosts = {*map(str.lower, allowed_hosts), *map(_host_in, allowed_hosts)} - {""}
        self._unattended: dict[_Response, Request] = {}
        self._attendant = trio.lowlevel.ParkingLot()

    def allows(self, host: str | None) -> bool:
        return host in self._allowed_hosts or is_loopback(host or "")

    async def __call__(self, scope: Event, receive: Receive, send: SendEvent) -> None:
        if scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": f"{(await receive())['type']}.complete"})
            return
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        headers: dict[str, str] = {}
        for raw_name, raw_value in scope["headers"]:
            name, value = raw_name.decode("latin-1").lower(), raw_value.decode("latin-1")
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
        if KEEPS_DEADLINES not in scope:
            receive, send = _with_deadlines(receive, send)
        response = _Response(receive, send)
        message: JsonObject = {}
        admitted = None
        try:
            page = control_page(scope["path"])
            if page == "healthz":  # A probe has no token, and may use any name for this machine.
                await response.whole(503 if self._activity.is_draining else 200)
                return
            self._check_host(scope, headers)
            if self.admission.is_public(scope["path"]):
                await self._public_page(scope, headers, receive, response)
                return
            admitted = await self.admission.admit(scope["path"], headers)
            dispatcher = admitted.dispatcher
            if page:
                await self._operate(dispatcher, page, scope["method"], headers, receive, response)
            elif scope["method"] == "POST":
                message = messages.decode(await _read_body(headers, receive))
                connection = RemoteEndpoint(*scope.get("client") or (None, object()))
                post = self._post(dispatcher, message, headers, connection, response)
                is_stream = message.get("method") == "subscriptions/listen"
                await (_while_valid(admitted, post, response) if is_stream else post)
            elif scope["method"] == "GET" and _SESSION in headers:
                stream = self._get(await self._session(dispatcher, headers), response)
                await _while_valid(admitted, stream, response)
            elif scope["method"] == "DELETE" and _SESSION in headers:
                client = await self._session(dispatcher, headers)
                del dispatcher.sessions[headers[_SESSION]]
                await dispatcher.kept.end(headers[_SESSION], client).wait()
                await response.whole(200)
            else:
                raise _refusal(405, "Send messages by POST. GET and DELETE need a session")
        except ProtocolError as error:
            self._activity.refusals[error.status] += 1
            if isinstance(error, Unauthorized):
                response.headers.append((b"www-authenticate", error.challenge.encode()))
            await response.whole(error.status, error.reply_to(messages.id_of(message)))
        finally:
            if admitted:
                admitted.leave()

    def _check_host(self, scope: Event, headers: Mapping[str, str]) -> None:
        # A web page can reach a loopback port under a name of its own (DNS rebinding).
        address = (scope.get("server") or [None])[0] if self.admission.needs_credentials else None
        for header in ("host", "origin") if "origin" in headers else ("host",):
            host = _host_in(headers.get(header, ""))
            if not (host and (self.allows(host) or host == address)):
                raise _refusal(403, f"The {header.title()} header is not an allowed host")

    async def _public_page(
        self, scope: Event, headers: Mapping[str, str], receive: Receive, response: "_Response"
    ) -> None:
        form = None
        if scope["method"] == "POST":
            form = await _read_body(headers, receive, is_form=True)
        page = await self.admission.page(scope["path"], scope["query_string"], headers, form)
        response.headers += [(key.encode(), value.encode()) for key, value in page.headers.items()]
        await response.document(page.status, page.body, page.kind)

    async def _operate(
        self,
        dispatcher: Dispatcher,
        page: str,
        method: str,
        headers: Mapping[str, str],
        receive: Receive,
        response: "_Response",
    ) -> None:
        if not dispatcher.account.is_operator:
            raise _refusal(403, f"Only the gateway's operator may use /{page}")
        if method != (needed := "POST" if page == "restart" else "GET"):
            raise _refusal(400, f"Use {needed} for /{page}")
        response.headers.append((b"cache-control", b"no-store"))
        if page == "metrics":
            await response.document(200, self._control.metrics(), METRICS_TYPE)
        elif page == "status":
            await response.whole(200, self._control.status())
        else:
            name = messages.field(
                messages.decode(await _read_body(headers, receive)), "server", str
            )
            await response.whole(200, await self._control.restart(name))

    async def _post(
        self,
        dispatcher: Dispatcher,
        message: JsonObject,
        headers: Mapping[str, str],
        connection: RemoteEndpoint,
        response: "_Response",
    ) -> None:
        opens_session = message.get("method") == "initialize"
        is_modern = revision_in(message) is not None or (
            headers.get(_VERSION, LEGACY[0]) not in LEGACY and not opens_session
        )
        if is_modern and _SESSION in headers and revision_in(message) is None:
            raise _refusal(400, "The MCP-Protocol-Version header is not that of the session")
        if is_modern:
            self._check_headers(dispatcher, message, headers)
            client = dispatcher.new_client(passing_on=connection)
            client.addressed = headers.get("host", "")
        else:
            client = (
                dispatcher.new_client()
                if opens_session
                else await self._session(dispatcher, headers)
            )
        client.is_elsewhere |= not _is_from_here(connection, headers)
        if opens_session:
            self._make_room(dispatcher)
        request = dispatcher.accept(client, message)
        if request is None:
            await response.whole(202)
            return
        if opens_session:
            dispatcher.sessions[session := secrets.token_urlsafe(24)] = client
            client.record = dispatcher.kept.record_of(session)
            response.headers.append((_SESSION.encode(), session.encode()))
        await self._respond(dispatcher, request, response)

    async def _respond(
        self, dispatcher: Dispatcher, request: Request, response: "_Response"
    ) -> None:
        response.is_modern = request.is_modern
        self._unattended[response] = request
        if self._attendant:
            self._attendant.unpark()
        try:
            await dispatcher.answer(request, response.message)
        finally:
            if is_attended := self._unattended.pop(response, None) is None:
                response.watching.cancel()
        if is_attended:  # The next request on this connection needs `receive` for itself.
            await response.is_unwatched.wait()
        if request.scope.cancelled_caught and dispatcher.is_closed:  # Or its client would wait on.
            problem = "The request was cut off, as its user's access has changed. It may have run"
            if not request.account.is_operator:
                await response.message(ProtocolError(INTERNAL_ERROR, problem).reply_to(request.id))
        await response.end()

    async def attend_slow_requests(self) -> None:
        """Most requests end at once, and are spared the task that watches a connection."""
        async with trio.open_nursery() as nursery:
            while True:
                while not self._unattended:
                    await self._attendant.park()
                await trio.sleep(ATTEND_AFTER)
                while self._unattended:
                    nursery.start_soon(_watch, *self._unattended.popitem())

    async def _get(self, client: Client, response: "_Response") -> None:
        if client.stream:  # A client opens another when it believes the first to be lost.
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

    def _check_headers(
        self, dispatcher: Dispatcher, message: JsonObject, headers: Mapping[str, str]
    ) -> None:
        """A proxy may have routed the request by its headers, so they must say what it says."""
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
            if _meaning(headers.get(name.lower())) != _meaning(needed.get(name)):
                raise ProtocolError(HEADER_MISMATCH, f"The {name} header does not match the body")

    async def _session(self, dispatcher: Dispatcher, headers: Mapping[str, str]) -> Client:
        if _SESSION not in headers:
            raise _refusal(400, "The Mcp-Session-Id header is missing; begin with `initialize`")
        if headers[_SESSION] not in dispatcher.sessions:
            await self._restore(dispatcher, headers[_SESSION])
        if (client := dispatcher.sessions.pop(headers[_SESSION], None)) is None:
            raise _refusal(404, "The session has ended; begin again with `initialize`")
        dispatcher.sessions[headers[_SESSION]] = client
        return client

    async def _restore(self, dispatcher: Dispatcher, id: str) -> None:
        record = await dispatcher.kept.find(id)
        if dispatcher.is_closed:  # A 404 would end a session that the next process can take up.
            raise ProtocolError(INTERNAL_ERROR, "The gateway has closed", status=503)
        if record and id not in dispatcher.sessions:
            self._make_room(dispatcher)
            client = dispatcher.sessions[id] = dispatcher.new_client()
            dispatcher.kept.restore(client, record)

    def _make_room(self, dispatcher: Dispatcher) -> None:
        """Few clients end their sessions, so the one that has rested longest gives way."""
        sessions = dispatcher.sessions
        limit = MAX_SESSIONS if dispatcher.account.is_operator else MAX_SESSIONS_OF_USER
        if len(sessions) >= limit:
            resting = next((id for id, old in sessions.items() if old.is_resting), None)
            if resting is None:
                problem = f"The gateway is at its limit of {limit} sessions"
                raise ProtocolError(INTERNAL_ERROR, problem, status=503)
            dispatcher.kept.end(resting, sessions.pop(resting))


async def _while_valid(admitted: Pass, stream: Awaitable[None], response: "_Response") -> None:
    with trio.move_on_at(admitted.deadline) as valid:
        await stream
    if valid.cancelled_caught:
        await response.end()


def _meaning(value: object) -> object:
    """A header's value, whether or not it came in Base64."""
    if isinstance(value, str) and value.startswith("=?base64?") and value.endswith("?="):
        try:
            return base64.b64decode(value[9:-2], validate=True).decode()
        except ValueError:
            return object()
    return value


async def _read_body(
    headers: Mapping[str, str], receive: Receive, *, is_form: bool = False
) -> bytes:
    kind = "application/x-www-form-urlencoded" if is_form else "application/json"
    # A browser cannot send JSON to another origin without asking first.
    if headers.get("content-type", "").partition(";")[0].strip().lower() != kind:
        raise _refusal(415, f"The Content-Type must be {kind}")
    declared = headers.get("content-length", "")
    if declared.isdecimal() and int(declared[:18]) > messages.MAX_REQUEST_SIZE:
        raise messages.too_large()
    body = bytearray()
    try:
        while (event := await receive())["type"] == "http.request":
            body += event.get("body", b"")
            if len(body) > messages.MAX_REQUEST_SIZE:
                raise messages.too_large()
            if is_form and len(body) > MAX_FORM_SIZE:
                raise _refusal(413, f"The form is over the limit of {MAX_FORM_SIZE} bytes")
            if not event.get("more_body"):
                return bytes(body)
    except TimeoutError:
        raise _refusal(408, f"The body did not arrive whole within {BODY_PATIENCE:g} s") from None
    raise _refusal(400, "The body was cut off")


def _with_deadlines(receive: Receive, send: SendEvent) -> tuple[Receive, SendEvent]:
    body_deadline: float | None = None

    async def receive_in_time() -> Event:
        nonlocal body_deadline
        body_deadline = body_deadline or trio.current_time() + BODY_PATIENCE
        with trio.move_on_at(body_deadline):
            if not (event := await receive()).get("more_body"):
                body_deadline = math.inf
            return event
        raise TimeoutError

    async def send_in_time(event: Event) -> None:
        with trio.move_on_after(WRITE_PATIENCE):
            return await send(event)
        raise TimeoutError

    return receive_in_time, send_in_time


async def _watch(response: "_Response", request: Request) -> None:
    try:
        with response.watching:
            # In the legacy era a lost connection is not a cancellation, which has its own message.
            await response.attend(request.scope if request.is_modern else None)
    except Exception:  # From the web server. It must cost no other request anything.
        logger.exception("a connection to the gateway failed")
        request.scope.cancel()
    finally:
        response.is_unwatched.set()


class _Response:
    """JSON if the reply is all there is to send, and an event stream if anything comes before it.

    A client that has gone or does not read is sent nothing more, and raises nothing.
    """

    def __init__(self, receive: Receive, send: SendEvent) -> None:
        self.headers: list[tuple[bytes, bytes]] = []
        self.is_modern = False
        self._receive = receive
        self._send = send
        self._is_streaming = False
        self._is_over = False

    # Only a slow response or a stream needs these.
    watching = functools.cached_property(lambda _: trio.CancelScope())
    is_unwatched = functools.cached_property(lambda _: trio.Event())
    _writing = functools.cached_property(lambda _: trio.StrictFIFOLock())
    _attending = functools.cached_property(lambda _: trio.CancelScope())

    async def attend(self, on_disconnect: trio.CancelScope | None) -> None:
        """Keep the response alive until its client is lost, and then cancel the scope."""
        with self._attending, contextlib.suppress(TimeoutError):
            while True:
                with trio.move_on_after(KEEP_ALIVE) as quiet:
                    if (await self._receive())["type"] == "http.disconnect":
                        break
                if quiet.cancelled_caught:
                    await self.event(b":\n\n")
        self._is_over = True
        if on_disconnect:
            on_disconnect.cancel()

    async def message(self, message: JsonObject) -> None:
        if "method" in message or self._is_streaming:
            data = b"event: message\ndata: %s\n\n" % messages.encode(message)
            await self.event(data, more="method" in message)  # A reply is the last on its stream.
        else:
            lacks_capability = dig(message, "error", "code") == MISSING_CAPABILITY
            await self.whole(400 if lacks_capability and self.is_modern else 200, message)

    async def whole(self, status: int, message: JsonObject | None = None) -> None:
        await self.document(status, messages.encode(message) if message else b"")

    async def document(self, status: int, body: bytes, kind: bytes = b"application/json") -> None:
        headers = [(b"content-length", b"%d" % len(body)), *_HEADERS_OF_STATUS.get(status, ())]
        if body:
            headers.append((b"content-type", kind))
        if not self._is_over:
            self._is_over = True
            await self._write(self._start(status, headers), _body(body, more=False))

    async def event(self, data: bytes, *, more: bool = True) -> None:
        async with self._writing:
            if not self._is_over:
                start = () if self._is_streaming else (self._start(200, _EVENT_STREAM),)
                self._is_streaming, self._is_over = True, not more
                await self._write(*start, _body(data, more=more))

    async def end(self) -> None:
        if not self._is_over:
            await self.event(b"", more=False)

    def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> Event:
        return {"type": "http.response.start", "status": status, "headers": headers + self.headers}

    async def _write(self, *events: Event) -> None:
        try:
            for event in events:
                await self._send(event)
        except OSError:
            self._is_over = True
            self._attending.cancel()


def _body(data: bytes, *, more: bool) -> Event:
    return {"type": "http.response.body", "body": data, "more_body": more}
