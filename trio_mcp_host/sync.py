"""The package as blocking calls, for a program with no event loop.

Any thread may use any object, and Ctrl-C cancels a call. The calls also work while an event loop is
running, as in Jupyter, and block that loop.

Tools, hooks and callbacks may be plain functions, which run in worker threads with a copy of the
caller's context variables. Except for tools, their annotations ask for `async def`, so a type
checker will object to a plain function. See docs/asyncio.md.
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
    """Make a blocking function that runs an async function of ours in the Trio thread."""

    @functools.wraps(function)
    def cross(*arguments: P.args, **keywords: P.kwargs) -> T:
        return block(call(BlockingCrossing(), function, arguments, keywords))

    return cross


def _method(
    function: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """Like `_blocking`, but typed so that the first argument can be a proxy."""
    return _blocking(function)


class _Context(ContextProxy[T]):
    """A context manager that stands in for an `async with` block on Trio."""

    _new_crossing = BlockingCrossing

    def __enter__(self) -> T:
        return block(self._enter())

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        block(self._exit(error))


class _Items(IteratorProxy[T]):
    """An iterator that stands in for an async iterator on Trio."""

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
    """Make the blocking form of a method such as `Host.watch`, whose block gives a channel."""

    @functools.wraps(function)
    def cross(self: object, /, *arguments: P.args, **keywords: P.kwargs) -> _Context[_Items[T]]:
        return _Context(_Items, function, self, *arguments, **keywords)

    return cross


class Host(HostProxy):
    """The running servers that `open_host` gives. Any number of threads may use it at once."""

    _new_crossing = BlockingCrossing

    wait_ready = _method(_trio.Host.wait_ready)
    """Wait until a server is no longer `pending`, and return its status.

    See `trio_mcp_host.Host.wait_ready` for the details.

    Args:
        server: The server's name.

    Raises:
        UnknownNameError: There is no such server.
    """

    add_server = _method(_trio.Host.add_server)
    """Start another server, and return its status once it has connected or failed.

    See `trio_mcp_host.Host.add_server` for the details.

    Args:
        name: A name for the server.
        config: An entry, as in `mcp_servers`.

    Raises:
        ConfigError: The host already has a server of this name.
    """

    remove_server = _method(_trio.Host.remove_server)
    """Stop a server and forget it.

    See `trio_mcp_host.Host.remove_server` for the details.

    Args:
        server: The server's name.

    Raises:
        UnknownNameError: There is no such server.
        HostError: The server belongs to a parent host.
    """

    reload_config = _method(_trio.Host.reload_config)
    """Read the config files again, and stop or start the servers whose entries changed.

    See `trio_mcp_host.Host.reload_config` for the details.

    Raises:
        ConfigError: A file cannot be used. The host is left as it was.
    """

    check_lock = _method(_trio.Host.check_lock)
    """Connect servers, and return how they differ from their lock files.

    See `trio_mcp_host.Host.check_lock` for the details.

    Args:
        *servers: Their names. By default, every enabled server.

    Raises:
        UnknownNameError: There is no such server.
    """

    update_lock = _method(_trio.Host.update_lock)
    """Write what servers list now to their lock files, and return what changed.

    See `trio_mcp_host.Host.update_lock` for the details.

    Args:
        *servers: Their names. By default, every enabled server.

    Raises:
        HostError: One of the servers did not connect. Nothing was written.
    """

    reconnect = _method(_trio.Host.reconnect)
    """Restart a server, and return its status once it has connected or failed.

    See `trio_mcp_host.Host.reconnect` for the details.

    Args:
        server: The server's name.

    Raises:
        UnknownNameError: There is no such server.
        HostError: The server belongs to a parent host.
    """

    set_enabled = _method(_trio.Host.set_enabled)
    """Start a disabled server or stop a running one, and return its status.

    See `trio_mcp_host.Host.set_enabled` for the details.

    Args:
        server: The server's name.
        enabled: Whether it should run.

    Raises:
        UnknownNameError: There is no such server.
        HostError: The server belongs to a parent host.
    """

    call_tool = _method(_trio.Host.call_tool)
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
        result = host.call_tool("mcp__shop__count_stock", {"item": "beans"})
        print(result.content)
    """

    list_resources = _method(_trio.Host.list_resources)
    """Return all the resources that a server lists.

    See `trio_mcp_host.Host.list_resources` for the details.

    Args:
        server: The server's name.

    Raises:
        UnknownNameError: There is no such server.
        CallError: The request ended without a result.
    """

    list_resource_templates = _method(_trio.Host.list_resource_templates)
    """Return the URI templates under which a server has more resources.

    See `trio_mcp_host.Host.list_resource_templates` for the details.

    Args:
        server: The server's name.

    Raises:
        UnknownNameError: There is no such server.
        CallError: The request ended without a result.
    """

    read_resource = _method(_trio.Host.read_resource)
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

    list_prompts = _method(_trio.Host.list_prompts)
    """Return all the prompts that a server lists.

    See `trio_mcp_host.Host.list_prompts` for the details.

    Args:
        server: The server's name.

    Raises:
        UnknownNameError: There is no such server.
        CallError: The request ended without a result.
    """

    get_prompt = _method(_trio.Host.get_prompt)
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

    complete = _method(_trio.Host.complete)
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

    list_skills = _method(_trio.Host.list_skills)
    """Return the skills that a server lists, without reading their files.

    See `trio_mcp_host.Host.list_skills` for the details.

    Args:
        server: The server's name.

    Raises:
        UnknownNameError: There is no such server.
        CallError: The request ended without a result.
    """

    get_skill = _method(_trio.Host.get_skill)
    """Return the current entry of one skill.

    See `trio_mcp_host.Host.get_skill` for the details.

    Args:
        server: The server's name.
        uri: The URI of the skill's `SKILL.md`.

    Raises:
        UnknownNameError: There is no such server.
        CallError: The request ended without a result.
    """

    read_skill = _method(_trio.Host.read_skill)
    """Return the bytes of one of a skill's files.

    See `trio_mcp_host.Host.read_skill` for the details.

    Args:
        skill: A skill from `list_skills` or `get_skill`.
        path: The file's path within the skill.

    Raises:
        CallError: The file cannot be read, or does not match `skill`.
    """

    request = _method(_trio.Host.request)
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

    watch = _watcher(_trio.Host.watch)
    """Use in `with`, to iterate over every later change of a server's status.

    See `trio_mcp_host.Host.watch` for the details.
    """

    watch_tools = _watcher(_trio.Host.watch_tools)
    """Use in `with`, to iterate over the names of servers whose tools change.

    See `trio_mcp_host.Host.watch_tools` for the details.
    """

    subscribe = _watcher(_trio.Host.subscribe)
    """Use in `with`, to iterate over changes to a server's resources and prompts.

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
) -> AbstractContextManager[Host]:
    """Start the servers, and give a `Host` for the length of a `with` block.

    A server that fails shows in `Host.servers` and raises nothing. However the block ends, and in
    whichever thread, no server is left running.

    See `trio_mcp_host.open_host` for the details.

    Args:
        options: The servers and settings. By default, the servers of `.mcp.json`.
        parent: An open host, whose servers this host then has as well as its own.

    Raises:
        ConfigError: An option or a config file cannot be used.

    Example:
        with open_host() as host:
            print(list(host.tools))
    """
    return _Context(Host, _trio.open_host, options, parent=parent)


class Gateway(GatewayProxy):
    """The MCP server that `open_gateway` gives."""

    _new_crossing = BlockingCrossing

    def serve_http(self, port: int, address: str = "127.0.0.1") -> None:
        """Serve HTTP until Ctrl-C, or until the host closes.

        See `trio_mcp_host.Gateway.serve_http` for the details.

        Args:
            port: The port to listen on. The endpoint's path is `/mcp`.
            address: The address to listen on.

        Raises:
            ConfigError: The address is not loopback, and the gateway has no token and no users.
            HostError: The gateway cannot listen there.
        """
        block(self._call("serve_http", port, address))

    def serve_stdio(self) -> None:
        """Serve one client on stdin and stdout, until the client leaves."""
        block(self._call("serve_stdio"))

    def get_token(self) -> str | None:
        """Return the bearer token that HTTP clients must send, or None with `token=False`.

        See `trio_mcp_host.Gateway.get_token` for the details.

        Raises:
            ConfigError: The token's file cannot be used.
        """
        token: str | None = block(self._call("get_token"))
        return token

    def remove_user(self, name: str) -> None:
        """End a user's sessions, calls and servers, and delete their sign-ins.

        See `trio_mcp_host.Gateway.remove_user` for the details.

        Args:
            name: The user's name. First make sure that `users` refuses them from now on.
        """
        block(self._call("remove_user", name))

    def reload_users(self) -> None:
        """Read the file of users again now.

        See `trio_mcp_host.Gateway.reload_users` for the details.

        Raises:
            ConfigError: The file cannot be used. The users stay as they were.
        """
        block(self._call("reload_users"))

    def drain(self) -> None:
        """Refuse new requests, and return once the current ones have been answered."""
        block(self._call("drain"))


@with_options_of(lambda: _trio.open_gateway)
def open_gateway(host: Host, **options: Any) -> AbstractContextManager[Gateway]:
    """Offer all of a host's servers as one MCP server, for the length of a `with` block.

    See `trio_mcp_host.open_gateway` for the details.

    Args:
        host: An open host.
        **options: The keyword arguments of the Trio function.

    Raises:
        ConfigError: An option cannot be used.

    Example:
        with open_host() as host, open_gateway(host) as gateway:
            gateway.serve_http(8000)
    """
    return _Context(Gateway, _trio.open_gateway, host, **options)


class Query(QueryProxy, _Items[Message]):
    """What `query` returns: an iterator of messages, which is also a context manager."""

    def __enter__(self) -> Self:
        block(self._enter())
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        block(self._exit(error))

    def close(self) -> None:
        """Stop the query, and wait until it and its own servers have stopped."""
        block(self._close())


def query(
    *, prompt: Prompt, options: AgentOptions | None = None, host: Host | None = None
) -> Query:
    """Run the agent on a prompt, and iterate over its messages.

    The last message for a prompt is a `ResultMessage`. Under `with`, everything has stopped when
    the block ends. After a `break` from a bare `for`, everything stops within 0.25 s.

    See `trio_mcp_host.query` for the details.

    Args:
        prompt: Text, or an iterator of user messages.
        options: The model, servers, rules and other settings.
        host: An open host to share. Without one, the query starts and stops its own servers.

    Raises:
        ConfigError: An option cannot be used.
        ResultError: The query ended in an error. This is raised after the `ResultMessage`.

    Example:
        options = AgentOptions(allowed_tools=["mcp__shop"])
        for message in query(prompt="How many beans do we have?", options=options):
            if isinstance(message, ResultMessage):
                print(message.result)
    """
    return Query(prompt=prompt, options=options, host=host)


class AgentClient(ClientProxy):
    """A conversation of many prompts, over servers that stay up between them.

    One thread may connect the client, and others may use or disconnect it.

    See `trio_mcp_host.AgentClient` for the details.

    Args:
        options: The model, servers, rules and other settings.
        host: An open host to share. Without one, the client starts and stops its own servers.

    Example:
        with AgentClient(AgentOptions(allowed_tools=["mcp__shop"])) as client:
            client.query("How many beans do we have?")
            for message in client.receive_response():
                print(message)
    """

    _new_crossing = BlockingCrossing

    def __init__(self, options: AgentOptions | None = None, *, host: Host | None = None) -> None:
        super().__init__(options, host)

    def __enter__(self) -> Self:
        self.connect()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        block(self._disconnect(error))

    def connect(self, prompt: Prompt | None = None) -> None:
        """Start the conversation and its servers, without `with`. End with `disconnect`.

        See `trio_mcp_host.AgentClient.connect` for the details.

        Args:
            prompt: A first prompt, as for `query`.

        Raises:
            ConfigError: An option cannot be used.
            HostError: The client is already connected.
        """
        block(self._connect(prompt))

    def disconnect(self) -> None:
        """End the conversation, and stop the servers that the client started."""
        block(self._disconnect())

    @property
    def host(self) -> Host:
        """The host that has this conversation's servers."""
        return self._host(Host)

    def receive_response(self) -> Iterator[Message]:
        """Iterate over the messages up to and including the next `ResultMessage`.

        See `trio_mcp_host.AgentClient.receive_response` for the details.

        Raises:
            ClosedError: The client is not connected.
        """
        return self._response(_Items[Message])

    def receive_messages(self) -> Iterator[Message]:
        """Iterate over every message, until the client disconnects.

        See `trio_mcp_host.AgentClient.receive_messages` for the details.

        Raises:
            ClosedError: The client is not connected.
        """
        return self._messages(_Items[Message])

    def query(self, prompt: Prompt, session_id: str = "default") -> None:
        """Queue a prompt. The agent works on it as you receive its messages.

        See `trio_mcp_host.AgentClient.query` for the details.

        Args:
            prompt: Text, or an iterator of user messages.
            session_id: Accepted for `claude_agent_sdk` programs. A client has one conversation.

        Raises:
            ClosedError: The client is not connected.
            HostError: Too many prompts are already queued.
        """
        block(call(BlockingCrossing(), _trio.AgentClient.query, [self, prompt, session_id], {}))

    interrupt = _method(_trio.AgentClient.interrupt)
    """End the current prompt with an error result. The conversation can go on.

    See `trio_mcp_host.AgentClient.interrupt` for the details.

    Raises:
        ClosedError: The client is not connected.
    """

    set_model = _method(_trio.AgentClient.set_model)
    """Use another model from the next turn on.

    See `trio_mcp_host.AgentClient.set_model` for the details.

    Args:
        model: A model's name or object, or None for the default.

    Raises:
        ClosedError: The client is not connected.
    """

    set_permission_mode = _method(_trio.AgentClient.set_permission_mode)
    """Change how later tool calls are permitted.

    See `trio_mcp_host.AgentClient.set_permission_mode` for the details.

    Args:
        mode: The new `PermissionMode`.

    Raises:
        ClosedError: The client is not connected.
    """

    get_transcript = _method(_trio.AgentClient.get_transcript)
    """Return a copy of the conversation's entries, from its last compaction on.

    See `trio_mcp_host.AgentClient.get_transcript` for the details.

    Raises:
        ClosedError: The client is not connected.
    """

    get_context_usage = _method(_trio.AgentClient.get_context_usage)
    """Return how much of the model's context the next request would fill.

    See `trio_mcp_host.AgentClient.get_context_usage` for the details.

    Raises:
        ClosedError: The client is not connected.
    """

    get_mcp_status = _method(_trio.AgentClient.get_mcp_status)
    """Return every server's status, in a list under the key `mcpServers`.

    See `trio_mcp_host.AgentClient.get_mcp_status` for the details.

    Raises:
        ClosedError: The client is not connected.
    """

    get_server_info = _method(_trio.AgentClient.get_server_info)
    """Return the slash commands (none) and output styles that `claude_agent_sdk` programs ask for.

    See `trio_mcp_host.AgentClient.get_server_info` for the details.

    Raises:
        ClosedError: The client is not connected.
    """

    reconnect_mcp_server = _method(_trio.AgentClient.reconnect_mcp_server)
    """Restart a server.

    See `trio_mcp_host.AgentClient.reconnect_mcp_server` for the details.

    Args:
        server_name: The server's name.

    Raises:
        UnknownNameError: There is no such server.
        CallError: The server did not connect.
    """

    toggle_mcp_server = _method(_trio.AgentClient.toggle_mcp_server)
    """Enable or disable a server.

    See `trio_mcp_host.AgentClient.toggle_mcp_server` for the details.

    Args:
        server_name: The server's name.
        enabled: Whether it should run.

    Raises:
        UnknownNameError: There is no such server.
    """

    stop_task = _method(_trio.AgentClient.stop_task)
    """Stop a subagent. The call that started it fails, and the prompt goes on.

    See `trio_mcp_host.AgentClient.stop_task` for the details.

    Args:
        task_id: The id from its `TaskStartedMessage`.

    Raises:
        ClosedError: The client is not connected.
    """


