"""This module finds the files that a server must not change, even in a folder that it may write.

These are the files that other programs run or obey outside the sandbox, such as git hooks, shell
start-up files and the configs of MCP hosts. Each is mounted read-only.

Only an existing path can be mounted, and the server could create a file that is missing. So the
missing files that matter most get a placeholder, whose content has the same effect as no file. It
is removed when the last sandbox that needs it ends.

If the host is killed, its guard process removes the placeholders, or else the next sandbox does.
The only placeholder that shows in the user's `git status` is that of `.mcp.json`. Git inside the
sandbox ignores it, unless the server is given the home folder. The placeholder of a lock file is an
empty folder, which `trio-mcp-host lock` replaces.
"""

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..._config.read.files import read_document, read_text
from ..._errors import ConfigError
from ..._secrets import public_entry
from ..._values import PLACEHOLDER_TIME

MAX_DEPTH = 2  # Of the folders that are searched, below a writable one.
MAX_FOLDERS = 500

_NAMES = frozenset(
    ".mcp.json .claude.json .claude .claude-plugin .codex .cursor .gemini .idea .vscode .zed "
    "opencode.json .envrc .gitconfig .gitmodules .githooks .husky .pre-commit-config.yaml .ssh "
    ".bashrc .bash_aliases .bash_login .bash_logout .bash_profile .profile .zlogin .zlogout "
    ".zprofile .zshenv .zshrc .mcp.lock.json .claude.lock.json".split()
)
# For each protected name, the files in it that can list MCP servers. "" is the path itself.
_CONFIGS = {
    ".mcp.json": ("",),
    ".claude.json": ("",),
    "opencode.json": ("",),
    ".claude": ("settings.json", "settings.local.json"),
    ".codex": ("config.toml",),
    ".cursor": ("mcp.json",),
    ".gemini": ("settings.json",),
    ".vscode": ("mcp.json",),
    ".zed": ("settings.json",),
}
_COMMENT = re.compile(r"^[ \t]*+(?://|#)(.*)", re.MULTILINE)
_OWN_WORK_TREE = re.compile(rb"\bworktree[ \t]*=|\bbare[ \t]*=[ \t]*true", re.IGNORECASE)
_MAX_GIT_CONFIG = 1024 * 1024
_IN_GIT = ("config", "config.worktree", "commondir")
_IN_HOME = (".config/autostart", ".config/fish", ".config/git", ".config/systemd", ".local/bin")

# Maps a placeholder's path to its text, or to None if it is an empty folder.
Placeholders = dict[Path, str | None]
_FOR_PROJECT = {
    ".mcp.json": '{"mcpServers": {}}\n',
    **dict.fromkeys((".mcp.lock.json", ".claude", ".vscode")),
}
_FOR_HOME = {
    **dict.fromkeys((".bashrc", ".profile", ".zprofile", ".zshenv", ".zshrc", ".gitconfig"), ""),
    # Bash reads only the first of these two files and `.profile` that exists, so each placeholder
    # must pass on to the next file.
    ".bash_profile": "for f in ~/.bash_login ~/.profile; do [ -r $f ] && { . $f; break; }; done\n",
    ".bash_login": "[ ! -r ~/.profile ] || . ~/.profile\n",
    ".claude.json": "{}\n",
    ".claude.lock.json": None,
    ".claude": None,
    ".ssh": None,
}


def well_known_files(project: Path, home: Path) -> tuple[list[Path], Placeholders]:
    """Return the protected paths that are at fixed places in the project and the home folder.

    The first result has those that are protected only if they exist. The second has those that get
    a placeholder if they are missing.
    """
    always: Placeholders = {project / name: text for name, text in _FOR_PROJECT.items()}
    always |= {home / name: text for name, text in _FOR_HOME.items()}
    return [home / name for name in _IN_HOME], always


def search(tops: list[Path]) -> tuple[list[Path], Placeholders]:
    """Look for protected paths in the folders `tops` and below them, breadth first.

    The two results are as for `well_known_files`.
    """
    found: list[Path] = []
    always: Placeholders = {}
    folders = [(str(top), 0) for top in tops]
    for folder, depth in folders:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.name == ".git" and entry.is_dir(follow_symlinks=False):
                    for git in _git_folders(Path(entry)):
                        found += [git / name for name in _IN_GIT]
                        always[git / "hooks"] = None
                    if _is_plain_repository(Path(entry)):
                        always[Path(entry, "commondir")] = "./\n"
                elif entry.name in _NAMES or entry.name == ".git":
                    found.append(Path(entry))
                elif depth < MAX_DEPTH and len(folders) < MAX_FOLDERS:
                    if entry.name != "node_modules" and entry.is_dir(follow_symlinks=False):
                        folders.append((entry.path, depth + 1))
    return found, always


