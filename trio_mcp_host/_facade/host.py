"""`open_host` and the `Host`: many servers, under one nursery."""

# mypy: disable-error-code="no-any-return"
from __future__ import annotations

import contextlib
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

import trio

from .._calls.hooks import Hooks
from .._concurrency import off_loop, require_trio
from .._config.entries import parse_code_entry
from .._config.options import HostOptions, OnElicitation, OnSampling
from .._config.servers import ServerConfig, ServerEntry
from .._config.settings import Settings, read_settings
from .._config.sources import load_servers
from .._errors import ConfigError
from .._host.calls import Call, call_tool, classes, plain, request
from .._host.fleet import Fleet, open_fleet
from .._host.listening import listen
from .._host.startup import Startup
from .._host.status import ServerStatus
from .._jsonrpc.peer import OnProgress
from .._protocol import methods, skills
from .._protocol.callbacks import answerers_for
from .._protocol.origin import Origin
from .._protocol.session import Session
from .._protocol.skills import Skill
from .._tools.info import ToolInfo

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
    """Start every server, and enter once the start-up waits are over.

    A server that fails shows in `Host.servers` and raises nothing. When the block ends, however
    it ends, no server is left running.

    With a `parent`, the host has the parent's servers too. Its own are private to it, and hide the
    parent's of the same name.
    """
    require_trio()
    options = HostOptions() if options is None else options
    if not isinstance(parent, Host | None):
        raise ConfigError(f"parent must be an open Host, not a {type(parent).__name__}")
    if parent:
        options, settings = parent._fleet.shared.for_child(options)
    else:
        settings = read_settings(options)
    configs = await read_servers(options, settings)
    async with start_host(options, settings, configs, parent) as host:
        yield host


async def read_servers(options: HostOptions, settings: Settings) -> list[ServerConfig]:
    entries = options.mcp_servers
    if options.setting_sources == () and not options.plugins and isinstance(entries, Mapping):
        # As for most child hosts, there is no file to read, and a thread would double their cost.
        if not any(isinstance(entry, Mapping) and "envFile" in entry for entry in entries.values()):
            await trio.lowlevel.checkpoint()
            return load_servers(options, settings)
    return await off_loop(lambda: load_servers(options, settings), abandon_on_cancel=True)


@contextlib.asynccontextmanager
async def start_host(
    options: HostOptions,
    settings: Settings,
    configs: Sequence[ServerConfig],
    parent: Host | None = None,
) -> AsyncIterator[Host]:
    async with open_fleet(options, settings, configs, parent._fleet if parent else None) as fleet:
        yield Host(fleet)


def _origin(on_elicitation: Any = None, on_sampling: Any = None, **fields: Any) -> Origin:
    if hasattr(on_elicitation, "client"):  # The gateway's.
        answerers = {"elicitation": on_elicitation, "sampling": on_sampling}
        return Origin(user=on_elicitation.client, answerers=answerers, **fields)
    own = answerers_for(on_elicitation, on_sampling)
    return Origin(user=own or None, answerers=own, **fields)


def _typed(method: Any, build: str) -> Callable[..., Awaitable[Any]]:
    async def run(session: Session, *arguments: Any) -> Any:
        *given, origin = arguments
        origin.meta = plain(origin.meta)
        given = plain(given) if build in ("", "completion") else given
        result = await method(session, *given, origin)
        built = getattr(await classes(), build)(result) if build else result
        return built if build in ("", "completion") else await built

    return run


