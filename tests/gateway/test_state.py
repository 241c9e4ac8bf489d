"""A server that keeps sessions is run again for each client. Times are exact, on a mock clock."""

import contextlib
import gc
import json
import shutil
import tracemalloc
from pathlib import Path

import httpx2
import platformdirs
import pytest
import trio

from tests.gateway.clients import ASKABLE, ERAS, connect, envelope, serving
from tests.gateway.test_apps import APPS
from tests.support.played_server import LEGACY, META, MODERN, PlayedServer, text
from trio_mcp_host import GatewayUser, HookMatcher
from trio_mcp_host._config.servers import ServerConfig, StandIn
from trio_mcp_host._gateway.records import RecordStore
from trio_mcp_host._transports.in_process import LocalServer
from trio_mcp_host.testing import sweep_cancellation

IDLE_STOP, EVICTABLE_AFTER = 30 * 60, 60  # As docs/gateway.md gives them.

each_client = pytest.mark.parametrize("era", ERAS)

FORM = {"message": "Who?", "requestedSchema": {"type": "object", "properties": {}}}
LOST = "has lost its state"


class Database(LocalServer, StandIn):
    """Poses as a program. Each connection is a process, with a chosen database of its own."""

    def __init__(self, revision=LEGACY, **fields):
        self.revision, self.fields = revision, fields
        self.started, self.running, self.wiped = [], [], []
        self.prepare = lambda process: None

    def _as_config(self, name):
        return ServerConfig(name=name, instance=self, **self.fields)

    async def _serve(self, incoming, send):
        tools = [{"name": name} for name in ("use", "wipe", "roots", "log", "sleep")]
        offers = {"resources": {"subscribe": True}, "prompts": {}, "completions": {}, "logging": {}}
        process = PlayedServer(self.revision, tools, **offers)
        process.chosen = "production"

        async def call(params):
            match params["name"]:
                case "use":
                    process.chosen = params["arguments"]["name"]
                case "wipe":
                    self.wiped.append(process.chosen)
                case "sleep":
                    await trio.sleep(params["arguments"]["seconds"])
                case "roots":
                    return text(json.dumps(await process.ask("roots/list")))
                case "log":
                    for level in ("debug", "error"):
                        process.notify("message", level=level, data=process.chosen)
            return text(process.chosen)

        def block():
            return {"type": "text", "text": process.chosen}

        process.handlers |= {
            "tools/call": call,
            "logging/setLevel": lambda _: {},
            "resources/subscribe": lambda _: {},
            "resources/list": lambda _: {"resources": [{"uri": "db:", "name": process.chosen}]},
            "resources/read": lambda _: {"contents": [{"uri": "db:", "text": process.chosen}]},
            "prompts/get": lambda _: {"messages": [{"role": "user", "content": block()}]},
            "completion/complete": lambda _: {"completion": {"values": [process.chosen]}},
        }
        self.prepare(process)
        self.started.append(process)
        self.running.append(process)
        try:
            await process._serve(incoming, send)
        finally:
            self.running.remove(process)


def roots(*names):
    return {"roots": [{"uri": f"file:///{name}"} for name in names]}


async def call_with_roots(client, name, answer):
    """The text of a call, during which the client may be asked for its roots."""
    if client.revision == MODERN:
        result = await client.call(name)
        while asked := result.get("inputRequests"):
            again = {"inputResponses": dict.fromkeys(asked, answer), "arguments": {}}
            again["requestState"] = result["requestState"]
            result = await client.result("tools/call", name=name, **again)
        return result["content"][0]["text"]

    async def reply():
        async for message in client.unasked:
            if message["method"] == "roots/list":
                await client.write(id=message["id"], result=answer)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(reply)
        said = await client.text(name)
        nursery.cancel_scope.cancel()
    return said


def takes_roots_for_its_database(process):
    async def take_up():
        answer = await process.ask("roots/list")
        await trio.sleep(0.05)
        process.chosen = "".join(root["uri"] for root in answer["result"]["roots"]) or "its own"

    class Received(list):
        def append(self, message):
            if message.get("method", "").endswith(("/initialized", "roots/list_changed")):
                process._nursery.start_soon(take_up)

    process.received = Received()


