"""A `Supervisor` is the task that runs one server: it connects, watches and reconnects.

`Supervisor.run` first looks in the tool cache. Then `_live` loops: it makes an attempt, stays
connected until the connection drops, and asks `retry.py` what to do next.

Commands such as `restart` and `disable` are synchronous. Each changes the status at once and
cancels `_live`, which `run` then starts again from the new status. So there is no queue of commands
that could get out of order.

A connection runs in its own task, outside the attempt's cancel scope. So a timeout is reported at
the instant that it passes, and killing the server can take longer.

A tool list takes three steps: `_list_tools` reads it, `_adopt` keeps it as the server sent it, and
`_offer` applies the restrictions and puts it in the host's catalogue.
"""

import contextlib
import logging
import math
from collections.abc import Sequence
from typing import Any

import attrs
import trio

from .. import _telemetry as telemetry
from .._config.servers import ServerConfig
from .._failure import Failure
from .._jsonrpc.failures import AuthNeeded, Fault
from .._jsonrpc.tracing import server_attributes, session_duration
from .._policy.locked import LockChange, Pin, Placeholders
from .._protocol.session import Listing, Session
from .._secrets import Redactor, public_config
from .._values import home
from . import restricted
from .connection import CANCEL_LIMIT, Connection
from .dialer import Dialer
from .refreshing import RefreshPace
from .retry import Schedule
from .shared import Shared
from .status import ServerStatus

logger = logging.getLogger("trio_mcp_host")
status_logger = logger.getChild("status")

CACHE_READ_TIMEOUT = 1.0  # A slower read of the cache counts as a miss.
REFRESH_TRIES = 3
RECHECK_WAIT = 5.0  # For a cached server's list, after a search has found nothing.
RECHECK_INTERVAL = 60.0
MAX_REFUSED_HOSTS = 32
DRAIN_LIMIT = 60.0  # For the calls in flight on a server whose entry was edited.


