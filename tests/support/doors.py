"""Drive `aio` or `sync` from a Trio test, on its `MockClock`.

The test's own Trio stands in for the doors' thread. Each call that the test makes goes out to an
asyncio loop or a plain thread, and comes back in through the door. The clock jumps only while those
threads have nothing to do, so times come out as exactly as they do on Trio.
"""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import selectors
import threading
import time

import pytest
import trio
import trio.testing

import trio_mcp_host
from trio_mcp_host import aio, sync
from trio_mcp_host._bridge import crossing, inbox, proxies, thread
from trio_mcp_host._bridge.outcome import Outcome
from trio_mcp_host._concurrency import hidden_nursery
from trio_mcp_host.aio._forms import awaited

BLOCKING = {
    "__aenter__": "__enter__",
    "__aexit__": "__exit__",
    "__anext__": "__next__",
    "aclose": "close",
}


class Selector(selectors.DefaultSelector):
    is_parked = False

    def select(self, timeout=None):
        self.is_parked = True
        try:
            return super().select(timeout)
        finally:
            self.is_parked = False


class Caller(threading.Thread, Outcome):
    """Makes one blocking call. Cancelling it is Ctrl-C."""

    def __init__(self, function):
        super().__init__(target=contextvars.copy_context().run, args=[self._call, function])
        Outcome.__init__(self)
        self.woken = threading.Event()
        self.woken.set()
        self._is_interrupted = False
        self.start()

    def _call(self, function):
        try:
            self.set_result(function())
        except StopIteration:
            self.set_error(StopAsyncIteration())
        except BaseException as error:
            self.set_error(error)

    def stop(self):
        self._is_interrupted = True
        self.woken.set()

    def wait_for(self, outcome):
        woken = threading.Event()
        outcome.when_done(woken.set)
        self.woken = woken
        if not self._is_interrupted:
            woken.wait()
        woken.set()
        if self._is_interrupted:
            self._is_interrupted = False
            raise KeyboardInterrupt


class Outside(trio.abc.Instrument):
    """The application's side of a door."""

    def __init__(self, door):
        self.door = door
        self._selector = Selector()
        self.loop = asyncio.SelectorEventLoop(self._selector)
        inbox.waker(self.loop.create_future())  # Its descriptor lasts as long as the loop's own.
        self.ended = threading.Event()
        self._callers = set()

    def serve(self):
        with contextlib.closing(self.loop):
            self.loop.run_forever()
            self.loop.run_until_complete(self.loop.shutdown_asyncgens())
        self.ended.set()

    def before_io_wait(self, timeout):
        if not trio.lowlevel.current_statistics().tasks_runnable:
            while self._is_busy() and not _has_mail():
                time.sleep(0.0001)
            if _has_mail():  # Its sender may not have woken Trio yet.
                trio.lowlevel.current_trio_token().run_sync_soon(lambda: None)

    def _is_busy(self):
        # In this order, since work only ever moves from one of these to a later one or to Trio.
        calling = any(caller.woken.is_set() for caller in self._callers)
        woken = getattr(inbox.inboxes.get(id(self.loop)), "waiters", None)
        return calling or woken or self.loop._ready or not self._selector.is_parked

    async def run(self, function):
        job = Caller(function) if self.door is sync else crossing.LoopJob(function, self.loop)
        if self.door is sync:
            self._callers.add(job)
        try:
            await thread.wait_on_trio(job)
        except trio.Cancelled:
            job.stop()
            with trio.CancelScope(shield=True):
                await thread.wait_on_trio(job)
            if job._error:
                raise
            # It had finished already, so the cancellation is for the application's next wait.
        finally:
            self._callers.discard(job)
        return self.wrap(job.result())

    def wrap(self, value):
        is_proxy = isinstance(value, proxies.ObjectProxy | proxies.ContextProxy)
        return StandIn(value, self) if is_proxy else value

    def function(self, function, *, waits):
        def call(*arguments, **keywords):
            keywords = {name: _unwrap(value) for name, value in keywords.items()}
            return function(*map(_unwrap, arguments), **keywords)

        if waits:
            return lambda *arguments, **keywords: self.run(lambda: call(*arguments, **keywords))
        return lambda *arguments, **keywords: self.wrap(call(*arguments, **keywords))


