"""This module adapts the steps of `mcp.client.oauth` to one entry, and rewords their errors.

The library lets a subclass override each step of a login or refresh. Each entry gets its own
`Steps` object, so a setting that relaxes a check for one server cannot weaken another's login.
"""

import dataclasses
import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial

import httpx2
import trio
from mcp.client import oauth

from .._config.servers import OAuthConfig
from .._net.pool import diagnose
from .._secrets import MASK

STOPPING_TIMEOUT = 0.1  # For a token request that is under way when its owner is cancelled.
METADATA_TIMEOUT = 30.0
MAX_METADATA = 256 * 1024
MAX_DESCRIPTION = 400

# Advice for each `OAuthError.reason`. It replaces the library's advice, which names settings that
# our users do not have.
_REGISTER = "register a client with it, and set oauth.clientId and oauth.callbackPort"
_ADVICE = {
    "registration_not_supported": _REGISTER,
    "registration_refused": _REGISTER,
    "insecure_server_url": "use an https URL",
    "issuer_not_listed": "log out first, or set oauth.issuer",
    "issuer_mismatch": "if you trust it, set oauth.authServerMetadataUrl",
    "metadata_not_found": "check the url, or set oauth.authServerMetadataUrl",
    "port_unavailable": "free that port, or change oauth.callbackPort or oauth.redirectUri",
    "resource_mismatch": "check that the url is the one that the server documents",
    "pkce_not_advertised": "MCP forbids signing in without it",
}
_SAYS = "; the authorization server says "
_ASSUME_PKCE = (
    "if it supports S256 all the same, as Entra does, set oauth.assumePkceSupport to true"
)
_NO_RESOURCE = "if it does not take the resource parameter, set oauth.sendResource to false"


def explain(error: Exception) -> str:
    """Return an error's message, with advice that names our settings instead of the library's."""
    if not isinstance(error, oauth.OAuthError):
        return str(error)
    if error.reason == "network_error":
        return f"{error}: {diagnose(error).cause}"
    text, advice = str(error), _ADVICE.get(error.reason)
    if advice:
        text, _, theirs = text.partition(". ")
        # The metadata lists no PKCE method, as opposed to only weaker methods.
        if "assume_pkce_support" in theirs:
            advice = _ASSUME_PKCE
    text += _description(error)
    if error.error_code == "invalid_target" or "resource" in text.partition(_SAYS)[2].lower():
        advice = advice or _NO_RESOURCE
    return f"{text}; {advice}" if advice else text


def _description(error: oauth.OAuthError, secrets: Iterable[str | None] = ()) -> str:
    """Return a clause that quotes the authorization server's `error_description`, or ""."""
    said = error.description or ""
    for secret in filter(None, secrets):  # Some servers quote what they refuse.
        said = said.replace(secret, MASK)
    return f"{_SAYS}{' '.join(said.split())[:MAX_DESCRIPTION]!r}" if said else ""


class TokenRequests:
    """Tracks the token requests that are under way, so that a stopping host can cut them short.

    The library shields each request for up to 35 s, because abandoning a refresh can lose a
    rotating token. That is right when a call times out, but a stopping host cannot wait so long.
    """

    def __init__(self) -> None:
        self._deadline = math.inf
        self._scopes: set[trio.CancelScope] = set()

    def hurry(self) -> None:
        """Give every request, including any later one, until `STOPPING_TIMEOUT` from now."""
        self._deadline = trio.current_time() + STOPPING_TIMEOUT
        for scope in self._scopes:
            scope.deadline = self._deadline

    async def run(self, request: Awaitable[oauth.Tokens], *secrets: str | None) -> oauth.Tokens:
        """Await a token request. `secrets` are masked if the authorization server quotes them."""
        with trio.move_on_at(self._deadline) as scope:
            self._scopes.add(scope)
            try:
                return await request
            except oauth.OAuthError as error:
                # Move the description into the message, which is all that the store keeps of a
                # failed refresh.
                error.args, error.description = (f"{error}{_description(error, secrets)}",), None
                raise
            finally:
                self._scopes.remove(scope)
        # The server is not at fault, so the next process need not back off.
        raise oauth.OAuthUnavailableError("The token request was interrupted", retry_after=0)


