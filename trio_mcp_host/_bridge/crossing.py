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
from typing import Any, Generic, TypeVar

import attrs
import trio

from .._concurrency import call_safely, callers_loop, hidden_nursery, logger
from .._errors import ClosedError
from .._marks import is_on_trio
from .outcome import Outcome
from .thread import STOP_LIMIT, Place, TrioJob, in_trio_thread, trio_thread, wait_on_trio

T = TypeVar("T")

CALLBACK_GRACE = 0.25  # For a cancelled callback to end. One that takes longer is left to it.
OBSERVER_BACKLOG = 10_000

_LOOP_CLOSED = "the event loop that this callback belongs to has closed"


class LoopJob(Generic[T]):
    """An async function that runs as an asyncio task: the counterpart of a `TrioJob`."""

    def __init__(
        self, function: Callable[[], Coroutine[Any, Any, T]], loop: asyncio.AbstractEventLoop
    ) -> None:
        self.outcome: Outcome[T] = Outcome()
        self.is_stopping = self._is_cancelled = False
        self._loop = loop
        try:
            loop.call_soon_threadsafe(self._start, function)  # It copies our context.
        except RuntimeError:
            raise ClosedError(_LOOP_CLOSED) from None

    def cancel(self) -> None:
        # As on Trio, a function that was called runs as far as its first wait: a hook that hears
        # of a cancellation is not lost because the loop was slow to start it.
        if self._is_cancelled:
            return  # A second `CancelledError` would cut its clean-up short.
        self.is_stopping = self._is_cancelled = True
        _soon(self._loop, lambda: self._loop.call_soon(self._task.cancel))

    def result(self) -> T:
        if self.outcome.is_cancelled:
            raise ClosedError("a callback was stopped by its own event loop")
        return self.outcome.result()

    def _start(self, function: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self._task = self._loop.create_task(function())
        self._task.add_done_callback(self._end)

    def _end(self, task: asyncio.Task[T]) -> None:
        # asyncio raises `KeyboardInterrupt` and `SystemExit` from its loop, so once is enough.
        if task.cancelled() or not isinstance(error := task.exception(), Exception | None):
            self.outcome.cancel()
        elif error is None:
            self.outcome.set_result(task.result())
        else:
            self.outcome.set_error(error)


def _soon(loop: asyncio.AbstractEventLoop, function: Callable[..., object], *given: object) -> None:
    try:  # noqa: SIM105  # Every call ends here, and `suppress` is slow.
        loop.call_soon_threadsafe(function, *given)
    except RuntimeError:  # The loop has closed.
        pass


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

    def start(
        self,
        function: Callable[[], Awaitable[T]],
        place: Place | None = None,
        *,
        is_brief: bool = True,
    ) -> TrioJob[T]:
        self._enter()
        context = contextvars.copy_context()
        context.run(callers_loop.set, self.callback)
        job = TrioJob(function, place or trio_thread())
        job.start(context, is_brief=is_brief)
        return job

    async def finish(self, job: TrioJob[T], unclaimed: Callable[[T], object] | None = None) -> T:
        """The job's result. If that comes too late for a cancelled caller, `unclaimed` gets it."""
        try:
            await self.wait(job.outcome)
        except BaseException as error:
            if unclaimed:
                job.outcome.when_done(functools.partial(_pass_result, unclaimed))
            await self.stop(job, error)
            raise
        if job.outcome.is_cancelled:
            raise ClosedError("the call was stopped, as what it belongs to has ended")
        return job.outcome.result()

    async def stop(self, job: TrioJob[Any], cause: BaseException | None = None) -> None:
        """Cancel `job`, and wait for it and for the callbacks that it cancels."""
        job.cancel()
        if not isinstance(cause, GeneratorExit) or self._can_wait():
            await self.linger(job.outcome, STOP_LIMIT)
            await self.settle()

    async def settle(self) -> None:
        deadline = time.monotonic() + CALLBACK_GRACE
        for job in list(self._callbacks):
            if job.is_stopping and not self.loop.is_closed():
                await self.linger(job.outcome, max(0, deadline - time.monotonic()))

    # From Trio back to the application

    def callback(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """What Trio awaits in place of the application's `function`."""
        return function if is_on_trio(function) else _Callback(function, self)

    def observer(self, function: Callable[..., object], name: str) -> Callable[..., None]:
        """What Trio calls in place of a plain function whose result nobody waits for."""
        return _Observer(function, name, self)

    def start_on_loop(self, function: Callable[[], Coroutine[Any, Any, T]]) -> LoopJob[T]:
        job = LoopJob(function, self.loop)
        self._callbacks.add(job)
        job.outcome.when_done(lambda _: self._callbacks.discard(job))
        return job

    def cancel_callbacks(self) -> None:
        for job in list(self._callbacks):
            job.cancel()

    async def run_back(self, function: Callable[[], Any]) -> Any:
        """On Trio: have the application call `function`, and await what that returns."""

        async def call() -> Any:
            result = function()
            return await result if inspect.isawaitable(result) else result

        job = self.start_on_loop(call)
        try:
            await wait_on_trio(job.outcome)
        except BaseException:
            job.cancel()
            raise
        return job.result()

    def lend(self, ours: Callable[..., Any], place: Place) -> Callable[..., Any]:
        """An async function of ours, such as `on_event`, in a form that a callback can call."""

        async def cross(*arguments: Any) -> Any:
            crossing = AsyncioCrossing()
            return await crossing.finish(crossing.start(functools.partial(ours, *arguments), place))

        return cross


def _pass_result(take: Callable[[T], object], outcome: Outcome[T]) -> None:
    if not outcome.is_cancelled and outcome.error is None:
        take(outcome.result())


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
class _Observer:
    """Passes notes to the loop in order. While that is blocked, a flood loses its oldest."""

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
                self._crossing.start_on_loop(self._deliver).is_stopping = True

    async def _deliver(self) -> None:
        self._is_due = False
        if len(self._notes) == OBSERVER_BACKLOG:
            logger.warning("the %s callback fell behind, and its oldest notes are lost", self._name)
        for _ in range(len(self._notes)):
            context, arguments = self._notes.popleft()
            context.run(call_safely, self._name, self._function, *arguments)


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
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        outcome.when_done(lambda _: _soon(loop, _wake, waiter))
        return waiter

    async def linger(self, outcome: Outcome[Any], limit: float) -> None:
        waiter = self.wait(outcome)
        timer = waiter.get_loop().call_later(limit, _wake, waiter)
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
                    left.cancel()
        if self.loop not in _keepers:
            jobs: dict[TrioJob[Any], Crossing] = {}
            keeper = _stop_with_loop(self.loop, jobs)
            _keepers[self.loop] = keeper, jobs
            await keeper.__aenter__()
        jobs = _keepers[self.loop][1]
        jobs[job] = self
        job.outcome.when_done(lambda _: jobs.pop(job))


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
            job.cancel()
        for job, crossing in left.items():
            await crossing.stop(job, sys.exception())


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class BlockingCrossing(Crossing):
    """For `sync`. Plain functions run in worker threads, and async ones on a loop of our own."""

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        with _spare_loop_lock:
            return _spare_loop(os.getpid())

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
            lambda: [function()],  # Trio would refuse a bare coroutine, as a decorator returns.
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
            crossing = BlockingCrossing()
            return block(crossing.finish(crossing.start(lambda: ours(*arguments), place)))

        return cross


_SPARE_THREAD = "trio-mcp-host callbacks"
_spare_loop_lock = threading.Lock()


def _on_spare_loop() -> bool:
    return threading.current_thread().name == _SPARE_THREAD


@functools.cache
def _spare_loop(process: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # From one callback.
                loop.run_forever()

    threading.Thread(target=run, name=_SPARE_THREAD, daemon=True).start()
    return loop


def block(steps: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine of a `BlockingCrossing`, which never suspends."""
    try:
        steps.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("a blocking call was suspended")
