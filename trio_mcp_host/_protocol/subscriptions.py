"""This module subscribes to changes of a server's lists and resources on one connection.

A modern server sends notifications only on a `subscriptions/listen` request, which stays open. A
legacy server announces changes to its lists without being asked, and changes to a resource after
`resources/subscribe`.
"""

import logging
from collections.abc import Callable, Sequence

import attrs
import trio

from .._json import JsonObject
from .._jsonrpc.failures import Fault
from .._net.pacing import Pacer
from . import repair
from .envelope import PREFIX
from .link import Link

logger = logging.getLogger("trio_mcp_host")

UPDATED = "notifications/resources/updated"


@attrs.define(eq=False, repr=False)
class ServerSubscription:
    """The lists and URIs that one subscriber follows. It can move from session to session.

    `lists` has names such as "prompts". `deliver` takes a notification's method and its URI, if it
    has one, and must not block. `opened` is set when a server first confirms the subscription.
    """

    lists: Sequence[str]
    uris: Sequence[str]
    deliver: Callable[[str, str | None], object]
    opened: trio.Event = attrs.field(factory=trio.Event)
    was_interrupted: bool = False

    def report_everything(self) -> None:
        """Report every list and URI as changed, because notifications may have been missed."""
        for name in self.lists:
            self.deliver(f"notifications/{name}/list_changed", None)
        for uri in self.uris:
            self.deliver(UPDATED, uri)

    def note_open(self) -> None:
        if self.was_interrupted:
            self.report_everything()
        self.was_interrupted = False
        self.opened.set()

    def take(self, method: str, params: JsonObject) -> None:
        """Pass a notification on, if it is about something that this subscription follows."""
        if method == "notifications/subscriptions/acknowledged":
            granted = repair.as_list(repair.dig(params, "notifications", "resourceSubscriptions"))
            if left_out := sum(uri not in granted for uri in self.uris):
                logger.warning("a server will not report changes to %d resources", left_out)
            self.note_open()
        elif method == UPDATED:
            # The resource may be a part of the one that was subscribed to.
            if isinstance(uri := params.get("uri"), str) and _within(uri, self.uris):
                self.deliver(method, uri)
        elif any(method == f"notifications/{name}/list_changed" for name in self.lists):
            self.deliver(method, None)


def _within(uri: str, uris: Sequence[str]) -> bool:
    parents = (parent.removesuffix("/") + mark for parent in uris for mark in "/#?")
    return uri in uris or uri.startswith(tuple(parents))


class ServerSubscriptions:
    """The subscriptions that are held on one connection."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._held: dict[ServerSubscription, trio.CancelScope] = {}

    def route(self, method: str, params: JsonObject) -> None:
        """Give a notification to the subscription that it names or, if it names none, to all."""
        stream = repair.dig(params, "_meta", f"{PREFIX}subscriptionId")
        owner = self._link.peer.owner_of(stream)
        for subscription in self._held if stream is None else [owner]:
            if isinstance(subscription, ServerSubscription):
                subscription.take(method, params)

    def report_everything(self) -> None:
        for subscription in self._held:
            subscription.report_everything()

    def reopen(self) -> None:
        """Have every subscription made again, as is needed after a new handshake."""
        for scope in self._held.values():
            scope.cancel()

    async def hold(self, subscription: ServerSubscription, *, patient: bool = False) -> None:
        """Keep `subscription` open until the connection is lost, reopening it as needed.

        Raises `Fault` if the server refuses a subscription that has never been open. With
        `patient`, a transient refusal is retried instead.
        """
        pacer = Pacer()
        retry_after = None
        try:
            while not self._link.peer.lost:
                with trio.CancelScope() as self._held[subscription]:
                    await pacer.wait(retry_after)
                    retry_after = None
                    try:
                        await self._open(subscription)
                    except Fault as fault:
                        may_pass = patient and (fault.transient or fault.kind == "disconnected")
                        if not (subscription.opened.is_set() or may_pass):
                            raise
                        retry_after = fault.retry_after
                subscription.was_interrupted = True
        finally:
            self._held.pop(subscription, None)
            subscription.was_interrupted = True
            if not self._link.is_modern:
                for uri in set(subscription.uris).difference(*(s.uris for s in self._held)):
                    self._link.send_and_forget("resources/unsubscribe", {"uri": uri})

    async def _open(self, subscription: ServerSubscription) -> None:
        """Subscribe, and return only if the server ends the subscription."""
        link = self._link
        offers = link.agreement.offers
        if subscription.uris and not offers("resources", "subscribe"):
            raise Fault("it offers no subscriptions to resources", may_have_run=False)
        if link.is_modern:
            changing = (name for name in subscription.lists if offers(name, "listChanged"))
            wanted: JsonObject = {f"{name}ListChanged": True for name in changing}
            if subscription.uris:
                wanted["resourceSubscriptions"] = list(subscription.uris)
            if wanted:
                await link.send("subscriptions/listen", {"notifications": wanted}, subscription)
                return
        for uri in subscription.uris:
            await link.send("resources/subscribe", {"uri": uri})
        subscription.note_open()
        await trio.sleep_forever()
