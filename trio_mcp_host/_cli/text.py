"""Foreign text, made fit for a terminal.

Each character is judged alone, so it makes no difference where a stream is cut into pieces.
"""

import re
import unicodedata

_UNUSUAL = re.compile(r"[^\n -~]")
# Controls; invisible formatting, such as bidi overrides; lone surrogates; other line breaks.
_ACTIVE = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})
_PART_OF_PROSE = "\t\N{ZERO WIDTH JOINER}\N{ZERO WIDTH NON-JOINER}"


def inert(text: str) -> str:
    """`text`, with whatever a terminal would act on written as an escape: `\\x1b`."""

    def show(match: re.Match[str]) -> str:
        char = match[0]
        active = unicodedata.category(char) in _ACTIVE and char not in _PART_OF_PROSE
        return ascii(char)[1:-1] if active else char

    return _UNUSUAL.sub(show, text.replace("\r\n", "\n"))


def exact(text: str) -> str:
    """Stricter than `inert`, for what the user must approve: nothing in it is invisible."""

    def show(match: re.Match[str]) -> str:
        char = match[0]
        name = unicodedata.name(char, "")
        blank = any(word in name for word in ("VARIATION SELECTOR", "FILLER", "JOINER", "BLANK"))
        return char if char.isprintable() and not blank else ascii(char)[1:-1]

    return _UNUSUAL.sub(show, text)


def one_line(text: str, limit: int = 200) -> str:
    """Inert, and unable to pose as a line of ours."""
    line = " ".join(text.split(maxsplit=limit))
    return inert(line if len(line) <= limit else f"{line[: limit - 3]}...")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
