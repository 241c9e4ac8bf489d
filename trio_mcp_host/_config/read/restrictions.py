"""Reading the lists of names, and the switches, of which restrictions are made."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from ..._policy.meaning import is_same_name, without_arguments
from ..._policy.patterns import folded
from ..._tools.names import legal
from ..._values import SWITCHES, is_list
from .fields import BadEntry, Fields

RESTRICTING_KEYS = (
    "quarantined",
    "includeTools",
    "excludeTools",
    "tools",
    "default_tools_approval_mode",
)

# What these keys hold is the user's own data, or is read elsewhere.
_NOT_SEARCHED = frozenset(
    {*RESTRICTING_KEYS, "args", "env", "headers", "oauth", "instance", "auth"}
)

# An unknown key that matches this, less its `_` and `-`, is probably some other host's restriction.
_SOUNDS_RESTRICTING = re.compile(
    r"(allow|den|block|exclu|inclu|disabl|disallow|enabl|forbid|hid|only|white|black)\w*tool"
    r"|tool\w*(filter|list|allow|den|block|config|polic|permission)|experimentalenvironment"
    r"|(docker|container|use|enable)?(sandbox|isolat)|readonly|restrict|quarantined?$"
    r"|(permissions?|deny|denied|blocked|excluded?|(allow|deny|block|white|black)list)$"
    r"|requires?(approval|confirmation)|(no|disable|block|deny)(network|internet)"
    r"|(allow(ed)?|blocked|deny|denied|forbidden)(host|domain|url|path|dir|command|read$|write$)",
    re.IGNORECASE,
)
# These keys grant something. So they restrict when they are off, or when they list what is granted.
_SOUNDS_GRANTING = re.compile(
    r"allow(ed)?$|allow(read|writ|exec|delet)|(allow|enable)?(network|internet|egress)"
    r"(access|mode|policy|enabled)?$",
    re.IGNORECASE,
)
_OFF = ("none", "never", "deny", "disabled", "blocked", "restricted", "isolated")


def is_disabled(table: Mapping[str, Any], fields: Fields) -> bool:
    # Two of these keys are other hosts', but to ignore them would run what the user turned off.
    off = {"disabled": True, "enabled": False, "quarantined": True}
    return any(fields.switch(k, table[k]) is off[k] for k in off if table.get(k) is not None)


def is_off(value: object) -> bool:
    """Whether a switch, or an object that has a switch of its own, is turned off."""
    if isinstance(value, Mapping):
        return is_off(value.get("enabled")) or value.get("mode") == "none"
    word = str(value).lower() if isinstance(value, str | int) else ""
    return word in _OFF or SWITCHES.get(word) is False


def refuse_unknown_restrictions(table: Mapping[str, Any]) -> None:
    """Look through the keys that this host does not read, and through everything inside them."""
    pending = [(key, key, value) for key, value in table.items() if key not in _NOT_SEARCHED]
    seen = set()  # An entry from code may hold itself.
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
    # "none" and "deny" turn isolation off, but they are the strictest of permissions.
    is_strict_word = value in _OFF and value != "never" and not re.search("sandbox|isolat", key)
    return is_strict_word or not is_off(value)


def names(table: Mapping[str, Any], key: str, fields: Fields, prefix: str = "") -> list[str]:
    items = fields.items(prefix + key, table.get(key))
    return [fields.literal(f"each item of {prefix}{key}", name).strip() for name in items]


def tool_names(table: Mapping[str, Any], key: str, fields: Fields, prefix: str = "") -> list[str]:
    rules = names(table, key, fields, prefix)
    return [fields.text(prefix + key, without_arguments(rule)) for rule in rules]


def prefixes(server: str, *forms: str) -> tuple[str, ...]:
    """Each of `forms`, filled in with each spelling of the server's name."""
    spellings = (server, legal(server))
    return tuple(dict.fromkeys(form.format(name) for form in forms for name in spellings))


def section(document: Mapping[str, Any], key: str, fields: Fields) -> dict[str, Any]:
    """The object under `key`. Any other type of value is another host's, and gives `{}`."""
    return fields.table(key, document[key]) if isinstance(document.get(key), Mapping) else {}


def is_among(server: str, listed: list[str], servers: Collection[str], fields: Fields) -> bool:
    """Whether a list that forbids servers has the name of `server`, which is one of `servers`."""
    if {folded(server), folded(legal(server))} & set(map(folded, listed)):
        return True
    for name in listed:
        if name not in servers and is_same_name(name.removeprefix("mcp__"), server):
            fields.warn(f"{name!r} names no server, so it is taken for {server!r}.")
            return True
    return False
