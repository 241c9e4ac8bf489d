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

from .._agent.options import AgentOptions
from .._concurrency import map_with_checkpoints
from .._errors import ConfigError, HostError, UnknownNameError
from .._facade.view import HostView
from .._host.calls import names_for_hooks
from .._host.status import ServerStatus
from .._json import JsonObject, dump
from .._protocol import repair
from .._protocol.envelope import Mirrors, find_mirrors
from .._tools.info import ToolInfo
from .._tools.permissions import Rules, resources_of

logger = logging.getLogger("trio_mcp_host")

LIST_PATIENCE = 5.0  # For one server's prompts or resources. After it, its last list is used.
MAX_INSTRUCTIONS = 2048  # Characters from each server.

_ISSUED = "mcp__"
_SCHEME = "mcp://"
# For each list: the capability that has it, the method of `Host`, and the field that is renamed.
_LISTS = {
    "prompts": ("prompts", "list_prompts", "name"),
    "resources": ("resources", "list_resources", "uri"),
    "resourceTemplates": ("resources", "list_resource_templates", "uriTemplate"),
}
_HINTS = {"title": str} | {
    f"{hint}Hint": bool for hint in ("readOnly", "destructive", "idempotent", "openWorld")
}


def served_name(tool: ToolInfo) -> str:
    return tool.name.removeprefix(_ISSUED)


def served_uri(server: str, uri: str) -> str:
    return f"{_SCHEME}{quote(server, safe='')}/{uri}"


