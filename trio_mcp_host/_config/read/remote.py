"""This module reads the fields of a remote server's entry: its URL, headers and OAuth settings."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import attrs

from ..servers import OAuthConfig, ServerConfig
from .fields import BadEntry, Fields
from .files import URL_KEYS

_HTTP = ("http", "https")
_WS = ("ws", "wss")
_HEADER_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]*")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_OAUTH_TEXTS = (
    "authServerMetadataUrl",
    "clientId",
    "clientMetadataUrl",
    "clientSecret",
    "grantType",
    "issuer",
    "redirectUri",
    "resource",
)
_OAUTH_SWITCHES = {"enabled": True, "assumePkceSupport": False, "sendResource": True}
_OAUTH_KEYS = (*_OAUTH_TEXTS, *_OAUTH_SWITCHES, "scopes", "callbackPort", "authorizationParams")
# `authorizationParams` may not set these. The flow's security depends on them, or they have a key
# of their own.
_RESERVED_PARAMS = frozenset(
    "client_id code_challenge code_challenge_method redirect_uri resource response_type scope "
    "state".split()
)


def read_remote(
    server: ServerConfig, entry: Mapping[str, Any], fields: Fields, *, typed: bool
) -> ServerConfig:
    """Return `server` with its remote fields. `typed` says that the entry names its `type`."""
    urls = {
        key: fields.text(key, entry[key], sent=True).strip() for key in URL_KEYS if key in entry
    }
    if not urls:
        raise BadEntry(f"a server of type {server.type!r} needs a url.")
    if len(set(urls.values())) > 1:
        raise BadEntry(f"{' and '.join(urls)} differ. Keep one.")
    field, url = urls.popitem()
    if typed:
        _check_url(field, url, _WS if server.type == "ws" else _HTTP)
    elif _check_url(field, url, _HTTP + _WS) in _WS:
        server = attrs.evolve(server, type="ws")

    auth = entry.get("auth") if fields.from_code else None
    if auth is not None:
        import httpx2  # Imported late: httpx2 is slow to load.

        if not isinstance(auth, httpx2.Auth):
            raise BadEntry("auth must be an httpx2.Auth. A fixed token goes in headers.")
    # The helper is a shell command. If we expanded variables in it, their values would run as code.
    helper = fields.literal("headersHelper", entry.get("headersHelper", ""))
    if helper and fields.from_code:
        # A service may accept entries from its users after checking that they have no `command`. A
        # helper would let those users run a program all the same.
        fields.warn("headersHelper is run only from a file, and is ignored. In code, pass auth.")
        helper = ""
    return attrs.evolve(
        server,
        url=url,
        headers=read_headers(entry.get("headers"), fields),
        headers_helper=helper or None,
        auth=auth,
        oauth=_oauth(entry.get("oauth"), fields),
        sse_fallback=not typed and server.type == "http",
    )


def _check_url(field: str, url: str, schemes: tuple[str, ...]) -> str:
    """Return the URL's scheme. Raises `BadEntry` if it is malformed or not in `schemes`."""
    if " " in url or not url.isprintable():
        raise BadEntry(f"{field} has a space or a control character in it. Write a space as %20.")
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        raise BadEntry(f"{field} has a host or port that is not valid.") from None
    if parts.scheme not in schemes:
        raise BadEntry(f"{field} must start with {' or '.join(s + '://' for s in schemes)}.")
    if not has_address:
        raise BadEntry(f"{field} has a host or port that is not valid.")
    return parts.scheme


def read_headers(value: object, fields: Fields) -> dict[str, str]:
    """Check and expand an object of HTTP headers."""
    headers = {}
    seen = set()
    for name, item in fields.table("headers", value).items():
        # Show only the legal part: the rest may be a whole "Name: token" line.
        legal = _HEADER_NAME.findall(name)[0]
        if not name or legal != name:
            raise BadEntry(
                f"headers has a name that is not valid, starting {legal!r}. "
                "A name has no space, colon or line break."
            )
        field = f"headers[{name!r}]"
        if name.lower() in seen:
            raise BadEntry(f"headers has {name!r} twice, in different case. Keep one.")
        seen.add(name.lower())
        text = fields.text(field, item, sent=True)
        if "\n" in text or "\r" in text:
            raise BadEntry(f"{field} has a line break in its value. Remove it.")
        if not re.fullmatch(r"[\t -~]*", text):
            raise BadEntry(f"{field} has a character that is not printable ASCII in its value.")
        headers[name] = text.strip()
    return headers


