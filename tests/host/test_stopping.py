"""However a host ends, nothing outlives it. `benchmarks/deadlines.py` measures how soon."""

import contextlib
import math
import os
import signal

import pytest
import trio
import trio.testing

from tests.support.processes import (
    PATIENCE,
    Heard,
    children,
    echo,
    is_running,
    linux_only,
    nothing_left,
    python_process,
    run,
    scripted_host,
    wait_gone,
)
from tests.support.stdio_server import entry
from trio_mcp_host import AgentOptions, AssistantMessage, ResultError, ResultMessage, query
from trio_mcp_host._host import connection
from trio_mcp_host._jsonrpc.transport import Grace
from trio_mcp_host.testing import ScriptedModel, tool_call

pytestmark = [linux_only, pytest.mark.slow]

NEVER = 10 * PATIENCE  # A grace period that no test would survive waiting for.


@pytest.fixture
def heard():
    return Heard()


@pytest.fixture
def busy_machine(monkeypatch):
    """Time for a server to report what it was told, even if it has to wait for a processor."""
    monkeypatch.setattr(connection, "CANCEL_GRACE", Grace(close=0.07, term=0.75))
    monkeypatch.setattr(connection, "CANCEL_LIMIT", 2)


@contextlib.asynccontextmanager
async def all_gone(heard):
    with nothing_left(), trio.fail_after(PATIENCE):
        yield
        assert heard.pids
        await wait_gone(*heard.pids)


def stubborn_host(heard, count=1, **options):
    servers = {f"s{n or ''}": entry("stubborn()") for n in range(count)}
    options = {"close_grace": NEVER, "term_grace": NEVER, **options}
    return scripted_host(mcp_servers=servers, stderr=heard, **options)


async def call_in_vain(host, server="s"):
    await run(host, "say('called')", server=server)


async def test_the_check_catches_a_process_and_a_descriptor():
    with pytest.raises(AssertionError, match="descriptors"), nothing_left():
        ends = os.pipe()
    for end in ends:
        os.close(end)
    async with contextlib.AsyncExitStack() as stack:
        with pytest.raises(AssertionError, match="children"), nothing_left():
            process, _ = await stack.enter_async_context(
                python_process("import signal; signal.pause()")
            )
        process.kill()


# A normal close


async def test_a_server_that_leaves_at_end_of_file_gets_no_signal(heard):
    setup = "say('pids', os.getpid()); handlers['EOF'] = lambda _: (time.sleep(0.3), say('saved'))"
    async with all_gone(heard), scripted_host(setup, stderr=heard, close_grace=NEVER):
        pass
    assert heard.lines[1:] == ["saved"]


async def test_term_follows_and_is_given_its_time(heard):
    setup = (
        "say('pids', os.getpid()); handlers['EOF'] = lambda _: hang()",
        "signal.signal(15, lambda *_: (time.sleep(0.3), say('saved'), os._exit(0)))",
    )
    options = {"stderr": heard, "close_grace": 0, "term_grace": NEVER}
    async with all_gone(heard), scripted_host(*setup, **options):
        pass
    assert heard.lines[1:] == ["saved"]


async def test_kill_comes_last_and_takes_the_group(heard):
    async with all_gone(heard), stubborn_host(heard, close_grace=0.5, term_grace=0.5):
        closing = trio.current_time()
    assert heard.lines[1:] == ["EOF", "TERM"]
    assert trio.current_time() - closing >= 1


async def test_the_child_of_a_server_that_left_by_itself_goes_too(heard):
    quiet = "lambda: (signal.signal(15, signal.SIG_IGN), os.closerange(0, 3), hang())"
    async with all_gone(heard), scripted_host(f"say('pids', fork({quiet}))", stderr=heard):
        pass


async def test_a_daemon_that_holds_the_pipes_does_not_hold_the_host(heard):
    daemon = "fork(lambda: (os.setsid(), say('pids', os.getpid()), hang()))"
    with nothing_left():
        async with scripted_host(daemon, stderr=heard, term_grace=0.1):
            await heard.wait("pids")
    [pid] = heard.pids
    assert is_running(pid)  # It left the group, and so our reach.
    os.kill(pid, signal.SIGKILL)


async def test_a_server_that_exits_with_a_request_unread_is_not_waited_for(heard):
    async with all_gone(heard), scripted_host(stderr=heard, close_grace=NEVER) as host:
        await run(host, "say('pids', os.getpid()); reply(''); time.sleep(0.5); os._exit(0)")
        with trio.move_on_after(0.1):
            await echo(host, "x" * 1_000_000)


