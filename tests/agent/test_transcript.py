"""Whatever the servers, the model and its API do, each request extends the one before."""

import base64
import itertools
import json
import re
import typing
from contextlib import aclosing

import hypothesis.strategies as st
import pytest
import trio
import trio.testing
from hypothesis import example, given, note, settings
from mcp.server.mcpserver import MCPServer

from tests.agent.test_stores import ID, options, talk
from tests.support.agents import constant, converse
from tests.support.claude import Claude, PlainStore, ask, blocks_in
from tests.support.model_api import responses_body
from trio_mcp_host import (
    AgentClient,
    AgentOptions,
    AssistantMessage,
    ConfigError,
    HookMatcher,
    ModelError,
    ResultMessage,
    query,
    tool,
)
from trio_mcp_host._agent.transcript import entries as entry_format
from trio_mcp_host._agent.transcript import render
from trio_mcp_host.models import ModelReply, ModelRequest
from trio_mcp_host.testing import FakeServer, ScriptedModel, tool_call

ECHO = tool_call("mcp__s__echo", text="hi")
FIND = tool_call("ToolSearch", query="select:mcp__s__echo")
PNG = {"type": "image", "data": base64.b64encode(b"\x89PNG\r\n\x1a\n").decode()}
PICTURES = {"content": [PNG | {"mimeType": "image/png"}] * 7}


def client_of(model, server=None, **more):
    servers = {"s": server or FakeServer()}
    options = {"mcp_servers": servers, "permission_mode": "bypassPermissions", **more}
    return AgentClient(AgentOptions(model=model, **options))


def last_text(body):
    return "\n".join(block["text"] for block in blocks_in(body["messages"][-1:], "text"))


def open_tools(body):
    return [tool["name"] for tool in body["tools"] if not tool.get("defer_loading")]


async def test_a_server_that_connects_later_is_news_at_the_end(autojump_clock):
    model = Claude([FIND, ECHO, "Done."])
    async with client_of(model, FakeServer(ready_after=2, scope="project")) as client:
        assert (await ask(client)).result == "Done."
    first, second, third = model.bodies
    assert "s: still connecting" in str(first["system"])
    assert "mcp__s__sleep" in last_text(second)
    assert (last_text(third), len(blocks_in(third["messages"], "thinking"))) == ("", 2)
    assert [tool["name"] for tool in third["tools"] if "defer_loading" in tool] == ["mcp__s__echo"]


async def test_a_call_without_a_search_adds_nothing_to_claudes_tools(autojump_clock):
    model = Claude([ECHO, FIND, "Done."])
    async with client_of(model) as client:
        await ask(client)
    assert model.bodies[0]["tools"] == model.bodies[1]["tools"]
    assert model.requests[1].tools[-1]["name"] == model.bodies[2]["tools"][-1]["name"]


async def test_without_search_a_late_tool_is_added_by_name_in_a_system_message(autojump_clock):
    model = Claude([tool_call("WaitForMcpServers"), "Done."])
    server = FakeServer([constant("t")], ready_after=2, scope="project")
    async with client_of(model, server, tool_search=False) as client:
        await ask(client)
    addition = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "mcp__s__t"}}
    assert model.bodies[1]["messages"][-1] == {"role": "system", "content": [addition]}


async def test_a_late_servers_instructions_and_resources_get_no_system_role():
    library = MCPServer("library", instructions="Shelve with care.")
    library.resource("book://one", name="one")(lambda: "Once.")
    model = Claude(["One.", tool_call("ReadMcpResourceTool", server="lib", uri="book://one"), "."])
    async with client_of(model) as client:
        await ask(client)
        await client.host.add_server("lib", {"type": "sdk", "instance": library})
        await ask(client)
    messages = model.bodies[-1]["messages"]
    assert [message["role"] for message in messages if "Shelve" in str(message)] == ["user"]
    assert open_tools(model.bodies[0]) == open_tools(model.bodies[-1])
    assert "ReadMcpResourceTool" in str(blocks_in(messages, "tool_addition"))
    assert "Once." in str(messages[-1])


