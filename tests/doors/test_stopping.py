"""However an asyncio or a plain program ends, no real server outlives it."""

import signal

import pytest
import trio

from tests.host import test_stopping as on_trio
from tests.support import processes
from tests.support.doors import behind
from tests.support.processes import Heard, children, linux_only, python_process, wait_gone
from trio_mcp_host import aio

pytestmark = [linux_only, pytest.mark.slow]

busy_machine = on_trio.busy_machine


class HeardOnAsyncio(Heard):
    token = None

    def __call__(self, line):
        self.lines.append(line)
        self.token.run_sync_soon(self._more.unpark_all)


@pytest.fixture
async def heard():
    heard = HeardOnAsyncio()
    heard.token = trio.lowlevel.current_trio_token()
    return heard


for name in [
    "test_a_server_that_leaves_at_end_of_file_gets_no_signal",
    "test_kill_comes_last_and_takes_the_group",
    "test_cancelled_during_a_call",
    "test_an_exception_comes_out_bare",
    "test_a_cancellation_cuts_a_normal_close_short",
    "test_break_from_a_scoped_query",
    "test_break_from_a_bare_query",
    "test_a_bare_query_is_cancelled_during_a_call",
    "test_once_there_is_a_result_servers_get_their_time",
]:
    globals()[name] = behind(aio, modules=[on_trio, processes])(getattr(on_trio, name))


PROGRAM = """
    import asyncio, os, sys, time
    from pathlib import Path
    from tests.support.stdio_server import entry
    from trio_mcp_host import aio, sync
    from trio_mcp_host.testing import ScriptedModel, tool_call

    CALL = {"code": "say('called')"}
    options = aio.AgentOptions(
        mcp_servers={"s": entry("stubborn()")},
        model=ScriptedModel([tool_call("mcp__s__run", **CALL)]),
        allowed_tools=["mcp__s"],
        stderr=print,
        close_grace=600,
    )
    client = aio.AgentClient(options)

    def left():
        return [
            pid
            for task in os.listdir("/proc/self/task")
            for pid in Path(f"/proc/self/task/{task}/children").read_text().split()
        ]

    async def aio_query():
        async for _ in aio.query(prompt="Go.", options=options):
            pass

    async def aio_blocked():
        async with aio.open_host(options):
            await asyncio.sleep(0)
            print("called")
            time.sleep(600)

    def sync_query():
        for _ in sync.query(prompt="Go.", options=options):
            pass

    def sync_call():
        with sync.open_host(options) as host:
            host.call_tool("mcp__s__run", CALL)

    async def aio_left_open():
        await client.connect()

    def loop_left_open():
        loop = asyncio.new_event_loop()
        loop.run_until_complete(client.connect())
        loop.close()

    def sync_left_open():
        global kept
        kept = sync.query(prompt="Go.", options=options)
        next(kept)

    main = globals()[sys.argv[1]]
    try:
        asyncio.run(main()) if sys.argv[1].startswith("aio") else main()
    except BaseException as error:
        print("raised", repr(error))
    print("left", len(left()))
"""


@pytest.mark.parametrize("main", ["aio_query", "aio_blocked", "sync_query", "sync_call"])
async def test_ctrl_c(main):
    async with python_process(PROGRAM, main) as (process, heard):
        await heard.wait("called")
        family = children(process.pid)
        process.send_signal(signal.SIGINT)
        if main == "aio_blocked":  # `asyncio.run` takes the first for a cancellation.
            while not heard.starting("raised"):
                await trio.sleep(0.2)
                if not heard.starting("TERM"):
                    process.send_signal(signal.SIGINT)
    assert heard.lines[-2:] == ["raised KeyboardInterrupt()", "left 0"]
    await wait_gone(*heard.pids, *family)


