"""A denial denies what it plainly means, wherever it is written."""

import os
from pathlib import Path

import pytest
import trio

from tests.config.test_entries import from_file
from tests.config.test_files import load, load_file, servers, write
from tests.config.test_other_hosts import offered
from tests.gateway.clients import connect, serving
from tests.support.agents import constant, converse
from trio_mcp_host import AgentOptions, CallError, HookMatcher, HostOptions, open_gateway, open_host
from trio_mcp_host.testing import FakeServer, tool_call

LAYOUT = {"db": ["drop_table", "drop_view", "read", "bash"], "db2": ["drop_view", "drop_views"]}
EVERY = [f"mcp__{server}__{tool}" for server, tools in LAYOUT.items() for tool in tools]
DROP = ["mcp__db__drop_table"]
SLIPS = [
    "drop_table",
    "mcp__db__Drop_Table",
    "mcp__db_drop_table",
    "mcp__db__drop_tables",
    "mcp__db__drop_table(*)",
    "drop-table",
    "dropTable",
    "mcp__DB__drop_tabel",
    "db.drop_table",
    "mcp:db:drop_table",
    "mcp__db__drop-t*",
    "Bash, mcp__db__drop_table",
    "mcp__db__wipe|mcp__db__drop_table",
    "mcp__db__wipe mcp__db__drop_table",
]
CASES = [
    *((rule, DROP) for rule in SLIPS),
    ("mcp__DB", EVERY[:4]),
    ("mcp__db__.*", EVERY[:4]),
    ("mcp__db2__drop_views", ["mcp__db2__drop_views"]),
    ("mcp__db__drop_view", ["mcp__db__drop_view"]),
    ("drop_view", ["mcp__db__drop_view", "mcp__db2__drop_view"]),
    *((rule, []) for rule in ("Bash", "Read(./a(b)/*)", "mcp__db3__drop_table", "mcp__db_drop__*")),
]


def fakes():
    return {name: FakeServer(list(map(constant, tools))) for name, tools in LAYOUT.items()}


def settings(content, scope="project"):
    write(Path(os.environ["HOME"] if scope == "user" else ".", ".claude/settings.json"), content)


async def not_run(**options):
    started = fakes()
    calls = [tool_call(name) for name in EVERY]
    await converse(calls, mcp_servers=started, permission_mode="bypassPermissions", **options)
    ran = [f"mcp__{name}__{tool}" for name, server in started.items() for tool, _ in server.calls]
    return [name for name in EVERY if name not in ran]


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(("rule", "denied"), CASES)
async def test_disallowed_tools(autojump_clock, caplog, rule, denied, lazy):
    assert await not_run(disallowed_tools=[rule], lazy=lazy) == denied
    if denied == DROP:
        assert caplog.text.count("taken for 'drop_table' of server 'db'") == 1


@pytest.mark.parametrize(("rule", "denied"), CASES)
async def test_settings_restrict_servers_from_code(autojump_clock, rule, denied):
    settings({"permissions": {"deny": [rule]}})
    async with open_host(HostOptions(mcp_servers=fakes())) as host:
        assert [name for name in EVERY if name not in host.tools] == denied


@pytest.mark.parametrize("rule", SLIPS)
@pytest.mark.parametrize("on_host", [False, True])
async def test_the_gateway(autojump_clock, rule, on_host):
    options = AgentOptions(mcp_servers=fakes(), disallowed_tools=[rule] * on_host)
    async with (
        open_host(options) as host,
        open_gateway(host, disallowed_tools=[rule] * (not on_host)) as gateway,
        connect(gateway) as client,
    ):
        assert "error" in await client.reply("tools/call", name="db__drop_table")
        assert "result" in await client.reply("tools/call", name="db__drop_view")


@pytest.mark.parametrize("rule", SLIPS)
async def test_allow_rules_stay_exact(autojump_clock, rule):
    db = fakes()["db"]
    await converse(tool_call(DROP[0]), mcp_servers={"db": db}, allowed_tools=[rule])
    assert db.calls == []


def restricted(server, **keys):
    return open_host(HostOptions(mcp_servers={"s": {"type": "sdk", "instance": server, **keys}}))


@pytest.mark.parametrize("key", ["excludeTools", "disabledTools", "disabled_tools"])
@pytest.mark.parametrize("rule", ["drop-table", "drop_tables", "mcp__s_drop_table", "dropTable"])
async def test_an_entrys_denial_is_read_against_each_list(autojump_clock, caplog, key, rule):
    async def left(*names):
        server.set_tools(list(map(constant, names)))
        await trio.sleep(60)
        return [tool.tool for tool in host.servers["s"].tools]

    async with restricted(server := FakeServer([]), **{key: [rule]}) as host:
        for names in (["read"], ["read", "drop_table"], ["read", "drop_table"]):
            assert await left(*names) == ["read"]
        assert caplog.text.count("taken for 'drop_table'") == 1
        assert await left("drop_table", rule) == ["drop_table"]


