"""This module keeps a small file for each HTTP session, so that the session survives a restart.

The file's name is a hash of the user and the session id. Another user's request with the same id
therefore finds nothing, and a listing of the folder reveals no id. The file holds what
`Client.save` describes, and never a token, an argument or a result. A session whose file is missing
or unreadable counts as ended.

Few clients end their sessions, so old and surplus files are pruned. The operator's files are at the
top of the folder, and each other user has a subfolder. The cap applies to each of those separately,
so a user who floods the gateway with sessions or client names pushes out only their own files.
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
DISK_TIMEOUT = 2.0  # After this, the request goes on and the thread finishes by itself.
MAX_THREADS = 4
KEPT_FOR = 30 * 24 * 60 * 60
MAX_FILES_OF_OPERATOR = 50_000
MAX_FILES_OF_USER = 5_000
PRUNE_INTERVAL = 60 * 60


class RecordStore:
    """The folder of session records, which all the gateways of one OS account share."""

    def __init__(self) -> None:
        self.folder = platformdirs.user_data_path("trio-mcp-host") / "gateway-sessions"
        self._threads = trio.CapacityLimiter(MAX_THREADS)
        self._pruned_at = -math.inf
        self._has_warned = False

    def record(self, user: str, *key: str | None, is_operator: bool) -> "SessionRecord":
        """Return the record that `key` names among a user's. This does not touch the disk."""
        folder = self.folder if is_operator else self.folder / _hash(user)
        return SessionRecord(self, str(folder / f"{_hash([user, *key])}.json"))

    async def attempt(self, work: Callable[[], object]) -> None:
        """Run a write in a thread. A slow or full disk must not fail the request that caused it."""
        try:
            with trio.move_on_after(DISK_TIMEOUT):
                await off_loop(work, abandon_on_cancel=True, limiter=self._threads)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("sessions will not outlast the gateway's process: %s", error)

    def prepare(self, folder: Path) -> None:
        """Prune the store if that is due, and create `folder` for a new record. This blocks."""
        if abs((now := time.time()) - self._pruned_at) >= PRUNE_INTERVAL:
            self._pruned_at = now
            _prune(self.folder, MAX_FILES_OF_OPERATOR, now)
            for of_user in self.folder.glob("*/"):
                with contextlib.suppress(OSError):
                    _prune(of_user, MAX_FILES_OF_USER, now)
                    if now - of_user.stat().st_mtime > KEPT_FOR:
                        of_user.rmdir()  # This fails unless the folder is empty.
        for each in (self.folder.parent, self.folder, folder):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)


def _hash(key: object) -> str:
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()


def _prune(folder: Path, limit: int, now: float) -> None:
    """Delete the records that are too old, and all but the newest `limit` of the rest."""
    files = []
    for path in folder.glob("*.json"):
        with contextlib.suppress(OSError):  # Another gateway may have just deleted the file.
            files.append((now - path.stat().st_mtime, path))
    for count, (age, path) in enumerate(sorted(files)):
        if age > KEPT_FOR or count >= limit:
            path.unlink(missing_ok=True)


class SessionRecord:
    """One client's file. `saved` is the content that was last read or written."""

    def __init__(self, store: RecordStore, path: str) -> None:
        self.saved: JsonObject = {}
        self._store = store
        self._path = path
        self._is_deleted = False
        self._in_order = trio.StrictFIFOLock()

    async def load(self) -> JsonObject | None:
        """Return the file's content, or None if there is no usable file.

        Raises `trio.TooSlowError` if the disk does not answer, since the session may still exist.
        """

        def read() -> object:
            os.utime(self._path)  # The session is in use again, so pruning should keep it.
            return json.loads(Path(self._path).read_bytes())

        with contextlib.suppress(OSError, ValueError), trio.fail_after(DISK_TIMEOUT):
            stored = await off_loop(read, abandon_on_cancel=True, limiter=self._store._threads)
            if isinstance(stored, dict) and stored.pop("version", None) == FORMAT_VERSION:
                self.saved = stored
                return stored
        return None

    async def save(self, describe: Callable[[], JsonObject]) -> None:
        """Write `describe()` if it has changed. It is called once earlier writes have ended."""
        async with self._in_order:
            if (fields := describe()) != self.saved and not self._is_deleted:
                await self._store.attempt(lambda: self._write(fields, is_new=not self.saved))
                self.saved = fields

    def _write(self, fields: JsonObject, *, is_new: bool) -> None:
        if is_new:
            self._store.prepare(Path(self._path).parent)
        try:
            # Only the first write creates the file, so a late write cannot revive an ended session.
            flags = os.O_WRONLY | os.O_TRUNC | (os.O_CREAT if is_new else 0)
            with open(os.open(self._path, flags, 0o600), "wb") as file:
                file.write(json.dumps({"version": FORMAT_VERSION, **fields}).encode())
        except FileNotFoundError:
            return
        except OSError:
            self._unlink()  # The old content is out of date, and must not be restored.
            raise
        if self._is_deleted:  # The session ended while this thread was writing.
            self._unlink()

    async def delete(self) -> None:
        self._is_deleted = True
        await self._store.attempt(self._unlink)

    def _unlink(self) -> None:
        Path(self._path).unlink(missing_ok=True)
