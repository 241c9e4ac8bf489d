"""This module runs the command `lock`, which records servers' tools and shows their changes."""

import difflib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs
import trio
from rich.text import Text

from trio_mcp_host import Host, HostOptions, LockChange, ServerStatus, open_host

from .elicitation import refuse_question
from .problems import describe
from .sources import Sources
from .status import Timeline, without_lock_warnings
from .terminal import Terminal
from .text import count, exact

MAX_LINES_TO_ALIGN = 2000  # A diff takes quadratic time, so longer texts are shown whole.
_STYLES = {"+": "green", "-": "red"}


async def lock(terminal: Terminal, sources: Sources, names: Sequence[str], check: bool) -> int:
    """Compare the servers' tools with their lock files, and update those unless `check` is set.

    Returns 1 if a difference remains or a server could not be checked.
    """
    options = attrs.evolve(
        HostOptions(lazy=True, **sources.options(terminal)),
        # Some servers list more tools to a client that can answer questions or has roots. Declare
        # all of these, so that the lock has those tools and is the same with and without a
        # terminal.
        on_elicitation=refuse_question,
        on_sampling=refuse_question,
        roots=["."],
    )
    with without_lock_warnings():
        async with open_host(options) as host:
            sources.check_for_servers(host, terminal)
            changes, up, down = await _compare(host, terminal, names)
            files = {change.file for change in changes}
            absent = {file for file in files if not await trio.Path(file).is_file()}
            # Without names, only a file that does not exist yet is written.
            wanted = {c.server for c in changes if not check and (names or c.file in absent)}
            accepted = await host.update_lock(*sorted(wanted)) if wanted else []
            left_out = _left_out(host, names) if names and absent and accepted else []
    left = [change for change in changes if change.server not in wanted]

    def report() -> list[Text]:
        shown = [change for change in (*accepted, *left) if change.file not in absent]
        lines = [line for change in shown for line in _difference(change)]
        lines += [Text()] if lines else []
        differing = {change.server for change in changes}
        lines += [Text(f"{exact(name)}: as locked") for name in up if name not in differing]
        return lines + _accepted(accepted) + _unaccepted(left, absent, sources)

    if lines := await trio.to_thread.run_sync(report, abandon_on_cancel=True):
        await terminal.write_report(lines)
    for server in down:
        _report_down(server, terminal, sources)
    if left_out:
        terminal.warn(
            f"the lock does not have {exact(', '.join(left_out))}, whose tools are now withheld\n"
            f"To add them: {_command(sources, left_out)}"
        )
    return int(bool(left) or any(names or server.status != "disabled" for server in down))


async def _compare(
    host: Host, terminal: Terminal, names: Sequence[str]
) -> tuple[list[LockChange], list[str], list[ServerStatus]]:
    """The differences, the servers that were compared, and those that could not be."""
    known = [name for name in dict.fromkeys(names or host.servers) if name in host.servers]
    if known:
        await Timeline(host, terminal, known).connect_all()
    down = {name for name in known if host.servers[name].status != "connected"}
    asked = [name for name in names if name not in down]
    changes = await host.check_lock(*asked) if asked or not names else []
    down |= {change.server for change in changes if change.kind == "unchecked"}
    return (
        [change for change in changes if change.kind != "unchecked"],
        [name for name in known if name not in down],
        [host.servers[name] for name in known if name in down],
    )


def _left_out(host: Host, names: Sequence[str]) -> list[str]:
    """The servers that were not named, but that the new lock file will cover."""
    scopes = {server.scope for server in host.servers.values() if server.name in names}
    return [s.name for s in host.servers.values() if s.scope in scopes and s.name not in names]


def _report_down(server: ServerStatus, terminal: Terminal, sources: Sources) -> None:
    if server.status != "disabled":
        terminal.tell(*describe(server, sources, terminal.err))
    terminal.warn(
        f"{exact(server.name)} was not listed ({server.status}), so its lock is as it was. "
        "If the lock does not have it, its tools are withheld."
    )


def _command(sources: Sources, names: Sequence[str]) -> str:
    return exact(sources.command("lock", servers=names))


def _accepted(changes: Sequence[LockChange]) -> list[Text]:
    """One line for each server whose changes were written to a lock file."""
    lines = []
    for (server, file), its in _by_server(changes).items():
        if (its[0].part, its[0].kind) == ("server", "removed"):
            what = "removed from"
        elif its[0].part == "server":
            what = f"{count(sum(change.part == 'tool' for change in its), 'tool')} locked in"
        else:
            what = f"{count(len(its), 'change')} accepted in"
        lines.append(Text(exact(f"{server}: {what} {file}"), "green"))
    return lines


def _unaccepted(changes: Sequence[LockChange], absent: set[Path], sources: Sources) -> list[Text]:
    """The lines about the changes that were not accepted, with the command that accepts them."""
    lines = [
        Text(exact(f"There is no {file}. To write it: {sources.command('lock')}"), "yellow")
        for file in sorted(absent.intersection(change.file for change in changes))
    ]
    if differing := [change for change in changes if change.file not in absent]:
        names = list(dict.fromkeys(change.server for change in differing))
        lines.append(Text(f"{count(len(differing), 'difference')} from the lock.", "yellow"))
        lines.append(Text(f"To accept: {_command(sources, names)}"))
    return lines


def _by_server(changes: Sequence[LockChange]) -> dict[tuple[str, str], list[LockChange]]:
    groups: dict[tuple[str, str], list[LockChange]] = {}
    for change in changes:
        groups.setdefault((change.server, str(change.file)), []).append(change)
    return groups


def _literal(value: object) -> str:
    """`value` as one line of JSON, so that a server's text cannot imitate a line of our own."""
    return exact(json.dumps(value, ensure_ascii=False))


def _difference(change: LockChange) -> Iterator[Text]:
    """A heading for one change, and a diff of the locked and the listed definition."""
    if change.part == "server":
        what = "not in the lock" if change.kind == "new" else "in the lock, and not in the config"
    elif change.part == "tool":
        what = f"{change.kind} tool {_literal(change.tool)}"
    else:
        what = f"{change.kind} instructions"
    yield Text(f"{_literal(change.server)[1:-1]}: {what}", "bold")
    old, new = (
        [] if side is None else list(_flattened(side, ""))
        for side in (change.locked, change.listed)
    )
    if change.kind == "removed":
        return
    if len(old) + len(new) > MAX_LINES_TO_ALIGN:
        lines = [f"-{line}" for line in old] + [f"+{line}" for line in new]
    else:
        lines = list(difflib.unified_diff(old, new, n=0, lineterm=""))[2:]
    for line in lines:
        if line[0] in _STYLES:
            yield Text(f"  {line[0]} {line[1:]}", _STYLES[line[0]])


def _flattened(value: object, path: str) -> Iterator[str]:
    """Spell out JSON for a diff: a `path: value` line for each value and each line of text."""
    label = f"{path}: " if path else ""
    if isinstance(value, dict) and value:
        for key in sorted(value):
            step = key if key.isascii() and key.isidentifier() else _literal(key)
            yield from _flattened(value[key], f"{path}.{step}" if path else step)
    elif isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        for index, item in enumerate(value):
            yield from _flattened(item, f"{path}[{index}]")
    elif isinstance(value, str):
        yield from (label + _literal(line) for line in value.split("\n"))
    else:
        yield label + _literal(value)
