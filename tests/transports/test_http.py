"""Streamable HTTP: sessions, the standing stream, resumption, and servers that bend the rules."""

import gzip
import json
import tracemalloc
import weakref
import zlib

import httpx2
import mcp_types
import pytest
import trio

from tests.support.remote_host import (
    call,
    collect_garbage,
    failed_call,
    failure_of,
    hang_up,
    hosting,
    on,
    statuses_until,
    stay_silent,
)
from tests.support.remote_server import (
    EVENTS,
    JSON,
    NEW,
    OLD,
    Outbox,
    RemoteServer,
    error,
    event,
    reply,
    text_result,
)
from trio_mcp_host import CallError, HostOptions, open_host
from trio_mcp_host._jsonrpc.failures import ConnectionLost
from trio_mcp_host._net.pacing import Pacer, retry_after
from trio_mcp_host._transports.http import posts
from trio_mcp_host.testing import FakeServer


@pytest.fixture
async def server(nursery):
    return await RemoteServer().start(nursery)


@pytest.fixture(params=[OLD, NEW])
async def either_era(request, nursery):
    return await RemoteServer(modern=request.param == NEW).start(nursery)


@pytest.fixture
def no_backoff(monkeypatch):
    async def wait(self, asked=None):
        await trio.lowlevel.checkpoint()

    monkeypatch.setattr(Pacer, "has_lasted", False)
    monkeypatch.setattr(Pacer, "wait", wait)


def answer_to(request):
    return reply(request.message, text_result("hi"))


def respond(*args):
    return lambda request: request.respond(*args)


async def standing_stream(server):
    await server.until(lambda: server.listeners)
    await trio.testing.wait_all_tasks_blocked()
    return next(iter(server.listeners))


# Sessions


async def test_the_session_and_version_go_with_every_request_and_it_ends_at_exit(server):
    async with hosting(server.entry()) as host:
        await standing_stream(server)
        await call(host)
        [session] = server.sessions
    probe, initialize, *rest = server.requests
    assert "mcp-session-id" not in probe.headers | initialize.headers
    assert rest[0].rpc == "notifications/initialized"
    assert rest[-1].method == "DELETE"
    assert {(r.headers["mcp-session-id"], r.headers["mcp-protocol-version"]) for r in rest} == {
        (session, OLD)
    }


async def test_a_cancelled_host_ends_its_session_too(server, mock_clock):
    mock_clock.rate = 0.05  # Its haste must not be a race against this machine.
    with trio.CancelScope() as scope:
        async with hosting(server.entry()):
            scope.cancel()
            await trio.sleep_forever()
    with trio.fail_after(10):
        await server.until(lambda: server.seen("DELETE"))


@pytest.mark.parametrize("action", [respond(405), hang_up, stay_silent])
async def test_a_delete_that_fails_does_not_hold_up_the_exit(server, action):
    server.script = on("DELETE", action)
    async with hosting(server.entry(), close_grace=0.1, term_grace=0.1):
        pass
    assert len(server.seen("DELETE")) == 1


async def test_2026_has_only_posts_and_no_session(nursery):
    server = await RemoteServer(modern=True).start(nursery)
    async with hosting(server.entry()) as host:
        await call(host)
    assert {(r.method, r.headers["mcp-protocol-version"]) for r in server.requests} == {
        ("POST", NEW)
    }
    assert server.seen("tools/call")[0].headers["mcp-name"] == "echo"


@pytest.mark.parametrize("callers", [1, 20])
async def test_an_expired_session_is_renewed_once_and_each_call_runs_once(server, callers):
    async with hosting(server.entry()) as host, host.watch() as changes:
        await standing_stream(server)
        server.sessions.clear()
        async with trio.open_nursery() as nursery:
            for number in range(callers):
                nursery.start_soon(call, host, "echo", f"{number:02}")
        await server.until(lambda: len(server.seen("GET")) == len(server.seen("tools/list")) == 2)
        assert changes.statistics().current_buffer_used == 0
    assert sorted(server.calls) == [f"{number:02}" for number in range(callers)]
    assert len(server.seen("initialize")) == 2


