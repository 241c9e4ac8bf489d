"""This module handles signals for `serve`: HUP reloads, and TERM lets calls finish first."""

import contextlib
import signal
import sys
from collections.abc import Awaitable, Callable, Iterator

import trio

from trio_mcp_host import Gateway

from . import signals
from .terminal import Terminal


@contextlib.contextmanager
def delaying_term() -> Iterator[trio.Event]:
    """Delay the first TERM until the block ends, and yield an event that it sets."""
    token, terminated, received = trio.lowlevel.current_trio_token(), trio.Event(), []

    def note() -> None:
        received.append(True)
        token.run_sync_soon(terminated.set)

    try:
        with signals.intercept_first(signal.SIGTERM, note):
            yield terminated
    finally:
        if received:
            signal.raise_signal(signal.SIGTERM)


async def stop_when_drained(
    terminated: trio.Event,
    gateway: Gateway,
    grace: float,
    serving: trio.CancelScope,
    terminal: Terminal,
) -> None:
    """After TERM, give running calls `grace` seconds to finish, and then cancel `serving`."""
    await terminated.wait()
    with trio.move_on_after(grace) as waiting:
        await gateway.drain()
    if waiting.cancelled_caught:
        terminal.warn(f"calls that had not finished after {grace:g} s are cancelled")
    serving.cancel()


async def reload_on_hangup(
    reload: Callable[[], Awaitable[None]], *, task_status: trio.TaskStatus[None]
) -> None:
    """Call `reload` at each HUP, unless the HUP means that our terminal was closed."""
    if sys.platform == "win32":
        task_status.started()
        return
    had_terminal = sys.stderr.isatty()
    with trio.open_signal_receiver(signal.SIGHUP) as hangups:
        task_status.started()
        async for _ in hangups:
            if had_terminal and not sys.stderr.isatty():  # The terminal was closed.
                signal.raise_signal(signal.SIGTERM)
            else:
                await reload()
