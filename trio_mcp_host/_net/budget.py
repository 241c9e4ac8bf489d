"""This module shares the process's file descriptors among all the HTTP servers that it calls.

`max_connections` limits the calls to one server. But a hundred users who each have a private server
could still use up every descriptor, and then nothing works for anybody, not even opening a file. So
all calls together may take half of the descriptor limit, and idle connections an eighth.

Each server may always have one call under way, so that a flood of calls to some servers never stops
the others. For further calls, the servers take turns.
"""

import math
import sys
import weakref

import trio

if sys.platform != "win32":
    import resource

_of_this_run = trio.lowlevel.RunVar["Budget"]("budget")


def descriptor_limit() -> float:
    """Return the process's soft limit on open files, or infinity if it has none."""
    if sys.platform == "win32":
        return math.inf
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return math.inf if limit == resource.RLIM_INFINITY else limit


class Budget:
    """Counts the calls and idle connections of every host in one `trio.run`."""

    def __init__(self) -> None:
        self.calls = 0
        self.waiting: dict[Share, None] = {}  # The servers with queued calls, in order of turn.
        self.idle: weakref.WeakSet[object] = weakref.WeakSet()
        self._limit = math.inf

    @property
    def has_room_for_call(self) -> bool:
        return self.calls < self._limit / 2

    @property
    def has_room_for_idle(self) -> bool:
        return len(self.idle) < self._limit / 8

    @classmethod
    def current(cls) -> "Budget":
        try:
            budget = _of_this_run.get()
        except LookupError:
            _of_this_run.set(budget := cls())
        budget._limit = descriptor_limit()  # The application may have changed it.
        return budget


class Share:
    """One server's part of the budget. Each call to it runs inside `async with`."""

    def __init__(self) -> None:
        self._budget = Budget.current()
        self._calls = 0
        self._queue = trio.lowlevel.ParkingLot()

    async def __aenter__(self) -> None:
        if self._calls and not self._budget.has_room_for_call:
            self._budget.waiting.setdefault(self)
            await self._queue.park()  # `_admit_next` counts this call when it wakes the task.
        else:
            self._count(1)

    async def __aexit__(self, *exc_info: object) -> None:
        budget = self._budget
        self._count(-1)
        if not self._calls:
            self._admit_next()
        while budget.waiting and budget.has_room_for_call:
            next(iter(budget.waiting))._admit_next()

    def _admit_next(self) -> None:
        """Wake this server's oldest queued call, and send the server to the back of the line."""
        self._budget.waiting.pop(self, None)
        self._count(len(self._queue.unpark()))
        if self._queue:
            self._budget.waiting[self] = None

    def _count(self, change: int) -> None:
        self._calls += change
        self._budget.calls += change
