"""This module remembers for a short time who sent the requests that have ended.

A legacy server may ask a question for a call that has already returned or been cancelled. If
another user's call is in flight by then, the question must not go to that user. `questions.py` uses
this record to know who else a question could belong to.
"""

import collections
import math
from contextvars import Context
from typing import NamedTuple

import trio

from .._context import context_key

MAX_REMEMBERED = 4096


class Sender(NamedTuple):
    """The part of an `Origin` that tells users apart."""

    user: object
    context: Context


class Departed:
    """The senders of the requests that ended in the last `duration` seconds.

    At most `MAX_REMEMBERED` are kept. If one has to be dropped early, the record counts as
    incomplete until that entry would have expired.
    """

    def __init__(self, duration: float) -> None:
        self._duration = duration
        self._now = trio.lowlevel.current_clock().current_time
        self._senders = collections.OrderedDict[int, tuple[float, Sender]]()  # By request id.
        self._incomplete_until = -math.inf
        self._forgetter = trio.lowlevel.ParkingLot()

    def add(self, request: int, sender: Sender) -> None:
        if len(self._senders) >= MAX_REMEMBERED:
            _, (expiry, _) = self._senders.popitem(last=False)
            self._incomplete_until = max(self._incomplete_until, expiry)
        self._senders[request] = self._now() + self._duration, sender
        if self._forgetter:
            self._forgetter.unpark()

    def add_or_renew(self, request: int, sender: Sender) -> None:
        """Like `add`, but replace the latest entry if it has the same sender.

        This keeps one busy user from filling the record.
        """
        if self._senders:
            last, (_, previous) = next(reversed(self._senders.items()))
            if previous.user == sender.user and _same_values(previous, sender):
                del self._senders[last]
        self.add(request, sender)

    def add_unknown(self) -> None:
        """Note that a request has ended, without its sender. This is much cheaper than `add`."""
        self._incomplete_until = self._now() + self._duration

    def pop(self, request: int) -> Sender | None:
        return self._senders.pop(request, (0, None))[1]

    def senders(self) -> list[Sender] | None:
        """Return the senders, or `None` if the record is incomplete and it could be anybody."""
        now = self._now()
        if now < self._incomplete_until:
            return None
        return [sender for expiry, sender in self._senders.values() if now < expiry]

    async def forget_expired(self) -> None:
        """Run until cancelled, so that an idle connection keeps none of a user's objects alive."""
        try:
            while True:
                while not self._senders:
                    await self._forgetter.park()
                await trio.sleep(self._duration)  # One timer for each entry would cost more.
                now = self._now()
                for request in [key for key, (expiry, _) in self._senders.items() if expiry <= now]:
                    del self._senders[request]
        finally:
            self._senders.clear()


def _same_values(one: Sender, other: Sender) -> bool:
    """Whether two senders have the same values in all their context variables."""
    if not (one.context or other.context):
        return True
    return context_key(one.context) == context_key(other.context)
