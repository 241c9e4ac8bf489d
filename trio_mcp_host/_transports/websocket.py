"""A WebSocket with the `mcp` subprotocol, and one message to a frame."""

import contextlib
import ssl
from functools import partial

import httpx2
import trio
import trio_websocket

from .._support.network import default_ssl_context
from .base import Endpoint, Grace, QueueingTransport
from .faults import ConnectionLost, Fault, too_large
from .peer import Peer
from .web import Web

_MESSAGE_TOO_BIG = 1009


class WebSocketTransport(QueueingTransport):
    def __init__(self, endpoint: Endpoint, peer: Peer) -> None:
        super().__init__(endpoint, peer)
        self._web = Web(endpoint)
        self._socket: trio_websocket.WebSocketConnection | None = None

    async def run(self) -> None:
        async with self._web.pool, trio.open_nursery() as nursery:
            try:
                # The upgrade goes the way of any request, for its credentials and redirects.
                async with self._web.open("GET", {}, send=partial(self._upgrade, nursery)):
                    pass
            except ConnectionLost as lost:
                self._peer.close(lost)
            except Fault as fault:
                self._peer.close(ConnectionLost(str(fault), passing=fault.passing))

    async def _upgrade(self, nursery: trio.Nursery, request: httpx2.Request) -> httpx2.Response:
        answer: httpx2.Response = await nursery.start(self._connect, request)
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def _connect(
        self,
        request: httpx2.Request,
        task_status: trio.TaskStatus[httpx2.Response | Exception],
    ) -> None:
        """Own one TCP connection, from the handshake to its end."""
        try:
            stream = await self._dial(request.url)
        except (OSError, trio.BrokenResourceError) as error:
            failure = httpx2.ConnectError(str(error))
            failure.__cause__ = error
            task_status.started(failure)
            return
        try:
            async with trio.open_nursery() as nursery:
                socket = await trio_websocket.wrap_client_stream(
                    nursery,
                    stream,
                    request.url.netloc.decode(),
                    request.url.raw_path.decode(),
                    subprotocols=["mcp"],
                    extra_headers=[pair for pair in request.headers.raw if pair[0] != b"Host"],
                    max_message_size=self._endpoint.max_message_size,
                )
                self._socket = socket
                task_status.started(httpx2.Response(101, request=request))
                nursery.start_soon(self._write, socket)
                await self._read(socket)
        except* trio_websocket.ConnectionRejected as group:
            rejected = group.exceptions[0]
            assert isinstance(rejected, trio_websocket.ConnectionRejected)
            status = rejected.status_code if rejected.status_code >= 300 else 426
            headers = [pair for pair in rejected.headers if not pair[0].startswith(b"content-")]
            task_status.started(
                httpx2.Response(status, headers=headers, content=rejected.body, request=request)
            )
        finally:
            await trio.aclose_forcefully(stream)

    async def _dial(self, url: httpx2.URL) -> trio.SocketStream | trio.SSLStream[trio.SocketStream]:
        context: ssl.SSLContext | None = None
        if url.scheme == "https":
            env = self._endpoint.settings.env
            context = self._endpoint.ssl_context or await default_ssl_context(env)
        stream = await trio.open_tcp_stream(url.host, url.port or (443 if context else 80))
        if context is None:
            return stream
        secure = trio.SSLStream(stream, context, server_hostname=url.host, https_compatible=True)
        try:
            await secure.do_handshake()
        except BaseException:
            await trio.aclose_forcefully(stream)
            raise
        return secure

    async def _write(self, socket: trio_websocket.WebSocketConnection) -> None:
        with contextlib.suppress(trio_websocket.ConnectionClosed):
            while True:
                _, data = await self._next_unsent()
                await socket.send_message(data.decode())

    async def _read(self, socket: trio_websocket.WebSocketConnection) -> None:
        try:
            while True:
                data = await socket.get_message()
                self._peer.receive(data.encode() if isinstance(data, str) else data)
        except trio_websocket.ConnectionClosed as closed:
            code = closed.reason.code if closed.reason else 1006
            reason = f"the WebSocket closed with code {code}"
            if code == _MESSAGE_TOO_BIG:
                reason = too_large(self._endpoint.max_message_size)
            self._peer.close(ConnectionLost(reason, passing=True))

    async def stop(self, grace: Grace) -> None:
        if self._socket and not self._socket.closed:
            with trio.move_on_after(grace.total):
                await self._flush()
                await self._socket.aclose()
