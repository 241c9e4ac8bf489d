"""This module decides which tools, prompts and resources an account sees, and under which names.

The host *issues* a tool's name as `mcp__server__tool`, and the gateway *serves* it as
`server__tool`. Every served name and URI contains its server's name or prefix. A request can thus
be routed without any memory of what was listed to that client before.

A served name has at most 50 characters. That leaves 10 for the client's own name for the gateway
under Cursor's limit of 60, and 7 under Claude Code's limit of 64. A longer name keeps its first 26
and last 16 characters, with a hash between them.
"""

import collections
import contextlib
import contextvars
import copy
import itertools
import logging
import weakref
from collections.abc import MutableMapping, Sequence
from functools import partial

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

# A server that takes longer to list its prompts or resources is shown with its last list.
LIST_TIMEOUT = 5.0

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
# Caches each tool's mended input and output schemas.
_mended = weakref.WeakKeyDictionary[ToolInfo, tuple[JsonObject, JsonObject]]()


def policy_for(fleet: Fleet, allowed: Sequence[str] | None, disallowed: Sequence[str]) -> Policy:
    """Build the policy for the rules of the gateway, of a user or of a group.

    The host's own denials are included. Raises `ConfigError` for a rule that cannot be used.
    """
    for option, rules in (("allowed_tools", allowed), ("disallowed_tools", disallowed)):
        if isinstance(rules, str) or not all(isinstance(rule, str) for rule in rules or ()):
            raise ConfigError(f"{option} must be a list of rules, such as ['db__*']")
    policy = Policy((ServerMarks(),))
    # A host's denial of a built-in tool is meant for its agents, and does not apply to clients.
    inherited = frozenset(r for r in fleet.denied_tools() if r not in LOCAL_TOOLS)
    if denied := inherited.union(
        _as_issued(one) for rule in disallowed for one in _split_denial(rule)
    ):
        policy &= Policy((Denials(denied, as_served=True),))
    if allowed is not None:
        allowances = Allowances(frozenset(map(_as_issued, allowed)), Verdict.HIDE, as_served=True)
        allowances.check(fleet.servers)
        policy &= Policy((allowances,))
    return policy


async def find_tool(toolset: Toolset, name: str, arguments: JsonObject) -> Call:
    """Return the call for a served name, waiting for its server's list if need be.

    Raises `UnknownNameError` alike for a hidden tool and for one that does not exist. The error
    suggests no similar name, so that a client cannot learn which tools are hidden from it.
    """
    fleet, waited, began = toolset.fleet, 0.0, toolset.fleet.now()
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
        note_miss(toolset, name, arguments, error, fleet.now() - began)
        if not isinstance(error, UnknownNameError | Denied):
            raise
    raise UnknownNameError(f"Unknown tool: {name[:200]}")


def listed_tool(fleet: Fleet, name: str) -> ToolInfo | None:
    """Look a tool up by its served name, or by its issued name without `mcp__`. Do not wait."""
    catalogue = fleet.catalogue
    return catalogue.tools.get(ISSUED + name) or find_served(name, catalogue.view, fleet.prefixes)


