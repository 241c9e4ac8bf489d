"""Connecting every server at once, and drawing how long each took."""

import trio
from rich.console import Console
from rich.text import Text

from trio_mcp_host import Host

from .problems import STYLES
from .terminal import Terminal, can_draw, clip
from .text import one_line

LONGEST_BAR = 60


def bar(fraction: float, width: int, console: Console) -> str:
    halves = max(round(fraction * width * 2), 1)
    if can_draw(console):
        return "━" * (halves // 2) + "╸" * (halves % 2)
    return "#" * ((halves + 1) // 2)


class Timeline:
    def __init__(self, host: Host, terminal: Terminal) -> None:
        self.seconds: dict[str, float] = {}  # Until each server that was started had settled.
        self._host = host
        self._terminal = terminal
        self._began = trio.current_time()

    async def connect_all(self) -> None:
        async def connect(name: str) -> None:
            await self._host.wait_ready(name)
            self.seconds[name] = trio.current_time() - self._began

        pending = [s.name for s in self._host.servers.values() if s.status == "pending"]
        async with self._terminal.animating():
            self._terminal.show(lambda: Text("\n").join(self.table(self._terminal.err)))
            async with trio.open_nursery() as nursery:
                for name in pending:
                    nursery.start_soon(connect, name)
            for name in pending:  # One may have dropped while a slower one was connecting.
                if self._host.servers[name].status == "pending":
                    await connect(name)

    def table(self, console: Console) -> list[Text]:
        servers = list(self._host.servers.values())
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
        scale = max([1.0, *seconds.values()])  # So that a quick server looks quick.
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
