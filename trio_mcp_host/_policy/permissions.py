"""`allowed_tools` and `disallowed_tools`, as clauses.

A rule matches the pair of server and tool, and not the joined string: `mcp__s__*` says nothing of
the server `s__x`. So each rule is first read as a pattern for one server's tools.
"""

import functools
import re
from collections.abc import Collection, Iterator
from typing import Literal, TypeAlias, get_args

import attrs

from .._errors import ConfigError
from .._tools.info import ToolInfo
from .._tools.names import could_belong_to, prefixes_of
from .._tools.view import View
from .patterns import RuleList, matches
from .policy import Clause, Policy, Verdict, whole_server

PermissionMode: TypeAlias = Literal[
    "default", "acceptEdits", "plan", "bypassPermissions", "dontAsk"
]


def check_mode(mode: object) -> None:
    if mode not in get_args(PermissionMode):
        choices = ", ".join(get_args(PermissionMode))
        raise ConfigError(f"permission_mode is {mode!r}; it must be one of {choices}")


@attrs.frozen(cache_hash=True)
class Denials(Clause):
    """Hides each tool that a rule names. A local tool is hidden only by its exact name."""

    rules: frozenset[str]

    def judge(self, tool: ToolInfo) -> Verdict:
        if not tool.server:
            return Verdict.HIDE if tool.name in self.rules else Verdict.ALLOW
        if tool.name in self.rules or any(matches(r, tool.name) for r in _spanning(self.rules)):
            return Verdict.HIDE
        return _denials_for(self.rules, tool.server).judge(tool)

    def hides_all_of(self, server: str) -> bool:
        return self.judge(whole_server(server)) is Verdict.HIDE


@attrs.frozen
class Reserved(Clause):
    """Hides a tool that the host calls for its own purposes, such as the permission prompt tool."""

    name: str

    def judge(self, tool: ToolInfo) -> Verdict:
        names = tool.name, *(prefix + tool.tool for prefix in prefixes_of(tool.server))
        return Verdict.HIDE if self.name in names else Verdict.ALLOW


@attrs.frozen(cache_hash=True)
class Allowances(Clause):
    """Allows local tools, and each tool that a rule names. The others get `otherwise`."""

    rules: frozenset[str]
    otherwise: Verdict

    @property
    def can_hide(self) -> bool:
        return self.otherwise is Verdict.HIDE

    def judge(self, tool: ToolInfo) -> Verdict:
        if not tool.server or tool.name in self.rules:
            return Verdict.ALLOW
        return _allowances_for(self.rules, tool.server, self.otherwise).judge(tool)

    def hides_all_of(self, server: str) -> bool:
        named = (_readings(rule, server) or could_belong_to(rule, server) for rule in self.rules)
        return self.can_hide and not any(named)

    def among(self, servers: Collection[str]) -> "Allowances":
        return attrs.evolve(self, rules=self.rules.difference(self.problems(servers)))

    def problems(self, servers: Collection[str]) -> dict[str, str]:
        """What is wrong with each rule that allows nothing, since its sense is unclear."""
        problems = {}
        for rule in sorted(self.rules):
            meant = [server for server in servers if _readings(rule, server)]
            if len(meant) > 1:
                names = " or ".join(map(repr, sorted(meant, key=len)))
                problems[rule] = f"{rule!r} could mean server {names}; rename one of them"
            elif _spans_servers(rule) and not meant:
                problems[rule] = f"{rule!r} names no server; write mcp__<server>__* for each"
        return problems

    def check(self, servers: Collection[str]) -> None:
        for problem in self.problems(servers).values():
            raise ConfigError(f"allowed_tools: {problem}")


def doubts(policy: Policy, tools: View, servers: Collection[str]) -> Iterator[str]:
    """A warning for each rule in `policy` that does not do what it seems meant to."""
    for clause in policy.clauses:
        if isinstance(clause, Allowances):
            for problem in clause.problems(servers).values():
                yield f"allowed_tools: {problem}. Until then it allows nothing"
        elif isinstance(clause, Denials):
            for rule in sorted(clause.rules):
                if _is_misspelt(rule, tools, servers):
                    yield f"disallowed_tools: {rule!r} matches no tool, so it denies nothing"


def _readings(rule: str, server: str) -> list[str]:
    """The rule as a pattern for the tools of `server`, if it can be read as one."""
    return [
        "*" if f"{rule}__" == prefix else rule.removeprefix(prefix)
        for prefix in prefixes_of(server)
        if f"{rule}__" == prefix or (rule.startswith(prefix) and rule != prefix)
    ]


def _spans_servers(rule: str) -> bool:
    """Whether the rule's wildcard stands where the server's name goes, as in `mcp__*`."""
    before, star, _ = rule.partition("*")
    if not star:
        return False
    return "mcp__".startswith(before) or (before.startswith("mcp__") and "__" not in before[5:])


@functools.lru_cache(maxsize=1024)
def _spanning(rules: frozenset[str]) -> tuple[str, ...]:
    return tuple(filter(_spans_servers, rules))


def _rule_list(rules: list[tuple[str, Verdict]], prefixes: tuple[str, ...] = ("",)) -> RuleList:
    return RuleList(tuple(rules), prefixes, covers_server=True, ignores_case=False)


@functools.lru_cache(maxsize=1024)
def _denials_for(rules: frozenset[str], server: str) -> Policy:
    own = [(pattern, Verdict.HIDE) for rule in rules for pattern in _readings(rule, server)]
    spanning = [(rule, Verdict.HIDE) for rule in _spanning(rules)]
    lists = _rule_list(own), _rule_list(spanning, prefixes_of(server))
    return Policy(tuple(each for each in lists if each.rules))


@functools.lru_cache(maxsize=1024)
def _allowances_for(rules: frozenset[str], server: str, otherwise: Verdict) -> RuleList:
    own = [(pattern, Verdict.ALLOW) for rule in rules for pattern in _readings(rule, server)]
    return _rule_list([("*", otherwise), *own])


def _is_misspelt(rule: str, tools: View, servers: Collection[str]) -> bool:
    if not rule.startswith("mcp__"):  # Rules such as "Bash" come from other hosts.
        return any(rule in its.by_original_name for its in tools.by_server.values())
    if _spans_servers(rule) or rule in tools:
        return False
    for server in servers:
        for pattern in _readings(rule, server):
            its = tools.by_server.get(server)
            line = ".*".join(map(re.escape, pattern.split("*")))
            if not its or re.search(f"\n{line}\n", its.spellings):
                return False
    return True
