"""Trio helpers that several layers use: nurseries, exception groups, threads and imports."""

import importlib
import logging
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import trio

from ._forks import importing, importing_stdlib

logger = logging.getLogger("trio_mcp_host")

T = TypeVar("T")
R = TypeVar("R")

_ITEMS_PER_CHECKPOINT = 16
_loaded: set[str] = set()  # The modules that `preload` has imported.


def require_trio(door: str = "trio_mcp_host.aio") -> None:
    """Raise a helpful error outside Trio. `door` is the module to recommend for asyncio."""
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError(
            f"this name runs on Trio. Under asyncio, import it from {door} instead;"
            " or start your program with trio.run(main)"
        )


@asynccontextmanager
async def hidden_nursery() -> AsyncIterator[trio.Nursery]:
    """Open a nursery that raises a single error as itself, not in an exception group.

    Use this where the nursery is an implementation detail. Several errors still come out as a
    group.
    """
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
    except BaseExceptionGroup as group:
        # The nursery adds exactly one layer, so a group that the caller raised is unwrapped intact.
        # Dropping `Cancelled` is safe, as the cancelled scope raises it again at the next
        # checkpoint.
        errors = [error for error in group.exceptions if not _is_cancellation(error)]
        if len(errors) > 1:
            raise
        lone = errors[0] if errors else next(leaves_of(group))
        if not isinstance(lone, ExceptionGroup) and len(leaves := list(leaves_of(lone))) == 1:
            lone = leaves[0]  # Ctrl-C can land in a task that is inside several nurseries.
    else:
        return
    # Raising would replace the error's `__context__`, so restore it. `del` avoids a reference
    # cycle.
    context = lone.__context__
    try:
        raise lone
    finally:
        lone.__context__ = context
        del lone, context


def leaves_of(error: BaseException) -> Iterator[BaseException]:
    """Yield the exceptions in a possibly nested group, or `error` itself if it is not a group."""
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from leaves_of(inner)
    else:
        yield error


def needs_immediate_stop(error: BaseException) -> bool:
    """Return whether a block that ends with `error` should stop its servers at once.

    That is so for a cancellation, Ctrl-C and a dropped generator. After any other error the servers
    are closed normally, so that they have time to save their state.
    """
    return not all(isinstance(leaf, Exception | SystemExit) for leaf in leaves_of(error))


@asynccontextmanager
async def closing_after_errors(close: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
    """If the block raises, await `close` first, unless the error needs an immediate stop."""
    try:
        yield
    except BaseException as error:
        if not needs_immediate_stop(error):
            # A cancellation may cut the close short, but must not replace the error. The cancelled
            # scope raises `Cancelled` again at the next checkpoint.
            with suppress(trio.Cancelled):
                await close()
        raise


def _is_cancellation(error: BaseException) -> bool:
    return all(isinstance(leaf, trio.Cancelled) for leaf in leaves_of(error))


def is_clock_mocked() -> bool:
    return hasattr(trio.lowlevel.current_clock(), "autojump_threshold")


async def off_loop(
    work: Callable[[], T],
    *,
    abandon_on_cancel: bool = False,
    limiter: trio.CapacityLimiter | None = None,
) -> T:
    """Run blocking work in a thread.

    An autojumping `MockClock` treats a wait for a thread as idle time, and jumps to the next
    deadline. So under a `MockClock` the work runs in the calling task instead.
    """
    if is_clock_mocked():
        await trio.lowlevel.checkpoint()
        return work()
    return await trio.to_thread.run_sync(work, abandon_on_cancel=abandon_on_cancel, limiter=limiter)


async def preload(module: str) -> None:
    """Import a slow module in a thread, so that the import does not block the event loop."""

    def load() -> None:
        with importing_stdlib if module in sys.stdlib_module_names else importing:
            importlib.import_module(module)
        _loaded.add(module)

    if module in _loaded:
        await trio.lowlevel.checkpoint()
    else:
        await off_loop(load, abandon_on_cancel=True)


def is_instance_of(value: object, module: str, class_name: str) -> bool:
    """Check `isinstance` without importing a slow module.

    If the module has not been imported yet, nothing can be an instance of its class.
    """
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


async def map_with_checkpoints(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map over a list that may be long, letting other tasks run every few items."""
    results = []
    for item in items:
        results.append(function(item))
        if len(results) % _ITEMS_PER_CHECKPOINT == 0:
            await trio.lowlevel.checkpoint()
    await trio.lowlevel.checkpoint()
    return results


def call_safely(option: str, callback: Callable[..., object], *arguments: object) -> None:
    """Call an application's callback, and log any exception instead of raising it.

    A faulty callback must not close a server's connection. `option` names the callback in the log.
    """
    try:
        callback(*arguments)
    except Exception:
        logger.exception("the %s callback raised", option)
