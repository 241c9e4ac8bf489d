"""This module talks to the team's identity provider, for two purposes.

It checks the JWTs that clients send, against the provider's published keys. And for the sign-in
pages it acts as an OpenID Connect client, to learn who is at a browser.

Keys are fetched again after 5 minutes, so that a withdrawn key stops working. They are also fetched
when a token names an unknown key, so that a new key works soon, but at most every 30 s. While the
provider cannot be reached, the known keys hold for an hour.
"""

import base64
import hashlib
import json
import logging
import math
import re
import ssl
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode, urlsplit

import httpx2
import jwt
import trio

from ..._errors import AuthError, HostError
from ..._json import JsonObject
from ..._net.pool import Pool, diagnose
from .file import ProviderSettings, is_safe_url

logger = logging.getLogger("trio_mcp_host")

# Only public-key algorithms. With HMAC, a forger could use the public key as the shared secret.
ALGORITHMS = [
    *(f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)),
    "EdDSA",
]
LEEWAY = 30.0  # Seconds by which the provider's clock may differ from ours.
FETCH_TIMEOUT = 10.0
# The least time between fetches, as anybody can send a token with an unknown key.
FETCH_INTERVAL = 30.0
KEYS_FRESH_FOR = 300.0
KEYS_USABLE_FOR = 3600.0  # While the provider cannot be reached.
MAX_DOCUMENT = 256 * 1024
MAX_KEYS_TRIED = 4
MAX_SUBJECT = 255
# These ask for claims or a refresh token. They grant no access, and access tokens often omit them.
_OPENID_SCOPES = ("openid", "profile", "email", "address", "phone", "offline_access")
# Microsoft Entra is asked for `<the API's URI or client id>/NAME`, and writes only NAME in `scp`.
# The name `.default` asks for all the scopes that the client has, and is never written itself.
_ENTRA_SCOPE = re.compile(r"(?:.+://.+|[0-9a-fA-F-]{36})/(?P<name>[^/]+)")


class ProviderUnavailable(HostError):
    """The provider could not be reached or gave an unusable answer. The token may be good."""


class VerifiedToken(NamedTuple):
    """What the gateway uses of a token that has passed its checks."""

    subject: str
    expires: float
    missing_scopes: list[str]  # Those that the users file requires and the token lacks.


