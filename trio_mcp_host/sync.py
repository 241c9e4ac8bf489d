"""The package as blocking calls, for a program with no event loop. Any thread may use anything.

Ctrl-C cancels. Tools, hooks and callbacks may be plain functions, which run in worker threads. See
docs/asyncio.md.
"""

import functools
from collections.abc import (
    AsyncIterable,
    Awaitable,
    Callable,
    Coroutine,
    Iterator,
    Mapping,
)
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeAlias, TypeVar

from . import _api as _trio
from ._api import EmbeddingRanker as EmbeddingRanker
from ._api import SqliteSessionStore as SqliteSessionStore
from ._bridge import exports
from ._bridge.crossing import BlockingCrossing, block
from ._bridge.proxies import (
    ClientProxy,
    ContextProxy,
    GatewayProxy,
    HostProxy,
    IteratorProxy,
    QueryProxy,
    call,
)
from ._bridge.sessions import delete_session as delete_session
from ._bridge.sessions import get_session_info as get_session_info
from ._bridge.sessions import get_session_messages as get_session_messages
from ._bridge.sessions import get_subagent_messages as get_subagent_messages
from ._bridge.sessions import list_sessions as list_sessions
from ._bridge.sessions import list_subagents as list_subagents
from ._bridge.signatures import with_options_of
from .types import *  # noqa: F403
from .types import AgentOptions as AgentOptions
from .types import HostOptions as HostOptions
from .types import Message as Message

P = ParamSpec("P")
T = TypeVar("T")

Prompt: TypeAlias = str | Iterator[Mapping[str, Any]] | AsyncIterable[Mapping[str, Any]]


