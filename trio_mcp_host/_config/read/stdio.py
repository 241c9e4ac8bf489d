"""This module reads the fields of a stdio server's entry: its command, arguments and variables."""

import io
import os
import re
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from ..._errors import ConfigError
from ..._values import absolute, env_name, expand_home, is_env_name
from ..servers import ServerConfig
from ..settings import Settings
from .expand import REFERENCE
from .fields import BadEntry, Fields, unset_variable
from .files import read_text

_SHELL_OPERATORS = frozenset({"&", "&&", "|", "||", ";", "<", ">", ">>", "2>", "2>&1"})
# These programs join their arguments into a script, and have a shell run it.
_SCRIPT_RUNNERS = frozenset({"cmd", "powershell", "pwsh", "ssh", "wsl"})
_INTERPRETERS = frozenset({"bun", "deno", "node", "perl", "php", "ruby", "tsx"})
# The variables that any program needs, on POSIX systems and then on Windows.
ALWAYS_INHERITED = frozenset(
    "HOME LANG LC_ALL LOGNAME PATH SHELL TERM TMPDIR TZ USER APPDATA COMSPEC LOCALAPPDATA PATHEXT "
    "PROGRAMFILES SYSTEMDRIVE SYSTEMROOT TEMP TMP USERNAME USERPROFILE".split()
)


def read_stdio(
    server: ServerConfig,
    entry: Mapping[str, Any],
    fields: Fields,
    settings: Settings,
    inherited: set[str] | None,
) -> ServerConfig:
    """Return `server` with its stdio fields.

    If `inherited` is not None, the server inherits only those of the host's variables, and the ones
    in `ALWAYS_INHERITED`.
    """
    if not isinstance(entry.get("command"), str | os.PathLike):
        raise BadEntry("command must be a string that names a program. Its arguments go in args.")
    written = fields.literal("command", entry["command"]).strip()
    command = expand_home(fields.text("command", written), settings.env)
    if not command:
        raise BadEntry("command is empty. Name the program to run.")
    cwd = str(absolute(fields.text("cwd", entry.get("cwd", "")), settings.cwd, settings.env))
    named = fields.text("envFile", entry.get("envFile", ""))
    env_file = absolute(named, settings.cwd, settings.env) if named else None
    env, withheld = _environment(entry, fields, settings, inherited, env_file)
    args = _args(command, entry.get("args"), fields, env)

    path = env.get("PATH", settings.env.get("PATH"))
    # People often write a whole command line, such as "npx -y pkg", as the command.
    if not args and re.search(r"[\s\"']", written) and not _exists(command, cwd, path):
        first, *rest = _split(written, fields)
        first = expand_home(first, settings.env)
        # If the first word is a path that does not exist, the command is more likely one missing
        # path with spaces in it. It then stays whole, so that the error shows all of it.
        if not os.path.dirname(first) or _exists(first, cwd, path):
            command, args = first, rest
    return attrs.evolve(
        server,
        command=command,
        args=tuple(args),
        env=env,
        withheld=withheld,
        cwd=cwd,
        env_file=env_file,
    )


def _args(command: str, value: object, fields: Fields, env: Mapping[str, str]) -> list[str]:
    args: list[str] = []
    for index, item in enumerate(fields.items("args", value)):
        # What follows a flag such as `-c`, `-euc`, `/c` or `-Command` is a shell script.
        script = any(re.fullmatch(r"-([a-z]?|[eilux]+)c|/c|-command", arg.lower()) for arg in args)
        code = bool(fields.user_variables) and _is_code([command, *args])
        text, unset = fields.expand_partly(
            f"args[{index}]", item, script=script, code=code, own=env
        )
        if unset and not script:  # In a script, the reference may be to the shell's own variable.
            raise unset_variable(unset)
        args.append(text)
    return args


def _is_code(before: list[str]) -> bool:
    """Whether the argument that follows these words goes to a shell or an interpreter."""
    programs = {Path(word).stem.lower() for word in before}
    evaluates = before[-1] in ("-e", "-E", "-p", "-r", "--eval", "--print", "eval")
    return bool(programs & _SCRIPT_RUNNERS) or (evaluates and bool(programs & _INTERPRETERS))


def _environment(
    entry: Mapping[str, Any],
    fields: Fields,
    settings: Settings,
    inherited: set[str] | None,
    env_file: Path | None,
) -> tuple[dict[str, str], frozenset[str]]:
    """The variables to set for the server, and the names of those that it must not inherit."""
    env: dict[str, str] = {}
    withheld: set[str] = set()
    if inherited is not None:
        env = {name: value for name, value in settings.env.items() if name in inherited}
        withheld = settings.env.keys() - ALWAYS_INHERITED
        fields.variables_used.extend(sorted(inherited))
    if env_file:
        fields.env_file.update(fields.env_file or _read_env_file(env_file, fields))
        env |= fields.env_file
    for name, item in fields.table("env", entry.get("env")).items():
        field = f"env[{name.partition('=')[0]!r}]"
        if not is_env_name(name):
            raise BadEntry(f"{field}: a variable's name is not empty and has no '=' or NUL.")
        text, unset = fields.expand_partly(field, item)
        if unset:
            # Do not let the server inherit this name instead. The host's value may be a stronger
            # credential than the one that the entry meant to give.
            withheld.add(env_name(name))
            fields.warn(f"{unset}, so it is left out.")
        else:
            env[env_name(name)] = text
    for name, item in dict(entry.get("env") or {}).items():
        if item is None:  # In VS Code's files, null unsets a variable.
            withheld.add(env_name(name))
            env.pop(env_name(name), None)
    return env, frozenset(withheld)


def _read_env_file(path: Path, fields: Fields) -> dict[str, str]:
    """Return the variables of an `envFile`. Raises `BadEntry` for a line that cannot be read."""
    from dotenv.parser import parse_stream

    try:
        text = read_text(path, required=True)
    except ConfigError as error:
        raise BadEntry(f"its envFile cannot be used. {error}") from None
    env = {}
    for key, value, original, error_found in parse_stream(io.StringIO(text, newline=None)):
        if error_found or (key and not is_env_name(key)):
            # The parser's line number is that of any blank lines before the bad one.
            blank = original.string[: -len(original.string.lstrip())].count("\n")
            raise BadEntry(
                f"line {original.line + blank} of its envFile, {path}, is not NAME=value. "
                "Correct it, or put # before it."
            )
        if key and value is not None:
            env[env_name(key)] = fields.literal(f"{key!r} in its envFile", value)
    return env


def _exists(command: str, cwd: str, path: str | None) -> bool:
    return os.path.isfile(os.path.join(cwd, command)) or bool(shutil.which(command, path=path))


def _split(line: str, fields: Fields) -> list[str]:
    """Split a whole command line that was written as `command` into words, and expand each."""
    # Split before expanding, so that a space or quote in a variable's value is only text.
    references = (match[0] for match in REFERENCE.finditer(line))
    lexer = shlex.shlex(REFERENCE.sub("\0", line), posix=True)
    lexer.whitespace_split = True
    # Pasted text may have no-break spaces.
    lexer.whitespace += "".join(filter(str.isspace, set(line)))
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
