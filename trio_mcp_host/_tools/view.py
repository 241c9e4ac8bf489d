"""Defines immutable collections of tools, which share one list for each server.

A host may have thousands of tools and serve thousands of queries, so a query must not loop over all
the tools. What a child host or a query sees is therefore assembled from whole lists, a server at a
time. Any result that does need a loop, such as a list filtered by a policy, is cached on the
server's list for the next query.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar

import attrs
import trio

from .info import ToolInfo

T = TypeVar("T")

_MAX_FILTERS = 64
_TOOLS_PER_CHECKPOINT = 128


class ToolList(tuple[ToolInfo, ...]):
    """One server's tools, with a cache of whatever has been computed from them."""

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(tool.name for tool in self)

    @functools.cached_property
    def by_original_name(self) -> Mapping[str, ToolInfo]:
        return {tool.tool: tool for tool in self}

    @functools.cached_property
    def original_names(self) -> frozenset[str]:
        return frozenset(self.by_original_name)

    @functools.cached_property
    def always_loaded(self) -> tuple[ToolInfo, ...]:
        return tuple(tool for tool in self if tool.always_load)

    @functools.cached_property
    def _derived(self) -> dict[Hashable, Any]:
        return {}

    def derived(self, make: Callable[..., T], *arguments: Hashable) -> T:
        """Return `make(self, *arguments)`, which is computed only once."""
        if (make, arguments) not in self._derived:
            self._derived[make, arguments] = make(self, *arguments)
        value: T = self._derived[make, arguments]
        return value

    @functools.cached_property
    def _filtered(self) -> "dict[Hashable, ToolList | None]":
        return {}

    async def without(self, unwanted: Callable[[ToolInfo], bool], key: Hashable) -> "ToolList":
        """Return the tools that are not `unwanted`.

        The result is cached under `key`, so predicates with equal keys must give the same answers.
        """
        if key in self._filtered:
            result = self._filtered.pop(key)
        else:
            kept: list[ToolInfo] = []
            for start in range(0, len(self), _TOOLS_PER_CHECKPOINT):
                await trio.lowlevel.checkpoint()
                kept += itertools.filterfalse(unwanted, self[start : start + _TOOLS_PER_CHECKPOINT])
            # `None` means that nothing was removed. Storing `self` would make a reference cycle.
            result = self._filtered.get(key, ToolList(kept) if len(kept) < len(self) else None)
        self._filtered[key] = result
        if len(self._filtered) > _MAX_FILTERS:
            del self._filtered[next(iter(self._filtered))]  # The least recently used.
        return self if result is None else result


@attrs.frozen(eq=False, repr=False)
class ToolView(Mapping[str, ToolInfo]):
    """Tools by issued name, in the order of their servers' names. `by_server` has the lists."""

    by_server: Mapping[str, ToolList]
    _lookup: Callable[[str], ToolInfo | None]

    def __getitem__(self, name: str) -> ToolInfo:
        if tool := self._lookup(name):
            return tool
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return itertools.chain.from_iterable(tools.names for tools in self.by_server.values())

    def __len__(self) -> int:
        return sum(map(len, self.by_server.values()))

    def __repr__(self) -> str:
        return repr(dict(self))

    async def without(self, unwanted: Callable[[ToolInfo], bool], key: Hashable) -> "ToolView":
        """Return a view of the tools that are not `unwanted`. `key` is as in `ToolList.without`."""

        def lookup(name: str) -> ToolInfo | None:
            tool = self._lookup(name)
            return None if tool is None or unwanted(tool) else tool

        lists = {server: await its.without(unwanted, key) for server, its in self.by_server.items()}
        return ToolView(lists, lookup)
