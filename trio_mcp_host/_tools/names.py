"""The names under which tools are offered to a model."""

import collections
import hashlib
import json
import re
from collections.abc import Iterable

MAX_LENGTH = 64
_KEPT = 55
_ILLEGAL = re.compile(r"[^A-Za-z0-9_-]")


def legal(text: str) -> str:
    return _ILLEGAL.sub("_", text)


def joined(server: str, tool: str) -> str:
    return f"mcp__{server}__{tool}"


def could_belong_to(name: str, server: str) -> bool:
    """Whether `name` could be that of a tool of `server`, before its tools are known."""
    prefix = joined(server, "")
    return name.startswith((prefix, legal(prefix)[:_KEPT]))


class Names:
    """Issues each (server, tool) pair a legal name, which is then its own for good."""

    def __init__(self) -> None:
        self._issued: dict[tuple[str, str], str] = {}
        self._taken: set[str] = set()

    def issue(self, server: str, tool: str, *, contested: bool = False) -> str:
        if name := self._issued.get((server, tool)):
            return name
        name = plain = legal(joined(server, tool))
        salt = 0
        while len(name) > MAX_LENGTH or name in self._taken or (contested and name == plain):
            digest = hashlib.sha256(json.dumps([server, tool, salt]).encode()).hexdigest()
            name = f"{plain[:_KEPT]}_{digest}"[: min(len(plain), _KEPT) + 9]
            salt += 1
        self._issued[server, tool] = name
        self._taken.add(name)
        return name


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
