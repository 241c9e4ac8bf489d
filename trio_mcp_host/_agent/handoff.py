"""This module passes messages from the agent's task to the application's.

The agent must never run ahead of its reader, or a tool could be called after the application had
left its loop. So sending a message returns only when the reader asks for the one after it.
"""

import collections

import trio

from .messages import Emit, Message


class Handoff:
    """A queue from one producer, which waits until a reader asks for more."""

    def __init__(self) -> None:
        self._messages: collections.deque[Message | Exception] = collections.deque()
        self._consumers = trio.lowlevel.ParkingLot()
        self._producer = trio.lowlevel.ParkingLot()
        self._closed = False

    def post(self, message: Message | Exception) -> None:
        """Queue a message without waiting. If it is an exception, `take` raises it."""
        self._messages.append(message)
        self._consumers.unpark()

    async def emit(self, message: Message) -> None:
        """Queue `message`, and return when a reader has taken it and asked for the next.

        A memory channel would return as soon as the message was taken, which is too early.
        """
        self.post(message)
        await self._producer.park()

    def close(self) -> None:
        self._closed = True
        self._consumers.unpark_all()

    async def take(self) -> Message | None:
        """The next message, or `None` once there are no more."""
        if self._messages or self._closed:
            await trio.lowlevel.checkpoint()
        else:
            await trio.lowlevel.checkpoint_if_cancelled()
        while not self._messages:
            if self._closed:
                return None
            self._producer.unpark()
            await self._consumers.park()
        message = self._messages.popleft()
        if self._consumers and not self._messages:
            self._producer.unpark()  # Another consumer has asked for the next already.
        if isinstance(message, Exception):
            raise message
        return message


class Outbox:
    """Lets the many tasks of one prompt share an `Emit`, which takes one sender at a time.

    Each message is sent once and in order. If a task is cancelled before its message is sent, the
    next task to flush sends that message ahead of its own.
    """

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._unsent: collections.deque[Message] = collections.deque()
        self._sent = 0
        self._turn = trio.StrictFIFOLock()

    def post(self, message: Message) -> None:
        """Leave a message for the next `flush`."""
        self._unsent.append(message)

    async def flush(self) -> None:
        """Send every message that has been posted so far."""
        if self._unsent:
            due = self._sent + len(self._unsent)
            async with self._turn:
                while self._sent < due:
                    self._sent += 1
                    await self._emit(self._unsent.popleft())

    async def __call__(self, message: Message) -> None:
        self.post(message)
        await self.flush()
