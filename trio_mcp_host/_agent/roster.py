"""This module writes the note that tells a model about the servers.

The note names each server's tools, so that the model knows what to search for, and gives each
server's instructions. The first note has all of that, and later notes only what has changed.
"""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._host.status import ServerStatus
from .._tools.names import joined, legal
from .._tools.view import ToolView
from .builtins import SEARCH

NEWS = "[News from the MCP host. The user did not write it.]"  # A notice's first line.

# Roughly the most characters for all tool names, and as many again for all instructions.
MAX_NOTE = 12_000
# The most characters of one server's instructions.
MAX_INSTRUCTIONS = 2048
# The fewest characters that a server gets. Servers for which that leaves no room are left out.
_SMALLEST_SHARE = 100


def note(
    servers: Iterable[ServerStatus],
    tools: ToolView,
    known: Mapping[str, Any],
    *,
    searching: bool,
) -> tuple[str, dict[str, Any]]:
    """Return the text that brings the model up to date, and the changes to make to `known`.

    `known` is what the model has been told: for each server, a digest of its tools' names and a
    digest of its instructions. In the changes, a server that has gone maps to `None`.
    """
    names = {server: its.names for server, its in tools.by_server.items() if its}
    # A server whose every tool is hidden is itself not mentioned.
    shown = [s for s in servers if s.name in names or (s.status != "disabled" and not s.tools)]
    changes: dict[str, Any] = dict.fromkeys(sorted(known.keys() - {s.name for s in shown}))
    parts = [f"These MCP servers have gone: {', '.join(changes)[:MAX_NOTE]}"] if changes else []
    listed, instructed = [], []
    for server in shown:
        its_tools, its_instructions = before = known.get(server.name, [None, None])
        # A known server that is reconnecting keeps its digest, so the model hears nothing.
        if server.name in names or server.status != "pending" or its_tools is None:
            its_tools = _digest(" ".join(names.get(server.name, [server.status])))
        if server.instructions and server.status in ("pending", "connected"):
            its_instructions = _digest(server.instructions)
        if searching and its_tools != before[0]:
            listed.append(server)
        if its_instructions != before[1]:
            instructed.append(server)
        if [its_tools, its_instructions] != before:
            changes[server.name] = [its_tools, its_instructions]
    if listed:
        parts.append(
            "These MCP servers have tools for you. Most are not loaded yet: "
            f"find and load them with {SEARCH}.\n{_roster(listed, names)}"
        )
    share = min(max(MAX_NOTE // max(len(instructed), 1), _SMALLEST_SHARE), MAX_INSTRUCTIONS)
    for server in instructed[: MAX_NOTE // share]:
        parts.append(f"Instructions from server {server.name}:\n{str(server.instructions)[:share]}")
    return "\n\n".join(parts), changes


def _digest(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def _roster(servers: Sequence[ServerStatus], names: Mapping[str, Sequence[str]]) -> str:
    """A line for each server with its tools' names, shortened if they do not all fit."""
    roomy = sum(len(", ".join(its)) + 2 for its in names.values()) <= MAX_NOTE
    share = max(MAX_NOTE // len(servers), _SMALLEST_SHARE)
    lines = []
    for server in servers[: MAX_NOTE // share]:
        its = names.get(server.name, [])
        if not its:
            state = {"pending": "still connecting", "connected": "no tools"}
            text = state.get(server.status, f"unavailable ({server.status})")
        elif roomy:
            text = ", ".join(its)
        else:
            prefix = joined(legal(server.name), "")
            text = ", ".join(its).replace(f", {prefix}", ", ").removeprefix(prefix)
            if len(text) > share:
                text = f"{text[:share].rpartition(', ')[0]}, ... ({len(its)} in all)"
        lines.append(f"- {server.name[:100]}: {text}")
    if len(lines) < len(servers):
        lines.append(f"- and {len(servers) - len(lines)} more servers")
    return "\n".join(lines)
