"""The background thread that runs Trio, and the jobs that other threads send to it.

One thread serves the whole process, and starts on first use. It never waits for another thread, so
an application that blocks its own event loop cannot delay a server's deadline.
"""

import atexit
import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import attrs
import trio

from .._errors import ClosedError
from .outcome import Outcome

T = TypeVar("T")

# Seconds to wait for a cancelled job. A host stops in 0.25 s, so only a bug can reach this limit.
STOP_LIMIT = 2.0


@attrs.frozen
class TrioExecutor:
    """A Trio nursery in which any thread may start jobs.

    The Trio thread has one for the whole process. A callback that calls back into Trio gets one of
    its own, so that those calls end with the callback.
    """

    token: trio.lowlevel.TrioToken
    nursery: trio.Nursery
    standby: "_Standby | None" = None
    process: int = attrs.field(factory=os.getpid)

    @property
    def is_from_before_fork(self) -> bool:
        """Whether this is a child process that got the executor from its parent by a fork.

        A fork copies no threads. So Trio is not running here, and a lock that it held at the time
        of the fork will never be released.
        """
        return self.process != os.getpid()

    def soon(self, function: Callable[[], object]) -> None:
        """Ask Trio to call `function`, which must not raise. Calls run in the order asked."""
        if not self.is_from_before_fork:
            with contextlib.suppress(trio.RunFinishedError):
                self.token.run_sync_soon(function)


_executor: TrioExecutor | None = None
_starting = threading.Lock()


def trio_thread() -> TrioExecutor:
    """Return the executor of the Trio thread, and start that thread if it is not running."""
    global _executor
    if _executor is None:
        with _starting:
            _executor = _executor or _start()
    return _executor


def _start() -> TrioExecutor:
    """Start the Trio thread, and return its executor once it is running."""
    started: Outcome[TrioExecutor] = Outcome()
    caller = threading.get_native_id()

    async def serve() -> None:
        async with trio.open_nursery() as nursery:
            if standby := _Standby() if hasattr(os, "eventfd") else None:
                nursery.start_soon(standby.serve)
            started.set_result(TrioExecutor(trio.lowlevel.current_trio_token(), nursery, standby))
            await trio.sleep_forever()

    def run() -> None:
        try:
            # Under gevent this "thread" is the caller's own, and Trio would block it for ever.
            if threading.get_native_id() == caller:
                raise RuntimeError("threading makes green threads")
            contextvars.Context().run(trio.run, serve)
        except BaseException as error:
            if started.is_done:
                raise
            # An OSError, such as too many open files, already explains itself.
            started.set_error(error if isinstance(error, OSError) else _cannot_start(error))

    def stop() -> None:
        if executor is _executor:
            executor.soon(executor.nursery.cancel_scope.cancel)
            thread.join(STOP_LIMIT)

    # At exit, Python joins non-daemon threads before it runs `atexit` functions such as `stop`.
    # So this thread must be a daemon, or the exit would hang.
    thread = threading.Thread(target=run, name="trio-mcp-host", daemon=True)
    thread.start()
    started.block()
    executor = started.result()
    atexit.register(stop)
    return executor


def _cannot_start(cause: BaseException) -> RuntimeError:
    error = RuntimeError(
        f"Trio cannot start in a thread of its own: {cause}. Monkey-patching by gevent or eventlet "
        "does this; run the host in a process that is not patched, such as a gthread worker."
    )
    error.__cause__ = cause
    return error


def _reset_after_fork() -> None:
    global _executor, _starting
    _executor, _starting = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)  # The child starts a thread of its own.


def in_trio_thread() -> bool:
    in_trio = trio.lowlevel.in_trio_run()
    return (
        in_trio and _executor is not None and trio.lowlevel.current_trio_token() is _executor.token
    )


def call_in_trio_thread(function: Callable[[], T]) -> T:
    """Call a synchronous function in the Trio thread, and block until it has returned."""
    if in_trio_thread():
        return function()

    async def call() -> T:
        return function()

    job = TrioJob(call, contextvars.Context(), trio_thread())
    job.start()
    job.block()
    return job.result()


