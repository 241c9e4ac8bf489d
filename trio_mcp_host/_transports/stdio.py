"""The stdio transport: the server is a child process, and each message is one line.

Separate tasks write the server's stdin, read its stdout and read its stderr, so that a full pipe
never blocks the others. A graceful stop closes stdin, then sends TERM, and then kills the server
and its children, with a time limit on each step.
"""

import contextlib
import errno
import logging
import os
import shutil
from collections.abc import Mapping

import trio

from .._concurrency import call_safely
from .._json import JsonObject
from .._jsonrpc.failures import ConnectionLost, too_large
from .._jsonrpc.framing import MAX_OVERRUN, JsonLines, Lines, Overflow
from .._jsonrpc.transport import Grace, QueueingTransport, Receiver, ServerEndpoint
from .._jsonrpc.wire import Unreadable, decode, encode, ends_with_a_message
from . import platform

logger = logging.getLogger("trio_mcp_host")

STDERR_KEPT = 8 * 1024
MAX_STDERR_LINE = 64 * 1024
# One read can hold 65,000 lines, and a deadline must not wait for them all.
LINES_PER_CHECKPOINT = 128
# After the first sign that a server has ended, how long to wait for its exit code and last output.
EXIT_WAIT = 0.1
# How long a server gets to read a cancellation before its stdin closes. Many servers drop unread
# input at end of file.
CANCELLATION_WAIT = 0.04
KILL_WAIT = 0.05  # How long to wait for the server's children to go once they are killed.
# How long to wait for a newline, since some servers end a message without one.
NEWLINE_WAIT = 0.02
# The queue key for the rest of a half-written message. No request has this id, so it cannot be
# withdrawn.
_REST = 0
# These errors come after the program's file has been found, so the system's text would mislead.
_SPAWN_FIXES = {
    errno.ENOENT: "the file is there, so check the interpreter on its #! line, and its line ends",
    errno.ENOEXEC: "give it a #! line, or make its interpreter the command",
}


