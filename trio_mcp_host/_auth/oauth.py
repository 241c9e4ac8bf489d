"""This module does OAuth for a host: login, logout, stored tokens and client credentials.

The protocol itself is in `mcp.client.oauth`, which the comments in this package call "the library".
This module translates an entry's `oauth` object into the library's settings, and sends the
library's requests through our own connection pool.

The library's store is an SQLite file with compare-and-set. That is what lets several processes
share a rotating refresh token without spending it twice.
"""

import contextlib
import logging
import sqlite3
import ssl
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from pathlib import Path

import attrs
import httpx2
import trio
from mcp.client import oauth

from .._concurrency import hidden_nursery
from .._config.servers import ServerConfig
from .._net.pool import Pool, diagnose
from .._secrets import Redactor
from .._transports.http.client import http_url, origin_of
from .headers_helper import HeadersHelper, HelperError, is_proxy_challenge
from .steps import Steps, TokenRequests, explain

logger = logging.getLogger("trio_mcp_host")

# What the library raises for a server or an entry that it cannot work with.
FAILURES = (oauth.OAuthError, ValueError, httpx2.InvalidURL)

_USER = "local"  # The library stores tokens by user and URL. A store of ours has one user.
DEMANDED_SCOPES_TTL = 7 * 24 * 60 * 60
MAX_DEMANDED_SCOPES = 4096  # In characters.


