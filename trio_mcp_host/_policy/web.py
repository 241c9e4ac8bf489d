"""Reads the rules for `WebSearch` and `WebFetch`, the only local tools that need an allow rule.

A rule such as `WebFetch(domain:example.com)` depends on a call's URL, but a clause sees only a
tool. So a call of `WebFetch` is judged as `at_domain(tool, host)`, a copy of the tool that carries
the URL's domain.
"""

import functools
import re
from collections.abc import Collection

import attrs

from .._errors import ConfigError
from .._tools.info import ToolInfo
from .meaning import is_same_name, without_arguments
from .patterns import matches
from .policy import Clause, Verdict

SEARCH, FETCH = WEB_TOOLS = "WebSearch", "WebFetch"

# The last label must start with a letter, which excludes IP addresses. An address has so many
# spellings that no rule could cover them all.
DOMAIN = r"(?:[a-z0-9_-]{1,63}\.)+[a-z][a-z0-9-]{0,62}"
_DOMAIN_RULE = re.compile(rf"{FETCH}\(domain: *(?ai:(\*|(?:\*\.)?{DOMAIN})\.?) *\)")
# Finds each rule in a string that has several, such as "Bash, WebFetch(domain:example.com)".
_RULE = re.compile(r"[^\s,|(]+(?:\s*\([^)]*\)?)?")


def host_of(url: object) -> str | None:
    """Return a URL's domain, or `None` if parsers could disagree about such a URL."""
    if not isinstance(url, str) or not url.isprintable() or " " in url:
        return None
    found = re.match(rf"(?ai)https?://({DOMAIN})\.?(:\d{{1,5}})?([/?#]|$)", url)
    return found[1].lower() if found else None


def at_domain(tool: ToolInfo, host: str) -> ToolInfo:
    return attrs.evolve(tool, extra={"domain": host})


def is_web(tool: ToolInfo) -> bool:
    return not tool.server and tool.name in WEB_TOOLS


def allows(rules: Collection[str], tool: ToolInfo) -> bool:
    """Whether an allow rule names the tool, or matches the domain that `at_domain` gave it."""
    host = tool.extra.get("domain")
    patterns = filter(None, map(_domain_in, rules))
    return tool.name in rules or bool(host and any(matches(each, host) for each in patterns))


def offers(rules: Collection[str], tool: ToolInfo) -> bool:
    """Like `allows`, but a rule for one domain is enough for the tool itself to be offered."""
    if tool.name == FETCH and "domain" not in tool.extra:
        return FETCH in rules or any(map(_domain_in, rules))
    return allows(rules, tool)


def restricts(rules: frozenset[str], tool: ToolInfo) -> bool:
    """Whether one of these deny or ask rules covers the tool.

    A rule for a domain also covers its subdomains. A rule whose arguments are not understood covers
    every call.
    """
    host = tool.extra.get("domain", "")
    patterns = _restricted_domains(rules, tool.name)
    return any(matches(each, host) or matches(f"*.{each}", host) for each in patterns)


@functools.lru_cache(maxsize=256)
def _restricted_domains(rules: frozenset[str], name: str) -> frozenset[str]:
    """Return the domain patterns in the rules for the tool `name`. `*` stands for every call."""
    parts = (part for rule in rules for part in (rule, *_RULE.findall(rule)))
    return frozenset(
        _domain_in(part) or "*"
        for part in parts
        if is_same_name(tool := without_arguments(part), name) or matches(tool, name)
    )


def _domain_in(rule: str) -> str | None:
    return found[1].lower() if (found := _DOMAIN_RULE.fullmatch(rule)) else None


def check_rules(option: str, rules: Collection[str], tools: Collection[str]) -> None:
    """Raise `ConfigError` if a rule for one of `tools` has arguments other than a valid domain."""
    for rule in rules:
        if without_arguments(rule) in tools and rule not in tools and not _domain_in(rule):
            raise ConfigError(
                f"{option}: {rule!r} cannot be followed; write {SEARCH}, {FETCH}, or with an "
                f"ASCII name {FETCH}(domain:example.com) or {FETCH}(domain:*.example.com)"
            )


@attrs.frozen
class WebRestriction(Clause):
    """Gives `verdict` to the web tools that a settings file's `rules` cover."""

    rules: frozenset[str]
    verdict: Verdict
    why: str

    @property
    def can_hide(self) -> bool:
        return self.verdict is Verdict.HIDE

    @property
    def reason(self) -> str:
        return self.why

    def judge(self, tool: ToolInfo) -> Verdict:
        return self.verdict if is_web(tool) and restricts(self.rules, tool) else Verdict.ALLOW
