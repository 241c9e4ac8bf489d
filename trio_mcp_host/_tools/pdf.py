"""Estimates how many pages a PDF has, because a model's limits and price depend on that.

There is no PDF parser here. The page dictionaries are counted with a regular expression, and the
work on a large or malformed file is capped.
"""

import base64
import contextlib
import itertools
import re
import zlib

TOKENS_PER_PAGE = 2300  # For a page's text and image. Anthropic gives 7,000 for three pages.
BYTES_PER_PAGE = 50_000  # A guess, for a file whose pages cannot be found.
# Bytes that are decompressed from one file.
MAX_INFLATED = 8_000_000
MAX_OBJECT_STREAMS = 1000
MAX_COMPRESSED = 65_536  # Bytes that are read from one object stream.
MAX_REMEMBERED = 256

_PAGE = re.compile(rb"/Type\s{0,8}/Page\b")
# Since PDF 1.5, the pages' dictionaries may be in compressed object streams.
_OBJECT_STREAM = re.compile(rb"/ObjStm\b.{0,256}?stream\r?\n", re.DOTALL)
# A cache, keyed by length and hash so that it keeps no file in memory.
_counts: dict[tuple[int, int], int] = {}


def count_pages(encoded: str) -> int:
    """Estimate the pages of a base64 PDF. The answer is cached, as every model request needs it."""
    key = len(encoded), hash(encoded)
    if (count := _counts.get(key)) is None:
        if len(_counts) >= MAX_REMEMBERED:
            _counts.clear()
        count = _counts[key] = _pages_found(encoded) or len(encoded) * 3 // 4 // BYTES_PER_PAGE + 1
    return count


def _pages_found(encoded: str) -> int:
    try:
        data = base64.b64decode(encoded)
    except ValueError:
        return 0
    count, room = len(_PAGE.findall(data)), MAX_INFLATED
    for stream in itertools.islice(_OBJECT_STREAM.finditer(data), MAX_OBJECT_STREAMS):
        with contextlib.suppress(zlib.error):
            compressed = data[stream.end() : stream.end() + MAX_COMPRESSED]
            objects = zlib.decompressobj().decompress(compressed, room)
            count, room = count + len(_PAGE.findall(objects)), room - len(objects)
        if not room:
            break
    return count