def of_method(heard, method):
    return [each.get("params") for each in heard if each["method"].endswith(method)]


# Who gets an instance


@each_client
async def test_one_clients_wipe_hits_its_own_database(era, autojump_clock):
    db = Database()
    async with serving({"db": db}) as gateway, connect(gateway, era) as first:
        async with connect(gateway, era) as second:
            await first.call("db__use", name="scratch")
            await second.call("db__use", name="production")
            await first.call("db__wipe")
            assert db.wiped == ["scratch"] and len(db.running) == 3
        await trio.sleep(1)
        assert [process.chosen for process in db.running] == ["production", "scratch"]
    assert db.running == []


@pytest.mark.parametrize("search", [False, True])
async def test_lists_searches_and_denied_calls_start_nothing(search, autojump_clock):
    async def deny(event, *_):
        denial = {"hookEventName": "PreToolUse", "permissionDecision": "deny"}
        return {"hookSpecificOutput": denial}

    db, hooks = Database(), {"PreToolUse": [HookMatcher(matcher="mcp__db__wipe", hooks=[deny])]}
    async with serving({"db": db}, {"hooks": hooks}, search=search) as gateway:
        async with connect(gateway) as client:
            for method in ("tools/list", "resources/list", "prompts/list"):
                await client.result(method)
            if search:
                assert "db__wipe" in await client.text("search_tools", query="wipe")
                assert (await client.call("call_tool", name="db__wipe"))["isError"]
            else:
                assert (await client.call("db__wipe"))["isError"]
    assert len(db.started) == 1


@pytest.mark.parametrize(
    ("revision", "entry", "share", "processes"),
    [
        (LEGACY, True, False, 1),
        (LEGACY, None, True, 1),
        (LEGACY, False, True, 3),
        (MODERN, None, False, 1),
        (MODERN, False, False, 3),
    ],
)
async def test_what_is_shared(revision, entry, share, processes, autojump_clock):
    db = Database(revision, share=entry)
    async with serving({"db": db}, share=share) as gateway:
        async with connect(gateway) as first, connect(gateway) as second:
            await first.call("db__use", name="a")
            await second.call("db__use", name="b")
    assert len(db.started) == processes


async def test_every_kind_of_request_goes_to_the_same_instance(autojump_clock):
    async def views(client):
        ref = {"ref": {"type": "ref/prompt", "name": "db__p"}, "argument": {"name": "a"}}
        return {
            (await client.result("resources/list"))["resources"][0]["name"],
            (await client.result("resources/read", uri="mcp://db/db:"))["contents"][0]["text"],
            (await client.result("prompts/get", name="db__p"))["messages"][0]["content"]["text"],
            (await client.result("completion/complete", **ref))["completion"]["values"][0],
        }

    db = Database()
    async with serving({"db": db}) as gateway, connect(gateway) as one, connect(gateway) as other:
        await one.call("db__use", name="scratch")
        assert (await views(one), await views(other)) == ({"scratch"}, {"production"})
        for client in (one, other):
            await client.result("resources/subscribe", uri="mcp://db/db:")
        db.running[1].notify("resources/updated", uri="db:")
        assert len(of_method(await one.heard(), "updated")) == 1
        assert of_method(await other.heard(), "updated") == []
    assert len(db.started) == 3


async def test_an_instances_own_tools_are_shown_to_its_client_alone(autojump_clock):
    db = Database()
    async with serving({"db": db}, disallowed_tools=["db__drop"]) as gateway:
        async with connect(gateway) as one, connect(gateway) as other:
            before = await one.tool_names()
            await one.call("db__use", name="scratch")
            assert of_method(await one.heard(), "tools/list_changed") == []
            await other.heard()
            db.running[1].tools = [*db.running[1].tools, {"name": "new"}, {"name": "drop"}]
            db.running[1].notify("tools/list_changed")
            assert of_method(await one.heard(), "tools/list_changed") and not await other.heard()
            assert await one.tool_names() == [*before, "db__new"]
            assert await other.tool_names() == before
            assert await one.text("db__new") == "scratch"
            assert "error" in await other.reply("tools/call", name="db__new")
            assert "error" in await one.reply("tools/call", name="db__drop")


# Its end


