"""This module describes who makes a request, and who answers the questions that it leads to.

The layers above fill these in, so the protocol needs to know nothing of agents or gateways.
"""

import math
from collections.abc import Awaitable, Callable, Hashable, Mapping
from contextvars import Context, copy_context
from types import MappingProxyType
from typing import Any, Protocol

import attrs
import trio

from .._json import JsonObject
from .._jsonrpc.peer import Delivery, OnProgress


class Answerer(Protocol):
    """Answers one kind of question, in JSON. It raises a plain `HostError` to refuse."""

    @property
    def capability(self) -> JsonObject | None:
        """The capability to declare, or `None` if the caller cannot answer this kind.

        With `None` the question is refused, and does not fall back to the host's callback.
        """

    async def __call__(self, server: str, params: JsonObject) -> JsonObject: ...


class SoleClient(Protocol):
    """The only gateway client that uses a connection, since the server runs for that client alone.

    Everything that the server sends on that connection is meant for this client. Such a run of a
    server is called an instance (see `_host/instances.py`).
    """

    @property
    def log_level(self) -> str | None:
        """The least severe log level that the client has asked for."""

    @property
    def extensions(self) -> Mapping[str, JsonObject | None]:
        """The extensions to declare in a legacy handshake, in the form of `Origin.extensions`."""

    def answerer(self, kind: str) -> Answerer | None:
        """Return who answers "elicitation", "sampling" or "roots". `None` means the host."""

    def on_notification(self, server: str, method: str, params: JsonObject) -> None:
        """Take a log message, with secrets masked, or a change to the prompts or resources."""


@attrs.define(eq=False, kw_only=True, repr=False)
class Origin:
    """What the protocol layer knows about the caller of one request.

    Create it in the caller's task, since it records that task and its context variables.
    """

    user: object  # Compared with `==` only. The layer above decides who counts as one user.
    share: Hashable = None  # Requests with the same share take turns with others for a connection.
    idle: float = math.inf  # The idle timeout, in seconds.
    meta: Mapping[str, Any] | None = None  # Plain JSON.
    on_progress: OnProgress | None = None
    # By kind of question: "elicitation", "sampling" or "roots". The host answers the others.
    answerers: Mapping[str, Answerer] = MappingProxyType({})
    # Extensions to declare to a modern server besides the host's. A value of `None` leaves out the
    # host's extension of that name.
    extensions: Mapping[str, JsonObject | None] | None = None
    # Waits for the server's next `Session`, on which a task is followed if this connection drops.
    next_session: Callable[[], Awaitable[Any]] | None = None
    asks_together: bool = False  # Whether to ask all the questions of one reply concurrently.
    # Called with the `Agreement` just before `tools/call` is sent. It may raise to refuse.
    before_call: Callable[[Any], None] | None = None
    delivery: Delivery = attrs.field(factory=Delivery)
    task: trio.lowlevel.Task = attrs.field(init=False, factory=trio.lowlevel.current_task)
    # The context as the request began. The task may since have gone on to work for another user.
    context: Context = attrs.field(init=False, factory=copy_context)
