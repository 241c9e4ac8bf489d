"""This module sends a request with its credentials: it runs the `auth` object, and keeps cookies.

An `auth` object may pick a different credential for each user of a shared server. The host cannot
see who the user is, but it can see which headers and query the object adds to a request. Those
stand for the user here. So each credential has its own cookies, and once several users have been
seen, a 401 fails only its own call.

A credential can also change for all callers at once. We conclude that if the object had no way to
tell the callers apart (see `_is_first_user`), and a 401 then still counts for everyone. A rotated
token and a switched account look alike, so cookies carry over to a new credential only if the
object has `is_one_account`.

The object's flow sees no body on the server's successful responses, and cannot send the request
again after a 2xx or 5xx.
"""

import contextlib
import contextvars
import logging
from collections.abc import AsyncGenerator, Hashable
from typing import TypeVar, cast

import httpx2

from ..._concurrency import is_instance_of
from ..._context import context_key
from ..._jsonrpc.failures import AuthNeeded, Fault
from ..._jsonrpc.transport import ServerEndpoint
from ..._net.pool import ON_SEND, Pool
from ..._values import looks_secret
from .bodies import is_about_the_session, read_start

logger = logging.getLogger("trio_mcp_host")

R = TypeVar("R", bound=httpx2.Request)

MAX_COOKIES = 100  # For each credential.
MAX_COOKIE_JARS = 4096
_SERVER_URL = "mcp.server_url"  # How `mcp.client.oauth` learns whose request this is.
_OAUTH = "mcp.client.oauth"
_ONE_ACCOUNT_CLASSES = ("UserAuth", "BrowserAuth", "ClientCredentialsAuth")
_ONLY_ACCOUNT = ()  # The credential's key when there is only one account.


class _ShownRequest(httpx2.Request):
    """The request that an `auth` object gets, which notes whether the object read its body."""

    body_was_read = False

    @property
    def content(self) -> bytes:
        self.body_was_read = True
        return super().content

    def read(self) -> bytes:
        return self.content

    async def aread(self) -> bytes:
        return self.content


