"""This module caps the number of server instances that run for single clients."""

from .._errors import CallError, ConfigError
from .._failure import Failure
from .._host.instances import Instance

MAX_INSTANCES = 256
# Seconds without a call after which an instance may be stopped to make room. This is needed because
# few clients end their sessions.
EVICTABLE_AFTER = 60.0


class Capacity:
    """The instances of a whole gateway. `users` maps each instance to its user's name.

    On a gateway with users, a user may start another instance only while they have fewer than are
    still free. The first user can thus take half of them and the next a quarter, and a newcomer
    still finds room.
    """

    def __init__(self, limit: int, *, has_users: bool) -> None:
        if type(limit) is not int or limit < 1:
            raise ConfigError("max_instances must be a whole number, and at least 1")
        self._limit = limit
        self._has_users = has_users
        self.users: dict[Instance, str] = {}

    def make_room(self, user: str, server: str) -> None:
        """Make sure that `user` may start an instance of `server`, or raise `CallError`.

        At the cap, this stops the same user's longest idle instance, and never another user's. That
        instance's client is told of the lost state at its next call.
        """
        own = [instance for instance, holder in self.users.items() if holder == user]
        if self._limit - len(self.users) > (len(own) if self._has_users else 0):
            return
        idlest = max(own, key=lambda instance: instance.idle_for, default=None)
        if idlest and idlest.idle_for >= EVICTABLE_AFTER:
            idlest.retire("it gave way to another client's")
            return
        cause = (
            f"the gateway has no room to run it for one more client: this user has {len(own)} of "
            f"the {self._limit} instances that --max-instances allows"
        )
        raise CallError(
            f"The request to server {server!r} did not run, as {cause}. Try again in a minute.",
            server=server,
            may_have_run=False,
            failure=Failure(kind="blocked", cause=cause),
        )
