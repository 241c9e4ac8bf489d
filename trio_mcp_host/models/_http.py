"""This module posts a request to a model API, and reads the server-sent events of its response.

Every read has a deadline, and the size of the whole response is capped.
"""

import collections
import json
import math
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Self, TypeAlias

import httpx2
import trio

from .._jsonrpc.framing import Event, EventParser, Overflow
from .._net.pool import diagnose
from ._endpoint import ApiEndpoint
from ._failures import FailedAttempt, response_failure, stream_failure, well_formed
from ._json import DONE, Json

CONNECT_TIMEOUT = 15.0
# A reasoning model, or a local one that reads a long prompt, sends nothing for minutes.
STALL_TIMEOUT = 600.0
# How long to wait for the response to end after its last event. After that, the connection is
# closed instead of being reused.
DRAIN_TIMEOUT = 0.25
ERROR_TIMEOUT = 5.0
# This is large because Chat Completions sends about 300 bytes for each token.
MAX_REPLY_BYTES = 128 * 1024 * 1024
MAX_ERROR_BYTES = 64 * 1024

EVENT_STREAM = "text/event-stream"

EventStream: TypeAlias = AsyncIterator[Json]


@asynccontextmanager
async def open_events(
    transport: httpx2.AsyncBaseTransport,
    endpoint: ApiEndpoint,
    content: bytes,
    headers: Mapping[str, str],
) -> AsyncIterator[EventStream]:
    """POST `content` and give its events. Any failure, also in iterating, is a `FailedAttempt`."""
    response = await _post(transport, endpoint, content, headers)
    response.stream = body = _TimedBody(response)
    try:
        media_type = response.headers.get("content-type", "").partition(";")[0].strip().lower()
        if not response.is_success or media_type != EVENT_STREAM:
            raise response_failure(response, await _read_error(body))
        is_encoded = "content-encoding" in response.headers
        chunks = response.aiter_bytes() if is_encoded else body
        try:
            yield _JsonEvents(chunks)
            # Only a response that was read to its end gives its connection back to the pool.
            await _drain(chunks, DRAIN_TIMEOUT)
        finally:
            if is_encoded:
                await _unwind(chunks)
    finally:
        await body.aclose()


async def _post(
    transport: httpx2.AsyncBaseTransport,
    endpoint: ApiEndpoint,
    content: bytes,
    headers: Mapping[str, str],
) -> httpx2.Response:
    """Send one request, and return the response with its body unread."""
    with trio.move_on_after(STALL_TIMEOUT):
        if endpoint.post:
            return await endpoint.post(content, headers)
        # Use the transport directly: an httpx client would keep cookies and follow redirects.
        try:
            request = httpx2.Request(
                "POST",
                endpoint.url.geturl(),
                headers={**endpoint.headers, **headers},
                content=content,
                extensions={"timeout": {"connect": CONNECT_TIMEOUT}},
            )
            response = await transport.handle_async_request(request)
        except (httpx2.InvalidURL, UnicodeError):
            raise FailedAttempt("has a host name that is not valid", "invalid_request") from None
        except httpx2.ConnectTimeout:
            reason = f"could not be reached within {CONNECT_TIMEOUT:g} s"
            raise FailedAttempt(reason, "connection") from None
        except httpx2.HTTPError as error:
            raise network_failure(error, "could not be reached") from None
        response.request = request
        return response
    raise _stalled()


def network_failure(error: httpx2.HTTPError, what: str) -> FailedAttempt:
    reason = str(diagnose(error))
    failure = FailedAttempt(f"{what}: {reason}", "connection")
    failure.transient = not (
        isinstance(error, httpx2.LocalProtocolError) or "certificate" in reason
    )
    return failure


def _stalled() -> FailedAttempt:
    return FailedAttempt(f"sent nothing for {STALL_TIMEOUT:g} s", "connection")


class _JsonEvents:
    """Iterates over the JSON in each server-sent event of a response."""

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks
        self._size = 0
        self._parser = EventParser(MAX_REPLY_BYTES)
        self._ready = collections.deque[Event | Overflow]()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Json:
        while True:  # noqa: ASYNC913 - It reads again once the events of one chunk are used up.
            while not self._ready:
                self._ready += self._parser.feed(await self._read())
            event = self._ready.popleft()
            assert isinstance(event, Event)  # No event is larger than the whole reply.
            data = event.data.decode(errors="replace").strip()
            if event.name == b"error":
                raise stream_failure(data)
            if data and event.name != b"ping":
                with well_formed():
                    return DONE if data == "[DONE]" else json.loads(data)

    async def _read(self) -> bytes:
        try:
            chunk = await anext(self._chunks)
        except httpx2.DecodingError as error:
            raise FailedAttempt(f"sent a reply that cannot be decoded: {error}") from None
        self._size += len(chunk)
        if self._size > MAX_REPLY_BYTES:
            raise FailedAttempt(f"sent a reply over the limit of {MAX_REPLY_BYTES:,} bytes")
        return chunk


class _TimedBody(httpx2.AsyncByteStream):
    """A response's body, with a deadline on each read.

    The deadline is applied below httpx's decoding generators, so that a timeout is raised through
    all of them and ends them.
    """

    def __init__(self, response: httpx2.Response) -> None:
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        self._stream = response.stream
        self._chunks = aiter(response.stream)
        self._ended = self._closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        with trio.move_on_after(STALL_TIMEOUT):
            try:
                return await anext(self._chunks)
            except StopAsyncIteration:
                self._ended = True
                raise
            except httpx2.HTTPError as error:
                raise network_failure(error, "dropped the connection") from None
        raise _stalled()

    async def aclose(self) -> None:
        if not self._closed:
            self._closed = True
            if not self._ended:
                await _unwind(self._chunks)
            await self._stream.aclose()


async def _read_error(body: _TimedBody) -> str:
    data = bytearray()
    # The status is enough without a body.
    with trio.move_on_after(ERROR_TIMEOUT), suppress(FailedAttempt):
        async for chunk in body:
            data += chunk
            if len(data) > MAX_ERROR_BYTES:
                break
    return data.decode(errors="replace")


async def _drain(iterator: AsyncIterator[object], seconds: float) -> None:
    """Read the iterator to its end, giving up after `seconds`."""
    with trio.move_on_after(seconds), suppress(FailedAttempt, httpx2.HTTPError):
        async for _ in iterator:
            pass


async def _unwind(iterator: AsyncIterator[object]) -> None:
    """End a stack of httpx's async generators, without waiting.

    `aclose()` ends only the outermost, and leaves the rest to the garbage collector. A read that
    is cancelled at the bottom ends every one on its way up.
    """
    with (
        trio.CancelScope(deadline=-math.inf, shield=True),
        suppress(FailedAttempt, httpx2.HTTPError),
    ):
        async for _ in iterator:
            pass