@pytest.mark.parametrize(
    "body",
    [
        error({}, -32000, "Bad Request: No valid session ID provided"),
        error({}, -32000, "Bad Request: Server not initialized"),
        "Invalid session ID",
    ],
)
async def test_a_400_that_says_the_session_is_gone_renews_it(server, body):
    server.script = on("tools/call", respond(400, body), times=1)
    async with hosting(server.entry()) as host:
        await call(host)
    assert (server.calls, len(server.seen("initialize"))) == (["hi"], 2)


@pytest.mark.parametrize(("status", "code"), [(404, -32601), (404, -32002), (400, -32602)])
async def test_an_error_about_the_request_is_not_an_expired_session(server, status, code):
    server.script = on("tools/call", respond(status, error({}, code, "no such session_id")))
    async with hosting(server.entry()) as host:
        assert (await failed_call(host)).code == code
    assert len(server.seen("tools/call")) == 1


async def test_a_server_that_loses_every_session_is_not_asked_for_ever(server):
    server.script = on("tools/call", respond(404))
    async with hosting(server.entry()) as host:
        failure = await failed_call(host)
    assert "lost our session" in str(failure)
    assert not failure.may_have_run
    assert len(server.seen("tools/call")) <= 4


async def test_a_renewal_that_is_refused_needs_auth(server):
    async with hosting(server.entry()) as host:
        await standing_stream(server)
        server.sessions.clear()
        server.script = on("initialize", respond(401))
        assert not (await failed_call(host)).may_have_run
        assert (await host.wait_ready("s")).status == "needs-auth"


async def test_a_server_without_sessions_gets_no_delete(server):
    async def forget_the_header(request):
        request.headers["mcp-session-id"] = next(iter(server.sessions), None)
        if request.rpc == "initialize":
            server.sessions["only"] = None
            result = {"protocolVersion": OLD, "capabilities": {"tools": {}}}
            result["serverInfo"] = {"name": "stateless", "version": "1"}
            await request.respond(200, reply(request.message, result))

    server.script = forget_the_header
    async with hosting(server.entry()) as host:
        assert await call(host) == "hi"
    assert not server.seen("DELETE")


# The standing stream


@pytest.mark.parametrize("how", ["end", "drop"])
async def test_the_standing_stream_is_reopened_and_the_list_read_again(either_era, how):
    server = either_era
    async with hosting(server.entry()) as host, host.watch() as changes:
        first = await standing_stream(server)
        server.tools.append("unannounced")
        getattr(first, how)()
        await server.until(lambda: len(server.seen("tools/list")) == 2)
        assert await call(host, "unannounced") == "hi"
        assert changes.statistics().current_buffer_used == 0


async def test_an_idle_drop_is_noticed(either_era, nursery):
    async with hosting(either_era.entry()) as host, host.watch() as changes:
        await standing_stream(either_era)
        await either_era.kill()
        assert "connection" in (await changes.receive()).error
        await either_era.start(nursery)
        assert await statuses_until(changes) == ["connected"]


async def test_without_a_standing_stream_the_next_call_finds_out(nursery):
    server = await RemoteServer(standing=False).start(nursery)
    async with hosting(server.entry()) as host:
        await server.until(lambda: server.seen("GET"))
        await call(host, text="before")
        await server.kill()
        await server.start(nursery)
        await call(host, text="after")
    assert server.calls == ["before", "after"]


@pytest.mark.parametrize(
    "action",
    [
        *(respond(status) for status in (204, 400, 401, 404, 405, 406, 500)),
        respond(200, "<html></html>", {"content-type": "text/html"}),
        respond(200, {"status": "ok"}),
        respond(200, "", EVENTS),
        hang_up,
        stay_silent,
    ],
)
async def test_any_refusal_of_the_first_get_leaves_it_connected(server, action):
    server.script = on("GET", action)
    async with hosting(server.entry()) as host, host.watch() as changes:
        await server.until(lambda: server.seen("GET"))
        for _ in range(3):
            await call(host)
        assert changes.statistics().current_buffer_used == 0


