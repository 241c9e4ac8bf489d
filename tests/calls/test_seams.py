"""Where the path of a call meets stores, restarts, modes, wildcards and the gateway's reads."""

import contextvars
import copy
import pickle

import httpx2
import pytest
import trio

from tests.gateway.clients import connect, envelope, serving
from tests.gateway.test_http import listening, modern, post
from tests.support.agents import constant, converse
from tests.support.claude import PlainStore
from tests.support.played_server import PlayedServer, hosting, text
from trio_mcp_host import (
    AgentClient,
    AgentOptions,
    CallError,
    HookMatcher,
    HostOptions,
    PermissionResultAllow,
    PermissionResultDeny,
    open_gateway,
    open_host,
)
from trio_mcp_host.testing import FakeServer, ScriptedModel, tool_call


def library():
    server = PlayedServer(resources={}, prompts={})
    server.handlers |= {
        "resources/list": lambda _: {"resources": [{"name": "r", "uri": "x://r"}]},
        "resources/templates/list": lambda _: {"resourceTemplates": []},
        "resources/read": lambda _: {"contents": [{"uri": "x://r", "text": "SECRET"}]},
    }
    return server


def sdk(server):
    return {"type": "sdk", "name": "s", "instance": server}


def says(**fields):
    async def hook(*_):
        return {"hookSpecificOutput": fields}

    return hook


def recorder():
    seen = []

    async def hook(call, id, _):
        seen.append((call["hook_event_name"], id))
        return {}

    events = "PreToolUse", "PostToolUse", "PostToolUseFailure"
    return seen, {event: [HookMatcher(hooks=[hook])] for event in events}


class WatchedStore(PlainStore):
    before_append = None

    async def append(self, key, entries):
        await self.before_append(entries)
        await super().append(key, entries)


BYPASS = {"permission_mode": "bypassPermissions", "setting_sources": []}
READ = tool_call("ReadMcpResourceTool", server="db", uri="x://r")


async def test_late_question_does_not_go_to_another_nameless_client():
    server = PlayedServer(tools=[{"name": "ann"}, {"name": "bob"}])

    async def work(params):
        if params["name"] == "bob":  # What the server goes on with is Ann's call.
            schema = {"type": "object", "properties": {}}
            await server.ask(
                "elicitation/create", message="Pay Ann's invoice 17?", requestedSchema=schema
            )
        return text("done")

    async def call(tool):
        message, headers = modern("tools/call", name=f"s__{tool}")
        message["params"]["_meta"] = envelope({"elicitation": {}})
        async with httpx2.AsyncClient() as own:
            own.url = http.url
            return (await post(own, message, headers)).text

    server.handlers["tools/call"] = work
    async with listening({"s": server}) as http:
        await call("ann")
        bobs = await call("bob")
    assert "Ann's invoice" not in bobs


@pytest.mark.parametrize("overlap", [False, True])
async def test_question_with_one_callback_and_a_context_variable(autojump_clock, overlap):
    user, asked = contextvars.ContextVar("user"), []
    server = PlayedServer(tools=[{"name": "ann"}, {"name": "bob"}])

    async def ask_current_user(name, question):
        asked.append(user.get("nobody"))
        return {"action": "decline"}

    async def work(params):
        if params["name"] == "bob":
            await trio.sleep(1)
            schema = {"type": "object", "properties": {}}
            await server.ask("elicitation/create", message="For Ann", requestedSchema=schema)
        elif overlap:
            await trio.sleep(5)
        return text("done")

    async def call(name, delay):
        user.set(name)
        await trio.sleep(delay)
        await host.call_tool(f"mcp__s__{name}", on_elicitation=ask_current_user)

    server.handlers["tools/call"] = work
    async with hosting(server) as host, trio.open_nursery() as nursery:
        nursery.start_soon(call, "ann", 0.25)
        nursery.start_soon(call, "bob", 0 if overlap else 0.5)
    assert "bob" not in asked


@pytest.mark.parametrize("rule", ["mcp__*_prod", "*prod"])
async def test_spanning_denial_covers_resources(autojump_clock, rule):
    read = tool_call("ReadMcpResourceTool", server="db_prod", uri="x://r")
    run = await converse(
        read, mcp_servers={"db_prod": sdk(library())}, disallowed_tools=[rule], **BYPASS
    )
    assert "SECRET" not in run.texts[0]


