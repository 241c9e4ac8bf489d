"""This module runs the command `status`, which shows which servers are slow or broken."""

import collections
import contextlib
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import trio
from rich.console import Console
from rich.text import Text

from trio_mcp_host import Host, ServerStatus

from .problems import BROKEN, STYLES, describe, fix_for
from .sources import Sources
from .terminal import Terminal, bar, can_draw, clip
from .text import count, exact, one_line

LONGEST_BAR = 60


class Timeline:
    """Connects several servers at once, and draws a table of how long each took.

    It covers the servers in `names`, or all of the host's.
    """

    def __init__(self, host: Host, terminal: Terminal, names: Sequence[str] = ()) -> None:
        self._names = list(dict.fromkeys(names or host.servers))
        self.seconds: dict[str, float] = {}  # How long each started server took to connect or fail.
        self._host = host
        self._terminal = terminal
        self._began = trio.current_time()

    @property
    def servers(self) -> list[ServerStatus]:
        known = self._host.servers
        return [known[name] for name in self._names]

    async def connect_all(self) -> None:
        """Wait until every server has connected or failed, with a live table meanwhile."""

        async def connect(name: str) -> None:
            await self._host.wait_ready(name)
            self.seconds[name] = trio.current_time() - self._began

        for name in self._names:
            if name not in self._host.servers:
                await self._host.wait_ready(name)  # Raises, with a suggested name.
        pending = [s.name for s in self.servers if s.status == "pending"]
        async with self._terminal.animating():
            self._terminal.show(lambda: Text("\n").join(self.table(self._terminal.err)))
            async with trio.open_nursery() as nursery:
                for name in pending:
                    nursery.start_soon(connect, name)
            # A server may have lost its connection while a slower one was still connecting.
            for name in pending:
                if self._host.servers[name].status == "pending":
                    await connect(name)

    def table(self, console: Console) -> list[Text]:
        """Draw a row for each server, with a bar for the time that its start has taken."""
        servers = self.servers
        so_far = trio.current_time() - self._began
        seconds = self.seconds | {s.name: so_far for s in servers if s.status == "pending"}
        scoped = len({server.scope for server in servers}) > 1
        names = [Text(one_line(server.name)) for server in servers]
        if console.is_terminal:
            names = [clip(name, console.width * 3 // 8, console) for name in names]
        name_width = max([len("Server"), *(name.cell_len for name in names)])

        def row(mark: Text, name: Text, scope: str, status: Text, tools: str, time: str) -> Text:
            name.align("left", name_width)
            status.align("left", len("needs-auth"))
            scope = f"{scope:<9}" if scoped else ""
            return Text.assemble(mark, name, "  ", scope, status, f"{tools:>7}{time:>10}")

        indent = Text("  " if can_draw(console) else "")
        head = row(indent, Text("Server"), "Scope", Text("Status"), "Tools", "Start-up")
        head.stylize("bold")
        room = min(max(console.width - head.cell_len - 2, 8), LONGEST_BAR)
        # A full bar is at least one second, so that fast servers get short bars.
        scale = max([1.0, *seconds.values()])
        lines = [head]
        for server, name in zip(servers, names, strict=True):
            style = STYLES.get(server.status, "dim")
            took = seconds.get(server.name)
            line = row(
                self._mark(server.status, style) if indent else indent,
                name,
                "config" if server.scope == "dynamic" else server.scope,
                Text(server.status, style),
                str(len(server.tools)) if server.status == "connected" else "-",
                "-" if took is None else f"{took:.2f} s",
            )
            if took is not None:
                line.append(f"  {bar(took / scale, room, console)}", style)
            lines.append(line)
        return lines

    def _mark(self, status: str, style: str) -> Text:
        if status == "pending":
            return self._terminal.spinner() + " "
        marks = {"connected": "✓ ", "failed": "✗ ", "needs-auth": "! ", "disabled": "- "}
        return Text(marks[status], style)


@contextlib.contextmanager
def without_lock_warnings() -> Iterator[None]:
    """Silence the log's warnings on withheld tools, for a command that reports them itself."""
    logger = logging.getLogger("trio_mcp_host.lock")
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = False


async def show_status(
    terminal: Terminal, sources: Sources, names: Sequence[str], as_json: bool
) -> int:
    with without_lock_warnings():
        return await _show_status(terminal, sources, names, as_json)


async def _show_status(
    terminal: Terminal, sources: Sources, names: Sequence[str], as_json: bool
) -> int:
    async with sources.open(terminal) as host:
        timeline = Timeline(host, terminal, names)
        try:
            await timeline.connect_all()
        except BaseException:
            # After Ctrl-C, still print the report: the user may have given up on one server that
            # hangs, and wants to hear about the others.
            if trio.current_effective_deadline() == -math.inf and terminal.err.is_terminal:
                terminal.tell(Text(), *_report(timeline, sources, terminal.err))
            raise
        servers = timeline.servers
        if as_json:
            entries = [_entry(server, timeline, sources) for server in servers]
            await terminal.write_json({"mcpServers": entries})
        elif servers:
            await terminal.write_report(_report(timeline, sources, terminal.out))
    return int(any(server.status in BROKEN for server in servers))


def _entry(server: ServerStatus, timeline: Timeline, sources: Sources) -> dict[str, Any]:
    """One server's object in the output of `--json`."""
    entry = server.to_dict()
    if server.name in timeline.seconds:
        entry["startupMs"] = round(timeline.seconds[server.name] * 1000)
    if server.status in BROKEN and server.failure:
        entry |= {"kind": server.failure.kind, "fix": fix_for(server, server.failure, sources)}
    return entry


def _withheld(server: ServerStatus, sources: Sources) -> list[Text]:
    """The lines about the tools that a lock file withholds from `server`."""
    lines = [
        Text.assemble((one_line(server.name), "bold"), ": ", ("withheld by its lock", "yellow"))
    ]
    for change in server.withheld:
        name = f" {exact(one_line(change.tool))}" if change.tool else ""
        lines.append(Text.assemble((f"  {change.kind:<8}", "dim"), f"{change.part}{name}"))
    for label, words in [("review", ["--check"]), ("accept", [])]:
        command = sources.command("lock", *words, servers=[server.name])
        lines.append(Text.assemble((f"  {label:<8}", "dim"), (command, "cyan")))
    return lines


def _report(timeline: Timeline, sources: Sources, console: Console) -> list[Text]:
    lines, servers = timeline.table(console), timeline.servers
    for server in servers:
        if (server.failure or server.refused_hosts) and server.status != "disabled":
            lines += [Text(), *describe(server, sources, console)]
        if server.withheld:
            lines += [Text(), *_withheld(server, sources)]
    tally = collections.Counter(server.status for server in servers)
    statuses = ", ".join(f"{number} {status}" for status, number in sorted(tally.items()))
    tools = count(sum(len(server.tools) for server in servers), "tool")
    confined = sum("sandboxEnabled" in server.config for server in servers)
    sandboxed = f"; {confined} sandboxed" if confined else ""
    return [*lines, Text(), Text(f"{statuses}; {tools}{sandboxed}", "dim")]
