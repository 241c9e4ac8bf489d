"""Runs a team on one `serve --users`, through server restarts, gateway restarts and reloads.

    python benchmarks/soak_gateway.py [--users 100] [--seconds 120]

Half of the users have a 2025 session, and half are 2026 clients. Each user calls a shared server,
and a server that keeps state for each client. Every fifth user also calls a server that has that
user's own key.

It fails if a reply, a key or a server's state reaches the wrong user, if a call runs twice or runs
although denied, or if a session ends. It also fails if state is lost and the client is not told, if
a removed user gets in, if the log misses a call, or if a server outlives the gateway. It needs
Linux.
"""

import argparse
import collections
import contextlib
import itertools
import json
import os
import random
import re
import signal
import socket
import sys
import tempfile
from functools import partial
from pathlib import Path

import httpx2
import trio

ROOT = Path(__file__).resolve().parents[1]
SERVER = ROOT / "benchmarks" / "workers" / "stateful_server.py"
LEGACY, MODERN, META = "2025-11-25", "2026-07-28", "io.modelcontextprotocol/"
OPERATOR = "dummy-token-of-the-operator"
FAULT_INTERVAL = 4.0
DEADLINE = 90.0  # Seconds for a call, for the gateway to start, and for the final recovery.

counts = collections.Counter()
problems = []


def check(holds, problem):
    if not holds:
        problems.append(problem)


def token_of(name):
    return f"dummy-token-for-the-soak-of-{name}"


