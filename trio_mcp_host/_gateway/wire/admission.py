"""Decides who is let in over HTTP, and tells a refused client where to sign in.

Whoever sends the gateway's own token is its operator. Anyone else must be known to the directory of
users. A 401 names the OAuth protected-resource metadata, from which a client finds the provider.
"""

import hmac
import json
import logging
import math
import re
import time
from collections.abc import Mapping
from typing import NoReturn
from urllib.parse import urlsplit

import attrs
import trio

from ..._errors import AuthError, ConfigError, HostError
from ..._jsonrpc.codes import INTERNAL_ERROR, INVALID_REQUEST
from ..control import control_page
from ..dispatch import Dispatcher
from ..links import PAGES
from ..messages import ProtocolError
from ..token import Token
from ..users.directory import Directory, InsufficientScope, NotListed, bearer_token
from ..users.file import is_safe_url
from ..users.roster import Member, Roster
from .sign_in import Page, SignInPages

logger = logging.getLogger("trio_mcp_host")

MAX_EXCHANGES = 128  # For one user: calls, and streams that are open.

METADATA = "/.well-known/oauth-protected-resource"  # RFC 9728.
_SIGN_IN = f"/mcp/{PAGES}/"


class Unauthorized(ProtocolError):
    """A refusal whose `challenge` goes in the `WWW-Authenticate` header."""

    def __init__(self, problem: str, challenge: str, status: int = 401) -> None:
        super().__init__(INVALID_REQUEST, problem, status=status)
        self.challenge = challenge


@attrs.define
class Pass:
    """One request's right to use an account. Call `leave` when the request is over."""

    member: Member
    dispatcher: Dispatcher
    expires: float  # When the credential expires, in seconds since the epoch.

    @property
    def deadline(self) -> float:
        """`expires` on Trio's clock. A stream must not outlast the credential that opened it."""
        return trio.current_time() + self.expires - time.time()

    def leave(self) -> None:
        self.member.exchanges -= 1


def read_public_url(url: str) -> str:
    """Return the MCP endpoint's URL as a browser would spell it. `/mcp` is added if missing."""
    if not (isinstance(url, str) and is_safe_url(url)) or re.search("[?#@]", url):
        raise ConfigError("the public URL must be like https://mcp.example.com/mcp")
    parts = urlsplit(url)
    netloc = parts.netloc.lower().removesuffix(":443" if parts.scheme == "https" else ":80")
    return f"{parts.scheme}://{netloc}{parts.path.rstrip('/').removesuffix('/mcp')}/mcp"


