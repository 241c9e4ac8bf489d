"""The loop: messages, results, parallel calls, stopping and conversations."""

import asyncio
import contextvars
import functools
import gc

import pytest
import trio
import trio.testing

from tests.support.agents import constant, converse
from tests.support.chat_api import check_openai
from tests.support.messages_api import check_anthropic
from tests.support.model_api import anthropic_body, openai_body
from trio_mcp_host import (
    AgentClient,
    AgentOptions,
    AssistantMessage,
    CallError,
    ConfigError,
    HostError,
    HostOptions,
    ModelError,
    ResultError,
    ResultMessage,
    StreamEvent,
    TextBlock,
    ThinkingBlock,
    UserMessage,
    create_sdk_mcp_server,
    open_host,
    query,
    tool,
)
from trio_mcp_host.models import ModelReply
from trio_mcp_host.testing import FakeServer, ScriptedModel, tool_call

ECHO = tool_call("mcp__s__echo", text="hi")
LONG = tool_call("mcp__s__sleep", seconds=100)


def allowing(server, **more):
    return {"mcp_servers": {"s": server}, "allowed_tools": ["mcp__s"], **more}


def options(server, *turns, **more):
    return AgentOptions(model=ScriptedModel(turns), **allowing(server, **more))


def assert_valid(model):
    for request in model.requests:
        check_anthropic(anthropic_body(request))
        check_openai(openai_body(request))


async def test_a_querys_messages(autojump_clock):
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "sig"}
    first = ModelReply(
        content=[thought, {"type": "novel", "x": 1}, ECHO | {"id": "c1"}],
        stop_reason="tool_use",
        usage={"input_tokens": 3, "output_tokens": 1},
    )
    last = ModelReply(content=[{"type": "text", "text": "Hello."}], usage={"input_tokens": 4})
    run = await converse(first, last, **allowing(FakeServer()))
    kinds = [type(message).__name__.removesuffix("Message") for message in run]
    assert kinds == ["System", "Assistant", "User", "Assistant", "Result"]
    assert run[1].content[0] == ThinkingBlock("Hm.", "sig")
    assert (run.texts, run.errors, run[3].content) == (["hi"], [False], [TextBlock("Hello.")])
    assert run.model.requests[1].messages[1]["content"] == first.content
    result = run.result
    assert (result.subtype, result.result, result.num_turns) == ("success", "Hello.", 2)
    assert result.usage == {"input_tokens": 7, "output_tokens": 1}


async def test_what_goes_wrong_with_a_call_goes_to_the_model(autojump_clock):
    calls = [
        tool_call("mcp__s__nope"),
        tool_call("no such thing!"),
        tool_call("mcp__s__echo", text=[5]),
        LONG,
        tool_call("mcp__s__crash"),
        tool_call("mcp__down__echo"),
        tool_call("ToolSearch"),
        {"type": "tool_use", "name": "mcp__s__echo", "input": None},
        tool_call("mcp__s__echo", text=float("nan")),
        ECHO,
    ]
    servers = {"s": FakeServer(timeout=1000), "down": FakeServer(down=True)}
    run = await converse(calls, mcp_servers=servers, permission_mode="bypassPermissions")
    assert run.errors == [True] * 9 + [False]
    wanted = ["no tool", "no tool", "validation", "timed out", "may have run", "refused", "query"]
    for text, word in zip(run.texts, [*wanted, "cut off"], strict=False):
        assert word in text
    assert run.result.subtype == "success"
    assert_valid(run.model)


async def test_read_only_neighbours_run_together_ten_at_most(autojump_clock):
    started = []

    async def work(arguments):
        started.append((arguments["n"], trio.current_time()))
        await trio.sleep(2 - arguments["n"] % 2)
        return str(arguments["n"])

    read = tool("read", "", {"n": int}, {"readOnlyHint": True})(work)
    write = tool("write", "", {"n": int})(work)
    names = ["read"] * 11 + ["write", "write", "read"]
    calls = [tool_call(f"mcp__s__{name}", n=n) for n, name in enumerate(names)]
    run = await converse(calls, **allowing(create_sdk_mcp_server("s", tools=[read, write])))
    assert run.texts == [str(n) for n in range(14)]
    assert [time for _, time in sorted(started)] == [0] * 10 + [1, 3, 4, 6]


