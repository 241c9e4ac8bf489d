"""What a service needs of a store: owners, deletion, a full disk, load and long histories."""

import contextlib
import itertools
import json
import random
import shutil
import sqlite3
import subprocess
import sys
import threading
import uuid
from functools import partial
from pathlib import Path

import pytest
import trio
import trio.testing

from tests.agent.test_stores import ID, OTHER, STORED, options, said, sql, talk
from tests.support.agents import constant
from tests.support.claude import Claude, PlainStore, ask
from tests.support.processes import python_process
from trio_mcp_host import (
    AgentClient,
    SessionStoreError,
    SqliteSessionStore,
    delete_session_via_store,
    get_session_messages_from_store,
    list_sessions_from_store,
    tool,
)
from trio_mcp_host.testing import FakeServer, ScriptedModel, tool_call


class DeletingStore(PlainStore):
    """All of the SDK's methods that we call, and no check of any parent."""

    async def list_sessions(self, project_key):
        keys = (dict(key) for key in self.lists)
        ids = [k["session_id"] for k in keys if k["project_key"] == project_key and len(k) == 2]
        return [{"session_id": id, "mtime": mtime} for mtime, id in enumerate(ids)]

    async def delete(self, key):
        self.lists = {k: its for k, its in self.lists.items() if not set(key.items()) <= set(k)}


@pytest.fixture
def sqlite(tmp_path):
    return SqliteSessionStore(tmp_path / "sessions.sqlite3")


@pytest.fixture(params=["sqlite", "plain"])
def deleting(request, sqlite):
    return sqlite if request.param == "sqlite" else DeletingStore()


@pytest.fixture
def statements(monkeypatch):
    """All SQL that runs, on an SQLite whose `secure_delete` is off by default, as upstream's is."""
    ran = []

    def traced(*arguments, connect=sqlite3.connect, **more):
        database = connect(*arguments, **more)
        database.execute("PRAGMA secure_delete = OFF")
        database.execute("PRAGMA synchronous = OFF")  # For speed, and it stays so.
        database.set_authorizer(
            lambda _, name, *rest: sqlite3.SQLITE_IGNORE * (name == "synchronous")
        )
        database.set_trace_callback(ran.append)
        return database

    monkeypatch.setattr(sqlite3, "connect", traced)
    return ran


def key(name):
    return {"project_key": "p", "session_id": str(name)}


def held_by(store):
    if isinstance(store, PlainStore):
        return json.dumps(list(store.lists.values())).encode()
    return b"".join(path.read_bytes() for path in store.path.parent.glob(f"{store.path.name}*"))


async def test_folders_with_similar_names_keep_their_conversations_apart(
    autojump_clock, deleting, tmp_path
):
    ann, other = tmp_path / "ann_lee", tmp_path / "ann.lee"
    ann.mkdir()
    other.mkdir()
    await talk(deleting, session_id=ID, cwd=ann)
    await talk(deleting, session_id=OTHER, cwd=other)
    for folder, id in ((ann, ID), (other, OTHER)):
        assert [s.session_id for s in await list_sessions_from_store(deleting, folder, 1)] == [id]
        assert await list_sessions_from_store(deleting, folder, offset=1) == []
    with pytest.raises(SessionStoreError, match="no conversation"):
        await get_session_messages_from_store(deleting, ID, other)
    for fork in (False, True):
        with pytest.raises(SessionStoreError, match="no conversation"):
            await talk(deleting, resume=ID, cwd=other, fork_session=fork)
    await delete_session_via_store(deleting, ID, other)
    assert len(await get_session_messages_from_store(deleting, ID, ann)) == 2


async def test_a_conversation_deleted_during_a_call_leaves_nothing(
    autojump_clock, statements, deleting
):
    @tool("big", "Gives much.", {})
    async def big(arguments):
        await delete_session_via_store(deleting, ID)
        return "private\n" * 50_000

    call, server = tool_call("mcp__s__big"), FakeServer([big])
    model = await talk(deleting, call, prompt="private", session_id=ID, server=server)
    assert "deleted elsewhere" in model.result.result
    assert b"private" not in held_by(deleting)
    assert await list_sessions_from_store(deleting) == []


class Intercepted:
    """Runs `around(method, key, call)` in place of each write."""

    def __init__(self, store, around):
        self._store, self._around = store, around

    def __getattr__(self, name):
        return getattr(self._store, name)

    async def append(self, key, entries):
        await self._around("append", key, partial(self._store.append, key, entries))

    async def delete(self, key):
        await self._around("delete", key, partial(self._store.delete, key))


