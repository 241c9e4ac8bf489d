"""Many calls and many users on one HTTP server: what befalls one costs that one alone."""

import contextvars
import hashlib

import httpx2
import pytest
import trio
from mcp.client.oauth import BearerAuth

from tests.support.processes import linux_only, python_process
from tests.support.remote_host import call, failed_call, hosting, on, stay_silent
from tests.support.remote_server import RemoteServer, ServerProcess
from trio_mcp_host import CallError, HostOptions, open_host


@pytest.fixture(params=["legacy", "modern"])
async def server(request, nursery):
    return await RemoteServer(modern=request.param == "modern").start(nursery)


# The queue


async def test_calls_past_the_cap_wait_their_turn(server):
    async with hosting(server.entry(), max_connections=2) as host, trio.open_nursery() as callers:
        await server.until(lambda: server.listeners)
        for number in range(5):
            callers.start_soon(call, host, "hang", str(number))
            await trio.testing.wait_all_tasks_blocked()
        await server.until(lambda: len(server.calls) == 2)
        server.add_tool("new")  # Listing does not wait behind the calls.
        await server.until(lambda: len(server.seen("tools/list")) == 2)
        for number in range(5):
            assert len(server.calls) == min(number + 2, 5)
            server.note(f"release {number}")
            await server.until(lambda: len(server.calls) == min(number + 3, 5))  # noqa: B023
    assert server.calls[2:] == ["2", "3", "4"]


@pytest.mark.parametrize("limit", ["tool_timeout", "tool_idle_timeout"])
async def test_only_the_calls_that_left_the_queue_may_have_run(server, mock_clock, limit):
    async def fail():
        outcomes.append((await failed_call(host)).may_have_run)

    outcomes = []
    server.script = on("tools/call", stay_silent)
    async with hosting(server.entry(), max_connections=3, **{limit: 4}) as host:
        async with trio.open_nursery() as callers:
            for _ in range(20):
                callers.start_soon(fail)
            await server.until(lambda: len(server.seen("tools/call")) == 3)
            mock_clock.jump(4)
    assert sorted(outcomes) == [False] * 17 + [True] * 3
    assert len(server.seen("tools/call")) == 3


@pytest.mark.parametrize("known_by", ["a context variable", "a child host"])
async def test_a_flood_of_calls_that_hang_leaves_room_for_another_user(server, known_by):
    async def visit(user, tool, count):
        async with open_host(HostOptions(), parent=host) as child, trio.open_nursery() as callers:
            if known_by == "a context variable":
                USER.set(user)
            for _ in range(count):
                callers.start_soon(call, child if known_by == "a child host" else host, tool, user)

    async with hosting(server.entry(), max_connections=18) as host, trio.open_nursery() as users:
        users.start_soon(visit, "alice", "hang", 40)
        await server.until(lambda: len(server.calls) >= 16)
        await visit("bob", "echo", 3)
        assert (server.calls.count("alice"), server.calls.count("bob")) == (16, 3)
        users.cancel_scope.cancel()


async def test_a_reply_with_no_id_does_not_fail_a_call_that_is_still_queued(nursery):
    async def wait_in_line():
        assert await call(host, text="queued") == "queued"

    async def crash(request):
        await waiting.wait()
        [stream] = server.listeners
        stream.send({"jsonrpc": "2.0", "id": None, "error": {"code": -32000, "message": "oops"}})
        await gave_up.wait()
        await request.respond(202)

    async def run_and_fail():
        assert "oops" in str(await failed_call(host))
        gave_up.set()

    gave_up = trio.Event()
    server, waiting = await RemoteServer().start(nursery), trio.Event()
    server.script = on("tools/call", crash, times=1)
    async with hosting(server.entry(), max_connections=1) as host, trio.open_nursery() as callers:
        await server.until(lambda: server.listeners)
        callers.start_soon(run_and_fail)
        await server.until(lambda: server.seen("tools/call"))
        callers.start_soon(wait_in_line)
        await trio.testing.wait_all_tasks_blocked()
        waiting.set()


