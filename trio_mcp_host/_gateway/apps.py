"""MCP Apps: tools that have a view, which a client shows and which calls its server's tools.

The client takes the gateway for one server, so it does not say which view a request comes from. And
a view knows its server's tools and resources only by that server's own names. Such a name is
followed only if it can mean just one of the servers that have views.
"""

from collections.abc import Mapping
from typing import Any

import attrs

from .._calls.toolset import Toolset
from .._errors import UnknownNameError
from .._json import JsonObject
from .._policy.policy import Policy, ServerMarks
from .._protocol.envelope import APPS_EXTENSION
from .._protocol.repair import dig
from .._tools.info import ToolInfo
from .._tools.view import ToolList
from .addresses import VIEW_SCHEME, served_uri

EXTENSION = APPS_EXTENSION
SETTINGS = {"mimeTypes": ["text/html;profile=mcp-app"]}

# Beside `ui.resourceUri`: its older spelling, and that of OpenAI's Apps SDK.
_FLAT_KEYS = ("ui/resourceUri", "openai/outputTemplate")


def is_declared(capabilities: JsonObject) -> bool:
    return isinstance(dig(capabilities, "extensions", EXTENSION), dict)


def to_declare(capabilities: JsonObject) -> Mapping[str, JsonObject | None]:
    """For a client's servers. One that is told of views may leave its work to a view."""
    return {EXTENSION: SETTINGS if is_declared(capabilities) else None}


def policy_for_apps(policy: Policy) -> Policy:
    """`policy`, less its hiding of the tools that are only for views."""
    wishes = ServerMarks(hides_app_only=False)
    return Policy(tuple(wishes if isinstance(c, ServerMarks) else c for c in policy.clauses))


def views_of(tool: ToolInfo) -> list[str]:
    named = dig(dict(tool.meta), "ui", "resourceUri"), *map(tool.meta.get, _FLAT_KEYS)
    return [uri for uri in named if isinstance(uri, str) and uri.startswith(VIEW_SCHEME)]


def _views_in(tools: ToolList) -> frozenset[str]:
    return frozenset(uri for tool in tools if tool.meta for uri in views_of(tool))


def _is_for_apps(tool: ToolInfo) -> bool:
    visibility = dig(dict(tool.meta), "ui", "visibility")
    return visibility in (None, "app") or (isinstance(visibility, list) and "app" in visibility)


def without_views(entry: JsonObject) -> JsonObject:
    """A tool's entry for a client that does not declare the extension."""
    if "_meta" not in entry:
        return entry
    meta = {k: v for k, v in entry["_meta"].items() if k != "ui" and k not in _FLAT_KEYS}
    return {k: v for k, v in (entry | {"_meta": meta}).items() if k != "_meta" or meta}


def _with_ui(entry: JsonObject, **fields: Any) -> JsonObject:
    meta = entry.get("_meta", {})
    ui = meta["ui"] if isinstance(meta.get("ui"), dict) else {}
    return entry | {"_meta": meta | {"ui": ui | fields}}


@attrs.frozen
class Apps:
    """The views that one client may see."""

    _toolset: Toolset
    views: Mapping[str, frozenset[str]]  # Their own URIs, for each server that has any.

    @classmethod
    async def of(cls, toolset: Toolset) -> "Apps":
        lists = (await toolset.visible()).by_server.items()
        return cls(toolset, {s: views for s, its in lists if (views := its.derived(_views_in))})

    def serves(self, tool: ToolInfo) -> bool:
        """False for an app-only tool of a server with no view. Any caller would be foreign."""
        return tool.server in self.views or not tool.app_only

    def entry(self, tool: ToolInfo | None, entry: JsonObject) -> JsonObject:
        """The entry of a server's tool, or of one of the gateway's own, for such a client."""
        if not (tool and tool.server in self.views):
            # The client lets a view call whatever is not marked so, taking it for its own server's.
            return _with_ui(entry, visibility=["model"]) if self.views else entry
        if not (own := views_of(tool)):
            return entry
        served = {uri: served_uri(tool.server, uri) for uri in own}
        meta = entry["_meta"]
        flat = {key: served[meta[key]] for key in _FLAT_KEYS if meta.get(key) in own}
        entry = entry | {"_meta": meta | flat}
        nested = dig(meta, "ui", "resourceUri")
        return _with_ui(entry, resourceUri=served[nested]) if nested in own else entry

    def alias(self, tool: ToolInfo, entry: JsonObject) -> JsonObject | None:
        """The tool under its own name, for views alone. Some clients pass on only listed names."""
        if tool.server in self.views and _is_for_apps(tool) and len(self._owners(tool.tool)) == 1:
            return _with_ui(without_views(entry), visibility=["app"]) | {"name": tool.tool}
        return None

    def find_tool(self, own_name: str) -> ToolInfo | None:
        """Raises `UnknownNameError` if the name could mean several."""
        if len(owners := self._owners(own_name)) > 1:
            raise _ambiguous(f"tool {own_name[:200]!r}", owners)
        lists = self._toolset.fleet.catalogue.view.by_server
        tool = lists[owners[0]].by_original_name.get(own_name) if owners else None
        return tool if tool and _is_for_apps(tool) else None

    def _owners(self, own_name: str) -> list[str]:
        """A tool that is denied counts too, or its view would reach another server's instead."""
        fleet = self._toolset.fleet
        lists = fleet.catalogue.view.by_server
        return [
            server
            for server in self.views.keys() & lists.keys() & fleet.names
            if own_name in lists[server].by_original_name
            or own_name in fleet.server(server).restricted.taken_away
        ]

    def find_resource(self, own_uri: str, listed: Mapping[str, list[str]]) -> str | None:
        """The server that a view means. `listed` has each server's URIs and templates."""
        owners = list(self.views)
        if len(owners) > 1:
            owners = [
                server
                for server, views in self.views.items()
                if own_uri in views or any(_fits(own_uri, each) for each in listed.get(server, ()))
            ]
        if len(owners) > 1:
            raise _ambiguous("that resource", owners)
        return owners[0] if owners else None


def _fits(uri: str, template: str) -> bool:
    start, brace, _ = template.partition("{")
    return uri.startswith(start) if brace else uri == template


def _ambiguous(what: str, servers: list[str]) -> UnknownNameError:
    names = " and ".join(map(repr, sorted(servers)))
    return UnknownNameError(
        f"Servers {names} each have {what}, and the gateway cannot tell whose view is asking. "
        "Serve them at different addresses"
    )
