"""This queue decides which call gets a server's next free connection.

Its purpose is that one user's flood of calls delays no other user. Taking turns is not enough,
because a flood of calls that hang would hold every connection until they timed out.

So a user may start a call only while their running calls are fewer than `SHARE` times the free
connections. One user alone then gets 114 of 128, two users get about 60 each, and some connections
are left for a newcomer. With 8 connections or fewer, one user can take them all. Network switches
share their buffers in this way (Choudhury and Hahne, "dynamic thresholds").
"""

import collections
from collections.abc import Hashable, Iterator

SHARE = 8


class FairQueue:
    """Holds requests by id. Each is added, may be admitted, and must then be removed."""

    def __init__(self, connections: int) -> None:
        self._free = connections
        self._users: dict[int, Hashable] = {}
        self._running = collections.Counter[Hashable]()
        # The users in the order of their turns, and each one's requests in the order of arrival.
        self._waiting: dict[Hashable, collections.OrderedDict[int, None]] = {}

    def add(self, request: int, user: Hashable) -> None:
        self._users[request] = user
        self._waiting.setdefault(user, collections.OrderedDict())[request] = None

    def remove(self, request: int) -> None:
        user = self._users.pop(request)
        if request in self._waiting.get(user, ()):
            del self._waiting[user][request]
            if not self._waiting[user]:
                del self._waiting[user]
        else:
            self._free += 1
            self._running[user] -= 1
            if not self._running[user]:
                del self._running[user]

    def admit(self) -> Iterator[int]:
        """Yield the requests that may start now, and count them as running."""
        while self._free:
            for user in self._waiting:
                if self._running[user] < SHARE * self._free:
                    break
            else:
                return
            line = self._waiting.pop(user)
            request, _ = line.popitem(last=False)
            if line:
                self._waiting[user] = line
            self._free -= 1
            self._running[user] += 1
            yield request
