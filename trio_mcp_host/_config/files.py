"""From a config file to the entries in it."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from .._errors import ConfigError

MAX_FILE_SIZE = 4 * 1024 * 1024

URL_KEYS = ("url", "serverUrl", "httpUrl")
# Strict JSON has no comments, so people write `"//": "..."` or `"_comment": "..."`.
COMMENT_MARKS = ("//", "_", "$", "#")
_WRAPPERS = ("mcpServers", "servers")
_ONLY_COMMENTS = re.compile(r"(?:\s++|//[^\r\n]*+|/\*.*?\*/)*+", re.DOTALL)


class JsonObject(dict[str, Any]):
    """An object that remembers which names it had twice, where `dict` keeps the last in silence."""

    repeated: frozenset[str] = frozenset()

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        if len(self) < len(pairs):
            counts = Counter(name for name, _ in pairs)
            self.repeated = frozenset(name for name in counts if counts[name] > 1)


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
    return value.repeated if isinstance(value, JsonObject) else frozenset()


def read_document(path: Path, *, required: bool = False) -> JsonObject:
    """The object in a file. A file that is empty, or absent and not required, has an empty one."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_SIZE + 1)
    except OSError as error:
        if isinstance(error, FileNotFoundError | NotADirectoryError) and not required:
            return JsonObject([])
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_FILE_SIZE:
        raise ConfigError(
            f"{path} is over the limit of {MAX_FILE_SIZE >> 20} MiB for a config file."
        )
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        lines = error.object[: error.start].decode(error.encoding, "replace").split("\n")
        raise ConfigError(
            f"{path}, line {len(lines)}, column {len(lines[-1]) + 1}: "
            f"this is not {error.encoding.upper()} text. Save the file as UTF-8."
        ) from None
    return parse_document(text, str(path))


def parse_document(text: str, origin: str) -> JsonObject:
    import jsonyx  # Here, so that a host with no config file does not pay for it.
    from jsonyx import allow

    if _ONLY_COMMENTS.fullmatch(text):
        return JsonObject([])
    # `from None` throughout: the parser's error quotes the line, which may hold a token.
    try:
        document = jsonyx.loads(
            text,
            # JavaScript cuts strings between surrogates, and so they turn up in ~/.claude.json.
            allow=allow.COMMENTS | allow.TRAILING_COMMA | allow.SURROGATES,
            hooks={"object": JsonObject, "float": _Decimal},
        )
    except jsonyx.TruncatedSyntaxError as error:
        hint = _hint(error.msg, text[error.args[3] :][:1])
        raise ConfigError(
            f"{origin}, line {error.lineno}, column {error.colno}: "
            f"not valid JSON. {error.msg}{hint}."
        ) from None
    except (RecursionError, ValueError):
        raise ConfigError(f"{origin} is nested too deeply, or has a number too long.") from None
    if not isinstance(document, JsonObject):
        raise ConfigError(f'{origin} must hold an object, such as {{"mcpServers": {{...}}}}.')
    return document


def _hint(message: str, char: str) -> str:
    """The likely cause of a syntax error at `char`, where the parser's words do not give it."""
    if "escape" in message or "hex" in message:
        return r" (write a backslash as \\)"
    if char == "`":
        return " (remove the Markdown fence)"
    if char == "'":
        return " (use double quotes)"
    if not char.isascii():  # Curly quotes and no-break spaces come along from web pages.
        return f" (found {unicodedata.name(char, ascii(char))})"
    return ""


def member(parent: JsonObject, key: str, origin: str) -> JsonObject:
    """The object under `key`, which may be absent."""
    if key in parent.repeated:
        raise ConfigError(f"{origin} has {key!r} twice. Join the two.")
    value = parent.get(key)
    if value is None or value == []:
        return JsonObject([])
    if not isinstance(value, JsonObject):
        raise ConfigError(f'{origin}: {key!r} must be an object, such as {{"name": {{...}}}}.')
    return value


def is_entry(value: object) -> bool:
    return isinstance(value, Mapping) and any(
        isinstance(value.get(key), str) for key in ("command", *URL_KEYS)
    )


def entries_in(document: JsonObject, origin: str) -> JsonObject:
    """A server file's entries by name, whichever way the file wraps them."""
    if is_entry(document):
        raise ConfigError(
            f'{origin} has a server with no name. Write {{"mcpServers": {{"name": {{...}}}}}}.'
        )
    wrappers = [key for key in _WRAPPERS if key in document and not is_entry(document[key])]
    if wrappers:
        tables = [member(document, key, origin) for key in wrappers]
        # A brace in the wrong place leaves a server beside the wrapper. It is still a server.
        pairs = [pair for pair in document.items() if is_entry(pair[1])]
    else:
        tables = []
        pairs = [pair for pair in document.items() if pair[0] != "inputs" or is_entry(pair[1])]
    pairs = [pair for table in tables for pair in table.items()] + pairs
    entries = JsonObject([pair for pair in pairs if not _is_comment(*pair)])
    entries.repeated = entries.repeated.union(document.repeated, *map(repeated, tables))
    return entries


def _is_comment(name: str, value: object) -> bool:
    return name.startswith(COMMENT_MARKS) and not isinstance(value, Mapping)
