"""What the gateway offers: which tools, prompts and resources, and under which names.

A name or a URI carries its server's name, so it leads back there whatever has been listed before.
"""

import collections
import contextlib
import contextvars
import copy
import itertools
import logging
import weakref
from collections.abc import MutableMapping, Sequence

import attrs
import trio

from .._calls.caller import Call, Caller, Denied
from .._calls.hooks import Hooks
from .._calls.toolset import Toolset
from .._concurrency import map_with_checkpoints
from .._errors import ConfigError, HostError, UnknownNameError
from .._host.fleet import Fleet
from .._host.supervisor import Supervisor
from .._json import JsonObject
from .._policy.meaning import LOCAL_TOOLS
from .._policy.permissions import Allowances, Denials
from .._policy.policy import Policy, ServerMarks, Verdict
from .._protocol import methods, repair
from .._protocol.envelope import Mirrors, find_mirrors
from .._tools.content import text_block
from .._tools.info import ToolInfo
from .._tools.names import legal
from .._tools.served import (
    MAX_SERVED_LENGTH,
    could_serve,
    find_served,
    served_name,
    with_servers_name,
)
from . import schemas
from .activity import note_miss
from .addresses import SCHEME, VIEW_SCHEME, read_uri, served_uri
from .apps import Apps, policy_for_apps, views_of, without_views
from .instructions import Instructions

logger = logging.getLogger("trio_mcp_host")

LIST_PATIENCE = 5.0  # For one server's prompts or resources. After it, its last list is used.

ISSUED = "mcp__"
_NO_RESOURCE = f"Resource not found; a URI here is {SCHEME}SERVER/URI"
# For each list: the capability that has it, its method, and the field that is renamed.
_LISTS = {
    "prompts": ("prompts", methods.list_prompts, "name"),
    "resources": ("resources", methods.list_resources, "uri"),
    "resourceTemplates": ("resources", methods.list_resource_templates, "uriTemplate"),
}
_HINTS = {"title": str} | {
    f"{hint}Hint": bool for hint in ("readOnly", "destructive", "idempotent", "openWorld")
}
_mended = weakref.WeakKeyDictionary[ToolInfo, tuple[JsonObject, JsonObject]]()  # Input and output.


def policy_for(fleet: Fleet, allowed: Sequence[str] | None, disallowed: Sequence[str]) -> Policy:
    for option, rules in (("allowed_tools", allowed), ("disallowed_tools", disallowed)):
        if isinstance(rules, str) or not all(isinstance(rule, str) for rule in rules or ()):
            raise ConfigError(f"{option} must be a list of rules, such as ['db__*']")
    policy = Policy((ServerMarks(),))
    # A rule that takes a built-in tool away from the host's agents says nothing about clients.
    inherited = frozenset(r for r in fleet.denied_tools() if r not in LOCAL_TOOLS)
    if denied := inherited.union(_as_issued(one) for rule in disallowed for one in _apart(rule)):
        policy &= Policy((Denials(denied, as_served=True),))
    if allowed is not None:
        allowances = Allowances(frozenset(map(_as_issued, allowed)), Verdict.HIDE, as_served=True)
        allowances.check(fleet.servers)
        policy &= Policy((allowances,))
    return policy


async def find_tool(toolset: Toolset, name: str, arguments: JsonObject) -> Call:
    """A tool that is not served is unknown, and the error hints at no other."""
    fleet, waited, began = toolset.fleet, 0.0, trio.current_time()
    try:
        if not (tool := listed_tool(fleet, name)) and len(name) == MAX_SERVED_LENGTH:
            # The name may have been shortened, and then only its server's list says what it means.
            for owner, server in toolset.servers().items():
                if not tool and could_serve(owner, name, fleet.prefixes):
                    waited += await toolset.wait_for_list(server, name, waited)
                    tool = listed_tool(fleet, name)
        issued = tool.name if tool else ISSUED + with_servers_name(name, fleet.prefixes)
        call = await toolset.find(issued, arguments)
        if not toolset.policy.hides(call.tool):
            return call._replace(waited=call.waited + waited) if waited else call
        raise call.denied("It is not served.")
    except BaseException as error:
        note_miss(toolset, name, arguments, error, trio.current_time() - began)
        if not isinstance(error, UnknownNameError | Denied):
            raise
    raise UnknownNameError(f"Unknown tool: {name[:200]}")


