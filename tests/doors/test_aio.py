"""What is particular to asyncio: whose loop runs what, and cancellation in both directions."""

import asyncio
import contextlib
import contextvars
import functools
import gc
import logging
import os
import threading
import time

import anyio
import httpx2
import pytest
import trio
from mcp.server.mcpserver import Context, MCPServer

import trio_mcp_host
from tests.support.model_api import KEY, mock_api
from tests.support.remote_server import RemoteServer
from tests.support.stdio_server import entry
from trio_mcp_host import aio
from trio_mcp_host._bridge import crossing, thread
from trio_mcp_host._bridge.arguments import wrap_for_trio
from trio_mcp_host._marks import Holds
from trio_mcp_host.aio import models
from trio_mcp_host.aio._forms import Context as OnTrio
from trio_mcp_host.testing import FakeServer, ScriptedModel, tool_call

PATIENCE = 60
ECHO = tool_call("mcp__s__echo", text="hi")
LONG = tool_call("mcp__s__sleep", seconds=1000)

user = contextvars.ContextVar("user", default="nobody")


def on_asyncio(test):
    """Every test also shows that it leaves no task on its loop."""

    async def main(fixtures):
        user.set("alice")
        async with asyncio.timeout(PATIENCE):
            await test(**fixtures)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    return functools.wraps(test)(lambda **fixtures: asyncio.run(main(fixtures)))


def agent(server, *turns, **more):
    options = {"model": ScriptedModel([*turns, "Done."]), "allowed_tools": ["mcp__s"], **more}
    return aio.AgentOptions(mcp_servers={"s": server}, **options)


def hosting(server, **more):
    return aio.open_host(aio.HostOptions(mcp_servers={"s": server}, **more))


def serving(function):
    return aio.create_sdk_mcp_server("s", tools=[aio.tool("t", "", {})(function)])


async def everything(options, prompt="Go."):
    return [message async for message in aio.query(prompt=prompt, options=options)]


async def until(condition):
    while not condition():  # noqa: ASYNC110  # It changes in another thread.
        await asyncio.sleep(0.005)


def beside(manager):
    """A mock that is written for Trio, run on the doors' thread."""
    return OnTrio(lambda value, block: value, lambda: manager)


class Places(dict):
    """Where each kind of the application's code found itself."""

    def __init__(self):
        self._expected = asyncio.get_running_loop(), "alice"

    def note(self, kind):
        self[kind] = (asyncio.get_running_loop(), user.get()) == self._expected


@on_asyncio
async def test_the_applications_code_runs_on_its_loop_and_in_its_context():
    places = Places()

    async def handler(arguments):
        places.note("tool")
        return "ok"

    async def permit(name, arguments, context):
        places.note("can_use_tool")
        return aio.PermissionResultAllow()

    class Ranker:
        async def rank(self, query, tools, scores):
            places.note("ranker")
            return tools

    class Model:
        calls = iter([tool_call("ToolSearch", query="t"), tool_call("mcp__s__t")])

        async def reply(self, request, on_event=None):
            places.note("model")
            await on_event({"type": "ping"})
            block = next(self.calls, {"type": "text", "text": "Done."})
            return models.ModelReply(content=[block])

    async def prompts():
        places.note("prompt")
        yield {"message": {"role": "user", "content": "Go."}}

    options = agent(
        serving(handler),
        model=Model(),
        ranker=Ranker(),
        allowed_tools=[],
        can_use_tool=permit,
        hooks={"Stop": [aio.HookMatcher(hooks=[lambda *_: places.note("hook")])]},
        include_partial_messages=True,
    )
    messages = await everything(options, prompts())
    kinds = ["tool", "can_use_tool", "ranker", "model", "prompt", "hook"]
    assert places == dict.fromkeys(kinds, True)
    assert (messages[0].data["model"], messages[1].event) == ("Model", {"type": "ping"})


@on_asyncio
async def test_on_a_shared_host_each_call_has_its_own_callers_context():
    async def who(*given):
        await asyncio.sleep(0)
        return user.get()

    async def audit(*given):
        audited.append(user.get())

    async def call_as(name):
        user.set(name)
        options = aio.AgentOptions(
            model=ScriptedModel([tool_call("mcp__s__t"), "Done."]), allowed_tools=["mcp__s"]
        )
        messages = [m async for m in aio.query(prompt="Go.", options=options, host=host)]
        direct = await host.call_tool("mcp__s__t")
        return messages[2].content[0].content[0]["text"], direct.content[0].text

    audited = []
    hooks = {"PostToolUse": [aio.HookMatcher(hooks=[audit])]}
    async with hosting(serving(who), hooks=hooks) as host:
        seen = await asyncio.gather(call_as("bob"), call_as("carol"))
    assert seen == [("bob", "bob"), ("carol", "carol")]
    assert sorted(audited) == ["bob", "bob", "carol", "carol"]


