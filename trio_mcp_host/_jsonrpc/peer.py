"""Our end of a JSON-RPC connection: it matches replies to requests, and fails those left over.

`request` numbers a request, hands it to the transport and waits. The transport gives whatever
arrives to `receive`, which settles the request that it answers or passes it to the listener.
Nothing but `request` ever waits, so no server can hold up a deadline. What is not a proper
message is judged in `strays.py`.
"""

import collections
import logging
import math
from collections.abc import Awaitable, Callable, Hashable, Mapping
from functools import partial
from typing import Annotated, Any, Protocol, TypeAlias

import attrs
import trio

from .. import _telemetry as telemetry
from .._json import JsonObject
from .._marks import Holds
from .codes import INTERNAL_ERROR, PARSE_ERROR
from .failures import ConnectionLost, ErrorReply, Fault, too_large
from .framing import Overflow
from .idle import IdleWatch
from .strays import LogLines, LongLines, RepliesWithoutId
from .tracing import traced_request
from .transport import DISCOVER, HANDSHAKES, LISTEN, Endpoint, Transport
from .wire import BARE, Quoted, Unreadable, decode, decode_plain

logger = logging.getLogger("trio_mcp_host")

OnProgress: TypeAlias = Annotated[
    Callable[[float, float | None, str | None], Awaitable[object]], Holds.CALLBACK
]

MAX_PROGRESS_BACKLOG = 256
MAX_ABANDONED = 4096


class Listener(Protocol):
    """Takes what a server sends unasked, and how requests end. None of these may block."""

    def on_request(
        self, request: object, method: str, params: JsonObject | None, reply_to: int | None
    ) -> None:
        """`reply_to` is the request of ours on whose response it came, if the wire says so."""

    def on_notification(self, method: str, params: JsonObject) -> None: ...

    def on_ended(self, request: int, method: str, owner: object, *, abandoned: bool) -> None:
        """A request that may have run is over. This comes before the next message is routed."""

    def on_late_reply(self, request: int, call_result: JsonObject | None) -> None:
        """The reply to a request that is over, with its result if it was an abandoned tool call."""

    def on_gap(self) -> None:
        """Notifications may have been missed."""


class Delivery:
    """Records whether any request that was sent with it may have run on the server.

    A `Fault` carries that fact itself. A cancelled request raises no `Fault`, so its caller looks
    here, for example to word a timeout.
    """

    may_have_run = False


@attrs.define(eq=False)
class _PendingRequest:
    """A request that waits for its reply."""

    id: int
    method: str
    headers: Mapping[str, str]
    idle: float
    on_progress: OnProgress | None
    owner: object
    share: Hashable
    delivery: Delivery | None
    progress: collections.deque[tuple[float, float | None, str | None]] | None = None
    outcome: JsonObject | Fault | None = None
    has_begun: bool = False  # The server has shown that it is at work on it, as by progress.
    skipped: str = ""  # A log line that quoted a reply with its id, and may have been the reply.
    waiter: trio.lowlevel.Task | None = None  # The task that waits for its outcome, or progress.

    def wake(self) -> None:
        if task := self.waiter:
            self.waiter = None
            trio.lowlevel.reschedule(task)

    def stop_waiting(self, raise_cancel: object) -> trio.lowlevel.Abort:
        self.waiter = None
        return trio.lowlevel.Abort.SUCCEEDED


