"""Caps that would take too long to reach, so these tests lower them."""

import contextlib
import json
import re
from functools import partial

import pytest
import trio
import trio.testing

from tests.gateway.clients import connect, serving
from tests.gateway.team import team
from tests.gateway.test_control import page
from tests.gateway.test_http import dial, listening, modern, post, request, session
from tests.gateway.test_users import by_token, played
from tests.support.played_server import PlayedServer, text
from trio_mcp_host import GatewayUser
from trio_mcp_host._gateway import activity, unread
from trio_mcp_host._gateway.wire import admission, listener


async def test_the_longest_idle_session_makes_room(monkeypatch):
    monkeypatch.setattr("trio_mcp_host._gateway.wire.app.MAX_SESSIONS", 2)
    async with listening({}) as http:

        async def status(headers):
            return (await post(http, request("ping"), headers)).status_code

        first, second = await session(http), await session(http)
        assert [await status(each) for each in (second, first)] == [200, 200]
        third = await session(http)
        assert [await status(each) for each in (first, second, third)] == [200, 404, 200]


@pytest.mark.parametrize("limit", ["our own", "descriptors"])
async def test_connections_that_send_nothing_make_room(monkeypatch, limit):
    if limit == "descriptors":
        monkeypatch.setattr(listener.os, "sysconf", lambda name: 6)
    else:
        monkeypatch.setattr(listener, "MAX_CONNECTIONS", 3)
    async with listening({}) as http, contextlib.AsyncExitStack() as stack:
        idle = [await stack.enter_async_context(await dial(http, b"")) for _ in range(3)]
        assert await session(http)
        async with trio.open_nursery() as nursery:

            async def wait_closed(stream):
                assert await stream.receive_some() == b""
                nursery.cancel_scope.cancel()

            for stream in idle:
                nursery.start_soon(wait_closed, stream)


async def test_a_flood_of_calls_or_sessions_costs_its_user_alone(monkeypatch):
    monkeypatch.setattr(admission, "MAX_EXCHANGES", 3)
    monkeypatch.setattr("trio_mcp_host._gateway.wire.app.MAX_SESSIONS_OF_USER", 3)
    server, (begun, beginnings) = played("wait", "quick"), trio.open_memory_channel(3)

    async def work(params):
        if params["name"] == "wait":
            await begun.send(None)
            await trio.sleep_forever()
        return text("done")

    server.handlers["tools/call"] = work
    users = by_token(a=GatewayUser("ann"), b=GatewayUser("bob"))
    async with team(users, {}, {"s": server}, groups={"g": ["s__*"]}) as t:
        bob, first = await t.client("b").initialize(), await t.client("a").initialize()
        for _ in range(5):
            await t.client("a").initialize()
        async with trio.open_nursery() as nursery:
            for group in (None, "g", "g"):
                nursery.start_soon(partial(t.client("a", group).post, "tools/call", name="s__wait"))
                await beginnings.receive()
            assert (await t.client("a").status(), await first.status()) == (429, 429)
            assert await bob.text("s__quick") == "done"
            await t.gateway.remove_user("ann")
        assert await bob.text("s__quick") == "done"


async def test_unread_results_have_a_cap(autojump_clock, monkeypatch):
    monkeypatch.setattr(unread, "MAX_FOR_ONE_CLIENT", 30_000)
    server = played("big")

    async def big(params):
        await trio.sleep(1)
        return text("x" * 10_000)

    def call(id):
        params = {"name": "s__big"}
        message = {"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params}
        return json.dumps(message).encode() + b"\n"

    server.handlers["tools/call"] = big
    ours, theirs = trio.testing.lockstep_stream_pair()
    hello = b'{"jsonrpc":"2.0","id":"i","method":"initialize","params":{"protocolVersion":"x"}}\n'
    async with serving({"s": server}) as gateway, trio.open_nursery() as nursery:
        nursery.start_soon(gateway.serve_stdio, theirs)
        await ours.send_all(hello + b"".join(map(call, range(30))))
        await trio.sleep(5)
        await ours.send_all(call(30))
        async with connect(gateway) as other:
            assert len(await other.text("s__big")) == 10_000
        received = b""
        while received.count(b'"id"') < 32 or not received.endswith(b"\n"):
            received += await ours.receive_some()
        assert received.count(b"x" * 10_000) == 3
        assert (received.count(b"The request ran"), received.count(b"did not run")) == (27, 1)
        assert len(server.seen("tools/call")) == 31

        await ours.send_all(call(31))  # Now that it has read them.
        assert b'"result"' in await ours.receive_some()
        nursery.cancel_scope.cancel()


def test_a_users_clients_have_a_common_cap(monkeypatch):
    monkeypatch.setattr(unread, "MAX_FOR_ONE_USER", 30_000)
    replies = unread.Unread(is_operator=False)
    assert [replies.hold(client, 20_000) is None for client in "abc"] == [True, True, False]


async def test_a_removed_users_saved_results_are_let_go(monkeypatch):
    monkeypatch.setattr("trio_mcp_host._tools.output_folder.MAX_FINISHED", 0)
    monkeypatch.setattr("trio_mcp_host._tools.output_folder.RELEASE_WAIT", 60)
    server = played("big")

    async def big(params):
        return text("line\n" * 50_000)

    server.handlers["tools/call"] = big
    async with team(by_token(a=GatewayUser("ann")), {}, {"s": server}, search=True) as t:
        notice = await t.client("a").text("call_tool", name="s__big")
        assert await (path := trio.Path(re.search(r"/\S+\.txt", notice)[0])).exists()
        await t.gateway.remove_user("ann")
        assert not await path.exists()


async def test_metrics_count_calls_under_labels_that_no_client_chooses(monkeypatch):
    monkeypatch.setattr(activity, "MAX_SERIES", 3)
    server = PlayedServer(tools=[{"name": name} for name in ('a"b', "t", "u", "v")])
    async with listening({"s": server}) as http:
        await http.host.wait_ready("s")
        quoted = next(tool.name[5:] for tool in http.host.servers["s"].tools if '"' in tool.tool)
        for name in ("s__chosen1", "s__chosen2", quoted, "s__t", "s__t", "s__u", "s__v"):
            await post(http, *modern("tools/call", name=name))
        lines = (await http.get(page(http, "metrics"))).text.splitlines()
    samples = dict(line.removeprefix("trio_mcp_host_gateway_").rsplit(" ", 1) for line in lines)
    assert {key: value for key, value in samples.items() if key.startswith("calls_total")} == {
        f'calls_total{{event="call",server="s",tool="{tool}",outcome="{outcome}"}}': count
        for tool, outcome, count in [
            ("", "unknown", "2"),
            ('a\\"b', "ok", "1"),
            ("t", "ok", "2"),
            ("(other)", "ok", "2"),
        ]
    }
    assert samples['call_duration_seconds_bucket{server="s",le="+Inf"}'] == "7"
    assert samples['servers{server="s",status="connected"}'] == "1"


async def test_a_flood_of_names_hides_no_running_call(monkeypatch):
    monkeypatch.setattr(activity, "MAX_CLIENTS", 2)
    noted = activity.Activity(None, logs_arguments=False)
    noted.tally_of("ann", "editor").running += 1
    for name in "abc":
        noted.tally_of("bob", name)
    assert [*noted.clients] == [("ann", "editor"), ("bob", "c")]
