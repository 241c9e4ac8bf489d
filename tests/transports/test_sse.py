"""The legacy SSE transport."""

import pytest
import trio

from tests.support.remote_host import (
    call,
    failed_call,
    failure_of,
    hang_up,
    hosting,
    on,
    statuses_until,
)
from tests.support.remote_server import EVENTS, Outbox, RemoteServer, reply


@pytest.fixture
async def server(nursery):
    return await RemoteServer().start(nursery)


@pytest.mark.parametrize(
    "announcement",
    [
        "event: endpoint\ndata: messages?{session}\n\n",
        "event: endpoint\ndata: http://127.0.0.1:{port}/messages?{session}\n\n",
        "event:endpoint\r\ndata:/messages?{session} \r\n\r\n",
        'event: endpoint\ndata: "/messages?{session}"\n\n',
        ": hello\n\nevent: ping\ndata: 1\n\nevent: endpoint\ndata: /messages?{session}\n\n",
        "event: endpoint\ndata: /messages?{session}\n\n" * 2,
    ],
)
async def test_ways_to_name_the_endpoint(server, announcement):
    server.endpoint_event = lambda session: announcement.format(session=session, port=server.port)
    async with hosting(server.entry("sse")) as host:
        assert await call(host) == "hi"


async def test_an_endpoint_at_another_origin_is_looked_for_at_ours(server, nursery):
    inner = await RemoteServer().start(nursery)
    origin = f"http://127.0.0.1:{inner.port}"
    server.endpoint_event = lambda session: (
        f"event: endpoint\ndata: {origin}/messages?{session}\n\n"
    )
    async with hosting(server.entry("sse")) as host:
        assert await call(host) == "hi"
    server.script = on("POST", lambda request: request.respond(404))
    assert f"another origin, {origin}" in await failure_of(server.entry("sse"))
    assert inner.connections == 0


async def test_a_prefix_that_the_server_knows_nothing_of(server):
    async def gateway(request):
        inside = request.path.startswith("/team/")
        request.path = request.path.removeprefix("/team").removeprefix("/v1") if inside else "/none"
        if request.target.startswith("/team/v1/messages"):
            request.path = "/none"

    server.script = gateway
    async with hosting({"type": "sse", "url": server.url("team/v1/sse")}) as host:
        assert await call(host) == "hi"
    assert server.requests[-1].target.startswith("/team/messages?")


async def test_a_stream_with_the_wrong_content_type(server):
    async def mislabel(request):
        start = request.start
        request.start = lambda: start(200, {"content-type": "text/plain"})

    server.script = on("GET", mislabel)
    async with hosting(server.entry("sse")) as host:
        assert await call(host) == "hi"


async def test_replies_in_the_bodies_of_posts(server):
    async def answer_here(request):
        await server.handle(request.message, outbox := Outbox(), None)
        await request.respond(200, outbox.messages[0] if outbox.messages else "")

    server.script = on("POST", answer_here)
    async with hosting(server.entry("sse")) as host:
        assert await call(host) == "hi"


async def test_an_acknowledgement_is_not_taken_for_the_reply(server):
    async def acknowledge(request):
        await request.respond(200, reply({"id": request.message.get("id")}, {"ack": "received"}))
        await trio.testing.wait_all_tasks_blocked()
        server.sessions[request.query].send_nowait(request.message)

    server.script = on("POST", acknowledge)
    async with hosting(server.entry("sse")) as host:
        assert await call(host) == "hi"


async def test_posts_that_are_never_answered_hold_up_nothing_and_are_let_go(server, mock_clock):
    async def never_answer(request):
        server.sessions[request.query].send_nowait(request.message)
        if request.rpc == "notifications/initialized":
            mock_clock.jump(2)  # Requests wait this long for its answer.
        await trio.sleep_forever()

    mock_clock.rate = 1
    server.script = on("POST", never_answer)
    async with hosting(server.entry("sse")) as host:
        assert [await call(host) for _ in range(5)] == ["hi"] * 5
        mock_clock.jump(1)
        await server.until(lambda: server.open_connections == 2)  # And the notification's.


async def test_no_request_overtakes_the_handshake(server):
    async def dawdle(request):
        await trio.testing.wait_all_tasks_blocked(0.05)
        assert server.requests[-1] is request

    server.script = on("notifications/initialized", dawdle)
    async with hosting(server.entry("sse")):
        assert [r.rpc for r in server.requests][-2:] == ["notifications/initialized", "tools/list"]


async def test_connections_are_used_again(server):
    async with hosting(server.entry("sse")) as host:
        for _ in range(50):
            await call(host)
    assert server.connections <= 5


async def test_a_lost_session_means_a_new_stream_and_one_run(server):
    async with hosting(server.entry("sse")) as host:
        server.sessions.clear()
        assert await call(host) == "hi"
    assert (server.calls, len(server.seen("GET"))) == (["hi"], 2)


@pytest.mark.parametrize("action", [lambda request: request.respond(500), hang_up])
async def test_a_failed_post_costs_its_call(server, action):
    server.script = on("tools/call", action, times=1)
    async with hosting(server.entry("sse")) as host:
        assert (await failed_call(host)).may_have_run
        assert await call(host) == "hi"
    assert len(server.seen("GET")) == 1


@pytest.mark.parametrize("how", ["end", "drop"])
async def test_the_end_of_the_stream_is_a_drop(server, how):
    async with hosting(server.entry("sse")) as host, host.watch() as changes:
        getattr(next(iter(server.listeners)), how)()
        assert await statuses_until(changes) == ["pending", "connected"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("", "closed its event stream"),
        ("event: endpoint\ndata: http://127.0.0.1:port\n\n", "invalid URL"),
        ('{"status": "ok"}', "did not open an event stream"),
    ],
)
async def test_a_stream_that_names_no_endpoint(server, body, cause):
    server.script = on("GET", lambda request: request.respond(200, body, EVENTS))
    assert cause in await failure_of(server.entry("sse"))
