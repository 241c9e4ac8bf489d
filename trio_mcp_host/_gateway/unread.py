"""This module caps the memory held by replies that clients have not read yet.

A client that sends requests and does not read would otherwise make the gateway buffer without
limit. At the cap, new requests are refused, and large replies to running requests are dropped.
"""

from collections.abc import Hashable

from .._jsonrpc.codes import INTERNAL_ERROR
from .messages import ProtocolError

MAX_FOR_ONE_CLIENT = 64 * 1024 * 1024
MAX_FOR_ONE_USER = 128 * 1024 * 1024
SMALL = 4096  # A smaller reply is not counted. The cap on requests bounds their total.


class Unread:
    """The unread bytes of one user's clients.

    The operator's token may be shared by several people, so the operator has no overall cap.
    """

    def __init__(self, *, is_operator: bool) -> None:
        self._is_operator = is_operator
        self._by_client: dict[Hashable, int] = {}
        self._total = 0

    def _is_full(self, client: Hashable) -> bool:
        return self._by_client.get(client, 0) >= MAX_FOR_ONE_CLIENT or (
            self._total >= MAX_FOR_ONE_USER and not self._is_operator
        )

    def check_room(self, client: Hashable) -> None:
        """Raise `ProtocolError` if this client or its user is at the cap."""
        if self._total and self._is_full(client):
            problem = "The request did not run, as too many earlier replies are unread"
            raise ProtocolError(INTERNAL_ERROR, problem, status=429)

    def hold(self, client: Hashable, size: int) -> ProtocolError | None:
        """Count a reply's bytes until `release`. At the cap, return an error to send instead."""
        if self._is_full(client):
            problem = (
                "The request ran, and must not be repeated if it changes anything. Its reply was "
                "dropped, as too many earlier ones are unread"
            )
            return ProtocolError(INTERNAL_ERROR, problem)
        self._by_client[client] = self._by_client.get(client, 0) + size
        self._total += size
        return None

    def release(self, client: Hashable, size: int) -> None:
        self._total -= size
        if left := self._by_client.pop(client) - size:
            self._by_client[client] = left
