"""The handshake finds out whether a server is modern or legacy, and agrees a revision with it.

It begins with a `server/discover` request, called the probe. A modern server answers it. A legacy
server answers with an error, ignores it, or exits.

- If the server refuses the probe, even with HTTP 401, `initialize` follows at once.
- If it refuses for now, as with 503, and does not know `initialize`, the probe is tried twice more.
- If it says nothing for 0.75 s, `initialize` follows.
- If it refuses `initialize` as too new, that is sent once more, with an older revision.
- If it exits on either request, the dialer starts it again and sends the other request.

Silence can also mean that a modern server is slow to boot, so the probe stays open after
`initialize` is sent. But a successful `initialize` always wins, because a server that speaks both
eras and accepts `initialize` has switched to the legacy one.
"""

import enum
import math
import os
import re
from collections.abc import Callable

import attrs
import trio

from .._concurrency import hidden_nursery
from .._json import JsonObject
from .._jsonrpc.codes import (
    HEADER_MISMATCH,
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    UNSUPPORTED_VERSION,
)
from .._jsonrpc.failures import AuthNeeded, ConnectionLost, ErrorReply, Fault
from .._jsonrpc.peer import Peer
from . import envelope, repair
from .envelope import LEGACY, MODERN

PROBE_TIMEOUT = 0.75
SLOW_PROBE = 10.0  # The wait for the probe after the server called `initialize` malformed.
PROBES = 3  # The most probes for a server that refuses them for a transient cause.

_MALFORMED = (INVALID_REQUEST, INVALID_PARAMS, HEADER_MISMATCH)
_TOO_NEW = re.compile(r"unrecogni[sz]ed (field|property)", re.IGNORECASE)  # From Java's Jackson.
# The first revision that has each capability.
_FIRST_IN = {"roots": LEGACY[0], "sampling": LEGACY[0], "elicitation": "2025-06-18"}


class Greeting(enum.Enum):
    """Which requests a handshake uses.

    `EITHER` is the probe and then `initialize`, and `LEGACY` is `initialize` alone. `MODERN` is
    like `EITHER`, but waits for the probe's answer without limit.
    """

    EITHER = enum.auto()
    LEGACY = enum.auto()
    MODERN = enum.auto()


@attrs.frozen
class Agreement:
    """The revision that a handshake settled on, and what the server said of itself."""

    version: str
    capabilities: JsonObject
    server_info: dict[str, str] | None
    instructions: str | None
    # Unique across processes. A caller compares it to see if the server has lost its state.
    id: str = attrs.field(factory=lambda: os.urandom(8).hex(), eq=False, init=False, repr=False)

    @classmethod
    def read(cls, version: str, result: JsonObject, info: object) -> "Agreement":
        instructions = result.get("instructions")
        return cls(
            version,
            repair.capabilities(result.get("capabilities")),
            repair.server_info(info),
            instructions if isinstance(instructions, str) else None,
        )

    def offers(self, *path: str) -> bool:
        """Whether the server declared the capability at `path`, such as "tools", "listChanged"."""
        return repair.dig(self.capabilities, *path) not in (None, False)


class HandshakeError(Exception):
    """A handshake failed with `fault`.

    If our greeting may be what made the server exit, `next_greeting` is the one to try on a new
    connection.
    """

    def __init__(self, fault: Fault, next_greeting: Greeting | None) -> None:
        super().__init__(fault.cause)
        self.fault = fault
        self.next_greeting = next_greeting


async def shake_hands(
    peer: Peer, greeting: Greeting, capabilities: Callable[[bool], JsonObject]
) -> Agreement:
    """Make the handshake on `peer`. Raises `HandshakeError`.

    `capabilities(is_modern)` returns the client capabilities to declare in that era.
    """
    attempt = _Handshake(peer, capabilities)
    try:
        return await attempt.run(greeting)
    except Fault as fault:
        raise HandshakeError(fault, attempt.next_greeting(fault)) from None


