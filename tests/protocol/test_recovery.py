"""A server that has forgotten what we agreed, or whose first answers mislead."""

import contextlib

import pytest
import trio

from tests.support import remote_host
from tests.support.played_server import LEGACY, MODERN, Error, PlayedServer, call, hosting, text
from tests.support.remote_server import EVENTS, RemoteServer, error, reply
from trio_mcp_host import CallError, UnknownNameError


def restart(server, refusal):
    """From now until it is initialized again, the server turns every request away."""
    known = len(server.seen("initialize"))
    server.gate = lambda method: refusal if len(server.seen("initialize")) == known else None


@pytest.mark.parametrize(
    "refusal",
    [
        Error(-32002, "Server not initialized"),
        Error(-32602, "Invalid request parameters"),
        Error(0, 'method "tools/call" is invalid during session initialization'),
    ],
    ids=lambda refusal: refusal.message,
)
async def test_calls_that_find_it_uninitialized_share_one_new_handshake(autojump_clock, refusal):
    server, ran = PlayedServer(logging={}), []
    server.handlers["tools/call"] = lambda _: ran.append(1) or text("ran")
    async with hosting(server, on_log=print) as host:
        restart(server, refusal)
        async with trio.open_nursery() as nursery:
            for _ in range(5):
                nursery.start_soon(call, host)
    assert len(ran) == 5
    assert len(server.seen("initialize")) == 2
    assert server.seen("logging/setLevel") == [{"level": "info"}] * 2


async def test_a_call_that_may_have_run_is_not_sent_again_but_the_next_one_works(autojump_clock):
    async with hosting(server := PlayedServer()) as host:
        restart(server, Error(-32001, "Session expired"))
        with pytest.raises(CallError, match="Session expired") as caught:
            await call(host)
        assert caught.value.may_have_run
        assert await call(host) == "ran"
    assert len(server.seen("tools/call")) == 2


@pytest.mark.parametrize("words", ["Browser not initialized", "No such session"])
async def test_a_tools_own_words_cost_no_session_and_no_second_run(autojump_clock, words):
    server = PlayedServer()
    server.handlers["tools/call"] = lambda _: Error(-32002, words)
    async with hosting(server) as host:
        with pytest.raises(CallError, match=words):
            await call(host)
    assert len(server.seen("initialize")) == len(server.seen("tools/call")) == 1


@pytest.mark.parametrize("revision", [LEGACY, MODERN])
@pytest.mark.parametrize("code", [-32020, -32022])
async def test_a_tools_own_use_of_a_reserved_code_costs_no_second_run(
    autojump_clock, revision, code
):
    server = PlayedServer(revision)
    server.handlers["tools/call"] = lambda _: Error(code, "Card charged, but no seat is left")
    async with hosting(server) as host:
        with pytest.raises(CallError, match="no seat") as caught:
            await call(host)
    assert caught.value.may_have_run
    assert len(server.seen("tools/call")) == 1
    assert len(server.seen("initialize")) == (revision == LEGACY)


async def test_a_call_that_has_shown_progress_is_never_sent_again(autojump_clock):
    server, refusal = PlayedServer(), Error(-32002, "Server not initialized")

    def lose_the_backend(params):
        server.notify("progress", progressToken=params["_meta"]["progressToken"], progress=1)
        restart(server, refusal)
        return refusal

    server.handlers["tools/call"] = lose_the_backend
    async with hosting(server, tool_idle_timeout=9) as host:
        with pytest.raises(CallError) as caught:
            await call(host)
    assert caught.value.may_have_run
    assert len(server.seen("tools/call")) == 1


@pytest.mark.parametrize(("method", "sent"), [("resources/read", 2), ("resources/append", 1)])
async def test_only_what_is_known_to_read_is_repeated_in_doubt(autojump_clock, method, sent):
    server = PlayedServer()
    server.handlers[method] = lambda _: {}
    async with hosting(server) as host:
        restart(server, Error(-32001, "Session expired"))
        with contextlib.suppress(CallError):
            await host.request("s", method, {"uri": "a:b"})
    assert len(server.seen(method)) == sent


@pytest.mark.parametrize(("before", "after"), [(MODERN, LEGACY), (LEGACY, MODERN)])
async def test_a_server_that_changes_revision_is_negotiated_with_again(
    autojump_clock, before, after
):
    async with hosting(server := PlayedServer(before)) as host:
        server.revision = after
        unsupported = Error(-32022, "Unsupported protocol version", {"supported": [after]})
        server.handlers["tools/call"] = lambda params: (
            text("ran") if ("_meta" in params) == (after == MODERN) else unsupported
        )
        assert await call(host) == "ran"
        await trio.sleep(2)
        assert host.servers["s"].protocol_version == after


async def test_a_server_that_will_not_have_us_back_costs_its_connection(autojump_clock):
    async with hosting(server := PlayedServer()) as host:
        server.gate = lambda method: Error(-32002, "Server not initialized")
        with pytest.raises(CallError, match="not initialized") as caught:
            await call(host)
    assert not caught.value.may_have_run
    assert len(server.seen("tools/call")) == 1


