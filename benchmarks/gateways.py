"""The gateways' part of compare.py: CPU for a call, many clients, and servers on demand."""

import contextlib
import itertools
import json
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import httpx2
import trio

from benchmarks.contestants import (
    AGAINST,
    OURS,
    SERVER,
    WORKERS,
    env_of,
    in_turn,
    keep_apart,
    resident,
    running,
)
from tests.support.processes import children

PROGRAMS = Path(sys.prefix) / "programs"  # `nox -s bench` installs the peers and Node here.
NPM = PROGRAMS / "node_modules" / ".bin"
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
SERVE = [sys.executable, "-m", "trio_mcp_host", "serve", "--config", ".mcp.json"]
HELLO = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "bench", "version": "1"},
}
TOKEN = "bench-token"  # Our gateway checks this on every request. The peers ignore it.
SHARED = {"s": {"command": SERVER[0], "args": SERVER[1:], "share": True}}
LOG_DELAY = 0.15  # Seconds to wait for our gateway to write its log, so that this work is counted.
ports = itertools.count(20_000)  # Fixed ports are safe in the benchmark's own network namespace.


def command_of(gateway, port):
    node = [PROGRAMS / "node", NPM / "supergateway", "--logLevel", "none", "--stateful"]
    return {
        OURS: [*SERVE, "--http", port],
        "mcp-proxy": [
            PROGRAMS / "python/bin/mcp-proxy",
            "--log-level",
            "ERROR",
            "--port",
            port,
            "--",
            *SERVER,
        ],
        "supergateway": [
            *node,
            "--outputTransport",
            "streamableHttp",
            "--port",
            port,
            "--stdio",
            shlex.join(SERVER),
        ],
        "fastmcp": [sys.executable, WORKERS / "fastmcp_proxy.py", port, *SERVER],
    }[gateway.removesuffix(AGAINST)] + (["--log", "calls.jsonl"] if gateway == OURS else [])


def home_with(gateway, servers):
    env = env_of(gateway) | {"MCP_CONNECT_TIMEOUT_MS": "120000", "TRIO_MCP_HOST_TOKEN": TOKEN}
    Path(env["HOME"], ".mcp.json").write_text(json.dumps({"mcpServers": servers}))
    return env


def cpu_seconds(pid):
    """Return the CPU time of a process's threads, past and present, without its child processes."""
    return time.clock_gettime(~pid << 3 | 2)  # What clock_getcpuclockid gives on Linux.


def resident_with_children(pid):
    return resident(pid) + sum(map(resident_with_children, children(pid)))


@contextlib.asynccontextmanager
async def session(port, *, listens=False):
    """Yield a function that calls `echo`, on its own connection and session."""
    ids = itertools.count()
    headers = {"accept": "application/json, text/event-stream", "authorization": f"Bearer {TOKEN}"}
    limits = httpx2.Limits(keepalive_expiry=3)  # Node and uvicorn hang up after 5 s.
    async with httpx2.AsyncClient(
        headers=headers, limits=limits, timeout=120, verify=False
    ) as http:

        async def post(method, **fields):
            message = {"jsonrpc": "2.0", "method": method, **fields}
            return await http.post(f"http://127.0.0.1:{port}/mcp", json=message)

        async def echo(text):
            params = {"name": name, "arguments": {"text": text}}
            assert f'"{text}"' in (await post("tools/call", id=next(ids), params=params)).text

        while True:
            with contextlib.suppress(httpx2.ConnectError):
                greeting = await post("initialize", id=next(ids), params=HELLO)
                break
            await trio.sleep(0.1)
        http.headers["mcp-session-id"] = greeting.headers["mcp-session-id"]
        http.headers["mcp-protocol-version"] = HELLO["protocolVersion"]
        await post("notifications/initialized")
        name = re.search(r'"(\w*echo)"', (await post("tools/list", id=next(ids))).text)[1]
        if listens:
            async with http.stream("GET", f"http://127.0.0.1:{port}/mcp") as events:
                assert events.status_code == 200
                yield echo
        else:
            yield echo


