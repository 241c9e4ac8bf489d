"""This module runs the command `call`. It also shows the progress and result of any request."""

import contextlib
import difflib
from collections.abc import AsyncIterator, Mapping
from typing import Any

import trio
from rich.text import Text

from trio_mcp_host import CallError, Host, UnknownNameError

from .problems import BROKEN, describe
from .sources import Sources
from .status import Timeline
from .terminal import ReportedError, Terminal, bar
from .text import count, one_line

BAR_WIDTH = 20


async def call_tool(
    terminal: Terminal, sources: Sources, name: str, arguments: dict[str, Any], as_json: bool
) -> int:
    """Call a tool and print its result. Returns 1 if the tool reports an error."""
    async with sources.open(terminal) as host:
        if not name.startswith("mcp__"):
            name = await _full_name(terminal, sources, host, name)
        progress = Progress(terminal, name)
        try:
            async with explaining(terminal, sources, host, progress):
                result = await host.call_tool(name, arguments, on_progress=progress.update)
        except UnknownNameError:
            raise UnknownNameError(_explain_unknown(name, host, sources)) from None

        fields = result.model_dump(by_alias=True, exclude_none=True)
        await (terminal.write_json(fields) if as_json else _print_result(terminal, fields))
        if result.is_error:
            hint = f"To see its arguments: {sources.command('tools', name)}"
            terminal.error(f"the tool reported an error\n{hint}")
    return int(result.is_error)


async def _full_name(terminal: Terminal, sources: Sources, host: Host, name: str) -> str:
    """Find the `mcp__SERVER__TOOL` name for a bare tool name, by starting every server.

    Raises:
        UnknownNameError: No server has the tool, or several do, or a server that failed to connect
            might have it too.
    """
    await Timeline(host, terminal).connect_all()
    found = [tool.name for tool in host.tools.values() if tool.tool == name]
    silent = [server.name for server in host.servers.values() if server.status in BROKEN]
    if not found:
        raise UnknownNameError(_explain_unknown(name, host, sources))
    if len(found) == 1 and not silent:
        terminal.note(f"Calling {found[0]}. With that name, only its server is started.")
        return found[0]
    doubt = (
        "several servers have"
        if found[1:]
        else f"{', '.join(silent)} did not connect, and may also have"
    )
    raise UnknownNameError(
        f"{one_line(doubt)} a tool named {name!r}\nDid you mean {' or '.join(found)}?"
    )


@contextlib.asynccontextmanager
async def explaining(
    terminal: Terminal, sources: Sources, host: Host, progress: "Progress"
) -> AsyncIterator[None]:
    """Show progress while the block makes a request, and explain a broken server.

    If the request was never sent because its server is broken, this prints what `status` would and
    raises `ReportedError`. Other errors pass through.
    """
    # The error is raised after `animating` has ended, or its nursery would wrap it in a group.
    failure: CallError | UnknownNameError | None = None
    async with terminal.animating():
        terminal.show_busy(progress.view)
        try:
            yield
        except (CallError, UnknownNameError) as error:
            failure = error
    if isinstance(failure, CallError) and not failure.may_have_run:
        if (server := host.servers.get(failure.server)) and server.status in BROKEN:
            terminal.error(f"{progress.subject} did not run")
            terminal.tell(*describe(server, sources, terminal.err))
            raise ReportedError
    if failure:
        raise failure


class Progress:
    """Shows a request's progress: as a live bar on a terminal, and as plain lines elsewhere."""

    def __init__(self, terminal: Terminal, name: str) -> None:
        self._terminal = terminal
        self.subject = self._message = one_line(name)
        self._amount = Text()

    def view(self) -> Text:
        return Text.assemble(self._amount, self._message)

    async def update(self, done: float, total: float | None, message: str | None) -> None:
        await trio.lowlevel.checkpoint()
        console = self._terminal.err
        amount = f"{done}".removesuffix(".0") + (f"/{total}".removesuffix(".0") if total else "")
        if not console.is_interactive:
            self._terminal.note(one_line(f"{amount} {message or ''}"), "progress: ")
        drawn = bar(done / total, BAR_WIDTH, console) if total and 0 <= done <= total else ""
        self._amount = Text.assemble((drawn and f"{drawn:<{BAR_WIDTH}} ", "cyan"), f"{amount} ")
        self._message = one_line(message or "") or self._message


def block_text(terminal: Terminal, block: Mapping[str, Any]) -> str:
    """The text to print for a content block. Binary data gives "", and a note on stderr."""
    inner = block.get("resource", block)
    if "text" in inner or block["type"] == "resource_link":
        return str(inner.get("text", block.get("uri")))
    size = len(inner.get("data", inner.get("blob", "")).rstrip("=")) * 3 // 4
    kind = one_line(inner.get("mimeType", block["type"]))
    terminal.note(f"Not shown: {kind}, {count(size, 'byte')}. --json has the data.")
    return ""


async def _print_result(terminal: Terminal, result: Mapping[str, Any]) -> None:
    texts = [block_text(terminal, block) for block in result["content"]]
    for text in filter(None, texts):
        await terminal.write_line(text)
    if "structuredContent" in result and not any(texts):
        await terminal.write_json(result["structuredContent"])
    elif not result["content"]:
        terminal.note("The tool returned nothing.")


def _explain_unknown(name: str, host: Host, sources: Sources) -> str:
    """The message for a tool that does not exist, with a similar name if there is one."""
    problem = f"there is no tool named {name!r}"
    tool = name.rpartition("__")[2]
    if any(server.status == "connected" for server in host.servers.values()):
        known = {info.tool: info.name for info in host.tools.values()}
        close = [known[match] for match in difflib.get_close_matches(tool, known, 1)]
    else:  # The name matched no server, so none was started and no tool is known.
        guesses = [f"mcp__{server}__{tool}" for server in host.servers]
        close = difflib.get_close_matches(name, guesses, 1, cutoff=0.85)
        servers = one_line(", ".join(host.servers)) or "none"
        problem += "" if close else f"\nA name is mcp__SERVER__TOOL. The servers are: {servers}"
    if close:
        problem += f"\nDid you mean {one_line(close[0])}?"
    return f"{problem}\nTo list the tools: {sources.command('tools')}"
