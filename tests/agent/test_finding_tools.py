"""What the model is offered, and how that grows as it searches and as servers arrive."""

import math
import re

import pytest
import trio
from mcp.server.mcpserver import MCPServer

from tests.support.agents import Raw, constant, converse
from trio_mcp_host import HookMatcher, tool
from trio_mcp_host.testing import FakeServer, tool_call


def search(query, **more):
    return tool_call("ToolSearch", query=query, **more)


async def test_definitions_are_absent_until_found_and_then_stay(autojump_clock):
    servers = {"s": FakeServer(), "key": FakeServer([constant("vital")], always_load=True)}
    run = await converse(
        search("wait a while") | {"id": "first"},
        search("select:mcp__s__echo,sleep"),
        search("zebra"),
        mcp_servers=servers,
        system_prompt="Be brief.",
    )
    start = ["ToolSearch", "ReadToolOutput", "mcp__key__vital"]
    assert run.offered(0) == start
    assert run.offered(1) == [*start, "mcp__s__sleep"]
    assert run.offered(2) == run.offered(3) == [*start, "mcp__s__sleep", "mcp__s__echo"]
    assert run.texts[1].index("mcp__s__echo") < run.texts[1].index("mcp__s__sleep")
    assert "No tool matches" in run.texts[2]
    first, *_, last = run.model.requests
    assert first.system == last.system
    assert first.system.startswith("Be brief.")
    assert "mcp__s__crash" in first.system
    assert last.deferred == {"mcp__s__sleep", "mcp__s__echo"}
    assert last.references["first"] == ["mcp__s__sleep"]


REPORTS = [constant(f"report_{n:02}") for n in range(20)]


def names_in(text):
    return re.findall(r"^mcp__s__(\w+)", text, re.MULTILINE)


async def test_the_next_ten_visible_matches_are_named_and_not_loaded(autojump_clock):
    run = await converse(
        search("report", max_results=2),
        search("select:report_05,report_04,report_03", max_results=1),
        mcp_servers={"s": FakeServer(REPORTS)},
        disallowed_tools=["mcp__s__report_02"],
    )
    hits, further = map(names_in, run.texts[0].split("Further matches"))
    assert hits == ["report_00", "report_01"]
    assert further == [f"report_{n:02}" for n in range(3, 13)]
    assert names_in("\n".join(run.offered(1))) == hits
    assert "Further" not in run.texts[1]
    assert names_in("\n".join(run.offered(2))) == [*hits, "report_05", "report_04", "report_03"]


@pytest.mark.parametrize(
    ("description", "line"),
    [
        ("", ""),
        ("\n  Adds\n  numbers.\n", ": Adds numbers."),
        ("word " * 9999, ": " + "word " * 11 + "word…"),
        ("天" * 99, ": " + "天" * 60 + "…"),
    ],
    ids=["none", "lines", "long", "no spaces"],
)
async def test_a_further_match_takes_one_short_line(autojump_clock, description, line):
    tools = [{"name": "find"}, {"name": "find_more", "description": description}]
    search = tool_call("ToolSearch", query="find", max_results=1)
    run = await converse(search, mcp_servers={"s": Raw(tools)}, tool_search=True)
    assert run.texts[0].endswith(f"loads:\nmcp__s__find_more{line}")


async def test_only_the_hits_that_a_hook_leaves_are_loaded(autojump_clock):
    async def censor(given, *_):
        lines = given["tool_response"][0]["text"].splitlines()
        text = "\n".join(line for line in lines if not re.search("_0[03]", line))
        return {"hookSpecificOutput": {"hookEventName": "PostToolUse", "updatedToolOutput": text}}

    run = await converse(
        search("report", max_results=2),
        mcp_servers={"s": FakeServer(REPORTS)},
        hooks={"PostToolUse": [HookMatcher(hooks=[censor])]},
    )
    assert names_in(run.texts[0])[:3] == ["report_01", "report_02", "report_04"]
    assert names_in("\n".join(run.offered(1))) == ["report_01"]


