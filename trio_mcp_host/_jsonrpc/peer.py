"""Our end of a JSON-RPC connection, which matches replies to requests.

`request` numbers a request, hands it to the transport and waits. The transport passes whatever
arrives to `receive`, which either settles the request that it answers or calls the listener. When
the connection closes, every pending request fails.

Only `request` ever waits, and it can always be cancelled, so no server can delay a deadline.
`strays.py` decides what to do with input that is not a proper message.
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
from .transport import DISCOVER, HANDSHAKES, LISTEN, ServerEndpoint, Transport
from .wire import BARE, Quoted, Unreadable, decode, decode_plain

logger = logging.getLogger("trio_mcp_host")

OnProgress: TypeAlias = Annotated[
    Callable[[float, float | None, str | None], Awaitable[object]], Holds.CALLBACK
]

MAX_PROGRESS_BACKLOG = 256  # Progress updates queued for one request. The oldest are dropped.
MAX_ABANDONED = 4096  # Cancelled tool calls that are remembered, in case a reply still comes.


class Listener(Protocol):
    """Receives a server's own requests and notifications, and learns when our requests end.

    None of these methods may block.
    """

    def on_request(
        self, request: object, method: str, params: JsonObject | None, reply_to: int | None
    ) -> None:
        """Handle a request from the server, whose id is `request`.

        If it arrived in the HTTP response to one of our requests, `reply_to` is that request's id.
        """

    def on_notification(self, method: str, params: JsonObject) -> None: ...

    def on_ended(self, request: int, method: str, owner: object, *, abandoned: bool) -> None:
        """Note the end of a request that may have run, before the next message is routed."""

    def on_late_reply(self, request: int, call_result: JsonObject | None) -> None:
        """Handle a reply to a request that has already ended.

        `call_result` is the result if the request was a tool call that we abandoned, or else
        `None`.
        """

    def on_gap(self) -> None:
        """Note that notifications may have been missed."""


class Delivery:
    """Records whether any request that was sent with it may have run on the server.

    A `Fault` carries that fact itself. A cancelled request raises no `Fault`, so its caller looks
    here, for example to word a timeout.
    """

    may_have_run = False


@attrs.define(eq=False, repr=False)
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
    # The server has shown, by progress for example, that it is working on this.
    has_begun: bool = False
    # A line that was skipped as a log line, but may have been this request's reply.
    skipped: str = ""
    # The task that is waiting for the outcome or for progress.
    waiter: trio.lowlevel.Task | None = None

    def wake(self) -> None:
        if task := self.waiter:
            self.waiter = None
            trio.lowlevel.reschedule(task)

    def stop_waiting(self, raise_cancel: object) -> trio.lowlevel.Abort:
        """Let Trio cancel the waiter. This is the `abort_func` of `wait_task_rescheduled`."""
        self.waiter = None
        return trio.lowlevel.Abort.SUCCEEDED


class Peer:
    """One JSON-RPC connection to a server, over any transport."""

    def __init__(
        self,
        endpoint: ServerEndpoint,
        make_transport: Callable[[ServerEndpoint, "Peer"], Transport],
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
        """Send a request. The caller must await the return value at once.

        Awaiting it gives the result or raises a `Fault`. If the wait is cancelled, the server is
        sent a cancellation.

        `idle` is the idle timeout in seconds. `on_progress` runs in the caller's task, and its
        exceptions propagate unchanged. `owner` is passed back to the listener. Requests with the
        same `share` wait as one group in a transport's queue.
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
        """Send the request and wait for its outcome, running `on_progress` meanwhile."""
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
        """Build the message, and hand it to the transport."""
        if request.on_progress:
            request.progress = collections.deque(maxlen=MAX_PROGRESS_BACKLOG)
        if request.idle != math.inf:
            self.idle.watch(request.id, request.idle)
        message: JsonObject = {"jsonrpc": "2.0", "id": request.id, "method": request.method}
        # Progress resets the idle timeout, so it is requested even if there is no callback.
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
        """Clean up after a request, however it ended, and record whether it may have run."""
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
        """Send a request without waiting for its reply.

        The transport treats it as a notification.
        """
        self._last_id += 1
        self.last_abandoned = trio.current_time()
        self._send({"id": self._last_id, "method": method}, params, headers)

    def notify(
        self, method: str, params: Mapping[str, Any] | None, headers: Mapping[str, str]
    ) -> None:
        self._without_id.note_notification(self._last_id)
        self._send({"method": method}, params, headers)

    def answer(self, request: object, outcome: JsonObject | ErrorReply) -> None:
        """Reply to the server's request whose id is `request`."""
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
        """Return the ids of the requests that the server should reply to.

        These are the requests that have been sent, and any handshake even if it is still queued. A
        subscription is left out, because it stays open without a reply.
        """
        return [
            request.id
            for request in self._pending.values()
            if request.method in HANDSHAKES
            or not (request.method == LISTEN or self.transport.holds(request.id))
        ]

    def note_begun(self, request: int) -> None:
        """Record that the server has started work on the request, so the request may have run."""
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
        """Fail every pending request, and all later ones. Only the first cause is kept."""
        if self.lost:
            return
        for number in list(self._pending):
            self._give_up(number, cause)
        # A request may raise `cause` too. Its traceback would then keep that caller's frames, and
        # so a whole conversation, for as long as the connection's fault is remembered.
        self.lost = cause.without_traceback()
        self.closed.set()

    def _give_up(self, number: int, cause: Fault) -> None:
        """Cancel a pending request at the server, and fail it with `cause`."""
        if request := self._pending.get(number):
            fault = cause.for_request(may_have_run=self._abandon(request))
            if request.skipped:
                fault.cause += f", and this was taken for a log line: {request.skipped}"
            self.settle(number, fault)

    def _abandon(self, request: _PendingRequest) -> bool:
        """Withdraw a request, or cancel it if it was sent. Return whether it was sent."""
        if self.transport.withdraw(request.id):
            return False
        if request.skipped:
            name = self._endpoint.config.name
            logger.warning("%r sent no reply, unless in this log line: %r", name, request.skipped)
        if request.method == "tools/call":
            self._abandoned_calls.append(request.id)
        if request.method not in HANDSHAKES:  # The protocol forbids cancelling a handshake.
            if request.method != LISTEN:
                self.last_abandoned = trio.current_time()
                self._listener.on_ended(request.id, request.method, request.owner, abandoned=True)
            self.notify("notifications/cancelled", {"requestId": request.id}, {})
        return True

    # Incoming

    def receive(
        self, data: bytes | Overflow, reply_to: int | None = None, *, last: bool = False
    ) -> bool:
        """Handle one line, event or HTTP body, and return whether it held any JSON-RPC message.

        If the data came in the HTTP response to one request, `reply_to` is that request's id.
        `last` means that no more data will follow in that response, so a reply that looks like a
        log line is accepted.
        """
        if isinstance(data, Overflow):
            self._receive_overflow(data, reply_to)
            return True
        if message := decode_plain(data):
            number: Any = message.get("id")
            result: Any = message.get("result")
            # A fast path, with the same effect as `route`.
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
        if ours and ours.method == method:  # Our own request, echoed by a terminal or a log line.
            if "result" in message:
                self._receive_reply(message, reply_to)
        elif isinstance(identifier, int | float | str):
            self._listener.on_request(identifier, str(method), params, reply_to)
        elif isinstance(method, str):
            self._receive_notification(method, params or {})

    def gap(self) -> None:
        """Tell the listener that notifications may have been missed."""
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
        """Settle the request that a reply is for, or handle a reply that is late or has no id."""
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

    # Input that is not a proper message

    def _is_the_reply(self, quoted: Quoted, line: bytes) -> bool:
        """Return whether to accept a reply that looks like a log line.

        If it is not accepted, an excerpt is kept to explain a later failure of its request.
        """
        request = self._pending.get(_as_number(quoted.reply.get("id")))
        if request and self._log_lines.is_the_reply(quoted, request.method):
            return True
        if request:
            request.skipped = self._log_lines.excerpt(line)
        return False

    def _receive_overflow(self, line: Overflow, reply_to: int | None) -> None:
        """Handle a message that is over the size limit."""
        only_one = len(self._possible_owners()) == 1 and self.last_abandoned == -math.inf
        if self._long_lines.is_due(line, is_addressed=bool(reply_to), has_one_owner=only_one):
            self._refuse(line.ends, reply_to, too_large(int(self._endpoint.max_message_size)))

    def _refuse(self, message: Unreadable, reply_to: int | None, fault: Fault) -> None:
        """Fail the request that an unreadable reply is for, or refuse an unreadable request."""
        if message.could_be_reply:
            self._fail(reply_to or self._issued(message.id), fault)
        elif message.id is not None:  # The server may not finish our request until we answer this.
            self.answer(message.id, ErrorReply("The request could not be read", PARSE_ERROR))

    def _fail(self, owner: int | None, fault: Fault) -> None:
        """Fail the request whose id is `owner`. If that is `None`, fail every possible owner."""
        for number in self._possible_owners() if owner is None else [owner]:
            self.settle(number, fault.for_request(may_have_run=True))

    def _possible_owners(self) -> list[int]:
        """Return the requests that a reply with no id could be for."""
        pending = self._pending.items()
        # If discovery is pending, blame only that: it is sent first, and is the request most likely
        # to be refused. `initialize` may still succeed.
        discoveries = [number for number, request in pending if request.method == DISCOVER]
        return discoveries or self.awaited()

    def _issued(self, value: object) -> int | None:
        """Return the id if we have ever sent a request with it."""
        number = _as_number(value)
        return number if 0 < number <= self._last_id else None


def _as_number(value: object) -> int:
    """Convert an id from a server to an int, or return 0 if it cannot be one of ours.

    Some servers return our integer ids as strings or floats.
    """
    if type(value) is int:
        return value
    if isinstance(value, str) and value.isdecimal() and len(value) < 20:
        return int(value)
    return int(value) if isinstance(value, float) and value.is_integer() else 0


def _outcome(reply: JsonObject) -> JsonObject | Fault:
    """Return a reply's result, or the `Fault` that it stands for."""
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
