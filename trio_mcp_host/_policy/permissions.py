"""Turns `allowed_tools`, `disallowed_tools` and a subagent's `tools` into clauses.

A rule is matched against the pair of server and tool, and not against the joined name. Otherwise
`mcp__s__*` would also allow the tools of a server named `s__x`. So each rule is first turned into a
pattern for one server's tools.

An allow rule must be exact. A deny rule that matches nothing is given the meaning that `meaning.py`
finds for it.
"""

import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Literal, NamedTuple, TypeAlias, get_args

import attrs

from .._errors import ConfigError
from .._tools.info import ToolInfo
from .._tools.names import could_belong_to, legal, prefixes_of
from .._tools.view import ToolView
from . import web
from .meaning import Reading, explain, is_whole, local_tool_meant, readings, tools_meant
from .patterns import RuleList, matches
from .policy import Clause, Policy, Verdict, whole_server

PermissionMode: TypeAlias = Literal[
    "default", "acceptEdits", "plan", "bypassPermissions", "dontAsk"
]
"""How a conversation treats the calls that no rule denies.

- "default": `allowed_tools` allows a call, and `can_use_tool` is asked about the others.
- "acceptEdits": the same as "default".
- "plan": like "default", but every tool without `readOnlyHint` is denied.
- "bypassPermissions": every call is allowed, unless its tool needs a person.
- "dontAsk": like "default", but a call is denied where somebody would be asked.
"""


def check_mode(mode: object) -> None:
    if mode not in get_args(PermissionMode):
        choices = ", ".join(get_args(PermissionMode))
        raise ConfigError(f"permission_mode is {mode!r}; it must be one of {choices}")


@attrs.frozen(cache_hash=True)
class Denials(Clause):
    """Hides each tool that a rule names. This is `disallowed_tools`."""

    rules: frozenset[str]
    # What misspelt rules were taken for, as set by `interpreted`: pairs of a server and a tool's
    # original name, with `None` for the whole server.
    meant: frozenset[tuple[str, str | None]] = frozenset()
    as_served: bool = False  # Whether a rule may spell a tool as a gateway does; see `served.py`.

    def judge(self, tool: ToolInfo) -> Verdict:
        if web.is_web(tool):
            return Verdict.HIDE if web.restricts(self.rules, tool) else Verdict.ALLOW
        if not tool.server:
            is_named = tool.name in self.rules or tool.name in _local_tools(self.rules)
            return Verdict.HIDE if is_named else Verdict.ALLOW
        if (tool.server, tool.tool) in self.meant or (tool.server, None) in self.meant:
            return Verdict.HIDE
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
    """Allows each tool that a rule names, and gives the other tools the verdict `otherwise`.

    This is `allowed_tools`. Local tools are allowed without a rule, except for the web tools.
    """

    rules: frozenset[str]
    otherwise: Verdict
    as_served: bool = False  # As in `Denials`.

    @property
    def can_hide(self) -> bool:
        return self.otherwise is Verdict.HIDE

    def judge(self, tool: ToolInfo) -> Verdict:
        if web.is_web(tool):
            return Verdict.ALLOW if web.allows(self.rules, tool) else self.otherwise
        if not tool.server or tool.name in self.rules:
            return Verdict.ALLOW
        return _allowances_for(self.rules, tool.server, self.otherwise).judge(tool)

    def hides_all_of(self, server: str) -> bool:
        named = (
            _patterns_for(rule, server) or could_belong_to(rule, server) for rule in self.rules
        )
        return self.can_hide and not any(named)

    def among(self, servers: Collection[str]) -> "Allowances":
        return attrs.evolve(self, rules=self.rules.difference(self.problems(servers)))

    def problems(self, servers: Collection[str]) -> dict[str, str]:
        """Return a message for each rule that is ambiguous or has a wildcard for its server."""
        problems = {}
        for rule in sorted(self.rules):
            meant = [server for server in servers if _patterns_for(rule, server)]
            if len(meant) > 1:
                names = " or ".join(map(repr, sorted(meant, key=len)))
                problems[rule] = f"{rule!r} could mean server {names}; rename one of them"
            elif _spans_servers(rule) and not meant:
                problems[rule] = f"{rule!r} names no server; write mcp__<server>__* for each"
        return problems

    def check(self, servers: Collection[str]) -> None:
        for problem in self.problems(servers).values():
            raise ConfigError(f"allowed_tools: {problem}")


@attrs.frozen(cache_hash=True)
class OnlyTools(Clause):
    """Hides each tool that no rule names, including local tools. This is a subagent's `tools`.

    Here, `mcp__*` stands for the tools of every server.
    """

    rules: frozenset[str]

    def judge(self, tool: ToolInfo) -> Verdict:
        if tool.server:
            return Verdict.ALLOW if "mcp__*" in self.rules else self._allowances.judge(tool)
        is_named = web.offers(self.rules, tool) if web.is_web(tool) else tool.name in self.rules
        return Verdict.ALLOW if is_named else Verdict.HIDE

    def hides_all_of(self, server: str) -> bool:
        return "mcp__*" not in self.rules and self._allowances.hides_all_of(server)

    def among(self, servers: Collection[str]) -> "OnlyTools":
        return self if "mcp__*" in self.rules else OnlyTools(self._allowances.among(servers).rules)

    @property
    def _allowances(self) -> Allowances:
        return Allowances(self.rules, Verdict.HIDE)