class OAuth:
    """One host's OAuth client.

    Users' tokens are stored in `folder`, or in memory if that is None. Tokens from client
    credentials are always kept in memory only.
    """

    def __init__(
        self,
        folder: Path | None,
        env: Mapping[str, str],
        ssl_context: ssl.SSLContext | None,
        make_helper: Callable[[ServerConfig], HeadersHelper],
    ) -> None:
        self._store: oauth.OAuthStore = _Store(folder) if folder else oauth.InMemoryOAuthStore()
        self._grants = oauth.InMemoryOAuthStore()
        self._requests = TokenRequests()
        self._env = env
        self._ssl_context = ssl_context
        self._make_helper = make_helper

    async def auth_for(self, config: ServerConfig) -> httpx2.Auth | None:
        """Return the `auth` that sends and refreshes the server's token, or None if it has none."""
        steps = Steps(config.oauth, self._requests)
        try:
            if config.oauth.client_credentials:
                return _TokenAuth(self._auth(config, config.oauth.issuer, steps), None)
            # This `auth` reads the store for each request, so it is used only if there is a token.
            if tokens := await self._stored(config).get_tokens():
                auth = self._auth(config, tokens.authorization_server.issuer, steps)
                return _TokenAuth(auth, _DemandedScopes(self._store, config))
        except FAILURES as error:  # The server may accept us without a token.
            cause = Redactor(config, self._env)(explain(error))
            logger.warning("%r goes without a token: %s", config.name, cause)
        return None

    async def login(
        self,
        config: ServerConfig,
        header: str | None,
        open_url: Callable[[str], Awaitable[object]] | None,
        time_limit: float,
    ) -> None:
        """Sign in through a browser on this machine, and store the token.

        `header` is the `WWW-Authenticate` header with which the server last refused us, if any.
        """
        challenge = _challenge(header, str(http_url(config.url))) if header else None
        demanded, requests = _DemandedScopes(self._store, config), TokenRequests()
        steps = Steps(config.oauth, requests, await demanded.scopes())
        auth = self._auth(config, await self._issuer_of_client(config, challenge, steps), steps)

        async def authorize() -> None:
            await oauth.authorize_in_browser(auth, challenge, open_url=open_url, timeout=time_limit)
            nursery.cancel_scope.cancel()

        # The library shields its final token request. So the login runs in a child task, and this
        # task notices a cancellation and cuts that request short.
        async with hidden_nursery() as nursery:
            nursery.start_soon(authorize)
            try:
                await trio.sleep_forever()
            finally:
                requests.hurry()
        await demanded.forget()

    async def begin_web_login(
        self, config: ServerConfig, header: str | None, redirect_uri: str, browser: str
    ) -> tuple[str, Callable[[str], Awaitable[None]]]:
        """Start a login for a browser on another machine, as a gateway's user has.

        Returns the URL to send the browser to, and a function that finishes the login when it is
        given the URL that the browser came back to. `browser` identifies that browser's session.

        Each MCP server must have a different `redirect_uri`, so that the code from one
        authorization server cannot be sent to another.
        """
        config = attrs.evolve(config, oauth=attrs.evolve(config.oauth, redirect_uri=redirect_uri))
        challenge = _challenge(header, str(http_url(config.url))) if header else None
        demanded = _DemandedScopes(self._store, config)
        steps = Steps(config.oauth, self._requests, await demanded.scopes())
        auth = self._auth(config, await self._issuer_of_client(config, challenge, steps), steps)

        async def finish(callback_url: str) -> None:
            await auth.finish_authorization(callback_url, session_id=browser)
            await demanded.forget()

        return (await auth.start_authorization(challenge, session_id=browser)).url, finish

    async def logout(self, config: ServerConfig) -> bool:
        """Delete and revoke the server's token, and return whether there was one."""
        tokens = await self._stored(config).get_tokens()
        if tokens:
            # A client that was registered in advance needs its secret to revoke.
            client = _client(config, tokens.authorization_server.issuer)
            await self._stored(config, client).delete_tokens()
            await _DemandedScopes(self._store, config).forget()
        return tokens is not None

    def hurry(self) -> None:
        self._requests.hurry()

    async def _issuer_of_client(
        self, config: ServerConfig, challenge: oauth.Challenge | None, steps: Steps
    ) -> str | None:
        """Find the issuer of a client that was registered in advance, if its entry names none.

        A client with no secret may use whichever issuer the MCP server names. A client with a
        secret may not, because a malicious server could then have the secret sent to itself. So
        unless the entry has `authServerMetadataUrl`, or the user has signed in with this client
        before, that raises `OAuthError`.
        """
        given = config.oauth
        if given.issuer or not given.client_id:
            return None
        stored = self._stored(config)
        tokens = None if given.auth_server_metadata_url else await stored.get_tokens()
        if tokens and tokens.client and tokens.client.client_id == given.client_id:
            return tokens.authorization_server.issuer
        context = oauth.StepContext(
            server_url=stored.server_url,
            settings=oauth.ServerSettings(resource=given.resource),
            challenge=challenge,
            http_client_factory=self._http_clients(config),
        )
        issuer = (await steps.discover(context)).authorization_server.issuer
        if given.client_secret and not given.auth_server_metadata_url:
            raise oauth.OAuthError(
                f"the server wants the client's secret sent to {issuer!r}. If that is where the "
                "client is registered, give it as oauth.issuer"
            )
        return issuer

    def _stored(
        self, config: ServerConfig, client: oauth.RegisteredClient | None = None
    ) -> oauth.UserAuth:
        """Return a handle on what is stored for the URL, whatever the entry asks for."""
        steps = Steps(config.oauth, self._requests)
        return self._user(config, oauth.ServerSettings(client=client), steps, None)

    def _auth(self, config: ServerConfig, issuer: str | None, steps: Steps) -> oauth.UserAuth:
        """Return the library's `auth` for an entry, with the settings of its `oauth` object."""
        given = config.oauth
        # The library leaves out any parameter whose value is None.
        omitted: dict[str, str | None] = {} if given.send_resource else {"resource": None}
        added = {name: value or None for name, value in given.authorization_params.items()}
        settings = oauth.ServerSettings(
            client=_client(config, given.issuer or issuer),
            issuer=given.issuer,
            resource=given.resource,
            grant=oauth.client_credentials if given.client_credentials else None,
            scopes=given.scopes or (() if given.client_credentials else None),
            redirect_uri=given.redirect_uri,
            allow_fixed_redirect_uri=bool(given.redirect_uri),
            authorization_params=added | omitted,
            token_params=omitted,
            assume_pkce_support=given.assume_pkce_support,
        )
        return self._user(config, settings, steps, given.client_metadata_url)

    def _user(
        self,
        config: ServerConfig,
        settings: oauth.ServerSettings,
        steps: Steps,
        client_metadata_url: str | None,
    ) -> oauth.UserAuth:
        url = str(http_url(config.url))
        app = oauth.OAuthApp(
            "trio-mcp-host",
            store=self._grants if settings.grant else self._store,
            client_metadata_url=client_metadata_url,
            server_settings={url: settings},
            steps=steps,
            http_client_factory=self._http_clients(config),
        )
        return app.auth(url, user_id=_USER)

    def _http_clients(self, config: ServerConfig) -> Callable[[], httpx2.AsyncClient]:
        def make_client() -> httpx2.AsyncClient:
            helper = self._make_helper(config) if config.headers_helper else None
            pool = _OAuthPool(config, self._env, self._ssl_context, helper)
            return httpx2.AsyncClient(transport=pool)

        return make_client


def _client(config: ServerConfig, issuer: str | None) -> oauth.RegisteredClient | None:
    """Return the entry's client that was registered in advance, if it has one."""
    given = config.oauth
    if not (given.client_id and issuer):
        return None
    return oauth.RegisteredClient(
        issuer=issuer, client_id=given.client_id, client_secret=given.client_secret
    )


