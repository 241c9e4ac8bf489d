"""Every tool that a host's servers offer now, and those of its parent's servers."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeAlias

import attrs

from .._concurrency import map_with_checkpoints
from .info import ToolInfo
from .names import Names, contested, prefixes_of
from .search import Index
from .view import ToolList, ToolView

Entry: TypeAlias = Mapping[str, Any]

_KNOWN_FIELDS = frozenset(
    "name title description inputSchema outputSchema annotations icons execution _meta".split()
)
_NO_TOOLS = ToolList()


@attrs.frozen
class _ServerTools:
    """A server's tools, and what they were made from."""

    tools: ToolList
    entries: Sequence[Entry]
    always_load: bool


@attrs.frozen
class _Snapshot:
    view: ToolView
    tools: Mapping[str, ToolInfo]
    # What a child's snapshot was made from, as nothing tells a child that these have changed.
    inherited: ToolView | None = None
    hiding: frozenset[str] = frozenset()


class Catalogue:
    """With a `parent`, it also shows the tools of the parent's servers, and copies none of them.

    Each of its own `server_names` hides the parent's server of that name. The parent knows nothing
    of its children.
    """

    def __init__(self, parent: "Catalogue | None" = None) -> None:
        self.server_names: set[str] = set()  # Whether or not they have tools yet.
        self.index: Index = Index(parent.index if parent else None, self.server_names)
        self._parent = parent
        self._names = Names()
        self._listed: dict[str, _ServerTools] = {}
        self._snapshot: _Snapshot | None = None

    @property
    def tools(self) -> Mapping[str, ToolInfo]:
        """By issued name. The same object until something changes, and never changed itself."""
        return ((None if self._parent else self._snapshot) or self._current()).tools

    @property
    def view(self) -> ToolView:
        """The same as `tools`, and by server too."""
        return self._current().view

    def of(self, server: str) -> ToolList:
        """The tools of one of its own servers."""
        return self._listed[server].tools if server in self._listed else _NO_TOOLS

    def find(self, name: str) -> ToolInfo | None:
        """By issued name or, failing that, as its server spells it."""
        if tool := self.tools.get(name):
            return tool
        found = (
            tools.by_original_name.get(name.removeprefix(prefix))
            for server, tools in self.view.by_server.items()
            for prefix in prefixes_of(server)
            if name.startswith(prefix)
        )
        return min(filter(None, found), key=lambda tool: len(tool.server), default=None)

    async def put(self, server: str, entries: Sequence[Entry], *, always_load: bool) -> bool:
        """Replace a server's tools with `entries`, which are repaired and have distinct names.

        Returns whether anything changed. A tool that is as it was costs only a comparison.
        """
        old = self._listed.get(server)
        known: dict[str, tuple[Entry, ToolInfo]] = {}
        if old and old.always_load == always_load:
            if old.entries == entries:
                return False
            known = {
                tool.tool: (entry, tool) for entry, tool in zip(old.entries, old.tools, strict=True)
            }
        losers = contested(server, (entry["name"] for entry in entries), self._all_server_names())
        inherited: Mapping[str, ToolInfo] = {}
        if self._parent:
            hiding = frozenset({*self.server_names, server})
            inherited = self._layered_snapshot(self._parent.view, hiding).view

        def describe(entry: Entry) -> ToolInfo:
            original = entry["name"]
            if original in known and known[original][0] == entry:
                return known[original][1]
            name = self._names.issue(server, original, inherited, contested=original in losers)
            return _describe(entry, name, server, always_load)

        try:
            tools = ToolList(await map_with_checkpoints(describe, entries))
            await self.index.put(server, tools)
            self._listed[server] = _ServerTools(tools, list(entries), always_load)
            self._snapshot = None
        finally:
            self._release_names(server)
        return True

    def remove(self, server: str) -> None:
        """Withdraw a server's tools. They keep their names, for when they come back."""
        if self._listed.pop(server, None) is not None:
            self.index.remove(server)
            self._snapshot = None

    def forget(self, server: str) -> None:
        """Keep nothing of a server that has been removed from the host."""
        self.server_names.discard(server)
        self.remove(server)
        self._release_names(server)

    def _release_names(self, server: str) -> None:
        if server in self.server_names or server in self._listed:
            self._names.trim(server, self.of(server))
        else:
            self._names.release(server)

    def _all_server_names(self) -> set[str]:
        return self.server_names | (self._parent._all_server_names() if self._parent else set())

    def _current(self) -> _Snapshot:
        snapshot = self._snapshot
        if self._parent is None:
            snapshot = snapshot or self._flat_snapshot()
        else:
            inherited = self._parent.view
            if not (
                snapshot
                and snapshot.inherited is inherited
                and snapshot.hiding == self.server_names
            ):
                snapshot = self._layered_snapshot(inherited, frozenset(self.server_names))
        self._snapshot = snapshot
        return snapshot

    def _flat_snapshot(self) -> _Snapshot:
        lists = {server: self.of(server) for server in sorted(self._listed)}
        by_name = {tool.name: tool for tools in lists.values() for tool in tools}
        return _Snapshot(ToolView(lists, by_name.get), MappingProxyType(by_name))

    def _layered_snapshot(self, inherited: ToolView, hiding: frozenset[str]) -> _Snapshot:
        own = self._flat_snapshot()
        lists = {name: tools for name, tools in inherited.by_server.items() if name not in hiding}
        # The parent may since have issued a name that is taken here. Here, the first claim stands.
        for server in {inherited[name].server for name in own.tools if name in inherited} - hiding:
            lists[server] = ToolList(tool for tool in lists[server] if tool.name not in own.tools)
        lists |= own.view.by_server

        def lookup(name: str) -> ToolInfo | None:
            if tool := own.tools.get(name):
                return tool
            tool = inherited.get(name)
            return tool if tool and tool.server not in hiding else None

        view = ToolView({server: lists[server] for server in sorted(lists)}, lookup)
        return _Snapshot(view, MappingProxyType(view), inherited, hiding)


def _describe(entry: Entry, name: str, server: str, always_load: bool) -> ToolInfo:
    meta, annotations = entry.get("_meta", {}), entry.get("annotations", {})
    title = entry.get("title") or annotations.get("title")
    return ToolInfo(
        name=name,
        server=server,
        tool=entry["name"],
        title=title if isinstance(title, str) else "",
        description=entry.get("description", ""),
        input_schema=entry["inputSchema"],
        output_schema=entry.get("outputSchema"),
        annotations=annotations,
        icons=entry.get("icons", []),
        execution=entry.get("execution", {}),
        extra={key: value for key, value in entry.items() if key not in _KNOWN_FIELDS},
        meta=meta,
        always_load=always_load or meta.get("anthropic/alwaysLoad") is True,
    )