async def test_a_found_tool_keeps_its_definition_whatever_becomes_of_it(autojump_clock):
    server = FakeServer([constant("echo")])
    model = Claude([FIND, "1", "2", ECHO, "3", "4"])
    async with client_of(model, server) as client:
        await ask(client)
        server.set_tools([constant("echo", schema={"new": str})])
        await trio.sleep(10)
        await ask(client)
        await client.toggle_mcp_server("s", False)
        await ask(client)
        await client.toggle_mcp_server("s", True)
        await ask(client)
    _, found, changed, gone, called, back = model.bodies
    assert found["tools"] == back["tools"]
    assert '"new"' in last_text(changed)
    assert "no longer available: mcp__s__echo" in last_text(gone)
    assert blocks_in(called["messages"], "tool_result")[-1]["is_error"]
    assert "available again: mcp__s__echo" in last_text(back)


async def test_the_only_news_of_a_restart_is_the_lost_state(autojump_clock):
    model = Claude([FIND, tool_call("mcp__s__crash"), ECHO, "Done."])
    async with client_of(model) as client:
        await ask(client)
    assert str(model.bodies[-1]).count("News") == 1
    assert "Server 's' has restarted" in str(model.bodies[-1])


async def test_the_21st_image_costs_old_images_and_only_the_thinking_after_them(autojump_clock):
    model = Claude([*[tool_call("mcp__s__look")] * 4, "Done."])
    async with client_of(model, FakeServer([constant("look", PICTURES)])) as client:
        await ask(client)
    images = [json.dumps(body).count('"image/png"') for body in model.bodies]
    thoughts = [len(blocks_in(body["messages"], "thinking")) for body in model.bodies]
    assert (images, thoughts) == ([0, 7, 14, 11, 18], [0, 1, 2, 1, 2])


async def test_with_fixed_tools_a_found_tool_is_text_and_is_called_through_another(autojump_clock):
    def through(arguments):
        return tool_call("CallTool", name="mcp__s__echo", arguments=arguments)

    model = Claude(
        [FIND, [through({"text": "a"}), through('{"text": "b"}'), through(5)], FIND, "Done."],
        fixed_tools=True,
    )
    server, asked = FakeServer(), []
    options = AgentOptions(model=model, mcp_servers={"s": server}, allowed_tools=["mcp__s__echo"])
    async for message in query(prompt="Go.", options=options):
        if isinstance(message, AssistantMessage):
            asked += [block.name for block in message.content if hasattr(block, "name")]
    assert sorted(server.calls, key=str) == [("echo", {"text": "a"}), ("echo", {"text": "b"})]
    assert asked[1:4] == ["mcp__s__echo"] * 3
    first, *_, last = model.bodies
    assert first["tools"] == last["tools"]
    assert str(last["messages"]).count("input_schema") == 1


async def test_a_call_through_call_tool_is_judged_as_the_tool_that_it_names(autojump_clock):
    server = FakeServer()
    call = tool_call("CallTool", name="mcp__s__echo", arguments={"text": "a"})
    run = await converse(call, mcp_servers={"s": server}, allowed_tools=["CallTool"])
    assert (server.calls, run.result.permission_denials[0]["tool_name"]) == ([], "mcp__s__echo")


async def test_a_reply_goes_back_as_it_came(autojump_clock):
    content = [
        {"type": "thinking", "thinking": "", "signature": "one"},
        {"type": "text", "text": "\n"},
        {"type": "thinking", "thinking": "", "signature": "two"},
        ECHO | {"id": "functions.echo:0", "extra_content": {"signature": "s"}},
    ]
    servers = {"mcp_servers": {"s": FakeServer()}, "allowed_tools": ["mcp__s"]}
    run = await converse(ModelReply(content=content, stop_reason="tool_use"), **servers)
    _, reply, results = run.model.requests[1].messages
    assert (reply["content"], results["content"][0]["tool_use_id"]) == (content, content[3]["id"])


async def test_the_calls_of_a_model_that_handed_its_turn_over_are_void(autojump_clock):
    server = FakeServer()
    turn = [ECHO, {"type": "fallback"}, tool_call("mcp__s__echo", text="kept")]
    await converse(turn, mcp_servers={"s": server}, allowed_tools=["mcp__s"])
    assert server.calls == [("echo", {"text": "kept"})]


