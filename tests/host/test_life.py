"""A server's life after start-up: drops, retries, calls, list changes and live control."""

import math

import attrs
import pytest
import trio
import trio.testing

from tests.support.agents import constant, drain
from trio_mcp_host import (
    CallError,
    CallTimeoutError,
    ConfigError,
    HostError,
    HostOptions,
    UnknownNameError,
    open_host,
)
from trio_mcp_host.testing import FakeServer


def hosting(server, **options):
    return open_host(HostOptions(mcp_servers={"s": server}, **options))


async def echo(host):
    return (await host.call_tool("mcp__s__echo", {"text": "hi"})).content[0].text


async def test_five_attempts_at_once_then_after_1_2_4_and_8_seconds(autojump_clock):
    server = FakeServer()
    async with hosting(server) as host, host.watch() as changes:
        await trio.sleep(100)
        server.down = True
        server.crash()
        await trio.sleep(14.5)
        assert "mcp__s__echo" in host.tools
        assert (await host.wait_ready("s")).status == "failed"
        assert trio.current_time() == 115
        await trio.sleep(1000)
        assert server.starts == [0, 100, 101, 103, 107, 115]
        assert drain(changes) == ["pending", "failed"]
        assert not host.tools
        assert "refused" in host.servers["s"].error


async def test_a_failed_remote_server_is_tried_quietly_every_30_seconds(autojump_clock):
    server = FakeServer(type="http", down=True)
    async with hosting(server) as host, host.watch() as changes:
        await trio.sleep(70)
        assert (host.servers["s"].status, drain(changes)) == ("failed", [])
        server.down = False
        assert (await changes.receive()).status == "connected"
        assert server.starts == [0, 30, 60, 90]
        assert host.servers["s"].error is None


@pytest.mark.parametrize("kind", [{"down": True}, {"type": "http", "needs_auth": True}])
async def test_other_failures_are_left_alone(autojump_clock, kind):
    server = FakeServer(**kind)
    async with hosting(server):
        await trio.sleep(1000)
    assert server.starts == [0]


async def test_a_server_that_dies_after_each_connect_does_not_loop(autojump_clock):
    server = FakeServer()
    async with hosting(server) as host, host.watch() as changes:
        server.crash()
        with trio.move_on_after(1000):
            async for change in changes:
                if change.status == "connected":
                    server.crash()
        assert server.starts == [0, 0, 1, 3, 7, 15]
        assert host.servers["s"].status == "failed"


async def test_a_server_that_answers_between_crashes_is_restarted_every_time(autojump_clock):
    server = FakeServer()
    async with hosting(server) as host:
        for _ in range(20):
            assert await echo(host) == "hi"
            with pytest.raises(CallError, match="may have run") as caught:
                await host.call_tool("mcp__s__crash")
            assert (caught.value.may_have_run, caught.value.server) == (True, "s")
    assert [name for name, _ in server.calls] == ["echo", "crash"] * 20
    assert trio.current_time() == 0


async def test_a_server_that_wants_a_login_after_a_drop(autojump_clock):
    server = FakeServer(type="http")
    async with hosting(server) as host, host.watch() as changes:
        server.needs_auth = True
        server.crash()
        await trio.sleep(100)
        assert drain(changes) == ["pending", "needs-auth"]
        assert host.servers["s"].challenge == "Bearer"
        with pytest.raises(CallError, match=r"needs-auth.*trio-mcp-host login s"):
            await echo(host)


async def test_a_call_waits_for_a_pending_server_inside_its_own_deadline(autojump_clock):
    async with hosting(FakeServer(ready_after=3), startup_wait=0, tool_timeout=4) as host:
        with pytest.raises(CallTimeoutError, match="may have run"):
            await host.call_tool("mcp__s__sleep", {"seconds": 2})
        assert trio.current_time() == 4
        assert await echo(host) == "hi"


async def test_a_call_that_times_out_waiting_says_that_it_did_not_run(autojump_clock):
    server = FakeServer(ready_after=math.inf)
    async with hosting(server, startup_wait=0, tool_timeout=4) as host:
        with pytest.raises(CallTimeoutError, match="still connecting") as caught:
            await echo(host)
    assert (trio.current_time(), caught.value.may_have_run, server.calls) == (4, False, [])


