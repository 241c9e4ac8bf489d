"""The objects that the application holds in place of a real host, client, query or iterator.

The real objects live on the Trio thread. A proxy sends each call there. The logic is here, and
`aio` and `sync` add only the public methods, as `async def` or as blocking calls.
"""

import collections
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import aclosing
from typing import Any, ClassVar, Concatenate, Generic, ParamSpec, TypeVar

import trio

from .._agent.client import AgentClient
from .._agent.messages import Message, ResultMessage
from .._agent.options import AgentOptions
from .._agent.query import query
from .._config.options import HostOptions
from .._errors import ClosedError, ConfigError, HostError
from .._facade.host import Host
from .._host.startup import Startup
from .._host.status import ServerStatus
from .._marks import Holds
from .._records import snapshot
from .._tools.info import ToolInfo
from .arguments import parameter_marks, wrap_for_trio
from .blocks import Block
from .crossing import Crossing
from .thread import call_in_trio_thread

P = ParamSpec("P")
T = TypeVar("T")


class ObjectProxy:
    """Stands in for `_inner`, which only the Trio thread may touch.

    Its reference to the `Block` keeps that block open for as long as the proxy is in use.
    """

    _new_crossing: ClassVar[Callable[[], Crossing]]

    def __init__(self, inner: Any, block: Block[Any] | None) -> None:
        self._inner = inner
        self._block = block

    def _unwrap(self) -> Any:
        if self._block:
            self._block.check_process()
        return self._inner


def bind(
    crossing: Crossing,
    function: Callable[..., T],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
) -> Callable[[], T]:
    """Return a call of `function` whose arguments are ready for the Trio thread.

    Proxies are replaced by their real objects, and the application's code is wrapped.
    """
    marks = parameter_marks(function)

    def convert(name: str, value: Any) -> Any:
        if isinstance(value, ObjectProxy):
            return value._unwrap()
        if isinstance(value, Host):
            raise ConfigError(f"{name} was opened on Trio; open it with this module's open_host")
        if isinstance(value, HostOptions):  # Copy them now: the caller may change them later.
            return wrap_for_trio(crossing, snapshot(value))
        return wrap_for_trio(crossing, value, holds, name) if (holds := marks.get(name)) else value

    given = [*map(convert, marks, arguments), *arguments[len(marks) :]]
    return functools.partial(function, *given, **{k: convert(k, v) for k, v in keywords.items()})


def call(
    crossing: Crossing,
    function: Callable[..., Awaitable[T]],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
) -> Coroutine[Any, Any, T]:
    """Call an async function or method on Trio."""
    bound = bind(crossing, function, arguments, keywords)
    block = arguments[0]._block if arguments and isinstance(arguments[0], ObjectProxy) else None
    return crossing.run(block.guard(bound) if block else bound)


