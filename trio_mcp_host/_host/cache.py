"""The tool cache saves each server's tool list, so a host can offer the tools without connecting.

Each server has one JSON file, which only the user can read. The file is replaced atomically, so any
number of processes can share the folder without locks. A file that is damaged, unreadable or too
old counts as a cache miss, and never as an error.

The file's name is a SHA-256 hash of everything that could change which tools the server lists (see
`Cache._path`). The file holds `version` (1), `saved_at` (Unix time) and the fields of a `Listing`:
`tools`, `server_info`, `instructions`, `has_resources`, `ttl` (seconds), `capabilities` and
`revision`. Files from older releases lack the last two.

A file is deleted 30 days after it was last written, or when 5,000 other files are newer.
"""

import contextlib
import hashlib
import json
import logging
import math
import re
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import attrs
import trio

from .._concurrency import off_loop
from .._config.servers import ServerConfig
from .._config.settings import Settings
from .._drafts import draft_of
from .._protocol import repair
from .._protocol.session import Listing

logger = logging.getLogger("trio_mcp_host")

FORMAT_VERSION = 1
DEFAULT_TTL = 15 * 60  # How long a list is fresh, if the server gave no `ttlMs`.
MAX_AGE = 4 * 60 * 60  # How long a remote server's stale list is offered while the host connects.
WRITE_TIMEOUT = 2.0  # After this, the thread finishes the write with nobody waiting.
MAX_FILE_SIZE = 64 * 1024 * 1024
# A stdio server's list is usable for this long. Any older file is deleted.
KEPT_FOR = 30 * 24 * 60 * 60
MAX_FILES = 5000
PRUNE_INTERVAL = 60 * 60

# `serve` sets this variable to detect a gateway that starts itself. It is left out of the cache
# key, so that `serve` finds the lists that `status` has saved.
_GATEWAYS_ABOVE = "TRIO_MCP_HOST_GATEWAYS"
_OUR_FILES = re.compile(r"[0-9a-f]{64}\.(json|[\w.]+\.tmp)")


class Hit(NamedTuple):
    """A list from the cache. If it is not `fresh`, the host should connect to renew it."""

    listing: Listing
    fresh: bool


@attrs.define(eq=False, repr=False)
class CacheFolder:
    """The folder of cache files, which a host shares with its child hosts."""

    path: Path
    _pruned_at: float = -math.inf

    def prune(self) -> None:
        """Delete old cache files, at most once an hour. This blocks, so run it in a thread.

        Each change to an entry or a credential makes a new file, so old files would pile up. Files
        whose names are not in the cache's format are left alone.
        """
        now = time.time()
        if abs(now - self._pruned_at) < PRUNE_INTERVAL:
            return
        self._pruned_at = now
        files = []
        for path in self.path.iterdir():
            with contextlib.suppress(OSError):  # Another process may be doing the same.
                if _OUR_FILES.fullmatch(path.name):
                    files.append((now - path.stat().st_mtime, path))
        for count, (age, path) in enumerate(sorted(files)):
            if age > KEPT_FOR or count >= MAX_FILES:
                path.unlink(missing_ok=True)


