"""This module reads the restrictions that Gemini CLI has around its entries.

They are `mcp.allowed`, `mcp.excluded` and `tools.exclude`, and their older names. Inside an entry,
Gemini's `includeTools` and `excludeTools` are the same as ours.
"""

from collections.abc import Collection, Mapping
from typing import Any

from ..._policy.patterns import RuleList
from ..._policy.policy import Verdict
from ..read.fields import Fields
from ..read.restrictions import is_among, names, prefixes, section, tool_names
from ..servers import ServerConfig

# `disabledTools` is a key of Roo Code's entries. Outside an entry it is read like `excludeTools`.
_EXCLUDING_KEYS = ("excludeTools", "disabledTools")
FILE_KEYS = (*_EXCLUDING_KEYS, "mcp", "tools", "allowMCPServers", "excludeMCPServers")


def rules(server: str, document: Mapping[str, Any], fields: Fields) -> RuleList:
    """The tools that the file excludes, under any of Gemini's ways to name a server's tool."""
    excluded = tool_names(section(document, "tools", fields), "exclude", fields, "tools.")
    excluded += [name for key in _EXCLUDING_KEYS for name in tool_names(document, key, fields)]
    found = tuple((name, Verdict.HIDE) for name in excluded)
    return RuleList(found, prefixes(server, "", "{}__", "mcp_{}_", "mcp__{}__"))


def turns_off(
    server: ServerConfig, servers: Collection[str], document: Mapping[str, Any], fields: Fields
) -> bool:
    """Whether the file's lists of allowed and excluded servers forbid `server` to start."""
    # Objects under `mcp` are opencode's servers, and one may be named "excluded".
    mcp = {k: v for k, v in section(document, "mcp", fields).items() if not isinstance(v, Mapping)}
    refused = names(document, "excludeMCPServers", fields) + names(mcp, "excluded", fields, "mcp.")
    # An empty list of allowed servers is the same as no list.
    return is_among(server.name, refused, servers, fields) or any(
        (allowed := names(table, key, fields)) and server.name not in allowed
        for table, key in ((mcp, "allowed"), (document, "allowMCPServers"))
    )
