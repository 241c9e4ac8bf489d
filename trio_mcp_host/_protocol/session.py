"""The Model Context Protocol over one connection.

A request passes through three layers, and raises `Fault` if it fails:

    `Session.request`  answers the server's questions, and repeats the request with the answers
    `Link.send`        adds metadata and headers, and recovers if the server has lost our session
    `Peer.request`     sends the JSON-RPC message, and waits for its reply

`methods.py` has a function for each kind of request.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, Protocol

import attrs
import trio

from .._concurrency import call_safely
from .._config.options import HostOptions
from .._json import JsonObject
from .._jsonrpc.codes import URL_REQUIRED
from .._jsonrpc.failures import ErrorReply, Fault
from .._jsonrpc.peer import Peer
from .._jsonrpc.transport import ServerEndpoint, Transport
from . import envelope, repair
from .handshake import Agreement
from .input_required import Rounds
from .link import Link
from .origin import Origin, SoleClient
from .questions import ServerQuestions
from .subscriptions import ServerSubscription, ServerSubscriptions

# Notifications that are forwarded to a gateway client that has this server to itself.
_FOR_THE_SOLE_CLIENT = (
    "notifications/message",
    "notifications/prompts/list_changed",
    "notifications/resources/list_changed",
)


class FollowedTask(Protocol):
    """A tool call that the server runs as a task. `tasks.py` follows it."""

    id: str
    origin: Origin

    def on_notification(self, method: str, params: JsonObject) -> None: ...
    def cancel(self) -> None: ...


@attrs.frozen(kw_only=True)
class Listing:
    """A server's tools and its description of itself, as they are stored in the cache."""

    tools: list[JsonObject]
    server_info: dict[str, str] | None
    instructions: str | None
    has_resources: bool
    ttl: float
    capabilities: JsonObject = attrs.field(factory=dict)
    revision: str | None = None


