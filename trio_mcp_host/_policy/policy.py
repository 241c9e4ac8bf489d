"""Defines `Policy`, a set of clauses that each give a tool a verdict. The strictest verdict wins.

So policies can be combined in any order, and adding a clause can only take rights away.

A clause judges a `ToolInfo`, which is one of three things: a server's tool, a local tool (its
`server` is empty), or `whole_server(name)`, which stands for a server's resources and prompts.
"""

import abc
import enum
from collections.abc import Collection, Iterator, Sequence

import attrs

from .._tools.info import ToolInfo
from .._tools.names import legal


class Verdict(enum.IntEnum):
    """What a caller may do with a tool, from the most generous verdict to the strictest."""

    ALLOW = 0
    ASK = 1  # No rule allows the call. A hook or a person may.
    CONFIRM = 2  # Each call must be approved, whatever a rule or a `PreToolUse` hook allows.
    DENY = 3  # The caller sees the tool, and cannot call it.
    HIDE = 4  # For this caller, the tool does not exist.


def whole_server(server: str) -> ToolInfo:
    """Make a read-only tool that stands for a server's resources and prompts.

    It has no name of its own, so only rules for the whole server match it.
    """
    name = f"mcp__{legal(server)}"
    return ToolInfo(name=name, server=server, tool="", annotations={"readOnlyHint": True})


class Clause(abc.ABC):
    """One source of verdicts, such as `allowed_tools` or a config file's rules.

    Clauses are used as keys of caches, so they must be hashable, and equal clauses must give the
    same verdicts.
    """

    # Whether it may name servers or tools. Such names are resolved against those of the host.
    has_names = True

    @abc.abstractmethod
    def judge(self, tool: ToolInfo) -> Verdict: ...

    @property
    def can_hide(self) -> bool:
        """Whether `judge` ever returns `HIDE`."""
        return True

    def hides_all_of(self, server: str) -> bool:
        """Whether it hides everything of `server`, whichever tools that turns out to have."""
        return False

    def among(self, servers: Collection[str]) -> "Clause":
        """Return the clause without the rules that are ambiguous on a host with these servers."""
        return self

    def for_tools(self, tools: Sequence[ToolInfo]) -> "Clause":
        """Return a config file's clause with its misspelt rules resolved against these tools."""
        return self

    def warnings(self, tools: Sequence[ToolInfo]) -> Iterator[str]:
        """Yield a warning for each restriction in a config file that matches none of `tools`."""
        return iter(())

    @property
    def reason(self) -> str | None:
        """What to tell someone who calls a hidden tool, in place of "there is no such tool"."""
        return None


@attrs.frozen(cache_hash=True)
class Policy:
    """Clauses that all apply. A policy with no clauses allows everything, and `&` joins two."""

    clauses: tuple[Clause, ...] = ()
    has_names: bool = attrs.field(init=False, eq=False, repr=False)
    # The last tool judged and its verdict, since one call has its tool judged several times.
    _last: list[tuple[ToolInfo | None, Verdict]] = attrs.field(
        factory=lambda: [(None, Verdict.HIDE)], init=False, eq=False, repr=False
    )

    @has_names.default
    def _any_has_names(self) -> bool:
        return any(clause.has_names for clause in self.clauses)

    def __and__(self, other: "Policy") -> "Policy":
        return Policy((*self.clauses, *other.clauses))

    def judge(self, tool: ToolInfo) -> Verdict:
        judged, verdict = self._last[0]
        if tool is not judged:
            verdict = Verdict.ALLOW
            for clause in self.clauses:
                verdict = max(verdict, clause.judge(tool))
            self._last[0] = tool, verdict
        return verdict

    def hides(self, tool: ToolInfo) -> bool:
        return self.judge(tool) is Verdict.HIDE

    def hides_all_of(self, server: str) -> bool:
        return any(clause.hides_all_of(server) for clause in self.clauses)

    def reason_to_hide(self, tool: ToolInfo) -> str | None:
        hiding = (clause for clause in self.clauses if clause.judge(tool) is Verdict.HIDE)
        return next(filter(None, (clause.reason for clause in hiding)), None)

    def among(self, servers: Collection[str]) -> "Policy":
        return Policy(tuple(clause.among(servers) for clause in self.clauses))

    def hiding(self) -> "Policy":
        """Return the clauses that can hide a tool. Callers that share these see the same tools."""
        return Policy(tuple(clause for clause in self.clauses if clause.can_hide))


@attrs.frozen
class ServerMarks(Clause):
    """Follows a tool's `_meta`, which can keep it from models or ask for calls to be confirmed."""

    hides_app_only: bool = True
    has_names = False

    def judge(self, tool: ToolInfo) -> Verdict:
        if tool.app_only and self.hides_app_only:
            return Verdict.HIDE
        return Verdict.CONFIRM if tool.needs_a_person else Verdict.ALLOW


@attrs.frozen
class OnlyServers(Clause):
    """Hides the tools of every server that is not in `names`."""

    names: frozenset[str]

    def judge(self, tool: ToolInfo) -> Verdict:
        return Verdict.HIDE if tool.server and self.hides_all_of(tool.server) else Verdict.ALLOW

    def hides_all_of(self, server: str) -> bool:
        return server not in self.names


@attrs.frozen
class ReadOnly(Clause):
    """Denies every tool that is not read-only. This is plan mode."""

    can_hide = False

    def judge(self, tool: ToolInfo) -> Verdict:
        return Verdict.ALLOW if tool.read_only else Verdict.DENY
