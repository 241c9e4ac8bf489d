"""This module runs the command `tools`, which lists or searches the tools, or describes one."""

import json
import math
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.text import Text

from trio_mcp_host import ToolInfo

from .problems import BROKEN
from .sources import Sources
from .status import Timeline
from .terminal import Terminal, clip, hanging
from .text import count, inert, one_line

BYTES_PER_TOKEN = 4


async def show_tools(
    terminal: Terminal, sources: Sources, query: str, limit: int, as_json: bool
) -> int:
    """List all tools, describe the one that `query` names, or search for `query`.

    Returns 1 if a search finds nothing, or if a broken server left the list empty.
    """
    async with sources.open(terminal) as host:
        for server in host.servers:
            # If the query is a tool's full name, only that tool's server has to start.
            if query.startswith(f"mcp__{server}__"):
                await host.wait_ready(server)
        if query not in host.tools:
            await Timeline(host, terminal).connect_all()
        named = host.tools.get(query)
        if named:
            tools = [named]
        else:
            tools = host.search_tools(query, limit) if query else list(host.tools.values())

        if as_json:
            await terminal.write_json({"tools": [_entry(tool) for tool in tools]})
        elif named:
            await terminal.write_report(_details(named, terminal.out))
        elif tools:
            await terminal.write_report(_listing(tools, terminal.out, searched=bool(query)))
        if query and not tools:
            terminal.note(f"No tool matches {query!r} among {count(len(host.tools), 'tool')}.")
        elif host.servers and not tools:
            terminal.note("No server offers a tool.")

        broken = [server for server in host.servers.values() if server.status in BROKEN]
        if broken and not named:
            names = ", ".join(f"{one_line(server.name)} ({server.status})" for server in broken)
            terminal.warn(f"left out: {names}\nTo see why: {sources.command('status')}")
    return int(not tools and bool(query or broken))


def _definition(tool: ToolInfo) -> dict[str, Any]:
    return {"name": tool.name, "description": tool.description, "inputSchema": tool.input_schema}


def _tokens(tool: ToolInfo) -> int:
    """An estimate of the tokens that the tool's definition takes in a request."""
    text = json.dumps(_definition(tool), ensure_ascii=False, separators=(",", ":"))
    return math.ceil(len(text.encode(errors="replace")) / BYTES_PER_TOKEN)


def _entry(tool: ToolInfo) -> dict[str, Any]:
    """One tool's object in the output of `--json`."""
    entry = {"server": tool.server, "tool": tool.tool, "tokens": _tokens(tool)}
    entry = _definition(tool) | entry | {"annotations": tool.annotations}
    return entry | ({"outputSchema": tool.output_schema} if tool.output_schema else {})


def _listing(tools: list[ToolInfo], console: Console, *, searched: bool) -> list[Text]:
    if not console.is_terminal:
        return _table(tools, console)
    total = f"{count(len(tools), 'tool')}, about {count(sum(map(_tokens, tools)), 'token')}"
    return [*(_matches if searched else _table)(tools, console), Text(), Text(total, "dim")]


def _table(tools: list[ToolInfo], console: Console) -> list[Text]:
    """A table with one line for each tool. Names stay whole, as people copy them."""
    # The column fits nine names in ten, so that a few long ones do not widen every row.
    width = sorted(len(tool.name) for tool in tools)[len(tools) * 9 // 10]
    lines = [Text(f"Tokens  {'Tool':<{width}}  Description", "bold")]
    for tool in tools:
        line = Text.assemble((f"{_tokens(tool):>6}  ", "dim"), (f"{tool.name:<{width}}", "cyan"))
        room = console.width - line.cell_len - 2 if console.is_terminal else math.inf
        if room > 3:
            line.append(f"  {one_line(tool.description or tool.title)}")
            line = clip(line, console.width, console) if console.is_terminal else line
        line.rstrip()
        lines.append(line)
    return lines


def _heading(tool: ToolInfo) -> Text:
    facts = f"  {count(_tokens(tool), 'token')}{', read-only' if tool.read_only else ''}"
    return Text.assemble((tool.name, "bold cyan"), (facts, "dim"))


def _matches(tools: list[ToolInfo], console: Console) -> list[Text]:
    """The results of a search. They are few, so each gets more of its description."""
    lines = []
    for tool in tools:
        lines.append(_heading(tool))
        if about := one_line(tool.description or tool.title, 140):
            lines.append(hanging(Text("  "), Text(about), console))
    return lines


def _details(tool: ToolInfo, console: Console) -> list[Text]:
    """One tool's description and arguments."""

    def paragraph(indent: int, text: object) -> list[Text]:
        if not isinstance(text, str) or not text.strip():
            return []
        return [hanging(Text(" " * indent), Text(inert(text.strip())), console)]

    lines = [_heading(tool), *paragraph(2, tool.description)]
    properties, required = (tool.input_schema.get(key) for key in ("properties", "required"))
    properties = properties if isinstance(properties, Mapping) else {}
    lines += [Text(), Text("Arguments" if properties else "It names no arguments.", "bold")]
    for name, schema in properties.items():
        schema = schema if isinstance(schema, Mapping) else {}
        facts = _type(schema)
        if isinstance(required, list) and name in required:
            facts += ", required"
        if "default" in schema:
            facts += f", default {json.dumps(schema['default'])}"
        lines.append(Text.assemble((f"  {one_line(name)}", "cyan"), f"  {one_line(facts)}"))
        lines += paragraph(6, schema.get("description"))
    return lines


def _type(schema: Mapping[str, Any]) -> str:
    if isinstance(values := schema.get("enum"), list):
        return " | ".join(map(json.dumps, values))
    kind = schema.get("type", "see --json")
    return " | ".join(map(str, kind)) if isinstance(kind, list) else str(kind)