class Steps(oauth.OAuthSteps):
    """The library's steps for one entry.

    `demanded` has the scopes that the server has asked for since the last login.
    """

    def __init__(
        self, config: OAuthConfig, requests: TokenRequests, demanded: Sequence[str] = ()
    ) -> None:
        self._config = config
        self._requests = requests
        self._demanded = demanded

    async def discover(self, ctx: oauth.StepContext, /) -> oauth.Discovery:
        """Find the authorization server, from `authServerMetadataUrl` if the entry has that key."""
        # With `grant` unset, the library accepts the server's origin as the resource, as it does in
        # a user's login. Client credentials should work with the same servers.
        settings = dataclasses.replace(ctx.settings, grant=None)
        factory = ctx.http_client_factory
        if url := self._config.auth_server_metadata_url:
            assert factory
            issuer, document = await _fetch_metadata(factory, url)
            settings = dataclasses.replace(settings, issuer=settings.issuer or issuer, client=None)
            factory = partial(_client_serving_metadata, document, factory)
        ctx = dataclasses.replace(ctx, settings=settings, http_client_factory=factory)
        return await super().discover(ctx)

    async def select_scopes(
        self, ctx: oauth.StepContext, discovery: oauth.Discovery, /
    ) -> list[str]:
        if self._config.scopes is not None and not self._config.send_resource:
            # With no `resource`, only the scopes decide where the token is valid. A server that
            # could add a scope could obtain a token for another service.
            challenge = ctx.challenge
            wanted = challenge.scopes if challenge and challenge.insufficient_scope else ()
            if more := " ".join(scope for scope in wanted if scope not in self._config.scopes):
                fix = "if that belongs to this server, add it to oauth.scopes"
                raise oauth.OAuthError(f"it wants the scope {more[:MAX_DESCRIPTION]!r}; {fix}")
            return list(self._config.scopes)
        ctx = dataclasses.replace(ctx, additional_scopes=self._demanded)
        return await super().select_scopes(ctx, discovery)

    async def get_client(
        self, ctx: oauth.StepContext, discovery: oauth.Discovery, scopes: Sequence[str], /
    ) -> oauth.RegisteredClient:
        # Register again: an authorization server that has dropped our tokens may have dropped our
        # client too. It would say so only in the browser, and the login would wait until its
        # timeout.
        if ctx.failure or (ctx.challenge and not ctx.challenge.insufficient_scope):
            ctx = dataclasses.replace(ctx, reusable_client=None)
        return await super().get_client(ctx, discovery, scopes)

    async def finish_authorization(
        self,
        ctx: oauth.StepContext,
        pending: oauth.PendingAuthorization,
        callback_url: str,
        /,
        **params: str | None,
    ) -> oauth.Tokens:
        request = super().finish_authorization(ctx, pending, callback_url, **params)
        code = httpx2.QueryParams(callback_url.partition("?")[2]).get("code")
        secret = pending.client.client_secret or self._config.client_secret
        return await self._requests.run(request, code, pending.code_verifier, secret)

    async def refresh(
        self, ctx: oauth.StepContext, tokens: oauth.Tokens, /, **params: str | None
    ) -> oauth.Tokens:
        request = super().refresh(ctx, tokens, **params)
        secret = (tokens.client and tokens.client.client_secret) or self._config.client_secret
        return await self._requests.run(request, tokens.refresh_token, secret)

    async def request_tokens(
        self,
        ctx: oauth.StepContext,
        discovery: oauth.Discovery,
        client: oauth.RegisteredClient | None,
        scopes: Sequence[str],
        /,
        **params: str | None,
    ) -> oauth.Tokens:
        request = super().request_tokens(ctx, discovery, client, scopes, **params)
        return await self._requests.run(request, self._config.client_secret)


async def _fetch_metadata(factory: Callable[[], httpx2.AsyncClient], url: str) -> tuple[str, bytes]:
    """Fetch an authorization server's metadata, and return its issuer and the raw document."""
    body = b""
    try:
        with trio.fail_after(METADATA_TIMEOUT):
            headers = {"accept": "application/json", "accept-encoding": "identity"}
            async with factory() as client, client.stream("GET", url, headers=headers) as response:
                async for chunk in response.aiter_raw():
                    if len(body := body + chunk) > MAX_METADATA:
                        break
    except (httpx2.HTTPError, OSError, trio.TooSlowError) as error:
        message = f"oauth.authServerMetadataUrl cannot be read: {diagnose(error).cause}"
        raise oauth.OAuthUnavailableError(message) from None
    if not response.is_success:
        failure = oauth.OAuthUnavailableError if response.is_server_error else oauth.OAuthError
        raise failure(f"oauth.authServerMetadataUrl answered HTTP {response.status_code}")
    try:
        document = httpx2.Response(200, content=body).json()
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict) or not isinstance(document.get("issuer"), str):
        raise oauth.OAuthError("oauth.authServerMetadataUrl gives no metadata that has an issuer")
    return document["issuer"], body


def _client_serving_metadata(
    document: bytes, factory: Callable[[], httpx2.AsyncClient]
) -> httpx2.AsyncClient:
    """Return an HTTP client that answers the well-known metadata URL with `document`.

    The library cannot be given a document. This way it finds ours at the usual place, and checks it
    as it would check any other.
    """

    class Transport(httpx2.AsyncBaseTransport):
        """Answers requests for the authorization server's metadata with `document`."""

        def __init__(self) -> None:
            self._client = factory()

        async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
            if request.url.path.startswith("/.well-known/oauth-authorization-server"):
                return httpx2.Response(200, content=document)
            return await self._client.send(request, stream=True)

        async def aclose(self) -> None:
            await self._client.aclose()

    return httpx2.AsyncClient(transport=Transport())
