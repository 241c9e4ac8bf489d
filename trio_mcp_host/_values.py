"""This module has small checks and conversions for the values in options, variables and configs."""

import difflib
import functools
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeGuard
from urllib.parse import unquote

SWITCHES = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}
_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|token|authorization|cookie|webhook|(api|access)key"
    r"|(^|_)(keys?|pat|pass|auth|jwt|sig|signature)(_|$)|_pwd$"
)
_PLAIN_NAME = re.compile(r"max_.*tokens|tokeniz|^no_|_(file|path|dir|sock|type|mode|method)$")
# The modification time, in ns, that marks a file as a sandbox's placeholder. An edit changes the
# time, and the file then counts as the user's own.
PLACEHOLDER_TIME = 1_000_000_000
SHORTEST_GUESS = 6  # The least length at which a value is taken for a secret by its look alone.
# A word, a few run together as in `pullRequests`, a small number, or a version such as `v2`.
_WORD = re.compile(r"[A-Za-z]?[a-z]{0,14}+(?:[A-Z][a-z]{2,14}+){0,4}|[A-Z]{1,10}|v?[0-9]{1,4}")
_URL_PATH = re.compile(r"(?:http|ws)s?://[^\s/?#]*+([^\s?#\"']*+)", re.IGNORECASE)


def is_list(value: object) -> TypeGuard[Sequence[Any]]:
    """Whether `value` is a sequence other than a string or bytes."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def is_number(value: object) -> TypeGuard[float]:
    """Whether `value` is a number that fits a float. `True` is not."""
    return isinstance(value, float) or (type(value) is int and abs(value) <= sys.float_info.max)


def is_os_text(value: object) -> TypeGuard[str]:
    """Whether `value` can be a path, an argument or a variable's value."""
    try:
        return isinstance(value, str) and b"\0" not in os.fsencode(value)
    except UnicodeEncodeError:
        return False


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and is_os_text(os.fspath(value))


def is_env_name(name: object) -> bool:
    return is_os_text(name) and name != "" and "=" not in name


@functools.lru_cache(maxsize=1024)  # Every server asks about the same inherited names.
def looks_secret(name: str) -> bool:
    """Whether a variable, flag or parameter of this name is likely to hold a secret."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name[-200:].lstrip("-")).lower()
    return bool(_SECRET_NAME.search(words)) and not _PLAIN_NAME.search(words)


def looks_random(value: str) -> bool:
    """Whether a value may be a key, whatever it is called. A value made of words is not."""
    words = re.split(r"[-_.,:;/+* ]+", unquote(value))
    return len(value) >= SHORTEST_GUESS and not all(map(_WORD.fullmatch, words))


def url_path(text: str) -> str:
    """The path of the first HTTP or WebSocket URL in `text`, or "" if there is none."""
    match = _URL_PATH.search(text)
    return match[1] if match else ""


def env_name(name: str) -> str:
    """A variable's name as `os.environ` keeps it: Windows ignores case."""
    return name.upper() if os.name == "nt" else name


def original_environ() -> dict[str, str]:
    """The process's environment, without what PyInstaller's bootloader has added to it.

    Another program would load the bundle's libraries in place of its own.
    """
    env = dict(os.environ)
    if bundle := getattr(sys, "_MEIPASS", None):
        # With these, a server that is this same executable would expect the path to be set.
        env = {name: value for name, value in env.items() if not name.startswith("_PYI_")}
        env.pop("LD_LIBRARY_PATH_ORIG", None)
        folders = env.pop("LD_LIBRARY_PATH", bundle).split(os.pathsep)
        if original := [folder for folder in folders if folder != bundle]:
            env["LD_LIBRARY_PATH"] = os.pathsep.join(original)
    return env


def home(env: Mapping[str, str]) -> str:
    """Return the home folder that `env` names, or else the process's own."""
    return env.get("HOME") or env.get("USERPROFILE") or os.path.expanduser("~")


def expand_home(path: str, env: Mapping[str, str]) -> str:
    # Not `expanduser`, which would overlook a HOME in `options.env`.
    return home(env) + path[1:] if path[:2] in ("~", "~/", "~" + os.sep) else path


def absolute(path: str | os.PathLike[str], base: str | Path, env: Mapping[str, str]) -> Path:
    """Expand a leading `~`, and resolve a relative path against `base`. No link is followed."""
    return Path(base, expand_home(os.fspath(path), env)).absolute()


def closest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` is probably a misspelling of."""
    by_folded = {choice.lower(): choice for choice in choices}
    folded = word[:64].strip().lower()
    for choice in by_folded:
        if sorted(choice) == sorted(folded):  # Swapped letters score low in a short word.
            return by_folded[choice]
    matches = difflib.get_close_matches(folded, by_folded, n=1, cutoff=0.8)
    return by_folded[matches[0]] if matches else None
