"""What the three remote transports share: credentials, redirects and HTTP's ways to fail."""

import base64
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from typing import TypeAlias, cast

import httpx2

from .._support.network import Pool, describe_failure
from .base import Endpoint
from .faults import AuthNeeded, ConnectionLost, ErrorReply, Fault, too_large
from .framing import ENDLESS, Event, Events, Overflow
from .wire import decode

Send: TypeAlias = Callable[[httpx2.Request], Awaitable[httpx2.Response]]

MAX_REDIRECTS = 5
ERROR_BODY_KEPT = 8 * 1024
_SERVER_URL = "mcp.server_url"  # How `mcp.client.oauth` learns whose request this is.


class Broken(Fault):
    """A request's own TCP connection failed after the request had begun to leave."""


def http_url(configured: str) -> httpx2.URL:
    """Where a server's requests go, which is also what its tokens belong to."""
    url = httpx2.URL(configured)
    scheme = {"ws": "http", "wss": "https"}.get(url.scheme, url.scheme)
    return url.copy_with(scheme=scheme, userinfo=b"", fragment=None)


class Web:
    """HTTP requests to one server.

    This drives httpx's transport and not its client, which would log each URL, keys and all.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        config = endpoint.config
        url = httpx2.URL(config.url)
        self.url = http_url(config.url)
        self.pool = Pool(endpoint.settings.env, endpoint.ssl_context)
        self._endpoint = endpoint
        self._cookies = httpx2.Cookies()  # Load balancers keep sessions together with them.
        self._has_cookies = False
        self._headers = {"user-agent": "trio-mcp-host"}
        if url.userinfo:
            credentials = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
            self._headers["authorization"] = f"Basic {credentials}"
            endpoint.redact.add(credentials)
        self._headers |= {name.lower(): value for name, value in config.headers.items()}

    @contextlib.asynccontextmanager
    async def open(
        self,
        method: str,
        headers: Mapping[str, str],
        body: bytes | None = None,
        *,
        url: httpx2.URL | None = None,
        send: Send | None = None,
    ) -> AsyncIterator[httpx2.Response]:
        """A successful response, with its body still to be read. Anything else is a `Fault`."""
        url = url or self.url
        headers = self._headers | {name.lower(): value for name, value in headers.items()}
        try:
            for _ in range(MAX_REDIRECTS + 1):
                request = httpx2.Request(method, url, headers=headers, content=body)
                response = await self._authenticated(request, send or self._send)
                try:
                    if not response.has_redirect_location:
                        if response.status_code >= 300:
                            raise await self._refusal(response)
                        yield response
                        return
                    url = self.within_origin(url, response.headers["location"], "redirects")
                finally:
                    await response.aclose()
            raise Fault("it redirects in a loop", may_have_run=False)
        except (httpx2.ConnectError, httpx2.ProxyError) as error:
            cause = describe_failure(error)
            reason = f"{url.netloc.decode()} cannot be reached: {cause}"
            passing = "certificate" not in cause
            raise ConnectionLost(reason, may_have_run=False, passing=passing) from None
        except httpx2.LocalProtocolError:  # Its text would quote the header.
            raise Fault("the request has a header that HTTP forbids", may_have_run=False) from None
        except (httpx2.RequestError, OSError) as error:
            raise Broken(f"the connection broke: {describe_failure(error)}", passing=True) from None

    def within_origin(self, base: httpx2.URL, location: str, verb: str) -> httpx2.URL:
        """Where the server sends us, if our credentials may go there."""
        try:
            target = base.join(location).copy_with(userinfo=b"")
        except (httpx2.InvalidURL, ValueError):
            raise Fault(f"it {verb} to an invalid URL", may_have_run=False) from None
        upgrade = target.scheme == "https" and base.port is None
        if target.netloc == base.netloc and (target.scheme == base.scheme or upgrade):
            return target
        raise Fault(
            f"it {verb} to another origin, {target.copy_with(query=None, fragment=None)}; "
            "if you trust that, make it the server's url",
            may_have_run=False,
        )

    async def _send(self, request: httpx2.Request) -> httpx2.Response:
        if self._has_cookies:
            self._cookies.set_cookie_header(request)
        response = await self.pool.handle_async_request(request)
        response.request = request
        if "set-cookie" in response.headers:
            self._cookies.extract_cookies(response)
            self._has_cookies = True
        return response

    async def _authenticated(self, request: httpx2.Request, send: Send) -> httpx2.Response:
        auth = self._endpoint.config.auth
        if auth is None:
            return await send(request)
        request.extensions[_SERVER_URL] = str(self.url)
        response = None
        async with contextlib.aclosing(auth.async_auth_flow(request)) as flow:
            try:
                while outgoing := await self._advance(flow, response):
                    if response:
                        await response.aclose()
                    token = outgoing.headers.get("authorization", "").rpartition(" ")[2]
                    self._endpoint.redact.add(token)
                    own = outgoing.url == request.url
                    response = await (send if own else self._send)(outgoing)
                    if not own:
                        await response.aread()
            except BaseException:
                if response:
                    await response.aclose()
                raise
        if response is None:
            raise Fault("its auth object sent no request", may_have_run=False)
        return response

    async def _advance(
        self,
        flow: AsyncGenerator[httpx2.Request, httpx2.Response],
        response: httpx2.Response | None,
    ) -> httpx2.Request | None:
        try:
            return await flow.asend(cast("httpx2.Response", response))
        except StopAsyncIteration:
            return None
        except Exception as error:
            raise _auth_fault(error, response) from None

    async def _refusal(self, response: httpx2.Response) -> Fault:
        status = response.status_code
        challenge = response.headers.get("www-authenticate")
        body = await read_start(response, ERROR_BODY_KEPT)
        reason = f"it answered HTTP {status} {httpx2.codes.get_reason_phrase(status)}".rstrip()
        if status == 401 or (status == 403 and challenge):
            return AuthNeeded(reason, challenge, status)
        fault = Fault(f"{reason}{quote_body(body)}")
        for message in decode(body):
            if isinstance(message, dict) and isinstance(error := message.get("error"), dict):
                if type(code := error.get("code")) is int:
                    fault = ErrorReply(f"{error.get('message')} (HTTP {status})", code)
                    fault.data = error.get("data")
        fault.status = status
        fault.may_have_run = status >= 500 or status == 408
        fault.passing = status >= 500 or status in (408, 429)
        return fault


def _auth_fault(error: Exception, response: httpx2.Response | None) -> Fault:
    from mcp.client.oauth import OAuthError, OAuthUnavailableError

    if isinstance(error, OAuthError) and not isinstance(error, OAuthUnavailableError):
        if response is None:
            return AuthNeeded(str(error), None)
        challenge = response.headers.get("www-authenticate")
        return AuthNeeded(str(error), challenge, response.status_code)
    reason = f"getting credentials for it failed: {str(error) or type(error).__name__}"
    return Fault(reason, may_have_run=bool(response and response.is_success), passing=True)


def quote_body(body: bytes) -> str:
    text = " ".join(body.decode(errors="replace").split())
    if text.startswith("<"):
        return " with an HTML page; check that the url is the MCP endpoint"
    return f": {text}" if text else ""


def _chunks(response: httpx2.Response) -> contextlib.aclosing[AsyncGenerator[bytes, None]]:
    return contextlib.aclosing(response.aiter_bytes())


async def read_start(response: httpx2.Response, limit: int) -> bytes:
    """The body, or a little over `limit` bytes of it."""
    body = bytearray()
    async with _chunks(response) as chunks:
        async for chunk in chunks:
            body += chunk
            if len(body) > limit:
                break
    return bytes(body)


async def read_events(
    response: httpx2.Response, events: Events, take: Callable[[Event | Overflow], object]
) -> None:
    events.restart()
    async with _chunks(response) as chunks:
        async for chunk in chunks:
            for event in events.feed(chunk):
                take(event)
            if events.lines.overrun > ENDLESS:
                raise Fault(too_large(events.limit))
    for event in events.feed(b"\n\n"):  # The last event often lacks its blank line.
        take(event)


def is_event_stream(response: httpx2.Response) -> bool:
    return "text/event-stream" in response.headers.get("content-type", "").lower()