def configs_among(paths: Iterable[Path]) -> list[Path]:
    """Return the files that can list MCP servers, among or inside the paths that `search` found."""
    return [path / name for path in paths for name in _CONFIGS.get(path.name, ())]


def holds_secret(config: Path) -> bool:
    """Whether a config file has a secret written out. A file that cannot be parsed counts too."""
    if not os.path.isfile(config):
        return False
    try:
        comments = _COMMENT.findall(read_text(config, required=False))
        written = {"file": read_document(config), "comments": comments}
        return public_entry(written) != written
    except (ConfigError, RecursionError):
        return True


def git_patterns(files: Iterable[Path]) -> bytes:
    """Return the lines of a git ignore file that match exactly these files.

    Without them, `git add .` in the sandbox would add a placeholder, or fail on a hidden file.
    """
    lines = []
    for file in files:
        if root := next((up for up in file.parents if os.path.lexists(up / ".git")), None):
            name = os.fsencode(file.relative_to(root)).replace(b"\n", b"\0")
            lines.append(b"/%s\n" % re.sub(rb"([][*?\\ ])", rb"\\\1", name).replace(b"\0", b"?"))
    return b"".join(lines)


def _is_plain_repository(git: Path) -> bool:
    """Whether a `commondir` placeholder is harmless in this `.git` folder.

    A server could use `commondir` to point git at other hooks and settings, so it needs a
    placeholder. But once that file exists, git ignores `core.worktree` and `core.bare`. So a
    repository that sets either gets none.
    """
    if not (os.path.isfile(git / "config") and os.access(git / "config", os.R_OK)):
        return False
    with open(git / "config", "rb") as config:
        return not _OWN_WORK_TREE.search(config.read(_MAX_GIT_CONFIG))


def _git_folders(git: Path) -> Iterator[Path]:
    """Yield a `.git` folder, and the folders in it of its submodules and work trees."""
    yield git
    for pattern in ("modules/*/HEAD", "modules/*/*/HEAD", "worktrees/*/HEAD"):
        yield from (head.parent for head in git.glob(pattern) if head.parent.name != "logs")


@contextlib.contextmanager
def placeholder(path: Path, text: str | None) -> Iterator[bool]:
    """Make sure that `path` exists during the block, by creating a placeholder if it is missing.

    Several sandboxes, in any process, may need the same placeholder. Each holds a shared `flock` on
    it, and the last to leave removes it unless the user has edited it. Yields True if the path is a
    placeholder, and False if it is the user's own file.
    """
    for last_try in (False, False, True):
        descriptor = _open_or_make(path, text)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if last_try or os.fstat(descriptor).st_nlink:
                break
        except OSError:  # Not every file system has locks.
            if last_try:
                break
        os.close(descriptor)  # Another sandbox has just ended, and is removing it.
        time.sleep(0.001)
    try:
        yield _is_unedited(path, descriptor, text)
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if _is_unedited(path, descriptor, text):
                (path.rmdir if text is None else path.unlink)()
        os.close(descriptor)


def _is_unedited(path: Path, descriptor: int, text: str | None) -> bool:
    """Whether `path` is still the placeholder that `descriptor` has open, and is unchanged."""
    now = path.lstat()  # It may have been replaced, also by another sandbox's placeholder.
    if now.st_mtime_ns != PLACEHOLDER_TIME or not os.path.samestat(now, os.fstat(descriptor)):
        return False
    return path.is_dir() if text is None else path.is_file() and path.read_bytes() == text.encode()


def _open_or_make(path: Path, text: str | None) -> int:
    with contextlib.suppress(FileExistsError):
        if text is None:
            path.mkdir(0o700)
        else:
            with open(path, "x", encoding="ascii") as file:
                file.write(text)
        os.utime(path, ns=(PLACEHOLDER_TIME, PLACEHOLDER_TIME), follow_symlinks=False)
    return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)


def is_copy(path: Path, of: Path) -> bool:
    """Whether `path` is `of`, or is named as log rotation or an editor names a copy beside it."""
    # `users.json.editing` is no copy but an empty lock file. Hiding it could leave a mount point
    # behind with that name, which would block every later edit.
    pattern = rf"[.#]?{re.escape(of.name)}(?!\.editing$)([-.~#].*)?"
    return path.parent == of.parent and bool(re.fullmatch(pattern, path.name))


def copies_of(file: Path) -> set[Path]:
    """Return the existing files for which `is_copy` holds, including `file` itself."""
    with contextlib.suppress(OSError):
        return {p for p in file.parent.iterdir() if is_copy(p, file) and not os.path.isdir(p)}
    return set()