@pytest.mark.parametrize(
    "kind", typing.get_args(typing.get_type_hints(ModelError.__init__)["kind"])
)
async def test_no_error_costs_the_results_of_tools_that_have_run(autojump_clock, kind):
    model = Claude([ECHO, ModelError("credit is too low", status=400, kind=kind), "Done."])
    thinking = {"type": "enabled", "budget_tokens": 1024}
    async with client_of(model, auto_compact=False, thinking=thinking) as client:
        if (await ask(client)).is_error:  # Some kinds have a remedy.
            assert not (await ask(client)).is_error
    assert len(model.requests) == 3
    [result] = blocks_in(model.requests[-1].messages, "tool_result")
    assert result["content"] == [{"type": "text", "text": "hi"}]


async def test_results_that_are_refused_twice_can_be_read_from_a_file(autojump_clock):
    def read(request):
        notice = blocks_in(request.messages, "tool_result")[0]["content"][0]["text"]
        return tool_call("ReadToolOutput", path=notice.split("whole in ")[1].split("\n")[0])

    refusal = ModelError("no", status=400, kind="invalid_request")
    model = Claude([ECHO, refusal, refusal, read, "Done."])
    async with client_of(model) as client:
        assert [(await ask(client)).result for _ in range(2)] == ["no", "Done."]
    assert "1\\thi" in str(model.requests[-1].messages[-1])


@pytest.mark.parametrize("before", [[], [ECHO]])
async def test_a_refused_prompt_is_explained_and_not_sent_again(autojump_clock, before):
    refusal = ModelReply(
        content=[{"type": "text", "text": "Partial"}, ECHO],
        stop_reason="refusal",
        stop_details={"type": "refusal", "category": "cyber", "explanation": "It could do harm."},
    )
    model = Claude(["Hello.", *before, refusal, "Done."])
    async with client_of(model) as client:
        results = [await ask(client, prompt) for prompt in ("First", "Wicked", "Third")]
    assert "cyber: It could do harm." in results[1].result
    last = model.requests[-1].messages
    assert not any(word in str(last) for word in ("Wicked", "Partial"))
    assert len(blocks_in(last, "tool_result")) == len(before)
    assert len(blocks_in(last, "thinking")) == 1


def picky(request):
    refused = "Wicked" in str(request.messages)
    return ModelError("bad request", kind="invalid_request") if refused else "Done."


async def test_what_a_hook_added_to_a_prompt_is_withdrawn_with_it(autojump_clock):
    async def hook(given, tool_use_id, context):
        specific = {"hookEventName": "UserPromptSubmit", "additionalContext": given["prompt"] * 2}
        return {"hookSpecificOutput": specific}

    model = Claude([picky] * 2)
    async with client_of(model, hooks={"UserPromptSubmit": [HookMatcher(hooks=[hook])]}) as client:
        assert [(await ask(client, text)).is_error for text in ("Wicked", "Kind")] == [True, False]
    assert last_text(model.bodies[-1]) == "Kind\nFrom a UserPromptSubmit hook: KindKind"


@pytest.mark.parametrize(("first", "kept"), [("Wicked", False), ("Kind", True)])
async def test_an_interrupted_prompt_cannot_fail_every_later_one(autojump_clock, first, kept):
    model = Claude([ModelError("overloaded", kind="server_error") if kept else picky, picky])
    async with client_of(model) as client:
        await client.query(first)
        async for message in client.receive_response():
            if not isinstance(message, ResultMessage):
                await client.interrupt()
        assert [(await ask(client)).is_error for _ in range(2)] == [True, False]
    assert (first in last_text(model.bodies[-1])) == kept


@pytest.mark.parametrize(
    "block", [{"text": "Go."}, {"type": "text"}, {"type": "text", "text": 5}, {"type": "image"}]
)
async def test_a_malformed_block_does_not_enter_the_conversation(autojump_clock, block):
    prompt = {"message": {"content": [{"type": "text", "text": "Look."}, block]}}
    async with client_of(Claude(["Done."])) as client:
        with pytest.raises(ConfigError, match="block 2 of the prompt"):
            await client.query(prompt)
        assert (await ask(client)).result == "Done."


