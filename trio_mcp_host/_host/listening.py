"""This module keeps a subscription to a server's changes alive across reconnections.

`_protocol/subscriptions.py` holds a subscription on one connection. `listen` moves it to each new
connection, and collects the notifications in a queue for the subscriber.
"""

import contextlib
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import TypeAlias

import trio

from .._concurrency import hidden_nursery
from .._jsonrpc.failures import Fault
from .._jsonrpc.peer import Delivery
from .._protocol.session import Session
from .._protocol.subscriptions import ServerSubscription
from .requests import request
from .supervisor import Supervisor

Change: TypeAlias = tuple[str, str | None]  # A notification's method, and its URI if it has one.

MAX_UNREAD = 4096


class ChangeQueue(trio.abc.ReceiveChannel[Change]):
    """Unread changes, oldest first. Duplicates are merged.

    When it is full, the oldest change to a resource is dropped. A change to a list never is.
    """

    def __init__(self, limit: int = MAX_UNREAD) -> None:
        self._limit = limit
        self._unread: dict[Change, None] = {}
        self._readers = trio.lowlevel.ParkingLot()
        self._ended = False

    def put(self, method: str, uri: str | None = None) -> None:
        self._unread[method, uri] = None
        if len(self._unread) > self._limit:
            if oldest := next((change for change in self._unread if change[1] is not None), None):
                del self._unread[oldest]
        self._readers.unpark_all()

    def end(self) -> None:
        """Readers get `EndOfChannel` once they have read what is here."""
        self._ended = True
        self._readers.unpark_all()

    async def receive(self) -> Change:
        await trio.lowlevel.checkpoint()
        while not self._unread:
            if self._ended:
                raise trio.EndOfChannel
            await self._readers.park()
        change = next(iter(self._unread))
        del self._unread[change]
        return change

    async def aclose(self) -> None:
        self.end()
        await trio.lowlevel.checkpoint()


@contextlib.asynccontextmanager
async def listen(
    server: Supervisor, uris: Sequence[str], confirm_within: float
) -> AsyncIterator[ChangeQueue]:
    """Subscribe to `uris` and to the lists of resources and prompts, and yield the changes.

    Raises `CallError` if the server refuses, or does not confirm within `confirm_within` seconds.
    While a subscription with URIs is open, the server is not stopped as idle.
    """
    changes = ChangeQueue()
    subscription = ServerSubscription(("resources", "prompts"), uris, changes.put)

    async def follow(session: Session | None) -> None:
        while session:
            await session.subscriptions.hold(subscription)
            session = await server.wait_connected()
        changes.end()

    async def follow_once_started() -> None:
        await follow(await server.wait_connected())

    async def start(session: Session, task_status: trio.TaskStatus[None]) -> None:
        async with hidden_nursery() as following:
            following.start_soon(follow, session)
            with trio.move_on_after(confirm_within):
                await subscription.opened.wait()
            if not subscription.opened.is_set():
                cause = f"it did not confirm within {confirm_within:g} s (MCP_TIMEOUT)"
                raise Fault(cause, kind="timeout")
            task_status.started()

    async with hidden_nursery() as nursery:
        # The lists of a server that is not running cannot change, so do not start it.
        if server.is_resting and server.status.cached and not uris:
            nursery.start_soon(follow_once_started)
        else:
            begin = partial(nursery.start, start)
            await request(server, "Subscribing", begin, Delivery(), is_call=False)
        if uris:
            server.begin_request()
            server.subscriptions += 1
        try:
            yield changes
        finally:
            if uris:
                server.subscriptions -= 1
                server.end_request(is_call=True)
            changes.end()
        nursery.cancel_scope.cancel()