class Session:
    """One MCP connection. It sends callers' requests, and routes what the server sends back."""

    def __init__(
        self,
        endpoint: ServerEndpoint,
        make_transport: Callable[[ServerEndpoint, Peer], Transport],
        options: HostOptions,
        sole_client: Callable[[], SoleClient | None],
    ) -> None:
        self.peer = Peer(endpoint, make_transport, self)
        self.link = Link(endpoint, self.peer, options, self._on_renewed, sole_client)
        self.questions = ServerQuestions(self.link)
        self.subscriptions = ServerSubscriptions(self.link)
        self.tools_changed = trio.Event()  # Set when the tools should be listed again.
        self.tasks: set[FollowedTask] = set()
        self.task_only_tools: set[str] = set()
        self._endpoint = endpoint
        self._options = options
        self._tools_expire = math.inf

    @property
    def agreement(self) -> Agreement:
        return self.link.agreement

    async def run(self) -> None:
        """Serve the connection until it closes."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.peer.idle.run)
            self.questions.start_forgetting(nursery)
            self.link.nursery = nursery
            try:
                await self.peer.closed.wait()
            finally:
                self.link.nursery = None
                self.subscriptions.reopen()  # This wakes them, so they see the close and end.
            nursery.cancel_scope.cancel()

    def _on_renewed(self) -> None:
        self.tools_changed.set()
        self.subscriptions.reopen()

    # The `Listener` methods, which the peer calls

    def on_request(
        self, request: object, method: str, params: JsonObject | None, reply_to: int | None
    ) -> None:
        if self.link.is_modern:
            return  # A modern server must not send requests, and a client must not answer them.
        if method == "ping":
            self.peer.answer(request, {})
        else:
            # A task has no open request between polls, so find its caller by the task's id.
            related = repair.dig(params, "_meta", f"{envelope.PREFIX}related-task", "taskId")
            polling = [task.origin for task in self.tasks if task.id == related]
            self.questions.start(request, method, params or {}, reply_to, polling)

    def on_ended(self, request: int, method: str, owner: object, *, abandoned: bool) -> None:
        if not self.link.is_modern and isinstance(owner, Origin):
            self.questions.note_ended(request, method, owner, abandoned=abandoned)

    def on_notification(self, method: str, params: JsonObject) -> None:
        if method in _FOR_THE_SOLE_CLIENT and (client := self.link.sole_client()):
            client.on_notification(self._endpoint.config.name, method, self._masked(params))
        if method == "notifications/message":
            if self._options.on_log:
                level, data = str(params.get("level")), self._masked(params.get("data"))
                call_safely("on_log", self._options.on_log, self._endpoint.config.name, level, data)
        elif method == "notifications/cancelled":
            self.questions.withdraw(params.get("requestId"))
        elif method in ("notifications/progress", "notifications/tasks/status"):
            for task in self.tasks:
                task.on_notification(method, params)
        else:
            if method == "notifications/tools/list_changed":
                self.tools_changed.set()
            self.subscriptions.route(method, params)

    def on_late_reply(self, request: int, call_result: JsonObject | None) -> None:
        self.questions.note_late_reply(request)
        if result := call_result:  # The call may have become a task after we cancelled it.
            task = result if result.get("resultType") == "task" else result.get("task")
            if isinstance(task_id := repair.dig(task, "taskId"), str):
                self.link.send_and_forget("tasks/cancel", {"taskId": task_id})

    def on_gap(self) -> None:
        self.tools_changed.set()
        self.subscriptions.report_everything()

    def _masked(self, data: object, depth: int = 0) -> Any:
        """Return a copy of JSON data from the server, with secrets redacted."""
        if isinstance(data, dict) and depth < 16:
            redact = self._endpoint.redact
            return {redact(key): self._masked(value, depth + 1) for key, value in data.items()}
        if isinstance(data, list) and depth < 16:
            return [self._masked(value, depth + 1) for value in data]
        return self._endpoint.redact(str(data)) if isinstance(data, str | list | dict) else data

    async def keep_listening(self) -> None:
        """Subscribe to changes in the tool list, if the server offers that."""
        if self.agreement.offers("tools", "listChanged"):
            changes = ServerSubscription(["tools"], [], lambda *_: self.tools_changed.set())
            with contextlib.suppress(Fault):
                await self.subscriptions.hold(changes, patient=True)

    # Requests

    async def request(self, method: str, params: JsonObject | None, origin: Origin) -> JsonObject:
        """Send a caller's request, answer any rounds of questions, and return the final result.

        The result is not validated. `params` must be plain JSON, and must not be changed
        afterwards.
        """
        if self.link.roots_uptake.is_pending:
            await self.link.roots_uptake.wait()
        first = params or {}
        if origin.meta or "_meta" in first:
            first = first | {"_meta": _joined_meta(first.get("_meta"), origin.meta)}
        sent = first
        rounds = None
        answered = False
        try:
            while True:
                try:
                    result = await self.link.send(method, sent, origin)
                except Fault as fault:
                    if not (isinstance(fault, ErrorReply) and fault.code == URL_REQUIRED):
                        # If there was an earlier round, the request ran then, whatever this fault
                        # says.
                        raise fault.for_request(may_have_run=True) if rounds else fault from None
                    rounds = rounds or Rounds(self.questions, origin)
                    await rounds.visit(fault)
                    continue
                if result.get("resultType") != "input_required":
                    answered = True
                    return result
                rounds = rounds or Rounds(self.questions, origin)
                sent = first | await rounds.answer(result)
        finally:
            self.questions.origin_left(origin, answered=answered)

    async def list_tools(self) -> Listing:
        """Fetch the server's tools, and note when the list expires."""
        self.tools_changed = trio.Event()
        entries, ttl = await self.link.read_tools(self.link.send)
        self.task_only_tools = {
            tool["name"]
            for tool in entries
            if repair.dig(tool, "execution", "taskSupport") == "required"
        }
        # A legacy server gives no `ttlMs`, so its list does not expire.
        self._tools_expire = trio.current_time() + ttl if ttl or self.link.is_modern else math.inf
        return Listing(
            tools=entries,
            server_info=self.agreement.server_info,
            instructions=self.agreement.instructions,
            has_resources=self.agreement.offers("resources"),
            ttl=ttl,
            capabilities=self._masked(self.agreement.capabilities),
            revision=self.agreement.version,
        )

    def expire_tools(self) -> None:
        """Set `tools_changed` if the list's `ttlMs` has passed."""
        if trio.current_time() >= self._tools_expire:
            self._tools_expire = math.inf
            self.tools_changed.set()


def _joined_meta(in_params: Any, of_origin: Any) -> JsonObject:
    try:
        return {**(in_params or {}), **(of_origin or {})}
    except TypeError:
        cause = "the request's _meta must be an object"
        raise Fault(cause, kind="bad-request", may_have_run=False) from None
