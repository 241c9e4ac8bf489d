"""A `Broadcast` carries the changes that `Host.watch` and `Host.watch_tools` report."""

import contextlib
from collections.abc import Container, Iterator
from typing import Generic, TypeVar

import trio

T = TypeVar("T")

WATCH_BACKLOG = 4096


class Broadcast(Generic[T]):
    """Passes each change to every watcher, without waiting for any of them.

    A child host's broadcast also passes on its parent's changes, except those of servers that are
    hidden by a name in `own_servers`.
    """

    def __init__(self, parent: "Broadcast[T] | None", own_servers: Container[str]) -> None:
        self._watchers: dict[trio.MemorySendChannel[T], trio.MemoryReceiveChannel[T]] = {}
        self._children: dict[Broadcast[T], Container[str]] = {}
        self._parent = parent
        self._closed = False
        if parent:
            parent._children[self] = own_servers

    def publish(self, server: str, change: T) -> None:
        for child, hidden in self._children.items():
            if server not in hidden:
                child.publish(server, change)
        for send, receive in self._watchers.items():
            with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                try:
                    send.send_nowait(change)
                except trio.WouldBlock:  # The watcher's backlog is full, so drop its oldest.
                    receive.receive_nowait()
                    send.send_nowait(change)

    @contextlib.contextmanager
    def watch(self) -> Iterator[trio.MemoryReceiveChannel[T]]:
        """Yield a channel of the changes from now on. It ends when the broadcast is closed."""
        send, receive = trio.open_memory_channel[T](WATCH_BACKLOG)
        self._watchers[send] = receive
        with send, receive:
            if self._closed:
                send.close()
            try:
                yield receive
            finally:
                del self._watchers[send]

    def close(self) -> None:
        self._closed = True
        if self._parent:
            self._parent._children.pop(self, None)
        for child in list(self._children):
            child.close()
        for send in self._watchers:
            send.close()
