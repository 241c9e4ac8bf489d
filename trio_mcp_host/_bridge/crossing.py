"""Sends a call to the Trio thread, and sends Trio's calls of the application's code back.

The two directions treat cancellation differently. When the application is cancelled, it cancels its
job on Trio and waits until that job has ended. So no server is left by the time the exception
propagates.

When Trio is cancelled, it cancels the callback's task and does not wait, because the application's
loop may be blocked or closed. The application waits briefly for those tasks itself, before its own
call returns.
"""

import abc
import asyncio
import collections
import contextlib
import contextvars
import functools
import inspect
import os
import sys
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import attrs
import trio

from .._concurrency import call_safely, hidden_nursery, logger
from .._context import callers_loop
from .._errors import ClosedError
from .._marks import is_on_trio
from .exits import as_failure
from .inbox import soon, wake, waker
from .outcome import Outcome
from .thread import STOP_LIMIT, TrioExecutor, TrioJob, in_trio_thread, trio_thread, wait_on_trio

T = TypeVar("T")

CALLBACK_GRACE = 0.25  # Seconds to wait for a cancelled callback. After that, it runs on alone.
OBSERVER_BACKLOG = 10_000  # Calls of `on_log` or `stderr` that may wait for a blocked loop.


class LoopJob(Outcome[T]):
    """A call of an async function on an asyncio loop, which Trio can start, stop and wait for.

    If `is_waited_for` is set, the application gives the job time to end before its own call
    returns.
    """

    def __init__(
        self, function: Callable[[], Awaitable[T]], loop: asyncio.AbstractEventLoop
    ) -> None:
        super().__init__()
        self.is_waited_for = self._is_stopping = False
        self._loop = loop
        try:
            loop.call_soon_threadsafe(self._start, function)  # The task gets our context.
        except RuntimeError:
            raise ClosedError("the event loop that this callback belongs to has closed") from None

    def stop(self) -> None:
        # Cancel one iteration of the loop later, so that the function always runs as far as its
        # first `await`, as it would on Trio. Otherwise a hook for a cancelled call might never run.
        if not self._is_stopping:  # A second `CancelledError` would cut its clean-up short.
            self.is_waited_for = self._is_stopping = True
            soon(self._loop, lambda: self._loop.call_soon(self._task.cancel))

    def _start(self, function: Callable[[], Awaitable[T]]) -> None:
        self._task = self._loop.create_task(self._run(function))
        self._task.add_done_callback(self._end)

    async def _run(self, function: Callable[[], Awaitable[T]]) -> T:
        # These two exceptions would end the asyncio loop itself, with all its other tasks.
        with as_failure((SystemExit, KeyboardInterrupt)):
            return await function()

    def _end(self, task: asyncio.Task[T]) -> None:
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        if error is None:
            self.set_result(task.result())
        elif isinstance(error, Exception):
            self.set_error(error)
        else:
            self.set_error(ClosedError(f"a callback was stopped by {type(error).__name__}"))