class Gateway:
    def __init__(self, folder, names):
        self.folder, self.names = folder, names
        self.journal, self.log = folder / "journal", folder / "calls.log"
        self.generation = 0
        # The runs of the gateway that were killed, and so may have lost their last log lines.
        self.killed = set()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.write_config()
        self.write_users(["visitor"])

    def save(self, name, document):
        draft = self.folder / "draft"
        draft.write_text(json.dumps(document))
        draft.chmod(0o600)
        draft.replace(self.folder / name)

    def write_config(self, edition=0):
        entry = {"command": sys.executable, "args": ["-IS", str(SERVER), str(self.journal)]}
        servers = {
            "db": entry | {"env": {"EDITION": str(edition // 2)}},
            "shared": entry | {"share": True, "env": {"EDITION": str(edition)}},
            "mine": entry | {"env": {"KEY": "${OWN}"}},
        }
        self.save("servers.json", {"mcpServers": servers})

    def write_users(self, others):
        users = {name: {"token": token_of(name), "deny": ["db__wipe"]} for name in self.names}
        for name in self.names[::5]:
            users[name]["env"] = {"OWN": f"of-{name}"}
        users |= {name: {"token": token_of(name), "allow": ["shared"]} for name in others}
        self.save("users.json", {"users": users})

    async def start(self, http):
        command = [sys.executable, "-m", "trio_mcp_host", "serve", "--http", str(self.port)]
        command += ["--config", "servers.json", "--users", "users.json", "--log", self.log]
        env = {"HOME": str(self.folder), "PATH": os.defpath, "PYTHONPATH": str(ROOT)}
        env |= {"TRIO_MCP_HOST_TOKEN": OPERATOR, "OWN": "of-the-operator"}
        with (self.folder / "stderr").open("ab") as stderr:
            start = partial(trio.lowlevel.open_process, env=env, cwd=self.folder, stderr=stderr)
            self.process = await start(command)
        self.generation += 1
        with trio.fail_after(DEADLINE):
            while self.process.poll() is None:
                with contextlib.suppress(httpx2.TransportError):
                    await http.get(f"{self.url}/healthz")
                    return
                await trio.sleep(0.1)
        sys.exit((self.folder / "stderr").read_text())

    async def stop(self, how):
        check(self.process.poll() is None, "the gateway ended by itself")
        if how == signal.SIGKILL:
            self.killed.add(self.generation)
        self.process.send_signal(how)
        with trio.fail_after(DEADLINE):
            await self.process.wait()

    def footprint(self):
        proc = Path(f"/proc/{self.process.pid}")
        pages = int((proc / "statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE") // 2**20, len(list((proc / "fd").iterdir()))

    def servers_left(self):
        left = 0
        for pid in {line.split()[2] for line in self.journal.read_text().splitlines()}:
            with contextlib.suppress(OSError):
                left += bytes(self.journal) in Path(f"/proc/{pid}/cmdline").read_bytes()
        return left


class User:
    def __init__(self, name, gateway, http, revision, has_key=False):
        self.name, self.gateway, self.http, self.revision = name, gateway, http, revision
        self.servers = ["db", "db", "shared", *["mine"] * has_key]
        self.headers = {"authorization": f"Bearer {token_of(name)}"}
        self.headers["accept"] = "application/json, text/event-stream"
        self.ids = itertools.count()
        self.answered = {}  # For each call that succeeded, the generation of the gateway.
        self.life = None  # Identifies the `db` process that last answered this user.
        # Whether the user has been told that `db` lost its state, or has missed a reply that could
        # have said so.
        self.may_know = False

    async def post(self, method, params):
        headers = self.headers | {"mcp-protocol-version": self.revision}
        if self.revision == MODERN:
            about = {"protocolVersion": MODERN, "clientCapabilities": {}}
            about["clientInfo"] = {"name": "editor", "version": "1"}
            params = params | {"_meta": {META + key: value for key, value in about.items()}}
            headers |= {"mcp-method": method, "mcp-name": params.get("name", "")}
        message = {"jsonrpc": "2.0", "id": next(self.ids), "method": method, "params": params}
        return await self.http.post(f"{self.gateway.url}/mcp", json=message, headers=headers)

    async def greet(self):
        if self.revision == LEGACY:
            hello = {"protocolVersion": LEGACY, "capabilities": {}}
            response = await self.post("initialize", hello)
            self.headers["mcp-session-id"] = response.headers["mcp-session-id"]

    async def call(self, server, tool="write"):
        """Returns whether the call succeeded."""
        id, generation = f"{self.name}/{next(self.ids)}", self.gateway.generation
        counts["calls"] += 1
        try:
            params = {"name": f"{server}__{tool}", "arguments": {"id": id}}
            response = await self.post("tools/call", params)
        except httpx2.TransportError as error:
            check(not isinstance(error, httpx2.TimeoutException), f"{id} hung")
            self.may_know |= not isinstance(error, httpx2.ConnectError)
            counts["calls that met no gateway"] += 1
            return False
        check(response.status_code in (200, 503), f"{id}: {response.status_code} {response.text}")
        lines = [line.removeprefix("data:") for line in response.text.splitlines() if "{" in line]
        reply = json.loads(lines[-1]) if lines else {}
        blocks = reply.get("result", {}).get("content", [])
        self.may_know |= any(re.search("'db' has (restarted|lost)", b["text"]) for b in blocks)
        if tool != "write":
            return False
        if not blocks or reply["result"]["isError"]:
            why = blocks[0]["text"] if blocks else reply.get("error", {}).get("message", "no reply")
            check("Unknown tool" not in why, f"{id}: {why}")
            why = "its server had lost its state" if "has lost its state" in why else why[:150]
            counts[f"calls that failed: {why}"] += 1
            return False
        self.judge(server, id, json.loads(blocks[0]["text"]))
        self.answered[id] = generation
        return True

    def judge(self, server, id, said):
        check(said["id"] == id, f"{id} got the reply to {said['id']}")
        check(server == "shared" or said["users"] == [self.name], f"{id} met others' state: {said}")
        check(said["key"] == (f"of-{self.name}" if server == "mine" else None), f"{id}: {said}")
        if server == "db":
            if self.life not in (None, said["life"]):
                counts["losses of a client's state"] += 1
                check(self.may_know, f"{id} ran on a new server, and its client was not told")
            self.life, self.may_know = said["life"], False

    async def work(self, until):
        chance = random.Random(self.name)
        while trio.current_time() < until:
            await trio.sleep(chance.uniform(0, 1))
            tool = chance.choices(["write", "wipe", "crash"], [195, 4, 1])[0]
            await self.call(chance.choice(self.servers) if tool == "write" else "db", tool)

    async def recover(self):
        for server in set(self.servers):
            with trio.move_on_after(DEADLINE) as waiting:
                while not await self.call(server):  # noqa: ASYNC110
                    await trio.sleep(1)
            check(not waiting.cancelled_caught, f"{self.name} never got {server} back")


async def cause_faults(gateway, http, until):
    editions, visitor = itertools.count(1), User("visitor", gateway, http, MODERN)

    async def restart_a_server():
        headers = {"authorization": f"Bearer {OPERATOR}"}
        response = await http.post(
            f"{gateway.url}/restart", json={"server": "shared"}, headers=headers
        )
        check(response.status_code == 200, f"restart: {response.text}")

    async def reload_the_config():
        gateway.write_config(next(editions))
        gateway.process.send_signal(signal.SIGHUP)
        await trio.lowlevel.checkpoint()

    async def remove_and_add_a_user():
        for others, status in (([], 401), (["visitor"], 200)):
            gateway.write_users(others)
            got = (await visitor.post("tools/list", {})).status_code
            check(got == status, f"just after an edit, a visitor got {got} and not {status}")

    async def restart_the_gateway(how):
        await gateway.stop(how)
        await gateway.start(http)

    mild = [(f.__name__, f) for f in (restart_a_server, reload_the_config, remove_and_add_a_user)]
    faults = [
        fault
        for how in (signal.SIGTERM, signal.SIGKILL)
        for fault in (
            *mild,
            *mild,
            (f"restart after {how.name}", partial(restart_the_gateway, how)),
        )
    ]
    for name, fault in itertools.cycle(faults):
        await trio.sleep(FAULT_INTERVAL)
        if trio.current_time() >= until:
            return
        await fault()
        counts[f"faults: {name.replace('_', ' ')}"] += 1


def audit(gateway, users):
    ran = collections.Counter(tuple(line.split()[:2]) for line in gateway.journal.open())
    check(max(ran.values()) == 1, f"ran twice: {[call for call, n in ran.items() if n > 1][:5]}")
    check(all(tool != "wipe" for tool, _ in ran), "a denied tool ran")
    lines = map(json.loads, gateway.log.read_text().splitlines())
    logged = collections.Counter(line.get("user") for line in lines if line.get("outcome") == "ok")
    for user in users:
        check(all(("write", id) in ran for id in user.answered), f"{user.name}: a call never ran")
        due = sum(not {g, g + 1} & gateway.killed for g in user.answered.values())
        check(logged[user.name] >= due, f"{user.name}: {logged[user.name]} of {due} were logged")
    check("Traceback" not in (said := (gateway.folder / "stderr").read_text()), said[-3000:])
    counts["calls that succeeded"] = sum(len(user.answered) for user in users)


async def soak(folder, size, seconds):
    gateway = Gateway(folder, [f"user{n}" for n in range(size)])
    async with contextlib.AsyncExitStack() as stack:
        new_client = partial(httpx2.AsyncClient, timeout=DEADLINE, trust_env=False)
        http = await stack.enter_async_context(new_client())
        users = []
        for n, name in enumerate(gateway.names):
            own = await stack.enter_async_context(new_client())
            users.append(User(name, gateway, own, (LEGACY, MODERN)[n % 2], has_key=n % 5 == 0))

        async def everyone(action, *arguments):
            async with trio.open_nursery() as nursery:
                for user in users:
                    nursery.start_soon(action, user, *arguments)

        try:
            await gateway.start(http)
            await everyone(User.greet)
            await everyone(User.recover)
            print("at the start: {} MiB resident, {} descriptors".format(*gateway.footprint()))
            until = trio.current_time() + seconds
            async with trio.open_nursery() as nursery:
                nursery.start_soon(cause_faults, gateway, http, until)
                await everyone(User.work, until)
            await everyone(User.recover)
            print("at the end: {} MiB resident, {} descriptors".format(*gateway.footprint()))
            await gateway.stop(signal.SIGTERM)
        finally:
            gateway.process.kill()
    check(not (left := gateway.servers_left()), f"{left} servers outlived the gateway")
    audit(gateway, users)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--users", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=120)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        trio.run(soak, Path(folder), given.users, given.seconds)
    print(*(f"{n:7} {what}" for what, n in sorted(counts.items())), sep="\n")
    print(f"{len(problems)} problems", *problems[:20], sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
