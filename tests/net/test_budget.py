"""Many servers' calls within one limit on descriptors, and users' turns at one server."""

import pytest
import trio
import trio.testing

from tests.support.remote_server import RemoteServer
from trio_mcp_host import CallError, HostOptions, open_host
from trio_mcp_host._net import budget
from trio_mcp_host._transports.http.queue import FairQueue


@pytest.fixture(autouse=True)
def limit_of_8(monkeypatch):
    monkeypatch.setattr(budget, "descriptor_limit", lambda: 8)


async def test_servers_take_turns_and_each_may_have_one_call(autojump_clock):
    shares = {name: budget.Share() for name in "abc"}
    began = []

    async def call(name, seconds):
        async with shares[name]:
            began.append((name, trio.current_time()))
            await trio.sleep(seconds)

    async with trio.open_nursery() as nursery:
        calls = [("a", 1), ("a", 100), ("a", 100), ("b", 100), *[(name, 1) for name in "aaabbb"]]
        for name, seconds in [*calls, ("c", 0.5), ("c", 0.25)]:
            nursery.start_soon(call, name, seconds)
            await trio.testing.wait_all_tasks_blocked()
    assert began[4:6] == [("c", 0), ("c", 0.5)]
    assert began[6:] == list(zip("ababab", range(1, 7), strict=True))
    assert (budget.Budget.current().calls, budget.Budget.current().waiting) == (0, {})


async def test_calls_past_the_budget_wait_within_their_deadlines(nursery, mock_clock):
    async def hang(name):
        with pytest.raises(CallError) as caught:
            await host.call_tool(f"mcp__{name}__hang", {"text": name})
        may_have_run.append(caught.value.may_have_run)

    may_have_run = []
    server = await RemoteServer(standing=False).start(nursery)
    options = HostOptions(mcp_servers=dict.fromkeys("abc", server.entry()), tool_timeout=2)
    async with open_host(options) as host:
        async with trio.open_nursery() as callers:
            for name in "ab" * 5:
                callers.start_soon(hang, name)
            await server.until(lambda: len(server.calls) >= 4 and len(set(server.calls)) == 2)
            await host.call_tool("mcp__c__echo", {"text": "c"})
            ran = len(server.calls) - 1
            mock_clock.jump(2)
        assert may_have_run.count(True) == ran <= 5
        await server.until(lambda: server.open_connections <= 1)  # No more may be idle.
        await host.call_tool("mcp__a__echo")


def test_users_take_turns_for_a_connection():
    queue, order = FairQueue(1), []
    for request, user in enumerate("aaaabbc"):
        queue.add(request, user)
    queue.remove(1)
    while admitted := list(queue.admit()):
        order += admitted
        queue.remove(*admitted)
    assert order == [0, 4, 6, 2, 5, 3]


def test_two_floods_come_to_share_alike():
    queue = FairQueue(128)
    for request in range(1000):
        queue.add(request, "alice")
    running = list(queue.admit())
    assert len(running) == 114
    for request in range(1000, 2000):
        queue.add(request, "bob")
    for _ in range(500):
        queue.remove(running.pop(0))
        running += queue.admit()
    bobs = sum(request >= 1000 for request in running)
    assert {bobs, len(running) - bobs} <= set(range(56, 65))