def immediate(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]:
    """Make a proxy's method of a synchronous one. It is the same in `aio` and in `sync`."""

    @functools.wraps(method)
    def cross(self: ObjectProxy, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return call_in_trio_thread(lambda: method(self._unwrap(), *arguments, **keywords))

    return cross


class ContextProxy(Generic[T]):
    """Stands in for the async context manager that `function` returns.

    Entering it opens a `Block`, and `wrap` makes a proxy of the value that the block gives.
    """

    _new_crossing: ClassVar[Callable[[], Crossing]]

    def __init__(
        self,
        wrap: Callable[[Any, Block[Any]], T],
        function: Callable[..., contextlib.AbstractAsyncContextManager[Any]],
        /,
        *arguments: Any,
        **keywords: Any,
    ) -> None:
        self._wrap = wrap
        self._crossing = type(self)._new_crossing()
        self._manager = bind(self._crossing, function, arguments, keywords)
        self._keep_alive = arguments, keywords  # Keeps a parent or watched host open.
        self._block: Block[Any] | None = None

    async def _enter(self) -> T:
        if self._block:
            raise RuntimeError("this block has been entered already; make another")
        self._block = Block(self._crossing, self._manager)
        return self._wrap(await self._block.enter(), self._block)

    async def _exit(self, error: BaseException | None) -> None:
        assert self._block
        await self._block.exit(error)


class _UnreadItems(collections.deque[T | Exception]):
    """Items and errors that Trio has taken from an iterator, and the application has not read.

    Only the application's thread removes an item. So if a reader is cancelled while an item is on
    its way, the item stays here for the next reader.
    """

    def __init__(self) -> None:
        self._turns = trio.StrictFIFOLock()

    async def fill(self, take: Callable[[], Awaitable[T]]) -> None:
        async with self._turns:  # An earlier reader's item may still be on its way.
            try:
                if not self:
                    self.append(await take())
            except trio.ClosedResourceError:
                raise ClosedError("the block that gave this iterator has ended") from None
            except StopAsyncIteration:
                raise  # Not queued: the iterator will raise it for the next reader too.
            except Exception as error:
                self.append(error)


class IteratorProxy(ObjectProxy, Generic[T]):
    """Stands in for an async iterator. Trio takes an item only when the application asks for it.

    The iterator ends after an item of the type `ends_with`. Several iterators over the same source
    share one `unread` queue.
    """

    def __init__(
        self,
        inner: AsyncIterator[T],
        block: Block[Any] | None,
        unread: _UnreadItems[T] | None = None,
        ends_with: type | tuple[()] = (),
    ) -> None:
        super().__init__(inner, block)
        self._crossing = type(self)._new_crossing()
        self._unread = _UnreadItems[T]() if unread is None else unread
        self._ends_with = ends_with
        self._is_over = False

    async def _next(self) -> T:
        take = self._unwrap().__anext__
        take = self._block.guard(take) if self._block else take
        while not self._is_over:
            try:
                item = self._unread.popleft()
            except IndexError:  # It may be empty again afterwards, if there are several readers.
                item = None
            if item is None:
                await self._crossing.run(functools.partial(self._unread.fill, take))
            elif isinstance(item, Exception):
                raise item
            else:
                self._is_over = isinstance(item, self._ends_with)
                return item
        raise StopAsyncIteration


class QueryProxy(IteratorProxy[Message]):
    """Stands in for a query, which may be used with `async with` or iterated bare.

    A bare query has no block, so the first step opens a `Block` that closes the query at its end.
    """

    def __init__(self, **keywords: Any) -> None:
        crossing = type(self)._new_crossing()
        super().__init__(bind(crossing, query, (), keywords)(), None)
        self._crossing = crossing  # The one that the query's callbacks were wrapped with.
        self._keep_alive = keywords
        self._is_bare = False

    async def _enter(self) -> None:
        inner = self._inner
        block = Block(self._crossing, lambda: inner)  # No `self`, so that it can be collected.
        await block.enter()
        self._block = block

    async def _exit(self, error: BaseException | None) -> None:
        if self._block:
            await self._block.exit(error)

    async def _next(self) -> Message:
        try:
            if not self._block:
                self._is_bare = True
                self._block = Block(self._crossing, functools.partial(aclosing, self._inner))
                await self._block.enter()
            return await super()._next()
        except BaseException as error:
            if self._is_bare:
                await self._exit(None if isinstance(error, Exception) else error)
            raise

    async def _close(self) -> None:
        await call(self._crossing, type(self._inner).aclose, [self], {})
        if self._is_bare:
            await self._exit(None)


class HostProxy(ObjectProxy):
    """The members of `Host` that do not wait, and so are the same in `aio` and in `sync`."""

    _inner: Host

    def __repr__(self) -> str:
        return call_in_trio_thread(self._inner.__repr__)

    @property
    def servers(self) -> Mapping[str, ServerStatus]:
        """A snapshot of every server's `ServerStatus`, by name."""
        return self._snapshot(lambda host: host.servers)

    @property
    def tools(self) -> Mapping[str, ToolInfo]:
        """A snapshot of every tool's `ToolInfo`, by the name that `call_tool` takes."""
        return self._snapshot(lambda host: host.tools)

    @property
    def startup(self) -> Startup:
        """Which servers the start-up waited for, why, and for how long."""
        return self._snapshot(lambda host: host.startup)

    def _snapshot(self, take: Callable[[Host], T]) -> T:
        return call_in_trio_thread(lambda: take(self._unwrap()))

    search_tools = immediate(Host.search_tools)
    """Return the tools that match a query, best first. See `trio_mcp_host.Host.search_tools`.

    Args:
        query: Keywords, of which a `+word` is required, or `select:name,name`.
        max_results: The most tools to return.
    """


class ClientProxy(ObjectProxy):
    """Stands in for an `AgentClient`. Each `connect` makes a new real client on Trio."""

    def __init__(self, options: AgentOptions | None, host: HostProxy | None) -> None:
        super().__init__(AgentClient(), None)
        self.options = options or AgentOptions()
        self._shared_host = host
        self._unread = _UnreadItems[Message]()

    async def _connect(self, prompt: object = None) -> None:
        if self._block and not self._block.has_ended:
            raise HostError("the client is already connected")
        crossing = type(self)._new_crossing()
        client = bind(crossing, AgentClient, [self.options], {"host": self._shared_host})()
        prompt = wrap_for_trio(crossing, prompt, Holds.STREAM)
        block = Block(crossing, lambda: _connected(client, prompt))
        # Set these before waiting, so that a `connect` or `disconnect` in another task sees them.
        self._inner, self._block, self._unread = client, block, _UnreadItems()
        try:
            await block.enter()
        except BaseException:
            if self._block is block:
                self._block = None
            raise

    async def _disconnect(self, error: BaseException | None = None) -> None:
        block, self._block = self._block, None
        if block:
            await block.exit(error)

    def _host(self, wrap: Callable[[Host, Block[Any] | None], T]) -> T:
        return wrap(call_in_trio_thread(lambda: self._inner.host), self._block)

    def _response(self, wrap: Callable[..., T]) -> T:
        return wrap(
            call_in_trio_thread(self._inner.receive_response),
            self._block,
            self._unread,
            ResultMessage,
        )

    def _messages(self, wrap: Callable[..., T]) -> T:
        return wrap(call_in_trio_thread(self._inner.receive_messages), self._block, self._unread)


@contextlib.asynccontextmanager
async def _connected(client: AgentClient, prompt: Any) -> AsyncIterator[None]:
    async with contextlib.AsyncExitStack() as stack:
        await client.connect(prompt)
        stack.push_async_exit(client)
        yield


class GatewayProxy(ObjectProxy):
    """Stands in for a `Gateway`. Methods are found by name, to avoid importing the gateway here."""

    def _call(self, method: str, *arguments: object) -> Coroutine[Any, Any, Any]:
        function = getattr(type(self._inner), method)
        return call(type(self)._new_crossing(), function, [self, *arguments], {})

    def reopen_log(self) -> None:
        """Open the call log again by its name, for use after the file has been rotated."""
        call_in_trio_thread(self._unwrap().reopen_log)
