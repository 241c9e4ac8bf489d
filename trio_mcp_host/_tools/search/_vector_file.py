"""Caches tools' embedding vectors in a SQLite file, which several processes may share.

The file is `vectors-v1.sqlite3` in the host's `cache_dir`, and only its user can read it. A
vector's key is a hash of the tool's text and of the model's identity, so the vectors of one model
or build are never used for another.

Any error counts as a cache miss, because a vector can always be computed again. A vector with a
wrong checksum is ignored, and a corrupt file is deleted. Importing this module and calling it both
block, so both belong in a thread.
"""

import contextlib
import hashlib
import logging
import sqlite3
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ..._forks import create_private_file, sqlite_connections

logger = logging.getLogger("trio_mcp_host")

FORMAT_VERSION = 1  # In the file's name, so that two releases can share a folder.
MAX_ROWS = 50_000  # 80 MB with MiniLM. The oldest go first.
_LOCK_WAIT = 1.0

# `key` is a SHA-256 of the model and the text, and `vector` has little-endian 32-bit floats.
_SCHEMA = """CREATE TABLE IF NOT EXISTS vectors (
    id INTEGER PRIMARY KEY, key BLOB NOT NULL UNIQUE, vector BLOB NOT NULL, crc32 INTEGER NOT NULL
)"""


class VectorFile:
    """The cached vectors of one model, by text. `model` is the `Encoder.identity`."""

    def __init__(self, folder: Path, model: str) -> None:
        self._path = folder / f"vectors-v{FORMAT_VERSION}.sqlite3"
        self._model = model

    def load(self, texts: Sequence[str]) -> dict[str, bytes]:
        found = {}

        def select(database: sqlite3.Connection) -> None:
            for text in texts:
                query = "SELECT vector, crc32 FROM vectors WHERE key = ?"
                for vector, checksum in database.execute(query, [self._key(text)]):
                    if isinstance(vector, bytes) and zlib.crc32(vector) == checksum:
                        found[text] = vector

        self._transact(select)
        return found

    def save(self, vectors: Mapping[str, bytes]) -> None:
        def insert(database: sqlite3.Connection) -> None:
            rows = [(self._key(text), v, zlib.crc32(v)) for text, v in vectors.items()]
            database.executemany("INSERT OR REPLACE INTO vectors VALUES (NULL, ?, ?, ?)", rows)
            database.execute(
                "DELETE FROM vectors WHERE id <= (SELECT max(id) FROM vectors) - ?", [MAX_ROWS]
            )

        self._transact(insert)

    def _key(self, text: str) -> bytes:
        return hashlib.sha256(f"{self._model}\0{text}".encode(errors="surrogatepass")).digest()

    def _transact(self, work: Callable[[sqlite3.Connection], None]) -> None:
        """Run `work` in one transaction on a new connection. Errors are only logged."""
        try:
            create_private_file(self._path)
            with (
                sqlite_connections,
                contextlib.closing(sqlite3.connect(self._path, timeout=_LOCK_WAIT)) as database,
                database,
            ):
                database.execute("PRAGMA synchronous = OFF")
                database.execute(_SCHEMA)
                work(database)
        except (sqlite3.Error, OSError) as error:
            logger.debug("the vectors in %s cannot be used: %s", self._path, error)
            if getattr(error, "sqlite_errorname", "") in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
                with contextlib.suppress(OSError):
                    self._path.unlink()
