"""Users and groups: what each is served, and that nothing of one reaches another."""

import json
import re
import sys
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import pytest
import trio

from tests.gateway.team import OPERATOR, says_the_key, team, web_server, write_servers, write_users
from tests.support.played_server import MODERN, PlayedServer, text
from tests.support.processes import linux_only, wait_gone
from tests.support.stdio_server import entry
from trio_mcp_host import ConfigError, GatewayUser, HostOptions, open_gateway, open_host
from trio_mcp_host.testing import FakeServer


def played(*tools):
    fields = {"inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}
    return PlayedServer(MODERN, [{"name": tool, **fields} for tool in tools])


def keyed(url):
    return {
        "url": f"{url}/mcp",
        "type": "http",
        "headers": {"X-Key": "${KEY}"},
        "oauth": False,
    }


def by_token(**users):
    async def identify(headers):
        await trio.lowlevel.checkpoint()
        return users.get(headers.get("authorization", "").removeprefix("Bearer "))

    identify.users = users
    return identify


async def test_rules_and_groups_only_narrow():
    users = write_users(
        {
            "ann": {"token": "a", "deny": ["db__drop"]},
            "bob": {"token": "b", "allow": ["db__read", "db__secret"]},
            "eve": {"token": "e", "allow": []},
        }
    )
    options = {"groups": {"write": ["db__write", "db__drop"]}, "disallowed_tools": ["db__secret"]}
    async with team(users, {}, {"db": played("read", "write", "drop", "secret")}, **options) as t:
        assert await t.client("a").tools() == ["db__read", "db__write"]
        assert await t.client("b").tools() == ["db__read"]
        assert await t.client("e").tools() == await t.client("b", "write").tools() == []
        assert await t.client("a", "write").tools() == ["db__write"]
        assert await t.client(OPERATOR, "write").tools() == ["db__write", "db__drop"]
        assert await t.client("a", "write").text("db__read") == "Unknown tool: db__read"
        assert await t.client("b", "write").text("db__write") == "Unknown tool: db__write"
        assert await t.client("a", "wirte").status() == 404
        assert await t.client("nobody", "write").status() == 401
        for page in ("status", "metrics"):
            response = await t.http.get(t.url[:-3] + page, headers=t.client("a").headers)
            assert response.status_code == 403

        # A session of the whole gateway does not carry its tools into a group.
        narrow = t.client("a", "write")
        narrow.session = (await t.client("a").initialize()).session
        assert await narrow.status() == 404


@pytest.mark.parametrize(
    "groups", [{"mcp": []}, {"status": []}, {"a/b": []}, {"a": "db__*"}, ["a"]]
)
async def test_a_bad_group_is_refused(groups):
    async with open_host() as host:
        with pytest.raises(ConfigError, match="group"):
            async with open_gateway(host, groups=groups):
                pass


async def test_without_an_operator_nobody_comes_in_unasked():
    async with team(by_token(a=GatewayUser("ann")), token=False) as t:
        assert (await t.http.post(t.url, json={})).status_code == 401
        assert await t.client("a").status() == 200


async def test_a_callback_that_fails_lets_nobody_in(caplog):
    async def identify(headers):
        if headers["authorization"].endswith("raises"):
            raise KeyError(headers["authorization"])
        return "ann" if headers["authorization"].endswith("a") else GatewayUser("b", env={"K": "v"})

    async with team(identify) as t:
        assert [await t.client(token).status() for token in ("raises", "a", "b")] == [503] * 3
    assert "list it in user_variables" in caplog.text and "Bearer" not in caplog.text


async def test_a_variable_never_falls_back(monkeypatch):
    monkeypatch.setenv("KEY", "operators")
    users = write_users({"ann": {"token": "a", "env": {"KEY": "anns"}}, "bob": {"token": "b"}})
    async with web_server(says_the_key) as url, team(users, {"s": keyed(url)}) as t:
        assert await t.client(OPERATOR).text("s__whoami") == "key operators"
        assert await t.client("a").text("s__whoami") == "key anns"
        assert await t.client("b").tools() == []
        assert "KEY, which is not set" in await t.client("b").text("s__whoami")

        write_servers({"s": keyed(url), "new": keyed(url)})
        await t.host.reload_config()
        assert await t.client("a").text("new__whoami") == "key anns"
        assert "KEY, which is not set" in await t.client("b").text("new__whoami")

        await t.host.set_enabled("new", False)
        assert await t.client("a").tools() == ["s__whoami"]
        await t.host.set_enabled("new", True)
        assert await t.client("a").text("new__whoami") == "key anns"
        await t.host.remove_server("new")
        assert await t.client("a").tools() == ["s__whoami"]
    users.remove("ann")  # The only one who set it.
    async with web_server(says_the_key) as url, team(users, {"s": keyed(url)}) as t:
        assert "KEY, which is not set" in await t.client("b").text("s__whoami")


async def read_for_user(written, value):
    options = HostOptions(mcp_servers=json.dumps({"s": written | {"disabled": True}}))
    async with open_host(options) as host:
        return host._fleet.own["s"].config.for_user(frozenset({"V"}), {"V": value})


@pytest.mark.parametrize(
    ("written", "value", "why"),
    [
        ({"command": "${V}"}, "x", "what runs"),
        ({"command": "sh -c 'echo ${V}'"}, "x", "what runs"),
        ({"command": "sh", "args": ["-c", "serve --key '${V}'"]}, "x", "what runs"),
        ({"command": "python", "args": ["-c", "main('${OTHER:-${V}}')"]}, "x", "what runs"),
        ({"command": "node", "args": ["-e", "main('${V}')"]}, "x", "what runs"),
        ({"command": "ssh", "args": ["box", "serve", "${V}"]}, "x", "what runs"),
        ({"command": "serve", "envFile": "${V}"}, "x", "what runs"),
        ({"command": "serve", "args": ["${V}"]}, "--admin", "an option"),
        ({"command": "serve", "cwd": "homes/${V}"}, "../bob", "another folder"),
        ({"command": "bridge", "args": ["https://${V}/mcp"]}, "x", "host"),
        ({"url": "${V}"}, "https://x.invalid", "host"),
        ({"url": "https://a.invalid${V}"}, ".x.invalid", "host"),
        ({"url": "https://${V}.a.invalid/mcp"}, "x", "host"),
        ({"url": "https://a.invalid:${V}/mcp"}, "1", "host"),
        ({"url": "https://a.invalid/u/${V}/mcp"}, "..", "another path"),
        ({"url": "https://a.invalid", "oauth": {"issuer": "${V}"}}, "https://x", "what runs"),
        ({"url": "https://a.invalid", "headers": {"A": "${V}"}}, "x\r\nB: y", "line break"),
    ],
)
async def test_a_users_value_decides_neither_what_runs_nor_where(written, value, why):
    assert why in (await read_for_user(written, value)).error


async def test_a_users_value_stays_text():
    value, quoted = "a@b/c?d ${HOME}", "a%40b%2Fc%3Fd%20%24%7BHOME%7D"
    remote = await read_for_user({"url": "https://u:${V}@a.invalid/${V}?k=${V}"}, value)
    assert remote.url == f"https://u:{quoted}@a.invalid/{quoted}?k={quoted}"
    written = {"args": ["-e", "K=${V}"], "env": {"A": "${V}", "DB": "postgres://u:${V}@db/x"}}
    local = await read_for_user({"command": "docker", **written}, value)
    assert local.args == ("-e", f"K={value}")
    assert local.env == {"A": value, "DB": f"postgres://u:{quoted}@db/x"}


@linux_only
@pytest.mark.slow
async def test_removing_a_user_ends_all_that_is_theirs(monkeypatch):
    monkeypatch.setenv("KEY", "operators")
    users = write_users({"ann": {"token": "a", "env": {"KEY": "anns"}}, "bob": {"token": "b"}})
    own = {"command": entry()["command"], "args": entry()["args"]}
    servers = {"own": own | {"env": {"MINE": "${KEY}"}}, "common": own}
    shared, began = played("wait"), trio.Event()
    show = "reply(repr((os.environ.get('MINE'), os.environ.get('KEY'))))"

    async def wait(params):
        began.set()
        await trio.sleep_forever()

    async def call():
        assert "may have run" in (await ann.post("tools/call", name="shared__wait")).text

    shared.handlers["tools/call"] = wait
    async with team(users, servers, {"shared": shared}) as t:
        ann, bob = await t.client("a").initialize(), await t.client("b").initialize()
        assert await ann.text("own__run", code=show) == "('anns', None)"
        assert await bob.text("own__run", code=show) == "(None, None)"
        assert await bob.text("common__run", code=show) == "(None, None)"
        pid = int(await ann.text("own__run", code="reply(str(os.getpid()))"))
        async with ann.stream() as stream, trio.open_nursery() as nursery:
            nursery.start_soon(call)
            await began.wait()
            command = [sys.executable, "-m", "trio_mcp_host", "users", "remove", "ann"]
            monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
            await trio.run_process(command)
            await stream.aread()  # It ends, though nobody has told the gateway.
        await wait_gone(pid)
        assert (await ann.status(), await bob.status()) == (401, 200)

        # Somebody else of the same name does not take over the session.
        again = t.client(users.add("ann"))
        await t.gateway.reload_users()
        again.session = ann.session
        assert await again.status() == 404


async def test_a_user_who_is_removed_while_being_identified_stays_out():
    asked, removed = trio.Event(), trio.Event()

    async def identify(headers):
        user = None if removed.is_set() else GatewayUser("ann")
        asked.set()
        await removed.wait()
        return user

    async def remove():
        await asked.wait()
        await t.gateway.remove_user("ann")
        removed.set()

    async with team(identify) as t, trio.open_nursery() as nursery:
        nursery.start_soon(remove)
        assert await t.client("a").status() == 401


async def test_a_broken_edit_changes_nothing_and_new_rights_apply():
    users = write_users({"ann": {"token": "a"}})
    async with team(users, {}, {"db": played("read", "drop")}) as t:
        for broken in ("", '{"users": {'):
            users.path.write_text(broken)
            with pytest.raises(ConfigError):
                await t.gateway.reload_users()
            assert await t.client("a").tools() == ["db__read", "db__drop"]
        write_users({"ann": {"token": "a", "deny": ["db__drop"]}})
        await t.gateway.reload_users()
        assert await t.client("a").tools() == ["db__read"]


# Floods


# Nothing crosses

NAMES = ("ann", "bob", "cy")
ACTIONS = "list search call save read hold answer session borrow remove rekey revoke reload".split()
STEPS = st.tuples(st.sampled_from(NAMES), st.sampled_from(ACTIONS), st.sampled_from([None, "g"]))


@hypothesis.settings(max_examples=hypothesis.settings().max_examples // 10)
@hypothesis.given(st.lists(STEPS, min_size=20, max_size=40))
def test_nothing_crosses_between_users(steps):
    """All that is a user's has `of-NAME` in it. Each tries to use what the others were given."""
    trio.run(play, steps)


async def play(steps):
    shared = played("big", "ask")

    async def work(params):
        mark = params["arguments"]["mark"]
        if params["name"] == "big":
            return text(f"{mark}\n" * 5000)
        if "inputResponses" in params:
            return text(f"answered {mark}")
        form = {"message": mark, "requestedSchema": {"type": "object", "properties": {}}}
        question = {"method": "elicitation/create", "params": form}
        return {"resultType": "input_required", "inputRequests": {"q": question}}

    shared.handlers["tools/call"] = work
    users = by_token(
        ann=GatewayUser("ann", env={"KEY": "of-ann"}),
        bob=GatewayUser("bob", env={"KEY": "of-bob"}),
        cy=GatewayUser("cy"),
    )
    paths, held, sessions = [], [], []  # Each with its owner and group.
    options = {"search": True, "groups": {"g": ["own__*", "shared__*"]}, "user_variables": ["KEY"]}
    host = {"env": {"KEY": "of-operator"}, "max_output_tokens": 1000}
    async with (
        web_server(says_the_key) as url,
        team(users, {"own": keyed(url)}, {"shared": shared}, host, **options) as t,
    ):
        for name, action, group in steps:
            client, mark = t.client(name, group), f"of-{name}"
            client.capabilities = {"elicitation": {}}

            async def send(method, client=client, own=name, **params):
                response = await client.post(method, **params)
                assert set(re.findall(r"of-(ann|bob|cy|operator)", response.text)) <= {own}
                return response

            def call(tool, arguments, **more):
                given = {"name": tool, "arguments": arguments}
                return send("tools/call", name="call_tool", arguments=given, **more)

            match action:
                case "list":
                    await send("server/discover")
                    await send("tools/list")
                case "search":
                    await send("tools/call", name="search_tools", arguments={"query": "whoami"})
                case "call":
                    key = users.users[name].env.get("KEY", "revoked")
                    said = (await call("own__whoami", {})).text
                    assert (f"key {key}" in said) == ("revoked" not in key)
                case "save":
                    notice = (await call("shared__big", {"mark": mark})).text
                    paths.append((name, group, re.search(r"/[^\s\"]+\.txt", notice)[0]))
                case "read":
                    for owner, place, path in paths:
                        read = await call("ReadToolOutput", {"path": path, "limit": 2})
                        assert (mark in read.text) == ((owner, place) == (name, group))
                case "hold":
                    result = (await call("shared__ask", {"mark": mark})).json()["result"]
                    held.append((name, group, result["requestState"], *result["inputRequests"]))
                case "answer":
                    for owner, place, state, key in list(held):
                        more = {
                            "requestState": state,
                            "inputResponses": {key: {"action": "accept"}},
                        }
                        said = (await call("shared__ask", {"mark": f"of-{owner}"}, **more)).text
                        assert ("answered" in said) == ((owner, place) == (name, group))
                        if "answered" in said:
                            held.remove((owner, place, state, key))
                case "session":
                    sessions.append((name, group, (await client.initialize()).session))
                case "borrow":
                    for owner, place, client.session in sessions:
                        is_own = (owner, place) == (name, group)
                        assert (await send("ping")).status_code == (200 if is_own else 404)
                case "remove" | "rekey" | "revoke":
                    if action != "remove":
                        key = f"{mark}-{action}d"
                        users.users[name] = GatewayUser(name, env={"KEY": key})
                    await t.gateway.remove_user(name)
                    for kept in paths, held, sessions:
                        kept[:] = [
                            (owner, "gone", *rest) if owner == name else (owner, place, *rest)
                            for owner, place, *rest in kept
                        ]
                case "reload":
                    await t.host.reload_config()


async def test_denials_with_spaces_between_them_all_deny():
    users = write_users({"ann": {"token": "a", "deny": ["s__echo t__echo"]}})
    async with team(users, in_process={name: FakeServer() for name in "stu"}) as t:
        assert [name for name in await t.client("a").tools() if "echo" in name] == ["u__echo"]