@pytest.mark.parametrize("lands", [True, False])
@pytest.mark.parametrize("deleted", ["before the repeat", "during the repeat", "never"])
async def test_a_first_append_that_was_not_acknowledged_cannot_undo_a_deletion(
    autojump_clock, deleting, lands, deleted
):
    async def around(method, key, call):
        if method == "append" and "subpath" not in key:
            if is_slow:
                if lands:
                    await call()
                await trio.sleep_forever()
            if deleted == "during the repeat" and next(repeats) == 0:
                await delete_session_via_store(deleting, ID)
        await call()

    store, is_slow, repeats = Intercepted(deleting, around), True, itertools.count()
    given = options(store, Claude(["Done."]), session_id=ID, load_timeout_ms=1000)
    async with AgentClient(given) as client:
        assert (await ask(client, "private")).terminal_reason == "store_error"
        is_slow = False
        if deleted == "before the repeat":
            await delete_session_via_store(deleting, ID)
        assert (await ask(client)).is_error == (deleted != "never")
    assert (b"private" in held_by(deleting)) == (deleted == "never")
    if deleted != "never":
        await talk(deleting, prompt="Anew", session_id=ID)
        assert await said(deleting) == ["Anew", "Done."]


async def test_a_deletion_waits_for_a_first_append_that_is_being_committed(sqlite, monkeypatch):
    def connect(*arguments, connect=sqlite3.connect, **more):
        database = connect(*arguments, **more)
        database.set_trace_callback(lambda text: "EXCLUSIVE" in text and other.commit())
        return database

    await sqlite.append(key("other"), [{}])
    sql(sqlite, "DELETE FROM entries")
    with contextlib.closing(sqlite3.connect(sqlite.path, check_same_thread=False)) as other:
        other.execute("INSERT INTO entries VALUES (NULL, 'p', 'late', '', NULL, 0, '{}')")
        monkeypatch.setattr(sqlite3, "connect", connect)
        await sqlite.delete(key("late"))
        other.commit()
    assert await sqlite.load(key("late")) is None


async def check_that_a_deletion_spares_a_folder_that_has_just_taken_the_id(store, tmp_path):
    async def around(method, key, call):
        await talk(store, session_id=ID, cwd=ann)
        await call()

    (ann := tmp_path / "ann_lee").mkdir()
    await delete_session_via_store(Intercepted(store, around), ID, tmp_path / "ann.lee")
    assert len(await get_session_messages_from_store(store, ID, ann)) == 2


async def test_a_deletion_checks_the_folder_in_its_transaction(autojump_clock, sqlite, tmp_path):
    await check_that_a_deletion_spares_a_folder_that_has_just_taken_the_id(sqlite, tmp_path)


async def test_a_cancelled_append_that_waited_for_the_lock_does_not_land(sqlite, monkeypatch):
    """Or it could land after another process had deleted the conversation."""
    await sqlite.append(key("other"), [{}])
    began, go_on = threading.Event(), threading.Event()

    def slow(*arguments, connect=sqlite3.connect, **more):
        began.set()
        go_on.wait(60)
        return connect(*arguments, **more)

    monkeypatch.setattr(sqlite3, "connect", slow)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(sqlite.append, key("late"), [{}])
        await trio.to_thread.run_sync(began.wait, 60)
        nursery.cancel_scope.cancel()
    go_on.set()
    assert await sqlite.load(key("late")) is None


@pytest.mark.parametrize("seed", range(3))
async def test_no_copy_of_deleted_text_stays_in_the_file(autojump_clock, statements, sqlite, seed):
    """Rows of many conversations share each page."""
    chance = random.Random(seed)
    for _ in range(600):
        number, size = chance.randrange(20), chance.choice([3, 10, 30, 100, 600])
        await sqlite.append(key(number), [{"text": f"<secret{number}>" * size}])
    full_size = sqlite.path.stat().st_size
    for number in range(20):
        assert await sqlite.load(key(number))
        await sqlite.delete(key(number))
        assert f"<secret{number}>".encode() not in held_by(sqlite)
    assert sqlite.path.stat().st_size < full_size / 10
    assert statements.count("VACUUM") < 10


async def test_a_file_of_the_first_release_is_rebuilt_whole_at_its_first_deletion(autojump_clock):
    store = SqliteSessionStore(shutil.copy(STORED / "sessions.sqlite3", "."))
    query = "SELECT * FROM entries WHERE entry != ''"
    rows = sql(store, query)
    await store.delete({"project_key": rows[0][1], "session_id": rows[0][2]})
    assert sql(store, query) == [row for row in rows if row[2] != rows[0][2]] != []
    assert (sql(store, "PRAGMA auto_vacuum"), sql(store, "PRAGMA user_version")) == ([(1,)], [(1,)])


async def test_an_append_syncs_the_folder_of_its_journal(autojump_clock, sqlite, monkeypatch):
    class Watched(sqlite3.Connection):
        def close(self):
            levels.extend(self.execute("PRAGMA synchronous").fetchone())
            super().close()

    levels = []
    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=Watched))
    await sqlite.append(key(0), [{}])
    assert levels == [3]  # EXTRA
    assert sql(sqlite, "PRAGMA journal_mode") == [("delete",)]


