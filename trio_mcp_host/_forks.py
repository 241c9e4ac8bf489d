"""Locks that make `os.fork` wait until our threads are at a safe point.

A forked child has only the thread that forked. Any lock that another thread held at that moment
stays locked in the child for ever. So our threads hold one of these locks while they import a
module or use SQLite, and a fork first waits for them, for a limited time.
"""

import os
import threading
from contextlib import suppress
from pathlib import Path

FORK_WAIT = 10.0  # The longest that a fork waits for a lock or a section, in seconds.


class ForkSafeLock:
    """A thread lock that `os.fork` waits for, so that a child never inherits half-done work."""

    def __init__(self) -> None:
        self._renew()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=lambda: self._lock.acquire(timeout=FORK_WAIT),
                after_in_parent=self.__exit__,
                after_in_child=self._renew,
            )

    def _renew(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        with suppress(RuntimeError):  # The lock is not held if the fork timed out waiting for it.
            self._lock.release()


class ForkSafeSection:
    """A block that many threads may be in at once, but that is empty during `os.fork`.

    A fork stops more threads from entering, and waits for those inside to leave.
    """

    def __init__(self) -> None:
        self._renew()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._wait_until_empty, after_in_child=self._renew)
        # `before` hooks run in reverse order, so a fork takes this lock before it waits.
        self._entrance = ForkSafeLock()

    def _renew(self) -> None:
        self._changed = threading.Condition()
        self._threads = 0

    def _wait_until_empty(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._threads, FORK_WAIT)

    def __enter__(self) -> None:
        with self._entrance, self._changed:
            self._threads += 1

    def __exit__(self, *exception: object) -> None:
        with self._changed:
            self._threads -= 1
            self._changed.notify_all()


# Held by any of our threads while it imports. Otherwise two threads in one package's import cycle
# could see a half-loaded module, and a forked child could wait for ever on a module's import lock.
importing = ForkSafeLock()
# The standard library has its own lock, so that its small modules do not queue behind large ones.
importing_stdlib = ForkSafeLock()
# Held while a database file is created. Closing any descriptor of a file drops all of the process's
# locks on that file, so no other thread may start to use it until we have closed ours.
_creating = ForkSafeLock()
# Entered while an SQLite connection is open. SQLite records its locks in memory, so a child forked
# at that time would find the file locked for ever. Since a fork waits for this section, code inside
# must wait only briefly for other programs.
sqlite_connections = ForkSafeSection()


def create_private_file(path: Path) -> None:
    """Create a database file that only the user can read, unless it exists. This blocks."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _creating, suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)
