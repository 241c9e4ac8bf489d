"""Stored conversations: resuming, forking, listing, and stores that fail."""

import contextlib
import json
import os
import re
import shutil
import sqlite3
import uuid
from pathlib import Path

import attrs
import pytest
import trio
import trio.testing

from tests.support.agents import constant
from tests.support.claude import Claude, PlainStore, ask, blocks_in
from tests.support.model_api import KEY, Error, mock_api
from trio_mcp_host import (
    AgentClient,
    AgentOptions,
    AssistantMessage,
    ConfigError,
    SessionStoreError,
    SqliteSessionStore,
    delete_session_via_store,
    get_session_messages_from_store,
    list_sessions_from_store,
    query,
    tool,
)
from trio_mcp_host.models import AnthropicModel, ModelReply, OpenAIResponsesModel
from trio_mcp_host.testing import FakeServer, sweep_cancellation, tool_call

ID, OTHER = (str(uuid.UUID(int=n)) for n in (1, 2))
ECHO = tool_call("mcp__s__echo", text="hi")
FIND = tool_call("ToolSearch", query="select:mcp__s__echo")


@pytest.fixture
def sqlite(tmp_path):
    return SqliteSessionStore(tmp_path / "state" / "sessions.sqlite3")


@pytest.fixture(params=["sqlite", "plain"])
def store(request, sqlite):
    return sqlite if request.param == "sqlite" else PlainStore()


def options(store, model, server=None, **more):
    given = {"mcp_servers": {"s": server or FakeServer()}, "permission_mode": "bypassPermissions"}
    return AgentOptions(session_store=store, model=model, **given | more)


async def talk(store, *turns, prompt="Go.", server=None, **more):
    """One prompt in a client of its own. Returns the model, with the `result` on it."""
    model = Claude([*turns, "Done."])
    async with AgentClient(options(store, model, server, **more)) as client:
        model.result = await ask(client, prompt)
    return model


async def said(store, session_id=ID):
    messages = await get_session_messages_from_store(store, session_id)
    return [block["text"] for block in blocks_in([m.message for m in messages], "text")]


def sql(store, statement, *values):
    with contextlib.closing(sqlite3.connect(store.path)) as database, database:
        return database.execute(statement, values).fetchall()


async def test_a_resumed_conversation_extends_the_old_one_though_the_servers_changed(
    autojump_clock, store
):
    first = await talk(store, FIND, ECHO, session_id=ID, system_prompt="Be brief.")
    changed = FakeServer([constant("other")])
    second = await talk(store, ECHO, resume=ID, server=changed, tool_search=False)
    old, new = first.requests[-1], second.requests[0]
    assert (old.system, old.tools, old.prefix_id) == (new.system, new.tools, new.prefix_id)
    assert new.messages[: len(old.messages)] == old.messages
    assert len(blocks_in(new.messages, "thinking")) == 3
    assert "no longer available: mcp__s__echo" in str(new.messages[-1])
    assert (second.result.session_id, second.result.result) == (ID, "Done.")


async def test_a_new_system_prompt_applies_and_costs_the_old_thinking(autojump_clock, store):
    await talk(store, session_id=ID, system_prompt="Be brief.")
    [request] = (await talk(store, resume=ID, system_prompt="Be kind.")).requests
    assert (request.system[:8], blocks_in(request.messages, "thinking")) == ("Be kind.", [])
    [request] = (await talk(store, resume=ID, system_prompt="Be kind.")).requests
    assert len(blocks_in(request.messages, "thinking")) == 1


async def test_a_name_that_has_passed_to_another_tool_is_announced(autojump_clock, store):
    name = "mcp__s__a_b"
    await talk(store, tool_call(name), session_id=ID, server=FakeServer([constant("a.b")]))
    model = await talk(store, resume=ID, server=FakeServer([constant("a_b")]))
    assert "This tool has changed" in str(model.requests[0].messages[-1])


async def test_a_reply_is_stored_before_its_calls_and_each_result_as_it_comes(
    autojump_clock, store
):
    server = FakeServer()
    calls = [tool_call("mcp__s__sleep", seconds=10), ECHO, tool_call("mcp__s__crash")]
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: talk(store, calls, session_id=ID, server=server))
        await trio.sleep(5)
        # To this reader, the first process might as well have been killed.
        model = await talk(store, resume=ID, fork_session=True, server=(second := FakeServer()))
        nursery.cancel_scope.cancel()
    results = [
        str(block["content"]) for block in blocks_in(model.requests[0].messages, "tool_result")
    ]
    assert ["may have run" in text for text in results] == [True, False, False]
    assert "it did not run" in results[2]
    assert ("'hi'" in results[1], second.calls) == (True, [])


