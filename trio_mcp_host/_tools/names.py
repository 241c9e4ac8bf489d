"""Issues the names under which tools are offered to a model.

The plain name is `mcp__<server>__<tool>`. Model APIs accept only letters, digits, `_` and `-`, and
at most 64 characters, so other characters become `_`. A name that is then too long, or the same as
another, is cut short and ends in a hash of the server and the tool.

A tool keeps its name for as long as its server is configured, even while the tool is withdrawn.
Otherwise a name in a conversation or a rule could come to mean another tool.
"""

import collections
import functools
import hashlib
import json
import re
from collections.abc import Container, Iterable, Sequence

from .info import ToolInfo

MAX_LENGTH = 64
# For each server, the most names that stay reserved for tools which it no longer lists.
MAX_WITHDRAWN = 10_000
_LENGTH_BEFORE_HASH = 55  # Leaves room for `_` and eight hex digits.
_ILLEGAL = re.compile(r"[^A-Za-z0-9_-]")


def legal(text: str) -> str:
    """Replace each character that a model API would refuse in a name."""
    return _ILLEGAL.sub("_", text)


def joined(server: str, tool: str) -> str:
    return f"mcp__{server}__{tool}"


@functools.lru_cache(maxsize=1024)
def prefixes_of(server: str) -> tuple[str, ...]:
    """Return `mcp__<server>__`, both with the server's own name and with its legal form."""
    return tuple({joined(server, ""), joined(legal(server), "")})


def could_belong_to(name: str, server: str) -> bool:
    """Whether `name` could be that of a tool of `server`, before its tools are known."""
    prefix = joined(server, "")
    return name.startswith((prefix, legal(prefix)[:_LENGTH_BEFORE_HASH]))


def issued_part(tool: ToolInfo) -> str:
    """Return what follows `mcp__<server>__` in the issued name, or else the original name."""
    prefix = joined(legal(tool.server), "")
    return tool.name.removeprefix(prefix) if tool.name.startswith(prefix) else tool.tool


def spellings(tool: ToolInfo) -> set[str]:
    """Return the names that may follow the server's name in a rule about the tool."""
    return {tool.tool, legal(tool.tool), issued_part(tool)}


class Names:
    """Issues each (server, tool) pair a legal name, which it keeps while the server is known."""

    def __init__(self) -> None:
        self._issued: dict[str, dict[str, str]] = {}  # By server, then by tool.
        self._taken: set[str] = set()

    def issue(
        self, server: str, tool: str, reserved: Container[str], *, contested: bool = False
    ) -> str:
        """Return the tool's name, and choose it if the tool is new.

        The name gets a hash if the plain name is too long, taken, `reserved` by a parent host, or
        `contested`.
        """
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
            name = f"{plain[:_LENGTH_BEFORE_HASH]}_{digest}"[
                : min(len(plain), _LENGTH_BEFORE_HASH) + 9
            ]
            salt += 1
        issued[tool] = name
        self._taken.add(name)
        return name

    def release(self, server: str) -> None:
        """Free all of a server's names."""
        self._taken.difference_update(self._issued.pop(server, {}).values())

    def trim(self, server: str, listed: Sequence[ToolInfo]) -> None:
        """Release the oldest names of withdrawn tools, if a server keeps inventing new ones."""
        issued = self._issued.get(server, {})
        if (excess := len(issued) - len(listed) - MAX_WITHDRAWN) > 0:
            current = {tool.tool for tool in listed}
            for tool in [tool for tool in issued if tool not in current][:excess]:
                self._taken.remove(issued.pop(tool))


def contested(server: str, tools: Iterable[str], servers: Iterable[str]) -> set[str]:
    """Return those of a server's tools that must not have their plain name.

    The answer depends only on the names, so it is the same whichever server connects or tool is
    listed first. There are two cases:

    - `a.b` and `a_b` of one server have the same legal form. `a_b` keeps it, as it needed no
      change.
    - `mcp__s__x__t` could be the tool `x__t` of `s`, or `t` of `s__x`. It is kept for `s__x`, the
      server with the longer name.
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
