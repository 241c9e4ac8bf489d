"""This module makes a running gateway follow the edits of its users file.

Two things trigger a reload. A file watcher ends the streams and calls of a removed user even if no
request arrives, but it reports an edit a few tenths of a second late. So each request also compares
the file's `stat` with that of the last reload, and waits for a new reload if the two differ. A
request that arrives after an edit has been saved is therefore judged by the edited file.

That `stat` is made on the event loop only if the file is known to be on a local file system, where
the kernel answers from memory. Anywhere else it could hang, so it is made in a thread. Requests
wait at most `RELOAD_WAIT` for a slow disk, and are then judged by the users that were last read.

A read can fail though the file is good, as when the process is out of descriptors. So after a
failure, requests have the file read again, at most once in `RETRY_INTERVAL`.
"""

import contextlib
import logging
import math
import os
import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

import trio

from ..._concurrency import hidden_nursery, off_loop
from ..._errors import ConfigError

logger = logging.getLogger("trio_mcp_host")

RELOAD_WAIT = 2.0
RETRY_INTERVAL = 1.0

_LOCAL_FILE_SYSTEMS = "ext[234]|xfs|btrfs|zfs|f2fs|bcachefs|tmpfs|ramfs|overlay"


class _FileState(NamedTuple):
    """What one look at the file found. Two of these are compared to detect an edit."""

    version: object  # It changes with every edit, and is None for a missing file.
    target: str  # The path with its links resolved.
    is_local: bool


class Follower:
    """Calls `reload` after each edit of a file.

    `reload` returns once the edit is in force, or raises `ConfigError`.
    """

    def __init__(self, path: Path, reload: Callable[[], Awaitable[object]]) -> None:
        self._path = str(path)
        self._reload = reload
        self._applied = _FileState(None, self._path, is_local=False)
        self._check_wanted = trio.Event()
        self._next_check_done = trio.Event()
        self._checking_since = math.inf
        self._retry_at: float | None = None  # Set while the last reload is one that failed.

    async def catch_up(self) -> None:
        """Return once every edit that has been saved is in force, or the disk proves slow."""
        if self._applied.is_local and _version_of(self._path) == self._applied.version:
            if not self._is_retry_due():
                return
        # Counted from the start of a check that is under way, so a hung disk delays few requests.
        with trio.move_on_at(min(self._checking_since, trio.current_time()) + RELOAD_WAIT):
            await self._check()

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        """If the watcher fails, so does the gateway: a removed user's streams would stay open."""
        stopping = trio.Event()
        async with hidden_nursery() as nursery:
            nursery.start_soon(self._watch, stopping)
            task_status.started()
            try:
                await self._check_when_wanted()
            finally:
                stopping.set()  # A cancellation does not reach the watcher's thread.

    async def _check(self) -> None:
        """Wait for a check that starts after this call. Concurrent callers share that check."""
        self._check_wanted.set()
        await self._next_check_done.wait()

    async def _check_when_wanted(self) -> None:
        while True:
            await self._check_wanted.wait()
            done, self._checking_since = self._next_check_done, trio.current_time()
            self._check_wanted, self._next_check_done = trio.Event(), trio.Event()
            state = await off_loop(self._inspect, abandon_on_cancel=True)
            if state != self._applied or self._is_retry_due():
                await self._apply(state)
            self._checking_since = math.inf
            done.set()

    def _is_retry_due(self) -> bool:
        return self._retry_at is not None and trio.current_time() >= self._retry_at

    async def _apply(self, state: _FileState) -> None:
        try:
            await self._reload()
        except ConfigError as error:
            if state != self._applied:
                logger.error("the users stay as they were: %s", error)
            self._retry_at = trio.current_time() + RETRY_INTERVAL
        else:
            self._retry_at = None
        self._applied = state

    def _inspect(self) -> _FileState:
        if (version := _version_of(self._path)) == self._applied.version:
            return self._applied
        target = os.path.realpath(self._path)
        return _FileState(version, target, _is_local(self._path) and _is_local(target))

    async def _watch(self, stopping: trio.Event) -> None:
        """Check the file whenever the operating system reports a change in its folder."""
        from watchfiles import awatch

        await self._check()
        # Editors save by replacing the file, so the watch is on its folder, and on the folder of
        # its target if it is a link. The watch starts again when the link is pointed elsewhere.
        while not stopping.is_set():
            target = self._applied.target
            edits = awatch(
                *{os.path.dirname(self._path), os.path.dirname(target)},
                watch_filter=None,
                stop_event=stopping,
                debounce=100,
                rust_timeout=0,
                recursive=False,
                ignore_permission_denied=True,
            )
            self._check_wanted.set()  # For an edit that was saved before the watch began.
            async with contextlib.aclosing(edits):
                async for _ in edits:
                    await self._check()
                    if self._applied.target != target:
                        break


def _version_of(path: str) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns, status.st_mtime_ns, status.st_size


def _is_local(path: str) -> bool:
    """Whether Linux's table of mounts puts `path` on a local file system. False elsewhere."""
    try:
        mounts = [line.split() for line in Path("/proc/self/mounts").read_bytes().splitlines()]
    except OSError:
        return False
    kinds = {os.fsdecode(m[1]).replace(r"\040", " "): os.fsdecode(m[2]) for m in mounts}
    kind = next((kinds[str(p)] for p in (Path(path), *Path(path).parents) if str(p) in kinds), "")
    return bool(re.fullmatch(_LOCAL_FILE_SYSTEMS, kind))
