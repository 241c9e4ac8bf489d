"""What a file forbids: servers that may not start, and tools that may not be called.

A restriction is followed or refused, never ignored. So one that cannot be read costs every server
that it might have been about.
"""

import re
from collections.abc import Mapping
from typing import Any

import attrs

from ..._policy.patterns import RuleList, folded, matches
from ..._policy.policy import Policy, Verdict
from ..._tools.names import legal
from ..servers import ServerConfig
from .expand import expand
from .fields import BadEntry, Fields
from .files import JsonObject

RESTRICTING_KEYS = ("includeTools", "excludeTools", "tools", "default_tools_approval_mode")

# Any other key that reads like one of these is likely to be some host's restriction.
_SOUNDS_RESTRICTING = re.compile(
    r"(allow|den|block|exclu|inclu|disabl|disallow|enabl|forbid|hid|only|white|black)\w*tool"
    r"|tool\w*(filter|list|allow|den|block|config)|sandbox|read_?only|experimental_environment"
    r"|(permissions?|deny|denied|blocked|excluded?|(allow|deny|block|white|black)_?list)$"
    r"|requires?_?(approval|confirmation)",
    re.IGNORECASE,
)
_OPENCODE_EFFECTS = {"allow": Verdict.ALLOW, "ask": Verdict.CONFIRM, "deny": Verdict.HIDE}


def entry_rules(server: str, entry: Mapping[str, Any], fields: Fields) -> Policy:
    """The rules in one entry, which name its tools as the server does, or as we do."""
    _refuse_unknown_restrictions(entry)

    def names(key: str) -> list[str]:
        issued = f"mcp__{legal(server)}__"
        return [name.removeprefix(issued) for name in _tool_names(entry, key, fields)]

    offered = []
    if "includeTools" in entry:
        offered = [("*", Verdict.HIDE), *((name, Verdict.ALLOW) for name in names("includeTools"))]
    offered += [(name, Verdict.HIDE) for name in names("excludeTools")]

    # Codex. Of its modes, `auto` leaves the choice to the host and `approve` asks for less.
    modes = {"*": entry.get("default_tools_approval_mode")}
    for tool, settings in fields.table("tools", entry.get("tools")).items():
        settings = fields.table(f"tools[{tool!r}]", settings)
        _refuse_unknown_restrictions(settings)
        modes[tool] = settings.get("approval_mode")
        if is_disabled(settings, fields):
            offered.append((tool, Verdict.HIDE))
    confirmed = [
        (tool, Verdict.ALLOW if mode in ("auto", "approve") else Verdict.CONFIRM)
        for tool, mode in modes.items()
        if mode is not None
    ]
    return _policy_of(RuleList(tuple(offered)), RuleList(tuple(confirmed)))


def _policy_of(*lists: RuleList) -> Policy:
    return Policy(tuple(each for each in lists if each.rules))


def is_disabled(table: Mapping[str, Any], fields: Fields) -> bool:
    # `enabled` is another host's key, but to ignore it would run what the user turned off.
    disabled, enabled = table.get("disabled"), table.get("enabled")
    return (disabled is not None and fields.switch("disabled", disabled)) or (
        enabled is not None and not fields.switch("enabled", enabled)
    )


def _refuse_unknown_restrictions(table: Mapping[str, Any]) -> None:
    for key, value in table.items():
        is_set = value and value != "never"
        if key not in RESTRICTING_KEYS and is_set and _SOUNDS_RESTRICTING.match(key):
            raise BadEntry(
                f"{key!r} looks like a restriction, which this host cannot follow. "
                "Remove it, and choose tools with includeTools or excludeTools."
            )


@attrs.frozen
class Restrictions:
    """The keys around a file's entries, or a settings file that has no entries of its own."""

    origin: str
    document: JsonObject = attrs.field(repr=False)

    def apply(
        self, server: ServerConfig, variables: Mapping[str, str], *, in_mcp_json: bool
    ) -> ServerConfig:
        """`in_mcp_json` says that the entry is in the project's `.mcp.json`."""
        fields = Fields(self.origin, variables)
        try:
            document = fields.table("the file", _known_part(self.document))
            if not in_mcp_json:
                document.pop("disabledMcpjsonServers", None)
            return attrs.evolve(
                server,
                disabled=server.disabled or _is_turned_off(server, document, fields),
                policy=server.policy & _policy_of(*_rule_lists(server.name, document, fields)),
            )
        except BadEntry as error:
            return attrs.evolve(server, error=server.error or f"{self.origin}: {error}")


_FILE_KEYS = frozenset(
    "allowedMcpServers deniedMcpServers disabledMcpServers disabledMcpjsonServers permissions "
    "allowMCPServers excludeMCPServers excludeTools disabledTools disallowedTools mcp tools "
    "permission".split()
)


def _known_part(document: JsonObject) -> JsonObject:
    part = JsonObject([pair for pair in document.items() if pair[0] in _FILE_KEYS])
    part.repeated = document.repeated & _FILE_KEYS
    return part