@pytest.mark.parametrize(
    ("pair", "is_denied"),
    [
        *((pair, True) for pair in ("run_query/run_queries", "drop_index/drop_indexes")),
        *(
            (pair, False)
            for pair in (
                "unlock_user/unblock_user lock_user/block_user query_mssql/query_mysql "
                "get_form/get_from get_plan/get_planes get_new/get_news start_trial/start_trail"
            ).split()
        ),
    ],
)
async def test_a_different_word_is_no_slip(autojump_clock, pair, is_denied):
    for rule, name in (pair.split("/"), reversed(pair.split("/"))):
        async with restricted(FakeServer([constant(name)]), excludeTools=[rule]) as host:
            status = await host.wait_ready("s")
        assert (status.status, not status.tools) == ("connected", is_denied)


@pytest.mark.parametrize(("rule", "is_denied"), [("mcp__mssql", False), ("mcp__myslq", True)])
async def test_a_different_word_is_another_server(autojump_clock, rule, is_denied):
    settings({"permissions": {"deny": [rule]}})
    async with open_host(HostOptions(mcp_servers={"mysql": FakeServer()})) as host:
        assert (not host.tools) == is_denied


async def test_a_denial_follows_a_list_that_changes(autojump_clock):
    async with (
        serving({"db": FakeServer()}, disallowed_tools=["db__drop_tables"]) as gateway,
        connect(gateway) as client,
    ):
        assert "db__echo" in await client.tool_names()
        await gateway.host.remove_server("db")
        await gateway.host.add_server("db", FakeServer([constant("drop_table"), constant("a")]))
        assert await client.tool_names() == ["db__a"]


async def test_a_denial_of_a_tool_that_a_file_took_away_stays_exact(autojump_clock):
    rule = "mcp__db2__drop_views"
    settings({"permissions": {"deny": [rule]}})
    assert await not_run(disallowed_tools=[rule], setting_sources=["project"]) == [rule]


@pytest.mark.parametrize("scope", ["project", "user"])
@pytest.mark.parametrize("strict", [False, True])
async def test_settings_hold_for_added_servers_and_child_hosts(autojump_clock, scope, strict):
    settings({"permissions": {"deny": DROP}}, scope)
    async with open_host(HostOptions(strict_mcp_config=strict)) as host:
        async with open_host(HostOptions(mcp_servers=fakes()), parent=host) as child:
            assert sorted(child.tools) == sorted(EVERY[1:])
        await host.add_server("db", fakes()["db"])
        assert sorted(host.tools) == sorted(EVERY[1:4])
    async with open_host(HostOptions(mcp_servers=fakes(), setting_sources=[])) as host:
        assert DROP[0] in host.tools


async def test_a_reload_brings_new_denials_to_added_servers_and_child_hosts(autojump_clock):
    async with open_host(HostOptions()) as host:
        async with open_host(HostOptions(mcp_servers=fakes()), parent=host) as child:
            for name, entry in fakes().items():
                await host.add_server(name, entry)
            for denied, left in [(DROP, EVERY[1:]), ([], EVERY)]:
                settings({"permissions": {"deny": denied}})
                await host.reload_config()
                await trio.sleep(1)
                assert sorted(host.tools) == sorted(child.tools) == sorted(left)
            with trio.move_on_after(1) as quiet:
                async with child.watch() as changes:
                    await host.reload_config()
                    await changes.receive()
            assert quiet.cancelled_caught
        await host.remove_server("db")
        await host.reload_config()
        await trio.sleep(1)
        assert sorted(host.tools) == sorted(EVERY[4:])


async def test_settings_deny_a_built_in_tool(autojump_clock):
    settings({"permissions": {"deny": ["ToolSearch"]}})
    run = await converse(mcp_servers=fakes(), setting_sources=["project"])
    assert "ToolSearch" not in run.init["tools"]


def test_the_users_settings_turn_a_server_off_and_load_none():
    write(Path(os.environ["HOME"], ".claude.json"), servers("x", ["own"]))
    write(".mcp.json", servers("x", ["my_db", "b"]))
    settings({"disabledMcpjsonServers": ["my-db"]}, "user")
    assert {name: s.disabled for name, s in load().items()} == {"my_db": True, "b": False}


