"""Compares a server's tools and instructions with those that a lock file has accepted.

A team shares a lock file, but a server may quote a secret or the user's name in its descriptions.
The file has a placeholder in such places, such as `${USER}`. A placeholder matches only a value
that this host gave to the server. If it matched any text, a server could hide new instructions
there.
"""

import functools
import hashlib
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import attrs

from .._json import JsonObject

MAX_DEPTH = 100  # Deeper parts of a tool are not recorded, so such a tool is never accepted.
SECRET = "${secret}"

# A variable's value gets no placeholder if it is shorter than this or looks like a `_SETTING`,
# because such a value appears in a text by chance.
_SHORTEST_VALUE = 3
_SETTING = re.compile(r"true|false|yes|off|none|null|[0-9]{1,4}", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"(\$\{[^${}]++\})")
_canonical = json.JSONEncoder(sort_keys=True).encode


@attrs.frozen(kw_only=True)
class LockChange:
    """One difference between what a server lists and what its lock file has accepted.

    Secrets have been replaced with placeholders. The text in `tool`, `locked` and `listed` comes
    from the server, so escape it before you show it.

    Attributes:
        server: The server's name.
        part: What differs: a `tool`, the server's `instructions`, or whether the file has the
            `server` at all.
        kind: Whether the part is `new`, `changed` or `removed`. It is `unchecked` if the server did
            not connect.
        tool: The server's own name for the tool, if `part` is `tool`.
        file: The lock file.
        fix: The command or call that accepts the change.
        locked: The part as the file has it, or `None`.
        listed: The part as the server lists it now, or `None`.
    """

    server: str
    part: Literal["tool", "instructions", "server"]
    kind: Literal["new", "changed", "removed", "unchecked"]
    tool: str | None = None
    file: Path = attrs.field(repr=False)
    fix: str = attrs.field(repr=False)
    locked: Any = attrs.field(default=None, repr=False, hash=False)
    listed: Any = attrs.field(default=None, repr=False, hash=False)


def _digest(value: object) -> bytes:
    return hashlib.sha256(_canonical(value).encode()).digest()


@attrs.frozen
class LockedServer:
    """One server's entry in a lock file. `tools` maps each tool's name to its other fields."""

    instructions: str = attrs.field(repr=False)
    tools: Mapping[str, JsonObject] = attrs.field(repr=False, eq=False)
    digests: Mapping[str, bytes] = attrs.field(init=False, repr=False)

    @digests.default
    def _digest_tools(self) -> Mapping[str, bytes]:
        return {name: _digest(tool) for name, tool in self.tools.items()}

    @functools.cached_property
    def has_views(self) -> bool:
        """Whether any tool has MCP Apps metadata, under the current key or the older one."""
        metas = (tool.get("_meta") for tool in self.tools.values())
        return any(isinstance(m, dict) and ("ui" in m or "ui/resourceUri" in m) for m in metas)


