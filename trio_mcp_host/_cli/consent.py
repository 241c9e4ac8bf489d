"""This module asks the user before a server of a project's `.mcp.json` is started or contacted.

Entries are first shown with likely secrets masked. A mask could hide a command as easily as a
password, so the user can approve a masked entry only after choosing to see it whole. Secrets are
thus printed only when a person at a terminal asks for them.
"""

import json
import os
import shlex
from collections.abc import Sequence

import trio
from rich.text import Text

from trio_mcp_host import ConfigError, ProjectServer

from .questions import announce, choose
from .terminal import Terminal
from .text import count, exact, one_line
from .trust_store import TrustAnswer, TrustStore, project_at


class Consent:
    """The command line's `approve_project` callback. It uses stored answers, or asks the user.

    Attributes:
        has_asked: Whether the user has been asked a question.
        is_serving: Set by `serve` once it is running. From then on, an entry with no answer is left
            out, and does not end the command.
    """

    def __init__(self, terminal: Terminal, *, may_ask_again: bool = False) -> None:
        """`may_ask_again` says that stdin is free for questions when the config is reloaded."""
        self._terminal = terminal
        self._may_ask_again = may_ask_again
        self._store = TrustStore()
        # The entries already reported as left out, by name and digest.
        self._left_out: set[tuple[str, str]] = set()
        self.has_asked = False
        self.is_serving = False

    async def __call__(self, servers: Sequence[ProjectServer]) -> list[str]:
        """Return the names of the approved servers, asking about any that are new or changed."""
        project = await project_at()
        stored = await trio.to_thread.run_sync(self._store.find, project, [s.name for s in servers])
        verdicts = {
            server.name: answer.approved
            for server in servers
            if (answer := stored.get(server.name)) and answer.digest == server.digest
        }
        new = [server for server in servers if server.can_start and server.name not in verdicts]
        if new := [server for server in new if (server.name, server.digest) not in self._left_out]:
            answers = await self._ask(project, new, changed=set(stored))
            await self._remember(answers)
            verdicts |= {answer.server: answer.approved for answer in answers}

        left_out = [each for each in servers if each.can_start and not verdicts.get(each.name)]
        for server in left_out:
            if (server.name, server.digest) not in self._left_out:
                cause = "you declined it" if server.name in verdicts else "it is not approved"
                self._terminal.warn(
                    f"{exact(server.name)} is left out, since {cause}\n"
                    f"To approve it: {_trust_command(server.name)}"
                )
        self._left_out = {(server.name, server.digest) for server in left_out}
        return [name for name, approved in verdicts.items() if approved]

    async def _ask(
        self, project: str, new: list[ProjectServer], changed: set[str]
    ) -> list[TrustAnswer]:
        """Show the `new` entries and ask about them. `changed` names those with an older answer.

        Raises:
            ConfigError: There is no answer, and `is_serving` is not set.
        """
        terminal = self._terminal
        file = one_line(os.path.join(project, ".mcp.json"), 1000)
        lines = [line for server in new for line in describe(server, server.name in changed)]
        verdicts = None
        if terminal.can_ask and (
            not self.is_serving or (self._may_ask_again and terminal.is_in_foreground)
        ):
            async with terminal.interview():
                announce(terminal, (file, "bold"), " wants to run or contact, with your rights:")
                terminal.tell(*lines)
                verdicts = await self._interview(new)
            self.has_asked = True
        else:
            terminal.tell(Text(f"{file} wants to run or contact:"), *lines)
        if verdicts is not None:
            pairs = zip(new, verdicts, strict=True)
            return [TrustAnswer(project, server.name, server.digest, yes) for server, yes in pairs]
        if self.is_serving:
            return []
        cause = "you gave no answer" if terminal.can_ask else "there is no terminal to ask on"
        raise ConfigError(
            f"nothing was started: {count(len(new), 'server')} in .mcp.json must be approved, "
            f"and {cause}\n"
            f"To approve, run this in {one_line(project, 1000)}:\n"
            f"{_trust_command(*(server.name for server in new))}"
        )

    async def _interview(self, new: list[ProjectServer]) -> list[bool] | None:
        """Whether the user approves each server, in order, or None after Ctrl-D."""
        shown = new
        if masked := [server for server in new if _has_masks(server)]:
            question = f"Show the masked text of {_names(masked)}? (no declines the entry)"
            if not (answer := await choose(self._terminal, question, ["yes", "no"], "no")):
                return None
            if answer == "yes":
                self._terminal.tell(*(line for s in masked for line in describe(s, unmasked=True)))
            else:
                shown = [server for server in new if not _has_masks(server)]
        approved = await self._choose_among(shown) if shown else []
        return None if approved is None else [server.name in approved for server in new]

    async def _choose_among(self, servers: list[ProjectServer]) -> list[str] | None:
        """The names of the approved servers, or None after Ctrl-D."""
        # The question repeats the names, as a long entry may have pushed others off the screen.
        choices = ["yes", "no", "choose"] if servers[1:] else ["yes", "no"]
        if not (
            answer := await choose(self._terminal, f"Approve {_names(servers)}?", choices, "no")
        ):
            return None
        if answer != "choose":
            return [server.name for server in servers if answer == "yes"]
        approved: list[str] = []
        for server in servers:
            if (chosen := await self._choose_among([server])) is None:
                return None
            approved += chosen
        return approved

    async def _remember(self, answers: list[TrustAnswer]) -> None:
        try:
            if answers:
                await trio.to_thread.run_sync(self._store.save, answers)
        except ConfigError as error:
            self._terminal.warn(f"your answer holds only for now: {error}")


def describe(
    server: ProjectServer, has_changed: bool = False, *, unmasked: bool = False
) -> list[Text]:
    """The lines that show a whole entry, with nothing cut.

    Each value is one line of JSON, so the entry's text cannot imitate a line of our own.
    """

    def literal(value: object) -> str:
        return exact(json.dumps(value, ensure_ascii=False))

    note = " (changed since you were asked)" if has_changed else ""
    lines = [Text.assemble("  ", (literal(server.name)[1:-1], "bold"), (note, "yellow"))]
    for key, value in (server.unmasked_entry if unmasked else server.entry).items():
        lines.append(Text(f"    {literal(key)[1:-1]}: {literal(value)}"))
    for label, names in [
        ("is given the values of your variables", server.variables),
        ("its envFile sets", server.env_file_names),
    ]:
        if names:
            lines.append(Text(f"    ({label} {literal(', '.join(names))[1:-1]})", "yellow"))
    if _has_masks(server) and not unmasked:
        lines.append(
            Text("    (*** may be a secret or a command: read it before you approve)", "yellow")
        )
    return lines


def _names(servers: list[ProjectServer]) -> str:
    return ", ".join(exact(server.name) for server in servers)


def _has_masks(server: ProjectServer) -> bool:
    return server.entry != server.unmasked_entry


def _trust_command(*names: str) -> str:
    options_end = ["--"] if any(name.startswith("-") for name in names) else []
    return shlex.join(["trio-mcp-host", "trust", *options_end, *names])