async def test_a_first_get_that_fails_in_passing_is_tried_again(server):
    server.script = on("GET", respond(503), times=1)
    async with hosting(server.entry()):
        await standing_stream(server)
    assert len(server.seen("GET")) == 2


@pytest.mark.parametrize(
    "refusal",
    [(409,), (429,), (503,), (400, "session already exists"), (200, "<html>")],
    ids=str,
)
async def test_trouble_reopening_costs_no_call_and_loses_no_change(server, no_backoff, refusal):
    async with hosting(server.entry()) as host, host.watch() as changes:
        stream = await standing_stream(server)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(call, host, "hang", "long")
            await server.noted("started long")
            server.script = on("GET", respond(*refusal))
            stream.drop()
            await server.until(lambda: len(server.seen("GET")) >= 3)
            server.note("release long")
        server.tools.append("unannounced")
        server.script = None
        await server.until(lambda: len(server.seen("tools/list")) == 2)
        assert await call(host, "unannounced") == "hi"
        assert changes.statistics().current_buffer_used == 0


@pytest.mark.parametrize(
    "first", [respond(429, "", {"retry-after": "120"}), respond(200, "retry: 120000\n\n", EVENTS)]
)
async def test_the_stream_is_reopened_no_sooner_than_asked(server, monkeypatch, first):
    async def wait(self, asked=None):
        waits.append(asked)
        await trio.lowlevel.checkpoint()

    waits = []
    monkeypatch.setattr(Pacer, "wait", wait)
    server.script = on("GET", first, times=1)
    async with hosting(server.entry()):
        await standing_stream(server)
    assert waits[:2] == [0, 120]


@pytest.mark.parametrize(
    ("value", "seconds"),
    [("120", 120), ("-1", 0), ("Sun, 06 Nov 1994 08:49:37 GMT", 0), ("inf", None), ("soon", None)],
)
def test_retry_after(value, seconds):
    assert retry_after({"retry-after": value}) == seconds


async def test_retry_after_is_shown_and_reconnects_obey_it(server, mock_clock):
    busy = respond(503, "", {"retry-after": "120"})
    async with hosting(server.entry(), mcp_timeout=8) as host, host.watch() as changes:
        stream = await standing_stream(server)
        server.script = on("POST", busy)
        failure = await failed_call(host)
        assert failure.failure.retry_after == 120
        assert "a wait of 120 s" in str(failure)
        server.sessions.clear()
        stream.drop()
        await changes.receive()
        while not (host.servers["s"].failure and host.servers["s"].failure.retry_after):
            await trio.testing.wait_all_tasks_blocked(0.01)
        before = len(server.requests)
        mock_clock.jump(16)
        await trio.testing.wait_all_tasks_blocked(0.05)
        assert len(server.requests) == before


async def test_the_pace_of_reopening(autojump_clock):
    pacer, times = Pacer(), []
    for _ in range(9):
        await pacer.wait(0)
        times.append(trio.current_time())
    assert times == [0, 0, 1, 3, 7, 15, 31, 61, 91]
    await trio.sleep(1)
    await pacer.wait(0.25)
    assert trio.current_time() == 92.25


async def test_a_tiny_retry_cannot_make_us_spin(autojump_clock):
    pacer = Pacer()
    for _ in range(4):
        await pacer.wait(1 / 1024)
    assert trio.current_time() == 3 + 2 / 1024


@pytest.mark.parametrize("delivered", [True, False])
async def test_a_202_is_answered_on_the_standing_stream_or_fails_with_it(server, delivered):
    async def defer(request):
        await request.respond(202)
        await trio.testing.wait_all_tasks_blocked()
        stream.send(answer_to(request)) if delivered else stream.drop()

    server.script = on("tools/call", defer)
    async with hosting(server.entry()) as host:
        stream = await standing_stream(server)
        if delivered:
            assert await call(host) == "hi"
        else:
            assert "HTTP 202" in str(await failed_call(host))