class Crossing(abc.ABC):
    """The link between one call of the application's and the Trio thread, in both directions.

    The logic is written once, as coroutines that suspend only in `wait` and `wait_shielded`.
    `AsyncioCrossing` really suspends there. `BlockingCrossing` blocks the thread instead, so that
    `block` can run the same coroutines without an event loop.
    """

    def __init__(self) -> None:
        self._callbacks: set[LoopJob[Any]] = set()

    @property
    @abc.abstractmethod
    def loop(self) -> asyncio.AbstractEventLoop:
        """The asyncio loop on which the application's async functions run."""

    @abc.abstractmethod
    def wait(self, outcome: Outcome[Any]) -> Awaitable[None]:
        """Return when `outcome` is done."""

    @abc.abstractmethod
    async def wait_shielded(self, outcome: Outcome[Any], limit: float) -> None:
        """Wait for `outcome` for at most `limit` seconds, even if the caller has been cancelled."""

    @abc.abstractmethod
    def _check_caller(self) -> None:
        """Raise `RuntimeError` if this kind of call cannot be made from the current thread."""

    @abc.abstractmethod
    def _can_wait(self) -> bool:
        """Whether the current thread may wait for Trio.

        The garbage collector can close a generator in any thread, including the Trio thread.
        """

    async def stop_with_loop(self, job: TrioJob[Any]) -> None:  # noqa: B027
        """Arrange for `job`, which holds a block open, to stop when the caller's loop ends."""

    # From the application to Trio

    def job(
        self, function: Callable[[], Awaitable[T]], executor: TrioExecutor | None = None
    ) -> TrioJob[T]:
        """Make a job that will call `function` in a copy of the caller's context variables."""
        self._check_caller()
        context = contextvars.copy_context()
        context.run(callers_loop.set, self.callback)
        return TrioJob(function, context, executor or trio_thread())

    async def run(
        self, function: Callable[[], Awaitable[T]], executor: TrioExecutor | None = None
    ) -> T:
        """Run `function` on Trio and return its result. If the caller is cancelled, stop it."""
        job = self.job(function, executor)
        try:
            job.start()  # Inside the `try`: it releases the GIL, so Ctrl-C often lands here.
            await self.wait(job)
        except BaseException as error:
            await self.stop(job, error)
            raise
        return job.result()

    async def stop(self, job: TrioJob[Any], cause: BaseException | None = None) -> None:
        """Cancel `job`, and wait for it and for the callbacks that it cancels."""
        job.stop()
        if not job.executor.is_from_before_fork and (
            not isinstance(cause, GeneratorExit) or self._can_wait()
        ):
            await self.wait_shielded(job, STOP_LIMIT)
            await self.wait_for_callbacks()

    async def wait_for_callbacks(self) -> None:
        """Give the callbacks that were cancelled `CALLBACK_GRACE` seconds in all to end."""
        deadline = time.monotonic() + CALLBACK_GRACE
        for job in list(self._callbacks):
            if job.is_waited_for and not self.loop.is_closed():
                await self.wait_shielded(job, max(0, deadline - time.monotonic()))

    # From Trio back to the application

    def callback(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the application's `function` in an async function that Trio can await."""
        return function if is_on_trio(function) else _WrappedCallback(function, self)

    def start_on_loop(self, function: Callable[[], Awaitable[T]]) -> LoopJob[T]:
        job = LoopJob(function, self.loop)
        self._callbacks.add(job)
        job.when_done(lambda: self._callbacks.discard(job))
        return job

    def cancel_callbacks(self) -> None:
        for job in list(self._callbacks):
            job.stop()

    async def call_application(self, function: Callable[[], Any]) -> Any:
        """From Trio, call `function` on the application's side and await its result."""

        async def call() -> Any:
            result = function()
            return await result if inspect.isawaitable(result) else result

        job = self.start_on_loop(call)
        try:
            await wait_on_trio(job)
        except BaseException:
            job.stop()
            raise
        return job.result()

    def wrap_trio_function(
        self, function: Callable[..., Any], executor: TrioExecutor
    ) -> Callable[..., Any]:
        """Wrap an async function of ours, such as `on_event`, so that a callback can call it."""

        async def cross(*arguments: Any) -> Any:
            return await AsyncioCrossing().run(functools.partial(function, *arguments), executor)

        return cross


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


@attrs.frozen
class _WrappedCallback:
    """An async function for Trio, which runs one of the application's functions on its loop.

    Two wrappers of equal functions are equal. A query may then repeat an option of its host without
    that counting as a new value.
    """

    _function: Callable[..., Any]
    _crossing: Crossing = attrs.field(eq=False, repr=False)

    def __getattr__(self, name: str) -> Any:
        if name != "__qualname__":  # The log uses this to name a callback that failed.
            raise AttributeError(name)
        return getattr(self._function, name)

    async def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        function, crossing = self._function, self._crossing
        if not any(map(inspect.iscoroutinefunction, (*arguments, *keywords.values()))):
            return await crossing.call_application(
                functools.partial(function, *arguments, **keywords)
            )
        # The callback is being given async functions of ours. Its calls of them run in this
        # nursery, so that they are cancelled with this call and cannot outlast it.
        async with hidden_nursery() as nursery:
            executor = TrioExecutor(trio.lowlevel.current_trio_token(), nursery)

            def wrap_trio_function(value: Any) -> Any:
                is_async = inspect.iscoroutinefunction(value)
                return crossing.wrap_trio_function(value, executor) if is_async else value

            keywords = {name: wrap_trio_function(value) for name, value in keywords.items()}
            call = functools.partial(function, *map(wrap_trio_function, arguments), **keywords)
            result = await crossing.call_application(call)
            nursery.cancel_scope.cancel()
        return result


@attrs.define
class Observer:
    """Wraps a callback such as `on_log`, whose result nobody waits for.

    Trio queues each call, and the application's loop makes the calls in order. If that loop is
    blocked and the queue fills up, the oldest calls are dropped.
    """

    _function: Callable[..., object]
    _name: str
    _crossing: Crossing = attrs.field(eq=False, repr=False)
    _calls: collections.deque[tuple[contextvars.Context, tuple[object, ...]]] = attrs.field(
        factory=lambda: collections.deque(maxlen=OBSERVER_BACKLOG), eq=False, repr=False
    )
    _is_scheduled: bool = attrs.field(default=False, eq=False, repr=False)

    def __call__(self, *arguments: object) -> None:
        self._calls.append((contextvars.copy_context(), arguments))
        if not self._is_scheduled:
            self._is_scheduled = True
            with contextlib.suppress(ClosedError):
                self._crossing.start_on_loop(self._deliver).is_waited_for = True

    async def _deliver(self) -> None:
        self._is_scheduled = False
        if len(self._calls) == OBSERVER_BACKLOG:
            logger.warning("the %s callback fell behind, and its oldest notes are lost", self._name)
        for _ in range(len(self._calls)):
            context, arguments = self._calls.popleft()
            context.run(call_safely, self._name, as_failure()(self._function), *arguments)


class AsyncioCrossing(Crossing):
    """The crossing for `aio`. Callbacks run on the event loop that first uses it."""

    _loop: asyncio.AbstractEventLoop | None = None

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        assert self._loop
        return self._loop

    def _check_caller(self) -> None:
        if not (loop := _running_loop()):
            raise RuntimeError(
                "this object belongs to asyncio. Under Trio, make it inside trio.run, or import"
                " from trio_mcp_host; with no event loop, import from trio_mcp_host.sync"
            )
        self._loop = self._loop or loop

    def _can_wait(self) -> bool:
        return _running_loop() is self._loop

    def wait(self, outcome: Outcome[Any]) -> asyncio.Future[None]:
        waiter = asyncio.get_running_loop().create_future()
        outcome.when_done(waker(waiter))
        return waiter

    async def wait_shielded(self, outcome: Outcome[Any], limit: float) -> None:
        waiter = self.wait(outcome)
        timer = waiter.get_loop().call_later(limit, wake, waiter)
        # Inside a cancelled AnyIO scope, as in Starlette, every wait would be cancelled again.
        anyio = sys.modules.get("anyio._backends._asyncio")
        try:
            with anyio.CancelScope(shield=True) if anyio else contextlib.nullcontext():
                await waiter
        finally:
            timer.cancel()

    async def stop_with_loop(self, job: TrioJob[Any]) -> None:
        # First clean up after any loop that was closed without `asyncio.run`.
        for loop in list(_open_jobs):
            if loop.is_closed() and (ended := _open_jobs.pop(loop, None)):
                for left in list(ended[1]):
                    left.stop()
        if self.loop not in _open_jobs:
            jobs: dict[TrioJob[Any], Crossing] = {}
            generator = _stop_with_loop(self.loop, jobs)
            _open_jobs[self.loop] = generator, jobs
            await generator.__aenter__()
        jobs = _open_jobs[self.loop][1]
        jobs[job] = self
        job.when_done(lambda: jobs.pop(job))


# For each loop: its `_stop_with_loop` generator, which must be kept alive, and its open jobs.
_open_jobs: dict[asyncio.AbstractEventLoop, tuple[object, dict[TrioJob[Any], Crossing]]] = {}


@contextlib.asynccontextmanager
async def _stop_with_loop(
    loop: asyncio.AbstractEventLoop, jobs: dict[TrioJob[Any], Crossing]
) -> AsyncIterator[None]:
    """Stop `jobs` when `asyncio.run` ends.

    asyncio has no hook for the end of a loop, but `asyncio.run` closes every open async generator.
    It does so after the application's tasks have ended, so their clean-up can still use a host.
    """
    try:
        yield
    finally:
        _open_jobs.pop(loop, None)
        left = jobs.copy()
        for job in left:
            job.stop()
        for job, crossing in left.items():
            await crossing.stop(job, sys.exception())


class BlockingCrossing(Crossing):
    """The crossing for `sync`.

    The application has no event loop. Its plain functions run in worker threads, and its async
    functions on an asyncio loop that we keep in a spare thread.
    """

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        return _spare_loop(os.getpid())  # Only the Trio thread can start it: no lock is needed.

    def _check_caller(self) -> None:
        if in_trio_thread():
            raise RuntimeError("a blocking call from the host's own thread would never return")
        if _on_spare_loop():
            raise RuntimeError(
                "a blocking call here would stop the loop that all async callbacks share; make it"
                " from a plain function, or with `await asyncio.to_thread(...)`"
            )

    def _can_wait(self) -> bool:
        return not in_trio_thread()

    async def wait(self, outcome: Outcome[Any]) -> None:
        await self.wait_shielded(outcome, -1)

    async def wait_shielded(self, outcome: Outcome[Any], limit: float) -> None:
        outcome.block(limit)

    async def call_application(self, function: Callable[[], Any]) -> Any:
        if inspect.iscoroutinefunction(function):
            return await super().call_application(function)
        # Use a new limiter each time. Functions that never return would otherwise fill Trio's
        # default limiter, which the host needs for its own work.
        [result] = await trio.to_thread.run_sync(
            # A decorated async function returns a coroutine, which Trio refuses unless it is boxed.
            as_failure()(lambda: [function()]),
            thread_name="callback",
            abandon_on_cancel=True,
            limiter=trio.CapacityLimiter(1),
        )
        return (
            await super().call_application(lambda: result)
            if inspect.isawaitable(result)
            else result
        )

    def wrap_trio_function(
        self, function: Callable[..., Any], executor: TrioExecutor
    ) -> Callable[..., Any]:
        awaitable = super().wrap_trio_function(function, executor)

        def cross(*arguments: Any) -> Any:
            if _on_spare_loop():
                return awaitable(*arguments)
            return block(BlockingCrossing().run(functools.partial(function, *arguments), executor))

        return cross


_SPARE_THREAD = "trio-mcp-host callbacks of {}"  # With the process id, as a fork copies names.


def _on_spare_loop() -> bool:
    return threading.current_thread().name == _SPARE_THREAD.format(os.getpid())


@functools.cache
def _spare_loop(process: int) -> asyncio.AbstractEventLoop:
    """Start the loop for the async callbacks of `sync`. A forked `process` gets a new one."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with contextlib.suppress(
                SystemExit, KeyboardInterrupt
            ):  # Raised by a callback's subtask.
                loop.run_forever()

    threading.Thread(target=run, name=_SPARE_THREAD.format(process), daemon=True).start()
    return loop


def block(steps: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine of a `BlockingCrossing` to its end. Such a coroutine never suspends."""
    try:
        steps.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("a blocking call was suspended")
