"""The tool cache with real servers, and a real disk."""

import json
import threading
from pathlib import Path

import pytest
import trio

from tests.support.agents import converse
from tests.support.remote_server import RemoteServer, reply
from trio_mcp_host import HostOptions, open_host


async def test_twenty_cached_servers_are_sent_no_request(nursery):
    servers = [await RemoteServer(modern=n % 2).start(nursery) for n in range(20)]
    entries = {f"s{n}": server.entry() for n, server in enumerate(servers)}
    first = await converse(mcp_servers=entries)
    connections = [server.connections for server in servers]
    second = await converse(mcp_servers=entries)
    assert second.init["tools"] == first.init["tools"]
    assert len(second.init["tools"]) == 2 + 20 * len(servers[0].tools)
    assert [server.connections for server in servers] == connections


async def test_the_key_has_the_credentials_and_the_file_does_not(nursery, tmp_path):
    server = await RemoteServer().start(nursery)

    async def is_cached(token):
        entry = server.entry(headers={"Authorization": f"Bearer {token}"})
        async with open_host(HostOptions(mcp_servers={"s": entry}, cache_dir=tmp_path)) as host:
            return host.servers["s"].cached

    tokens = ["token-one", "token-two", "token-one"]
    assert [await is_cached(token) for token in tokens] == [False, False, True]
    assert not any("token-" in path.read_text() for path in tmp_path.iterdir())


async def test_the_servers_ttl_is_kept(nursery, tmp_path):
    server = await RemoteServer(modern=True).start(nursery)

    async def with_ttl(request):
        if request.rpc == "tools/list":
            await request.respond(200, reply(request.message, {"tools": [], "ttlMs": 1500}))

    server.script = with_ttl
    async with open_host(HostOptions(mcp_servers={"s": server.entry()}, cache_dir=tmp_path)):
        pass
    assert [json.loads(path.read_text())["ttl"] for path in tmp_path.iterdir()] == [1.5]


@pytest.fixture
def stopped_clock():
    """No deadline ends a wait. Under a `MockClock`, the host would not use a thread."""

    class Stopped(trio.abc.Clock):
        def start_clock(self):
            pass

        def current_time(self):
            return 0

        def deadline_to_sleep_time(self, deadline):
            return 1 if deadline > 0 else 0

    return Stopped()


async def test_a_disk_that_hangs_holds_up_neither_start_up_nor_a_cancellation(
    nursery, monkeypatch, stopped_clock, tmp_path
):
    hangs, released, is_back = trio.Event(), threading.Event(), threading.Event()
    token, mkdir = trio.lowlevel.current_trio_token(), Path.mkdir

    def slow_mkdir(path, *arguments, **options):
        if path == tmp_path:
            token.run_sync_soon(hangs.set)
            released.wait(50)
            is_back.set()
        mkdir(path, *arguments, **options)

    monkeypatch.setattr(Path, "mkdir", slow_mkdir)
    server = await RemoteServer().start(nursery)
    options = HostOptions(mcp_servers={"s": server.entry()}, cache_dir=tmp_path)
    with trio.CancelScope() as scope:
        async with open_host(options) as host:
            assert host.servers["s"].status == "connected"
            await hangs.wait()
            scope.cancel()
    assert not is_back.is_set()
    released.set()
