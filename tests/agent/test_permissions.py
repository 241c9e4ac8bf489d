"""Who decides whether a model's call runs."""

import json

import hypothesis.strategies as st
import pytest
import trio
import trio.testing
from hypothesis import given, settings

from tests.support.agents import constant, converse
from trio_mcp_host import (
    ConfigError,
    HostOptions,
    PermissionResultAllow,
    PermissionResultDeny,
    open_host,
    tool,
)
from trio_mcp_host.testing import FakeServer, tool_call

ECHO = tool_call("mcp__s__echo", text="hi")


async def runnable(layout, **options):
    """The (server, tool) pairs that run when a model calls every tool that there is."""
    servers = {name: FakeServer(list(map(constant, tools))) for name, tools in layout.items()}
    async with open_host(HostOptions(mcp_servers=servers)) as host:
        await converse([tool_call(name) for name in host.tools], host=host, **options)
    return {(name, called) for name, server in servers.items() for called, _ in server.calls}


LAYOUT = {"s": ["get_a", "get.b", "put"], "s2": ["get_a"], "s__x": ["t"], "a.b": ["t"]}
ALL_OF_S = {("s", "get_a"), ("s", "get.b"), ("s", "put")}


@pytest.mark.parametrize(
    ("rule", "pairs"),
    [
        ("mcp__s__*", ALL_OF_S),
        ("mcp__s", ALL_OF_S),
        ("mcp__s__put", {("s", "put")}),
        ("mcp__s__get_*", {("s", "get_a"), ("s", "get.b")}),
        ("mcp__s__get.b", {("s", "get.b")}),
        ("mcp__s__get_b", {("s", "get.b")}),
        ("mcp__a.b__t", {("a.b", "t")}),
        ("mcp__a_b", {("a.b", "t")}),
        ("mcp__s__pu?", set()),
        ("mcp__s__", set()),
        ("mcp__absent__*", set()),
        ("Bash", set()),
    ],
)
async def test_allow_rules(autojump_clock, rule, pairs):
    assert await runnable(LAYOUT, allowed_tools=[rule]) == pairs


async def test_a_rule_with_two_readings_denies_both_and_cannot_allow(autojump_clock):
    layout = {"s": ["x__t", "other"], "s__x": ["t"]}
    bypass = {"permission_mode": "bypassPermissions"}
    assert await runnable(layout, disallowed_tools=["mcp__s__x__t"], **bypass) == {("s", "other")}
    assert await runnable(layout, disallowed_tools=["mcp__*"], **bypass) == set()
    with pytest.raises(ConfigError, match="could mean server 's' or 's__x'"):
        await runnable(layout, allowed_tools=["mcp__s__x__t"])


async def test_a_denial_tells_the_model_the_result_and_the_developer(autojump_clock, caplog):
    server = FakeServer()
    run = await converse(ECHO | {"id": "c1"}, mcp_servers={"s": server})
    assert (run.errors, server.calls) == ([True], [])
    assert run.result.permission_denials == [
        {"tool_name": "mcp__s__echo", "tool_use_id": "c1", "tool_input": {"text": "hi"}}
    ]
    assert "add 'mcp__s__echo' to allowed_tools" in caplog.text


async def test_a_disallowed_tool_is_hidden_everywhere(autojump_clock):
    searches = [tool_call("ToolSearch", query=q) for q in ("echo", "select:mcp__s__echo")]
    run = await converse(
        searches, ECHO, mcp_servers={"s": FakeServer()}, disallowed_tools=["mcp__s__echo"]
    )
    assert "mcp__s__echo" not in str([run.init, run.texts[:2], run.offered(2)])
    assert "mcp__s__echo" not in run.model.requests[0].system


@pytest.mark.parametrize(
    ("mode", "allowed", "ran", "asked"),
    [
        ("default", False, [], ["read", "write", "person"]),
        ("default", True, ["read", "write"], ["person"]),
        ("acceptEdits", False, [], ["read", "write", "person"]),
        ("bypassPermissions", False, ["read", "write"], ["person"]),
        ("plan", True, ["read"], []),
        ("plan", False, [], ["read"]),
        ("dontAsk", True, ["read", "write"], []),
        ("dontAsk", False, [], []),
    ],
)
async def test_modes(autojump_clock, mode, allowed, ran, asked):
    names = ["read", "write", "person"]
    server = FakeServer([constant(name, readOnlyHint=name == "read") for name in names])
    server._entries["person"]["_meta"] = {"anthropic/requiresUserInteraction": True}
    questions = []

    async def refuse(name, arguments, context):
        questions.append(context.tool.tool)
        return PermissionResultDeny(message="No.")

    await converse(
        [tool_call(f"mcp__s__{name}") for name in names],
        mcp_servers={"s": server},
        permission_mode=mode,
        allowed_tools=["mcp__s"] * allowed,
        can_use_tool=refuse,
    )
    assert ([name for name, _ in server.calls], questions) == (ran, asked)


@pytest.mark.parametrize(
    ("answer", "text", "denied"),
    [
        (PermissionResultAllow(), "hi", False),
        (PermissionResultAllow(updated_input={"text": "other"}), "other", False),
        (PermissionResultDeny(message="Not today."), "Not today.", True),
        (PermissionResultDeny(), "was refused", True),
        (PermissionResultAllow(updated_input="text"), "could not be obtained", True),
        (True, "could not be obtained", True),
        (KeyError("a bug"), "could not be obtained", True),
    ],
)
async def test_can_use_tool(autojump_clock, answer, text, denied):
    async def decide(name, arguments, context):
        assert (name, arguments.pop("text")) == ("mcp__s__echo", "hi")
        await trio.sleep(60)  # A person's time is not the call's.
        if isinstance(answer, Exception):
            raise answer
        return answer

    server = FakeServer(timeout=1000)
    run = await converse(ECHO, mcp_servers={"s": server}, can_use_tool=decide)
    assert text in run.texts[0]
    assert (len(run.result.permission_denials), len(server.calls)) == (denied, not denied)


