"""What a client of either era gets from servers of either era. Times are exact, on a mock clock."""

import contextvars
import datetime
import functools
import json
import math

import mcp_types
import pytest
import trio
import trio.testing

from tests.gateway.clients import ASKABLE, ERAS, connect, envelope, serving
from tests.support.played_server import LEGACY, META, MODERN, Error, PlayedServer, text
from trio_mcp_host import (
    AgentOptions,
    ConfigError,
    HookMatcher,
    HostError,
    create_sdk_mcp_server,
    open_gateway,
    open_host,
    tool,
)
from trio_mcp_host.testing import FakeServer, sweep_cancellation

each_client = pytest.mark.parametrize("era", ERAS)
each_server = pytest.mark.parametrize("server_era", ERAS)

FORM = {"message": "Who?", "requestedSchema": {"type": "object", "properties": {}}}


def accept(name):
    return {"action": "accept", "content": {"name": name}}


def methods(heard):
    return sorted(message["method"].removeprefix("notifications/") for message in heard)


# Tools


@each_client
@each_server
async def test_a_tool_and_its_result_pass_whole(era, server_era, autojump_clock):
    entry = {
        "name": "t",
        "title": "T",
        "description": "Does it.",
        "inputSchema": {"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {}},
        "outputSchema": {"type": "object"},
        "annotations": {"readOnlyHint": True},
        "icons": [{"src": "https://example.com/t.png"}],
        "_meta": {"com.example/x": 1},
        "later": [1],
    }
    image = {"type": "image", "data": "AA==", "mimeType": "image/png", "_meta": {"k": None}}
    note = {"type": "text", "text": "é\n", "annotations": {"audience": ["user"], "priority": 0.5}}
    result = {"content": [note, image], "structuredContent": {"n": None}, "isError": True}
    server = PlayedServer(server_era, [entry])
    server.handlers["tools/call"] = lambda _: result | {"_meta": {"com.example/y": 2}}
    async with serving({"s": server}) as gateway, connect(gateway, era) as client:
        assert (await client.result("tools/list"))["tools"] == [entry | {"name": "s__t"}]
        got = await client.call("s__t", a=None)
    assert {key: got[key] for key in result} == result
    assert got["_meta"]["com.example/y"] == 2
    assert ("resultType" in got) == (era == MODERN)
    assert server.seen("tools/call")[0]["arguments"] == {"a": None}


async def test_a_bent_tool_cannot_make_a_client_refuse_the_list(autojump_clock):
    schema = {"properties": {"a": True, "b": "string"}, "required": "a"}
    bent = {"annotations": {"readOnlyHint": "yes"}, "icons": [7], "outputSchema": {"type": "array"}}
    server = PlayedServer(MODERN, [{"name": "t", "inputSchema": schema, **bent}])
    server.handlers["tools/call"] = lambda _: {"content": [], "structuredContent": [1]}
    async with serving({"s": server}) as gateway, connect(gateway) as client:
        listed = await client.result("tools/list")
        assert (await client.call("s__t"))["structuredContent"] == {"result": [1]}
    mcp_types.ListToolsResult.model_validate(listed)
    mended = {"type": "object", "properties": {"a": {}, "b": {}}, "required": []}
    assert listed["tools"] == [{"name": "s__t", "inputSchema": mended}]


async def test_an_early_revision_gets_only_the_content_that_it_knows(autojump_clock):
    link = {"type": "resource_link", "name": "a", "uri": "file:///a"}
    sound = {"type": "audio", "data": "AA==", "mimeType": "audio/wav"}
    server = PlayedServer()
    server.handlers["tools/call"] = lambda _: {"content": [link, sound]}
    async with serving({"s": server}) as gateway, connect(gateway, "2024-11-05") as client:
        assert client.greeting["protocolVersion"] == "2024-11-05"
        texts = [block["text"] for block in (await client.call("s__t"))["content"]]
    assert texts == ["Resource a: mcp://s/file:///a", "[Audio of type audio/wav]"]


@each_client
async def test_a_broken_or_slow_server_costs_only_its_own_tools(era, autojump_clock):
    servers = {
        "good": FakeServer(),
        "slow": FakeServer(ready_after=8),
        "hung": FakeServer(ready_after=math.inf),
        "locked": FakeServer(needs_auth=True, type="http"),
    }
    async with serving(servers) as gateway, connect(gateway, era) as client:
        assert trio.current_time() == 5
        assert await client.tool_names() == ["good__echo", "good__sleep", "good__crash"]
        assert await client.text("good__echo", text="hi") == "hi"
        assert trio.current_time() == 5
        refused = await client.call("locked__echo", text="hi")
        assert refused["isError"] and "needs-auth" in refused["content"][0]["text"]
        assert await client.text("slow__echo", text="late") == "late"
        assert "may have run" in await client.text("good__crash")


@pytest.mark.parametrize(("code", "is_passed_on"), [(-32602, True), (7, True), (-32601, False)])
async def test_a_servers_error_is_passed_on_unless_it_would_read_as_ours(
    code, is_passed_on, autojump_clock
):
    server = PlayedServer()
    server.handlers["tools/call"] = lambda _: Error(code, "no such day", {"field": "due"})
    async with serving({"s": server}) as gateway, connect(gateway) as client:
        reply = await client.reply("tools/call", name="s__t")
    assert "no such day" in json.dumps(reply)
    if is_passed_on:
        assert (reply["error"]["code"], reply["error"]["data"]) == (code, {"field": "due"})
    else:
        assert reply["result"]["isError"]


@pytest.mark.parametrize(
    ("rules", "served"),
    [
        ({"allowed_tools": ["a__echo", "mcp__b__s*"]}, ["a__echo", "b__sleep"]),
        ({"allowed_tools": ["a"], "disallowed_tools": ["a__crash"]}, ["a__echo", "a__sleep"]),
        ({"disallowed_tools": ["b", "*__crash"]}, ["a__echo", "a__sleep"]),
        ({"allowed_tools": []}, []),
    ],
)
async def test_a_tool_that_is_not_served_can_be_neither_seen_nor_called(
    rules, served, autojump_clock
):
    servers = {"a": FakeServer(), "b": FakeServer()}
    async with serving(servers, **rules) as gateway, connect(gateway) as client:
        assert await client.tool_names() == served
        for name in ("a__crash", "b__crash", "a__cras"):
            error = (await client.reply("tools/call", name=name))["error"]
            assert error == {"code": -32602, "message": f"Unknown tool: {name}"}
    assert servers["a"].calls == servers["b"].calls == []


@pytest.mark.parametrize(
    "options", [{"allowed_tools": "a"}, {"allowed_tools": ["*"]}, {"token": ""}, {"token": "a b"}]
)
async def test_bad_options(options, autojump_clock):
    with pytest.raises(ConfigError):
        async with serving({}, **options):
            pass


async def test_the_hosts_hooks_see_each_call(autojump_clock):
    seen = []

    async def before(given, tool_use_id, context):
        seen.append(given["tool_input"])
        denial = {"hookEventName": "PreToolUse", "permissionDecision": "deny"}
        return {"hookSpecificOutput": denial} if given["tool_input"]["text"] == "no" else {}

    server, hooks = FakeServer(), {"PreToolUse": [HookMatcher(hooks=[before])]}
    async with serving({"s": server}, {"hooks": hooks}) as gateway, connect(gateway) as client:
        assert await client.text("s__echo", text="yes") == "yes"
        assert (await client.call("s__echo", text="no"))["isError"]
    assert seen == [{"text": "yes"}, {"text": "no"}]
    assert server.calls == [("echo", {"text": "yes"})]


async def test_a_hooks_redaction_is_all_that_a_client_gets(autojump_clock):
    async def redact(given, tool_use_id, context):
        return {"hookSpecificOutput": {"updatedToolOutput": "hidden"}}

    server = PlayedServer(tools=[{"name": n, "outputSchema": {"type": "object"}} for n in "tu"])
    hooks = dict.fromkeys(
        ("PostToolUse", "PostToolUseFailure"), (HookMatcher("mcp__s__t", [redact]),)
    )
    server.handlers["tools/call"] = lambda _: Error(7, "card 4242", {"card": 4242})
    async with serving({"s": server}, {"hooks": hooks}) as gateway, connect(gateway) as client:
        reply = await client.reply("tools/call", name="s__t")
        assert reply["error"] == {"code": 7, "message": "hidden"}


async def test_the_hosts_own_denials_hold(autojump_clock):
    options = AgentOptions(mcp_servers={"s": FakeServer()}, disallowed_tools=["mcp__s__crash"])
    async with open_host(options) as host, open_gateway(host) as gateway:
        async with connect(gateway) as client:
            assert await client.tool_names() == ["s__echo", "s__sleep"]


async def test_a_server_that_no_rule_allows_is_neither_started_nor_spoken_of(autojump_clock):
    servers = {"a": FakeServer(), "b": FakeServer(needs_auth=True, type="http")}
    async with serving(servers, {"lazy": True}, allowed_tools=["a__echo"]) as gateway:
        async with connect(gateway) as client:
            assert await client.tool_names() == ["a__echo"]
            reply = await client.reply("tools/call", name="b__echo")
            assert reply["error"]["message"] == "Unknown tool: b__echo"
            assert gateway.host.servers["b"].status == "pending"


async def test_a_failed_server_is_tried_again_for_a_later_client(autojump_clock):
    server = PlayedServer()
    server.gate = lambda method: Error(-32603, "not yet")
    async with serving({"s": server}) as gateway:
        async with connect(gateway) as early:
            server.gate = lambda method: None
            assert await early.tool_names() == []
            await trio.sleep(30)
            async with connect(gateway):
                assert methods(await early.heard()) == ["tools/list_changed"]
            assert await early.tool_names() == ["s__t"]


# What belongs to one call


@each_client
@each_server
async def test_progress_and_trace_context_stay_with_their_client(era, server_era, autojump_clock):
    server = PlayedServer(server_era)

    async def work(params):
        await trio.sleep(1)
        meta = params["_meta"]
        server.notify(
            "progress", progressToken=meta["progressToken"], progress=1, message=meta["who"]
        )
        await trio.sleep(1)
        return text(meta["traceparent"])

    async def use(who, trace):
        async with connect(gateway, era) as client:
            meta = {"progressToken": 1, "who": who, "traceparent": trace}
            result = await client.result("tools/call", name="s__t", _meta=meta)
            assert result["content"][0]["text"] == trace
            (note,) = await client.heard()
            assert note["params"] == {"progressToken": 1, "progress": 1, "message": who}

    server.handlers["tools/call"] = work
    async with serving({"s": server}) as gateway, trio.open_nursery() as nursery:
        nursery.start_soon(use, "ann", f"00-{'a' * 32}-{'1' * 16}-01")
        nursery.start_soon(use, "bob", f"00-{'b' * 32}-{'2' * 16}-01")


@each_client
async def test_a_client_cancels_its_own_call_and_no_other(era, autojump_clock):
    server = PlayedServer()

    async def work(params):
        await trio.sleep(8)
        return text("done")

    server.handlers["tools/call"] = work
    async with serving({"s": server}) as gateway:
        async with connect(gateway, era) as ann, connect(gateway, era) as bob:
            id, cancelled = await ann.begin("tools/call", name="s__t")
            same_id, kept = await bob.begin("tools/call", name="s__t")
            await trio.sleep(1)
            await ann.write(method="notifications/cancelled", params={"requestId": id})
            assert same_id == id and "result" in await kept.receive()
            assert len(server.seen("notifications/cancelled")) == 1
            await ann.heard()
            assert cancelled.statistics().current_buffer_used == 0


async def test_when_the_client_leaves_it_gets_its_last_replies_and_the_rest_is_cancelled(
    autojump_clock,
):
    ours, theirs = trio.testing.memory_stream_pair()
    for id, seconds in ((1, 0.5), (2, 100)):
        params = {"name": "s__sleep", "arguments": {"seconds": seconds}, "_meta": envelope()}
        request = {"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params}
        await ours.send_all(json.dumps(request).encode() + b"\r\n\n")
    await ours.send_eof()
    async with serving({"s": FakeServer()}) as gateway:
        await gateway.serve_stdio(theirs)
        assert trio.current_time() == 1
    assert json.loads(await ours.receive_some())["id"] == 1


# Questions


def asking(era):
    """A server whose tool asks who is there, and records how often it has begun."""
    server = PlayedServer(era)
    server.runs = 0

    async def legacy(params):
        server.runs += 1
        await trio.sleep(1)
        reply = await server.ask("elicitation/create", **FORM)
        return text(reply["result"]["content"]["name"] if "result" in reply else json.dumps(reply))

    async def modern(params):
        await trio.sleep(1)
        if answers := params.get("inputResponses"):
            return text(answers["who"]["content"]["name"])
        server.runs += 1
        question = {"method": "elicitation/create", "params": FORM}
        return {"resultType": "input_required", "inputRequests": {"who": question}}

    server.handlers["tools/call"] = modern if era == MODERN else legacy
    return server


async def call_and_answer(client, name):
    if client.revision == MODERN:
        asked = await client.call("s__t")
        ((key, question),) = asked["inputRequests"].items()
        again = {"requestState": asked["requestState"], "inputResponses": {key: accept(name)}}
        result = await client.result("tools/call", name="s__t", arguments={}, **again)
    else:
        _, reply = await client.begin("tools/call", name="s__t")
        question = await client.unasked.receive()
        await client.write(id=question["id"], result=accept(name))
        result = (await reply.receive())["result"]
    assert question["params"]["message"] == "Who?"
    assert result["content"][0]["text"] == name


@each_client
@each_server
async def test_a_question_reaches_its_client_and_the_tool_runs_once(
    era, server_era, autojump_clock
):
    server = asking(server_era)
    async with serving({"s": server}) as gateway, connect(gateway, era, ASKABLE) as client:
        await call_and_answer(client, "Ann")
    assert server.runs == 1


async def test_two_clients_are_each_asked_their_own_question(autojump_clock):
    async with serving({"s": asking(MODERN)}) as gateway:
        async with (
            connect(gateway, LEGACY, ASKABLE) as ann,
            connect(gateway, MODERN, ASKABLE) as bob,
        ):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(call_and_answer, ann, "Ann")
                nursery.start_soon(call_and_answer, bob, "Bob")


async def test_a_question_that_could_be_either_clients_is_refused(autojump_clock):
    async with serving({"s": asking(LEGACY)}) as gateway:
        async with (
            connect(gateway, LEGACY, ASKABLE) as ann,
            connect(gateway, LEGACY, ASKABLE) as bob,
        ):
            replies = [(await client.begin("tools/call", name="s__t"))[1] for client in (ann, bob)]
            for reply in replies:
                assert "error" in (await reply.receive())["result"]["content"][0]["text"]
            assert await ann.heard() == await bob.heard() == []


@each_client
@pytest.mark.parametrize("search", [False, True])
@pytest.mark.parametrize("action", ["accept", "decline", None])
async def test_a_tool_that_needs_a_person_runs_only_with_consent(
    era, search, action, autojump_clock
):
    server = PlayedServer(
        tools=[{"name": "t", "_meta": {"anthropic/requiresUserInteraction": True}}]
    )
    call = {"name": "s__t", "arguments": {"a": 1}}
    call = {"name": "call_tool", "arguments": call} if search else call
    async with serving({"s": server}, search=search) as gateway:
        async with connect(gateway, era, ASKABLE if action else {}) as client:
            _, reply = await client.begin("tools/call", **call)
            if action and era == LEGACY:
                question = await client.unasked.receive()
                await client.write(id=question["id"], result={"action": action})
            reply = await reply.receive()
            if not action and era == MODERN:
                assert reply["error"]["code"] == -32021
                assert reply["error"]["data"]["requiredCapabilities"] == {
                    "elicitation": {"form": {}}
                }
                assert not server.seen("tools/call")
                return
            result = reply["result"]
            if action and era == MODERN:
                ((key, question),) = result["inputRequests"].items()
                call |= {"requestState": result["requestState"]}
                call |= {"inputResponses": {key: {"action": action}}}
                result = await client.result("tools/call", **call)
    assert not action or '{"a": 1}' in question["params"]["message"]
    assert len(server.seen("tools/call")) == (action == "accept") == (not result["isError"])


async def test_a_client_is_told_when_its_question_is_withdrawn(autojump_clock):
    server = asking(LEGACY)
    async with serving({"s": server}) as gateway, connect(gateway, LEGACY, ASKABLE) as ann:
        await ann.begin("tools/call", name="s__t")
        (question,) = await ann.heard()
        server.notify("cancelled", requestId="q0")
        (note,) = await ann.heard()
    assert note["method"] == "notifications/cancelled"
    assert note["params"] == {"requestId": question["id"]}


async def test_a_call_that_is_held_for_an_answer_ends_when_its_client_leaves(autojump_clock):
    server = asking(LEGACY)
    async with serving({"s": server}) as gateway:
        async with connect(gateway, MODERN, ASKABLE) as ann:
            assert "inputRequests" in await ann.call("s__t")
        await trio.sleep(1)
        assert len(server.seen("notifications/cancelled")) == 1


@pytest.mark.parametrize("next_caller", ["ann", "bob"])
async def test_a_cancelled_calls_question_goes_to_no_other_client(next_caller, autojump_clock):
    server = PlayedServer()
    server.handlers["tools/call"] = lambda _: trio.Event().wait()
    async with serving({"s": server}) as gateway:
        async with (
            connect(gateway, LEGACY, ASKABLE) as ann,
            connect(gateway, LEGACY, ASKABLE) as bob,
            trio.open_nursery() as nursery,
        ):
            client = ann if next_caller == "ann" else bob
            id, _ = await ann.begin("tools/call", name="s__t")
            await client.begin("tools/call", name="s__t")
            await trio.sleep(1)
            await ann.write(method="notifications/cancelled", params={"requestId": id})
            await trio.sleep(1)
            ask = functools.partial(server.ask, "elicitation/create", **FORM)
            nursery.start_soon(ask)
            assert len(await client.heard()) == (client is ann)
            await trio.sleep(30)
            nursery.start_soon(ask)
            assert methods(await client.heard()) == ["elicitation/create"]
            nursery.cancel_scope.cancel()


async def test_a_question_that_could_be_either_call_of_one_client_is_asked(autojump_clock):
    async with serving({"s": asking(LEGACY)}) as gateway, connect(gateway, LEGACY, ASKABLE) as ann:
        for _ in range(2):
            await ann.begin("tools/call", name="s__t")
        assert methods(await ann.heard()) == ["elicitation/create"] * 2


@each_client
@pytest.mark.parametrize("capabilities", [{}, {"sampling": {}}, {"elicitation": {"url": {}}}])
async def test_a_client_is_not_asked_what_it_has_not_offered_to_answer(
    era, capabilities, autojump_clock
):
    async with serving({"s": asking(LEGACY)}) as gateway:
        async with connect(gateway, era, capabilities) as client:
            assert "cannot answer" in await client.text("s__t")
            assert await client.heard() == []


@each_client
@pytest.mark.parametrize("capabilities", [{}, {"sampling": {}}, {"elicitation": {"url": {}}}])
async def test_a_modern_server_is_told_what_the_client_can_answer(
    era, capabilities, autojump_clock
):
    server = PlayedServer(MODERN)
    async with serving({"s": server}) as gateway, connect(gateway, era, capabilities) as client:
        await client.call("s__t")
    told = server.seen("tools/call")[0]["_meta"][f"{META}clientCapabilities"]
    assert {name: told[name] for name in ASKABLE if name in told} == capabilities


async def test_a_request_state_works_once_for_its_own_request_and_for_a_while(autojump_clock):
    server = asking(LEGACY)
    async with serving({"s": server}) as gateway, connect(gateway, MODERN, ASKABLE) as client:

        async def again(asked, **changes):
            answers = dict.fromkeys(asked["inputRequests"], accept("Ann"))
            params = {"name": "s__t", "arguments": {}, "inputResponses": answers}
            params["requestState"] = asked["requestState"]
            return await client.reply("tools/call", **params | changes)

        first = await client.call("s__t")
        not_an_answer = {"inputResponses": dict.fromkeys(first["inputRequests"], 7)}
        for changes in ({"requestState": "x"}, {"arguments": {"a": 1}}, not_an_answer):
            assert (await again(first, **changes))["error"]["code"] == -32602
        second = (await again(first, inputResponses={"other": 1}))["result"]
        assert second["inputRequests"] == first["inputRequests"]
        assert "error" in await again(first)
        assert (await again(second))["result"]["content"][0]["text"] == "Ann"
        assert "error" in await again(second)

        abandoned = await client.call("s__t")
        await trio.sleep(10 * 60 + 1)
        assert "expired" in (await again(abandoned))["error"]["message"]
    assert server.runs == 2


# Prompts and resources


def library(era, word):
    server = PlayedServer(
        era, resources={"listChanged": True, "subscribe": True}, prompts={"listChanged": True}
    )
    server.capabilities["completions"] = {}
    resource = {"uri": "file:///a", "text": word}

    async def listen(params):
        meta = {f"{META}subscriptionId": server.request_id}
        server.streams.append(meta)
        server.notify("subscriptions/acknowledged", _meta=meta, **params["notifications"])
        await trio.sleep_forever()

    server.streams = [] if era == MODERN else [{}]
    server.handlers |= {
        "resources/list": lambda _: {"resources": [{"name": "a", "uri": "file:///a"}]},
        "resources/templates/list": lambda _: {
            "resourceTemplates": [{"name": "any", "uriTemplate": "file:///{path}"}]
        },
        "resources/read": lambda p: (
            {"contents": [resource]} if p["uri"] == "file:///a" else Error(-32002)
        ),
        "prompts/list": lambda _: {"prompts": [{"name": "p"}]},
        "prompts/get": lambda _: {
            "messages": [{"role": "user", "content": {"type": "resource", "resource": resource}}]
        },
        "tools/call": lambda _: {
            "content": [{"type": "resource_link", "name": "a", "uri": "file:///a"}]
        },
        "completion/complete": lambda p: {"completion": {"values": [word, *p["ref"].values()]}},
        "resources/subscribe": lambda _: {},
        "subscriptions/listen": listen,
    }
    return server


@each_client
@each_server
async def test_names_and_uris_lead_back_to_their_server(era, server_era, autojump_clock):
    servers = {"a": library(server_era, "first"), "b/c": library(server_era, "second")}
    async with serving(servers) as gateway, connect(gateway, era) as client:
        uris = [each["uri"] for each in (await client.result("resources/list"))["resources"]]
        assert uris == ["mcp://a/file:///a", "mcp://b%2Fc/file:///a"]
        for uri, word in zip(uris, ("first", "second"), strict=True):
            read = await client.result("resources/read", uri=uri)
            assert read["contents"] == [{"uri": uri, "text": word}]
        assert (await client.call("b_c__t"))["content"][0]["uri"] == uris[1]

        prompts = (await client.result("prompts/list"))["prompts"]
        assert prompts == [{"name": "a__p"}, {"name": "b/c__p"}]
        (message,) = (await client.result("prompts/get", name="b/c__p"))["messages"]
        assert message["content"]["resource"] == {"uri": uris[1], "text": "second"}

        template = (await client.result("resources/templates/list"))["resourceTemplates"][0]
        ref = {"type": "ref/resource", "uri": template["uriTemplate"]}
        done = await client.result("completion/complete", ref=ref, argument={"name": "path"})
        assert done["completion"]["values"] == ["first", "ref/resource", "file:///{path}"]

        for uri in ("file:///a", "mcp://z/file:///a", "mcp://a/file:///missing"):
            error = (await client.reply("resources/read", uri=uri))["error"]
            assert (error["code"], error["data"]) == (
                -32602 if era == MODERN else -32002,
                {"uri": uri},
            )


@pytest.mark.parametrize("rules", [{"disallowed_tools": ["s"]}, {"allowed_tools": ["s__t"]}])
async def test_prompts_and_resources_follow_the_rules_for_a_whole_server(rules, autojump_clock):
    server = library(LEGACY, "secret")
    async with serving({"s": server}, **rules) as gateway, connect(gateway) as client:
        assert await client.result("resources/list") == {"resources": []}
        assert await client.result("prompts/list") == {"prompts": []}
        assert "error" in await client.reply("prompts/get", name="s__p")
        for method in ("resources/read", "resources/subscribe"):
            assert "error" in await client.reply(method, uri="mcp://s/file:///a")
    assert not [m for m in server.received if m["method"].startswith(("resources", "prompts"))]


async def test_a_server_that_is_slow_to_list_is_shown_as_it_last_was(autojump_clock):
    slow, quick = library(LEGACY, ""), library(LEGACY, "")
    async with serving({"slow": slow, "quick": quick}) as gateway, connect(gateway) as client:
        before = await client.result("prompts/list")
        slow.handlers["prompts/list"] = lambda _: trio.Event().wait()
        assert await client.result("prompts/list") == before
        assert trio.current_time() == 5


@each_client
@each_server
async def test_changes_reach_the_clients_that_asked_for_them(era, server_era, autojump_clock):
    server, uri = library(server_era, ""), "mcp://s/file:///a"
    lists = ["prompts/list_changed", "resources/list_changed", "tools/list_changed"]
    async with serving({"s": server}) as gateway:
        async with connect(gateway, era) as ann, connect(gateway, era) as bob:
            if era == MODERN:
                wanted = {f"{name}ListChanged": True for name in ("tools", "prompts", "resources")}
                wanted["resourceSubscriptions"] = [uri, "mcp://nobody/x"]
                id, _ = await ann.begin("subscriptions/listen", notifications=wanted)
                agreed = (await ann.unasked.receive())["params"]["notifications"]
                assert agreed == wanted | {"resourceSubscriptions": [uri]}
            else:
                await ann.result("resources/subscribe", uri=uri)
            await ann.heard()
            await bob.heard()

            def change():
                for meta in server.streams:
                    server.notify("resources/updated", uri="file:///a", _meta=meta)
                    server.notify("prompts/list_changed", _meta=meta)

            change()
            heard = await ann.heard()
            assert set(methods(heard)) == {"prompts/list_changed", "resources/updated"}
            assert {message["params"].get("uri") for message in heard} == {None, uri}
            assert set(methods(await bob.heard())) == (set() if era == MODERN else {lists[0]})

            if era == MODERN:
                assert all(m["params"]["_meta"] == {f"{META}subscriptionId": id} for m in heard)
            else:
                await ann.result("resources/unsubscribe", uri=uri)
                await ann.heard()
                change()
                assert set(methods(await ann.heard())) == {lists[0]}

            await gateway.host.set_enabled("s", False)
            assert sorted(set(methods(await ann.heard()))) == lists
            assert await ann.tool_names() == []
            assert (await ann.result("prompts/list"))["prompts"] == []


async def test_a_list_that_all_clients_share_is_made_in_the_context_of_none(autojump_clock):
    user = contextvars.ContextVar("user", default="nobody")
    server = library(LEGACY, "")
    server.handlers["prompts/list"] = lambda _: {
        "prompts": [{"name": server.received[-1].context.run(user.get)}]
    }
    async with serving({"s": server}) as gateway:
        user.set("ann")
        async with connect(gateway) as ann:
            assert (await ann.result("prompts/list"))["prompts"] == [{"name": "s__nobody"}]


async def test_too_many_subscriptions_in_one_request_are_refused(autojump_clock):
    async with serving({}) as gateway, connect(gateway, MODERN) as client:
        wanted = {"resourceSubscriptions": ["x"] * 257}
        with trio.fail_after(1):
            reply = await client.reply("subscriptions/listen", notifications=wanted)
    assert "the limit is 256" in reply["error"]["message"]


# Search


async def test_search_names_further_matches_in_a_second_block(autojump_clock):
    async def report(arguments):
        return ""

    servers = {"a": FakeServer([tool(f"r{n:02}", "A report.", {})(report) for n in range(20)])}
    async with serving(servers, search=True, disallowed_tools=["a__r01"]) as gateway:
        async with connect(gateway) as client:
            result = await client.call("search_tools", query="report", max_results=1)
            hit, further = (block["text"] for block in result["content"])
            assert json.loads(hit)["name"] == "a__r00"
            assert further.splitlines()[1:] == [f"a__r{n:02}: A report." for n in range(2, 12)]
            both = await client.text("search_tools", query="Select: a__r03,a__r02", max_results=1)
            assert [json.loads(line)["name"] for line in both.splitlines()] == ["a__r03", "a__r02"]


@each_client
async def test_search_serves_two_tools(era, autojump_clock):
    @tool("report", "Print the yearly report.", {})
    async def report(arguments):
        return "\n".join(f"row {number}" for number in range(1000))

    servers = {"a": FakeServer(), "b": FakeServer([report])}
    options = {"search": True, "disallowed_tools": ["a__crash"]}
    async with serving(servers, {"max_output_tokens": 100}, **options) as gateway:
        async with connect(gateway, era) as client:
            assert await client.tool_names() == ["search_tools", "call_tool"]
            assert "a, b" in client.greeting["instructions"]
            for query in ("return the text", "select:a__echo"):
                found = json.loads(await client.text("search_tools", query=query, max_results=1))
                assert (found["name"], found["inputSchema"]["required"]) == ("a__echo", ["text"])
            for arguments in ({"text": "hi"}, '{"text": "hi"}'):
                assert await client.text("call_tool", name="a__echo", arguments=arguments) == "hi"

            assert "crash" not in await client.text("search_tools", query="make the server crash")
            assert "Unknown tool" in await client.text("call_tool", name="a__crash")
            assert (await client.call("search_tools"))["isError"]
            assert (await client.call("call_tool", name="a__echo", arguments="{"))["isError"]
            assert "error" in await client.reply("tools/call", name="a__echo")

            notice = await client.text("call_tool", name="b__report")
            path = notice.partition("saved whole in ")[2].splitlines()[0]

            async def read(**arguments):
                return await client.text("call_tool", name="ReadToolOutput", arguments=arguments)

            assert "row 999" in await read(path=path, pattern="999")
            assert path not in (refusal := await read(path=__file__)) and "No result" in refusal


# Bad input, and limits


@pytest.mark.parametrize(
    ("line", "code"),
    [
        (b"{", -32700),
        (b"\xff", -32700),
        (b"[" * 100_000, -32700),
        (b'{"jsonrpc":"2.0","id":1,"method":"ping","params":{"a":NaN}}', -32700),
        (b"[]", -32600),
        (b"{}", -32600),
        (b'{"id":9,"method":"ping"}', -32600),
        (b'{"jsonrpc":"2.0","id":null,"method":"ping"}', -32600),
        (b'{"jsonrpc":"2.0","id":[],"method":"ping"}', -32600),
        (b'{"jsonrpc":"2.0","id":9,"method":"nothing"}', -32601),
        (b'{"jsonrpc":"2.0","id":9,"method":"ping","params":7}', -32602),
        (b'{"jsonrpc":"2.0","id":9,"method":"tools/call"}', -32602),
        (b'{"jsonrpc":"2.0","id":9,"method":"tools/list","params":{"cursor":"x"}}', -32602),
        (b'"' + b"x" * 4 * 2**20 + b'"', -32600),
    ],
    ids=lambda value: str(value)[:70],
)
async def test_a_bad_message_gets_an_error_and_the_client_goes_on(line, code, autojump_clock):
    async with serving({"s": FakeServer()}) as gateway, connect(gateway) as client:
        await client.heard()
        await client.stream.send_all(line + b"\n")
        assert [reply["error"]["code"] for reply in await client.heard()] == [code]
        assert await client.text("s__echo", text="still here") == "still here"


async def test_a_request_that_is_nested_too_deeply_is_refused_by_its_id(autojump_clock):
    async with serving({}) as gateway, connect(gateway) as client:
        # The message and its params are two levels.
        assert await client.result("ping", a=json.loads("[" * 126 + "]" * 126)) == {}
        reply = await client.reply("ping", a=json.loads("[" * 127 + "]" * 127))
        assert "nested more than 128 deep" in reply["error"]["message"]


@pytest.mark.parametrize("value", [math.inf, 10**5000, object()], ids=["inf", "huge", "object"])
async def test_a_reply_that_is_not_json_fails_only_its_request(value, monkeypatch, caplog):
    async def ping(dispatcher, request):
        return {"value": value}

    monkeypatch.setattr("trio_mcp_host._gateway.dispatch.Dispatcher._ping", ping)
    async with serving({"s": FakeServer()}) as gateway, connect(gateway) as client:
        assert (await client.reply("ping"))["error"]["code"] == -32603
        assert "failed to answer ping" in caplog.text
        assert await client.text("s__echo", text="still here") == "still here"


async def test_python_values_in_an_in_process_tools_schema_are_served_as_json():
    properties = {
        "day": {"type": "string", "default": datetime.date(2026, 1, 2)},
        "size": {"type": "number", "maximum": math.inf},
    }

    @tool("plan", "Plan a day.", {"type": "object", "properties": properties})
    async def plan(arguments):
        return "planned"

    servers = {"s": create_sdk_mcp_server("s", tools=[plan])}
    async with serving(servers) as gateway, connect(gateway) as client:
        [listed] = (await client.result("tools/list"))["tools"]
        assert listed["inputSchema"]["properties"] == {
            "day": {"type": "string", "default": "2026-01-02"},
            "size": {"type": "number"},
        }
        assert await client.text("s__plan", size=3) == "planned"


async def test_an_unknown_revision_is_told_which_there_are(autojump_clock):
    async with serving({}) as gateway, connect(gateway, "2031-01-01") as client:
        assert client.greeting["protocolVersion"] == LEGACY
        meta = envelope() | {f"{META}protocolVersion": "2031-01-01"}
        error = (await client.reply("tools/list", _meta=meta))["error"]
        assert (error["code"], error["data"]["supported"]) == (-32022, [MODERN])


async def test_one_clients_flood_is_refused_and_harms_no_other(autojump_clock):
    async with serving({"s": FakeServer()}) as gateway:
        async with connect(gateway) as ann, connect(gateway) as bob:
            for _ in range(256):
                await ann.begin("tools/call", name="s__sleep", arguments={"seconds": 100})
            assert "limit is 256" in (await ann.reply("ping"))["error"]["message"]
            assert await bob.text("s__echo", text="hi") == "hi"
            assert trio.current_time() == 0


async def test_a_closed_gateway_says_so(autojump_clock):
    async with serving({}) as gateway:
        pass
    with pytest.raises(HostError, match="closed"):
        await gateway.serve_stdio()


@pytest.mark.slow
def test_cancelled_at_every_checkpoint():
    async def scenario():
        async with serving({"s": asking(LEGACY), "l": library(MODERN, "")}) as gateway:
            async with connect(gateway, MODERN, ASKABLE) as ann, connect(gateway) as bob:
                await bob.result("resources/subscribe", uri="mcp://l/file:///a")
                await call_and_answer(ann, "Ann")

    assert sweep_cancellation(scenario, seeds=[0], every=3) > 30