# Resumption


async def test_a_dropped_response_is_resumed_and_the_call_runs_once(nursery):
    server = await RemoteServer(resumable=True).start(nursery)
    async with hosting(server.entry()) as host, trio.open_nursery() as callers:
        callers.start_soon(call, host, "hang", "once")
        await server.noted("started once")
        for what in ("tools/call", "GET"):
            await trio.testing.wait_all_tasks_blocked()
            before = len(server.requests)
            server.seen(what)[-1].drop()
            await server.until(lambda: len(server.requests) > before)  # noqa: B023
            assert server.requests[-1].headers["last-event-id"].startswith("response-")
        server.note("release once")
    assert server.calls == ["once"]


def primed(then, extra=""):
    """A script that gives a call an event id and no reply, and leaves resuming it to `then`."""

    async def script(request):
        if request.rpc == "tools/call":
            await request.respond(200, f"id: é 1\n{extra}data:\n\n", EVENTS)
        elif "last-event-id" in request.headers:
            await then(request)

    return script


async def test_a_server_that_asks_to_be_polled_is(server, no_backoff):
    async def poll(request):
        polls.append(request.headers["last-event-id"].encode("latin-1").decode())
        ready = event(answer_to(server.seen("tools/call")[0])) if len(polls) == 6 else ""
        await request.respond(200, ready, EVENTS)

    polls = []
    server.script = primed(poll, "retry: 10\n")
    async with hosting(server.entry()) as host:
        assert await call(host) == "hi"
    assert polls == ["é 1"] * 6


@pytest.mark.parametrize(
    "action", [*map(respond, (404, 405, 401, 503)), respond(200, "", EVENTS), hang_up]
)
async def test_a_resumption_that_fails_is_an_error_and_no_second_run(server, action, no_backoff):
    server.script = primed(action)
    async with hosting(server.entry()) as host:
        assert (await failed_call(host)).may_have_run
    assert len(server.seen("tools/call")) == 1


@pytest.mark.parametrize(
    "cut", ["id: 2\n", "id: 2\ndata: {", 'id: 2\ndata: {"id":ID,"result":{\n', "id: 2"]
)
async def test_a_stream_that_ends_inside_an_event_is_resumed_from_the_last_whole_one(
    server, no_backoff, cut
):
    async def script(request):
        if request.rpc == "tools/call":
            rest = cut.replace("ID", str(request.message["id"]))
            await request.respond(200, f"id: 1\ndata:\n\n{rest}", EVENTS)
        elif last := request.headers.get("last-event-id"):
            resumed_from.append(last)
            answer = event(answer_to(server.seen("tools/call")[0]))
            await request.respond(*((503,) if len(resumed_from) < 5 else (200, answer, EVENTS)))

    resumed_from = []
    server.script = script
    async with hosting(server.entry()) as host:
        assert await call(host) == "hi"
    assert resumed_from == ["1"] * 5


async def test_2026_never_resumes(nursery):
    server = await RemoteServer(modern=True, resumable=True).start(nursery)
    server.script = primed(hang_up)
    async with hosting(server.entry()) as host:
        assert "without a reply" in str(await failed_call(host))
    assert not server.seen("GET")


async def test_a_303_is_collected_with_get(server):
    async def script(request):
        if request.rpc == "tools/call":
            await request.respond(
                303, "", {"location": f"/result?{len(server.seen('tools/call'))}"}
            )
        elif request.target == "/result?1":
            await request.respond(200, answer_to(server.seen("tools/call")[0]))

    server.script = script
    async with hosting(server.entry()) as host:
        assert await call(host) == "hi"
        assert (await failed_call(host)).may_have_run  # /result?2 is a 404.
    assert len(server.seen("tools/call")) == 2


# Connections