@pytest.mark.parametrize(
    ("matcher", "hook", "denied", "warning"),
    [
        ("Bash|mcp__db__drop_table", {}, DROP, "are denied"),
        ("mcp__db__drop_t.*", {"type": "http"}, DROP, "are denied"),
        ("mcp__db", {}, EVERY[:4], "are denied"),
        *((matcher, {}, [], "not checked") for matcher in (None, "", "*", ".*", ".*table")),
        ("Bash", {}, [], None),
        ("mcp__.*", {"async": True}, [], None),
    ],
)
async def test_a_hook_that_is_not_run(autojump_clock, caplog, matcher, hook, denied, warning):
    hooks = [{"type": "command", "command": "check.sh", **hook}]
    settings({"hooks": {"PreToolUse": [{"matcher": matcher, "hooks": hooks}]}})
    async with open_host(HostOptions(mcp_servers=fakes())) as host:
        assert [name for name in EVERY if name not in host.tools] == denied
        for name in denied:
            with pytest.raises(CallError, match=r"settings.json has a PreToolUse hook.*--scope"):
                await host.call_tool(name)
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


async def test_a_hook_for_every_server_denies_only_the_agent(autojump_clock, caplog):
    hooks = [{"type": "command", "command": "check.sh"}]
    settings({"hooks": {"PreToolUse": [{"matcher": "mcp__.*", "hooks": hooks}]}}, "user")
    started = fakes()
    async with serving(started) as gateway, connect(gateway) as client:
        assert len(await client.tool_names()) == len(EVERY)
        assert not (await client.result("tools/call", name="db__read")).get("isError")
        run = await converse(tool_call(DROP[0]), host=gateway.host, allowed_tools=["mcp__db"])
    assert [tool for tool, _ in started["db"].calls] == ["read"]
    assert "ToolSearch" in run.init["tools"] and not set(EVERY) & set(run.init["tools"])
    assert "settings.json has a PreToolUse hook" in run.texts[0]
    assert caplog.text.count("denied to the agent") == 1
    assert await not_run() == EVERY


async def test_a_reload_brings_that_hook_to_a_conversation_under_way(autojump_clock):
    async def add_hook(*_):
        settings({"hooks": {"PreToolUse": [{"matcher": "mcp__.*", "hooks": [{}]}]}})
        await host.reload_config()

    async with open_host(HostOptions(mcp_servers=fakes())) as host:
        hooks, calls = {"PostToolUse": [HookMatcher(hooks=[add_hook])]}, [tool_call(DROP[0])] * 2
        run = await converse(*calls, host=host, allowed_tools=["mcp__db"], hooks=hooks)
    assert run.errors == [False, True]


@pytest.mark.parametrize(
    ("keys", "left"),
    [
        ({"permission": {"s_writ?": "deny", "s_rea?": "ask"}}, "read? read_all files.delete"),
        ({"permission": {"s_*": "deny", "s_rea?": "allow", "s_Write": "allow"}}, "read"),
        ({"permission": {"s_read-all": "deny", "read": "deny"}}, "read write files.delete"),
        ({"agent": {"build": {"tools": {"s_r*": False}}}}, "write files.delete"),
        ({"agent": {"plan": {"tools": {"s_r*": False}}}}, "read read_all write files.delete"),
    ],
    ids=str,
)
def test_opencodes_rules(keys, left):
    assert offered(load_file(servers("x", "s") | keys)["s"]) == left


@pytest.mark.parametrize(
    "extra",
    [
        {"isolation": {"image": "python"}},
        {"network": "none"},
        {"network": False},
        {"permissions": "none"},
        {"allowed-hosts": ["example.com"]},
        {"_extensions": {"tools": {"allow": ["read"]}}},
        {"security": {"rules": [{"deny": ["write"]}]}},
        {"options": {"read_only": True}},
    ],
    ids=str,
)
def test_a_restriction_at_any_depth_is_refused(extra):
    assert "looks like a restriction" in from_file({"command": "x", **extra}).error


@pytest.mark.parametrize(
    "extra",
    [
        {"isolation": {"enabled": False, "network_mode": "none"}},
        {"network": "host"},
        {"quarantined": False},
        {"env": {"READ_ONLY": "1", "NETWORK": "none"}},
    ],
    ids=str,
)
def test_what_restricts_nothing_is_not_refused(extra):
    server = from_file({"command": "x", **extra})
    assert (server.error, server.disabled) == (None, False)


@pytest.mark.skipif(os.name == "nt", reason="It needs a symbolic link.")
def test_a_home_folder_that_cannot_be_entered_has_no_settings(tmp_path):
    closed = tmp_path / "closed"
    closed.symlink_to(closed)  # Unlike a mode of 0, a loop keeps root out too.
    [server] = load(mcp_servers={"s": {"command": "x"}}, env={"HOME": str(closed)}).values()
    assert server.error is None
