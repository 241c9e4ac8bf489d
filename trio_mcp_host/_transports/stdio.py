"""A server that is a child process, with one message to a line."""

import contextlib
import logging
import os
import shutil
from collections.abc import Mapping

import trio

from .._support.callbacks import call_safely
from . import platform
from .base import Endpoint, Grace, QueueingTransport
from .faults import ConnectionLost, too_large
from .framing import ENDLESS, Lines
from .peer import Peer
from .wire import Message, encode, request_id

logger = logging.getLogger("trio_mcp_host")

STDERR_KEPT = 8 * 1024
LAST_WORDS = 0.1  # From the first sign of a server's end to the rest: exit code, output, stderr.
TIME_TO_READ = 0.04  # For a cancellation: many servers drop unread input at end of file.


class StdioTransport(QueueingTransport):
    def __init__(self, endpoint: Endpoint, peer: Peer, guard: platform.Guard) -> None:
        super().__init__(endpoint, peer)
        self._guard = guard
        self._process: trio.Process | None = None
        self._released = False
        self._stderr = b""
        self._stray_output = b""
        self._ending = trio.Event()
        self._stdout_closed = trio.Event()
        self._stderr_closed = trio.Event()

    # Ctrl-C must not fall between starting the process and taking charge of it.
    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        try:
            process = self._process = await self._spawn()
        except ConnectionLost as lost:
            self._peer.close(lost)
            return
        assert process.stdin and process.stdout and process.stderr
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._write, process.stdin)
                nursery.start_soon(self._read, process.stdout)
                nursery.start_soon(self._read_stderr, process.stderr)
                nursery.start_soon(self._report_end, process)
                # The pipe alone will not tell: a child of the server may hold it open.
                await process.wait()
                self._ending.set()
        finally:
            self._kill(process)
            await platform.reap(process)

    async def _spawn(self) -> trio.Process:
        config = self._endpoint.config
        env = self._endpoint.settings.child_env(config)
        if config.cwd and not os.path.isdir(config.cwd):  # noqa: ASYNC240  # One stat.
            raise ConnectionLost(f"its cwd {config.cwd!r} is not a folder")
        try:
            program = _find_program(config.command, env, config.cwd)
            return await self._guard.spawn([program, *config.args], env, config.cwd)
        except OSError as error:
            reason = f"{config.command!r} could not be started: {error.strerror or error}"
            raise ConnectionLost(reason) from None

    def _kill(self, process: trio.Process) -> None:
        if not self._released:
            self._released = True
            self._guard.release(process)

    def send(self, message: Message, headers: Mapping[str, str]) -> None:
        line = encode(message) + b"\n"
        written = 0
        if self._idle and self._process and self._process.stdin:
            written = platform.write_nowait(self._process.stdin, line)
        if not written:
            self._enqueue(request_id(message), line)
        elif written < len(line):
            self._enqueue(None, line[written:], droppable=False)

    async def _write(self, stdin: trio.abc.SendStream) -> None:
        with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            while True:
                _, line = await self._next_unsent()
                await stdin.send_all(line)
        self._ending.set()

    async def _read(self, stdout: trio.abc.ReceiveStream) -> None:
        limit = self._endpoint.max_message_size
        lines = Lines(limit)
        while chunk := await platform.read(stdout):
            for line in lines.feed(chunk):
                if not self._peer.receive(line) and isinstance(line, bytes) and line.strip():
                    self._stray_output = line[:STDERR_KEPT]
            if lines.overrun > ENDLESS:
                self._peer.close(ConnectionLost(too_large(limit)))
                break
        else:
            for line in lines.feed(b"\n"):
                self._peer.receive(line)
        self._stdout_closed.set()
        self._ending.set()

    async def _read_stderr(self, stderr: trio.abc.ReceiveStream) -> None:
        lines = Lines(STDERR_KEPT)
        while chunk := await platform.read(stderr):
            self._stderr = (self._stderr + chunk)[-STDERR_KEPT:]
            self._pass_on_stderr(lines, chunk)
        self._pass_on_stderr(lines, b"\n")
        self._stderr_closed.set()

    def _pass_on_stderr(self, lines: Lines, chunk: bytes) -> None:
        callback = self._endpoint.on_stderr
        if callback or logger.isEnabledFor(logging.DEBUG):
            for line in lines.feed(chunk):
                if isinstance(line, bytes) and line.strip():
                    text = self._endpoint.redact(line.decode(errors="replace").rstrip())
                    logger.debug("%r wrote to stderr: %r", self._endpoint.config.name, text)
                    if callback:
                        call_safely("stderr", callback, text)

    async def _report_end(self, process: trio.Process) -> None:
        await self._ending.wait()
        await self._wait_until_gone(process, LAST_WORDS)
        if process.returncode is None:
            reason = "it closed its input or output"
        elif process.returncode < 0:
            reason = f"it was killed by signal {-process.returncode}"
        else:
            reason = f"it exited with code {process.returncode}"
        self._peer.close(ConnectionLost(reason))

    def evidence(self) -> str:
        kept = self._stderr
        if len(kept) == STDERR_KEPT:  # The cut may have left the end of a secret.
            kept = b"".join(kept.split(None, 1)[1:])
        if kept.strip():
            return f"Its stderr ends:\n{kept.decode(errors='replace').strip()}"
        if self._stray_output:
            return f"Its output ends:\n{self._stray_output.decode(errors='replace').strip()}"
        return ""

    async def stop(self, grace: Grace) -> None:
        process = self._process
        if process is None or self._released:
            return
        assert process.stdin
        with trio.move_on_at(self._peer.last_abandoned + TIME_TO_READ):
            await process.wait()
        with trio.move_on_after(grace.close):
            if not self._ending.is_set():
                await self._flush()
            platform.close_pipe(process.stdin)
            await process.wait()
        platform.close_pipe(process.stdin)
        self._guard.terminate(process)
        await self._wait_until_gone(process, grace.term)
        self._kill(process)
        await self._wait_until_gone(process, platform.REAP_TIMEOUT)

    async def _wait_until_gone(self, process: trio.Process, limit: float) -> None:
        """Nothing can wait for a process group, but its pipes close with its last member."""
        with trio.move_on_after(limit):
            await process.wait()
            await self._stdout_closed.wait()
            await self._stderr_closed.wait()


def _find_program(command: str, env: Mapping[str, str], cwd: str | None) -> str:
    """Resolve as the server's own shell would: through its `PATH`, and `PATHEXT` on Windows."""
    if os.path.dirname(command):
        path = os.path.join(cwd or "", command)
        if os.path.exists(path):
            return path  # If it cannot be run, starting it says why.
        found = shutil.which(path)
    else:
        folders = (os.path.join(cwd or "", folder) for folder in os.get_exec_path(env))
        found = shutil.which(command, path=os.pathsep.join(folders))
    if found is None:
        raise ConnectionLost(f"the command {command!r} was not found; install it or fix its path")
    return found