async def test_after_a_break_the_store_knows_that_the_call_did_not_run(autojump_clock, store):
    async with query(prompt="Go.", options=options(store, Claude([ECHO]), session_id=ID)) as run:
        async for message in run:
            if isinstance(message, AssistantMessage):
                break
    assert "did not run" in str((await talk(store, resume=ID)).requests[0].messages[-1])


async def test_saved_results_outlive_their_files_and_go_with_a_fork(autojump_clock, store):
    def read(request):
        path = re.search(r"whole in (\S+?\.txt)", str(request.messages))[1]
        assert not Path(path).exists()
        return tool_call("ReadToolOutput", path=path, pattern="needle")

    server = FakeServer([constant("big", "hay\n" * 50_000 + "needle")])
    await talk(store, tool_call("mcp__s__big"), session_id=ID, server=server)
    for more in ({}, {"fork_session": True}):
        model = await talk(store, read, resume=ID, **more)
        assert "50001\\tneedle" in str(model.requests[-1].messages[-1])


async def test_a_fork_leaves_the_original_alone(autojump_clock, store):
    await talk(store, prompt="One", session_id=ID)
    fork = await talk(store, prompt="Fork", resume=ID, fork_session=True, session_id=OTHER)
    await talk(store, prompt="Two", resume=ID)
    assert (fork.result.session_id, len(blocks_in(fork.requests[0].messages, "thinking"))) == (
        OTHER,
        1,
    )
    assert ((await said(store))[::2], (await said(store, OTHER))[::2]) == (
        ["One", "Two"],
        ["One", "Fork"],
    )
    ids = [{m.uuid for m in await get_session_messages_from_store(store, id)} for id in (ID, OTHER)]
    assert ids[0].isdisjoint(ids[1])


async def test_continue_takes_the_directorys_latest_or_starts_one(autojump_clock, sqlite, tmp_path):
    here, twin = tmp_path / "a-b", tmp_path / "a" / "b"  # They have the same project_key.
    here.mkdir()
    twin.mkdir(parents=True)
    first = await talk(sqlite, continue_conversation=True, cwd=here)
    second = await talk(sqlite, cwd=here)
    await talk(sqlite, cwd=twin)
    assert first.result.session_id != second.result.session_id
    again = await talk(sqlite, continue_conversation=True, cwd=here)
    assert again.result.session_id == second.result.session_id


async def test_listing_reading_and_deleting(autojump_clock, sqlite):
    assert (await list_sessions_from_store(sqlite), sqlite.path.parent.exists()) == ([], False)
    await talk(sqlite, ECHO, prompt="A secret\nplan", session_id=ID)
    await talk(sqlite, prompt="Later", session_id=OTHER)
    later, first = await list_sessions_from_store(sqlite)
    assert (later.session_id, first.summary, first.cwd) == (OTHER, "A secret plan", os.getcwd())
    assert first.created_at <= first.last_modified
    assert await list_sessions_from_store(sqlite, limit=1, offset=1) == [first]
    assert await list_sessions_from_store(sqlite, "/") == []
    messages = await get_session_messages_from_store(sqlite, ID)
    assert [message.type for message in messages] == ["user", "assistant"] * 2
    assert messages[2].message["content"][0]["content"] == [{"type": "text", "text": "hi"}]
    await delete_session_via_store(sqlite, ID)
    assert await list_sessions_from_store(sqlite) == [later]
    assert b"A secret" not in sqlite.path.read_bytes()
    with pytest.raises(SessionStoreError, match="no delete method"):
        await delete_session_via_store(PlainStore(), ID)


async def test_a_clients_transcript_is_a_copy_of_what_is_stored(autojump_clock):
    store = PlainStore()
    async with AgentClient(options(store, Claude([ECHO, "Done."]))) as client:
        await ask(client)
        (await client.get_transcript())[1]["content"].clear()
        entries = await client.get_transcript()
    [stored] = (its for key, its in store.lists.items() if "subpath" not in dict(key))
    assert entries == list(map(json.loads, stored))


async def test_two_clients_that_resume_one_conversation_cannot_mix_their_turns(
    autojump_clock, store
):
    await talk(store, prompt="Zero", session_id=ID)
    server = FakeServer()
    async with (
        AgentClient(options(store, Claude(["A", "A again"]), resume=ID)) as winner,
        AgentClient(options(store, Claude([ECHO]), server, resume=ID)) as loser,
    ):
        await ask(winner, "a")
        for _ in range(2):
            result = await ask(loser, "b")
            assert (result.terminal_reason, server.calls) == ("store_error", [])
            assert "continued or deleted elsewhere" in result.result
        await ask(winner, "a again")
    assert await said(store) == ["Zero", "Done.", "a", "A", "a again", "A again"]


