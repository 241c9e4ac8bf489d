"""Measures how soon a host starts and stops, with real processes.

    python -m benchmarks.deadlines

It prints the median and the worst time of each case beside its limit, and fails if a median is over
the limit. It needs Linux, and a machine that is otherwise idle.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import trio

from tests.support.processes import (
    Heard,
    children,
    nothing_left,
    python_process,
    run,
    scripted_host,
    wait_gone,
)
from tests.support.remote_server import ServerProcess
from tests.support.stdio_server import entry
from trio_mcp_host import AgentOptions, CallError, HostOptions, open_host, query
from trio_mcp_host.testing import ScriptedModel

ALONE = {"setting_sources": []}
STUBBORN = "stubborn()"
FLOOD = "\nwhile True: write('y\\n' * 50_000)"
HOST = """
    import os, sys, trio
    from tests.support.processes import run, scripted_host
    from tests.support.stdio_server import entry

    async def main():
        servers = {f"s{n}": entry("stubborn()") for n in range(int(sys.argv[1]))}
        async with scripted_host(mcp_servers=servers, stderr=print, setting_sources=[]) as host:
            await run(host, "say('called')", server="s0")

    try:
        trio.run(main)
    except KeyboardInterrupt:
        os._exit(0)  # The interpreter's own shutdown is not ours to measure.
"""


def servers(count: int, setup: str) -> dict[str, object]:
    return {f"s{n}": entry(setup) for n in range(count)}


async def leave(how: str, count: int = 1, then: str = "") -> float:
    """Time from the end of a host's block until the caller is back and every process is gone."""
    heard = Heard()
    options = {"mcp_servers": servers(count, STUBBORN), "stderr": heard, **ALONE}

    async def call(server: str) -> None:
        with contextlib.suppress(CallError):
            await run(host, "say('called')" + then, server=server)

    with nothing_left(), trio.CancelScope() as scope:
        async with trio.open_nursery() as calls, scripted_host(**options) as host:
            for server in host.servers:
                calls.start_soon(call, server)
            await heard.wait("called", count)
            await trio.sleep(0.05)  # Give a flooding server time to start its flood.
            start = trio.current_time()
            if how == "cancel":
                scope.cancel()
    await wait_gone(*heard.pids)
    if not then and (told := len(heard.starting("cancelled"))) < count:
        print(f"  only {told} of {count} servers had time to read the cancellation")
    return trio.current_time() - start


async def cancel_http_calls(count: int) -> float:
    """Cancel HTTP calls and their host together, once the server has stopped getting requests."""
    with tempfile.TemporaryDirectory() as folder:
        async with ServerProcess(Path(folder, "journal")) as server:
            options = HostOptions(mcp_servers={"s": server.entry()}, **ALONE)
            with trio.CancelScope() as scope:
                async with open_host(options) as host, trio.open_nursery() as calls:
                    for _ in range(count):
                        calls.start_soon(host.call_tool, "mcp__s__hang", {"text": "for ever"})
                    arrived = 0
                    while not arrived or arrived < len(server.calls):
                        arrived = len(server.calls)
                        await trio.sleep(0.5)
                    start = trio.current_time()
                    scope.cancel()
            return trio.current_time() - start


async def break_from_bare_query() -> float:
    heard = Heard()
    options = AgentOptions(
        model=ScriptedModel([]), mcp_servers=servers(1, STUBBORN), stderr=heard, **ALONE
    )
    async for _ in query(prompt="Go.", options=options):
        family, start = children(), trio.current_time()
        break
    await wait_gone(*family, *heard.pids)
    return trio.current_time() - start


async def signal_host(number: int, count: int = 1) -> float:
    async with python_process(HOST, str(count)) as (process, heard):
        await heard.wait("called")
        await heard.wait("pids", count)
        family, start = children(process.pid), trio.current_time()
        process.send_signal(number)
        await wait_gone(process.pid, *family, *heard.pids)
        return trio.current_time() - start


async def time_to_init(count: int, setup: str, status: str, **options: float) -> float:
    agent = AgentOptions(
        model=ScriptedModel([]), mcp_servers=servers(count, setup), **ALONE, **options
    )
    start = trio.current_time()
    async with query(prompt="Go.", options=agent) as messages:
        init = await anext(messages)
        took = trio.current_time() - start
    assert [server["status"] for server in init.data["mcp_servers"]] == [status] * count
    return took


HUNG = "stubborn(); hang()"
CASES = [
    ("cancelled during a call", 0.25, partial(leave, "cancel")),
    ("cancelled, 50 servers", 0.25, partial(leave, "cancel", 50)),
    ("cancelled while stdout is flooded", 0.25, partial(leave, "cancel", then=FLOOD)),
    ("cancelled, 2,000 HTTP calls", 0.25, partial(cancel_http_calls, 2000)),
    ("break from a bare query", 0.25, break_from_bare_query),
    ("Ctrl-C", 0.25, partial(signal_host, 2)),
    ("host killed", 1, partial(signal_host, 9)),
    ("host killed, 50 servers", 1, partial(signal_host, 9, 50)),
    ("normal close, both graces used up (3 s), and the kill", 3.05, partial(leave, "return")),
    ("init at MCP_TIMEOUT = 1 s", 1.1, partial(time_to_init, 1, HUNG, "failed", mcp_timeout=1)),
    ("init after a wait of 1 s", 1.1, partial(time_to_init, 1, HUNG, "pending", startup_wait=1)),
    ("init, nine servers of 2 s", 2.2, partial(time_to_init, 9, "time.sleep(2)", "connected")),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    print("| case | limit, s | median, s | worst, s |\n| --- | --- | --- | --- |")
    missed = []
    for name, limit, measure in CASES:
        times = [trio.run(measure) for _ in range(rounds)]
        median = statistics.median(times)
        print(f"| {name} | {limit:g} | {median:.3f} | {max(times):.3f} |", flush=True)
        missed += [name] * (median > limit)
    if missed:
        sys.exit(f"Over the limit: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
