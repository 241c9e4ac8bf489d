"""Works out which tools a misspelt deny or ask rule was meant for.

A denial that silently matches nothing leaves a dangerous tool open. So `db.drop_table` and
`mcp__db__Drop_Tables` are both taken to mean `mcp__db__drop_table`. Allow rules are never read this
way, because a wrong guess there would grant a right.

There are two steps. `readings` divides a rule into a server's name and a pattern for that server's
tools, which needs only the servers' names. `tools_meant` then compares the pattern with that one
server's tools. So the answer never depends on which other servers have connected.

These limits keep a guess from denying too much:

- A rule that matches a tool as it is written is not taken for any similar tool of that server.
- Case and separators may differ. Beyond that, one word may have one typo: a plural, or two swapped
  letters in a word of five or more. So `unlock_user` does not deny `unblock_user`.
- A rule for one of Claude Code's own tools, such as `Bash` or `Read(./.env)`, denies only a tool of
  exactly that name.
"""

import fnmatch
import functools
import re
import unicodedata
from collections.abc import Collection, Iterable
from typing import NamedTuple

from .._tools.names import legal

LOCAL_TOOLS = frozenset(
    "ToolSearch ListMcpResourcesTool ReadMcpResourceTool ReadToolOutput StructuredOutput "
    "RunCode".split()
)
# A rule for one of Claude Code's own tools says nothing about a server's tool of a similar name.
_CLAUDE_CODE_TOOLS = frozenset(
    "Agent AskUserQuestion Bash BashOutput CronCreate CronDelete CronList Edit EnterPlanMode "
    "EnterWorktree ExitPlanMode ExitWorktree Glob Grep KillBash KillShell LS LSP Monitor MultiEdit "
    "NotebookEdit NotebookRead PowerShell Read SendMessage Skill SlashCommand Task TaskCreate "
    "TaskGet TaskList TaskOutput TaskStop TaskUpdate TodoRead TodoWrite WebFetch WebSearch "
    "Workflow Write".split()
)
_MCP_PREFIX = re.compile(r"^mcp[-_:./]+", re.IGNORECASE)
# One string may hold several rules, divided as on a command line or as in a hook's matcher.
_RULE_BREAK = re.compile(r"[,|]|\s(?=mcp__)")
_WORD_BREAK = re.compile(r"(?:[^\w*?]|_)+|(?<=[a-z0-9])(?=[A-Z])")
_AGENT_RULE = re.compile(r"(?:^|[,|])\s*(?:agent|task)\s*(?:\(([^)]*)\)|(?=[,|]|$))", re.IGNORECASE)
_MAX_NAMES_SHOWN = 5
_MIN_SWAPPED_LENGTH = 5  # In a shorter word, a swap often makes a real word: `form`, `from`.
# Common words that look like a plural, or a swap, of each other.
_DIFFERENT_WORDS = [
    set(pair.split("/"))
    for pair in (
        "new/news http/https ftp/ftps field/filed trail/trial unite/untie quiet/quite angel/angle "
        "casual/causal complaint/compliant alter/later"
    ).split()
]


class Reading(NamedTuple):
    """One way to read a rule as a pattern for a server's tools. `*` is the whole server."""

    pattern: str
    names_server: bool  # If false, the rule is only a tool's name, and applies to every server.
    is_literal: bool = False  # Whether only a tool of exactly this name is meant.


def without_arguments(rule: str) -> str:
    """Return `read` for `read(path)`. A rule for some of a tool's calls restricts all of them."""
    return rule.partition("(")[0].strip()


def local_tool_meant(rule: str) -> str | None:
    """Return the local tool that a rule names, whatever its case and separators, or `None`."""
    name = without_arguments(rule)
    return next((tool for tool in LOCAL_TOOLS if is_same_name(name, tool)), None)


def agents_meant(rule: str) -> list[str]:
    """Return patterns for the subagents that a rule such as `Agent(one, other)` or `Task` names."""
    lists = (names or "*" for names in _AGENT_RULE.findall(rule))
    return [name.strip().casefold() for names in lists for name in names.split(",")]


def is_same_name(one: str, other: str) -> bool:
    """Whether two names differ at most in case and in what stands between their words."""
    return "".join(_words(one)) == "".join(_words(other)) != ""


@functools.lru_cache(maxsize=1024)
def readings(rule: str, servers: frozenset[str]) -> dict[str, tuple[Reading, ...]]:
    """Return the ways to read `rule`, for each of `servers` that it may be about."""
    found: dict[str, tuple[Reading, ...]] = {}
    while (shorter := re.sub(r"\([^()]*\)", "", rule)) != rule:
        rule = shorter
    for part in filter(None, map(str.strip, _RULE_BREAK.split(without_arguments(rule)))):
        for server, reading in _read(part, servers):
            found[server] = (*found.get(server, ()), reading)
    return found


