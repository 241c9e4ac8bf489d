"""The package for asyncio. A `claude_agent_sdk` program moves here by changing its import.

The servers and the agent run on a Trio thread. Your own code runs on your event loop: tools, hooks
and other callbacks, prompt streams, stores, models, rankers, `auth` objects, an official
`anthropic` or `openai` client, and a server object of `mcp` or FastMCP. Each callback is a task of
its own, so a context variable that it sets is not seen by the next.

What needs no waiting, such as `Host.servers`, blocks until Trio's current step is over. On Linux,
each event loop that makes a call keeps one extra descriptor until it closes. After a call is
cancelled on a host that stays open, an in-process tool may still be cleaning up. In a notebook,
ipykernel 7.4 cancels an `await` only when its event loop next wakes.

Called under Trio, `open_host`, `query` and `AgentClient` are Trio's own. See docs/asyncio.md.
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
    """The running servers that `open_host` gives. Any number of tasks may use it at once."""

    _new_crossing = AsyncioCrossing

    wait_ready = method(_trio.Host.wait_ready)
    """Wait until a server is no longer `pending`, and return its status.

    See `trio_mcp_host.Host.wait_ready` for the details.

    Args:
        server: The server's name.

    Raises:
        UnknownNameError: There is no such server.
    """

    add_server = method(_trio.Host.add_server)
    """Start another server, and return its status once it has connected or failed.

    See `trio_mcp_host.Host.add_server` for the details.

    Args:
        name: A name for the server.
        config: An entry, as in `mcp_servers`.

    Raises:
        ConfigError: The host already has a server of this name.
    """

    remove_server = method(_trio.Host.remove_server)
    """Stop a server and forget it.

    See `trio_mcp_host.Host.remove_server` for the details.

    Args:
        server: The server's name.

    Raises:
        UnknownNameError: There is no such server.
        HostError: The server belongs to a parent host.
    """

    reload_config = method(_trio.Host.reload_config)
    """Read the config files again, and stop or start the servers whose entries changed.

    See `trio_mcp_host.Host.reload_config` for the details.

    Raises:
        ConfigError: A file cannot be used. The host is left as it was.
    """

    check_lock = method(_trio.Host.check_lock)
    """Connect servers, and return how they differ from their lock files.

    See `trio_mcp_host.Host.check_lock` for the details.

    Args:
        *servers: Their names. By default, every enabled server.

    Raises:
        UnknownNameError: There is no such server.
    """

    update_lock = method(_trio.Host.update_lock)
    """Write what servers list now to their lock files, and return what changed.

    See `trio_mcp_host.Host.update_lock` for the details.

    Args:
        *servers: Their names. By default, every enabled server.

    Raises:
        HostError: One of the servers did not connect. Nothing was written.
    """

    reconnect = method(_trio.Host.reconnect)
    """Restart a server, and return its status once it has connected or failed.

    See `trio_mcp_host.Host.reconnect` for the details.

    Args:
        server: The server's name.

    Raises:
        UnknownNameError: There is no such server.
        HostError: The server belongs to a parent host.
    """

    set_enabled = method(_trio.Host.set_enabled)
    """Start a disabled server or stop a running one, and return its status.

    See `trio_mcp_host.Host.set_enabled` for the details.

    Args:
        server: The server's name.
        enabled: Whether it should run.

    Raises:
        UnknownNameError: There is no such server.
        HostError: The server belongs to a parent host.
    """

    call_tool = method(_trio.Host.call_tool)
    """Call a tool, and return its result. If the tool reports an error, `is_error` is set.

    See `trio_mcp_host.Host.call_tool` for the details.

    Args:
        name: The tool's full name, `mcp__<server>__<tool>`.
        arguments: The tool's arguments.
        meta: Sent as the request's `_meta`.
        on_progress: Called with `(progress, total, message)` for each progress report.
        on_elicitation, on_sampling: Answer the server's questions during this request.

    Raises:
        UnknownNameError: There is no such tool.
        CallError: There is no result. Its `may_have_run` says whether a retry could repeat the
            call.

    Example:
        result = await host.call_tool("mcp__shop__count_stock", {"item": "beans"})
        print(result.content)
    """

    list_resources = method(_trio.Host.list_resources)
    """Return all the resources that a server lists.

    See `trio_mcp_host.Host.list_resources` for the details.

    Args:
        server: The server's name.

    Raises:
        UnknownNameError: There is no such server.
        CallError: The request ended without a result.
    """

    list_resource_templates = method(_trio.Host.list_resource_templates)
    """Return the URI templates under which a server has more resources.

    See `trio_mcp_host.Host.list_resource_templates` for the details.

    Args:
        server: The server's name.

    Raises:
        UnknownNameError: There is no such server.
        CallError: The request ended without a result.
    """

    read_resource = method(_trio.Host.read_resource)
    """Return the contents of a resource.

    See `trio_mcp_host.Host.read_resource` for the details.

    Args:
        server: The server's name.
        uri: The resource's URI.
        meta: Sent as the request's `_meta`.
        on_progress: Called with `(progress, total, message)` for each progress report.
        on_elicitation, on_sampling: Answer the server's questions during this request.

    Raises:
        UnknownNameError: There is no such server.
        CallError: The request ended without a result.
    """

    list_prompts = method(_trio.Host.list_prompts)
    """Return all the prompts that a server lists.

    See `trio_mcp_host.Host.list_prompts` for the details.

    Args:
        server: The server's name.

    Raises:
        UnknownNameError: There is no such server.
        CallError: The request ended without a result.
    """

    get_prompt = method(_trio.Host.get_prompt)
    """Return one of a server's prompts, with its arguments filled in.

    See `trio_mcp_host.Host.get_prompt` for the details.

    Args:
        server: The server's name.
        name: The prompt's name.
        arguments: The prompt's arguments.
        meta: Sent as the request's `_meta`.
        on_progress: Called with `(progress, total, message)` for each progress report.
        on_elicitation, on_sampling: Answer the server's questions during this request.

    Raises:
        UnknownNameError: There is no such server.
        CallError: The request ended without a result.
    """

    complete = method(_trio.Host.complete)
    """Ask a server for ways to complete an argument of a prompt or a resource template.

    See `trio_mcp_host.Host.complete` for the details.

    Args:
        server: The server's name.
        argument: The argument's name.
        value: What has been typed so far.
        prompt, template: The prompt's name or the URI template. Give exactly one.
        context: The other arguments that have been chosen.

    Raises:
        UnknownNameError: There is no such server.
        CallError: The request ended without a result.
    """

    list_skills = method(_trio.Host.list_skills)
    """Return the skills that a server lists, without reading their files.

    See `trio_mcp_host.Host.list_skills` for the details.

    Args:
        server: The server's name.

    Raises:
        UnknownNameError: There is no such server.
        CallError: The request ended without a result.
    """

    get_skill = method(_trio.Host.get_skill)
    """Return the current entry of one skill.

    See `trio_mcp_host.Host.get_skill` for the details.

    Args:
        server: The server's name.
        uri: The URI of the skill's `SKILL.md`.

    Raises:
        UnknownNameError: There is no such server.
        CallError: The request ended without a result.
    """

    read_skill = method(_trio.Host.read_skill)
    """Return the bytes of one of a skill's files.

    See `trio_mcp_host.Host.read_skill` for the details.

    Args:
        skill: A skill from `list_skills` or `get_skill`.
        path: The file's path within the skill.

    Raises:
        CallError: The file cannot be read, or does not match `skill`.
    """

    request = method(_trio.Host.request)
    """Send any other request, such as an extension's, and return the server's result.

    See `trio_mcp_host.Host.request` for the details.

    Args:
        server: The server's name.
        method: The JSON-RPC method.
        params: The request's parameters.

    Raises:
        ValueError: The method is `initialize`, `tools/call` or `subscriptions/listen`.
        UnknownNameError: There is no such server.
        CallError: The request ended without a result.
    """

    watch = watcher(_trio.Host.watch)
    """Use in `async with`, to iterate over every later change of a server's status.

    See `trio_mcp_host.Host.watch` for the details.
    """

    watch_tools = watcher(_trio.Host.watch_tools)
    """Use in `async with`, to iterate over the names of servers whose tools change.

    See `trio_mcp_host.Host.watch_tools` for the details.
    """

    subscribe = watcher(_trio.Host.subscribe)
    """Use in `async with`, to iterate over changes to a server's resources and prompts.

    See `trio_mcp_host.Host.subscribe` for the details.

    Args:
        server: The server's name.
        *uris: Resources whose contents to watch, besides the two lists.

    Raises:
        UnknownNameError: There is no such server.
        CallError: The request ended without a result.
    """


def open_host(
    options: HostOptions | None = None, *, parent: Host | None = None
) -> AbstractAsyncContextManager[Host]:
    """Start the servers, and give a `Host` for the length of an `async with` block.

    A server that fails shows in `Host.servers` and raises nothing. However the block ends, and in
    whichever task, no server is left running.

    See `trio_mcp_host.open_host` for the details.

    Args:
        options: The servers and settings. By default, the servers of `.mcp.json`.
        parent: An open host, whose servers this host then has as well as its own.

    Raises:
        ConfigError: An option or a config file cannot be used.

    Example:
        async with open_host() as host:
            print(list(host.tools))
    """
    if on_own_trio():
        return cast(Context[Host], _trio.open_host(options, parent=cast(Any, parent)))
    return Context(Host, _trio.open_host, options, parent=parent)


class Gateway(GatewayProxy):
    """The MCP server that `open_gateway` gives.

    It is also an ASGI app for any asyncio server. Each event then crosses between threads, which
    `serve_http` avoids. Unlike on Trio, `serve_http` does not report the port that it chose, and
    `serve_stdio` takes no stream.
    """

    _new_crossing = AsyncioCrossing

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            # Hypercorn cancels this call right after its last event, and fails if the call has not
            # returned by then. A return from Trio's thread would come too late.
            from .._gateway.wire.asgi import answer_lifespan

            await answer_lifespan(receive, send)
        else:
            await self._call("__call__", scope, receive, send)

    async def serve_http(self, port: int, address: str = "127.0.0.1") -> None:
        """Serve HTTP until cancelled, or until the host closes.

        See `trio_mcp_host.Gateway.serve_http` for the details.

        Args:
            port: The port to listen on. The endpoint's path is `/mcp`.
            address: The address to listen on.

        Raises:
            ConfigError: The address is not loopback, and the gateway has no token and no users.
            HostError: The gateway cannot listen there.
        """
        await self._call("serve_http", port, address)

    async def serve_stdio(self) -> None:
        """Serve one client on stdin and stdout, until the client leaves."""
        await self._call("serve_stdio")

    async def get_token(self) -> str | None:
        """Return the bearer token that HTTP clients must send, or None with `token=False`.

        See `trio_mcp_host.Gateway.get_token` for the details.

        Raises:
            ConfigError: The token's file cannot be used.
        """
        token: str | None = await self._call("get_token")
        return token

    async def remove_user(self, name: str) -> None:
        """End a user's sessions, calls and servers, and delete their sign-ins.

        See `trio_mcp_host.Gateway.remove_user` for the details.

        Args:
            name: The user's name. First make sure that `users` refuses them from now on.
        """
        await self._call("remove_user", name)

    async def reload_users(self) -> None:
        """Read the file of users again now.

        See `trio_mcp_host.Gateway.reload_users` for the details.

        Raises:
            ConfigError: The file cannot be used. The users stay as they were.
        """
        await self._call("reload_users")

    async def drain(self) -> None:
        """Refuse new requests, and return once the current ones have been answered."""
        await self._call("drain")


@with_options_of(lambda: _trio.open_gateway)
def open_gateway(host: Host, **options: Any) -> AbstractAsyncContextManager[Gateway]:
    """Offer all of a host's servers as one MCP server, for the length of an `async with` block.

    See `trio_mcp_host.open_gateway` for the details.

    Args:
        host: An open host.
        **options: The keyword arguments of the Trio function.

    Raises:
        ConfigError: An option cannot be used.

    Example:
        async with open_host() as host, open_gateway(host) as gateway:
            await gateway.serve_http(8000)
    """
    if on_own_trio():
        return cast(Context[Gateway], _trio.open_gateway(cast(Any, host), **options))
    return Context(Gateway, _trio.open_gateway, host, **options)


class Query(QueryProxy, Items[Message]):
    """What `query` returns: an async iterator of messages, which is also a context manager."""

    async def __aenter__(self) -> Self:
        await self._enter()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await self._exit(error)

    async def aclose(self) -> None:
        """Stop the query, and wait until it and its own servers have stopped."""
        await self._close()


def query(
    *, prompt: Prompt, options: AgentOptions | None = None, host: Host | None = None
) -> Query:
    """Run the agent on a prompt, and iterate over its messages.

    The last message for a prompt is a `ResultMessage`. Under `async with`, everything has stopped
    when the block ends. After a `break` from a bare `async for`, everything stops within 0.25 s.

    See `trio_mcp_host.query` for the details.

    Args:
        prompt: Text, or an async iterable of user messages.
        options: The model, servers, rules and other settings.
        host: An open host to share. Without one, the query starts and stops its own servers.

    Raises:
        ConfigError: An option cannot be used.
        ResultError: The query ended in an error. This is raised after the `ResultMessage`.

    Example:
        options = AgentOptions(allowed_tools=["mcp__shop"])
        async for message in query(prompt="How many beans do we have?", options=options):
            if isinstance(message, ResultMessage):
                print(message.result)
    """
    make: Any = _trio.query if on_own_trio() else Query
    return cast(Query, make(prompt=prompt, options=options, host=host))


class AgentClient(ClientProxy):
    """A conversation of many prompts, over servers that stay up between them.

    One task may connect the client, and others may use or disconnect it.

    See `trio_mcp_host.AgentClient` for the details.

    Args:
        options: The model, servers, rules and other settings.
        host: An open host to share. Without one, the client starts and stops its own servers.

    Example:
        async with AgentClient(AgentOptions(allowed_tools=["mcp__shop"])) as client:
            await client.query("How many beans do we have?")
            async for message in client.receive_response():
                print(message)
    """

    _new_crossing = AsyncioCrossing

    if not TYPE_CHECKING:

        def __new__(cls, *arguments, **keywords):
            # A caller that is already on Trio gets the real client, and needs no bridge.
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
        """Start the conversation and its servers, without `async with`. End with `disconnect`.

        See `trio_mcp_host.AgentClient.connect` for the details.

        Args:
            prompt: A first prompt, as for `query`.

        Raises:
            ConfigError: An option cannot be used.
            HostError: The client is already connected.
        """
        await self._connect(prompt)

    async def disconnect(self) -> None:
        """End the conversation, and stop the servers that the client started."""
        await self._disconnect()

    @property
    def host(self) -> Host:
        """The host that has this conversation's servers."""
        return self._host(Host)

    def receive_response(self) -> AsyncIterator[Message]:
        """Iterate over the messages up to and including the next `ResultMessage`.

        See `trio_mcp_host.AgentClient.receive_response` for the details.

        Raises:
            ClosedError: The client is not connected.
        """
        return self._response(Items[Message])

    def receive_messages(self) -> AsyncIterator[Message]:
        """Iterate over every message, until the client disconnects.

        See `trio_mcp_host.AgentClient.receive_messages` for the details.

        Raises:
            ClosedError: The client is not connected.
        """
        return self._messages(Items[Message])

    query = method(_trio.AgentClient.query)
    """Queue a prompt. The agent works on it as you receive its messages.

    See `trio_mcp_host.AgentClient.query` for the details.

    Args:
        prompt: Text, or an async iterable of user messages.
        session_id: Accepted for `claude_agent_sdk` programs. A client has one conversation.

    Raises:
        ClosedError: The client is not connected.
        HostError: Too many prompts are already queued.
    """

    interrupt = method(_trio.AgentClient.interrupt)
    """End the current prompt with an error result. The conversation can go on.

    See `trio_mcp_host.AgentClient.interrupt` for the details.

    Raises:
        ClosedError: The client is not connected.
    """

    set_model = method(_trio.AgentClient.set_model)
    """Use another model from the next turn on.

    See `trio_mcp_host.AgentClient.set_model` for the details.

    Args:
        model: A model's name or object, or None for the default.

    Raises:
        ClosedError: The client is not connected.
    """

    set_permission_mode = method(_trio.AgentClient.set_permission_mode)
    """Change how later tool calls are permitted.

    See `trio_mcp_host.AgentClient.set_permission_mode` for the details.

    Args:
        mode: The new `PermissionMode`.

    Raises:
        ClosedError: The client is not connected.
    """

    get_transcript = method(_trio.AgentClient.get_transcript)
    """Return a copy of the conversation's entries, from its last compaction on.

    See `trio_mcp_host.AgentClient.get_transcript` for the details.

    Raises:
        ClosedError: The client is not connected.
    """

    get_context_usage = method(_trio.AgentClient.get_context_usage)
    """Return how much of the model's context the next request would fill.

    See `trio_mcp_host.AgentClient.get_context_usage` for the details.

    Raises:
        ClosedError: The client is not connected.
    """

    get_mcp_status = method(_trio.AgentClient.get_mcp_status)
    """Return every server's status, in a list under the key `mcpServers`.

    See `trio_mcp_host.AgentClient.get_mcp_status` for the details.

    Raises:
        ClosedError: The client is not connected.
    """

    get_server_info = method(_trio.AgentClient.get_server_info)
    """Return the slash commands (none) and output styles that `claude_agent_sdk` programs ask for.

    See `trio_mcp_host.AgentClient.get_server_info` for the details.

    Raises:
        ClosedError: The client is not connected.
    """

    reconnect_mcp_server = method(_trio.AgentClient.reconnect_mcp_server)
    """Restart a server.

    See `trio_mcp_host.AgentClient.reconnect_mcp_server` for the details.

    Args:
        server_name: The server's name.

    Raises:
        UnknownNameError: There is no such server.
        CallError: The server did not connect.
    """

    toggle_mcp_server = method(_trio.AgentClient.toggle_mcp_server)
    """Enable or disable a server.

    See `trio_mcp_host.AgentClient.toggle_mcp_server` for the details.

    Args:
        server_name: The server's name.
        enabled: Whether it should run.

    Raises:
        UnknownNameError: There is no such server.
    """

    stop_task = method(_trio.AgentClient.stop_task)
    """Stop a subagent. The call that started it fails, and the prompt goes on.

    See `trio_mcp_host.AgentClient.stop_task` for the details.

    Args:
        task_id: The id from its `TaskStartedMessage`.

    Raises:
        ClosedError: The client is not connected.
    """


