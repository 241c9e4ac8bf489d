"""Runs many users' queries at once on one host, under a limit of 1,024 descriptors.

    python benchmarks/soak_users.py [--users 100] [--queries 1000] [--rounds 6]

Each user has a child host with a private HTTP server. Each query calls three servers: that private
server, a shared server that drains and restarts meanwhile, and a server whose result is so large
that the query must read it from disk. Every tenth query is cancelled part of the way through. The
model is scripted, as a real model would need a socket for each query.

It fails if anything reaches the wrong user, if a call fails on a server that was not restarted, if
a call runs twice or escapes the audit hooks, or if the host grows after the warm-up. It needs
Linux with glibc.
"""

import argparse
import collections
import contextlib
import contextvars
import ctypes
import logging
import os
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import trio
import trio.testing

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support.remote_host import all_tasks, live_objects
from tests.support.remote_server import RemoteServer, read_journal, stdio_entry
from trio_mcp_host import AgentOptions, HookMatcher, HostOptions, UserMessage, open_host, query
from trio_mcp_host._net.connections import IDLE_EXPIRY
from trio_mcp_host._protocol.questions import ASKS_AFTER_CANCEL
from trio_mcp_host._tools.output_folder import MAX_FINISHED
from trio_mcp_host.testing import ScriptedModel, tool_call

DESCRIPTORS = 1024
LARGE = 200_000
WARM_UP = 2  # Rounds.
SLACK = {"resident KiB": 0.10, "objects": 0.03, "descriptors": 0.05, "tasks": 0.02}

current_query = contextvars.ContextVar("current_query")


# The HTTP servers, in a process of their own


async def serve(folder):
    async def check_token(request):
        if request.rpc == "tools/call":
            user = request.message["params"]["arguments"]["text"].partition("/")[0]
            if request.headers.get("authorization") != f"Bearer token-of-{user}":
                await request.respond(403)

    async with trio.open_nursery() as nursery:
        private = await RemoteServer().start(nursery)
        private.script = check_token
        restarting = await RemoteServer(journal=folder / "restarting").start(nursery)
        print(f"{private.url()} {restarting.url()}", flush=True)
        async for _ in trio.lowlevel.FdStream(os.dup(0)):  # Exit when the parent closes stdin.
            await restarting.stop_accepting()
            await trio.sleep(0.25)
            await restarting.kill()
            await restarting.start(nursery)
        nursery.cancel_scope.cancel()


# The host


class Soak:
    def __init__(self, sizes, folder, servers, private_url):
        self.sizes, self.folder = sizes, folder
        self.servers, self.private_url = servers, private_url
        self.started = collections.Counter()  # Calls, by their tool_use_id.
        self.ended = collections.Counter()
        self.runs_allowed = {}  # By query, how many calls may have run on the server that restarts.
        self.counts = collections.Counter()
        self.peak = collections.Counter()
        self.problems = []

    async def hook(self, call, tool_use_id, context):
        name = current_query.get()
        if call["tool_input"].get("text", name) != name:
            self.problems.append(f"a hook ran as {name} for {call['tool_input']}")
        tally = self.started if call["hook_event_name"] == "PreToolUse" else self.ended
        tally[name, tool_use_id] += 1
        return {}

    async def converse(self, host, name, all_open):
        def read_on(request):
            found = re.search(r"saved whole in (\S+\.txt)", str(request.messages))
            return tool_call("ReadToolOutput", path=found[1] if found else "", limit=1)

        current_query.set(name)
        turns = [
            tool_call("mcp__mine__echo", text=name),
            tool_call("mcp__restarting__echo", text=name),
            tool_call("mcp__shared__big", size=LARGE),
            read_on,
            "Done.",
        ]
        options = AgentOptions(model=ScriptedModel(turns), permission_mode="bypassPermissions")
        results = []
        async with query(prompt="Go.", options=options, host=host) as messages:
            await anext(messages)
            await all_open()
            async for message in messages:
                if isinstance(message, UserMessage):
                    results.append(str(message.content[0].content))
        mine, restarting, large, line = results
        if f"'{name}'" not in mine or "saved whole" not in large or "xxx" not in line:
            self.problems.append(f"{name} got {[result[:200] for result in results]}")
        if f"'{name}'" in restarting:
            self.runs_allowed[name] = {1}
        else:
            self.runs_allowed[name] = {0} if "did not run" in restarting else {0, 1}
            self.counts["met the restart"] += 1
        self.counts["finished"] += 1

    async def round(self, host, number):
        each = self.sizes.queries // self.sizes.users
        waiting, go = each * self.sizes.users, trio.Event()

        async def all_open():
            nonlocal waiting
            waiting -= 1
            if not waiting:
                go.set()
            await go.wait()

        async def cancel_midway(child, name):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.converse, child, name, all_open)
                await go.wait()
                await trio.sleep(random.Random(name).random() * self.sizes.queries / 200)
                self.counts["cancelled"] += name not in self.runs_allowed
                nursery.cancel_scope.cancel()

        async def visit(user):
            mine = {
                "url": self.private_url,
                "headers": {"Authorization": f"Bearer token-of-{user}"},
            }
            options = HostOptions(mcp_servers={"mine": mine})
            async with open_host(options, parent=host) as child, trio.open_nursery() as nursery:
                for count in range(each):
                    name = f"{user}/{number}.{count}"
                    if count % 10 == 9:
                        nursery.start_soon(cancel_midway, child, name)
                    else:
                        nursery.start_soon(self.converse, child, name, all_open)

        async def restart_under_load():
            journal = trio.Path(self.folder / "restarting")
            before = (await journal.stat()).st_size
            while (await journal.stat()).st_size == before:  # noqa: ASYNC110
                await trio.sleep(0.02)
            await self.servers.stdin.send_all(b"restart\n")

        async with trio.open_nursery() as nursery:
            nursery.start_soon(restart_under_load)
            for user in range(self.sizes.users):
                nursery.start_soon(visit, f"user{user}")
        if self.started != self.ended:
            self.problems.append(f"not audited once: {list(self.started - self.ended)[:3]}")
        self.counts["calls"] += self.ended.total()
        self.started.clear()
        self.ended.clear()
        self.check_journal()

    def check_journal(self):
        runs = collections.Counter(read_journal(self.folder / "restarting"))
        for name in {*runs, *self.runs_allowed}:
            if runs[name] not in self.runs_allowed.pop(name, {0, 1}):
                self.problems.append(f"{name}'s call ran {runs[name]} times")

    def usage(self):
        saved = 0
        for path in self.folder.glob("trio-mcp-host-*/*"):
            with contextlib.suppress(FileNotFoundError):
                saved += path.stat().st_size
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return {
            "resident KiB": pages * os.sysconf("SC_PAGE_SIZE") // 1024,
            "descriptors": len(os.listdir("/proc/self/fd")),
            "saved KiB": saved // 1024,
        }

    async def watch_peaks(self):
        while True:
            self.peak |= collections.Counter(self.usage())
            await trio.sleep(0.25)

    async def measure(self, host):
        # A server's connection remembers who cancelled a call, and so keeps that user's child host,
        # for up to twice `ASKS_AFTER_CANCEL`.
        await trio.sleep(max(IDLE_EXPIRY, 2 * ASKS_AFTER_CANCEL) + 1)
        await host.call_tool("mcp__restarting__note")  # The server must have reconnected by itself.
        await trio.testing.wait_all_tasks_blocked(0.1)
        objects = await live_objects()
        # The allocator keeps freed memory, up to a third of the total, and more in some rounds.
        ctypes.CDLL(None).malloc_trim(0)
        return self.usage() | {"objects": objects, "tasks": len(all_tasks())}


