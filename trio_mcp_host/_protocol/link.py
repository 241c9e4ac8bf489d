"""Sends requests as the handshake agreed, and repeats the handshake if the server forgets it.

A server forgets the agreement when it restarts, is rolled back, or changes the headers that a tool
needs. In each case we make a new handshake on the same connection, which is called a renewal. It
runs in a task that the connection owns, so that cancelling a caller cannot leave it half done.

After a renewal, a tool call is sent again only if it is known not to have run. An error alone never
proves that, because a tool can raise any error, with any code and text, after doing its work. A
second sign is needed: an HTTP status, the same refusal of a request that runs no tool, or a change
in the revision or the headers that the server objected to.
"""

import contextlib
import re
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

import trio

from .._config.options import HostOptions
from .._config.settings import LOG_LEVELS
from .._json import JsonObject
from .._jsonrpc.codes import HEADER_MISMATCH, INTERNAL_ERROR, METHOD_NOT_FOUND, UNSUPPORTED_VERSION
from .._jsonrpc.failures import ConnectionLost, ErrorReply, Fault, SessionExpired
from .._jsonrpc.peer import Peer
from .._jsonrpc.transport import ServerEndpoint
from . import envelope, handshake, repair
from .callbacks import answerers_for
from .envelope import MODERN
from .handshake import Agreement, Greeting, HandshakeError
from .origin import Answerer, Origin, SoleClient
from .paging import read_pages
from .repair import dig
from .roots import RootsUptake

# Legacy servers have no standard error code for "not initialized", so the text is matched. The
# second phrase is all that the Python SDK says to a request that comes before `initialize`.
_NOT_INITIALIZED = re.compile(r"initiali[sz]|^Invalid request parameters$", re.IGNORECASE)
_NO_SESSION = re.compile(r"\bsession", re.IGNORECASE)
_SAFE_TO_REPEAT = frozenset(
    "completion/complete prompts/get prompts/list resources/list resources/read resources/subscribe"
    " resources/templates/list skills/get skills/list subscriptions/listen tasks/get tasks/result"
    " tasks/update tools/list".split()
)