async def test_one_that_is_overtaken_during_a_call_is_told(autojump_clock, store):
    @tool("wait", "Waits.", {})
    async def wait(arguments):
        await trio.sleep(10)
        return "ok"

    async def slow():
        calls, server = [tool_call("mcp__s__wait"), tool_call("mcp__s__wait")], FakeServer([wait])
        model = await talk(store, calls, "Lost", session_id=ID, server=server)
        assert model.result.terminal_reason == "store_error"
        assert len(server.calls) == 1  # The other process may make the second call anew.

    async with trio.open_nursery() as nursery:
        nursery.start_soon(slow)
        await trio.sleep(5)
        await talk(store, prompt="Mine", resume=ID)
    assert await said(store) == ["Go.", "Mine", "Done."]


@pytest.mark.parametrize(
    ("more", "error", "says"),
    [
        ({"resume": OTHER}, SessionStoreError, f"no conversation {OTHER}"),
        ({"resume": "../x"}, ConfigError, "is a UUID"),
        ({"resume": ""}, ConfigError, "empty"),
        ({"session_id": "x", "session_store": None}, ConfigError, "is a UUID"),
        ({"session_id": ID}, SessionStoreError, "exists already"),
        ({"session_id": OTHER, "resume": ID}, ConfigError, "fork_session"),
        ({"resume": ID, "session_store": None}, ConfigError, "needs a session_store"),
        ({"continue_conversation": True, "session_store": None}, ConfigError, "session_store"),
        ({"continue_conversation": True}, SessionStoreError, "no list_sessions method"),
        ({"session_store": "a.db"}, ConfigError, "append and load"),
        ({"load_timeout_ms": "5"}, ConfigError, "load_timeout_ms"),
    ],
)
async def test_bad_options_start_nothing(autojump_clock, more, error, says):
    await talk(store := PlainStore(), session_id=ID)
    server = FakeServer()
    given = {"session_store": store, "model": Claude([]), "mcp_servers": {"s": server}} | more
    with pytest.raises(error, match=says):
        await anext(query(prompt="Go.", options=AgentOptions(**given)))
    assert server.starts == []


@pytest.mark.parametrize(
    ("damage", "says"),
    [
        ("UPDATE entries SET entry = substr(entry, 1, 30) WHERE id = 2", "entry 2 .* damaged"),
        ("DELETE FROM entries WHERE id = 2", "entry 2 .* before it is missing"),
        ("UPDATE entries SET entry = json_remove(entry, '$.content') WHERE id = 3", "content"),
        ("UPDATE entries SET entry = json_set(entry, '$.tools[0]', 5) WHERE id = 1", "damaged"),
        ("UPDATE entries SET entry = json_set(entry, '$.version', 3) WHERE id = 3", "upgrade"),
        ("PRAGMA user_version = 2", "format 2.*upgrade"),
        ("PRAGMA application_id = 7", "other program"),
    ],
)
async def test_what_cannot_be_read_is_an_error_and_is_left_as_it_is(
    autojump_clock, sqlite, damage, says
):
    await talk(sqlite, session_id=ID)
    sql(sqlite, damage)
    before = sqlite.path.read_bytes()
    for more in ({"resume": ID}, {"continue_conversation": True}):
        with pytest.raises(SessionStoreError, match=says):
            await talk(sqlite, **more)
    assert sqlite.path.read_bytes() == before
    if "entries" in damage:
        assert [session.session_id for session in await list_sessions_from_store(sqlite)] == [ID]


async def test_a_file_that_is_no_database_is_not_overwritten(autojump_clock):
    await trio.Path("notes.txt").write_text("My notes. " * 100)
    result = (await talk(SqliteSessionStore("notes.txt"))).result
    assert "notes.txt: file is not a database" in result.result
    assert await trio.Path("notes.txt").read_text() == "My notes. " * 100


async def test_a_full_disk_loses_nothing_that_was_stored(autojump_clock, sqlite, monkeypatch):
    def small(*arguments, connect=sqlite3.connect, **more):
        database = connect(*arguments, **more)
        database.execute("PRAGMA max_page_count = 1")  # No more than it has.
        return database

    await talk(sqlite, prompt="One", session_id=ID)
    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", small)
        result = (await talk(sqlite, prompt="x" * 50_000, resume=ID)).result
    assert (result.terminal_reason, "disk is full" in result.result) == ("store_error", True)
    await talk(sqlite, prompt="Two", resume=ID)
    assert (await said(sqlite))[::2] == ["One", "Two"]