def listed_tool(fleet: Fleet, name: str) -> ToolInfo | None:
    """By its served name, or by its issued one less `mcp__`."""
    catalogue = fleet.catalogue
    return catalogue.tools.get(ISSUED + name) or find_served(name, catalogue.view, fleet.prefixes)


class Offer:
    def __init__(self, fleet: Fleet, policy: Policy) -> None:
        # Lists are the same for every client, so they are made for a caller of the gateway's own.
        hooks = Hooks(fleet.shared.hooks, fleet.shared.settings.cwd)
        self.toolset = Toolset(fleet, Caller(hooks=hooks, policy=policy))
        # For a client that declares MCP Apps. It keeps the tools for views from its model itself.
        for_apps = attrs.evolve(self.toolset.caller, policy=policy_for_apps(policy))
        self.for_apps = Toolset(fleet, for_apps)
        self.is_ready = trio.Event()  # The servers have had their time to list their tools.
        self._context = contextvars.copy_context()
        self._warned: set[str] = set()
        self._last_lists: MutableMapping[tuple[str, str], list[JsonObject]] = {}

    def over(self, fleet: Fleet) -> "Offer":
        """The same for a client that has instances in `fleet`. Their lists are kept for nobody."""
        offer = copy.copy(self)
        offer.toolset = Toolset(fleet, self.toolset.caller)
        offer.for_apps = Toolset(fleet, self.for_apps.caller)
        offer._last_lists = collections.ChainMap({}, self._last_lists)
        return offer

    async def learn_tools(self) -> None:
        """Start the servers whose tools are not known. Greetings and lists wait for this."""
        fleet, servers = self.toolset.fleet, self.toolset.servers()
        unknown = [name for name, s in servers.items() if not (s.has_settled or s.status.cached)]
        async with trio.open_nursery() as saving:
            for server in servers.values():
                saving.start_soon(server.keep_tools)
            await fleet.wait_settled(unknown, fleet.shared.settings.connect_timeout)
            async with trio.open_nursery() as loading:  # Some clients read only their first list.
                for server in servers.values():
                    loading.start_soon(server.offer_kept_tools)
            self.is_ready.set()
        self.warn_of_doubts()

    async def retry_logins(self) -> None:
        """Before a list or a search: `login` may have run since a server refused us."""
        refused = [s for s in self.toolset.servers().values() if s.status.status == "needs-auth"]
        for server in refused:
            await server.retry_if_signed_in()
        with trio.move_on_after(LIST_PATIENCE):
            for server in refused:
                await server.wait_settled()

    def warn_of_doubts(self) -> None:
        """Say once what is amiss in the rules and the prefixes."""
        self.toolset.warn_of_doubtful_rules()
        for name, server in self.toolset.fleet.servers.items():
            if (prefix := server.config.prefix) and name not in self.toolset.fleet.prefixes:
                doubt = f"server {name!r} keeps its name, as the prefix {prefix!r} is another's too"
                self._warn_once(doubt)

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            logger.warning("%s", warning)

    # Tools

    def name_of(self, tool: ToolInfo) -> str:
        return served_name(tool, self.toolset.fleet.prefixes)

    async def tools(self, revision_is_modern: bool) -> list[JsonObject]:
        """The list for a client that does not declare MCP Apps."""

        def entry(tool: ToolInfo) -> JsonObject:
            return without_views(tool_entry(tool, self.name_of(tool), revision_is_modern))

        lists = (await self.toolset.visible()).by_server.values()
        return await map_with_checkpoints(entry, (tool for tools in lists for tool in tools))

    async def tools_with_views(
        self, own: list[JsonObject], revision_is_modern: bool, *, only_apps: bool
    ) -> list[JsonObject]:
        """The list for a client that does. `own` has the gateway's own tools."""
        apps, fleet = await Apps.of(self.for_apps), self.toolset.fleet
        if len(apps.views) > 1:
            self._warn_once(
                f"servers {' and '.join(map(repr, sorted(apps.views)))} have MCP Apps at one "
                "address, so a view of one can call the tools of another. To prevent that, serve "
                "them in separate groups"
            )
        own_names = {each["name"] for each in own}

        def entries(tool: ToolInfo) -> list[JsonObject]:
            entry = tool_entry(tool, self.name_of(tool), revision_is_modern)
            # A client shows a view only for a tool that it has called by its listed name.
            found = [apps.entry(tool, entry)] if views_of(tool) or not only_apps else []
            if (alias := apps.alias(tool, entry)) and tool.tool not in own_names:
                found += [] if listed_tool(fleet, tool.tool) else [alias]
            return found

        lists = (await self.for_apps.visible()).by_server
        tools = (t for s, its in lists.items() if s in apps.views or not only_apps for t in its)
        listed = await map_with_checkpoints(entries, filter(apps.serves, tools))
        return [*(apps.entry(None, each) for each in own), *itertools.chain(*listed)]

    def mirrors(self, name: object) -> Mirrors:
        tool = listed_tool(self.toolset.fleet, name) if isinstance(name, str) else None
        if tool and not self.toolset.policy.hides(tool):
            with contextlib.suppress(ValueError, RecursionError):
                return find_mirrors(dict(tool.input_schema))
        return {}

    async def instructions(self) -> list[Instructions]:
        lists, prefixes = (await self.toolset.visible()).by_server, self.toolset.fleet.prefixes
        return [
            Instructions(name, legal(prefixes.get(name, name)), server.status.instructions)
            for name, server in self.toolset.servers().items()
            if server.status.instructions and lists.get(name)
        ]

    # Prompts and resources

    def find_prompt(self, served: str) -> tuple[str, str]:
        name = with_servers_name(served, self.toolset.fleet.prefixes)
        owners = [server for server in self.toolset.fleet.servers if name.startswith(f"{server}__")]
        server = max(owners, key=len, default="")
        if not self.toolset.sees_whole(server):
            raise UnknownNameError(f"Unknown prompt: {served[:200]}")
        return server, name.removeprefix(f"{server}__")

    def find_resource(self, uri: str, *, has_apps: bool = False) -> tuple[str, str]:
        found = read_uri(uri)
        if not (found and self.toolset.sees_whole(found[0])):
            raise UnknownNameError(_NO_RESOURCE)
        if found[1].startswith(VIEW_SCHEME) and not has_apps:
            raise UnknownNameError(_NO_RESOURCE)
        return found

    async def find_for_view(self, uri: str) -> str:
        """The server of a resource that a view asks for by that server's own URI."""
        apps = await Apps.of(self.for_apps)
        listed: dict[str, list[str]] = {}
        for key in ("resources", "resourceTemplates") if len(apps.views) > 1 else ():
            for entry in await self.list_of(key):
                if found := read_uri(entry[_LISTS[key][2]]):
                    listed.setdefault(found[0], []).append(found[1])
        server = apps.find_resource(uri, listed)
        if not (server and self.toolset.sees_whole(server)):
            raise UnknownNameError(_NO_RESOURCE)
        return server

    async def list_of(self, key: str) -> list[JsonObject]:
        """One list from every server that has it. None is started for this."""
        capability, method, renamed = _LISTS[key]
        servers = {
            name: server
            for name, server in self.toolset.fleet.servers.items()
            if capability in server.status.capabilities and self.toolset.sees_whole(name)
        }

        async def refresh(name: str, server: Supervisor) -> None:
            def entry(fields: JsonObject) -> JsonObject:
                own = fields[renamed]
                prefix = self.toolset.fleet.prefixes.get(name, name)
                served = f"{prefix}__{own}" if key == "prompts" else served_uri(name, own)
                return fields | {renamed: served}

            try:
                with trio.fail_after(LIST_PATIENCE):
                    listed = await self.toolset.request(server, "Listing", method, is_call=False)
                self._last_lists[name, key] = await map_with_checkpoints(entry, listed)
            except (HostError, trio.TooSlowError) as error:
                logger.info("%r did not list its %s: %r", name, key, error)

        async with trio.open_nursery() as nursery:
            for name, server in servers.items():
                if server.status.status == "connected":
                    # The list is kept for everybody, so no client's credentials may go into it.
                    self._context.copy().run(nursery.start_soon, refresh, name, server)
        up = (name for name, s in servers.items() if s.status.status in ("connected", "pending"))
        return [entry for name in up for entry in self._last_lists.get((name, key), ())]

    def forget(self, server: str) -> None:
        for key in _LISTS:
            self._last_lists.pop((server, key), None)