async def test_a_denial_can_interrupt_and_questions_come_one_at_a_time(autojump_clock):
    asked = []

    async def decide(name, arguments, context):
        asked.append(trio.current_time())
        await trio.sleep(1)
        return PermissionResultDeny(interrupt=len(asked) == 2)

    run = await converse([ECHO] * 4, mcp_servers={"s": FakeServer()}, can_use_tool=decide)
    assert (asked, run.errors, run.result.subtype) == ([0, 1], [True] * 4, "error_during_execution")


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        ({"behavior": "allow", "updatedInput": {"text": "other"}}, "other"),
        ({"behavior": "allow"}, "hi"),
        ({"behavior": "deny", "message": "No."}, "No."),
        ({"behavior": "maybe"}, "could not be obtained"),
        ("allow", "could not be obtained"),
    ],
)
async def test_the_prompt_tool(autojump_clock, answer, text):
    @tool("ask", "Ask permission.", {"tool_name": str, "input": dict, "tool_use_id": str})
    async def ask(arguments):
        return json.dumps(answer)

    gate = FakeServer([ask])
    run = await converse(
        [ECHO, tool_call("mcp__gate__ask")],
        mcp_servers={"s": FakeServer(), "gate": gate},
        allowed_tools=["mcp__gate"],
        permission_prompt_tool_name="mcp__gate__ask",
    )
    assert text in run.texts[0]
    assert "no tool named" in run.texts[1]
    assert "mcp__gate__ask" not in run.init["tools"]
    assert [(a["tool_name"], a["input"]) for _, a in gate.calls] == [
        ("mcp__s__echo", {"text": "hi"})
    ]


words = st.lists(st.sampled_from(["a", "b", "_", "__", ".", "é"]), min_size=1, max_size=3).map(
    "".join
)


@st.composite
def cases(draw):
    layout = draw(
        st.dictionaries(words, st.sets(words, min_size=1, max_size=3), min_size=1, max_size=3)
    )
    pairs = st.sampled_from([(s, t) for s, tools in layout.items() for t in sorted(tools)])
    rules = st.tuples(pairs, st.sampled_from(["tool", "prefix", "server", "star"]))
    return layout, draw(st.lists(rules, max_size=3)), draw(st.lists(rules, max_size=3))


def spell(rule):
    (server, name), form = rule
    return f"mcp__{server}" + {"tool": f"__{name}", "prefix": f"__{name[0]}*", "star": "__*"}.get(
        form, ""
    )


def meant(rule, layout):
    (server, name), form = rule
    fits = {"tool": name.__eq__, "prefix": lambda other: other.startswith(name[0])}.get(form, bool)
    return {(server, other) for other in layout[server] if fits(other)}


@settings(max_examples=250)
@given(cases(), st.sampled_from(["default", "acceptEdits", "bypassPermissions", "dontAsk"]))
def test_for_any_rules_no_denied_tool_runs(case, mode):
    layout, allowed, denied = case

    async def main():
        return await runnable(
            {server: sorted(tools) for server, tools in layout.items()},
            allowed_tools=list(map(spell, allowed)),
            disallowed_tools=list(map(spell, denied)),
            permission_mode=mode,
        )

    try:
        ran = trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    except ConfigError as error:
        assert "could mean" in str(error)
        return
    assert not any(ran & meant(rule, layout) for rule in denied)
    if mode != "bypassPermissions":
        assert {server for server, _ in ran} <= {server for (server, _), _ in allowed}
    if not denied:
        assert all(meant(rule, layout) <= ran for rule in allowed)


async def test_the_verdict_is_on_the_live_tool_and_not_the_cached_one(autojump_clock):
    def server(read_only):
        tools = [constant("t", readOnlyHint=read_only)]
        return FakeServer(tools, type="http", url="https://db.example/mcp")

    await converse(mcp_servers={"s": server(True)})
    live = server(False)
    rules = {"permission_mode": "plan", "allowed_tools": ["mcp__s"]}
    run = await converse(tool_call("mcp__s__t"), mcp_servers={"s": live}, **rules)
    assert run.init["mcp_servers"][0]["status"] == "pending"
    assert (live.calls, len(run.result.permission_denials)) == ([], 1)


async def test_a_denied_server_is_neither_mentioned_nor_started(autojump_clock):
    server = FakeServer()
    run = await converse(
        [tool_call("ToolSearch", query="echo"), tool_call("mcp__vault__echo", text="hi")],
        mcp_servers={"vault": server},
        lazy=True,
        disallowed_tools=["mcp__vault"],
    )
    assert (server.starts, len(run.result.permission_denials)) == ([], 1)
    assert "vault" not in run.model.requests[0].system + run.texts[0]


@pytest.mark.parametrize(
    ("rule", "warns"),
    [
        ("mcp__s__ecoh", True),
        ("mcp__S__echo", True),
        ("echo", True),
        ("mcp__s__ec*", False),
        ("mcp__down__echo", False),
        ("Bash", False),
    ],
)
async def test_a_misspelt_deny_rule_is_warned_of_once(autojump_clock, caplog, rule, warns):
    servers = {"s": FakeServer(), "down": FakeServer(down=True)}
    await converse(ECHO, mcp_servers=servers, disallowed_tools=[rule])
    assert caplog.text.count("matches no tool") == warns
