"""This module reads HTTP response bodies, with a cap on their size.

Servers often send the wrong `Content-Type`, so a body's first bytes decide whether it is JSON or an
event stream. A compressed body is decoded as it arrives, and the cap applies to the decoded size.
"""

import contextlib
import re
from collections.abc import Callable

import httpx2
import trio

from ..._jsonrpc.failures import AuthNeeded, ErrorReply, Fault, too_large
from ..._jsonrpc.framing import MAX_OVERRUN, Event, EventParser, Overflow
from ..._jsonrpc.wire import Quoted, decode, ends_with_a_message
from ..._net.pacing import retry_after

# After the reply, the rest of a response is read for this long, so that its TCP connection can be
# reused.
DRAIN_TIMEOUT = 1.0
MAX_SIDE_BODY = 256 * 1024  # For the body of an error, or one that an auth object is shown.

_SLICE = 16 * 1024  # Bytes of an event stream between checkpoints: up to 2,000 events.
_PADDING = b"\xef\xbb\xbf \t\r\n"
_EVENT_START = re.compile(rb"(?:event|data|id|retry|):")
# "Session expired" is left out, since servers say that of a login just as often.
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
    """Read a response to its end.

    For an event stream, this passes each event to `take` as it arrives and returns `None`. For any
    other body, it returns the bytes.
    """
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
                if events.lines.overrun > MAX_OVERRUN:
                    raise too_large(events.limit)
    except httpx2.RemoteProtocolError:
        if streaming or not ends_with_a_message(bytes(body)):
            raise  # Otherwise the message is whole, and only its Content-Length was wrong.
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
    """Return as much of a body as arrives within a second, up to about `MAX_SIDE_BODY`."""
    body = bytearray()
    with trio.move_on_after(DRAIN_TIMEOUT), contextlib.suppress(httpx2.RequestError):
        async with contextlib.aclosing(response.aiter_bytes()) as chunks:
            async for chunk in chunks:
                body += chunk
                if len(body) > MAX_SIDE_BODY:
                    break
    return bytes(body)


def is_about_the_session(response: httpx2.Response, body: bytes) -> bool:
    """Whether this is a 401 for an unknown session, and not for bad credentials."""
    request = response.request
    names_one = "mcp-session-id" in request.headers or b"session" in request.url.query.lower()
    return response.status_code == 401 and names_one and bool(_UNKNOWN_SESSION.search(body))


async def read_refusal(response: httpx2.Response) -> Fault:
    """Return the fault for an error response.

    It is `AuthNeeded` if the server wants credentials, and `ErrorReply` if the body is a JSON-RPC
    error.
    """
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
    """Whether `fault` is from a 401 for an unknown session."""
    return fault.status == 401 and not isinstance(fault, AuthNeeded)


def quoting(cause: str, body: bytes) -> Fault:
    """Return the fault for a response that is not MCP, quoting its body unless that is HTML."""
    text = " ".join(body[:MAX_SIDE_BODY].decode(errors="replace").split())
    if text.startswith("<"):
        fault = Fault(f"{cause} with an HTML page", fix="check that the url is the MCP endpoint")
    else:
        fault = Fault(f"{cause}: {text}" if text else cause)
        fault.said = text
    return fault
