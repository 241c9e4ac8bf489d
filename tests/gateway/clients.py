"""A client that a test plays message by message, on a stream in memory."""

import contextlib
import itertools
import json
import math

import trio
import trio.testing

from tests.support.played_server import LEGACY, META, MODERN, PlayedServer
from trio_mcp_host import HostOptions, open_gateway, open_host

ERAS = (LEGACY, MODERN)
ASKABLE = {"elicitation": {}, "sampling": {}}


def envelope(capabilities=None):
    return {f"{META}protocolVersion": MODERN, f"{META}clientCapabilities": capabilities or {}}


class PlayedClient:
    def __init__(self, stream, revision, capabilities):
        self.stream = stream
        self.revision = revision
        self.capabilities = capabilities
        self._ids = itertools.count(1)
        self._replies = {}
        self._writing = trio.Lock()
        self._put, self.unasked = trio.open_memory_channel(math.inf)

    async def read(self):
        rest = b""
        async for chunk in self.stream:
            *lines, rest = (rest + chunk).split(b"\n")
            for message in map(json.loads, lines):
                waiting = None if "method" in message else self._replies.pop(message["id"], None)
                (waiting or self._put).send_nowait(message)

    async def write(self, **message):
        async with self._writing:
            await self.stream.send_all(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    async def begin(self, method, **params):
        """Send a request. Return its id, and where its reply will come."""
        if self.revision == MODERN:
            params["_meta"] = envelope(self.capabilities) | params.get("_meta", {})
        id = next(self._ids)
        self._replies[id], reply = trio.open_memory_channel(1)
        await self.write(id=id, method=method, params=params)
        return id, reply

    async def reply(self, method, **params):
        return await (await self.begin(method, **params))[1].receive()

    async def result(self, method, **params):
        reply = await self.reply(method, **params)
        assert "result" in reply, reply
        return reply["result"]

    async def call(self, name, /, **arguments):
        return await self.result("tools/call", name=name, arguments=arguments)

    async def text(self, name, /, **arguments):
        return (await self.call(name, **arguments))["content"][0]["text"]

    async def tool_names(self):
        return [tool["name"] for tool in (await self.result("tools/list"))["tools"]]

    async def heard(self):
        """What has come unasked, once everything has come to rest."""
        await trio.sleep(4)
        count = self.unasked.statistics().current_buffer_used
        return [self.unasked.receive_nowait() for _ in range(count)]


@contextlib.asynccontextmanager
async def connect(gateway, revision=LEGACY, capabilities=None):
    ours, theirs = trio.testing.memory_stream_pair()
    client = PlayedClient(ours, revision, capabilities or {})
    async with trio.open_nursery() as nursery:
        nursery.start_soon(gateway.serve_stdio, theirs)
        nursery.start_soon(client.read)
        if revision == MODERN:
            client.greeting = await client.result("server/discover")
        else:
            hello = {"protocolVersion": revision, "capabilities": client.capabilities}
            client.greeting = await client.result("initialize", **hello)
        yield client
        nursery.cancel_scope.cancel()


@contextlib.asynccontextmanager
async def serving(servers, host_options=None, **options):
    def entry(server):
        played = isinstance(server, PlayedServer)
        return {"type": "sdk", "name": "s", "instance": server} if played else server

    entries = {name: entry(server) for name, server in servers.items()}
    host_options = HostOptions(mcp_servers=entries, startup_wait=0, **host_options or {})
    async with open_host(host_options) as host, open_gateway(host, **options) as gateway:
        gateway.host = host
        yield gateway