class Offer:
    def __init__(
        self, view: HostView, allowed: Sequence[str] | None, disallowed: Sequence[str]
    ) -> None:
        for option, rules in (("allowed_tools", allowed), ("disallowed_tools", disallowed)):
            if isinstance(rules, str) or not all(isinstance(rule, str) for rule in rules or ()):
                raise ConfigError(f"{option} must be a list of rules, such as ['db__*']")
        self._view = view
        self._allowed = None if allowed is None else list(map(_as_issued, allowed))
        self._disallowed = list(map(_as_issued, disallowed))
        for options in view.all_options():
            if isinstance(options, AgentOptions):  # Whoever opened the host meant these for all.
                self._disallowed += options.disallowed_tools
        self._hooks = view.hooks_with(None)
        self._context = contextvars.copy_context()
        self._rules: tuple[tuple[str, ...], Rules] | None = None
        self._last_lists: dict[tuple[str, str], list[JsonObject]] = {}
        if self.rules.problems:
            raise ConfigError(f"allowed_tools: {self.rules.problems[0]}")

    # What the rules leave

    @property
    def rules(self) -> Rules:
        """What a rule means depends on which servers there are."""
        servers = tuple(self._view.servers)
        if self._rules is None or self._rules[0] != servers:
            self._rules = servers, Rules(self._allowed or (), self._disallowed, servers)
        return self._rules[1]

    def serves(self, tool: ToolInfo) -> bool:
        if self._allowed is None and not self._disallowed:
            return not tool.app_only
        rules = self.rules
        return not rules.denies(tool) and (self._allowed is None or rules.allows(tool))

    def serves_all_of(self, server: str) -> bool:
        """Prompts and resources have no rules of their own, and follow those for a whole server."""
        return server in self._view.servers and self.serves(resources_of(server))

    def may_start(self, server: str) -> bool:
        """Whether any tool of it could be served. If not, clients never learn of it."""
        if self._allowed is not None and not self.rules.allows_any_of(server):
            return False
        return not self.rules.denies(resources_of(server))

    def warn_of_misspelt_denials(self) -> None:
        """Such a rule leaves a tool served, and nothing else would say so."""
        for rule in self.rules.misspelt(self._view.catalogue.view):
            logger.warning("%r matches no tool, so it denies nothing", rule.removeprefix(_ISSUED))

    # Tools

    async def tools(self, revision_is_modern: bool) -> list[JsonObject]:
        def entry(tool: ToolInfo) -> JsonObject | None:
            if not self.serves(tool):
                return None
            fields = tool_entry(tool, revision_is_modern)
            # A rewritten result has no `structuredContent`, which a schema makes clients demand.
            if self._hooks and self._hooks.matching("PostToolUse", names_for_hooks(tool)):
                fields.pop("outputSchema", None)
            return fields

        entries = await map_with_checkpoints(entry, self._view.host.tools.values())
        return list(filter(None, entries))

    async def find_tool(self, name: str) -> ToolInfo:
        """A tool that is not served is unknown, and the error hints at no other."""
        with contextlib.suppress(UnknownNameError):
            tool = await self._view.find_tool(_ISSUED + name, self.may_start, self.serves)
            if self.serves(tool):
                return tool
        raise UnknownNameError(f"Unknown tool: {name[:200]}")

    def mirrors(self, name: object) -> Mirrors:
        tool = self._view.host.tools.get(f"{_ISSUED}{name}")
        if tool and self.serves(tool):
            with contextlib.suppress(ValueError, RecursionError):
                return find_mirrors(dict(tool.input_schema))
        return {}

    def instructions(self) -> list[str]:
        return [
            f"Instructions from server {server.name}, whose tools are named {server.name}__*:\n"
            + server.instructions[:MAX_INSTRUCTIONS]
            for server in self._view.host.servers.values()
            if server.instructions and any(map(self.serves, server.tools))
        ]

    # Prompts and resources

    def find_prompt(self, name: str) -> tuple[str, str]:
        owners = [server for server in self._view.servers if name.startswith(f"{server}__")]
        server = max(owners, key=len, default="")
        if not self.serves_all_of(server):
            raise UnknownNameError(f"Unknown prompt: {name[:200]}")
        return server, name.removeprefix(f"{server}__")

    def find_resource(self, uri: str) -> tuple[str, str]:
        server, _, own_uri = uri.removeprefix(_SCHEME).partition("/")
        if not (uri.startswith(_SCHEME) and own_uri and self.serves_all_of(unquote(server))):
            raise UnknownNameError(f"Resource not found; a URI here is {_SCHEME}SERVER/URI")
        return unquote(server), own_uri

    async def list_of(self, key: str) -> list[JsonObject]:
        """One list from every server that has it. None is started for this."""
        capability, method, renamed = _LISTS[key]
        servers = [s for s in self._view.host.servers.values() if self.has(s, capability)]

        async def refresh(server: str) -> None:
            def entry(model: Any) -> JsonObject:
                fields = dump(model)
                own = fields[renamed]
                served = f"{server}__{own}" if key == "prompts" else served_uri(server, own)
                return fields | {renamed: served}

            try:
                with trio.fail_after(LIST_PATIENCE):
                    models = await getattr(self._view.host, method)(server)
                self._last_lists[server, key] = await map_with_checkpoints(entry, models)
            except (HostError, trio.TooSlowError) as error:
                logger.info("%r did not list its %s: %r", server, key, error)

        async with trio.open_nursery() as nursery:
            for server in servers:
                if server.status == "connected":
                    # The list is kept for everybody, so no client's credentials may go into it.
                    self._context.copy().run(nursery.start_soon, refresh, server.name)
        up = (server.name for server in servers if server.status in ("connected", "pending"))
        return [entry for server in up for entry in self._last_lists.get((server, key), ())]

    def has(self, server: ServerStatus, capability: str) -> bool:
        return capability in server.capabilities and self.serves_all_of(server.name)

    def forget(self, server: str) -> None:
        for key in _LISTS:
            self._last_lists.pop((server, key), None)


def _as_issued(rule: str) -> str:
    """A rule may spell a tool as clients see it, or as the host does."""
    return rule if rule.startswith(_ISSUED) else _ISSUED + rule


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


async def served_result(result: Any, server: str, revision: str) -> JsonObject:
    """A server's result, with URIs that lead back to it, in a form that `revision` has."""
    fields = dump(result)

    def block(given: JsonObject) -> JsonObject:
        kind = given["type"]
        if linked := given if kind == "resource_link" else given.get("resource"):
            linked["uri"] = served_uri(server, linked["uri"])
        if kind == "resource_link" and revision < "2025-06-18":
            return {"type": "text", "text": f"Resource {given['name']}: {given['uri']}"}
        if kind == "audio" and revision < "2025-03-26":
            return {"type": "text", "text": f"[Audio of type {given['mimeType']}]"}
        return given

    if "content" in fields:
        many = len(fields["content"]) > 1
        blocks = fields["content"]
        fields["content"] = (
            await map_with_checkpoints(block, blocks) if many else [*map(block, blocks)]
        )
    for message in fields.get("messages", ()):
        message["content"] = block(message["content"])
    for contents in fields.get("contents", ()):
        contents["uri"] = served_uri(server, contents["uri"])
    if revision < "2026" and not isinstance(fields.get("structuredContent", {}), dict):
        fields["structuredContent"] = {"result": fields["structuredContent"]}
    return fields
