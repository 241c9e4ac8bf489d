"""How a job ended, for another thread to hear."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from .._errors import ClosedError

T = TypeVar("T")


class Outcome(Generic[T]):
    """Like `concurrent.futures.Future`, whose locks add 4% to the CPU of a call through `aio`.

    One thread settles it. Any thread may listen.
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
        if self.is_cancelled:
            raise ClosedError("the call was stopped, as what it belongs to has ended")
        if self._error is not None:
            raise self._error
        return self._value

    def when_done(self, listener: Callable[[], object]) -> None:
        self._listeners.append(listener)
        if self.is_done:
            self._announce()

    def block(self, limit: float = -1) -> None:
        """Block until it is done, or for `limit` seconds. Ctrl-C interrupts this."""
        lock = threading.Lock()
        lock.acquire()
        self.when_done(lock.release)
        lock.acquire(timeout=limit)

    def _announce(self) -> None:
        self.is_done = True
        while self._listeners:
            try:
                listener = self._listeners.pop(0)  # If two threads are here, only one gets each.
            except IndexError:
                return
            listener()
