"""Watching real processes, by waiting for events. These checks read Linux's `/proc`."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import trio

from tests.support.outside import ROOT
from tests.support.stdio_server import entry
from trio_mcp_host import HostOptions, open_host

PATIENCE = 60  # No test measures time with this: it only turns a hang into a failure.

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def is_running(pid):
    """A zombie is not. An orphan stays one for as long as `init` pleases."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


def children(pid="self"):
    """Zombies included."""
    found = set()
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # The thread has ended.
            found.update(map(int, listing.read_text().split()))
    return found


def descriptors():
    """What each open descriptor refers to."""
    found = set()
    for link in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):  # The listing's own.
            found.add((link.name, os.readlink(link)))
    return found


def _pidfd_open(pid):
    """`os` lacks this in Pythons that were built for old kernels, such as conda-forge's."""
    descriptor = ctypes.CDLL(None, use_errno=True).syscall(434, pid, 0)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "pidfd_open")
    return descriptor


async def wait_gone(*pids):
    with trio.fail_after(PATIENCE):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError), open(_pidfd_open(pid)) as handle:  # noqa: ASYNC230
                await trio.lowlevel.wait_readable(handle)


@contextlib.contextmanager
def nothing_left():
    """Fails if the block leaves a child process, even a zombie, or a descriptor."""
    before = children(), descriptors()
    yield
    assert children() <= before[0], f"children are left: {children() - before[0]}"
    assert descriptors() <= before[1], f"descriptors are left: {descriptors() - before[1]}"


class Heard:
    """A `stderr` callback that keeps the lines, and can be waited on."""

    def __init__(self):
        self.lines = []
        self._more = trio.lowlevel.ParkingLot()

    def __call__(self, line):
        self.lines.append(line)
        self._more.unpark_all()

    def starting(self, word):
        return [line for line in self.lines if line.startswith(word)]

    async def wait(self, word, times=1):
        with trio.fail_after(PATIENCE):
            while len(self.starting(word)) < times:
                await self._more.park()

    @property
    def pids(self):
        return [int(pid) for line in self.starting("pids") for pid in line.split()[1:]]


@contextlib.asynccontextmanager
async def scripted_host(*setup, **options):
    """A host with one scripted server, `s`."""
    options = {"tool_timeout": PATIENCE, "mcp_servers": {"s": entry(*setup)}, **options}
    async with open_host(HostOptions(**options)) as host:
        yield host


async def run(host, code, server="s", **options):
    """Have a scripted server run `code`, and return the text that it answers with."""
    return text_of(await host.call_tool(f"mcp__{server}__run", {"code": code}, **options))


async def abandon(host, code):
    """Have `s` run `code`, and give up on the call once it has begun."""

    async def give_up(*progress):
        scope.cancel()
        await trio.lowlevel.checkpoint()

    begun = "send(method='notifications/progress', params={'progressToken': ID, 'progress': 0})"
    with trio.CancelScope() as scope:
        await run(host, f"{begun}; {code}", on_progress=give_up)
    assert scope.cancelled_caught


async def echo(host, text="hello", server="s"):
    return text_of(await host.call_tool(f"mcp__{server}__echo", {"text": text}))


def text_of(result):
    return "".join(block.text for block in result.content)


@contextlib.asynccontextmanager
async def python_process(source, *arguments):
    """Run `source` in a new interpreter. Yields the process, and a `Heard` of all its output."""
    heard = Heard()

    async def listen():
        rest = b""
        async for chunk in process.stdout:
            *lines, rest = (rest + chunk).split(b"\n")
            for line in lines:
                heard(line.decode())

    process = await trio.lowlevel.open_process(
        [sys.executable, "-u", "-W", "error", "-c", textwrap.dedent(source), *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        # A test run in the background would pass on that it ignores Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        with trio.fail_after(2 * PATIENCE):
            async with process.stdout, trio.open_nursery() as nursery:
                nursery.start_soon(listen)
                yield process, heard
    finally:
        process.kill()
        with trio.move_on_after(PATIENCE, shield=True):
            await process.wait()
