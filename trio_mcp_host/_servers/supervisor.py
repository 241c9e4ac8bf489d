"""One server's task: attempts, the connected life, and what follows a failure.

A connection runs in a task of its own, beside this one and not under the attempt's cancel scope.
So a deadline is reported at the instant it passes, while killing the server takes its own time.
"""

import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

import attrs
import trio

from .._config.secrets import Redactor, public_config
from .._config.servers import ServerConfig
from .._errors import CallError, CallTimeoutError
from .._transports.base import Endpoint
from .._transports.faults import AuthNeeded, ConnectionLost, ErrorReply, Fault, Silence
from .._transports.pacing import Pacer
from . import cache
from .connection import Connection, choose_transport
from .credentials import has_static_credentials
from .handshake import Greeting, Handshake
from .retry import Schedule
from .session import Listing, Session
from .shared import Shared
from .status import ServerStatus

logger = logging.getLogger("trio_mcp_host")

T = TypeVar("T")

MAX_REASON = 1000
MAX_EVIDENCE = 2000


class Supervisor:
    def __init__(self, config: ServerConfig, shared: Shared) -> None:
        self.config = config
        self.redact = Redactor(config, shared.settings.env)
        self.call_timeout, self.idle_timeout = shared.settings.call_limits(config)
        self.status = ServerStatus(
            name=config.name,
            scope=config.scope,
            status="disabled" if config.disabled else "failed" if config.error else "pending",
            error=config.error and self.redact(config.error),
            config=public_config(config, self.redact),
        )
        self.challenge: str | None = None  # As it came; the status has it masked.
        self.has_resources = False
        self.has_settled = self.status.status != "pending"
        self.prepared = trio.Event()  # The cache has been consulted.
        self.gone = trio.Event()
        self._shared = shared
        self._wanted = trio.Event()
        self._changed = trio.lowlevel.ParkingLot()
        self._life = trio.CancelScope()
        self._attempt = trio.CancelScope()
        self._attempting = False
        self._connection: Connection | None = None
        self._cache_file: Path | None = None
        self._answered = False
        self._refreshing = False
        self._retired = False

    # Commands. They take effect at once, and the task follows.

    def want(self) -> None:
        self._wanted.set()

    @property
    def is_resting(self) -> bool:
        return not self._wanted.is_set()

    def restart(self) -> None:
        self._interrupt("it was told to reconnect")
        self.want()
        if self.config.error:
            self._show(status="failed", error=self.redact(self.config.error))
        else:
            self._show(status="pending", error=None)

    def disable(self, reason: str = "it was disabled") -> None:
        self._interrupt(reason)
        self._show(status="disabled", error=None)

    def retire(self, reason: str) -> None:
        self._retired = True
        self._interrupt(reason)
        self._changed.unpark_all()

    def _interrupt(self, reason: str) -> None:
        self._life.cancel()
        if self._connection:
            self._connection.close(reason, self._shared.grace)

    async def wait_closed(self) -> None:
        if self._connection:
            await self._connection.gone.wait()

    async def forget_cache(self) -> None:
        for signed_in in (True, False):
            await cache.evict(
                cache.cache_file(self._shared.cache_dir, self.config, signed_in=signed_in)
            )

    def _show(self, **changes: Any) -> None:
        before = self.status.status
        if changes.get("status") in ("failed", "needs-auth", "disabled"):
            self._shared.catalogue.remove(self.config.name)
            changes["cached"] = False
        tools = self._shared.catalogue.of(self.config.name)
        self.status = attrs.evolve(self.status, tools=tools, **changes)
        self._changed.unpark_all()
        if self.status.status != before:
            self.has_settled |= self.status.status != "pending"
            self._shared.board.publish(self.status)

    async def _report(self, **changes: Any) -> None:
        """For the task, which must not overwrite what a command has just shown."""
        await trio.lowlevel.checkpoint_if_cancelled()
        self._show(**changes)

    # Waiting for the server

    async def wait_settled(self) -> ServerStatus:
        await trio.lowlevel.checkpoint()
        self.want()
        while self._in_between():
            await self._changed.park()
        return self.status

    def _in_between(self) -> bool:
        if self._retired:
            return False
        if self.status.status == "connected":
            return bool(self._connection and self._connection.peer.lost)
        return self.status.status == "pending"

    async def catch_up(self) -> None:
        """If the attempt's deadline has just passed, let the status say so."""
        while self._attempting and self._attempt.deadline <= trio.current_time():
            await self._changed.park()

    async def wait_refreshed(self) -> None:
        while self.status.status == "connected" and self._connection and not self._retired:
            if not (self._refreshing or self._connection.session.tools_changed.is_set()):
                break
            await self._changed.park()

    async def use(
        self, what: str, action: Callable[[Session], Awaitable[T]], since: float | None = None
    ) -> T:
        """Run `action` once the server is there, all within the call's deadline."""
        name = self.config.name
        sent = False
        start = trio.current_time() if since is None else since
        try:
            with trio.move_on_at(start + self.call_timeout):
                for tries_left in (1, 0):
                    sent = False
                    session = await self._session(what)
                    sent = True
                    try:
                        result = await action(session)
                    except ConnectionLost as lost:
                        if lost.may_have_run or isinstance(lost, AuthNeeded) or not tries_left:
                            raise
                    else:
                        self._answered = True
                        return result
        except Fault as fault:
            raise await self._call_error(what, fault, session) from None
        state = "it may have run" if sent else "the server was still connecting"
        raise CallTimeoutError(
            f"{what} on server {name!r} timed out after {self.call_timeout:g} s; {state}",
            server=name,
            may_have_run=sent,
        )

    async def _session(self, what: str) -> Session:
        if self._in_between():
            await self.wait_settled()
        if self.status.status == "connected" and self._connection and not self._retired:
            return self._connection.session
        await trio.lowlevel.checkpoint()
        state = "closed" if self._retired else self.status.status
        cause = f": {self.status.error}" if self.status.error else ""
        raise CallError(
            f"{what} did not run: the status of server {self.config.name!r} is {state}{cause}",
            server=self.config.name,
            may_have_run=False,
        )

    async def _call_error(self, what: str, fault: Fault, session: Session) -> CallError:
        if isinstance(fault, AuthNeeded):
            self._show(**self._note_challenge(fault))
            with trio.move_on_after(0.1):  # So that the caller finds `needs-auth` already there.
                await self.wait_settled()
        answered = isinstance(fault, ErrorReply)
        fate = "" if answered else " and may have run" if fault.may_have_run else " and did not run"
        cause = self._explain(fault, session if isinstance(fault, ConnectionLost) else None)
        return (CallTimeoutError if isinstance(fault, Silence) else CallError)(
            f"{what} on server {self.config.name!r} failed{fate}: {cause}",
            server=self.config.name,
            may_have_run=fault.may_have_run,
            code=fault.code if isinstance(fault, ErrorReply) else None,
        )

    def _explain(self, fault: Fault, session: Session | None) -> str:
        # Masked before it is cut, or the cut could leave half a secret unrecognised.
        text = self.redact(str(fault)[: 64 * MAX_REASON])[:MAX_REASON]
        if isinstance(fault, AuthNeeded):
            own = self.config.auth or self.config.oauth.client_credentials
            if own or has_static_credentials(self.config):
                return f"{text}; check the credentials that it is given"
            return f"{text}; sign in with `trio-mcp-host login {self.config.name}`"
        evidence = self.redact(session.peer.transport.evidence()) if session else ""
        if len(evidence) > MAX_EVIDENCE:
            title, _, output = evidence.partition("\n")
            evidence = f"{title}\n...{output[-MAX_EVIDENCE:]}"
        return f"{text}. {evidence}" if evidence else text

    def _note_challenge(self, fault: Fault | None) -> dict[str, Any]:
        self.challenge = fault.challenge if isinstance(fault, AuthNeeded) else None
        return {"challenge": self.challenge and self.redact(self.challenge)}

    # The task

    async def run(self) -> None:
        try:
            async with trio.open_nursery() as connections:
                await self._prepare()
                while not self._retired:
                    with trio.CancelScope() as self._life:
                        await self._live(connections)
        finally:
            self.retire("the host was stopped")
            self.gone.set()

    async def _prepare(self) -> None:
        hit = None
        if self.status.status == "pending" and self._is_cacheable():
            auth = await self._shared.credentials.auth_for(self.config)
            self._choose_cache_file(signed_in=auth is not None)
            assert self._cache_file
            if hit := await cache.load(self._cache_file):
                await self._adopt(hit.listing, cached=True)
        if not (self._shared.options.lazy or (hit and hit.fresh)):
            self.want()
        self.prepared.set()

    def _is_cacheable(self) -> bool:
        # With the application's own `auth`, there is no telling whose tools these are.
        config = self.config
        return self._shared.settings.discovery_cache and bool(config.url) and not config.auth

    def _choose_cache_file(self, *, signed_in: bool) -> None:
        if self._is_cacheable():
            folder = self._shared.cache_dir
            self._cache_file = cache.cache_file(folder, self.config, signed_in=signed_in)

    async def _live(self, connections: trio.Nursery) -> None:
        if self.status.status != "pending":
            self._show(status=self.status.status)
            await trio.sleep_forever()
        if self.is_resting:
            await self._wanted.wait()
        schedule = Schedule(self.config.is_remote)
        while True:
            try:
                connection = await self._connect(connections)
            except Fault as failure:
                fault, step = failure, schedule.after_failure(failure)
            else:
                since, self._answered = trio.current_time(), False
                fault = await self._stay_connected(connection)
                lasted = trio.current_time() - since
                step = schedule.after_drop(fault, lasted=lasted, answered=self._answered)
                await self._report(status="pending", error=self._explain(fault, connection.session))
            error = self._explain(fault, self._connection.session if self._connection else None)
            await self._report(status=step.status, error=error, **self._note_challenge(fault))
            logger.info("%r is %s: %r", self.config.name, step.status, error)
            if self._connection:
                self._connection.close("its connection attempt failed")
            await trio.sleep(step.delay)

    async def _connect(self, connections: trio.Nursery) -> Connection:
        """One attempt: spawn or dial, the handshake, and the whole tool list."""
        if self._connection:  # The old process may hold a port or a lock that the new one needs.
            await self._connection.gone.wait()
            self._connection = None
        timeout = self._shared.settings.mcp_timeout
        step = "the handshake"
        self._attempting = True
        try:
            with trio.move_on_at(trio.current_time() + timeout) as self._attempt:
                connection = await self._greet(connections)
                step = "listing its tools"
                await connection.session.ask_for_logs()
                await self._list_tools(connection.session)
                version = connection.session.client.protocol_version
                await self._report(
                    status="connected",
                    error=None,
                    protocol_version=version,
                    **self._note_challenge(None),
                )
                return connection
        finally:
            self._attempting = False
            self._changed.unpark_all()
        raise Fault(f"it timed out after {timeout:g} s (MCP_TIMEOUT) in {step}", passing=True)

    async def _greet(self, connections: trio.Nursery) -> Connection:
        auth = await self._shared.credentials.auth_for(self.config)
        self._choose_cache_file(signed_in=auth is not None)
        config = attrs.evolve(self.config, auth=auth)
        connection = await self._open(connections, config)
        handshake = Handshake(connection.session.client)
        try:
            await handshake.run(Greeting.OLD if config.type == "sse" else Greeting.EITHER)
        except Fault as fault:
            first, greeting = fault, handshake.second_try(fault)
            if config.sse_fallback and fault.status in (400, 404, 405):
                config, greeting = attrs.evolve(config, type="sse"), Greeting.OLD
            elif greeting is None or self.config.type == "sse":
                raise
        else:
            return connection
        connection.close("it is being greeted another way")
        await connection.gone.wait()
        connection = await self._open(connections, config)
        try:
            await Handshake(connection.session.client).run(greeting)
        except Fault as second:
            no_sse_either = config.type == "sse" and not isinstance(second, AuthNeeded)
            raise (first if no_sse_either else second) from None
        return connection

    async def _open(self, connections: trio.Nursery, config: ServerConfig) -> Connection:
        options = self._shared.options
        make_transport = await choose_transport(config, self._shared.guard)
        await trio.lowlevel.checkpoint_if_cancelled()
        endpoint = Endpoint(
            config=config,
            settings=self._shared.settings,
            redact=self.redact,
            max_message_size=options.max_message_size,
            ssl_context=options.ssl_context,
            on_stderr=options.stderr,
        )
        self._connection = Connection(endpoint, make_transport, options)
        connections.start_soon(self._connection.run)
        return self._connection

    async def _list_tools(self, session: Session) -> None:
        listing = await session.list_tools()
        if self._cache_file:
            await cache.save(self._cache_file, listing, self.redact.finds_credentials)
        await self._adopt(listing, cached=False)

    async def _adopt(self, listing: Listing, *, cached: bool) -> None:
        name, always_load = self.config.name, self.config.always_load
        await self._shared.catalogue.put(name, listing.tools, always_load=always_load)
        self.has_resources = listing.has_resources
        self._show(
            cached=cached,
            server_info=listing.server_info,
            instructions=listing.instructions,
        )

    async def _stay_connected(self, connection: Connection) -> Fault:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(connection.session.keep_listening)
            nursery.start_soon(self._follow_tool_list, connection.session)
            await connection.peer.closed.wait()
            nursery.cancel_scope.cancel()
        assert connection.peer.lost
        return connection.peer.lost

    async def _follow_tool_list(self, session: Session) -> None:
        pacer = Pacer(longest=1)
        while True:
            await session.tools_changed.wait()
            await pacer.wait()
            self._refreshing = True
            try:
                with trio.move_on_after(self._shared.settings.mcp_timeout):
                    await self._list_tools(session)
            except Fault as fault:
                cause = self._explain(fault, None)
                logger.info("%r keeps its old tool list, as %r", self.config.name, cause)
            finally:
                self._refreshing = False
                self._changed.unpark_all()
