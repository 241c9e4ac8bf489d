"""Reading the lists of names, and the switches, of which restrictions are made."""

import re
from collections.abc import Mapping
from typing import Any

from ..._policy.patterns import folded
from ..._tools.names import legal
from .fields import BadEntry, Fields

RESTRICTING_KEYS = ("includeTools", "excludeTools", "tools", "default_tools_approval_mode")

# An unknown key that matches this is probably some other host's restriction.
_SOUNDS_RESTRICTING = re.compile(
    r"(allow|den|block|exclu|inclu|disabl|disallow|enabl|forbid|hid|only|white|black)\w*tool"
    r"|tool\w*(filter|list|allow|den|block|config)|sandbox|read_?only|experimental_environment"
    r"|(permissions?|deny|denied|blocked|excluded?|(allow|deny|block|white|black)_?list)$"
    r"|requires?_?(approval|confirmation)",
    re.IGNORECASE,
)


def is_disabled(table: Mapping[str, Any], fields: Fields) -> bool:
    # `enabled` is another host's key, but to ignore it would run what the user turned off.
    disabled, enabled = table.get("disabled"), table.get("enabled")
    return (disabled is not None and fields.switch("disabled", disabled)) or (
        enabled is not None and not fields.switch("enabled", enabled)
    )


def refuse_unknown_restrictions(table: Mapping[str, Any]) -> None:
    for key, value in table.items():
        is_set = value and value != "never"
        if key not in RESTRICTING_KEYS and is_set and _SOUNDS_RESTRICTING.match(key):
            raise BadEntry(
                f"{key!r} looks like a restriction, which this host cannot follow. "
                "Remove it, and choose tools with includeTools or excludeTools."
            )


def names(table: Mapping[str, Any], key: str, fields: Fields, prefix: str = "") -> list[str]:
    items = fields.items(prefix + key, table.get(key))
    return [fields.literal(f"each item of {prefix}{key}", name).strip() for name in items]


def tool_names(table: Mapping[str, Any], key: str, fields: Fields, prefix: str = "") -> list[str]:
    rules = names(table, key, fields, prefix)
    return [fields.text(prefix + key, without_arguments(rule)) for rule in rules]


def without_arguments(rule: str) -> str:
    """A rule for some calls, such as `read(path)`, is taken to be for all of the tool's."""
    return rule.partition("(")[0].strip()


def prefixes(server: str, *forms: str) -> tuple[str, ...]:
    """Each of `forms`, filled in with each spelling of the server's name."""
    spellings = (server, legal(server))
    return tuple(dict.fromkeys(form.format(name) for form in forms for name in spellings))


def section(document: Mapping[str, Any], key: str, fields: Fields) -> dict[str, Any]:
    """The object under `key`. Any other type of value is another host's, and gives `{}`."""
    return fields.table(key, document[key]) if isinstance(document.get(key), Mapping) else {}


def is_among(server: str, listed: list[str]) -> bool:
    """Whether a list that forbids servers has this server's name, in any spelling or case."""
    return bool({folded(server), folded(legal(server))} & set(map(folded, listed)))
