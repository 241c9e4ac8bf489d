"""Turns `SystemExit` and other `BaseException`s from the application's code into errors.

A tool may call `sys.exit()`, as `argparse` does on bad input. If that exception reached the Trio
thread, it would end the host for every caller that shares it. Only the one call should fail.
"""

import contextlib
import signal
import threading
import traceback
from collections.abc import Iterator


@contextlib.contextmanager
def as_failure(kinds: tuple[type[BaseException], ...] = (BaseException,)) -> Iterator[None]:
    """Replace an exception of these kinds with a `RuntimeError`.

    An ordinary `Exception` passes unchanged, and so does one that a signal handler raised.
    """
    try:
        yield
    except kinds as error:
        if isinstance(error, Exception) or _is_from_signal(error):
            raise
        raise RuntimeError(f"the function raised {error!r}") from error


def _is_from_signal(error: BaseException) -> bool:
    """Whether `error` is Ctrl-C or came from a signal handler, and so should end the program.

    A handler runs on top of whatever the main thread was doing, so its exception can seem to come
    from a callback. We recognise it by the handler's frame in the traceback.
    """
    if threading.current_thread() is not threading.main_thread():
        return False
    handlers = [getattr(h, "func", h) for h in map(signal.getsignal, signal.valid_signals())]
    codes = {getattr(handler, "__code__", None) for handler in handlers}
    frames = traceback.walk_tb(error.__traceback__)
    return isinstance(error, KeyboardInterrupt) or any(f.f_code in codes for f, _ in frames)
