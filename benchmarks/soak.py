"""Many calls to many servers on loopback, while the servers are killed and dropped.

    python benchmarks/soak.py [--servers 50] [--calls 100000] [--faults 1000]

It fails if a reply is lost or reaches the wrong caller, if a call runs twice or an error is wrong
about whether it ran, or if memory, descriptors or tasks grow after the warm-up. It needs Linux.
"""

import argparse
import collections
import contextlib
import itertools
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import trio
import trio.testing

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support.remote_host import all_tasks, live_objects, open_descriptors
from tests.support.remote_server import ServerProcess, read_journal, stdio_entry
from trio_mcp_host import CallError, CallTimeoutError, HostOptions, open_host
from trio_mcp_host._net.connections import IDLE_EXPIRY

KINDS = [
    ("stdio", {}),
    ("http", {}),
    ("sse", {}),
    ("ws", {}),
    ("http", {"modern": True}),
    ("http", {"events": True}),
]
CALLERS = 64
CALL_TIMEOUT = 120
WARM_UP = 0.2  # The share of the calls, and of the faults, that counts as warm-up.
# The fraction by which each figure may grow after the warm-up. At the default size, these catch a
# leak of one descriptor or task in twenty faults, or of one object in ten calls.
SLACK = {"resident KiB": 0.10, "objects": 0.03, "descriptors": 0.05, "tasks": 0.02}

ANSWERED, MAY_HAVE_RUN, DID_NOT_RUN = 1, 2, 3
RUNS = {ANSWERED: {1}, MAY_HAVE_RUN: {0, 1}, DID_NOT_RUN: {0}}


class Server:
    def __init__(self, number, folder):
        self.name = f"s{number}"
        self.kind, options = KINDS[number % len(KINDS)]
        self.journal = folder / self.name
        self.process = None if self.kind == "stdio" else ServerProcess(self.journal, **options)
        # Goes up at the start and the end of each fault, so it is odd during a fault.
        self.epoch = 0

    def entry(self):
        return self.process.entry(self.kind) if self.process else stdio_entry(self.journal)


class Soak:
    def __init__(self, host, servers, seed):
        self.host = host
        self.servers = servers
        self.random = random.Random(seed)
        self.outcomes = bytearray()  # Indexed by the call's number.
        self.faults = collections.Counter()
        self.problems = []

    async def call(self, server, tool="echo"):
        number, epoch = len(self.outcomes), server.epoch
        self.outcomes.append(0)
        try:
            result = await self.host.call_tool(f"mcp__{server.name}__{tool}", {"text": str(number)})
        except CallError as error:
            self.outcomes[number] = MAY_HAVE_RUN if error.may_have_run else DID_NOT_RUN
            undisturbed = epoch == server.epoch and epoch % 2 == 0
            if undisturbed or isinstance(error, CallTimeoutError):
                self.problems.append(f"call {number} ({server.kind}) lost its reply: {error}")
            return False
        self.outcomes[number] = ANSWERED
        if result.content[0].text != str(number):
            self.problems.append(f"call {number} got the reply to {result.content[0].text}")
        return True

    async def disturb(self, server, kill):
        async with trio.open_nursery() as nursery:
            for _ in range(self.random.randrange(4)):
                nursery.start_soon(self.call, server)
            if kill and server.process:
                await trio.sleep(self.random.random() / 100)
                await server.process.kill()
                await server.process.start()
            else:
                await self.call(server, "drop")  # On stdio, the process exits.
        self.faults["kills" if kill or not server.process else "drops"] += 1
        # The first of these calls may still fail on the old connection.
        if not any([await self.call(server) for _ in range(3)]):
            self.problems.append(f"{server.name} did not recover: {self.host.servers[server.name]}")
        server.epoch += 1

    async def run(self, calls, faults):
        turns = iter(range(calls))
        calm = trio.Semaphore(max(len(self.servers) // 4, 1))

        async def fault():
            async with calm:
                server = self.random.choice([s for s in self.servers if s.epoch % 2 == 0])
                server.epoch += 1
                await self.disturb(server, kill=self.random.random() < 0.4)

        async def caller():
            for turn in turns:
                for _ in range((turn + 1) * faults // calls - turn * faults // calls):
                    nursery.start_soon(fault)
                await self.call(self.random.choice(self.servers))

        async with trio.open_nursery() as nursery:
            for _ in range(CALLERS):
                nursery.start_soon(caller)

    async def measure(self):
        await trio.sleep(IDLE_EXPIRY + 1)  # The next call then closes the idle connections.
        for server in self.servers:
            await self.call(server)
        await trio.testing.wait_all_tasks_blocked(0.5)
        objects = await live_objects()
        pages = int((await trio.Path("/proc/self/statm").read_text()).split()[1])
        return {
            "resident KiB": pages * os.sysconf("SC_PAGE_SIZE") // 1024,
            "objects": objects,
            "descriptors": open_descriptors(),
            "tasks": len(all_tasks()),
        }

    def check_journals(self):
        journals = (read_journal(server.journal) for server in self.servers)
        runs = collections.Counter(map(int, itertools.chain.from_iterable(journals)))
        for number, outcome in enumerate(self.outcomes):
            if runs[number] not in RUNS[outcome]:
                self.problems.append(f"call {number} ran {runs[number]} times (outcome {outcome})")


async def main(sizes, folder):
    began = time.monotonic()
    servers = [Server(number, folder) for number in range(sizes.servers)]
    async with contextlib.AsyncExitStack() as stack:
        for server in servers:
            if server.process:
                await stack.enter_async_context(server.process)
        options = HostOptions(
            mcp_servers={server.name: server.entry() for server in servers},
            strict_mcp_config=True,
            discovery_cache=False,
            token_dir=folder,
            tool_timeout=CALL_TIMEOUT,
            env={"no_proxy": "*"},
        )
        with trio.fail_after(sizes.seconds):
            async with open_host(options) as host:
                soak = Soak(host, servers, sizes.seed)
                calls, faults = int(sizes.calls * WARM_UP), int(sizes.faults * WARM_UP)
                await soak.run(calls, faults)
                before = await soak.measure()
                await soak.run(sizes.calls - calls, sizes.faults - faults)
                after = await soak.measure()
    soak.check_journals()

    count = soak.outcomes.count
    print(f"{len(servers)} servers, {dict(soak.faults)}, {time.monotonic() - began:.0f} s")
    print(
        f"{len(soak.outcomes)} calls: {count(ANSWERED)} answered, "
        f"{count(MAY_HAVE_RUN)} may have run, {count(DID_NOT_RUN)} did not run"
    )
    for name, slack in SLACK.items():
        print(f"{name}: {before[name]} after warm-up, {after[name]} at the end")
        if after[name] > before[name] * (1 + slack):
            soak.problems.append(f"{name} grew by more than {slack:.0%}")
    for problem in soak.problems[:20]:
        print("FAILED:", problem)
    return bool(soak.problems)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--servers", type=int, default=50)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--faults", type=int, default=1000, help="kills and drops together")
    parser.add_argument("--seconds", type=float, default=1800, help="fail if it takes longer")
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HOME"] = scratch
        for variable in list(os.environ):
            if variable.startswith(("ANTHROPIC_", "OPENAI_", "CLAUDE_", "MCP_", "XDG_")):
                del os.environ[variable]
        sys.exit(trio.run(main, parser.parse_args(), Path(scratch)))
