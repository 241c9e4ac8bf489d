"""One client's CPU for a tool call: `calls.py CLIENT (URL | COMMAND...)`.

Each line of input, `IN_FLIGHT CALLS`, asks for a batch, and is answered with microseconds a call.
Each client runs with its defaults, on Trio if it can and its name does not say otherwise.
"""

import contextlib
import importlib
import itertools
import json
import subprocess
import sys
import time

import anyio

client, target, *arguments = sys.argv[1:]
is_url = target.startswith("http://")
ARGUMENTS = {"text": "hello"}


@contextlib.asynccontextmanager
async def ours():
    package = importlib.import_module(client.replace("-", "_"))
    entry = {"url": target} if is_url else {"command": target, "args": arguments}
    async with package.open_host(package.HostOptions(mcp_servers={"s": entry})) as host:
        yield lambda: host.call_tool("mcp__s__echo", ARGUMENTS)


@contextlib.asynccontextmanager
async def bare_loop():
    """The least that a call can cost on Trio. It takes one call at a time, and checks nothing."""
    import trio

    async def call():
        params = {"name": "echo", "arguments": ARGUMENTS}
        request = {"jsonrpc": "2.0", "id": next(ids), "method": "tools/call", "params": params}
        with trio.fail_after(60):
            await server.stdin.send_all(json.dumps(request).encode() + b"\n")
            line = b""
            while not line.endswith(b"\n"):
                line += await server.stdout.receive_some() or sys.exit("the server has ended")
        return json.loads(line)["result"]

    ids, pipes = itertools.count(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = await trio.lowlevel.open_process([target, *arguments], **pipes)
    async with server.stdin:
        yield call
    await server.wait()


@contextlib.asynccontextmanager
async def mcp_client():
    from mcp import Client, StdioServerParameters, stdio_client

    stdio = StdioServerParameters(command=target, args=arguments)
    async with Client(target if is_url else stdio_client(stdio)) as session:
        await session.list_tools()
        yield lambda: session.call_tool("echo", ARGUMENTS)


def fastmcp_transport():
    from fastmcp.client.transports import StdioTransport

    return target if is_url else StdioTransport(target, arguments, keep_alive=False)


@contextlib.asynccontextmanager
async def fastmcp():
    from fastmcp import Client

    async with Client(fastmcp_transport()) as session:
        await session.list_tools()
        yield lambda: session.call_tool("echo", ARGUMENTS)


@contextlib.asynccontextmanager
async def openai_agents():
    from agents.mcp import MCPServerStdio, MCPServerStreamableHttp

    if is_url:
        server = MCPServerStreamableHttp({"url": target}, cache_tools_list=True)
    else:
        server = MCPServerStdio({"command": target, "args": arguments}, cache_tools_list=True)
    async with server:
        await server.list_tools()
        yield lambda: server.call_tool("echo", ARGUMENTS)


@contextlib.asynccontextmanager
async def pydantic_ai():
    from pydantic_ai.mcp import MCPToolset

    async with MCPToolset(fastmcp_transport()) as toolset:
        await toolset.list_tools()
        yield lambda: toolset.direct_call_tool("echo", ARGUMENTS)


CLIENTS = {
    "trio-mcp-host": (ours, "trio"),
    "trio-mcp-host.aio": (ours, "asyncio"),
    "a bare Trio loop": (bare_loop, "trio"),
    "mcp": (mcp_client, "trio"),
    "mcp on asyncio": (mcp_client, "asyncio"),
    "fastmcp": (fastmcp, "asyncio"),
    "openai-agents": (openai_agents, "asyncio"),
    "pydantic-ai-slim": (pydantic_ai, "asyncio"),
}


async def main(connect):
    async def repeat(times):
        for _ in range(times):
            await call()

    async with connect() as call:
        assert "hello" in str(await call())
        await repeat(100)
        # Blocks the event loop on purpose: a client does nothing during another client's turn.
        for line in sys.stdin:
            in_flight, calls = map(int, line.split())
            await repeat(5)  # Other processes have had the processor's caches.
            began = time.process_time()
            async with anyio.create_task_group() as tasks:
                for _ in range(in_flight):
                    tasks.start_soon(repeat, calls // in_flight)
            print((time.process_time() - began) / calls * 1e6, flush=True)


connect, backend = CLIENTS[client]
anyio.run(main, connect, backend=backend)