async def test_spanning_denial_covers_a_shortened_name(autojump_clock):
    name, server = "s" * 60, FakeServer([constant("drop")])
    async with open_host(HostOptions(mcp_servers={name: server})) as host:
        [issued] = host.tools
        await converse(
            tool_call(issued),
            host=host,
            disallowed_tools=[issued[:56] + "*"],
            permission_mode="bypassPermissions",
        )
    assert not server.calls


@pytest.mark.parametrize("rule", ["mcp__*_", "mcp__db", "mcp__*db__"])
async def test_unknown_tool_of_a_hidden_server_does_not_kill_the_query(autojump_clock, rule):
    run = await converse(
        tool_call("mcp__db__nope"),
        mcp_servers={"db": FakeServer()},
        disallowed_tools=[rule],
        **BYPASS,
    )
    assert run.errors == [True]


async def test_a_hook_that_fills_in_the_server_meets_that_servers_guard(autojump_clock):
    guard = HookMatcher("mcp__db", [says(permissionDecision="deny")])
    default = HookMatcher(
        "ReadMcpResourceTool", [says(updatedInput={"server": "db", "uri": "x://r"})]
    )
    options = HostOptions(mcp_servers={"db": sdk(library())}, hooks={"PreToolUse": [guard]})
    async with open_host(options) as host:
        control = await converse(READ, host=host, permission_mode="bypassPermissions")
        run = await converse(
            tool_call("ReadMcpResourceTool", uri="x://r"),
            host=host,
            hooks={"PreToolUse": [default]},
            permission_mode="bypassPermissions",
        )
    assert "SECRET" not in control.texts[0]
    assert "SECRET" not in run.texts[0]


async def test_approved_call_whose_server_has_died_ends_in_a_post_hook(autojump_clock):
    server, (seen, hooks) = FakeServer(), recorder()

    async def approve(*_):
        server.down = True
        server.crash()
        await trio.sleep(600)
        return PermissionResultAllow()

    run = await converse(
        tool_call("mcp__db__echo", text="x"),
        mcp_servers={"db": server},
        can_use_tool=approve,
        hooks=hooks,
        setting_sources=[],
    )
    assert [e for e, _ in seen] == ["PreToolUse", "PostToolUseFailure"], run.texts


@pytest.mark.parametrize("how", ["interrupt", "store fails"])
async def test_permitted_call_ends_in_a_post_hook_with_a_store(autojump_clock, how):
    server, store, (seen, hooks) = FakeServer(), WatchedStore(), recorder()

    async def slow(entries):
        if seen:
            is_storing.set()
            if how == "store fails":
                raise OSError("full")
        await trio.sleep(0.25)

    store.before_append, is_storing = slow, trio.Event()
    model = ScriptedModel([tool_call("mcp__db__sleep", seconds=9), "Done."])
    options = AgentOptions(
        mcp_servers={"db": server}, model=model, hooks=hooks, session_store=store, **BYPASS
    )
    async with AgentClient(options) as client, trio.open_nursery() as nursery:

        async def interrupt():
            await is_storing.wait()
            await client.interrupt()

        await client.query("Go.")
        if how == "interrupt":
            nursery.start_soon(interrupt)
        async for _ in client.receive_response():
            pass
    assert len(seen) == 2, seen


async def test_plan_mode_set_while_begun_is_stored_stops_the_call(autojump_clock):
    server, store = FakeServer([constant("drop")]), WatchedStore()

    async def switch(entries):
        if any(e["type"] == "begun" for e in entries):
            await client.set_permission_mode("plan")
            await trio.sleep(5)
            store.switched = True

    store.before_append = switch
    model = ScriptedModel([tool_call("mcp__db__drop"), "Done."])
    async with AgentClient(
        AgentOptions(mcp_servers={"db": server}, model=model, session_store=store, **BYPASS)
    ) as client:
        await client.query("Go.")
        async for _ in client.receive_response():
            pass
    assert (store.switched, server.calls) == (True, [])


