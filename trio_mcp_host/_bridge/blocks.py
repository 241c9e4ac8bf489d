"""Keeps an `async with` block open on Trio, on behalf of an application in another thread."""

import functools
import weakref
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar

import trio

from .._concurrency import needs_immediate_stop
from .._errors import ClosedError
from .crossing import Crossing
from .outcome import Outcome

T = TypeVar("T")


class Block(Generic[T]):
    """An `async with` block on Trio, which the application can enter and exit from any task.

    On Trio, a block must end in the task that entered it. So a Trio task of its own enters the
    block, and stays inside until it is told to leave. The block also ends when this object is
    garbage collected, when the event loop that opened it ends, and when the interpreter exits.
    """

    def __init__(
        self, crossing: Crossing, manager: Callable[[], AbstractAsyncContextManager[T]]
    ) -> None:
        self._crossing = crossing
        task = self._task = _BlockTask(manager)
        job = self._job = crossing.job(task.run)
        job.when_done(task.entered.cancel)
        job.when_done(crossing.cancel_callbacks)
        weakref.finalize(self, job.executor.soon, task.leave.set).atexit = False

    @property
    def has_ended(self) -> bool:
        return self._job.is_done

    async def enter(self) -> T:
        try:
            self._job.start(is_brief=False)
            await self._crossing.stop_with_loop(self._job)
            await self._crossing.wait(self._task.entered)
        except BaseException as error:
            await self._crossing.stop(self._job, error)
            raise
        if self._task.entered.is_cancelled:
            await self._crossing.wait_for_callbacks()
            self._job.result()
        return self._task.entered.result()

    async def exit(self, error: BaseException | None) -> None:
        """End the block on Trio in the same way as the application's block ended.

        After a cancellation or Ctrl-C, the block is cancelled, so its servers stop at once.
        Otherwise they get a normal close.
        """
        if self._job.executor.is_from_before_fork:
            return
        if (error is not None and needs_immediate_stop(error)) or not self._task.entered.is_done:
            await self._crossing.stop(self._job, error)
            return
        try:
            self._task.has_failed = error is not None
            self._job.executor.soon(self._task.leave.set)
            await self._crossing.wait(self._job)
        except BaseException as interruption:
            await self._crossing.stop(self._job, interruption)
            raise
        await self._crossing.wait_for_callbacks()
        if not (self._job.is_cancelled or self._task.is_reported):
            self._job.result()

    def guard(self, function: Callable[[], Awaitable[Any]]) -> Callable[[], Awaitable[Any]]:
        """Wrap a call on the block's object, so that it reports a crash of the block.

        On Trio, a crash in a background task cancels the code inside the block. That code is in
        another thread here, so the next call that it makes raises the error instead.
        """
        return functools.partial(self._task.call, function)

    def check_process(self) -> None:
        if self._job.executor.is_from_before_fork:
            raise ClosedError("this was opened before a fork; open another in this process")


class _BlockFailed(Exception):
    """Raised inside the block on Trio, in place of the error that ended the application's block."""


class _BlockTask(Generic[T]):
    """The Trio task that stays inside a `Block`.

    It must not refer to the `Block`, or a `Block` that the application drops would never be
    collected.
    """

    def __init__(self, manager: Callable[[], AbstractAsyncContextManager[T]]) -> None:
        self.entered: Outcome[T] = Outcome()
        self.leave = trio.Event()
        self.is_reported = False  # Whether a call has already raised the block's crash.
        self.has_failed = False  # Whether the application's block ended with an error.
        self._manager = manager
        self._is_cut_short = False  # Whether the block ended before it was told to leave.
        self._ended = trio.Event()
        self._crash: Exception | None = None

    async def run(self) -> None:
        try:
            async with self._manager() as value:
                self.entered.set_result(value)
                try:
                    await self.leave.wait()
                finally:
                    self._is_cut_short = not self.leave.is_set()
                if self.has_failed:
                    raise _BlockFailed
        except _BlockFailed:
            pass  # The real error is propagating in the application's thread.
        except Exception as error:
            self._crash = error
            raise
        finally:
            self._ended.set()

    async def call(self, function: Callable[[], Awaitable[Any]]) -> Any:
        """Await `function`. If it fails because the block crashed, raise the crash instead."""
        try:
            return await function()
        except Exception:
            if self._is_cut_short:
                await self._ended.wait()
            if not (self._is_cut_short and self._crash):
                raise
        self.is_reported = True
        raise self._crash