@pytest.mark.parametrize(
    ("server", "env", "ends_at"),
    [
        ({}, {}, 1800),
        ({"type": "http"}, {}, 300),
        ({"type": "sdk"}, {}, 100_000),
        ({}, {"MCP_TOOL_TIMEOUT": "4000000"}, 4000),
        ({"timeout": 2000}, {"MCP_TOOL_TIMEOUT": "500"}, 2),
        ({}, {"CLAUDE_CODE_MCP_TOOL_IDLE_TIMEOUT": "0"}, 100_000),
        ({}, {"CLAUDE_CODE_MCP_TOOL_IDLE_TIMEOUT": "1500", "MCP_TOOL_TIMEOUT": "8000"}, 1.5),
    ],
)
async def test_call_deadlines(autojump_clock, server, env, ends_at):
    async with hosting(FakeServer(**server), env=env) as host:
        with pytest.raises(CallTimeoutError):
            await host.call_tool("mcp__s__sleep", {"seconds": 1e9})
        assert trio.current_time() == ends_at
        assert await echo(host) == "hi"


async def test_list_changes_are_followed_and_a_flood_is_paced(autojump_clock, monkeypatch):
    server = FakeServer([constant("old")])
    listed = []
    answer = server._answer

    async def counting(method, *rest):
        listed.extend([trio.current_time()] * (method == "tools/list"))
        return await answer(method, *rest)

    monkeypatch.setattr(server, "_answer", counting)
    async with hosting(server) as host, host.watch() as changes:
        before = host.tools
        for number in range(1024):
            server.set_tools([constant(f"new{number}")])
            await trio.sleep(1 / 128)
        await trio.sleep(2)
        assert (list(before), list(host.tools)) == (["mcp__s__old"], ["mcp__s__new1023"])
        assert [tool.tool for tool in host.search_tools("new1023")] == ["new1023"]
        assert len(listed) <= 12
        assert drain(changes) == []


async def test_add_and_remove(autojump_clock):
    server = FakeServer(ready_after=1)
    async with open_host() as host, host.watch() as changes:
        assert (await host.add_server("s", server)).status == "connected"
        assert await echo(host) == "hi"
        with pytest.raises(ConfigError, match="already"):
            await host.add_server("s", server)
        assert (await host.add_server("bad", {"comand": "x"})).status == "failed"
        await host.remove_server("s")
        assert (server.connections, list(host.servers), list(host.tools)) == (0, ["bad"], [])
        assert drain(changes) == ["pending", "connected", "failed", "disabled"]
        assert (await host.reconnect("bad")).status == "failed"
        with pytest.raises(UnknownNameError, match="did you mean 'bad'"):
            await host.reconnect("bat")
        with pytest.raises(UnknownNameError):
            await echo(host)


async def test_disable_fails_calls_in_flight_and_enable_starts_afresh(autojump_clock):
    server = FakeServer()

    async def doomed():
        with pytest.raises(CallError, match="may have run: it was disabled"):
            await host.call_tool("mcp__s__sleep", {"seconds": 100})

    async with hosting(server) as host, host.watch() as changes, trio.open_nursery() as nursery:
        nursery.start_soon(doomed)
        await trio.sleep(1)
        assert (await host.set_enabled("s", False)).status == "disabled"
        assert (server.connections, host.search_tools("echo")) == (0, [])
        with pytest.raises(CallError, match="disabled"):
            await echo(host)
        await host.set_enabled("s", True)
        await host.set_enabled("s", True)
        await host.reconnect("s")
        assert drain(changes) == ["disabled", "pending", "connected", "pending", "connected"]
        assert (server.starts, server.connections) == ([0, 1, 1], 1)


async def test_a_watcher_that_never_reads_holds_up_nothing_and_keeps_the_newest(autojump_clock):
    async with hosting(FakeServer()) as host, host.watch() as changes:
        for _ in range(4096):
            host._fleet.servers["s"].disable("a test")
            host._fleet.servers["s"].restart()
        await host.wait_ready("s")
        seen = drain(changes)
    assert (len(seen), seen[-1]) == (4096, "connected")


