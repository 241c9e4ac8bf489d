"""Matches a server's tools against a list of patterns.

The rules of config files and of options are all turned into a `RuleList`. Its fields cover the
differences between other hosts' rule formats, which `_config/dialects` reads.
"""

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
    """Drop case, so that a restriction still holds if it has a name in the wrong case."""
    return unicodedata.normalize("NFKC", name).casefold()


def matches(pattern: str, text: str, *, question_mark: bool = False) -> bool:
    """Whether `text` fits `pattern`. Only `*` is special, and also `?` with `question_mark`."""
    if "*" in pattern or question_mark:
        return bool(_compile(pattern, question_mark)(text))
    return pattern == text


@functools.lru_cache(maxsize=4096)
def _compile(pattern: str, question_mark: bool) -> Callable[[str], object]:
    literal = r"\[" if question_mark else r"[\[?]"
    return re.compile(fnmatch.translate(re.sub(literal, r"[\g<0>]", pattern))).match


@attrs.frozen
class RuleList(Clause):
    """Patterns for the tools of one server, each with a verdict.

    The last pattern that matches decides. If none matches, the verdict is `ALLOW`.

    Attributes:
        rules: The patterns and their verdicts.
        prefixes: What may stand before a tool's name in a pattern. Hosts join a server's name to a
            tool's name in different ways, such as `mcp__db__` and `db_`.
        covers_server: Whether a pattern for all tools also applies to resources and prompts.
        ignores_case: Whether case is ignored in rules that restrict. An allow rule is always exact.
        question_mark: Whether `?` stands for any one character.
    """

    rules: tuple[tuple[str, Verdict], ...]
    prefixes: tuple[str, ...] = ("",)
    covers_server: bool = attrs.field(default=False, kw_only=True)
    ignores_case: bool = attrs.field(default=True, kw_only=True)
    question_mark: bool = attrs.field(default=False, kw_only=True)
    # Set by `with_readings`: the index of each rule that restricts, and the ways to read that rule.
    other_readings: tuple[tuple[int, tuple[Reading, ...]], ...] = attrs.field(
        default=(), kw_only=True
    )
    # Set by `for_tools`: the index of each rule that matches no tool, and the tools that it means.
    taken_for: tuple[tuple[int, frozenset[str]], ...] = attrs.field(default=(), kw_only=True)
    origin: str = attrs.field(default="", kw_only=True, eq=False)  # The file, for warnings.

    def judge(self, tool: ToolInfo) -> Verdict:
        deciding = self._deciding(tool)
        return Verdict.ALLOW if deciding is None else self.rules[deciding][1]

    def hides_all_of(self, server: str) -> bool:
        deciding = self._deciding(whole_server(server))
        return deciding is not None and all(v is Verdict.HIDE for _, v in self.rules[deciding:])

    def with_readings(self, server: str, servers: frozenset[str], origin: str) -> "RuleList":
        """Return the list with the ways to read its restrictions for `server`; see `meaning.py`."""
        found = tuple(
            (index, tuple(sorted(server_readings)))
            for index, (rule, verdict) in enumerate(self.rules)
            if verdict is not Verdict.ALLOW
            and (server_readings := readings(rule, servers).get(server))
        )
        return attrs.evolve(self, other_readings=found, origin=origin)

    def for_tools(self, tools: Sequence[ToolInfo]) -> "RuleList":
        taken_for = tuple((index, frozenset(meant)) for index, _, meant in self._unmatched(tools))
        return attrs.evolve(self, taken_for=taken_for)

    def warnings(self, tools: Sequence[ToolInfo]) -> Iterator[str]:
        for index, server_readings, meant in self._unmatched(tools):
            rule, server = self.rules[index][0], tools[0].server
            if meant:
                taken_for = None if is_whole(server_readings) else meant
                yield f"{self.origin}: {explain(rule, server, taken_for)}"
            elif any(reading.names_server for reading in server_readings):
                yield f"{self.origin}: {rule!r} matches no tool of {server!r}, so it does nothing"

    def _unmatched(
        self, tools: Sequence[ToolInfo]
    ) -> Iterator[tuple[int, tuple[Reading, ...], list[str]]]:
        """Yield each restriction that matches no tool: its index, readings and intended tools."""
        if not (self.other_readings and tools):
            return
        names = {tool.tool for tool in tools}
        spelt = {spelling for tool in tools for spelling in self._spellings(tool)}
        for index, server_readings in self.other_readings:
            if not self._matches_any(self._spell(self.rules[index][0]), spelt):
                if is_whole(server_readings):
                    yield index, server_readings, sorted(names)
                else:
                    yield index, server_readings, tools_meant(server_readings, names)

    def _spell(self, name: str) -> str:
        return folded(name) if self.ignores_case else name

    def _spellings(self, tool: ToolInfo) -> set[str]:
        return {self._spell(p + name) for p in self.prefixes for name in spellings(tool)}

    def _matches_any(self, pattern: str, names: set[str]) -> bool:
        if "*" not in pattern and "?" not in pattern:
            return pattern in names
        return any(matches(pattern, name, question_mark=self.question_mark) for name in names)

    def _deciding(self, tool: ToolInfo) -> int | None:
        """Return the index of the last rule that matches, or `None`."""
        if not (tool.tool or self.covers_server):
            return None
        # An allow rule must have the tool's original or issued name. A restriction matches any
        # spelling, even if that spelling is also the name of another tool.
        exact = {p + name for p in self.prefixes for name in (tool.tool, issued_part(tool))}
        loose = self._spellings(tool)
        meant = [index for index, tools in self.taken_for if tool.tool in tools]
        if self.covers_server:
            meant += [
                index for index, server_readings in self.other_readings if is_whole(server_readings)
            ]
        for index in reversed(range(len(self.rules))):
            pattern, verdict = self.rules[index]
            pattern, names = (
                (pattern, exact) if verdict is Verdict.ALLOW else (self._spell(pattern), loose)
            )
            if index in meant or self._matches_any(pattern, names):
                return index
        return None