class TrioJob(Outcome[T]):
    """A call of an async function on Trio, which another thread can start, stop and wait for.

    If the function ends by a cancellation, the job's outcome is `is_cancelled`.
    """

    __slots__ = ("_context", "_function", "_is_stopping", "_scope", "executor")

    def __init__(
        self,
        function: Callable[[], Awaitable[T]],
        context: contextvars.Context,
        executor: TrioExecutor,
    ) -> None:
        super().__init__()
        self.executor = executor
        self._function = function
        self._context = context
        self._scope: trio.CancelScope | None = None
        self._is_stopping = False

    def start(self, *, is_brief: bool = True) -> None:
        """Start the job. A long job passes `is_brief=False`, to leave the standby task free."""
        if is_brief and self.executor.standby and self.executor.standby.take(self, self._context):
            return
        try:
            self.executor.token.run_sync_soon(self._context.run, self._spawn)
        except trio.RunFinishedError:
            self.set_error(ClosedError("the interpreter is exiting, and every host has closed"))

    def stop(self) -> None:
        self.executor.soon(self._stop)

    def _stop(self) -> None:
        self._is_stopping = True
        if self._scope:
            self._scope.cancel()

    def _spawn(self) -> None:
        try:
            self.executor.nursery.start_soon(self._run_in_new_task)
        except RuntimeError:  # The nursery has closed.
            self.cancel()

    async def _run_in_new_task(self) -> None:
        with trio.CancelScope() as scope:
            await self.run(scope)

    async def run(self, scope: trio.CancelScope, on_end: Callable[[], None] = lambda: None) -> None:
        """Run the function within `scope`, call `on_end`, and then publish the outcome.

        `stop` cancels the scope only while the function runs, so the scope can serve another job.
        """
        self._scope = scope
        if self._is_stopping:
            scope.cancel()
        try:
            try:
                result = await self._function()
            finally:
                del self._function, self._context  # They might keep a dropped host alive.
                self._scope = None
                on_end()
        except BaseException as error:  # Pass it to the caller. It must not end other jobs.
            cancellations, others = BaseExceptionGroup("", [error]).split(trio.Cancelled)
            if not others:
                self.cancel()
                raise
            self.set_error(others.exceptions[0] if cancellations else error)
        else:
            self.set_result(result)


class _Standby:
    """A Trio task that is kept ready to run the next job, and is woken through an eventfd.

    Calls that are made one after another then need no `run_sync_soon` and no new task, which saves
    an eighth of their CPU time. If this task is busy, a job gets a new task as usual.
    """

    def __init__(self) -> None:
        self._eventfd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)  # Never closed.
        # Holds the task while it is idle. `pop` is atomic, so only one thread can claim it.
        self._idle: list[trio.lowlevel.Task] = []
        self._jobs: list[TrioJob[Any]] = []

    def take(self, job: TrioJob[Any], context: contextvars.Context) -> bool:
        """From any thread, give `job` to the standby task. Return False if the task is busy."""
        try:
            self._idle.pop().context = context  # This takes effect at the task's next step.
        except IndexError:
            return False
        self._jobs.append(job)
        os.eventfd_write(self._eventfd, 1)
        return True

    async def serve(self) -> None:
        task = trio.lowlevel.current_task()
        own_context = task.context

        def stand_by() -> None:
            task.context = own_context
            self._idle.append(task)

        stand_by()
        try:
            while True:  # noqa: ASYNC913 - The inner loop always reaches a checkpoint.
                with trio.CancelScope() as scope:  # Reused until a job is cancelled.
                    while not scope.cancel_called:
                        await trio.lowlevel.wait_readable(self._eventfd)
                        os.eventfd_read(self._eventfd)
                        await self._jobs.pop().run(scope, stand_by)
        finally:
            self._idle.clear()
            for job in self._jobs:
                job.cancel()


async def wait_on_trio(outcome: Outcome[T]) -> None:
    """In a Trio task, wait until another thread has set `outcome`."""
    done, executor = trio.Event(), trio_thread()
    outcome.when_done(functools.partial(executor.soon, done.set))
    await done.wait()
