"""A server's tool list on disk, so that a host can offer it without connecting or starting it.

One JSON file a server, replaced atomically, so that any number of processes can share the folder
without locks. Whatever goes wrong here is a miss.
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
DEFAULT_TTL = 15 * 60
MAX_AGE = 4 * 60 * 60
WRITE_PATIENCE = 2.0  # After this, the write is left to finish by itself.
MAX_FILE_SIZE = 64 * 1024 * 1024
KEPT_FOR = 30 * 24 * 60 * 60  # A program's list counts for this long, and then any file is deleted.
MAX_FILES = 5000
PRUNE_INTERVAL = 60 * 60

# Only `serve` sets this, to find loops. In a key, it would hide what `status` has just saved.
_GATEWAYS_ABOVE = "TRIO_MCP_HOST_GATEWAYS"
_OUR_FILES = re.compile(r"[0-9a-f]{64}\.(json|[\w.]+\.tmp)")


@attrs.frozen
class Hit:
    listing: Listing
    fresh: bool


@attrs.define
class CacheFolder:
    path: Path
    _pruned_at: float = -math.inf

    def prune(self) -> None:
        """Every changed entry or credential leaves a file behind. Other files are left alone."""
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
    """One server's file. Its name is a hash of all that could change whose tools these are.

    `account` tells apart the token stores of several users. `env` is what the application laid
    over the process's environment, which itself differs from one terminal to the next.
    """

    def __init__(
        self,
        folder: CacheFolder,
        config: ServerConfig,
        settings: Settings,
        account: str,
        env: Mapping[str, str],
    ) -> None:
        # With the application's own `auth` or helper, there is no telling whose tools these are.
        known = config.url and not (config.auth or config.headers_helper)
        self.is_possible = settings.discovery_cache and bool(config.command or known)
        self.is_on = self.is_possible and bool(settings.lazy or not config.command)
        # A stored token rotates, so the key says only where it is stored, and a login evicts.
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
        max_age = KEPT_FOR if self._config.command else MAX_AGE
        read = partial(_read, self._path(self.signed_in), max_age)
        try:
            return await off_loop(read, abandon_on_cancel=True)
        except (OSError, ValueError, LookupError, TypeError, RecursionError, OverflowError):
            return None

    async def save(self, listing: Listing, holds_secret: Callable[[str], bool]) -> None:
        path = self._path(self.signed_in)

        def write() -> None:
            _write(path, listing, holds_secret)
            self._folder.prune()

        with trio.move_on_after(WRITE_PATIENCE):
            async with self._in_order:
                try:
                    await off_loop(write, abandon_on_cancel=True)
                except OSError as error:
                    logger.debug("the tools of %r were not cached: %s", self._config.name, error)

    async def evict(self) -> None:
        async with self._in_order:
            for signed_in in (True, False):
                with contextlib.suppress(OSError):
                    await off_loop(self._path(signed_in).unlink, abandon_on_cancel=True)


def _read(path: Path, max_age: float) -> Hit | None:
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
