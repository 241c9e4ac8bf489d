"""This module defines the `Account`, which holds all that one user is served at one address."""

import attrs
import trio

from .._host.fleet import Fleet
from .._policy.policy import Policy
from .activity import Activity, Masking
from .changes import Changes
from .offer import Offer
from .unread import Unread


@attrs.frozen(eq=False, kw_only=True)
class Account:
    """One user at one address. Every client belongs to an account.

    Each account has its own `Dispatcher`, and with it its own sessions, held calls and saved
    results. A lookup by id therefore cannot find anything of another user's.
    """

    name: str
    key: str  # Names the user's stored files. See `Identity.key`.
    is_operator: bool  # The operator has the gateway's own token, or is on its stdin.
    group: str | None  # The group that the address names, or None for `/mcp` itself.
    offer: Offer
    activity: Activity  # Shared by all accounts.
    masking: Masking
    changes: Changes
    unread: Unread  # Shared by all the accounts of this user.
    nursery: trio.Nursery  # Cancelled when the user is removed.
    # The servers of the gateway's host for the operator, or of a child host for a user.
    fleet: Fleet = attrs.Factory(lambda self: self.offer.toolset.fleet, takes_self=True)

    @property
    def policy(self) -> Policy:
        return self.offer.toolset.caller.policy
