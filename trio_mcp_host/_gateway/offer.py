"""What the gateway offers: which tools, prompts and resources, and under which names.

A name or a URI carries its server's name, so it leads back there whatever has been listed before.
"""

import contextlib
import contextvars
import logging
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote

import trio

from .._calls.caller import Call, Caller, Denied
from .._calls.hooks import Hooks, names_for_hooks
from .._calls.toolset import Toolset
from .._concurrency import map_with_checkpoints
from .._errors import ConfigError, HostError, UnknownNameError
from .._host.fleet import Fleet
from .._host.supervisor import Supervisor
from .._json import JsonObject
from .._policy.meaning import LOCAL_TOOLS
from .._policy.permissions import Allowances, Denials
from .._policy.policy import Policy, ServersWishes, Verdict
from .._protocol import methods, repair
from .._protocol.envelope import Mirrors, find_mirrors
from .._tools.content import text_block
from .._tools.info import ToolInfo

logger = logging.getLogger("trio_mcp_host")

LIST_PATIENCE = 5.0  # For one server's prompts or resources. After it, its last list is used.
MAX_INSTRUCTIONS = 2048  # Characters from each server.

ISSUED = "mcp__"
_SCHEME = "mcp://"
# For each list: the capability that has it, its method, and the field that is renamed.
_LISTS = {
    "prompts": ("prompts", methods.list_prompts, "name"),
    "resources": ("resources", methods.list_resources, "uri"),
    "resourceTemplates": ("resources", methods.list_resource_templates, "uriTemplate"),
}
_HINTS = {"title": str} | {
    f"{hint}Hint": bool for hint in ("readOnly", "destructive", "idempotent", "openWorld")
}


def served_name(tool: ToolInfo) -> str:
    return tool.name.removeprefix(ISSUED)


def served_uri(server: str, uri: str) -> str:
    return f"{_SCHEME}{quote(server, safe='')}/{uri}"


def policy_for(fleet: Fleet, allowed: Sequence[str] | None, disallowed: Sequence[str]) -> Policy:
    for option, rules in (("allowed_tools", allowed), ("disallowed_tools", disallowed)):
        if isinstance(rules, str) or not all(isinstance(rule, str) for rule in rules or ()):
            raise ConfigError(f"{option} must be a list of rules, such as ['db__*']")
    policy = Policy((ServersWishes(),))
    # A rule that takes a built-in tool away from the host's agents says nothing about clients.
    inherited = frozenset(r for r in fleet.denied_tools() if r not in LOCAL_TOOLS)
    if denied := inherited.union(map(_as_issued, disallowed)):
        policy &= Policy((Denials(denied),))
    if allowed is not None:
        allowances = Allowances(frozenset(map(_as_issued, allowed)), Verdict.HIDE)
        allowances.check(fleet.servers)
        policy &= Policy((allowances,))
    return policy


async def find_tool(toolset: Toolset, name: str, arguments: JsonObject) -> Call:
    """A tool that is not served is unknown, and the error hints at no other."""
    with contextlib.suppress(UnknownNameError, Denied):
        call = await toolset.find(ISSUED + name, arguments)
        if not toolset.policy.hides(call.tool):
            return call
    raise UnknownNameError(f"Unknown tool: {name[:200]}")


