"""Stored tokens, client credentials and the interactive flow, on `mcp.client.oauth`.

Its store is an SQLite file with compare-and-set, which is what lets processes share a rotating
refresh token.
"""

import math
import ssl
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

import httpx2
import trio
from mcp.client import oauth

from .._config.servers import ServerConfig
from .._support.network import Pool
from .._transports.web import http_url

LAST_CHANCE = 0.12  # For a token request that is under way when the host stops.


class OAuth:
    def __init__(
        self, folder: Path, env: Mapping[str, str], ssl_context: ssl.SSLContext | None
    ) -> None:
        self._store = oauth.FileOAuthStore(folder, encryption_key=None)
        self._grants = oauth.InMemoryOAuthStore()
        self._env = env
        self._ssl_context = ssl_context
        self._requests: set[trio.CancelScope] = set()
        self._deadline = math.inf

    async def auth_for(self, config: ServerConfig) -> httpx2.Auth | None:
        try:
            auth = self._auth(config, config.oauth.issuer)
            # Each request through it reads the store, so it is used only where there is a token.
            return auth if config.oauth.client_credentials or await auth.get_tokens() else None
        except oauth.OAuthError:
            return None

    async def login(
        self,
        config: ServerConfig,
        challenge: str | None,
        open_url: Callable[[str], Awaitable[object]] | None,
        patience: float,
    ) -> None:
        auth = self._auth(config, config.oauth.issuer)
        if config.oauth.client_id and not config.oauth.issuer:
            auth = self._auth(config, (await auth.discover()).metadata.issuer)
        parsed = None
        if challenge:
            refusal = httpx2.Response(401, headers={b"www-authenticate": challenge.encode()})
            parsed = oauth.Challenge.from_response(refusal, auth.server_url)
        await oauth.authorize_in_browser(auth, parsed, open_url=open_url, timeout=patience)

    async def logout(self, config: ServerConfig) -> bool:
        auth = self._auth(config, config.oauth.issuer)
        had_tokens = await auth.get_tokens() is not None
        await auth.delete_tokens()
        return had_tokens

    def _auth(self, config: ServerConfig, issuer: str | None) -> oauth.UserAuth:
        given, url = config.oauth, str(http_url(config.url))
        client = None
        if given.client_id and issuer:
            client = oauth.RegisteredClient(
                issuer=issuer, client_id=given.client_id, client_secret=given.client_secret
            )
        port = given.callback_port
        settings = oauth.ServerSettings(
            client=client,
            issuer=given.issuer,
            grant=oauth.client_credentials if given.client_credentials else None,
            scopes=given.scopes or (() if given.client_credentials else None),
            redirect_uri=f"http://localhost:{port}/callback" if port else None,
            allow_fixed_redirect_uri=bool(port),
        )
        app = oauth.OAuthApp(
            "trio-mcp-host",
            store=self._grants if given.client_credentials else self._store,
            client_metadata_url=given.client_metadata_url,
            server_settings={url: settings},
            http_client_factory=lambda: httpx2.AsyncClient(transport=_Interruptible(self)),
        )
        return app.auth(url, user_id="local")

    def hurry(self) -> None:
        """The library shields a token request for up to 30 s, and a host must stop sooner."""
        self._deadline = trio.current_time() + LAST_CHANCE
        for scope in self._requests:
            scope.deadline = self._deadline


class _Interruptible(Pool):
    def __init__(self, owner: OAuth) -> None:
        super().__init__(owner._env, owner._ssl_context)
        self._owner = owner

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        with trio.move_on_at(self._owner._deadline) as scope:
            self._owner._requests.add(scope)
            try:
                return await super().handle_async_request(request)
            finally:
                self._owner._requests.remove(scope)
        raise httpx2.ReadTimeout("the host is stopping")
