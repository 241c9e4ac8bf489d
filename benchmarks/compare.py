"""Measures this package and its peers, taking turns within one run.

docs/evidence/performance.md describes the method. This exits with 1 if a ratio is above its target.
It runs only on Linux, because it reads /proc and confines the peers in a network namespace.
"""

import argparse
import contextlib
import importlib.metadata
import itertools
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import trio

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.code_mode import JOBS, sent_for
from benchmarks.contestants import (
    AGAINST,
    AIO,
    OURS,
    ROOT,
    SERVER,
    WORKERS,
    copy_package,
    env_of,
    in_turn,
    keep_apart,
    resident,
    running,
    with_against,
)
from benchmarks.gateways import cpu_for_calls, idle_client, on_demand
from benchmarks.report import Row, chart, table, verdicts
from tests.support.confine import confine
from tests.support.model_api import call, mock_api
from tests.support.processes import children

SDK = "claude-agent-sdk"
CLIENTS = [OURS, "mcp", "fastmcp", "openai-agents", "pydantic-ai-slim"]
ASYNCIO_CLIENTS = [AIO, "mcp on asyncio", *CLIENTS[2:]]
TURNS = 30
BATCHES = 20  # Batches of calls in each round.


async def work(env, script, *arguments):
    command = [sys.executable, WORKERS / script, *map(str, arguments)]
    with trio.fail_after(300):
        done = await trio.run_process(command, env=env, cwd=env["HOME"], capture_stdout=True)
    return json.loads(done.stdout)


def resident_without_server(pid):
    """Return the resident MiB of a process and its descendants, without the MCP server."""
    if SERVER[-1] in Path(f"/proc/{pid}/cmdline").read_text().split("\0")[3:4]:
        return 0
    return resident(pid) + sum(map(resident_without_server, children(pid)))


async def run_queries(contestant, queries, model):
    package = contestant.removesuffix(AGAINST).replace("-", "_")
    async with mock_api(model, strict=False) as api:
        return await work(env_of(contestant, api.url), "agent.py", package, queries, *SERVER)


async def two_short_queries(contestant):
    started = time.monotonic()
    first, second = await run_queries(contestant, 2, lambda body: "Done.")
    return {
        "process": (first["init"] - started) * 1000,
        "first": (first["init"] - first["asked"]) * 1000,
        "second": (second["init"] - second["asked"]) * 1000,
    }


async def one_long_query(contestant):
    requests, memory = [], []

    def model(body):
        if not any(tool["name"] == "mcp__s__echo" for tool in body.get("tools", ())):
            return "A side request."
        requests.append(time.monotonic())
        if len(requests) <= TURNS:
            return call("mcp__s__echo", text=f"hello {len(requests)}")
        assert json.dumps(body).count(f"hello {TURNS}") >= 2, "the tool's result came back"
        memory.append(sum(map(resident_without_server, children())))
        return "Done."

    await run_queries(contestant, 1, model)
    turn = statistics.median(b - a for a, b in itertools.pairwise(requests))
    return {"turn": turn * 1000, "memory": memory[0]}


def versus(measure, unit, figures, target=None, ours=OURS, **goals):
    peers = {name: value for name, value in figures.items() if not name.startswith(OURS)}
    best, against = min(peers, key=peers.get), figures.get(ours + AGAINST)
    print(measure, {name: round(value, 1) for name, value in figures.items()}, file=sys.stderr)
    return Row(measure, unit, figures[ours], best, peers[best], target, against=against, **goals)


async def agents(rounds):
    await in_turn([OURS, SDK], 1, two_short_queries)  # Warms the disk cache.
    short = await in_turn(with_against(OURS, SDK), rounds * 2, two_short_queries)
    long = await in_turn(with_against(OURS, AIO, SDK), rounds * 2, one_long_query)
    return [
        versus("`query()` to `init`", "ms", short["first"], 0.2),
        versus("the same, for a second query", "ms", short["second"], 0.2),
        versus("new process to `init`", "ms", short["process"], 0.27),
        versus("one tool turn", "ms", long["turn"], 0.2),
        versus("one tool turn, through `aio`", "ms", long["turn"], 0.33, AIO),
        versus("resident memory", "MiB", long["memory"], 0.2),
    ]


async def alternating_batches(clients, server, batches, *, place=keep_apart, **sizes):
    """Return each client's CPU time for a call, in microseconds.

    Each value in `sizes` describes a batch, as (calls in flight, calls in all).
    """
    clients, processes = with_against(*clients), {}

    async def batch(client):
        figures = {}
        for figure, (in_flight, count) in sizes.items():
            await processes[client].stdin.send_all(f"{in_flight} {count}\n".encode())
            figures[figure] = float(await processes[client].stdout.receive_some())
        return figures

    async with contextlib.AsyncExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        for client in clients:
            command = [sys.executable, WORKERS / "calls.py", client.removesuffix(AGAINST), *server]
            started = running(command, env_of(client), **pipes)
            processes[client] = await stack.enter_async_context(started)
        await in_turn(clients, 1, batch)  # An uncounted round, so that every client has started.
        for process in processes.values():
            place(process.pid)
        figures = await in_turn(clients, batches, batch)
        for process in processes.values():
            await process.stdin.aclose()
            await process.wait()
    return figures


