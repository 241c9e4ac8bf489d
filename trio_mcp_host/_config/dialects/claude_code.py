"""Claude Code: its lists of allowed and denied servers, and its permission rules."""

import re
from collections.abc import Mapping
from typing import Any

from ..._policy.patterns import RuleList, folded, matches
from ..._policy.policy import Verdict
from ..read.expand import expand
from ..read.fields import BadEntry, Fields
from ..read.restrictions import is_among, names, prefixes, section, without_arguments
from ..servers import ServerConfig

_DISABLING_KEYS = ("disabledMcpServers", "disabledMcpjsonServers")
_SERVER_KEYS = (*_DISABLING_KEYS, "allowedMcpServers", "deniedMcpServers")
FILE_KEYS = (*_SERVER_KEYS, "permissions", "disallowedTools")


def rules(server: str, document: Mapping[str, Any], fields: Fields) -> RuleList:
    permissions = section(document, "permissions", fields)
    asked, denied = (names(permissions, key, fields, "permissions.") for key in ("ask", "deny"))
    denied += names(document, "disallowedTools", fields)
    bare = set(map(folded, prefixes(server, "mcp__{}")))  # These stand for all the server's tools.
    found = tuple(
        (f"{rule}__*" if folded(rule) in bare else rule, verdict)
        for listed, verdict in ((asked, Verdict.CONFIRM), (denied, Verdict.HIDE))
        for rule in map(without_arguments, listed)
        if folded(rule).startswith(("mcp", "*"))
    )
    return RuleList(found, prefixes(server, "mcp__{}__"), covers_server=True)


def turns_off(server: ServerConfig, document: Mapping[str, Any], fields: Fields) -> bool:
    disabled = [name for key in _DISABLING_KEYS for name in names(document, key, fields)]
    return is_among(server.name, disabled) or not _passes_lists(server, document, fields)


def _passes_lists(server: ServerConfig, document: Mapping[str, Any], fields: Fields) -> bool:
    """Whether `deniedMcpServers` and `allowedMcpServers` both let the server start."""

    def items(key: str) -> list[tuple[str, Any]]:
        tables = [fields.table(f"each item of {key}", i) for i in fields.items(key, document[key])]
        pairs = [pair for table in tables for pair in table.items()]
        if any(kind not in ("serverName", "serverCommand", "serverUrl") for kind, _ in pairs):
            raise BadEntry(f"each item of {key} must give serverName, serverCommand or serverUrl.")
        return pairs

    def text(kind: str, value: object) -> str:
        return expand(fields.literal(kind, value), fields.variables or {}).text

    def describes(kind: str, value: object) -> bool:
        if kind == "serverName":
            return folded(fields.literal(kind, value).strip()) == folded(server.name)
        if kind == "serverUrl":
            return server.is_remote and _url_matches(text(kind, value), server.url)
        words = [text(kind, word) for word in fields.items(kind, value)]
        return words == [server.command, *server.args]

    if "deniedMcpServers" in document and any(describes(*i) for i in items("deniedMcpServers")):
        return False
    if "allowedMcpServers" not in document:
        return True
    # Any server can take any name, so names count only if the list has no URL or command.
    allowed = items("allowedMcpServers")
    exact = "serverUrl" if server.is_remote else "serverCommand"
    allowed = [item for item in allowed if item[0] == exact] or allowed
    return any(describes(*item) for item in allowed)


def _url_matches(pattern: str, url: str) -> bool:
    """The host and the path match separately, so that no path can pose as a host."""

    def parts(text: str) -> tuple[str, str]:
        scheme, _, rest = (text if "://" in text else f"*://{text}").partition("://")
        authority, path = re.findall(r"([^/?#]*)(.*)", rest, re.DOTALL)[0]
        host = re.sub(r"\.(?=:|$)", "", authority.rpartition("@")[2])
        origin = f"{scheme}://{host}".lower()
        return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin), path

    (origin_pattern, path_pattern), (origin, path) = parts(pattern), parts(url)
    if origin_pattern.endswith(":*") and not re.search(r":[0-9]+$", origin):
        origin += ":"  # Any port includes the default.
    return matches(origin_pattern, origin) and matches(path_pattern or "*", path or "/")
