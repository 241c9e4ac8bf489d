"""Matching a tool's names against patterns. Every rule, from a file or an option, ends up here."""

import fnmatch
import functools
import re
import unicodedata
from collections.abc import Callable

import attrs

from .._tools.info import ToolInfo
from .._tools.names import issued_part, spellings
from .policy import Clause, Verdict, whole_server


def folded(name: str) -> str:
    """For rules that forbid, so that a slip in the case of a name does not quietly undo one."""
    return unicodedata.normalize("NFKC", name).casefold()


def matches(pattern: str, text: str) -> bool:
    """Only `*` is special."""
    return bool(_compile(pattern)(text)) if "*" in pattern else pattern == text


@functools.lru_cache(maxsize=4096)
def _compile(pattern: str) -> Callable[[str], object]:
    return re.compile(fnmatch.translate(re.sub(r"[\[?]", r"[\g<0>]", pattern))).match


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

    def judge(self, tool: ToolInfo) -> Verdict:
        deciding = self._deciding(tool)
        return Verdict.ALLOW if deciding is None else self.rules[deciding][1]

    def hides_all_of(self, server: str) -> bool:
        deciding = self._deciding(whole_server(server))
        return deciding is not None and all(v is Verdict.HIDE for _, v in self.rules[deciding:])

    def _deciding(self, tool: ToolInfo) -> int | None:
        """The index of the last rule that matches."""
        if not (tool.tool or self.covers_server):
            return None
        # A rule that allows must name the tool itself. Any spelling counts for one that restricts,
        # even a spelling to which another tool has the better claim.
        spell = folded if self.ignores_case else str
        exact = {p + name for p in self.prefixes for name in (tool.tool, issued_part(tool))}
        loose = {spell(p + name) for p in self.prefixes for name in spellings(tool)}
        for index in reversed(range(len(self.rules))):
            pattern, verdict = self.rules[index]
            pattern, names = (
                (pattern, exact) if verdict is Verdict.ALLOW else (spell(pattern), loose)
            )
            if any(matches(pattern, name) for name in names):
                return index
        return None
