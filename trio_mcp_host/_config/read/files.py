"""From a config file to the entries in it."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from ..._errors import ConfigError
from ..._values import closest

MAX_FILE_SIZE = 4 * 1024 * 1024

URL_KEYS = ("url", "serverUrl", "httpUrl")
# Strict JSON has no comments, so people write `"//": "..."` or `"_comment": "..."`.
COMMENT_MARKS = ("//", "_", "$", "#")
_WRAPPERS = ("mcpServers", "servers", "mcp_servers")
_NO_SLIPS = ("commands", "urls")  # Near our keys, but usual in settings.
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
    parse = _parse_toml if path.suffix.lower() == ".toml" else parse_document
    return parse(read_text(path, required=required), str(path))


def read_text(path: Path, *, required: bool) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_SIZE + 1)
    except OSError as error:
        if isinstance(error, FileNotFoundError | NotADirectoryError) and not required:
            return ""
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_FILE_SIZE:
        raise ConfigError(
            f"{path} is over the limit of {MAX_FILE_SIZE >> 20} MiB for a config file."
        )
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        lines = error.object[: error.start].decode(error.encoding, "replace").split("\n")
        raise ConfigError(
            f"{path}, line {len(lines)}, column {len(lines[-1]) + 1}: "
            f"this is not {error.encoding.upper()} text. Save the file as UTF-8."
        ) from None


def _parse_toml(text: str, origin: str) -> JsonObject:
    import tomllib

    def convert(value: object) -> Any:
        if isinstance(value, dict):
            return JsonObject([(key, convert(item)) for key, item in value.items()])
        return [convert(item) for item in value] if isinstance(value, list) else value

    try:
        document: JsonObject = convert(tomllib.loads(text, parse_float=_Decimal))
    except tomllib.TOMLDecodeError as error:
        message, hint = str(error), ""
        if place := re.search(r"\(at line (\d+), column (\d+)\)$", message):
            hint = _hint(message, text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1])
        raise ConfigError(f"{origin} is not valid TOML. {message}{hint}.") from None
    except (RecursionError, ValueError):
        raise ConfigError(f"{origin} is nested too deeply, or has a number too long.") from None
    return document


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
    if "escape" in message.lower() or "hex" in message:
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
    # Claude Code's settings have objects of the type "command", such as `statusLine`.
    if not isinstance(value, Mapping) or value.get("type") == "command":
        return False
    return isinstance(value.get("command"), str | list) or any(
        isinstance(value.get(key), str) for key in URL_KEYS
    )


def entries_in(document: JsonObject, origin: str) -> JsonObject:
    """A server file's entries by name, whichever way the file wraps them."""
    if is_entry(document):
        raise ConfigError(
            f'{origin} has a server with no name. Write {{"mcpServers": {{"name": {{...}}}}}}.'
        )
    wrappers = [key for key in _WRAPPERS if key in document and not is_entry(document[key])]
    tables = [member(document, key, origin) for key in wrappers]
    if isinstance(document.get("mcp"), JsonObject) and not is_entry(document["mcp"]):
        tables += _mcp_section(member(document, "mcp", origin), origin)
    # A brace in the wrong place leaves a server beside the wrapper. It is still a server.
    pairs = [pair for pair in document.items() if is_entry(pair[1])]
    if pairs and not tables:  # A file of servers alone, where anything else is a broken one.
        pairs = [pair for pair in document.items() if pair[0] != "inputs" or is_entry(pair[1])]
    elif not tables:  # Settings of some other kind, unless a server in it has a slip.
        pairs = [pair for pair in document.items() if _is_meant_as_entry(*pair)]
    pairs = [pair for table in tables for pair in table.items()] + pairs
    entries = JsonObject([pair for pair in pairs if not _is_comment(*pair)])
    entries.repeated = entries.repeated.union(document.repeated, *map(repeated, tables))
    return entries


def _mcp_section(section: JsonObject, origin: str) -> list[JsonObject]:
    """The servers under `mcp` (opencode 1), or under `mcp.servers` (opencode 2, VS Code)."""
    settings = [key for key in ("servers", "timeout") if not is_entry(section.get(key))]
    direct = JsonObject(
        [pair for pair in section.items() if isinstance(pair[1], dict) and pair[0] not in settings]
    )
    direct.repeated = section.repeated
    tables = [direct, member(section, "servers", origin)] if "servers" in settings else [direct]
    shared = section.get("timeout") if "timeout" in settings else None
    for table in tables:
        for entry in table.values():
            _adopt_opencode_entry(entry, shared)
    return tables


def _adopt_opencode_entry(entry: object, timeouts: object) -> None:
    """Spell its `{env:NAME}` as we do, and give it the timeouts of its section."""
    if not isinstance(entry, dict):
        return
    if isinstance(timeouts, dict) and isinstance(own := entry.get("timeout", {}), dict):
        entry["timeout"] = timeouts | own

    def respell(value: object) -> object:
        if isinstance(value, str):
            return re.sub(r"(?<!\$)\{env:(\w+)\}", r"${\1}", value)
        return value

    for key, value in entry.items():
        if isinstance(value, dict):
            value.update({name: respell(item) for name, item in value.items()})
        else:
            entry[key] = list(map(respell, value)) if isinstance(value, list) else respell(value)


def _is_meant_as_entry(name: str, value: object) -> bool:
    if not isinstance(value, Mapping):
        return bool(closest(name, _WRAPPERS))
    if re.search(r"mcp|server", name, re.IGNORECASE) and any(map(is_entry, value.values())):
        return True
    return value.get("type") != "command" and any(
        closest(key, ("command", "args", *URL_KEYS)) for key in value if key not in _NO_SLIPS
    )


def _is_comment(name: str, value: object) -> bool:
    return name.startswith(COMMENT_MARKS) and not isinstance(value, Mapping)
