"""One process of `store_machine.py`. It takes steps on command, and reports what it was told.

Each prompt pays the next bill, as far as the model can tell from its request. The store fails some
writes before they take effect and some after, and its disk is sometimes full.
"""

import contextlib
import json
import os
import random
import re
import signal
import sqlite3
import threading
import uuid

import trio

from tests.support.claude import ask, blocks_in
from trio_mcp_host import (
    AgentClient,
    AgentOptions,
    SessionStoreError,
    SqliteSessionStore,
    delete_session_via_store,
    tool,
)
from trio_mcp_host.models import ModelReply
from trio_mcp_host.testing import FakeServer, tool_call

LONGEST_FUSE = 0.003  # Seconds from the start of a write to a kill or a cancellation.


class Payer:
    """Pays the first bill that has certainly not been paid. A summary says which that is."""

    async def reply(self, request, on_event=None):
        await trio.lowlevel.checkpoint()
        text = str(request.messages)
        results = re.findall(r"of call bill(\d+)-\w+: (.{70})", text)
        for block in blocks_in(request.messages, "tool_result"):
            results.append((re.match(r"bill(\d+)", block["tool_use_id"])[1], str(block["content"])))
        unpaid = [int(bill) + 1 for bill, result in results if "did not run" not in result]
        bill = max([0, *unpaid, *map(int, re.findall(r"Next is bill (\d+)", text))])
        if request.tools and "Please pay" in str(request.messages[-1]):
            call = tool_call("mcp__s__pay", bill=bill) | {"id": f"bill{bill}-{uuid.uuid4().hex}"}
            return ModelReply(content=[call])
        return ModelReply(content=[{"type": "text", "text": f"Next is bill {bill}."}])


class SharedPlainStore:
    """Only `append` and `load`, for several processes. It keeps repeats, and checks nothing."""

    def __init__(self, path):
        self._path = path

    async def append(self, key, entries):
        await self._run("INSERT INTO batches VALUES (?, ?)", key, json.dumps(entries))

    async def load(self, key):
        rows = await self._run("SELECT entries FROM batches WHERE key = ? ORDER BY rowid", key)
        return [entry for [batch] in rows for entry in json.loads(batch)] or None

    async def _run(self, statement, key, *values):
        def run():
            with contextlib.closing(
                sqlite3.connect(self._path, timeout=60, isolation_level=None)
            ) as file:
                file.execute("CREATE TABLE IF NOT EXISTS batches (key, entries)")
                return file.execute(statement, [str(sorted(key.items())), *values]).fetchall()

        return await trio.to_thread.run_sync(run)


class Unreliable:
    def __init__(self, store, writer):
        self._store, self._writer = store, writer

    def __getattr__(self, name):
        return getattr(self._store, name)

    async def append(self, key, entries):
        writer = self._writer
        writer.count_down()
        odds = [50, 1, 1] if writer.has_faults else [1, 0, 0]
        [fault] = writer.chance.choices(["none", "before", "after"], odds)
        is_full = writer.is_full.value and not isinstance(self._store, SqliteSessionStore)
        if fault == "before" or is_full:
            raise OSError("no space")
        await self._store.append(key, entries)
        if fault == "after":
            raise OSError("the connection broke")


class Writer:
    def __init__(self, store, pipe, is_full):
        self.is_full, self._pipe = is_full, pipe
        self._store = Unreliable(store, self)

    def serve(self):
        def connect(*arguments, connect=sqlite3.connect, **more):
            database = connect(*arguments, **more)
            database.execute("PRAGMA secure_delete = OFF")  # As upstream's default is.
            database.execute("PRAGMA synchronous = OFF")  # For speed. A kill needs no sync.
            database.set_authorizer(
                lambda _, name, *rest: sqlite3.SQLITE_IGNORE * (name == "synchronous")
            )
            if self.is_full.value:
                database.execute("PRAGMA max_page_count = 1")  # No more than it has.
            return database

        sqlite3.connect = connect
        trio.run(self._serve)

    async def _serve(self):
        while command := await trio.to_thread.run_sync(self._pipe.recv):
            await self._take(**command)
            self._report("done")

    def _report(self, *event):
        self._pipe.send(event)

    async def _take(self, step, id, source, secret, ending, seed):
        self.chance, self.has_faults = random.Random(seed), step != "check"
        self._ending = ending
        self._writes_left = self.chance.randrange(3 if step in ("start", "fork") else 6)
        with trio.CancelScope() as self._scope, contextlib.suppress(SessionStoreError):
            if step == "delete":
                self._writes_left = 0
                self.count_down()
                await self._delete(id)
            elif step in ("start", "fork"):
                more = {"resume": source, "fork_session": True} if step == "fork" else {}
                await self._talk(step, id, secret, session_id=id, **more)
            else:
                await self._talk(step, id, secret, resume=id)
        if self._scope.cancelled_caught:
            self._report("cancelled")
        if ending == "kill":
            die()

    def count_down(self):
        self._writes_left -= 1
        if self._writes_left == -1:
            delay = self.chance.random() * LONGEST_FUSE
            if self._ending == "kill":
                threading.Timer(delay, die).start()
            elif self._ending == "cancel":
                self._scope.deadline = trio.current_time() + delay

    async def _delete(self, id):
        if hasattr(self._store, "delete"):
            self._report("deleting", id)
            await delete_session_via_store(self._store, id)
            self._report("deleted", id)

    async def _talk(self, step, id, secret, **more):
        async def sometimes_delete(odds):
            if self.has_faults and self.chance.random() < odds:
                with contextlib.suppress(SessionStoreError):
                    await self._delete(id)

        @tool("pay", "Pays a bill.", {"bill": int})
        async def pay(arguments):
            self._report("paid", id, arguments["bill"])
            await sometimes_delete(0.05)
            return f"{secret}\n" * self.chance.choice([3, 300])

        options = AgentOptions(
            session_store=self._store,
            model=Payer(),
            mcp_servers={"s": FakeServer([pay])},
            allowed_tools=["mcp__s"],
            tool_search=False,
            max_output_tokens=500,
            **more,
        )
        async with AgentClient(options) as client:
            self._report("opened", id)
            for _ in range(self.chance.choice([1, 2])):  # The second stores what the first did not.
                prompt = "/compact" if step == "compact" else f"Please pay, {secret} {uuid.uuid4()}"
                ending = (await ask(client, prompt)).terminal_reason
                assert ending in ("completed", "store_error")
                self._report(ending, id, prompt)
                if ending == "store_error" and step == "start":
                    await sometimes_delete(0.5)


def die():
    os.kill(os.getpid(), signal.SIGKILL)
