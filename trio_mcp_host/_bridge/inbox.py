"""Wakes an asyncio task from another thread, with less CPU than `call_soon_threadsafe`."""

import asyncio
import collections
import contextvars
import functools
import os
import weakref
from collections.abc import Callable


def waker(waiter: asyncio.Future[None]) -> Callable[[], None]:
    """Return a function by which any thread can wake `waiter`. Call this on the waiter's loop."""
    loop = waiter.get_loop()
    try:
        return functools.partial((inboxes.get(id(loop)) or Inbox(loop)).put, waiter)
    except (AttributeError, NotImplementedError, OSError):  # Only Linux has eventfd.
        return functools.partial(soon, loop, wake, waiter)


def wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


def soon(loop: asyncio.AbstractEventLoop, function: Callable[..., object], *given: object) -> None:
    """Call `function` on `loop` from any thread. Do nothing if the loop has closed."""
    try:  # noqa: SIM105  # `suppress` is slow, and outside Linux every call comes here.
        loop.call_soon_threadsafe(function, *given)
    except RuntimeError:  # The loop has closed.
        pass


class Inbox:
    """A queue of futures for one event loop to wake, and an eventfd that the loop watches.

    It saves a tenth of the CPU time of a call through `aio`. Only the loop and unfinished calls
    refer to an inbox, so its descriptor is closed once they are gone.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.waiters = collections.deque[asyncio.Future[None]]()
        self._eventfd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        weakref.finalize(self, os.close, self._eventfd).atexit = False
        # `add_reader` keeps the current context alive, so give it an empty one.
        contextvars.Context().run(loop.add_reader, self._eventfd, self._wake_all)
        inboxes[id(loop)] = self

    def put(self, waiter: asyncio.Future[None]) -> None:
        self.waiters.append(waiter)
        os.eventfd_write(self._eventfd, 1)

    def _wake_all(self) -> None:
        os.eventfd_read(self._eventfd)
        while self.waiters:
            wake(self.waiters.popleft())


inboxes = weakref.WeakValueDictionary[int, Inbox]()
