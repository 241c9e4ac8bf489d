"""The Trio thread, and the jobs that other threads give it.

One thread serves the whole process. It starts on first use, and never waits for another thread, so
nothing that an application does to its own event loop can delay a deadline here.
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

STOP_LIMIT = 2.0  # A host stops in 0.25 s. This only keeps a fault from becoming a hang.


@attrs.frozen
class Place:
    """Where jobs run. Any thread may use it."""

    token: trio.lowlevel.TrioToken
    nursery: trio.Nursery
    standby: "_Standby | None" = None
    process: int = attrs.field(factory=os.getpid)

    @property
    def is_inherited(self) -> bool:
        """Whether a fork copied this place. It copies no thread, so a held lock stays held."""
        return self.process != os.getpid()

    def soon(self, function: Callable[[], object]) -> None:
        """Call `function` on Trio, in the order asked. It must not raise."""
        if not self.is_inherited:
            with contextlib.suppress(trio.RunFinishedError):
                self.token.run_sync_soon(function)


_place: Place | None = None
_starting = threading.Lock()


def trio_thread() -> Place:
    global _place
    if _place is None:
        with _starting:
            _place = _place or _start()
    return _place


def _start() -> Place:
    started: Outcome[Place] = Outcome()
    caller = threading.get_native_id()

    async def serve() -> None:
        async with trio.open_nursery() as nursery:
            if standby := _Standby() if hasattr(os, "eventfd") else None:
                nursery.start_soon(standby.serve)
            started.set_result(Place(trio.lowlevel.current_trio_token(), nursery, standby))
            await trio.sleep_forever()

    def run() -> None:
        try:
            if threading.get_native_id() == caller:  # Trio would block its caller for ever.
                raise RuntimeError("threading makes green threads")
            contextvars.Context().run(trio.run, serve)
        except BaseException as error:
            if started.is_done:
                raise
            # An OSError, such as no descriptor left, names its own cause.
            started.set_error(error if isinstance(error, OSError) else _cannot_start(error))

    def stop() -> None:
        if place is _place:
            place.soon(place.nursery.cancel_scope.cancel)
            thread.join(STOP_LIMIT)

    # The interpreter waits for other threads before it calls `stop`, so this has to be a daemon.
    thread = threading.Thread(target=run, name="trio-mcp-host", daemon=True)
    thread.start()
    started.block()
    place = started.result()
    atexit.register(stop)
    return place


def _cannot_start(cause: BaseException) -> RuntimeError:
    error = RuntimeError(
        f"Trio cannot start in a thread of its own: {cause}. Monkey-patching by gevent or eventlet "
        "does this; run the host in a process that is not patched, such as a gthread worker."
    )
    error.__cause__ = cause
    return error


def _forget() -> None:
    global _place, _starting
    _place, _starting = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)  # A fork copies no thread.


def in_trio_thread() -> bool:
    in_trio = trio.lowlevel.in_trio_run()
    return in_trio and _place is not None and trio.lowlevel.current_trio_token() is _place.token


def at_once(function: Callable[[], T]) -> T:
    """Call a function that does not wait, between two of Trio's steps, and block until it has."""
    if in_trio_thread():
        return function()

    async def call() -> T:
        return function()

    job = TrioJob(call, contextvars.Context(), trio_thread())
    job.start()
    job.block()
    return job.result()


class TrioJob(Outcome[T]):
    """An async function that runs on Trio. The job is cancelled if the function was."""

    __slots__ = ("_context", "_function", "_is_stopping", "_scope", "place")

    def __init__(
        self, function: Callable[[], Awaitable[T]], context: contextvars.Context, place: Place
    ) -> None:
        super().__init__()
        self.place = place
        self._function = function
        self._context = context
        self._scope: trio.CancelScope | None = None
        self._is_stopping = False

    def start(self, *, is_brief: bool = True) -> None:
        if is_brief and self.place.standby and self.place.standby.take(self, self._context):
            return
        try:
            self.place.token.run_sync_soon(self._context.run, self._spawn)
        except trio.RunFinishedError:
            self.set_error(ClosedError("the interpreter is exiting, and every host has closed"))

    def stop(self) -> None:
        self.place.soon(self._stop)

    def _stop(self) -> None:
        self._is_stopping = True
        if self._scope:
            self._scope.cancel()

    def _spawn(self) -> None:
        try:
            self.place.nursery.start_soon(self._run_alone)
        except RuntimeError:  # The nursery has closed.
            self.cancel()

    async def _run_alone(self) -> None:
        with trio.CancelScope() as scope:
            await self.run(scope)

    async def run(self, scope: trio.CancelScope, on_end: Callable[[], None] = lambda: None) -> None:
        """Run the function within `scope`, which `stop` cancels only until the function ends."""
        self._scope = scope
        if self._is_stopping:
            scope.cancel()
        try:
            try:
                result = await self._function()
            finally:
                del self._function, self._context  # They may refer to something that is open.
                self._scope = None
                on_end()
        except BaseException as error:  # It is the caller's, and no other job's concern.
            cancellations, others = BaseExceptionGroup("", [error]).split(trio.Cancelled)
            if not others:
                self.cancel()
                raise
            self.set_error(others.exceptions[0] if cancellations else error)
        else:
            self.set_result(result)


class _Standby:
    """A task that waits for the next job, on a descriptor of its own.

    Calls made one after another then need no `run_sync_soon` and no new task, which saves an
    eighth of their CPU. A job that finds it busy goes the usual way.
    """

    def __init__(self) -> None:
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)  # For the life of the process.
        self._idle: list[trio.lowlevel.Task] = []  # Whichever thread pops it has the task.
        self._jobs: list[TrioJob[Any]] = []

    def take(self, job: TrioJob[Any], context: contextvars.Context) -> bool:
        try:
            self._idle.pop().context = context  # It counts from the task's next step.
        except IndexError:
            return False
        self._jobs.append(job)
        os.eventfd_write(self._bell, 1)
        return True

    async def serve(self) -> None:
        task = trio.lowlevel.current_task()
        own_context = task.context

        def stand_by() -> None:
            task.context = own_context
            self._idle.append(task)

        stand_by()
        try:
            while True:  # noqa: ASYNC913 - A new scope is not cancelled, so it waits at once.
                with trio.CancelScope() as scope:  # One for all jobs, until one is stopped.
                    while not scope.cancel_called:
                        await trio.lowlevel.wait_readable(self._bell)
                        os.eventfd_read(self._bell)
                        await self._jobs.pop().run(scope, stand_by)  # The next may come at once.
        finally:
            self._idle.clear()
            for job in self._jobs:
                job.cancel()


async def wait_on_trio(outcome: Outcome[T]) -> None:
    """Return when `outcome`, which another thread settles, is done."""
    done, place = trio.Event(), trio_thread()
    outcome.when_done(functools.partial(place.soon, done.set))
    await done.wait()
