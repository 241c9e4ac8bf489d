"""The call log's file: one line of JSON for each entry.

A thread of its own encodes and writes the entries in batches, so a slow or full disk never stops a
call. Entries that cannot be kept are counted, and a `dropped` line reports the count once the disk
takes lines again. A line that was cut short is ended first, so that the next one can be parsed.
"""

import contextlib
import functools
import json
import logging
import os
import queue
import stat
import sys
import threading
import time
from collections.abc import AsyncIterator
from pathlib import Path

import trio

from .._concurrency import off_loop
from .._errors import ConfigError
from .._json import JsonObject

logger = logging.getLogger("trio_mcp_host")

OPEN_TIMEOUT = 10.0
MAX_UNWRITTEN = 8 * 1024 * 1024  # Bytes that may wait for the thread. Further entries are dropped.
WRITE_INTERVAL = 0.125  # Waking a thread for each line would cost more than the line.
CLOSE_TIMEOUT = 1.0  # For the last lines, at a normal close.
CANCEL_TIMEOUT = 0.05  # For the last lines, after a cancellation.

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def timestamp(seconds: float) -> str:
    """Format a time since the epoch as in RFC 3339, in UTC and with milliseconds."""
    whole, milliseconds = divmod(int(seconds * 1000), 1000)
    return f"{_date_and_time(whole)}.{milliseconds:03}Z"


@functools.lru_cache(maxsize=1)
def _date_and_time(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def _line(entry: JsonObject) -> bytes:
    """Encode an entry as printable ASCII, so that it is one line and harmless on a terminal."""
    return f"{_encode(entry | {'time': timestamp(entry['time'])})}\n".encode()


class LogFile:
    """Queues log entries for a thread to write, and drops them if too many are waiting."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).absolute()
        self._lock = threading.Lock()  # Guards the five below. It is never held during I/O.
        self._entries: list[JsonObject] = []
        self._size = 0
        self._must_reopen = False
        self._unwritten = 0
        self.dropped = 0
        self._work = queue.SimpleQueue[None]()  # Wakes the thread for a batch's first entry.
        self._until_closed = threading.Lock()  # Held until the close, which cuts a pause short.
        self._until_closed.acquire()
        # Only the thread uses these.
        self._descriptor = -1
        self._reported = 0  # How many of the dropped lines the file has told of.
        self._is_mid_line = False
        self._is_failing = False

    def put(self, entry: JsonObject, size: int) -> None:
        """Queue an entry of about `size` bytes, without waiting. It must not change afterwards."""
        with self._lock:
            if self._size + size > MAX_UNWRITTEN:
                self.dropped += 1
                return
            if not self._entries:
                self._work.put(None)
            self._entries.append(entry)
            self._size += size
            self._unwritten += 1

    def reopen(self) -> None:
        """Have the thread open the file again by its name, as after a rotation."""
        with self._lock:
            if not self._must_reopen:
                self._work.put(None)
            self._must_reopen = True

    @contextlib.asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        """Open the file, and run the thread that writes it until the block ends."""
        with trio.move_on_after(OPEN_TIMEOUT) as waiting:
            await off_loop(self._open, abandon_on_cancel=True)
        if waiting.cancelled_caught:
            raise ConfigError(f"the call log {self._path} did not open within {OPEN_TIMEOUT:g} s")
        writer = threading.Thread(target=self._write_until_closed, name="call log", daemon=True)
        writer.start()
        try:
            yield
        finally:
            self._until_closed.release()
            self._work.put(None)
            try:
                # The join's own timeout bounds this shield: `MockClock` would jump over a deadline.
                with trio.CancelScope(shield=True):
                    await off_loop(lambda: writer.join(CANCEL_TIMEOUT))
                if writer.is_alive():
                    await off_loop(lambda: writer.join(CLOSE_TIMEOUT), abandon_on_cancel=True)
            finally:
                if lost := self.dropped + self._unwritten:
                    logger.warning("the call log %s has lost %d lines", self._path, lost)

    # The methods below block, and run in a thread.

    def _open(self) -> None:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        # Opening a named pipe that has no reader would otherwise wait for one.
        flags |= getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
        try:
            with contextlib.ExitStack() as unless_opened:
                descriptor = os.open(self._path, flags, 0o600)
                unless_opened.callback(os.close, descriptor)
                is_mid_line = self._prepare(descriptor)
                unless_opened.pop_all()
        except OSError as error:
            raise ConfigError(f"cannot open the call log {self._path}: {error.strerror}") from None
        if self._descriptor >= 0:
            self._close_descriptor()
        self._descriptor, self._is_mid_line = descriptor, is_mid_line

    def _prepare(self, descriptor: int) -> bool:
        """Make a file private, and say whether its last line is cut short."""
        status = os.fstat(descriptor)
        is_file = stat.S_ISREG(status.st_mode)
        if sys.platform != "win32":
            os.set_blocking(descriptor, True)
            if is_file and status.st_uid != os.geteuid():
                raise ConfigError(f"the call log {self._path} belongs to another account")
            if is_file and status.st_mode & 0o077:
                os.fchmod(descriptor, 0o600)
        if not (is_file and status.st_size):
            return False
        with self._path.open("rb") as file:
            file.seek(status.st_size - 1)
            return file.read(1) != b"\n"

    def _close_descriptor(self) -> None:
        with contextlib.suppress(OSError):
            os.close(self._descriptor)

    def _write_until_closed(self) -> None:
        is_last = False
        while not is_last:
            self._work.get()
            is_last = self._until_closed.acquire(timeout=WRITE_INTERVAL)  # More entries gather.
            with self._lock:
                entries, self._entries, self._size = self._entries, [], 0
                must_reopen, self._must_reopen = self._must_reopen, False
            if must_reopen:
                try:
                    self._open()
                except ConfigError as error:
                    logger.warning("%s; its lines go to the file that was open", error)
            self._write_entries(entries)
        self._close_descriptor()

    def _write_entries(self, entries: list[JsonObject]) -> None:
        if self._is_mid_line:
            self._write(b"\n")
        if (count := self.dropped - self._reported) and not self._is_mid_line:
            if self._write(_line({"time": time.time(), "event": "dropped", "count": count})):
                self._reported += count
        written = 0 if self._is_mid_line else self._write(b"".join(map(_line, entries)))
        with self._lock:
            self._unwritten -= len(entries)
            self.dropped += len(entries) - written

    def _write(self, data: bytes) -> int:
        """Write as much as the disk takes, and return how many lines were written whole."""
        done = 0
        try:
            while done < len(data):
                done += os.write(self._descriptor, memoryview(data)[done:])
                self._is_mid_line = not data.endswith(b"\n", 0, done)
            self._is_failing &= not data
        except OSError as error:
            if not self._is_failing:
                logger.warning("the call log %s is losing lines: %s", self._path, error.strerror)
            self._is_failing = True
        return data.count(b"\n", 0, done)
