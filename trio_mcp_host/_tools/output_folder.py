"""Writes a host's large results to files, and decides when those files are deleted.

`_calls/saved.py` decides which results are saved, and reads them back.
"""

import collections
import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeAlias

import trio

from .._concurrency import off_loop
from .._json import to_utf8

Files: TypeAlias = dict[str, int]  # One conversation's files: sizes by path, oldest first.

MAX_FINISHED = 8 * 2**20  # Bytes, for all ended conversations together.
MAX_OPEN = 256 * 2**20  # Bytes, for each open conversation.
# Seconds for which `release` and each step of `aclose` are shielded from cancellation.
RELEASE_WAIT = 0.03
CLOSE_WAIT = 1.0


class OutputFolder:
    """The folder for one host's saved results.

    With `keep_in`, the user's `output_dir`, no file is ever deleted. Otherwise a temporary folder
    is made at the first save, its size is capped, and it is deleted by `aclose`.

    `watch` is called with each temporary folder while that is still empty, so that the guard
    process can delete the folder if the host is killed.
    """

    def __init__(
        self, keep_in: Path | None, watch: Callable[[Path], Awaitable[None]] | None = None
    ) -> None:
        self._keep_in = keep_in
        self._watch = watch
        self._temporary: Path | None = None
        self._watched: Path | None = None
        self._owner = os.getpid()  # A fork must not delete its parent's files.
        self._finished: collections.deque[tuple[str, int]] = collections.deque()
        self._closed = False
        self._lock = trio.Lock()

    async def save(self, name: str, data: str | bytes, owned: Files, suffix: str = ".txt") -> str:
        """Write a file, add it to a conversation's `owned` files, and return its path."""
        async with self._lock:
            if self._closed:
                raise OSError("the host has closed")
            folder = await off_loop(self._make_folder)
            if self._watch and self._temporary != self._watched:
                await self._watch(folder)
                self._watched = folder
            return await off_loop(lambda: self._save(folder, name, suffix, data, owned))

    async def release(self, owned: Files) -> None:
        """Take over an ended conversation's files. The newest stay, for the application to read."""
        if self._keep_in or not owned:
            return
        self._finished.extend(list(owned.items()))
        owned.clear()
        # If this times out, the next `save` or `release` deletes the excess.
        with trio.move_on_after(RELEASE_WAIT, shield=True):
            await off_loop(self._trim_finished, abandon_on_cancel=True)

    async def aclose(self) -> None:
        self._closed = True
        with trio.move_on_after(CLOSE_WAIT, shield=True):
            async with self._lock:  # Wait for a save in progress, which may create the folder.
                pass
        if (folder := self._temporary) and self._owner == os.getpid():
            with trio.move_on_after(CLOSE_WAIT, shield=True):
                await off_loop(lambda: shutil.rmtree(folder, ignore_errors=True))

    # The methods below run in threads.

    def _make_folder(self) -> Path:
        if self._keep_in:
            self._keep_in.mkdir(mode=0o700, parents=True, exist_ok=True)
            return self._keep_in
        # If another program has deleted the folder, another user could create its old name. So the
        # new folder gets a new name.
        if not (self._temporary and self._temporary.is_dir()):
            self._temporary = Path(tempfile.mkdtemp(prefix="trio-mcp-host-")).absolute()
        return self._temporary

    def _save(self, folder: Path, name: str, suffix: str, data: str | bytes, owned: Files) -> str:
        """Write a file and return its path. In a temporary folder, delete old files for room."""
        data = to_utf8(data) if isinstance(data, str) else data
        if self._keep_in:
            return _write(folder, name, suffix, data)
        self._trim_finished()
        while sum(owned.values()) + len(data) > MAX_OPEN and _delete_oldest(owned):
            pass
        while True:
            try:
                path = _write(folder, name, suffix, data)
            except OSError as error:
                # To make room, delete ended conversations' files and then this conversation's own,
                # but never those of another open conversation.
                is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
                if not (is_full and (self._delete_finished() or _delete_oldest(owned))):
                    raise
            else:
                owned[path] = len(data)
                return path

    def _trim_finished(self) -> None:
        while sum(size for _, size in self._finished.copy()) > MAX_FINISHED:
            self._delete_finished()

    def _delete_finished(self) -> bool:
        try:
            path, _ = self._finished.popleft()
        except IndexError:
            return False
        _delete(path)
        return True


def _write(folder: Path, name: str, suffix: str, data: bytes) -> str:
    descriptor, path = tempfile.mkstemp(suffix, f"{name}-", folder)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
    except OSError:
        _delete(path)
        raise
    return path


def _delete_oldest(files: Files) -> bool:
    if path := next(iter(files), None):
        del files[path]
        _delete(path)
    return path is not None


def _delete(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
