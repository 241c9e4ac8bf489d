"""This module applies what config files forbid: starting a server, or calling a tool.

A restriction is followed or refused, never ignored. If a restriction cannot be read, every server
that it might apply to fails.

Restrictions come from three places: the entry itself (`entry_rules`), the keys around the entries
in the same file (`Restrictions`), and Claude Code's settings, which apply to every server
(`ClaudeSettings`). The modules in `dialects/` know each host's keys.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs

from .._errors import ConfigError
from .._policy.patterns import RuleList
from .._policy.policy import Clause, Policy, Verdict
from .._tools.names import legal
from .dialects import claude_code, codex, gemini, opencode, zed
from .read.fields import BadEntry, Fields, logger
from .read.files import FileObject
from .read.restrictions import refuse_unknown_restrictions, tool_names
from .read.sandbox import SANDBOX_KEYS
from .servers import ServerConfig

_FILE_KEYS = frozenset(
    {*claude_code.FILE_KEYS, *gemini.FILE_KEYS, *opencode.FILE_KEYS, *zed.FILE_KEYS}
)


def entry_rules(server: str, entry: Mapping[str, Any], fields: Fields) -> Policy:
    """The policy that an entry sets for its own tools, with keys such as `excludeTools`.

    A rule may give the server's own name for a tool, or the tool's `mcp__server__tool` name.
    """
    refuse_unknown_restrictions({k: v for k, v in entry.items() if k not in SANDBOX_KEYS})

    def names(key: str) -> list[str]:
        issued = f"mcp__{legal(server)}__"
        return [name.removeprefix(issued) for name in tool_names(entry, key, fields)]

    offered = []
    if "includeTools" in entry:
        offered = [("*", Verdict.HIDE), *((name, Verdict.ALLOW) for name in names("includeTools"))]
    offered += [(name, Verdict.HIDE) for name in names("excludeTools")]
    lists = RuleList(tuple(offered)), codex.entry_rules(entry, fields)
    return _policy_of(lists, server, (), fields)


def _policy_of(
    lists: Sequence[RuleList], server: str, servers: Collection[str], fields: Fields
) -> Policy:
    """Combine the lists that have rules into one policy for `server`.

    `servers` are the other servers' names. They help to tell a misspelt rule for this server from a
    correct rule for another.
    """
    every = frozenset({server, *servers})
    return Policy(tuple(e.with_readings(server, every, fields.where) for e in lists if e.rules))


@attrs.frozen
class Restrictions:
    """The restricting keys of one file, other than those inside its entries.

    Attributes:
        origin: The file's name, for messages.
        document: The keys around the file's entries, or the whole of a settings file.
    """

    origin: str
    document: FileObject = attrs.field(repr=False)

    def apply(
        self,
        server: ServerConfig,
        servers: Collection[str],
        variables: Mapping[str, str],
        *,
        in_mcp_json: bool,
    ) -> ServerConfig:
        """Return `server` with this file's rules added, and disabled if the file forbids it.

        Args:
            server: The server to restrict. Its `error` is set if the rules cannot be read.
            servers: The name of every server that a rule could refer to.
            variables: The values for `${VAR}` in the rules.
            in_mcp_json: Whether the entry is in the project's `.mcp.json`. `disabledMcpjsonServers`
                applies only to those entries.
        """
        fields = Fields(self.origin, variables)
        try:
            document = fields.table("the file", self.document.only(_FILE_KEYS))
            if not in_mcp_json:
                document.pop("disabledMcpjsonServers", None)
            disabled = server.disabled or (
                # `|` and not `or`, so that a broken Gemini list is reported even when Claude Code's
                # keys have already turned the server off.
                claude_code.turns_off(server, servers, document, fields)
                | gemini.turns_off(server, servers, document, fields)
            )
            readers = (
                claude_code.rules,
                gemini.rules,
                opencode.rules,
                opencode.agent_rules,
                zed.rules,
                zed.profile_rules,
            )
            lists = [read(server.name, document, fields) for read in readers]
            policy = _policy_of(lists, server.name, servers, fields)
            return attrs.evolve(server, disabled=disabled, policy=server.policy & policy)
        except BadEntry as error:
            return attrs.evolve(server, error=server.error or f"{self.origin}: {error}")


@attrs.frozen
class ClaudeSettings:
    """What Claude Code's settings files forbid. They hold no servers, but restrict all servers.

    Attributes:
        files: The restrictions of each file that was read.
        variables: The values for `${VAR}` in their rules.
        hooks: The `PreToolUse` hooks for particular servers. We cannot run them, so each denies the
            tools that it was written for, or warns.
        hooks_for_agents: The hooks for every server's tools. These deny the tools to an agent, and
            restrict no other caller.
        denied_local_tools: The rules against the host's own tools, skills and subagents.
        web: The rules against `WebSearch` and `WebFetch`.
        error: Why a file cannot be read. If this is set, every server fails.
    """

    files: tuple[Restrictions, ...] = ()
    variables: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    hooks: tuple[claude_code.HookNotRun, ...] = ()
    hooks_for_agents: tuple[claude_code.HookNotRun, ...] = ()
    denied_local_tools: frozenset[str] = frozenset()
    web: tuple[Clause, ...] = ()
    error: str | None = None

    def with_file(self, origin: str, document: FileObject) -> "ClaudeSettings":
        """Return these settings with one more file's. Raises `ConfigError` if it is malformed."""
        if not document:
            return self
        fields = Fields(origin, self.variables)
        try:
            hooks = list(claude_code.hooks_not_run(document, fields))
            denied = claude_code.denied_local_tools(document, fields)
            web = tuple(claude_code.web_restrictions(document, fields))
        except BadEntry as error:
            raise ConfigError(f"{origin}: {error}") from None
        everything = [hook for hook in hooks if hook.picks_every_server]
        if for_agents := [hook for hook in everything if hook.denies]:
            logger.warning(
                "Servers' tools are denied to the agent, in query() and `run`. Other calls are not "
                "checked here, though Claude Code checks its own calls through a gateway. %s",
                for_agents[0].reason,
            )
        elif everything:
            logger.warning("Calls are not checked. %s", everything[0].reason)
        return attrs.evolve(
            self,
            files=(*self.files, Restrictions(origin, document)),
            hooks=(*self.hooks, *(hook for hook in hooks if hook not in everything)),
            hooks_for_agents=(*self.hooks_for_agents, *for_agents),
            denied_local_tools=self.denied_local_tools | denied,
            web=(*self.web, *web),
        )

    def apply(
        self, server: ServerConfig, servers: Collection[str], *, in_mcp_json: bool = False
    ) -> ServerConfig:
        """Return `server` under every file's rules. See `Restrictions.apply` for the arguments."""
        if self.error:
            problem = (
                f"the restrictions on it cannot be read. {self.error} Correct the file, or leave "
                "its scope out of setting_sources."
            )
            return attrs.evolve(server, error=server.error or problem)
        for file in self.files:
            server = file.apply(server, servers, self.variables, in_mcp_json=in_mcp_json)
        if self.hooks:
            server = attrs.evolve(server, policy=server.policy & Policy(self.hooks))
        return server
