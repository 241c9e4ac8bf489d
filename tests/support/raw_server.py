"""A server of the `mcp` package whose every message a test writes itself."""

import math

import mcp.server
import pydantic
import trio
from mcp.shared.message import SessionMessage

AsWritten = pydantic.RootModel[dict]  # The classes of `mcp` would refuse a malformed reply.


def raw_entry(serve):
    """`serve(incoming, send)` runs for each connection. Messages are dictionaries."""

    class Raw(mcp.server.Server):
        async def run(self, reads, writes, options):
            to_server, incoming = trio.open_memory_channel(0)
            to_host, outgoing = trio.open_memory_channel(math.inf)

            async def read():
                with to_server:
                    async for item in reads:
                        await to_server.send(item.message.model_dump(exclude_unset=True))

            async def write():
                async for message in outgoing:
                    await writes.send(SessionMessage(AsWritten(message)))
                nursery.cancel_scope.cancel()

            async with trio.open_nursery() as nursery:
                nursery.start_soon(read)
                nursery.start_soon(write)
                with to_host:
                    await serve(incoming, to_host.send_nowait)

    return {"type": "sdk", "name": "s", "instance": Raw("s")}