class Offer:
    def __init__(self, fleet: Fleet, policy: Policy) -> None:
        # Lists are the same for every client, so they are made for a caller of the gateway's own.
        hooks = Hooks(fleet.shared.hooks, fleet.shared.settings.cwd)
        self.toolset = Toolset(fleet, Caller(hooks=hooks, policy=policy))
        self.is_ready = trio.Event()  # The servers have had their time to list their tools.
        self._context = contextvars.copy_context()
        self._last_lists: dict[tuple[str, str], list[JsonObject]] = {}

    async def learn_tools(self) -> None:
        """Start the servers whose tools are not known. Greetings and lists wait for this."""
        fleet, servers = self.toolset.fleet, self.toolset.servers()
        unknown = [name for name, s in servers.items() if not (s.has_settled or s.status.cached)]
        await fleet.wait_settled(unknown, fleet.shared.settings.connect_timeout)
        self.is_ready.set()
        self.toolset.warn_of_doubtful_rules()

    # Tools

    async def tools(self, revision_is_modern: bool) -> list[JsonObject]:
        hooks = self.toolset.caller.hooks

        def entry(tool: ToolInfo) -> JsonObject:
            fields = tool_entry(tool, revision_is_modern)
            # A rewritten result has no `structuredContent`, which a schema makes clients demand.
            if hooks.layers and hooks.matching("PostToolUse", names_for_hooks(tool.name, tool)):
                fields.pop("outputSchema", None)
            return fields

        lists = (await self.toolset.visible()).by_server.values()
        return await map_with_checkpoints(entry, (tool for tools in lists for tool in tools))

    def mirrors(self, name: object) -> Mirrors:
        tool = self.toolset.fleet.catalogue.tools.get(f"{ISSUED}{name}")
        if tool and not self.toolset.policy.hides(tool):
            with contextlib.suppress(ValueError, RecursionError):
                return find_mirrors(dict(tool.input_schema))
        return {}

    async def instructions(self) -> list[str]:
        lists = (await self.toolset.visible()).by_server
        return [
            f"Instructions from server {name}, whose tools are named {name}__*:\n"
            + server.status.instructions[:MAX_INSTRUCTIONS]
            for name, server in self.toolset.servers().items()
            if server.status.instructions and lists.get(name)
        ]

    # Prompts and resources

    def find_prompt(self, name: str) -> tuple[str, str]:
        owners = [server for server in self.toolset.fleet.servers if name.startswith(f"{server}__")]
        server = max(owners, key=len, default="")
        if not self.toolset.sees_whole(server):
            raise UnknownNameError(f"Unknown prompt: {name[:200]}")
        return server, name.removeprefix(f"{server}__")

    def find_resource(self, uri: str) -> tuple[str, str]:
        server, _, own_uri = uri.removeprefix(_SCHEME).partition("/")
        if not (uri.startswith(_SCHEME) and own_uri and self.toolset.sees_whole(unquote(server))):
            raise UnknownNameError(f"Resource not found; a URI here is {_SCHEME}SERVER/URI")
        return unquote(server), own_uri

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
                served = f"{name}__{own}" if key == "prompts" else served_uri(name, own)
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


def _as_issued(rule: str) -> str:
    """A rule may spell a tool as clients see it, or as the host does."""
    return rule if rule.startswith(ISSUED) else ISSUED + rule


def tool_entry(tool: ToolInfo, revision_is_modern: bool) -> JsonObject:
    """The server's own entry, less anything for which a client would refuse the whole list."""
    output = tool.output_schema
    if output is not None and output.get("type") == "object":
        output = _object_schema(output)
    elif not revision_is_modern:
        output = None
    hints = tool.annotations.items()
    optional = {
        "title": tool.title,
        "description": tool.description,
        "outputSchema": output and dict(output),
        "annotations": {k: v for k, v in hints if isinstance(v, _HINTS.get(k, object))},
        "icons": [dict(icon) for icon in tool.icons if isinstance(repair.dig(icon, "src"), str)],
        "_meta": dict(tool.meta),
    }
    # There is no `execution`: the host follows a server's task itself, and a client sees one call.
    entry = {**tool.extra, "name": served_name(tool)}
    entry["inputSchema"] = _object_schema(tool.input_schema)
    return entry | {key: value for key, value in optional.items() if value}


def _object_schema(given: Mapping[str, Any]) -> JsonObject:
    schema = {**given, "type": "object"}
    if "properties" in schema:
        named = schema["properties"].items() if isinstance(schema["properties"], dict) else ()
        schema["properties"] = {
            name: inner if isinstance(inner, dict) else {"not": {}} if inner is False else {}
            for name, inner in named
        }
    if "required" in schema:
        required = schema["required"] if isinstance(schema["required"], list) else ()
        schema["required"] = [name for name in required if isinstance(name, str)]
    return schema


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
