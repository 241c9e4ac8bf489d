"""What the gateway serves fits real clients: names, schemas, instructions and error codes."""

import json

import jsonschema
import pytest
import trio
import trio.testing
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gateway.clients import ASKABLE, connect, serving
from tests.support.played_server import LEGACY, MODERN, Error, PlayedServer, in_turn, text
from tests.support.stdio_server import entry
from trio_mcp_host import HookMatcher, RemoteServer, StdioServer

LONG = ["list_service_level_objective_alerts_in_" + end for end in ("region", "family")]


def with_tools(*names, **capabilities):
    server = PlayedServer(tools=[{"name": name} for name in names], **capabilities)
    server.handlers["tools/call"] = lambda params: text(params["name"])
    return server


def prefixed(server, prefix):
    return {"type": "sdk", "name": "s", "instance": server, "prefix": prefix}


# Names


@pytest.mark.parametrize("server", ["observability", "s" * 70])
async def test_long_names_leave_room_and_keep_their_ends(server, autojump_clock):
    async with serving({server: with_tools(*LONG)}) as gateway, connect(gateway) as client:
        names = await client.tool_names()
        assert [(len(name), name[-6:]) for name in names] == [(50, "region"), (50, "family")]
        assert [await client.text(name) for name in names] == LONG
        for issued in gateway.host.tools.values():  # As an earlier release served them.
            assert await client.text(issued.name.removeprefix("mcp__")) == issued.tool


async def test_a_shortened_name_waits_for_its_server_and_works_in_rules(autojump_clock):
    async with serving({"observability": with_tools(*LONG)}) as gateway, connect(gateway) as client:
        first, second = await client.tool_names()
        issued = next(iter(gateway.host.tools)).removeprefix("mcp__")

    def slow():
        server = with_tools(*LONG)

        async def late(_):
            await trio.sleep(8)
            return {"tools": server.tools}

        server.handlers["tools/list"] = late
        return {"observability": server}

    spellings = first, issued, f"observability__{LONG[0]}"
    for rules in [{"allowed_tools": [second]}, *({"disallowed_tools": [s]} for s in spellings)]:
        async with serving(slow(), **rules) as gateway, connect(gateway) as client:
            assert "error" in await client.reply("tools/call", name=spellings[-1])
            assert await client.tool_names() == [second]
    async with serving(slow()) as gateway, connect(gateway) as client:
        assert await client.text(first) == LONG[0]


@pytest.mark.parametrize("rule", ["o__drop", "o__dr*", "o__Drop", "observability__drop"])
async def test_an_entry_sets_its_prefix(rule, autojump_clock):
    server = with_tools("drop", LONG[0], prompts={})
    server.handlers["prompts/list"] = lambda _: {"prompts": [{"name": "p"}]}
    server.handlers["prompts/get"] = lambda _: {"messages": []}
    servers = {"observability": prefixed(server, "o"), "other": with_tools("t")}
    async with serving(servers, allowed_tools=["o"], disallowed_tools=[rule]) as gateway:
        async with connect(gateway) as client:
            assert await client.tool_names() == [f"o__{LONG[0]}"]
            assert await client.text(f"o__{LONG[0]}") == LONG[0]
            assert "error" in await client.reply("tools/call", name="o__drop")
            assert (await client.result("prompts/list"))["prompts"] == [{"name": "o__p"}]
            await client.result("prompts/get", name="o__p")


async def test_a_search_goes_by_served_names(autojump_clock):
    async with serving({"s": prefixed(with_tools("t"), "p")}, search=True) as gateway:
        async with connect(gateway) as client:
            found = await client.text("search_tools", query="select:p__t")
            assert json.loads(found)["name"] == "p__t"
            assert await client.text("call_tool", name="p__t") == "t"


async def test_a_typed_entry_takes_a_prefix():
    program = entry()
    servers = {
        "observability": StdioServer(program["command"], program["args"], prefix="obs"),
        "remote": RemoteServer("http://127.0.0.1/mcp", prefix="not__legal"),
    }
    async with serving(servers) as gateway, connect(gateway) as client:
        assert await client.tool_names() == ["obs__echo", "obs__run"]
        assert "prefix must be" in gateway.host.servers["remote"].error


async def test_a_prefix_cannot_take_another_servers_names(autojump_clock, caplog):
    prefixes = {"a": "db", "b": "x", "c": "x", "d": "not__legal"}
    servers = {name: prefixed(with_tools("t"), prefix) for name, prefix in prefixes.items()}
    async with serving(servers | {"db": with_tools("t")}) as gateway, connect(gateway) as client:
        assert await client.tool_names() == ["a__t", "b__t", "c__t", "db__t"]
        assert "prefix must be" in gateway.host.servers["d"].error
    assert caplog.text.count("keeps its name") == 3