async def test_max_turns(autojump_clock):
    run = await converse(ECHO, ECHO, ECHO, **allowing(FakeServer(), max_turns=2))
    assert (run.result.subtype, run.result.num_turns, run.texts) == (
        "error_max_turns",
        2,
        ["hi"] * 2,
    )
    assert run.error.subtype == "error_max_turns"
    assert "max_turns" in str(run.error)


def stopping(reason, *blocks):
    return ModelReply(content=blocks or [{"type": "text", "text": "So"}], stop_reason=reason)


@pytest.mark.parametrize(
    ("turns", "subtype", "says"),
    [
        ([stopping("max_tokens")], "success", "SoDone."),
        ([stopping("stop_sequence")], "success", "So"),
        ([stopping("something_new")], "success", "Done."),
        ([stopping("pause_turn")], "success", "Done."),
        ([stopping("max_tokens", ECHO)], "success", "Done."),
        ([stopping("max_tokens", ECHO)] * 5, "error_during_execution", "cut off"),
        ([stopping("refusal", ECHO)], "error_during_execution", "refused"),
        ([stopping("model_context_window_exceeded")], "error_during_execution", "too long"),
        ([ModelError("overloaded", status=529)], "error_during_execution", "overloaded"),
        ([ModelReply(content=[])], "success", ""),
    ],
)
async def test_every_way_for_a_reply_to_stop(autojump_clock, turns, subtype, says):
    server = FakeServer()
    run = await converse(*turns, **allowing(server, auto_compact=False))
    assert (run.result.subtype, server.calls) == (subtype, [])
    assert says in run.result.result
    assert (run.error is None) == (subtype == "success")


async def test_repeated_and_missing_call_ids_are_replaced(autojump_clock):
    calls = [ECHO | {"id": id} for id in ("a", "a", "", "b.c:1")]
    run = await converse(calls, calls, **allowing(FakeServer()))
    assert len({outcome.tool_use_id for outcome in run.outcomes}) == 8
    assert_valid(run.model)


async def test_partial_messages(autojump_clock):
    run = await converse(include_partial_messages=True)
    assert [type(message) for message in run[1:3]] == [StreamEvent, AssistantMessage]
    assert run[1].event["delta"]["text"] == "Done."


async def test_structured_content_reaches_the_application(autojump_clock):
    server = FakeServer([constant("t", {"structuredContent": {"rows": 2}})])
    run = await converse(tool_call("mcp__s__t"), **allowing(server))
    assert run.texts == ['{"rows":2}']
    assert run[2].tool_use_result["structuredContent"] == {"rows": 2}


async def test_the_loop_does_not_run_ahead_and_a_break_stops_everything(autojump_clock):
    server = FakeServer()
    async for message in query(prompt="Go.", options=options(server, ECHO)):
        if isinstance(message, AssistantMessage):
            await trio.sleep(10)
            break
    gc.collect()
    await trio.testing.wait_all_tasks_blocked()
    assert (server.calls, server.connections) == ([], 0)


async def test_a_break_from_a_scoped_query_leaves_nothing_when_the_block_ends(autojump_clock):
    server = FakeServer()
    async with query(prompt="Go.", options=options(server, ECHO)) as messages:
        async for message in messages:
            if isinstance(message, AssistantMessage):
                break
    assert (server.calls, server.connections) == ([], 0)


async def test_a_bare_querys_servers_are_gone_before_its_result_is_seen(autojump_clock):
    server = FakeServer()
    async for message in query(prompt="Go.", options=options(server, "Hi.")):
        assert server.connections == (0 if isinstance(message, ResultMessage) else 1)