@pytest.mark.parametrize("events", [False, True])
async def test_connections_are_used_again(either_era, events):
    either_era.events = events
    async with hosting(either_era.entry()) as host:
        for _ in range(50):
            await call(host)
    assert either_era.connections <= 5  # A call can begin while the last response is being ended.


async def test_calls_are_not_held_up_by_a_pool_limit(server):
    async with hosting(server.entry()) as host, trio.open_nursery() as nursery:
        for _ in range(110):
            nursery.start_soon(call, host, "hang", "all")
        await server.until(lambda: len(server.calls) == 110)
        server.note("release all")


async def test_an_untyped_url_falls_back_to_sse(server):
    async with hosting({"url": server.url("sse")}) as host:
        assert await call(host) == "hi"
    assert "HTTP 405" in await failure_of({"type": "http", "url": server.url("sse")})


async def test_an_sse_server_that_takes_a_post_for_a_get(server):
    async def any_method(request):
        if request.path == "/sse":
            request.method = "GET"

    server.script = any_method
    async with hosting({"url": server.url("sse")}) as host:
        assert await call(host) == "hi"
    assert 'set its type to "sse"' in await failure_of({"type": "http", "url": server.url("sse")})


# Servers that bend the rules


@pytest.mark.parametrize(
    "action",
    [
        respond(200),
        respond(204),
        respond(200, "null", JSON),
        respond(200, {"jsonrpc": "2.0", "id": None, "result": {}}),
        respond(400, error({}, -32601, "Method not found")),
        respond(500),
        hang_up,
        stay_silent,
    ],
)
async def test_any_answer_to_a_notification_will_do(server, action, monkeypatch):
    monkeypatch.setattr(posts, "GREETING_TIMEOUT", 0.1)
    server.script = on("notifications/initialized", action)
    async with hosting(server.entry()) as host:
        assert await call(host) == "hi"
    assert not server.sessions


@pytest.mark.parametrize(
    "action",
    [respond(200), respond(202), respond(404), respond(500, "oops"), hang_up],
)
async def test_any_answer_to_the_probe_leads_to_initialize(server, action):
    server.script = on("server/discover", action)
    async with hosting(server.entry()) as host:
        assert host.servers["s"].protocol_version == OLD


BODIES = {
    "JSON as text": ("text/plain", "{}"),
    "JSON with no type": (None, "{}"),
    "JSON as an event stream": ("text/event-stream", "{}"),
    "JSON after a mark and heartbeats": ("application/json", "\ufeff  \n \n{}"),
    "JSON in a batch": ("application/json", "[{}]"),
    "events as JSON": ("application/json", "event: message\ndata: {}\n\n"),
    "events with no type": (None, ": hello\n\ndata: {}\n\n"),
    "a type in capitals": ("Text/Event-Stream; charset=UTF-8", "data: {}\n\n"),
    "CRLF": ("text/event-stream", "event:message\r\ndata:{}\r\n\r\n"),
    "CR": ("text/event-stream", "data: {}\r\r"),
    "no last blank line": ("text/event-stream", "data: {}"),
    "another event name": ("text/event-stream", "event: response\ndata: {}\n\n"),
    "keep-alives": (
        "text/event-stream",
        ': ping\n\nevent: ping\ndata:\n\ndata: ping\n\ndata: {"type":"ping"}\n\ndata: {}\n\n',
    ),
    "a last word": ("text/event-stream", "data: {}\n\ndata: [DONE]\n\n"),
    "the reply twice": ("text/event-stream", "data: {}\n\ndata: {}\n\n"),
}


@pytest.mark.parametrize("piece", [3, 10_000])
@pytest.mark.parametrize("name", BODIES)
async def test_a_body_is_read_by_what_it_holds(server, name, piece):
    async def answer(request):
        kind, template = BODIES[name]
        body = template.replace("{}", json.dumps(answer_to(request))).encode()
        await request.start(200, {"content-type": kind} if kind else {})
        for start in range(0, len(body), piece):
            await request.write(body[start : start + piece])

    server.script = on("tools/call", answer)
    async with hosting(server.entry()) as host:
        assert await call(host) == "hi"


