"""This module serves the web pages at which a user signs in to a server.

The browser opens the link, proves who its user is, visits the server's authorization server, and
comes back here with a code.

A link may be forwarded. If the recipient could complete it, their account at the server would be
connected to the sender. So the browser must first prove that it belongs to the link's user: with
that user's token, at the identity provider, or to the application's function. Each later step is
accepted only from the browser that took the step before, which a cookie identifies.
"""

import contextlib
import hmac
import html
import logging
import re
import secrets
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, urlsplit

import trio

from ..._errors import HostError
from ..._facade.host import Host
from ..._facade.login import begin_web_login
from ..links import SignInLink, SignInLinks
from ..user import Identity
from ..users.directory import Directory

logger = logging.getLogger("trio_mcp_host")

STEP_TIMEOUT = 90.0

_FROM_PROVIDER = "provider"
_HEADERS = {
    "cache-control": "no-store",
    "content-security-policy": "default-src 'none'; frame-ancestors 'none'",
    # Under "no-referrer", a browser would send the form with a null `Origin`.
    "referrer-policy": "same-origin",
}
_START_AGAIN = "Ask your MCP client for a link of your own, with the tool sign_in."


class Page(NamedTuple):
    """An HTTP response. `kind` is its content type."""

    status: int
    headers: Mapping[str, str]
    body: bytes = b""
    kind: bytes = b"text/html; charset=utf-8"


class _BrowserReturn(NamedTuple):
    """What to do when a browser returns from another site, with this OAuth `state`, to `page`."""

    state: str
    browser: str
    page: str
    take: Callable[[str], Awaitable[Page]]  # It gets the query string.