class Link:
    """Holds one connection's handshake, and adds the agreed metadata and headers to requests.

    A "modern" server speaks revision 2026-07-28, and a "legacy" server speaks an earlier one.
    `sole_client` returns the gateway client that has this server to itself, if there is one.
    """

    def __init__(
        self,
        endpoint: ServerEndpoint,
        peer: Peer,
        options: HostOptions,
        on_renewed: Callable[[], None],
        sole_client: Callable[[], SoleClient | None],
    ) -> None:
        self.endpoint = endpoint
        self.peer = peer
        self.options = options
        self.agreement = Agreement("", {}, None, None)
        self.is_modern = False
        self.sole_client = sole_client
        self.has_clients_roots = False  # Whether the handshake offered the sole client's roots.
        self.roots_uptake = RootsUptake()
        self.nursery: trio.Nursery | None = None  # The connection's nursery, while it is open.
        self._on_renewed = on_renewed
        self._answerers = answerers_for(options.on_elicitation, options.on_sampling)
        # By tool, the arguments to copy into HTTP headers.
        self._mirrors: dict[str, envelope.Mirrors] = {}
        self._renewed = trio.Event()  # Unset while a renewal is under way.
        self._renewed.set()
        self._probe_refusal = ""  # The error text with which the server last refused our probe.

    # The handshake

    async def greet(self, greeting: Greeting) -> None:
        """Make the handshake. Raises `HandshakeError`."""
        self.agreement = await handshake.shake_hands(self.peer, greeting, self._capabilities)
        self.is_modern = self.agreement.version == MODERN
        if self.has_clients_roots and not self.is_modern:
            self.roots_uptake.expect()

    def announce_roots(self) -> None:
        """Tell a legacy server that the sole client's roots have changed."""
        if self.has_clients_roots and not self.is_modern:
            self.peer.notify("notifications/roots/list_changed", *self._wrap("", None))
            self.roots_uptake.expect()

    def answerer(self, kind: str, origin: Origin | None = None) -> Answerer | None:
        """Return who answers a kind of question: the caller, the sole client, or else the host."""
        if origin and (own := origin.answerers.get(kind)):
            return own
        client = self.sole_client()
        return (client.answerer(kind) if client else None) or self._answerers.get(kind)

    def _capabilities(self, is_modern: bool, origin: Origin | None = None) -> JsonObject:
        """Return the client capabilities to declare, which are only those that we can serve."""
        offered: JsonObject = {}
        for kind in ("sampling", "elicitation"):
            if (answerer := self.answerer(kind, origin)) and answerer.capability is not None:
                offered[kind] = answerer.capability
        has_roots = self.answerer("roots", origin) is not None
        if not is_modern:
            self.has_clients_roots = has_roots
        if has_roots or self.options.roots is not None:
            offered["roots"] = {"listChanged": True}
        extensions: JsonObject = {envelope.TASKS_EXTENSION: {}} if is_modern else {}
        caller = origin or self.sole_client()
        declared = {**(self.options.extensions or {}), **((caller and caller.extensions) or {})}
        extensions |= {name: dict(value) for name, value in declared.items() if value is not None}
        if any(pin.accepted and not pin.accepted.has_views for pin in self.endpoint.config.pins):
            # The lock accepted this server without views. If we declared MCP Apps, its tools could
            # gain views and then be withheld as changed.
            extensions.pop(envelope.APPS_EXTENSION, None)
        if extensions:
            offered["extensions"] = extensions
        return offered

    async def ask_for_logs(self) -> None:
        """Set a legacy server's log level. A modern server gets it in each request's `_meta`."""
        if (level := self._log_level()) and self.agreement.offers("logging") and not self.is_modern:
            with contextlib.suppress(Fault), trio.move_on_after(1):
                await self._send_once("logging/setLevel", {"level": level})

    def _log_level(self) -> str | None:
        """The least severe level that the host or the sole client wants."""
        hosts = self.endpoint.settings.log_level if self.options.on_log else None
        if not ((client := self.sole_client()) and client.log_level):
            return hosts
        return min(client.log_level, hosts or client.log_level, key=LOG_LEVELS.index)

    async def read_tools(
        self, send: Callable[..., Awaitable[JsonObject]]
    ) -> tuple[list[JsonObject], float]:
        """List the tools, and return them with the seconds for which the list is valid.

        This also records which arguments each tool wants copied into HTTP headers.
        """
        offers = self.agreement.offers
        found: dict[str, JsonObject] = {}
        mirrors: dict[str, envelope.Mirrors] = {}

        def read(entry: object) -> None:
            tool = repair.tool(entry)
            if tool["name"] not in found:
                if self.is_modern and self.endpoint.config.type == "http":
                    mirrors[tool["name"]] = envelope.find_mirrors(tool["inputSchema"])
                found[tool["name"]] = tool

        ttl = 0.0
        # A server that declares no capability at all may still have tools.
        if offers("tools") or not (offers("resources") or offers("prompts")):
            try:
                fetch = partial(send, "tools/list")
                _, ttl = await read_pages(self.endpoint, fetch, "tools", read)
            except ErrorReply as reply:
                if offers("tools") and reply.code != METHOD_NOT_FOUND:
                    raise
        self._mirrors = mirrors
        return list(found.values()), ttl

    # Metadata and headers

    def send_and_forget(self, method: str, params: JsonObject) -> None:
        self.peer.send_request(method, *self._wrap(method, params))

    def _send_once(
        self, method: str, params: JsonObject | None, owner: object = None
    ) -> Awaitable[JsonObject]:
        """Send a request under the current agreement, with no recovery."""
        if not isinstance(owner, Origin):
            return self.peer.request(method, *self._wrap(method, params), owner=owner)
        if owner.before_call and method == "tools/call":
            owner.before_call(self.agreement)
        params, headers = self._wrap(method, params, owner)
        return self.peer.request(
            method,
            params,
            headers,
            idle=owner.idle,
            on_progress=owner.on_progress,
            owner=owner,
            share=owner.share,
            delivery=owner.delivery,
        )

    def _wrap(
        self, method: str, params: JsonObject | None, origin: Origin | None = None
    ) -> tuple[JsonObject | None, Mapping[str, str]]:
        """Return a request's params and headers, with what the agreed revision requires added."""
        if not self.is_modern:
            return params or None, {"mcp-protocol-version": self.agreement.version}
        params = params or {}
        meta = envelope.modern_meta(self._capabilities(True, origin))
        if "_meta" in params:
            meta = params["_meta"] | meta
        if level := self._log_level():
            meta.setdefault(f"{envelope.PREFIX}logLevel", level)
        is_http = self.endpoint.config.type == "http"
        headers = envelope.modern_headers(method, params, self._mirrors) if is_http else {}
        return params | {"_meta": meta}, headers

    # Recovery

    async def send(
        self, method: str, params: JsonObject | None, owner: object = None
    ) -> JsonObject:
        """Send a request and return its result.

        If the server has forgotten the agreement, renew it, and then send the request once more if
        that is safe.

        `owner` is the caller's `Origin`, or another object to which the server's messages about
        this request should be routed.
        """
        if not self._renewed.is_set():
            await self._renewed.wait()
        agreement, mirrors = self.agreement, self._mirrors
        try:
            return await self._send_once(method, params, owner)
        except Fault as fault:
            is_mismatch = _is_mismatch(fault, agreement)
            if not (is_mismatch or await self._has_lost_session(fault, agreement)):
                raise
            refusal = fault
        if self._is_current(agreement) and (nursery := self.nursery):
            self._renewed = trio.Event()
            renegotiate = self.is_modern or _code(refusal) == UNSUPPORTED_VERSION
            greeting = Greeting.EITHER if renegotiate else Greeting.LEGACY
            # All callers share the session, so renew it in the connection's context, where this
            # caller's credentials are not visible.
            nursery.parent_task.context.copy().run(nursery.start_soon, self._renew, greeting)
        is_safe = method in _SAFE_TO_REPEAT
        if not is_safe and refusal.may_have_run and not (is_mismatch and _is_in_doubt(refusal)):
            raise refusal
        await self._renewed.wait()
        if is_mismatch and not is_safe:
            # If the renewal changed nothing, the error may have been the tool's own.
            tool = str(dig(params, "name"))
            has_same_headers = self._mirrors.get(tool, {}) == mirrors.get(tool, {})
            if has_same_headers and self.agreement.version == agreement.version:
                raise refusal
        return await self._send_once(method, params, owner)

    def _is_current(self, agreement: Agreement) -> bool:
        """Return whether `agreement` is current, and no renewal has begun."""
        return self.agreement is agreement and self._renewed.is_set()

    async def _has_lost_session(self, fault: Fault, agreement: Agreement) -> bool:
        """Return whether `fault` means that the server has forgotten our session.

        This may send a probe, and it corrects `fault.may_have_run` by what the probe shows.
        """
        if isinstance(fault, SessionExpired):
            return True
        if agreement.version == MODERN or not _suggests_lost_session(fault):
            return False
        was_refused = _is_internal_404(fault) and not (fault.may_have_run or fault.had_begun)
        # Until the probe confirms it, this may be the tool's error.
        fault.may_have_run |= was_refused
        # A tool can report such an error about a session of its own, and a needless renewal would
        # lose the server's state. So probe with a request that runs no tool, and see if that is
        # refused too.
        if self._is_current(agreement):
            second = None
            try:
                with trio.move_on_after(self.endpoint.settings.mcp_timeout):
                    await self._send_once("tools/list", None)
            except Fault as refusal:
                second = refusal
            if second and (isinstance(second, SessionExpired) or _suggests_lost_session(second)):
                self._probe_refusal = second.said
            elif self._is_current(agreement):
                return False
        # A session can end while a tool runs, so a lost session does not prove that the call never
        # ran. A server that was not initialized, or refused both requests alike with a 404, ran
        # nothing.
        is_uninitialized = _NOT_INITIALIZED.search(fault.said) and _is_in_doubt(fault)
        if (is_uninitialized or was_refused) and fault.said == self._probe_refusal:
            fault.may_have_run = False
        return True

    async def _renew(self, greeting: Greeting) -> None:
        """Make a new handshake, or close the connection if that fails."""
        try:
            with trio.fail_after(self.endpoint.settings.mcp_timeout):
                await self.greet(greeting)
                await self.ask_for_logs()
                if greeting is Greeting.EITHER:
                    # The waiting call needs its tool's new headers.
                    with contextlib.suppress(Fault):
                        await self.read_tools(self._send_once)
        except (HandshakeError, trio.TooSlowError) as error:
            why = error if isinstance(error, HandshakeError) else "it timed out (MCP_TIMEOUT)"
            cause = f"it lost our session, and a new one could not be had: {why}"
            self.peer.close(ConnectionLost(cause, kind="session-expired", transient=True))
        else:
            self._on_renewed()
        finally:
            self._renewed.set()


