"""Nothing acknowledged is lost, nothing deleted remains, and no call runs twice."""

import collections
import sqlite3
from functools import partial

import pytest
import trio
import trio.testing

from tests.agent.test_store_service import held_by, statements  # noqa: F401
from tests.agent.test_stores import sql
from tests.support.claude import PlainStore
from tests.support.store_machine import Machine
from trio_mcp_host import SqliteSessionStore, delete_session_via_store

SEEDS = range(4)


def run(function, seed, monkeypatch):
    monkeypatch.setattr(trio._core._run, "_ALLOW_DETERMINISTIC_SCHEDULING", True)
    trio._core._run._r.seed(seed)
    trio.run(function, clock=trio.testing.MockClock(autojump_threshold=0))


def test_on_a_store_with_only_append_and_load(monkeypatch):
    events = collections.Counter()
    for seed in SEEDS:
        store = PlainStore()
        machine = Machine(lambda store=store: store, seed)
        run(machine.run, seed, monkeypatch)
        events += machine.events
    assert min(events[kind] for kind in ("completed", "store_error", "cancelled", "paid")) > 10


@pytest.mark.usefixtures("statements")
def test_on_sqlite(monkeypatch):
    def connect(*arguments, connect=sqlite3.connect, **more):
        database = connect(*arguments, **more)
        if machine.is_full:
            database.execute("PRAGMA max_page_count = 1")  # No more than it has.
        return database

    async def run_and_check():
        await machine.run()
        store = machine.make_store()
        assert machine.deleted.isdisjoint(
            id for [id] in sql(store, "SELECT session_id FROM entries")
        )
        for secret in dict.fromkeys(machine.secrets.values()):
            for id in (id for id, its in machine.secrets.items() if its == secret):
                await delete_session_via_store(store, id)
            assert secret.encode() not in held_by(store)
        assert sql(store, "PRAGMA integrity_check") == [("ok",)]

    monkeypatch.setattr(sqlite3, "connect", connect)
    events = collections.Counter()
    for seed in SEEDS:
        machine = Machine(partial(SqliteSessionStore, f"{seed}.sqlite3"), seed, fills_itself=True)
        run(run_and_check, seed, monkeypatch)
        events += machine.events
    assert min(events[kind] for kind in ("completed", "store_error", "cancelled", "paid")) > 10
    assert events["deleted"] > 1
