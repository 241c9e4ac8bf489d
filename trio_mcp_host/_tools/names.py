"""The names under which tools are offered to a model."""

import collections
import functools
import hashlib
import json
import re
from collections.abc import Container, Iterable, Sequence

from .info import ToolInfo

MAX_LENGTH = 64
MAX_WITHDRAWN = 10_000
_KEPT = 55  # Of a name that gets a hash.
_ILLEGAL = re.compile(r"[^A-Za-z0-9_-]")


def legal(text: str) -> str:
    return _ILLEGAL.sub("_", text)


def joined(server: str, tool: str) -> str:
    return f"mcp__{server}__{tool}"


@functools.lru_cache(maxsize=1024)
def prefixes_of(server: str) -> tuple[str, ...]:
    """`mcp__<server>__`, with the server's name as it is given and as it is issued."""
    return tuple({joined(server, ""), joined(legal(server), "")})


def could_belong_to(name: str, server: str) -> bool:
    """Whether `name` could be that of a tool of `server`, before its tools are known."""
    prefix = joined(server, "")
    return name.startswith((prefix, legal(prefix)[:_KEPT]))


def issued_part(tool: ToolInfo) -> str:
    prefix = joined(legal(tool.server), "")
    return tool.name.removeprefix(prefix) if tool.name.startswith(prefix) else tool.tool


def spellings(tool: ToolInfo) -> set[str]:
    """What may follow the server's name in a rule about the tool."""
    return {tool.tool, legal(tool.tool), issued_part(tool)}


class Names:
    """Issues each (server, tool) pair a legal name, which it keeps while the server is known."""

    def __init__(self) -> None:
        self._issued: dict[str, dict[str, str]] = {}  # By server, then by tool.
        self._taken: set[str] = set()

    def issue(
        self, server: str, tool: str, reserved: Container[str], *, contested: bool = False
    ) -> str:
        issued = self._issued.setdefault(server, {})
        if name := issued.get(tool):
            return name
        name = plain = legal(joined(server, tool))
        salt = 0
        while (
            len(name) > MAX_LENGTH
            or name in self._taken
            or name in reserved
            or (contested and name == plain)
        ):
            digest = hashlib.sha256(json.dumps([server, tool, salt]).encode()).hexdigest()
            name = f"{plain[:_KEPT]}_{digest}"[: min(len(plain), _KEPT) + 9]
            salt += 1
        issued[tool] = name
        self._taken.add(name)
        return name

    def release(self, server: str) -> None:
        self._taken.difference_update(self._issued.pop(server, {}).values())

    def trim(self, server: str, listed: Sequence[ToolInfo]) -> None:
        """Release the oldest names of withdrawn tools, if a server keeps inventing new ones."""
        issued = self._issued.get(server, {})
        if (excess := len(issued) - len(listed) - MAX_WITHDRAWN) > 0:
            current = {tool.tool for tool in listed}
            for tool in [tool for tool in issued if tool not in current][:excess]:
                self._taken.remove(issued.pop(tool))


def contested(server: str, tools: Iterable[str], servers: Iterable[str]) -> set[str]:
    """Those of `server`'s tools that lose their plain name, whoever connects or is listed first.

    Where several come to the same name, it goes to the one that needed no change, if any. A name
    that could be another server's goes to the server whose own name is the longer part of it.
    """
    prefix = legal(joined(server, ""))
    rivals = tuple(
        theirs
        for other in servers
        if other != server
        and (theirs := legal(joined(other, ""))).startswith(prefix)
        and (theirs != prefix or legal(server) != server)
    )
    plain = {tool: legal(tool) for tool in tools}
    claims = collections.Counter(plain.values())
    return {
        tool
        for tool, name in plain.items()
        if (claims[name] > 1 and name != tool) or (prefix + name).startswith(rivals)
    }
