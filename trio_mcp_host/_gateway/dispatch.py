"""Accepts and answers a client's messages, whether they came over HTTP or stdio.

A message is handled in two steps. `accept` checks and registers it without waiting, so that a
cancellation right behind a request finds that request. `answer` then runs the request's handler.

A "legacy" client speaks a revision before 2026-07-28, and a "modern" one that revision. The two
eras have different methods, so each has its own table of handlers.
"""

import contextlib
import logging
from collections.abc import Awaitable, Callable
from functools import partial

import trio

from .._config.settings import LOG_LEVELS
from .._errors import CallError, ClosedError, HostError, UnknownNameError
from .._json import JsonObject
from .._jsonrpc.codes import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    MISSING_CAPABILITY,
    RESOURCE_NOT_FOUND,
    UNSUPPORTED_VERSION,
)
from .._protocol.envelope import CLIENT_INFO, LEGACY, MODERN, PREFIX
from . import apps, instructions, messages
from .addresses import VIEW_SCHEME
from .calls import Calls, Handler
from .changes import LISTS, Subscription
from .clients import Client, ClientAddress, Request
from .messages import CONNECTION_ERRORS, ProtocolError, Send, field, id_of
from .offer import Offer
from .programs import Programs
from .questions import HeldCalls, answerable
from .search import TOOLS, Search
from .sessions import KeptSessions
from .sign_in import SIGN_IN_TOOLS, SignInTools
from .state import States
from .unread import SMALL

logger = logging.getLogger("trio_mcp_host")

MAX_REQUESTS = 2048
MAX_FOR_ONE_CLIENT = 256
RETRY_INTERVAL = 30.0  # The least time between two restarts of the failed servers.

_CAPABILITIES = {
    "tools": {"listChanged": True},
    "prompts": {"listChanged": True},
    "resources": {"listChanged": True, "subscribe": True},
    "completions": {},
    "logging": {},
}
_LIST_METHODS = {
    "prompts/list": "prompts",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
}
_PROTOCOL_VERSION = f"{PREFIX}protocolVersion"
_LISTEN = "subscriptions/listen"
_CACHEABLE = {"server/discover", "tools/list", "resources/read", *_LIST_METHODS}
_RESERVED_CODES = range(-32099, -32019)  # Revision 2026-07-28 reserves these for itself.
_MODERN_FIELDS = ("resultType", "ttlMs", "cacheScope")

_Handler = Callable[[Request], Awaitable[JsonObject]]


