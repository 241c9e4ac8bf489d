"""Limits how many programs run at once, both in all and for each user.

A program takes its user's slot before it takes a shared slot. So a user who starts many programs
queues behind their own programs, and does not delay other users.
"""

import collections
import contextlib
from collections.abc import AsyncIterator, Hashable

import trio

from .._errors import CallError

MAX_WORKERS = 64  # In one Trio run.
MAX_FOR_ONE_USER = 8
MAX_WAIT = 60.0


class _Slots:
    """The semaphores of one Trio run. A user's semaphore is dropped when they have no programs."""

    def __init__(self) -> None:
        self.everybody = trio.Semaphore(MAX_WORKERS)
        self.users: dict[Hashable, trio.Semaphore] = {}
        self.programs = collections.Counter[Hashable]()  # By user: how many run or wait.


_slots = trio.lowlevel.RunVar[_Slots | None]("trio_mcp_host.worker_slots", None)


@contextlib.asynccontextmanager
async def slot_for(user: Hashable) -> AsyncIterator[None]:
    """Hold a slot while a program runs. Raises `CallError` if none is free within `MAX_WAIT`."""
    if not (slots := _slots.get()):
        _slots.set(slots := _Slots())
    own = slots.users.setdefault(user, trio.Semaphore(MAX_FOR_ONE_USER))
    slots.programs[user] += 1
    try:
        async with contextlib.AsyncExitStack() as held:
            with trio.move_on_after(MAX_WAIT) as wait:
                await held.enter_async_context(own)
                await held.enter_async_context(slots.everybody)
            if wait.cancelled_caught:
                problem = "The program did not run: too many are running. Try again later."
                raise CallError(problem, may_have_run=False)
            yield
    finally:
        slots.programs[user] -= 1
        if not slots.programs[user]:
            del slots.programs[user], slots.users[user]