class Placeholders:
    """Converts between one user's values for a server and the placeholders in a lock file.

    Every secret has the placeholder `${secret}`, and each of `variables` has `${NAME}`.
    """

    def __init__(self, secrets: Collection[str], variables: Mapping[str, str]) -> None:
        self._values: dict[str, Collection[str]] = {
            f"${{{name}}}": (value,) for name, value in variables.items()
        }
        self._values[SECRET] = secrets
        self._names = {
            value: f"${{{name}}}"
            for name, value in sorted(variables.items(), reverse=True)
            if len(value) >= _SHORTEST_VALUE and not _SETTING.fullmatch(value)
        } | dict.fromkeys(secrets, SECRET)

    @functools.cached_property
    def _secrets(self) -> re.Pattern[str]:
        return self._pattern(self._values[SECRET])

    @functools.cached_property
    def _everything(self) -> re.Pattern[str]:
        return self._pattern(self._names)

    def _pattern(self, values: Collection[str]) -> re.Pattern[str]:
        """Make a pattern that finds `values`. Only a secret is also found inside a longer word.

        The longest value is tried first, because it may contain a shorter value.
        """

        def one(value: str) -> str:
            text = re.escape(value)
            if self._names[value] == SECRET:
                return text
            return f"{text}(?<![A-Za-z0-9]{text})(?![A-Za-z0-9])"

        return re.compile("|".join(map(one, sorted(values, key=len, reverse=True))) or "(?!)")

    def name(self, name: str) -> str:
        """Replace the secrets in a tool's name or an object's key."""
        return self._secrets.sub(SECRET, name)

    def put_in(self, value: Any, depth: int = 0) -> Any:
        """Return a JSON value with placeholders in it, ready to be written to a lock file."""
        if isinstance(value, str):
            return self._everything.sub(lambda match: self._names[match[0]], value)
        if depth > MAX_DEPTH:
            return "${nested too deeply}"
        if isinstance(value, dict):
            return {self.name(key): self.put_in(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [self.put_in(item, depth + 1) for item in value]
        if isinstance(value, float) and not math.isfinite(value):
            return None
        return value

    def fit(self, locked: Any, listed: Any) -> bool:
        """Whether `listed` is `locked`, with this user's values for the placeholders."""
        if isinstance(locked, str):
            return isinstance(listed, str) and (locked == listed or self._fit_text(locked, listed))
        if isinstance(locked, dict) and isinstance(listed, dict):
            keys = [key if key in locked else self.name(key) for key in listed]
            return sorted(keys) == sorted(locked) and all(
                map(self.fit, map(locked.get, keys), listed.values())
            )
        if isinstance(locked, list) and isinstance(listed, list):
            return len(locked) == len(listed) and all(map(self.fit, locked, listed))
        if isinstance(listed, float) and not math.isfinite(listed):
            return locked is None
        # 1 equals 1.0, which a formatter may rewrite. But 1 must not equal `true`, as it does in
        # Python.
        return bool(locked == listed) and isinstance(locked, bool) == isinstance(listed, bool)

    def _fit_text(self, locked: str, listed: str) -> bool:
        """Match text piece by piece. `ends` has the positions in `listed` reached so far."""
        ends = {0}
        for piece in _PLACEHOLDER.split(locked):
            texts = (piece, *self._values.get(piece, ()))
            ends = {at + len(text) for at in ends for text in texts if listed.startswith(text, at)}
        return len(listed) in ends


def _fields(entry: JsonObject) -> JsonObject:
    return {key: value for key, value in entry.items() if key != "name"}


@attrs.frozen
class Pin:
    """What one lock file has accepted for one server.

    `accepted` is `None` if the file has no entry for the server. `fix` is as in `LockChange`.
    """

    file: Path
    key: str  # The server's name in that file.
    fix: str
    accepted: LockedServer | None = None

    def changes(
        self, server: str, instructions: str, entries: Sequence[JsonObject], own: Placeholders
    ) -> Iterator[LockChange]:
        """Yield the differences between the file and a server's instructions and tool entries."""
        change = functools.partial(LockChange, server=server, file=self.file, fix=self.fix)
        accepted = self.accepted or LockedServer("", {})
        if not self.accepted:
            yield change(part="server", kind="new")
        if not own.fit(accepted.instructions, instructions):
            locked, listed = accepted.instructions or None, own.put_in(instructions) or None
            yield change(
                part="instructions", kind=_kind(locked, listed), locked=locked, listed=listed
            )
        unlisted = dict(accepted.tools)
        for entry in entries:
            if (key := self._accepted_as(entry, own)) is not None:
                unlisted.pop(key, None)
                continue
            name = own.name(entry["name"])
            old, new = unlisted.pop(name, None), own.put_in(_fields(entry))
            yield change(part="tool", kind=_kind(old, new), tool=name, locked=old, listed=new)
        for name, old in unlisted.items():
            yield change(part="tool", kind="removed", tool=name, locked=old)

    def _accepted_as(self, entry: JsonObject, own: Placeholders) -> str | None:
        """Return the tool's name in the lock file, or `None` if the tool is new or has changed."""
        if not (accepted := self.accepted):
            return None
        name, fields = entry["name"], _fields(entry)
        if name not in accepted.tools and (name := own.name(name)) not in accepted.tools:
            return None
        try:
            fits = accepted.digests[name] == _digest(fields) or own.fit(
                accepted.tools[name], fields
            )
        except RecursionError:
            return None
        return name if fits else None

    def accepting(self, changes: Sequence[LockChange]) -> LockedServer:
        """Return the server's entry with `changes` applied.

        The other parts keep their text, because another user's placeholders may differ from ours.
        """
        accepted = self.accepted or LockedServer("", {})
        instructions, tools = accepted.instructions, dict(accepted.tools)
        for change in changes:
            if change.part == "instructions":
                instructions = change.listed or ""
            elif change.tool is not None:
                tools[change.tool] = change.listed
        return LockedServer(instructions, {n: t for n, t in tools.items() if t is not None})


def _kind(locked: object, listed: object) -> Literal["new", "changed", "removed"]:
    return "new" if locked is None else "removed" if listed is None else "changed"
