"""`RunCode` through the gateway."""

import json

import pytest
import trio

from tests.gateway.clients import ASKABLE, ERAS, connect, serving
from tests.support.agents import constant
from tests.support.played_server import LEGACY, PlayedServer
from tests.support.programs import recording
from trio_mcp_host import HookMatcher
from trio_mcp_host.testing import FakeServer

each_client = pytest.mark.parametrize("era", ERAS)


@each_client
@pytest.mark.parametrize("search", [False, True])
async def test_a_program_calls_what_is_served_and_nothing_else(era, search, autojump_clock):
    async def audit(given, id, context):
        seen.append(given["tool_name"])

    log, seen = [], []
    servers = {"s": FakeServer([recording(log, "put"), recording(log, "drop")])}
    hooks = {"hooks": {"PreToolUse": [HookMatcher(hooks=[audit])]}}
    code = """
print([tool['name'] for tool in await search_tools('put drop')])
await call_tool('s__put', {'n': 1})
await call_tool('mcp__s__put', {'n': 2})
await call_tool('s__drop')
"""
    options = {"search": search, "code_mode": True, "disallowed_tools": ["s__drop"]}
    async with serving(servers, hooks, **options) as gateway, connect(gateway, era) as client:
        others = ["search_tools", "call_tool"] if search else ["s__put"]
        assert await client.tool_names() == [*others, "RunCode"]
        call = {"name": "RunCode", "arguments": {"code": code}, "_meta": {"progressToken": 1}}
        result = await client.result("tools/call", **call)
        progress = [m["params"] for m in await client.heard() if m["method"].endswith("progress")]
        assert "Unknown tool" in await client.text("RunCode", code="await call_tool('RunCode')")
    text = result["content"][0]["text"]
    assert result["isError"] and "Unknown tool: s__drop" in text and text.endswith("['s__put']\n")
    assert log == [("put", {"n": 1}), ("put", {"n": 2})]
    assert seen[:4] == ["RunCode", "search_tools", "mcp__s__put", "mcp__s__put"]
    assert [note["progress"] for note in progress] == [1, 2, 3, 4]


async def test_without_the_option_there_is_no_such_tool(autojump_clock):
    async with serving({}) as gateway, connect(gateway) as client:
        assert "error" in await client.reply("tools/call", name="RunCode", arguments={"code": "1"})


@each_client
async def test_each_call_that_needs_a_person_asks(era, autojump_clock):
    server = PlayedServer(
        tools=[{"name": "t", "_meta": {"anthropic/requiresUserInteraction": True}}]
    )
    code = "for n in range(3): await call_tool('s__t', {'n': n})"
    call = {"name": "RunCode", "arguments": {"code": code}}
    async with serving({"s": server}, code_mode=True) as gateway:
        async with connect(gateway, era, ASKABLE) as client:
            _, reply = await client.begin("tools/call", **call)
            for action in ("accept", "decline"):
                if era == LEGACY:
                    question = await client.unasked.receive()
                    await client.write(id=question["id"], result={"action": action})
                else:
                    held = (await reply.receive())["result"]
                    answers = {key: {"action": action} for key in held["inputRequests"]}
                    more = {"requestState": held["requestState"], "inputResponses": answers}
                    _, reply = await client.begin("tools/call", **call, **more)
            result = (await reply.receive())["result"]
    assert "PermissionError" in result["content"][0]["text"]
    assert [call["arguments"] for call in server.seen("tools/call")] == [{"n": 0}]


async def test_a_large_output_is_saved_for_its_client_alone(autojump_clock):
    async with serving({}, {"max_output_tokens": 100}, code_mode=True) as gateway:
        async with connect(gateway) as ann, connect(gateway) as bob:
            notice = await ann.text("RunCode", code="'x' * 5000")
            path = notice.partition("saved whole in ")[2].partition("\n")[0]
            code = f"len(await read_result({path!r}))"
            assert "must not be repeated" in notice
            assert await ann.text("RunCode", code=code) == "5000"
            assert "No result is saved" in await bob.text("RunCode", code=code)


async def test_a_search_shows_the_output_schema(autojump_clock):
    server = PlayedServer(tools=[{"name": "rows", "outputSchema": {"type": "object"}}])
    async with serving({"s": server}, search=True, code_mode=True) as gateway:
        async with connect(gateway) as client:
            found = json.loads(await client.text("search_tools", query="rows"))
    assert found["outputSchema"] == {"type": "object"}


async def test_one_clients_flood_of_programs_costs_only_that_client(autojump_clock):
    """Ann starts more than the 64 that may run in all, and 8 of them run."""
    slow = {"name": "RunCode", "arguments": {"code": "import time\ntime.sleep(100)"}}
    async with serving({"s": FakeServer([constant("t")])}, code_mode=True) as gateway:
        async with connect(gateway) as ann, connect(gateway) as bob:
            replies = [(await ann.begin("tools/call", **slow))[1] for _ in range(70)]
            await trio.sleep(1)
            began = trio.current_time()
            assert await bob.text("RunCode", code="await call_tool('s__t')") == "ok"
            assert trio.current_time() == began
            results = [(await reply.receive())["result"] for reply in replies]
    refused = [result["content"][0]["text"] for result in results if result["isError"]]
    assert refused == ["The program did not run: too many are running. Try again later."] * (70 - 8)
