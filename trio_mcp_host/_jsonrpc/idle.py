"""The idle timeout: a request with neither a reply nor progress.

One task watches all of a connection's requests, since a cancel scope for each would be a sixth of
what a call costs.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator

import attrs
import trio

from .failures import Silence

_INSTANT = 1e-6  # Rounding can leave less than a clock is able to advance.


@attrs.define
class _Timer:
    limit: float
    due: float
    pauses: int = 0
    left: float = 0.0  # While paused.


class IdleWatch:
    def __init__(self, give_up: Callable[[int, Silence], None]) -> None:
        self._give_up = give_up
        self._timers: dict[int, _Timer] = {}
        self._now = trio.lowlevel.current_clock().current_time
        self._next_look = math.inf
        self._watcher = trio.lowlevel.ParkingLot()

    def watch(self, request: int, limit: float) -> None:
        due = self._now() + limit
        self._timers[request] = _Timer(limit, due)
        if due < self._next_look:
            self._watcher.unpark()

    def heard_from(self, request: int) -> None:
        if timer := self._timers.get(request):
            self._set(timer, timer.limit)

    def forget(self, request: int) -> None:
        self._timers.pop(request, None)

    def _set(self, timer: _Timer, left: float) -> None:
        timer.left = left
        timer.due = math.inf if timer.pauses else self._now() + left
        if timer.due < self._next_look:
            self._watcher.unpark()

    @contextlib.contextmanager
    def paused(self, requests: Iterable[int]) -> Iterator[None]:
        """Stop the clocks of these requests while the server waits for our answer."""
        timers = [self._timers[number] for number in requests if number in self._timers]
        for timer in timers:
            timer.pauses += 1
            if timer.pauses == 1:
                self._set(timer, timer.due - self._now())
        try:
            yield
        finally:
            for timer in timers:
                timer.pauses -= 1
                self._set(timer, timer.left)

    async def run(self) -> None:
        while True:
            now = self._now()
            for request, timer in list(self._timers.items()):
                if timer.due - now < _INSTANT:
                    del self._timers[request]
                    cause = f"it sent neither a reply nor progress for {timer.limit:g} s"
                    cause += " (CLAUDE_CODE_MCP_TOOL_IDLE_TIMEOUT)"
                    self._give_up(request, Silence(cause, kind="idle-timeout"))
            self._next_look = min((timer.due for timer in self._timers.values()), default=math.inf)
            with trio.move_on_at(self._next_look):
                await self._watcher.park()