class Admission:
    """Finds the user and the account of each request, and serves the pages that need no token."""

    def __init__(
        self, token: Token, roster: Roster, directory: Directory | None, issuer: str | None
    ) -> None:
        self.token = token
        self.roster = roster
        self.directory = directory
        self._issuer = issuer
        self._pages = directory and SignInPages(roster.links, directory)

    @property
    def needs_credentials(self) -> bool:
        return self.token.is_required or self.directory is not None

    async def admit(self, path: str, headers: Mapping[str, str]) -> Pass:
        """Identify a request's sender. Raises `ProtocolError` with the status to refuse it with."""
        group, is_known = self._address(path)
        given = bearer_token(headers)
        token = self.token.value or await self._read_token()
        if hmac.compare_digest(given.encode(), token.encode()) if token else not self.directory:
            member, expires = self.roster.operator, math.inf
        else:
            member, expires = await self._identify_user(headers, group)
        if not (is_known or control_page(path)):
            problem = "The MCP endpoint is /mcp, or /mcp/GROUP for one of the gateway's groups"
            raise ProtocolError(INVALID_REQUEST, problem, status=404)
        if member.identity and member.exchanges >= MAX_EXCHANGES:
            problem = f"The request did not run: a user may have {MAX_EXCHANGES} under way"
            raise ProtocolError(INTERNAL_ERROR, problem, status=429)
        member.exchanges += 1
        try:
            dispatcher = await member.dispatcher(group)
        except BaseException:
            member.exchanges -= 1
            raise
        if member.identity and given not in (masked := dispatcher.account.masking.tokens):
            masked.append(given)  # So that the call log never shows it.
        return Pass(member, dispatcher, expires)

    def _address(self, path: str) -> tuple[str | None, bool]:
        """Return the group that a path names, and whether the path is an MCP endpoint at all."""
        before, _, last = path.rstrip("/").rpartition("/")
        if last in self.roster.groups and before.endswith("/mcp"):
            return last, True
        return None, last == "mcp"

    async def _read_token(self) -> str | None:
        try:
            return await self.token.get()
        except ConfigError as error:
            logger.error("%s", error)
            problem = "The gateway cannot read its token, and lets nobody in. Its log says why"
            raise ProtocolError(INTERNAL_ERROR, problem, status=500) from None

    async def _identify_user(
        self, headers: Mapping[str, str], group: str | None
    ) -> tuple[Member, float]:
        """Return the user whose credential this is, and when that credential expires."""
        if not self.directory:
            raise Unauthorized(
                "Send the gateway's token as `Authorization: Bearer TOKEN`. Unless the gateway "
                "was given a token, `trio-mcp-host token` prints it for the gateway's owner",
                "Bearer",
            )
        try:
            # A token for the whole gateway also opens a group. A group's token opens only that.
            audiences = [self._resource(None), self._resource(group)]
            identity = await self.directory.identify(headers, audiences)
        except NotListed as error:
            raise ProtocolError(INVALID_REQUEST, str(error), status=403) from None
        except InsufficientScope as error:
            self._refuse(str(error), group, "insufficient_scope")
        except AuthError as error:
            self._refuse(f"The token is not valid: {error}", group, "invalid_token")
        except Exception as error:
            # The text of the application's own error may quote the request.
            cause = error if isinstance(error, HostError) else type(error).__name__
            logger.error("a request's user could not be found out: %s", cause)
            logger.debug("its traceback", exc_info=True)
            problem = "The gateway cannot tell who you are just now. Its log says why"
            raise ProtocolError(INTERNAL_ERROR, problem, status=503) from None
        if not identity:
            problem = "Send your token as `Authorization: Bearer TOKEN`"
            self._refuse(problem, group, "invalid_token" if bearer_token(headers) else None)
        return self.roster.member(identity), identity.expires

    # Signing in to the gateway

    def _resource(self, group: str | None) -> str:
        """Return the URL that names the gateway, or one group, as an OAuth resource."""
        url = self.roster.links.public_url or "urn:no-public-url"
        return f"{url}/{group}" if group else url

    def _authorization_server(self) -> tuple[str | None, tuple[str, ...]]:
        """Return the issuer at which a client signs in, and the scopes to ask it for."""
        if not self.roster.links.public_url:
            return None, ()
        provider = self.directory and self.directory.listed.provider
        return (provider.issuer, provider.scopes) if provider else (self._issuer, ())

    def _refuse(self, problem: str, group: str | None, error: str | None) -> NoReturn:
        """Raise `Unauthorized`, with a challenge that tells the client where to sign in."""
        (issuer, scopes), url = self._authorization_server(), urlsplit(self._resource(group))
        params = {
            "error": error,
            "resource_metadata": issuer and url._replace(path=METADATA + url.path).geturl(),
            "scope": " ".join(scopes),
        }
        challenge = ", ".join(f'{key}="{value}"' for key, value in params.items() if value)
        status = 403 if error == "insufficient_scope" else 401
        raise Unauthorized(problem, f"Bearer {challenge}".strip(), status)

    # Pages that need no token

    def is_public(self, path: str) -> bool:
        return bool(self.directory) and (path.startswith("/.well-known/") or _SIGN_IN in path)

    async def page(
        self, path: str, query: bytes, headers: Mapping[str, str], form: bytes | None
    ) -> Page:
        """Return a page for which `is_public` holds: a sign-in page, or the metadata."""
        if self._pages and not path.startswith("/.well-known/"):
            page = path.partition(_SIGN_IN)[2]
            return await self._pages.answer(page, query.decode("latin-1"), headers, form)
        (issuer, scopes), (group, is_known) = self._authorization_server(), self._address(path)
        if not (issuer and path.startswith(METADATA) and (is_known or path == METADATA)):
            return Page(404, {})
        document = {
            "resource": self._resource(group),
            "authorization_servers": [issuer],
            "bearer_methods_supported": ["header"],
        }
        body = json.dumps(document | {"scopes_supported": [*scopes]} if scopes else document)
        return Page(200, {}, body.encode(), b"application/json")
