"""Reads deny rules for skills in Claude Code's forms: `Skill`, `Skill(name)`, `Skill(name *)`."""

import functools
import re
from collections.abc import Iterable

from .patterns import matches

_RULE = re.compile(r"(?:^|[,|\s])skills?\s*(?:\(([^)]*)\)?|(?=$|[,|\s]))", re.IGNORECASE)


def is_skill_rule(rule: str) -> bool:
    return bool(_RULE.search(rule))


def denies_skill(rules: frozenset[str], names: Iterable[str]) -> bool:
    """Whether one of the deny `rules` is about the skill that has these names.

    As with tools, a denial is read broadly. Case does not matter, and neither does the name of a
    plugin or a server before the skill's name. A rule with arguments denies all calls of the skill.
    """
    spellings = [_folded(each) for name in names for each in (name, name.rpartition(":")[2])]
    return any(matches(pattern, name) for pattern in _patterns(rules) for name in spellings)


@functools.lru_cache(maxsize=1024)
def _patterns(rules: frozenset[str]) -> frozenset[str]:
    """Return a pattern for each way to read the skills' names in `rules`."""
    patterns = set()
    for given in (
        name for rule in rules for inner in _RULE.findall(rule) for name in inner.split(",")
    ):
        name = _folded(given).strip(" /'\"").removeprefix("skill:") or "*"
        first = name.split()[0]
        patterns |= {name, name.removesuffix(" *"), first, first.removesuffix(":*")}
        if name.endswith(" *"):
            patterns.add(f"{first}:*")  # `first` may be a plugin, whose skills are `first:name`.
    return frozenset(patterns)


def _folded(name: str) -> str:
    return name.casefold().replace("_", "-")
