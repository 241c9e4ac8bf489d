"""The package for asyncio. A `claude_agent_sdk` program moves here by changing its import.

The servers and the agent run on a Trio thread. Your tools, hooks, callbacks, stores and models run
on your own event loop. See docs/asyncio.md.
"""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Self, cast

from .. import __version__ as __version__
from .. import _api as _trio
from .._agent.prompts import Prompt
from .._bridge import exports
from .._bridge.crossing import AsyncioCrossing
from .._bridge.proxies import ClientProxy, GatewayProxy, HostProxy, QueryProxy
from .._bridge.sessions import delete_session as delete_session
from .._bridge.sessions import get_session_info as get_session_info
from .._bridge.sessions import get_session_messages as get_session_messages
from .._bridge.sessions import get_subagent_messages as get_subagent_messages
from .._bridge.sessions import list_sessions as list_sessions
from .._bridge.sessions import list_subagents as list_subagents
from .._bridge.signatures import with_options_of
from ..types import *  # noqa: F403
from ..types import AgentOptions as AgentOptions
from ..types import HostOptions as HostOptions
from ..types import Message as Message
from . import models as models
from . import types as types
from ._forms import Context, Items, awaited, method, on_either_loop, on_own_trio, watcher


class Host(HostProxy):
    """The servers that `open_host` runs. Any number of tasks may use it at once."""

    _new_crossing = AsyncioCrossing

    wait_ready = method(_trio.Host.wait_ready)
    add_server = method(_trio.Host.add_server)
    remove_server = method(_trio.Host.remove_server)
    reload_config = method(_trio.Host.reload_config)
    check_lock = method(_trio.Host.check_lock)
    update_lock = method(_trio.Host.update_lock)
    reconnect = method(_trio.Host.reconnect)
    set_enabled = method(_trio.Host.set_enabled)
    call_tool = method(_trio.Host.call_tool)
    list_resources = method(_trio.Host.list_resources)
    list_resource_templates = method(_trio.Host.list_resource_templates)
    read_resource = method(_trio.Host.read_resource)
    list_prompts = method(_trio.Host.list_prompts)
    get_prompt = method(_trio.Host.get_prompt)
    complete = method(_trio.Host.complete)
    list_skills = method(_trio.Host.list_skills)
    get_skill = method(_trio.Host.get_skill)
    read_skill = method(_trio.Host.read_skill)
    request = method(_trio.Host.request)

    watch = watcher(_trio.Host.watch)
    watch_tools = watcher(_trio.Host.watch_tools)
    subscribe = watcher(_trio.Host.subscribe)


def open_host(
    options: HostOptions | None = None, *, parent: Host | None = None
) -> AbstractAsyncContextManager[Host]:
    """Start every server, and enter once the start-up waits are over.

    When the block ends, however it ends and in whichever task, no server is left running.
    """
    if on_own_trio():
        return cast(Context[Host], _trio.open_host(options, parent=cast(Any, parent)))
    return Context(Host, _trio.open_host, options, parent=parent)


class Gateway(GatewayProxy):
    """What `open_gateway` gives. It is also an ASGI app, for any server on asyncio."""

    _new_crossing = AsyncioCrossing

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        await self._call("__call__", scope, receive, send)

    async def serve_http(self, port: int, address: str = "127.0.0.1") -> None:
        """Serve until cancelled, or until the host closes."""
        await self._call("serve_http", port, address)

    async def serve_stdio(self) -> None:
        """Serve one client on stdin and stdout, until it leaves."""
        await self._call("serve_stdio")

    async def get_token(self) -> str | None:
        """The operator's bearer token, or None with `token=False`."""
        token: str | None = await self._call("get_token")
        return token

    async def remove_user(self, name: str) -> None:
        """End a user's sessions, calls and servers, and delete their sign-ins."""
        await self._call("remove_user", name)

    async def reload_users(self) -> None:
        """Read the file of users now."""
        await self._call("reload_users")

    async def drain(self) -> None:
        """Refuse new requests, and return once those under way have been answered."""
        await self._call("drain")


