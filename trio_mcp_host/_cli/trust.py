"""This module runs the command `trust`, which stores, lists and revokes approvals of servers."""

import os
from collections.abc import Collection, Sequence

import attrs
import trio
from rich.text import Text

from trio_mcp_host import ConfigError, HostOptions, ProjectServer, UnknownNameError, open_host

from .consent import describe
from .sources import Sources
from .terminal import Terminal
from .text import count, one_line
from .trust_store import TrustAnswer, TrustStore, project_at


async def approve(terminal: Terminal, sources: Sources, names: Sequence[str]) -> int:
    """Approve the named entries of `.mcp.json`, or all of them, without starting any."""
    found: list[ProjectServer] = []

    async def approve_none(servers: Sequence[ProjectServer]) -> list[str]:
        await trio.lowlevel.checkpoint()
        found.extend(servers)
        return []

    if sources.config or sources.scopes not in ((), ("project",)):
        raise ConfigError(
            "only a project's .mcp.json needs approval; leave out --config and --scope"
        )
    async with open_host(HostOptions(lazy=True, approve_project=approve_none)):
        pass  # The host was opened only to read the file.
    if not found:
        raise ConfigError(f"there is no .mcp.json with servers in {os.getcwd()}")
    _check_names(names, [server.name for server in found], "there is no server named")
    chosen = [server for server in found if not names or server.name in names]
    project = await project_at()
    answers = [TrustAnswer(project, server.name, server.digest, True) for server in chosen]
    await trio.to_thread.run_sync(TrustStore().save, answers)
    terminal.tell(*(line for server in chosen for line in describe(server)))
    terminal.note(f"Approved {count(len(chosen), 'server')} in {one_line(project, 1000)}.")
    return 0


async def list_answers(terminal: Terminal, sources: Sources, as_json: bool) -> int:
    """Print every stored approval and refusal, for all projects."""
    answers = await trio.to_thread.run_sync(TrustStore().everything)
    if as_json:
        await terminal.write_json({"answers": list(map(attrs.asdict, answers))})
    elif answers:
        width = max(len("Server"), *(len(one_line(answer.server)) for answer in answers))
        lines = [Text(f"Answer    {'Server':<{width}}  Project", "bold")]
        for answer in answers:
            word = "approved" if answer.approved else "declined"
            where = one_line(answer.project, 1000)
            lines.append(Text(f"{word}  {one_line(answer.server):<{width}}  {where}"))
        await terminal.write_report(lines)
    else:
        terminal.note("No answer is stored.")
    return 0


async def revoke(
    terminal: Terminal, sources: Sources, names: Sequence[str], folder: str | None
) -> int:
    """Forget a project's stored answers for the named servers, or for all of them."""
    store, project = TrustStore(), await project_at(folder or ".")
    stored = [a for a in await trio.to_thread.run_sync(store.everything) if a.project == project]
    _check_names(names, [answer.server for answer in stored], "no answer is stored for")
    chosen = [answer for answer in stored if not names or answer.server in names]
    await trio.to_thread.run_sync(store.forget, chosen)
    terminal.note(f"Revoked {count(len(chosen), 'answer')} for {one_line(project, 1000)}.")
    return 0


def _check_names(names: Sequence[str], known: Collection[str], problem: str) -> None:
    """Raise `UnknownNameError`, starting with `problem`, for a name that is not in `known`."""
    for name in names:
        if name not in known:
            others = one_line(", ".join(known), 1000) or "none"
            raise UnknownNameError(f"{problem} {name!r} in this project\nIt has: {others}")
