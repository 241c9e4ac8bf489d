"""This module decides how long to wait before a request is retried or a stream is reopened."""

import math
import time
from collections.abc import Mapping

import trio

SHORT_LIVED = 1.0


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that `Retry-After` asks for, as a number or a date (RFC 9110, 10.2.3)."""
    value = headers.get("retry-after", "")
    try:
        seconds = float(value)
    except ValueError:
        import email.utils  # Imported late: it is slow to load, and httpx2 has loaded it by now.

        try:
            seconds = email.utils.parsedate_to_datetime(value).timestamp() - time.time()
        except (ValueError, OverflowError):
            return None
    return max(seconds, 0.0) if math.isfinite(seconds) else None


class Pacer:
    """Spaces out the reopenings of a stream.

    A stream that has ended is reopened at once, since that detects a dead server soonest. If it
    keeps ending within `SHORT_LIVED` seconds, the delay doubles each time, up to `longest`.
    """

    def __init__(self, longest: float = 30.0) -> None:
        self._longest = longest
        self._opened = -math.inf
        self._short_lives = 0

    @property
    def has_lasted(self) -> bool:
        """Whether the latest opening was long enough ago to count as a success."""
        return trio.current_time() - self._opened >= SHORT_LIVED

    async def wait(self, asked: float | None = None) -> None:
        """Wait for the next opening. `asked` is the least delay that the server asked for."""
        self._short_lives = 0 if self.has_lasted else self._short_lives + 1
        backoff = min(2.0 ** min(self._short_lives - 2, 8), self._longest)
        await trio.sleep(max(asked or 0, backoff if self._short_lives > 1 else 0))
        self._opened = trio.current_time()
