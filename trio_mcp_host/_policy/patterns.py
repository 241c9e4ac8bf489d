"""Matching a tool's names against patterns. Every rule, from a file or an option, ends up here."""

import fnmatch
import functools
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence

import attrs

from .._tools.info import ToolInfo
from .._tools.names import issued_part, spellings
from .meaning import Reading, explain, is_whole, readings, tools_meant
from .policy import Clause, Verdict, whole_server


def folded(name: str) -> str:
    """For rules that forbid, so that a slip in the case of a name does not quietly undo one."""
    return unicodedata.normalize("NFKC", name).casefold()


def matches(pattern: str, text: str, *, question_mark: bool = False) -> bool:
    """Only `*` is special, and with `question_mark` a `?` stands for any one character."""
    if "*" in pattern or question_mark:
        return bool(_compile(pattern, question_mark)(text))
    return pattern == text


@functools.lru_cache(maxsize=4096)
def _compile(pattern: str, question_mark: bool) -> Callable[[str], object]:
    literal = r"\[" if question_mark else r"[\[?]"
    return re.compile(fnmatch.translate(re.sub(literal, r"[\g<0>]", pattern))).match


@attrs.frozen
class RuleList(Clause):
    """Patterns for the tools of one server. The last to match decides, and none means `ALLOW`.

    A pattern is matched against each of `prefixes` followed by the tool's name, since hosts join
    a server's name to a tool's in different ways. Unless the list `covers_server`, it says nothing
    about resources and prompts.
    """

    rules: tuple[tuple[str, Verdict], ...]
    prefixes: tuple[str, ...] = ("",)
    covers_server: bool = attrs.field(default=False, kw_only=True)
    ignores_case: bool = attrs.field(default=True, kw_only=True)
    question_mark: bool = attrs.field(default=False, kw_only=True)
    # For each rule of a file that restricts: its index, and what else it may mean.
    other_readings: tuple[tuple[int, tuple[Reading, ...]], ...] = attrs.field(
        default=(), kw_only=True
    )
    # For each rule that matches no tool: its index, and the tools that it is taken for.
    taken_for: tuple[tuple[int, frozenset[str]], ...] = attrs.field(default=(), kw_only=True)
    origin: str = attrs.field(default="", kw_only=True, eq=False)  # The file, for warnings.

    def judge(self, tool: ToolInfo) -> Verdict:
        deciding = self._deciding(tool)
        return Verdict.ALLOW if deciding is None else self.rules[deciding][1]

    def hides_all_of(self, server: str) -> bool:
        deciding = self._deciding(whole_server(server))
        return deciding is not None and all(v is Verdict.HIDE for _, v in self.rules[deciding:])

    def with_readings(self, server: str, servers: frozenset[str], origin: str) -> "RuleList":
        """The list, with what its restrictions may mean for `server`, which is one of `servers`."""
        found = tuple(
            (index, tuple(sorted(its)))
            for index, (rule, verdict) in enumerate(self.rules)
            if verdict is not Verdict.ALLOW and (its := readings(rule, servers).get(server))
        )
        return attrs.evolve(self, other_readings=found, origin=origin)

    def for_tools(self, tools: Sequence[ToolInfo]) -> "RuleList":
        taken_for = tuple((index, frozenset(meant)) for index, _, meant in self._unmatched(tools))
        return attrs.evolve(self, taken_for=taken_for)

    def warnings(self, tools: Sequence[ToolInfo]) -> Iterator[str]:
        for index, its, meant in self._unmatched(tools):
            rule, server = self.rules[index][0], tools[0].server
            if meant:
                yield f"{self.origin}: {explain(rule, server, None if is_whole(its) else meant)}"
            elif any(reading.names_server for reading in its):
                yield f"{self.origin}: {rule!r} matches no tool of {server!r}, so it does nothing"

    def _unmatched(
        self, tools: Sequence[ToolInfo]
    ) -> Iterator[tuple[int, tuple[Reading, ...], list[str]]]:
        """Each restriction that matches none of `tools`, its readings, and the tools it means."""
        if not (self.other_readings and tools):
            return
        names = {tool.tool for tool in tools}
        spelt = {spelling for tool in tools for spelling in self._spellings(tool)}
        for index, its in self.other_readings:
            if not self._matches_any(self._spell(self.rules[index][0]), spelt):
                yield index, its, sorted(names) if is_whole(its) else tools_meant(its, names)

    def _spell(self, name: str) -> str:
        return folded(name) if self.ignores_case else name

    def _spellings(self, tool: ToolInfo) -> set[str]:
        return {self._spell(p + name) for p in self.prefixes for name in spellings(tool)}

    def _matches_any(self, pattern: str, names: set[str]) -> bool:
        if "*" not in pattern and "?" not in pattern:
            return pattern in names
        return any(matches(pattern, name, question_mark=self.question_mark) for name in names)

    def _deciding(self, tool: ToolInfo) -> int | None:
        """The index of the last rule that matches."""
        if not (tool.tool or self.covers_server):
            return None
        # A rule that allows must name the tool itself. Any spelling counts for one that restricts,
        # even a spelling to which another tool has the better claim.
        exact = {p + name for p in self.prefixes for name in (tool.tool, issued_part(tool))}
        loose = self._spellings(tool)
        meant = [index for index, tools in self.taken_for if tool.tool in tools]
        if self.covers_server:
            meant += [index for index, its in self.other_readings if is_whole(its)]
        for index in reversed(range(len(self.rules))):
            pattern, verdict = self.rules[index]
            pattern, names = (
                (pattern, exact) if verdict is Verdict.ALLOW else (self._spell(pattern), loose)
            )
            if index in meant or self._matches_any(pattern, names):
                return index
        return None
