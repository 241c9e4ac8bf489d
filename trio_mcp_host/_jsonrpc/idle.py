"""The idle timeout, which fails a request that gets neither a reply nor progress for too long.

One task watches all of a connection's requests. A cancel scope for each request would be simpler,
but would make up a sixth of the cost of a call.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator

import attrs
import trio

from .failures import Silence

# Less time than this counts as none, as rounding can leave too little for a clock to advance by.
_TOLERANCE = 1e-6


@attrs.define(eq=False, repr=False)
class _Timer:
    limit: float
    due: float
    pauses: int = 0  # How many `paused` blocks cover this timer.
    left: float = 0.0  # The seconds that remain, while the timer is paused.


class IdleWatch:
    """The idle timers of one connection. It calls `give_up` for each request that times out."""

    def __init__(self, give_up: Callable[[int, Silence], None]) -> None:
        self._give_up = give_up
        self._timers: dict[int, _Timer] = {}
        self._now = trio.lowlevel.current_clock().current_time
        self._next_check = math.inf
        self._watcher = trio.lowlevel.ParkingLot()

    def watch(self, request: int, limit: float) -> None:
        """Start a timer of `limit` seconds for the request."""
        due = self._now() + limit
        self._timers[request] = _Timer(limit, due)
        if due < self._next_check:
            self._watcher.unpark()

    def heard_from(self, request: int) -> None:
        """Restart the request's timer, because the server has reported progress."""
        if timer := self._timers.get(request):
            self._set(timer, timer.limit)

    def forget(self, request: int) -> None:
        self._timers.pop(request, None)

    def _set(self, timer: _Timer, left: float) -> None:
        timer.left = left
        timer.due = math.inf if timer.pauses else self._now() + left
        if timer.due < self._next_check:
            self._watcher.unpark()

    @contextlib.contextmanager
    def paused(self, requests: Iterable[int]) -> Iterator[None]:
        """Pause these requests' timers while the server waits for our answer to a question."""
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
        """Fail each request when its timer expires. This runs until it is cancelled."""
        while True:
            now = self._now()
            for request, timer in list(self._timers.items()):
                if timer.due - now < _TOLERANCE:
                    del self._timers[request]
                    cause = f"it sent neither a reply nor progress for {timer.limit:g} s"
                    cause += " (CLAUDE_CODE_MCP_TOOL_IDLE_TIMEOUT)"
                    self._give_up(request, Silence(cause, kind="idle-timeout"))
            self._next_check = min((timer.due for timer in self._timers.values()), default=math.inf)
            with trio.move_on_at(self._next_check):
                await self._watcher.park()