class Offer:
    """The tools, prompts and resources of `fleet` that `policy` lets an account see."""

    def __init__(self, fleet: Fleet, policy: Policy) -> None:
        # All clients share the lists, so the lists are made by a caller that stands for no client.
        hooks = Hooks(fleet.shared.hooks, fleet.shared.settings.cwd)
        self.toolset = Toolset(fleet, Caller(hooks=hooks, policy=policy))
        # A client with MCP Apps also sees app-only tools, and hides those from its model itself.
        for_apps = attrs.evolve(self.toolset.caller, policy=policy_for_apps(policy))
        self.for_apps = Toolset(fleet, for_apps)
        self.is_ready = trio.Event()  # Set by `learn_tools`.
        self._context = contextvars.copy_context()
        self._warned: set[str] = set()
        self._last_lists: MutableMapping[tuple[str, str], list[JsonObject]] = {}

    def over(self, fleet: Fleet) -> "Offer":
        """Return a copy for a client that has instances of its own in `fleet`.

        What those instances list is private to the client, so it does not enter the shared cache.
        """
        offer = copy.copy(self)
        offer.toolset = Toolset(fleet, self.toolset.caller)
        offer.for_apps = Toolset(fleet, self.for_apps.caller)
        offer._last_lists = collections.ChainMap({}, self._last_lists)
        return offer

    async def learn_tools(self) -> None:
        """Start the servers whose tools are not known yet, wait for them, and set `is_ready`.

        Some clients read the list of tools only once. So a server that is still starting when the
        wait ends is listed with the tools that it had in an earlier run.
        """
        fleet, servers = self.toolset.fleet, self.toolset.servers()
        unknown = [name for name, s in servers.items() if not (s.has_settled or s.status.cached)]
        async with trio.open_nursery() as saving:
            for server in servers.values():
                saving.start_soon(server.keep_tools)
            await fleet.wait_settled(unknown, fleet.shared.settings.connect_timeout)
            async with trio.open_nursery() as loading:  # For servers that are still starting.
                for server in servers.values():
                    loading.start_soon(server.offer_kept_tools)
            self.is_ready.set()
        self.warn_of_config_mistakes()

    async def retry_logins(self) -> None:
        """Reconnect the servers that need a sign-in, if `login` has stored a token since."""
        refused = [s for s in self.toolset.servers().values() if s.status.status == "needs-auth"]
        for server in refused:
            await server.retry_if_signed_in()
        with trio.move_on_after(LIST_TIMEOUT):
            for server in refused:
                await server.wait_settled()

    def warn_of_config_mistakes(self) -> None:
        """Warn once of each rule that matches nothing, and of each prefix that cannot be used."""
        self.toolset.warn_of_doubtful_rules()
        for name, server in self.toolset.fleet.servers.items():
            if (prefix := server.config.prefix) and name not in self.toolset.fleet.prefixes:
                warning = (
                    f"server {name!r} keeps its name, as the prefix {prefix!r} is another's too"
                )
                self._warn_once(warning)

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            logger.warning("%s", warning)

    # Tools

    def name_of(self, tool: ToolInfo) -> str:
        return served_name(tool, self.toolset.fleet.prefixes)

    async def tools(self, revision_is_modern: bool) -> list[JsonObject]:
        """Return the entries of `tools/list` for a client without MCP Apps."""

        def entry(tool: ToolInfo) -> JsonObject:
            return without_views(tool_entry(tool, self.name_of(tool), revision_is_modern))

        lists = (await self.toolset.visible()).by_server.values()
        return await map_with_checkpoints(entry, (tool for tools in lists for tool in tools))

    async def tools_with_views(
        self, own: list[JsonObject], revision_is_modern: bool, *, only_apps: bool
    ) -> list[JsonObject]:
        """Return the entries of `tools/list` for a client with MCP Apps.

        `own` has the entries of the gateway's own tools. `only_apps` is set in search mode, where
        the only other tools listed are those that have a view or that a view may call.
        """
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
        """Return the arguments of a tool that a modern HTTP request must repeat in its headers."""
        tool = listed_tool(self.toolset.fleet, name) if isinstance(name, str) else None
        if tool and not self.toolset.policy.hides(tool):
            with contextlib.suppress(ValueError, RecursionError):
                return find_mirrors(dict(tool.input_schema))
        return {}

    async def instructions(self) -> list[Instructions]:
        """Return the instructions of each server that has a visible tool."""
        lists, prefixes = (await self.toolset.visible()).by_server, self.toolset.fleet.prefixes
        return [
            Instructions(name, legal(prefixes.get(name, name)), server.status.instructions)
            for name, server in self.toolset.servers().items()
            if server.status.instructions and lists.get(name)
        ]

    # Prompts and resources

    def find_prompt(self, served: str) -> tuple[str, str]:
        """Return the server and the original name of a prompt, or raise `UnknownNameError`."""
        name = with_servers_name(served, self.toolset.fleet.prefixes)
        owners = [server for server in self.toolset.fleet.servers if name.startswith(f"{server}__")]
        server = max(owners, key=len, default="")
        if not self.toolset.sees_whole(server):
            raise UnknownNameError(f"Unknown prompt: {served[:200]}")
        return server, name.removeprefix(f"{server}__")

    def find_resource(self, uri: str, *, has_apps: bool = False) -> tuple[str, str]:
        """Return the server and the original URI of a resource, or raise `UnknownNameError`."""
        found = read_uri(uri)
        if not (found and self.toolset.sees_whole(found[0])):
            raise UnknownNameError(_NO_RESOURCE)
        if found[1].startswith(VIEW_SCHEME) and not has_apps:
            raise UnknownNameError(_NO_RESOURCE)
        return found

    async def find_for_view(self, uri: str) -> str:
        """Return the server of a resource that a view asks for by its original URI."""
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
        """Join one of the `_LISTS` from all the servers that have it. No server is started."""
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
                with trio.fail_after(LIST_TIMEOUT):
                    listed = await self.toolset.request(server, "Listing", method, is_call=False)
                self._last_lists[name, key] = await map_with_checkpoints(entry, listed)
            except (HostError, trio.TooSlowError) as error:
                logger.info("%r did not list its %s: %r", name, key, error)

        async with trio.open_nursery() as nursery:
            for name, server in servers.items():
                if server.status.status == "connected":
                    # The list is shared, so it is fetched in the gateway's context. The current
                    # client's context variables could hold that client's credentials.
                    self._context.copy().run(nursery.start_soon, refresh, name, server)
        up = (name for name, s in servers.items() if s.status.status in ("connected", "pending"))
        return [entry for name in up for entry in self._last_lists.get((name, key), ())]

    def forget(self, server: str) -> None:
        """Drop the cached prompts and resources of a server."""
        for key in _LISTS:
            self._last_lists.pop((server, key), None)


