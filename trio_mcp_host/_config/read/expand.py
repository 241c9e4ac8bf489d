"""This module expands `${VAR}` and `${VAR:-default}` in the strings of a config file."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ..._values import env_name

MAX_NESTING = 8


def _balanced(depth: int) -> str:
    """A regular expression for text whose braces are balanced, and nested up to `depth` deep."""
    return r"[^{}]*+" if depth == 0 else rf"(?:[^{{}}]++|\{{{_balanced(depth - 1)}\}})*+"


# A reference to a variable. Its default may hold braces, and so further references. Anything else
# in `${...}`, such as a script's `${1}` or `${name%.txt}`, does not match and is left as it is. A
# second `$` before a reference escapes it.
REFERENCE = re.compile(
    r"\$(?P<escape>\$)?\{(?:"
    rf"(?:env:)?(?P<name>[A-Za-z_][A-Za-z0-9_]*+)(?::-(?P<default>{_balanced(MAX_NESTING)}))?"
    r"|(?P<editor>(?:input|command|config|workspaceFolder):[^{}]*+)"
    r")\}"
)

# How shells, JavaScript, opencode, Continue and Windows refer to a variable.
_FOREIGN_REFERENCE = re.compile(
    r"\$\{(?:process\.)?env\.(\w++)\}|(?<!\$)\{env:(\w++)\}|\$\{\{ *+(?:secrets|env)\.(\w++) *+\}\}"
    r"|(?<![\w$])\$(?:env:)?([A-Z_][A-Z0-9_]++)(?![\w$])|(?<![\w%])%([A-Z_][A-Z0-9_]{2,}+)%"
)


def foreign_references(text: str) -> list[tuple[str, str]]:
    """Find references in spellings that we do not expand, as pairs of their text and name."""
    return [(match[0], match[match.lastindex or 0]) for match in _FOREIGN_REFERENCE.finditer(text)]


class Expansion(NamedTuple):
    """The expanded text, and the references that were met on the way."""

    text: str
    names: tuple[str, ...] = ()  # Every variable that was looked up, set or not.
    unset: tuple[str, ...] = ()  # Those with neither value nor default. Their references stay.
    editor: tuple[str, ...] = ()  # References such as `input:token`, which only an editor can fill.


def expand(text: str, variables: Mapping[str, str]) -> Expansion:
    """Replace each reference in `text`. A variable's value is never expanded again."""
    names: list[str] = []
    unset: list[str] = []
    editor: list[str] = []

    def replace(match: re.Match[str]) -> str:
        if match["escape"]:
            return match[0][1:]
        if match["editor"]:
            editor.append(match["editor"])
            return match[0]
        name = env_name(match["name"])
        names.append(name)
        value = variables.get(name)
        if not value and match["default"] is not None:  # Empty counts as unset, as in a shell.
            return REFERENCE.sub(replace, match["default"])
        if value is None:
            unset.append(name)
            return match[0]
        return value

    return Expansion(REFERENCE.sub(replace, text), tuple(names), tuple(unset), tuple(editor))
