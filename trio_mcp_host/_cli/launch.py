"""This module runs a command's work, and turns its errors into messages and exit codes."""

import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator

import trio

from trio_mcp_host import ConfigError, HostError, UnknownNameError

from . import signals
from .sources import Sources
from .terminal import OutputError, ReportedError, Terminal

FAILED = 1
MISTAKE = 2  # The code that click gives for a bad command line.
PIPE_CLOSED = 141  # The code that a shell reports for a program that SIGPIPE ended.


def launch(work: Callable[..., Awaitable[int]], sources: Sources, *arguments: object) -> int:
    """Run `work` under Trio and return its exit code. Ctrl-C or TERM cancels it, then exits."""
    terminal = Terminal()

    async def main() -> int:
        token, scope = trio.lowlevel.current_trio_token(), trio.CancelScope()
        code = FAILED
        with signals.exit_after_block(lambda: token.run_sync_soon(scope.cancel)), scope:
            try:
                code = await work(terminal, sources, *arguments)
            except* BrokenPipeError:
                code = PIPE_CLOSED
            except* ReportedError:
                code = FAILED
            except* (HostError, OutputError) as group:
                for error in _leaves(group):
                    terminal.error("\n".join([str(error), *getattr(error, "__notes__", ())]))
                    code = MISTAKE if isinstance(error, ConfigError | UnknownNameError) else FAILED
        return code

    with _showing_logs(terminal):
        return trio.run(main)


def _leaves(error: BaseException) -> list[BaseException]:
    """The exceptions in a group and in any groups nested in it."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in _leaves(inner)]
    return [error]


class _Warnings(logging.Handler):
    """Shows logged warnings on the terminal, with their control characters escaped."""

    def __init__(self, terminal: Terminal) -> None:
        super().__init__(logging.WARNING)
        self._terminal = terminal

    def emit(self, record: logging.LogRecord) -> None:
        if record.name != "trio_mcp_host.status":  # Each command reports failed servers itself.
            self._terminal.warn(record.getMessage())


@contextlib.contextmanager
def _showing_logs(terminal: Terminal) -> Iterator[None]:
    # The handler goes on the root logger because `mcp` also logs servers' text. Python's fallback
    # handler would print that text without escaping it.
    handler = _Warnings(terminal)
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
