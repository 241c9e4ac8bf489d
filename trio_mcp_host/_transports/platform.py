"""This module has what differs between operating systems: pipes, process groups and the guard.

On POSIX each server starts in its own process group, so that one signal also reaches its children.
On Windows a job object does the same.

The guard is a small helper process that cleans up if the host is killed. It kills the servers and
the workers of code mode, and deletes the temporary folder of saved results and the sandboxes'
placeholder files. It is `/bin/sh` or, if there is no shell, Python. If neither starts, servers run
without a guard and a warning is logged. If the guard is killed, another is started: at once if a
stdio server is running, and otherwise when the next one starts.

An application may call `os.fork`, as `multiprocessing` does. The copy closes its end of the guard's
pipe and of the servers' stdin, so that it delays no shutdown. A fork also waits for any spawn that
is under way.
"""

import collections
import contextlib
import logging
import os
import re
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import trio

from .._concurrency import is_clock_mocked
from .._forks import FORK_WAIT
from .._net.pacing import Pacer
from .._values import original_environ

logger = logging.getLogger("trio_mcp_host")

READ_SIZE = 65536
# A killed process is usually gone in a millisecond. If it is huge or the machine is overloaded, we
# wait up to this long, since being late is better than leaving a zombie.
REAP_TIMEOUT = 0.5
TELL_TIMEOUT = 1.0  # For writing a folder's path to the guard.
SPAWN_TIME = 0.1  # How long a fork waits for a spawn of its own thread's event loop.
MAX_PLACEHOLDER_BYTES = 16384  # A quarter of the guard's pipe, which must not fill.
_PIPES: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)


async def reap(process: trio.Process) -> None:
    """Wait briefly for a process that has been killed, and close its pipes."""
    with trio.move_on_after(REAP_TIMEOUT, shield=True):
        await process.wait()
        await _reap_orphans(process.pid)
    for pipe in (process.stdin, process.stdout, process.stderr):
        if pipe is not None:
            close_pipe(pipe)


def shell_command(script: str) -> str | list[str]:
    """The command with which `Guard.spawn` has the system's shell run `script` as written."""
    if sys.platform == "win32":
        # One string, since `subprocess` would put a backslash before each quote in a list's item,
        # which cmd.exe does not understand. With /s it removes the outer quotes and no others.
        return f'"{os.environ.get("COMSPEC", "cmd.exe")}" /d /s /c "{script}"'
    return ["/bin/sh", "-c", script]


def kill(pid: int) -> None:
    with contextlib.suppress(OSError):  # On Windows, any signal ends a process at once.
        os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))


def close_pipe(pipe: trio.abc.AsyncResource) -> None:
    pipe.close()  # type: ignore[attr-defined]  # Trio's pipes have it on every platform.


# Linux's PR_SET_PDEATHSIG cannot do the guard's job: it fires when the spawning *thread* ends, and
# Trio spawns from worker threads. So the guard reads a pipe from the host, and cleans up when the
# pipe ends. The shell version is preferred, as it takes a tenth of Python's memory and start-up
# time, and survives a `killall python`.
#
# Each line on the pipe is a verb and a value. `add` and `drop` take a process id, which is negative
# for a group. `folder` takes the folder of saved results, and `hold` and `free` take a placeholder.
# Paths are sent with octal escapes, so the shell never interprets them. A placeholder is removed
# only if it is unedited and not in use, as in `sandbox/protected.py`.
_IN_SHELL = """
trap '' HUP INT TERM
targets=' ' folder= held=' '
while read -r verb value; do
    case $verb in
        add) targets="$targets$value ";;
        drop) targets="${targets%% $value *} ${targets#* $value }";;
        folder) folder=$(printf %b "$value");;
        hold) held="$held$value ";;
        free) held="${held%% "$value" *} ${held#* "$value" }";;
    esac
done
for target in $targets; do kill -s KILL -- "$target"; done
case ${folder##*/} in trio-mcp-host-*) PATH="/usr/bin:/bin:$PATH" rm -rf -- "$folder";; esac
PATH="/usr/bin:/bin:$PATH"
[ "$held" = ' ' ] || sleep 0.2
for value in $held; do
    path=$(printf %b "$value")
    [ "$(stat -c %Y -- "$path")" = 1 ] &&
        { flock -n 9 && { rmdir -- "$path" || rm -f -- "$path"; }; } 9< "$path"
done
"""
_IN_PYTHON = r"""
import contextlib, os, shutil, signal, sys
for name in {"SIGHUP", "SIGINT", "SIGTERM"} & {*dir(signal)}:
    signal.signal(getattr(signal, name), signal.SIG_IGN)
targets, folder = set(), ""
for verb, value in map(str.split, sys.stdin):
    if verb == "folder":
        folder = os.fsdecode(bytes(int(code, 8) for code in value.split("\\")[1:]))
    elif verb in ("add", "drop"):
        (targets.add if verb == "add" else targets.discard)(int(value))
for target in targets:
    with contextlib.suppress(OSError):
        os.kill(target, getattr(signal, "SIGKILL", signal.SIGTERM))
if os.path.basename(folder).startswith("trio-mcp-host-"):
    shutil.rmtree(folder, ignore_errors=True)
"""
GUARD_COMMANDS = [] if sys.platform == "win32" else [["/bin/sh", "-c", _IN_SHELL]]
if sys.executable and not hasattr(sys, "frozen"):  # For Windows, and an image that has no shell.
    GUARD_COMMANDS.append([sys.executable, "-I", "-S", "-c", _IN_PYTHON])