class Faulty(PlainStore):
    """While `fault` is set, an append with an entry of the type `at` fails, after or before it."""

    fault = at = None

    async def append(self, key, entries):
        if not (self.fault and any(entry["type"] == self.at for entry in entries)):
            return await super().append(key, entries)
        if self.fault == "hangs":
            await super().append(key, entries)
            await trio.sleep_forever()
        raise OSError("no space")


@pytest.mark.parametrize("at", ["prompt", "reply", "result"])
@pytest.mark.parametrize(("fault", "says"), [("fails", "no space"), ("hangs", "took over 4 s")])
async def test_a_store_that_fails_ends_the_prompt_and_catches_up_later(
    autojump_clock, at, fault, says
):
    store, server = Faulty(), FakeServer([constant("write", "hi")])
    store.fault, store.at = fault, at
    model = Claude([[tool_call("mcp__s__write")] * 2, "Done.", "Done."])
    given = options(store, model, server, session_id=ID, load_timeout_ms=4000)
    async with AgentClient(given) as client:
        result = await ask(client)
        assert (result.terminal_reason, says in result.result) == ("store_error", True)
        assert (len(server.calls), result.duration_ms <= 4000) == (int(at == "result"), True)
        store.fault = None
        assert not (await ask(client)).is_error
    [request] = (await talk(store, resume=ID)).requests
    assert request.messages[:-2] == model.requests[-1].messages
    results = blocks_in(request.messages, "tool_result")
    assert sum(result["content"][0]["text"] == "hi" for result in results) == len(server.calls)


