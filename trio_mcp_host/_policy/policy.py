"""A `Policy` is a set of clauses, of which the strictest wins.

So policies combine in any order, and adding one can only take rights away. A clause judges a
`ToolInfo`. That is a server's tool, or a local tool (it has no server), or `whole_server(name)`,
which stands for a server's resources and prompts.
"""

import abc
import enum
from collections.abc import Collection, Iterator, Sequence

import attrs

from .._tools.info import ToolInfo
from .._tools.names import legal


class Verdict(enum.IntEnum):
    """From the most generous to the strictest."""

    ALLOW = 0
    ASK = 1  # No rule allows the call. A hook or a person may.
    CONFIRM = 2  # Each call must be approved, whatever a rule or a `PreToolUse` hook allows.
    DENY = 3  # The caller sees the tool, and cannot call it.
    HIDE = 4  # For this caller, the tool does not exist.


def whole_server(server: str) -> ToolInfo:
    """A server's resources and prompts, as a read-only tool that only server-wide rules match."""
    name = f"mcp__{legal(server)}"
    return ToolInfo(name=name, server=server, tool="", annotations={"readOnlyHint": True})


class Clause(abc.ABC):
    """One source of verdicts. Clauses are values: equal ones give the same verdicts."""

    @abc.abstractmethod
    def judge(self, tool: ToolInfo) -> Verdict: ...

    @property
    def can_hide(self) -> bool:
        return True

    def hides_all_of(self, server: str) -> bool:
        """Whether it hides everything of `server`, whichever tools that turns out to have."""
        return False

    def among(self, servers: Collection[str]) -> "Clause":
        """The clause as it reads on a host that has these servers."""
        return self

    def for_tools(self, tools: Sequence[ToolInfo]) -> "Clause":
        """A config file's clause as it reads for a server that lists these tools."""
        return self

    def warnings(self, tools: Sequence[ToolInfo]) -> Iterator[str]:
        """What the author of a config file should hear, if its server lists these tools."""
        return iter(())

    @property
    def reason(self) -> str | None:
        """What to tell a caller of a tool that it hides, in place of "there is no such tool"."""
        return None


@attrs.frozen(cache_hash=True)
class Policy:
    """With no clauses, it allows everything."""

    clauses: tuple[Clause, ...] = ()

    def __and__(self, other: "Policy") -> "Policy":
        return Policy((*self.clauses, *other.clauses))

    def judge(self, tool: ToolInfo) -> Verdict:
        verdict = Verdict.ALLOW
        for clause in self.clauses:
            verdict = max(verdict, clause.judge(tool))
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
        """The clauses that can hide a tool. Callers that share these see the same tools."""
        return Policy(tuple(clause for clause in self.clauses if clause.can_hide))


@attrs.frozen
class ServerMarks(Clause):
    """Follows the marks with which a server keeps a tool from models, or wants calls confirmed."""

    hides_app_only: bool = True

    def judge(self, tool: ToolInfo) -> Verdict:
        if tool.app_only and self.hides_app_only:
            return Verdict.HIDE
        return Verdict.CONFIRM if tool.needs_a_person else Verdict.ALLOW


@attrs.frozen
class OnlyServers(Clause):
    """Hides every other server."""

    names: frozenset[str]

    def judge(self, tool: ToolInfo) -> Verdict:
        return Verdict.HIDE if tool.server and self.hides_all_of(tool.server) else Verdict.ALLOW

    def hides_all_of(self, server: str) -> bool:
        return server not in self.names


@attrs.frozen
class ReadOnly(Clause):
    """Plan mode."""

    can_hide = False

    def judge(self, tool: ToolInfo) -> Verdict:
        return Verdict.ALLOW if tool.read_only else Verdict.DENY
