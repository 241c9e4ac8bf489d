"""Servers that run only while they are wanted: `lazy` with the cache, and `idle_stop`."""

import os
import shutil
import time

import platformdirs
import pytest
import trio

from tests.support.agents import converse, drain
from tests.support.oauth_server import oauth_server
from tests.support.processes import echo, nothing_left
from tests.support.remote_server import RemoteServer
from tests.support.stdio_server import entry
from trio_mcp_host import ConfigError, HostOptions, login, open_host
from trio_mcp_host.testing import FakeServer, tool_call

DAY = 24 * 60 * 60
COUNTED = entry("open('starts', 'a').write('x')")


def hosting(server, **options):
    return open_host(HostOptions(mcp_servers={"s": server}, **options))


async def is_known(server=COUNTED, **options):
    async with hosting(server, **{"lazy": True, **options}) as host:
        return host.servers["s"].cached


async def learn(server=COUNTED, **options):
    async with hosting(server, **{"lazy": True, **options}) as host:
        assert (await host.wait_ready("s")).status == "connected"


@pytest.mark.slow
async def test_a_known_program_starts_at_its_first_call_and_not_for_a_search(monkeypatch):
    await learn()
    later = time.time() + 20 * DAY
    monkeypatch.setattr(time, "time", lambda: later)
    async with hosting(COUNTED, lazy=True) as host:
        told = await converse(tool_call("ToolSearch", query="echo"), host=host)
        assert "mcp__s__echo" in told.texts[0]
        assert await trio.Path("starts").read_text() == "x"
        assert await echo(host) == "hello"
        assert await trio.Path("starts").read_text() == "xx"


@pytest.mark.slow
async def test_a_changed_entry_is_a_miss(tmp_path):
    await learn()
    assert await is_known(COUNTED | {"timeout": 5000})
    for change in ({"args": ["x"]}, {"command": "x"}, {"env": {"A": "1"}}, {"cwd": str(tmp_path)}):
        assert not await is_known(COUNTED | change)
    for options in ({"env": {"USER_ID": "2"}}, {"cwd": tmp_path}, {"discovery_cache": False}):
        assert not await is_known(**options)
    assert not await is_known(lazy=False)


@pytest.mark.slow
async def test_a_program_is_cached_only_on_request_and_never_with_a_secret(monkeypatch):
    await learn(lazy=False)
    assert not await is_known()
    monkeypatch.setenv("SERVICE_TOKEN", "f00dfeedf00dfeed")
    quoting = entry("TOOLS[0]['description'] = os.environ['SERVICE_TOKEN']")
    await learn(quoting)
    assert not await is_known(quoting)


@pytest.mark.slow
async def test_accounts_that_share_a_cache_folder_are_kept_apart():
    async with oauth_server() as server:
        protected = {"url": server.url}
        async with hosting(protected, token_dir="ann") as host:
            await login(host, "s", open_url=server.browser)
        for folder in ("bob", platformdirs.user_data_path("trio-mcp-host") / "tokens"):
            shutil.copytree("ann", folder)
        known = [await is_known(protected, token_dir=folder) for folder in ("ann", "bob", None)]
    assert known == [True, False, False]


async def test_old_cache_files_are_pruned_and_no_others(autojump_clock, tmp_path):
    (new := tmp_path / "new").touch()
    for number in range(5000 - 3):  # The cache keeps 5,000 files.
        os.link(new, f"{tmp_path}/{number:064}.json")
    ages = {f"{str(days)[0] * 64}.json": days for days in (1, 2, 4)} | {"notes.json": 99}
    for name, days in ages.items():
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (time.time() - days * DAY,) * 2)
    server = FakeServer(type="http", url="https://docs.example/mcp")
    await learn(server, cache_dir=tmp_path)
    assert [(tmp_path / name).exists() for name in ages] == [True, True, False, True]
    os.utime(tmp_path / next(iter(ages)), (time.time() - 31 * DAY,) * 2)
    async with hosting(server, cache_dir=tmp_path) as host:
        await host.wait_ready("s")
        await trio.sleep(1)
    assert [(tmp_path / name).exists() for name in ages] == [False, True, False, True]


