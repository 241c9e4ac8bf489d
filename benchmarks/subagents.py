"""Compares the CPU time of 100 concurrent subagents with that of 100 queries on a shared host.

Each subagent or query makes three calls to a server in this process, one in each turn, and then
answers. The model is scripted and costs almost nothing, so the figures are the package's own work.
The subagents' figure includes their parent's two turns. The two kinds alternate, and the benchmark
fails if the ratio of their medians is above `TARGET`.
"""

import gc
import statistics
import sys
import tempfile
import time
from pathlib import Path

import trio

from trio_mcp_host import (
    AgentDefinition,
    AgentOptions,
    HostOptions,
    SqliteSessionStore,
    open_host,
    query,
)
from trio_mcp_host.models import ModelReply
from trio_mcp_host.testing import FakeServer, ScriptedModel, tool_call

COUNT = 100
CALLS = 3
ROUNDS = 7
TARGET = 1.5


class Worker:
    async def reply(self, request, on_event=None):
        await trio.lowlevel.checkpoint()
        if (turn := len(request.messages) // 2) == CALLS:
            return ModelReply(content=[{"type": "text", "text": "Done."}], stop_reason="end_turn")
        call = tool_call("mcp__s__echo", text="x") | {"id": f"call_{turn}"}
        return ModelReply(content=[call], stop_reason="tool_use")


async def converse(host, **options):
    options = AgentOptions(allowed_tools=["mcp__s"], tool_search=False, **options)
    async with query(prompt="Go.", options=options, host=host) as messages:
        async for _ in messages:
            pass


async def plain_queries(host, store):
    async def one():
        await converse(host, model=Worker(), system_prompt="Work.", session_store=store)

    async with trio.open_nursery() as nursery:
        for _ in range(COUNT):
            nursery.start_soon(one)


async def subagents(host, store):
    calls = [tool_call("Agent", prompt="Go.", subagent_type="worker")] * COUNT
    agents = {"worker": AgentDefinition("It works.", "Work.", model=Worker())}
    await converse(host, model=ScriptedModel([calls, "Done."]), agents=agents, session_store=store)


async def milliseconds(work, store):
    server = FakeServer()
    options = HostOptions(mcp_servers={"s": server}, setting_sources=(), discovery_cache=False)
    async with open_host(options) as host:
        gc.collect()
        began = time.process_time()
        await work(host, store)
        spent = time.process_time() - began
    assert len(server.calls) == COUNT * CALLS
    return spent * 1000


async def main(folder):
    is_met = True
    for label, store in (("no store", None), ("SQLite", SqliteSessionStore(folder / "store"))):
        rounds = [
            [await milliseconds(work, store) for work in (plain_queries, subagents)]
            for _ in range(1 + ROUNDS)  # The first round is a warm-up that loads modules.
        ]
        plain, delegated = map(statistics.median, zip(*rounds[1:], strict=True))
        ratio = delegated / plain
        print(f"{label}: queries {plain:.0f} ms, subagents {delegated:.0f} ms, {ratio:.2f} times")
        is_met &= ratio <= TARGET
    return is_met


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if trio.run(main, Path(folder)) else 1)
