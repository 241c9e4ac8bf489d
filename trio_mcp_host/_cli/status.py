"""`status`: which server is slow or broken, and why."""

import collections
import math
from typing import Any

import trio
from rich.console import Console
from rich.text import Text

from trio_mcp_host import Host, ServerStatus

from .problems import BROKEN, diagnose
from .sources import Sources
from .terminal import Terminal
from .text import count
from .timeline import Timeline


async def show_status(terminal: Terminal, sources: Sources, as_json: bool) -> int:
    async with sources.open(terminal) as host:
        timeline = Timeline(host, terminal)
        try:
            await timeline.connect_all()
        except BaseException:
            # Whoever gives up on a server that hangs still wants to hear about the others.
            if trio.current_effective_deadline() == -math.inf and terminal.err.is_terminal:
                terminal.tell(Text(), *_report(host, timeline, sources, terminal.err))
            raise
        servers = host.servers.values()
        if as_json:
            entries = [_entry(server, timeline, sources) for server in servers]
            await terminal.write_json({"mcpServers": entries})
        elif servers:
            await terminal.write_report(_report(host, timeline, sources, terminal.out))
    return int(any(server.status in BROKEN for server in servers))


def _entry(server: ServerStatus, timeline: Timeline, sources: Sources) -> dict[str, Any]:
    entry = server.to_dict()
    if server.name in timeline.seconds:
        entry["startupMs"] = round(timeline.seconds[server.name] * 1000)
    if server.status in BROKEN:
        entry["fix"] = diagnose(server, sources).fix
    return entry


def _report(host: Host, timeline: Timeline, sources: Sources, console: Console) -> list[Text]:
    lines = timeline.table(console)
    for server in host.servers.values():
        if server.error and server.status != "disabled":
            lines += [Text(), *diagnose(server, sources).lines(console)]
    tally = collections.Counter(server.status for server in host.servers.values())
    statuses = ", ".join(f"{number} {status}" for status, number in sorted(tally.items()))
    return [*lines, Text(), Text(f"{statuses}; {count(len(host.tools), 'tool')}", "dim")]
