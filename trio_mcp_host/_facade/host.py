"""This module defines `open_host` and `Host`, through which a program uses its servers.

`Host` checks its arguments and delegates. Control of servers goes to the `Fleet` in `_host`, and
every request goes through a `Toolset` from `_calls`, so that it meets the same hooks and deadlines
as an agent's call.
"""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

import trio

from .._calls.caller import Caller
from .._calls.hooks import Hooks
from .._calls.toolset import Toolset
from .._concurrency import off_loop, require_trio
from .._config.entries import parse_code_entry
from .._config.options import HostOptions, OnElicitation, OnSampling
from .._config.servers import ServerEntry
from .._config.settings import Settings, read_settings
from .._config.sources import Loaded, load_servers, may_read_files
from .._errors import CallError, ConfigError
from .._failure import Failure
from .._host.fleet import Fleet, open_fleet
from .._host.startup import Startup
from .._host.status import ServerStatus
from .._json import JsonObject, as_json
from .._jsonrpc.peer import OnProgress
from .._policy.locked import LockChange
from .._protocol import methods, skills
from .._protocol.callbacks import answerers_for
from .._protocol.skills import Skill
from .._records import snapshot
from .._tools.info import ToolInfo
from . import locking, results
from .project import keep_approved

if TYPE_CHECKING:
    import mcp_types

T = TypeVar("T")

_RESERVED = {
    "initialize": "the host makes the handshake",
    "subscriptions/listen": "use subscribe()",
    "tools/call": "use call_tool(), so that hooks see the call",
}


@contextlib.asynccontextmanager
async def open_host(
    options: HostOptions | None = None, *, parent: Host | None = None
) -> AsyncIterator[Host]:
    """Start every configured server, and yield a `Host` once the start-up waits are over.

    A server that fails raises nothing: its status in `Host.servers` says why. However the block
    ends, no server is left running. After a normal exit or an exception, a stdio server gets
    `close_grace` and `term_grace` to exit. After a cancellation, all servers are gone within 0.25
    s.

    By default, start-up does not wait for the servers of config files. Use `Host.wait_ready` or the
    option `startup_wait` if you need their tools at once.

    Args:
        options: The servers and settings. They are read once, here. By default the servers come
            from the usual config files.
        parent: An open host, whose servers this host can use too. This host's own servers are
            private to it, and hide the parent's servers of the same name.

    Yields:
        The host, which can be used until the block ends.

    Raises:
        ConfigError: An option, a variable or a config file cannot be used. A bad entry only fails
            its own server.
        ClosedError: `parent` has closed.

    Example:
        options = HostOptions(mcp_servers={"notes": {"command": "notes-server"}})
        async with open_host(options) as host:
            result = await host.call_tool("mcp__notes__search", {"text": "owls"})
    """
    require_trio()
    options = HostOptions() if options is None else snapshot(options)
    if not isinstance(parent, Host | None):
        raise ConfigError(f"parent must be an open Host, not a {type(parent).__name__}")
    if parent:
        options, settings = parent._fleet.shared.for_child(options)
    else:
        settings = read_settings(options)
    loaded = await read_servers(options, settings)
    async with open_fleet(options, settings, loaded, parent._fleet if parent else None) as fleet:
        yield Host(fleet)


async def read_servers(options: HostOptions, settings: Settings) -> Loaded:
    """Read the entries from the options and the config files, and ask for any approval."""
    if not may_read_files(options):
        # Most child hosts have no file to read, and a thread would double the cost of opening them.
        await trio.lowlevel.checkpoint()
        return load_servers(options, settings)
    loaded = await off_loop(lambda: load_servers(options, settings), abandon_on_cancel=True)
    if options.approve_project is None:
        return loaded
    return loaded._replace(servers=await keep_approved(loaded.servers, options.approve_project))


