"""These rules decide a server's status after a failure, and when it is tried again.

They do no I/O.
"""

import math
from typing import NamedTuple

import attrs

from .._jsonrpc.failures import AuthNeeded, Fault
from .status import Status

RECONNECT_DELAYS = (0.0, 1.0, 2.0, 4.0, 8.0)
RETRY_INTERVAL = 30.0  # For a remote server that has `failed` for a transient cause.
# A connection earns its server a new set of attempts by lasting this long, or by answering a
# request. Otherwise a server that dies right after each handshake would be restarted for ever.
PROVEN_AFTER = 10.0


class Step(NamedTuple):
    """What to do after a failure: report `status`, and make the next attempt after `delay`."""

    status: Status
    delay: float


@attrs.define(eq=False, repr=False)
class Schedule:
    """Counts the reconnection attempts that one server has left."""

    _remote: bool
    _left: list[float] | None = None  # The delays not yet used. `None` until the first drop.

    def after_drop(self, fault: Fault, *, lasted: float, answered: bool) -> Step:
        """Return the step after a connection that `lasted` some seconds has been lost."""
        if self._left is None or answered or lasted >= PROVEN_AFTER:
            self._left = list(RECONNECT_DELAYS)
        return self.after_failure(fault)

    def after_failure(self, fault: Fault) -> Step:
        """Return the step after a failed attempt. An infinite delay means no more attempts."""
        if isinstance(fault, AuthNeeded):
            return Step("needs-auth", math.inf)
        asked = fault.retry_after or 0
        if self._left:
            return Step("pending", max(self._left.pop(0), asked))
        goes_on = self._remote and fault.transient
        return Step("failed", max(RETRY_INTERVAL, asked) if goes_on else math.inf)
