"""This module escapes text from servers, models and files, so a terminal will not act on it.

Each character is escaped on its own, so streamed text may be passed in pieces of any size.
"""

import re
import unicodedata

_UNUSUAL = re.compile(r"[^\n -~]")
# The Unicode categories to escape: controls, invisible formatting such as bidi overrides, lone
# surrogates, and line and paragraph separators.
_ACTIVE = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})
# These are in those categories, but ordinary text and emoji need them.
_PART_OF_PROSE = "\t\N{ZERO WIDTH JOINER}\N{ZERO WIDTH NON-JOINER}"


def inert(text: str) -> str:
    """`text`, with whatever a terminal would act on written as an escape: `\\x1b`."""

    def show(match: re.Match[str]) -> str:
        char = match[0]
        active = unicodedata.category(char) in _ACTIVE and char not in _PART_OF_PROSE
        return ascii(char)[1:-1] if active else char

    return _UNUSUAL.sub(show, text.replace("\r\n", "\n"))


def exact(text: str) -> str:
    """Like `inert`, but every invisible character is escaped. For text that the user approves."""

    def show(match: re.Match[str]) -> str:
        char = match[0]
        name = unicodedata.name(char, "")
        blank = any(word in name for word in ("VARIATION SELECTOR", "FILLER", "JOINER", "BLANK"))
        return char if char.isprintable() and not blank else ascii(char)[1:-1]

    return _UNUSUAL.sub(show, text)


def one_line(text: str, limit: int = 200) -> str:
    """Like `inert`, with the text joined into one line and cut to `limit` characters."""
    line = " ".join(text.split(maxsplit=limit))
    return inert(line if len(line) <= limit else f"{line[: limit - 3]}...")


def count(number: int, noun: str) -> str:
    """A number with its noun, such as "1 tool" or "1,200 tools"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