@pytest.mark.parametrize("scoped", [False, True])
async def test_a_deadline_around_a_query_is_exact(autojump_clock, scoped):
    server = FakeServer()
    messages = query(prompt="Go.", options=options(server, LONG))
    with trio.move_on_after(3) as scope:
        if scoped:
            async with messages:
                _ = [message async for message in messages]
        else:
            _ = [message async for message in messages]
    assert (scope.cancelled_caught, trio.current_time(), server.connections) == (True, 3, 0)


async def test_aclose(autojump_clock):
    server = FakeServer()
    used, unused = (query(prompt="Go.", options=options(server, LONG)) for _ in range(2))
    await anext(used)
    for messages in (used, unused):
        await messages.aclose()
        assert await anext(messages, None) is None
    assert (len(server.starts), server.connections) == (1, 0)


async def test_errors_reach_a_scoped_query_bare(autojump_clock):
    for turn, kind in ((ModelError("no"), ResultError), (KeyError("a bug"), KeyError)):
        with pytest.raises(kind):
            async with query(prompt="Go.", options=options(FakeServer(), turn)) as messages:
                _ = [message async for message in messages]


async def test_tools_of_a_bare_query_see_the_callers_context(autojump_clock):
    user = contextvars.ContextVar("user")
    user.set("caller")

    @tool("who", "", {})
    async def who(arguments):
        return user.get()

    run = await converse(tool_call("mcp__s__who"), **allowing(FakeServer([who])))
    assert run.texts == ["caller"]


async def test_a_stream_of_prompts(autojump_clock):
    async def prompts():
        for text in ("One.", [{"type": "text", "text": "Two."}]):
            yield {"type": "user", "message": {"role": "user", "content": text}}

    messages = query(prompt=prompts(), options=options(FakeServer(), "1", "2"))
    assert [m.result async for m in messages if isinstance(m, ResultMessage)] == ["1", "2"]


@pytest.mark.parametrize("prompt", ["", " \n", None, ["text"]])
def test_a_bad_prompt(prompt):
    with pytest.raises(ConfigError, match="prompt"):
        query(prompt=prompt)


async def test_queries_on_one_host_are_independent(autojump_clock):
    server = FakeServer()
    runs = {}

    async def ask(name, *turns, limit=1000, **more):
        with trio.move_on_after(limit):
            runs[name] = await converse(*turns, host=host, **more)

    async with open_host(HostOptions(mcp_servers={"s": server})) as host:
        async with trio.open_nursery() as nursery:
            allow = {"allowed_tools": ["mcp__s"]}
            search = tool_call("ToolSearch", query="select:mcp__s__echo")
            nursery.start_soon(lambda: ask("cancelled", LONG, limit=1, **allow))
            nursery.start_soon(lambda: ask("allowed", search, LONG, **allow))
            nursery.start_soon(lambda: ask("denied", LONG))
        with pytest.raises(ConfigError, match="mcp_timeout has no effect"):
            await converse(host=host, mcp_timeout=1)
        assert host.servers["s"].status == "connected"
    assert {name: run.errors for name, run in runs.items()} == {
        "allowed": [False, False],
        "denied": [True],
    }
    assert "mcp__s__echo" in runs["allowed"].offered(1)
    assert "mcp__s__echo" not in runs["denied"].offered(1)
    assert len(server.starts) == 1


async def respond(client, prompt):
    await client.query(prompt)
    return [message async for message in client.receive_response()]


async def test_a_client_keeps_its_history_and_outlives_errors(autojump_clock):
    given = options(FakeServer(), ECHO, "One.", ModelError("too long"), "Two.")
    async with AgentClient(given) as client:
        results = [(await respond(client, prompt))[-1] for prompt in ("a", "huge", "b")]
    assert [result.result for result in results] == ["One.", "too long", "Two."]
    last = given.model.requests[-1].messages
    assert [message["role"] for message in last] == ["user", "assistant"] * 2 + ["user"]
    assert last[-1]["content"] == [{"type": "text", "text": "b"}]
    with pytest.raises(HostError, match="not connected"):
        await client.query("c")