def _read(rule: str, servers: frozenset[str]) -> list[tuple[str, Reading]]:
    """Return each (server, reading) that a single rule without arguments may stand for."""
    if rule in LOCAL_TOOLS:
        return []
    if rule in _CLAUDE_CODE_TOOLS:
        return [(server, Reading(rule, False, is_literal=True)) for server in servers]
    prefix = _MCP_PREFIX.match(rule)
    body = rule[prefix.end() :] if prefix else rule
    is_divided = "__" in body
    # Each way to cut the rule in two: a server's name, and a pattern for its tools.
    cuts = [
        (text[: gap.start()], text[gap.end() :] or "*")
        # A server's own name may begin with "mcp-", and the gateway adds a prefix of its own.
        for text in {rule, body, _MCP_PREFIX.sub("", body)}
        for gap in re.finditer(r"__|$" if is_divided else r"[-_:./ ]+|$", text)
    ]
    is_formal = bool(prefix) or is_divided  # Whether the rule is written as if it named a server.
    formal = [cut for cut in cuts if is_divided or (is_formal and cut[0] == body)]

    def named(server: str, head: str) -> bool:
        return any(fnmatch.fnmatchcase(name, head) for name in (server, legal(server)))

    def misspelt(server: str, head: str) -> bool:
        return len(server) > 4 and _is_typo(_words(head), _words(server))

    # Look for the server by its exact name, then in another style, and then with a typo.
    for among, fits in ((formal, named), (cuts, is_same_name), (formal, misspelt)):
        found = [(s, Reading(tail, True)) for head, tail in among for s in servers if fits(s, head)]
        if found:
            break
    if is_divided or (found and fits is named):
        return found
    # The rule may also be a tool's name alone, such as `drop_table`.
    return found + [(s, Reading(name, False)) for name in {rule, body} for s in servers]


def is_whole(server_readings: Iterable[Reading]) -> bool:
    """Whether one of the readings is for all of a server."""
    return any(
        reading.names_server and reading.pattern in ("*", ".*") for reading in server_readings
    )


def tools_meant(server_readings: Collection[Reading], tools: Collection[str]) -> list[str]:
    """Return the tools that fit best: by exact name, else in another style, else with a typo."""
    if same := [reading.pattern for reading in server_readings if reading.pattern in tools]:
        return sorted(set(same))
    patterns = [_words(r.pattern.replace(".*", "*")) for r in server_readings if not r.is_literal]
    listed = [(tool, _words(tool)) for tool in tools] if patterns else []
    for fits in (_has_same_words, _is_typo):
        if found := [tool for tool, words in listed if any(fits(p, words) for p in patterns)]:
            return sorted(found)
    return []


def explain(rule: str, server: str, tools: Collection[str] | None) -> str:
    """Word the warning that a rule was taken for `tools`, or for the whole server if `None`."""
    meant = "all"
    if tools is not None:
        meant = ", ".join(repr(tool[:100]) for tool in sorted(tools)[:_MAX_NAMES_SHOWN])
        if (more := len(tools) - _MAX_NAMES_SHOWN) > 0:
            meant += f" and {more} more"
    return (
        f"{rule!r} matches no tool as it is written, so it is taken for {meant} of server "
        f"{server!r}. Correct the rule, or remove it"
    )


@functools.lru_cache(maxsize=4096)
def _words(name: str) -> tuple[str, ...]:
    words = _WORD_BREAK.split(unicodedata.normalize("NFKC", name))
    return tuple(word.casefold() for word in words if word)


def _has_same_words(pattern: tuple[str, ...], words: tuple[str, ...]) -> bool:
    return "".join(pattern) == "".join(words) or fnmatch.fnmatchcase(
        "_".join(words), "_".join(pattern)
    )


def _is_typo(written: tuple[str, ...], words: tuple[str, ...]) -> bool:
    """Whether exactly one word differs, by a plural or by two swapped letters.

    An added, missing or changed letter does not count as a typo, because it too often makes another
    real word, as in `unlock` and `unblock`, or `mssql` and `mysql`.
    """
    if len(written) != len(words):
        return False
    differing = [pair for pair in zip(written, words, strict=True) if pair[0] != pair[1]]
    # Words with digits are excluded: `v12` and `v21` are different names.
    if len(differing) != 1 or not all(word.isalpha() for word in differing[0]):
        return False
    short, long = sorted(differing[0], key=len)
    if len(short) < 3 or {short, long} in _DIFFERENT_WORDS:
        return False
    if len(short) < len(long):
        return long in _plurals(short)
    swaps = (short[:i] + short[i + 1] + short[i] + short[i + 2 :] for i in range(len(short) - 1))
    return len(short) >= _MIN_SWAPPED_LENGTH and long in swaps


def _plurals(word: str) -> tuple[str, ...]:
    if word.endswith(("s", "x", "z", "ch", "sh")):
        return (f"{word}es",)
    return (f"{word}s", f"{word[:-1]}ies") if word.endswith("y") else (f"{word}s",)