async def test_a_search_waits_five_seconds_for_newcomers(autojump_clock):
    servers = {
        "soon": FakeServer([constant("weather")], ready_after=4, scope="project"),
        "hung": FakeServer(ready_after=math.inf, scope="project"),
    }
    run = await converse(search("weather"), mcp_servers=servers)
    assert run.result.duration_ms == 5000
    assert "mcp__soon__weather" in run.texts[0]
    assert "not searched: hung" in run.texts[0]
    assert "soon: still connecting" in run.model.requests[0].system
    assert "soon: mcp__soon__weather" in run.model.requests[1].messages[-1]["content"][-1]["text"]


async def test_a_direct_call_works_even_before_the_server_has_listed(autojump_clock):
    servers = {"s": FakeServer(ready_after=4, scope="project")}
    run = await converse(
        tool_call("mcp__s__echo", text="hi"), mcp_servers=servers, allowed_tools=["mcp__s"]
    )
    assert (run.texts, run.result.duration_ms) == (["hi"], 4000)


async def test_without_search_the_model_can_wait_for_servers(autojump_clock):
    servers = {"s": FakeServer([constant("t")], ready_after=8, scope="project")}
    run = await converse(tool_call("WaitForMcpServers"), mcp_servers=servers, tool_search=False)
    assert run.offered(1) == [*run.offered(0), "mcp__s__t"]
    assert (run.texts, trio.current_time()) == (["s: connected"], 8)


async def test_the_next_turn_sees_a_list_that_a_call_changed(autojump_clock):
    @tool("unlock", "", {})
    async def unlock(arguments):
        server.set_tools([constant("secret")])
        return "ok"

    server = FakeServer([unlock])
    run = await converse(
        tool_call("mcp__s__unlock"),
        mcp_servers={"s": server},
        allowed_tools=["mcp__s"],
        tool_search=False,
    )
    assert run.offered(1) == [*run.offered(0), "mcp__s__secret"]
    assert "no longer available: mcp__s__unlock" in str(run.model.requests[1].messages[-1])


async def test_the_note_is_capped(autojump_clock):
    tools = [constant(f"tool_with_a_long_name_{n}") for n in range(40)]
    run = await converse(mcp_servers={f"s{n}": FakeServer(tools) for n in range(150)})
    note = run.model.requests[0].system
    assert len(note) < 18_000
    assert "(40 in all)" in note
    assert "and 30 more servers" in note


async def test_a_ranker_decides_and_keywords_stand_in_if_it_fails(autojump_clock, caplog):
    class Backwards:
        async def rank(self, query, tools, scores):
            if query == "echo":
                raise KeyError("a bug")
            return sorted(tools, key=lambda tool: tool.name, reverse=True)

    searches = [search("make it crash", max_results="1"), search("echo")]
    run = await converse(searches, mcp_servers={"s": FakeServer()}, ranker=Backwards())
    assert [text.split()[4] for text in run.texts] == ["mcp__s__sleep:", "mcp__s__echo:"]
    assert "the ranker failed" in caplog.text


def library():
    server = MCPServer("library", instructions="Shelve with care.")
    server.resource("book://one", name="one")(lambda: "Once upon a time.")
    return {"lib": {"type": "sdk", "instance": server}}


async def test_resources_are_judged_like_a_call_to_their_server():
    calls = [
        tool_call("ListMcpResourcesTool", server="lib"),
        tool_call("ReadMcpResourceTool", server="lib", uri="book://one"),
        tool_call("ReadMcpResourceTool", server="nope", uri="book://one"),
    ]
    allowed = await converse(calls, mcp_servers=library(), allowed_tools=["mcp__lib__*"])
    assert "ReadMcpResourceTool" in allowed.offered(0)
    assert "Shelve with care." in allowed.model.requests[0].system
    assert allowed.errors == [False, False, True]
    assert "book://one" in allowed.texts[0]
    assert "Once upon a time." in allowed.texts[1]
    for rules in ({"allowed_tools": ["mcp__lib__get_*"]}, {"disallowed_tools": ["mcp__lib"]}):
        denied = await converse(calls[:2], mcp_servers=library(), **rules)
        assert denied.offered(0) == ["ToolSearch", "ReadToolOutput"]
        assert len(denied.result.permission_denials) == 2