_GUARD_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "SYSTEMROOT")

# The processes that this process started. It is emptied in a fork, which must not signal them or
# write to them.
_children: weakref.WeakSet[trio.Process] = weakref.WeakSet()
_spawns: dict[threading.Event, int] = {}  # Spawns under way, with the thread of each one's loop.
_forks: dict[int, threading.Event] = {}  # Forks under way, by the thread that is forking.


async def _spawn(command: Sequence[str], **options: Any) -> trio.Process:
    """Start a process in a new session, waiting first for any fork that is under way."""
    while True:
        # Register the spawn before looking at `_forks`. A fork does the reverse, so at least one of
        # the two sees the other.
        _spawns[done := threading.Event()] = threading.get_ident()
        try:
            if not (forks := list(_forks.values())):
                process = await trio.lowlevel.open_process(
                    command, start_new_session=True, **options
                )
                _children.add(process)
                return process
        finally:
            _spawns.pop(done, None)
            done.set()
        # Use a separate limiter: the fork waits for spawns that need the default one's threads.
        await trio.to_thread.run_sync(
            forks[0].wait, FORK_WAIT, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1)
        )


class _GuardProcess:
    """The platform-independent part of `Guard`. The process starts when it is first needed."""

    def __init__(self) -> None:
        self._process: trio.Process | None = None
        self._targets: set[int] = set()  # As for `kill`, a negative number is a group.
        self._folder: Path | None = None
        self._placeholders: collections.Counter[str] = collections.Counter()  # By escaped path.
        self._starting = trio.Lock()
        self._restarts = Pacer()

    async def watch_folder(self, folder: Path) -> None:
        """Have `folder` deleted if the host is killed. It takes the place of any earlier one."""
        if not is_clock_mocked():  # A `MockClock` would jump ahead while the process starts.
            self._folder = folder
            await self._start()
            async with self._starting:
                await self._tell_folder()

    @contextlib.asynccontextmanager
    async def watching(self, pid: int) -> AsyncIterator[None]:
        """Have the process `pid` killed if the host is killed during the block.

        This is for a process that a library started, and that so did not come from `Guard.spawn`.
        """
        if not is_clock_mocked():
            await self._start()
        self._targets.add(pid)
        self._tell("add", pid)
        try:
            yield
        finally:
            self._targets.remove(pid)
            self._tell("drop", pid)

    @contextlib.contextmanager
    def watching_placeholders(self, paths: Sequence[Path]) -> Iterator[None]:
        """Have a sandbox's placeholder files removed if the host is killed during the block.

        Paths past `MAX_PLACEHOLDER_BYTES` are not sent. The next sandbox removes those.
        """
        held, told = self._placeholders, []
        room = MAX_PLACEHOLDER_BYTES - sum(map(len, held))
        for path in paths:
            text = re.sub(rb"[^\w./-]", lambda m: b"\\0%03o" % m[0][0], os.fsencode(path)).decode()
            if text not in held:
                if (room := room - len(text)) < 0:
                    continue
                self._tell("hold", text)
            held[text] += 1
            told.append(text)
        try:
            yield
        finally:
            for text in told:
                held[text] -= 1
                if not held[text]:
                    del held[text]
                    self._tell("free", text)

    async def keep_alive(self) -> None:
        """Replace the guard if something kills it. Each server's task runs this."""
        while self._process and self._process in _children:
            await self._process.wait()
            await self._start()

    async def _start(self) -> None:
        """Start the guard unless it is running, and tell it everything that it must clean up."""
        async with self._starting:
            if old := self._process:
                if old not in _children or old.returncode is None:
                    return
                await reap(old)
                await self._restarts.wait()
            self._process = await _open_guard()
            for target in self._targets:
                self._tell("add", target)
            for text in self._placeholders:
                self._tell("hold", text)
            await self._tell_folder()

    def _tell(self, verb: str, target: int | str) -> None:
        if self._process and self._process.stdin:
            write_nowait(self._process.stdin, f"{verb} {target}\n".encode())

    async def _tell_folder(self) -> None:
        if self._folder and self._process and self._process.stdin:
            escaped = "".join(f"\\0{byte:o}" for byte in os.fsencode(self._folder))
            with trio.move_on_after(TELL_TIMEOUT), contextlib.suppress(trio.BrokenResourceError):
                await self._process.stdin.send_all(f"folder {escaped}\n".encode())

    async def aclose(self) -> None:
        process, self._process = self._process, None
        if process and process in _children:
            process.kill()
            await reap(process)