async def test_servers_are_closed_together(heard):
    """Each leaves only when the other has been asked to."""
    os.mkfifo("meeting")
    servers = {
        mode: entry(
            f"say('pids', os.getpid()); handlers['EOF'] = lambda _: open('meeting', {mode!r})"
        )
        for mode in "rw"
    }
    async with all_gone(heard), scripted_host(mcp_servers=servers, stderr=heard, close_grace=NEVER):
        pass


# In haste


async def test_cancelled_during_a_call(heard, busy_machine):
    async with all_gone(heard):
        with trio.CancelScope() as scope:
            async with stubborn_host(heard) as host, trio.open_nursery() as nursery:
                nursery.start_soon(call_in_vain, host)
                await heard.wait("called")
                scope.cancel()
    assert scope.cancelled_caught
    assert heard.lines.index("cancelled") < heard.lines.index("EOF")
    assert "TERM" in heard.lines


@pytest.mark.parametrize("server_is", ["idle", "in a call", "not reading"])
async def test_a_cancelled_host_kills_within_a_quarter_second(
    heard, mock_clock, monkeypatch, server_is
):
    """The process is real, but the waits up to its kill are on the mock clock."""
    killed_at = []

    def killpg(group, number, real=os.killpg):
        if number == signal.SIGKILL:
            killed_at.append(trio.current_time())
            mock_clock.rate, mock_clock.autojump_threshold = 1, math.inf
        real(group, number)

    monkeypatch.setattr(os, "killpg", killpg)
    mock_clock.rate = 1
    async with all_gone(heard):
        with trio.CancelScope() as scope:
            async with stubborn_host(heard) as host, trio.open_nursery() as nursery:
                await heard.wait("pids")
                if server_is == "in a call":
                    nursery.start_soon(call_in_vain, host)
                    await heard.wait("called")
                elif server_is == "not reading":
                    os.kill(heard.pids[0], signal.SIGSTOP)
                    nursery.start_soon(echo, host, "x" * 1_000_000)
                    await trio.testing.wait_all_tasks_blocked()
                mock_clock.rate, mock_clock.autojump_threshold = 0, 0
                cancelled_at = trio.current_time()
                scope.cancel()
    assert 0 < killed_at[0] - cancelled_at < 0.2  # The rest is for the kernel.


SAVING = "say('pids', os.getpid()); handlers['EOF'] = lambda _: (time.sleep(0.3), say('saved'))"


async def test_an_exception_comes_out_bare(heard):
    async with all_gone(heard):
        with pytest.raises(ZeroDivisionError):
            async with scripted_host(SAVING, stderr=heard, close_grace=NEVER):
                raise ZeroDivisionError
    assert heard.lines[1:] == ["saved"]


async def test_a_cancellation_hurries_the_close_after_an_exception_and_keeps_that(heard):
    async def cancel_at_end_of_file(scope):
        await heard.wait("EOF")
        scope.cancel()

    async with all_gone(heard), trio.open_nursery() as nursery:
        with pytest.raises(ZeroDivisionError), trio.CancelScope() as scope:
            nursery.start_soon(cancel_at_end_of_file, scope)
            async with stubborn_host(heard):
                raise ZeroDivisionError


async def test_a_cancellation_cuts_a_normal_close_short(heard):
    async def host():
        async with stubborn_host(heard):
            pass

    async with all_gone(heard), trio.open_nursery() as nursery:
        nursery.start_soon(host)
        await heard.wait("EOF")
        nursery.cancel_scope.cancel()


async def test_cancelled_at_any_point_of_start_up(heard):
    class CancelAt(trio.abc.Instrument):
        def before_task_step(self, task):
            nonlocal steps
            steps -= 1
            if steps == 0:
                scope.cancel()

    for steps in range(1, 90, 4):  # noqa: B007
        with nothing_left(), trio.CancelScope() as scope:
            trio.lowlevel.add_instrument(instrument := CancelAt())
            try:
                async with stubborn_host(heard):
                    scope.cancel()
            finally:
                trio.lowlevel.remove_instrument(instrument)
    await wait_gone(*heard.pids)


@pytest.mark.parametrize("ending", ["normally", "cancelled"])
async def test_fifty_at_once(heard, ending):
    options = {"close_grace": 0.1, "term_grace": 0.1} if ending == "normally" else {}
    async with all_gone(heard):
        with trio.CancelScope() as scope:
            async with stubborn_host(heard, 50, **options) as host, trio.open_nursery() as nursery:
                for server in host.servers:
                    nursery.start_soon(call_in_vain, host, server)
                await heard.wait("called", 50)
                (nursery.cancel_scope if ending == "normally" else scope).cancel()
    assert len(heard.pids) == 100


