"""This module defines the gateway's view of a client, and of one request of that client."""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Callable, Hashable
from typing import NamedTuple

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

WITHDRAWAL_TIMEOUT = 0.05


def revision_in(message: JsonObject) -> object:
    """Return the protocol revision that a modern message names, or None for a legacy message."""
    if type(params := message.get("params")) is dict and "_meta" in params:
        return dig(params["_meta"], f"{PREFIX}protocolVersion")
    return None


class ClientAddress(NamedTuple):
    """The client's end of a TCP connection, which tells that connection from others."""

    address: object
    port: object


class Client:
    """The program on stdio, a legacy HTTP session, or the sender of one modern HTTP request.

    Modern HTTP has no sessions, so each such request gets a new `Client`, which has a
    `sessionless_address`. What must last from one such request to the next is in `ClientState`.
    """

    def __init__(
        self, account: Account, *, sessionless_address: ClientAddress | None = None
    ) -> None:
        self.account = account
        # Where the request came from, if this client lasts for only one request.
        self.sessionless_address = sessionless_address
        self.addressed = ""  # The `Host` header of that one request.
        # Whether it is on another machine, where its roots do not apply here.
        self.is_elsewhere = False
        self.revision: str | None = None  # As agreed by `initialize`. None for a modern client.
        self.capabilities: JsonObject = {}
        self.name = ""  # From the `clientInfo` of its `initialize`, masked.
        self.requests: dict[RequestId, Request] = {}
        self.held_calls: set[trio.CancelScope] = set()
        self.subscription = Subscription()
        self.restarts = Restarts()
        self.log_level: str | None = None  # From `logging/setLevel`.
        self.record: SessionRecord | None = None  # Only HTTP clients are kept on disk.
        # The servers whose state a restart of the gateway would lose.
        self.called: set[str] = set()
        self.is_closed = False
        self.on_close: Callable[[], None] | None = None
        self.stream: trio.CancelScope | None = None  # Cancels its open GET stream.
        self._question_ids = itertools.count(1)
        # By id, what takes the reply to each request that we have sent to the client.
        self._questions: dict[RequestId | None, Callable[[JsonObject], None]] = {}

    @property
    def is_resting(self) -> bool:
        """Whether it has no request under way and no stream open."""
        return not self.requests and not self.stream

    def close(self) -> None:
        """Cancel all that is under way for this client. Its record on disk stays."""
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
        """Add the called server to the record on disk, before the call is sent.

        After a crash, the next gateway process then knows that this client has lost state there.
        """
        if not (self.record and (server := call.server)) or call.is_local:
            return
        if call.tool.server not in as_list(self.record.saved.get("called")):
            if not (server.config.type == "http" and server.revision == MODERN):
                self.called.add(call.tool.server)
                await self.save()

    async def ask(self, send: Send, method: str, params: JsonObject) -> object:
        """Send a legacy client a JSON-RPC request, and return its result."""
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
            # Withdraw the question, so that no person goes on filling in a form in vain.
            if not replied.is_set():
                with (
                    trio.move_on_after(WITHDRAWAL_TIMEOUT, shield=True),
                    contextlib.suppress(trio.ClosedResourceError, trio.BrokenResourceError),
                ):
                    await send(notification("notifications/cancelled", {"requestId": id}))
        if "result" not in reply:
            raise HostError(f"The client refused: {str(dig(reply, 'error', 'message'))[:1000]}")
        return reply["result"]

    def take_reply(self, message: JsonObject) -> None:
        """Hand a client's response to the `ask` that waits for it. Other responses are ignored."""
        if take := self._questions.get(id_of(message)):
            take(message)


class Request:
    """A client's request, from when it is accepted until it is answered or cancelled."""

    send: Send  # Sends the reply, and any progress or logs before it.
    log_level: str | None = None  # The least severe level that a modern request asks to hear.
    wants_progress = False
    meta_for_server: JsonObject | None = None  # The part of `_meta` that is passed on.

    def __init__(
        self,
        client: Client,
        id: RequestId,
        method: str,
        params: JsonObject,
        meta: JsonObject,
        revision: str,
        capabilities: JsonObject,
    ) -> None:
        self.client = client
        self.account = client.account
        self.id = id
        self.method = method
        self.params = params
        self.meta = meta
        self.revision = revision
        self.capabilities = capabilities
        self.is_modern = revision == MODERN
        self.scope = trio.CancelScope()
        # Identifies the client within its account: the `Client` itself or, for a modern HTTP
        # request, a hash of its `clientInfo`.
        self.owner: Hashable = client
        if client.sessionless_address:
            info = json.dumps(meta.get(f"{PREFIX}clientInfo"), sort_keys=True)
            info += " elsewhere" if client.is_elsewhere else ""
            self.owner = hashlib.sha256(info.encode()).digest()
        if meta:
            self._read_meta()

    def _read_meta(self) -> None:
        if self.is_modern and (level := self.meta.get(f"{PREFIX}logLevel")) in LOG_LEVELS:
            self.log_level = level
        self.wants_progress = id_of(self.meta, "progressToken") is not None
        # Trace context and the like go on. The protocol's own keys describe one connection only.
        own = (PREFIX, "progressToken")
        passed = {key: value for key, value in self.meta.items() if not key.startswith(own)}
        self.meta_for_server = passed or None

    @property
    def has_apps(self) -> bool:
        return "extensions" in self.capabilities  # `answerable` drops all extensions but MCP Apps.

    @property
    def sender(self) -> JsonObject:
        """The fields of the call log that say who sent this request."""
        account, name = self.account, self.client.name
        if self.is_modern:
            name = account.masking.client_name(self.meta.get(f"{PREFIX}clientInfo"))
        sender = {"user": account.name, "client": name}
        return sender | {"group": account.group} if account.group else sender

    async def report_progress(
        self, progress: float, total: float | None, message: str | None
    ) -> None:
        if self.wants_progress:
            token = self.meta["progressToken"]
            fields = {"progressToken": token, "progress": progress, "total": total}
            params = {k: v for k, v in (fields | {"message": message}).items() if v is not None}
            await self.send(notification("notifications/progress", params))