@pytest.mark.parametrize(
    ("rule", "warning"),
    [
        ("githbu", "'githbu' names no server, so it allows nothing. Did you mean 'github'?"),
        ("githbu__*", "Did you mean 'github'?"),
        ("github__serach", "names no tool, so it allows nothing. Did you mean 'github__search'?"),
        ("github__s*", None),
        ("github", None),
    ],
)
async def test_a_rule_that_allows_nothing_is_warned_of(rule, warning, autojump_clock, caplog):
    servers = {"github": with_tools("search")}
    async with serving(servers, allowed_tools=[rule]) as gateway, connect(gateway) as client:
        assert await client.tool_names() == ([] if warning else ["github__search"])
    assert caplog.text.count(warning) == 1 if warning else not caplog.text


# Instructions


async def test_the_start_of_the_instructions_tells_of_every_server(autojump_clock):
    servers, texts = {}, [f"Server {n} is for topic {n}. ".ljust(1500, "x") for n in range(6)]
    for n, instructions in enumerate(texts):
        server = servers[f"s{n}"] = PlayedServer()
        hello = {"protocolVersion": LEGACY, "capabilities": {}, "instructions": instructions}
        server.handlers["initialize"] = lambda _, hello=hello: hello
    async with serving(servers) as gateway, connect(gateway) as client:
        joined = client.greeting["instructions"]
    assert all(each[:200] in joined[:2048] and each in joined for each in texts)


# Schemas


@pytest.mark.parametrize(
    ("given", "mended"),
    [
        ({"type": "int"}, {"type": "integer"}),
        ({"type": ["String", "str", "null"]}, {"type": ["string", "null"]}),
        ({"type": "datetime", "description": None}, {}),
        ({"type": "list"}, {"type": "array", "items": {}}),
        ({"items": [{"type": "bool"}]}, {"prefixItems": [{"type": "boolean"}], "items": {}}),
        ({"minimum": 0, "exclusiveMinimum": True}, {"exclusiveMinimum": 0}),
        ({"properties": {"b": {"required": True}}}, {"properties": {"b": {}}, "required": ["b"]}),
        ({"pattern": "(?P<a>x)", "maxLength": "5", "anyOf": []}, {}),
        ({"not": {"type": "thing"}}, {}),
        ({"default": {"type": "int"}, "x-mine": 1},) * 2,
    ],
)
async def test_an_invalid_schema_is_mended(given, mended, autojump_clock):
    schema = {"type": "object", "properties": {"a": given}}
    server = PlayedServer(tools=[{"name": "t", "inputSchema": schema, "outputSchema": schema}])
    async with serving({"s": server}) as gateway, connect(gateway) as client:
        (tool,) = (await client.result("tools/list"))["tools"]
    assert tool["inputSchema"]["properties"] == tool["outputSchema"]["properties"] == {"a": mended}


# Those that the validator has no function for.
OTHER_KEYWORDS = """
    title description $comment $schema $id $anchor $dynamicAnchor $defs contentEncoding
    contentMediaType deprecated readOnly writeOnly examples minContains maxContains
""".split()
KEYWORDS = sorted({*jsonschema.Draft202012Validator.VALIDATORS, *OTHER_KEYWORDS})
LEAVES = st.sampled_from([None, True, False, 0, -1, 1.5, "", "int", "array", "#a b"])
SCHEMAS = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYWORDS), inner),
    max_leaves=8,
)


@pytest.mark.slow
def test_whatever_is_mended_is_valid():
    tools = []

    @settings(max_examples=150, derandomize=True, deadline=None)
    @given(st.dictionaries(st.sampled_from(KEYWORDS), SCHEMAS, max_size=5))
    def add_tool(schema):
        tools.append({"name": f"t{len(tools)}", "inputSchema": schema, "outputSchema": schema})

    async def listed():
        async with (
            serving({"s": PlayedServer(tools=tools)}) as gateway,
            connect(gateway, MODERN) as client,
        ):
            return (await client.result("tools/list"))["tools"]

    add_tool()
    served = trio.run(listed, clock=trio.testing.MockClock(autojump_threshold=0))
    assert len(served) == len(tools)
    for tool in served:
        jsonschema.Draft202012Validator.check_schema(tool["inputSchema"])
        jsonschema.Draft202012Validator.check_schema(tool.get("outputSchema", {}))
    assert (
        sum("outputSchema" in tool for tool in served) > len(tools) / 2
    )  # An empty one is left out.


