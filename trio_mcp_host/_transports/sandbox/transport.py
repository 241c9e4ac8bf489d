"""This module starts a stdio server inside bubblewrap, and cleans up when the sandbox has ended."""

import contextlib
import ctypes
import os
import re
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import attrs
import trio

from ..._concurrency import off_loop
from ..._jsonrpc.failures import ConnectionLost
from ..._jsonrpc.transport import Receiver, ServerEndpoint
from .. import platform
from ..stdio import KILL_WAIT, StdioTransport, find_program
from . import packages, protected, seccomp
from .arguments import bubblewrap_options
from .network import Network
from .paths import is_within, real, refusal
from .plan import environment, make_plan
from .program import SYSTEM
from .watch import Watch

TIME_TO_FAIL = 1.0
_PIDFD_OPEN = 434  # The number of this system call, on every architecture that has a sandbox.
_INSTALL = "install bubblewrap 0.8 or later, as with `apt install bubblewrap`"
_ALLOW_NAMESPACES = (
    "allow unprivileged user namespaces: on Ubuntu 24.04 with an AppArmor profile for bwrap, and "
    "in a container through its security options"
)
# Patterns in bubblewrap's error messages, each with the advice to give.
_FIXES = {
    r"Unknown option|setuid": f"{_INSTALL}, not setuid",
    r"namespace|[ug]id map|loopback|mount proc|make / slave|pivot_root": _ALLOW_NAMESPACES,
    r"execvp": "check that it can be run, and add what it needs to sandbox.filesystem.allowRead",
}
_MISSING = re.compile(r"No such file|ENOENT|ModuleNotFound|Cannot find|Read-only file|EROFS")


