"""This module serves the gateway to one client over stdio, with one message on each line."""

import contextlib
import os
from functools import partial

import trio

from ..._concurrency import hidden_nursery
from ..._json import JsonObject
from ..._jsonrpc.framing import Lines
from .. import messages
from ..dispatch import Dispatcher
from ..messages import MAX_REQUEST_SIZE, ProtocolError

# Seconds for which replies are still written after the input ends. The client may still be reading,
# as in `echo REQUEST | trio-mcp-host serve`.
REPLY_GRACE = 1.0


class StandardStreams(trio.abc.Stream):
    """Stdin and stdout as a stream. Threads make pipes, files and terminals work on any OS."""

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        read = partial(os.read, 0, max_bytes or 65536)
        return await trio.to_thread.run_sync(read, abandon_on_cancel=True)

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[await trio.to_thread.run_sync(os.write, 1, rest, abandon_on_cancel=True) :]

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        await trio.lowlevel.checkpoint()


async def serve(dispatcher: Dispatcher, stream: trio.abc.Stream, *, is_alone: bool) -> None:
    """Serve until the client leaves, and then cancel its calls.

    With `is_alone`, this is the gateway's only client, and it uses the host's own servers.
    """
    # A single task does all the writing, so that a cancelled call never leaves half a line.
    outgoing, unwritten = trio.open_memory_channel[bytes](0)
    client = dispatcher.new_client()
    if is_alone:
        dispatcher.states.give_all_to(client)
    activity = dispatcher.account.activity
    # The writer outlives a cancellation briefly, to tell the client that its subscriptions end.
    writing = trio.CancelScope(shield=True)

    async def send(message: JsonObject, encoded: bytes = b"") -> None:
        await outgoing.send(encoded or messages.encode(message))

    async def write() -> None:
        with writing, contextlib.suppress(OSError, trio.BrokenResourceError):
            async for line in unwritten:
                activity.begin_work()
                try:
                    await stream.send_all(line + b"\n")
                finally:
                    activity.end_work()
        everything.cancel_scope.cancel()

    async def take(line: object, requests: trio.Nursery) -> None:
        message: JsonObject = {}
        try:
            if not isinstance(line, bytes):
                raise messages.too_large()
            message = messages.decode(line)
            if request := dispatcher.accept(client, message):
                requests.start_soon(dispatcher.answer, request, send)
        except ProtocolError as error:
            await send(error.reply_to(messages.id_of(message)))

    async def read() -> None:
        async with hidden_nursery() as notices:
            notices.start_soon(client.subscription.deliver, send)
            async with hidden_nursery() as requests:
                lines = Lines(MAX_REQUEST_SIZE)
                with contextlib.suppress(OSError, trio.BrokenResourceError):
                    while chunk := await stream.receive_some():
                        for line in lines.feed(bytes(chunk)):
                            # Skip blank lines. A line over the limit comes in parts, and is refused
                            # once.
                            if line.strip() if isinstance(line, bytes) else not line.final:
                                await take(line, requests)
                everything.cancel_scope.relative_deadline = REPLY_GRACE
            notices.cancel_scope.cancel()

    with outgoing, unwritten, contextlib.closing(client):
        async with hidden_nursery() as everything:
            everything.start_soon(write)
            try:
                await read()
            except BaseException:
                writing.deadline = trio.current_time() + messages.LAST_WORDS
                raise
            else:
                writing.shield = False
            finally:
                outgoing.close()