@pytest.mark.parametrize("allows_delete", [True, False])
async def test_ending_the_session_cancels_a_flood_of_calls(nursery, mock_clock, allows_delete):
    server = await RemoteServer().start(nursery)
    if not allows_delete:
        server.script = on("DELETE", lambda request: request.respond(405))
    with trio.CancelScope() as scope:
        async with hosting(server.entry()) as host, trio.open_nursery() as callers:
            for _ in range(40):
                callers.start_soon(call, host, "hang", "all")
            await server.until(lambda: len(server.calls) == 40)
            scope.cancel()
    assert server.seen("DELETE")
    assert (len(server.seen("notifications/cancelled")) < 40) == allows_delete


async def test_a_flood_of_cancellations_holds_up_no_answer(nursery):
    server = await RemoteServer().start(nursery)
    server.script = on("notifications/cancelled", stay_silent)
    async with hosting(server.entry(), close_grace=0) as host:
        async with trio.open_nursery() as callers:
            for _ in range(40):
                callers.start_soon(call, host, "hang", "all")
            await server.until(lambda: len(server.calls) == 40 and server.listeners)
            callers.cancel_scope.cancel()
        [stream] = server.listeners
        stream.send({"jsonrpc": "2.0", "id": "there?", "method": "ping"})
        with trio.fail_after(20):  # The cancellations give up after 30 s.
            await server.until(
                lambda: any(r.message.get("id") == "there?" for r in server.seen("POST"))
            )


async def test_idle_connections_close_by_themselves(server, mock_clock):
    async with hosting(server.entry()) as host:
        async with trio.open_nursery() as callers:
            for _ in range(20):
                callers.start_soon(call, host, "hang", "all")
            await server.until(lambda: len(server.calls) == 20 and server.listeners)
            server.note("release all")
        await trio.testing.wait_all_tasks_blocked(0.05)
        assert server.open_connections > 20
        mock_clock.jump(4)
        await server.until(lambda: server.open_connections == 1)  # The standing stream.


FLOOD = """
    import resource, sys, trio
    from trio_mcp_host import HostOptions, open_host

    async def main():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        async with open_host(HostOptions(mcp_servers={"s": {"url": sys.argv[1]}})) as host:
            async with trio.open_nursery() as nursery:
                for _ in range(500):
                    nursery.start_soon(host.call_tool, "mcp__s__echo", {"text": "hi"})
        print("done")

    trio.run(main)
"""


@linux_only
@pytest.mark.slow
async def test_twice_as_many_calls_as_descriptors(tmp_path):
    async with ServerProcess(tmp_path / "journal") as server:
        async with python_process(FLOOD, server.url()) as (_, heard):
            pass
        assert heard.lines == ["done"]
        assert len(server.calls) == 500


# A server that is draining


# An `auth` object that picks a token for each user

USER = contextvars.ContextVar("user", default="service")


class PerUser(httpx2.Auth):
    def auth_flow(self, request):
        request.headers["authorization"] = f"Bearer token-of-{USER.get()}"
        yield request


class OnlyWhenAsked(httpx2.Auth):
    def auth_flow(self, request):
        if (yield request).status_code == 401:
            yield from PerUser().auth_flow(request)


def share_of(request):
    return request.headers.get("authorization", "").rpartition("-")[2]


async def call_as(user, host):
    token = USER.set(user)
    try:
        return await call(host, text=user)
    finally:
        USER.reset(token)


@pytest.mark.parametrize("auth", [PerUser, OnlyWhenAsked])
async def test_tokens_and_cookies_stay_with_their_user(server, auth):
    async def set_a_cookie(request):
        head = request._head
        cookie = {"set-cookie": f"who={share_of(request) or 'nobody'}"}
        request._head = lambda status, headers: head(status, headers | cookie)
        if not share_of(request):
            await request.respond(401)

    server.script = set_a_cookie
    async with hosting(server.entry(auth=auth()), max_connections=2) as host:
        for _ in range(2):
            async with trio.open_nursery() as callers:
                for user in ("alice", "bob", "carol") * 2:
                    callers.start_soon(call_as, user, host)
    calls = [request for request in server.seen("tools/call") if share_of(request)]
    assert all(share_of(r) == r.message["params"]["arguments"]["text"] for r in calls)
    assert all(r.headers["cookie"] == f"who={share_of(r)}" for r in calls[6:])
    for request in server.requests:
        assert request.headers.get("cookie") in (None, f"who={share_of(request) or 'nobody'}")