CARD = {"type": "object", "properties": {"card": {"type": "string"}, "n": {}}, "required": ["n"]}
WRAPPED = {"type": "object", "properties": {"result": {"type": "string"}}, "required": ["result"]}


@pytest.mark.parametrize(
    ("schema", "rewrite", "structured"),
    [
        (CARD, None, {"card": "4242", "n": 1}),
        (CARD, lambda t: t.replace("4242", "****"), {"card": "****", "n": 1}),
        (WRAPPED, lambda _: "hidden", {"result": "hidden"}),
        (CARD, lambda _: "hidden", None),
        (CARD, lambda _: '{"card": 0, "n": 1}', None),
    ],
)
async def test_a_hook_costs_no_tool_its_output_schema(schema, rewrite, structured, autojump_clock):
    async def hook(given, tool_use_id, context):
        if rewrite:
            blocks = [block | {"text": rewrite(block["text"])} for block in given["tool_response"]]
            return {"hookSpecificOutput": {"updatedToolOutput": blocks[-1:]}}
        return None

    server = PlayedServer(tools=[{"name": "t", "outputSchema": schema}])
    data = {"structuredContent": {"card": "4242", "n": 1}}
    server.handlers["tools/call"] = lambda _: text("One row") | data
    hooks = {"hooks": {"PostToolUse": [HookMatcher(None, [hook])]}}
    async with serving({"s": server}, hooks) as gateway, connect(gateway) as client:
        assert (await client.result("tools/list"))["tools"][0]["outputSchema"] == schema
        result = await client.call("s__t")
    assert ("4242" in json.dumps(result)) == (not rewrite)
    assert result.get("structuredContent") == structured
    assert result["isError"] == (not structured) == ("succeeded" in result["content"][-1]["text"])


# Error codes


async def test_a_2026_client_never_gets_a_code_that_its_revision_forbids(autojump_clock):
    page = {"mode": "url", "url": "https://example.com/in", "message": "m", "elicitationId": "1"}
    server = PlayedServer(prompts={})
    visit = Error(-32042, "Sign in", {"elicitations": [page]})
    server.handlers |= dict.fromkeys(["tools/call", "prompts/get"], lambda _: visit)
    async with serving({"s": server}) as gateway:
        async with connect(gateway, LEGACY) as client:
            assert (await client.reply("tools/call", name="s__t"))["error"]["code"] == -32042
        async with connect(gateway, MODERN, {"elicitation": {"url": {}}}) as client:
            asked = await client.call("s__t")
            answers = {key: {"action": "decline"} for key in asked["inputRequests"]}
            again = {"requestState": asked["requestState"], "inputResponses": answers}
            assert (await client.result("tools/call", name="s__t", arguments={}, **again))[
                "isError"
            ]
        async with connect(gateway, MODERN) as client:
            error = (await client.reply("tools/call", name="s__t"))["error"]
            assert (error["code"], page["url"] in error["message"]) == (-32021, True)
            assert error["data"] == {"requiredCapabilities": {"elicitation": {"url": {}}}}
            assert (await client.reply("prompts/get", name="s__p"))["error"]["code"] == -32603
            server.handlers["tools/call"] = lambda _: Error(-32050)
            assert (await client.reply("tools/call", name="s__t"))["error"]["code"] == -32603


# Questions


async def test_a_2026_client_gets_a_servers_questions_together_and_by_their_keys(autojump_clock):
    form = {"message": "Who?", "requestedSchema": {"type": "object", "properties": {}}}
    question = {"method": "elicitation/create", "params": form}
    rounds = [dict.fromkeys(keys, question) for keys in ("abc", "a")]
    server = PlayedServer(MODERN)
    server.handlers["tools/call"] = in_turn(
        *({"resultType": "input_required", "inputRequests": each} for each in rounds), text("ran")
    )
    async with serving({"s": server}) as gateway, connect(gateway, MODERN, ASKABLE) as client:

        async def answer(asked):
            answers = {key: {"action": "accept"} for key in asked["inputRequests"]}
            again = {"requestState": asked["requestState"], "inputResponses": answers}
            return await client.result("tools/call", name="s__t", arguments={}, **again)

        first = await client.call("s__t")
        assert first["inputRequests"].keys() == set("abc")
        second = await answer(first)
        (key,) = second["inputRequests"]
        assert key != "a"  # Or an answer that is sent again would count for it.
        assert (await answer(second))["content"] == text("ran")["content"]
    assert server.seen("tools/call")[-1]["inputResponses"].keys() == {"a"}