class _Handshake:
    """The state of one handshake, in which the probe and `initialize` may both be in flight."""

    def __init__(self, peer: Peer, capabilities: Callable[[bool], JsonObject]) -> None:
        self._peer = peer
        self._capabilities = capabilities
        self._discovered: Agreement | None = None
        self._initialized: Agreement | None = None
        self._probe_fault: Fault | None = None
        self._probed = trio.Event()
        self._initializing = trio.CancelScope()

    def next_greeting(self, fault: Fault) -> Greeting | None:
        probe = self._probe_fault
        if not isinstance(fault, ConnectionLost) or isinstance(fault, AuthNeeded):
            return None
        if self._discovered:
            return Greeting.MODERN
        return Greeting.LEGACY if probe is None or probe.may_have_run else None

    async def run(self, greeting: Greeting) -> Agreement:
        """Agree on a revision: by a probe for the modern one, by `initialize`, or by both."""
        if greeting is Greeting.LEGACY:
            await self._initialize()
        else:
            async with hidden_nursery() as nursery:
                nursery.start_soon(self._probe)
                await self._wait_for_probe(
                    PROBE_TIMEOUT if greeting is Greeting.EITHER else math.inf
                )
                # A 401 may be only for the unknown method, so `initialize` is still worth a try.
                # But a 403 means that our token lacks a scope, and the server may count each retry
                # against us.
                fault = self._probe_fault
                wants_scope = isinstance(fault, AuthNeeded) and fault.status == 403
                if fault and (self._peer.lost or wants_scope):
                    raise fault
                if not self._discovered:
                    with self._initializing:
                        await self._initialize_unless_modern(nursery)
                nursery.cancel_scope.cancel()
        agreement = self._initialized or self._discovered
        assert agreement
        return agreement

    async def _wait_for_probe(self, limit: float) -> None:
        with trio.move_on_after(limit):
            await self._probed.wait()

    async def _probe(self) -> None:
        """Send `server/discover`, and record the agreement or the fault that it gives."""
        params = {"_meta": envelope.modern_meta(self._capabilities(True))}
        headers = envelope.modern_headers("server/discover", params, {})
        for _ in range(2):  # A refusal that lists our revision invites a second try.
            try:
                result = await self._peer.request("server/discover", params, headers)
            except Fault as fault:
                self._probe_fault = fault
                if _lists_our_revision(fault):
                    continue
            else:
                self._probe_fault = None
                if MODERN in repair.as_list(result.get("supportedVersions")):
                    info = repair.dig(result, "_meta", f"{envelope.PREFIX}serverInfo")
                    self._discovered = Agreement.read(MODERN, result, info)
                    # A modern server may ignore `initialize`.
                    self._initializing.deadline = trio.current_time() + PROBE_TIMEOUT
            break
        self._probed.set()

    async def _initialize_unless_modern(self, nursery: trio.Nursery) -> None:
        try:
            await self._initialize()
        except Fault as refusal:
            if isinstance(refusal, ConnectionLost):
                raise
            await self._fall_back_on_probe(refusal, nursery)
            if not self._discovered:
                # If both failed, report the probe's auth or transient error.
                probe = self._probe_fault
                turned_away = probe and (probe.transient or isinstance(probe, AuthNeeded))
                raise (probe if probe and turned_away else refusal) from None

    async def _fall_back_on_probe(self, refusal: Fault, nursery: trio.Nursery) -> None:
        """After `initialize` was refused, give the probe time to show a modern server.

        The specification does not say how a modern server refuses `initialize`, so the wait depends
        on how much the refusal looks like that.
        """
        code = refusal.code if isinstance(refusal, ErrorReply) else None
        is_modern = code == METHOD_NOT_FOUND or _lists_our_revision(refusal)
        malformed = code in _MALFORMED or refusal.status == 400
        await self._wait_for_probe(SLOW_PROBE if malformed and not is_modern else PROBE_TIMEOUT)
        if is_modern and not self._probed.is_set():
            nursery.start_soon(self._probe)  # The first may have been lost while it booted.
            await self._probed.wait()
        for _ in range(PROBES - 1):
            fault = None if self._discovered or self._peer.lost else self._probe_fault
            if fault and fault.transient and (is_modern or malformed):
                await trio.sleep(fault.retry_after or PROBE_TIMEOUT)
                await self._probe()

    async def _initialize(self) -> None:
        params = {
            "protocolVersion": LEGACY[-1],
            "capabilities": self._capabilities(False),
            "clientInfo": envelope.CLIENT_INFO,
        }
        try:
            result = await self._peer.request("initialize", params, {})
        except Fault as refusal:
            if not (older := _downgraded_params(params, refusal)):
                raise
            result = await self._peer.request("initialize", older, {})
        # The drafts before the first revision differ in nothing that we use.
        version = max(str(result.get("protocolVersion") or ""), LEGACY[0])
        if version not in LEGACY:
            raise Fault(f"it speaks revision {version} of the protocol, which we do not know")
        self._initialized = Agreement.read(version, result, result.get("serverInfo") or {})
        self._peer.notify("notifications/initialized", None, {"mcp-protocol-version": version})


def _downgraded_params(params: JsonObject, refusal: Fault) -> JsonObject | None:
    """Return older parameters for `initialize`, if the refusal says that ours are too new.

    A server should ignore what it does not know and name its own revision, but some refuse instead.
    """
    listed = repair.dig(refusal.data, "supported") if isinstance(refusal, ErrorReply) else None
    known = [version for version in LEGACY[:-1] if version in f"{listed} {refusal.said}"]
    if isinstance(refusal, ConnectionLost) or not (known or _TOO_NEW.search(refusal.said)):
        return None
    version = max(known, default=LEGACY[-2])
    offered = params["capabilities"]
    kept: JsonObject = {name: {} for name in offered if version >= _FIRST_IN.get(name, MODERN)}
    return params | {"protocolVersion": version, "capabilities": kept}


def is_modern_error(fault: Fault) -> bool:
    """Whether `fault` has one of the error codes that only modern servers use."""
    return isinstance(fault, ErrorReply) and UNSUPPORTED_VERSION <= fault.code <= HEADER_MISMATCH


def _lists_our_revision(fault: Fault) -> bool:
    if not isinstance(fault, ErrorReply) or fault.code != UNSUPPORTED_VERSION:
        return False
    return MODERN in repair.as_list(repair.dig(fault.data, "supported"))
