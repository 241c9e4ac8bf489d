"""This module decides which files a server's sandbox has. It reads the disk, and changes nothing.

`make_plan` first mounts what the server gets: the system, its own program, and the paths that its
entry gives it. It then mounts over the parts of those that must be read-only or hidden.

Everything is mounted at its real path, and the symbolic links on the way to it are made again
inside the sandbox. So a link in a given folder can lead only to what the sandbox has anyway.
"""

import glob
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

import attrs

from ..._config.servers import SandboxRules, ServerConfig
from ..._config.settings import Settings
from ..._jsonrpc.transport import HostFiles
from ..._values import home
from . import protected
from .arguments import Layout, Mount
from .paths import is_within, links_to, real, refusal
from .program import SYSTEM, ProgramFiles

# The parts of /etc that programs need. The rest can hold the passwords and keys of services.
_ETC = (
    "alternatives ca-certificates/extracted crypto-policies fonts group hosts java* ld.so.cache "
    "localtime nsswitch.conf os-release passwd pki/ca-trust pki/tls/certs pki/tls/cert.pem "
    "pki/tls/openssl.cnf services ssl/cert.pem ssl/certs ssl/openssl.cnf"
).split()
_BASIC_VARIABLES = ("PATH", "LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "LOGNAME", "TZ", "USER")
_TMP = Path("/tmp")
_KERNEL = (Path("/proc"), Path("/dev"))


@attrs.frozen
class Plan:
    """What the transport must create, mount and watch for one sandbox.

    Attributes:
        layout: The mounts and links.
        placeholders: Stand-ins for missing protected files, to create before the sandbox starts.
        folders: Missing folders of the host's own, to create so that they can be hidden. Unlike
            placeholders, they are not removed afterwards.
        protective_mounts: The mounts that protect or hide a path. Each stops working if its file
            is replaced from outside.
        configs: The config files that the server may read, because they hold no secret now.
        copies: For each of the host's `copied_files` in a visible folder, the copies that exist.
        ignored: The path and content of a git ignore file for the private home, if one is needed.
    """

    layout: Layout
    placeholders: protected.Placeholders
    folders: list[Path]
    protective_mounts: list[Path]
    configs: list[Path]
    copies: dict[Path, set[Path]]
    ignored: dict[Path, bytes]


def environment(config: ServerConfig, settings: Settings) -> dict[str, str]:
    """The server's variables: its own, and a few that every program expects."""
    names = [name for name in _BASIC_VARIABLES if name not in config.withheld]
    return {
        **{name: settings.env[name] for name in names if name in settings.env},
        "HOME": str(_home(settings)),
        "TMPDIR": str(_TMP),
        "CLAUDE_PROJECT_DIR": str(settings.cwd),
        **config.env,
    }


def make_plan(config: ServerConfig, settings: Settings, host_files: HostFiles, file: Path) -> Plan:
    """Plan the sandbox of an entry whose command has been found at `file`.

    Raises `ConnectionLost` if the entry's rules cannot be followed.
    """
    rules = config.sandbox
    assert rules
    project, user_home, cwd = real(settings.cwd), _home(settings), Path(config.cwd or settings.cwd)
    _check_given(rules, project)
    writable = [real(path) for path in rules.allow_write]
    given = [*map(real, rules.allow_read), *writable]

    host_path = settings.env.get("PATH", os.defpath)
    root = real(rules.unapproved_in) if rules.unapproved_in else None
    program = ProgramFiles(user_home, config.env.get("PATH", host_path), host_path, root)
    program.add_command(file, config.args, cwd)
    code = [*program.paths, *([rules.plugin] if rules.plugin else [])]
    etc = [Path(found) for name in _ETC for found in glob.glob(f"/etc/{name}")]
    system = [path for path in (*SYSTEM, *etc) if os.path.exists(path)]

    # First, mount what the server gets.
    mounts = _Mounts()
    for path in system:
        mounts.add(real(path), Mount.READ)
    mounts.put(_TMP, Mount.PRIVATE)
    if not is_within(user_home, given):
        mounts.put(user_home, Mount.PRIVATE)
    if mounts.at(project) is Mount.READ and not is_within(project, given):
        # Hide a project that is inside a system folder, as /usr/src/app is in many containers.
        mounts.table.setdefault(str(project), Mount.EMPTY)
    for path in sorted(map(real, (*code, *rules.allow_read))):
        if not is_within(path, writable):
            mounts.add(path, Mount.READ)
    for path in writable:
        mounts.put(path, Mount.WRITE)
    # A working folder that was not given is made read-only. If it were writable in memory, as the
    # private home is, files that the server saved there would be lost without an error.
    if mounts.at(real(cwd)) not in (Mount.READ, Mount.WRITE):
        mounts.table.setdefault(str(real(cwd)), Mount.EMPTY)

    # Then protect and hide parts of that: code, denied paths, secrets and protected files.
    on_path = [Path(folder) for folder in host_path.split(os.pathsep) if os.path.isabs(folder)]
    for path in map(real, (*code, *on_path, Path(sys.prefix)) if writable else ()):
        if os.path.exists(path) and path not in writable:
            mounts.restrict(path, Mount.READ)
    _deny(mounts, rules, [*given, real(file)])
    copies = {
        path: protected.copies_of(path)
        for path in map(real, host_files.copied_files)
        if mounts.at(path.parent) in (Mount.READ, Mount.WRITE) and path not in given
    }
    files = [*host_files.secret_files, *host_files.copied_files]
    folders = _hide(mounts, host_files.secret_folders, set(files).union(*copies.values()), given)
    tops = [folder for folder in (project, user_home) if is_within(folder, given)]
    found, always = protected.search(list(dict.fromkeys([*tops, *writable, *given])))
    configs = [*host_files.config, *protected.configs_among([*found, project / ".mcp.json"])]
    readable = _hide_secrets(mounts, configs, given)
    placeholders = {}
    if writable:
        known, known_always = protected.well_known_files(project, user_home)
        always |= known_always | dict.fromkeys(host_files.locks)
        placeholders = _protect(mounts, writable, [*found, *known, *host_files.config], always)
        _check_locks(mounts, host_files.locks, writable)
    mounts.pin()

    # Finally, recreate the links that no mounted folder already contains.
    named = (*system, *code, *rules.allow_read, *rules.allow_write, cwd, Path(home(settings.env)))
    links = {
        place: text
        for path in named
        for place, text in links_to(path).items()
        if mounts.at(place) not in (Mount.READ, Mount.WRITE)
    }
    table = {Path(name): mount for name, mount in mounts.table.items()}
    stand_ins = [path for path, mount in table.items() if mount is Mount.UNREADABLE]
    stand_ins += [path for path, text in placeholders.items() if text is not None]
    patterns = protected.git_patterns(path for path in stand_ins if is_within(path, writable))
    ignore = user_home / ".config/git/ignore"
    ignored = {ignore: patterns} if patterns and mounts.at(ignore) is Mount.PRIVATE else {}
    layout = Layout(table, links, real(cwd))
    return Plan(
        layout, placeholders, folders, mounts.protective_mounts(), readable, copies, ignored
    )


def _home(settings: Settings) -> Path:
    """Return the path of the server's home folder.

    It is the same path as the real home, where possible, so that a given `~/notes` has that name
    inside the sandbox too.
    """
    path = real(home(settings.env))
    is_usable = path.parent != path and path not in map(real, SYSTEM) and os.path.isdir(path)
    return path if is_usable and not is_within(path, _KERNEL) else Path("/home/sandbox")


@attrs.define
class _Mounts:
    """The mounts that have been planned so far, by path."""

    table: dict[str, Mount] = attrs.field(factory=dict)

    def at(self, path: Path) -> Mount | None:
        """The mount that decides what can be done at `path`."""
        name = str(path)
        while name and name not in self.table:
            name = name.rpartition("/")[0]
        return self.table.get(name or "/")

    def put(self, path: Path, mount: Mount) -> None:
        self.table[str(path)] = mount

    def add(self, path: Path, mount: Mount) -> None:
        """As `put`, unless a mount above `path` already gives the same access."""
        if self.at(path) is not mount:
            self.put(path, mount)

    def restrict(self, path: Path, mount: Mount) -> None:
        """Make `path` read-only, or hide it, if it is writable or visible."""
        now = self.at(path)
        if now is Mount.WRITE or (now is Mount.READ and mount is not Mount.READ):
            self.put(path, mount)

    def pin(self) -> None:
        """Mount each writable folder above a mount on itself, so that it cannot be renamed.

        Otherwise the server could move the folder aside, with the protected file in it, and put a
        folder of its own in its place.
        """
        writable = tuple(name for name, mount in self.table.items() if mount is Mount.WRITE)
        for name in [name for name in self.table if name.startswith(writable)]:
            for parent in Path(name).parents:
                if self.at(parent) is Mount.WRITE:
                    self.put(parent, Mount.WRITE)

    def protective_mounts(self) -> list[Path]:
        """Return the mounts without which the server could change or see more."""
        return [
            path
            for name, mount in self.table.items()
            if (around := self.at((path := Path(name)).parent)) is Mount.WRITE
            or (around is Mount.READ and mount in (Mount.EMPTY, Mount.UNREADABLE))
        ]


def _hiding(path: Path) -> Mount:
    """Return the kind of mount that hides `path`."""
    return Mount.EMPTY if os.path.isdir(path) else Mount.UNREADABLE


def _check_given(rules: SandboxRules, project: Path) -> None:
    """Refuse an allowed path that is missing, is in /proc or /dev, or is a link to elsewhere."""
    named = [("allowRead", path) for path in rules.allow_read]
    named += [("allowWrite", path) for path in rules.allow_write]
    # Links in these folders are not trusted: a server or the project's author may have made them.
    exposed = [project, *(real(path) for _, path in named if not os.path.islink(path))]
    for key, path in named:
        if not os.path.exists(path):
            raise refusal(
                f"its sandbox's {key} has {str(path)!r}, which does not exist",
                "create it, or correct the path",
            )
        if is_within(target := real(path), _KERNEL):
            raise refusal(f"its sandbox's {key} has {str(path)!r}", "a sandbox has its own")
        for link in links_to(path):
            around = [folder for folder in exposed if is_within(link, [folder])]
            is_last = link == real(path.parent) / path.name
            if (around or is_last) and not is_within(target, around):
                raise refusal(
                    f"its sandbox's {key} has {str(path)!r}, which a link leads out to "
                    f"{str(target)!r}",
                    "name that path itself, if you mean to give it",
                )


def _deny(mounts: _Mounts, rules: SandboxRules, needed: list[Path]) -> None:
    """Apply `denyWrite` and `denyRead`. Refuse a denial of a path that the entry also needs."""
    writable = [real(path) for path in rules.allow_write]
    denials: Mapping[str, tuple[Iterable[Path], list[Path], tuple[Mount, ...]]] = {
        "denyWrite": (rules.deny_write, writable, (Mount.WRITE,)),
        "denyRead": (rules.deny_read, needed, (Mount.READ, Mount.WRITE)),
    }
    for key, (paths, wanted, affected) in denials.items():
        for path in paths:
            target = real(path)
            for each in wanted:
                if is_within(each, [target]):
                    raise refusal(
                        f"its sandbox needs {str(each)!r}, but {key} has {str(path)!r}",
                        "remove one of the two; what is not allowed is denied anyway",
                    )
            if mounts.at(target) in affected and not os.path.exists(target):
                raise refusal(
                    f"its sandbox's {key} has {str(path)!r}, which does not exist and so cannot "
                    "be protected",
                    "create it, or correct the path",
                )
            _check_no_replaceable_link(mounts, path)
            if key == "denyRead":
                mounts.table = {
                    name: mount
                    for name, mount in mounts.table.items()
                    if not name.startswith(f"{target}/")
                }
            mounts.restrict(target, _hiding(target) if key == "denyRead" else Mount.READ)


def _hide(
    mounts: _Mounts, folders: tuple[Path, ...], files: set[Path], given: list[Path]
) -> list[Path]:
    """Hide the host's secret folders and files.

    Returns the folders that do not exist yet. They must be created to be hidden, since the host may
    put secrets in them while the sandbox runs.
    """
    missing = []
    for path in (*folders, *sorted(files)):
        target = real(path)
        if any(is_within(each, [target]) for each in given):
            continue  # The entry asks for this path, or for a part of it.
        _check_no_replaceable_link(mounts, path)
        if os.path.exists(target):
            mounts.restrict(target, _hiding(target))
        elif path in folders and mounts.at(target) in (Mount.READ, Mount.WRITE):
            if os.access(next(filter(os.path.exists, target.parents)), os.W_OK):
                mounts.restrict(target, Mount.EMPTY)
                missing.append(target)
    return missing


def _hide_secrets(mounts: _Mounts, configs: list[Path], given: list[Path]) -> list[Path]:
    """Hide each config that has a secret written out, and return the other visible configs."""
    readable = []
    for path in dict.fromkeys(map(real, configs)):
        if path not in given and mounts.at(path) in (Mount.READ, Mount.WRITE):
            if protected.holds_secret(path):
                mounts.put(path, Mount.UNREADABLE)
            elif os.path.isdir(path.parent) and not os.path.isdir(path):
                readable.append(path)
    return readable


def _check_locks(mounts: _Mounts, locks: Iterable[Path], writable: list[Path]) -> None:
    """Refuse the sandbox if its server could create a lock file by first creating its folder."""
    for lock in map(real, locks):
        if mounts.at(lock) is Mount.WRITE and lock not in writable and not lock.parent.exists():
            raise refusal(
                f"its sandbox cannot protect {str(lock)!r}, whose folder does not exist",
                "create that folder",
            )


def _protect(
    mounts: _Mounts, writable: list[Path], found: list[Path], always: protected.Placeholders
) -> protected.Placeholders:
    """Make protected files read-only, and return the placeholders that are needed.

    A path in `found` is protected only if it exists. A path in `always` gets a placeholder if it is
    missing.
    """
    placeholders = {}
    for path in sorted({*found, *always}):
        _check_no_replaceable_link(mounts, path)
        # A protected file that is itself named in allowWrite stays writable.
        if mounts.at(target := real(path)) is not Mount.WRITE or target in writable:
            continue
        if path in always and os.access(target.parent, os.W_OK):
            placeholders[target] = always[path]
        if target in placeholders or os.path.exists(target):
            mounts.restrict(target, Mount.READ)
    return placeholders


def _check_no_replaceable_link(mounts: _Mounts, path: Path) -> None:
    """Refuse to protect a path that is reached through a link in a writable folder.

    Nothing can be mounted on a link, so the server could replace the link with a file of its own.
    """
    for link in links_to(path):
        if mounts.at(link) is Mount.WRITE:
            raise refusal(
                f"its sandbox cannot protect {str(path)!r}, because {str(link)!r} is a link in a "
                "writable folder",
                "put what the link leads to in its place, or give narrower folders in allowWrite",
            )
