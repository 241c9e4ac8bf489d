"""Finds the processes, descriptors and temporary files that a piece of code leaves behind."""

import contextlib
import os
import tempfile
import uuid
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

_MARK = "TRIO_MCP_HOST_SWEEP"


@contextlib.contextmanager
def watch_for_leaks(*, orphans: bool) -> Iterator[Callable[[], list[str]]]:
    """Give a function that describes what has appeared since the block began, and is still there.

    Processes are found on Linux only. With `orphans`, processes that have lost their parent are
    found too, by an environment variable that they inherit.
    """
    mark = uuid.uuid4().hex
    descriptors, children = _descriptors(), _children()
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", ResourceWarning)
        usual_folder, tempfile.tempdir = tempfile.tempdir, folder
        os.environ[_MARK] = mark

        def find() -> list[str]:
            processes = (_children() - children) | (_marked(mark) if orphans else set())
            return [
                *(f"process {pid} is left" for pid in processes),
                *(f"descriptor {number} is left" for number in _descriptors() - descriptors),
                *(f"temporary file {name} is left" for name in os.listdir(folder)),
                *(str(w.message) for w in caught if w.category is ResourceWarning),
            ]

        try:
            yield find
        finally:
            tempfile.tempdir = usual_folder
            del os.environ[_MARK]


def _descriptors() -> set[str]:
    listed = os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else []
    # Listing the folder opens a descriptor too, which is closed again by now.
    return {number for number in listed if os.path.exists(f"/dev/fd/{number}")}


def _children() -> set[str]:
    lists = Path("/proc/self/task").glob("*/children")
    return {pid.decode() for path in lists for pid in _read(path).split()}


def _marked(mark: str) -> set[str]:
    environments = Path("/proc").glob("[0-9]*/environ")
    return {path.parent.name for path in environments if mark.encode() in _read(path)}


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:  # The process has just exited, or belongs to another user.
        return b""