@pytest.mark.parametrize(
    ("main", "left"), [("aio_left_open", 0), ("loop_left_open", 2), ("sync_left_open", 2)]
)
async def test_a_program_that_ends_with_a_host_open(main, left):
    """`asyncio.run` stops it on the way out. Otherwise, the interpreter's exit does."""
    async with python_process(PROGRAM, main) as (process, heard):
        await process.wait()
    # Two servers write to the same stream, and a line's end may come apart from its text.
    said = [line for line in heard.lines if line and not line.startswith(("pids", "EOF", "TERM"))]
    assert (process.returncode, said) == (0, [f"left {left}"])
    assert heard.pids
    await wait_gone(*heard.pids)


FORKING = """
    import os, warnings
    from trio_mcp_host import sync
    from trio_mcp_host.testing import FakeServer

    def echo(host):
        return host.call_tool("mcp__s__echo", {"text": "hi"}).content[0].text

    warnings.simplefilter("ignore", DeprecationWarning)  # Of a fork beside threads.
    with sync.open_host(sync.HostOptions(mcp_servers={"s": FakeServer()})) as host:
        if child := os.fork():
            os.waitpid(child, 0)
            print(echo(host))
        for use in [] if child else [
            echo,
            lambda host: host.tools,
            lambda host: host.search_tools("echo"),
            lambda host: host.watch().__enter__(),
            lambda host: sync.open_host(parent=host).__enter__(),
            lambda host: next(sync.query(prompt="Go.", host=host)),
            lambda host: sync.AgentClient(host=host).connect(),
        ]:
            try:
                use(host)
            except sync.ClosedError as error:
                print(error)
    with sync.open_host(sync.HostOptions(mcp_servers={"s": FakeServer()})) as host:
        print(echo(host))
"""


async def test_a_forked_worker_opens_its_own_host():
    async with python_process(FORKING) as (process, heard):
        await process.wait()
    assert ["before a fork" in line for line in heard.lines[:7]] == [True] * 7
    assert (heard.lines[7:], process.returncode) == (["hi"] * 3, 0)


FORKING_WITH_LOCKS_HELD = """
    import asyncio, faulthandler, gc, os, threading, warnings
    from trio_mcp_host import aio, sync
    from trio_mcp_host._bridge import thread
    from trio_mcp_host.testing import FakeServer

    async def on_loop(arguments):
        return "async"

    tools = [sync.tool("a", "", {})(on_loop), sync.tool("p", "", {})(lambda _: "plain")]
    options = lambda: sync.HostOptions(mcp_servers={"s": FakeServer(tools)})

    def use_a_host():
        with sync.open_host(options()) as host:
            print(*(host.call_tool(f"mcp__s__{name}").content[0].text for name in "ap"), flush=True)

    def fork():
        '''While another thread is starting the Trio thread, and handing it a job.'''
        held, release = threading.Event(), threading.Event()

        def hold():
            with thread._starting, thread.trio_thread().token._reentry_queue.lock:
                held.set()
                release.wait()

        threading.Thread(target=hold).start()
        held.wait()
        child = os.fork()
        release.set()
        return child

    async def forks(arguments):
        if child := os.fork():
            return str(os.waitpid(child, 0)[1])
        try:
            use_a_host()
        finally:
            os._exit(0)

    warnings.simplefilter("ignore", DeprecationWarning)  # Of a fork beside threads.
    use_a_host()
    with asyncio.Runner() as runner:
        left_open = runner.run(aio.open_host(options()).__aenter__())
        dropped = sync.open_host(options()).__enter__()
        if child := fork():
            os.waitpid(child, 0)
        else:
            faulthandler.dump_traceback_later(30, exit=True)
            del dropped
            gc.collect()
            use_a_host()
            os._exit(0)
    tools.append(sync.tool("forks", "", {})(forks))
    with sync.open_host(options()) as host:
        host.call_tool("mcp__s__forks")
"""


async def test_a_child_needs_no_lock_or_thread_of_its_parents():
    async with python_process(FORKING_WITH_LOCKS_HELD) as (process, heard):
        await process.wait()
    assert (heard.lines, process.returncode) == (["async plain"] * 3, 0)
