"""An application's subscription to one server, which outlasts that server's connections."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import trio

from .._concurrency import hidden_nursery, preload
from .._host.calls import request
from .._host.supervisor import Supervisor
from .._jsonrpc.failures import Fault
from .._protocol.session import Session
from .._protocol.subscriptions import Subscription

if TYPE_CHECKING:
    import mcp_types

MAX_UNREAD = 4096


class _Changes(trio.abc.ReceiveChannel["mcp_types.ServerNotification"]):
    """Saying twice that a thing has changed says no more, so each waits here at most once."""

    def __init__(self) -> None:
        self._unread: dict[tuple[str, str | None], None] = {}
        self._readers = trio.lowlevel.ParkingLot()
        self._ended = False

    def put(self, method: str, uri: str | None) -> None:
        self._unread[method, uri] = None
        if len(self._unread) > MAX_UNREAD:
            del self._unread[next(iter(self._unread))]
        self._readers.unpark()

    def end(self) -> None:
        self._ended = True
        self._readers.unpark_all()

    async def receive(self) -> mcp_types.ServerNotification:
        await preload("mcp_types")
        import mcp_types

        while not self._unread:
            if self._ended:
                raise trio.EndOfChannel
            await self._readers.park()
        method, uri = change = next(iter(self._unread))
        del self._unread[change]
        if uri is not None:
            params = mcp_types.ResourceUpdatedNotificationParams(uri=uri)
            return mcp_types.ResourceUpdatedNotification(params=params)
        if method == "notifications/prompts/list_changed":
            return mcp_types.PromptListChangedNotification()
        return mcp_types.ResourceListChangedNotification()

    async def aclose(self) -> None:
        self.end()
        await trio.lowlevel.checkpoint()


@contextlib.asynccontextmanager
async def listen(
    server: Supervisor, uris: Sequence[str], patience: float
) -> AsyncIterator[trio.abc.ReceiveChannel[mcp_types.ServerNotification]]:
    changes = _Changes()
    subscription = Subscription(("resources", "prompts"), uris, changes.put)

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
            with trio.move_on_after(patience):
                await subscription.opened.wait()
            if not subscription.opened.is_set():
                cause = f"it did not confirm within {patience:g} s (MCP_TIMEOUT)"
                raise Fault(cause, kind="timeout")
            task_status.started()

    async with hidden_nursery() as nursery:
        if server.is_resting and server.status.cached and not uris:  # Its lists cannot change.
            nursery.start_soon(follow_once_started)
        else:
            begin = partial(nursery.start, start)
            await request(server, "Subscribing", begin, is_call=False)
        if uris:
            server.begin_request()
        try:
            yield changes
        finally:
            if uris:
                server.end_request(is_call=True)
            changes.end()
        nursery.cancel_scope.cancel()
