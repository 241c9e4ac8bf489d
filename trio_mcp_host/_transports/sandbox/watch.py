"""This module uses inotify to notice when a running sandbox no longer protects a file.

A mount is attached to a file, and not to its name. If the file is replaced from outside, as many
editors do when they save, the server finds the new file unprotected. Mounts cannot be added to a
running sandbox, so the transport ends the sandbox and a new one is made.

A sandbox with something to watch takes one inotify instance. Linux gives a user 128 by default.
"""

import contextlib
import ctypes
import errno
import os
import struct
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from pathlib import Path

import trio

from ..._concurrency import off_loop
from ..._jsonrpc.failures import ConnectionLost
from .paths import refusal
from .protected import copies_of, holds_secret, is_copy

_EVENT = struct.Struct("iIII")  # The watch, the kind, a cookie, and the length of the name.
_WRITTEN, _MOVED_FROM, _MOVED_TO, _DELETED, _OVERFLOW = 0x8, 0x40, 0x80, 0x200, 0x4000
_CREATED = 0x100
_REPLACED = _MOVED_FROM | _MOVED_TO | _DELETED
_READ_SIZE = 65536
_libc = ctypes.CDLL(None, use_errno=True)


class Watch:
    """Watches for three changes from outside, each of which calls for a new sandbox.

    - One of the `mounted` paths is replaced or deleted.
    - One of the `configs`, which the server may read, is saved with a secret in it.
    - A new copy appears of a hidden file. `copies` maps each such file to its known copies.
    """

    def __init__(
        self, mounted: Collection[Path], configs: Collection[Path], copies: Mapping[Path, set[Path]]
    ) -> None:
        """Start watching. This blocks."""
        self._mounted, self._configs = frozenset(mounted), frozenset(configs)
        self._copies = copies
        self._folders: dict[int, Path] = {}
        kinds = {path.parent: _REPLACED for path in mounted}
        kinds |= {path.parent: _REPLACED | _WRITTEN for path in configs}
        kinds |= {path.parent: kinds.get(path.parent, _REPLACED) | _CREATED for path in copies}
        self._descriptor = _checked(_libc.inotify_init1(os.O_CLOEXEC | os.O_NONBLOCK))
        try:
            for folder, kind in kinds.items():
                watch = _libc.inotify_add_watch(self._descriptor, os.fsencode(folder), kind)
                self._folders[_checked(watch)] = folder
            self._new_copies = [new for file in copies for new in copies_of(file) - copies[file]]
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Stop watching. This blocks for some milliseconds in the kernel."""
        os.close(self._descriptor)

    async def wait(self) -> str:
        """Wait for such a change, and return a clause that describes it."""
        while not self._new_copies:
            await trio.lowlevel.wait_readable(self._descriptor)
            saved = set()
            for path, kind in self._events():
                if path is None:
                    return "too many files changed at once to follow"
                if path in self._mounted and kind & _REPLACED:
                    return f"{str(path)!r} was replaced"
                if kind & (_CREATED | _MOVED_TO) and any(is_copy(path, f) for f in self._copies):
                    self._new_copies.append(path)
                if path in self._configs:
                    saved.add(path)
            for path in saved:
                if await off_loop(partial(holds_secret, path), abandon_on_cancel=True):
                    return f"{str(path)!r} may now hold a secret"
        return f"{str(self._new_copies[0])!r} has appeared, and must be hidden"

    def _events(self) -> Iterator[tuple[Path | None, int]]:
        """Yield the path and kind of each queued event. The path is None if events were lost."""
        data, at = b"", 0
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._descriptor, _READ_SIZE)
        while at < len(data):
            watch, kind, _, length = _EVENT.unpack_from(data, at)
            at += _EVENT.size + length
            name = os.fsdecode(data[at - length : at].rstrip(b"\0"))
            yield None if kind & _OVERFLOW else self._folders[watch] / name, kind


def _checked(result: int) -> int:
    if result < 0:
        raise _cannot_watch(ctypes.get_errno())
    return result


def _cannot_watch(code: int) -> ConnectionLost:
    fixes = {
        errno.EMFILE: "raise the sysctl fs.inotify.max_user_instances, or the descriptor limit",
        errno.ENOSPC: "raise the sysctl fs.inotify.max_user_watches",
    }
    return refusal(
        f"its sandbox cannot watch the files that it protects: {os.strerror(code)}",
        fixes.get(code, "check that the given folders can be read"),
    )
