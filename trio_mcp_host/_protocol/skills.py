"""This module implements the skills extension (SEP-2640).

A skill is a folder of instructions for a model, whose files a server offers as resources. The
skill's entry lists each file's size and digest, and repeats the front matter of its `SKILL.md`. A
person approves a skill by its entry, so a file that differs from the entry is never returned.
"""

import base64
import hashlib
import json
import posixpath
import re
from collections.abc import Mapping
from functools import partial
from types import MappingProxyType
from typing import Any
from urllib.parse import quote, unquote

import attrs

from .._concurrency import off_loop
from .._jsonrpc.failures import Fault
from . import methods, repair
from .envelope import PREFIX, finished
from .origin import Origin
from .session import Session

EXTENSION = f"{PREFIX}skills"
MAIN = "SKILL.md"
MAX_FRONT_MATTER = 64 * 1024
MAX_SKILL_SIZE = 16 * 1024 * 1024  # The specification's limit, before encoding.
_GROWTH = 3  # Base64 adds a third, and JSON's escapes can triple text that is not ASCII.
_ENVELOPE = 64 * 1024  # Room for the rest of the reply around a file.

_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_FRONT_MATTER = re.compile(r"---[ \t]*\r?\n(.*?)^---[ \t]*\r?$", re.DOTALL | re.MULTILINE)


@attrs.frozen(kw_only=True)
class Skill:
    """A server's entry for one skill, which is a folder of instructions for a model.

    Attributes:
        server: The name of the server that offers it.
        uri: The URI of its `SKILL.md`. Together with `server`, this identifies the skill.
        name: Its name, which need not be unique.
        description: What it is for.
        frontmatter: All the front matter of its `SKILL.md`.
        files: Each file's `uri`, `size` and `digest`, by its path within the skill. It is `None`
            for a skill that is generated on demand, of which only the front matter can be checked.
    """

    server: str
    uri: str
    name: str
    description: str = attrs.field(repr=False)
    frontmatter: Mapping[str, Any] = attrs.field(repr=False, hash=False)
    files: Mapping[str, Mapping[str, Any]] | None = attrs.field(repr=False, hash=False)


async def list_skills(session: Session, server: str, origin: Origin) -> list[Skill]:
    if not session.agreement.offers("extensions", EXTENSION):
        return []
    read = partial(_read_entry, server)
    skills = await methods.list_all(session, "skills/list", "skills", read, origin)
    return list({skill.uri: skill for skill in skills}.values())


async def get_skill(session: Session, server: str, uri: str, origin: Origin) -> Skill:
    if not session.agreement.offers("extensions", EXTENSION):
        raise Fault("it serves no skills", kind="bad-request", may_have_run=False)
    result = finished(await session.request("skills/get", {"uri": uri}, origin))
    try:
        skill = _read_entry(server, result.get("skill"))
    except ValueError as error:
        raise Fault(f"its entry cannot be used, as {error}") from None
    if skill.uri != uri:
        raise Fault(f"it answered with another skill, {skill.uri!r}")
    return skill


async def read_file(session: Session, skill: Skill, path: str, origin: Origin) -> bytes:
    """Read one of a skill's files. Raises `Fault` unless it matches the skill's entry."""
    path = posixpath.normpath(path)
    if not _is_inside(path) or not (skill.files is None or path in skill.files):
        cause = f"the skill's entry has no file {path!r}"
        raise Fault(cause, kind="bad-request", may_have_run=False)
    listed = None if skill.files is None else skill.files[path]
    uri = listed["uri"] if listed else skill.uri.removesuffix(MAIN) + quote(path)
    size = min(listed["size"], MAX_SKILL_SIZE) if listed else MAX_SKILL_SIZE
    # A limit that the application has chosen holds for skills too.
    room = 0 if session.link.options.max_message_size else _GROWTH * size + _ENVELOPE
    with session.link.endpoint.max_message_size.at_least(room):
        contents = (await methods.read_resource(session, uri, origin))["contents"]
    found = [item for item in contents if len(contents) == 1 or item["uri"] == uri]

    def check() -> bytes:
        if len(found) != 1:
            raise ValueError(f"came as {len(found)} items")
        item = found[0]
        data: bytes = item["text"].encode() if "text" in item else base64.b64decode(item["blob"])
        if listed and len(data) != listed["size"]:
            raise ValueError(
                f"has a size of {len(data)} bytes, and its entry says {listed['size']}"
            )
        if listed and f"sha256:{hashlib.sha256(data).hexdigest()}" != listed["digest"]:
            raise ValueError("does not match the digest in its entry")
        if path == MAIN and not _has_front_matter(data, skill.frontmatter):
            raise ValueError("does not match the front matter in its entry")
        return data

    try:
        return await off_loop(check, abandon_on_cancel=True)
    except ValueError as error:
        fix = "if the skill has been updated, get its new entry with get_skill"
        raise Fault(f"{path!r} {error}", fix=fix) from None


