"""The result of a job, which one thread sets and other threads wait for."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from .._errors import ClosedError

T = TypeVar("T")


class Outcome(Generic[T]):
    """A value, an error or a cancellation that will be known later.

    Only one thread may set it, and any thread may listen for it. This is
    `concurrent.futures.Future` without the locks, which added 4% to the CPU time of a call through
    `aio`.
    """

    __slots__ = ("_error", "_listeners", "_value", "is_cancelled", "is_done")

    def __init__(self) -> None:
        self.is_done = self.is_cancelled = False
        self._error: BaseException | None = None
        self._listeners: list[Callable[[], object]] = []

    def set_result(self, value: T) -> None:
        self._value = value
        self._announce()

    def set_error(self, error: BaseException) -> None:
        self._error = error
        self._announce()

    def cancel(self) -> None:
        if not self.is_done:
            self.is_cancelled = True
            self._announce()

    def result(self) -> T:
        """Return the value or raise the error. A cancelled job raises `ClosedError`."""
        if self.is_cancelled:
            raise ClosedError("the call was stopped, as what it belongs to has ended")
        if self._error is not None:
            raise self._error
        return self._value

    def when_done(self, listener: Callable[[], object]) -> None:
        """Call `listener` once the outcome is set. It may be called in any thread."""
        self._listeners.append(listener)
        if self.is_done:
            self._announce()

    def block(self, limit: float = -1) -> None:
        """Block until the outcome is set, or for `limit` seconds. Ctrl-C interrupts this."""
        lock = threading.Lock()
        lock.acquire()
        self.when_done(lock.release)
        lock.acquire(timeout=limit)

    def _announce(self) -> None:
        self.is_done = True
        while self._listeners:
            try:
                listener = self._listeners.pop(0)  # Atomic, so no listener is called twice.
            except IndexError:
                return
            listener()