ON_A_FULL_DISK = """
import contextlib, sys, trio
from trio_mcp_host import SessionStoreError, SqliteSessionStore

async def main(size, count):
    store, key = SqliteSessionStore("disk/s"), lambda n: {"project_key": "p", "session_id": n}
    for name in "abc":
        await store.append(key(name), [{"text": f"<{name}>" * size}] * count)
    with contextlib.suppress(OSError), open("disk/filler", "wb", buffering=0) as filler:
        while filler.write(bytes(4096)):
            pass
    try:
        await store.append(key("d"), [{}])
    except SessionStoreError as error:
        print(error)
    await store.delete(key("b"))
    assert b"<b>" not in store.path.read_bytes() and not await store.load(key("b"))
    await store.append(key("d"), [{"text": "<d>" * size}] * (count // 2))
    print([len(await store.load(key(name))) for name in "acd"])

trio.run(main, *map(int, sys.argv[1:]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("size", "count"), [(100, 3000), (200_000, 2)])
def test_on_a_full_disk_a_conversation_can_be_deleted_to_make_room(size, count):
    Path("disk").mkdir()
    mount = 'mount -t tmpfs -o size=10m disk disk && exec "$@"'
    command = ["unshare", "-Urm", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*command, "true"], check=False).returncode:
        pytest.skip("a small disk cannot be mounted here")
    program = [sys.executable, "-c", ON_A_FULL_DISK, str(size), str(count)]
    output = subprocess.check_output([*command, *program], text=True, timeout=100)
    assert output.endswith(f"disk is full\n{[count, count, count // 2]}\n")


async def test_a_write_gets_in_during_long_loads(sqlite):
    await sqlite.append(key("long"), [{"n": n} for n in range(3000)])
    finished = []

    async def load():
        assert await SqliteSessionStore(sqlite.path).load(key("long")) == [
            {"n": n} for n in range(3000)
        ]
        finished.append("load")

    async with trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(load)
        await trio.lowlevel.checkpoint()
        await sqlite.append(key("short"), [{}])
        finished.append("append")
    assert finished[0] == "append"


async def test_a_load_that_a_deletion_overtakes_gives_no_part_of_the_conversation(sqlite):
    await sqlite.append(key(0), [{"n": n} for n in range(3000)])
    async with trio.open_nursery() as nursery:
        nursery.start_soon(sqlite.delete, key(0))
        assert await sqlite.load(key(0)) is None


async def test_those_who_wait_for_a_locked_file_take_none_of_trios_threads(sqlite):
    await sqlite.append(key("first"), [{}])
    with contextlib.closing(sqlite3.connect(sqlite.path)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        async with trio.open_nursery() as nursery:
            for number in range(600):
                nursery.start_soon(SqliteSessionStore(sqlite.path).append, key(number), [{}])
            await trio.testing.wait_all_tasks_blocked()
            assert trio.to_thread.current_default_thread_limiter().borrowed_tokens == 0
            nursery.cancel_scope.cancel()
    assert len(await sqlite.list_sessions("p")) == 1


async def test_appends_share_a_commit_and_one_that_is_refused_costs_no_other(statements, sqlite):
    async def append(number):
        entries = [{"n": number}, {"parent": "unknown" if number % 2 else None}]
        with pytest.raises(SessionStoreError) if number % 2 else contextlib.nullcontext():
            await sqlite.append(key(number), entries)

    async with trio.open_nursery() as nursery:
        for number in range(100):
            nursery.start_soon(append, number)
    assert sql(sqlite, "SELECT count(*), total(session_id % 2) FROM entries") == [(100, 0)]
    assert statements.count("COMMIT") < 10


async def compacted(store, prompts):
    """A conversation whose first prompt saved a result, and which has been compacted twice."""
    script = [tool_call("mcp__s__big"), *["Said."] * (prompts + 4)]
    server = FakeServer([constant("big", "hay\n" * 50_000 + "needle")])
    async with AgentClient(options(store, ScriptedModel(script), server, session_id=ID)) as client:
        for prompt in [*["Old"] * prompts, "/compact", "Middle", "/compact", "New"]:
            assert not (await ask(client, prompt)).is_error


async def test_a_resume_reads_nothing_that_has_been_compacted(autojump_clock, sqlite):
    await compacted(sqlite, 3)
    sql(
        sqlite,
        "UPDATE entries SET entry = 'unreadable' WHERE entry LIKE '%\"prompt\"%Middle%'"
        " AND entry NOT LIKE '%compaction%'",
    )
    for more in ({"resume": ID}, {"continue_conversation": True, "fork_session": True}):
        assert "New" in str((await talk(sqlite, **more)).requests[0].messages)
    with pytest.raises(SessionStoreError, match="damaged"):
        await said(sqlite)


async def test_a_fork_copies_what_can_be_sent_and_every_saved_result(autojump_clock, deleting):
    await compacted(deleting, 3)
    path = str(await get_session_messages_from_store(deleting, ID)).split("whole in ")[1]
    read = tool_call("ReadToolOutput", path=path.split("\\n")[0], pattern="needle")
    third = str(uuid.UUID(int=3))
    first = await talk(deleting, resume=ID, fork_session=True, session_id=OTHER)
    assert first.requests[0].messages == (await talk(deleting, resume=ID)).requests[0].messages
    await delete_session_via_store(deleting, ID)
    second = await talk(deleting, read, resume=OTHER, fork_session=True, session_id=third)
    assert "50001\\tneedle" in str(second.requests[-1].messages[-1])
    assert await said(deleting, OTHER) == ["New", "Said.", "Go.", "Done."]
    assert [session.summary for session in await list_sessions_from_store(deleting)] == ["Old"] * 2


async def test_a_fork_is_whole_or_absent_after_each_write(autojump_clock, deleting):
    """So a kill finds it in one of those states."""

    async def around(method, key, call):
        await call()
        fork = {"project_key": key["project_key"], "session_id": OTHER}
        if await deleting.load(fork):
            copies.append(round(held_by(deleting).count(b"hay") / 50_000))

    await compacted(deleting, 1)
    copies = []
    await talk(Intercepted(deleting, around), resume=ID, fork_session=True, session_id=OTHER)
    assert set(copies) == {2}


async def test_a_fork_whose_source_is_deleted_meanwhile_is_refused(autojump_clock, deleting):
    async def around(method, key, call):
        await delete_session_via_store(deleting, ID)
        await call()

    await compacted(deleting, 1)
    with pytest.raises(SessionStoreError, match="deleted"):
        await talk(Intercepted(deleting, around), resume=ID, fork_session=True, session_id=OTHER)
    assert (await list_sessions_from_store(deleting), b"hay" in held_by(deleting)) == ([], False)


async def test_a_fork_whose_results_cannot_be_copied_is_not_left(autojump_clock):
    class NoRoom(DeletingStore):
        async def append(self, key, entries):
            if key["session_id"] == OTHER and "subpath" in key:
                raise OSError("no space")
            await super().append(key, entries)

    await compacted(store := NoRoom(), 1)
    with pytest.raises(SessionStoreError, match="no space"):
        await talk(store, resume=ID, fork_session=True, session_id=OTHER)
    assert [session.session_id for session in await list_sessions_from_store(store)] == [ID]


FORK = """
import os, signal, sqlite3, sys, threading, warnings, trio
from trio_mcp_host import SqliteSessionStore

