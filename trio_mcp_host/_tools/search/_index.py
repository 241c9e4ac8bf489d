"""The index of every server's tools."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import trio

from ..info import ToolInfo


class Ranker(Protocol):
    """Orders tools for a query, in place of the keyword ranking."""

    async def rank(
        self, query: str, tools: Sequence[ToolInfo], scores: Mapping[str, float]
    ) -> Sequence[ToolInfo]:
        """Return the tools that answer `query`, best first."""


def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", text[:2000].casefold()))


class Index:
    def __init__(self) -> None:
        self._servers: dict[str, Sequence[ToolInfo]] = {}

    async def put(self, server: str, tools: Sequence[ToolInfo]) -> None:
        await trio.lowlevel.checkpoint()
        self._servers[server] = tuple(tools)

    def remove(self, server: str) -> None:
        self._servers.pop(server, None)

    def search(
        self, query: str, limit: int, visible: Callable[[ToolInfo], bool] | None = None
    ) -> list[ToolInfo]:
        tools = list(filter(visible, (t for tools in self._servers.values() for t in tools)))
        if query.startswith("select:"):
            names = [name.strip() for name in query.removeprefix("select:").split(",")]
            return [tool for name in names for tool in tools if name in (tool.name, tool.tool)]
        words = _words(query)
        scores = {
            t.name: 3 * len(words & _words(t.name)) + len(words & _words(t.description))
            for t in tools
        }
        found = [tool for tool in tools if scores[tool.name]]
        return sorted(found, key=lambda tool: (-scores[tool.name], tool.name))[:limit]

    async def search_with(
        self,
        ranker: Ranker,
        query: str,
        limit: int,
        visible: Callable[[ToolInfo], bool] | None = None,
    ) -> list[ToolInfo]:
        return list(await ranker.rank(query, self.search(query, 100, visible), {}))[:limit]