class Provider:
    """One identity provider, with a cache of its keys."""

    def __init__(
        self, settings: ProviderSettings, env: Mapping[str, str], context: ssl.SSLContext | None
    ) -> None:
        self.settings = settings
        self._env = env
        self._context = context
        self._keys: list[JsonObject] = []
        self._fetched_at = self._tried_at = -math.inf
        self._fetching = trio.Lock()

    async def verify(self, token: str, audiences: Sequence[str], nonce: str = "") -> VerifiedToken:
        """Check a JWT's signature, issuer, audience and expiry, and its nonce if one is given.

        Raises `AuthError` for a bad token, and `ProviderUnavailable` if there are no keys to tell.
        """
        try:
            header = jwt.get_unverified_header(token)
        except (jwt.PyJWTError, RecursionError):
            raise AuthError("it is not a JWT") from None
        if (algorithm := header.get("alg")) not in ALGORITHMS:
            raise AuthError("its algorithm is not one with a public key")
        problem = "no key of the identity provider's has signed it"
        for key in (await self._keys_for(header))[:MAX_KEYS_TRIED]:
            try:
                claims = jwt.decode(
                    token,
                    jwt.PyJWK(key, algorithm).key,
                    algorithms=[algorithm],
                    issuer=[self.settings.issuer],
                    audience=audiences,
                    leeway=LEEWAY,
                    options={"require": ["exp", "iss", "aud"]},
                )
            except jwt.InvalidSignatureError:
                continue
            except jwt.InvalidTokenError as error:
                problem = str(error)
            except (jwt.PyJWTError, ValueError, TypeError, LookupError, OverflowError):
                continue  # This key is not of the type that the algorithm needs.
            else:
                return self._claims(claims, nonce)
        raise AuthError(problem)

    def _claims(self, claims: JsonObject, nonce: str) -> VerifiedToken:
        subject = claims.get(name := self.settings.claim)
        if not (
            isinstance(subject, str) and subject.isprintable() and 0 < len(subject) <= MAX_SUBJECT
        ):
            raise AuthError(f"it has no usable {name} claim")
        if name == "email" and claims.get("email_verified") is not True:
            raise AuthError("its email is not verified")
        if int(claims["exp"]) > sys.float_info.max:
            raise AuthError("its exp claim is not a time")
        if nonce and claims.get("nonce") != nonce:
            raise AuthError("it belongs to another sign-in")
        return VerifiedToken(
            subject, int(claims["exp"]) + LEEWAY, _missing_scopes(self.settings.scopes, claims)
        )

    async def _keys_for(self, header: JsonObject) -> list[JsonObject]:
        """Return the keys that may have signed a token with this header, fetching them if due."""

        def matching() -> list[JsonObject]:
            if trio.current_time() >= self._fetched_at + KEYS_USABLE_FOR:
                return []
            return [
                key
                for key in self._keys
                if header.get("kid") in (None, key.get("kid"))
                and key.get("alg", header["alg"]) == header["alg"]
            ]

        is_fresh = trio.current_time() < self._fetched_at + KEYS_FRESH_FOR
        if (keys := matching()) and (is_fresh or self._fetching.locked()):
            return keys
        async with self._fetching:
            if trio.current_time() >= self._tried_at + FETCH_INTERVAL:
                await self._fetch_keys()
        if not (keys := matching()) and self._fetched_at < self._tried_at:
            raise ProviderUnavailable("the identity provider's keys cannot be fetched")
        return keys

    async def _fetch_keys(self) -> None:
        try:
            url = self.settings.jwks_uri or await self._endpoint("jwks_uri")
            if not isinstance(keys := (await self._fetch("GET", url)).get("keys"), list):
                raise ProviderUnavailable(f"{url} lists no keys")
        except ProviderUnavailable as error:
            logger.error("the identity provider's keys cannot be fetched: %s", error)
            self._tried_at = trio.current_time()
        else:
            self._keys = [k for k in keys if isinstance(k, dict) and k.get("use", "sig") == "sig"]
            self._fetched_at = self._tried_at = trio.current_time()

    # OpenID Connect's code flow, with the gateway as the client

    async def login_url(self, redirect_uri: str, state: str, verifier: str) -> str:
        """Return the provider's login page. The nonce is derived from the PKCE `verifier`."""
        endpoint, challenge = await self._endpoint("authorization_endpoint"), _digest(verifier)
        scope = {"sub": "openid", "email": "openid email"}.get(
            self.settings.claim, "openid profile"
        )
        params = {
            "response_type": "code",
            "client_id": self.settings.client_id,
            "redirect_uri": redirect_uri,
            "scope": scope,
            "state": state,
            "nonce": _digest(challenge),
            "code_challenge": challenge,
            "code_challenge_method": "S256",
        }
        return f"{endpoint}{'&' if '?' in endpoint else '?'}{urlencode(params)}"

    async def who_logged_in(self, redirect_uri: str, code: str, verifier: str) -> VerifiedToken:
        """Exchange the code that the browser brought back, and verify the ID token."""
        client, secret = self.settings.client_id or "", self.settings.client_secret
        form = {
            "grant_type": "authorization_code",
            "client_id": client,
            "code": code,
            "code_verifier": verifier,
            "redirect_uri": redirect_uri,
        }
        auth = (quote(client, safe=""), quote(secret, safe="")) if secret else None
        url = await self._endpoint("token_endpoint")
        tokens = await self._fetch("POST", url, data=form, auth=auth)
        return await self.verify(str(tokens.get("id_token")), [client], _digest(_digest(verifier)))

    # Requests

    async def _endpoint(self, name: str) -> str:
        """Look up a URL in the provider's OpenID Connect or RFC 8414 metadata."""
        issuer = self.settings.issuer
        parts = urlsplit(issuer.rstrip("/"))
        try:
            found = await self._fetch("GET", f"{parts.geturl()}/.well-known/openid-configuration")
        except ProviderUnavailable:
            path = f"/.well-known/oauth-authorization-server{parts.path}"
            found = await self._fetch("GET", parts._replace(path=path).geturl())
        if found.get("issuer") != issuer:
            raise ProviderUnavailable(
                f"it calls itself {str(found.get('issuer'))[:200]!r}, not {issuer!r}"
            )
        if not is_safe_url(url := str(found.get(name))):
            raise ProviderUnavailable(f"its metadata has no {name} that starts with https://")
        return url

    async def _fetch(self, method: str, url: str, **more: Any) -> JsonObject:
        """Return a JSON object of bounded size and time, or raise `ProviderUnavailable`."""
        body, headers = b"", {"accept": "application/json", "accept-encoding": "identity"}
        try:
            with trio.fail_after(FETCH_TIMEOUT):
                async with (
                    httpx2.AsyncClient(transport=Pool(self._env, self._context)) as client,
                    client.stream(method, url, headers=headers, **more) as response,
                ):
                    async for chunk in response.aiter_raw():
                        if len(body := body + chunk) > MAX_DOCUMENT:
                            raise ProviderUnavailable(f"{url} sent more than {MAX_DOCUMENT} bytes")
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, trio.TooSlowError) as error:
            raise ProviderUnavailable(f"{url} cannot be read: {diagnose(error).cause}") from None
        if not response.is_success:
            raise ProviderUnavailable(f"{url} answered HTTP {response.status_code}")
        try:
            document = json.loads(body)
        except (ValueError, RecursionError):
            document = None
        if not isinstance(document, dict):
            raise ProviderUnavailable(f"{url} did not answer with a JSON object")
        return document


def _missing_scopes(required: Sequence[str], claims: JsonObject) -> list[str]:
    """RFC 9068 puts the granted scopes in `scope`. Okta and Microsoft Entra put them in `scp`."""
    given = claims.get("scope", claims.get("scp"))
    granted = given.split() if isinstance(given, str) else given if isinstance(given, list) else []

    def is_granted(scope: str) -> bool:
        if scope in granted:
            return True
        if "scope" in claims or not (entras := _ENTRA_SCOPE.fullmatch(scope)):
            return False
        return bool(granted) if entras["name"] == ".default" else entras["name"] in granted

    return [scope for scope in required if not (scope in _OPENID_SCOPES or is_granted(scope))]


def _digest(text: str) -> str:
    """Hash `text` as PKCE's S256 method does."""
    return base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