class KnownTools(NamedTuple):
    """The servers and tools against which rules are checked for misspellings."""

    tools: ToolView
    servers: frozenset[str]
    # By server, the original names of the tools that a config file has removed. A rule that names
    # such a tool is spelt correctly, and must not be taken for a similar tool.
    taken_away: Mapping[str, frozenset[str]]


def has_denials(policy: Policy) -> bool:
    return any(isinstance(clause, Denials) and clause.rules for clause in policy.clauses)


def interpreted(policy: Policy, listed: KnownTools) -> Policy:
    """Return `policy` with each misspelt denial extended to the tools that it was meant for."""

    def interpret(denials: Denials) -> Denials:
        meant = frozenset(
            (server, tool)
            for rule in denials.rules
            for server, tools in _taken_for(rule, listed).items()
            for tool in ([None] if tools is None else tools)
        )
        return attrs.evolve(denials, meant=meant) if meant else denials

    return Policy(tuple(interpret(c) if isinstance(c, Denials) else c for c in policy.clauses))


def rule_warnings(policy: Policy, listed: KnownTools) -> Iterator[str]:
    """Yield a warning for each rule that is ambiguous, is misspelt or denies nothing."""
    for clause in policy.clauses:
        if isinstance(clause, Allowances):
            for problem in clause.problems(listed.servers).values():
                yield f"allowed_tools: {problem}. Until then it allows nothing"
        elif isinstance(clause, OnlyTools) and "mcp__*" not in clause.rules:
            for problem in clause._allowances.problems(listed.servers).values():
                yield f"a subagent's tools: {problem}. Until then it gives nothing"
        elif isinstance(clause, Denials):
            for rule in sorted(clause.rules):
                yield from (
                    f"disallowed_tools: {doubt}" for doubt in _warnings_for_denial(rule, listed)
                )


def _warnings_for_denial(rule: str, listed: KnownTools) -> Iterator[str]:
    if (local := local_tool_meant(rule)) and local != rule:
        yield f"{rule!r} is taken for the built-in tool {local!r}. Correct the rule, or remove it"
    taken_for = _taken_for(rule, listed)
    for server, tools in sorted(taken_for.items()):
        if tools != ():
            yield explain(rule, server, tools)
    # Warn only about `mcp__` rules. Any other rule may be for a built-in tool of another host.
    if rule.startswith("mcp__") and not _spans_servers(rule) and rule not in listed.tools:
        owners = [server for server in listed.servers if _patterns_for(rule, server)]
        if all(server in taken_for for server in owners) and set(taken_for.values()) <= {()}:
            yield f"{rule!r} matches no tool, so it denies nothing"


def _taken_for(rule: str, listed: KnownTools) -> dict[str, tuple[str, ...] | None]:
    """Return what `rule` was meant for, on each server where it matches nothing as written.

    The value is the tools' original names, which may be none, or `None` for the whole server.
    """
    found: dict[str, tuple[str, ...] | None] = {}
    if rule in listed.tools:
        return found
    for server, server_readings in readings(rule, listed.servers).items():
        tools = listed.tools.by_server.get(server)
        if is_whole(server_readings):
            if not Denials(frozenset({rule})).hides_all_of(server):
                found[server] = None
        elif tools:
            taken_away = listed.taken_away.get(server, frozenset())
            meant = _meant_among(rule, server, server_readings, tools.original_names, taken_away)
            if meant is not None:
                found[server] = meant
    return found


@functools.lru_cache(maxsize=1024)
def _meant_among(
    rule: str,
    server: str,
    server_readings: tuple[Reading, ...],
    offered: frozenset[str],
    taken_away: frozenset[str],
) -> tuple[str, ...] | None:
    """Return the server's tools that `rule` was meant for, or `None` if it matches as written."""
    names = offered | taken_away
    patterns = _patterns_for(rule, server)
    exact = [prefix + pattern for prefix in prefixes_of(server) for pattern in patterns]
    if exact := exact or list(filter(_spans_servers, [rule])):
        spelt = (p + s for n in names for s in (n, legal(n)) for p in prefixes_of(server))
        if any(matches(pattern, name) for name in spelt for pattern in exact):
            return None
    return tuple(tools_meant(server_readings, names))


@functools.lru_cache(maxsize=1024)
def _local_tools(rules: frozenset[str]) -> frozenset[str | None]:
    return frozenset(map(local_tool_meant, rules))


def _patterns_for(rule: str, server: str) -> list[str]:
    """Return the rule as patterns for the tools of `server`; none if it is not for that server."""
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
    """Compile the deny rules that apply to one server."""
    own = [(pattern, Verdict.HIDE) for rule in rules for pattern in _patterns_for(rule, server)]
    spanning = [(rule, Verdict.HIDE) for rule in _spanning(rules)]
    lists = _rule_list(own), _rule_list(spanning, prefixes_of(server))
    return Policy(tuple(each for each in lists if each.rules))


@functools.lru_cache(maxsize=1024)
def _allowances_for(rules: frozenset[str], server: str, otherwise: Verdict) -> RuleList:
    """Compile the allow rules that apply to one server."""
    own = [(pattern, Verdict.ALLOW) for rule in rules for pattern in _patterns_for(rule, server)]
    return _rule_list([("*", otherwise), *own])