@on_asyncio
async def test_calls_made_one_after_another_do_not_share_a_context():
    """They take turns on one Trio task."""

    async def who(arguments):
        return user.get()

    async def call(name):
        if name:
            user.set(name)
        return (await host.call_tool("mcp__s__t")).content[0].text

    async with hosting(serving(who)) as host:
        names = ["bob", None, "carol", None]
        seen = [await asyncio.create_task(call(n), context=contextvars.Context()) for n in names]
    assert seen == ["bob", "nobody", "carol", "nobody"]


@on_asyncio
async def test_our_store_can_be_awaited_and_extended_on_asyncio():
    places = Places()

    class Store(aio.SqliteSessionStore):
        async def append(self, key, entries):
            places.note("store")
            await super().append(key, entries)

    store = Store("sessions.db")
    result = (await everything(agent(FakeServer(), session_store=store)))[-1]
    [session] = await aio.list_sessions_from_store(store)
    assert (session.session_id, places) == (result.session_id, {"store": True})


@pytest.mark.slow
@on_asyncio
async def test_so_do_a_server_of_the_mcp_package_and_its_callbacks():
    places = Places()

    @contextlib.asynccontextmanager
    async def lifespan(server):
        yield
        places.note("lifespan")

    server = MCPServer("s", lifespan=lifespan)

    @server.tool()
    async def work(context: Context) -> str:
        places.note("tool")
        await context.report_progress(1, 2)
        return "done"

    async def on_progress(*note):
        places.note("on_progress")

    async with hosting({"type": "sdk", "instance": server}) as host:
        result = await host.call_tool("mcp__s__work", on_progress=on_progress)
    assert result.content[0].text == "done"
    assert places == {"tool": True, "on_progress": True, "lifespan": True}


@pytest.mark.slow
@on_asyncio
async def test_so_does_an_auth_object_which_may_hold_a_lock_across_its_flow():
    places, lock = Places(), anyio.Lock()  # Only the task that took it may release it.

    class Auth(httpx2.Auth):
        async def async_auth_flow(self, request):
            async with lock:
                request.headers["x-user"] = user.get()
                yield request  # noqa: ASYNC119
                places.note("auth")

    @contextlib.asynccontextmanager
    async def remote():
        async with trio.open_nursery() as nursery:
            yield await RemoteServer(standing=False).start(nursery)
            nursery.cancel_scope.cancel()

    async with beside(remote()) as server, hosting(server.entry(auth=Auth())) as host:
        assert (await host.call_tool("mcp__s__echo", {"text": "hi"})).content[0].text == "hi"
    assert (places, lock.locked()) == ({"auth": True}, False)
    assert server.seen("tools/call")[0].headers["x-user"] == "alice"


@pytest.mark.slow
@on_asyncio
async def test_so_does_an_official_client_which_the_application_also_uses():
    import anthropic

    places = Places()

    async def on_request(request):
        places.note(len(places))

    http = httpx2.AsyncClient(event_hooks={"request": [on_request]})
    async with beside(mock_api(["One.", "Two.", "Three."])) as api:
        async with anthropic.AsyncAnthropic(
            api_key=KEY, base_url=api.url, http_client=http
        ) as client:
            model = models.AnthropicModel("claude-sonnet-5-6", client=client)
            assert (await everything(aio.AgentOptions(model=model)))[-1].result == "One."
            asked = [{"role": "user", "content": [{"type": "text", "text": "Hi."}]}]
            reply = await model.reply(models.ModelRequest(system="", messages=asked))
            assert reply.content[-1]["text"] == "Two."
    assert places == {0: True, 1: True}


