"""The forms that Trio's functions, blocks and iterators take on asyncio."""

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
    """A library on AnyIO cannot know its backend. If that is Trio, no door is needed."""
    return trio.lowlevel.in_trio_task()


def awaited(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    @functools.wraps(function)
    async def cross(*arguments: P.args, **keywords: P.kwargs) -> T:
        if not (arguments and isinstance(arguments[0], ObjectProxy)) and on_own_trio():
            return await function(*arguments, **keywords)
        return await call(AsyncioCrossing(), function, arguments, keywords)

    return cross


def method(
    function: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """As `awaited`, where the first argument is a proxy."""
    return awaited(function)


def on_either_loop(kind: Class) -> Class:
    """Let an object that runs on Trio, such as a model client, also be awaited on asyncio."""
    for name, member in inspect.getmembers_static(kind, inspect.iscoroutinefunction):
        if not name.startswith("_") or name in ("__aenter__", "__aexit__"):
            setattr(kind, name, awaited(member))
    return runs_on_trio(kind)


class Context(ContextProxy[T]):
    _new_crossing = AsyncioCrossing

    async def __aenter__(self) -> T:
        return await self._enter()

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await self._exit(error)


class Items(IteratorProxy[T]):
    _new_crossing = AsyncioCrossing

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        return await self._next()

    async def aclose(self) -> None:
        """End this iterator. What it has not given is left for the next one."""
        self._is_over = True


def watcher(
    function: Callable[Concatenate[Any, P], AbstractAsyncContextManager[AsyncIterable[T]]],
) -> Callable[Concatenate[Any, P], Context[Items[T]]]:
    """A method whose block gives a channel."""

    @functools.wraps(function)
    def cross(self: object, /, *arguments: P.args, **keywords: P.kwargs) -> Context[Items[T]]:
        return Context(Items, function, self, *arguments, **keywords)

    return cross
