"""This module sends HTTP requests for the three remote transports.

It adds the entry's headers, follows redirects, and turns network errors and error responses into
faults. Up to 10 redirects are followed, within the origin or from `http` to `https` on the default
ports. A redirect to another origin fails, so that credentials never go there. A 303 is collected
with GET.
"""

import base64
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping

import attrs
import httpx2

from ..._jsonrpc.failures import Broken, Fault, Unreachable
from ..._jsonrpc.transport import ServerEndpoint
from ..._net.pool import ON_SEND, Pool, diagnose, proxy_for
from .bodies import read_refusal
from .credentials import Authenticator

MAX_REDIRECTS = 10
_FROM_PROXIES = (407, 502, 503, 504)


def http_url(configured: str | httpx2.URL) -> httpx2.URL:
    """Return a URL as it is requested: with an HTTP scheme, and no password or fragment.

    Stored tokens are looked up by this form too.
    """
    url = httpx2.URL(configured)
    scheme = {"ws": "http", "wss": "https"}.get(url.scheme, url.scheme)
    return url.copy_with(scheme=scheme, userinfo=b"", fragment=None)


def resolve(base: httpx2.URL, location: str) -> httpx2.URL:
    """Return the absolute form of a URL that the server has named. Raises `Fault` if invalid."""
    with contextlib.suppress(httpx2.InvalidURL, ValueError):
        url = http_url(base.join(location))
        if url.host and url.scheme in ("http", "https"):
            return url
    raise Fault("it sends us to an invalid URL", kind="redirect", may_have_run=False)


def origin_of(url: httpx2.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


class HttpClient:
    """Makes HTTP requests to one server.

    It uses httpx's connections directly. httpx's client would log each URL, with any key in it.
    """

    def __init__(self, endpoint: ServerEndpoint) -> None:
        config = endpoint.config
        try:
            url = httpx2.URL(config.url)
        except httpx2.InvalidURL:
            raise Fault(
                "its url has a host that is not valid", kind="bad-config", may_have_run=False
            ) from None
        self.pool = Pool(endpoint.settings.env, endpoint.ssl_context)
        self._url = http_url(url)
        self._endpoint = endpoint
        self.auth = Authenticator(endpoint, self.pool, self._url)
        # Without the header any encoding is allowed, and proxies often garble compression.
        self._headers = {"user-agent": "trio-mcp-host", "accept-encoding": "identity"}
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
        on_send: Callable[[], object] | None = None,
    ) -> AsyncIterator[httpx2.Response]:
        """Yield a successful response, whose body is still to be read. Raises `Fault` otherwise.

        `on_send` is called once there is a connection, just before the first byte is sent.
        """
        url = asked = url or self._url
        headers = self._headers | {name.lower(): value for name, value in headers.items()}
        accepted = False
        try:
            for _ in range(MAX_REDIRECTS + 1):
                response = await self.auth.send(_request(method, url, headers, body, on_send))
                try:
                    if response.status_code < 300:
                        yield response
                        return
                    # An access proxy redirects to its sign-in page, and adds a challenge.
                    if not response.has_redirect_location or "www-authenticate" in response.headers:
                        raise self._refusal(await read_refusal(response), url, asked)
                    if response.status_code == 303 and method == "POST":
                        # The server has accepted the request, and says where to get the answer.
                        method, body, accepted = "GET", None, True
                    url = self._follow(url, response.headers["location"])
                finally:
                    await response.aclose()
            raise Fault("it redirects in a loop", kind="redirect", may_have_run=False)
        except (Fault, httpx2.RequestError, OSError) as error:
            fault = error if isinstance(error, Fault) else self._network_fault(error, url)
            if accepted:
                fault.may_have_run = True
            raise fault from None

    def _refusal(self, fault: Fault, url: httpx2.URL, asked: httpx2.URL) -> Fault:
        """Add to `fault` that a redirect's target or a proxy may be the one that refused."""
        if url.path.rstrip("/") != asked.path.rstrip("/"):
            fault.cause = f"it redirects to {url.path}, where {fault.cause}"
        # Without TLS there is no tunnel, so the proxy can answer in the server's place.
        if url.scheme == "http" and fault.kind == "http-error" and fault.status in _FROM_PROXIES:
            if proxy := self._proxy(url):
                fault.cause = f"through the proxy {proxy}, {fault.cause}"
                fault.kind, fault.fix = "proxy", _bypass_advice(url)
        return fault

    def _network_fault(self, error: Exception, url: httpx2.URL) -> Fault:
        if isinstance(error, httpx2.LocalProtocolError):  # Its text would quote the header.
            cause = "the request has a header that HTTP forbids"
            return Fault(cause, kind="bad-request", may_have_run=False)
        found = diagnose(error)
        if not isinstance(error, httpx2.ConnectError | httpx2.ProxyError):
            cause = f"the connection broke: {found.cause}"
            return Broken(cause, kind="disconnected", transient=True)
        way = f" through the proxy {proxy}" if (proxy := self._proxy(url)) else ""
        if proxy and found.kind not in ("tls", "certificate"):
            found = attrs.evolve(found, kind="proxy", fix=_bypass_advice(url))
        return Unreachable(
            f"{url.netloc.decode()} cannot be reached{way}: {found.cause}",
            kind=found.kind,
            fix=found.fix,
            may_have_run=False,
            transient=found.kind != "certificate",
        )

    def _proxy(self, url: httpx2.URL) -> str:
        """The host and port of the proxy for `url`, if there is one."""
        setting = proxy_for(url, self._endpoint.settings.env) or ""
        return setting.partition("://")[2].rpartition("@")[2]

    def _follow(self, base: httpx2.URL, location: str) -> httpx2.URL:
        """Return where a redirect leads. Raises `Fault` if our credentials must not go there."""
        target = resolve(base, location)
        same_place = target.path.rstrip("/") == base.path.rstrip("/")
        upgrade = target.scheme == "https" and target.netloc == base.netloc and base.port is None
        if origin_of(target) != origin_of(base) and not upgrade:
            # A server that adds a slash from behind a proxy names its inner scheme and port.
            if not (target.host == base.host and same_place and target.path != base.path):
                raise Fault(
                    f"it redirects to another origin, {origin_of(target)}",
                    kind="redirect",
                    fix="if you trust that, put it in the server's url",
                    may_have_run=False,
                )
            target = base.copy_with(raw_path=target.raw_path)
        if base == self._url and same_place and target.query == base.query:
            self._url = target  # Remember it, or every call would cost two requests.
        return target


def _bypass_advice(url: httpx2.URL) -> str:
    return f"if it should be reached directly, add {url.host} to NO_PROXY"


def _request(
    method: str, url: httpx2.URL, headers: Mapping[str, str], body: bytes | None, on_send: object
) -> httpx2.Request:
    # Encoded here, since a value from the server, such as a session id, may not be ASCII.
    raw = [(name.encode(), value.encode()) for name, value in headers.items()]
    return httpx2.Request(method, url, headers=raw, content=body, extensions={ON_SEND: on_send})
