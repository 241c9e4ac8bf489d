"""This module runs servers for single clients, and routes what those servers send back.

A server that keeps sessions remembers things between calls, such as a chosen database. If two
clients shared it, one client's call could act on the other's state. So the host's own process or
session of such a server, the *original*, only supplies the lists. Each client's first request to
the server starts an *instance* for that client. Whatever an instance lists, asks or logs goes to
its client and to no other. A shared server's logs could quote anybody, and go to no client.

An instance has its original's rules, lock file, sandbox, stored sign-in and hooks. It ends with its
client's session, when its entry is edited, disabled or removed, or after idling. A subscription to
one of its resources keeps it running while the client has a stream open.

An instance may ask or log at any time, but a client cannot always be reached. A legacy client is
reached through its stream or through any open request, and a modern client only through an open
request. `ClientState` therefore tracks the requests that are under way.
"""

import collections
import contextlib
import weakref
from collections.abc import Hashable, Mapping
from functools import partial

import trio

from .._calls.caller import Call, User
from .._calls.restarts import Restarts
from .._calls.toolset import Toolset
from .._config.settings import LOG_LEVELS
from .._errors import HostError
from .._host.fleet import Fleet
from .._host.instances import Instance, InstanceFleet
from .._host.supervisor import Supervisor
from .._json import JsonObject
from .._protocol.envelope import MODERN, PREFIX
from .._protocol.origin import Answerer
from . import apps
from .account import Account
from .capacity import Capacity
from .changes import Subscription
from .clients import Client, Request
from .messages import Send, encode, notification
from .offer import Offer
from .questions import Ask, Relay
from .roots import LIST_ROOTS, Roots

MAX_UNSENT_LOGS = 128
MAX_LOG_SIZE = 16 * 1024
LOG_WAIT = 1.0  # How long a result waits for earlier logs to be sent.
MAX_CLIENTS_WITHOUT_SESSION = 4096  # For each account.
MAX_CONNECTIONS_REMEMBERED = 64  # For each client without a session.

_CANNOT_ASK = "The client cannot be asked now"
_KINDS = {"elicitation/create": "elicitation", "sampling/createMessage": "sampling"}


class _NoWayToAsk(Exception):
    """The client has no open stream, and no open request that could carry a question."""


class _OpenRequest:
    """A request that is under way to a server, through which its client can be reached.

    At the end of a `with` block, it leaves `among` and its open questions are withdrawn.
    """

    def __init__(self, request: Request, ask: Ask, among: list["_OpenRequest"]) -> None:
        self.request = request
        self.ask = ask
        self.questions: set[trio.CancelScope] = set()
        self.servers: set[str] = set()  # The servers that may be working in this request's roots.
        self._among = among

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._among.remove(self)
        for question in self.questions:
            question.cancel()