@pytest.mark.slow
@on_asyncio
async def test_a_model_client_can_be_extended_with_asyncio_code():
    class Paced(models.AnthropicModel):
        async def reply(self, request, on_event=None):
            await asyncio.sleep(0)
            return await super().reply(request, on_event)

    async with beside(mock_api(["Hello."])) as api:
        async with Paced("claude-sonnet-5-6", api_key=KEY, base_url=api.url) as model:
            on_trio = wrap_for_trio(crossing.AsyncioCrossing(), model, Holds.OBJECT)
            assert isinstance(on_trio, models.AnthropicModel)  # Spans name its provider by this.
            options = aio.AgentOptions(model=model, include_partial_messages=True)
            messages = await everything(options)
    assert (messages[1].event["type"], messages[-1].result) == ("message_start", "Hello.")


# Cancellation


@pytest.mark.parametrize("how", ["task.cancel", "asyncio.timeout", "anyio"])
@on_asyncio
async def test_a_cancelled_query_has_ended_its_tool_before_the_error_goes_on(how):
    events = []

    async def handler(arguments):
        cancel()
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            events.append("cleaned up")

    server = FakeServer([aio.tool("t", "", {})(handler)])
    options = agent(server, tool_call("mcp__s__t"))
    if how == "task.cancel":
        task = asyncio.create_task(everything(options))
        cancel = task.cancel
        await asyncio.wait([task])
        assert task.cancelled()
    elif how == "asyncio.timeout":
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                cancel = functools.partial(timeout.reschedule, 0)
                await everything(options)
    else:
        with anyio.CancelScope() as scope:
            cancel = scope.cancel
            await everything(options)
        assert scope.cancelled_caught
    assert (events, server.connections) == (["cleaned up"], 0)


@on_asyncio
async def test_a_message_that_was_on_its_way_to_a_cancelled_reader_is_not_lost():
    async with aio.AgentClient(agent(FakeServer(), ECHO)) as client:
        await client.query("Go.")
        seen = []
        while not seen or not isinstance(seen[-1], aio.ResultMessage):
            reader = asyncio.ensure_future(anext(client.receive_response()))
            await asyncio.sleep(0)
            time.sleep(0.02)  # noqa: ASYNC251  # The message arrives, and the reader cannot hear.
            reader.cancel()
            await asyncio.wait([reader])
            messages = client.receive_response()
            seen.append(await anext(messages))
        assert await anext(messages, None) is None
    kinds = [type(message).__name__.removesuffix("Message") for message in seen]
    assert kinds == ["System", "Assistant", "User", "Assistant", "Result"]


@pytest.mark.slow
@on_asyncio
async def test_a_blocked_loop_delays_no_deadline():
    """The call times out, and its server hears of it, while the loop never runs."""
    fifo = "told"
    tell = f"handlers['notifications/cancelled'] = lambda _: open({fifo!r}, 'w').close()"
    os.mkfifo(fifo)
    async with hosting(entry(tell), tool_timeout=1) as host:
        call = asyncio.ensure_future(host.call_tool("mcp__s__run", {"code": ""}))
        await asyncio.sleep(0)
        open(fifo).close()  # noqa: ASYNC230
        with pytest.raises(aio.CallTimeoutError):
            await call


@on_asyncio
async def test_nor_the_deadline_of_a_tool_that_blocks_it():
    timed_out = threading.Event()

    async def handler(arguments):
        return str(timed_out.wait(PATIENCE))

    async def call_on_trio():
        try:
            await host._inner.call_tool("mcp__s__t")
        except aio.CallTimeoutError:
            timed_out.set()

    async with hosting(serving(handler), tool_timeout=0.05) as host:
        await crossing.AsyncioCrossing().run(call_on_trio)
    assert timed_out.is_set()


@on_asyncio
async def test_a_tool_that_will_not_be_cancelled_is_not_waited_for():
    release = asyncio.Event()

    async def handler(arguments):
        started.set_result(asyncio.current_task())
        while not release.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await release.wait()

    started = asyncio.Future()
    task = asyncio.create_task(everything(agent(serving(handler), tool_call("mcp__s__t"))))
    stubborn = await started
    task.cancel()
    await asyncio.wait([task])
    release.set()
    await stubborn


@on_asyncio
async def test_a_tool_is_cancelled_once_so_the_hosts_end_does_not_cut_its_clean_up_short():
    cleaning, release = asyncio.Event(), asyncio.Event()

    async def handler(arguments):
        started.set_result(asyncio.current_task())
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Future()
        cleaning.set()
        await release.wait()
        return "cleaned up"

    started = asyncio.Future()
    async with hosting(serving(handler)) as host:
        call = asyncio.create_task(host.call_tool("mcp__s__t"))
        tool = await started
        call.cancel()
        await cleaning.wait()
    release.set()
    await asyncio.wait([call, tool])
    assert tool.result() == "cleaned up"