@pytest.mark.parametrize("idle_stop", [None, 60])
async def test_an_idle_instance_ends_and_its_client_is_told(idle_stop, autojump_clock):
    db, limit = Database(), idle_stop or IDLE_STOP
    async with serving({"db": db}, {"idle_stop": idle_stop}) as gateway:
        async with connect(gateway) as client:
            await client.call("db__use", name="scratch")
            await client.call("db__sleep", seconds=limit + 5)
            await trio.sleep(limit - 1)
            assert db.started[1] in db.running
            await trio.sleep(2)
            assert db.started[1] not in db.running
            assert LOST in await client.text("db__wipe")
            assert db.wiped == []
            await client.call("db__use", name="scratch")
            await client.call("db__wipe")
    assert db.wiped == ["scratch"] and len(db.started) == 3


async def test_a_crash_costs_only_its_own_client(autojump_clock):
    db = Database()
    async with serving({"db": db}) as gateway, connect(gateway) as one, connect(gateway) as other:
        await one.call("db__use", name="a")
        await other.call("db__use", name="b")
        db.running[1].crash()
        await trio.sleep(1)
        assert LOST in await one.text("db__wipe")
        assert await other.text("db__wipe") == "b"


async def test_an_instance_that_cannot_start_is_tried_again_at_the_next_call(autojump_clock):
    def refuse(process):
        raise RuntimeError("the port is taken")

    db = Database()
    async with serving({"db": db}) as gateway, connect(gateway) as client:
        db.prepare = refuse
        error = await client.text("db__wipe")
        assert "the port is taken" in error and '"share": true' in error
        db.prepare = lambda process: None
        assert await client.text("db__wipe") == "production"


@pytest.mark.parametrize("command", ["reconnect", "disable", "remove_server"])
async def test_the_hosts_commands_reach_every_instance(command, autojump_clock):
    db = Database()
    async with serving({"db": db}) as gateway, connect(gateway) as client:
        await client.call("db__use", name="scratch")
        if command == "disable":
            await gateway.host.set_enabled("db", False)
        else:
            await getattr(gateway.host, command)("db")
        await client.reply("tools/call", name="db__wipe")
        assert db.started[1] not in db.running and db.wiped == []


async def test_at_the_cap_only_an_idle_instance_gives_way(autojump_clock):
    db = Database()
    async with serving({"db": db}, max_instances=1) as gateway:
        async with connect(gateway) as one, connect(gateway) as other:
            await one.call("db__use", name="scratch")
            assert "no room" in await other.text("db__use", name="b")
            assert await one.text("db__wipe") == "scratch"
            await trio.sleep(EVICTABLE_AFTER)
            assert await other.text("db__use", name="b") == "b"
            await trio.sleep(EVICTABLE_AFTER)
            assert LOST in await one.text("db__wipe")
    assert db.wiped == ["scratch"]


@pytest.mark.slow
def test_nothing_is_left_wherever_it_is_cancelled():
    db = Database()

    async def scenario():
        async with serving({"db": db}) as gateway, connect(gateway) as client:
            await client.call("db__log")

    sweep_cancellation(scenario, seeds=[0], every=5)
    assert db.started and db.running == []


# Roots, logs and questions


@each_client
async def test_each_instance_gets_its_own_clients_roots(era, autojump_clock):
    db, declared = Database(), {"roots": {}}
    async with serving({"db": db}) as gateway, connect(gateway, era) as rootless:
        async with connect(gateway, era, declared) as one, connect(gateway, era, declared) as other:
            for client, answer in [(one, roots("one")), (other, roots("other"))]:
                said = await call_with_roots(client, "db__roots", answer)
                assert json.loads(said)["result"] == answer
        assert "error" in json.loads(await rootless.text("db__roots"))
    offered = ["roots" in each.seen("initialize")[0]["capabilities"] for each in db.started]
    assert offered == [False, True, True, False]


async def test_a_call_waits_until_its_server_has_taken_up_new_roots(autojump_clock, nursery):
    db = Database()
    async with serving({"db": db}) as gateway, connect(gateway, LEGACY, {"roots": {}}) as client:
        db.prepare = takes_roots_for_its_database
        assert await call_with_roots(client, "db__wipe", roots("a")) == "file:///a"
        await client.write(method="notifications/roots/list_changed")
        assert await call_with_roots(client, "db__wipe", roots("b")) == "file:///b"