ClaudeSDKClient = AgentClient
"""Another name for `AgentClient`, for programs that were written for `claude_agent_sdk`."""


login = method(_trio.login)
"""Sign in to a remote server through a browser, store the token, and reconnect.

See `trio_mcp_host.login` for the details.

Args:
    host: An open host.
    server: The server's name.
    open_url: Called with the address to visit. By default, the system's browser opens it.
    timeout: Seconds to wait for the user.

Raises:
    AuthError: The sign-in failed or timed out, or the server does not use one.
    UnknownNameError: There is no such server.

Example:
    async with open_host() as host:
        status = await login(host, "github")
"""

logout = method(_trio.logout)
"""Delete and revoke a server's stored token, and return whether there was one.

See `trio_mcp_host.logout` for the details.

Args:
    host: An open host.
    server: The server's name.

Raises:
    AuthError: The server is not remote, or the token could not be removed.
    UnknownNameError: There is no such server.
"""

list_sessions_from_store = awaited(_trio.list_sessions_from_store)
"""List a folder's stored conversations, newest first.

See `trio_mcp_host.list_sessions_from_store` for the details.

Args:
    session_store: The store that holds the conversations.
    directory: The folder whose conversations to list. By default, the current one.
    limit: The most conversations to return.
    offset: How many conversations to skip.

Raises:
    SessionStoreError: The store cannot be read.
"""