# Leaving a query


def agent(heard, turns, setup="stubborn()", **options):
    options = AgentOptions(
        model=ScriptedModel(turns),
        mcp_servers={"s": entry(setup)},
        allowed_tools=["mcp__s"],
        stderr=heard,
        **{"close_grace": NEVER, **options},
    )
    return query(prompt="Go.", options=options)


CALL = tool_call("mcp__s__run", code="say('called')")


async def test_break_from_a_scoped_query(heard):
    async with all_gone(heard), agent(heard, [CALL]) as messages:
        async for message in messages:
            if isinstance(message, AssistantMessage):
                break
    assert "called" not in heard.lines


async def test_break_from_a_bare_query(heard):
    before = children()
    async with all_gone(heard):
        async for message in agent(heard, [CALL]):
            if isinstance(message, AssistantMessage):
                ours = children() - before
                break
        await wait_gone(*ours)
        await trio.testing.wait_all_tasks_blocked()
    assert len(ours) == 2  # The server and the guard.
    assert "called" not in heard.lines


async def test_a_bare_query_is_cancelled_during_a_call(heard, busy_machine):
    async def consume():
        async for _ in agent(heard, [CALL]):
            pass

    async with all_gone(heard), trio.open_nursery() as nursery:
        nursery.start_soon(consume)
        await heard.wait("called")
        nursery.cancel_scope.cancel()
    assert "cancelled" in heard.lines


@pytest.mark.parametrize("scoped", [True, False])
@pytest.mark.parametrize("ending", ["break", "error"])
async def test_once_there_is_a_result_servers_get_their_time(heard, scoped, ending):
    setup = "say('pids', os.getpid()); handlers['EOF'] = lambda _: (time.sleep(0.4), say('saved'))"
    messages = agent(heard, ["Done."] if ending == "break" else [], setup)
    async with all_gone(heard):
        with pytest.raises(ResultError) if ending == "error" else contextlib.nullcontext():
            async with messages if scoped else contextlib.nullcontext():
                async for message in messages:
                    if isinstance(message, ResultMessage) and ending == "break":
                        break
    assert "saved" in heard.lines


# From outside the host's process

HOST = """
    import sys, trio
    from tests.support.stdio_server import entry
    from trio_mcp_host import AgentOptions, open_host, query
    from trio_mcp_host.testing import ScriptedModel, tool_call

    moment, count = sys.argv[1], int(sys.argv[2])
    setup = "stubborn(); say('starting'); hang()" if moment == "starting" else "stubborn()"
    code = "say('called')"
    if moment == "flooded":  # So that the signal finds the host at work, and not asleep.
        code = "write('y\\\\n' * 50_000); say('flooded')\\nwhile True: write('y\\\\n' * 999)"
    options = AgentOptions(
        mcp_servers={f"s{n or ''}": entry(setup) for n in range(count)},
        model=ScriptedModel([tool_call("mcp__s__run", code="say('queried')")]),
        allowed_tools=["mcp__s"],
        stderr=print,
        close_grace=600,
    )

    async def main():
        if moment == "queried":
            async for _ in query(prompt="Go.", options=options):
                pass
        async with open_host(options) as host:
            if moment in ("called", "flooded"):
                await host.call_tool("mcp__s__run", {"code": code})
            elif moment == "idle":
                print("idle")
                await trio.sleep_forever()
            elif moment == "computing":
                print("computing")
                while True:
                    pass

    try:
        trio.run(main)
    except BaseException as error:
        print("raised", repr(error))
"""


@pytest.mark.parametrize(
    "moment", ["starting", "idle", "computing", "called", "flooded", "queried", "EOF"]
)
async def test_ctrl_c(moment):
    async with python_process(HOST, moment, "1") as (process, heard):
        await heard.wait(moment)
        await heard.wait("pids")
        family = children(process.pid)
        process.send_signal(signal.SIGINT)
    assert heard.lines[-1] == "raised KeyboardInterrupt()"
    await wait_gone(*heard.pids, *family)


@pytest.mark.parametrize(
    ("number", "count"), [(signal.SIGKILL, 1), (signal.SIGTERM, 1), (signal.SIGKILL, 50)]
)
async def test_the_guard_clears_up_after_a_killed_host(number, count):
    async with python_process(HOST, "called", str(count)) as (process, heard):
        await heard.wait("called")
        await heard.wait("pids", count)
        family = children(process.pid)
        assert len(family) == count + 1
        assert all(map(is_running, heard.pids))
        process.send_signal(number)
    await wait_gone(*heard.pids, *family)
