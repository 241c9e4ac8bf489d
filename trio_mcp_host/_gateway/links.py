"""This module keeps the links at which users sign in to servers.

A link names a user and a server, but holding it proves nothing, since it may have been forwarded.
`wire/sign_in.py` checks who is at the browser.
"""

import secrets

import attrs
import trio

from .._host.fleet import Fleet
from .user import Identity

LIFETIME = 600.0
PAGES = "sign-in"  # The sign-in pages are at `/mcp/sign-in/`.


@attrs.define(eq=False)
class SignInLink:
    """One user's invitation to sign in to one server. `done` is set when they have."""

    identity: Identity
    fleet: Fleet  # The user's own servers.
    server: str
    id: str = attrs.field(factory=lambda: secrets.token_urlsafe(24))
    deadline: float = attrs.field(factory=lambda: trio.current_time() + LIFETIME)
    done: trio.Event = attrs.field(factory=trio.Event)

    @property
    def is_open(self) -> bool:
        is_over = self.done.is_set() or trio.current_time() >= self.deadline
        return not (is_over or self.fleet.is_closed) and self.server in self.fleet.own


class SignInLinks:
    """The links of all users. A user has at most one link for each server."""

    def __init__(self) -> None:
        # The URL of `/mcp`. It is never taken from a request, whose `Host` header could be forged.
        self.public_url: str | None = None
        self._by_id: dict[str, SignInLink] = {}
        self._by_server: dict[tuple[Fleet, str], SignInLink] = {}

    def make(self, identity: Identity, fleet: Fleet, server: str) -> SignInLink:
        """Return a new link, or extend and return the user's open link for this server."""
        link = self._by_server.get((fleet, server))
        if link and link.is_open:
            link.deadline = trio.current_time() + LIFETIME
            return link
        if link:
            del self._by_id[link.id]
        link = self._by_server[fleet, server] = SignInLink(identity, fleet, server)
        self._by_id[link.id] = link
        return link

    def find(self, id: str) -> SignInLink | None:
        return link if (link := self._by_id.get(id)) and link.is_open else None

    def url(self, page: str) -> str:
        return f"{self.public_url}/{PAGES}/{page}"

    def forget(self, fleet: Fleet) -> None:
        """Drop the links of the user who owns `fleet`."""
        for key in [key for key in self._by_server if key[0] is fleet]:
            del self._by_id[self._by_server.pop(key).id]