async def _open_guard() -> trio.Process | None:
    """Start the guard process. If that fails, log a warning and return `None`."""
    cause: str | None = "there is no interpreter for it"
    env = original_environ()
    for command in GUARD_COMMANDS:
        try:
            return await _spawn(
                [*command, "trio-mcp-host-guard"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={name: env[name] for name in _GUARD_VARIABLES if name in env},
                cwd=os.sep,
            )
        except OSError as error:
            cause = error.strerror
    logger.warning(
        "no guard could be started (%s): saved results and servers may outlive a killed host", cause
    )
    return None


if sys.platform != "win32":

    class Guard(_GuardProcess):
        """Starts servers, each in its own process group, and kills the groups if the host dies."""

        async def spawn(
            self,
            command: Sequence[str],
            env: Mapping[str, str],
            cwd: str | None,
            pass_fds: Sequence[int] = (),
        ) -> trio.Process:
            """Start a server in a process group of its own. The caller must `release` it."""
            await self._start()
            process = await _spawn(command, env=env, cwd=cwd, pass_fds=pass_fds, **_PIPES)
            self._targets.add(-process.pid)
            self._tell("add", -process.pid)
            return process

        def terminate(self, process: trio.Process) -> None:
            _signal_group(process, signal.SIGTERM)

        def release(self, process: trio.Process) -> None:
            """Kill what is left of the group, and forget it.

            Call this only once, since the system may give the group's number to another process.
            """
            _signal_group(process, signal.SIGKILL)
            self._targets.remove(-process.pid)
            self._tell("drop", -process.pid)

    def _wait_for_spawns() -> None:
        """Before a fork, wait for the spawns under way.

        The fork would inherit a spawn's pipes, and `Popen` would then wait until the fork exits. A
        spawn whose event loop is on the forking thread cannot finish now, so we wait only
        `SPAWN_TIME`, for its worker thread to do its part.
        """
        _forks[threading.get_ident()] = threading.Event()
        began = time.monotonic()
        for done, thread in list(_spawns.items()):
            limit = SPAWN_TIME if thread == threading.get_ident() else FORK_WAIT
            done.wait(began + limit - time.monotonic())

    def _resume_spawns() -> None:
        if fork := _forks.pop(threading.get_ident(), None):
            fork.set()

    def _let_go_after_fork() -> None:
        """In a fork, close the children's stdin, which they watch to see the host exit."""
        for process in _children:
            if isinstance(pipe := process.stdin, trio.lowlevel.FdStream) and pipe.fileno() >= 0:
                # Keep the descriptor valid, for a later close.
                with open(os.devnull, "wb") as nothing:
                    os.dup2(nothing.fileno(), pipe.fileno(), inheritable=False)
        _children.clear()
        _spawns.clear()
        _forks.clear()

    os.register_at_fork(
        before=_wait_for_spawns, after_in_parent=_resume_spawns, after_in_child=_let_go_after_fork
    )

    async def _reap_orphans(group: int) -> None:
        """Reap a killed server's children, which we inherit if we are PID 1 of a container."""

        def wait_for_all() -> None:
            with contextlib.suppress(ChildProcessError):
                while True:
                    os.waitpid(-group, 0)

        with contextlib.suppress(ChildProcessError):  # Raised unless we have inherited any.
            os.waitpid(-group, os.WNOHANG)  # noqa: ASYNC222  # It does not wait.
            await trio.to_thread.run_sync(wait_for_all, abandon_on_cancel=True)

    def _signal_group(process: trio.Process, number: int) -> None:
        # macOS answers EPERM for a group of zombies.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if process in _children:
                os.killpg(process.pid, number)

    # Trio's streams yield to the scheduler before each read and write, and that is most of the cost
    # of a small call. These two functions use the descriptor directly.

    def write_nowait(pipe: trio.abc.SendStream, data: bytes) -> int:
        """Write what fits at once, and return how much. Errors are left for `send_all` to find."""
        assert isinstance(pipe, trio.lowlevel.FdStream)
        try:
            return os.write(pipe.fileno(), data)
        except OSError:
            return 0

    async def read(pipe: trio.abc.ReceiveStream) -> bytes:
        assert isinstance(pipe, trio.lowlevel.FdStream)
        while True:
            await trio.lowlevel.wait_readable(pipe)
            try:
                return os.read(pipe.fileno(), READ_SIZE)
            except BlockingIOError:
                continue

else:
    import pywintypes  # type: ignore[import-untyped]
    import win32api  # type: ignore[import-untyped]
    import win32con  # type: ignore[import-untyped]
    import win32job  # type: ignore[import-untyped]

    class Guard(_GuardProcess):
        """Each server gets a job object, which Windows empties when its last handle closes."""

        def __init__(self) -> None:
            super().__init__()
            self._jobs: dict[int, pywintypes.HANDLEType] = {}

        async def spawn(
            self,
            command: Sequence[str],
            env: Mapping[str, str],
            cwd: str | None,
            pass_fds: Sequence[int] = (),
        ) -> trio.Process:
            program = "" if isinstance(command, str) else command[0]  # See `shell_command`.
            is_batch = program.lower().endswith((".cmd", ".bat"))
            if is_batch and any(set(argument) & set('"%&|<>^\r\n') for argument in command[1:]):
                raise OSError("cmd.exe would interpret the arguments; start the program directly")
            job = win32job.CreateJobObject(None, "")
            kind = win32job.JobObjectExtendedLimitInformation
            limits = win32job.QueryInformationJobObject(job, kind)
            flags = win32job.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
            limits["BasicLimitInformation"]["LimitFlags"] |= flags
            win32job.SetInformationJobObject(job, kind, limits)
            process = await trio.lowlevel.open_process(
                command, env=env, cwd=cwd, creationflags=subprocess.CREATE_NO_WINDOW, **_PIPES
            )
            self._jobs[process.pid] = job
            with contextlib.suppress(pywintypes.error):  # It may have exited already.
                rights = win32con.PROCESS_SET_QUOTA | win32con.PROCESS_TERMINATE
                handle = win32api.OpenProcess(rights, False, process.pid)
                win32job.AssignProcessToJobObject(job, handle)
            return process

        def terminate(self, process: trio.Process) -> None:
            win32job.TerminateJobObject(self._jobs[process.pid], 1)

        def release(self, process: trio.Process) -> None:
            self._jobs.pop(process.pid).Close()
            process.kill()

    async def _reap_orphans(group: int) -> None:
        await trio.lowlevel.checkpoint()

    def write_nowait(pipe: trio.abc.SendStream, data: bytes) -> int:
        return 0

    async def read(pipe: trio.abc.ReceiveStream) -> bytes:
        return bytes(await pipe.receive_some(READ_SIZE))