warnings.simplefilter("ignore", DeprecationWarning)  # It has threads.
store, key = SqliteSessionStore(sys.argv[1]), {"project_key": "p", "session_id": "s"}
is_writing, is_forking, connect = threading.Event(), threading.Event(), sqlite3.connect
os.register_at_fork(before=is_forking.set)

def pause(statement):
    if statement == "COMMIT":
        is_writing.set()
        is_forking.wait(60)

def traced(*arguments, **options):
    database = connect(*arguments, **options)
    database.set_trace_callback(pause)
    return database

sqlite3.connect = traced
threading.Thread(target=trio.run, args=(store.append, key, [{"uuid": "parent"}])).start()
assert is_writing.wait(60)
if not (child := os.fork()):
    signal.alarm(20)
    trio.run(store.append, key, [{"uuid": "child"}])
    print(*(entry["uuid"] for entry in trio.run(store.load, key)), flush=True)
    os._exit(0)
print("exited", os.waitpid(child, 0)[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
async def test_a_child_forked_during_a_transaction_can_use_the_file(sqlite):
    async with python_process(FORK, str(sqlite.path)) as (_, heard):
        await heard.wait("exited")
    assert heard.lines == ["parent child", "exited 0"]


async def test_a_write_that_waits_for_a_reader_holds_no_transaction_open(statements, sqlite):
    """If it did, each insert of a large write would wait a turn, and a fork for them all."""
    key = {"project_key": "p", "session_id": "s"}
    await sqlite.append(key, [{"uuid": "a"}])
    with contextlib.closing(sqlite3.connect(sqlite.path, isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM entries").fetchall()
        statements.clear()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(sqlite.append, key, [{"uuid": "b"}])
            while sum(statement.startswith("BEGIN") for statement in statements) < 2:  # noqa: ASYNC110
                await trio.sleep(0.01)
            inserts = [statement for statement in statements if statement.startswith("INSERT")]
            reader.execute("ROLLBACK")
    assert (inserts, len(await sqlite.load(key))) == ([], 2)