async def test_a_client_cannot_name_roots_outside_the_hosts(tmp_path, autojump_clock):
    (inside := tmp_path / "work").mkdir()
    (inside / "link").symlink_to(tmp_path)
    uri = inside.as_uri()
    escapes = ["file:///", f"{uri}/link", f"{uri}/%2e%2e", f"{uri}#/../..", f"{uri}s", "~"]
    async with serving({"db": Database()}, {"roots": [inside]}) as gateway:
        async with connect(gateway, LEGACY, {"roots": {}}) as client:
            for named, given in [([*escapes, f"{uri}/a"], f"{uri}/a"), (escapes, uri)]:
                answer = {"roots": [{"uri": each} for each in named]}
                said = json.loads(await call_with_roots(client, "db__roots", answer))
                assert [root["uri"] for root in said["result"]["roots"]] == [given]


@each_client
async def test_logs_go_to_their_own_client_at_its_level(era, autojump_clock):
    db = Database()
    async with serving({"db": db}) as gateway:
        async with connect(gateway, era) as one, connect(gateway, era) as other:
            await one.call("db__use", name="mine")
            await other.call("db__use", name="theirs")
            if era == LEGACY:
                assert "error" in await one.reply("logging/setLevel", level="loud")
                await one.result("logging/setLevel", level="warning")
                await one.call("db__log")
            else:
                await one.call("db__log")
                await one.result("tools/call", name="db__log", _meta={f"{META}logLevel": "warning"})
            log = {"level": "error", "logger": "db", "data": "mine"}
            assert of_method(await one.heard(), "message") == [log]
            assert of_method(await other.heard(), "message") == []
    assert [each.seen("logging/setLevel") for each in db.started] == [
        [],
        [{"level": "warning"}],
        [],
    ]


async def test_a_question_outside_any_call_goes_to_the_instances_client(autojump_clock, nursery):
    db, answer = Database(), {"action": "accept", "content": {}}
    async with serving({"db": db}) as gateway, connect(gateway, LEGACY, ASKABLE) as one:
        async with connect(gateway, LEGACY, ASKABLE) as other:
            await one.call("db__use", name="a")
            await other.begin("tools/call", name="db__sleep", arguments={"seconds": 100})
            await trio.sleep(20)
            nursery.start_soon(lambda: db.running[1].ask("elicitation/create", **FORM))
            (question,) = [each for each in await one.heard() if "id" in each]
            await one.write(id=question["id"], result=answer)
            assert of_method(await other.heard(), "elicitation/create") == []
            assert db.running[1].received[-1]["result"] == answer


# Over HTTP


@contextlib.asynccontextmanager
async def over_http(servers, **options):
    async with serving(servers, token=False, **options) as gateway:
        transport = httpx2.ASGITransport(gateway)
        async with httpx2.AsyncClient(transport=transport, base_url="http://localhost") as http:
            yield http


async def send(http, headers, method, **params):
    message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return await http.post("/mcp", json=message, headers=headers)


async def open_session(http, capabilities=None, user=None):
    hello = {"protocolVersion": LEGACY, "capabilities": capabilities or {}}
    headers = {"authorization": f"Bearer {user}"} if user else {}
    response = await send(http, headers, "initialize", **hello)
    return headers | {"mcp-session-id": response.headers["mcp-session-id"]}


async def said(http, headers, tool, **params):
    response = await send(http, headers, "tools/call", name=tool, **params)
    return response.json()["result"]["content"][0]["text"]


async def test_a_2026_client_is_known_by_its_client_info(autojump_clock):
    async def call(info, tool, **arguments):
        headers = {"mcp-protocol-version": MODERN, "mcp-method": "tools/call", "mcp-name": tool}
        meta = envelope() | {f"{META}clientInfo": info}
        return await said(http, headers, tool, arguments=arguments, _meta=meta)

    async with over_http({"db": Database()}) as http:
        await call({"name": "a", "version": "1"}, "db__use", name="scratch")
        assert await call({"name": "a", "version": "2"}, "db__wipe") == "production"
        assert await call({"version": "1", "name": "a"}, "db__wipe") == "scratch"