@on_asyncio
async def test_a_tool_that_its_own_loop_cancels_costs_only_its_call():
    async def handler(arguments):
        raise asyncio.CancelledError

    async with hosting(serving(handler)) as host:
        result = await host.call_tool("mcp__s__t")
    assert (result.is_error, "stopped" in result.content[0].text) == (True, True)


# Lifetimes


@on_asyncio
async def test_one_task_opens_a_client_and_others_use_and_close_it():
    server = FakeServer()
    client = aio.ClaudeSDKClient(agent(server, ECHO))

    async def respond():
        await client.query("Go.", session_id="any")
        return [message async for message in client.receive_response()]

    await asyncio.create_task(client.connect())
    with pytest.raises(aio.HostError, match="already connected"):
        await client.connect()
    assert (await asyncio.create_task(respond()))[-1].result == "Done."
    await asyncio.create_task(client.disconnect())
    assert server.connections == 0
    with pytest.raises(aio.CLIConnectionError, match="not connected"):
        await client.query("Again.")
    await client.disconnect()
    async with client:
        assert client.host.servers["s"].status == "connected"


@on_asyncio
async def test_a_client_that_is_still_connecting_refuses_another_connect_and_can_be_stopped():
    begun = asyncio.Event()

    class Store:
        async def load(self, key):
            begun.set()
            await asyncio.Future()

        append = load

    resume = "5f0c1b1e-0000-4000-8000-000000000000"
    server = FakeServer()
    client = aio.AgentClient(agent(server, session_store=Store(), resume=resume))
    connecting = asyncio.create_task(client.connect())
    await begun.wait()
    with pytest.raises(aio.HostError, match="already connected"):
        await asyncio.wait_for(client.connect(), PATIENCE / 10)
    await client.disconnect()
    with pytest.raises(aio.ClosedError):
        await connecting
    assert server.connections == 0


@on_asyncio
async def test_two_readers_that_ask_at_once_each_get_a_message():
    async with aio.query(prompt="Go.", options=agent(FakeServer())) as messages:
        both = asyncio.gather(anext(messages), anext(messages))
        kinds = set(map(type, await asyncio.wait_for(both, PATIENCE / 10)))
    assert kinds == {aio.SystemMessage, aio.AssistantMessage}


@on_asyncio
async def test_a_crash_in_the_background_is_raised_by_the_next_call():
    client = aio.AgentClient(agent(FakeServer(), KeyError("a bug")))
    await client.connect()
    await client.query("Go.")
    with pytest.raises(KeyError, match="a bug"):
        _ = [message async for message in client.receive_response()]
    await client.disconnect()


@on_asyncio
async def test_a_host_that_has_closed_says_so():
    async with hosting(FakeServer()) as host, host.watch() as changes:
        await host.reconnect("s")
        assert (await anext(changes)).status == "pending"
    with pytest.raises(aio.CallError, match="closed"):
        await host.call_tool("mcp__s__echo", {"text": "hi"})
    with pytest.raises(aio.ClosedError):
        await anext(aio.query(prompt="Go.", options=aio.AgentOptions(), host=host))
    with pytest.raises(aio.ClosedError):
        await anext(changes)


@on_asyncio
async def test_a_parent_may_close_before_its_child():
    own = FakeServer()
    async with contextlib.AsyncExitStack() as outlives:
        async with hosting(FakeServer()) as parent:
            options = aio.HostOptions(mcp_servers={"own": own})
            child = await outlives.enter_async_context(aio.open_host(options, parent=parent))
            assert set(child.servers) == {"s", "own"}
        with pytest.raises(aio.HostError, match="closed"):
            await child.call_tool("mcp__s__echo", {"text": "hi"})
    assert own.connections == 0


@on_asyncio
async def test_what_is_dropped_closes_but_not_while_its_host_is_in_use():
    server = FakeServer()
    client = aio.AgentClient(agent(server))
    await client.connect()
    host = client.host
    del client
    gc.collect()
    await host.call_tool("mcp__s__echo", {"text": "hi"})
    del host
    await until(lambda: not server.connections)


