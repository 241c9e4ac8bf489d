"""The WebSocket transport."""

import json

import pytest
import trio
from wsproto.events import BytesMessage, CloseConnection, Ping, TextMessage

from tests.support.remote_host import call, failed_call, failure_of, hosting, on, statuses_until
from tests.support.remote_server import RemoteServer
from trio_mcp_host import HostOptions, open_host


@pytest.fixture
async def server(nursery):
    return await RemoteServer().start(nursery)


async def test_one_connection_from_the_upgrade_to_a_proper_close(server):
    async with hosting({"url": server.url("ws") + "?tenant=1"}) as host:
        assert await call(host) == "hi"
    [upgrade] = server.requests
    assert upgrade.target == "/ws?tenant=1"
    assert upgrade.headers["host"] == f"127.0.0.1:{server.port}"
    assert upgrade.headers["sec-websocket-protocol"] == "mcp"
    assert "closed 1000" in server.notes


async def test_2026_over_a_websocket(nursery):
    server = await RemoteServer(modern=True).start(nursery)
    async with hosting(server.entry("ws")) as host:
        assert await call(host) == "hi"


@pytest.mark.parametrize(
    "frames",
    [
        lambda text: [BytesMessage(text.encode())],
        lambda text: [TextMessage(text + "\n")],
        lambda text: [TextMessage("welcome"), TextMessage(""), TextMessage(text)],
        lambda text: [TextMessage(text[:9], message_finished=False), Ping(), TextMessage(text[9:])],
    ],
)
async def test_ways_to_frame_a_message(server, frames):
    server.frames = lambda message: frames(json.dumps(message))
    async with hosting(server.entry("ws")) as host:
        assert await call(host) == "hi"


@pytest.mark.parametrize("named", [b"", b"Sec-WebSocket-Protocol: json\r\n"])
async def test_the_subprotocol_need_not_be_confirmed(server, named):
    async def rename(request):
        raw = request.raw
        request.raw = lambda data: raw(data.replace(b"Sec-WebSocket-Protocol: mcp\r\n", named))

    server.script = rename
    async with hosting(server.entry("ws")) as host:
        assert await call(host) == "hi"


async def test_pings_are_answered(server):
    async with hosting(server.entry("ws")):
        next(iter(server.listeners)).send(Ping(b"there?"))
        await server.noted("pong")


async def test_a_quiet_connection_has_a_heartbeat(server, mock_clock):
    async with hosting(server.entry("ws")):
        await trio.testing.wait_all_tasks_blocked()
        mock_clock.jump(25)
        mock_clock.rate = 1
        await server.noted("pong")


@pytest.mark.parametrize("how", ["alive", "vanished", "busy"])
async def test_a_peer_that_vanishes_is_noticed_within_two_minutes(server, mock_clock, how):
    options = HostOptions(mcp_servers={"s": server.entry("ws")})
    async with open_host(options) as host, host.watch() as changes, trio.open_nursery() as callers:
        if how == "busy":
            callers.start_soon(call, host, "hang", "long")
            await server.noted("started long")
        [outbox] = server.listeners
        if how != "alive":
            outbox.send = lambda message: None
        for _ in range(4):
            assert changes.statistics().current_buffer_used == 0
            mock_clock.jump(25)
            await trio.testing.wait_all_tasks_blocked(0.05)
        if how == "vanished":
            assert "stopped answering pings" in (await changes.receive()).error
            assert trio.current_time() <= 120
        else:
            assert changes.statistics().current_buffer_used == 0
        vars(outbox).pop("send", None)
        server.note("release long")
        mock_clock.rate = 1


@pytest.mark.parametrize("code", [1000, 1009, 4001])
async def test_a_close_is_a_drop_that_gives_its_reason(server, code):
    async with hosting(server.entry("ws")) as host, host.watch() as changes:
        next(iter(server.listeners)).send(CloseConnection(code, "going down"))
        assert f"code {code}: going down" in (await changes.receive()).error
        assert await statuses_until(changes) == ["connected"]


@pytest.mark.parametrize("garbage", [b"\xff" * 20, b"\x81\x02\xff\xfe", b"HTTP/1.1 200 OK\r\n\r\n"])
async def test_a_broken_frame_fails_the_call_and_the_next_works(server, garbage):
    async def spoil():
        await server.noted("started slow")
        await server.requests[0].raw(garbage)

    async with hosting(server.entry("ws")) as host, trio.open_nursery() as nursery:
        nursery.start_soon(spoil)
        assert (await failed_call(host, "hang", "slow")).may_have_run
        assert await call(host) == "hi"


async def test_far_over_the_limit_costs_the_connection_and_names_the_limit(server):
    async with hosting(server.entry("ws"), max_message_size=100_000) as host:
        assert "100000 bytes" in str(await failed_call(host, "big", size=5_000_000))
        assert await call(host) == "hi"


async def test_the_limit_counts_bytes(server):
    server.frames = lambda message: [TextMessage(json.dumps(message, ensure_ascii=False))]
    async with hosting(server.entry("ws"), max_message_size=100_000) as host:
        assert "100000 bytes" in str(await failed_call(host, text="読" * 50_000))


@pytest.mark.parametrize("proof", [b"", b"Sec-WebSocket-Accept: wrong\r\n"])
async def test_a_handshake_without_its_proof(server, proof):
    async def accept(request):
        await request.raw(b"HTTP/1.1 101 \r\nUpgrade: websocket\r\n" + proof + b"\r\n")
        await trio.sleep_forever()

    server.script = on("GET", accept)
    assert "WebSocket" in await failure_of(server.entry("ws"))