def _code(fault: Fault) -> int | None:
    return fault.code if isinstance(fault, ErrorReply) else None


def _is_mismatch(fault: Fault, agreement: Agreement) -> bool:
    """Whether the server objects to our revision or our headers."""
    if _code(fault) not in (UNSUPPORTED_VERSION, HEADER_MISMATCH):
        return False
    # Before 2026-07-28 a server could use these codes for anything, and a needless renewal loses
    # its state. So a legacy server must give a further sign.
    lists_revisions = isinstance(fault, ErrorReply) and dig(fault.data, "supported")
    return bool(agreement.version == MODERN or fault.status == 400 or lists_revisions)


def _is_in_doubt(fault: Fault) -> bool:
    """Return whether there is neither an HTTP status nor progress to show if the request ran."""
    return not (fault.had_begun or fault.status)


def _is_internal_404(fault: Fault) -> bool:
    """Return whether this is a 404 with an internal error.

    Some servers send that for an unknown session, and others for a tool that found nothing.
    """
    return fault.status == 404 and _code(fault) == INTERNAL_ERROR


def _suggests_lost_session(fault: Fault) -> bool:
    """Return whether the error suggests, without proving, that the server lost our session."""
    if _is_internal_404(fault):
        return True
    # These statuses may mention a session, but mean one user's expired login or a rate limit.
    if isinstance(fault, ConnectionLost) or fault.status in (401, 403, 429):
        return False
    return bool(_NOT_INITIALIZED.search(fault.said) or _NO_SESSION.search(fault.said))
