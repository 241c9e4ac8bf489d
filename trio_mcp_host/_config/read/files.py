"""This module reads a config file as JSON or TOML, with errors that give the line and column.

JSON may have comments and trailing commas, and may be UTF-8, UTF-16 or UTF-32. An error never
quotes the file, since any line may hold a secret.
"""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self

from ..._errors import ConfigError

MAX_FILE_SIZE = 4 * 1024 * 1024

URL_KEYS = ("url", "serverUrl", "httpUrl")
# Strict JSON has no comments, so people write `"//": "..."` or `"_comment": "..."`.
COMMENT_MARKS = ("//", "_", "$", "#")
_ONLY_COMMENTS = re.compile(r"(?:\s++|//[^\r\n]*+|/\*.*?\*/)*+", re.DOTALL)


class FileObject(dict[str, Any]):
    """An object from a file: a `dict` whose `repeated` lists the keys that the file had twice."""

    repeated: frozenset[str] = frozenset()

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        if len(self) < len(pairs):
            counts = Counter(name for name, _ in pairs)
            self.repeated = frozenset(name for name in counts if counts[name] > 1)

    def only(self, names: Collection[str]) -> "FileObject":
        """A copy with just the keys in `names`."""
        part = FileObject([pair for pair in self.items() if pair[0] in names])
        part.repeated = self.repeated.intersection(names)
        return part


class _Decimal(float):
    """A number that prints as it was written: version 1.10 must not reach a server as 1.1."""

    text: str

    def __new__(cls, text: str) -> Self:
        self = super().__new__(cls, text)
        self.text = text
        return self

    def __str__(self) -> str:
        return self.text


def repeated(value: object) -> frozenset[str]:
    """The keys that `value` had twice, if it came from a file."""
    return value.repeated if isinstance(value, FileObject) else frozenset()


def read_document(path: Path, *, required: bool = False) -> FileObject:
    """The object in a file. It is empty if the file is empty, or is absent and not required."""
    parse = _parse_toml if path.suffix.lower() == ".toml" else parse_document
    return parse(read_text(path, required=required), str(path))


def read_text(path: Path, *, required: bool, limit: int = MAX_FILE_SIZE) -> str:
    """A file's text, or "" if it is absent and not required. Raises `ConfigError` otherwise."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        if isinstance(error, FileNotFoundError | NotADirectoryError) and not required:
            return ""
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > limit:
        raise ConfigError(f"{path} is over the limit of {limit >> 20} MiB for a config file.")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        lines = error.object[: error.start].decode(error.encoding, "replace").split("\n")
        raise ConfigError(
            f"{path}, line {len(lines)}, column {len(lines[-1]) + 1}: "
            f"this is not {error.encoding.upper()} text. Save the file as UTF-8."
        ) from None


def _parse_toml(text: str, origin: str) -> FileObject:
    import tomllib

    def convert(value: object) -> Any:
        if isinstance(value, dict):
            return FileObject([(key, convert(item)) for key, item in value.items()])
        return [convert(item) for item in value] if isinstance(value, list) else value

    try:
        document: FileObject = convert(tomllib.loads(text, parse_float=_Decimal))
    except tomllib.TOMLDecodeError as error:
        message, hint = str(error), ""
        if place := re.search(r"\(at line (\d+), column (\d+)\)$", message):
            hint = _hint(message, text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1])
        raise ConfigError(f"{origin} is not valid TOML. {message}{hint}.") from None
    except (RecursionError, ValueError):
        raise ConfigError(f"{origin} is nested too deeply, or has a number too long.") from None
    return document


def parse_document(text: str, origin: str) -> FileObject:
    """Parse JSON text that holds an object. `origin` names the text in a `ConfigError`."""
    if _ONLY_COMMENTS.fullmatch(text):
        return FileObject([])
    import jsonyx  # Imported late: a host with no config file does not need it.
    from jsonyx import allow

    # `from None` throughout: the parser's error quotes the line, which may hold a token.
    try:
        document = jsonyx.loads(
            text,
            # JavaScript can cut a string in the middle of a surrogate pair, so lone surrogates turn
            # up in ~/.claude.json.
            allow=allow.COMMENTS | allow.TRAILING_COMMA | allow.SURROGATES,
            hooks={"object": FileObject, "float": _Decimal},
        )
    except jsonyx.TruncatedSyntaxError as error:
        hint = _hint(error.msg, text[error.args[3] :][:1])
        raise ConfigError(
            f"{origin}, line {error.lineno}, column {error.colno}: "
            f"not valid JSON. {error.msg}{hint}."
        ) from None
    except (RecursionError, ValueError):
        raise ConfigError(f"{origin} is nested too deeply, or has a number too long.") from None
    if not isinstance(document, FileObject):
        raise ConfigError(f'{origin} must hold an object, such as {{"mcpServers": {{...}}}}.')
    return document


def _hint(message: str, char: str) -> str:
    """The likely cause of a syntax error at `char`, where the parser's words do not give it."""
    if "escape" in message.lower() or "hex" in message:
        return r" (write a backslash as \\)"
    if char == "`":
        return " (remove the Markdown fence)"
    if char == "'":
        return " (use double quotes)"
    if not char.isascii():  # Curly quotes and no-break spaces come along from web pages.
        return f" (found {unicodedata.name(char, ascii(char))})"
    return ""


def member(parent: FileObject, key: str, origin: str) -> FileObject:
    """The object under `key`, which may be absent."""
    if key in parent.repeated:
        raise ConfigError(f"{origin} has {key!r} twice. Join the two.")
    value = parent.get(key)
    if value is None or value == []:
        return FileObject([])
    if not isinstance(value, FileObject):
        raise ConfigError(f'{origin}: {key!r} must be an object, such as {{"name": {{...}}}}.')
    return value


def is_entry(value: object) -> bool:
    """Whether `value` looks like a server's entry: an object with a command or a URL."""
    # Claude Code's settings have objects of the type "command", such as `statusLine`.
    if not isinstance(value, Mapping) or value.get("type") == "command":
        return False
    return isinstance(value.get("command"), str | list) or any(
        isinstance(value.get(key), str) for key in URL_KEYS
    )