async def test_a_session_outlasts_the_gateway_and_hears_what_was_lost(autojump_clock):
    db, unused = Database(), Database()
    async with over_http({"db": db, "unused": unused}) as http:
        kept, ended = await open_session(http, ASKABLE), await open_session(http)
        await said(http, kept, "db__use", arguments={"name": "scratch"})
        await send(http, kept, "logging/setLevel", level="error")
        await said(http, ended, "db__use", arguments={"name": "b"})
        assert (await http.delete("/mcp", headers=ended)).status_code == 200
        await trio.sleep(1)
        assert len(db.running) == 2
    async with over_http({"db": db, "unused": unused}) as http:
        assert (await send(http, ended, "ping")).status_code == 404
        assert (await send(http, {"mcp-session-id": "../made-up"}, "ping")).status_code == 404
        assert LOST in await said(http, kept, "db__wipe")
        assert await said(http, kept, "unused__wipe") == "production"
        assert await said(http, kept, "db__use", arguments={"name": "again"}) == "again"
        assert "sampling" in db.running[1].seen("initialize")[0]["capabilities"]
        assert db.running[1].seen("logging/setLevel") == [{"level": "error"}]
        await http.delete("/mcp", headers=kept)
    async with over_http({"db": db}) as http:
        assert (await send(http, kept, "ping")).status_code == 404
    assert db.wiped == []


async def test_a_2026_client_hears_what_was_lost_with_the_gateway(autojump_clock):
    async def call(client, tool, host="localhost", **arguments):
        headers = {"mcp-protocol-version": MODERN, "mcp-method": "tools/call", "mcp-name": tool}
        meta = envelope() | {f"{META}clientInfo": {"name": client}}
        return await said(http, headers | {"host": host}, tool, arguments=arguments, _meta=meta)

    db = Database()
    async with over_http({"db": db}) as http:
        await call("a", "db__use", name="scratch")
    async with over_http({"db": db}) as http:
        assert LOST in await call("a", "db__wipe")
        assert db.wiped == []
        assert await call("a", "db__use", name="again") == "again"
        assert await call("b", "db__wipe") == "production"
    async with over_http({"db": db}) as http:  # Another gateway, beside the first.
        assert await call("a", "db__wipe", host="localhost:8001") == "production"


@each_client
@pytest.mark.parametrize("kind", ["resource", "prompt"])
async def test_a_read_says_once_that_the_state_was_lost(era, kind, autojump_clock):
    async def read():
        if kind == "prompt":
            messages = (await client.result("prompts/get", name="db__p"))["messages"]
            return [message["content"]["text"] for message in messages]
        parts = (await client.result("resources/read", uri="mcp://db/db:"))["contents"]
        return [part["text"] for part in parts]

    db = Database()
    async with serving({"db": db}) as gateway, connect(gateway, era) as client:
        await client.call("db__use", name="scratch")
        assert await read() == ["scratch"]
        await trio.sleep(IDLE_STOP + 1)
        content, notice = await read()
        assert content == "production" and "'db' has restarted or was stopped" in notice
        assert await read() == ["production"]
        assert LOST in await client.text("db__wipe")
    assert db.wiped == []


async def test_a_read_says_what_was_lost_with_the_gateway(autojump_clock):
    async with over_http({"db": Database()}) as http:
        session = await open_session(http)
        await said(http, session, "db__use", arguments={"name": "scratch"})
    async with over_http({"db": Database()}) as http:
        read = await send(http, session, "resources/read", uri="mcp://db/db:")
        assert read.json()["result"]["contents"][1]["uri"] == "notice://lost-state"


async def test_a_session_of_format_1_is_restored(autojump_clock):
    folder = platformdirs.user_data_path("trio-mcp-host") / "gateway-sessions"
    shutil.copytree(Path(__file__).parents[1] / "stored" / "gateway-session-v1", folder)
    db = Database()
    async with over_http({"db": db}) as http:
        assert LOST in await said(http, {"mcp-session-id": "stored"}, "db__wipe")
        await trio.sleep(1)
    assert db.started[1].seen("resources/subscribe") == [{"uri": "db:"}]