async def main(sizes, folder):
    began = time.monotonic()
    await trio.Path(folder / "restarting").touch()
    command = [sys.executable, __file__, "--serve", str(folder)]
    servers = await trio.lowlevel.open_process(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    async with servers.stdio:
        private_url, restarting_url = (await servers.stdout.receive_some()).decode().split()
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, hard))
        soak = Soak(sizes, folder, servers, private_url)
        hooks = [HookMatcher("mcp__.*", [soak.hook])]
        # With a fixed credential, the host looks for no stored token. Under this load that look-up
        # can time out, and the host would then import OAuth, which counts as growth.
        restarting = {"url": restarting_url, "headers": {"Authorization": "Bearer of-the-soak"}}
        options = HostOptions(
            mcp_servers={"shared": stdio_entry(os.devnull), "restarting": restarting},
            strict_mcp_config=True,
            discovery_cache=False,
            hooks=dict.fromkeys(("PreToolUse", "PostToolUse", "PostToolUseFailure"), hooks),
            env={"no_proxy": "*"},
        )
        current_query.set("the soak")
        with trio.fail_after(sizes.seconds):
            async with open_host(options) as host, trio.open_nursery() as nursery:
                nursery.start_soon(soak.watch_peaks)
                for number in range(sizes.rounds):
                    if number == WARM_UP:
                        before = await soak.measure(host)
                    await soak.round(host, number)
                after = await soak.measure(host)
                nursery.cancel_scope.cancel()
    await servers.wait()

    print(f"{sizes.rounds} rounds, {time.monotonic() - began:.0f} s: {dict(soak.counts)}")
    for name in after:
        peak = f", {soak.peak[name]} at most" if name in soak.peak else ""
        print(f"{name}: {before[name]} after warm-up, {after[name]} at the end{peak}")
        if name in SLACK and after[name] > before[name] * (1 + SLACK[name]):
            soak.problems.append(f"{name} grew by more than {SLACK[name]:.0%}")
    if after["saved KiB"] * 1024 > MAX_FINISHED or soak.usage()["saved KiB"]:
        soak.problems.append("saved results were not removed")
    for problem in soak.problems[:20]:
        print("FAILED:", problem)
    return bool(soak.problems)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--users", type=int, default=100)
    parser.add_argument("--queries", type=int, default=1000, help="at once, in each round")
    parser.add_argument("--rounds", type=int, default=6, help=f"more than {WARM_UP}")
    parser.add_argument("--seconds", type=float, default=1800, help="fail if it takes longer")
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8192), hard))
        sys.exit(trio.run(serve, arguments.serve))
    if arguments.rounds <= WARM_UP or arguments.queries < arguments.users:
        parser.error(f"it needs more than {WARM_UP} rounds, and a query for each user")
    logging.basicConfig(level=logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HOME"] = tempfile.tempdir = scratch
        for variable in list(os.environ):
            if variable.startswith(("ANTHROPIC_", "OPENAI_", "CLAUDE_", "MCP_", "XDG_")):
                del os.environ[variable]
        sys.exit(trio.run(main, arguments, Path(scratch)))
