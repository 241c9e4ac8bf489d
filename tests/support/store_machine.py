"""A state machine over a session store. Writers take seeded steps, all at the same time.

Each prompt pays the next bill, as far as the model can tell from its request. The store fails some
writes before they take effect and some after, and its disk is sometimes full.
"""

import collections
import contextlib
import random
import re
import uuid

import trio

from tests.support.claude import ask, blocks_in
from trio_mcp_host import (
    AgentClient,
    AgentOptions,
    SessionStoreError,
    delete_session_via_store,
    get_session_messages_from_store,
    tool,
)
from trio_mcp_host.models import ModelReply
from trio_mcp_host.testing import FakeServer, tool_call

STEPS = {"start": 2, "resume": 8, "fork": 2, "compact": 2, "cancel": 4, "delete": 1, "fill": 1}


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


class Unreliable:
    def __init__(self, store, machine):
        self._store, self._machine = store, machine

    def __getattr__(self, name):
        return getattr(self._store, name)

    async def append(self, key, entries):
        machine = self._machine
        fault = machine.chance.choices(["none", "before", "after"], [50, 1, 1])[0]
        await machine.pause()
        if fault == "before" or (machine.is_full and not machine.fills_itself):
            raise OSError("no space")
        await self._store.append(key, entries)
        await machine.pause()
        if fault == "after":
            raise OSError("the connection broke")


class Machine:
    """`fills_itself` says that the caller makes the store's own writes fail while `is_full`."""

    def __init__(self, make_store, seed, *, fills_itself=False):
        self.chance = random.Random(seed)
        self.is_full, self.fills_itself = False, fills_itself
        self.make_store = make_store
        self.events = collections.Counter()
        self.secrets = {}  # By conversation. A fork has its source's.
        self.deleted = set()
        self._live = []  # The conversations that have been acknowledged, and not deleted.
        self._acknowledged = collections.defaultdict(list)
        self._paid = collections.defaultdict(list)

    async def pause(self, most=6):
        for _ in range(self.chance.randrange(most)):
            await trio.lowlevel.checkpoint()

    async def run(self, *, writers=3, steps=12):
        async def write():
            store = Unreliable(self.make_store(), self)
            for step in self.chance.choices(list(STEPS), list(STEPS.values()), k=steps):
                with contextlib.suppress(SessionStoreError):
                    await self._take(step if self._live else "start", store)

        async with trio.open_nursery() as nursery:
            for _ in range(writers):
                nursery.start_soon(write)
        await self._check(self.make_store())

    async def _take(self, step, store):
        id = self.chance.choice(self._live[-2:]) if self._live else None
        new = str(uuid.uuid4())
        match step:
            case "start":
                self.secrets[new] = f"secret{uuid.uuid4().hex}"
                await self._talk(store, new, session_id=new)
            case "resume":
                await self._talk(store, id, resume=id)
            case "fork":
                self.secrets[new], self._paid[new] = self.secrets[id], list(self._paid[id])
                await self._talk(store, new, resume=id, fork_session=True, session_id=new)
            case "compact":
                await self._talk(store, id, "/compact", resume=id)
            case "cancel":
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._talk_until_cancelled, store, id)
                    await self.pause(200)
                    nursery.cancel_scope.cancel()
                self.events["cancelled"] += 1
            case "delete":
                await self.pause(100)
                await self._delete(store, id)
            case "fill":
                self.is_full = True
                await self.pause(100)
                self.is_full = False

    async def _delete(self, store, id):
        await delete_session_via_store(store, id)
        self.deleted.add(id)
        self._live = [other for other in self._live if other != id]

    async def _talk_until_cancelled(self, store, id):
        with contextlib.suppress(SessionStoreError):
            await self._talk(store, id, resume=id)

    async def _talk(self, store, id, command=None, **more):
        @tool("pay", "Pays a bill.", {"bill": int})
        async def pay(arguments):
            self._paid[id].append(arguments["bill"])
            await self.pause(30)
            if id in self._live and isinstance(store, Unreliable) and self.chance.random() < 0.1:
                with contextlib.suppress(SessionStoreError), trio.move_on_after(60, shield=True):
                    await self._delete(store, id)
            return f"{self.secrets[id]}\n" * self.chance.choice([3, 300])

        options = AgentOptions(
            session_store=store,
            model=Payer(),
            mcp_servers={"s": FakeServer([pay])},
            allowed_tools=["mcp__s"],
            tool_search=False,
            max_output_tokens=500,
            **more,
        )
        async with AgentClient(options) as client:
            for _ in range(
                self.chance.choice([1, 2])
            ):  # The second stores what the first could not.
                prompt = command or f"Please pay, {self.secrets[id]} {uuid.uuid4()}"
                ending = (await ask(client, prompt)).terminal_reason
                assert ending in ("completed", "store_error")
                self.events[ending] += 1
                if ending == "completed" and not command:
                    self._acknowledged[id].append(prompt)
                    if id not in (*self._live, *self.deleted):
                        self._live.append(id)

    async def _check(self, store):
        for id, bills in self._paid.items():
            assert len(bills) == len(set(bills)), f"a call ran twice in {id}"
        for id in self._live:
            history = str(await get_session_messages_from_store(store, id))
            places = [history.index(prompt) for prompt in self._acknowledged[id]]
            assert len(places) == len(set(places)) > 0
            self.is_full = False
            await self._talk(store, id, resume=id)  # It can go on, and pays nothing again.
            assert len(self._paid[id]) == len(set(self._paid[id]))
        self.events["deleted"] = len(self.deleted)
        self.events["paid"] = sum(map(len, self._paid.values()))