class Dispatcher:
    """Answers the clients of one account."""

    def __init__(
        self, states: States, kept: KeptSessions, search: Search | None, programs: Programs | None
    ) -> None:
        self.account = account = states.account
        self.states = states
        self.kept = kept
        self.offer = offer = account.offer
        self.changes = account.changes
        self.sessions: dict[str, Client] = {}  # Over HTTP. The least recently used first.
        self.sign_in: SignInTools | None = None  # For a user who is not the operator.
        self.is_closed = False
        self._last_retry = trio.current_time()
        self._search = search
        self._programs = programs
        self._calls = calls = Calls(offer, search, programs, states, kept)
        self._held_calls = HeldCalls(account)
        self._requests: set[Request] = set()
        either: dict[str, _Handler] = {
            "tools/list": self._list_tools,
            "tools/call": self._call_tool,
            "prompts/get": partial(self._pass_on, calls.get_prompt),
            "resources/read": partial(self._pass_on, calls.read_resource),
            "completion/complete": self._complete,
            **dict.fromkeys(_LIST_METHODS, self._list),
        }
        self._modern = either | {
            "server/discover": self._discover,
            _LISTEN: self._listen,
        }
        self._legacy = either | {
            "initialize": self._initialize,
            "ping": self._ping,
            "logging/setLevel": self._set_log_level,
            "resources/subscribe": self._subscribe,
            "resources/unsubscribe": self._unsubscribe,
        }

    def new_client(self, *, sessionless_address: ClientAddress | None = None) -> Client:
        return Client(self.account, sessionless_address=sessionless_address)

    def check_open(self) -> None:
        if self.is_closed:
            raise ClosedError("the gateway has closed")

    def close(self) -> None:
        self.is_closed = True
        for request in self._requests:
            request.scope.cancel()
        while self.sessions:
            self.sessions.popitem()[1].close()
        self.states.close()

    def accept(self, client: Client, message: JsonObject) -> Request | None:
        """Take a message. If it is a request, return it: the caller must pass it to `answer`.

        Raises `ProtocolError` if the message is malformed, or there is no room for it.
        """
        if self.is_closed:
            raise ProtocolError(INTERNAL_ERROR, "The gateway has closed", status=503)
        method, id = message.get("method"), id_of(message)
        if method is None and ("result" in message or "error" in message):
            client.take_reply(message)
            return None
        malformed = message.get("jsonrpc") != "2.0" or (id is None and "id" in message)
        if malformed or not isinstance(method, str):
            problem = 'A request has "jsonrpc": "2.0", a method, and a string or integer id'
            raise ProtocolError(INVALID_REQUEST, problem)
        if id is None:
            if method == "notifications/cancelled" and isinstance(message.get("params"), dict):
                cancelled = id_of(message["params"], "requestId")
                if cancelled in client.requests:
                    client.requests[cancelled].scope.cancel()
            elif method == "notifications/initialized" and not client.sessionless_address:
                self.states.of_client(client).note_initialized()
            elif method == "notifications/roots/list_changed" and not client.sessionless_address:
                self.states.of_client(client).announce_roots()
            return None
        params = field(message, "params", dict, {})
        meta = field(params, "_meta", dict, {}) if "_meta" in params else {}
        revision, capabilities = _era_of(client, message, meta)
        if method not in (self._modern if revision == MODERN else self._legacy):
            status = 404 if revision == MODERN else 200  # To a legacy client, 404 ends the session.
            raise ProtocolError(METHOD_NOT_FOUND, "Method not found", status=status)
        activity = self.account.activity
        if activity.is_draining and (revision != MODERN or params.get("requestState") is None):
            problem = "The gateway is stopping, and did not run this request"
            raise ProtocolError(INTERNAL_ERROR, problem, status=503)
        if id in client.requests:
            raise ProtocolError(INVALID_REQUEST, "A request with this id is already under way")
        if len(client.requests) >= MAX_FOR_ONE_CLIENT or len(self._requests) >= MAX_REQUESTS:
            limits = f"{MAX_FOR_ONE_CLIENT} for a client, {MAX_REQUESTS} in all"
            problem = f"Too many requests are under way: the limit is {limits}"
            raise ProtocolError(INTERNAL_ERROR, problem, status=503)
        request = Request(client, id, method, params, meta, revision, capabilities)
        self.account.unread.check_room(request.owner)
        client.requests[id] = request
        self._requests.add(request)
        if method in ("initialize", "server/discover") and not client.sessionless_address:
            self.states.of_client(client).learn(capabilities)
        if method == "initialize":
            client.revision, client.capabilities = revision, capabilities
            client.subscription.has_apps = request.has_apps
            client.name = self.account.masking.client_name(params.get("clientInfo"))
        if method != _LISTEN:  # A subscription never finishes, so a drain must not wait for it.
            activity.begin_work()
        return request

    async def answer(self, request: Request, send: Send) -> None:
        """Run a request, and `send` its notifications and reply. A cancelled one gets no reply."""
        request.send = send
        unread, size = self.account.unread, 0
        handlers = self._modern if request.is_modern else self._legacy
        try:
            with request.scope:
                try:
                    reply = _reply_with(request, await handlers[request.method](request))
                    encoded = messages.encode(reply)
                except Exception as error:
                    reply = _as_protocol_error(request, error).reply_to(request.id)
                    encoded = messages.encode(reply)
                if len(encoded) >= SMALL:
                    if refusal := unread.hold(request.owner, len(encoded)):
                        reply, encoded = refusal.reply_to(request.id), b""
                    size = len(encoded)
                await send(reply, encoded)
        finally:
            if size:
                unread.release(request.owner, size)
            self._requests.remove(request)
            del request.client.requests[request.id]
            if request.method != _LISTEN:
                self.account.activity.end_work()

    # Greetings

    def _retry_failed_servers(self) -> None:
        """Restart failed servers when a client connects, as a new editor window would."""
        if trio.current_time() >= self._last_retry + RETRY_INTERVAL:
            self._last_retry = trio.current_time()
            toolset = self.offer.toolset
            for name, server in toolset.servers().items():
                if name in toolset.fleet.own and not server.config.error:
                    if server.status.status in ("failed", "needs-auth"):
                        server.restart()

    async def _introduction(self, request: Request) -> JsonObject:
        """Return what `initialize` and `server/discover` have in common."""
        self._retry_failed_servers()
        await self.offer.is_ready.wait()
        parts = [await self._search.instructions()] if self._search else []
        text = instructions.joined(parts, await self.offer.instructions())
        extensions = {"extensions": {apps.EXTENSION: apps.SETTINGS}} if request.has_apps else {}
        return {"capabilities": _CAPABILITIES | extensions} | (
            {"instructions": text} if text else {}
        )

    async def _initialize(self, request: Request) -> JsonObject:
        introduction = await self._introduction(request)
        self.changes.open(request.client.subscription, LISTS)
        await request.client.save()
        return introduction | {"protocolVersion": request.revision, "serverInfo": CLIENT_INFO}

    async def _discover(self, request: Request) -> JsonObject:
        return await self._introduction(request) | {"supportedVersions": [MODERN]}

    async def _ping(self, request: Request) -> JsonObject:
        await trio.lowlevel.checkpoint()
        return {}

    async def _set_log_level(self, request: Request) -> JsonObject:
        if (level := field(request.params, "level", str)) not in LOG_LEVELS:
            raise ProtocolError(INVALID_PARAMS, f"'level' must be one of {', '.join(LOG_LEVELS)}")
        await self.states.of(request).set_log_level(level)
        await request.client.save()
        return {}

    # Lists

    async def _begin_list(self, request: Request) -> Offer:
        """Wait until the lists are ready, and return the offer that this client sees."""
        if request.params.get("cursor"):
            raise ProtocolError(INVALID_PARAMS, "Invalid cursor: each list here is one page")
        await self.offer.is_ready.wait()
        await self.offer.retry_logins()
        return self.states.of(request).offer

    async def _list_tools(self, request: Request) -> JsonObject:
        offer = await self._begin_list(request)
        own = [
            *(TOOLS if self._search else ()),
            *([self._programs.entry] if self._programs else ()),
            *(self.sign_in.entries() if self.sign_in else ()),
        ]
        if request.has_apps:
            tools = await offer.tools_with_views(
                own, request.is_modern, only_apps=bool(self._search)
            )
            return {"tools": tools}
        return {"tools": own if self._search else [*await offer.tools(request.is_modern), *own]}

    async def _list(self, request: Request) -> JsonObject:
        offer = await self._begin_list(request)
        key = _LIST_METHODS[request.method]
        entries = await offer.list_of(key)
        if key != "prompts" and not request.has_apps:
            field_name = "uri" if key == "resources" else "uriTemplate"
            entries = [each for each in entries if not each[field_name].startswith(VIEW_SCHEME)]
        return {key: entries}

    # Requests that go to one server

    def _pass_on(self, handler: Handler, request: Request) -> Awaitable[JsonObject]:
        """Run a handler that calls a server, with a way to put its questions to the client.

        A legacy client is sent each question as a request. A modern client gets it as a reply, so
        the call is held until the client comes back with the answer.
        """
        if self._held_calls.may_hold(request):
            return self._held_calls.call(request, partial(self._calls.answer, handler, request))
        ask = partial(request.client.ask, request.send)
        return self._calls.answer(handler, request, ask, request.report_progress)

    def _call_tool(self, request: Request) -> Awaitable[JsonObject]:
        if self.sign_in and request.params.get("name") in SIGN_IN_TOOLS:
            return self._pass_on(self.sign_in.call, request)
        return self._pass_on(self._calls.call_tool, request)

    async def _complete(self, request: Request) -> JsonObject:
        # The protocol gives this request no way to ask for input, so it is never held.
        request.capabilities = {}
        return await self._pass_on(self._calls.complete, request)

    # Subscriptions

    async def _subscribe(self, request: Request) -> JsonObject:
        uri, state = field(request.params, "uri", str), self.states.of(request)
        with state.visited_by(request, partial(request.client.ask, request.send)):
            await self.changes.subscribe(request.client.subscription, uri, state)
        await request.client.save()
        return {}

    async def _unsubscribe(self, request: Request) -> JsonObject:
        self.changes.unsubscribe(request.client.subscription, field(request.params, "uri", str))
        await request.client.save()
        return await self._ping(request)

    async def _listen(self, request: Request) -> JsonObject:
        """Serve `subscriptions/listen`, by which a modern client hears of changes."""
        wanted = field(request.params, "notifications", dict)
        lists = [name for name in LISTS if wanted.get(f"{name}ListChanged") is True]
        uris = field(wanted, "resourceSubscriptions", list, [])
        subscription = Subscription()
        subscription.has_apps = request.has_apps
        self.changes.check_room(subscription, len(uris))
        self.changes.open(subscription, lists)
        meta = {f"{PREFIX}subscriptionId": request.id}
        (state := self.states.of(request)).listeners.add(subscription)
        try:
            for uri in uris:
                try:
                    await self.changes.subscribe(subscription, str(uri), state)
                except HostError as error:  # The acknowledgement tells the client what is left.
                    logger.debug("a client's subscription was refused: %s", error)
            agreed: JsonObject = {f"{name}ListChanged": True for name in lists}
            if subscription.resources:
                agreed["resourceSubscriptions"] = list(subscription.resources)
            params = {"notifications": agreed, "_meta": meta}
            acknowledged = "notifications/subscriptions/acknowledged"
            await request.send(messages.notification(acknowledged, params))
            await subscription.deliver(request.send, meta)
        except trio.Cancelled:
            if self.is_closed or not request.scope.cancel_called:  # The client did not end it.
                await _end_subscription(request, meta)
            raise
        finally:
            self.changes.close(subscription)
            state.listeners.remove(subscription)
        return {"_meta": meta}


