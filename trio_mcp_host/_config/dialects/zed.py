"""This module reads Zed's entries, under `context_servers`, and its rules, under `agent`.

An entry has `timeout` in seconds, and `command` as a string or an object. An extension's entry
fails, as only Zed can start it. The restrictions are `disable_ai`, `agent.tool_permissions`, and
the tools of the default profile.
"""

from collections.abc import Mapping
from typing import Any

from ..._policy.patterns import RuleList
from ..._policy.policy import Verdict
from ..._values import is_number
from ..read.fields import BadEntry, Fields, as_number, put
from ..read.files import FileObject, is_entry, member
from ..read.restrictions import is_disabled, prefixes, section

FILE_KEYS = ("agent",)

_MAX_SECONDS = 3600
_MODES = {"allow": Verdict.ALLOW, "confirm": Verdict.CONFIRM, "deny": Verdict.HIDE}
_PATTERN_KEYS = {"always_confirm": Verdict.CONFIRM, "always_deny": Verdict.HIDE}


def server_tables(document: FileObject, origin: str) -> list[FileObject]:
    """The entries under `context_servers`, changed in place to follow the file's other keys."""
    if "context_servers" not in document or is_entry(document["context_servers"]):
        return []
    table = member(document, "context_servers", origin)
    for entry in table.values():
        if isinstance(entry, dict):
            entry.pop("remote", None)  # In Zed's remote development, this picks the machine.
            if document.get("disable_ai") is True:  # Zed then starts no server.
                entry["enabled"] = False
            if not (entry.get("command") or entry.get("url")) and "settings" in entry:
                entry["source"] = "extension"
            # Zed counts in seconds. Its older versions counted in milliseconds.
            timeout = as_number(entry.get("timeout", document.get("context_server_timeout")))
            if is_number(timeout) and timeout >= 1:
                entry["timeout"] = timeout * 1000 if timeout <= _MAX_SECONDS else timeout
    return [table]


def translate(entry: dict[str, Any], fields: Fields) -> None:
    if entry.get("source") == "extension" and not entry.get("command"):
        if not is_disabled(entry, fields):
            raise BadEntry("only Zed can start one of its extensions. Give it a command or a url.")
    # Older versions of Zed have an object as the command: `{"path": ..., "args": ...}`.
    if isinstance(command := entry.get("command"), Mapping) and "path" in command:
        del entry["command"]
        for key, value in fields.table("command", command).items():
            put(entry, "command" if key == "path" else key, value, f"command.{key}")
    # Zed writes an empty `settings`, which is not worth a warning.
    if entry.get("settings") == {}:
        del entry["settings"]


def rules(server: str, document: Mapping[str, Any], fields: Fields) -> RuleList:
    """The rules in `agent.tool_permissions`, where a server's tool is named `mcp:server:tool`."""
    permissions = section(section(document, "agent", fields), "tool_permissions", fields)

    def verdict(table: Mapping[str, Any], otherwise: Verdict) -> Verdict:
        if (mode := table.get("default", table.get("default_mode"))) is None:
            return otherwise
        if not isinstance(mode, str) or mode not in _MODES:
            raise BadEntry('each default in tool_permissions must be "allow", "confirm" or "deny".')
        return _MODES[mode]

    default = verdict(permissions, Verdict.ALLOW)
    found: list[tuple[str, Verdict]] = [] if default is Verdict.ALLOW else [("*", default)]
    for name, written in section(permissions, "tools", fields).items():
        if name.lower().startswith("mcp"):  # The others are Zed's own tools.
            rule = fields.table(f"tool_permissions.tools[{name!r}]", written)
            # Zed's patterns pick calls by their input. We apply them to every call of the tool,
            # which is the stricter reading.
            verdicts = [v for key, v in _PATTERN_KEYS.items() if rule.get(key)]
            found.append((name, max([verdict(rule, default), *verdicts])))
    return RuleList(tuple(found), prefixes(server, "mcp:{}:"))


def profile_rules(server: str, document: Mapping[str, Any], fields: Fields) -> RuleList:
    """The tools that Zed's default profile turns on and off.

    Of Zed's built-in profiles, only `write` enables servers' tools by default.
    """
    agent = section(document, "agent", fields)
    name = fields.literal("agent.default_profile", agent.get("default_profile", "write"))
    profile = section(section(agent, "profiles", fields), name, fields)
    key = "enable_all_context_servers"
    found = [] if fields.switch(key, profile.get(key, name == "write")) else [("*", Verdict.HIDE)]
    preset = section(section(profile, "context_servers", fields), server, fields)
    for tool, is_on in section(preset, "tools", fields).items():
        found.append((tool, Verdict.ALLOW if fields.switch(repr(tool), is_on) else Verdict.HIDE))
    return RuleList(tuple(found))