class Cache:
    """Reads and writes the cache file of one server.

    `account` names the token folder, so that users with different stored tokens get different
    files. `env` is the host's `env` option. The process's own environment is not part of the key,
    because it differs from one terminal to the next.

    `is_possible` says whether this server's list can be cached at all, and `is_on` whether it is
    being cached. By default a stdio server's list is cached only with the option `lazy`.
    """

    def __init__(
        self,
        folder: CacheFolder,
        config: ServerConfig,
        settings: Settings,
        account: str,
        env: Mapping[str, str],
    ) -> None:
        # An `auth` object or a headers helper may pick any account, so such a server's list could
        # be shown to the wrong user. It is never cached.
        known = config.url and not (config.auth or config.headers_helper)
        self.is_possible = settings.discovery_cache and bool(config.command or known)
        self.is_on = self.is_possible and bool(settings.lazy or not config.command)
        # Whether an OAuth token is stored. The token itself is not in the key, since it changes
        # with each refresh. `login` and `logout` call `evict` instead.
        self.signed_in = False
        self._folder = folder
        self._config = config
        self._cwd = settings.cwd
        self._account = account
        self._env = {name: value for name, value in env.items() if name != _GATEWAYS_ABOVE}
        self._in_order = trio.StrictFIFOLock()

    def _path(self, signed_in: bool) -> Path:
        config, oauth = self._config, self._config.oauth
        key: list[object]
        if config.command:
            env = sorted({**self._env, **config.env}.items())
            key = [config.type, config.command, config.args, env, config.cwd, str(self._cwd)]
            if config.sandbox:  # What a server can reach may decide which tools it has.
                key.append(repr(config.sandbox))
        else:
            headers = sorted((name.lower(), value) for name, value in config.headers.items())
            client = [oauth.client_id, oauth.client_secret, oauth.scopes]
            key = [config.type, config.url, headers, client, signed_in and (self._account or True)]
        return self._folder.path / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()}.json"

    async def load(self) -> Hit | None:
        """Return the saved list, or `None` if there is no usable one."""
        max_age = KEPT_FOR if self._config.command else MAX_AGE
        read = partial(_read, self._path(self.signed_in), max_age)
        try:
            return await off_loop(read, abandon_on_cancel=True)
        except (OSError, ValueError, LookupError, TypeError, RecursionError, OverflowError):
            return None

    async def save(self, listing: Listing, holds_secret: Callable[[str], bool]) -> None:
        """Write `listing`, unless `holds_secret` finds a credential in it.

        Errors are only logged.
        """
        path = self._path(self.signed_in)

        def write() -> None:
            _write(path, listing, holds_secret)
            self._folder.prune()

        with trio.move_on_after(WRITE_TIMEOUT):
            async with self._in_order:
                try:
                    await off_loop(write, abandon_on_cancel=True)
                except OSError as error:
                    logger.debug("the tools of %r were not cached: %s", self._config.name, error)

    async def evict(self) -> None:
        """Delete the server's files: the one for a signed-in user and the anonymous one."""
        async with self._in_order:
            for signed_in in (True, False):
                with contextlib.suppress(OSError):
                    await off_loop(self._path(signed_in).unlink, abandon_on_cancel=True)


def _read(path: Path, max_age: float) -> Hit | None:
    """Read a cached listing. Returns `None` if it is too large, too old or of another format."""
    if path.stat().st_size > MAX_FILE_SIZE:
        return None
    stored = json.loads(path.read_bytes())
    if stored["version"] != FORMAT_VERSION:
        return None
    info, instructions = stored["server_info"], stored["instructions"]
    listing = Listing(
        tools=list({tool["name"]: tool for tool in map(repair.tool, stored["tools"])}.values()),
        server_info={key: str(info[key]) for key in ("name", "version")} if info else None,
        instructions=str(instructions) if instructions else None,
        has_resources=bool(stored["has_resources"]),
        ttl=float(stored["ttl"]),
        capabilities=repair.capabilities(stored.get("capabilities")),
        revision=str(stored["revision"]) if stored.get("revision") else None,
    )
    age = time.time() - stored["saved_at"]
    fresh = 0 <= age < (listing.ttl if listing.ttl > 0 else DEFAULT_TTL)
    return Hit(listing, fresh) if fresh or 0 <= age <= max_age else None


def _write(path: Path, listing: Listing, holds_secret: Callable[[str], bool]) -> None:
    fields = attrs.asdict(listing, recurse=False)
    text = json.dumps({"version": FORMAT_VERSION, "saved_at": time.time(), **fields})
    if holds_secret(text):  # A server can quote our credentials in a description.
        path.unlink(missing_ok=True)
        return
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with draft_of(path, text.encode(), fsync=False) as draft:
        draft.replace(path)