async def cpu_for_calls(gateways, clients, calls, batches):
    """Return each gateway's microseconds of CPU for a call. Every reply is checked."""
    started = {}

    async def repeat(echo, client, times):
        for number in range(times):
            await echo(f"client {client}, call {number}")

    async def all_clients(echoes, times):
        async with trio.open_nursery() as nursery:
            for client, echo in enumerate(echoes):
                nursery.start_soon(repeat, echo, client, times)

    async def batch(gateway):
        process, echoes = started[gateway]
        await all_clients(echoes, 1)  # Their connections may have expired since the last batch.
        before = cpu_seconds(process.pid)
        await all_clients(echoes, calls // clients)
        if gateway == OURS:
            await trio.sleep(LOG_DELAY)
        return {"cpu": (cpu_seconds(process.pid) - before) / calls * 1e6}

    async with contextlib.AsyncExitStack() as stack:
        for gateway in gateways:
            port = str(next(ports))
            env = home_with(gateway, SHARED)
            command = command_of(gateway, port)
            process = await stack.enter_async_context(running(command, env, **QUIET))
            echoes = [await stack.enter_async_context(session(port)) for _ in range(clients)]
            await repeat(echoes[0], 0, 500)  # Warm up, as Node compiles code that runs often.
            started[gateway] = process, echoes
        # Undo the pinning to one processor afterwards, for the later groups.
        stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
        for process, _ in started.values():
            keep_apart(process.pid, os.getpid())
        return (await in_turn(gateways, batches, batch))["cpu"]


async def idle_client(clients=500):
    """Return the kB that our gateway holds for each idle client.

    Each client has made a call, and keeps two connections open.
    """
    port = str(next(ports))

    async def add_client():
        echo = await stack.enter_async_context(session(port, listens=True))
        await echo("hello")

    async with contextlib.AsyncExitStack() as stack:
        command, env = command_of(OURS, port), home_with(OURS, SHARED)
        process = await stack.enter_async_context(running(command, env, **QUIET))
        await add_client()
        before = resident(process.pid)
        for _ in range(clients):
            await add_client()
        return (resident(process.pid) - before) * 2**20 / 1000 / clients


async def first_list(env, *flags):
    """Start a gateway on stdio, and list its tools.

    Returns the milliseconds until the list arrives, the number of tools, and the idle memory.
    """
    began = time.monotonic()
    pipes = QUIET | {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    async with running([*SERVE, *flags], env, **pipes) as process:
        for id, (method, params) in enumerate([("initialize", HELLO), ("tools/list", {})]):
            request = {"jsonrpc": "2.0", "id": id, "method": method, "params": params}
            await process.stdin.send_all(json.dumps(request).encode() + b"\n")
        received = b""
        while not (line := re.search(rb'^\{"jsonrpc":"2.0","id":1,.*\n', received, re.MULTILINE)):
            received += await process.stdout.receive_some()
        ms = (time.monotonic() - began) * 1000
        await trio.sleep(2)
        memory = resident_with_children(process.pid)
        await process.stdin.aclose()
        await process.wait()
    return {"ms": ms, "tools": len(json.loads(line[0])["result"]["tools"]), "memory": memory}


async def on_demand(rounds):
    """Return the medians of `first_list` for 20 real servers, without and with `--lazy`."""
    programs = [[str(NPM / "mcp-server-everything")], [str(NPM / "mcp-server-filesystem"), "."]]
    node = str(PROGRAMS / "node")
    env = home_with(OURS, {f"s{n}": {"command": node, "args": programs[n % 2]} for n in range(20)})
    await first_list(env, "--lazy")  # This run fills the cache of tool lists.
    flags = {OURS: ["--lazy"], "not lazy": []}
    return await in_turn(list(flags), rounds, lambda way: first_list(env, *flags[way]))
