"""The guard, and the odd places where a host runs: with no shell, as PID 1, or beside a fork."""

import os
import signal
import textwrap

import pytest
import trio

from tests.support.processes import (
    PATIENCE,
    children,
    echo,
    is_running,
    linux_only,
    python_process,
    scripted_host,
    wait_gone,
)
from trio_mcp_host._transports import platform

pytestmark = [linux_only, pytest.mark.slow]


def host_that(then, before="", setup="stubborn()", **options):
    """A program that runs `then` inside a host with one server, and reports its children after."""
    return f"""
import ctypes, os, signal, trio
from tests.support.processes import children
from tests.support.stdio_server import entry
from trio_mcp_host import HostOptions, open_host
from trio_mcp_host._transports import platform

tell = platform.Guard._tell
platform.Guard._tell = lambda self, *words: (tell(self, *words), print("told", self._process.pid))
{before}

async def main():
    options = HostOptions(mcp_servers={{"s": entry({setup!r})}}, stderr=print, **{options})
    async with open_host(options):
{textwrap.indent(then, " " * 8)}
    print("left", len(children()))

trio.run(main)
"""


IDLE = "print('idle'); await trio.sleep_forever()"


async def test_with_no_shell_the_guard_is_python():
    source = host_that(IDLE, before="platform.GUARD_COMMANDS[0][0] = '/no/sh'")
    async with python_process(source) as (process, heard):
        await heard.wait("idle")
        await heard.wait("pids")
        family = children(process.pid)
        assert len(family) == 2
        process.kill()
    await wait_gone(*heard.pids, *family)


async def test_with_no_guard_at_all_servers_still_start(monkeypatch, caplog):
    monkeypatch.setattr(platform, "GUARD_COMMANDS", [["/no/sh"]])
    async with scripted_host() as host:
        assert await echo(host) == "hello"
    assert "servers may outlive a killed host" in caplog.text


async def test_a_guard_that_is_killed_is_replaced():
    async with python_process(host_that(IDLE)) as (process, heard):
        await heard.wait("idle")
        await heard.wait("pids")
        first = int(heard.starting("told")[0].split()[1])
        os.kill(first, signal.SIGKILL)
        await heard.wait("told", 2)
        family = children(process.pid)
        assert first not in family
        process.kill()
    await wait_gone(*heard.pids, *family)


async def test_a_host_that_inherits_orphans_leaves_no_zombie():
    like_pid_1 = "assert ctypes.CDLL(None).prctl(36, 1, 0, 0, 0) == 0  # PR_SET_CHILD_SUBREAPER"
    source = host_that("pass", before=like_pid_1, close_grace=0.01, term_grace=0.01)
    async with python_process(source) as (_, heard):
        await heard.wait("left")
    assert heard.starting("left") == ["left 0"]


FORK = """
import warnings; warnings.simplefilter("ignore", DeprecationWarning)  # It has threads.
if not (copy := os.fork()):
    os.close(1), os.close(2), signal.alarm(120), signal.pause()
print("forked", copy)
"""


@pytest.mark.parametrize("ending", ["closes", "is killed"])
async def test_a_fork_of_the_host_does_not_hide_its_end(ending):
    if ending == "closes":  # The server leaves only at end of file.
        source = host_that(FORK, setup="say('pids', os.getpid())", close_grace=10 * PATIENCE)
    else:
        source = host_that(FORK + IDLE)
    async with python_process(source) as (process, heard):
        await heard.wait("forked")
        copy = int(heard.starting("forked")[0].split()[1])
        try:
            await heard.wait("pids")
            await heard.wait("left" if ending == "closes" else "idle")
            process.kill()
            await wait_gone(*heard.pids)
            assert is_running(copy)
        finally:
            os.kill(copy, signal.SIGKILL)


FORK_DURING_SPAWN = """
import os, subprocess, threading, time, warnings
from tests.support.stdio_server import entry
from trio_mcp_host.sync import HostOptions, open_host

warnings.simplefilter("ignore", DeprecationWarning)  # It has threads.
is_spawning, fork_exec = threading.Event(), subprocess._fork_exec

def slowly(*arguments):
    is_spawning.set()
    time.sleep(0.25)
    return fork_exec(*arguments)

subprocess._fork_exec = slowly
with open_host(HostOptions(mcp_servers={"s": entry()}, startup_wait=0)) as host:
    assert is_spawning.wait(60)
    until_parent_exits, held = os.pipe()
    if not os.fork():
        os.close(held), os.read(until_parent_exits, 1), os._exit(0)
    print("status", host.wait_ready("s").status)
"""


async def test_a_fork_in_the_middle_of_a_spawn_does_not_hold_it_up():
    async with python_process(FORK_DURING_SPAWN) as (process, heard):
        await process.wait()
    assert heard.lines == ["status connected"]


SPAWN_DURING_FORK = """
import os, subprocess, threading, time, warnings

warnings.simplefilter("ignore", DeprecationWarning)  # It has threads.
is_forking, is_spawning, fork_exec = threading.Event(), threading.Event(), subprocess._fork_exec
# Hooks run in reverse order, so this one delays the fork after ours, as a slow import would.
os.register_at_fork(before=lambda: (is_forking.set(), is_spawning.wait(0.5)))

from tests.support.stdio_server import entry
from trio_mcp_host.sync import HostOptions, open_host

def slowly(*arguments):
    is_spawning.set()
    time.sleep(0.25)
    return fork_exec(*arguments)

subprocess._fork_exec = slowly
with open_host(HostOptions(mcp_servers={"s": entry()}, lazy=True, startup_wait=0)) as host:
    starter = threading.Thread(target=lambda: (is_forking.wait(), host.wait_ready("s")))
    starter.start()
    until_closed, to_copy = os.pipe()
    if not os.fork():
        os.close(to_copy), os.read(until_closed, 1), os._exit(0)
    starter.join(15)
    print("status", host.servers["s"].status)
    os.close(to_copy)
"""


async def test_no_spawn_begins_while_a_fork_is_under_way():
    async with python_process(SPAWN_DURING_FORK) as (process, heard):
        await process.wait()
    assert heard.lines == ["status connected"]


async def test_a_fork_that_stops_its_copy_of_the_host_leaves_the_parents_alone():
    then = """
import warnings; warnings.simplefilter("ignore", DeprecationWarning)  # It has threads.
ours = [*platform._children]
[server] = [process for process in ours if "trio-mcp-host-guard" not in process.args]
if not (copy := os.fork()):
    guard = next(o for o in __import__("gc").get_objects() if isinstance(o, platform.Guard))
    guard.release(server)
    next(guard.aclose().__await__(), None), os._exit(0)
os.waitpid(copy, 0)
await trio.sleep(0.25)
print("codes", [process.returncode for process in ours])
"""
    async with python_process(host_that(then, close_grace=0.01, term_grace=0.01)) as (_, heard):
        await heard.wait("left")
    assert heard.starting("codes") == ["codes [None, None]"]


@pytest.mark.parametrize(
    ("script", "advice"),
    [
        (b"#!/no/such/python\n", "check the interpreter on its #! line"),
        (b"#!/bin/sh\r\nexit\r\n", "and its line ends"),
        (b"console.log(1)\n", "give it a #! line"),
    ],
)
async def test_a_script_that_the_system_cannot_run(tmp_path, script, advice):
    await (path := trio.Path(tmp_path, "server")).write_bytes(script)
    await path.chmod(0o755)
    async with scripted_host(mcp_servers={"s": {"command": str(path)}}) as host:
        assert advice in host.servers["s"].error