class Host:
    """A set of running MCP servers. Get one from `open_host`.

    Any number of tasks may use a host at once. Every request to a server waits for that server if
    it is `pending`, and has the deadline and idle timeout of a tool call. Results are the classes
    of `mcp.types`.

    Example:
        async with open_host() as host:
            status = await host.wait_ready("notes")
            print(status.status, [tool.name for tool in status.tools])
    """

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._plain_toolset = Toolset(fleet, Caller(hooks=Hooks([], fleet.shared.settings.cwd)))

    def __repr__(self) -> str:
        statuses = {name: server.status for name, server in self.servers.items()}
        return f"<Host {statuses}>"

    # Status

    @property
    def servers(self) -> Mapping[str, ServerStatus]:
        """A snapshot of every server's status, by name."""
        return MappingProxyType(
            {name: server.status for name, server in self._fleet.servers.items()}
        )

    @property
    def tools(self) -> Mapping[str, ToolInfo]:
        """A snapshot of every tool, by its issued name, such as `mcp__notes__search`.

        It includes cached tools, but not those of a server that is still starting.
        """
        return self._fleet.catalogue.tools

    @property
    def startup(self) -> Startup:
        """Which servers start-up waited for, why, and for how long."""
        return self._fleet.startup

    async def wait_ready(self, server: str) -> ServerStatus:
        """Connect a server if it is not yet connecting, and wait until it is not `pending`.

        Args:
            server: The server's name.

        Returns:
            The server's status, whether or not it has connected.

        Raises:
            UnknownNameError: There is no such server.
            ClosedError: The host has closed.
        """
        self._fleet.check_open()
        return await self._fleet.server(server).wait_settled()

    @contextlib.asynccontextmanager
    async def watch(self) -> AsyncIterator[trio.abc.ReceiveChannel[ServerStatus]]:
        """Follow the changes of every server's `status` from now on, in order.

        A slow reader never delays a server. A reader that falls 4,096 changes behind loses the
        oldest.

        Yields:
            A channel of `ServerStatus`, which ends when the host closes.

        Example:
            async with host.watch() as changes:
                async for server in changes:
                    print(server.name, server.status, server.error or "")
        """
        with self._fleet.shared.status_changes.watch() as changes:
            yield changes

    @contextlib.asynccontextmanager
    async def watch_tools(self) -> AsyncIterator[trio.abc.ReceiveChannel[str]]:
        """Follow the changes to `tools` from now on.

        A list that a server sends again unchanged is not a change. The backlog is limited as in
        `watch`.

        Yields:
            A channel that gives a server's name whenever its tools arrive, change or go.
        """
        with self._fleet.shared.tool_changes.watch() as changes:
            yield changes

    # Live control

    async def add_server(self, name: str, config: ServerEntry) -> ServerStatus:
        """Start another server, and wait until it is not `pending`.

        Args:
            name: A name that none of this host's own servers has.
            config: An entry, in any form that `mcp_servers` takes. A bad entry gives a `failed`
                server.

        Returns:
            The server's status, whether or not it has connected.

        Raises:
            ConfigError: The name is taken.
            ClosedError: The host has closed.
        """
        await trio.lowlevel.checkpoint()
        if name in self._fleet.own:
            raise ConfigError(f"there is already a server named {name!r}; remove it first")
        fleet = self._fleet
        parsed = parse_code_entry(name, config, fleet.shared.settings)
        return await fleet.add_from_code(parsed).wait_settled()

    async def remove_server(self, server: str) -> None:
        """Stop a server as in a normal close, and forget it. Watchers last see it as `disabled`.

        Args:
            server: The server's name.

        Raises:
            UnknownNameError: There is no such server.
            HostError: The server belongs to the parent host.
        """
        await trio.lowlevel.checkpoint()
        removed = self._fleet.remove(server)
        self._fleet.added.pop(server, None)
        await removed.wait_closed()

    async def reload_config(self) -> None:
        """Read the config files again, and stop or start the servers whose entries changed.

        This does not wait for servers to connect, and keeps the servers from `add_server`. Calls in
        flight on an edited server have 60 s to finish. New rules for tools apply without a restart,
        in child hosts too.

        Raises:
            ConfigError: A file cannot be used. Nothing has been changed.
            ClosedError: The host has closed.
        """
        fleet = self._fleet
        async with fleet.reloading:
            loaded = await read_servers(fleet.shared.options, fleet.shared.settings)
            fleet.check_open()
            if loaded.claude_settings.error:
                raise ConfigError(loaded.claude_settings.error)
            loaded.locks.check_none_vanished(since=fleet.locks)
            fleet.given, fleet.claude_settings = loaded.servers, loaded.claude_settings
            fleet.own_skills_folders, fleet.locks = loaded.skills_folders, loaded.locks
            for server in fleet.follow_config():
                await (server.wait_closed() if server.is_retired else server.apply_restrictions())

    async def reconnect(self, server: str) -> ServerStatus:
        """Restart a server, whatever its status, and wait until it is not `pending`.

        Calls in flight on that server fail with a `CallError`.

        Args:
            server: The server's name.

        Returns:
            The server's status, whether or not it has connected.

        Raises:
            UnknownNameError: There is no such server.
            HostError: The server belongs to the parent host, or the host has closed.
        """
        await trio.lowlevel.checkpoint()
        self._fleet.check_open()
        target = self._fleet.own_server(server)
        target.restart()
        return await target.wait_settled()

    async def set_enabled(self, server: str, enabled: bool) -> ServerStatus:
        """Start a disabled server, or stop a server as in a normal close and withdraw its tools.

        Args:
            server: The server's name.
            enabled: Whether the server should run.

        Returns:
            The server's status, once it is not `pending`.

        Raises:
            UnknownNameError: There is no such server.
            HostError: The server belongs to the parent host, or the host has closed.
        """
        await trio.lowlevel.checkpoint()
        self._fleet.check_open()
        target = self._fleet.own_server(server)
        if not enabled:
            target.disable("it was disabled")
            await target.wait_closed()
            return target.status
        if target.status.status == "disabled":
            target.restart()
        return await target.wait_settled()

    # Lock files

    async def check_lock(self, *servers: str) -> list[LockChange]:
        """Connect servers, and compare what they list with their lock files. Nothing is written.

        Args:
            *servers: The servers' names. With none, all enabled servers are checked.

        Returns:
            The differences. The list is empty if every server is as it was locked.

        Raises:
            UnknownNameError: There is no such server.
            ConfigError: A lock file cannot be read, or a server has no config file and the option
                `lock_file` is not set.
        """
        return await locking.check(self._fleet, servers)

    async def update_lock(self, *servers: str) -> list[LockChange]:
        """Accept what servers list now, by writing their lock files. This takes effect at once.

        Args:
            *servers: The servers' names. With none, all enabled servers are locked.

        Returns:
            The differences that were accepted.

        Raises:
            UnknownNameError: There is no such server.
            ConfigError: A lock file cannot be read or written, or a server has no config file and
                the option `lock_file` is not set.
            HostError: One of the servers did not connect. Nothing has been written.
        """
        return await locking.update(self._fleet, servers)

    # Tools

    def search_tools(self, query: str, max_results: int = 5) -> list[ToolInfo]:
        """Search among `tools`.

        If nothing matches, the host connects to the remote servers whose lists are cached, at most
        once a minute each. This method does not wait for them: `watch_tools` says when to search
        again.

        Args:
            query: Keywords, of which a `+word` is required, or `select:name,name` for tools by
                name.
            max_results: The most tools to return.

        Returns:
            The matching tools, best first.
        """
        hits = self._fleet.catalogue.index.search(query, max_results)
        # A search also works after the host has closed, and from another thread.
        if not hits and not self._fleet.is_closed and trio.lowlevel.in_trio_run():
            for server in self._plain_toolset.servers_to_recheck():
                server.ask_for_new_tools()
        return hits

    async def call_tool(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        meta: Mapping[str, Any] | None = None,
        on_progress: OnProgress | None = None,
        on_elicitation: OnElicitation | None = None,
        on_sampling: OnSampling | None = None,
    ) -> mcp_types.CallToolResult:
        """Call a tool, and return its result.

        The host's hooks see the call, but an agent's permission rules and output limit do not
        apply. A tool that a config file hides or a lock file withholds cannot be called. A call
        that may have run is never sent again. Cancelling the call tells the server, and leaves the
        connection usable.

        Args:
            name: The tool's issued name, usually `mcp__<server>__<tool>`. If that server is
                `pending`, the call waits for it.
            arguments: The tool's arguments, which must be JSON.
            meta: Sent as the request's `_meta`.
            on_progress: Awaited in this task as `on_progress(progress, total, message)`.
            on_elicitation: Replaces the host's callback for questions that can be traced to this
                call.
            on_sampling: Likewise, for requests to sample a model.

        Returns:
            The result. If the tool reported an error, `is_error` is set. `structured_content` is
            not checked against the tool's `outputSchema`: the tool has run by then, and a server's
            schema can hold a pattern that never finishes.

        Raises:
            CallError: There is no result. `may_have_run` says whether the server may have acted.
            CallTimeoutError: The call reached its deadline or its idle timeout.
            UnknownNameError: There is no such tool.

        Example:
            result = await host.call_tool("mcp__notes__search", {"text": "owls"})
            if not result.is_error:
                print(result.content)
        """
        if not (arguments is None or isinstance(arguments, (dict, Mapping))):
            raise TypeError(f"arguments must be a mapping, not a {type(arguments).__name__}")
        plain = self._as_json(arguments or {}, name)
        toolset = self._toolset(meta, on_progress, on_elicitation, on_sampling)
        if not results.BLOCKS:
            await results.load()
        return await results.call_result(await toolset.run(await toolset.find(name, plain)))

    # Resources and prompts

    async def list_resources(self, server: str) -> list[mcp_types.Resource]:
        """Return a server's resources, from all pages. The list is empty if it offers none.

        Args:
            server: The server's name.

        Raises:
            CallError: The request failed.
            UnknownNameError: There is no such server.
        """
        await results.load()
        return await results.resources(
            await self._list(server, "resources", methods.list_resources)
        )

    async def list_resource_templates(self, server: str) -> list[mcp_types.ResourceTemplate]:
        """Return the URI templates under which a server has more resources.

        Args:
            server: The server's name.

        Raises:
            CallError: The request failed.
            UnknownNameError: There is no such server.
        """
        await results.load()
        method = methods.list_resource_templates
        return await results.templates(await self._list(server, "templates", method))

    async def read_resource(
        self,
        server: str,
        uri: str,
        *,
        meta: Mapping[str, Any] | None = None,
        on_progress: OnProgress | None = None,
        on_elicitation: OnElicitation | None = None,
        on_sampling: OnSampling | None = None,
    ) -> mcp_types.ReadResourceResult:
        """Return the contents of one of a server's resources.

        Args:
            server: The server's name.
            uri: The resource's URI.
            meta: As for `call_tool`.
            on_progress: As for `call_tool`.
            on_elicitation: As for `call_tool`.
            on_sampling: As for `call_tool`.

        Raises:
            CallError: The request failed, or the server has no such resource.
            UnknownNameError: There is no such server.
        """
        toolset = self._toolset(meta, on_progress, on_elicitation, on_sampling)
        await results.load()
        target = self._fleet.server(server)
        read = await toolset.request(target, "Reading a resource", methods.read_resource, uri)
        return await results.resource_result(read)

    async def list_prompts(self, server: str) -> list[mcp_types.Prompt]:
        """Return a server's prompts, from all pages. The list is empty if it offers none.

        Args:
            server: The server's name.

        Raises:
            CallError: The request failed.
            UnknownNameError: There is no such server.
        """
        await results.load()
        return await results.prompts(await self._list(server, "prompts", methods.list_prompts))

    async def get_prompt(
        self,
        server: str,
        name: str,
        arguments: Mapping[str, str] | None = None,
        *,
        meta: Mapping[str, Any] | None = None,
        on_progress: OnProgress | None = None,
        on_elicitation: OnElicitation | None = None,
        on_sampling: OnSampling | None = None,
    ) -> mcp_types.GetPromptResult:
        """Return one of a server's prompts, filled in with its arguments.

        Args:
            server: The server's name.
            name: The prompt's name on that server.
            arguments: The prompt's arguments. Each value must be a string.
            meta: As for `call_tool`.
            on_progress: As for `call_tool`.
            on_elicitation: As for `call_tool`.
            on_sampling: As for `call_tool`.

        Raises:
            CallError: The request failed, or the server has no such prompt.
            UnknownNameError: There is no such server.
        """
        toolset = self._toolset(meta, on_progress, on_elicitation, on_sampling)
        what, given = f"Prompt {name!r}", dict(arguments or {})
        await results.load()
        target = self._fleet.server(server)
        prompt = await toolset.request(target, what, methods.get_prompt, name, given)
        return await results.prompt_result(prompt)

    async def complete(
        self,
        server: str,
        argument: str,
        value: str = "",
        *,
        prompt: str | None = None,
        template: str | None = None,
        context: Mapping[str, str] | None = None,
    ) -> mcp_types.Completion:
        """Ask a server to suggest values for an argument of a prompt or a resource template.

        Args:
            server: The server's name.
            argument: The argument's name.
            value: What has been typed so far.
            prompt: The prompt's name. Give either this or `template`.
            template: The resource's URI template.
            context: The other arguments, as far as they have been chosen.

        Returns:
            The suggestions, in `values`. A server that does not offer completion gives none.

        Raises:
            CallError: The request failed.
            UnknownNameError: There is no such server.
            TypeError: Both or neither of `prompt` and `template` were given.
        """
        if (prompt is None) == (template is None):
            raise TypeError("complete() takes either prompt= or template=")
        ref = {"type": "ref/resource", "uri": template}
        params: dict[str, Any] = {
            "ref": ref if prompt is None else {"type": "ref/prompt", "name": prompt},
            "argument": {"name": argument, "value": value},
        }
        if context:
            params["context"] = {"arguments": dict(context)}
        await results.load()
        found = await self._ask(server, "Completion", methods.complete, self._as_json(params))
        return results.completion(found)

    @contextlib.asynccontextmanager
    async def subscribe(
        self, server: str, *uris: str
    ) -> AsyncIterator[trio.abc.ReceiveChannel[mcp_types.ServerNotification]]:
        """Follow the changes to a server's resources and to its lists of resources and prompts.

        The subscription is in place on entry, and is made again after each reconnection. Changes
        may have been missed in between, so everything is then reported as changed. A change that
        has not been read yet is not queued twice. For changes to tools, use `watch_tools`.

        A subscription with URIs keeps the server from being stopped as idle. A subscription without
        URIs neither keeps it running nor starts a server whose tools are cached.

        Args:
            server: The server's name.
            *uris: The resources to follow. Changes to their parts are reported too.

        Yields:
            A channel of `ResourceUpdatedNotification`, `ResourceListChangedNotification` and
            `PromptListChangedNotification`. It ends when the server is removed or the host closes.

        Raises:
            CallError: The server refused the subscription, or did not confirm it in time.
            UnknownNameError: There is no such server.

        Example:
            async with host.subscribe("notes", "notes://today") as changes:
                async for change in changes:
                    print(change.method)
        """
        if not all(isinstance(uri, str) for uri in uris):
            raise TypeError("subscribe() takes each URI as a string of its own")
        await results.load()
        async with self._plain_toolset.subscribe(server, uris) as changes:
            yield results.Notifications(changes)

    # Skills

    async def list_skills(self, server: str) -> list[Skill]:
        """Return a server's skills, without reading any of their files.

        An entry that is malformed, or that lists a file outside its folder, is left out with a
        warning.

        Args:
            server: The server's name.

        Raises:
            CallError: The request failed.
            UnknownNameError: There is no such server.
        """
        return await self._ask(server, "Listing skills", skills.list_skills, server)

    async def get_skill(self, server: str, uri: str) -> Skill:
        """Return the current entry of one skill, even if the server does not list it.

        Args:
            server: The server's name.
            uri: The URI of the skill's `SKILL.md`.

        Raises:
            CallError: The request failed, or the entry is malformed.
            UnknownNameError: There is no such server.
        """
        return await self._ask(server, "Getting a skill", skills.get_skill, server, uri)

    async def read_skill(self, skill: Skill, path: str = "SKILL.md") -> bytes:
        """Return one of a skill's files, after checking it against the skill's entry.

        The file must have the size and SHA-256 digest that the entry gives. `SKILL.md` must also
        have the entry's front matter, within its first 64 KiB. A match does not show that the
        server can be trusted.

        A file may have the 16 MiB that the specification allows. While it is read, the connection
        accepts a message of three times the file's size (at most 32 MiB on a WebSocket), unless you
        have set `max_message_size`.

        Args:
            skill: An entry from `list_skills` or `get_skill`. Get it again after the skill is
                updated.
            path: The file's path within the skill.

        Raises:
            CallError: The request failed, or the file is not in the entry or does not match it.
            UnknownNameError: The skill's server has been removed.
        """
        what = f"Reading skill {skill.name!r}"
        return await self._ask(skill.server, what, skills.read_file, skill, path)

    # Anything else

    async def request(
        self, server: str, method: str, params: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Send any other request, such as an extension's, and return its result unchanged.

        The host adds the revision's envelope and headers, and answers `input_required`. A
        `resultType` that the host does not know is an error, unless you have declared an extension
        in the option `extensions`.

        Args:
            server: The server's name.
            method: The JSON-RPC method.
            params: Its parameters, which must be JSON.

        Raises:
            CallError: The request failed.
            UnknownNameError: There is no such server.
            ValueError: The method is `initialize`, `subscriptions/listen` or `tools/call`.
        """
        if method in _RESERVED:
            raise ValueError(f"{method} cannot be sent with request(): {_RESERVED[method]}")
        given = None if params is None else self._as_json(params)
        return await self._ask(server, f"Request {method!r}", methods.request, method, given)

    async def _ask(
        self, server: str, what: str, method: Callable[..., Awaitable[T]], *arguments: object
    ) -> T:
        return await self._plain_toolset.request(
            self._fleet.server(server), what, method, *arguments
        )

    async def _list(
        self, server: str, what: str, method: Callable[..., Awaitable[list[JsonObject]]]
    ) -> list[JsonObject]:
        if not (target := self._fleet.server(server)).whole:
            return []
        return await self._plain_toolset.request(target, f"Listing {what}", method, is_call=False)

    def _toolset(
        self,
        meta: Mapping[str, Any] | None = None,
        on_progress: OnProgress | None = None,
        on_elicitation: OnElicitation | None = None,
        on_sampling: OnSampling | None = None,
    ) -> Toolset:
        """Return the toolset for one of the application's calls: the host's hooks, and no rules."""
        shared = self._fleet.shared
        if not (shared.hooks or meta or on_progress or on_elicitation or on_sampling):
            return self._plain_toolset
        caller = Caller(
            hooks=Hooks(shared.hooks, shared.settings.cwd),
            answerers=answerers_for(on_elicitation, on_sampling),
            on_progress=on_progress,
            meta=self._as_json(meta) if meta else None,
        )
        return Toolset(self._fleet, caller)

    def _as_json(self, given: Mapping[str, Any], tool_name: str = "") -> JsonObject:
        """Copy a request's data as JSON before any hook runs, so hooks see exactly what is sent."""
        try:
            copy: JsonObject = as_json(given)
        except ValueError as error:
            failure = Failure(kind="bad-request", cause=f"the request is not JSON: {error}")
            server = tool.server if (tool := self.tools.get(tool_name)) else ""
            message = f"The request did not run: {failure}"
            raise CallError(message, server=server, may_have_run=False, failure=failure) from None
        return copy
