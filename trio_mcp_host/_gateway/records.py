"""What is kept on disk of each HTTP session, so that it outlasts the gateway's process.

A session has one small file, which is deleted when the session ends. The file's name is a hash of
the user and the session's id, so another user's request finds nothing, and the folder gives no id
away. A file that cannot be read is a session that has ended.
"""

import contextlib
import hashlib
import json
import logging
import math
import os
import time
from collections.abc import Callable
from pathlib import Path

import platformdirs
import trio

from .._concurrency import off_loop
from .._json import JsonObject

logger = logging.getLogger("trio_mcp_host")

FORMAT_VERSION = 1
DISK_PATIENCE = 2.0  # After this, the work is left to finish by itself.
MAX_THREADS = 4
KEPT_FOR = 30 * 24 * 60 * 60
MAX_FILES = 50_000
PRUNE_INTERVAL = 60 * 60


class RecordStore:
    def __init__(self) -> None:
        self.folder = platformdirs.user_data_path("trio-mcp-host") / "gateway-sessions"
        self._threads = trio.CapacityLimiter(MAX_THREADS)
        self._pruned_at = -math.inf
        self._has_warned = False

    def of(self, *key: str | None) -> "SessionRecord":
        name = hashlib.sha256(json.dumps(key).encode()).hexdigest()
        return SessionRecord(self, str(self.folder / f"{name}.json"))

    async def attempt(self, work: Callable[[], object]) -> None:
        """A slow or full disk stops no request."""
        try:
            with trio.move_on_after(DISK_PATIENCE):
                await off_loop(work, abandon_on_cancel=True, limiter=self._threads)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("sessions will not outlast the gateway's process: %s", error)

    def prepare(self) -> None:
        """Make the folder. Few clients end their sessions, so old files are deleted."""
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        if abs((now := time.time()) - self._pruned_at) >= PRUNE_INTERVAL:
            self._pruned_at, files = now, []
            for path in self.folder.glob("*.json"):
                with contextlib.suppress(OSError):  # Another gateway may be doing the same.
                    files.append((now - path.stat().st_mtime, path))
            for count, (age, path) in enumerate(sorted(files)):
                if age > KEPT_FOR or count >= MAX_FILES:
                    path.unlink(missing_ok=True)


class SessionRecord:
    def __init__(self, records: RecordStore, path: str) -> None:
        self.saved: JsonObject = {}
        self._records = records
        self._path = path
        self._is_deleted = False
        self._in_order = trio.StrictFIFOLock()

    async def load(self) -> JsonObject | None:
        """Raises `trio.TooSlowError` if the disk does not say whether there is such a session."""

        def read() -> object:
            os.utime(self._path)
            return json.loads(Path(self._path).read_bytes())

        with contextlib.suppress(OSError, ValueError), trio.fail_after(DISK_PATIENCE):
            stored = await off_loop(read, abandon_on_cancel=True, limiter=self._records._threads)
            if isinstance(stored, dict) and stored.pop("version", None) == FORMAT_VERSION:
                self.saved = stored
                return stored
        return None

    async def save(self, describe: Callable[[], JsonObject]) -> None:
        async with self._in_order:
            if (fields := describe()) != self.saved and not self._is_deleted:
                await self._records.attempt(lambda: self._write(fields, is_new=not self.saved))
                self.saved = fields

    def _write(self, fields: JsonObject, *, is_new: bool) -> None:
        if is_new:
            self._records.prepare()
        try:
            # Only the first write makes the file, so no later one brings back an ended session.
            flags = os.O_WRONLY | os.O_TRUNC | (os.O_CREAT if is_new else 0)
            with open(os.open(self._path, flags, 0o600), "wb") as file:
                file.write(json.dumps({"version": FORMAT_VERSION, **fields}).encode())
        except FileNotFoundError:
            return
        except OSError:
            self._unlink()  # What it held is out of date.
            raise
        if self._is_deleted:
            self._unlink()

    async def delete(self) -> None:
        self._is_deleted = True
        await self._records.attempt(self._unlink)

    def _unlink(self) -> None:
        Path(self._path).unlink(missing_ok=True)
