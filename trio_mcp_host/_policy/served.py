"""Lets a gateway's rules name a tool as its clients see it.

A client sees `db__query` where the host has `mcp__db__query`. The served name may also have a
prefix in place of the server's name, or be shortened (`_tools/served.py`). Clauses with `as_served`
accept both spellings. Their rules already start with `mcp__`, and are translated here to issued
names before they are used.
"""

from collections.abc import Iterator

import attrs

from .._tools.served import Prefixes, find_served, served_name, with_servers_name
from .._tools.view import ToolView
from .._values import closest
from .permissions import Allowances, Denials, KnownTools
from .policy import Clause, Policy, Verdict

_ISSUED = "mcp__"


def has_served_rules(policy: Policy) -> bool:
    return any(isinstance(c, Allowances | Denials) and c.as_served for c in policy.clauses)


def respelt(policy: Policy, tools: ToolView, prefixes: Prefixes) -> Policy:
    """Return `policy` with the served names in its rules translated to issued names."""

    def rule(given: str) -> str:
        name = given.removeprefix(_ISSUED)
        if given not in tools and "*" not in name and (tool := find_served(name, tools, prefixes)):
            return tool.name
        return _ISSUED + with_servers_name(name, prefixes) if name != given else given

    def clause(given: Clause) -> Clause:
        if isinstance(given, Allowances | Denials) and given.as_served:
            return attrs.evolve(given, rules=frozenset(map(rule, given.rules)))
        return given

    return Policy(tuple(map(clause, policy.clauses)))


def unmatched_allowances(policy: Policy, listed: KnownTools, prefixes: Prefixes) -> Iterator[str]:
    """Yield a warning for each of a gateway's allow rules that matches no tool.

    `policy` must have been through `respelt`.
    """
    for clause in policy.clauses:
        if isinstance(clause, Allowances) and clause.as_served:
            for rule in sorted(clause.among(listed.servers).rules):
                if problem := _problem(rule, listed, prefixes):
                    yield f"allowed_tools: {rule.removeprefix(_ISSUED)!r} {problem}"


def _problem(rule: str, listed: KnownTools, prefixes: Prefixes) -> str | None:
    """Say why an allow rule matches nothing, or return `None` if it matches or may yet match."""
    alone, name = Allowances(frozenset({rule}), Verdict.HIDE), rule.removeprefix(_ISSUED)
    lists = listed.tools.by_server
    if rule in listed.tools:
        return None
    if not (servers := [server for server in listed.servers if not alone.hides_all_of(server)]):
        what, meant = (
            "server",
            closest(name.partition("__")[0], [*listed.servers, *prefixes.values()]),
        )
    elif not all(map(lists.get, servers)):  # A server's tools may not be known yet.
        return None
    else:
        tools = [tool for server in servers for tool in lists[server]]
        if any(alone.judge(tool) is Verdict.ALLOW for tool in tools):
            return None
        what, meant = "tool", closest(name, (served_name(tool, prefixes) for tool in tools))
    return f"names no {what}, so it allows nothing" + (
        f". Did you mean {meant!r}?" if meant else ""
    )