async def test_a_hook_that_blocks_a_prompt_can_tell_the_user(autojump_clock):
    async def hook(given, tool_use_id, context):
        return {"decision": "block", "systemMessage": "Ask Ann."}

    run = await converse(hooks={"UserPromptSubmit": [HookMatcher(hooks=[hook])]})
    assert (run[1].data["content"], run.model.requests) == ("Ask Ann.", [])


async def test_thinking_that_uses_up_max_tokens_is_no_success(autojump_clock):
    async with client_of(Claude([ModelReply(content=[], stop_reason="max_tokens")])) as client:
        result = await ask(client)
    assert (result.is_error, "max_tokens" in result.result) == (True, True)


async def test_the_model_gets_thinking_effort_and_betas(autojump_clock):
    given = {"thinking": {"type": "disabled"}, "effort": "low", "betas": ("a-beta",)}
    [request] = (await converse(**given)).model.requests
    assert {name: getattr(request, name) for name in given} == given


@pytest.mark.parametrize(
    "bad",
    [
        {"thinking": True},
        {"thinking": {"type": "on"}},
        {"thinking": {"type": "enabled"}},
        {"effort": "huge"},
        {"betas": "a-beta"},
        {"betas": ["a\r\nb: c"]},
    ],
)
async def test_a_bad_option_for_the_model(autojump_clock, bad):
    with pytest.raises(ConfigError, match=next(iter(bad))):
        await converse(**bad)


async def test_the_fallback_model_stands_in_for_the_rest_of_one_prompt(autojump_clock, caplog):
    quota, busy = (
        ModelError("poor", kind="quota"),
        ModelError("busy", status=529, kind="server_error"),
    )
    main, spare = Claude([ECHO, busy, "Main.", quota]), ScriptedModel([ECHO, "Spare."])
    async with client_of(main, fallback_model=spare) as client:
        assert [(await ask(client)).result for _ in range(3)] == ["Spare.", "Main.", "poor"]
    assert "since busy" in caplog.text


async def test_a_streamed_prompt_must_be_the_users(autojump_clock):
    async def prompts():
        yield {"type": "user", "message": {"role": "assistant", "content": "Yes."}}

    async with aclosing(prompts()) as first, aclosing(prompts()) as second:
        with pytest.raises(ConfigError, match="not 'assistant'"):
            await anext(query(prompt=first, options=AgentOptions(model=Claude([]))))
        client = client_of(Claude([]))
        await client.connect(second)
        with pytest.raises(ConfigError, match="not 'assistant'"):
            await anext(client.receive_response())
        await client.disconnect()


async def test_connect_takes_a_stream_that_waits_for_a_reply(autojump_clock):
    answered, results = trio.Event(), []

    async def prompts():
        yield {"message": {"role": "user", "content": "One."}}
        await answered.wait()
        yield {"message": {"role": "user", "content": "Two."}}

    client = client_of(Claude(["1", "2"]))
    with trio.fail_after(10):
        await client.connect(prompts())
        for _ in range(2):
            results += [m async for m in client.receive_response() if isinstance(m, ResultMessage)]
            answered.set()
        await client.disconnect()
    assert [result.result for result in results] == ["1", "2"]


@pytest.mark.parametrize(
    "change", [{"system": "b"}, {"tools": [{"name": "t"}]}, {"messages": []}], ids=str
)
async def test_a_scripted_model_can_check_that_requests_only_grow(autojump_clock, change):
    model = ScriptedModel(["1", "2", "3"], append_only=True)
    first = {"system": "a", "messages": [{"role": "user", "content": "Go."}]}
    # Not the method that these tests wrap in the Messages API's rules.
    reply = ScriptedModel.reply.__wrapped__
    await reply(model, ModelRequest(**first))
    await reply(model, ModelRequest(**first | change, prefix_id="another"))
    with pytest.raises(AssertionError, match="request 3 does not extend"):
        await reply(model, ModelRequest(**first | change))