@pytest.mark.parametrize(
    "template",
    [
        "HTTP/1.0 200 OK\r\n\r\n{body}",
        "HTTP/1.1 200 OK\nContent-Length: {size}\n\n{body}",
        "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 201 \r\nContent-Length: {size}\r\n\r\n{body}",
        "HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n{body}",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n{size:x}\r\n{body}\r\n",
        "HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\ndata: {body}\n\n",
    ],
)
async def test_careless_http_costs_nothing_once_the_reply_is_whole(nursery, template):
    async def answer(request):
        body = json.dumps(answer_to(request))
        await request.raw(template.format(body=body, size=len(body)).encode())

    server = await RemoteServer(standing=False).start(nursery)
    server.script = on("tools/call", answer)
    async with hosting(server.entry()) as host:
        assert [await call(host) for _ in range(3)] == ["hi"] * 3
    assert len(server.seen("initialize")) == 1


async def test_a_response_that_never_ends_is_let_go(server):
    async def linger(request):
        try:
            await request.start()
            await request.write(event(answer_to(request)))
            await trio.sleep_forever()
        finally:
            server.note("let go")

    server.script = on("tools/call", linger)
    async with hosting(server.entry()) as host:
        assert await call(host) == "hi"
        await server.noted("let go")


@pytest.mark.parametrize(
    ("action", "cause", "may_have_run"),
    [
        (respond(200), "HTTP 200, empty", True),
        (respond(204), "HTTP 204, empty", True),
        (respond(202), "HTTP 202", True),
        (respond(200, "OK"), "HTTP 200: OK", True),
        (respond(200, "<html>"), "an HTML page", True),
        (respond(200, '{"jsonrpc": "2.0", "result": {'), "not valid JSON", True),
        (respond(200, ": nothing\n\n", EVENTS), "without a reply", True),
        (respond(200, "x", {"content-encoding": "gzip"}), "Gzip data", True),
        (respond(200, error({}, -32000, "no id")), "no id", True),
        (respond(304), "HTTP 304", False),
        (respond(403), "HTTP 403 Forbidden", False),
        (respond(413), "HTTP 413", False),
        (respond(429, "slow down"), "HTTP 429 Too Many Requests: slow down", False),
        (respond(500, error({}, -32603, "crashed")), "crashed (HTTP 500)", True),
        (respond(502, "<html>"), "HTTP 502 Bad Gateway", True),
        (lambda r: r.raw(b"HTTP/1.1 503 \r\nContent-Length: 56\r\n\r\nbusy"), "503", True),
        (lambda r: r.raw(b"\x00\xffgarbage\r\n\r\n"), "the connection broke", True),
    ],
)
async def test_a_bad_answer_costs_its_call(nursery, action, cause, may_have_run):
    server = await RemoteServer(standing=False).start(nursery)
    server.script = on("tools/call", action, times=1)
    async with hosting(server.entry()) as host:
        failure = await failed_call(host, text="first")
        assert cause in str(failure)
        assert failure.may_have_run == may_have_run
        await call(host, text="second")
    assert server.calls == ["second"]


async def test_a_session_id_that_is_not_ascii_raises_nothing(server):
    async def script(request):
        if request.rpc == "initialize":
            await server.handle(request.message, outbox := Outbox(), None)
            await request.respond(200, outbox.messages[0], {"mcp-session-id": "\xe9\xff"})

    server.script = script
    assert "lost our session" in await failure_of(server.entry())


