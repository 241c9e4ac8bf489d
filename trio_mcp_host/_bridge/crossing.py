"""One call's way to the Trio thread, and the way back for the application's code that it brings.

The two directions are not alike. The application waits for Trio: when it is cancelled, it cancels
the job and stays until that has ended, so nothing is left when its exception goes on. Trio never
waits for the application: it cancels a callback's task and moves on, since that loop may be blocked
or gone. The application then waits for those tasks itself, on its way out.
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

from .._concurrency import call_safely, callers_loop, hidden_nursery, logger
from .._errors import ClosedError
from .._marks import is_on_trio
from .exits import as_failure
from .inbox import soon, wake, waker
from .outcome import Outcome
from .thread import STOP_LIMIT, Place, TrioJob, in_trio_thread, trio_thread, wait_on_trio

T = TypeVar("T")

CALLBACK_GRACE = 0.25  # For a cancelled callback to end. One that takes longer is left to it.
OBSERVER_BACKLOG = 10_000


class LoopJob(Outcome[T]):
    """An async function that runs as an asyncio task: the counterpart of a `TrioJob`."""

    def __init__(
        self, function: Callable[[], Awaitable[T]], loop: asyncio.AbstractEventLoop
    ) -> None:
        super().__init__()
        self.is_waited_for = self._is_stopping = False
        self._loop = loop
        try:
            loop.call_soon_threadsafe(self._start, function)  # It copies our context.
        except RuntimeError:
            raise ClosedError("the event loop that this callback belongs to has closed") from None

    def stop(self) -> None:
        # As on Trio, a function that was called runs as far as its first wait: a hook that hears
        # of a cancellation is not lost because the loop was slow to start it.
        if not self._is_stopping:  # A second `CancelledError` would cut its clean-up short.
            self.is_waited_for = self._is_stopping = True
            soon(self._loop, lambda: self._loop.call_soon(self._task.cancel))

    def _start(self, function: Callable[[], Awaitable[T]]) -> None:
        self._task = self._loop.create_task(self._run(function))
        self._task.add_done_callback(self._end)

    async def _run(self, function: Callable[[], Awaitable[T]]) -> T:
        # asyncio lets these two out of its loop, which would stop every other task as well.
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
    """The logic of both doors. Its coroutines suspend only if `wait` does."""

    def __init__(self) -> None:
        self._callbacks: set[LoopJob[Any]] = set()

    @property
    @abc.abstractmethod
    def loop(self) -> asyncio.AbstractEventLoop:
        """Where the application's async functions run."""

    @abc.abstractmethod
    def wait(self, outcome: Outcome[Any]) -> Awaitable[None]:
        """Return when `outcome` is done."""

    @abc.abstractmethod
    async def linger(self, outcome: Outcome[Any], limit: float) -> None:
        """As `wait`, for a caller that may have been cancelled already, and for `limit` seconds."""

    @abc.abstractmethod
    def _enter(self) -> None:
        """Check that the caller is where this door expects it to be."""

    @abc.abstractmethod
    def _can_wait(self) -> bool:
        """The collector closes a generator in whichever thread it happens to run."""

    async def keep(self, job: TrioJob[Any]) -> None:  # noqa: B027
        """`job` holds something open. Stop it if its caller's event loop ends."""

    # From the application to Trio

    def job(self, function: Callable[[], Awaitable[T]], place: Place | None = None) -> TrioJob[T]:
        """A job, not yet started, that will call `function` in a copy of the caller's context."""
        self._enter()
        context = contextvars.copy_context()
        context.run(callers_loop.set, self.callback)
        return TrioJob(function, context, place or trio_thread())

    async def run(self, function: Callable[[], Awaitable[T]], place: Place | None = None) -> T:
        job = self.job(function, place)
        try:
            job.start()  # Ctrl-C often lands here, where this thread has let go of the GIL.
            await self.wait(job)
        except BaseException as error:
            await self.stop(job, error)
            raise
        return job.result()

    async def stop(self, job: TrioJob[Any], cause: BaseException | None = None) -> None:
        """Cancel `job`, and wait for it and for the callbacks that it cancels."""
        job.stop()
        if not job.place.is_inherited and (
            not isinstance(cause, GeneratorExit) or self._can_wait()
        ):
            await self.linger(job, STOP_LIMIT)
            await self.settle()

    async def settle(self) -> None:
        deadline = time.monotonic() + CALLBACK_GRACE
        for job in list(self._callbacks):
            if job.is_waited_for and not self.loop.is_closed():
                await self.linger(job, max(0, deadline - time.monotonic()))

    # From Trio back to the application

    def callback(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """What Trio awaits in place of the application's `function`."""
        return function if is_on_trio(function) else _Callback(function, self)

    def start_on_loop(self, function: Callable[[], Awaitable[T]]) -> LoopJob[T]:
        job = LoopJob(function, self.loop)
        self._callbacks.add(job)
        job.when_done(lambda: self._callbacks.discard(job))
        return job

    def cancel_callbacks(self) -> None:
        for job in list(self._callbacks):
            job.stop()

    async def run_back(self, function: Callable[[], Any]) -> Any:
        """On Trio: have the application call `function`, and await what that returns."""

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

    def lend(self, ours: Callable[..., Any], place: Place) -> Callable[..., Any]:
        """An async function of ours, such as `on_event`, in a form that a callback can call."""

        async def cross(*arguments: Any) -> Any:
            return await AsyncioCrossing().run(functools.partial(ours, *arguments), place)

        return cross


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


@attrs.frozen
class _Callback:
    # Equal functions make equal callbacks, so that a query may repeat its host's options.
    _function: Callable[..., Any]
    _crossing: Crossing = attrs.field(eq=False, repr=False)

    def __getattr__(self, name: str) -> Any:
        if name != "__qualname__":  # By which a log names a callback that failed.
            raise AttributeError(name)
        return getattr(self._function, name)

    async def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        function, crossing = self._function, self._crossing
        if not any(map(inspect.iscoroutinefunction, (*arguments, *keywords.values()))):
            return await crossing.run_back(functools.partial(function, *arguments, **keywords))
        # What it calls in turn runs here, in our cancel scope, and cannot outlast this call.
        async with hidden_nursery() as nursery:
            place = Place(trio.lowlevel.current_trio_token(), nursery)

            def lend(value: Any) -> Any:
                is_async = inspect.iscoroutinefunction(value)
                return crossing.lend(value, place) if is_async else value

            keywords = {name: lend(value) for name, value in keywords.items()}
            call = functools.partial(function, *map(lend, arguments), **keywords)
            result = await crossing.run_back(call)
            nursery.cancel_scope.cancel()
        return result


@attrs.define
class Observer:
    """What Trio calls in place of a plain function whose result nobody waits for.

    It passes notes to the loop in order. While that is blocked, a flood loses its oldest.
    """

    _function: Callable[..., object]
    _name: str
    _crossing: Crossing = attrs.field(eq=False, repr=False)
    _notes: collections.deque[tuple[contextvars.Context, tuple[object, ...]]] = attrs.field(
        factory=lambda: collections.deque(maxlen=OBSERVER_BACKLOG), eq=False, repr=False
    )
    _is_due: bool = attrs.field(default=False, eq=False, repr=False)

    def __call__(self, *arguments: object) -> None:
        self._notes.append((contextvars.copy_context(), arguments))
        if not self._is_due:
            self._is_due = True
            with contextlib.suppress(ClosedError):
                self._crossing.start_on_loop(self._deliver).is_waited_for = True

    async def _deliver(self) -> None:
        self._is_due = False
        if len(self._notes) == OBSERVER_BACKLOG:
            logger.warning("the %s callback fell behind, and its oldest notes are lost", self._name)
        for _ in range(len(self._notes)):
            context, arguments = self._notes.popleft()
            context.run(call_safely, self._name, as_failure()(self._function), *arguments)


class AsyncioCrossing(Crossing):
    """For `aio`. It belongs to the loop that first uses it."""

    _loop: asyncio.AbstractEventLoop | None = None

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        assert self._loop
        return self._loop

    def _enter(self) -> None:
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

    async def linger(self, outcome: Outcome[Any], limit: float) -> None:
        waiter = self.wait(outcome)
        timer = waiter.get_loop().call_later(limit, wake, waiter)
        # One of AnyIO's cancel scopes, as in Starlette, would cancel us again at each wait.
        anyio = sys.modules.get("anyio._backends._asyncio")
        try:
            with anyio.CancelScope(shield=True) if anyio else contextlib.nullcontext():
                await waiter
        finally:
            timer.cancel()

    async def keep(self, job: TrioJob[Any]) -> None:
        for loop in list(_keepers):
            if loop.is_closed() and (ended := _keepers.pop(loop, None)):  # Not by `asyncio.run`.
                for left in list(ended[1]):
                    left.stop()
        if self.loop not in _keepers:
            jobs: dict[TrioJob[Any], Crossing] = {}
            keeper = _stop_with_loop(self.loop, jobs)
            _keepers[self.loop] = keeper, jobs
            await keeper.__aenter__()
        jobs = _keepers[self.loop][1]
        jobs[job] = self
        job.when_done(lambda: jobs.pop(job))


_keepers: dict[asyncio.AbstractEventLoop, tuple[object, dict[TrioJob[Any], Crossing]]] = {}


@contextlib.asynccontextmanager
async def _stop_with_loop(
    loop: asyncio.AbstractEventLoop, jobs: dict[TrioJob[Any], Crossing]
) -> AsyncIterator[None]:
    """asyncio has no hook for the end of a loop, but `asyncio.run` closes this generator.

    It does so after the application's tasks have ended, so their clean-up can still use a host.
    """
    try:
        yield
    finally:
        _keepers.pop(loop, None)
        left = jobs.copy()
        for job in left:
            job.stop()
        for job, crossing in left.items():
            await crossing.stop(job, sys.exception())


class BlockingCrossing(Crossing):
    """For `sync`. Plain functions run in worker threads, and async ones on a loop of our own."""

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        return _spare_loop(os.getpid())  # The Trio thread asks first, so no lock is needed.

    def _enter(self) -> None:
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
        await self.linger(outcome, -1)

    async def linger(self, outcome: Outcome[Any], limit: float) -> None:
        outcome.block(limit)

    async def run_back(self, function: Callable[[], Any]) -> Any:
        if inspect.iscoroutinefunction(function):
            return await super().run_back(function)
        # The default limiter is the host's own, and a function that never returns keeps its place.
        [result] = await trio.to_thread.run_sync(
            # In a list, since Trio would refuse a bare coroutine, as a decorator returns.
            as_failure()(lambda: [function()]),
            thread_name="callback",
            abandon_on_cancel=True,
            limiter=trio.CapacityLimiter(1),
        )
        return await super().run_back(lambda: result) if inspect.isawaitable(result) else result

    def lend(self, ours: Callable[..., Any], place: Place) -> Callable[..., Any]:
        awaitable = super().lend(ours, place)

        def cross(*arguments: Any) -> Any:
            if _on_spare_loop():
                return awaitable(*arguments)
            return block(BlockingCrossing().run(functools.partial(ours, *arguments), place))

        return cross


_SPARE_THREAD = "trio-mcp-host callbacks of {}"  # With the process id: a fork keeps the name.


def _on_spare_loop() -> bool:
    return threading.current_thread().name == _SPARE_THREAD.format(os.getpid())


@functools.cache
def _spare_loop(process: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # From a callback's own task.
                loop.run_forever()

    threading.Thread(target=run, name=_SPARE_THREAD.format(process), daemon=True).start()
    return loop


def block(steps: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine of a `BlockingCrossing`, which never suspends."""
    try:
        steps.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("a blocking call was suspended")
