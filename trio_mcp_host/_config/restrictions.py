"""What a file forbids: servers that may not start, and tools that may not be called.

A restriction is followed or refused, never ignored. If a restriction cannot be read, every server
that it might apply to fails.
"""

from collections.abc import Mapping
from typing import Any

import attrs

from .._policy.patterns import RuleList
from .._policy.policy import Policy, Verdict
from .._tools.names import legal
from .dialects import claude_code, codex, gemini, opencode
from .read.fields import BadEntry, Fields
from .read.files import FileObject
from .read.restrictions import refuse_unknown_restrictions, tool_names
from .servers import ServerConfig

_FILE_KEYS = frozenset({*claude_code.FILE_KEYS, *gemini.FILE_KEYS, *opencode.FILE_KEYS})


def entry_rules(server: str, entry: Mapping[str, Any], fields: Fields) -> Policy:
    """The rules in one entry. They give a tool's own name, or its `mcp__server__tool` name."""
    refuse_unknown_restrictions(entry)

    def names(key: str) -> list[str]:
        issued = f"mcp__{legal(server)}__"
        return [name.removeprefix(issued) for name in tool_names(entry, key, fields)]

    offered = []
    if "includeTools" in entry:
        offered = [("*", Verdict.HIDE), *((name, Verdict.ALLOW) for name in names("includeTools"))]
    offered += [(name, Verdict.HIDE) for name in names("excludeTools")]
    return _policy_of(RuleList(tuple(offered)), codex.entry_rules(entry, fields))


def _policy_of(*lists: RuleList) -> Policy:
    return Policy(tuple(each for each in lists if each.rules))


@attrs.frozen
class Restrictions:
    """The keys around a file's entries, or a settings file that has no entries of its own."""

    origin: str
    document: FileObject = attrs.field(repr=False)

    def apply(
        self, server: ServerConfig, variables: Mapping[str, str], *, in_mcp_json: bool
    ) -> ServerConfig:
        """`in_mcp_json` says that the entry is in the project's `.mcp.json`."""
        fields = Fields(self.origin, variables)
        try:
            document = fields.table("the file", self.document.only(_FILE_KEYS))
            if not in_mcp_json:
                document.pop("disabledMcpjsonServers", None)
            disabled = server.disabled or (
                # Not `or`: a broken list is an error even if the other host turns the server off.
                claude_code.turns_off(server, document, fields)
                | gemini.turns_off(server, document, fields)
            )
            hosts = (claude_code, gemini, opencode)
            policy = _policy_of(*(host.rules(server.name, document, fields) for host in hosts))
            return attrs.evolve(server, disabled=disabled, policy=server.policy & policy)
        except BadEntry as error:
            return attrs.evolve(server, error=server.error or f"{self.origin}: {error}")