def _apart(denial: str) -> list[str]:
    """Several tools' names may have been written as one rule, with spaces between them."""
    words = denial.split()
    return words if words and all("__" in word for word in words) else [denial]


def _as_issued(rule: str) -> str:
    """A rule may spell a tool as clients see it, or as the host does."""
    return rule if rule.startswith(ISSUED) else ISSUED + rule


def tool_entry(tool: ToolInfo, name: str, revision_is_modern: bool) -> JsonObject:
    """The server's own entry, less anything for which a client would refuse the whole list."""
    if not (mended := _mended.get(tool)):
        output = tool.output_schema and schemas.output_schema(tool.output_schema)
        mended = _mended[tool] = schemas.input_schema(tool.input_schema), dict(output or {})
    arguments, output = mended
    if not (revision_is_modern or output.get("type") == "object"):
        output = {}
    hints = tool.annotations.items()
    optional = {
        "title": tool.title,
        "description": tool.description,
        "outputSchema": output,
        "annotations": {k: v for k, v in hints if isinstance(v, _HINTS.get(k, object))},
        "icons": [dict(icon) for icon in tool.icons if isinstance(repair.dig(icon, "src"), str)],
        "_meta": dict(tool.meta),
    }
    # There is no `execution`: the host follows a server's task itself, and a client sees one call.
    entry = {**tool.extra, "name": name, "inputSchema": arguments}
    return entry | {key: value for key, value in optional.items() if value}