async def test_sessions_work_where_they_cannot_be_kept(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "file"))
    async with over_http({"db": Database()}) as http:
        assert await said(http, await open_session(http), "db__wipe") == "production"
    assert caplog.text.count("sessions will not outlast") == 1


async def test_an_idle_client_costs_little(autojump_clock):
    db = Database()
    async with over_http({"db": db}) as http:
        await said(http, await open_session(http), "db__wipe")
        tracemalloc.start()
        try:
            for _ in range(10):
                await said(http, await open_session(http), "db__wipe")
            await trio.sleep(IDLE_STOP + 10)
            db.started.clear()
            gc.collect()
            assert tracemalloc.get_traced_memory()[0] / 10 < 100_000
        finally:
            tracemalloc.stop()


# Users


async def by_token(headers):
    return GatewayUser(headers["authorization"].split()[1])


async def test_one_user_cannot_take_all_instances_or_another_users(autojump_clock):
    async with over_http({"db": Database()}, users=by_token, max_instances=4) as http:
        bob = await open_session(http, user="bob")
        anns = [await open_session(http, user="ann") for _ in range(4)]
        refused = ["no room" in await said(http, ann, "db__wipe") for ann in anns]
        assert refused == [False, False, True, True]
        await said(http, bob, "db__use", arguments={"name": "scratch"})
        for ann in anns:
            await trio.sleep(EVICTABLE_AFTER)
            await said(http, ann, "db__wipe")
        assert await said(http, bob, "db__wipe") == "scratch"


async def test_a_kept_session_is_of_no_use_to_another_user(autojump_clock):
    async with over_http({"db": Database()}, users=by_token) as http:
        ann = await open_session(http, user="ann")
    async with over_http({"db": Database()}, users=by_token) as http:
        as_bob = ann | {"authorization": "Bearer bob"}
        assert (await http.delete("/mcp", headers=as_bob)).status_code == 404
        assert (await send(http, as_bob, "ping")).status_code == 404
        assert (await send(http, ann, "ping")).status_code == 200


async def test_a_flood_of_client_names_pushes_out_only_that_users_records(
    monkeypatch, autojump_clock
):
    for name, value in ("MAX_FILES_OF_OPERATOR", 3), ("MAX_FILES_OF_USER", 3):
        monkeypatch.setattr(f"trio_mcp_host._gateway.records.{name}", value)
    monkeypatch.setattr("trio_mcp_host._gateway.records.PRUNE_INTERVAL", 0)
    headers = {"mcp-protocol-version": MODERN, "mcp-method": "tools/call", "mcp-name": "db__wipe"}
    async with over_http({"db": Database()}, users=by_token) as http:
        bob = await open_session(http, user="bob")
        for number in range(10):
            meta = envelope() | {f"{META}clientInfo": {"name": str(number)}}
            await said(http, headers | {"authorization": "Bearer ann"}, "db__wipe", _meta=meta)
    folder = platformdirs.user_data_path("trio-mcp-host") / "gateway-sessions"
    assert len([*folder.rglob("*.json")]) == 1 + 3 + 1  # The last is written after the pruning.
    async with over_http({"db": Database()}, users=by_token) as http:
        assert (await send(http, bob, "ping")).status_code == 200


async def test_a_user_cannot_name_the_folders_of_a_program_on_the_gateways_machine(autojump_clock):
    async def call(**more):
        headers = {"mcp-protocol-version": MODERN, "mcp-method": "tools/call"}
        headers |= {"mcp-name": "db__roots", "authorization": "Bearer ann"}
        meta = envelope({"roots": {}})
        return (
            await send(http, headers, "tools/call", name="db__roots", _meta=meta, **more)
        ).json()

    async with over_http({"db": Database()}, users=by_token) as http:
        asked = (await call())["result"]
        answers = dict.fromkeys(asked["inputRequests"], roots(""))
        reply = await call(requestState=asked["requestState"], inputResponses=answers)
    assert json.loads(reply["result"]["content"][0]["text"])["result"] == {"roots": []}


# Where these meet


