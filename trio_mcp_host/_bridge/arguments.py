"""Finds the application's code among a call's arguments, and wraps it for the Trio thread.

A hook, a model, a store or a stream of prompts is written for the application's own event loop.
Trio gets a wrapper in its place, which sends each call back to that loop. The options and
parameters that can hold such code are marked in their annotations: see `_marks.py`.
"""

import asyncio
import contextlib
import functools
import inspect
import typing
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterator, Mapping
from typing import Any, Self

import attrs

from .._concurrency import is_instance_of
from .._marks import Holds, is_on_trio
from .crossing import BlockingCrossing, Crossing, LoopJob, Observer
from .outcome import Outcome
from .thread import wait_on_trio


def wrap_for_trio(
    crossing: Crossing, value: Any, holds: Holds | None = None, name: str = ""
) -> Any:
    """Return `value` with each piece of the application's code in it replaced by a wrapper.

    `holds` is the mark of the option or parameter that is called `name`. An attrs instance is
    copied, with its marked fields wrapped in turn. A value of the wrong type is returned unchanged,
    so that the usual validation can refuse it.
    """
    match holds:
        case Holds.CALLBACK if callable(value):
            return crossing.callback(value)
        case Holds.CALLBACK | Holds.AUTH if isinstance(value, list | tuple):
            return [wrap_for_trio(crossing, item, holds) for item in value]
        case Holds.CALLBACK | Holds.AUTH if isinstance(value, Mapping):
            return {key: wrap_for_trio(crossing, item, holds) for key, item in value.items()}
        case Holds.OBSERVER if callable(value):
            return Observer(value, name, crossing)
        case Holds.OBJECT if not (isinstance(value, str | None) or is_on_trio(type(value))):
            return _WrappedObject(value, crossing)
        case Holds.STREAM if isinstance(value, AsyncIterable):
            return _WrappedGenerator(lambda: aiter(value), crossing)
        case Holds.STREAM if isinstance(value, Iterator) and isinstance(crossing, BlockingCrossing):
            return _WrappedIterator(value, crossing)
        case Holds.AUTH if is_instance_of(value, "httpx2", "Auth"):
            return _auth_class()(value, crossing)
    if marks := field_marks(type(value)):  # type: ignore[arg-type]
        wrapped = {
            n: wrap_for_trio(crossing, getattr(value, n), mark, n) for n, mark in marks.items()
        }
        return attrs.evolve(value, **wrapped)
    return value


@functools.lru_cache(maxsize=256)
def field_marks(kind: type) -> dict[str, Holds]:
    """Return the marked fields of an attrs class, with the marks that its bases gave them."""
    fields = [field for base in kind.__mro__ if attrs.has(base) for field in attrs.fields(base)]
    return {field.name: mark for field in fields if (mark := _mark_in(field.type))}


@functools.cache
def parameter_marks(function: Callable[..., Any]) -> dict[str, Holds | None]:
    """Return every parameter of one of our functions, in order, with its mark or None."""
    names = getattr(inspect.unwrap(function), "__globals__", {})
    marks: dict[str, Holds | None] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        hint = parameter.annotation
        try:  # Not `get_type_hints`, which fails on names that are imported for type checking only.
            marks[name] = _mark_in(eval(hint, names) if isinstance(hint, str) else hint)
        except NameError:
            marks[name] = None
    return marks


def _mark_in(hint: object) -> Holds | None:
    if isinstance(hint, Holds):
        return hint
    return next(filter(None, map(_mark_in, typing.get_args(hint))), None)


class _WrappedObject:
    """Wraps the application's model, ranker or store, so that its methods run on its own loop.

    The object may extend one of our classes. The methods that it inherits from us stay on Trio.
    """

    def __init__(self, target: object, crossing: Crossing) -> None:
        vars(self).update(_target=target, _crossing=crossing)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._target)  # So that `isinstance` sees the wrapped object's class.

    def __getattr__(self, name: str) -> Any:
        if name == "name" and not hasattr(self._target, name):
            return type(self._target).__name__  # A model without a name is known by its class.
        value = getattr(self._target, name)
        owners = [self._target, *type(self._target).__mro__]
        owner = next((o for o in owners if name in getattr(o, "__dict__", ())), None)
        is_application_code = (
            callable(value) and not inspect.isclass(value) and not is_on_trio(owner)
        )
        return self._crossing.callback(value) if is_application_code else value

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._target, name, value)


class _WrappedGenerator:
    """Wraps the application's async iterator, so that Trio can take one item at a time.

    One asyncio task runs all the steps, because a generator may hold a lock or a timeout across a
    `yield`.
    """

    def __init__(self, make: Callable[[], Any], crossing: Crossing) -> None:
        self._make = make
        self._crossing = crossing
        self._steps: asyncio.Queue[tuple[object, Outcome[Any]]] = asyncio.Queue()
        self._item: Outcome[Any] = Outcome()  # The item that Trio asked for last.
        self._job: LoopJob[None] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        return await self.asend(None)

    async def asend(self, value: object) -> Any:
        item = self._item = Outcome()
        if not (job := self._job):
            job = self._job = self._crossing.start_on_loop(self._run)
            job.when_done(lambda: self._item.cancel())
        elif job.is_done:
            item.cancel()
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._crossing.loop.call_soon_threadsafe(self._steps.put_nowait, (value, item))
        try:
            await wait_on_trio(item)
        except BaseException:
            job.stop()
            raise
        return job.result() if item.is_cancelled else item.result()

    async def aclose(self) -> None:
        if self._job:
            self._job.stop()

    async def _run(self) -> None:
        iterator = self._make()
        is_generator = isinstance(iterator, AsyncGenerator)
        async with contextlib.aclosing(iterator) if is_generator else contextlib.nullcontext():
            while True:  # `StopAsyncIteration` ends the job, and `asend` raises it on Trio.
                value, item = await self._steps.get()
                item.set_result(await (anext(iterator) if value is None else iterator.asend(value)))


@attrs.frozen
class _WrappedIterator:
    """Wraps a plain iterator that was passed to `sync`. Each step runs in a worker thread."""

    _iterator: Iterator[Any]
    _crossing: Crossing

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        item = await self._crossing.call_application(lambda: next(self._iterator, self))
        if item is self:
            raise StopAsyncIteration
        return item


@functools.cache
def _auth_class() -> Callable[[Any, Crossing], object]:
    """Return a subclass of `httpx2.Auth` that runs the application's auth flow on its own loop."""
    import httpx2  # Imported late: httpx2 is slow to load.

    @attrs.frozen
    class Auth(httpx2.Auth):
        """Wraps the application's `httpx2.Auth` for use in the Trio thread."""

        _auth: httpx2.Auth = attrs.field(repr=False)
        _crossing: Crossing = attrs.field(eq=False, repr=False)

        @property
        def is_one_account(self) -> bool:
            """Whether the wrapped object is known to stand for a single account.

            The transport cannot see the wrapped object, so its check is repeated here.
            """
            says_so = getattr(self._auth, "is_one_account", False) is True
            return says_so or is_instance_of(self._auth, "mcp.client.oauth", "UserAuth")

        def async_auth_flow(self, request: httpx2.Request) -> Any:
            return _WrappedGenerator(lambda: self._auth.async_auth_flow(request), self._crossing)

    return Auth