@with_options_of(lambda: _trio.open_gateway)
def open_gateway(host: Host, **options: Any) -> AbstractAsyncContextManager[Gateway]:
    """Offer `host` as one MCP server. The options are those of `trio_mcp_host.open_gateway`."""
    if on_own_trio():
        return cast(Context[Gateway], _trio.open_gateway(cast(Any, host), **options))
    return Context(Gateway, _trio.open_gateway, host, **options)


class Query(QueryProxy, Items[Message]):
    """What `query` returns."""

    async def __aenter__(self) -> Self:
        await self._enter()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await self._exit(error)

    async def aclose(self) -> None:
        """Stop the query, and wait until it is gone."""
        await self._close()


def query(
    *, prompt: Prompt, options: AgentOptions | None = None, host: Host | None = None
) -> Query:
    """Run the agent on `prompt`: `init`, the model's and the tools' messages, then the result.

    Under `async with`, everything is gone when the block ends; after a `break` from a bare
    `async for`, that follows within 0.25 s.
    """
    make: Any = _trio.query if on_own_trio() else Query
    return cast(Query, make(prompt=prompt, options=options, host=host))


class AgentClient(ClientProxy):
    """A conversation of many prompts. One task may connect it, and others use or disconnect it."""

    _new_crossing = AsyncioCrossing

    if not TYPE_CHECKING:

        def __new__(cls, *arguments, **keywords):
            if cls is AgentClient and on_own_trio():
                return _trio.AgentClient(*arguments, **keywords)
            return super().__new__(cls)

    def __init__(self, options: AgentOptions | None = None, *, host: Host | None = None) -> None:
        super().__init__(options, host)

    async def __aenter__(self) -> Self:
        await self.connect()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await self._disconnect(error)

    async def connect(self, prompt: Prompt | None = None) -> None:
        """Enter without `async with`."""
        await self._connect(prompt)

    async def disconnect(self) -> None:
        """Stop the conversation and its servers."""
        await self._disconnect()

    @property
    def host(self) -> Host:
        """The host that has this conversation's servers."""
        return self._host(Host)

    def receive_response(self) -> AsyncIterator[Message]:
        """The messages up to and including the next `ResultMessage`."""
        return self._response(Items[Message])

    def receive_messages(self) -> AsyncIterator[Message]:
        """Every message, until the client disconnects."""
        return self._messages(Items[Message])

    query = method(_trio.AgentClient.query)
    interrupt = method(_trio.AgentClient.interrupt)
    set_model = method(_trio.AgentClient.set_model)
    set_permission_mode = method(_trio.AgentClient.set_permission_mode)
    get_transcript = method(_trio.AgentClient.get_transcript)
    get_context_usage = method(_trio.AgentClient.get_context_usage)
    get_mcp_status = method(_trio.AgentClient.get_mcp_status)
    get_server_info = method(_trio.AgentClient.get_server_info)
    reconnect_mcp_server = method(_trio.AgentClient.reconnect_mcp_server)
    toggle_mcp_server = method(_trio.AgentClient.toggle_mcp_server)
    stop_task = method(_trio.AgentClient.stop_task)


ClaudeSDKClient = AgentClient

login = method(_trio.login)
logout = method(_trio.logout)
list_sessions_from_store = awaited(_trio.list_sessions_from_store)
get_session_info_from_store = awaited(_trio.get_session_info_from_store)
get_session_messages_from_store = awaited(_trio.get_session_messages_from_store)
get_subagent_messages_from_store = awaited(_trio.get_subagent_messages_from_store)
list_subagents_from_store = awaited(_trio.list_subagents_from_store)
delete_session_via_store = awaited(_trio.delete_session_via_store)


@on_either_loop
class EmbeddingRanker(_trio.EmbeddingRanker):
    pass


@on_either_loop
class SqliteSessionStore(_trio.SqliteSessionStore):
    pass


if TYPE_CHECKING:
    from .._api import SdkMcpTool as SdkMcpTool
    from .._api import ToolAnnotations as ToolAnnotations
    from .._api import create_sdk_mcp_server as create_sdk_mcp_server
    from .._api import tool as tool
else:
    __all__, __getattr__ = exports(globals())