async def _end_subscription(request: Request, meta: JsonObject) -> None:
    """Tell a client that we ended its subscription, so it does not suspect a lost connection."""
    result = {"resultType": "complete", "_meta": meta | {f"{PREFIX}serverInfo": CLIENT_INFO}}
    with (
        trio.move_on_after(messages.LAST_WORDS, shield=True),
        contextlib.suppress(trio.ClosedResourceError, trio.BrokenResourceError),
    ):
        await request.send({"jsonrpc": "2.0", "id": request.id, "result": result})
        # On stdio there is no stream whose end would say so.
        if not request.client.sessionless_address:
            ended = messages.notification("notifications/cancelled", {"requestId": request.id})
            await request.send(ended)


def _era_of(client: Client, message: JsonObject, meta: JsonObject) -> tuple[str, JsonObject]:
    """Return a request's revision, and the capabilities of its sender."""
    if (named := meta.get(_PROTOCOL_VERSION)) is not None:
        field(meta, _PROTOCOL_VERSION, str)
        if named != MODERN:
            data = {"supported": [MODERN], "requested": named}
            raise ProtocolError(UNSUPPORTED_VERSION, "Unsupported protocol version", data)
        return MODERN, answerable(field(meta, f"{PREFIX}clientCapabilities", dict))
    if message["method"] == "initialize":
        params = field(message, "params", dict)
        asked = field(params, "protocolVersion", str)
        agreed = asked if asked in LEGACY else LEGACY[-1]
        return agreed, answerable(field(params, "capabilities", dict, {}))
    if client.revision is None and message["method"] != "ping":
        problem = "Begin with `initialize`, or give the protocol version in params._meta"
        raise ProtocolError(INVALID_PARAMS, problem)
    return client.revision or LEGACY[-1], client.capabilities


