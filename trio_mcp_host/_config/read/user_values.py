"""This module limits where an entry may use a variable that each user of a gateway sets.

The gateway's operator writes the entry, but users choose the values. A value may identify its user,
as a token does. It must not be able to decide what program runs, or where the entry's other secrets
are sent.

To see where the values would land, the text is first expanded with a marker in their place.
"""

import re
from collections.abc import Collection, Mapping
from urllib.parse import quote

from .expand import expand
from .files import URL_KEYS

_MARK = "\0"  # Stands for a user's value. No real value or entry can hold a NUL.
# The starts of the names of the fields that may use a user's value.
_ALLOWED_FIELDS = (
    "args[",
    "env[",
    "headers[",
    "cwd",
    "oauth.clientId",
    "oauth.clientSecret",
    *URL_KEYS,
)
_WHOLE_URL = re.compile(r"(?:[\w.-]+=)?[\w+.:-]+://(?P<authority>[^/?#]*)\S*")
_INTO_ENV = "Put it in the entry's env, where the program can read it"


class Misplaced(Exception):
    """A field cannot take a user's value. The message is written to follow the field's name."""


def for_field(
    field: str, text: str, variables: Mapping[str, str], theirs: Collection[str], *, script: bool
) -> Mapping[str, str]:
    """Check how `text` uses users' variables, and return the variables to expand it with.

    Args:
        field: The field's name.
        text: The field's text, not yet expanded.
        variables: All the variables, with this user's values among them.
        theirs: The names of the variables that users set.
        script: Whether a shell or an interpreter will run the text.

    Returns:
        `variables`, with the user's values percent-encoded if they go into a URL.

    Raises:
        Misplaced: The field, or this user's value, is not safe.
    """
    marked = expand(text, {**variables, **dict.fromkeys(theirs, _MARK)})
    used = [name for name in marked.names if name in theirs]
    # If a user's variable is unset, its default may refer to another user's variable.
    used += [name for name in expand(text, variables).names if name in theirs]
    if not used:
        return variables
    uses = f"uses {used[0]}, which each user of the gateway sets,"
    if script or not field.startswith(_ALLOWED_FIELDS):
        raise Misplaced(f"{uses} where it could decide what runs. {_INTO_ENV}.")
    values = {name: variables[name] for name in used if name in variables}
    if field.startswith("args[") and marked.text.startswith(_MARK):
        if expand(text, variables).text.startswith("-"):
            raise Misplaced(f"{uses} and its value would be read as an option. {_INTO_ENV}.")
    if field == "cwd" and any(".." in value for value in values.values()):
        raise Misplaced(f"{uses} and its value would lead to another folder.")
    if field not in URL_KEYS and not re.search(rf"://[^\s\"']*{_MARK}|{_MARK}://", marked.text):
        return variables
    url = _WHOLE_URL.fullmatch(marked.text.strip())
    if not url or _MARK in url["authority"].rpartition("@")[2]:
        raise Misplaced(f"{uses} where it could change a URL's host. Write the host out.")
    if {".", ".."}.intersection(values.values()):
        raise Misplaced(f"{uses} and its value would lead to another path.")
    return {**variables, **{name: quote(value, safe="") for name, value in values.items()}}