async def test_a_question_on_a_response_is_answered_with_a_post(server):
    async def ask(request):
        form = {"message": "Who?", "requestedSchema": {"type": "object", "properties": {}}}
        question = {"jsonrpc": "2.0", "id": "q", "method": "elicitation/create", "params": form}
        await request.start()
        await request.write(event(question))
        await server.until(lambda: server.requests[-1].message.get("id") == "q")
        action = server.requests[-1].message["result"]["action"]
        await request.write(event(reply(request.message, text_result(action))))

    async def decline(name, params):
        return mcp_types.ElicitResult(action="decline")

    server.script = on("tools/call", ask)
    async with hosting(server.entry(), on_elicitation=decline) as host:
        assert await call(host) == "decline"


async def test_a_flood_of_pings_opens_few_connections(server):
    async def hold(request):
        if "result" in request.message:
            await server.noted("release")

    server.script = hold
    async with hosting(server.entry()) as host:
        stream = await standing_stream(server)
        for number in range(200):
            stream.send({"jsonrpc": "2.0", "id": number, "method": "ping"})
        await server.until(lambda: server.connections >= posts.MAX_OPEN_NOTICES)
        assert await call(host) == "hi"
        await trio.testing.wait_all_tasks_blocked()
        assert server.connections <= posts.MAX_OPEN_NOTICES + 3
        server.note("release")


async def test_a_proxy_that_garbles_compression_is_not_asked_for_any(server):
    async def garble(request):
        if request.headers.get("accept-encoding") != "identity":
            await request.respond(200, answer_to(request), {"content-encoding": "gzip"})

    server.script = on("tools/call", garble)
    async with hosting(server.entry()) as host:
        assert await call(host) == "hi"


async def test_the_session_id_is_masked(server):
    async def quote(request):
        await request.respond(500, f"crashed in {session}")

    session = "4f6c1e0a-77d2-4b0e-9a31"
    server._new_session = lambda: server.sessions.setdefault(session, session)
    server.script = on("tools/call", quote)
    async with hosting(server.entry()) as host:
        assert str(await failed_call(host)).endswith("crashed in ***")


async def test_a_compressed_reply(server):
    async def compress(request):
        body = gzip.compress(json.dumps(answer_to(request)).encode())
        await request.respond(200, body, {"content-encoding": "gzip"})

    server.script = on("tools/call", compress)
    async with hosting(server.entry()) as host:
        assert await call(host) == "hi"


@pytest.mark.parametrize(
    ("status", "start", "cause"),
    [(200, b"{", "max_message_size"), (200, b"data: {", "max_message_size"), (500, b"", "500")],
)
async def test_a_compressed_body_cannot_blow_the_cap(server, status, start, cause):
    gigabyte = gzip.compress(start) + gzip.compress(b"x" * 2**20) * 1024
    headers = {"content-encoding": "gzip, deflate"}
    server.script = on("tools/call", respond(status, zlib.compress(gigabyte), headers), times=1)
    async with hosting(server.entry(), max_message_size=2**20) as host:
        tracemalloc.start()
        try:
            assert cause in str(await failed_call(host))
            assert await call(host) == "hi"
            assert tracemalloc.get_traced_memory()[1] < 16 * 2**20
        finally:
            tracemalloc.stop()
    await collect_garbage()


# Other ways to say that a session has gone


def answer_unknown_sessions(server, status, body):
    async def script(request):
        if request.headers.get("mcp-session-id") not in (None, *server.sessions):
            await request.respond(status, body)

    server.script = script


UNKNOWN_SESSION = [
    (404, error({}, -32603, "Internal error")),
    (404, error({}, -32603, "Session not found")),
    (401, "Unauthorized: Session not found"),
    (401, error({}, -32001, "Session not found")),
]


@pytest.mark.parametrize("callers", [1, 8])
@pytest.mark.parametrize(("status", "body"), UNKNOWN_SESSION)
async def test_a_restarted_server_gets_one_new_session(nursery, status, body, callers):
    server = await RemoteServer(standing=False).start(nursery)
    answer_unknown_sessions(server, status, body)
    async with hosting(server.entry()) as host:
        server.sessions.clear()
        async with trio.open_nursery() as calls:
            for number in range(callers):
                calls.start_soon(call, host, "echo", str(number))
        assert host.servers["s"].status == "connected"
    assert sorted(server.calls) == [str(number) for number in range(callers)]
    assert len(server.seen("initialize")) == 2


