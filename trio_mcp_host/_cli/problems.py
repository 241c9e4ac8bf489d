"""This module describes a server's failure: its cause, the end of its output, and a fix."""

import re
import shlex

import click
from rich.console import Console
from rich.text import Text

from trio_mcp_host import Failure, ServerStatus

from .sources import Sources
from .terminal import hanging
from .text import inert, one_line

BROKEN = ("failed", "needs-auth")
STYLES = {"connected": "green", "failed": "red", "needs-auth": "yellow", "pending": "cyan"}
MAX_OUTPUT_LINES = 12

# Advice for the kinds of failure where the library sets no `Failure.fix`.
_FIXES = {
    "bad-config": "Correct that entry.",
    "cwd-not-found": 'Create that folder, or correct "cwd" in its entry.',
    "spawn-failed": "Check that the file is a program, and that you may run it.",
    "connection-refused": "Start the server, or correct the port in its url.",
    "unreachable": "Check the host name in its url, your network and any proxy.",
    "proxy": "Check the proxy, or list the server's host in NO_PROXY.",
    "auth": "Check its credentials, and the service that issues them.",
}

# Python draws an exception group's members inside a margin of `|`, between rules of `+---`.
_GROUP_MARGIN = re.compile(r"^ +\| ?")
_PYTHON_FRAME = re.compile(r' *File ".*", line \d+')
# Blank lines, JavaScript's and Java's stack frames, and the headings of Python's tracebacks.
_NOISE = re.compile(
    r"\s*$|\s+at \S|\s+\.\.\. \d+ more$| *\+-[-+ \d]*$|[ +]*(Exception Group )?Traceback \(most"
    r"|During handling of the above exception|The above exception was the direct cause"
)


def cause_of(server: ServerStatus) -> str:
    return server.failure.cause if server.failure else server.status


def describe(server: ServerStatus, sources: Sources, console: Console) -> list[Text]:
    """The lines that `status` prints for a server that has failed or was refused a host."""

    def field(label: str, body: str, style: str = "") -> Text:
        return hanging(Text(f"  {label:<8}", "dim"), Text(inert(body), style), console)

    status = (server.status, STYLES.get(server.status, ""))
    lines = [Text.assemble((one_line(server.name), "bold"), ": ", status)]
    lines += [field("refused", f"{host}: {why}") for host, why in server.refused_hosts.items()]
    if not (failure := server.failure):
        return lines
    lines.append(field("cause", failure.cause))
    if output := _without_frames(failure.stderr or failure.stdout):
        lines.append(field("stderr" if failure.stderr else "output", "\n".join(output), "dim"))
    advice, _, to_paste = fix_for(server, failure, sources).partition("\n")
    lines.append(field("fix", advice))
    if to_paste:  # This line is not wrapped, or it would be pasted as several lines.
        lines.append(Text(f"{'':10}{one_line(to_paste, 1000)}", "cyan"))
    return lines


def fix_for(server: ServerStatus, failure: Failure, sources: Sources) -> str:
    """Advice on a failure. A second line, if there is one, is a command or URL to copy."""
    if failure.kind == "auth" and server.can_sign_in:
        return f"Sign in with: {sources.command('login', server.name)}"
    if failure.fix:
        return f"{_capitalised(failure.fix)}."
    if failure.kind in _FIXES:
        return _FIXES[failure.kind]
    status = failure.http_status or 0
    if status in (404, 405):
        return "Check the path in its url. Many end in /mcp or /sse."
    if status == 403:
        return "Check its credentials, and what they are allowed to do."
    if status == 429 or status >= 500:
        when = f"in {failure.retry_after:.0f} s" if failure.retry_after else "later"
        return f"The trouble is at the server's end. Try again {when}."

    config = server.config
    if "command" in config:
        command = shlex.join([config["command"], *config["args"]])
        check = f"run it by hand, and see that it stays up and speaks MCP on stdout:\n{command}"
        if "sandboxEnabled" in config:
            check = f"see that its sandbox allows the folders and hosts that it needs. Or {check}"
    else:
        check = f"check that this is an MCP endpoint of type {config['type']}:\n{config.get('url')}"
    if failure.kind == "timeout":
        return f"If it is only slow, raise MCP_TIMEOUT (in ms). If not, {check}"
    return _capitalised(check)


def _capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def _without_frames(output: str) -> list[str]:
    """The last lines of a program's output, without stack frames.

    If the output has a Python traceback, its last exception is moved to the top.
    """
    lines: list[str] = []
    # Where the last exception's message is in `lines`.
    exception = slice(0, 0)
    # The indent of the current frame's `File` line, while we are inside a traceback.
    frame_indent = None
    for drawn in click.unstyle(output).splitlines():
        line = _GROUP_MARGIN.sub("", drawn)
        indent = len(line) - len(line.lstrip())
        if _PYTHON_FRAME.match(line):
            if lines and lines[0].startswith("...") and all(x[0] == " " for x in lines[1:]):
                lines.clear()  # The output was cut inside a frame.
            frame_indent = indent
        elif not _NOISE.match(line) and (frame_indent is None or indent < frame_indent):
            if frame_indent is not None:
                exception, frame_indent = slice(len(lines), None), None
            lines.append(line)
    first = lines[exception][:MAX_OUTPUT_LINES]
    before = lines[: exception.start] if first else lines
    shown = first + before[max(len(first) + len(before) - MAX_OUTPUT_LINES, 0) :]
    if len(shown) < len(lines):
        shown.insert(len(first), "... (--verbose shows all of stderr)")
    return shown