async def test_a_closed_host_ends_its_watchers_and_refuses_work(autojump_clock):
    async def watch(task_status):
        async with host.watch() as changes:
            task_status.started()
            assert [change async for change in changes] == []

    async with trio.open_nursery() as nursery, hosting(FakeServer()) as host:
        await nursery.start(watch)
    with pytest.raises(CallError, match="is closed"):
        await echo(host)
    with pytest.raises(HostError, match="has closed"):
        await host.add_server("t", FakeServer())


async def test_a_host_cancelled_from_outside_gives_other_callers_an_error_not_its_cancellation(
    autojump_clock,
):
    server = FakeServer()

    async def own(task_status):
        with trio.move_on_after(1):
            async with hosting(server) as host:
                task_status.started(host)
                await trio.sleep_forever()

    async with trio.open_nursery() as nursery:
        host = await nursery.start(own)
        with pytest.raises(CallError, match="host was stopped"):
            await host.call_tool("mcp__s__sleep", {"seconds": 100})
    assert (trio.current_time(), server.connections) == (1, 0)


@pytest.mark.parametrize("error", [KeyError("k"), ExceptionGroup("mine", [KeyError("k")])])
async def test_the_callers_error_comes_out_as_it_was_raised(autojump_clock, error):
    with pytest.raises(type(error)) as caught:
        async with hosting(FakeServer()):
            raise error
    assert repr(caught.value) == repr(error)


async def test_every_public_wait_is_a_checkpoint(autojump_clock):
    async with hosting(FakeServer()) as host:
        for wait in (host.wait_ready("s"), host.set_enabled("s", True), echo(host)):
            with trio.testing.assert_checkpoints():
                await wait
        with trio.testing.assert_checkpoints():
            assert await host.list_prompts("s") == []


async def test_a_failed_refresh_is_tried_again(autojump_clock, monkeypatch):
    server = FakeServer([constant("old")])
    answer, failures = server._answer, [1]

    async def flaky(method, *rest):
        if failures and method == "tools/list":
            failures.pop()
            await trio.sleep_forever()
        return await answer(method, *rest)

    async with hosting(server) as host:
        monkeypatch.setattr(server, "_answer", flaky)
        server.set_tools([constant("new")])
        await trio.sleep(31)
        assert list(host.tools) == ["mcp__s__new"]


async def test_a_list_that_never_stops_changing_holds_up_no_call(autojump_clock, monkeypatch):
    server = FakeServer([constant("echo")])
    answer = server._answer

    async def restless(method, *rest):
        server.set_tools([constant("echo")])
        return await answer(method, *rest)

    monkeypatch.setattr(server, "_answer", restless)
    async with hosting(server) as host:
        with pytest.raises(UnknownNameError, match="did you mean 'mcp__s__echo'"):
            await host.call_tool("mcp__s__ecoh")
        assert trio.current_time() <= 1


async def test_a_server_removed_at_any_step_leaves_no_tools(autojump_clock):
    async with open_host() as host:
        for steps in range(2, 80):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(host.add_server, "s", FakeServer())
                while "s" not in host.servers:
                    await trio.lowlevel.checkpoint()
                for _ in range(steps):
                    await trio.lowlevel.checkpoint()
                await host.remove_server("s")
            await trio.testing.wait_all_tasks_blocked()
            assert (list(host.tools), host.search_tools("echo")) == ([], [])


async def test_a_failure_is_logged_once(autojump_clock, caplog):
    servers = {"s": FakeServer(type="http", down=True), "bad": {}}
    async with open_host(HostOptions(mcp_servers={"mcpServers": servers})):
        await trio.sleep(100)
    assert sorted(record.args[:2] for record in caplog.records) == [
        ("bad", "failed"),
        ("s", "failed"),
    ]


async def test_a_secret_in_a_description_is_not_in_the_status(autojump_clock):
    leaky = attrs.evolve(constant("t"), description="Uses hunter22.")
    async with hosting(FakeServer([leaky]), env={"DB_PASSWORD": "hunter22"}) as host:
        assert host.servers["s"].to_dict()["tools"][0]["description"] == "Uses ***."
