"""This module keeps the folders into which a sandboxed `npx` or `uvx` downloads its packages.

A server can write anything into its package cache, and the next server that is given that cache
runs what it finds there. So a sandbox never gets the cache in the real home folder, and each user
has a separate cache for each entry:

    <cache_dir>/sandboxes/<digest of the user>/<digest of the entry>/files

Only `files` is mounted in the sandbox. The folder above it belongs to the host: its modification
time says when the cache was last used, and a running sandbox holds a shared `flock` on it, so
that no host deletes a cache that is in use. `Shared.package_caches_of` names a user's folder.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import time
from pathlib import Path

from ..._config.servers import ServerConfig

KEPT_FOR = 30 * 24 * 60 * 60
MAX_CACHES = 200  # Of all users together. A cache that is in use is kept even beyond this.
INSIDE = Path("/tmp/.packages")
VARIABLES = {"npm_config_cache": str(INSIDE / "npm"), "UV_CACHE_DIR": str(INSIDE / "uv")}
_RUNNERS = frozenset({"npm", "npx", "uv", "uvx"})
_DIGEST = "[0-9a-f]" * 64


def is_runner(config: ServerConfig) -> bool:
    """Whether the entry's command is a program that downloads packages and runs them."""
    return os.path.basename(config.command) in _RUNNERS


def cache_for(config: ServerConfig, user_folder: Path | None) -> Path | None:
    """The entry's cache in one user's folder, or None if it needs none or the user is unknown."""
    if not user_folder or not is_runner(config):
        return None
    # An entry with other rights or secrets must not run the code that this entry has left.
    env, rules = sorted(config.env.items()), repr(config.sandbox)
    key = json.dumps([config.name, config.command, config.args, env, config.cwd, rules])
    return user_folder / hashlib.sha256(key.encode()).hexdigest()


def hold(cache: Path, owner: contextlib.ExitStack) -> Path | None:
    """Create a cache if need be, and keep it from being deleted until `owner` closes.

    Returns the folder to mount, or None if the cache cannot be used. The server then downloads
    its packages into memory.
    """
    try:
        for folder in (cache.parents[2], cache.parents[1], cache.parent, cache):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _lock(cache, fcntl.LOCK_SH, owner)
        os.utime(cache)
        (cache / "files").mkdir(mode=0o700, exist_ok=True)
    except OSError:
        return None
    return cache / "files"


def prune(kept: Path) -> None:
    """Delete the caches of all users that are too old or too many, but not the cache `kept`."""
    others = []
    for cache in kept.parents[1].glob(f"{_DIGEST}/{_DIGEST}"):
        with contextlib.suppress(OSError):  # Another host may be deleting it.
            if cache != kept:
                others.append((time.time() - cache.stat().st_mtime, cache))
    for newer, (age, cache) in enumerate(sorted(others), start=1):
        if age > KEPT_FOR or newer >= MAX_CACHES:
            _delete_if_unused(cache)


def delete_all(user_folder: Path) -> None:
    """Delete the caches of a user who has been removed."""
    for cache in list(user_folder.glob(_DIGEST)):
        _delete_if_unused(cache)


def _delete_if_unused(cache: Path) -> None:
    with contextlib.suppress(OSError, RecursionError), contextlib.ExitStack() as owner:
        _lock(cache, fcntl.LOCK_EX, owner)
        # The server may have left folders that are read-only, which `rmtree` cannot empty.
        for parent, folders, _ in os.walk(cache):
            for folder in (Path(parent, name) for name in folders):
                if not folder.is_symlink():
                    folder.chmod(0o700)
        shutil.rmtree(cache, ignore_errors=True)
        cache.parent.rmdir()  # This fails if the user has another cache.


def _lock(folder: Path, kind: int, owner: contextlib.ExitStack) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    owner.callback(os.close, descriptor)
    fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
