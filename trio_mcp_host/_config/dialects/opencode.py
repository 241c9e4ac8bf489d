"""This module reads the entries and permissions of opencode, versions 1 and 2.

Its entries are under `mcp` or `mcp.servers`, and only there does `{env:NAME}` expand. An entry may
have `command` as a list, `environment`, `oauth.scope`, and `startup` and `execution` under
`timeout`. Its rules are in `tools`, `permission` and `permissions`, at the top of the file and in
the default agent. In those rules, `?` stands for one character.
"""

import re
from collections.abc import Mapping
from typing import Any

from ..._policy.patterns import RuleList
from ..._policy.policy import Verdict
from ..._values import is_list
from ..read.fields import BadEntry, Fields, put, rename
from ..read.files import FileObject, is_entry, member
from ..read.restrictions import prefixes, section

FILE_KEYS = ("tools", "permission", "permissions", "agent", "default_agent")

# A rule for one of opencode's own tools says nothing about a server's tool of that name.
_OWN_TOOLS = frozenset(
    "apply_patch bash codesearch doom_loop edit external_directory glob grep list lsp multiedit "
    "patch question read shell skill subagent task todoread todowrite webfetch websearch "
    "write".split()
)

_EFFECTS = {"allow": Verdict.ALLOW, "ask": Verdict.CONFIRM, "deny": Verdict.HIDE}
_OAUTH_ALIASES = {
    "scope": "scopes",
    "client_id": "clientId",
    "client_secret": "clientSecret",
    "callback_port": "callbackPort",
    "redirect_uri": "redirectUri",
}


def server_tables(document: FileObject, origin: str) -> list[FileObject]:
    """The servers under `mcp` (version 1), or under `mcp.servers` (version 2, and VS Code)."""
    if not isinstance(document.get("mcp"), FileObject) or is_entry(document["mcp"]):
        return []
    mcp = member(document, "mcp", origin)
    settings = [key for key in ("servers", "timeout") if not is_entry(mcp.get(key))]
    direct = FileObject(
        [pair for pair in mcp.items() if isinstance(pair[1], dict) and pair[0] not in settings]
    )
    direct.repeated = mcp.repeated
    tables = [direct, member(mcp, "servers", origin)] if "servers" in settings else [direct]
    shared = mcp.get("timeout") if "timeout" in settings else None
    for table in tables:
        for entry in table.values():
            _normalise(entry, shared)
    return tables


def _normalise(entry: object, timeouts: object) -> None:
    """Rewrite `{env:NAME}` in the entry as `${NAME}`, and give it the file's shared timeouts."""
    if not isinstance(entry, dict):
        return
    if isinstance(timeouts, dict) and isinstance(own := entry.get("timeout", {}), dict):
        entry["timeout"] = timeouts | own

    def respell(value: object) -> object:
        if isinstance(value, str):
            return re.sub(r"(?<!\$)\{env:(\w+)\}", r"${\1}", value)
        return value

    for key, value in entry.items():
        if isinstance(value, dict):
            value.update({name: respell(item) for name, item in value.items()})
        else:
            entry[key] = list(map(respell, value)) if isinstance(value, list) else respell(value)


def translate(entry: dict[str, Any], fields: Fields) -> None:
    rename(entry, {"environment": "env"})
    if is_list(command := entry.get("command")) and command:
        entry["command"] = command[0]
        entry["args"] = [*command[1:], *fields.items("args", entry.get("args"))]
    # Version 2 has a timeout for each phase.
    if isinstance(timeout := entry.get("timeout"), Mapping):
        del entry["timeout"]
        if "execution" in timeout:
            entry["timeout"] = timeout["execution"]
        if "startup" in timeout:
            put(entry, "startupTimeout", timeout["startup"], "timeout.startup")
    oauth = entry.get("oauth")
    if oauth := {"enabled": oauth} if isinstance(oauth, bool) else fields.table("oauth", oauth):
        rename(oauth, _OAUTH_ALIASES)
        entry["oauth"] = oauth


def agent_rules(server: str, document: Mapping[str, Any], fields: Fields) -> RuleList:
    """The rules of opencode's default agent. Those of its other agents do not apply here."""
    name = fields.literal("default_agent", document.get("default_agent", "build"))
    return rules(server, section(section(document, "agent", fields), name, fields), fields)


def rules(server: str, document: Mapping[str, Any], fields: Fields) -> RuleList:
    """The rules in `tools`, `permission` and `permissions`, from the oldest form to the newest."""
    written: list[tuple[object, object]] = [
        (pattern, "allow" if value else "deny")
        for pattern, value in section(document, "tools", fields).items()
        if isinstance(value, bool)
    ]
    if isinstance(permission := document.get("permission"), str):
        written.append(("*", permission))
    for pattern, effect in section(document, "permission", fields).items():
        # An object holds patterns for a built-in tool's input. For a server's tool, only its `*`
        # pattern has a meaning.
        written.append((pattern, effect.get("*") if isinstance(effect, Mapping) else effect))
    if isinstance(document.get("permissions"), list):
        for rule in (fields.table("each permission", item) for item in document["permissions"]):
            if rule.get("resource", "*") == "*":
                written.append((rule.get("action"), rule.get("effect", "")))
    found = []
    for action, effect in written:
        if effect is not None:
            if not isinstance(effect, str) or effect not in _EFFECTS:
                raise BadEntry('each permission must be "allow", "ask" or "deny".')
            found.append((fields.literal("each permission", action), _EFFECTS[effect]))
    found = [
        rule for rule in found if rule[0] not in _OWN_TOOLS or rule[0].startswith(f"{server}_")
    ]
    return RuleList(tuple(found), prefixes(server, "{}_"), covers_server=True, question_mark=True)
