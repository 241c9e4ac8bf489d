"""This module decides when to list a server's tools again, after it has announced a change.

Normally the list is read at once, though at most about once a second, and the model's next turn
waits for it. Only the tools that changed are indexed again.

But some servers announce a change several times a second while nothing changes. Reading a long list
that often would take much of the event loop's time, and would delay every turn. So after three such
false alarms in quick succession, the server counts as noisy. A noisy server's list is read only
every 2 to 30 s, depending on how long a read takes, and no turn waits for it. A call to a tool that
is not in the list still has the list read at once. A real change, or 5 s without an announcement,
makes the server normal again.
"""

import math

import trio

from .._net.pacing import Pacer

FALSE_ALARMS = 3
QUIET = 5.0
REST_FACTOR = 50  # A noisy server rests this many times as long as its last listing took.
MIN_REST = 2.0
MAX_REST = 30.0


class RefreshPace:
    """The timing of one connection's refreshes. Call `wait`, read the list, then call `note`."""

    def __init__(self) -> None:
        self._pacer = Pacer(longest=1)
        self._false_alarms = 0
        self._began = self._ended = -math.inf
        self._rest: trio.CancelScope | None = None
        self._is_hurried = False

    @property
    def is_noisy(self) -> bool:
        is_busy = self._rest is not None or self._began > self._ended
        is_recent = is_busy or trio.current_time() - self._ended < QUIET
        return is_recent and self._false_alarms >= FALSE_ALARMS

    def hurry(self) -> None:
        """Skip a noisy server's rest, because a caller is waiting for the list."""
        self._is_hurried = True
        if self._rest:
            self._rest.cancel()

    async def wait(self) -> None:
        """Wait until the list should be read."""
        if trio.current_time() - self._ended >= QUIET:
            self._false_alarms = 0
        if self.is_noisy and not self._is_hurried:
            rest = min(max(REST_FACTOR * (self._ended - self._began), MIN_REST), MAX_REST)
            with trio.CancelScope() as self._rest:
                await trio.sleep_until(self._ended + rest)
        await self._pacer.wait()
        self._rest, self._began = None, trio.current_time()

    def note(self, *, changed: bool) -> None:
        """Record that the list has been read, and whether it had changed."""
        self._false_alarms = 0 if changed else self._false_alarms + 1
        self._ended, self._is_hurried = trio.current_time(), False