async def test_an_unknown_tool_is_looked_for_again_once_the_ttl_has_passed(autojump_clock):
    server = PlayedServer(MODERN)
    server.handlers["tools/list"] = lambda _: {"tools": list(server.tools), "ttlMs": 60_000}
    async with hosting(server) as host:
        server.tools.append({"name": "new"})
        with pytest.raises(UnknownNameError):
            await call(host, "new")
        await trio.sleep(60)
        assert len(server.seen("tools/list")) == 1
        assert await call(host, "new") == "ran"


# Over HTTP


async def test_a_tool_that_has_gained_a_header_is_listed_again_and_called_once_more(nursery):
    server = await RemoteServer(modern=True).start(nursery)
    schema = {"properties": {"text": {"type": "string", "x-mcp-header": "Text"}}}

    async def changed(request):
        if request.rpc == "tools/list":
            tools = [{"name": "echo", "inputSchema": schema}]
            await request.respond(200, reply(request.message, {"tools": tools}))
        elif request.rpc == "tools/call" and request.headers.get("mcp-param-text") != "hi":
            await request.respond(400, error(request.message, -32020, "Header mismatch"))

    async with remote_host.hosting(server.entry()) as host:
        server.script = changed
        assert await remote_host.call(host) == "hi"
        refused = await remote_host.failed_call(host, text="never matches")
    assert (server.calls, refused.may_have_run) == (["hi"], False)
    assert len(server.seen("tools/call")) == 3


@pytest.mark.parametrize(
    ("status", "code", "words"),
    [
        (400, -32000, "Bad Request: Server not initialized"),
        (200, -32002, "Server not initialized"),
        (400, -32020, "Header mismatch"),
    ],
)
async def test_a_restart_in_the_middle_of_a_response_costs_no_second_run(
    nursery, status, code, words
):
    server = await RemoteServer().start(nursery)

    async def script(request):
        if len(server.seen("initialize")) > 1:
            return
        if request.rpc == "tools/call":
            await request.respond(200, "id: 1\nretry: 1\ndata:\n\n", EVENTS)
        elif request.rpc == "tools/list" or "last-event-id" in request.headers:
            await request.respond(status, error(request.message or {"id": None}, code, words))

    async with remote_host.hosting(server.entry()) as host:
        server.script = script
        assert (await remote_host.failed_call(host)).may_have_run
    assert len(server.seen("tools/call")) == 1


async def test_a_key_that_is_good_only_for_initialize_connects(nursery):
    server = await RemoteServer().start(nursery)
    server.script = remote_host.on("server/discover", lambda request: request.respond(401))
    async with remote_host.hosting(server.entry()) as host:
        assert await remote_host.call(host) == "hi"


async def test_a_modern_server_that_refuses_only_initialize_is_still_asked_to_sign_in(nursery):
    server = await RemoteServer(modern=True).start(nursery)
    server.script = remote_host.on("server/discover", lambda request: request.respond(401))
    async with remote_host.hosting(server.entry(), "needs-auth"):
        assert len(server.seen("initialize")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["slow", "503"])
async def test_a_modern_server_connects_though_discovery_has_trouble(nursery, trouble):
    server = await RemoteServer(modern=True).start(nursery)

    async def script(request):
        if request.rpc == "initialize":
            await request.respond(400, "Missing MCP-Protocol-Version")
        elif request.rpc == "server/discover" and trouble == "slow":
            await trio.sleep(2)
        elif request.rpc == "server/discover" and len(server.seen("server/discover")) == 1:
            await request.respond(503)

    server.script = script
    async with remote_host.hosting({"url": server.url()}) as host:
        assert host.servers["s"].protocol_version == MODERN


@pytest.mark.slow
async def test_a_refused_subscription_costs_no_call_and_loses_no_change(nursery):
    server = await RemoteServer(modern=True).start(nursery)

    async def script(request):
        if request.rpc == "subscriptions/listen" and len(server.seen(request.rpc)) == 2:
            server.tools.append("new")
            await request.respond(429)

    server.script = script
    async with remote_host.hosting(server.entry()) as host, host.watch() as statuses:
        await server.until(lambda: server.listeners)
        async with host.watch_tools() as changes, trio.open_nursery() as calls:
            calls.start_soon(remote_host.call, host, "hang", "x")
            await server.noted("started x")
            server.seen("subscriptions/listen")[0].drop()
            while "mcp__s__new" not in host.tools:
                await changes.receive()
            server.note("release x")
        with pytest.raises(trio.WouldBlock):
            statuses.receive_nowait()


async def test_a_first_subscription_that_is_cut_is_made_again(nursery):
    server = await RemoteServer(modern=True).start(nursery)
    server.script = remote_host.on("subscriptions/listen", lambda r: r.respond(200, "", EVENTS), 1)
    async with remote_host.hosting(server.entry()):
        with trio.fail_after(30):
            await server.until(lambda: server.listeners)


async def test_a_token_that_lacks_a_scope_is_not_shown_twice(nursery):
    server = await RemoteServer().start(nursery)
    challenge = {"www-authenticate": 'Bearer error="insufficient_scope", scope="more"'}
    server.script = lambda request: request.respond(403, headers=challenge)
    async with remote_host.hosting(server.entry(), "needs-auth"):
        assert len(server.requests) == 1