def _names(table: Mapping[str, Any], key: str, fields: Fields, prefix: str = "") -> list[str]:
    names = fields.items(prefix + key, table.get(key))
    return [fields.literal(f"each item of {prefix}{key}", name).strip() for name in names]


def _tool_names(table: Mapping[str, Any], key: str, fields: Fields, prefix: str = "") -> list[str]:
    names = (_without_arguments(name) for name in _names(table, key, fields, prefix))
    return [fields.text(prefix + key, name) for name in names]


def _without_arguments(rule: str) -> str:
    """A rule for some calls, such as `read(path)`, is taken to be for all of the tool's."""
    return rule.partition("(")[0].strip()


def _prefixes(server: str, *forms: str) -> tuple[str, ...]:
    names = (server, legal(server))
    return tuple(dict.fromkeys(form.format(name) for form in forms for name in names))


def _section(document: Mapping[str, Any], key: str, fields: Fields) -> dict[str, Any]:
    """Hosts disagree about what these keys hold. Only an object is a section."""
    return fields.table(key, document[key]) if isinstance(document.get(key), Mapping) else {}


def _is_turned_off(server: ServerConfig, document: Mapping[str, Any], fields: Fields) -> bool:
    mcp = _section(document, "mcp", fields)  # Gemini CLI's, unless these are opencode's servers.
    mcp = {key: value for key, value in mcp.items() if not isinstance(value, Mapping)}
    refused = [
        *_names(document, "disabledMcpServers", fields),
        *_names(document, "disabledMcpjsonServers", fields),
        *_names(document, "excludeMCPServers", fields),
        *_names(mcp, "excluded", fields, "mcp."),
    ]
    if {folded(server.name), folded(legal(server.name))} & set(map(folded, refused)):
        return True
    for table, key in ((mcp, "allowed"), (document, "allowMCPServers")):
        # In Gemini CLI an empty list is the same as none.
        if (allowed := _names(table, key, fields)) and server.name not in allowed:
            return True
    return not _passes_policy(server, document, fields)


def _passes_policy(server: ServerConfig, document: Mapping[str, Any], fields: Fields) -> bool:
    """Claude Code's lists, whose items give a `serverName`, `serverCommand` or `serverUrl`."""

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
    # Anyone can choose a name, so it counts only where the list says nothing more exact.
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


def _rule_lists(server: str, document: Mapping[str, Any], fields: Fields) -> list[RuleList]:
    # Claude Code. A server's bare name stands for all its tools.
    permissions = _section(document, "permissions", fields)
    asked, denied = (_names(permissions, key, fields, "permissions.") for key in ("ask", "deny"))
    denied += _names(document, "disallowedTools", fields)
    bare = set(map(folded, _prefixes(server, "mcp__{}")))
    claude = [
        (f"{rule}__*" if folded(rule) in bare else rule, effect)
        for listed, effect in ((asked, Verdict.CONFIRM), (denied, Verdict.HIDE))
        for rule in map(_without_arguments, listed)
        if folded(rule).startswith(("mcp", "*"))
    ]

    # Gemini CLI, and an entry's keys where they stand outside it.
    tools = _section(document, "tools", fields)
    excluded = _tool_names(tools, "exclude", fields, "tools.")
    for key in ("excludeTools", "disabledTools"):
        excluded += _tool_names(document, key, fields)
    gemini = [(name, Verdict.HIDE) for name in excluded]

    # opencode, from its oldest form to its newest.
    rules: list[tuple[object, object]] = [
        (pattern, "allow" if value else "deny")
        for pattern, value in tools.items()
        if isinstance(value, bool)
    ]
    if isinstance(permission := document.get("permission"), str):
        rules.append(("*", permission))
    for pattern, effect in _section(document, "permission", fields).items():
        # An object has rules for a built-in tool's input. A server's tool has only `*` there.
        rules.append((pattern, effect.get("*") if isinstance(effect, Mapping) else effect))
    if isinstance(document.get("permissions"), list):
        for rule in (fields.table("each permission", item) for item in document["permissions"]):
            if rule.get("resource", "*") == "*":
                rules.append((rule.get("action"), rule.get("effect", "")))
    opencode = []
    for action, effect in rules:
        if effect is not None:
            if not isinstance(effect, str) or effect not in _OPENCODE_EFFECTS:
                raise BadEntry('each permission must be "allow", "ask" or "deny".')
            opencode.append((fields.literal("each permission", action), _OPENCODE_EFFECTS[effect]))

    return [
        RuleList(tuple(claude), _prefixes(server, "mcp__{}__"), covers_server=True),
        RuleList(tuple(gemini), _prefixes(server, "", "{}__", "mcp_{}_", "mcp__{}__")),
        RuleList(tuple(opencode), _prefixes(server, "{}_"), covers_server=True),
    ]
