"""This module chooses the credentials that a remote server is sent.

OAuth and httpx2 are slow to import, and most servers need neither OAuth nor a headers helper. So
the modules that supply those are loaded only once a server is known to need them.
"""

import ssl
from pathlib import Path
from typing import TYPE_CHECKING

from .._concurrency import preload
from .._config.servers import ServerConfig
from .._config.settings import Settings
from .._transports.platform import Guard
from .token_index import fingerprint, may_hold_token

if TYPE_CHECKING:
    import httpx2

    from .headers_helper import HeadersHelper
    from .oauth import OAuth

# The version of the token store. Its files are in the format of `mcp`, in the folder `v<version>`.
FORMAT_VERSION = 1


class Credentials:
    """The credentials of one host. With no `token_dir`, it reads and stores no token on disk."""

    def __init__(
        self,
        token_dir: Path | None,
        settings: Settings,
        ssl_context: ssl.SSLContext | None,
        guard: Guard,
    ) -> None:
        self._folder = token_dir and token_dir / f"v{FORMAT_VERSION}"
        self._settings = settings
        self._ssl_context = ssl_context
        self._guard = guard
        self._oauth: OAuth | None = None

    async def oauth(self) -> "OAuth":
        """Return the host's OAuth client, which is imported and created at the first call."""
        if self._oauth is None:
            await preload(f"{__package__}.oauth")
            await preload("anyio._backends._trio")  # Or the first use of OAuth would import it.
            from .oauth import OAuth

            env, context = self._settings.env, self._ssl_context
            self._oauth = self._oauth or OAuth(self._folder, env, context, self._helper)
        return self._oauth

    async def has_token(self, config: ServerConfig) -> bool:
        """Whether OAuth may supply a token for the server. Finding out does not import OAuth."""
        if config.instance or not config.is_remote:
            return False
        if config.can_sign_in:
            return self._folder is not None and await may_hold_token(self._folder, config.url)
        return config.oauth.enabled and not (config.auth or config.has_fixed_credentials)

    async def fingerprint(self, config: ServerConfig) -> int | None:
        """Return a hash of all the stored tokens, or None if this server has no token."""
        if self._folder and await self.has_token(config):
            return await fingerprint(self._folder)
        return None

    async def load_modules(self, config: ServerConfig, has_token: bool) -> None:
        """Import what `auth_for` will need, so that no import counts against a deadline."""
        if has_token:
            await self.oauth()
        if config.headers_helper:
            await preload(f"{__package__}.headers_helper")

    async def auth_for(self, config: ServerConfig, has_token: bool) -> "httpx2.Auth | None":
        """Return the `auth` for one connection, or None if it needs none.

        It is OAuth if `has_token`, and otherwise the application's own. The entry's headers helper,
        if it has one, is wrapped around that.
        """
        auth = await (await self.oauth()).auth_for(config) if has_token else config.auth
        return self._helper(config, auth) if config.headers_helper else auth

    def _helper(self, config: ServerConfig, auth: "httpx2.Auth | None" = None) -> "HeadersHelper":
        from .headers_helper import HeadersHelper

        return HeadersHelper(config, self._settings, self._guard, auth)

    def hurry(self) -> None:
        """Cut short the token requests that are under way, as the host is stopping."""
        if self._oauth:
            self._oauth.hurry()