def _blocking(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    @functools.wraps(function)
    def cross(*arguments: P.args, **keywords: P.kwargs) -> T:
        return block(call(BlockingCrossing(), function, arguments, keywords))

    return cross


def _method(
    function: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """As `_blocking`, where the first argument is a proxy."""
    return _blocking(function)


class _Context(ContextProxy[T]):
    _new_crossing = BlockingCrossing

    def __enter__(self) -> T:
        return block(self._enter())

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        block(self._exit(error))


class _Items(IteratorProxy[T]):
    _new_crossing = BlockingCrossing

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            return block(self._next())
        except StopAsyncIteration:
            raise StopIteration from None


def _watcher(
    function: Callable[Concatenate[Any, P], AbstractAsyncContextManager[AsyncIterable[T]]],
) -> Callable[Concatenate[Any, P], _Context[_Items[T]]]:
    """A method whose block gives a channel."""

    @functools.wraps(function)
    def cross(self: object, /, *arguments: P.args, **keywords: P.kwargs) -> _Context[_Items[T]]:
        return _Context(_Items, function, self, *arguments, **keywords)

    return cross


class Host(HostProxy):
    """The servers that `open_host` runs. Any number of threads may use it at once."""

    _new_crossing = BlockingCrossing

    wait_ready = _method(_trio.Host.wait_ready)
    add_server = _method(_trio.Host.add_server)
    remove_server = _method(_trio.Host.remove_server)
    reload_config = _method(_trio.Host.reload_config)
    check_lock = _method(_trio.Host.check_lock)
    update_lock = _method(_trio.Host.update_lock)
    reconnect = _method(_trio.Host.reconnect)
    set_enabled = _method(_trio.Host.set_enabled)
    call_tool = _method(_trio.Host.call_tool)
    list_resources = _method(_trio.Host.list_resources)
    list_resource_templates = _method(_trio.Host.list_resource_templates)
    read_resource = _method(_trio.Host.read_resource)
    list_prompts = _method(_trio.Host.list_prompts)
    get_prompt = _method(_trio.Host.get_prompt)
    complete = _method(_trio.Host.complete)
    list_skills = _method(_trio.Host.list_skills)
    get_skill = _method(_trio.Host.get_skill)
    read_skill = _method(_trio.Host.read_skill)
    request = _method(_trio.Host.request)

    watch = _watcher(_trio.Host.watch)
    watch_tools = _watcher(_trio.Host.watch_tools)
    subscribe = _watcher(_trio.Host.subscribe)


def open_host(
    options: HostOptions | None = None, *, parent: Host | None = None
) -> AbstractContextManager[Host]:
    """Start every server, and enter once the start-up waits are over.

    When the block ends, however it ends and in whichever thread, no server is left running.
    """
    return _Context(Host, _trio.open_host, options, parent=parent)


class Gateway(GatewayProxy):
    """What `open_gateway` gives."""

    _new_crossing = BlockingCrossing

    def serve_http(self, port: int, address: str = "127.0.0.1") -> None:
        """Serve until cancelled, or until the host closes."""
        block(self._call("serve_http", port, address))

    def serve_stdio(self) -> None:
        """Serve one client on stdin and stdout, until it leaves."""
        block(self._call("serve_stdio"))

    def get_token(self) -> str | None:
        """The operator's bearer token, or None with `token=False`."""
        token: str | None = block(self._call("get_token"))
        return token

    def remove_user(self, name: str) -> None:
        """End a user's sessions, calls and servers, and delete their sign-ins."""
        block(self._call("remove_user", name))

    def reload_users(self) -> None:
        """Read the file of users now."""
        block(self._call("reload_users"))

    def drain(self) -> None:
        """Refuse new requests, and return once those under way have been answered."""
        block(self._call("drain"))


@with_options_of(lambda: _trio.open_gateway)
def open_gateway(host: Host, **options: Any) -> AbstractContextManager[Gateway]:
    """Offer `host` as one MCP server. The options are those of `trio_mcp_host.open_gateway`."""
    return _Context(Gateway, _trio.open_gateway, host, **options)


class Query(QueryProxy, _Items[Message]):
    """What `query` returns."""

    def __enter__(self) -> Self:
        block(self._enter())
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        block(self._exit(error))

    def close(self) -> None:
        """Stop the query, and wait until it is gone."""
        block(self._close())


def query(
    *, prompt: Prompt, options: AgentOptions | None = None, host: Host | None = None
) -> Query:
    """Run the agent on `prompt`: `init`, the model's and the tools' messages, then the result.

    Under `with`, everything is gone when the block ends; after a `break` from a bare `for`, that
    follows within 0.25 s.
    """
    return Query(prompt=prompt, options=options, host=host)


class AgentClient(ClientProxy):
    """A conversation of many prompts. One thread may connect it, and others use or end it."""

    _new_crossing = BlockingCrossing

    def __init__(self, options: AgentOptions | None = None, *, host: Host | None = None) -> None:
        super().__init__(options, host)

    def __enter__(self) -> Self:
        self.connect()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        block(self._disconnect(error))

    def connect(self, prompt: Prompt | None = None) -> None:
        """Enter without `with`."""
        block(self._connect(prompt))

    def disconnect(self) -> None:
        """Stop the conversation and its servers."""
        block(self._disconnect())

    @property
    def host(self) -> Host:
        """The host that has this conversation's servers."""
        return self._host(Host)

    def receive_response(self) -> Iterator[Message]:
        """The messages up to and including the next `ResultMessage`."""
        return self._response(_Items[Message])

    def receive_messages(self) -> Iterator[Message]:
        """Every message, until the client disconnects."""
        return self._messages(_Items[Message])

    def query(self, prompt: Prompt, session_id: str = "default") -> None:
        """Queue a prompt. It proceeds as its messages are received."""
        block(call(BlockingCrossing(), _trio.AgentClient.query, [self, prompt, session_id], {}))

    interrupt = _method(_trio.AgentClient.interrupt)
    set_model = _method(_trio.AgentClient.set_model)
    set_permission_mode = _method(_trio.AgentClient.set_permission_mode)
    get_transcript = _method(_trio.AgentClient.get_transcript)
    get_context_usage = _method(_trio.AgentClient.get_context_usage)
    get_mcp_status = _method(_trio.AgentClient.get_mcp_status)
    get_server_info = _method(_trio.AgentClient.get_server_info)
    reconnect_mcp_server = _method(_trio.AgentClient.reconnect_mcp_server)
    toggle_mcp_server = _method(_trio.AgentClient.toggle_mcp_server)
    stop_task = _method(_trio.AgentClient.stop_task)


ClaudeSDKClient = AgentClient

login = _method(_trio.login)
logout = _method(_trio.logout)
list_sessions_from_store = _blocking(_trio.list_sessions_from_store)
get_session_info_from_store = _blocking(_trio.get_session_info_from_store)
get_session_messages_from_store = _blocking(_trio.get_session_messages_from_store)
get_subagent_messages_from_store = _blocking(_trio.get_subagent_messages_from_store)
list_subagents_from_store = _blocking(_trio.list_subagents_from_store)
delete_session_via_store = _blocking(_trio.delete_session_via_store)

if TYPE_CHECKING:
    from ._api import SdkMcpTool as SdkMcpTool
    from ._api import ToolAnnotations as ToolAnnotations
    from ._api import create_sdk_mcp_server as create_sdk_mcp_server

    _Reply: TypeAlias = Mapping[str, Any] | str

    def tool(
        name: str,
        description: str,
        input_schema: type | Mapping[str, Any],
        annotations: ToolAnnotations | Mapping[str, Any] | None = None,
    ) -> Callable[[Callable[[Any], _Reply | Awaitable[_Reply]]], SdkMcpTool]:
        """Make a tool of a function, plain or async, that takes a dict of arguments."""
else:
    __all__, __getattr__ = exports(globals())