def tools_of(version):
    @tool("slow", "", {})
    async def slow(arguments):
        await trio.sleep(5)
        return "ok"

    schema = {"type": "object", "description": f"version {version}"}
    tools = [constant("t", schema=schema), constant("big", "x" * 9000), constant("look", PICTURES)]
    return [slow, *tools[version // 2 :]]


def said(stop_reason):
    return ModelReply(content=[{"type": "text", "text": "So"}], stop_reason=stop_reason)


LOOK = tool_call("mcp__a__look")
SERVERS = st.sampled_from("ab")
CALLS = st.builds(
    lambda server, name, search: (
        tool_call("ToolSearch", query=f"select:mcp__{server}__{name}")
        if search
        else tool_call(f"mcp__{server}__{name}")
    ),
    SERVERS,
    st.sampled_from(["t", "big", "look", "look", "slow"]),
    st.booleans(),
)
TURNS = st.one_of(
    st.lists(CALLS, min_size=1, max_size=4),
    st.lists(CALLS, min_size=1, max_size=4).map(lambda calls: ["Let me see.", *calls]),
    st.sampled_from(["Done.", [], tool_call("WaitForMcpServers")]),
    st.sampled_from(["quota", "invalid_request", "unsupported_form", "refusal"]).map(
        lambda kind: ModelError("no", kind=kind)
    ),
    st.sampled_from(["refusal", "pause_turn", "max_tokens"]).map(said),
)
EVENTS = st.tuples(
    st.sampled_from([0, 0.5, 1, 3]),
    st.sampled_from(["add", "add", "remove", "toggle", "relist", "crash", "interrupt"]),
    SERVERS,
    st.integers(0, 3),
)


async def happen(client, servers, events):
    host = client.host
    for delay, event, name, version in events:
        await trio.sleep(delay)
        if event == "interrupt":
            await client.interrupt()
        elif name not in host.servers:
            servers[name] = FakeServer(
                tools_of(version), ready_after=delay, always_load=not version
            )
            await host.add_server(name, servers[name])
        elif event == "remove":
            await host.remove_server(name)
        elif event == "toggle":
            await host.set_enabled(name, host.servers[name].status == "disabled")
        elif event == "crash":
            servers[name].crash()
        else:
            servers[name].set_tools(tools_of(version))


@settings(max_examples=120)
@given(
    turns=st.lists(TURNS, min_size=4, max_size=14),
    events=st.lists(EVENTS, max_size=10),
    search=st.booleans(),
    fixed=st.booleans(),
    threshold=st.sampled_from([None, None, 5000]),
)
@example(
    turns=[[LOOK], ModelError("no", kind="invalid_request"), "Done.", "Done."],
    events=[],
    search=False,
    fixed=False,
    threshold=None,
)
@example(  # The reminder that is withdrawn was written by a compaction.
    turns=[
        [LOOK],
        said("max_tokens"),
        ModelError("no", kind="invalid_request"),
        said("refusal"),
        ".",
    ],
    events=[],
    search=False,
    fixed=False,
    threshold=None,
)
@example(  # An interrupted request takes no turn from the script, and a trial follows.
    turns=[[LOOK], ModelError("no", kind="invalid_request"), ModelError("no", kind="quota"), "."],
    events=[(0.5, "interrupt", "a", 0)],
    search=False,
    fixed=False,
    threshold=None,
)
def test_in_any_order_of_events_requests_only_grow(turns, events, search, fixed, threshold):
    # A failing example is printed without the errors' kinds, and cannot be replayed without them.
    note(f"kinds of the errors: {[turn.kind for turn in turns if isinstance(turn, ModelError)]}")
    model = Claude(turns, delay=1, fixed_tools=fixed)  # It checks each request's growth and prefix.
    writer, history = ScriptedModel(itertools.repeat("A summary.")), []

    async def main():
        servers = {"a": FakeServer(tools_of(0), ready_after=1.5, scope="project")}
        more = {"mcp_servers": dict(servers), "tool_search": search, "max_output_tokens": 1000}
        more |= {"compact_model": writer, "compact_threshold": threshold}
        async with client_of(model, **more) as client, trio.open_nursery() as nursery:
            transcript = client._session.conversation.transcript
            history.extend(transcript.entries)
            transcript._on_entry = history.append
            nursery.start_soon(happen, client, servers, events)
            while len(model.requests) < len(turns):
                await ask(client)
            nursery.cancel_scope.cancel()
            return transcript.entries

    entries = trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    assert render.render(json.loads(json.dumps(entries, sort_keys=True))) == render.render(entries)
    answered = {}
    for request, reply in zip(model.requests, model.replies, strict=True):
        body = json.loads(responses_body(request))
        tools, items = answered.get(request.prefix_id, (body["tools"], []))
        assert (body["tools"], body["input"][: len(items)]) == (tools, items)
        if reply and reply.content and reply.stop_reason != "refusal":
            answered[request.prefix_id] = tools, body["input"]
    # A request starts afresh only at a revision or a compaction, and each has a cause.
    starts = [e for e in history if e["type"] in ("opening", "revision", "compaction")]
    unexplained = ("invalid_request", "unknown")  # A script that has run out raises the second.
    for n, (request, reply) in enumerate(zip(model.requests, model.replies, strict=True)):
        if request.prefix_id not in {entry["uuid"] for entry in starts}:
            # This was a trial compaction that was not kept.
            assert (model.errors.get(n - 1) in unexplained, reply) == (True, None)
    for entry in starts[1:]:
        before = history[: history.index(entry)]
        if entry["type"] == "compaction":
            is_full = threshold and entry["pre_tokens"] >= threshold
            *_, last = (earlier for earlier in before if earlier["type"] != "saved")
            assert is_full or last.get("kind") in unexplained
        elif entry["reason"] == "notice":  # A prompt that ends withdraws its unanswered reminders.
            known = {e["uuid"]: e for top in before for e in (top, *top.get("kept", ()))}
            assert {known[uuid].get("unfinished") for uuid in entry["replace"]} == {True}
        elif entry["reason"] == "images":
            held = json.dumps([earlier for earlier in before if earlier["type"] != "revision"])
            assert held.count('"image/png"') + held.count("An image was left out") > 20
        elif entry["reason"] == "form":
            assert "unsupported_form" in model.errors.values()
        else:
            assert any(earlier["type"] == "error" for earlier in before)
    # All the thinking since the last revision goes back, and so does a result for every call.
    revisions = [entry for entry in entries if entry["type"] == "revision"]
    since = entries[entries.index(revisions[-1]) if revisions else 0 :]
    since = [entry for entry in since if entry not in entries[0].get("kept", ())]
    whole = [e for e in since if e["type"] == "reply" and e["stop_reason"] != "refusal"]
    messages = render.render(entries).messages
    thoughts = blocks_in(messages, "thinking")
    assert all(e["content"][0] in thoughts for e in whole if len(e["content"]) > 1)
    results = [entry["tool_use_id"] for entry in entries if entry["type"] == "result"]
    assert sorted(results) == sorted(b["tool_use_id"] for b in blocks_in(messages, "tool_result"))


async def test_a_reply_loses_its_thinking_once_however_many_revisions_follow(
    autojump_clock, monkeypatch
):
    store, stripped, strip = PlainStore(), [], render.without_thinking
    await talk(store, session_id=ID)
    for number in range(20):
        await talk(store, resume=ID, system_prompt=f"It is day {number}.")
    async with AgentClient(options(store, Claude([]), resume=ID)) as client:
        entries = await client.get_transcript()
    monkeypatch.setattr(render, "without_thinking", lambda e: stripped.append(e) or strip(e))
    render.revised(entries)
    assert len(stripped) == 20


def test_every_type_of_entry_is_described_with_its_required_fields():
    described = re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", entry_format.__doc__, re.MULTILINE)
    texts = dict(reversed(described))
    texts["compaction"] += texts["opening"]
    for kind, fields in entry_format._REQUIRED.items():
        assert [field for field in fields if f"`{field}`" not in texts[kind]] == [], kind
