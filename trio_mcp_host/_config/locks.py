"""This module finds, reads and writes lock files. All of its I/O blocks.

A lock file records the tools and instructions that the user has accepted from each server. The
format is described in docs/sandbox.md, and `_policy/locked.py` compares a server's list with it.

People review these files in diffs, so what a reviewer sees must be what the host reads. That is why
invisible characters are written as escapes, and why a repeated or unknown key is an error. A
damaged file is an error too, since treating it as missing would unlock every tool.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import stat
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs

from .._drafts import draft_of
from .._errors import ConfigError
from .._json import JsonObject
from .._policy.locked import LockedServer
from .._values import PLACEHOLDER_TIME
from .read.files import FileObject, read_text

FORMAT = 1
MAX_FILE_SIZE = 64 * 1024 * 1024

_CONFLICT_MARKER = re.compile(r"^(?:<{7}|={7}|>{7})", re.MULTILINE)
_BEYOND_ASCII = re.compile(r"[^\n -~]")
# Words in the Unicode names of characters that are invisible although Python calls them printable.
_BLANK = re.compile("VARIATION SELECTOR|FILLER|JOINER|BLANK|VOWEL INHERENT")


@attrs.frozen
class Lock:
    """One lock file, as it was read."""

    path: Path
    servers: Mapping[str, LockedServer] = attrs.field(factory=dict, repr=False)
    exists: bool = False


@attrs.frozen
class Locks:
    """The lock files of one host."""

    files: Mapping[Path, Lock] = attrs.field(factory=dict)  # Includes files that do not exist.
    named: Path | None = None  # The file that the option `lock_file` names.
    # For each lock beside a config, the names of all that config's entries, even those not in use.
    entries: Mapping[Path, frozenset[str]] = attrs.field(factory=dict)

    def check_none_vanished(self, since: "Locks") -> None:
        """Raise `ConfigError` if a file that existed in the earlier reading `since` is missing now.

        A file can be missing for a moment during a save or a checkout, and a reload at that moment
        must not unlock its servers.
        """
        for path, lock in self.files.items():
            if not lock.exists and path in since.files and since.files[path].exists:
                raise ConfigError(
                    f"The lock file {path} is missing. Restore it, or restart to run without it."
                )


def paths_beside(config: Path, project: Path | None = None) -> tuple[Path, ...]:
    """Return where a config's lock may be: beside it and, if it is a link, beside its target.

    `~/.claude.json` lists servers for each project, and two projects may use the same server name.
    So for those servers, a digest of `project` is part of the lock's name.
    """
    part = ""
    if project:
        part = f".{hashlib.sha256(os.fsencode(project.resolve())).hexdigest()[:12]}"
    files = (config.parent.resolve() / config.name, Path(os.path.realpath(config)))
    paths = (file.parent / f"{file.name.removesuffix('.json')}{part}.lock.json" for file in files)
    return tuple(dict.fromkeys(paths))


def read_locks(paths: Iterable[Path]) -> dict[Path, Lock]:
    return {path: read_lock(path) for path in dict.fromkeys(paths)}


def read_lock(path: Path) -> Lock:
    """Read a lock file, which may be missing. Raises `ConfigError` if it is there but damaged."""
    if not os.path.lexists(path) or _is_placeholder(path):
        return Lock(path)
    text = read_text(path, required=True, limit=MAX_FILE_SIZE)
    try:
        return Lock(path, _parse(text, path), exists=True)
    except json.JSONDecodeError as error:
        cause = f"line {error.lineno}, column {error.colno} is not valid JSON"
        if marker := _CONFLICT_MARKER.search(text):
            line = text.count("\n", 0, marker.start()) + 1
            cause = f"line {line} has the marker of a merge conflict"
        elif not text.strip():
            cause = "it is empty"
    except RecursionError:
        cause = "it is nested too deeply"
    except ValueError as error:
        cause = str(error)
    raise ConfigError(
        f"The lock file {path} is damaged: {cause}. Mend it, or restore it from version control. "
        "If you delete it and lock again, whatever the servers list then is accepted."
    )


def _is_placeholder(path: Path) -> bool:
    """Whether `path` is the empty folder that a sandbox puts in the place of a missing lock."""
    try:
        status = path.lstat()
    except FileNotFoundError:  # That sandbox has just ended.
        return True
    return stat.S_ISDIR(status.st_mode) and status.st_mtime_ns == PLACEHOLDER_TIME


def _parse(text: str, path: Path) -> dict[str, LockedServer]:
    document = _object(json.loads(text, object_pairs_hook=_without_repeats), "the file")
    if type(version := document.get("format")) is not int or version < 1:
        raise ValueError('it has no "format" number')
    if version > FORMAT:
        raise ConfigError(
            f"The lock file {path} has format {version}, and this release reads format {FORMAT}. "
            "Upgrade trio-mcp-host."
        )
    _check_keys(document, {"format", "servers"}, "the file")
    servers = _object(document.get("servers"), '"servers"')
    return {name: _server(entry, f"server {name[:200]!a}") for name, entry in servers.items()}


def _server(written: object, where: str) -> LockedServer:
    entry = _object(written, where)
    _check_keys(entry, {"instructions", "tools"}, where)
    tools = _object(entry.get("tools"), f'"tools" of {where}')
    for name, tool in tools.items():
        if "description" in _object(tool, this := f"tool {name[:200]!a} of {where}"):
            tool["description"] = _joined(tool["description"], f"the description of {this}")
    return LockedServer(_joined(entry.get("instructions", ""), f'"instructions" of {where}'), tools)


def _without_repeats(pairs: list[tuple[str, Any]]) -> JsonObject:
    """Build an object, and refuse a repeated key.

    A reviewer may read the first of the two values, whereas the parser would take the last.
    """
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError(f"an object has {min(FileObject(pairs).repeated)[:200]!a} twice")
    return result


def _object(value: object, what: str) -> JsonObject:
    if not isinstance(value, dict):
        raise ValueError(f"{what} is not an object")
    return value


def _check_keys(table: JsonObject, known: set[str], where: str) -> None:
    if unknown := table.keys() - known:
        raise ValueError(f"{where} has the unknown key {min(unknown)[:200]!a}")


def _joined(value: object, what: str) -> str:
    """Read text that is stored as a string or as a list of lines."""
    lines: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str) for line in lines):
        raise ValueError(f"{what} is not text")
    return "\n".join(lines)


def _lines(text: str) -> str | list[str]:
    """Store text of several lines as a list, so that a diff shows which line has changed."""
    return text.split("\n") if "\n" in text else text


def render(servers: Mapping[str, LockedServer]) -> bytes:
    """Return the content of a lock file. Equal servers always give equal bytes."""

    def entry(server: LockedServer) -> JsonObject:
        tools = {
            name: {key: _lines(v) if key == "description" else v for key, v in tool.items()}
            for name, tool in server.tools.items()
        }
        instructions = {"instructions": _lines(server.instructions)} if server.instructions else {}
        return {**instructions, "tools": tools}

    def visible(match: re.Match[str]) -> str:
        char = match[0]
        shows = char.isprintable() and not _BLANK.search(unicodedata.name(char, ""))
        return char if shows else json.dumps(char)[1:-1]

    document = {"format": FORMAT, "servers": {name: entry(s) for name, s in servers.items()}}
    # This runs in a worker thread, but one call on the whole text would hold the GIL and stall the
    # event loop. So it goes piece by piece.
    pieces = json.JSONEncoder(ensure_ascii=False, indent=2, sort_keys=True).iterencode(document)
    return ("".join(_BEYOND_ASCII.sub(visible, piece) for piece in pieces) + "\n").encode()


def update_lock(path: Path, entries: Mapping[str, LockedServer | None]) -> Lock:
    """Replace these servers' entries, or with `None` remove them. The others stay as they are."""
    merged = {**read_lock(path).servers, **entries}
    servers = {name: server for name, server in merged.items() if server}
    if len(data := render(servers)) > MAX_FILE_SIZE:
        raise ConfigError(f"{path} would be over the limit of {MAX_FILE_SIZE >> 20} MiB.")
    try:
        _replace(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
    return Lock(path, servers, exists=True)


def _replace(path: Path, data: bytes) -> None:
    """Replace the file atomically. An existing file keeps its mode."""
    with draft_of(path, data, mode=0o666) as draft:  # A lock holds no secret, and is shared.
        if path.is_file():
            shutil.copymode(path, draft)
        elif _is_placeholder(path):
            with contextlib.suppress(FileNotFoundError):
                path.rmdir()
        draft.replace(path)
