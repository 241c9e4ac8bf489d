"""The gateway's clients, and their requests."""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Callable, Hashable
from typing import NamedTuple

import attrs
import trio

from .._calls.caller import Call
from .._calls.restarts import Restarts
from .._config.settings import LOG_LEVELS
from .._errors import HostError
from .._json import JsonObject
from .._protocol.envelope import MODERN, PREFIX
from .._protocol.repair import as_list, dig
from .account import Account
from .changes import Subscription
from .messages import RequestId, Send, id_of, notification
from .records import SessionRecord

WITHDRAWAL_PATIENCE = 0.05


def revision_in(message: JsonObject) -> object:
    """The revision that a modern message names. A legacy one names none."""
    return dig(message, "params", "_meta", f"{PREFIX}protocolVersion")


class RemoteEndpoint(NamedTuple):
    address: object
    port: object


class Client:
    """The process on stdio, a legacy HTTP session, or the sender of one modern HTTP request."""

    def __init__(self, account: Account, *, passing_on: RemoteEndpoint | None = None) -> None:
        self.account = account
        self.passing_on = passing_on  # For a client that stands for one request.
        self.addressed = ""  # That request's `Host` header.
        self.is_elsewhere = False  # On another machine, whose folders are not this one's.
        self.revision: str | None = None  # As `initialize` agreed.
        self.capabilities: JsonObject = {}
        self.name = ""  # From the `clientInfo` of its `initialize`, masked.
        self.requests: dict[RequestId, Request] = {}
        self.held_calls: set[trio.CancelScope] = set()
        self.subscription = Subscription()
        self.restarts = Restarts()
        self.log_level: str | None = None  # From `logging/setLevel`.
        self.record: SessionRecord | None = None  # Of an HTTP session.
        self.called: set[str] = set()  # The servers whose state a new process would have lost.
        self.is_closed = False
        self.on_close: Callable[[], None] | None = None
        self.stream: trio.CancelScope | None = None  # Of its GET, while that is open.
        self._question_ids = itertools.count(1)
        self._questions: dict[RequestId | None, Callable[[JsonObject], None]] = {}

    @property
    def is_resting(self) -> bool:
        return not self.requests and not self.stream

    def close(self) -> None:
        self.account.changes.close(self.subscription)
        for request in self.requests.values():
            request.scope.cancel()
        for scope in self.held_calls:
            scope.cancel()
        if self.stream:
            self.stream.cancel()
        self.is_closed = True
        if self.on_close:
            self.on_close()

    async def save(self) -> None:
        """Bring the session's record up to date."""
        if self.record:
            await self.record.save(self._describe)

    def _describe(self) -> JsonObject:
        return {
            "name": self.name,
            "revision": self.revision,
            "capabilities": self.capabilities,
            "log_level": self.log_level,
            "called": sorted(self.called),
            "subscriptions": list(self.subscription.resources),
        }

    async def note_call(self, call: Call) -> None:
        """Before a server can have any state of this session's, the record says that it may."""
        if not (self.record and (server := call.server)) or call.is_local:
            return
        if call.tool.server not in as_list(self.record.saved.get("called")):
            if not (server.config.type == "http" and server.revision == MODERN):
                self.called.add(call.tool.server)
                await self.save()

    async def ask(self, send: Send, method: str, params: JsonObject) -> object:
        """Put a question in a request of our own, as the legacy era does."""
        id = next(self._question_ids)
        reply: JsonObject = {}
        replied = trio.Event()

        def take(message: JsonObject) -> None:
            reply.update(message)
            replied.set()

        self._questions[id] = take
        try:
            await send({"jsonrpc": "2.0", "id": id, "method": method, "params": params})
            await replied.wait()
        finally:
            del self._questions[id]
            if not replied.is_set():  # Or a person would go on filling in a form that nobody reads.
                with (
                    trio.move_on_after(WITHDRAWAL_PATIENCE, shield=True),
                    contextlib.suppress(trio.ClosedResourceError, trio.BrokenResourceError),
                ):
                    await send(notification("notifications/cancelled", {"requestId": id}))
        if "result" not in reply:
            raise HostError(f"The client refused: {str(dig(reply, 'error', 'message'))[:1000]}")
        return reply["result"]

    def take_reply(self, message: JsonObject) -> None:
        if take := self._questions.get(id_of(message)):
            take(message)


@attrs.define(eq=False, kw_only=True)
class Request:
    client: Client
    id: RequestId
    method: str
    params: JsonObject
    meta: JsonObject
    revision: str
    capabilities: JsonObject
    is_modern: bool = attrs.field(init=False)
    # Which of the account's clients this is. A passing one has only its `clientInfo`.
    owner: Hashable = attrs.field(init=False)
    scope: trio.CancelScope = attrs.field(factory=trio.CancelScope)
    send: Send = attrs.field(init=False)  # For what belongs to this request, its reply included.

    def __attrs_post_init__(self) -> None:
        self.is_modern, self.owner = self.revision == MODERN, self.client
        if self.client.passing_on:
            info = json.dumps(self.meta.get(f"{PREFIX}clientInfo"), sort_keys=True)
            info += " elsewhere" if self.client.is_elsewhere else ""
            self.owner = hashlib.sha256(info.encode()).digest()

    @property
    def account(self) -> Account:
        return self.client.account

    @property
    def has_apps(self) -> bool:
        return "extensions" in self.capabilities  # It is the only one that is kept.

    @property
    def log_level(self) -> str | None:
        """The least severe level of the logs that a modern request asks for."""
        level = self.meta.get(f"{PREFIX}logLevel") if self.is_modern else None
        return level if level in LOG_LEVELS else None

    @property
    def sender(self) -> JsonObject:
        """Who sent it, for the call log."""
        account, name = self.account, self.client.name
        if self.is_modern:
            name = account.masking.client_name(self.meta.get(f"{PREFIX}clientInfo"))
        sender = {"user": account.name, "client": name}
        return sender | {"group": account.group} if account.group else sender

    @property
    def wants_progress(self) -> bool:
        return id_of(self.meta, "progressToken") is not None

    @property
    def meta_for_server(self) -> JsonObject:
        """Trace context and the like. The protocol's own keys describe one connection only."""
        own = (PREFIX, "progressToken")
        return {key: value for key, value in self.meta.items() if not key.startswith(own)}

    async def report_progress(
        self, progress: float, total: float | None, message: str | None
    ) -> None:
        if self.wants_progress:
            token = self.meta["progressToken"]
            fields = {"progressToken": token, "progress": progress, "total": total}
            params = {k: v for k, v in (fields | {"message": message}).items() if v is not None}
            await self.send(notification("notifications/progress", params))
