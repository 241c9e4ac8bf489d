"""Helpers that turn the package's Trio functions, blocks and iterators into asyncio ones."""

import functools
import inspect
from collections.abc import AsyncIterable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import trio

from .._bridge.crossing import AsyncioCrossing
from .._bridge.proxies import ContextProxy, IteratorProxy, ObjectProxy, call
from .._marks import runs_on_trio

P = ParamSpec("P")
T = TypeVar("T")
Class = TypeVar("Class", bound=type)


def on_own_trio() -> bool:
    """Whether the caller is already running on Trio, and so needs no bridge.

    A library that is written on AnyIO imports from `aio` without knowing its backend.
    """
    return trio.lowlevel.in_trio_task()


def awaited(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Make an asyncio function that runs an async function of ours in the Trio thread."""

    @functools.wraps(function)
    async def cross(*arguments: P.args, **keywords: P.kwargs) -> T:
        if not (arguments and isinstance(arguments[0], ObjectProxy)) and on_own_trio():
            return await function(*arguments, **keywords)
        return await call(AsyncioCrossing(), function, arguments, keywords)

    return cross


def method(
    function: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """Like `awaited`, but typed so that the first argument can be a proxy."""
    return awaited(function)


def on_either_loop(kind: Class) -> Class:
    """Class decorator: let the async methods of a Trio class be awaited on asyncio too."""
    for name, member in inspect.getmembers_static(kind, inspect.iscoroutinefunction):
        if not name.startswith("_") or name in ("__aenter__", "__aexit__"):
            setattr(kind, name, awaited(member))
    return runs_on_trio(kind)


class Context(ContextProxy[T]):
    """An asyncio context manager that stands in for an `async with` block on Trio."""

    _new_crossing = AsyncioCrossing

    async def __aenter__(self) -> T:
        return await self._enter()

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await self._exit(error)


class Items(IteratorProxy[T]):
    """An asyncio iterator that stands in for an async iterator on Trio."""

    _new_crossing = AsyncioCrossing

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        return await self._next()

    async def aclose(self) -> None:
        """End this iterator. The items that it has not given are left for the next iterator."""
        self._is_over = True


def watcher(
    function: Callable[Concatenate[Any, P], AbstractAsyncContextManager[AsyncIterable[T]]],
) -> Callable[Concatenate[Any, P], Context[Items[T]]]:
    """Make the asyncio form of a method such as `Host.watch`, whose block gives a channel."""

    @functools.wraps(function)
    def cross(self: object, /, *arguments: P.args, **keywords: P.kwargs) -> Context[Items[T]]:
        return Context(Items, function, self, *arguments, **keywords)

    return cross