class Host:
    """The servers that `open_host` runs. Any number of tasks may use it at once."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def __repr__(self) -> str:
        statuses = {name: server.status for name, server in self.servers.items()}
        return f"<Host {statuses}>"

    # Status

    @property
    def servers(self) -> Mapping[str, ServerStatus]:
        """Every server's status, by name. A snapshot."""
        return MappingProxyType(
            {name: server.status for name, server in self._fleet.servers.items()}
        )

    @property
    def tools(self) -> Mapping[str, ToolInfo]:
        """Every tool, by issued name, those from the cache included. A snapshot."""
        return self._fleet.catalogue.tools

    @property
    def startup(self) -> Startup:
        """Which servers start-up waited for, why, and for how long."""
        return self._fleet.startup

    async def wait_ready(self, server: str) -> ServerStatus:
        """Connect `server` if it is not yet connecting, and wait until it is not `pending`."""
        self._fleet.check_open()
        return await self._fleet.server(server).wait_settled()

    @contextlib.asynccontextmanager
    async def watch(self) -> AsyncIterator[trio.abc.ReceiveChannel[ServerStatus]]:
        """Every change of status from now on, in order. A slow reader holds up no server."""
        with self._fleet.shared.status_changes.watch() as changes:
            yield changes

    @contextlib.asynccontextmanager
    async def watch_tools(self) -> AsyncIterator[trio.abc.ReceiveChannel[str]]:
        """The name of each server whose tools change from now on. `tools` has the new ones."""
        with self._fleet.shared.tool_changes.watch() as changes:
            yield changes

    # Live control

    async def add_server(self, name: str, config: ServerEntry) -> ServerStatus:
        """Start another server, and return its status once it has settled."""
        await trio.lowlevel.checkpoint()
        if name in self._fleet.own:
            raise ConfigError(f"there is already a server named {name!r}; remove it first")
        server = self._fleet.add(parse_code_entry(name, config, self._fleet.shared.settings))
        return await server.wait_settled()

    async def remove_server(self, server: str) -> None:
        """Stop `server` and forget it. Watchers last see it as `disabled`."""
        await trio.lowlevel.checkpoint()
        await self._fleet.remove(server).wait_closed()

    async def reload_config(self) -> None:
        """Read the config files again, and stop or start only the servers whose entries changed.

        It does not wait for them to connect. After a `ConfigError`, everything is as it was.
        """
        fleet = self._fleet
        async with fleet.reloading:
            configs = await read_servers(fleet.shared.options, fleet.shared.settings)
            fleet.check_open()
            stopping = []
            for name, old in list(fleet.loaded.items()):
                if old not in configs:
                    del fleet.loaded[name]
                    if name in fleet.own and fleet.own[name].config is old:
                        stopping.append(fleet.remove(name))
            for server in stopping:  # An old process may hold a port that the new one needs.
                await server.wait_closed()
            for config in configs:
                if config.name not in fleet.loaded and config.name not in fleet.own:
                    fleet.loaded[config.name] = fleet.add(config).config

    async def reconnect(self, server: str) -> ServerStatus:
        """Start `server` afresh, whatever its status, and return that once it has settled."""
        await trio.lowlevel.checkpoint()
        self._fleet.check_open()
        target = self._fleet.own_server(server)
        target.restart()
        return await target.wait_settled()

    async def set_enabled(self, server: str, enabled: bool) -> ServerStatus:
        """Start a disabled server, or stop one and withdraw its tools."""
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

    # Tools

    def search_tools(self, query: str, max_results: int = 5) -> list[ToolInfo]:
        """The best matches for keywords, `+word` (required) or `select:name,name`."""
        return self._fleet.catalogue.index.search(query, max_results)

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
        """Call `mcp__<server>__<tool>`. No permission rule or output limit applies.

        A tool that reports an error returns normally, with `is_error` set. `CallError` means that
        there is no result. `on_progress(progress, total, message)` is awaited in this task.
        `meta` is sent as `_meta`. The other two callbacks take the place of the host's, for
        questions that can be traced to this call.
        """
        if not (arguments is None or isinstance(arguments, (dict, Mapping))):
            raise TypeError(f"arguments must be a mapping, not a {type(arguments).__name__}")
        await classes()  # Before the deadline starts.
        fleet, waited = self._fleet, 0.0
        if not (tool := fleet.catalogue.tools.get(name)):
            for owner in (owners := fleet.possible_owners(name)):
                await owner.load_modules()
            since = trio.current_time()
            tool = await fleet.find_tool(name, owners, since)
            waited = trio.current_time() - since
        server = fleet.server(tool.server)
        caller = _origin(
            meta=meta,
            on_progress=on_progress,
            on_elicitation=on_elicitation,
            on_sampling=on_sampling,
        )
        call = Call(tool, arguments or {}, fleet.identify(caller, server), waited)
        if fleet.shared.hooks:
            call.id = f"call_{uuid.uuid4().hex}"
            call.hooks = Hooks(fleet.shared.hooks, fleet.shared.settings.cwd)
        return await call_tool(server, call)

    # Resources and prompts. A server that has none gives empty lists.

    async def list_resources(self, server: str) -> list[mcp_types.Resource]:
        """The resources that `server` lists."""
        return await self._ask(
            server, "Listing resources", _typed(methods.list_resources, "resources"), is_call=False
        )

    async def list_resource_templates(self, server: str) -> list[mcp_types.ResourceTemplate]:
        """The URI templates under which `server` has more resources."""
        return await self._ask(
            server,
            "Listing templates",
            _typed(methods.list_resource_templates, "templates"),
            is_call=False,
        )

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
        """The contents of one of `server`'s resources."""
        return await self._ask(
            server,
            "Reading a resource",
            _typed(methods.read_resource, "resource_result"),
            uri,
            meta=meta,
            on_progress=on_progress,
            on_elicitation=on_elicitation,
            on_sampling=on_sampling,
        )

    async def list_prompts(self, server: str) -> list[mcp_types.Prompt]:
        """The prompts that `server` lists."""
        return await self._ask(
            server, "Listing prompts", _typed(methods.list_prompts, "prompts"), is_call=False
        )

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
        """One of `server`'s prompts, filled in with `arguments`."""
        what = f"Prompt {name!r}"
        return await self._ask(
            server,
            what,
            _typed(methods.get_prompt, "prompt_result"),
            name,
            arguments or {},
            meta=meta,
            on_progress=on_progress,
            on_elicitation=on_elicitation,
            on_sampling=on_sampling,
        )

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
        """Ways to finish `value`, for an `argument` of a `prompt` or of a resource `template`.

        `context` has the other arguments, as far as they are chosen.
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
        return await self._ask(server, "Completion", _typed(methods.complete, "completion"), params)

    @contextlib.asynccontextmanager
    async def subscribe(
        self, server: str, *uris: str
    ) -> AsyncIterator[trio.abc.ReceiveChannel[mcp_types.ServerNotification]]:
        """Notifications that `server`'s list of resources or of prompts, or one of `uris`, changed.

        The subscription is in place on entry, and is made again on each new connection. Since
        changes may have been missed in between, everything is then reported as changed.
        """
        if not all(isinstance(uri, str) for uri in uris):
            raise TypeError("subscribe() takes each URI as a string of its own")
        patience = self._fleet.shared.settings.mcp_timeout
        async with listen(self._fleet.server(server), uris, patience) as changes:
            yield (await classes()).Notifications(changes)

    # Skills

    async def list_skills(self, server: str) -> list[Skill]:
        """The skills that `server` lists. None of their files is read."""
        return await self._ask(server, "Listing skills", skills.list_skills, server)

    async def get_skill(self, server: str, uri: str) -> Skill:
        """The current entry of the skill whose `SKILL.md` is at `uri`, listed or not."""
        return await self._ask(server, "Getting a skill", skills.get_skill, server, uri)

    async def read_skill(self, skill: Skill, path: str = "SKILL.md") -> bytes:
        """One of a skill's files. If it does not match `skill`, that is a `CallError`."""
        what = f"Reading skill {skill.name!r}"
        return await self._ask(skill.server, what, skills.read_file, skill, path)

    # Anything else

    async def request(
        self, server: str, method: str, params: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Send any request, such as an extension's, and return its result as the server sent it."""
        if method in _RESERVED:
            raise ValueError(f"{method} cannot be sent with request(): {_RESERVED[method]}")
        return await self._ask(
            server, f"Request {method!r}", _typed(methods.request, ""), method, params
        )

    async def _ask(
        self,
        server: str,
        what: str,
        action: Callable[..., Awaitable[T]],
        *arguments: object,
        is_call: bool = True,
        **callers: Any,
    ) -> T:
        target = self._fleet.server(server)
        caller = self._fleet.identify(_origin(**callers), target)
        return await request(
            target, what, lambda session: action(session, *arguments, caller), is_call=is_call
        )
