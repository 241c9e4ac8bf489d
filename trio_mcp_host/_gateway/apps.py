"""This module passes on MCP Apps: tools that come with a view, a web page that the client shows.

A view calls tools and reads resources through the client, by the names that its own server uses.
The client takes the gateway for a single server, and nothing in a request says which view it comes
from. So the gateway accepts such a name only if exactly one server with views has it.

The extension lets a view call only tools "from the same server connection", and leaves it to the
client to enforce that. The gateway can shield servers that have no views, by marking their tools as
visible to the model alone. It cannot separate two servers that both have views, unless they are
served at different addresses, such as those of two groups (`/mcp/GROUP`).

A tool's or resource's *own* name is the one that its server uses, before the gateway adds a prefix.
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

# Other keys that name a view: the extension's older spelling, and that of OpenAI's Apps SDK.
_FLAT_KEYS = ("ui/resourceUri", "openai/outputTemplate")


def is_declared(capabilities: JsonObject) -> bool:
    """Whether a client's capabilities declare MCP Apps."""
    return isinstance(dig(capabilities, "extensions", EXTENSION), dict)


def to_declare(has_apps: bool) -> Mapping[str, JsonObject | None]:
    """Return the extensions to declare to a server on behalf of a client.

    A server that is told of MCP Apps may leave its work to a view, so it is told only if this
    client can show one. A value of None withdraws the host's own declaration.
    """
    return {EXTENSION: SETTINGS if has_apps else None}


def policy_for_apps(policy: Policy) -> Policy:
    """Return `policy` with the one change that app-only tools are no longer hidden."""
    marks = ServerMarks(hides_app_only=False)
    return Policy(tuple(marks if isinstance(c, ServerMarks) else c for c in policy.clauses))


def views_of(tool: ToolInfo) -> list[str]:
    """Return the URIs of the views that a tool names, as its server spells them."""
    named = dig(dict(tool.meta), "ui", "resourceUri"), *map(tool.meta.get, _FLAT_KEYS)
    return [uri for uri in named if isinstance(uri, str) and uri.startswith(VIEW_SCHEME)]


def _views_in(tools: ToolList) -> frozenset[str]:
    return frozenset(uri for tool in tools if tool.meta for uri in views_of(tool))


def _is_for_apps(tool: ToolInfo) -> bool:
    """Whether the tool's `visibility` lets a view call it, as it does by default."""
    visibility = dig(dict(tool.meta), "ui", "visibility")
    return visibility in (None, "app") or (isinstance(visibility, list) and "app" in visibility)


def without_views(entry: JsonObject) -> JsonObject:
    """Return a tool's entry as a client without MCP Apps should see it."""
    if "_meta" not in entry:
        return entry
    meta = {k: v for k, v in entry["_meta"].items() if k != "ui" and k not in _FLAT_KEYS}
    return {k: v for k, v in (entry | {"_meta": meta}).items() if k != "_meta" or meta}


def _with_ui(entry: JsonObject, **fields: Any) -> JsonObject:
    """Return a copy of a tool's entry with `fields` set in its `_meta.ui`."""
    meta = entry.get("_meta", {})
    ui = meta["ui"] if isinstance(meta.get("ui"), dict) else {}
    return entry | {"_meta": meta | {"ui": ui | fields}}


@attrs.frozen
class Apps:
    """The servers with views among those that one client can see."""

    _toolset: Toolset
    views: Mapping[str, frozenset[str]]  # For each such server, its views' original URIs.

    @classmethod
    async def of(cls, toolset: Toolset) -> "Apps":
        lists = (await toolset.visible()).by_server.items()
        # `derived` caches the result on the list, so that a request need not visit every tool.
        return cls(toolset, {s: views for s, tools in lists if (views := tools.derived(_views_in))})

    def serves(self, tool: ToolInfo) -> bool:
        """Whether to serve the tool to this client.

        An app-only tool of a server with no view is left out, since only the views of other servers
        could call it.
        """
        return tool.server in self.views or not tool.app_only

    def entry(self, tool: ToolInfo | None, entry: JsonObject) -> JsonObject:
        """Adapt a `tools/list` entry for a client with MCP Apps.

        `tool` is None for a tool of the gateway's own, such as `search_tools`.
        """
        if not (tool and tool.server in self.views):
            # Without this mark, the client would let any server's view call the tool.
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
        """Return a second entry under the tool's original name, visible only to views.

        Some clients forward a view's call only if the name is in the list. There is no such entry
        if the name is ambiguous, or if views may not call the tool.
        """
        if tool.server in self.views and _is_for_apps(tool) and len(self._owners(tool.tool)) == 1:
            return _with_ui(without_views(entry), visibility=["app"]) | {"name": tool.tool}
        return None

    def find_tool(self, own_name: str) -> ToolInfo | None:
        """Return the tool that a view means by this name. Raises if the name is ambiguous."""
        if len(owners := self._owners(own_name)) > 1:
            raise _ambiguous(f"tool {own_name[:200]!r}", owners)
        # This `view` is the catalogue's snapshot of the tools, and nothing to do with MCP Apps.
        lists = self._toolset.fleet.catalogue.view.by_server
        tool = lists[owners[0]].by_original_name.get(own_name) if owners else None
        return tool if tool and _is_for_apps(tool) else None

    def _owners(self, own_name: str) -> list[str]:
        """Return the servers with views that have a tool of this name.

        A denied tool counts too. Otherwise its view's call would reach another server's tool.
        """
        fleet = self._toolset.fleet
        lists = fleet.catalogue.view.by_server
        return [
            server
            for server in self.views.keys() & lists.keys() & fleet.names
            if own_name in lists[server].by_original_name
            or own_name in fleet.server(server).restricted.taken_away
        ]

    def find_resource(self, own_uri: str, listed: Mapping[str, list[str]]) -> str | None:
        """Return the server that a view means by this URI. Raises `UnknownNameError` if ambiguous.

        `listed` has each server's resource URIs and templates.
        """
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
    """Whether `uri` could come from `template`, judged by the text before its first variable."""
    start, brace, _ = template.partition("{")
    return uri.startswith(start) if brace else uri == template


def _ambiguous(what: str, servers: list[str]) -> UnknownNameError:
    names = " and ".join(map(repr, sorted(servers)))
    return UnknownNameError(
        f"Servers {names} each have {what}, and the gateway cannot tell whose view is asking. "
        "Serve them at different addresses"
    )
