"""This module has the helpers with which every dialect reads restrictions.

It also detects restrictions that we do not support. A key such as `blockedTools` was written to
forbid something, so running the server without it would be unsafe. Such keys are recognised by
their names, and make the entry fail.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from ..._policy.meaning import is_same_name, without_arguments
from ..._policy.patterns import folded
from ..._tools.names import legal
from ..._values import SWITCHES, is_list
from .fields import BadEntry, Fields

# The restricting keys of an entry that we do follow.
RESTRICTING_KEYS = (
    "quarantined",
    "includeTools",
    "excludeTools",
    "tools",
    "default_tools_approval_mode",
)

# These keys are not searched for restrictions. They hold the user's own data, or are read
# elsewhere.
_NOT_SEARCHED = frozenset(
    {*RESTRICTING_KEYS, "args", "env", "headers", "oauth", "instance", "auth"}
)

# An unknown key is probably another host's restriction if it matches this, once its `_` and `-` are
# removed.
_SOUNDS_RESTRICTING = re.compile(
    r"(allow|den|block|exclu|inclu|disabl|disallow|enabl|forbid|hid|only|white|black)\w*tool"
    r"|tool\w*(filter|list|allow|den|block|config|polic|permission)|experimentalenvironment"
    r"|(docker|container|use|enable)?(sandbox|isolat)|readonly|restrict|quarantined?$"
    r"|(permissions?|deny|denied|blocked|excluded?|(allow|deny|block|white|black)list)$"
    r"|requires?(approval|confirmation)|(no|disable|block|deny)(network|internet)"
    r"|(allow(ed)?|blocked|deny|denied|forbidden)(host|domain|url|path|dir|command|read$|write$)",
    re.IGNORECASE,
)
# Keys that match this grant something. Such a key restricts if it is turned off, or if it lists the
# only things that are granted.
_SOUNDS_GRANTING = re.compile(
    r"allow(ed)?$|allow(read|writ|exec|delet)|(allow|enable)?(network|internet|egress)"
    r"(access|mode|policy|enabled)?$",
    re.IGNORECASE,
)
_OFF = ("none", "never", "deny", "disabled", "blocked", "restricted", "isolated")


def is_disabled(table: Mapping[str, Any], fields: Fields) -> bool:
    """Whether `disabled`, `enabled` or `quarantined` turns this entry or tool off."""
    # `enabled` and `quarantined` are other hosts' keys. Ignoring them would run a server that the
    # user turned off.
    off = {"disabled": True, "enabled": False, "quarantined": True}
    return any(fields.switch(k, table[k]) is off[k] for k in off if table.get(k) is not None)


def is_off(value: object) -> bool:
    """Whether a switch, or an object that has a switch of its own, is turned off."""
    if isinstance(value, Mapping):
        return is_off(value.get("enabled")) or value.get("mode") == "none"
    word = str(value).lower() if isinstance(value, str | int) else ""
    return word in _OFF or SWITCHES.get(word) is False


def refuse_unknown_restrictions(table: Mapping[str, Any]) -> None:
    """Raise `BadEntry` if an unknown key, at any depth, looks like a restriction."""
    pending = [(key, key, value) for key, value in table.items() if key not in _NOT_SEARCHED]
    seen = set()  # An entry from code may contain a reference to itself.
    for path, key, value in pending:
        if _is_restriction(re.sub(r"[-_]", "", key), value):
            raise BadEntry(
                f"{path[:200]!r} looks like a restriction, which this host cannot follow. Remove "
                "it to run the server unrestricted. includeTools and excludeTools choose tools."
            )
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Mapping) and not is_off(value):
            pending += [(f"{path[:200]}.{name}", str(name), item) for name, item in value.items()]
        elif is_list(value):
            pending += [(path, "", item) for item in value]


def _is_restriction(key: str, value: object) -> bool:
    if _SOUNDS_GRANTING.match(key):
        return is_off(value) or (bool(value) and (isinstance(value, Mapping) or is_list(value)))
    if not (value and _SOUNDS_RESTRICTING.match(key)):
        return False
    # The same word can mean opposite things: `"isolation": "none"` restricts nothing, but
    # `"permissions": "none"` forbids everything.
    is_strict_word = value in _OFF and value != "never" and not re.search("sandbox|isolat", key)
    return is_strict_word or not is_off(value)


def names(table: Mapping[str, Any], key: str, fields: Fields, prefix: str = "") -> list[str]:
    """The list of strings under `key`. `prefix` goes before the key in messages."""
    items = fields.items(prefix + key, table.get(key))
    return [fields.literal(f"each item of {prefix}{key}", name).strip() for name in items]


def tool_names(table: Mapping[str, Any], key: str, fields: Fields, prefix: str = "") -> list[str]:
    """Like `names`, with variables expanded and any `(arguments)` of a rule removed."""
    rules = names(table, key, fields, prefix)
    return [fields.text(prefix + key, without_arguments(rule)) for rule in rules]


def prefixes(server: str, *forms: str) -> tuple[str, ...]:
    """The ways that a rule may start: each of `forms`, with each spelling of the server's name."""
    spellings = (server, legal(server))
    return tuple(dict.fromkeys(form.format(name) for form in forms for name in spellings))


def section(document: Mapping[str, Any], key: str, fields: Fields) -> dict[str, Any]:
    """The object under `key`, or `{}`. A value of another type is meant for another host."""
    return fields.table(key, document[key]) if isinstance(document.get(key), Mapping) else {}


def is_among(server: str, listed: list[str], servers: Collection[str], fields: Fields) -> bool:
    """Whether `listed`, a list of forbidden servers, names `server`.

    Case is ignored. A listed name that is none of `servers` also counts, with a warning, if it is
    plainly a misspelling of `server`.
    """
    if {folded(server), folded(legal(server))} & set(map(folded, listed)):
        return True
    for name in listed:
        if name not in servers and is_same_name(name.removeprefix("mcp__"), server):
            fields.warn(f"{name!r} names no server, so it is taken for {server!r}.")
            return True
    return False
