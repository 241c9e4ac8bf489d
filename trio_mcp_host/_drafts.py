"""This module helps to write a file so that no reader, and no crash, finds it half written.

The content goes into a draft in the same folder, and the caller then renames or links the draft
to the file's real name. Both of those steps are atomic.
"""

import contextlib
import os
import secrets
from collections.abc import Iterator
from functools import partial
from pathlib import Path


@contextlib.contextmanager
def draft_of(path: Path, data: bytes, *, mode: int = 0o600, fsync: bool = True) -> Iterator[Path]:
    """Write `data` to a new file beside `path`, yield that file, and delete it if it is left.

    The draft is named `<path's name>.<random>.tmp`, and has `mode` less the umask. With `fsync`,
    the data has reached the disk before the draft is yielded. This blocks.
    """
    draft = path.with_name(f"{path.name}.{secrets.token_hex(8)}.tmp")
    file = open(draft, "xb", opener=partial(os.open, mode=mode))  # noqa: SIM115
    try:
        with file:
            file.write(data)
            if fsync:
                file.flush()
                os.fsync(file.fileno())
        yield draft
    finally:
        draft.unlink(missing_ok=True)
