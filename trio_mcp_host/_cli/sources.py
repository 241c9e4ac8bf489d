"""This module turns the options that all commands share into a host's options."""

import contextlib
import os
import shlex
from collections.abc import AsyncIterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import attrs

from trio_mcp_host import ConfigError, Host, HostOptions, open_host

from .consent import Consent
from .elicitation import answer_server
from .terminal import Terminal
from .text import one_line

_SCOPES = ("local", "project", "user")
_EXAMPLE = """\
  {"mcpServers": {
    "docs": {"url": "https://example.com/mcp"},
    "mine": {"command": "python", "args": ["server.py"]}
  }}"""


@attrs.frozen(kw_only=True)
class Sources:
    """Where a command finds its servers: `--config` and `--scope`, with `--sandbox` and `-v`."""

    config: str | None = None
    scopes: tuple[str, ...] = ()
    sandbox: bool = False
    verbose: bool = False

    @property
    def _scopes(self) -> list[str]:
        asked = self.scopes or (() if self.config else ("project",))
        return [scope for scope in _SCOPES if scope in asked or "all" in asked]

    @property
    def has_project(self) -> bool:
        return "project" in self._scopes

    def options(self, terminal: Terminal) -> dict[str, Any]:
        """The keyword arguments for `HostOptions` or `AgentOptions`."""

        def show_stderr(line: str) -> None:
            terminal.note(line, "stderr: ", "dim")

        return {
            "mcp_servers": Path(self.config) if self.config else {},
            # Without --scope, all of Claude Code's settings restrict the servers.
            "setting_sources": self._scopes if self.scopes else None,
            "strict_mcp_config": not self._scopes,
            "approve_project": Consent(terminal),
            "sandbox_servers": self.sandbox,
            "stderr": show_stderr if self.verbose else None,
            # Every command sets this, since some servers list more tools to a client that can
            # answer their questions.
            "on_elicitation": partial(answer_server, terminal) if terminal.can_ask else None,
        }

    @contextlib.asynccontextmanager
    async def open(self, terminal: Terminal) -> AsyncIterator[Host]:
        """Open a lazy host, which starts each server only when the command needs it."""
        async with open_host(HostOptions(lazy=True, **self.options(terminal))) as host:
            self.check_for_servers(host, terminal)
            yield host

    def check_for_servers(self, host: Host, terminal: Terminal) -> None:
        """Warn if the host has no servers. Raises `ConfigError` if there is no config file."""
        if not host.servers:
            if not self._files():
                raise ConfigError(self.explain_no_servers())
            terminal.warn(self.explain_no_servers())

    def candidates(self) -> list[str]:
        """The config files that this command reads, whether or not they exist."""
        personal = os.path.expanduser("~/.claude.json")
        files = [".mcp.json" if scope == "project" else personal for scope in self._scopes]
        return list(dict.fromkeys(filter(None, [self.config, *files])))

    def settings_files(self) -> list[Path]:
        """Claude Code's settings that restrict the servers, whether or not they exist."""
        scopes, files = set(self._scopes if self.scopes else _SCOPES), []
        if scopes & {"project", "local"}:
            files += [Path.cwd() / ".claude" / n for n in ("settings.json", "settings.local.json")]
        if "user" in scopes:
            files.append(Path(os.path.expanduser("~/.claude/settings.json")))
        return files

    def _files(self) -> list[str]:
        return list(filter(os.path.exists, self.candidates()))

    def explain_no_servers(self) -> str:
        if files := self._files():
            problem = f"there are no servers in {' or '.join(files)}"
        else:
            problem = f"there is no {' or '.join(self.candidates())}"
            problem += "" if self.scopes else f" in {os.getcwd()}"
        lines = [problem, "A .mcp.json lists servers like this:", _EXAMPLE]
        if not self.config:
            lines.append("Use --config FILE to read another file.")
        if self._scopes != list(_SCOPES):
            lines.append("Use --scope all to add the servers in ~/.claude.json.")
        return "\n".join(lines)

    def command(self, *words: str, servers: Sequence[str] = ()) -> str:
        """A command line for the user to paste, with the flags that select the same servers."""
        flags = ["--config", self.config] if self.config else []
        flags += [word for scope in self.scopes for word in ("--scope", scope)]
        flags += ["--sandbox"] if self.sandbox else []
        flags += ["--"] if any(name.startswith("-") for name in servers) else []
        return one_line(shlex.join(["trio-mcp-host", *words, *flags, *servers]), 1000)
