"""Measures `SqliteSessionStore` with a long history, many queries at once, and a locked file.

    python benchmarks/stores.py [--queries 1000]

Two conversations have the same live window, one with 2,000 stored entries and one with 20,000. They
take turns to be resumed and forked for one prompt. Time is the median of the process's CPU time,
and memory is the peak that tracemalloc sees. The benchmark fails if the longer conversation costs
twice as much, or if any query fails.

Then another program locks the file, and 600 conversations wait for it. Meanwhile two more queries
are cancelled: one that has no store, and one that is also waiting for the file. The benchmark fails
if either takes over 0.25 s to stop, or if any of the 600 fails once the lock is released.
"""

import argparse
import collections
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
import uuid
from functools import partial
from pathlib import Path

import trio

from trio_mcp_host import AgentClient, AgentOptions, SqliteSessionStore, query
from trio_mcp_host.testing import FakeServer, ScriptedModel, tool_call

LENGTHS = (2000, 20_000)
PROMPTS_PER_WINDOW = 50
ROUNDS = 9
TEXT = "word " * 100
WAITING = 600
STOP_TARGET = 0.25
HOLD_THE_LOCK = """
import sqlite3, sys
database = sqlite3.connect(sys.argv[1])
database.execute("BEGIN EXCLUSIVE")
print("locked", flush=True)
sys.stdin.read()
"""


def options(store, script, **more):
    model = ScriptedModel(script)
    return AgentOptions(session_store=store, model=model, setting_sources=[], **more)


class Buffer:
    """A store that collects a conversation in memory, to be written in one transaction."""

    checks_parent = True

    def __init__(self):
        self.key, self.entries = None, []

    async def append(self, key, entries):
        self.key = key
        self.entries += entries

    async def load(self, key):
        return None


async def build(store, length):
    buffer = Buffer()
    async with AgentClient(options(buffer, [TEXT] * length)) as client:
        while len(buffer.entries) < length:
            for prompt in ["/compact", *[TEXT] * PROMPTS_PER_WINDOW]:
                await client.query(prompt)
                async for _ in client.receive_response():
                    pass
    await store.append(buffer.key, buffer.entries)
    return buffer.key["session_id"]


async def run(given):
    async with query(prompt="Go.", options=given) as messages:
        return [message async for message in messages][-1].terminal_reason


async def compare_lengths(store):
    ids = [await build(store, length) for length in LENGTHS]
    ratios = []
    for name, fork in (("resume", False), ("fork", True)):
        times, peaks = {id: [] for id in ids}, []
        for id in ids * ROUNDS:
            began = time.process_time()
            await run(options(store, ["Done."], resume=id, fork_session=fork))
            times[id].append((time.process_time() - began) * 1000)
        for id in ids:
            tracemalloc.start()
            await run(options(store, ["Done."], resume=id, fork_session=fork))
            peaks.append(tracemalloc.get_traced_memory()[1] / 1024)
            tracemalloc.stop()
        medians = list(map(statistics.median, times.values()))
        for length, median, peak in zip(LENGTHS, medians, peaks, strict=True):
            print(f"{name:6} {length:6} entries  {median:6.1f} ms  {peak:6.0f} KiB")
        ratios += [medians[1] / medians[0], peaks[1] / peaks[0]]
    return max(ratios) <= 2


async def run_at_once(path, count):
    endings = collections.Counter()

    async def one():
        given = options(
            SqliteSessionStore(path),
            [tool_call("mcp__s__echo", text=TEXT), "Done."],
            session_id=str(uuid.uuid4()),
            mcp_servers={"s": FakeServer()},
            allowed_tools=["mcp__s"],
        )
        endings[await run(given)] += 1

    began = time.perf_counter()
    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(one)
    print(f"{count} queries at once, in {time.perf_counter() - began:.1f} s: {dict(endings)}")
    return endings["completed"] == count


async def time_to_stop(store):
    """Time the cancellation of a stuck query.

    Without a store the query is stuck in a tool call, and with a store in its first append.
    """
    given = options(
        store,
        [tool_call("mcp__s__sleep", seconds=3600)],
        mcp_servers={"s": (server := FakeServer())},
        allowed_tools=["mcp__s"],
    )
    async with trio.open_nursery() as nursery:
        nursery.start_soon(run, given)
        await trio.sleep(0.25)
        assert store.appends if store else server.calls, "the query was delayed"
        began = time.perf_counter()
        nursery.cancel_scope.cancel()
    return time.perf_counter() - began


class CountingStore(SqliteSessionStore):
    appends = 0

    async def append(self, key, entries):
        self.appends += 1
        await super().append(key, entries)


async def stop_beside_a_lock(path):
    store, endings = CountingStore(path), collections.Counter()
    times = {"without a store": [], "waiting for the file": []}

    async def wait():
        endings[await run(options(store, ["Done."]))] += 1

    async with trio.open_nursery() as nursery:
        command = [sys.executable, "-c", HOLD_THE_LOCK, path]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = await nursery.start(partial(trio.run_process, command, **pipes))
        await holder.stdout.receive_some()
        for _ in range(WAITING):
            nursery.start_soon(wait)
        while store.appends < WAITING:  # noqa: ASYNC110
            await trio.sleep(0.1)
        for _ in range(ROUNDS):
            times["without a store"].append(await time_to_stop(None))
            times["waiting for the file"].append(await time_to_stop(CountingStore(path)))
        were_waiting = not endings
        await holder.stdin.aclose()
    for name, samples in times.items():
        median, worst = statistics.median(samples) * 1000, max(samples) * 1000
        print(f"a query {name} stops in {median:.1f} ms, at worst {worst:.1f} ms")
    print(f"{WAITING} queries that waited for the lock: {dict(endings)}")
    is_quick = max(map(max, times.values())) <= STOP_TARGET
    return is_quick and were_waiting and endings["completed"] == WAITING


async def main(folder, count):
    is_level = await compare_lengths(SqliteSessionStore(Path(folder, "long.sqlite3")))
    all_complete = await run_at_once(Path(folder, "many.sqlite3"), count)
    return await stop_beside_a_lock(Path(folder, "many.sqlite3")) and is_level and all_complete


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--queries", type=int, default=1000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if trio.run(main, folder, args.queries) else "A target was missed.")