class ClientState:
    """One client's instances, roots and logs, and what it has been told of lost state.

    For a modern HTTP client, this outlasts the `Client` objects of its single requests.
    """

    def __init__(self, states: "States", sender: Client) -> None:
        # A modern HTTP client has no lasting `Client`, and `sender` is that of its first request.
        client = None if sender.sessionless_address else sender
        self.log_level: str | None = client.log_level if client else None
        self.listeners: set[Subscription] = {client.subscription} if client else set()
        # Holds a modern HTTP client's record on disk. `KeptSessions.recall` sets it.
        self.recorded: Client | None = None
        self._states = states
        self._account = states.account
        self._client, self._sender = client, sender
        self._capabilities: JsonObject = client.capabilities if client else {}
        self._restarts = client.restarts if client else Restarts()
        # The model never sees the results of a view's calls, so views are told separately.
        self._restarts_of_views = Restarts(dict(self._restarts.used))
        # A read may have been made for a person, so its notice does not count as the model's.
        self._restarts_of_reads = Restarts(self._restarts.used)
        self._used_on_connections: dict[Hashable, dict[str, str]] = {}
        self._fleet: InstanceFleet | None = None
        self._toolset = states.account.offer.toolset  # Replaced when `_fleet` is made.
        self._is_closed = False
        self._open_requests: list[_OpenRequest] = []
        self._logs: collections.deque[JsonObject] = collections.deque(maxlen=MAX_UNSENT_LOGS)
        self._logs_sent: trio.Event | None = None  # Not None while a task is sending logs.
        self._last_roots: object = None
        # The roots that a modern client last gave to each server.
        self._named_roots: dict[str, JsonObject] = {}
        # Whether a server missed the current roots, as the client was away.
        self._owes_roots = False
        self._is_initialized = trio.Event()
        self._called: set[str] = set()  # The servers that `_offer_roots_once` has seen.

    # The client's servers

    @property
    def fleet(self) -> Fleet:
        """The servers as this client sees them: its instances in place of their originals."""
        return self._fleet if self._fleet and self._fleet.own else self._account.fleet

    @property
    def offer(self) -> Offer:
        """The lists for this client. An instance may list other things than its original."""
        offer = self._account.offer
        return offer if self.fleet is self._account.fleet else offer.over(self.fleet)

    @property
    def toolset(self) -> Toolset:
        """A long-lived toolset over `fleet`, whose evaluated rules each request can reuse."""
        return self._toolset if self._toolset.fleet is self.fleet else self._account.offer.toolset

    @property
    def is_in_use(self) -> bool:
        return bool(self._open_requests or self.is_listening or (self._fleet and self._fleet.own))

    @property
    def _has_the_hosts_servers(self) -> bool:
        """Whether this is the gateway's only client, which uses the originals as its instances."""
        return self._account.fleet.shared.sole_client is self

    def own(self, server: Supervisor) -> Supervisor:
        """Return the copy of `server` that gets this client's request, starting it if need be.

        The call path calls this just before it sends, so a list or a denied call starts nothing.
        """
        original, name, account = server.original, server.config.name, self._account
        if self._has_the_hosts_servers:
            self._offer_roots_once(original)
            return original
        if self._fleet and (instance := self._fleet.own.get(name)):
            if instance.original is original:
                return instance
            if original is account.fleet.servers.get(name):
                instance.retire("its entry was changed")
        if self._states.is_shared(original) or original.is_retired:
            return original
        if original.status.status not in ("pending", "connected"):
            return original  # Its status gives the error that the call should report.
        if self._is_closed or original is not account.fleet.servers.get(name):
            raise HostError(f"The request did not run, as server {name!r} has gone")
        account.fleet.check_open()
        self._states.capacity.make_room(account.name, name)
        if not self._fleet:
            self._fleet = InstanceFleet(account.fleet, account.nursery, self)
            self._toolset = Toolset(self._fleet, account.offer.toolset.caller)
            owner = (
                self._open_requests[-1].request.sender
                if self._open_requests
                else {"user": account.name}
            )
            account.nursery.start_soon(account.activity.follow, self._fleet, owner)
        instance = self._fleet.start_instance(original)
        self._states.capacity.users[instance] = account.name
        self._states.running.add(instance)
        return instance

    def _offer_roots_once(self, server: Supervisor) -> None:
        """Restart a legacy server before its first call if its handshake offered no roots.

        The host's own servers may have connected before the only client declared its capabilities.
        """
        if server.config.name not in self._called:
            self._called.add(server.config.name)
            link = server.session.link if server.session else None
            if link and "roots" in self._capabilities:
                if not (link.is_modern or link.has_clients_roots or server.config.type == "sdk"):
                    server.restart()

    def _own_servers(self) -> list[Supervisor]:
        fleet = self._account.fleet if self._has_the_hosts_servers else self._fleet
        return list(fleet.own.values()) if fleet else []

    def _own_server(self, name: str) -> Supervisor | None:
        return next((server for server in self._own_servers() if server.config.name == name), None)

    def on_ended(self, instance: Instance) -> None:
        del self._states.capacity.users[instance]
        self._named_roots.pop(instance.config.name, None)

    def close(self) -> None:
        self._is_closed = True
        if self._has_the_hosts_servers:
            self._account.fleet.shared.sole_client = None
        if self._fleet:
            self._fleet.end("its client has left")

    # The client's requests

    def user_for(self, request: Request) -> User:
        """Return the `User` of a request, by which shared servers' questions are traced to it.

        `share` names the queue in which the request waits for a shared HTTP server's connections.
        """
        # Clients without `clientInfo` cannot be told apart, so a shared server's question to
        # such a client is traced only within one TCP connection.
        is_known = self._client or f"{PREFIX}clientInfo" in request.meta
        identity = self if is_known else request.client.sessionless_address
        # One queue for each user, however many clients they have.
        if not self._account.is_operator:
            return User((self, identity), share=self._account.name)
        # Several windows may share this state if there is no session. A queue for each tool keeps
        # one window's flood from blocking the others.
        return User((self, identity), share=self._client or (self, str(request.params.get("name"))))

    def restarts_for(self, request: Request) -> Restarts:
        """Return the lost-state check for one request of this client's model."""
        used: dict[str, str] = {}
        if connection := request.client.sessionless_address:
            known = self._used_on_connections
            used = known[connection] = known.pop(connection, used)
            if len(known) > MAX_CONNECTIONS_REMEMBERED:
                del known[next(iter(known))]
        return self._restarts.for_request(used)

    def restarts_for_view(self) -> Restarts:
        """Return the lost-state check for one request of an MCP Apps view."""
        return self._restarts_of_views.for_request({})

    def notice_for_read(self, server: str) -> str:
        """Return a notice for the first read of a resource or prompt after `server` lost its state.

        Otherwise return "". The client's next call that could change something is still refused.
        """
        restarts = self._restarts_of_reads
        restarts.called = self._own_server(server) or self._account.fleet.servers.get(server)
        return restarts.mention()

    def note_lost(self, handshakes: Mapping[str, str]) -> None:
        """Note that the client had called these servers, under handshakes that have ended."""
        self._restarts.used.update(handshakes)
        self._restarts_of_views.used.update(handshakes)

    def learn(self, capabilities: JsonObject) -> None:
        """Add to the known capabilities. A modern request may declare only those that it needs."""
        if capabilities:
            self._capabilities = self._capabilities | capabilities

    @property
    def extensions(self) -> Mapping[str, JsonObject | None]:
        """The extensions that this client's instances declare in their handshakes."""
        # The host's own servers may connect before the client has declared anything.
        if self._has_the_hosts_servers:
            return {}
        return apps.to_declare(apps.is_declared(self._capabilities))

    def note_initialized(self) -> None:
        self._is_initialized.set()

    def visited_by(self, request: Request, ask: Ask) -> contextlib.AbstractContextManager[None]:
        """Within the block, questions and logs can reach the client through `request`."""
        self._open_requests.append(entry := _OpenRequest(request, ask, self._open_requests))
        self._is_initialized.set()
        if self._owes_roots:
            self.announce_roots()
        return entry

    # Questions that belong to no call

    def answerer(self, kind: str) -> Answerer | None:
        """Return what answers an instance's questions of this kind, or None to not offer it."""
        if kind not in self._capabilities and (kind == "roots" or self._has_the_hosts_servers):
            return None
        if kind == "roots":
            named = None if self._session else self._named_roots
            return Roots(self._sender, self._ask_for_roots, named)
        method = next(method for method, its_kind in _KINDS.items() if its_kind == kind)
        return Relay(self._capabilities.get(kind), method, not self._session, self._ask_or_refuse)

    @property
    def _session(self) -> Client | None:
        """The client if it is a legacy one, and otherwise None."""
        return self._client if self._client and self._client.revision else None

    async def _ask(self, method: str, params: JsonObject, server: str = "") -> object:
        """Put a question to the client by whatever way is open, or raise `_NoWayToAsk`."""
        if client := self._session:
            await self._is_initialized.wait()
            # For roots, prefer an open request, which is sure to reach the client. For a person's
            # answer, prefer the stream, because the answer may come after the request has ended.
            ways = [entry.request.send for entry in self._open_requests[-1:]]
            if stream := client.subscription.send:
                ways.insert(len(ways) if method == LIST_ROOTS else 0, stream)
            if ways:
                with contextlib.suppress(trio.ClosedResourceError, trio.BrokenResourceError):
                    return await client.ask(ways[0], method, params)
        else:
            kind = _KINDS.get(method, "roots")
            while able := [v for v in self._open_requests if kind in v.request.capabilities]:
                # Prefer a request to the asking server. If that request ends first, try another.
                able.sort(key=lambda entry: server in entry.servers)
                with trio.CancelScope() as until_it_ends:
                    able[-1].questions.add(until_it_ends)
                    try:
                        return await able[-1].ask(method, params)
                    finally:
                        able[-1].questions.remove(until_it_ends)
        raise _NoWayToAsk

    async def _ask_or_refuse(self, method: str, params: JsonObject) -> object:
        try:
            return await self._ask(method, params)
        except _NoWayToAsk:
            raise HostError(_CANNOT_ASK) from None

    async def _ask_for_roots(self, server: str) -> object:
        """Ask the client for its roots. If it cannot be reached, fall back on its last answer."""
        try:
            self._last_roots = await self._ask(LIST_ROOTS, {}, server)
        except _NoWayToAsk:
            if self._last_roots is None or self._session:
                self._owes_roots = True
            if self._last_roots is None:
                raise HostError(_CANNOT_ASK) from None
        return self._last_roots

    async def follow_roots(self, request: Request, roots: Roots, call: Call) -> None:
        """Before a modern client's call, make sure that the instance has that call's roots.

        A modern client never announces that its roots have changed, and two windows with different
        roots may look like one client. So the client is asked again before each call to a legacy
        server that has asked for roots before. If the roots differ while that server is busy, the
        call is refused. Such a server never says when it has taken up new roots, so calls wait for
        0.2 s after it was given them.
        """
        if call.is_local:
            return
        name, entry = call.tool.server, next(v for v in self._open_requests if v.request is request)
        if any(name in other.servers for other in self._open_requests if other is not entry):
            await self._wait_roots_taken(call)
        if name in self._named_roots:
            await self._change_roots(roots, call)
        entry.servers.add(name)

    async def _wait_roots_taken(self, call: Call) -> None:
        """Wait until a starting instance has taken the roots of the call that started it."""
        if not (server := self._own_server(call.tool.server)):
            return
        with trio.move_on_after(server.call_timeout):
            await server.wait_settled()
            if server.session:
                await server.session.link.roots_uptake.wait()
            return
        raise call.denied(f"{call.name} did not run: its server was still starting.")

    async def _change_roots(self, roots: Roots, call: Call) -> None:
        """Ask for the call's roots, and give them to the instance unless it is busy in others."""
        name = call.tool.server
        try:
            now = await roots(name, {})
        except HostError as error:
            raise call.denied(f"{call.name} did not run. {error}") from None
        if (server := self._own_server(name)) and self._named_roots.get(name, now) != now:
            if server.is_busy:
                raise call.denied(
                    f"{call.name} did not run: server {name!r} is at work in other folders, for a "
                    "client with the same name as this one. Try again."
                )
            self._named_roots[name] = now
            if server.session:
                server.session.link.announce_roots()

    def announce_roots(self) -> None:
        """Tell the instances that the roots have changed, as soon as the client can be asked."""
        self._named_roots.clear()
        self._owes_roots = not (self._open_requests or (self._session and self.is_listening))
        for server in () if self._owes_roots else self._own_servers():
            if server.session:
                server.session.link.announce_roots()

    # Notifications

    @property
    def is_listening(self) -> bool:
        return any(listener.send for listener in self.listeners)

    def on_list_changed(self, kind: str) -> None:
        is_fixed = kind == "tools" and self._states.has_fixed_tools
        for listener in self.listeners:
            if kind in listener.lists and (listener.has_apps or not is_fixed):
                listener.unsent.put(f"notifications/{kind}/list_changed")

    async def set_log_level(self, level: str) -> None:
        self.log_level = level
        if self._session:
            self._session.log_level = level
        async with trio.open_nursery() as nursery:
            for server in self._own_servers():
                if server.session:
                    nursery.start_soon(server.session.link.ask_for_logs)

    async def lower_log_level(self, level: str) -> None:
        """Make the instances log at `level` too. Each modern request may name its own level."""
        if self.log_level not in LOG_LEVELS[: LOG_LEVELS.index(level) + 1]:
            await self.set_log_level(level)

    def on_notification(self, server: str, method: str, params: JsonObject) -> None:
        """Pass on an instance's log or list change to the client."""
        if self._is_closed or self._account.offer.toolset.policy.hides_all_of(server):
            return
        if method != "notifications/message":
            self.on_list_changed(method.split("/")[1])
        elif (level := params.get("level")) in LOG_LEVELS and self._way_for_log(level):
            its_own = params.get("logger")
            name = f"{server}/{its_own[:200]}" if isinstance(its_own, str) and its_own else server
            log = {"level": level, "logger": name, "data": params.get("data")}
            if len(text := encode(log)) > MAX_LOG_SIZE:
                log["data"] = f"A log of {len(text)} bytes, which begins: {text[:1000].decode()}"
            self._logs.append(log)
            if self._logs_sent is None:
                self._logs_sent = trio.Event()
                self._account.nursery.start_soon(self._send_logs, self._logs_sent)

    def _way_for_log(self, level: str) -> Send | None:
        """Return how to send a log of this level, or None if it is unwanted or cannot be sent.

        A modern client gets logs only during a request that asks for them.
        """

        def wants(least: str | None) -> bool:
            return least is not None and LOG_LEVELS.index(level) >= LOG_LEVELS.index(least)

        requests = [entry.request for entry in reversed(self._open_requests)]
        if not (client := self._session):
            return next((request.send for request in requests if wants(request.log_level)), None)
        if not (self._is_initialized.is_set() and wants(self.log_level or LOG_LEVELS[0])):
            return None
        return requests[0].send if requests else client.subscription.send

    async def _send_logs(self, sent: trio.Event) -> None:
        try:
            while self._logs:
                log = self._logs.popleft()
                if send := self._way_for_log(log["level"]):
                    with contextlib.suppress(trio.ClosedResourceError, trio.BrokenResourceError):
                        await send(notification("notifications/message", log))
        finally:
            self._logs_sent = None
            sent.set()

    async def wait_logs_sent(self) -> None:
        """Wait briefly for queued logs, which could not be sent once the request has ended."""
        if self._logs_sent is not None:
            with trio.move_on_after(LOG_WAIT):
                await self._logs_sent.wait()


