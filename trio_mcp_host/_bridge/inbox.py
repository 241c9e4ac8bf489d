"""Waking an asyncio task from another thread, for less CPU than `call_soon_threadsafe` takes."""

import asyncio
import collections
import contextvars
import functools
import os
import weakref
from collections.abc import Callable


def waker(waiter: asyncio.Future[None]) -> Callable[[], None]:
    """A function by which any thread can wake `waiter`. Ask for it on the waiter's own loop."""
    loop = waiter.get_loop()
    try:
        return functools.partial((inboxes.get(id(loop)) or Inbox(loop)).put, waiter)
    except (AttributeError, NotImplementedError, OSError):  # No eventfd, as outside Linux.
        return functools.partial(soon, loop, wake, waiter)


def wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


def soon(loop: asyncio.AbstractEventLoop, function: Callable[..., object], *given: object) -> None:
    try:  # noqa: SIM105  # Outside Linux every call ends here, and `suppress` is slow.
        loop.call_soon_threadsafe(function, *given)
    except RuntimeError:  # The loop has closed.
        pass


class Inbox:
    """The waiters that one loop is to wake. It saves a tenth of the CPU of a call through `aio`.

    Only the loop and the unfinished calls refer to an inbox, so its descriptor closes after them.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.waiters = collections.deque[asyncio.Future[None]]()
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        weakref.finalize(self, os.close, self._bell).atexit = False
        # The loop keeps the context, which should not be the first caller's.
        contextvars.Context().run(loop.add_reader, self._bell, self._wake_all)
        inboxes[id(loop)] = self

    def put(self, waiter: asyncio.Future[None]) -> None:
        self.waiters.append(waiter)
        os.eventfd_write(self._bell, 1)

    def _wake_all(self) -> None:
        os.eventfd_read(self._bell)
        while self.waiters:
            wake(self.waiters.popleft())


inboxes = weakref.WeakValueDictionary[int, Inbox]()
