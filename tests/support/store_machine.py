"""A state machine over a session store, whose writers are processes that all work at once.

    python -m tests.support.store_machine sqlite|postgres|plain PATH_OR_URL [SEED] [SCALE]

It hands out seeded steps until each kind of event has happened often enough, and then checks the
store against what the writers reported. It is a program of its own so that it can fork, which
replaces a killed writer in milliseconds.
"""

import collections
import json
import multiprocessing.connection
import os
import random
import runpy
import signal
import subprocess
import sys
import uuid
from functools import partial

import jsonschema  # noqa: F401 - Loaded once here, and not in each writer.
import mcp.types  # noqa: F401
import regex  # noqa: F401
import trio

from tests.support.outside import ROOT
from tests.support.store_writer import SharedPlainStore, Writer
from trio_mcp_host import SqliteSessionStore, get_session_messages_from_store
from trio_mcp_host._agent.stores.journal import Journal
from trio_mcp_host._agent.stores.project import Project

WRITERS = 3
STEPS = {"start": 2, "resume": 8, "fork": 3, "compact": 1, "delete": 1}
ENDINGS = {None: 4, "cancel": 3, "kill": 1}
ENOUGH = {"completed": 11, "store_error": 11, "cancelled": 11, "paid": 11, "killed": 4, "fork": 4}
ENOUGH |= {"full": 2, "deleted": 2}
MOST_STEPS = 1000
DEADLINE = 100
FORKING = multiprocessing.get_context("fork")


def run_machine(kind, location, scale=1):
    """Return the `secrets` by conversation, and the ids that were `deleted`."""
    command = [sys.executable, "-m", __name__, kind, str(location), "0", str(scale)]
    env = os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": os.getcwd()}
    return json.loads(subprocess.check_output(command, env=env, timeout=2 * DEADLINE))


class Machine:
    def __init__(self, make_store, seed):
        self.events = collections.Counter()
        self.secrets = {}  # By conversation. A fork has its source's.
        self.deleted = set()
        self._make_store = make_store
        self._chance = random.Random(seed)
        self._is_full = FORKING.RawValue("b", False)
        self._writers = {}  # Each process, by its pipe.
        self._busy = {}  # The command that each is carrying out, by its pipe.
        self._opened = []
        self._doomed = set()  # A deletion of these has begun, and may or may not have ended.
        self._acknowledged = collections.defaultdict(list)
        self._paid = collections.defaultdict(list)

    def run(self, scale):
        enough = collections.Counter({kind: count * scale for kind, count in ENOUGH.items()})
        if not hasattr(self._make_store(), "delete"):
            del enough["deleted"]
        for _ in range(WRITERS):
            self._start_writer()
        while missing := enough - self.events:
            assert self.events["done"] < MOST_STEPS * scale, f"too few of {missing}"
            self._is_full.value = self._chance.random() < (0.5 if self._is_full.value else 0.06)
            self.events["full"] += self._is_full.value
            self._take_a_step()
        self._wait(until_busy=0)
        self._is_full.value = False
        for id in self._live():  # Each can go on, and pays nothing again.
            before = len(self._acknowledged[id])
            self._send("check", id)
            self._wait(until_busy=0)
            assert len(self._acknowledged[id]) > before, f"{id} cannot be resumed"
        for pipe, process in self._writers.items():
            pipe.send(None)
            process.join(DEADLINE)
            assert process.exitcode == 0
        trio.run(self._check, self._make_store())

    def _live(self):
        return [id for id in self._acknowledged if id not in self._doomed]

    def _start_writer(self):
        def serve():
            for pipe in self._writers:  # So that each writer sees the end of this process.
                pipe.close()
            Writer(self._make_store(), theirs, self._is_full).serve()

        ours, theirs = FORKING.Pipe()
        self._writers[ours] = FORKING.Process(target=serve, daemon=True)
        self._writers[ours].start()
        theirs.close()

    def _take_a_step(self):
        [step], [ending] = (self._chance.choices([*o], [*o.values()]) for o in (STEPS, ENDINGS))
        step = step if self._live() else "start"
        id = source = self._chance.choice(self._live()[-2:] or [None])
        if step in ("start", "fork"):
            id = str(uuid.uuid4())
            self.secrets[id] = (
                self.secrets[source] if step == "fork" else f"secret{uuid.uuid4().hex}"
            )
            self._paid[id] = list(self._paid[source]) if step == "fork" else []
        elif step == "delete":  # Perhaps one whose first append is still on its way.
            id = self._chance.choice(self._opened[-3:])
        self._send(step, id, source, ending)
        self._wait(until_busy=WRITERS - 1)

    def _send(self, step, id, source=None, ending=None):
        pipe = next(pipe for pipe in self._writers if pipe not in self._busy)
        command = {"step": step, "id": id, "source": source, "secret": self.secrets[id]}
        self._busy[pipe] = command | {"ending": ending, "seed": self._chance.random()}
        self.events[step] += 1
        pipe.send(self._busy[pipe])

    def _wait(self, until_busy):
        while len(self._busy) > until_busy:
            ready = multiprocessing.connection.wait(self._busy, DEADLINE)
            assert ready, f"these hang: {list(self._busy.values())}"
            for pipe in ready:
                try:
                    self._record(pipe, *pipe.recv())
                except EOFError:
                    self._replace(pipe)

    def _replace(self, pipe):
        process, command = self._writers.pop(pipe), self._busy.pop(pipe)
        pipe.close()
        process.join(DEADLINE)
        assert (process.exitcode, command["ending"]) == (-signal.SIGKILL, "kill"), command
        self.events["killed"] += 1
        self._start_writer()

    def _record(self, pipe, event, id=None, detail=None):
        self.events[event] += 1
        match event:
            case "done":
                del self._busy[pipe]
            case "opened":
                self._opened.append(id)
            case "completed" if detail != "/compact":
                self._acknowledged[id].append(detail)
            case "paid":
                assert detail not in self._paid[id], f"a call ran twice in {id}"
                self._paid[id].append(detail)
            case "deleting":
                self._doomed.add(id)
            case "deleted":
                self.deleted.add(id)

    async def _check(self, store):
        for id in self._live():
            history = str(await get_session_messages_from_store(store, id))
            assert all(history.count(prompt) == 1 for prompt in self._acknowledged[id]), id
        project = Project(store, None)
        for id in self.deleted:
            assert not await project.load(id), f"{id} has come back"
        # Even one that was never acknowledged, such as a killed fork, is whole or absent.
        for id in self.secrets.keys() - self._doomed:
            for entry in await project.history(id) if await project.load(id) else []:
                if entry["type"] == "saved":
                    text = await Journal(project, id).fetch(entry["path"])
                    assert self.secrets[id] in (text or ""), f"{id} lacks a saved result"


def main(kind, location, seed=0, scale=1):
    if kind == "postgres":
        store = runpy.run_path(str(ROOT / "examples/postgres/store.py"))["PostgresSessionStore"]
    else:
        store = {"sqlite": SqliteSessionStore, "plain": SharedPlainStore}[kind]
    machine = Machine(partial(store, location), int(seed))
    machine.run(float(scale))
    print(dict(machine.events), file=sys.stderr)
    print(json.dumps({"secrets": machine.secrets, "deleted": list(machine.deleted)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
