"""When to open a stream again."""

import math

import trio

SHORT_LIVED = 1.0


class Pacer:
    """At once, which finds a dead server soonest, but ever slower if it keeps ending."""

    def __init__(self, longest: float = 30.0) -> None:
        self._longest = longest
        self._opened = -math.inf
        self._short_lives = 0

    async def wait(self, asked: float | None = None) -> None:
        """Wait for the next opening. `asked` is the delay that the server asked for."""
        lasted = trio.current_time() - self._opened >= SHORT_LIVED
        self._short_lives = 0 if lasted else self._short_lives + 1
        backoff = min(2.0 ** min(self._short_lives - 2, 8), self._longest)
        await trio.sleep(asked or (backoff if self._short_lives > 1 else 0))
        self._opened = trio.current_time()
