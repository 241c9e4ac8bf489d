"""One suite for every transport."""

import contextlib

import attrs
import pytest
import trio

from tests.support.raw_server import raw_entry
from tests.support.remote_host import (
    all_tasks,
    call,
    collect_garbage,
    failed_call,
    hosting,
    open_descriptors,
    statuses_until,
)
from tests.support.remote_server import (
    TOOLS,
    Outbox,
    RemoteServer,
    Tools,
    read_journal,
    stdio_entry,
)
from trio_mcp_host import CallTimeoutError

pytestmark = pytest.mark.slow

REMOTE = {
    "http": ("http", {}),
    "http with events": ("http", {"events": True}),
    "http 2026": ("http", {"modern": True}),
    "sse": ("sse", {}),
    "ws": ("ws", {}),
}


class InProcess(Tools):
    async def serve(self, incoming, send):
        with trio.CancelScope() as scope:
            outbox = Outbox(scope.cancel)
            outbox.send = send
            await self.serve_duplex(incoming, outbox)


@attrs.frozen
class Target:
    entry: dict
    journal: object
    remote: RemoteServer | None = None

    @property
    def calls(self):
        return read_journal(self.journal)


@pytest.fixture(params=["stdio", "in process", *REMOTE])
async def target(request, nursery, tmp_path):
    journal = tmp_path / "journal"
    if request.param == "stdio":
        return Target(stdio_entry(journal), journal)
    if request.param == "in process":
        return Target(raw_entry(InProcess(journal=journal).serve), journal)
    kind, options = REMOTE[request.param]
    server = await RemoteServer(journal=journal, **options).start(nursery)
    return Target(server.entry(kind), journal, server)


async def test_lists_and_calls(target):
    async with hosting(target.entry) as host:
        assert sorted(host.tools) == sorted(f"mcp__s__{name}" for name in TOOLS)
        text = 'é 読 🙂 \u2028 "\\'
        assert await call(host, text=text) == text


async def test_errors_cost_only_their_call(target):
    async with hosting(target.entry) as host, host.watch() as changes:
        assert (await host.call_tool("mcp__s__fail")).is_error
        assert (await failed_call(host, "refuse")).code == -32602
        assert await call(host) == "hi"
        assert changes.statistics().current_buffer_used == 0


async def test_progress_comes_in_order_before_the_result(target):
    steps = []

    async def note(progress, total, message):
        steps.append((progress, total))

    async with hosting(target.entry) as host:
        await host.call_tool("mcp__s__progress", on_progress=note)
    assert steps == [(1, 3), (2, 3), (3, 3)]


async def test_concurrent_calls_answered_backwards_reach_their_callers(target):
    answers = {}

    async def ask(name):
        answers[name] = await call(host, "hang", name)

    names = [f"call {number}" for number in range(20)]
    async with hosting(target.entry) as host, trio.open_nursery() as nursery:
        for name in names:
            nursery.start_soon(ask, name)
        for name in names:
            await call(host, "wait", f"started {name}")
        for name in reversed(names):
            await call(host, "note", f"release {name}")
    assert answers == {name: name for name in names}


async def test_a_timeout_tells_the_server(target):
    async with hosting(target.entry | {"timeout": 500}) as host:
        error = await failed_call(host, "hang", "slow")
        assert isinstance(error, CallTimeoutError)
        assert error.may_have_run
        while True:  # This call has the same short deadline, which a busy machine can miss.
            with contextlib.suppress(CallTimeoutError):
                await call(host, "wait", "cancelled slow")
                break
    assert target.calls.count("slow") == 1


@pytest.mark.parametrize("tool", ["hang", "late"])
async def test_a_cancellation_tells_the_server_and_a_late_answer_finds_nobody(target, tool):
    async with hosting(target.entry) as host, host.watch() as changes:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(call, host, tool, "slow")
            await call(host, "wait", "started slow")
            nursery.cancel_scope.cancel()
        assert await call(host, "wait", "cancelled slow") == "cancelled slow"
        assert await call(host) == "hi"
        assert changes.statistics().current_buffer_used == 0


async def test_a_changed_list_is_fetched(target):
    async with hosting(target.entry) as host:
        await call(host, "add", "extra")
        while "mcp__s__extra" not in host.tools:  # No event says so, but each turn is a round trip.
            await call(host)
        assert await call(host, "extra") == "hi"


async def test_ten_megabytes_each_way(target):
    async with hosting(target.entry) as host:
        assert len(await call(host, "big", size=10_000_000)) == 10_000_000
        assert await call(host, padding="x" * 10_000_000) == "hi"


@pytest.mark.parametrize(
    "target", ["stdio", *REMOTE], indirect=True
)  # In process, nothing is read.
async def test_a_reply_over_the_limit_costs_that_call(target):
    async with (
        hosting(target.entry, max_message_size=200_000) as host,
        host.watch() as changes,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(call, host, "hang", "bystander")
        await call(host, "wait", "started bystander")
        error = await failed_call(host, "big", size=390_000)
        assert "200000 bytes (max_message_size)" in str(error)
        assert error.may_have_run
        await call(host, "note", "release bystander")
        assert changes.statistics().current_buffer_used == 0
    await collect_garbage()


async def test_a_drop_during_a_call_may_have_run_and_is_not_sent_again(target):
    async with hosting(target.entry) as host:
        error = await failed_call(host, "drop", "once")
        assert error.may_have_run
        assert "may have run" in str(error)
        assert await call(host) == "hi"
    assert target.calls == ["once", "hi"]


async def test_reconnect_fails_what_is_in_flight_and_starts_afresh(target):
    async def in_flight():
        assert (await failed_call(host, "hang", "once")).may_have_run

    async with hosting(target.entry) as host, host.watch() as changes:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(in_flight)
            await call(host, "wait", "started once")
            await host.reconnect("s")
        assert await statuses_until(changes) == ["pending", "connected"]
        assert await call(host) == "hi"
    assert target.calls.count("once") == 1


@pytest.mark.parametrize("ending", ["close", "cancel"])
async def test_nothing_is_left(target, ending):
    await collect_garbage()
    descriptors, tasks = open_descriptors(), set(all_tasks())
    with trio.CancelScope() as scope:
        async with trio.open_nursery() as callers, hosting(target.entry) as host:
            callers.start_soon(_call_until_closed, host)
            await call(host, "wait", "started slow")
            if ending == "cancel":
                scope.cancel()
                await trio.sleep_forever()
    if target.remote:
        with trio.fail_after(10):
            target.remote.note("release slow")
            await target.remote.until(lambda: not target.remote.open_connections)
    await trio.testing.wait_all_tasks_blocked()
    assert open_descriptors() == descriptors
    assert set(all_tasks()) == tasks
    await collect_garbage()


@pytest.mark.parametrize("target", REMOTE, indirect=True)
async def test_a_cancelled_host_tells_a_remote_server_of_its_calls(target, mock_clock):
    mock_clock.rate = 0.05  # Its haste must not be a race against this machine.
    with trio.CancelScope() as scope:
        async with hosting(target.entry) as host, trio.open_nursery() as callers:
            callers.start_soon(call, host, "hang", "slow")
            await target.remote.noted("started slow")
            scope.cancel()
    with trio.fail_after(1):
        await target.remote.noted("cancelled slow")


async def _call_until_closed(host):
    assert (await failed_call(host, "hang", "slow")).may_have_run