get_session_info_from_store = awaited(_trio.get_session_info_from_store)
"""Describe one stored conversation, or return None if there is no such conversation.

See `trio_mcp_host.get_session_info_from_store` for the details.

Args:
    session_store: The store that holds the conversations.
    session_id: The conversation's id.
    directory: The folder in which the conversation was held. By default, the current one.

Raises:
    SessionStoreError: The store cannot be read.
"""

get_session_messages_from_store = awaited(_trio.get_session_messages_from_store)
"""Return a stored conversation's whole history.

See `trio_mcp_host.get_session_messages_from_store` for the details.

Args:
    session_store: The store that holds the conversations.
    session_id: The conversation's id.
    directory: The folder in which the conversation was held. By default, the current one.
    limit: The most messages to return.
    offset: How many messages to skip.

Raises:
    SessionStoreError: The conversation cannot be found or read.
"""

get_subagent_messages_from_store = awaited(_trio.get_subagent_messages_from_store)
"""Return the whole history of one of a stored conversation's subagents.

See `trio_mcp_host.get_subagent_messages_from_store` for the details.

Args:
    session_store: The store that holds the conversations.
    session_id: The conversation's id.
    agent_id: An id from `list_subagents_from_store`.
    directory: The folder in which the conversation was held. By default, the current one.
    limit: The most messages to return.
    offset: How many messages to skip.

Raises:
    SessionStoreError: The conversation or the subagent cannot be found or read.
"""

