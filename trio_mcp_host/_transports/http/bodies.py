"""Reading an HTTP response by what it holds, as servers mislabel them, and within a cap."""

import contextlib
import re
from collections.abc import Callable

import httpx2
import trio

from ..._jsonrpc.failures import AuthNeeded, ErrorReply, Fault, too_large
from ..._jsonrpc.framing import ENDLESS, Event, EventParser, Overflow
from ..._jsonrpc.wire import Quoted, decode, ends_with_a_message
from ..._net.pacing import retry_after

# What follows the part of a response that we need is read for this long, so that its connection
# can be used again.
DRAIN_TIMEOUT = 1.0
MAX_SIDE_BODY = 256 * 1024  # An error's, or that of a response to an auth object.

_SLICE = 16 * 1024  # Of an event stream, between checkpoints: it can hold 2,000 events.
_PADDING = b"\xef\xbb\xbf \t\r\n"
_EVENT_START = re.compile(rb"(?:event|data|id|retry|):")
# Not "session expired", which is as often said of a login.
_UNKNOWN_SESSION = re.compile(
    rb"session(?:.id)?(?: \S{1,128})? not found|(?:unknown|no such) session"
    rb"|(?:invalid|no valid) session.id",
    re.IGNORECASE,
)


def is_event_stream(response: httpx2.Response) -> bool:
    return "text/event-stream" in response.headers.get("content-type", "").lower()


async def read_body(
    response: httpx2.Response, events: EventParser, take: Callable[[Event | Overflow], object]
) -> bytes | None:
    """Pass an event stream's events to `take` as they come. Return any other kind of body."""
    body = bytearray()
    streaming = False
    compressed = "content-encoding" in response.headers
    try:
        async with contextlib.aclosing(response.aiter_bytes()) as chunks:
            async for chunk in chunks:
                if compressed:  # One read can inflate to any number of chunks.
                    await trio.lowlevel.checkpoint()
                if not streaming:
                    body += chunk if body else chunk.lstrip(_PADDING)
                    if not (streaming := _holds_events(response, body)):
                        if len(body) > events.limit:
                            raise too_large(events.limit)
                        continue
                    events.restart()
                    chunk = bytes(body)
                for start in range(0, len(chunk), _SLICE):
                    if start:
                        await trio.lowlevel.checkpoint()
                    for event in events.feed(chunk[start : start + _SLICE]):
                        take(event)
                if events.lines.overrun > ENDLESS:
                    raise too_large(events.limit)
    except httpx2.RemoteProtocolError:
        if streaming or not ends_with_a_message(bytes(body)):
            raise  # Else all that is wrong is its Content-Length.
    if not streaming:
        return bytes(body) if body or not is_event_stream(response) else None
    for event in events.finish():
        take(event)
    return None


def _holds_events(response: httpx2.Response, start: bytearray) -> bool:
    if not start or start.startswith((b"{", b"[", b"<")):
        return False
    return is_event_stream(response) or bool(_EVENT_START.match(start))


async def read_start(response: httpx2.Response) -> bytes:
    """As much of a body as comes readily, for one whose status has said most of it."""
    body = bytearray()
    with trio.move_on_after(DRAIN_TIMEOUT), contextlib.suppress(httpx2.RequestError):
        async with contextlib.aclosing(response.aiter_bytes()) as chunks:
            async for chunk in chunks:
                body += chunk
                if len(body) > MAX_SIDE_BODY:
                    break
    return bytes(body)


def is_about_the_session(response: httpx2.Response, body: bytes) -> bool:
    """Whether this is a 401 for a session that the server does not know, whoever we are."""
    request = response.request
    names_one = "mcp-session-id" in request.headers or b"session" in request.url.query.lower()
    return response.status_code == 401 and names_one and bool(_UNKNOWN_SESSION.search(body))


async def read_refusal(response: httpx2.Response) -> Fault:
    """A 401 is `AuthNeeded`, unless it is about the session."""
    status = response.status_code
    challenge = response.headers.get("www-authenticate")
    reason = f"it answered HTTP {status} {httpx2.codes.get_reason_phrase(status)}".rstrip()
    if challenge and (status == 403 or response.is_redirect):
        return AuthNeeded(reason, challenge, status)
    body = await read_start(response)
    if status == 401 and not is_about_the_session(response, body):
        return AuthNeeded(reason, challenge, status)
    fault = quoting(reason, body)
    fault.kind = "http-error"
    for message in decode(body):
        message = message.reply if isinstance(message, Quoted) else message
        if isinstance(message, dict) and isinstance(error := message.get("error"), dict):
            if type(code := error.get("code")) is int:
                fault = ErrorReply(str(error.get("message")), code, error.get("data"))
                fault.cause += f" (HTTP {status})"
    fault.status = status
    fault.retry_after = retry_after(response.headers)
    fault.may_have_run = status >= 500 or status == 408
    fault.transient = status >= 500 or status in (408, 429)
    return fault


def is_unknown_session(fault: Fault) -> bool:
    """Whether `read_refusal` made this of a 401 that is about the session."""
    return fault.status == 401 and not isinstance(fault, AuthNeeded)


def quoting(cause: str, body: bytes) -> Fault:
    """The fault for a response that is not MCP, with what its body says."""
    text = " ".join(body[:MAX_SIDE_BODY].decode(errors="replace").split())
    if text.startswith("<"):
        fault = Fault(f"{cause} with an HTML page", fix="check that the url is the MCP endpoint")
    else:
        fault = Fault(f"{cause}: {text}" if text else cause)
        fault.said = text
    return fault
