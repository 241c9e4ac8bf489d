"""This module turns a sandbox's layout into bubblewrap's options, without doing any I/O."""

import enum
from collections.abc import Mapping
from pathlib import Path

import attrs

# Two usual options are left out on purpose. --die-with-parent fires when the spawning thread ends,
# and Trio spawns from worker threads. --new-session would take the sandbox's first process out of
# the process group that the host and the guard kill, and it is the death of that process that makes
# the kernel kill all the others. The group has no terminal, so it does not need the protection
# against injected keystrokes that --new-session gives.
_ISOLATION = ("--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL")
_ROOT = Path("/")


class Mount(enum.Enum):
    """What a server finds at a path inside its sandbox."""

    READ = enum.auto()
    WRITE = enum.auto()
    PRIVATE = enum.auto()  # A writable folder in memory, which ends with the server.
    EMPTY = enum.auto()  # A read-only folder that has only what is mounted in it.
    UNREADABLE = enum.auto()  # Hides a file: opening it fails.


@attrs.frozen
class Layout:
    """The file system as a server sees it.

    Where one mount is inside another, the inner mount decides. `links` maps each symbolic link to
    its target. A mount shows the host's file of the same path, except for the writable folders in
    `mounted_from`, which maps a path inside the sandbox to a different path on the host.
    """

    mounts: Mapping[Path, Mount]
    links: Mapping[Path, str]
    cwd: Path
    mounted_from: Mapping[Path, Path] = attrs.field(factory=dict)


def bubblewrap_options(layout: Layout, env: Mapping[str, str]) -> list[str]:
    """Return the options. They hold the server's secrets, so keep them off any command line."""
    options = [*_ISOLATION]
    mounts = {_ROOT: Mount.EMPTY, **layout.mounts}
    for path, mount in sorted(mounts.items()):
        match mount:
            case Mount.READ:
                options += ["--ro-bind", str(path), str(path)]
            case Mount.WRITE:
                options += ["--bind", str(path), str(path)]
            case Mount.UNREADABLE:  # Bubblewrap mounts with nodev, so this cannot be opened.
                options += ["--ro-bind", "/dev/null", str(path)]
            case _ if path != _ROOT:
                options += ["--tmpfs", str(path)]
    for path, source in layout.mounted_from.items():
        options += ["--bind", str(source), str(path)]
    for path, text in layout.links.items():
        options += ["--symlink", text, str(path)]
    # A writable /proc would let the server rewrite the memory of the first process.
    options += ["--dev", "/dev", "--proc", "/proc", "--remount-ro", "/proc"]
    for path, mount in mounts.items():
        if mount is Mount.EMPTY:
            options += ["--remount-ro", str(path)]
    options += ["--chdir", str(layout.cwd), "--clearenv"]
    for name, value in env.items():
        options += ["--setenv", name, value]
    return options