class StdioTransport(QueueingTransport):
    """Starts a server's process, and exchanges messages with it over its pipes."""

    def __init__(self, endpoint: ServerEndpoint, peer: Receiver, guard: platform.Guard) -> None:
        super().__init__(endpoint, peer)
        self._guard = guard
        self._process: trio.Process | None = None
        self._released = False
        self._guarded = trio.CancelScope()
        self._stderr = b""
        self._stray_output = b""
        self._ending = trio.Event()  # Set at the first sign of the end: an exit or a closed pipe.
        self._stdout_closed = trio.Event()
        self._stderr_closed = trio.Event()

    # Ctrl-C must not land between starting the process and entering the `try` that cleans it up.
    # Nor may it end the tasks that a graceful stop needs. So these methods are protected, and Trio
    # delivers the `KeyboardInterrupt` to the main task instead.
    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        """Start the server and serve its pipes. However this ends, the process is killed."""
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
                nursery.start_soon(self._keep_guard)
                # End of file is not a reliable sign of an exit: a child of the server may keep the
                # pipe open.
                await process.wait()
                self._guarded.cancel()
                self._ending.set()
        finally:
            self._kill(process)
            await platform.reap(process)

    @trio.lowlevel.enable_ki_protection
    async def _keep_guard(self) -> None:
        """Keep the guard, which kills servers if the host dies, alive while this server runs."""
        with self._guarded:
            await self._guard.keep_alive()

    async def _spawn(self) -> trio.Process:
        """Start the process, or raise `ConnectionLost` with the reason."""
        config = self._endpoint.config
        if config.cwd and not os.path.isdir(config.cwd):  # noqa: ASYNC240  # One stat.
            raise ConnectionLost(f"its cwd {config.cwd!r} is not a folder", kind="cwd-not-found")
        try:
            return await self._start_process()
        except OSError as error:
            reason = f"{config.command!r} could not be started: {error.strerror or error}"
            fix = _SPAWN_FIXES.get(error.errno or 0)
            raise ConnectionLost(reason, kind="spawn-failed", fix=fix) from None

    async def _start_process(self) -> trio.Process:
        config = self._endpoint.config
        env = self._endpoint.settings.child_env(config)
        program = find_program(config.command, env, config.cwd)
        return await self._guard.spawn([program, *config.args], env, config.cwd)

    def _kill(self, process: trio.Process) -> None:
        if not self._released:
            self._released = True
            self._guard.release(process)

    def send(self, message: JsonObject, headers: Mapping[str, str], request: int | None) -> None:
        """Write the message at once if the writer task is idle, and queue whatever does not fit."""
        line = encode(message) + b"\n"
        written = 0
        if self._idle and self._process and self._process.stdin:
            written = platform.write_nowait(self._process.stdin, line)
        if not written:
            self._enqueue(request, line)
        elif written < len(line):
            self._enqueue(_REST, line[written:])

    @trio.lowlevel.enable_ki_protection
    async def _write(self, stdin: trio.abc.SendStream) -> None:
        with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            while True:
                _, line = await self._next_unsent()
                await stdin.send_all(line)
        self._ending.set()
        self._flushers.unpark_all()

    @trio.lowlevel.enable_ki_protection
    async def _read(self, stdout: trio.abc.ReceiveStream) -> None:
        """Pass each line of stdout to the peer, until end of file."""
        limit = self._endpoint.max_message_size
        messages = JsonLines(limit)
        newline_wait = NEWLINE_WAIT
        chunk = await platform.read(stdout)
        while chunk:
            for count, line in enumerate(messages.feed(chunk), 1):
                self._receive(line)
                newline_wait = NEWLINE_WAIT
                if not count % LINES_PER_CHECKPOINT:
                    await trio.lowlevel.checkpoint()
            if overrun := messages.overrun:
                if overrun > MAX_OVERRUN:
                    self._peer.close(too_large(int(limit)).as_drop())
                    break
                # This may be a whole message without its newline. If no more comes soon, try it as
                # it is.
                if chunk.rstrip().endswith(b"}"):
                    with trio.move_on_after(newline_wait):
                        chunk = await platform.read(stdout)
                        continue
                    if ends_with_a_message(messages.unfinished):
                        self._receive(*messages.flush())
                        newline_wait = NEWLINE_WAIT
                    else:  # Back off, or a message that trickles in would be parsed at every pause.
                        newline_wait *= 2
            chunk = await platform.read(stdout)
        else:
            # End of file. Drop a truncated last message, as the exit is the more useful error.
            for line in messages.flush():
                if isinstance(line, bytes) and not _is_cut_short(line):
                    self._receive(line)
        self._stdout_closed.set()
        self._ending.set()

    def _receive(self, line: bytes | Overflow) -> None:
        """Pass a line to the peer. If it held no message, keep it for `last_output`."""
        if not self._peer.receive(line) and isinstance(line, bytes) and line.strip():
            self._stray_output = (self._stray_output + line + b"\n")[-STDERR_KEPT:]

    @trio.lowlevel.enable_ki_protection
    async def _read_stderr(self, stderr: trio.abc.ReceiveStream) -> None:
        lines = Lines(MAX_STDERR_LINE)
        while chunk := await platform.read(stderr):
            self._stderr = (self._stderr + chunk)[-STDERR_KEPT:]
            await self._pass_on_stderr(lines, chunk)
        await self._pass_on_stderr(lines, b"\n")
        self._stderr_closed.set()

    async def _pass_on_stderr(self, lines: Lines, chunk: bytes) -> None:
        """Give each whole line of stderr, redacted, to the debug log and the `stderr` callback."""
        callback = self._endpoint.on_stderr
        if not callback and not logger.isEnabledFor(logging.DEBUG):
            return
        for count, line in enumerate(lines.feed(chunk), 1):
            # Show none of it: a secret cut in half would escape redaction.
            if isinstance(line, Overflow):
                text = "" if line.final else f"[a line over the limit of {MAX_STDERR_LINE} bytes]"
            else:
                text = self._endpoint.redact(line.decode(errors="replace").rstrip())
            if text:
                logger.debug("%r wrote to stderr: %r", self._endpoint.config.name, text)
                if callback:
                    call_safely("stderr", callback, text)
            if not count % LINES_PER_CHECKPOINT:
                await trio.lowlevel.checkpoint()

    @trio.lowlevel.enable_ki_protection
    async def _report_end(self, process: trio.Process) -> None:
        """Close the peer when the server ends, with its exit code if that arrives in time."""
        await self._ending.wait()
        await self._wait_until_gone(process, EXIT_WAIT)
        if (code := process.returncode) is None:
            self._peer.close(ConnectionLost("it closed its input or output"))
        else:
            self._peer.close(self._explain_exit(code))

    def _explain_exit(self, code: int) -> ConnectionLost:
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        return ConnectionLost(f"it {how}", kind="exited", exit_code=code)

    def last_output(self) -> tuple[str, str]:
        return _as_text(self._stderr), _as_text(self._stray_output)

    async def stop(self, grace: Grace) -> None:
        process = self._process
        if process is None or self._released:
            return
        assert process.stdin
        with trio.move_on_after(grace.close):
            with trio.move_on_at(self._peer.last_abandoned + CANCELLATION_WAIT):
                await process.wait()
            if not self._ending.is_set():
                await self._flush()
            platform.close_pipe(process.stdin)
            await process.wait()
        platform.close_pipe(process.stdin)
        self._guard.terminate(process)
        await self._wait_until_gone(process, grace.term)
        self._kill(process)
        await self._wait_until_gone(process, KILL_WAIT)

    async def _wait_until_gone(self, process: trio.Process, limit: float) -> None:
        """Wait up to `limit` seconds for the server and its children to exit.

        There is no way to wait for a process group, but the pipes close when its last member exits.
        """
        with trio.move_on_after(limit):
            await process.wait()
            await self._stdout_closed.wait()
            await self._stderr_closed.wait()


class UnconfinableTransport(StdioTransport):
    """Fails to start, for a server that must run in a sandbox on a system that has none."""

    async def _start_process(self) -> trio.Process:
        await trio.lowlevel.checkpoint()
        raise ConnectionLost(
            "it must run in a sandbox, and only Linux has one",
            kind="sandbox",
            fix="run the host on Linux, or turn the sandbox off and run the server in a container",
        )


def _as_text(kept: bytes) -> str:
    # Drop the first word, which may be the end of a secret that was cut.
    if len(kept) == STDERR_KEPT:
        kept = b"".join(kept.split(None, 1)[1:])
    return kept.decode(errors="replace").strip()


def _is_cut_short(data: bytes) -> bool:
    return any(isinstance(first, Unreadable) for first in decode(data)[:1])


def find_program(command: str, env: Mapping[str, str], cwd: str | None) -> str:
    """Find a command as a shell would, with the server's `PATH` and, on Windows, `PATHEXT`."""
    if os.path.dirname(command):
        path = os.path.join(cwd or "", command)
        if os.path.exists(path):
            return path  # If it is not executable, the attempt to start it reports that.
        found = shutil.which(path)
    else:
        folders = (os.path.join(cwd or "", folder) for folder in os.get_exec_path(env))
        found = shutil.which(command, path=os.pathsep.join(folders))
    if found is None:
        raise ConnectionLost(
            f"the command {command!r} was not found",
            kind="command-not-found",
            fix="install it or fix its path",
        )
    return found
