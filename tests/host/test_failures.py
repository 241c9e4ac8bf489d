"""What a program can learn without reading our sentences: failures, and changes of tools."""

import math
import pickle

import pytest
import trio

from tests.support.agents import constant, converse
from trio_mcp_host import AgentClient, AgentOptions, CallError, HostOptions, open_host
from trio_mcp_host.testing import FakeServer, ScriptedModel, tool_call


def hosting(server, **options):
    return open_host(HostOptions(mcp_servers={"s": server}, **options))


async def failure_of(host, tool="echo", **arguments):
    with pytest.raises(CallError) as caught:
        await host.call_tool(f"mcp__s__{tool}", arguments)
    return caught.value.failure


@pytest.mark.parametrize(
    ("entry", "kind"),
    [
        (FakeServer(down=True), "connection-refused"),
        (FakeServer(type="http", needs_auth=True), "auth"),
        (FakeServer(ready_after=math.inf), "timeout"),
        ({"command": 5}, "bad-config"),
    ],
)
async def test_a_status_and_a_call_have_the_servers_failure(autojump_clock, entry, kind):
    async with hosting(entry) as host:
        status = host.servers["s"]
        assert (status.failure.kind, str(status.failure)) == (kind, status.error)
        assert await failure_of(host) == status.failure
        assert (await host.set_enabled("s", False)).failure is None
        assert (await failure_of(host)).kind == "closed"


async def test_a_call_has_a_failure_of_its_own(autojump_clock):
    async with hosting(FakeServer(timeout=4000)) as host:
        assert (await failure_of(host, "sleep", seconds=9)).kind == "timeout"
        assert (await failure_of(host, "crash")).kind == "disconnected"
        assert (await host.wait_ready("s")).failure is None
        async with trio.open_nursery() as nursery:

            async def disable():
                await trio.sleep(1)
                await host.set_enabled("s", False)

            nursery.start_soon(disable)
            assert (await failure_of(host, "sleep", seconds=2)).kind == "closed"


async def test_a_failed_reconnect_has_the_servers_failure(autojump_clock):
    options = AgentOptions(model=ScriptedModel([]), mcp_servers={"s": FakeServer(down=True)})
    async with AgentClient(options) as client:
        with pytest.raises(CallError) as caught:
            await client.reconnect_mcp_server("s")
    assert caught.value.failure.kind == "connection-refused"


class Stalled(FakeServer):
    """It stops reading after the tool list, so one call leaves and the rest stay queued."""

    async def _serve(self, incoming, send):
        async for message in incoming:
            if "id" in message:
                result = await self._answer(message["method"], {}, send)
                refusal = {"error": {"code": -32601, "message": "Method not found"}}
                outcome = {"result": result} if result else refusal
                send({"jsonrpc": "2.0", "id": message["id"], **outcome})
            if message["method"] == "tools/list":
                await trio.sleep_forever()


async def test_only_a_call_that_left_may_have_run_when_it_times_out(autojump_clock):
    fates = []

    async def call(host):
        with pytest.raises(CallError) as caught:
            await host.call_tool("mcp__s__echo", {"text": "x"})
        fates.append(caught.value.may_have_run)

    async with hosting(Stalled(timeout=1000)) as host, trio.open_nursery() as nursery:
        for _ in range(200):
            nursery.start_soon(call, host)
    assert (len(fates), sum(fates)) == (200, 1)


class Picky(FakeServer):
    async def _serve(self, incoming, send):
        def refuse_calls(message):
            if "content" in message.get("result", {}):
                error = {"code": -32602, "message": "Invalid params", "data": {"field": "due"}}
                message = {"jsonrpc": "2.0", "id": message["id"], "error": error}
            send(message)

        await super()._serve(incoming, refuse_calls)


async def test_an_errors_data_reaches_the_program_and_the_model(autojump_clock):
    async with hosting(Picky()) as host:
        with pytest.raises(CallError) as caught:
            await host.call_tool("mcp__s__echo", {"text": "x"})
        error = pickle.loads(pickle.dumps(caught.value))
        assert (error.failure.kind, error.code) == ("error-reply", -32602)
        assert error.data == {"field": "due"}
        turn = tool_call("mcp__s__echo", text="x")
        told = await converse(turn, host=host, allowed_tools=["mcp__s"])
        assert '{"field": "due"}' in told.texts[0]


async def test_watching_tools_arrive_change_and_go(autojump_clock):
    server = FakeServer([constant("a")])
    seen = []

    async def watch(host, task_status):
        async with host.watch_tools() as names:
            task_status.started()
            async for name in names:
                seen.append((name, sorted(host.tools)))

    async with trio.open_nursery() as nursery, open_host() as host:
        await nursery.start(watch, host)
        await host.add_server("s", server)
        for tools in ("a", "ab"):
            server.set_tools([constant(name) for name in tools])
            await trio.sleep(5)
        await host.reconnect("s")
        await host.remove_server("s")
        await trio.sleep(1)
    assert seen == [("s", ["mcp__s__a"]), ("s", ["mcp__s__a", "mcp__s__b"]), ("s", [])]