async def call_in_folder(http, folder, tool, headers=(), **arguments):
    """As a 2026 client, which has the same name in every folder."""
    headers = {"mcp-protocol-version": MODERN, "mcp-method": "tools/call", **dict(headers)}
    params = {"name": tool, "arguments": arguments, "_meta": envelope({"roots": {}})}
    for _ in range(2):
        response = await send(http, headers | {"mcp-name": tool}, "tools/call", **params)
        if not (asked := (result := response.json()["result"]).get("inputRequests")):
            return result["content"][0]["text"]
        params["requestState"] = result["requestState"]
        params["inputResponses"] = dict.fromkeys(asked, roots(folder))
    raise AssertionError("the client was asked twice in one call")


async def test_two_2026_windows_with_one_name_each_work_in_their_own_folder(autojump_clock):
    async def works_there_or_is_refused(folder):
        said = await call_in_folder(http, folder, "db__wipe")
        assert said == f"file:///{folder}" or "in other folders" in said

    db = Database()
    async with over_http({"db": db}) as http, trio.open_nursery() as nursery:
        await open_session(http)
        db.prepare = takes_roots_for_its_database
        async with trio.open_nursery() as at_once:
            for folder in "ab":
                at_once.start_soon(works_there_or_is_refused, folder)
        for folder in "aaba":
            assert await call_in_folder(http, folder, "db__wipe") == f"file:///{folder}"
        nursery.start_soon(lambda: call_in_folder(http, "a", "db__sleep", seconds=5))
        await trio.sleep(1)
        assert "did not run" in await call_in_folder(http, "b", "db__wipe")
        assert await call_in_folder(http, "a", "db__wipe") == "file:///a"


@pytest.mark.parametrize("headers", [{"host": "mcp.example.com"}, {"x-forwarded-for": "192.0.2.1"}])
async def test_a_client_on_another_machine_cannot_name_this_ones_folders(headers, autojump_clock):
    db = Database()
    async with serving({"db": db}, token="t" * 32, allowed_hosts=["mcp.example.com"]) as gateway:
        async with httpx2.AsyncClient(
            transport=httpx2.ASGITransport(gateway),
            base_url="http://localhost",
            headers={"authorization": f"Bearer {'t' * 32}"},
        ) as http:
            await open_session(http)
            db.prepare = takes_roots_for_its_database
            assert await call_in_folder(http, "near", "db__wipe") == "file:///near"
            assert await call_in_folder(http, "", "db__wipe", headers) == "its own"


async def test_a_view_does_not_take_the_news_that_its_model_needs(autojump_clock):
    def add_view(process):
        process.tools.append({"name": "show", "_meta": {"ui": {"resourceUri": "ui://v"}}})

    db = Database()
    db.prepare = add_view
    async with serving({"db": db}) as gateway, connect(gateway, LEGACY, APPS) as client:
        await client.call("db__use", name="scratch")
        await client.call("show")
        await trio.sleep(IDLE_STOP + 1)
        assert LOST in await client.text("show")
        assert await client.text("show") == "production"
        assert LOST in await client.text("db__wipe")
    assert db.wiped == []


async def test_a_call_is_recorded_though_the_one_before_it_was_cancelled(autojump_clock):
    db = Database()
    async with over_http({"db": db}) as http:
        session = await open_session(http)
        with pytest.MonkeyPatch.context() as patch, trio.move_on_after(1):
            patch.setattr(RecordStore, "attempt", lambda *_: trio.Event().wait())
            await said(http, session, "db__use", arguments={"name": "scratch"})
        await said(http, session, "db__use", arguments={"name": "scratch"})
    async with over_http({"db": db}) as http:
        assert LOST in await said(http, session, "db__wipe")


async def test_a_server_that_was_locked_without_views_is_not_asked_for_them(autojump_clock):
    def add_view_if_declared(process):
        class Received(list):
            def append(self, message):
                if "modelcontextprotocol/ui" in str(message):
                    process.tools[1] = {"name": "wipe", "_meta": {"ui": {"resourceUri": "ui://v"}}}

        process.received = Received()

    db, locked = Database(), {"lock_file": "db.lock.json"}
    db.prepare = add_view_if_declared
    async with serving({"db": db}, locked) as gateway:
        await gateway.host.update_lock()
    async with serving({"db": db}, locked | APPS) as gateway:
        async with connect(gateway, LEGACY, APPS) as client:
            assert await client.text("db__wipe") == "production"
