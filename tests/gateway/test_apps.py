"""MCP Apps through the gateway."""

import json

import pytest
import trio

from tests.gateway.clients import ERAS, connect, serving
from tests.gateway.team import OPERATOR, team
from tests.support.played_server import LEGACY, META, MODERN, PlayedServer, text
from trio_mcp_host import HookMatcher

UI = "io.modelcontextprotocol/ui"
HTML = "text/html;profile=mcp-app"
APPS = {"extensions": {UI: {"mimeTypes": [HTML]}}}
VIEW = "ui://chart/view.html"
CSP = {"ui": {"csp": {"connectDomains": ["https://example.com"]}}}

each_client = pytest.mark.parametrize("era", ERAS)


def charts(revision=LEGACY, private="refresh", data="data://rows"):
    tools = [
        {"name": "show", "_meta": {"ui": {"resourceUri": VIEW}, "ui/resourceUri": VIEW}},
        {"name": private, "_meta": {"ui": {"visibility": ["app"]}}},
        {"name": "export", "_meta": {"ui": {"visibility": ["model"]}}},
    ]
    server = PlayedServer(revision, tools, resources={})
    resources = [{"uri": VIEW, "name": "view", "mimeType": HTML}, {"uri": data, "name": "rows"}]
    server.handlers |= {
        "tools/call": lambda params: text(params["name"]),
        "resources/list": lambda _: {"resources": resources},
        "resources/read": lambda params: {
            "contents": [{"uri": params["uri"], "mimeType": HTML, "text": "<p>", "_meta": CSP}]
        },
    }
    return server


async def ui_by_name(client):
    tools = (await client.result("tools/list"))["tools"]
    return {tool["name"]: tool.get("_meta", {}).get("ui") for tool in tools}


async def error(client, method, **params):
    return (await client.reply(method, **params))["error"]["message"]


@each_client
@pytest.mark.parametrize("server_era", ERAS)
@pytest.mark.parametrize("search", [False, True])
async def test_a_view_is_read_and_calls_its_servers_tools(era, server_era, search, autojump_clock):
    async with serving({"s": charts(server_era)}, search=search) as gateway:
        async with connect(gateway, era, APPS) as client:
            assert client.greeting["capabilities"]["extensions"] == APPS["extensions"]
            tools = {tool["name"]: tool for tool in (await client.result("tools/list"))["tools"]}
            uri = "ui://s/chart/view.html"
            assert tools["s__show"]["_meta"] == {"ui": {"resourceUri": uri}, "ui/resourceUri": uri}
            read = await client.result("resources/read", uri=uri)
            assert read["contents"] == [{"uri": uri, "mimeType": HTML, "text": "<p>", "_meta": CSP}]
            assert (await client.result("resources/list"))["resources"][0]["uri"] == uri
            assert await client.text("s__show") == "show"
            for name in ("show", "refresh"):
                assert tools[name]["_meta"] == {"ui": {"visibility": ["app"]}}
                assert await client.text(name) == name
            assert "Unknown tool" in await error(client, "tools/call", name="export")
            for own in ("data://rows", VIEW):
                read = await client.result("resources/read", uri=own)
                assert read["contents"][0]["uri"] == own


@each_client
async def test_other_clients_see_neither_views_nor_their_tools(era, autojump_clock):
    server = charts()
    async with serving({"s": server}) as gateway, connect(gateway, era) as client:
        assert "extensions" not in client.greeting["capabilities"]
        tools = (await client.result("tools/list"))["tools"]
        assert [(t["name"], t.get("_meta")) for t in tools] == [
            ("s__show", None),
            ("s__export", None),
        ]
        resources = (await client.result("resources/list"))["resources"]
        assert [each["uri"] for each in resources] == ["mcp://s/data://rows"]
        for name in ("refresh", "s__refresh", "show"):
            assert "Unknown tool" in await error(client, "tools/call", name=name)
        for uri in ("ui://s/chart/view.html", f"mcp://s/{VIEW}", VIEW):
            assert "not found" in await error(client, "resources/read", uri=uri)
    assert not server.seen("tools/call") + server.seen("resources/read")


async def test_a_model_cannot_reach_a_views_tool_through_a_search(autojump_clock):
    server = charts()
    async with serving({"s": server}, search=True) as gateway:
        async with connect(gateway, LEGACY, APPS) as client, connect(gateway) as plain:
            assert "s__refresh" not in await client.text("search_tools", query="refresh")
            for name in ("refresh", "s__refresh"):
                assert (await client.call("call_tool", name=name))["isError"]
            assert (await ui_by_name(client))["call_tool"] == {"visibility": ["model"]}
            assert await plain.tool_names() == ["search_tools", "call_tool"]
            await client.heard(), await plain.heard()
            server.tools = server.tools[:1]
            server.notify("tools/list_changed")
            assert "notifications/tools/list_changed" in [m["method"] for m in await client.heard()]
            assert await plain.heard() == []
    assert not server.seen("tools/call")


