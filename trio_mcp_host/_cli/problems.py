"""A server's error, as a cause, the server's own last words, and a fix."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

import attrs
import click
from rich.console import Console
from rich.text import Text

from trio_mcp_host import ServerStatus

from .sources import Sources
from .terminal import hanging
from .text import inert, one_line

BROKEN = ("failed", "needs-auth")
STYLES = {"connected": "green", "failed": "red", "needs-auth": "yellow", "pending": "cyan"}
LAST_WORDS = 12  # Lines.

_EVIDENCE = re.compile(r"\. Its (stderr|output) ends:\n")
_NOISE = re.compile(r"\s*$|\s+at \S")  # Node and Java put many stack frames after the message.
_BAD_ENTRY = re.compile(r"(.*?), server (?:'.*?'|\".*?\"): (.*?)(?:\. ([A-Z].*))?")
_OWN_FIX = re.compile(r"(.*); ((?:install it|check th|sign in with|if you trust|if a private).*)")

# For the errors that come without a fix. The first that matches the cause is used.
_FIXES = {
    r"^its cwd ": 'Create that folder, or correct "cwd" in its entry.',
    r"could not be started: ": "Check that the file is a program, and that you may run it.",
    r"^it timed out": "If it is only slow, raise MCP_TIMEOUT (in ms). If not, {check}",
    r"^it answered HTTP 40[45]": "Check the path in its url. Many end in /mcp or /sse.",
    r"^it answered HTTP 403": "Check its credentials, and what they are allowed to do.",
    r"^it answered HTTP (5|429)": "The trouble is at the server's end. Try again later.",
    r"cannot be reached: connection refused": "Start the server, or correct the port in its url.",
    r"cannot be reached: ": "Check the host name in its url, your network and any proxy.",
    r"": "{Check}",
}


@attrs.frozen
class Problem:
    server: str
    status: str
    cause: str
    fix: str
    file: str = ""
    stream: str = ""
    last_words: tuple[str, ...] = ()

    def lines(self, console: Console) -> list[Text]:
        def field(label: str, body: str, style: str = "") -> Text:
            return hanging(Text(f"  {label:<8}", "dim"), Text(inert(body), style), console)

        status = (self.status, STYLES[self.status])
        lines = [Text.assemble((one_line(self.server), "bold"), ": ", status)]
        if self.file:
            lines.append(field("in", self.file))
        lines.append(field("cause", self.cause))
        if self.last_words:
            lines.append(field(self.stream, "\n".join(self.last_words), "dim"))
        advice, _, to_paste = self.fix.partition("\n")
        lines.append(field("fix", advice))
        if to_paste:  # Not wrapped, or it would be pasted as several lines.
            lines.append(Text(f"{'':10}{one_line(to_paste, 1000)}", "cyan"))
        return lines


def diagnose(server: ServerStatus, sources: Sources) -> Problem:
    name, status, error = server.name, server.status, server.error or ""
    entry = _BAD_ENTRY.fullmatch(error)
    if entry and not error.startswith("it "):
        fix = entry[3] or "Correct that entry."
        return Problem(name, status, entry[2].removesuffix("."), fix, file=entry[1])
    cause, *evidence = _EVIDENCE.split(error, maxsplit=1)
    stream, output = evidence or ("", "")
    if own := _OWN_FIX.fullmatch(cause):
        cause, fix = own[1], f"{own[2][0].upper()}{own[2][1:]}."
        if fix.startswith("Sign in"):
            fix = f"Sign in with: {sources.command('login', name)}"
    else:
        check = _how_to_check(server.config)
        fix = next(fix for pattern, fix in _FIXES.items() if re.search(pattern, cause))
        fix = fix.format(check=check, Check=check[0].upper() + check[1:])
    last_words = [line for line in click.unstyle(output).splitlines() if not _NOISE.match(line)]
    if len(last_words) > LAST_WORDS:
        last_words = ["... (--verbose shows all of stderr)", *last_words[-LAST_WORDS:]]
    return Problem(name, status, cause, fix, stream=stream, last_words=tuple(last_words))


def _how_to_check(config: Mapping[str, Any]) -> str:
    if "command" in config:
        command = shlex.join([config["command"], *config["args"]])
        return f"run it by hand, and see that it stays up and speaks MCP on stdout:\n{command}"
    return f"check that this is an MCP endpoint of type {config['type']}:\n{config.get('url')}"
