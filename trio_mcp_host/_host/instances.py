"""An instance is a separate run of a server for one gateway client, which keeps its state private.

An `Instance` has the entry, restrictions and credentials of the host's server, which is called its
`original`. Each client has an `InstanceFleet`, a child host whose own servers are that client's
instances. From the moment that an instance has listed its tools until it ends, the client sees the
instance in place of the original.
"""

import copy
from typing import Any, Protocol

import attrs
import trio

from .._jsonrpc.failures import AuthNeeded, Fault
from .._protocol.origin import SoleClient
from .._protocol.session import Listing
from .fleet import Fleet
from .shared import Shared
from .supervisor import Supervisor

IDLE_STOP = 30 * 60.0  # Unless the host has an `idle_stop`.

_SHARE_IT = 'if it cannot run once for each client, put "share": true in its entry'


class InstanceOwner(SoleClient, Protocol):
    """The gateway client that a fleet of instances belongs to."""

    @property
    def is_listening(self) -> bool:
        """Whether the client has a stream open on which it can hear of resource changes."""

    def on_list_changed(self, kind: str) -> None:
        """The client's list of `kind` ("tools", "prompts" or "resources") has changed."""

    def on_ended(self, instance: "Instance") -> None: ...


class InstanceFleet(Fleet):
    """The child host that holds one gateway client's instances."""

    def __init__(self, parent: Fleet, nursery: trio.Nursery, owner: InstanceOwner) -> None:
        above = parent.shared
        # The parent's hooks and output folder are inherited, and must not be applied again.
        options = attrs.evolve(above.options, hooks=None, output_dir=None, cache_dir=None)
        super().__init__(Shared(options, above.settings, above), nursery, parent)
        self.shared.package_caches = above.package_caches
        self.owner = owner
        self.instances: dict[str, Instance] = {}

    def start_instance(self, original: Supervisor) -> "Instance":
        self.check_open()
        name = original.config.name
        instance = self.own[name] = self.instances[name] = Instance(original, self)
        self._names = None
        # The instance outlives the request that starts it, so it must not inherit that request's
        # context variables.
        context = self._nursery.parent_task.context.copy()
        context.run(lambda: self._nursery.start_soon(instance.run))
        return instance

    def follow_config(self) -> list[Supervisor]:
        """Give each instance its original's new rules, or end it if the original is gone."""
        changed: list[Supervisor] = []
        for name, instance in list(self.instances.items()):
            if not self.parent or self.parent.servers.get(name) is not instance.original:
                instance.retire("its entry was changed")
            elif instance.config != instance.original.config:
                instance.restrict(instance.original.config)
                self._nursery.start_soon(instance.apply_restrictions)
                changed.append(instance)
        return changed

    def _retire_all(self, reason: str) -> list[Supervisor]:
        self.is_closed = True
        ending = list(self.own.values())
        for instance in ending:
            instance.retire(reason)
        return ending

    def end(self, reason: str) -> None:
        """Begin to stop every instance, without waiting for them."""
        self._retire_all(reason)
        if self.parent:
            self.parent._children.discard(self)
        self.shared.status_changes.close()
        self.shared.tool_changes.close()


class Instance(Supervisor):
    """The supervisor of one client's own run of a server.

    Where an ordinary supervisor would stay idle or `failed`, an instance ends and leaves its fleet.
    The client's next call starts a new instance.
    """

    def __init__(self, original: Supervisor, fleet: InstanceFleet) -> None:
        shared = copy.copy(original._shared)
        shared.catalogue, shared.sole_client = fleet.catalogue, fleet.owner
        shared.status_changes = fleet.shared.status_changes
        shared.tool_changes = fleet.shared.tool_changes
        # The original may serve all users, but the packages must be those of the client's user.
        shared.package_caches = fleet.shared.package_caches
        super().__init__(original.config, shared)
        self.original = original
        self._fleet = fleet
        self._cache.is_on = False  # An instance's tools may be specific to its client.
        self._idle_stop = shared.options.idle_stop or IDLE_STOP
        self._last_call = trio.current_time()
        original.instances.add(self)
        self.want()

    @property
    def idle_for(self) -> float:
        """The seconds since the last call ended, or 0 while a request is in flight."""
        return 0.0 if self.is_busy else trio.current_time() - self._last_call

    @property
    def _may_clash_with_original(self) -> bool:
        """Whether a failure may be due to the original holding a port or a lock.

        That is likely for a local server that has never come up while its original is running.
        """
        return not (self.is_remote or self.revision) and self.original.session is not None

    def retire(self, reason: str) -> None:
        super().retire(reason)
        fleet, name = self._fleet, self.config.name
        if fleet.own.get(name) is self:
            del fleet.own[name], fleet.instances[name]
            self.original.instances.discard(self)
            fleet.catalogue.forget(name)
            fleet.owner.on_ended(self)
            if self.revision and not fleet.is_closed:
                self._announce_lists()
                if self.status.tools != self.original.status.tools:
                    fleet.owner.on_list_changed("tools")

    def note_challenge(self, fault: Fault | None) -> None:
        """Pass the challenge on to the original, where `login` reads which scopes to ask for."""
        super().note_challenge(fault)
        if isinstance(fault, AuthNeeded) and fault.challenge != self.original.challenge:
            self.original.note_challenge(fault)
            self.original._shared.status_changes.publish(self.config.name, self.original.status)

    def _update_status(self, **changes: Any) -> None:
        if not self.is_retired:  # A new instance may have taken over the name.
            if changes.get("status") == "failed" and self._may_clash_with_original:
                failure = changes["failure"]
                changes["failure"] = attrs.evolve(failure, fix=failure.fix or _SHARE_IT)
            super()._update_status(**changes)
            if self.status.status in ("failed", "needs-auth"):
                self.retire("it failed")
            elif changes.get("status") == "connected":
                self._announce_lists()

    def _announce_lists(self) -> None:
        """Tell the client to list prompts and resources again, as their source has changed."""
        for kind in ("prompts", "resources"):
            if kind in self.status.capabilities:
                self._fleet.owner.on_list_changed(kind)

    async def _offer(self, listing: Listing, *, cached: bool | None) -> None:
        catalogue, name, original = self._fleet.catalogue, self.config.name, self.original
        is_first, before = self.revision is None, catalogue.view.by_server.get(name)
        await super()._offer(listing, cached=cached)
        if self.is_retired:
            if name not in self._fleet.own:
                catalogue.forget(name)
            return
        catalogue.server_names.add(name)
        if self.status.tools != before:
            self._fleet.owner.on_list_changed("tools")
        if is_first and original.status.protocol_version is None and original._listing != listing:
            original.want()  # The original has never connected, and its cached list is out of date.

    async def _stop_when_idle(self, limit: float) -> None:
        while trio.current_time() < self._last_call + limit:
            await trio.sleep_until(self._last_call + limit)
            if self.is_busy or (self.subscriptions and self._fleet.owner.is_listening):
                self._last_call = trio.current_time()
        self.retire("it was idle")