async def served_result(result: JsonObject, key: str, server: str, revision: str) -> JsonObject:
    """A server's result, with URIs that lead back to it, in a form that `revision` has.

    `key` names its list of parts. Fields that we do not know are passed on as they are.
    """

    def contents(given: JsonObject) -> JsonObject:
        return given | {"uri": served_uri(server, given["uri"])}

    def block(given: JsonObject) -> JsonObject:
        match given["type"]:
            case "resource":
                return given | {"resource": contents(given["resource"])}
            case "resource_link" if revision < "2025-06-18":
                return text_block(f"Resource {given['name']}: {contents(given)['uri']}")
            case "resource_link":
                return contents(given)
            case "audio" if revision < "2025-03-26":
                return text_block(f"[Audio of type {given['mimeType']}]")
        return given

    def message(given: JsonObject) -> JsonObject:
        return given | {"content": block(given["content"])}

    serve, parts = {"content": block, "contents": contents, "messages": message}[key], result[key]
    parts = await map_with_checkpoints(serve, parts) if len(parts) > 1 else [*map(serve, parts)]
    fields = result | {key: parts, "resultType": "complete"}
    if revision < "2026" and not isinstance(fields.get("structuredContent", {}), dict):
        fields["structuredContent"] = {"result": fields["structuredContent"]}
    return fields