def _read_entry(server: str, entry: object) -> Skill:
    """Return the `Skill` for an entry. Raises `ValueError` if it is malformed or unsafe."""
    uri, frontmatter, resources = (
        repair.dig(entry, k) for k in ("uri", "frontmatter", "resources")
    )
    name, description = repair.dig(frontmatter, "name"), repair.dig(frontmatter, "description")
    if not (isinstance(name, str) and isinstance(description, str)):
        raise ValueError("its front matter lacks a name or a description")
    if not (isinstance(uri, str) and _is_inside(name) and uri.endswith(f"/{name}/{MAIN}")):
        raise ValueError(f"its URI does not end in its name and {MAIN}")
    root = uri.removesuffix(MAIN)
    files: dict[str, Mapping[str, Any]] = {}
    for file in resources if isinstance(resources, list) else ():
        where, size, digest = (repair.dig(file, key) for key in ("uri", "size", "digest"))
        path = unquote(str(where).removeprefix(root))
        if not str(where).startswith(root) or not _is_inside(path) or path in files:
            raise ValueError(f"it lists {where!r} twice, or outside its folder")
        if type(size) is not int or not _DIGEST.fullmatch(str(digest)):
            raise ValueError(f"it lacks a size or a SHA-256 digest for {path!r}")
        files[path] = {"uri": where, "size": size, "digest": digest}
    if resources != "dynamic" and MAIN not in files:
        raise ValueError(f"it does not list its {MAIN}")
    return Skill(
        server=server,
        uri=uri,
        name=name,
        description=description,
        frontmatter=frontmatter,
        files=MappingProxyType(files) if files else None,
    )


def _is_inside(path: str) -> bool:
    """Whether `path` stays inside any folder that an application joins it to."""
    return not {"", ".", ".."} & set(path.split("/")) and not re.search(r"[\\\x00-\x1f]|^\w:", path)


def _has_front_matter(data: bytes, expected: Mapping[str, Any]) -> bool:
    """Whether the YAML front matter of the file `data` equals the JSON in `expected`."""
    import yaml

    def same(node: yaml.Node | None, value: object) -> bool:
        # YAML's versions disagree on the type of `no` or `2026-01-01`. So scalars are left
        # unparsed, and each is compared as the type that the entry has there.
        if isinstance(node, yaml.MappingNode) and isinstance(value, Mapping):
            fields = {str(key.value): n for key, n in node.value if isinstance(key.value, str)}
            is_whole = len(node.value) == len(value) and fields.keys() == value.keys()
            return is_whole and all(same(fields[key], value[key]) for key in value)
        if isinstance(node, yaml.SequenceNode) and isinstance(value, list):
            return len(node.value) == len(value) and all(map(same, node.value, value))
        if not isinstance(node, yaml.ScalarNode):
            return False
        if isinstance(value, str) or node.style:
            return bool(node.value == value)
        if value is None or isinstance(value, bool):
            spelling = "null" if node.value in ("", "~") else node.value.lower()
            return bool(spelling == json.dumps(value))
        number = int(node.value, 0) if node.value.startswith(("0x", "0o")) else float(node.value)
        return number == value or node.value == str(value)

    block = _FRONT_MATTER.match(data.decode("utf-8-sig", errors="replace")[:MAX_FRONT_MATTER])
    try:
        return bool(block) and same(block and yaml.compose(block[1], yaml.BaseLoader), expected)
    except (yaml.YAMLError, ValueError, RecursionError):
        return False