class SandboxedTransport(StdioTransport):
    """A stdio transport whose process is bubblewrap, with the server inside.

    Two more tasks run beside the usual ones. One serves the sandbox's network. The other kills the
    sandbox if a protected file is replaced from outside, and the supervisor then starts a new one.
    """

    def __init__(self, endpoint: ServerEndpoint, peer: Receiver, guard: platform.Guard) -> None:
        super().__init__(endpoint, peer, guard)
        self._host_files = endpoint.host_files()
        self._held = contextlib.ExitStack()  # What must stay open until the sandbox has ended.
        # The file in which bubblewrap reports the id of the sandbox's first process.
        self._info: int | None = None
        self._network = Network(endpoint, guard, self._held)
        self._started = trio.Event()
        self._watch: Watch | None = None
        self._placeholders: list[Path] = []

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        with self._held:
            try:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._serve_network)
                    nursery.start_soon(self._end_if_protection_is_lost)
                    await super().run()
                    nursery.cancel_scope.cancel()
            finally:
                await self._network.end_launcher()
                with trio.move_on_after(KILL_WAIT, shield=True):
                    await self._wait_until_empty()
                if self._watch:
                    with trio.move_on_after(TIME_TO_FAIL, shield=True):
                        await off_loop(self._watch.close)

    @trio.lowlevel.enable_ki_protection
    async def _end_if_protection_is_lost(self) -> None:
        await self._started.wait()
        if self._watch:
            cause = await self._watch.wait()
            self._peer.close(ConnectionLost(f"its sandbox must be made again, as {cause}"))
            if self._process:
                self._kill(self._process)

    @trio.lowlevel.enable_ki_protection
    async def _serve_network(self) -> None:
        await self._started.wait()
        try:
            await self._network.serve()
        except ConnectionLost as lost:
            # If bubblewrap has failed, wait for its exit, which gives a better error.
            with trio.move_on_after(TIME_TO_FAIL):
                await self._ending.wait()
                return
            self._peer.close(lost)

    async def _start_process(self) -> trio.Process:
        if cache := packages.cache_for(self._endpoint.config, self._host_files.cache):
            await off_loop(partial(packages.prune, cache), abandon_on_cancel=True)
        with contextlib.ExitStack() as until_started:
            await self._network.start_launcher(until_started)
            command, descriptors = await off_loop(lambda: self._prepare(until_started))
            self._held.enter_context(self._guard.watching_placeholders(self._placeholders))
            # The entry's variables, such as LD_PRELOAD, must not reach bubblewrap itself.
            process = await self._guard.spawn(command, {}, os.sep, descriptors)
            self._started.set()
            return process

    def _prepare(self, until_started: contextlib.ExitStack) -> tuple[list[str], list[int]]:
        """Create what the sandbox needs, and return bubblewrap's command line and descriptors.

        The options are passed in a file with no name, because they hold the server's variables and
        any user can read a command line. This blocks.
        """
        config, settings = self._endpoint.config, self._endpoint.settings
        host_files = self._host_files
        if (machine := os.uname().machine) not in seccomp.MACHINES or sys.maxsize < 2**32:
            raise refusal(f"there is no sandbox for {machine}", "run it in a container")
        bubblewrap = _find_bubblewrap(settings.env.get("PATH", os.defpath))
        env = environment(config, settings)
        file = find_program(config.command, env, config.cwd)
        plan = make_plan(config, settings, host_files, Path(file))
        layout = plan.layout
        cache = packages.cache_for(config, host_files.cache)
        if cache and (files := packages.hold(cache, self._held)):
            layout = attrs.evolve(layout, mounted_from={packages.INSIDE: files})
        if packages.is_runner(config):
            env = packages.VARIABLES | env
        for folder in plan.folders:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path, text in plan.placeholders.items():
            if self._held.enter_context(protected.placeholder(path, text)):
                self._placeholders.append(path)
        if plan.protective_mounts or plan.configs or plan.copies:
            self._watch = Watch(plan.protective_mounts, plan.configs, plan.copies)

        self._info = info = _in_memory(b"", self._held)
        calls = _in_memory(seccomp.compile_filter(machine), until_started)
        network = self._network
        network.add_files(lambda content: _in_memory(content, until_started))
        options = [*bubblewrap_options(layout, env | network.variables), *network.options]
        passed = [calls, info, *network.descriptors]
        for path, content in plan.ignored.items():
            passed.append(descriptor := _in_memory(content, until_started))
            options += ["--file", str(descriptor), str(path)]
        options += ["--seccomp", str(calls), "--info-fd", str(info)]
        hidden = _in_memory(b"".join(os.fsencode(o) + b"\0" for o in options), until_started)
        command = [bubblewrap, "--args", str(hidden), "--", file, *config.args]
        return command, [hidden, *passed]

    def _explain_exit(self, code: int) -> ConnectionLost:
        """Add advice if bubblewrap itself failed, or if the server seems to lack a file."""
        stderr, _ = self.last_output()
        if code == 1 and stderr.startswith("bwrap: "):
            fixes = (fix for pattern, fix in _FIXES.items() if re.search(pattern, stderr))
            return refusal("its sandbox could not start", next(fixes, "check the sandbox's paths"))
        if code and _MISSING.search(stderr):
            return ConnectionLost(
                f"it exited with code {code}",
                kind="exited",
                exit_code=code,
                fix="if it lacks a file, add that to sandbox.filesystem.allowRead or allowWrite",
            )
        # Bubblewrap reports death by signal N as the code 128 + N, and our caller expects -N.
        return super()._explain_exit(128 - code if 128 < code <= 128 + 64 else code)

    async def _wait_until_empty(self) -> None:
        """Wait until every process in the sandbox has ended.

        The sandbox's first process has been killed by now, and the kernel ends it after all the
        others.
        """
        info = b"" if self._info is None else os.pread(self._info, 4096, 0)
        if found := re.search(rb'"child-pid": (\d+)', info):
            # Not `os.pidfd_open`, which conda-forge's Python lacks. -1 means that it is gone.
            if (first := ctypes.CDLL(None).syscall(_PIDFD_OPEN, int(found[1]), 0)) >= 0:
                self._held.callback(os.close, first)
                await trio.lowlevel.wait_readable(first)


def _find_bubblewrap(search_path: str) -> str:
    """Find `bwrap`. The system's comes first: no server wrote it, and AppArmor knows its path."""
    folders = [folder for folder in search_path.split(os.pathsep) if os.path.isabs(folder)]
    folders.sort(key=lambda folder: not is_within(real(folder), SYSTEM))
    if found := shutil.which("bwrap", path=os.pathsep.join(folders)):
        return found
    raise refusal("it must run in a sandbox, but bwrap is not on the PATH", _INSTALL)


def _in_memory(data: bytes, owner: contextlib.ExitStack) -> int:
    """Return the descriptor of a file that holds `data` and has no name. `owner` closes it."""
    if hasattr(os, "memfd_create"):
        file = owner.enter_context(open(os.memfd_create("sandbox"), "w+b"))  # noqa: SIM115
    else:  # A Python that was built for old kernels, such as conda-forge's.
        file = owner.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    file.write(data)
    file.flush()
    file.seek(0)
    return file.fileno()