async def test_a_store_that_hangs_holds_up_neither_an_interrupt_nor_a_deadline(autojump_clock):
    store = Faulty()
    store.fault, store.at = "hangs", "result"
    with trio.move_on_after(1):
        await talk(store, ECHO)
    assert trio.current_time() <= 1.25

    async def interrupt():
        await trio.sleep(1)
        await client.interrupt()

    async with (
        AgentClient(options(store, Claude([ECHO]))) as client,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(interrupt)
        result = await ask(client)
        assert (result.terminal_reason, result.duration_ms) == ("aborted", 2000)
        # And when it is the prompt's very last append that hangs.
        store.at = "revision"
        nursery.start_soon(interrupt)
        result = await ask(client)
        assert (result.terminal_reason, result.duration_ms) == ("api_error", 2000)


async def test_the_default_file_is_private_and_holds_no_key():
    store = SqliteSessionStore()
    async with mock_api([Error(401, f"bad key {KEY}")]) as api:
        async with AgentClient(options(store, None, env=api.env)) as client:
            assert (await ask(client)).api_error_status == 401
    assert store.path.is_relative_to(Path.home())
    assert [path.stat().st_mode & 0o777 for path in (store.path, store.path.parent)] == [
        0o600,
        0o700,
    ]
    assert (b"bad key" in store.path.read_bytes(), KEY.encode() in store.path.read_bytes()) == (
        True,
        False,
    )


async def test_a_locked_file_is_waited_for_and_many_writers_lose_nothing(sqlite):
    async def write(name):
        for number in range(5):
            await sqlite.append({"project_key": "p", "session_id": name}, [{"n": number}])

    await write("first")
    with contextlib.closing(sqlite3.connect(sqlite.path)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        async with trio.open_nursery() as nursery:
            for name in "abcd":
                nursery.start_soon(write, name)
            await trio.sleep(0.25)
            holder.rollback()
    assert sql(sqlite, "SELECT count(*) FROM entries") == [(25,)]


@pytest.mark.slow
def test_cancelled_at_any_checkpoint_a_conversation_can_be_resumed():
    """And whatever the server ran is in it, with its result or as a call that may have run."""
    trials = []

    async def scenario():
        trials.append((store := PlainStore(), server := FakeServer()))
        calls = [tool_call("mcp__s__echo", text=text) for text in ("a", "b" * 500)]
        given = options(store, Claude([FIND, calls, "Done."]), server, session_id=ID)
        given = attrs.evolve(given, max_output_tokens=100)
        async with query(prompt="Go.", options=given) as messages:
            assert [message async for message in messages][-1].result == "Done."

    async def resume_all():
        for store, server in trials:
            if not store.lists:
                assert server.calls == []
                continue
            [request] = (await talk(store, resume=ID)).requests
            results = blocks_in(request.messages, "tool_result")[1:]
            assert sum("did not run" not in str(r) for r in results) >= len(server.calls)

    assert sweep_cancellation(scenario, seeds=[0]) > 50
    trio.run(resume_all, clock=trio.testing.MockClock(autojump_threshold=0))


def test_the_sqlite_store_leaves_nothing_behind_when_cancelled(sqlite):
    async def scenario():
        await talk(sqlite, ECHO)

    assert sweep_cancellation(scenario, seeds=[1], every=5) > 10


STORED = Path(__file__).parents[1] / "stored" / "sessions-v1"


class Reader:
    """Reads a saved result. It is no mock of an API, since those change and a fixture cannot."""

    def __init__(self, path):
        self.requests = []
        read = tool_call("ReadToolOutput", path=path, pattern="needle") | {"id": "read"}
        self._replies = iter([read, {"type": "text", "text": "Done."}])

    async def reply(self, request, on_event=None):
        self.requests.append(request)
        return ModelReply(content=[next(self._replies)])


def without_cache_control(block):
    return {key: value for key, value in block.items() if key != "cache_control"}


async def as_sent(request, count):
    """What thinking is bound to on each API that binds it, as far as `count` messages."""
    request = attrs.evolve(request, messages=request.messages[:count])
    async with mock_api(["Done."] * 2, strict=False) as api:
        await AnthropicModel("m", env=api.env, native_tool_search=True).reply(request)
        await OpenAIResponsesModel("m", env=api.env, native_tool_search=True).reply(request)
    bound = {"system", "instructions", "tools", "messages", "input"}
    bodies = [{key: body[key] for key in bound & body.keys()} for body in api.requests]
    bodies = json.loads(json.dumps(bodies), object_hook=without_cache_control)
    return dict(zip(["messages", "responses"], bodies, strict=True))


async def test_conversations_that_format_1_stored_go_on_with_the_same_requests():
    store = SqliteSessionStore(shutil.copy(STORED / "sessions.sqlite3", "."))
    expected = json.loads((STORED / "requests.json").read_text())
    bodies = json.loads((STORED / "bodies.json").read_text())
    sql(store, "UPDATE entries SET project_key = ?", re.sub(r"[^A-Za-z0-9]", "-", os.getcwd()))
    types = {json.loads(entry)["type"] for [entry] in sql(store, "SELECT entry FROM entries")}
    assert types >= {"compaction", "revision", "notice", "called", "saved", "output", "drop_block"}
    for session_id, old in expected.items():
        model = Reader(old["saved"])
        async with AgentClient(options(store, model, resume=session_id)) as client:
            await ask(client)
        new = model.requests[0]
        assert (new.system, new.tools) == (old["system"], old["tools"])
        assert new.messages[: len(old["messages"])] == old["messages"]
        assert await as_sent(new, len(old["messages"])) == bodies[session_id]
        assert blocks_in(old["messages"], "thinking")
        assert "\\tneedle" in str(model.requests[1].messages[-1])


async def test_a_conversation_that_format_2_stored_goes_on_with_the_same_request():
    """It has each field that is new in format 2, and its process was killed during a call."""
    stored = STORED.with_name("sessions-v2")
    store = SqliteSessionStore(shutil.copy(stored / "sessions.sqlite3", "."))
    entries = [json.loads(entry) for [entry] in sql(store, "SELECT entry FROM entries")]
    assert {"malformed", "answer", "fault", "objection"} <= {key for e in entries for key in e}
    sql(store, "UPDATE entries SET project_key = ?", re.sub(r"[^A-Za-z0-9]", "-", os.getcwd()))
    form = {"type": "json_schema", "schema": {"type": "object", "required": ["n"]}}
    model = await talk(store, tool_call("StructuredOutput", n=5), resume=ID, output_format=form)
    [request] = model.requests
    assert await as_sent(request, len(request.messages)) == json.loads(
        (stored / "bodies.json").read_text()
    )
    assert re.findall("it may have run|it did not run", str(request.messages[-1])) == [
        "it may have run",
        "it did not run",
    ]


@pytest.mark.parametrize(
    ("directory", "key"),
    [
        ("/no/such_folder", "-no-such-folder"),
        ("/no/caf\u00e9", "-no-caf--c05145486b82bab7"),
        ("/" + "x" * 200, "-" + "x" * 199 + "-8511a37c6beb97cc"),
    ],
    ids=["plain", "not ASCII", "long"],
)
async def test_a_directory_keeps_the_key_that_format_1_filed_it_under(sqlite, directory, key):
    await sqlite.append({"project_key": key, "session_id": ID}, [{}])
    assert len(await list_sessions_from_store(sqlite, directory)) == 1