@pytest.mark.parametrize("auth", [PerUser, OnlyWhenAsked])
async def test_one_users_expired_token_fails_that_call_alone(server, auth):
    async def refuse(request):
        if share_of(request) in ("", "alice"):
            await request.respond(401)

    server.script = refuse
    async with hosting(server.entry(auth=auth())) as host, host.watch() as changes:
        async with trio.open_nursery() as callers:
            callers.start_soon(call, host, "hang", "long")
            await server.noted("started long")
            with pytest.raises(CallError) as caught:
                await call_as("alice", host)
            assert (caught.value.failure.kind, caught.value.may_have_run) == ("auth", False)
            assert await call_as("bob", host) == "bob"
            server.note("release long")
        assert changes.statistics().current_buffer_used == 0


async def test_the_only_users_expired_token_is_needs_auth(server):
    async with hosting(server.entry(auth=PerUser())) as host:
        server.script = lambda request: request.respond(401)
        await failed_call(host)
        assert host.servers["s"].status == "needs-auth"


async def test_a_session_is_not_renewed_as_the_user_who_found_it_gone(nursery):
    server = await RemoteServer().start(nursery)
    async with hosting(server.entry(auth=PerUser())) as host:
        await server.until(lambda: server.listeners)
        server.sessions.clear()
        await call_as("alice", host)
        await server.until(lambda: len(server.seen("GET")) == 2)
    assert {r.rpc for r in server.requests if share_of(r) == "alice"} == {"tools/call"}


async def test_a_users_own_listing_has_that_users_token(server):
    async with hosting(server.entry(auth=PerUser())) as host:
        USER.set("alice")
        await host.request("s", "tools/list")
    assert [share_of(request) for request in server.seen("tools/list")] == ["service", "alice"]


# One user, whose credential changes


class Rotating(httpx2.Auth):
    token = "first"

    def auth_flow(self, request):
        request.headers["authorization"] = f"Bearer {self.token}"
        yield request


class Signing(Rotating):
    def auth_flow(self, request):
        self.token = hashlib.sha256(self.token.encode() + request.content).hexdigest()
        yield from super().auth_flow(request)


class RotatingBearer(BearerAuth):
    token = "first"

    def __init__(self):
        async def read():
            return self.token

        super().__init__(read)


class OneAccount(Rotating):
    is_one_account = True


def give_a_cookie_once(name):
    async def script(request):
        if "cookie" not in request.headers:
            head, cookie = request._head, {"set-cookie": f"who={name(request)}"}
            request._head = lambda status, headers: head(status, headers | cookie)

    return script


@pytest.mark.parametrize("kind", [Rotating, Signing, RotatingBearer, OneAccount])
async def test_a_new_credential_keeps_the_status_and_only_one_account_keeps_cookies(
    server, kind, caplog
):
    server.script = give_a_cookie_once(lambda request: request.rpc == "tools/call")
    async with hosting(server.entry(auth=(auth := kind()))) as host:
        if kind is OneAccount:
            USER.set("a trace id, say")
        for auth.token in ("second", "third"):
            await call(host)
        cookies = [request.headers.get("cookie") for request in server.seen("tools/call")]
        assert cookies == ["who=False" if kind is OneAccount else None] * 2
        assert caplog.text.count("set is_one_account = True") == (kind is not OneAccount)
        auth.token = "expired"
        server.script = lambda request: request.respond(401)
        await failed_call(host)
        assert host.servers["s"].status == "needs-auth"


async def test_an_account_that_is_switched_in_place_has_only_its_own_cookies(server):
    server.script = give_a_cookie_once(lambda request: request.headers["authorization"][7:])
    async with hosting(server.entry(auth=(auth := Rotating()))) as host:
        for auth.token in ("first", "bob", "bob", "first"):
            await call(host)
    cookies = [request.headers.get("cookie") for request in server.seen("tools/call")]
    assert cookies == ["who=first", None, "who=bob", "who=first"]


async def test_users_who_are_told_apart_by_the_body_share_no_cookie(server):
    class ByArgument(httpx2.Auth):
        def auth_flow(self, request):
            user = "alice" if b"alice" in request.content else "service"
            request.headers["authorization"] = f"Bearer token-of-{user}"
            yield request

    server.script = give_a_cookie_once(share_of)
    async with hosting(server.entry(auth=ByArgument())) as host:
        for user in ("alice", "service", "alice"):
            await call(host, text=user)
    cookies = [request.headers.get("cookie") for request in server.seen("tools/call")]
    assert cookies == [None, "who=service", "who=alice"]
