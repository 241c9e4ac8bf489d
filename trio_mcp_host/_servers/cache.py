"""Remote servers' tool lists on disk, so that a host can offer them without connecting.

One JSON file a server, replaced atomically, so that any number of processes can share the folder
without locks. Whatever goes wrong here is a miss.
"""

import contextlib
import hashlib
import json
import logging
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import attrs

from .._config.servers import ServerConfig
from .._support.concurrency import off_loop
from . import repair
from .session import Listing

logger = logging.getLogger("trio_mcp_host")

FORMAT_VERSION = 1
DEFAULT_TTL = 15 * 60
MAX_AGE = 4 * 60 * 60
MAX_FILE_SIZE = 64 * 1024 * 1024


@attrs.frozen
class Hit:
    listing: Listing
    fresh: bool


def cache_file(folder: Path, config: ServerConfig, *, signed_in: bool) -> Path:
    """A stored token rotates, so the key has only that there is one; `login` evicts."""
    headers = sorted((name.lower(), value) for name, value in config.headers.items())
    identity = [config.type, config.url, headers, attrs.astuple(config.oauth), signed_in]
    return folder / f"{hashlib.sha256(json.dumps(identity).encode()).hexdigest()}.json"


async def load(path: Path) -> Hit | None:
    try:
        return await off_loop(lambda: _read(path), abandon_on_cancel=True)
    except (OSError, ValueError, LookupError, TypeError, RecursionError, OverflowError):
        return None


def _read(path: Path) -> Hit | None:
    with path.open("rb") as file:
        stored = json.loads(file.read(MAX_FILE_SIZE))
    if stored["version"] != FORMAT_VERSION:
        return None
    info, instructions = stored["server_info"], stored["instructions"]
    listing = Listing(
        tools=list({tool["name"]: tool for tool in map(repair.tool, stored["tools"])}.values()),
        server_info=info and {key: str(info[key]) for key in ("name", "version")},
        instructions=instructions and str(instructions),
        has_resources=bool(stored["has_resources"]),
        ttl=float(stored["ttl"]),
    )
    age = time.time() - stored["saved_at"]
    fresh = 0 <= age < (listing.ttl if listing.ttl > 0 else DEFAULT_TTL)
    return Hit(listing, fresh) if fresh or 0 <= age <= MAX_AGE else None


async def save(path: Path, listing: Listing, holds_secret: Callable[[str], bool]) -> None:
    def write() -> None:
        fields = attrs.asdict(listing, recurse=False)
        text = json.dumps({"version": FORMAT_VERSION, "saved_at": time.time(), **fields})
        if holds_secret(text):  # A server can quote our credentials in a description.
            path.unlink(missing_ok=True)
            return
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(".tmp", dir=path.parent)
        try:
            with open(descriptor, "w", encoding="ascii") as file:
                file.write(text)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)

    try:
        await off_loop(write)
    except OSError as error:
        logger.debug("the tool list was not cached: %s", error)


async def evict(path: Path) -> None:
    with contextlib.suppress(OSError):
        await off_loop(path.unlink)