def _split_denial(denial: str) -> list[str]:
    """Split a denial such as "a__x b__y", which would otherwise match nothing and deny nothing."""
    words = denial.split()
    return words if words and all("__" in word for word in words) else [denial]


def _as_issued(rule: str) -> str:
    """Spell a rule with `mcp__`. It may be written with or without."""
    return rule if rule.startswith(ISSUED) else ISSUED + rule


def tool_entry(tool: ToolInfo, name: str, revision_is_modern: bool) -> JsonObject:
    """Return a tool's `tools/list` entry, without anything that could make a client refuse it."""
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
    # `execution` is left out: the host follows a server's task, and the client sees a plain call.
    entry = {**tool.extra, "name": name, "inputSchema": arguments}
    return entry | {key: value for key, value in optional.items() if value}


async def served_result(result: JsonObject, key: str, server: str, revision: str) -> JsonObject:
    """Rewrite a server's result for a client of `revision`.

    URIs get the server's name, and content that the revision lacks becomes text. `key` names the
    result's list of parts: "content", "contents" or "messages". Unknown fields are passed on.
    """
    parts = result[key]
    if len(parts) > 1:
        parts = await map_with_checkpoints(partial(_SERVED_PART[key], server, revision), parts)
    elif parts:
        parts = [_SERVED_PART[key](server, revision, parts[0])]
    fields = result | {key: parts, "resultType": "complete"}
    if revision < "2026" and not isinstance(fields.get("structuredContent", {}), dict):
        fields["structuredContent"] = {"result": fields["structuredContent"]}
    return fields


def _served_contents(server: str, revision: str, given: JsonObject) -> JsonObject:
    return given | {"uri": served_uri(server, given["uri"])}


def _served_block(server: str, revision: str, given: JsonObject) -> JsonObject:
    match given["type"]:
        case "resource":
            return given | {"resource": _served_contents(server, revision, given["resource"])}
        case "resource_link" if revision < "2025-06-18":
            return text_block(f"Resource {given['name']}: {served_uri(server, given['uri'])}")
        case "resource_link":
            return _served_contents(server, revision, given)
        case "audio" if revision < "2025-03-26":
            return text_block(f"[Audio of type {given['mimeType']}]")
    return given


def _served_message(server: str, revision: str, given: JsonObject) -> JsonObject:
    return given | {"content": _served_block(server, revision, given["content"])}


_SERVED_PART = {"content": _served_block, "contents": _served_contents, "messages": _served_message}