async def floor(rounds):
    clients = [OURS, "a bare Trio loop"]
    figures = await alternating_batches(clients, SERVER, rounds * BATCHES * 4, one=(1, 50))
    measure = "CPU for a stdio call, against a bare loop"
    return [versus(measure, "µs", figures["one"], aim=1.25, baseline_target=0.9)]


async def calls(rounds):
    batches = rounds * BATCHES
    stdio = await alternating_batches(CLIENTS, SERVER, batches, one=(1, 50), many=(64, 128))
    # `aio` has two threads. Pinning both to one processor would make it look cheaper than it is.
    on_asyncio = await alternating_batches(
        ASYNCIO_CLIENTS, SERVER, batches * 2, place=lambda pid: None, one=(1, 50)
    )
    async with running([*SERVER, "http"], env_of("server"), stdout=subprocess.PIPE) as server:
        url = (await server.stdout.receive_some()).decode().strip()
        http = await alternating_batches(
            CLIENTS, [url], batches, place=lambda pid: keep_apart(pid, server.pid), one=(1, 15)
        )
    return [
        versus("CPU for a stdio call, one at a time", "µs", stdio["one"], 0.4),
        versus("CPU for a stdio call, 64 in flight", "µs", stdio["many"], 0.3),
        versus("CPU for an HTTP call", "µs", http["one"], 0.65),
        versus("CPU for a stdio call, through `aio`", "µs", on_asyncio["one"], 0.9, AIO),
    ]


async def scale(rounds):
    rows = []
    for what, size in (("servers", 200), ("tools", 5000), ("bytes", 10_000_000)):
        small = size // 10

        async def measure(size, what=what):
            return await work(env_of(OURS), "scale.py", what, size, *SERVER)

        figures = await in_turn([small, size], rounds, measure)
        name, other = f"{size:,} {what}", f"{small:,} {what}"
        seconds, memory = figures["seconds"], figures["memory"]
        rows += [
            Row(f"{name}: time", "ms", seconds[size] * 1000, other, seconds[small] * 1000, 12),
            Row(f"{name}: memory", "MiB", memory[size], other, memory[small], 12),
        ]
        print(f"{name}: longest step {figures['step'][size] * 1000:.0f} ms", file=sys.stderr)
    return rows


async def gateways(rounds):
    contestants = with_against(OURS, "mcp-proxy", "supergateway", "fastmcp")
    one = await cpu_for_calls(contestants, 1, 20, rounds * BATCHES)
    many = await cpu_for_calls(contestants, 100, 100, rounds * 8)
    return [
        versus("the gateway's CPU for a call", "µs", one, 0.7, aim=0.4),
        versus("the same, 100 clients at once", "µs", many, 0.7, aim=0.4),
        Row(
            "the gateway's memory for an idle client", "kB", await idle_client(), "a budget", 100, 1
        ),
    ]


async def lazy(rounds):
    figures = await on_demand(rounds)
    print("20 servers' tools", figures["tools"], file=sys.stderr)
    return [
        versus("20 lazy servers: first tool list", "ms", figures["ms"], 1.0),
        versus("20 lazy servers: idle memory", "MiB", figures["memory"], 1.0),
    ]


async def code(rounds):
    rows = []
    for name, job in JOBS.items():
        direct, changes = await sent_for(job, code_mode=False)
        coded, same_changes = await sent_for(job, code_mode=True)
        assert changes and changes == same_changes, "both ways did the job"
        measure, other = f"{name}: {len(coded)} requests", f"{len(direct)} without code mode"
        rows.append(Row(measure, "kB", sum(coded) / 1000, other, sum(direct) / 1000, job.target))

    async def cpu(contestant):
        return await work(env_of(contestant), "inner_calls.py", contestant, *SERVER)

    figures = await in_turn([OURS, "fastmcp"], rounds, cpu)
    for kind, where in (("loop", "in a loop"), ("gather", "in a `gather`")):
        measure, ours = f"CPU for a call {where}", figures[kind][OURS]
        rows += [
            Row(measure, "µs", ours, "a model's direct call", figures["direct"][OURS], 3),
            Row(measure, "µs", ours, "`Host.call_tool`", figures["call_tool"][OURS]),
            versus(measure, "µs", figures[kind]),
        ]
    return rows


GROUPS = {group.__name__: group for group in (agents, calls, floor, scale, gateways, lazy, code)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--against", metavar="REV", help="a git revision or checkout to run too")
    parser.add_argument("--chart", type=Path, help="write an SVG chart here")
    flags = parser.parse_args()
    if unknown := set(flags.groups) - GROUPS.keys():
        parser.error(f"no such group: {', '.join(unknown)}; choose from {', '.join(GROUPS)}")
    confine()
    copy_package("", ROOT)
    if flags.against:
        copy_package(AGAINST, flags.against)
    rows = {name: trio.run(GROUPS[name], flags.rounds) for name in flags.groups or GROUPS}
    every_row = list(itertools.chain(*rows.values()))
    judged, all_met = verdicts(every_row, flags.against)
    versions = (f"{name} {importlib.metadata.version(name)}" for name in [*CLIENTS[1:], SDK])
    print(", ".join(versions), table(every_row), judged, sep="\n\n")
    if flags.chart:
        apart = ("floor", "scale", "code")
        with_peers = [row for name in rows if name not in apart for row in rows[name]]
        flags.chart.write_text(chart(with_peers), encoding="utf-8")
    sys.exit(not all_met)


if __name__ == "__main__":
    main()
