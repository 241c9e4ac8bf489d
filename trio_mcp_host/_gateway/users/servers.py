"""This module runs the servers that a user must not share, in a child of the gateway's host.

Those are the servers whose entry uses a personal variable, and the remote servers that could sign
in with a stored token. The user's copy hides the parent's server of the same name, so the user
never sees the tools or errors that the operator's credentials produce.
"""

import contextlib
from collections.abc import AsyncIterator, Mapping

import attrs
import trio

from ..._concurrency import hidden_nursery
from ..._config.options import HostOptions
from ..._config.restrictions import ClaudeSettings
from ..._config.servers import ServerConfig
from ..._config.sources import Loaded
from ..._host.fleet import Fleet, open_fleet
from ..._host.instances import IDLE_STOP
from ..user import Identity
from .stored import token_folder


@contextlib.asynccontextmanager
async def open_own_servers(parent: Fleet, identity: Identity) -> AsyncIterator[Fleet]:
    """Yield the user's fleet. Its own servers start on demand, and use the user's token folder."""
    store = parent.shared.token_dir
    given = HostOptions(
        lazy=True,
        startup_wait=0,
        # Nothing tells the gateway that a user has gone away, so idle servers must stop.
        idle_stop=parent.shared.options.idle_stop or IDLE_STOP,
        token_dir=store and token_folder(store, identity.key),
    )
    options, settings = parent.shared.for_child(given)
    nothing = Loaded([], ClaudeSettings())
    async with open_fleet(options, settings, nothing, parent) as fleet, hidden_nursery() as nursery:
        fleet.shared.how_to_sign_in = "call the tool sign_in, which gives a link for your browser"
        fleet.derive = _Entries(parent, fleet, identity.user.env).derive
        await nursery.start(_follow_switches, parent, fleet)
        fleet.follow_config()
        for server in list(fleet.own.values()):
            await server.prepared.wait()
        yield fleet
        nursery.cancel_scope.cancel()


async def _follow_switches(
    parent: Fleet, fleet: Fleet, *, task_status: trio.TaskStatus[None]
) -> None:
    """Disable or enable the user's copy of a server when the operator does so to the original."""
    with parent.shared.status_changes.watch() as statuses:
        task_status.started()
        async for status in statuses:
            own = fleet.own.get(status.name)
            if own and own.config.disabled != (status.status == "disabled"):
                fleet.follow_config()


class _Entries:
    """Derives a user's entries from the parent's, each time that those change."""

    def __init__(self, parent: Fleet, fleet: Fleet, values: Mapping[str, str]) -> None:
        self._parent = parent
        self._fleet = fleet
        self._values = values
        # The entries as last filled in with the user's values, so that unchanged ones are reused.
        self._read: dict[tuple[object, frozenset[str]], ServerConfig] = {}

    def derive(self) -> list[ServerConfig]:
        theirs = self._fleet.user_variables = self._parent.user_variables
        before, self._read, own = self._read, {}, []
        for server in self._parent.servers.values():
            config = shared = server.config
            if shared.for_user and not theirs.isdisjoint(shared.personal):
                key = shared.for_user, theirs
                config = before.get(key) or shared.for_user(theirs, self._values)
                self._read[key] = config
            elif shared.instance or not shared.can_sign_in:
                continue
            # A server that can sign in gets a copy too, or it could use the operator's stored
            # token.
            is_off = server.status.status == "disabled"
            own.append(attrs.evolve(config, disabled=is_off, pins=shared.pins, lock_places=()))
        return own
