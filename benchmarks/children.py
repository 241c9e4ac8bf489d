"""Measures what a child host costs, under parents of 50 and of 5,000 tools.

The time is the CPU time to open a child, look up a tool in it, and close it. The memory is what
Python has allocated for each child, with many open at once. A child's own server runs in this
process, so the figures include the server's side of the handshake.
"""

import contextlib
import gc
import statistics
import time
import tracemalloc

import trio

from trio_mcp_host import HostOptions, create_sdk_mcp_server, open_host, tool

CHILDREN = 200
ROUNDS = 5
TARGETS = "1 ms and 50 kB"


async def nothing(arguments):
    return ""


def server(tools):
    schema = {"type": "object", "properties": {"text": {"type": "string"}}}
    made = [tool(f"tool_{n}", f"Does thing number {n}.", schema)(nothing) for n in range(tools)]
    return create_sdk_mcp_server("server", tools=made)


@contextlib.asynccontextmanager
async def child_of(parent, options):
    async with open_host(options, parent=parent) as child:
        assert "mcp__s0__tool_0" in child.tools
        yield


async def milliseconds(parent, options):
    began = time.process_time()
    for _ in range(CHILDREN):
        async with child_of(parent, options):
            pass
    return (time.process_time() - began) / CHILDREN * 1000


async def kilobytes(parent, options):
    async def hold(task_status):
        async with child_of(parent, options):
            task_status.started()
            await trio.sleep_forever()

    async with trio.open_nursery() as nursery:
        tracemalloc.start()
        for _ in range(CHILDREN):
            await nursery.start(hold)
        gc.collect()
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        nursery.cancel_scope.cancel()
    return size / CHILDREN / 1000


async def main():
    unused = {"url": "http://127.0.0.1:9/mcp", "headers": {"Authorization": "Bearer dummy-token"}}
    children = {
        "no server": HostOptions(),
        "one remote server, not yet used (`lazy`)": HostOptions(
            mcp_servers={"mine": unused}, lazy=True, discovery_cache=False
        ),
        "one connected server of 5 tools": HostOptions(mcp_servers={"mine": server(5)}),
    }
    print(f"The aim is {TARGETS}.\n\n| parent's tools | the child has | time | memory |")
    print("| --- | --- | --- | --- |")
    for each in (5, 500):
        servers = {f"s{n}": server(each) for n in range(10)}
        async with open_host(HostOptions(mcp_servers=servers, setting_sources=[])) as parent:
            for label, options in children.items():
                took = statistics.median(
                    [await milliseconds(parent, options) for _ in range(ROUNDS)]
                )
                size = await kilobytes(parent, options)
                print(f"| {len(parent.tools):,} | {label} | {took:.2f} ms | {size:.0f} kB |")


trio.run(main)
