"""This module sends clients the notifications of changed lists and updated resources."""

import logging
from collections.abc import Collection

import attrs
import trio

from .._calls.caller import Instances
from .._calls.toolset import Toolset
from .._errors import HostError
from .._host.listening import ChangeQueue
from .._host.status import ServerStatus
from .._json import JsonObject
from .._jsonrpc.codes import INTERNAL_ERROR
from .._protocol.subscriptions import UPDATED
from .addresses import served_uri
from .messages import ProtocolError, Send, notification
from .offer import Offer

logger = logging.getLogger("trio_mcp_host")

LISTS = ("tools", "prompts", "resources")
MAX_RESOURCE_SUBSCRIPTIONS = 4096
MAX_FOR_ONE_CLIENT = 256
MAX_URI_LENGTH = 8192


class Subscription:
    """The changes that one client has asked to hear of, and its unsent notifications.

    A legacy client has one for its whole session. A modern client has one for each open
    `subscriptions/listen` request.
    """

    def __init__(self) -> None:
        self.lists: Collection[str] = ()  # Those of `LISTS` that it follows.
        self.has_apps = False  # Whether its client has declared MCP Apps.
        self.resources: dict[str, trio.CancelScope] = {}  # By URI, the task that follows it.
        self.unsent = ChangeQueue()
        self.send: Send | None = None  # Set while its client has a stream open.

    async def deliver(self, send: Send, meta: JsonObject | None = None) -> None:
        """Send the notifications as they come, until cancelled."""
        self.send = send
        try:
            async for method, uri in self.unsent:
                params = {"uri": uri, "_meta": meta}
                await send(notification(method, {k: v for k, v in params.items() if v}))
        finally:
            if self.send is send:
                self.send = None


class Changes:
    """Watches the servers of one account, and queues notifications for its subscriptions."""

    def __init__(self, offer: Offer, nursery: trio.Nursery) -> None:
        self._offer = offer
        self._toolset = offer.toolset
        self._fleet = offer.toolset.fleet
        self._nursery = nursery
        self._subscriptions: set[Subscription] = set()
        # The servers whose prompt and resource lists are followed.
        self._followed: set[str] = set()
        self._resources = 0  # The number of resource subscriptions of all clients.

    def open(self, subscription: Subscription, lists: Collection[str]) -> None:
        subscription.lists = lists
        self._subscriptions.add(subscription)

    def close(self, subscription: Subscription) -> None:
        self._subscriptions.discard(subscription)
        for scope in subscription.resources.values():
            scope.cancel()

    def announce(self, name: str, *, only_apps: bool = False) -> None:
        """Queue a `list_changed` notification for the list `name`, such as "tools"."""
        for subscription in self._subscriptions:
            if name in subscription.lists and (subscription.has_apps or not only_apps):
                subscription.unsent.put(f"notifications/{name}/list_changed")

    # Lists

    async def follow_tools(self, only_apps: bool, *, task_status: trio.TaskStatus[None]) -> None:
        """Announce changes to the tools, until cancelled.

        `only_apps` is set in search mode, where only a client with MCP Apps lists servers' tools.
        """
        with self._fleet.shared.tool_changes.watch() as servers:
            task_status.started()
            async for server in servers:
                if not self._toolset.policy.hides_all_of(server):
                    self.announce("tools", only_apps=only_apps)
                    if self._offer.is_ready.is_set():
                        self._offer.warn_of_config_mistakes()

    async def follow_servers(self, *, task_status: trio.TaskStatus[None]) -> None:
        """Announce changes to the prompts and resources as servers come and go, until cancelled."""
        with self._fleet.shared.status_changes.watch() as statuses:
            for server in self._fleet.servers.values():
                self._on_status(server.status)
            task_status.started()
            async for status in statuses:
                self._on_status(status)

    def _on_status(self, server: ServerStatus) -> None:
        if server.status == "pending":
            if not self._toolset.policy.hides_all_of(server.name):
                self._nursery.start_soon(self._start_if_unknown, server.name)
            return
        if server.status == "disabled":
            self._offer.forget(server.name)
        its_lists = [name for name in LISTS[1:] if name in server.capabilities]
        for name in its_lists:
            self.announce(name)
        if server.status == "connected" and its_lists and server.name not in self._followed:
            if self._toolset.sees_whole(server.name):
                self._followed.add(server.name)
                self._nursery.start_soon(self._follow_lists, server.name)

    async def _start_if_unknown(self, name: str) -> None:
        """Start a lazy server whose tools are not cached, as no client could call it otherwise."""
        if server := self._fleet.servers.get(name):
            await server.prepared.wait()
            if not server.status.cached:
                server.want()

    async def _follow_lists(self, server: str) -> None:
        """Pass on a server's own `list_changed` notifications."""
        try:
            async with self._toolset.subscribe(server, ()) as changes:
                async for method, _ in changes:
                    self.announce(method.split("/")[1])
        except HostError as error:
            logger.info("changes to the lists of %r go unannounced: %s", server, error)
        finally:
            self._followed.remove(server)

    # Resources

    def check_room(self, subscription: Subscription, more: int) -> None:
        """Raise `ProtocolError` if `more` resource subscriptions would exceed a limit."""
        if (
            len(subscription.resources) + more > MAX_FOR_ONE_CLIENT
            or self._resources + more > MAX_RESOURCE_SUBSCRIPTIONS
        ):
            limits = f"{MAX_FOR_ONE_CLIENT} for a client, {MAX_RESOURCE_SUBSCRIPTIONS} in all"
            raise ProtocolError(INTERNAL_ERROR, f"Too many subscriptions: the limit is {limits}")

    async def subscribe(self, subscription: Subscription, uri: str, instances: Instances) -> None:
        """Subscribe to a resource, and return once its server has agreed."""
        server, own_uri = self._offer.find_resource(uri, has_apps=subscription.has_apps)
        if uri in subscription.resources:
            return
        if len(uri) > MAX_URI_LENGTH:
            raise HostError(f"The URI is over the limit of {MAX_URI_LENGTH} characters")
        self.check_room(subscription, 1)
        toolset = Toolset(instances.fleet, attrs.evolve(self._toolset.caller, instances=instances))

        async def follow(task_status: trio.TaskStatus[None]) -> None:
            has_started = False
            try:
                with scope:
                    async with toolset.subscribe(server, [own_uri]) as changes:
                        has_started = True
                        task_status.started()
                        async for _, changed in changes:
                            if changed:
                                subscription.unsent.put(UPDATED, served_uri(server, changed))
                if not has_started:  # The client unsubscribed meanwhile.
                    task_status.started()
            except HostError:
                if not has_started:
                    raise
            finally:
                self._resources -= 1
                if subscription.resources.get(uri) is scope:
                    del subscription.resources[uri]

        scope = subscription.resources[uri] = trio.CancelScope()
        self._resources += 1
        await self._nursery.start(follow)

    def unsubscribe(self, subscription: Subscription, uri: str) -> None:
        if scope := subscription.resources.pop(uri, None):
            scope.cancel()
