"""A server that has forgotten what we agreed is told again, on the same connection.

It may have restarted, been rolled back, or changed a tool's headers. Whichever it is, and however
it says so, the cure is the same: a new handshake, and all that follows one. That runs in a task of
the connection's, so that no caller's cancellation can leave it half done.

A tool can raise any error, with any code and any words, after it has done its work. So an error
alone never shows that a call did not run. It takes a second sign: an HTTP status, a refusal of a
request that runs no tool, or a change in the very thing that the server objected to.
"""

import contextlib
import re
from typing import TYPE_CHECKING

import trio

from .._json import JsonObject
from .._jsonrpc.codes import HEADER_MISMATCH, UNSUPPORTED_VERSION
from .._jsonrpc.failures import ConnectionLost, ErrorReply, Fault, SessionExpired
from .envelope import MODERN
from .handshake import Agreement, Greeting, Handshake
from .repair import dig

if TYPE_CHECKING:
    from .session import Session

# Legacy servers have no agreed code for this. The second phrase is all that the Python SDK says to
# a request that comes before `initialize`.
_NOT_INITIALIZED = re.compile(r"initiali[sz]|^Invalid request parameters$", re.IGNORECASE)
_NO_SESSION = re.compile(r"\bsession", re.IGNORECASE)
_SAFE_TO_REPEAT = frozenset(
    "completion/complete prompts/get prompts/list resources/list resources/read resources/subscribe"
    " resources/templates/list skills/get skills/list subscriptions/listen tasks/get tasks/result"
    " tasks/update tools/list".split()
)


class Recovery:
    def __init__(self, session: "Session", patience: float) -> None:
        self._session = session
        self._patience = patience
        self._renewed = trio.Event()
        self._renewed.set()
        self._turned_away_with = ""

    async def send(
        self, method: str, params: JsonObject | None, owner: object = None
    ) -> JsonObject:
        """One request and its reply. After a renewal it is sent once more, if that is safe."""
        session = self._session
        if not self._renewed.is_set():
            await self._renewed.wait()
        agreement, mirrors = session.agreement, session.mirrors
        try:
            return await session.send_once(method, params, owner)
        except Fault as fault:
            is_mismatch = _is_mismatch(fault, agreement)
            if not (is_mismatch or await self._has_forgotten(fault, agreement)):
                raise
            refusal = fault
        if self._still_holds(agreement) and (nursery := session.nursery):
            self._renewed = trio.Event()
            renegotiate = session.is_modern or _code(refusal) == UNSUPPORTED_VERSION
            greeting = Greeting.EITHER if renegotiate else Greeting.LEGACY
            # The session is everyone's, so it must not be made with this caller's credentials.
            nursery.parent_task.context.copy().run(nursery.start_soon, self._renew, greeting)
        is_safe = method in _SAFE_TO_REPEAT
        if not is_safe and refusal.may_have_run and not (is_mismatch and _is_in_doubt(refusal)):
            raise refusal
        await self._renewed.wait()
        if is_mismatch and not is_safe:
            tool = str(dig(params, "name"))
            has_same_headers = session.mirrors.get(tool, {}) == mirrors.get(tool, {})
            if has_same_headers and session.agreement.version == agreement.version:
                raise refusal
        return await session.send_once(method, params, owner)

    def _still_holds(self, agreement: Agreement) -> bool:
        """Whether no other request has begun a renewal since this was agreed."""
        return self._session.agreement is agreement and self._renewed.is_set()

    async def _has_forgotten(self, fault: Fault, agreement: Agreement) -> bool:
        """Whether `fault` shows that. If so, its `may_have_run` is put right."""
        if isinstance(fault, SessionExpired):
            return True
        if agreement.version == MODERN or not _sounds_forgetful(fault):
            return False
        # A tool can say the same of a session of its own, and renewing would cost it its state.
        # So see whether a request that runs no tool is turned away too.
        if self._still_holds(agreement):
            second = None
            try:
                with trio.move_on_after(self._patience):
                    await self._session.send_once("tools/list", None)
            except Fault as refusal:
                second = refusal
            if second and (isinstance(second, SessionExpired) or _sounds_forgetful(second)):
                self._turned_away_with = second.said
            elif self._still_holds(agreement):
                return False
        # A session can end while its tool runs. A server that was never initialized ran nothing.
        is_uninitialized = _NOT_INITIALIZED.search(fault.said) and _is_in_doubt(fault)
        if is_uninitialized and fault.said == self._turned_away_with:
            fault.may_have_run = False
        return True

    async def _renew(self, greeting: Greeting) -> None:
        session = self._session
        try:
            with trio.fail_after(self._patience):
                await Handshake(session).run(greeting)
                await session.ask_for_logs()
                if greeting is Greeting.EITHER:
                    with contextlib.suppress(Fault):  # The call that waits needs its headers.
                        await session.read_tools(session.send_once)
        except (Fault, trio.TooSlowError) as error:
            why = error if isinstance(error, Fault) else "it timed out (MCP_TIMEOUT)"
            cause = f"it lost our session, and a new one could not be had: {why}"
            session.peer.close(ConnectionLost(cause, kind="session-expired", transient=True))
        else:
            session.tools_changed.set()
            session.subscriptions.reopen()
        finally:
            self._renewed.set()


def _code(fault: Fault) -> int | None:
    return fault.code if isinstance(fault, ErrorReply) else None


def _is_mismatch(fault: Fault, agreement: Agreement) -> bool:
    """Whether the server objects to our revision or our headers."""
    if _code(fault) not in (UNSUPPORTED_VERSION, HEADER_MISMATCH):
        return False
    # Before 2026-07-28 these codes were free for any use, and renewing costs a server its state.
    lists_revisions = isinstance(fault, ErrorReply) and dig(fault.data, "supported")
    return bool(agreement.version == MODERN or fault.status == 400 or lists_revisions)


def _is_in_doubt(fault: Fault) -> bool:
    """Whether nothing on the wire shows if the request ran, as an HTTP status or progress would."""
    return not (fault.had_begun or fault.status)


def _sounds_forgetful(fault: Fault) -> bool:
    # One user's expired login, or a limit on sessions, says nothing about ours.
    if isinstance(fault, ConnectionLost) or fault.status in (401, 403, 429):
        return False
    return bool(_NOT_INITIALIZED.search(fault.said) or _NO_SESSION.search(fault.said))