class States:
    """The `ClientState` of each client of one account."""

    def __init__(
        self, account: Account, capacity: Capacity, *, share: bool, has_fixed_tools: bool
    ) -> None:
        self.account = account
        self.capacity = capacity
        self.share = share
        self.has_fixed_tools = has_fixed_tools
        self.running = weakref.WeakSet[Instance]()  # Including those that are stopping.
        self._of_clients: dict[Client, ClientState] = {}
        # Those of modern HTTP clients, by `Request.owner`. The least recently used is first.
        self._of_names: dict[Hashable, ClientState] = {}

    def is_shared(self, server: Supervisor) -> bool:
        """Whether all clients use the original. A server of unknown revision is not shared."""
        if server.config.share is not None:
            return server.config.share
        # An in-process server is a single object, so more sessions would not separate its state.
        return self.share or server.revision == MODERN or server.config.type == "sdk"

    def of(self, request: Request) -> ClientState:
        """Return the state of a request's client. Past the cap, the oldest unused is dropped."""
        if not request.client.sessionless_address:
            state = self._of_clients.get(request.client) or self.of_client(request.client)
        else:
            known, name = self._of_names, request.owner
            state = known.pop(name) if name in known else ClientState(self, request.client)
            known[name] = state
            if len(known) > MAX_CLIENTS_WITHOUT_SESSION:
                oldest = next((n for n, old in known.items() if not old.is_in_use), name)
                if oldest != name:
                    (old := known.pop(oldest)).close()
                    if old.recorded and old.recorded.record:
                        self.account.nursery.start_soon(old.recorded.record.delete)
        if request.is_modern:
            state.learn(request.capabilities)
        return state

    def of_client(self, client: Client) -> ClientState:
        if (state := self._of_clients.get(client)) is None:
            state = ClientState(self, client)
            if client.is_closed:
                state.close()
            else:
                self._of_clients[client] = state
                client.on_close = partial(self._forget, client)
        return state

    def give_all_to(self, client: Client) -> None:
        """Make `client` the gateway's only client, which uses the host's own servers."""
        self.account.fleet.shared.sole_client = self.of_client(client)

    def _forget(self, client: Client) -> None:
        if state := self._of_clients.pop(client, None):
            state.close()

    def close(self) -> None:
        for states in (self._of_clients, self._of_names):
            while states:
                states.popitem()[1].close()

    async def wait_stopped(self) -> None:
        """Wait for the instances to stop, for as long as a host waits for its own servers."""
        with trio.move_on_after(self.account.fleet.shared.grace.total):
            for instance in list(self.running):
                await instance.gone.wait()