class StandIn:
    """One of a door's objects, with the form that it has on Trio."""

    def __init__(self, target, outside):
        self.target, self._outside = target, outside

    def __getattr__(self, name):
        blocking = self._outside.door is sync
        member = getattr(self.target, BLOCKING.get(name, name) if blocking else name)
        if not inspect.ismethod(member):
            return self._outside.wrap(member)
        on_trio = getattr(getattr(trio_mcp_host, type(self.target).__name__, None), name, None)
        waits = name in BLOCKING or inspect.iscoroutinefunction(on_trio)
        return self._outside.function(member, waits=waits)

    def __aiter__(self):
        return self

    async def __anext__(self):
        return await self.__getattr__("__anext__")()

    async def __aenter__(self):
        return await self.__getattr__("__aenter__")()

    async def __aexit__(self, *details):
        with trio.CancelScope(shield=details[1] is not None):
            await self.__getattr__("__aexit__")(*details)


def _has_mail():
    return trio.lowlevel.current_statistics().run_sync_soon_queue_size


def _unwrap(value):
    return value.target if isinstance(value, StandIn) else value


@contextlib.asynccontextmanager
async def through(door, modules):
    """Have `modules` use `door` in place of the Trio functions and classes that they imported.

    Cancelling the block cancels only the application. Whatever that leaves behind is an error.
    """
    outside = Outside(door)
    threading.Thread(target=outside.serve, daemon=True).start()
    trio.lowlevel.add_instrument(outside)
    finished = trio.Event()

    async def hold_jobs(task_status):
        with trio.CancelScope(shield=True):
            async with trio.open_nursery() as jobs:
                task_status.started(thread.TrioExecutor(trio.lowlevel.current_trio_token(), jobs))
                await finished.wait()
                jobs.cancel_scope.relative_deadline = 0.25 if is_mock else 30
            assert not jobs.cancel_scope.cancel_called, "a job is left"
            await trio.testing.wait_all_tasks_blocked()
            assert not asyncio.all_tasks(outside.loop), "an asyncio task is left"

    is_mock = isinstance(trio.lowlevel.current_clock(), trio.testing.MockClock)
    try:
        with pytest.MonkeyPatch.context() as monkeypatch:
            async with hidden_nursery() as nursery:
                with trio.CancelScope(shield=True):
                    monkeypatch.setattr(thread, "_executor", await nursery.start(hold_jobs))
                try:
                    _redirect(outside, modules, monkeypatch)
                    yield
                finally:
                    finished.set()
    finally:
        trio.lowlevel.remove_instrument(outside)
        outside.loop.call_soon_threadsafe(outside.loop.stop)
        outside.ended.wait()


def behind(*doors, modules):
    """Make of a Trio test one that runs behind each of `doors`."""

    def decorate(test):
        @functools.wraps(test)
        async def run(door, **fixtures):
            async with through(door, modules):
                await test(**fixtures)

        run.__signature__ = inspect.Signature(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
            for name in ["door", *inspect.signature(test).parameters]
        )
        run.pytestmark = list(getattr(test, "pytestmark", ()))
        names = [door.__name__.rpartition(".")[2] for door in doors]
        return pytest.mark.parametrize("door", doors, ids=names)(run)

    return decorate


def _redirect(outside, modules, monkeypatch):
    for module in modules:
        for name in vars(module).keys() & outside.door.__all__:
            ours, theirs = getattr(trio_mcp_host, name, None), getattr(outside.door, name)
            if (
                getattr(module, name) is ours
                and ours is not theirs
                and not _is_subclass(theirs, ours)
            ):
                waits = inspect.iscoroutinefunction(ours)
                monkeypatch.setattr(module, name, outside.function(theirs, waits=waits))

    async def wait_shielded(self, outcome, limit):
        threading.current_thread().wait_for(outcome)

    monkeypatch.setattr(aio, "on_own_trio", lambda: False)
    monkeypatch.setattr(crossing.BlockingCrossing, "wait_shielded", wait_shielded)
    monkeypatch.setattr(crossing, "_spare_loop", lambda process: outside.loop)
    # The tests' tools and callbacks now run on asyncio, and may still use Trio's clock.
    monkeypatch.setattr(trio, "current_time", trio.lowlevel.current_clock().current_time)
    for name in ("sleep", "sleep_forever"):
        monkeypatch.setattr(trio, name, awaited(getattr(trio, name)))
    monkeypatch.setattr(trio.lowlevel, "checkpoint", awaited(trio.lowlevel.checkpoint))


def _is_subclass(theirs, ours):
    return inspect.isclass(theirs) and issubclass(theirs, ours)
