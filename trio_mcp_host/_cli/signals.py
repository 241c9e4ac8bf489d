"""This module handles Ctrl-C and TERM without turning either into an exception.

A `KeyboardInterrupt` can be raised anywhere. In the middle of an import, it comes out as some other
error with a traceback. So the handlers here either exit at once, or cancel the work and exit after
it has cleaned up.
"""

import contextlib
import functools
import os
import signal
from collections.abc import Callable, Iterator
from typing import NoReturn

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def _exit(number: int, frame: object = None) -> NoReturn:
    # Die of the signal itself, since only that makes a shell stop its loop or script too. A normal
    # exit would also flush stdout, which blocks for as long as a pager does not read.
    if os.name == "posix":
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    os._exit(128 + number)


def exit_at_once() -> None:
    """Make Ctrl-C and TERM end the process at once. Use it while nothing needs cleaning up."""
    for number in _SIGNALS:
        signal.signal(number, _exit)


@contextlib.contextmanager
def intercept_first(number: int, callback: Callable[[], object]) -> Iterator[None]:
    """In the block, the first signal `number` only calls `callback`. Later ones act as usual."""

    def handle(number: int, frame: object) -> None:
        signal.signal(number, before)
        callback()

    before = signal.getsignal(number)
    signal.signal(number, handle)
    try:
        yield
    finally:
        if signal.getsignal(number) is handle:
            signal.signal(number, before)


intercept_first_ctrl_c = functools.partial(intercept_first, signal.SIGINT)


@contextlib.contextmanager
def exit_after_block(cancel: Callable[[], object]) -> Iterator[None]:
    """In the block, Ctrl-C or TERM calls `cancel`, and the process exits when the block ends.

    A second signal exits at once.
    """
    received: list[int] = []

    def handle(number: int, frame: object) -> None:
        received.append(number)
        exit_at_once()
        cancel()

    before = {number: signal.signal(number, handle) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if received:
            _exit(received[0])