class SignInPages:
    """The pages below `/mcp/sign-in/`. They need no bearer token."""

    def __init__(self, links: SignInLinks, directory: Directory) -> None:
        self._links = links
        self._directory = directory
        self._steps: dict[SignInLink, _BrowserReturn] = {}

    @property
    def _cookie(self) -> tuple[str, str]:
        """The cookie's name and attributes. `__Host-` keeps a sibling domain from setting it."""
        attributes = "Path=/; HttpOnly; SameSite=Lax"
        if self._links.url("").startswith("https:"):
            return "__Host-tmh-browser", f"{attributes}; Secure"
        return "tmh-browser", attributes

    async def answer(
        self, page: str, query: str, headers: Mapping[str, str], form: bytes | None
    ) -> Page:
        """Answer a request for `page`: a link's id or a redirect URI. A POST has `form`."""
        cookie = rf"(?:^|[;,]) *{self._cookie[0]}=([\w-]{{43}})(?![^;,])"
        found = re.search(cookie, headers.get("cookie", ""), re.ASCII)
        browser = found[1] if found else ""
        try:
            with trio.fail_after(STEP_TIMEOUT):
                if not (link := self._links.find(page)):
                    return await self._come_back(page, query, browser)
                if form is None:
                    return self._ask_who(link, browser or secrets.token_urlsafe(32))
                return await self._prove(link, browser, headers, _fields(form.decode("latin-1")))
        except HostError as error:
            return _page(502, "The sign-in failed", html.escape(str(error)))
        except trio.TooSlowError:
            return _page(504, "The sign-in timed out", "Open the link again.")

    def _ask_who(self, link: SignInLink, browser: str) -> Page:
        """Show the form with which the browser proves its user, and set the browser's cookie."""
        text = f"This lets the gateway use {html.escape(link.server)} in your name."
        form = f'<form method="post"><input type="hidden" name="browser" value="{browser}">'
        if self._uses_provider(link):
            text += " First, your identity provider will confirm who you are."
        elif link.identity.user.name in self._directory.listed.by_hash.values() or (
            self._directory.callback
        ):
            text += " Use only your own token, and never one that somebody has sent you."
            form += (
                '<label>Your token for this gateway <input type="password" name="token"></label>'
            )
        else:
            problem = "The gateway's operator has to set identityProvider.clientId first."
            return _page(501, "The gateway cannot confirm who you are", problem)
        page = _page(
            200, f"Sign in to {link.server}", text, f"{form} <button>Go on</button></form>"
        )
        name, attributes = self._cookie
        cookie = {"set-cookie": f"{name}={browser}; {attributes}"}
        return page._replace(headers={**page.headers, **cookie})

    def _uses_provider(self, link: SignInLink) -> bool:
        provider = self._directory.provider
        return bool(link.identity.subject and provider and provider.settings.client_id)

    async def _prove(
        self, link: SignInLink, browser: str, headers: Mapping[str, str], form: Mapping[str, str]
    ) -> Page:
        """Take the submitted form, and find out who is at the browser."""
        # Without this check, an attacker's site could make a victim's browser submit the form with
        # the attacker's token.
        ours = urlsplit(self._links.url(""))
        is_our_form = headers.get("origin") in (None, f"{ours.scheme}://{ours.netloc}")
        if not (is_our_form and _is_equal(browser, form.get("browser", ""))):
            return _page(403, "This form was not sent from here", "Allow cookies, and try again.")
        if self._uses_provider(link):
            return await self._to_provider(link, browser)
        if token := form.get("token", "").strip():
            headers = {**headers, "authorization": f"Bearer {token}"}
        identity = None
        try:
            identity = await self._directory.identify(headers, [self._links.public_url or ""])
        except HostError as error:
            logger.info("a browser was not identified: %s", error)
        return await self._to_server(link, browser, identity)

    async def _to_provider(self, link: SignInLink, browser: str) -> Page:
        """Send the browser to the identity provider, and on its return to the server."""
        provider, back = self._directory.provider, self._links.url(_FROM_PROVIDER)
        assert provider
        verifier = secrets.token_urlsafe(32)

        async def take(query: str) -> Page:
            if not (code := _fields(query).get("code")):
                return _page(403, "Your identity provider did not confirm who you are", "")
            claims = await provider.who_logged_in(back, code, verifier)
            identity = self._directory.listed.with_subject(claims.subject)
            return await self._to_server(link, browser, identity)

        url = await provider.login_url(back, secrets.token_urlsafe(24), verifier)
        return self._send_away(link, browser, url, _FROM_PROVIDER, take)

    async def _to_server(self, link: SignInLink, browser: str, identity: Identity | None) -> Page:
        """If `identity` is the link's user, send the browser to the server's authorization page."""
        if not (identity and identity.key == link.identity.key):
            text = f"It is another user's, or that was not your token. {_START_AGAIN}"
            return _page(403, "This link is not yours", text)
        back = self._links.url(f"from/{quote(link.server, safe='')}")
        url, finish = await begin_web_login(Host(link.fleet), link.server, back, browser)

        async def take(query: str) -> Page:
            if not await self._directory.still_has(identity):
                return _page(403, "You are no longer a user of this gateway", "")
            await self._directory.record_owner(identity)
            status = await finish(f"{back}?{query}")
            if status.status != "connected":
                return _page(502, f"{link.server} does not answer", html.escape(status.error or ""))
            link.done.set()
            text = f"The gateway's user {html.escape(identity.user.name)} can use it now."
            return _page(200, f"Signed in to {link.server}", f"{text} You can close this page.")

        return self._send_away(link, browser, url, f"from/{link.server}", take)

    def _send_away(
        self,
        link: SignInLink,
        browser: str,
        url: str,
        page: str,
        take: Callable[[str], Awaitable[Page]],
    ) -> Page:
        """Redirect the browser to `url`. `take` runs when the browser returns to `page`."""
        self._steps = {other: step for other, step in self._steps.items() if other.is_open}
        self._steps[link] = _BrowserReturn(
            _fields(urlsplit(url).query)["state"], browser, page, take
        )
        return Page(303, {**_HEADERS, "location": url})

    async def _come_back(self, page: str, query: str, browser: str) -> Page:
        """Run the step that the query's `state` names, if this browser began it."""
        state = _fields(query).get("state", "")
        for link, step in self._steps.items():
            if _is_equal(step.state, state) and link.is_open:
                # The step is used up even by the wrong browser. Otherwise the link's user could
                # finish it with the code that a victim obtained.
                del self._steps[link]
                if step.page == page and _is_equal(step.browser, browser):
                    return await step.take(query)
                return _page(403, "This sign-in began in another browser", _START_AGAIN)
        return _page(404, "This link has expired or has been used", _START_AGAIN)


def _is_equal(secret: str, given: str) -> bool:
    """Compare in constant time. An empty secret matches nothing."""
    return bool(secret) and hmac.compare_digest(secret.encode(), given.encode())


def _fields(text: str) -> dict[str, str]:
    with contextlib.suppress(ValueError):
        return dict(parse_qsl(text, max_num_fields=32))
    return {}


def _page(status: int, title: str, text: str, form: str = "") -> Page:
    """Build an HTML page. `text` and `form` must already be escaped."""
    title = html.escape(title)
    body = (
        '<!doctype html><html lang="en"><meta name="viewport" content="width=device-width">'
        f'<meta name="color-scheme" content="light dark"><title>{title}</title>'
        f"<h1>{title}</h1><p>{text}</p>{form}</html>"
    )
    return Page(status, _HEADERS, body.encode(errors="replace"))
