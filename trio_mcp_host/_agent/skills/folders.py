"""This module finds skills on disk and reads their files. It blocks, so call it in a thread.

A model chooses which file to read. So a path must stay within the skill's folder once links are
resolved, and must lead to a regular file that is not hidden.
"""

import functools
import itertools
import json
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..._config.sources import SkillsFolder
from ..._protocol.skills import MAIN, MAX_SKILL_SIZE
from . import document

MAX_ENTRIES = 2000  # The most entries that are looked at in a folder of skills, or in one skill.
MAX_NAME = 128

_NOT_LISTED = ("node_modules", "__pycache__")
# If the file is replaced after it was checked, a link is not followed and a FIFO does not block.
_FLAGS = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


class OfferedSkill(NamedTuple):
    """A skill that a model may be told of.

    A skill on disk has a `root`. A server's skill has a `server` and a `uri`.
    """

    name: str
    alias: str  # The name that its front matter gives, which may differ from its folder's.
    description: str
    root: Path | None = None  # The skill's folder, with links resolved.
    server: str = ""
    uri: str = ""


def scan(folders: Iterable[SkillsFolder]) -> tuple[list[OfferedSkill], list[str]]:
    """Return the skills in `folders`, and a warning for each skill that is left out.

    If two skills have the same name, the first keeps it.
    """
    found: dict[str, tuple[Path, OfferedSkill | None]] = {}
    warnings = []
    for folder in folders:
        try:
            paths = _skills_in(folder.path)
        except (OSError, ValueError) as error:
            warnings.append(f"the skills in {str(folder.path)!r} are left out: {cause_of(error)}")
            continue
        if paths != [folder.path] and os.path.lexists(stray := folder.path / MAIN):
            warnings.append(f"{str(stray)!r} is left out: a skill needs a folder of its own")
        for path in paths:
            name, root = folder.prefix + path.name, Path(os.path.realpath(path))
            try:
                if name not in found:
                    found[name] = root, _read_skill(name, root, folder)
                elif found[name][0] != root:
                    raise ValueError(f"{str(found[name][0])!r} has the same name")
            except (OSError, ValueError) as error:
                warnings.append(f"the skill in {str(path)!r} is left out: {cause_of(error)}")
    return [skill for _, skill in found.values() if skill], warnings


def _skills_in(folder: Path) -> list[Path]:
    """The folder of each skill in `folder`, which may itself be one skill."""
    # A folder named `skills` is never one skill. Its files would include those of the skills within
    # it, even of skills that a rule denies.
    if folder.name != "skills" and os.path.lexists(folder / MAIN):
        return [folder]
    with os.scandir(folder) as entries:
        names = [entry.name for entry in itertools.islice(entries, MAX_ENTRIES + 1)]
    if len(names) > MAX_ENTRIES:
        raise ValueError(f"the folder has more than {MAX_ENTRIES} entries")
    paths = (folder / name for name in sorted(names) if not name.startswith("."))
    return [p for p in paths if any(os.path.lexists(p / n) for n in (MAIN, "skill.md", "Skill.md"))]


def _read_skill(name: str, root: Path, folder: SkillsFolder) -> OfferedSkill | None:
    """The skill in `root`, or `None` if it is not for models. Raises if it cannot be used."""
    if not is_name(name) or name.startswith("mcp__"):
        raise ValueError("its name is too long, begins with mcp__, or has a bracket or a comma")
    if folder.within and not root.is_relative_to(os.path.realpath(folder.within)):
        raise ValueError(f"it leads out of {str(folder.within)!r}")
    front_matter, instructions = document.split(as_text(read_file(root, MAIN)))
    first_line = instructions[: document.MAX_DESCRIPTION].partition("\n")[0]
    if not (summary := _summary(front_matter, first_line)):
        return None
    return OfferedSkill(name, folder.prefix + summary[0] if summary[0] else name, summary[1], root)


@functools.lru_cache(maxsize=512)
def _summary(front_matter: str, first_line: str) -> tuple[str, str] | None:
    """A skill's name and description, or `None` if it is not for models.

    This is cached because YAML is slow to parse, and the folders are read for every prompt.
    """
    fields = document.read_fields(front_matter)
    if not document.is_for_models(fields):
        return None
    if not (description := document.description(fields, first_line)):
        raise ValueError("it has no description and no instructions")
    name = fields.get("name")
    return name.strip() if isinstance(name, str) else "", description


def is_name(name: str) -> bool:
    """Whether `name` can stand on one line of a list, and in a rule such as `Skill(name)`."""
    return 0 < len(name) <= MAX_NAME and name.isprintable() and set(name).isdisjoint("(),")


def read_file(root: Path, path: str) -> bytes:
    """Read the file at `path` within a skill's folder. Raises `OSError` or `ValueError`."""
    real = _own_file(root, path)
    with open(real, "rb", opener=lambda name, flags: os.open(name, flags | _FLAGS)) as file:
        data = file.read(MAX_SKILL_SIZE + 1) if _is_file(os.fstat(file.fileno())) else None
    if data is None or len(data) > MAX_SKILL_SIZE:
        raise ValueError(f"{path!r} changed while it was read")
    return data


def _own_file(root: Path, path: str) -> Path:
    """The real path of a skill's file. Raises `ValueError` if a model may not read it."""
    real = Path(os.path.realpath(root / path))
    if Path(path).anchor or ".." in Path(path).parts or not real.is_relative_to(root):
        raise ValueError(f"{path!r} is not a relative path that stays in the skill's folder")
    if any(part.startswith(".") for part in real.relative_to(root).parts):
        raise ValueError(f"{path!r} is a hidden file")  # Such as the `.env` of its scripts.
    try:
        status = real.lstat()
    except (FileNotFoundError, NotADirectoryError):
        raise ValueError(f"it has no file {path!r}") from None
    if not _is_file(status):
        raise ValueError(f"{path!r} is not a regular file")
    if status.st_size > MAX_SKILL_SIZE:
        raise ValueError(f"{path!r} is over the limit of {MAX_SKILL_SIZE >> 20} MiB")
    return real


def _is_file(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode)


def files_of(root: Path) -> list[str]:
    """The paths that `read_file` accepts for this skill, the least deeply nested first."""
    paths = []
    for path in itertools.islice(_walk(root), MAX_ENTRIES):
        try:
            _own_file(root, relative := path.relative_to(root).as_posix())
        except (OSError, ValueError):
            continue
        paths.append(relative)
    return sorted(paths, key=lambda path: (path.count("/"), path))


def _walk(root: Path) -> Iterator[Path]:
    queue = [root]
    for folder in queue:
        if os.access(folder, os.R_OK):
            with os.scandir(folder) as entries:
                for entry in entries:
                    yield Path(entry)
                    is_listed = entry.name[0] != "." and entry.name not in _NOT_LISTED
                    if is_listed and entry.is_dir(follow_symlinks=False):
                        queue.append(Path(entry))


def as_text(data: bytes) -> str:
    """Decode a file as UTF-8, UTF-16 or UTF-32. Raises `ValueError` if it is not text."""
    try:
        if "\0" not in (text := data.decode(json.detect_encoding(data))):
            return text
    except UnicodeDecodeError:
        pass
    raise ValueError("the file is not UTF-8 text; if it is text, save it as UTF-8")


def cause_of(error: Exception) -> str:
    """An error's text without its path, since a model is not told where skills are kept."""
    return str(getattr(error, "strerror", None) or error)