class Supervisor:
    """Runs one server, and holds its current `status`.

    A supervisor is *resting* while nothing needs a connection, as with `lazy`, a fresh cached list
    or `idle_stop`. It has *settled* when its status is not `pending`. It is *retired* once the
    server is removed or the host closes, and never connects again. `gone` is set when its task and
    connections have ended.
    """

    def __init__(self, config: ServerConfig, shared: Shared) -> None:
        self.config = config
        self.is_remote = config.is_remote
        self.redact = Redactor(config, shared.settings.env)
        self.call_timeout, self.idle_timeout = shared.settings.call_limits(config)
        error = self.redact(config.error) if config.error else None
        self._bad_config = Failure(kind="bad-config", cause=error) if error else None
        self.status = ServerStatus(
            name=config.name,
            scope=config.scope,
            status="disabled" if config.disabled else "failed" if config.error else "pending",
            error=error,
            failure=self._bad_config,
            can_sign_in=config.can_sign_in and shared.token_dir is not None,
            config=public_config(config, self.redact),
            mask=self.redact,
        )
        self.challenge: str | None = None  # Unmasked, for `login`. The status has it masked.
        self.has_resources = False
        # The protocol revision of the latest list, which may be from the cache.
        self.revision: str | None = None
        self.original = self  # Another supervisor, if this is an instance. See `instances.py`.
        self.instances: set[Supervisor] = set()
        self.subscriptions = 0  # Open subscriptions to resources. Each counts as an open request.
        self.draining: trio.CancelScope | None = None
        # Set by the agent when the server has not listed its skills in time.
        self.slow_to_list_until = -math.inf
        self.restricted = restricted.Restricted(config)
        # The stand-in tool by which rules judge its resources and prompts. `None` hides them.
        self.whole = restricted.whole(config)
        self.has_settled = self.status.status != "pending"  # Whether it ever has.
        self.is_retired = False
        self.prepared = trio.Event()  # The cache has been consulted.
        self.gone = trio.Event()
        self._shared = shared
        self._dialer = Dialer(shared, self.redact, config.is_remote, self._note_refused_host)
        self._cache = shared.cache_for(config)
        # The list before restrictions. It is `None` while no tools are offered.
        self._listing: Listing | None = None
        self._offering = trio.Lock()
        self._has_new_rules = False
        self._tokens_tried: int | None = None  # See `retry_if_signed_in`.
        self._wanted = trio.Event()
        self._changed = trio.lowlevel.ParkingLot()  # Every wait below parks here.
        self._life = trio.CancelScope()  # Around `_live`. Commands cancel it.
        self._attempt: trio.CancelScope | None = None
        self._is_loading = False  # An attempt is waiting for our imports, and has no deadline yet.
        self._has_modules = False  # Whether the modules that the next attempt needs are imported.
        self.has_answered = False  # Whether the current connection has answered a caller's request.
        # Stopping a server that runs in process would free nothing.
        self._idle_stop = None if config.type == "sdk" else shared.options.idle_stop
        self._last_call = 0.0
        self._open_requests = 0
        self._requests_done = trio.lowlevel.ParkingLot()
        self._refreshes_begun = 0
        self._refreshes_done = 0
        self._refresh_pace = RefreshPace()
        self._checked_at = -math.inf  # When the list was last read, or a search asked for that.
        # The trace context of whoever asked for the next attempt.
        self._trace_parent = telemetry.current_context()

    @property
    def session(self) -> Session | None:
        """The session, if a request can be sent on it now."""
        connection = self._dialer.connection
        usable = self.status.status == "connected" and connection and not connection.peer.lost
        return connection.session if connection and usable else None

    @property
    def is_resting(self) -> bool:
        """Whether nothing has asked for a connection since the start or the last idle stop."""
        return not self._wanted.is_set()

    @property
    def has_token(self) -> bool:
        """Whether an OAuth token was stored when the server last connected or read the cache."""
        return self._cache.signed_in

    @property
    def is_busy(self) -> bool:
        """Whether a request is in flight, not counting subscriptions."""
        return self._open_requests > self.subscriptions

    # Commands. Each takes effect in the status at once, and the task then acts on it.

    def want(self) -> None:
        """Ask for a connection, if the server is resting."""
        if self.is_resting:
            self._trace_parent = telemetry.current_context() or self._trace_parent
        self._wanted.set()

    def restart(self) -> None:
        """Close any connection and connect again, with a new set of attempts."""
        # If the original has failed, its instances may be working, so leave them alone.
        if self.status.status not in ("failed", "needs-auth"):
            for instance in self.instances:
                instance.restart()
        self._interrupt("it was told to reconnect")
        self._trace_parent = telemetry.current_context()
        self.want()
        self._update_status(status="pending", failure=None)

    def disable(self, reason: str) -> None:
        """Stop the server until `restart`. Calls in flight fail with `reason`."""
        self.end_instances(reason)
        self._interrupt(reason)
        self._update_status(status="disabled", failure=None)

    def retire(self, reason: str) -> None:
        """Stop the server for good. Calls in flight fail with `reason`."""
        self.is_retired = True
        self.end_instances(reason)
        self._interrupt(reason)
        self._changed.unpark_all()

    def end_instances(self, reason: str) -> None:
        for instance in list(self.instances):
            instance.retire(reason)

    def drain(self) -> None:
        """Detach the connection, so that its requests can finish after the server is removed."""
        for instance in self.instances:
            instance.drain()
        if self.is_busy and self.session and (connection := self._dialer.connection):
            self._dialer.connection = None
            self.draining = trio.move_on_after(DRAIN_LIMIT)
            self._nursery.start_soon(self._close_when_drained, connection, self.draining)

    async def _close_when_drained(self, connection: Connection, limit: trio.CancelScope) -> None:
        with limit:
            while self.is_busy:
                await self._requests_done.park()
        connection.close("its entry was changed", self._shared.grace)

    def restrict(self, config: ServerConfig) -> None:
        """Switch to an entry that differs only in its rules. Call `apply_restrictions` next."""
        self.config, self.restricted = config, restricted.Restricted(config)
        self._has_new_rules = True

    def _interrupt(self, reason: str) -> None:
        """Cancel `_live`, and close the connection with the normal grace periods."""
        self._life.cancel()
        if self._dialer.connection:
            self._dialer.connection.close(reason, self._shared.grace)

    def begin_request(self) -> None:
        self._open_requests += 1

    def end_request(self, *, is_call: bool) -> None:
        """Note that a request has ended. Only a call resets the idle time.

        A listing does not, since a client that polls the lists would keep the server running.
        """
        self._open_requests -= 1
        if self._idle_stop or self.draining:
            self._last_call = trio.current_time() if is_call else self._last_call
            self._requests_done.unpark_all()

    def note_challenge(self, fault: Fault | None) -> None:
        """Keep the `WWW-Authenticate` header of `fault`, or clear it if there is none."""
        self.challenge = fault.challenge if isinstance(fault, AuthNeeded) else None
        self._update_status(challenge=self.challenge and self.redact(self.challenge))

    def _note_refused_host(self, host: str, reason: str) -> None:
        """Record a host that the sandbox refused.

        The server chooses these names, so each is logged only once and their number is capped.
        """
        name, known = self.config.name, self.status.refused_hosts
        if len(known) < MAX_REFUSED_HOSTS and (host := self.redact.any_case(host)) not in known:
            reason = self.redact.any_case(reason)
            self._update_status(refused_hosts={**known, host: reason})
            logger.warning("server %r: its sandbox refused %s: %s", name, host, reason)
            if len(known) + 1 == MAX_REFUSED_HOSTS:
                logger.warning("server %r: no more refused hosts will be shown", name)

    def withdraw_tools(self) -> None:
        """Forget the tool list, which was read with credentials that have now changed."""
        self.end_instances("its credentials changed")
        self._shared.catalogue.remove(self.config.name)
        self._listing = None
        self._update_status(cached=False, withheld=())

    async def keep_tools(self) -> None:
        """Save a stdio server's tool lists in the cache from now on, even without `lazy`."""
        await self.prepared.wait()
        if self.config.command and self._cache.is_possible and not self._cache.is_on:
            self._cache.is_on = True
            if self._listing:
                await self._cache.save(self._listing, self.redact.finds_credentials)

    async def offer_kept_tools(self) -> None:
        """Offer a stdio server's cached tools, if it has not listed its tools yet."""

        def has_no_list_yet() -> bool:
            return self.status.status == "pending" and not (self._listing or self.is_retired)

        if self.config.command and self._cache.is_on and has_no_list_yet():
            with trio.move_on_after(CACHE_READ_TIMEOUT):
                if (hit := await self._cache.load()) and has_no_list_yet():
                    await self._adopt(hit.listing, cached=True)

    async def retry_if_signed_in(self) -> None:
        """Reconnect a `needs-auth` server if another process has stored a new token."""
        if self.status.status == "needs-auth" and self.status.can_sign_in:
            tokens = await self._shared.credentials.fingerprint(self.config)
            if tokens not in (None, self._tokens_tried) and self.status.status == "needs-auth":
                self._tokens_tried = tokens
                self.restart()

    async def forget_cache(self) -> None:
        await self._cache.evict()

    def explain(self, fault: Fault, session: Session | None = None) -> Failure:
        """Turn a fault into a `Failure`, with secrets masked and advice on signing in.

        If `session` is given, the failure includes the end of the server's output.
        """
        output = session.peer.transport.last_output() if session else ()
        failure = fault.report(self.redact, *output)
        if isinstance(fault, AuthNeeded):
            return attrs.evolve(failure, fix=self._shared.sign_in_advice(self.config))
        return failure

    def _update_status(self, **changes: Any) -> None:
        """Replace `status` with a changed copy, and tell the waiting tasks and the watchers."""
        before = self.status
        if "failure" in changes:
            changes["error"] = changes["failure"] and str(changes["failure"])
        if changes.get("status") in ("failed", "needs-auth", "disabled"):
            self._shared.catalogue.remove(self.config.name)
            self._listing, changes["cached"], changes["withheld"] = None, False, ()
        tools = self._shared.catalogue.of(self.config.name)
        self.status = attrs.evolve(self.status, tools=tools, **changes)
        self._changed.unpark_all()
        if tools != before.tools:
            self._shared.tool_changes.publish(self.config.name, self.config.name)
        if self.status.status != before.status:
            self.has_settled |= self.status.status != "pending"
            self._shared.status_changes.publish(self.config.name, self.status)
            self._warn_if_broken()

    def _warn_if_broken(self) -> None:
        """Log a failure. It raises nothing, so a program might otherwise never notice it."""
        if (status := self.status).status in ("failed", "needs-auth"):
            status_logger.warning("server %r: %s: %r", status.name, status.status, status.error)

    # Waits. Most need no deadline, because the attempt or closing that they wait for has one.

    async def wait_settled(self) -> ServerStatus:
        """Ask for a connection, and return the status once it is usable or has failed."""
        self.want()
        await trio.lowlevel.checkpoint()
        while self.status.status in ("pending", "connected"):
            if self.session or self.is_retired:
                break
            self.want()  # It may have been stopped as idle meanwhile.
            await self._changed.park()
        return self.status

    async def wait_connected(self) -> Session | None:
        """Wait without limit for a session. Returns `None` once the server is retired."""
        await trio.lowlevel.checkpoint()
        while not (self.session or self.is_retired):
            await self._changed.park()
        return self.session

    async def wait_closed(self) -> None:
        """Wait until the connection that a command has closed is gone."""
        # A token refresh can outlast this wait. It is never cancelled, as the new token would be
        # lost.
        with trio.move_on_after(self._shared.grace.total + CANCEL_LIMIT):
            if self._dialer.connection:
                await self._dialer.connection.gone.wait()

    async def wait_refreshed(self, *, needed: bool = False) -> None:
        """Wait for the refresh of the tool list that is due now, if any.

        Later announcements do not extend the wait. A noisy server (see `refreshing.py`) is waited
        for only if the list is `needed`.
        """
        if (session := self.session) and (needed or not self._refresh_pace.is_noisy):
            due = self._refreshes_begun + session.tools_changed.is_set()
            while self.session is session and self._refreshes_done < due:
                self._refresh_pace.hurry()
                await self._changed.park()

    @property
    def may_have_unlisted_tools(self) -> bool:
        """Whether the list is a remote server's cached one, and so may be incomplete."""
        return self.is_remote and self.status.cached and self.status.status == "pending"

    def ask_for_new_tools(self) -> None:
        """Connect to read the tool list, at most once in each `RECHECK_INTERVAL`."""
        if trio.current_time() >= self._checked_at + RECHECK_INTERVAL:
            self._checked_at = trio.current_time()
            self.want()

    async def recheck_tools(self) -> None:
        """Ask for new tools, and wait for the list. Concurrent callers share one wait."""
        await self.load_modules()
        self.ask_for_new_tools()
        if not self.is_resting:
            with trio.move_on_at(self._checked_at + RECHECK_WAIT):
                await self.wait_settled()

    async def load_modules(self) -> None:
        """Import what the next connection needs. Call this before starting a deadline for it."""
        if not (self._has_modules or self._bad_config or self.status.status == "disabled"):
            await self._load_modules(await self._shared.credentials.has_token(self.config))

    async def _load_modules(self, has_token: bool) -> None:
        await self._dialer.load_modules(self.config)
        await self._shared.credentials.load_modules(self.config, has_token)
        self._has_modules = True

    async def wait_attempt_begun(self) -> None:
        """If an attempt is waiting for our imports, wait until its deadline has started."""
        while self._is_loading:
            await self._changed.park()

    async def wait_timeout_reported(self) -> None:
        """If the attempt's deadline has just passed, wait until the status shows that."""
        while self._attempt and self._attempt.deadline <= trio.current_time():
            await self._changed.park()

    # The supervisor's own task

    async def run(self, predecessors: Sequence["Supervisor"] = ()) -> None:
        """Run the server until it is retired or this task is cancelled.

        `predecessors` are servers that a reload is stopping. They may hold a port that this server
        needs, so it starts after they have gone.
        """
        telemetry.leave_trace()
        self._warn_if_broken()
        try:
            async with trio.open_nursery() as self._nursery:
                await self._wait_until_gone(predecessors)
                await self._prepare()
                while not self.is_retired:
                    with trio.CancelScope() as self._life:
                        await self._live()
        finally:
            self.retire("the host was stopped")
            self.gone.set()

    async def _wait_until_gone(self, predecessors: Sequence["Supervisor"]) -> None:
        # A draining server can take a minute, so wait for it only if it is the local server that
        # this one replaces.
        name = None if self.is_remote else self.config.name
        is_draining = any(old.draining and old.config.name == name for old in predecessors)
        limit = self._shared.grace.total + CANCEL_LIMIT + (DRAIN_LIMIT if is_draining else 0)
        with trio.move_on_after(limit):
            for old in predecessors:
                if not old.draining or old.config.name == name:
                    await old.gone.wait()

    async def _prepare(self) -> None:
        """Offer the cached tool list, if there is one, and decide whether to connect now."""
        hit = None
        if self.status.status == "pending" and self._cache.is_on:
            self._cache.signed_in = await self._shared.credentials.has_token(self.config)
            with trio.move_on_after(CACHE_READ_TIMEOUT):
                hit = await self._cache.load()
        if hit and not self.is_retired:
            await self._adopt(hit.listing, cached=True)
        if not (self._shared.settings.lazy or (hit and hit.fresh)):
            self.want()
        self.prepared.set()

    async def _live(self) -> None:
        """Connect and reconnect, until a command cancels this."""
        if self.status.status == "disabled":
            await trio.sleep_forever()
        if self._bad_config:
            self._update_status(status="failed", failure=self._bad_config)
            await trio.sleep_forever()
        if self.is_resting:
            await self._wanted.wait()
        schedule = Schedule(self.config.is_remote)
        while True:
            try:
                with self._attempt_span():
                    session = await self._connect()
            except Fault as error:
                fault, step = error, schedule.after_failure(error)
            else:
                since, self.has_answered = trio.current_time(), False
                with session_duration(self.config, session.agreement.version) as measured:
                    fault = await self._stay_connected(session)
                    measured["error.type"] = None if fault.kind == "closed" else fault.kind
                lasted = trio.current_time() - since
                step = schedule.after_drop(fault, lasted=lasted, answered=self.has_answered)
            # If a command closed the connection, stop here and keep the status that it set.
            await trio.lowlevel.checkpoint_if_cancelled()
            connection = self._dialer.connection
            failure = self.explain(fault, connection.session if connection else None)
            if self.status.status == "connected":
                self._update_status(status="pending", failure=failure)
            self.note_challenge(fault)
            self._update_status(status=step.status, failure=failure)
            logger.debug("%r is %s: %r", self.config.name, step.status, self.status.error)
            if connection:
                connection.close("its connection attempt failed")
            await trio.sleep(step.delay)

    def _attempt_span(self) -> contextlib.AbstractContextManager[object]:
        parent, self._trace_parent = self._trace_parent, None
        if not telemetry.is_on():
            return contextlib.nullcontext()
        attributes = server_attributes(self.config)
        return telemetry.Operation(f"connect {self.config.name}", attributes, parent=parent)

    async def _connect(self) -> Session:
        """Make one attempt: spawn or dial, make the handshake and read the whole tool list."""
        await self._dialer.release_previous()
        try:
            self._is_loading = True
            has_token = await self._shared.credentials.has_token(self.config)
            await self._load_modules(has_token)
        finally:
            self._is_loading = False
            self._changed.unpark_all()
        timeout = self.config.startup_timeout or self._shared.settings.mcp_timeout
        step = "the handshake"
        try:
            with trio.move_on_at(trio.current_time() + timeout) as self._attempt:
                auth = await self._shared.credentials.auth_for(self.config, has_token)
                self._cache.signed_in = has_token
                config = attrs.evolve(self.config, auth=auth)
                session = (await self._dialer.dial(self._nursery, config)).session
                step = "listing its tools"
                await session.link.ask_for_logs()
                await self._list_tools(session)
                await trio.lowlevel.checkpoint_if_cancelled()
                self.note_challenge(None)
                self._update_status(status="connected", failure=None)
                return session
        finally:
            self._attempt = None
            self._has_modules = False  # Somebody may store a token before the next attempt.
            self._changed.unpark_all()
        raise Fault(
            f"it timed out after {timeout:g} s (MCP_TIMEOUT) in {step}",
            kind="timeout",
            transient=True,
        )

    async def _list_tools(self, session: Session) -> bool:
        """Read, offer and cache the tool list. Returns whether the list has changed."""
        listing, before = await session.list_tools(), self.status.tools
        self._checked_at = trio.current_time()
        await self._adopt(listing, cached=False)
        changed = self.status.tools is not before
        self._update_status(protocol_version=session.agreement.version)
        if self._cache.is_on and (changed or self.status.status != "connected"):
            # Saved in the background, so that a slow disk does not delay the connection.
            self._nursery.start_soon(self._cache.save, listing, self.redact.finds_credentials)
        return changed

    async def _adopt(self, listing: Listing, *, cached: bool) -> None:
        async with self._offering:
            # If the list is unchanged, keep the old object. The catalogue refers to its entries, so
            # a new one would double the memory.
            if self._listing is None or self._listing != listing:
                self._listing = listing
            await self._offer(self._listing, cached=cached)

    async def apply_restrictions(self) -> None:
        """Offer the last list again, if the rules have changed since it was offered."""
        async with self._offering:
            if self._has_new_rules and self._listing and not self.is_retired:
                await self._offer(self._listing, cached=None)

    async def _offer(self, listing: Listing, *, cached: bool | None) -> None:
        """Restrict `listing` and put it in the catalogue.

        `cached=None` keeps that flag as it is.
        """
        name, always_load, rules = self.config.name, self.config.always_load, self.restricted
        listing = await rules.listing(listing, self._placeholders)
        await self._shared.catalogue.put(name, listing.tools, always_load=always_load)
        self._has_new_rules = rules is not self.restricted
        # The server may have been disabled, or have failed, since the last checkpoint.
        if self.status.status == "disabled" or self._listing is None:
            self._shared.catalogue.remove(name)
        self.has_resources, self.revision = listing.has_resources, listing.revision
        info, instructions = listing.server_info, listing.instructions
        self._update_status(
            cached=self.status.cached if cached is None else cached,
            capabilities=listing.capabilities,
            withheld=rules.withheld if self._listing else (),
            server_info=info and {key: self.redact(value) for key, value in info.items()},
            instructions=instructions and self.redact(instructions),
        )

    def _placeholders(self) -> Placeholders:
        """Return this user's own values, which a lock file stores as placeholders."""
        settings = self._shared.settings
        folders = {"HOME": home(settings.env), "CLAUDE_PROJECT_DIR": str(settings.cwd)}
        return Placeholders(self.redact.known, {**folders, **self.config.personal})

    async def compare_with(self, pin: Pin) -> list[LockChange]:
        """Return how the server's unrestricted list differs from a lock.

        A server that is not connected is reported as unchecked, since a cached list may be out of
        date.
        """
        name = self.config.name
        if self.session and self._listing:
            return await restricted.differences(name, self._listing, pin, self._placeholders())
        return [
            LockChange(server=name, part="server", kind="unchecked", file=pin.file, fix=pin.fix)
        ]

    async def _stay_connected(self, session: Session) -> Fault:
        """Follow the server's changes until the connection is lost, and return the cause."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(session.keep_listening)
            nursery.start_soon(self._follow_tool_list, session)
            if self._idle_stop:
                nursery.start_soon(self._stop_when_idle, self._idle_stop)
            await session.peer.closed.wait()
            nursery.cancel_scope.cancel()
        assert session.peer.lost
        return session.peer.lost

    async def _stop_when_idle(self, limit: float) -> None:
        """Close the connection after `limit` seconds with no call, and keep the tools."""
        self._last_call = trio.current_time()
        while self._open_requests or trio.current_time() < self._last_call + limit:
            await trio.sleep_until(self._last_call + limit)
            if self._open_requests:
                await self._requests_done.park()
        await trio.lowlevel.checkpoint_if_cancelled()  # Do not overwrite a command's status.
        self._interrupt("it was idle")
        self._wanted = trio.Event()
        self._update_status(status="pending", cached=True)

    async def _follow_tool_list(self, session: Session) -> None:
        """Read the tool list again whenever the server announces a change."""
        pace = self._refresh_pace = RefreshPace()
        failures = 0
        while True:
            await session.tools_changed.wait()
            await pace.wait()
            self._refreshes_begun += 1
            try:
                with trio.fail_after(self._shared.settings.mcp_timeout):
                    pace.note(changed=await self._list_tools(session))
                failures = 0
            except (Fault, trio.TooSlowError) as error:
                cause = str(self.explain(error)) if isinstance(error, Fault) else "it timed out"
                logger.info("%r keeps its old tool list, as %r", self.config.name, cause)
                failures += 1
                if failures < REFRESH_TRIES:
                    session.tools_changed.set()
            finally:
                self._refreshes_done += 1
                self._changed.unpark_all()
