"""This module finds where paths really lead, and makes the error for a sandbox that is refused."""

import errno
import os
from collections.abc import Iterable
from pathlib import Path

from ..._jsonrpc.failures import ConnectionLost

MAX_LINKS = 40  # As in Linux.


def refusal(reason: str, fix: str) -> ConnectionLost:
    """Return the error for a server that cannot be started in its sandbox."""
    return ConnectionLost(reason, kind="sandbox", fix=fix)


def real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def is_within(path: Path, folders: Iterable[Path]) -> bool:
    """Whether `path` is one of `folders` or is below one. No link is followed."""
    parts = path.parts
    return any(parts[: len(folder.parts)] == folder.parts for folder in folders)


def links_to(path: Path) -> dict[Path, str]:
    """Return the real location and the target of each symbolic link on the way to `path`."""
    links: dict[Path, str] = {}
    # Strings take a third of the time of `Path`, and each start follows dozens of paths.
    here, ahead, followed = "", str(path).split("/"), 0
    while ahead:
        if (name := ahead.pop(0)) == "..":
            here = here.rpartition("/")[0]
        elif name not in ("", "."):
            try:
                text = os.readlink(step := f"{here}/{name}")
            except OSError:
                here = step
                continue
            if (followed := followed + 1) > MAX_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(path))
            links[Path(step)] = text
            here, ahead = "" if text.startswith("/") else here, [*text.split("/"), *ahead]
    return links