ClaudeSDKClient = AgentClient
"""Another name for `AgentClient`, for programs that were written for `claude_agent_sdk`."""


login = _method(_trio.login)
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
    with open_host() as host:
        status = login(host, "github")
"""

logout = _method(_trio.logout)
"""Delete and revoke a server's stored token, and return whether there was one.

See `trio_mcp_host.logout` for the details.

Args:
    host: An open host.
    server: The server's name.

Raises:
    AuthError: The server is not remote, or the token could not be removed.
    UnknownNameError: There is no such server.
"""

list_sessions_from_store = _blocking(_trio.list_sessions_from_store)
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

get_session_info_from_store = _blocking(_trio.get_session_info_from_store)
"""Describe one stored conversation, or return None if there is no such conversation.

See `trio_mcp_host.get_session_info_from_store` for the details.

Args:
    session_store: The store that holds the conversations.
    session_id: The conversation's id.
    directory: The folder in which the conversation was held. By default, the current one.

Raises:
    SessionStoreError: The store cannot be read.
"""

get_session_messages_from_store = _blocking(_trio.get_session_messages_from_store)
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

get_subagent_messages_from_store = _blocking(_trio.get_subagent_messages_from_store)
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

list_subagents_from_store = _blocking(_trio.list_subagents_from_store)
"""List the ids of a stored conversation's subagents, in the order in which they started.

See `trio_mcp_host.list_subagents_from_store` for the details.

Args:
    session_store: The store that holds the conversations.
    session_id: The conversation's id.
    directory: The folder in which the conversation was held. By default, the current one.

Raises:
    SessionStoreError: The conversation cannot be found or read.
"""

delete_session_via_store = _blocking(_trio.delete_session_via_store)
"""Delete a stored conversation, with its saved results and its subagents.

See `trio_mcp_host.delete_session_via_store` for the details.

Args:
    session_store: The store that holds the conversations.
    session_id: The conversation's id. It is no error if there is no such conversation.
    directory: The folder in which the conversation was held. By default, the current one.

Raises:
    SessionStoreError: The store cannot be written.
"""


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
        """Make a tool of a function, plain or async, that takes a dict of arguments.

        See `trio_mcp_host.tool` for the details.

        Args:
            name: The tool's name within its server.
            description: What the model is told about the tool.
            input_schema: A JSON Schema, a `TypedDict`, or a dict of names to types.
            annotations: Hints, such as `readOnlyHint`.

        Example:
            @tool("greet", "Greet someone", {"name": str})
            def greet(arguments):
                return f"Hello, {arguments['name']}."
        """
else:
    __all__, __getattr__ = exports(globals())
