"""The servers that a user does not share: a child host, made from the gateway's own entries."""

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
    """Each hides the parent's server of its name, whose tools and errors the user never sees."""
    store = parent.shared.token_dir
    given = HostOptions(
        lazy=True,
        startup_wait=0,
        idle_stop=parent.shared.options.idle_stop or IDLE_STOP,  # No client says when a user goes.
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
    """The operator may disable, enable or remove a server, which is no change of its entry."""
    with parent.shared.status_changes.watch() as statuses:
        task_status.started()
        async for status in statuses:
            own = fleet.own.get(status.name)
            if own and own.config.disabled != (status.status == "disabled"):
                fleet.follow_config()


class _Entries:
    def __init__(self, parent: Fleet, fleet: Fleet, values: Mapping[str, str]) -> None:
        self._parent = parent
        self._fleet = fleet
        self._values = values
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
            # Otherwise it may come to use the operator's stored token at any time.
            is_off = server.status.status == "disabled"
            own.append(attrs.evolve(config, disabled=is_off, pins=shared.pins, lock_places=()))
        return own