@pytest.mark.parametrize(("at", "fates"), [(0.5, []), (2, ["hi", "may have run", "did not run"])])
async def test_after_an_interrupt_the_history_is_valid(autojump_clock, at, fates):
    model = ScriptedModel([[ECHO, LONG, tool_call("mcp__s__crash")], "Fine."], delay=1)

    async def interrupt():
        await trio.sleep(at)
        await client.interrupt()

    async with AgentClient(AgentOptions(model=model, **allowing(FakeServer()))) as client:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(interrupt)
            messages = await respond(client, "Go.")
        assert (trio.current_time(), messages[-1].subtype) == (at, "error_during_execution")
        blocks = [b for m in messages if isinstance(m, UserMessage) for b in m.content]
        assert all(fate in str(b.content) for fate, b in zip(fates, blocks, strict=True))
        await client.interrupt()
        assert (await respond(client, "Again."))[-1].result == "Fine."
    assert_valid(model)


async def test_a_clients_controls(autojump_clock):
    server = FakeServer()
    client = AgentClient(AgentOptions(model=ScriptedModel([]), mcp_servers={"s": server}))
    await client.connect()
    (status,) = (await client.get_mcp_status())["mcpServers"]
    assert (status["name"], status["status"], status["scope"]) == ("s", "connected", "dynamic")
    assert status["serverInfo"] == {"name": "fake", "version": "1.0.0"}
    assert status["tools"][0]["annotations"] == {"readOnly": True}
    await client.set_model(ScriptedModel([ECHO, "Done."]))
    await client.set_permission_mode("bypassPermissions")
    await respond(client, "Go.")
    assert len(server.calls) == 1
    await client.toggle_mcp_server("s", False)
    assert client.host.servers["s"].status == "disabled"
    server.down = True
    with pytest.raises(CallError, match="refused"):
        await client.reconnect_mcp_server("s")
    await client.disconnect()


async def test_thinking_that_was_cut_off_does_not_go_back(autojump_clock):
    unsigned = {"type": "thinking", "thinking": "Hm", "signature": ""}
    given = options(FakeServer(), stopping("max_tokens", unsigned), "Two.")
    async with AgentClient(given) as client:
        await respond(client, "a")
        await respond(client, "b")
    assert [message["role"] for message in given.model.requests[-1].messages] == ["user"]


async def test_arguments_that_nest_without_end_cost_only_their_call(autojump_clock):
    deep = functools.reduce(lambda inner, _: [inner], range(600), [])
    async with open_host(HostOptions(mcp_servers={"s": FakeServer()})) as host:
        call = tool_call("mcp__s__echo", text=deep)
        run = await converse([call, ECHO], host=host, allowed_tools=["mcp__s"])
        assert run.errors == [True, False]
        deeper = functools.reduce(lambda inner, _: [inner], range(5000), [])
        with pytest.raises(CallError, match="did not run"):
            await host.call_tool("mcp__s__echo", {"text": deeper})


async def test_nothing_that_a_shared_host_was_told_is_ignored(autojump_clock):
    given = AgentOptions(mcp_servers={"s": FakeServer()}, disallowed_tools=["mcp__s__echo"])
    async with open_host(given) as host:
        assert (await converse(ECHO, host=host, allowed_tools=["mcp__s"])).errors == [True]
        with pytest.raises(ConfigError, match="tool_timeout"):
            await converse(host=host, env={"MCP_TOOL_TIMEOUT": "5"})
    with pytest.raises(HostError, match="has closed"):
        await converse(host=host)


@pytest.mark.parametrize(
    "begin",
    [
        lambda: anext(query(prompt="Go.")),
        lambda: query(prompt="Go.").__aenter__(),
        lambda: open_host().__aenter__(),
        lambda: AgentClient().connect(),
    ],
)
def test_asyncio_is_told_what_to_do(begin):
    with pytest.raises(RuntimeError, match=r"trio\.run"):
        asyncio.run(begin())
