"""Watches the connections of slow requests.

Noticing that a client has disconnected, and sending it keep-alive comments, takes a second task for
the request. That task would double the cost of a quick call, and most calls are quick. So a request
only enters a dictionary here, and gets its task if it is still there after a whole interval.
"""

import logging

import trio

from ..clients import Request
from .response import Response

logger = logging.getLogger("trio_mcp_host")

# A request is watched after one to two intervals. A modern client cancels by disconnecting, so that
# must be noticed soon. A legacy client sends a notification, and needs only the keep-alives.
MODERN_INTERVAL = 0.03125
LEGACY_INTERVAL = 1.0


class Attendant:
    """Starts a watcher task for each request that is still open after `interval` seconds."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._unwatched: dict[Response, Request] = {}
        self._idle = trio.lowlevel.ParkingLot()
        self._is_idle = False

    def add(self, response: Response, request: Request) -> None:
        self._unwatched[response] = request
        if self._is_idle:
            self._is_idle = False
            self._idle.unpark()

    def remove(self, response: Response) -> bool:
        """Forget a response, and return whether it had a watcher task.

        If it had, the caller must wait for `response.is_unwatched` next.
        """
        if self._unwatched.pop(response, None):
            return False
        response.watching.cancel()
        return True

    async def run(self) -> None:
        """Start the watchers, until cancelled."""
        async with trio.open_nursery() as nursery:
            while True:
                if not self._unwatched:
                    self._is_idle = True
                    await self._idle.park()
                seen = list(self._unwatched)
                await trio.sleep(self._interval)
                self._watch_if_unfinished(seen, nursery)

    def _watch_if_unfinished(self, seen: list[Response], nursery: trio.Nursery) -> None:
        while seen:  # It is emptied, so that an idle attendant keeps no response alive.
            if request := self._unwatched.pop(response := seen.pop(), None):
                nursery.start_soon(_watch, response, request)


async def _watch(response: Response, request: Request) -> None:
    try:
        with response.watching:
            await response.attend(request.scope if request.is_modern else None)
    except Exception:  # From the web server. It must not end the other requests' watchers.
        logger.exception("a connection to the gateway failed")
        request.scope.cancel()
    finally:
        response.is_unwatched.set()
