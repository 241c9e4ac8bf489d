"""Makes the names under which a gateway serves tools to its clients, such as `db__query`.

A served name is shorter than an issued name, because the client puts its own name for the gateway
in front of it. The result must fit 60 characters in Cursor. It must fit 64 in the model APIs, of
which Claude Code's `mcp__` and `__` take 7.
"""

import hashlib
import json
from collections.abc import Mapping

from .info import ToolInfo
from .names import MAX_LENGTH, joined, legal
from .view import ToolList, ToolView

MAX_SERVED_LENGTH = 50
# A name that is too long keeps this many characters before and after its hash.
_HEAD, _TAIL = 26, 16

# What replaces a server's name, for servers whose config sets a prefix.
Prefixes = Mapping[str, str]


def usable_prefixes(wanted: Mapping[str, str | None]) -> Prefixes:
    """Return the prefixes that cannot be confused with another server's name or prefix.

    `wanted` has every server, with `None` for a server that sets no prefix.
    """

    def clashes(server: str, prefix: str) -> bool:
        others = (n for other, its in wanted.items() if other != server for n in (other, its) if n)
        return any(f"{legal(name)}__".startswith(f"{prefix}__") for name in others)

    return {server: its for server, its in wanted.items() if its and not clashes(server, its)}


def served_name(tool: ToolInfo, prefixes: Prefixes) -> str:
    """Return `prefix__tool`, or if that is too long, its start and end with a hash between them."""
    name = legal(f"{prefixes.get(tool.server, tool.server)}__{tool.tool}")
    plain = legal(joined(tool.server, tool.tool))
    was_only_long = len(plain) > MAX_LENGTH and legal(tool.tool) == tool.tool
    # If the issued name has a hash to tell it from another tool's, the served name needs it too.
    suffix = "" if tool.name == plain or was_only_long else tool.name[-9:]
    if len(name + suffix) <= MAX_SERVED_LENGTH:
        return name + suffix
    digest = hashlib.sha256(json.dumps([tool.server, tool.tool]).encode()).hexdigest()
    return f"{name[:_HEAD]}_{digest[:6]}_{name[-_TAIL:]}"


def could_serve(server: str, name: str, prefixes: Prefixes) -> bool:
    """Whether `name` could be that of a tool of `server`, before its tools are known."""
    return name.startswith(f"{legal(prefixes.get(server, server))}__"[:_HEAD])


def find_served(name: str, tools: ToolView, prefixes: Prefixes) -> ToolInfo | None:
    """Find a tool by its served name."""
    for server, its in tools.by_server.items():
        if could_serve(server, name, prefixes):
            if tool := its.derived(_by_served_name, prefixes.get(server)).get(name):
                return tool
    return None


def _by_served_name(tools: ToolList, prefix: str | None) -> dict[str, ToolInfo]:
    return {served_name(tool, {tool.server: prefix} if prefix else {}): tool for tool in tools}


def with_servers_name(name: str, prefixes: Prefixes) -> str:
    """Replace the prefix at the start of a served name or pattern with the server's own name."""
    head, divider, rest = name.partition("__")
    server = next((server for server, prefix in prefixes.items() if prefix == head), None)
    return name if server is None else f"{server}{divider}{rest}"
