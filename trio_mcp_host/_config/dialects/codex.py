"""This module reads Codex's entries, which are the tables under `mcp_servers` in `config.toml`.

It translates `bearer_token_env_var`, `http_headers`, `env_http_headers`, `scopes`,
`oauth_resource`, `startup_timeout_sec` and `tool_timeout_sec`. It follows the restrictions
`enabled_tools`, `disabled_tools`, `default_tools_approval_mode`, `tools.NAME.approval_mode` and
`env_vars`.
"""

import re
from collections.abc import Mapping
from typing import Any

from ..._policy.patterns import RuleList
from ..._policy.policy import Verdict
from ..._values import env_name, is_env_name, is_number
from ..read.fields import BadEntry, Fields, as_number, put, rename
from ..read.restrictions import is_disabled, refuse_unknown_restrictions

# Each of Codex's keys, with our key for it and the milliseconds in its unit.
_TIMEOUTS = {
    "tool_timeout_sec": ("timeout", 1000),
    "startup_timeout_sec": ("startupTimeout", 1000),
    "startup_timeout_ms": ("startupTimeout", 1),
}


def translate(entry: dict[str, Any], fields: Fields) -> None:
    rename(entry, {"http_headers": "headers", "enabled_tools": "includeTools"})
    fields.extend(entry, "disabled_tools", "excludeTools")
    for theirs, (ours, unit) in _TIMEOUTS.items():
        if (value := as_number(entry.pop(theirs, None))) is not None:
            if not is_number(value) or not value > 0:
                raise BadEntry(f"{theirs} must be a number above 0.")
            put(entry, ours, value * unit, theirs)
    _translate_headers(entry, fields)
    for theirs, ours in (("scopes", "scopes"), ("oauth_resource", "resource")):
        if theirs in entry:
            entry["oauth"] = fields.table("oauth", entry.get("oauth"))
            put(entry["oauth"], ours, entry.pop(theirs), theirs)


def _translate_headers(entry: dict[str, Any], fields: Fields) -> None:
    """Add the headers for which Codex gives a variable's name, as `${NAME}` references."""

    def reference(field: str, name: object) -> str:
        if fields.from_code:
            raise BadEntry(f"{field} is for files, where variables expand. Use headers.")
        if not (is_env_name(name) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", str(name))):
            raise BadEntry(f"{field} must be the name of a variable, and not its value.")
        return f"${{{name}}}"

    added = {}
    for header, name in fields.table("env_http_headers", entry.pop("env_http_headers", {})).items():
        value = reference("env_http_headers", name)
        # Codex leaves the header out if the variable is unset.
        if (fields.variables or {}).get(name):
            added[header] = value
    if (name := entry.pop("bearer_token_env_var", None)) is not None:
        added["Authorization"] = f"Bearer {reference('bearer_token_env_var', name)}"
    if added:
        entry["headers"] = fields.table("headers", entry.get("headers")) | added


def inherited_variables(entry: Mapping[str, Any], fields: Fields) -> set[str] | None:
    """The only variables that a stdio server inherits, or `None` if the entry sets no limit."""
    if "env_vars" not in entry:
        return None
    # An item is a name, or a table such as `{name = ..., source = ...}`.
    items = fields.items("env_vars", entry["env_vars"])
    items = [item.get("name") if isinstance(item, Mapping) else item for item in items]
    return {env_name(fields.literal("each item of env_vars", item)) for item in items}


def entry_rules(entry: Mapping[str, Any], fields: Fields) -> RuleList:
    """Which of the entry's tools are turned off, and which need approval."""
    modes = {"*": entry.get("default_tools_approval_mode")}
    hidden = []
    for tool, settings in fields.table("tools", entry.get("tools")).items():
        settings = fields.table(f"tools[{tool!r}]", settings)
        refuse_unknown_restrictions(settings)
        modes[tool] = settings.get("approval_mode")
        if is_disabled(settings, fields):
            hidden.append((tool, Verdict.HIDE))
    # Two modes restrict nothing: `auto` leaves the choice to the host, and `approve` never asks.
    approvals = [
        (tool, Verdict.ALLOW if mode in ("auto", "approve") else Verdict.CONFIRM)
        for tool, mode in modes.items()
        if mode is not None
    ]
    return RuleList((*approvals, *hidden))
