"""The 2024 HTTP transport: replies come down one event stream, which names where to POST."""

import httpx2
import trio

from .base import Endpoint, Grace, QueueingTransport
from .faults import AuthNeeded, ConnectionLost, Fault
from .framing import Event, Events, Overflow
from .peer import Peer
from .web import ERROR_BODY_KEPT, Web, is_event_stream, quote_body, read_events, read_start

# Messages leave in order. Some servers accept a POST only once they have done its work, and then
# the next must not wait for that.
HEAD_START = 0.05
MAX_OPEN_POSTS = 256


class SseTransport(QueueingTransport):
    def __init__(self, endpoint: Endpoint, peer: Peer) -> None:
        super().__init__(endpoint, peer)
        self._web = Web(endpoint)
        self._post_url: httpx2.URL | None = None
        self._announced = trio.Event()
        self._posts: dict[int, trio.CancelScope] = {}
        self._room = trio.Semaphore(MAX_OPEN_POSTS)

    async def run(self) -> None:
        async with self._web.pool, trio.open_nursery() as nursery:
            nursery.start_soon(self._write, nursery)
            try:
                await self._read()
            except ConnectionLost as lost:
                self._peer.close(lost)
            except Fault as fault:
                self._peer.close(ConnectionLost(str(fault), passing=fault.passing))

    async def _read(self) -> None:
        async with self._web.open("GET", {"accept": "text/event-stream"}) as response:
            if not is_event_stream(response):
                body = quote_body(await read_start(response, ERROR_BODY_KEPT))
                raise Fault(f"it did not open an event stream, but answered{body or ' nothing'}")
            base = response.request.url

            def take(event: Event | Overflow) -> None:
                if isinstance(event, Event) and event.name == b"endpoint":
                    location = event.data.decode(errors="replace").strip()
                    self._post_url = self._web.within_origin(base, location, "sends us")
                    self._announced.set()
                else:
                    self._peer.receive(event.data if isinstance(event, Event) else event)

            await read_events(response, Events(self._endpoint.max_message_size), take)
        raise Fault("it closed its event stream", passing=True)

    async def _write(self, nursery: trio.Nursery) -> None:
        await self._announced.wait()
        while True:
            await self._room.acquire()
            request, body = await self._next_unsent()
            accepted = trio.Event()
            nursery.start_soon(self._post, request, body, accepted)
            with trio.move_on_after(HEAD_START if request else self._endpoint.settings.mcp_timeout):
                await accepted.wait()

    async def _post(self, request: int | None, body: bytes, accepted: trio.Event) -> None:
        headers = {"content-type": "application/json"}
        try:
            with trio.CancelScope() as scope:
                if request:
                    self._posts[request] = scope
                else:
                    scope.relative_deadline = self._endpoint.settings.mcp_timeout
                async with self._web.open("POST", headers, body, url=self._post_url) as response:
                    await read_start(response, ERROR_BODY_KEPT)
        except Fault as fault:
            if fault.status == 404:
                fault = ConnectionLost("it lost our session", may_have_run=False, passing=True)
            if request:
                self._peer.settle(request, fault)
            step_up = isinstance(fault, AuthNeeded) and fault.status == 403
            if isinstance(fault, ConnectionLost) and not step_up:
                self._peer.close(fault)
        finally:
            self._posts.pop(request or 0, None)
            self._room.release()
            accepted.set()

    def withdraw(self, request: int) -> bool:
        if scope := self._posts.get(request):
            scope.cancel()
        return super().withdraw(request)

    async def stop(self, grace: Grace) -> None:
        if self._announced.is_set():
            with trio.move_on_after(grace.total):
                await self._flush()