class Authenticator:
    """Sends requests through an `auth` object, and keeps a cookie jar for each credential."""

    def __init__(self, endpoint: ServerEndpoint, pool: Pool, server_url: httpx2.URL) -> None:
        self.has_many_users = False  # Whether the auth object has been seen to serve several.
        self._auth = auth = endpoint.config.auth
        self._redact = endpoint.redact
        self._pool = pool
        self._server_url = str(server_url)
        self._is_one_account = getattr(auth, "is_one_account", False) is True or any(
            is_instance_of(auth, _OAUTH, name) for name in _ONE_ACCOUNT_CLASSES
        )
        # The first user is the one that the connection was made for.
        self._first_context = contextvars.copy_context()
        self._first_credential: Hashable = None  # The first user's latest credential.
        self._reuses_credentials = False  # Stays false for an object that signs each request anew.
        self._jars: dict[Hashable, httpx2.Cookies] = {}  # The least recently used first.
        self._name = endpoint.config.name
        self._has_warned = False

    async def send(self, request: httpx2.Request) -> httpx2.Response:
        if self._auth is None:
            return await self._send_as(_ONLY_ACCOUNT, request)
        shown_request = _copy_request(request, _ShownRequest)
        used: list[Hashable] = []
        try:
            return await self._run_flow(self._auth, shown_request, used)
        except AuthNeeded:
            used = used or [object()]  # The object has no credential for this caller.
            raise
        finally:
            if used:
                self._note_user(used[-1], shown_request)

    def _note_user(self, credential: Hashable, request: _ShownRequest) -> None:
        """Learn from a request's credential whether the object serves several users."""
        if credential == self._first_credential:
            self._reuses_credentials = True
        elif self._is_first_user(request):
            if self._jars.get(self._first_credential) and not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "Server %r: its auth object gave a new credential, which is sent without the "
                    "cookies of the last. If it is the same account, set is_one_account = True "
                    "on the object.",
                    self._name,
                )
            self._first_credential = credential
        else:
            self.has_many_users = True

    def _is_first_user(self, request: _ShownRequest) -> bool:
        """Whether the auth object had no way to tell this caller from the first one.

        It could tell by a context variable, or by the request's body. But reading the body proves
        nothing for an object that signs each request, or for `BearerAuth`, which reads it only in
        order to send it again.
        """
        if self._is_one_account:
            return True
        by_body = request.body_was_read and self._reuses_credentials
        if by_body and not is_instance_of(self._auth, _OAUTH, "BearerAuth"):
            return False
        return context_key(contextvars.copy_context()) == context_key(self._first_context)

    async def _run_flow(
        self, auth: httpx2.Auth, request: _ShownRequest, used: list[Hashable]
    ) -> httpx2.Response:
        """Send each request that the auth flow yields, and return the server's last response.

        The flow may also call a token service. Each credential that is sent to the server itself is
        appended to `used`.
        """
        request.extensions[_SERVER_URL] = self._server_url
        on_send = request.extensions.get(ON_SEND)
        url, plain = request.url, frozenset(request.headers.raw)
        # The MCP server's latest response, ignoring those of a token service.
        answer: httpx2.Response | None = None
        shown = None
        async with contextlib.AsyncExitStack() as on_failure:
            async with contextlib.aclosing(auth.async_auth_flow(request)) as flow:
                while outgoing := await _advance(flow, shown, answer):
                    if answer and not 300 <= answer.status_code < 500:
                        break  # The request may have run, so it must not be sent again.
                    self._learn_secrets(outgoing)
                    is_ours = outgoing.url.copy_with(query=None) == url.copy_with(query=None)
                    credential: Hashable = None
                    if is_ours:
                        outgoing.extensions[ON_SEND] = on_send  # The flow may have made a copy.
                        query = outgoing.url.query if outgoing.url != url else None
                        added = frozenset(outgoing.headers.raw) - plain, query
                        used.append(credential := _ONLY_ACCOUNT if self._is_one_account else added)
                    response = await self._send_as(credential, outgoing)
                    on_failure.push_async_callback(response.aclose)
                    if is_ours and response.status_code < 300:
                        # The flow gets an empty body: it may read it all, and a stream may never
                        # end.
                        answer, shown = response, _copy_response(response, b"")
                    else:
                        shown = _copy_response(response, await read_start(response))
                        answer = shown if is_ours else answer
                        if is_ours and is_about_the_session(shown, shown.content):
                            break  # The flow would discard a good token.
            on_failure.pop_all()
        if answer is None:
            raise Fault("its auth object did not send the request", kind="auth", may_have_run=False)
        return answer

    async def _send_as(self, credential: Hashable, request: httpx2.Request) -> httpx2.Response:
        """Send a request with the cookies of `credential`, and keep those of the response.

        Load balancers use cookies to keep a session on one server. If `credential` is `None`, no
        cookie is sent or kept.
        """
        sent = request
        if jar := self._jars.pop(credential, None):
            self._jars[credential] = jar
            # On a copy, since a flow may send the same request again as someone else.
            jar.set_cookie_header(sent := _copy_request(request, httpx2.Request))
        response = await self._pool.handle_async_request(sent)
        response.request = request
        if credential is not None and "set-cookie" in response.headers:
            self._keep_cookies(credential, response)
        return response

    def _keep_cookies(self, credential: Hashable, response: httpx2.Response) -> None:
        jar = self._jars.get(credential)
        if jar is None or len(jar) > MAX_COOKIES:
            jar = self._jars[credential] = httpx2.Cookies()
        if len(self._jars) > MAX_COOKIE_JARS:
            del self._jars[next(iter(self._jars))]
        jar.extract_cookies(response)
        for cookie in list(jar.jar):
            if not f"{cookie.name}{cookie.value}".isascii():  # httpx would raise on sending it.
                jar.jar.clear(cookie.domain, cookie.path, cookie.name)

    def _learn_secrets(self, request: httpx2.Request) -> None:
        """Have the credentials in this request masked in errors and logs from now on."""
        for name, value in (*request.headers.items(), *request.url.params.items()):
            if looks_secret(name):
                self._redact.add(value.rpartition(" ")[2])


def _copy_request(request: httpx2.Request, cls: type[R]) -> R:
    copy = cls.__new__(cls)
    vars(copy).update(vars(request), headers=request.headers.copy())
    return copy


def _copy_response(response: httpx2.Response, body: bytes) -> httpx2.Response:
    headers = response.headers.copy()
    headers.pop("content-encoding", None)
    return httpx2.Response(
        response.status_code, headers=headers, content=body, request=response.request
    )


async def _advance(
    flow: AsyncGenerator[httpx2.Request, httpx2.Response],
    response: httpx2.Response | None,
    answer: httpx2.Response | None,
) -> httpx2.Request | None:
    """Give the flow `response`, and return its next request, or `None` if it has finished."""
    try:
        return await flow.asend(cast("httpx2.Response", response))
    except StopAsyncIteration:
        return None
    except Exception as error:
        if answer and answer.status_code not in (401, 403):
            return None  # The server has answered, and not about credentials.
        raise _auth_fault(error, answer) from None


def _auth_fault(error: Exception, refusal: httpx2.Response | None) -> Fault:
    """Return `AuthNeeded` if the flow needs a sign-in, or a transient fault for other errors."""
    if is_instance_of(error, _OAUTH, "OAuthError") and not is_instance_of(
        error, _OAUTH, "OAuthUnavailableError"
    ):
        if refusal is None:
            return AuthNeeded(str(error), None)
        return AuthNeeded(str(error), refusal.headers.get("www-authenticate"), refusal.status_code)
    cause = f"getting credentials for it failed: {str(error) or type(error).__name__}"
    return Fault(cause, kind="auth", may_have_run=False, transient=True)