def _reply_with(request: Request, result: JsonObject) -> JsonObject:
    """Wrap a result, with the fields that the request's revision requires and no newer ones."""
    if not request.is_modern:
        result = result.copy()
        for key in _MODERN_FIELDS:
            result.pop(key, None)
    else:
        result.setdefault("resultType", "complete")
        result["_meta"] = result.get("_meta", {}) | {f"{PREFIX}serverInfo": CLIENT_INFO}
        if request.method in _CACHEABLE and result["resultType"] == "complete":
            result = {"ttlMs": 0} | result | {"cacheScope": "private"}
    return {"jsonrpc": "2.0", "id": request.id, "result": result}


def _as_protocol_error(request: Request, error: Exception) -> ProtocolError:
    """Translate an exception for the client. A server's own code is kept where it is still true."""
    if isinstance(error, ProtocolError):
        return error
    if not isinstance(error, HostError):
        logger.error("the gateway failed to answer %s", request.method, exc_info=error)
        return ProtocolError(INTERNAL_ERROR, "Internal error")
    code = error.code if isinstance(error, CallError) else None
    unknown = isinstance(error, UnknownNameError)
    if request.method.startswith("resources/") and (
        unknown or code in (RESOURCE_NOT_FOUND, INVALID_PARAMS)
    ):
        code = INVALID_PARAMS if request.is_modern else RESOURCE_NOT_FOUND
        uri = request.params.get("uri")
        return ProtocolError(code, str(error), {"uri": uri if isinstance(uri, str) else None})
    if request.is_modern and code in _RESERVED_CODES and code != MISSING_CAPABILITY:
        code = None
    if isinstance(error, CallError) and code is not None and code not in CONNECTION_ERRORS:
        return ProtocolError(code, str(error), error.data)
    return ProtocolError(INVALID_PARAMS if unknown else INTERNAL_ERROR, str(error))