def test_a_loop_that_ends_stops_its_hosts_after_its_tasks():
    server, seen = FakeServer(), []
    client = aio.AgentClient(agent(server))

    async def background():
        try:
            await asyncio.Event().wait()
        finally:
            seen.append(await client.host.call_tool("mcp__s__echo", {"text": "bye"}))

    async def main():
        await client.connect()
        seen.append(asyncio.create_task(background()))
        await asyncio.sleep(0)

    asyncio.run(main())
    assert (seen[1].content[0].text, server.connections) == ("bye", 0)
    with pytest.raises(aio.ClosedError):
        asyncio.run(client.query("Go."))
    asyncio.run(client.disconnect())


def test_a_server_of_the_mcp_package_does_not_hold_up_the_end_of_its_loop(caplog):
    """When it is cancelled, it spends up to a second on a last answer, if that can be written."""
    server, begun, kept = MCPServer("s"), asyncio.Event(), []

    @server.tool()
    async def wait() -> None:
        begun.set()
        await asyncio.Future()

    async def main():
        host = await hosting({"type": "sdk", "instance": server}).__aenter__()
        kept.extend([host, asyncio.create_task(host.call_tool("mcp__s__wait"))])
        await begun.wait()

    asyncio.run(main())
    assert "write blocked" not in caplog.text


async def echo_many():
    async with hosting(FakeServer()) as host:
        calls = [host.call_tool("mcp__s__echo", {"text": str(n)}) for n in range(20)]
        return [int(result.content[0].text) for result in await asyncio.gather(*calls)]


@pytest.mark.skipif(not hasattr(os, "eventfd"), reason="only Linux has eventfd")
def test_a_loop_that_has_closed_leaves_no_descriptor():
    asyncio.run(echo_many())
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(5):
        asyncio.run(echo_many())
    thread.call_in_trio_thread(gc.collect)
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_loop_is_woken_without_eventfd_too(monkeypatch):
    thread.trio_thread()
    monkeypatch.delattr(os, "eventfd", raising=False)
    assert asyncio.run(echo_many()) == list(range(20))


def test_a_callback_whose_loop_has_closed_fails_its_call():
    async def guard(*given):
        return {}

    hooks = {"PreToolUse": [aio.HookMatcher(hooks=[guard], on_failure="block")]}
    block, loop = hosting(FakeServer(), hooks=hooks), asyncio.new_event_loop()
    host = loop.run_until_complete(block.__aenter__())
    loop.close()
    with pytest.raises(aio.CallError, match="blocked"):
        asyncio.run(host.call_tool("mcp__s__echo", {"text": "hi"}))
    asyncio.run(block.__aexit__(None, None, None))


@on_asyncio
async def test_a_flood_of_notes_to_a_blocked_loop_is_capped(caplog, monkeypatch):
    monkeypatch.setattr(crossing, "OBSERVER_BACKLOG", 3)
    heard, way = [], crossing.AsyncioCrossing()
    way._check_caller()
    observer = crossing.Observer(heard.append, "stderr", way)
    thread.call_in_trio_thread(lambda: [observer(number) for number in range(10)])
    with caplog.at_level(logging.WARNING):
        await way.wait_for_callbacks()
    assert (heard, "fell behind" in caplog.text) == ([7, 8, 9], True)


# The wrong door


def test_under_trio_it_is_the_trio_api():
    async def main():
        async with hosting(FakeServer()) as host:
            assert isinstance(host, trio_mcp_host.Host)
            assert isinstance(aio.AgentClient(host=host), trio_mcp_host.AgentClient)
        return await everything(agent(FakeServer(), ECHO))

    assert trio.run(main)[-1].result == "Done."
    with pytest.raises(RuntimeError, match="belongs to asyncio"):
        trio.run(aio.AgentClient().connect)


@pytest.mark.parametrize(
    "begin",
    [
        lambda: anext(trio_mcp_host.query(prompt="Go.")),
        lambda: trio_mcp_host.open_host().__aenter__(),
        lambda: trio_mcp_host.AgentClient().connect(),
        lambda: trio_mcp_host.login(aio.Host(None, None), "s"),
        lambda: trio_mcp_host.logout(aio.Host(None, None), "s"),
        lambda: trio_mcp_host.list_sessions_from_store(aio.SqliteSessionStore("sessions.db")),
        lambda: trio_mcp_host.SqliteSessionStore("sessions.db").list_sessions("project"),
        lambda: trio_mcp_host.models.AnthropicModel("m", api_key="k").__aenter__(),
    ],
)
def test_a_trio_name_under_asyncio_points_to_aio(begin):
    with pytest.raises(RuntimeError, match=r"import it from trio_mcp_host\.aio"):
        asyncio.run(begin())