class Peer:
    def __init__(
        self,
        endpoint: Endpoint,
        make_transport: Callable[[Endpoint, "Peer"], Transport],
        listener: Listener,
    ) -> None:
        self.lost: ConnectionLost | None = None
        self.closed = trio.Event()
        self.idle = IdleWatch(self._give_up)
        self.last_abandoned = -math.inf
        self._endpoint = endpoint
        self._listener = listener
        self._last_id = 0
        self._pending: dict[int, _PendingRequest] = {}
        self._abandoned_calls = collections.deque[int](maxlen=MAX_ABANDONED)
        self._log_lines = LogLines(endpoint)
        self._long_lines = LongLines()
        self._without_id = RepliesWithoutId()
        self.transport = make_transport(endpoint, self)

    # Outgoing

    def request(
        self,
        method: str,
        params: Mapping[str, Any] | None,
        headers: Mapping[str, str],
        *,
        idle: float = math.inf,
        on_progress: OnProgress | None = None,
        owner: object = None,
        share: Hashable = None,
        delivery: Delivery | None = None,
    ) -> Awaitable[JsonObject]:
        """Send a request. Await this at once: it gives the result, or raises a `Fault`.

        If the wait is cancelled, the server is told so.

        `on_progress` runs in this task, and what it raises comes out as it is. `owner` is kept
        for the listener. Requests with the same `share` have one place in any queue.
        """
        self._last_id += 1
        request = _PendingRequest(
            self._last_id, method, headers, idle, on_progress, owner, share, delivery
        )
        # A subscription gets no span, as it lasts as long as the connection.
        if telemetry.is_on() and method != LISTEN and not self.lost:
            send, version = partial(self._exchange, request), headers.get("mcp-protocol-version")
            return traced_request(self._endpoint, request.id, method, params, version, send)
        return self._exchange(request, params)

    async def _exchange(
        self, request: _PendingRequest, params: Mapping[str, Any] | None
    ) -> JsonObject:
        await trio.lowlevel.checkpoint_if_cancelled()
        if self.lost:
            await trio.lowlevel.cancel_shielded_checkpoint()
            raise self.lost.for_request(may_have_run=False)
        self._pending[request.id] = request
        try:
            self._begin(request, params)
            while request.outcome is None or request.progress:
                if request.on_progress and request.progress:
                    await request.on_progress(*request.progress.popleft())
                else:
                    request.waiter = trio.lowlevel.current_task()
                    await trio.lowlevel.wait_task_rescheduled(request.stop_waiting)
        finally:
            self._end(request)
        if isinstance(request.outcome, Fault):
            raise request.outcome
        return request.outcome

    def _begin(self, request: _PendingRequest, params: Mapping[str, Any] | None) -> None:
        if request.on_progress:
            request.progress = collections.deque(maxlen=MAX_PROGRESS_BACKLOG)
        if request.idle != math.inf:
            self.idle.watch(request.id, request.idle)
        message: JsonObject = {"jsonrpc": "2.0", "id": request.id, "method": request.method}
        if request.on_progress or request.idle != math.inf:
            meta = {"progressToken": request.id}
            if params and "_meta" in params:
                meta = params["_meta"] | meta
            message["params"] = {**(params or {}), "_meta": meta}
        elif params is not None:
            message["params"] = params
        try:
            self.transport.send(message, request.headers, request.id)
        except (ValueError, TypeError, RecursionError) as error:
            cause = f"the request is not JSON: {error}"
            self.settle(request.id, Fault(cause, kind="bad-request", may_have_run=False))

    def _end(self, request: _PendingRequest) -> None:
        self.idle.forget(request.id)
        if self._pending.pop(request.id, None):  # It was cancelled, or `on_progress` raised.
            may_have_run = self._abandon(request)
        else:
            may_have_run = not isinstance(request.outcome, Fault) or request.outcome.may_have_run
        if may_have_run and request.delivery:
            request.delivery.may_have_run = True

    def send_request(
        self, method: str, params: Mapping[str, Any] | None, headers: Mapping[str, str]
    ) -> None:
        """Send a request whose reply nobody waits for. It travels as a notification does."""
        self._last_id += 1
        self.last_abandoned = trio.current_time()
        self._send({"id": self._last_id, "method": method}, params, headers)

    def notify(
        self, method: str, params: Mapping[str, Any] | None, headers: Mapping[str, str]
    ) -> None:
        self._without_id.note_notification(self._last_id)
        self._send({"method": method}, params, headers)

    def answer(self, request: object, outcome: JsonObject | ErrorReply) -> None:
        if isinstance(outcome, ErrorReply):
            data = {} if outcome.data is None else {"data": outcome.data}
            body = {"error": {"code": outcome.code, "message": outcome.cause, **data}}
        else:
            body = {"result": outcome}
        self._send({"id": request, **body}, None, {})

    def _send(
        self, members: JsonObject, params: Mapping[str, Any] | None, headers: Mapping[str, str]
    ) -> None:
        """Send a message whose reply, if it has one, nobody waits for."""
        if self.lost is None:
            message = {"jsonrpc": "2.0", **members}
            if params is not None:
                message["params"] = params
            self.transport.send(message, headers, None)

    # How a request ends

    def awaits(self, request: int) -> bool:
        return request in self._pending

    def owner_of(self, request: object) -> object:
        pending = self._pending.get(_as_number(request))
        return pending.owner if pending else None

    def share_of(self, request: int) -> Hashable:
        return self._pending[request].share

    def awaited(self) -> list[int]:
        """The requests that the server owes a reply: those that have left, and any handshake.

        A subscription is owed none: it just stays open.
        """
        return [
            request.id
            for request in self._pending.values()
            if request.method in HANDSHAKES
            or not (request.method == LISTEN or self.transport.holds(request.id))
        ]

    def note_begun(self, request: int) -> None:
        """The server has shown that it is at work on the request."""
        self._pending[request].has_begun = True

    def settle(self, request: int, outcome: JsonObject | Fault) -> None:
        """End a request with this outcome, unless it has ended already."""
        if pending := self._pending.pop(request, None):
            if pending.has_begun and isinstance(outcome, Fault):
                outcome = outcome.for_request(may_have_run=True)
                outcome.had_begun = True
            pending.outcome = outcome
            pending.wake()
            if not isinstance(outcome, Fault) or outcome.may_have_run:
                self._listener.on_ended(request, pending.method, pending.owner, abandoned=False)

    def close(self, cause: ConnectionLost) -> None:
        """Fail every request in flight, and all later ones. The first cause stands."""
        if self.lost:
            return
        for number in list(self._pending):
            self._give_up(number, cause)
        self.lost = cause
        self.closed.set()

    def _give_up(self, number: int, cause: Fault) -> None:
        if request := self._pending.get(number):
            fault = cause.for_request(may_have_run=self._abandon(request))
            if request.skipped:
                fault.cause += f", and this was taken for a log line: {request.skipped}"
            self.settle(number, fault)

    def _abandon(self, request: _PendingRequest) -> bool:
        """Tell the server that we wait no longer. Return whether the request had left."""
        if self.transport.withdraw(request.id):
            return False
        if request.skipped:
            name = self._endpoint.config.name
            logger.warning("%r sent no reply, unless in this log line: %r", name, request.skipped)
        if request.method == "tools/call":
            self._abandoned_calls.append(request.id)
        if request.method not in HANDSHAKES:  # The protocol forbids cancelling those.
            if request.method != LISTEN:
                self.last_abandoned = trio.current_time()
                self._listener.on_ended(request.id, request.method, request.owner, abandoned=True)
            self.notify("notifications/cancelled", {"requestId": request.id}, {})
        return True

    # Incoming

    def receive(
        self, data: bytes | Overflow, reply_to: int | None = None, *, last: bool = False
    ) -> bool:
        """Route one line, event or body, and return whether it held anything of the protocol.

        `reply_to` is the one request that it can answer, where the wire says so, and `last` says
        that no other answer can follow.
        """
        if isinstance(data, Overflow):
            self._receive_overflow(data, reply_to)
            return True
        if message := decode_plain(data):
            number: Any = message.get("id")
            result: Any = message.get("result")
            is_result = type(result) is dict and len(message) == 3 and type(number) is int
            if is_result and number in self._pending:  # A short cut, to where `route` would lead.
                self._without_id.note_reply(number)
                self.settle(number, result)
            else:
                self.route(message, reply_to)
            return True
        understood = False
        found = decode(data)
        for item in found:
            if isinstance(item, dict):
                self.route(item, reply_to)
            elif isinstance(item, Unreadable):
                self._refuse(item, reply_to, Fault(f"it sent a message that {item.problem}"))
            elif (last and item is found[-1]) or self._is_the_reply(item, data):
                self.route(item.reply, reply_to)
            else:
                continue
            understood = True
        if not understood:
            self._log_lines.note_skipped(data)
        return understood

    def route(self, message: JsonObject, reply_to: int | None = None) -> None:
        """Handle one decoded message: a reply, a request or a notification."""
        method = message.get("method")
        # Some servers write every member of every kind of message, with null for those unused.
        if not method or message.get("result") is not None or message.get("error"):
            self._receive_reply(message, reply_to)
            return
        identifier, params = message.get("id"), message.get("params")
        params = params if isinstance(params, dict) else None
        ours = self._pending.get(_as_number(identifier))
        if ours and ours.method == method:  # An echo: a terminal's, or a log line that quotes us.
            if "result" in message:
                self._receive_reply(message, reply_to)
        elif isinstance(identifier, int | float | str):
            self._listener.on_request(identifier, str(method), params, reply_to)
        elif isinstance(method, str):
            self._receive_notification(method, params or {})

    def gap(self) -> None:
        self._listener.on_gap()

    def _receive_notification(self, method: str, params: JsonObject) -> None:
        if method == "notifications/progress":
            number = _as_number(params.get("progressToken"))
            if number in self._pending:
                self._receive_progress(number, params)
                return
        elif method == "notifications/cancelled":
            number = _as_number(params.get("requestId"))
            if number in self._pending and self._pending[number].method == LISTEN:
                self.settle(number, Fault("it ended the subscription", kind="disconnected"))
        self._listener.on_notification(method, params)

    def _receive_progress(self, number: int, params: JsonObject) -> None:
        self.idle.heard_from(number)
        self.note_begun(number)
        request = self._pending[number]
        done, total, text = params.get("progress"), params.get("total"), params.get("message")
        if request.progress is not None and isinstance(done, int | float):
            total = total if isinstance(total, int | float) else None
            request.progress.append((done, total, text if isinstance(text, str) else None))
            request.wake()

    def _receive_reply(self, message: JsonObject, reply_to: int | None) -> None:
        number = self._issued(message.get("id"))
        if reply_to and number not in self._pending:
            number = reply_to
        outcome = _outcome(message)
        if number is not None:
            self._without_id.note_reply(number)
            if number in self._pending:
                self.settle(number, outcome)
            elif isinstance(outcome, dict) and number in self._abandoned_calls:
                self._listener.on_late_reply(number, outcome)
            else:
                self._listener.on_late_reply(number, None)
        elif fault := self._without_id.fault_in(outcome, len(self._possible_owners())):
            self._fail(None, fault)

    # What is not a proper message

    def _is_the_reply(self, quoted: Quoted, line: bytes) -> bool:
        request = self._pending.get(_as_number(quoted.reply.get("id")))
        if request and self._log_lines.is_the_reply(quoted, request.method):
            return True
        if request:
            request.skipped = self._log_lines.excerpt(line)
        return False

    def _receive_overflow(self, line: Overflow, reply_to: int | None) -> None:
        only_one = len(self._possible_owners()) == 1 and self.last_abandoned == -math.inf
        if self._long_lines.is_due(line, is_addressed=bool(reply_to), has_one_owner=only_one):
            self._refuse(line.ends, reply_to, too_large(int(self._endpoint.max_message_size)))

    def _refuse(self, message: Unreadable, reply_to: int | None, fault: Fault) -> None:
        """Fail the request that an unreadable reply is for, or refuse an unreadable request."""
        if message.could_be_reply:
            self._fail(reply_to or self._issued(message.id), fault)
        elif message.id is not None:  # One of our requests may be waiting for this answer.
            self.answer(message.id, ErrorReply("The request could not be read", PARSE_ERROR))

    def _fail(self, owner: int | None, fault: Fault) -> None:
        """Fail the request `owner`, or if that is unknown, each that the bad reply may be for."""
        for number in self._possible_owners() if owner is None else [owner]:
            self.settle(number, fault.for_request(may_have_run=True))

    def _possible_owners(self) -> list[int]:
        """Return the requests that a reply with no id could be for."""
        pending = self._pending.items()
        # Discovery is sent first and is the likeliest to be refused. `initialize` may yet succeed.
        discoveries = [number for number, request in pending if request.method == DISCOVER]
        return discoveries or self.awaited()

    def _issued(self, value: object) -> int | None:
        """Return the id if we have ever sent a request with it."""
        number = _as_number(value)
        return number if 0 < number <= self._last_id else None


def _as_number(value: object) -> int:
    """Read one of our ids, which may come back as a string or a float. 0 means none of ours."""
    if type(value) is int:
        return value
    if isinstance(value, str) and value.isdecimal() and len(value) < 20:
        return int(value)
    return int(value) if isinstance(value, float) and value.is_integer() else 0


def _outcome(reply: JsonObject) -> JsonObject | Fault:
    error, result = reply.get("error"), reply.get("result")
    # Beside a result, some servers write an error whose members are all empty.
    if error and not (result and isinstance(error, dict) and not any(error.values())):
        details = error if isinstance(error, dict) else {"message": error}
        code = details.get("code")
        text = str(details.get("message") or "an error with no message")
        return ErrorReply(text, code if type(code) is int else INTERNAL_ERROR, details.get("data"))
    if "result" not in reply:
        return Fault("its reply has neither a result nor an error")
    if isinstance(result, dict):
        return result
    return {} if result in (None, []) else {BARE: result}  # PHP writes an empty object as [].
