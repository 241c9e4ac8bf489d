"""This module lets an HTTP client carry on after a restart of the gateway.

A legacy session is restored from its record (`records.py`) at its first request to the new process.
The servers that it had called have lost their state by then. Each is therefore noted as called
under a handshake that no longer exists, and the usual check for lost state (`_calls/restarts.py`)
tells the client.
"""

import contextlib

import trio

from .._config.settings import LOG_LEVELS
from .._errors import HostError
from .._json import JsonObject
from .._jsonrpc.codes import INTERNAL_ERROR
from .._protocol.envelope import LEGACY, PREFIX
from .._protocol.repair import as_list
from .account import Account
from .changes import LISTS
from .clients import Client, Request
from .messages import ProtocolError
from .questions import answerable
from .records import RecordStore, SessionRecord
from .state import ClientState, States

MAX_ENDED = 256
_EARLIER_HANDSHAKE = "earlier"  # No real handshake has this id.


class KeptSessions:
    """The stored sessions of one account."""

    def __init__(self, account: Account, states: States, records: RecordStore) -> None:
        self._account = account
        self._states = states
        self._records = records
        # The ids that ended most recently. A request that is reading such a file at this moment
        # must not revive the session.
        self._ended: dict[str, None] = {}

    def record_of(self, id: str) -> SessionRecord:
        return self._record(id)

    def _record(self, *key: str) -> SessionRecord:
        account = self._account
        return self._records.record(
            account.key, account.group, *key, is_operator=account.is_operator
        )

    def end(self, id: str, client: Client) -> trio.Event:
        """End a session for good. The returned event is set once its record is deleted too."""
        client.close()
        self._ended[id] = None
        if len(self._ended) > MAX_ENDED:
            del self._ended[next(iter(self._ended))]
        deleted = trio.Event()

        async def delete() -> None:
            try:
                await (client.record or self.record_of(id)).delete()
            finally:
                deleted.set()

        self._account.nursery.start_soon(delete)
        return deleted

    async def find(self, id: str) -> SessionRecord | None:
        """Return the record of a session that an earlier process began and that has not ended."""
        record = self.record_of(id)
        saved = await _load(record)
        is_whole = saved and saved.get("revision") in LEGACY and "capabilities" in saved
        return record if is_whole and id not in self._ended else None

    async def recall(self, request: Request, state: ClientState) -> None:
        """Load which servers a modern HTTP client had called before the gateway restarted.

        Such a client has no session, so its record is found by its `clientInfo`.
        """
        recorded = Client(self._account)
        if f"{PREFIX}clientInfo" in request.meta:
            # The `Host` header is in the key, as other gateways that use this folder may have the
            # same client.
            recorded.record = self._record(request.client.addressed, repr(request.owner))
            saved = await _load(recorded.record) or {}
            recorded.called.update(map(str, as_list(saved.get("called"))))
        if not state.recorded:  # A concurrent request may have loaded the record meanwhile.
            state.recorded = recorded
            state.note_lost(dict.fromkeys(recorded.called, _EARLIER_HANDSHAKE))

    def restore(self, client: Client, record: SessionRecord) -> None:
        """Make `client` continue the recorded session, and tell it to list everything again."""
        saved, account = record.saved, self._account
        client.record, client.revision = record, saved["revision"]
        if isinstance(saved["capabilities"], dict):
            client.capabilities = answerable(saved["capabilities"])
        client.subscription.has_apps = "extensions" in client.capabilities
        client.name = str(saved.get("name", ""))
        client.log_level = saved["log_level"] if saved.get("log_level") in LOG_LEVELS else None
        client.called.update(map(str, as_list(saved.get("called"))))
        client.restarts.used.update(dict.fromkeys(client.called, _EARLIER_HANDSHAKE))
        state = self._states.of_client(client)
        state.note_initialized()
        account.changes.open(client.subscription, LISTS)
        for kind in LISTS:
            state.on_list_changed(kind)

        async def subscribe_again(uris: list[object]) -> None:
            await account.offer.is_ready.wait()
            for uri in uris:
                with contextlib.suppress(HostError, ProtocolError):
                    if not client.is_closed:
                        await account.changes.subscribe(client.subscription, str(uri), state)

        if uris := as_list(saved.get("subscriptions")):
            account.nursery.start_soon(subscribe_again, uris)


async def _load(record: SessionRecord) -> JsonObject | None:
    try:
        return await record.load()
    except trio.TooSlowError:
        problem = "The gateway could not read its sessions in time"
        raise ProtocolError(INTERNAL_ERROR, problem, status=503) from None