list_subagents_from_store = awaited(_trio.list_subagents_from_store)
"""List the ids of a stored conversation's subagents, in the order in which they started.

See `trio_mcp_host.list_subagents_from_store` for the details.

Args:
    session_store: The store that holds the conversations.
    session_id: The conversation's id.
    directory: The folder in which the conversation was held. By default, the current one.

Raises:
    SessionStoreError: The conversation cannot be found or read.
"""

delete_session_via_store = awaited(_trio.delete_session_via_store)
"""Delete a stored conversation, with its saved results and its subagents.

See `trio_mcp_host.delete_session_via_store` for the details.

Args:
    session_store: The store that holds the conversations.
    session_id: The conversation's id. It is no error if there is no such conversation.
    directory: The folder in which the conversation was held. By default, the current one.

Raises:
    SessionStoreError: The store cannot be written.
"""


@on_either_loop
class EmbeddingRanker(_trio.EmbeddingRanker):
    """A ranker that searches tools by meaning. Its `rank` can also be awaited on asyncio.

    See `trio_mcp_host.EmbeddingRanker` for the arguments.
    """


@on_either_loop
class SqliteSessionStore(_trio.SqliteSessionStore):
    """A store that keeps conversations in a SQLite file. Its methods can be awaited on asyncio.

    See `trio_mcp_host.SqliteSessionStore` for the arguments.

    Example:
        options = AgentOptions(session_store=SqliteSessionStore("conversations.sqlite3"))
    """


if TYPE_CHECKING:
    from .._api import SdkMcpTool as SdkMcpTool
    from .._api import ToolAnnotations as ToolAnnotations
    from .._api import create_sdk_mcp_server as create_sdk_mcp_server
    from .._api import tool as tool
else:
    __all__, __getattr__ = exports(globals())