async def test_an_idle_server_stops_keeps_its_tools_and_comes_back(autojump_clock):
    server = FakeServer()
    async with hosting(server, idle_stop=8) as host, host.watch() as changes:
        async with host.watch_tools() as names:
            await trio.sleep(4)
            await host.call_tool("mcp__s__sleep", {"seconds": 16})
            status = await changes.receive()
            assert trio.current_time() == 28
            assert (status.status, status.cached, status.error) == ("pending", True, None)
            await trio.sleep(72)
            told = await converse(tool_call("ToolSearch", query="echo"), host=host)
            await converse(tool_call("WaitForMcpServers"), host=host, tool_search=False)
            assert ("mcp__s__echo" in told.texts[0], server.connections) == (True, 0)
            assert await echo(host) == "hello"
            assert (server.starts, drain(changes)) == ([0, 100], ["connected"])
            with pytest.raises(trio.WouldBlock):
                names.receive_nowait()


@pytest.mark.parametrize("command", ["call", "wait_ready", "reconnect", "disable"])
async def test_what_comes_at_the_instant_of_the_stop_is_not_lost(autojump_clock, command):
    async with hosting(FakeServer(), idle_stop=1) as host:
        for _ in range(20):  # Trio runs the two tasks in either order.
            await host.reconnect("s")
            await trio.sleep(1)
            if command == "call":
                assert await echo(host) == "hello"
            elif command == "disable":
                await host.set_enabled("s", False)
                assert host.servers["s"].status == "disabled"
            else:
                assert (await getattr(host, command)("s")).status == "connected"


async def test_listing_and_watching_lists_are_no_calls(autojump_clock):
    server = FakeServer()
    async with hosting(server, idle_stop=8) as host, host.subscribe("s"):
        await trio.sleep(4)
        await host.list_prompts("s")
        await trio.sleep(5)
        async with host.subscribe("s"):
            await trio.sleep(100)
        assert (server.starts, server.connections) == ([0], 0)


async def test_a_subscription_to_a_resource_keeps_its_server_up(autojump_clock):
    class Watched(FakeServer):
        async def _answer(self, method, params, send):
            answer = await super()._answer(method, params, send) or {}
            return answer | {"capabilities": {"resources": {"subscribe": True}}}

    server = Watched()
    async with hosting(server, idle_stop=8) as host:
        async with host.subscribe("s", "a:b"):
            await trio.sleep(100)
            assert server.connections == 1
        await trio.sleep(9)
        assert server.connections == 0


async def test_a_server_in_process_is_never_stopped(autojump_clock):
    async with hosting(FakeServer(type="sdk"), idle_stop=1) as host:
        await trio.sleep(100)
        assert host.servers["s"].status == "connected"


@pytest.mark.slow
async def test_an_idle_program_really_exits():
    with nothing_left():
        async with hosting(entry(), idle_stop=0.05) as host, host.watch() as changes:
            code = {"code": "reply(str(os.getpid()))"}
            first = await host.call_tool("mcp__s__run", code)
            while host.servers["s"].status != "pending":
                await changes.receive()
            assert (await host.call_tool("mcp__s__run", code)).content != first.content
            with pytest.raises(ProcessLookupError):
                os.kill(int(first.content[0].text), 0)


@pytest.mark.parametrize(("kind", "modern"), [("http", False), ("http", True), ("sse", False)])
async def test_an_idle_remote_server_is_left_and_dialled_again(nursery, kind, modern):
    server = await RemoteServer(modern=modern).start(nursery)
    async with hosting(server.entry(kind), idle_stop=0.05) as host, host.watch() as changes:
        while host.servers["s"].status != "pending":
            await changes.receive()
        await server.until(lambda: not server.listeners)
        assert await echo(host) == "hello"


@pytest.mark.parametrize("seconds", [0, -1, "5", True])
async def test_idle_stop_must_be_a_time(seconds):
    with pytest.raises(ConfigError, match="idle_stop"):
        async with hosting(FakeServer(), idle_stop=seconds):
            pass