@pytest.mark.parametrize("then_restarts", [False, True])
async def test_a_tools_own_404_is_never_sent_again(nursery, then_restarts):
    async def run_and_fail(request):
        if then_restarts:
            server.sessions.clear()
        await request.respond(404, error({}, -32603, "no such order"))

    server = await RemoteServer(standing=False).start(nursery)
    server.script = on("tools/call", run_and_fail, times=1)
    async with hosting(server.entry()) as host:
        assert (await failed_call(host, text="first")).may_have_run
        await call(host, text="second")
    assert (server.calls, len(server.seen("initialize"))) == (["second"], 1 + then_restarts)


async def test_a_401_for_the_session_is_not_shown_to_the_auth_object(server):
    class Auth(httpx2.Auth):
        def auth_flow(self, request):
            if (yield request).status_code == 401:
                raise RuntimeError("the token is given up")

    answer_unknown_sessions(server, 401, "Session not found")
    async with hosting(server.entry(auth=Auth())) as host:
        server.sessions.clear()
        assert await call(host) == "hi"


async def test_a_401_about_a_login_gets_no_new_session(server):
    server.script = on("tools/call", respond(401, "Your session has expired"))
    async with hosting(server.entry()) as host:
        assert (await failed_call(host)).failure.kind == "auth"


async def test_a_401_for_a_legacy_streams_session_gets_a_new_stream(server):
    server.script = on("tools/call", respond(401, "Session not found"), times=1)
    async with hosting(server.entry("sse")) as host:
        assert await call(host) == "hi"
    assert (server.calls, len(server.seen("initialize"))) == (["hi"], 2)


@pytest.mark.parametrize("comes_back", [True, False])
async def test_a_refused_connection_spares_the_calls_that_are_running(
    either_era, monkeypatch, comes_back
):
    server = either_era

    async def wait(self, asked=None):
        await trio.lowlevel.checkpoint()
        if comes_back:
            await server.accept_again()

    async with hosting(server.entry()) as host, host.watch() as changes:
        await server.until(lambda: server.listeners)
        async with trio.open_nursery() as callers:
            for _ in range(20):
                callers.start_soon(call, host, "hang", "all")
            await server.until(lambda: len(server.calls) == 20)
            await server.stop_accepting()
            monkeypatch.setattr(Pacer, "wait", wait)
            if comes_back:
                assert await call(host) == "hi"
            else:
                error = await failed_call(host)
                assert (error.failure.kind, error.may_have_run) == ("connection-refused", False)
            server.note("release all")
        assert changes.statistics().current_buffer_used == 0


async def test_a_call_that_ends_the_connection_leaves_nothing_of_its_caller(server):
    async def fail(host):
        async def on_progress(*progress):
            pass

        with pytest.raises(CallError):
            await host.call_tool("mcp__s__echo", {"text": "hi"}, on_progress=on_progress)
        return weakref.ref(on_progress)

    async def refuse(request):
        await request.respond(401)

    server.script = on("tools/call", refuse)
    async with hosting(server.entry()) as host, host.watch() as changes:
        callback = await fail(host)
        await statuses_until(changes, "needs-auth")
        await collect_garbage()
        assert callback() is None


class Busy(FakeServer):
    async def _serve(self, incoming, send):
        if self.down:
            self.starts.append(trio.current_time())
            fault = ConnectionLost("it is busy", kind="http-error", status=503, transient=True)
            fault.retry_after = 120
            raise fault
        await super()._serve(incoming, send)


async def test_no_attempt_comes_before_retry_after(autojump_clock):
    server = Busy(type="http")
    async with open_host(HostOptions(mcp_servers={"s": server})) as host:
        server.down = True
        server.crash()
        await trio.sleep(650)
        assert server.starts == [0, 0, 120, 240, 360, 480, 600]
        assert "120 s" in host.servers["s"].error
