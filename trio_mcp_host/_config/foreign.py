"""Entries written for other hosts, put into our own words before they are read.

People paste entries from one host's file into another's, so a key is known wherever it stands.
"""

import re
from collections.abc import Mapping
from typing import Any

from .._values import is_env_name, is_list, is_number
from .read.fields import BadEntry, Fields

_ALIASES = {
    "environment": "env",  # opencode
    "http_headers": "headers",  # Codex
    "enabled_tools": "includeTools",  # Codex
    "disabled_tools": "excludeTools",  # Codex
    "disabledTools": "excludeTools",  # Roo Code, Kiro, Windsurf
}
_OAUTH_ALIASES = {
    "scope": "scopes",
    "client_id": "clientId",
    "client_secret": "clientSecret",
    "callback_port": "callbackPort",
    "redirect_uri": "redirectUri",
}
# In milliseconds for each of the key's own units.
_CODEX_TIMEOUTS = {
    "tool_timeout_sec": ("timeout", 1000),
    "startup_timeout_sec": ("startupTimeout", 1000),
    "startup_timeout_ms": ("startupTimeout", 1),
}
# Cline and Roo Code count `timeout` in seconds, up to an hour, and these keys mark their entries.
# Kiro has `autoApprove` too, but counts in milliseconds, so that its numbers are larger.
_SECONDS_MARKS = ("autoApprove", "alwaysAllow")
_MOST_SECONDS = 3600


def in_our_words(entry: Mapping[str, Any], fields: Fields) -> dict[str, Any]:
    entry = _renamed(entry, _ALIASES, fields)
    if isinstance(entry.get("tools"), str) or is_list(entry.get("tools")):
        tools = entry.pop("tools")
        # A registry's list describes the tools, and may mark some as off. Copilot's offers them.
        if described := [tool for tool in tools if isinstance(tool, Mapping)]:
            entry["tools"] = {
                str(tool.get("name")): {key: tool.get(key) for key in ("enabled", "disabled")}
                for tool in described
            }
        else:
            _put(entry, "includeTools", [tools] if isinstance(tools, str) else tools, "tools")
    if is_list(command := entry.get("command")) and command:  # opencode has no `args`.
        entry["command"] = command[0]
        entry["args"] = [*command[1:], *fields.items("args", entry.get("args"))]
    _timeouts(entry)
    _codex_headers(entry, fields)
    _oauth(entry, fields)
    return entry


def _renamed(
    table: Mapping[str, Any], aliases: Mapping[str, str], fields: Fields
) -> dict[str, Any]:
    renamed = {key: value for key, value in table.items() if key not in aliases}
    for theirs, ours in aliases.items():
        if ours == "excludeTools" and theirs in table:  # Two lists to exclude do not conflict.
            renamed[ours] = fields.items(ours, renamed.get(ours))
            renamed[ours] += fields.items(theirs, table[theirs])
        elif theirs in table:
            _put(renamed, ours, table[theirs], theirs)
    return renamed


def _put(table: dict[str, Any], ours: str, value: object, theirs: str) -> None:
    if table.setdefault(ours, value) != value:
        raise BadEntry(f"{theirs} and {ours} mean the same, and differ. Keep one.")


def _timeouts(entry: dict[str, Any]) -> None:
    timeout = entry.get("timeout")
    if isinstance(timeout, Mapping):  # opencode 2 has one for each phase.
        del entry["timeout"]
        if "execution" in timeout:
            entry["timeout"] = timeout["execution"]
        if "startup" in timeout:
            _put(entry, "startupTimeout", timeout["startup"], "timeout.startup")
    elif any(key in entry for key in _SECONDS_MARKS):
        if isinstance(timeout, str) and re.fullmatch(r"[0-9]{1,4}", timeout):
            timeout = int(timeout)
        if is_number(timeout) and timeout <= _MOST_SECONDS:
            entry["timeout"] = timeout * 1000
    for theirs, (ours, unit) in _CODEX_TIMEOUTS.items():
        if (value := entry.pop(theirs, None)) is not None:
            if isinstance(value, str) and re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?", value):
                value = float(value)
            if not is_number(value) or not value > 0:
                raise BadEntry(f"{theirs} must be a number above 0.")
            _put(entry, ours, value * unit, theirs)


def _codex_headers(entry: dict[str, Any], fields: Fields) -> None:
    """Codex names the variable that holds a header's value."""

    def reference(field: str, name: object) -> str:
        if fields.variables is None:
            raise BadEntry(f"{field} is for files, where variables expand. Use headers.")
        if not (is_env_name(name) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", str(name))):
            raise BadEntry(f"{field} must be the name of a variable, and not its value.")
        return f"${{{name}}}"

    added = {}
    for header, name in fields.table("env_http_headers", entry.pop("env_http_headers", {})).items():
        value = reference("env_http_headers", name)
        if (fields.variables or {}).get(name):  # Codex leaves the header out otherwise.
            added[header] = value
    if (name := entry.pop("bearer_token_env_var", None)) is not None:
        added["Authorization"] = f"Bearer {reference('bearer_token_env_var', name)}"
    if added:
        entry["headers"] = fields.table("headers", entry.get("headers")) | added


def _oauth(entry: dict[str, Any], fields: Fields) -> None:
    written = entry.get("oauth")
    if isinstance(written, bool):
        written = {"enabled": written}
    oauth = _renamed(fields.table("oauth", written), _OAUTH_ALIASES, fields)
    for theirs, ours in (("scopes", "scopes"), ("oauth_resource", "resource")):  # Codex
        if theirs in entry:
            _put(oauth, ours, entry.pop(theirs), theirs)
    if oauth:
        entry["oauth"] = oauth