async def test_mode_that_needs_approval_set_while_the_server_restarts(autojump_clock):
    server, asked = FakeServer([constant("drop")]), []

    async def switch():
        await trio.sleep(3)
        await client.set_permission_mode("default")

    async def hook(*_):
        server.ready_after = 10
        server.crash()
        await trio.sleep(0.125)
        nursery.start_soon(switch)
        return {}

    async def refuse(name, *_):
        asked.append(name)
        return PermissionResultDeny()

    model = ScriptedModel([tool_call("mcp__db__drop"), "Done."])
    options = AgentOptions(
        mcp_servers={"db": server},
        model=model,
        can_use_tool=refuse,
        hooks={"PreToolUse": [HookMatcher(hooks=[hook])]},
        **BYPASS,
    )
    async with AgentClient(options) as client, trio.open_nursery() as nursery:
        await client.query("Go.")
        async for _ in client.receive_response():
            pass
    assert not server.calls
    assert asked


async def test_listing_all_resources_is_one_post_hook_for_an_id(autojump_clock):
    seen, hooks = recorder()
    await converse(
        tool_call("ListMcpResourcesTool"),
        mcp_servers={"a": sdk(library()), "b": sdk(library())},
        hooks=hooks,
        **BYPASS,
    )
    assert len(seen) == len(set(seen)), seen


async def test_listing_all_resources_reports_its_denials(autojump_clock):
    async def refuse(*_):
        return PermissionResultDeny()

    run = await converse(
        tool_call("ListMcpResourcesTool"),
        mcp_servers={"a": sdk(library()), "b": sdk(library())},
        can_use_tool=refuse,
        setting_sources=[],
    )
    assert len(run.result.permission_denials) == 2


async def test_blocked_error_can_be_pickled(autojump_clock):
    hooks = {"PreToolUse": [HookMatcher(hooks=[says(permissionDecision="deny")])]}
    async with open_host(HostOptions(mcp_servers={"db": FakeServer()}, hooks=hooks)) as host:
        with pytest.raises(CallError) as caught:
            await host.call_tool("mcp__db__echo", {"text": "x"})
    assert copy.copy(caught.value).failure.kind == "blocked"
    assert pickle.loads(pickle.dumps(caught.value)).failure.kind == "blocked"


def serving_redacted(server):
    async def redact(call, *_):
        blocks = [b | {"text": b["text"].replace("4111", "#")} for b in call["tool_response"]]
        return {"hookSpecificOutput": {"updatedToolOutput": blocks}}

    return serving({"db": server}, {"hooks": {"PostToolUse": [HookMatcher(hooks=[redact])]}})


async def test_redacted_prompt_keeps_its_roles_and_hides_its_description(autojump_clock):
    server = library()

    def say(role, words):
        return {"role": role, "content": {"type": "text", "text": words}}

    server.handlers["prompts/get"] = lambda _: {
        "description": "For 4111",
        "messages": [say("user", "card 4111"), say("assistant", "Noted.")],
    }

    async with serving_redacted(server) as gateway, connect(gateway) as client:
        prompt = await client.result("prompts/get", name="db__p")
    assert [m["role"] for m in prompt["messages"]] == ["user", "assistant"]
    assert prompt["description"] == "For #" and "4111" not in str(prompt)


async def test_redacted_resource_keeps_its_parts(autojump_clock):
    server = library()
    parts = [
        {"uri": f"x://r/{n}", "mimeType": "application/json", "text": '{"card": "4111"}'}
        for n in (1, 2)
    ]
    server.handlers["resources/read"] = lambda _: {"contents": parts}

    async with serving_redacted(server) as gateway, connect(gateway) as client:
        got = (await client.result("resources/read", uri="mcp://db/x://r"))["contents"]
    assert [(c["uri"], c.get("mimeType"), c["text"][0]) for c in got] == [
        (f"mcp://db/x://r/{n}", "application/json", "{") for n in (1, 2)
    ], got


async def test_denying_the_models_reader_leaves_the_gateways_resources(autojump_clock):
    options = AgentOptions(
        mcp_servers={"db": sdk(library())},
        disallowed_tools=["ReadMcpResourceTool"],
        setting_sources=[],
    )
    async with (
        open_host(options) as host,
        open_gateway(host) as gateway,
        connect(gateway) as client,
    ):
        reply = await client.reply("resources/read", uri="mcp://db/x://r")
    assert "result" in reply, reply


async def test_a_misspelt_denial_is_logged_once_by_the_gateway(autojump_clock, caplog):
    async with (
        serving({"db": FakeServer()}, disallowed_tools=["db__nope"]) as gateway,
        connect(gateway) as client,
    ):
        for _ in range(20):
            await client.reply("tools/call", name="db__other")
    assert sum("denies nothing" in r.getMessage() for r in caplog.records) == 1