def _challenge(header: str, url: str) -> oauth.Challenge | None:
    """Parse a `WWW-Authenticate` header. The library parses one only as part of a response."""
    refusal = httpx2.Response(401, headers={b"www-authenticate": header.encode()})
    return oauth.Challenge.from_response(refusal, url)


class _DemandedScopes:
    """The scopes for lack of which a server has refused calls.

    They are kept in the token store, so that the next login asks for them in whichever process it
    runs.
    """

    def __init__(self, store: oauth.OAuthStore, config: ServerConfig) -> None:
        context = oauth.AuthContext(server_url=str(http_url(config.url)), user_id=_USER)
        self._store = store
        self._key = oauth.StoreKey(kind="demanded_scopes", context=context)

    async def scopes(self) -> list[str]:
        return (await self._store.get(self._key) or "").split()

    async def add(self, scopes: tuple[str, ...]) -> None:
        """Remember these scopes. If another process writes first, the next refusal adds them."""
        before = await self._store.get(self._key)
        after = " ".join(dict.fromkeys([*(before or "").split(), *scopes]))
        if after != (before or "") and len(after) <= MAX_DEMANDED_SCOPES:
            await self._store.compare_and_set(self._key, before, after, DEMANDED_SCOPES_TTL)

    async def forget(self) -> None:
        if before := await self._store.get(self._key):
            await self._store.compare_and_set(self._key, before, None, None)


class _TokenAuth(httpx2.Auth):
    """Wraps the library's `auth`, to reword its errors and to record demanded scopes."""

    is_one_account = True  # Tells the transport that a new token is still the same user's.

    def __init__(self, auth: oauth.UserAuth, demanded: _DemandedScopes | None) -> None:
        self._auth = auth
        self._demanded = demanded

    async def async_auth_flow(  # noqa: ASYNC900  # The transport closes it.
        self, request: httpx2.Request
    ) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        flow = self._auth.async_auth_flow(request)
        try:
            outgoing = await anext(flow)
            while True:
                response = yield outgoing
                if is_proxy_challenge(response):
                    response = httpx2.Response(401, headers=response.headers, request=outgoing)
                outgoing = await flow.asend(response)
        except StopAsyncIteration:
            return
        except oauth.OAuthError as error:
            challenge = getattr(error, "challenge", None)
            if self._demanded and challenge and challenge.insufficient_scope:
                with contextlib.suppress(oauth.OAuthError):  # Report the refusal, not this error.
                    await self._demanded.add(challenge.scopes)
            raise type(error)(explain(error), retry_after=error.retry_after) from None
        finally:
            await flow.aclose()


class _Store(oauth.FileOAuthStore):
    """The library's file store, with errors that name the folder and the cause.

    Only a busy database is reported as temporary. The library would otherwise retry every failure
    for half a minute.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, encryption_key=None)
        self._folder = folder

    async def get(self, key: oauth.StoreKey) -> str | None:
        with self._explained():
            return await super().get(key)

    async def compare_and_set(
        self, key: oauth.StoreKey, expected: str | None, value: str | None, ttl: int | None
    ) -> bool:
        with self._explained():
            return await super().compare_and_set(key, expected, value, ttl)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, UnicodeError) as error:
            problem = f"the token store in {self._folder} cannot be used: {diagnose(error).cause}"
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise oauth.OAuthUnavailableError(problem) from None
            raise oauth.OAuthError(f"{problem}; repair or delete it, or set token_dir") from None


class _OAuthPool(Pool):
    """Carries the library's own requests: discovery, registration and token requests."""

    def __init__(
        self,
        config: ServerConfig,
        env: Mapping[str, str],
        ssl_context: ssl.SSLContext | None,
        helper: HeadersHelper | None,
    ) -> None:
        super().__init__(env, ssl_context)
        self._config = config
        self._redact = Redactor(config, env)
        self._helper = helper

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        """Send one request of an OAuth flow. The entry's headers go only to the server's origin."""
        sent = request
        # A gateway in front of the server needs the entry's headers on these requests too. They are
        # added to a copy, because the library builds a redirect from the original request, and they
        # must not follow it to another origin.
        if origin_of(request.url) == origin_of(http_url(self._config.url)):
            headers = httpx2.Headers(self._config.headers)
            try:
                headers.update(await self._helper.headers() if self._helper else {})
            except HelperError as error:
                raise oauth.OAuthUnavailableError(str(error)) from None
            headers.pop("authorization", None)
            headers.update(request.headers)
            sent = httpx2.Request(
                request.method,
                request.url,
                headers=headers,
                stream=request.stream,
                extensions=request.extensions,
            )
        response = await super().handle_async_request(sent)
        # httpx logs a request's URL once it is answered, and a server's URL can hold a key.
        request.url = request.url.copy_with(path=self._redact(request.url.path), query=None)
        if is_proxy_challenge(response):
            response.status_code = 401
        return response