async def test_a_view_is_not_offered_the_tools_of_a_plain_server(autojump_clock):
    async with serving({"s": charts(), "db": PlayedServer()}) as gateway:
        async with connect(gateway, LEGACY, APPS) as client:
            assert (await ui_by_name(client))["db__t"] == {"visibility": ["model"]}
            assert "Unknown tool" in await error(client, "tools/call", name="t")


async def test_no_view_reaches_the_app_only_tool_of_a_server_without_views(autojump_clock):
    plain = charts(private="reset")
    del plain.tools[0]
    async with serving({"s": charts(), "db": plain}, log="calls.jsonl") as gateway:
        async with connect(gateway, LEGACY, APPS) as client:
            assert "db__reset" not in await client.tool_names()
            for name in ("reset", "db__reset"):
                assert "Unknown tool" in await error(client, "tools/call", name=name)
    assert not plain.seen("tools/call")
    last = json.loads((await trio.Path("calls.jsonl").read_text()).splitlines()[-1])
    assert (last["server"], last["tool"], last["outcome"]) == ("db", "reset", "denied")


async def test_a_group_keeps_one_servers_views_from_anothers_tools(caplog):
    servers = {"a": charts(), "b": charts(private="poll")}
    async with team(None, {}, servers, groups={"a": ["a"]}) as t:
        both, only_a = t.client(OPERATOR), t.client(OPERATOR, "a")
        both.capabilities = only_a.capabilities = APPS
        assert "refresh" in await only_a.tools() and "separate groups" not in caplog.text
        for name in ("poll", "b__poll"):
            assert "Unknown tool" in await only_a.text(name)
        assert await both.tools() == await both.tools()
        assert caplog.text.count("separate groups") == 1


@pytest.mark.parametrize("denied", [[], ["a__refresh"]])
async def test_a_name_that_two_servers_have_reaches_neither(denied, autojump_clock):
    a, b = charts(), charts(data="data://other")
    async with serving({"a": a, "b": b}, disallowed_tools=denied) as gateway:
        async with connect(gateway, LEGACY, APPS) as client:
            assert "refresh" not in await client.tool_names()
            assert "'a' and 'b'" in await error(client, "tools/call", name="refresh")
            assert "'a' and 'b'" in await error(client, "resources/read", uri=VIEW)
            await client.result("resources/read", uri="data://other")
    assert not a.seen("tools/call") + b.seen("tools/call") + a.seen("resources/read")


async def test_rules_and_hooks_hold_for_a_view(autojump_clock):
    seen = []

    async def watch(given, tool_use_id, context):
        seen.append(given["tool_name"])

    hooks = {"hooks": {"PreToolUse": [HookMatcher("mcp__a", [watch])]}}
    servers = {"a": charts(), "b": charts(private="poll"), "c": charts(private="tick")}
    rules = {"allowed_tools": ["a__show", "a__refresh", "b"], "disallowed_tools": ["b__poll"]}
    async with serving(servers, hooks, **rules) as gateway:
        async with connect(gateway, LEGACY, APPS) as client:
            assert await client.text("refresh") == "refresh"
            await client.result("resources/read", uri="ui://a/chart/view.html")
            for name in ("poll", "tick"):
                assert "Unknown tool" in await error(client, "tools/call", name=name)
            for uri in ("ui://a/chart/other.html", "mcp://a/data://rows", "ui://c/chart/view.html"):
                assert "not found" in await error(client, "resources/read", uri=uri)
    assert seen == ["mcp__a__refresh", "ReadMcpResourceTool"]


@pytest.mark.parametrize("host_options", [{}, APPS])
async def test_a_2026_server_is_told_what_each_client_has(host_options, autojump_clock):
    server = charts(MODERN)
    async with serving({"s": server}, host_options) as gateway:
        for capabilities in (APPS, {}):
            async with connect(gateway, LEGACY, capabilities) as client:
                await client.call("s__show")
    told = [call["_meta"][f"{META}clientCapabilities"] for call in server.seen("tools/call")]
    assert [UI in each["extensions"] for each in told] == [True, False]


async def test_an_older_servers_instance_is_told_what_its_client_has(autojump_clock):
    server = charts()
    entry = {"type": "sdk", "name": "s", "instance": server, "share": False}
    async with serving({"s": entry}, APPS) as gateway:
        for capabilities in (APPS, {}):
            async with connect(gateway, LEGACY, capabilities) as client:
                assert await client.text("refresh" if capabilities else "s__show")
    told = ["extensions" in each["capabilities"] for each in server.seen("initialize")]
    assert told == [True, True, False]  # The first is the host's own, which supplies the lists.


async def test_a_view_is_served_with_a_tool_that_its_entry_includes(autojump_clock):
    entry = {"type": "sdk", "name": "s", "instance": charts(), "includeTools": ["show"]}
    async with serving({"s": entry}) as gateway, connect(gateway, LEGACY, APPS) as client:
        await client.result("resources/read", uri="ui://s/chart/view.html")
        assert "Unknown tool" in await error(client, "tools/call", name="refresh")