def _oauth(value: object, fields: Fields) -> OAuthConfig:
    """Check and expand an entry's `oauth` object."""
    table = fields.table("oauth", value)
    fields.check_keys(table, _OAUTH_KEYS, "oauth.")

    def text(key: str, item: object) -> str:
        return fields.text(f"oauth.{key}", item, sent=True)

    texts = {key: text(key, table.get(key, "")) or None for key in _OAUTH_TEXTS}
    switches = {
        key: fields.switch(f"oauth.{key}", table.get(key, default))
        for key, default in _OAUTH_SWITCHES.items()
    }
    if url := texts["issuer"]:
        _check_url("oauth.issuer", url, _HTTP)
    if url := texts["clientMetadataUrl"]:
        _check_url("oauth.clientMetadataUrl", url, ("https",))
    if url := texts["authServerMetadataUrl"]:
        scheme = _check_url("oauth.authServerMetadataUrl", url, _HTTP)
        if scheme == "http" and urlsplit(url).hostname not in _LOOPBACK:
            raise BadEntry("oauth.authServerMetadataUrl must start with https://.")
    if texts["resource"] and not switches["sendResource"]:
        raise BadEntry("oauth.resource is given, but oauth.sendResource is false. Keep one.")
    if texts["grantType"] not in (None, "authorization_code", "client_credentials"):
        raise BadEntry('oauth.grantType must be "client_credentials" or "authorization_code".')
    client_credentials = texts["grantType"] == "client_credentials"
    missing = [key for key in ("clientId", "clientSecret", "issuer") if not texts[key]]
    if client_credentials and missing:
        raise BadEntry(f'oauth.grantType "client_credentials" also needs {" and ".join(missing)}.')
    if texts["clientSecret"] and not texts["clientId"]:
        raise BadEntry("oauth.clientSecret needs the clientId that it belongs to.")

    scopes = None
    if (written := table.get("scopes")) is not None:
        items = [written] if isinstance(written, str) else fields.items("oauth.scopes", written)
        scopes = tuple(scope for item in items for scope in text("scopes", item).split())
    params = {
        name: text(f"authorizationParams[{name!r}]", item)
        for name, item in fields.table(
            "oauth.authorizationParams", table.get("authorizationParams")
        ).items()
    }
    if reserved := _RESERVED_PARAMS.intersection(params):
        raise BadEntry(f"oauth.authorizationParams cannot set {min(reserved)}. Remove it.")
    port = text("callbackPort", table["callbackPort"]) if "callbackPort" in table else None
    return OAuthConfig(
        enabled=switches["enabled"],
        client_id=texts["clientId"],
        client_secret=texts["clientSecret"],
        client_metadata_url=texts["clientMetadataUrl"],
        issuer=texts["issuer"],
        scopes=scopes,
        redirect_uri=_redirect_uri(texts["redirectUri"], port),
        client_credentials=client_credentials,
        auth_server_metadata_url=texts["authServerMetadataUrl"],
        assume_pkce_support=switches["assumePkceSupport"],
        resource=texts["resource"],
        send_resource=switches["sendResource"],
        authorization_params=params,
    )


def _redirect_uri(uri: str | None, port: str | None) -> str | None:
    """The redirect URI that `redirectUri` and `callbackPort` give, or None for the default."""
    if port is not None and not (re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 65536):
        raise BadEntry("oauth.callbackPort must be a port number, from 1 to 65535.")
    if uri is None:
        return port and f"http://localhost:{int(port)}/callback"
    scheme, parts = _check_url("oauth.redirectUri", uri, _HTTP), urlsplit(uri)
    if scheme != "http" or parts.hostname not in _LOOPBACK or not parts.port:
        raise BadEntry(
            "oauth.redirectUri must lead to a port on this machine, where the login listens. "
            "Write it like http://127.0.0.1:8765/callback."
        )
    if port is not None and int(port) != parts.port:
        raise BadEntry("oauth.redirectUri and oauth.callbackPort name different ports. Keep one.")
    return uri
