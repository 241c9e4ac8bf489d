"""`SystemExit` and its kin, when the application's code raises them: only that call fails.

On the Trio thread such an exception would end the host, for every caller that shares it.
"""

import contextlib
import signal
import threading
import traceback
from collections.abc import Iterator


@contextlib.contextmanager
def as_failure(kinds: tuple[type[BaseException], ...] = (BaseException,)) -> Iterator[None]:
    """Replace an exception of these kinds, unless it is an `Exception` or comes from a signal."""
    try:
        yield
    except kinds as error:
        if isinstance(error, Exception) or _is_from_signal(error):
            raise
        raise RuntimeError(f"the function raised {error!r}") from error


def _is_from_signal(error: BaseException) -> bool:
    """A signal's handler interrupts whatever the main thread runs, and speaks for the program."""
    if threading.current_thread() is not threading.main_thread():
        return False
    handlers = [getattr(h, "func", h) for h in map(signal.getsignal, signal.valid_signals())]
    codes = {getattr(handler, "__code__", None) for handler in handlers}
    frames = traceback.walk_tb(error.__traceback__)
    return isinstance(error, KeyboardInterrupt) or any(f.f_code in codes for f, _ in frames)
