"""Keeps the current list of every server's tools, with their issued names and a search index.

Readers get an immutable snapshot, which is rebuilt on the first read after a change. So they can
tell whether anything has changed by comparing snapshots with `is`.
"""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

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


class _ServerTools(NamedTuple):
    """A server's tools, and the entries of its `tools/list` reply from which they were made."""

    tools: ToolList
    entries: Sequence[Entry]
    always_load: bool


class _Snapshot(NamedTuple):
    """The catalogue at one moment."""

    view: ToolView
    tools: Mapping[str, ToolInfo]
    # For a child: the parent's view and the hidden servers from which this was built. A parent does
    # not notify its children, so a child compares these on each read.
    inherited: ToolView | None = None
    hiding: frozenset[str] = frozenset()


class Catalogue:
    """The tools of one host's servers.

    A child host's catalogue has a `parent`, and also shows the parent's tools without copying them.
    A server in the child's `server_names` hides the parent's server of the same name. The parent
    has no reference to its children.
    """

    def __init__(self, parent: "Catalogue | None" = None) -> None:
        self.server_names: set[str] = set()  # Including servers that have no tools yet.
        self.index: Index = Index(parent.index if parent else None, self.server_names)
        self._parent = parent
        self._names = Names()
        self._listed: dict[str, _ServerTools] = {}
        self._snapshot: _Snapshot | None = None

    @property
    def tools(self) -> Mapping[str, ToolInfo]:
        """All tools by issued name. It is immutable, and the same object until a list changes."""
        # Every call reads this, so a root catalogue skips `_current` while its snapshot is valid.
        return ((None if self._parent else self._snapshot) or self._current()).tools

    @property
    def view(self) -> ToolView:
        """The same tools as `tools`, with a list for each server as well."""
        return self._current().view

    def of(self, server: str) -> ToolList:
        """Return the tools of one of this host's own servers."""
        return self._listed[server].tools if server in self._listed else _NO_TOOLS

    def find(self, name: str) -> ToolInfo | None:
        """Find a tool by its issued name, or else by `mcp__<server>__<original name>`."""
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
        """Replace a server's tools, and return whether anything changed.

        `entries` have been through `repair.tool` and have distinct names. An unchanged tool keeps
        its `ToolInfo` object, so it is not indexed again.
        """
        old = self._listed.get(server)
        known: dict[str, tuple[Entry, ToolInfo]] = {}
        if old and old.always_load == always_load:
            if old.entries == entries:
                return False
            known = {
                tool.tool: (entry, tool) for entry, tool in zip(old.entries, old.tools, strict=True)
            }
        needs_hash = contested(
            server, (entry["name"] for entry in entries), self._all_server_names()
        )
        inherited: Mapping[str, ToolInfo] = {}
        if self._parent:
            hiding = frozenset({*self.server_names, server})
            inherited = self._layered_snapshot(self._parent.view, hiding).view

        def describe(entry: Entry) -> ToolInfo:
            original = entry["name"]
            if original in known and known[original][0] == entry:
                return known[original][1]
            name = self._names.issue(server, original, inherited, contested=original in needs_hash)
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
        """Withdraw a server's tools. Their names stay reserved, in case the tools come back."""
        if self._listed.pop(server, None) is not None:
            self.index.remove(server)
            self._snapshot = None

    def forget(self, server: str) -> None:
        """Drop the tools and the reserved names of a server that has been removed from the host."""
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
        """Build a snapshot of this host's own tools."""
        lists = {server: self.of(server) for server in sorted(self._listed)}
        by_name = {tool.name: tool for tools in lists.values() for tool in tools}
        return _Snapshot(ToolView(lists, by_name.get), MappingProxyType(by_name))

    def _layered_snapshot(self, inherited: ToolView, hiding: frozenset[str]) -> _Snapshot:
        """Build a snapshot of the own tools and the parent's, without the servers in `hiding`."""
        own = self._flat_snapshot()
        lists = {name: tools for name, tools in inherited.by_server.items() if name not in hiding}
        # The parent may have issued a name after this child did. The child's tool keeps the name.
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
