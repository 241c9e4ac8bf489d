"""This is the legacy HTTP+SSE transport of revision 2024-11-05.

One GET stays open and carries every reply. Its `endpoint` event gives the URL to which messages are
posted. The connection is lost when that stream ends, or when a POST gets a 404 or a 401 "Session
not found". The refused call is then sent on the next connection.
"""

import httpx2
import trio

from ..._jsonrpc.failures import Broken, ConnectionLost, Fault
from ..._jsonrpc.framing import Event, EventParser, Overflow
from ..._jsonrpc.transport import Receiver, ServerEndpoint
from .bodies import is_unknown_session, quoting, read_body
from .client import origin_of, resolve
from .posts import PostExchange, PostingTransport

_POST = {"content-type": "application/json"}


class SseTransport(PostingTransport):
    """The older HTTP transport: one GET streams the server's messages, and ours are POSTed."""

    def __init__(self, endpoint: ServerEndpoint, peer: Receiver) -> None:
        super().__init__(endpoint, peer)
        self._announced = trio.Event()
        # The first is in use. The others are tried if it gives a 404.
        self._post_urls: list[httpx2.URL] = []
        self._named_origin = ""
        self._replies_to_posts = False

    @property
    def _has_open_stream(self) -> bool:
        return True  # The connection lasts only as long as its stream.

    async def _listen(self) -> None:
        async with self._http.open("GET", {"accept": "text/event-stream"}) as response:

            def take(event: Event | Overflow) -> None:
                if isinstance(event, Event) and event.name == b"endpoint":
                    self._note_endpoint(response.request.url, event.data)
                else:
                    self._take(event)

            body = await read_body(response, EventParser(self._endpoint.max_message_size), take)
        if body is not None:
            nothing = "" if body else " nothing"
            raise quoting(f"it did not open an event stream, but answered{nothing}", body)
        raise Fault("it closed its event stream", kind="disconnected", transient=True)

    def _note_endpoint(self, stream: httpx2.URL, data: bytes) -> None:
        """Work out where to POST, from the data of an `endpoint` event."""
        # A server behind a proxy knows neither its public origin nor the proxy's path prefix. So we
        # always use the stream's origin, which also keeps our credentials from going elsewhere, and
        # keep the stream's path prefixes as fallbacks.
        named = resolve(stream, data.decode(errors="replace").strip().strip('"'))
        folders = stream.raw_path.partition(b"?")[0].rstrip(b"/").split(b"/")[:-1]
        prefixes = [b"/".join(folders[:depth]) for depth in range(len(folders), 1, -1)]
        self._post_urls = [stream.copy_with(raw_path=p + named.raw_path) for p in (b"", *prefixes)]
        self._named_origin = origin_of(named)
        self._announced.set()

    def _take(self, event: Event | Overflow) -> None:
        """Pass an event to the peer, and close the POSTs whose requests are now answered."""
        self._peer.receive(event.data if isinstance(event, Event) else event)
        for request, exchange in self._requests.items():
            if not self._peer.awaits(request):
                exchange.wind_up()

    async def _deliver(self, exchange: PostExchange) -> None:
        if not self._announced.is_set():
            await self._announced.wait()
        await self._wait_for_greeting(exchange)
        for url in self._post_urls:
            try:
                return await self._post(url, exchange)
            except Fault as fault:
                is_gone = exchange.method != "initialize" and is_unknown_session(fault)
                if not (is_gone or fault.status == 404) or fault.may_have_run:
                    raise
                if exchange.method != "initialize":
                    reason = "it lost our session"
                    raise ConnectionLost(
                        reason, kind="session-expired", may_have_run=False, transient=True
                    ) from None
                if len(self._post_urls) == 1:
                    raise self._not_found(fault) from None
                self._post_urls = self._post_urls[1:]
        raise Fault("it keeps changing its endpoint")

    async def _post(self, url: httpx2.URL, exchange: PostExchange) -> None:
        accepted = False
        try:
            async with self._http.open(
                "POST", _POST, exchange.body, url=url, on_send=exchange.note_sent
            ) as response:
                accepted = True
                if exchange.request is None:
                    exchange.wind_up()
                events = EventParser(self._endpoint.max_message_size)
                body = await read_body(response, events, self._take) or b""
        except Broken:
            if accepted and not self._replies_to_posts:
                return
            raise
        # Some servers send the reply in the POST's body. Others send an acknowledgement there that
        # looks like a reply. The handshake shows which kind this server is.
        self._replies_to_posts |= exchange.method == "initialize" and b'"protocolVersion"' in body
        if self._replies_to_posts and exchange.request and body.startswith(b"{"):
            self._peer.receive(body, exchange.request, last=True)

    def _not_found(self, fault: Fault) -> Fault:
        """Explain a 404 from every URL that the handshake was posted to."""
        if self._named_origin == origin_of(self._post_urls[0]):
            return Fault(f"at the endpoint that it named, {fault}", kind="http-error")
        return Fault(
            f"it wants messages at another origin, {self._named_origin}",
            kind="redirect",
            fix="if you trust that, put it in the server's url",
        )
