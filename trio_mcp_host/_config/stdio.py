"""The fields of an entry that runs a program."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping
from typing import Any

import attrs

from .expand import REFERENCE
from .fields import BadEntry, Fields
from .servers import ServerConfig
from .settings import Settings
from .values import absolute, env_name, expand_home, is_env_name

_SHELL_OPERATORS = frozenset({"&", "&&", "|", "||", ";", "<", ">", ">>", "2>", "2>&1"})


def read_stdio(
    server: ServerConfig, entry: Mapping[str, Any], fields: Fields, settings: Settings
) -> ServerConfig:
    if not isinstance(entry.get("command"), str | os.PathLike):
        raise BadEntry("command must be a string that names a program. Its arguments go in args.")
    written = fields.literal("command", entry["command"]).strip()
    command = expand_home(fields.text("command", written), settings.env)
    if not command:
        raise BadEntry("command is empty. Name the program to run.")
    cwd = str(absolute(fields.text("cwd", entry.get("cwd", "")), settings.cwd, settings.env))
    env = _env(entry.get("env"), fields)
    args = _args(entry.get("args"), fields)

    path = env.get("PATH", settings.env.get("PATH"))
    if not args and re.search(r"[\s\"']", written) and not _exists(command, cwd, path):
        first, *rest = _split(written, fields)
        first = expand_home(first, settings.env)
        # Otherwise it is a path with spaces that is missing, and the error should show all of it.
        if not os.path.dirname(first) or _exists(first, cwd, path):
            command, args = first, rest
    return attrs.evolve(server, command=command, args=tuple(args), env=env, cwd=cwd)


def _args(value: object, fields: Fields) -> list[str]:
    args = []
    for index, item in enumerate(fields.items("args", value)):
        text, unset = fields.partial(f"args[{index}]", item)
        if unset:
            fields.warn(f"{unset}, so the text stays as it is.")
        args.append(text)
    return args


def _env(value: object, fields: Fields) -> dict[str, str]:
    env = {}
    for name, item in fields.table("env", value).items():
        field = f"env[{name.partition('=')[0]!r}]"
        if not is_env_name(name):
            raise BadEntry(f"{field}: a variable's name is not empty and has no '=' or NUL.")
        text, unset = fields.partial(field, item)
        if unset:
            fields.warn(f"{unset}, so it is left out.")
        else:
            env[env_name(name)] = text
    return env


def _exists(command: str, cwd: str, path: str | None) -> bool:
    return os.path.isfile(os.path.join(cwd, command)) or bool(shutil.which(command, path=path))


def _split(line: str, fields: Fields) -> list[str]:
    """The words of a whole command line that was written as `command`."""
    # References sit out the split, so that a space or quote in a variable's value is only text.
    references = (match[0] for match in REFERENCE.finditer(line))
    lexer = shlex.shlex(REFERENCE.sub("\0", line), posix=True)
    lexer.whitespace_split = True
    lexer.whitespace += "".join(filter(str.isspace, set(line)))  # No-break spaces, when pasted.
    lexer.commenters = lexer.escape = ""  # A backslash belongs to a Windows path.
    try:
        words = [re.sub("\0", lambda _: next(references), word) for word in lexer]
    except ValueError:
        raise BadEntry("command names no file, and has a quote that is never closed.") from None
    if not words or not words[0]:
        raise BadEntry("command is empty. Name the program to run.")
    if _SHELL_OPERATORS.intersection(words) or re.match(r"\w+=", words[0]):
        raise BadEntry(
            "command has shell syntax, but no shell is involved. "
            'Use env and cwd, or the command "sh" with the args ["-c", "..."].'
        )
    return [fields.text("command", word) for word in words]
