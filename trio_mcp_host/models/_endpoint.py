"""This module reads a model API's URL, key and headers, and hides the secrets among them.

An error here names the setting that is wrong, but never quotes its value, which may be a key.
"""

import base64
import contextlib
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, TypeAlias
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

import attrs

from .._errors import ConfigError

if TYPE_CHECKING:
    import httpx2

# Shorter values are not masked. Local servers accept any key, and masking a dummy key such as "x"
# would garble their messages.
_SHORTEST_SECRET = 8
_CREDENTIAL_HEADERS = {"authorization", "x-api-key", "api-key"}
_PUBLIC_HEADERS = {"anthropic-beta", "anthropic-version", "content-type", "user-agent"}
_FRAMING_HEADERS = {"content-length", "transfer-encoding"}

Post: TypeAlias = Callable[[bytes, Mapping[str, str]], Awaitable["httpx2.Response"]]


def read_key(value: str | None, source: str) -> str | None:
    """Return the key without the white space that pasting adds, or `None` if it is empty."""
    key = (value or "").strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise ConfigError(
            f"{source} holds a space, a line break or a character outside ASCII, "
            "so it is no API key; copy the key again"
        )
    return key or None


def read_url(value: str, source: str) -> SplitResult:
    with contextlib.suppress(ValueError):
        url = urlsplit(value := value.strip())
        if url.scheme in ("http", "https") and url.hostname and value.isprintable():
            _ = url.port  # Raises if it is no port number.
            return url
    # The value is left out: it may hold a password, or be a key in the wrong variable.
    raise ConfigError(f"{source} must be an http:// or https:// URL with a host name")


def read_headers(
    given: Mapping[str, str] | None, env: Mapping[str, str] | None = None, variable: str = ""
) -> dict[str, str]:
    """Merge a variable's `Name: value` lines and `given`, which wins, under lower-case names."""
    if not isinstance(given, Mapping | None):
        raise ConfigError(f"headers must map names to values, and not be a {type(given).__name__}")
    lines = [
        line.partition(":") for line in (env or {}).get(variable, "").splitlines() if line.strip()
    ]
    found = [(variable, name, value if colon else None) for name, colon, value in lines]
    headers = {}
    for source, name, value in found + [("headers", *pair) for pair in (given or {}).items()]:
        # Quote nothing until it is known to be a header's name: it may be a misplaced key.
        name = name.strip().lower() if isinstance(name, str) else ""
        if not isinstance(value, str) or not re.fullmatch(r"[a-z0-9!#$%&'*+.^_`|~-]+", name):
            raise ConfigError(
                f"{source} must give each header a name and a value, as 'Name: value'"
            )
        if not re.fullmatch(r"[ -~\t]*", value := value.strip()):
            raise ConfigError(f"{name} in {source} holds a line break or a character outside ASCII")
        if name in _FRAMING_HEADERS:
            raise ConfigError(f"{source} cannot set {name}")
        headers[name] = value
    return headers


def has_credentials(headers: Mapping[str, str]) -> bool:
    return not _CREDENTIAL_HEADERS.isdisjoint(headers)


@attrs.frozen(repr=False)
class ApiEndpoint:
    """Where a client sends its requests.

    Attributes:
        url: The full URL, without any user name and password.
        headers: The headers of every request, with names in lower case.
        secrets: The strings that `mask` hides.
        post: The function that sends a request, if an official client does the sending.
    """

    url: SplitResult
    headers: Mapping[str, str]
    secrets: tuple[str, ...]
    post: Post | None = None

    @classmethod
    def at(
        cls,
        base: SplitResult,
        path: str,
        headers: Mapping[str, str],
        custom: Mapping[str, str],
        *keys: str | None,
    ) -> "ApiEndpoint":
        """Make the endpoint for `path` under the URL `base`.

        `base` may already end in `path` or in its "/v1", since people often give it so. `custom`
        are the user's headers, which override `headers`. Their values count as secrets, as do
        `keys` and the URL's password and query values.
        """
        prefix = base.path.rstrip("/").removesuffix(path)
        if path.startswith("/v1/"):
            prefix = prefix.removesuffix("/v1")
        sent = {
            "accept": "text/event-stream",
            # Without compression, the cap on bytes read is also a cap on memory.
            "accept-encoding": "identity",
            "content-type": "application/json",
            "user-agent": "trio-mcp-host",
            **{name.lower(): value for name, value in headers.items()},
            **custom,
        }
        user, password = unquote(base.username or ""), unquote(base.password or "")
        secrets = [*filter(None, keys), password or user]
        secrets += [value for _, value in parse_qsl(base.query)]
        # The last word, since a scheme such as "Bearer" may come first.
        secrets += [
            v.rpartition(" ")[2] for name, v in custom.items() if name not in _PUBLIC_HEADERS
        ]
        userinfo, _, address = base.netloc.rpartition("@")
        if userinfo:
            secrets.append(base64.b64encode(f"{user}:{password}".encode()).decode())
            sent["authorization"] = f"Basic {secrets[-1]}"
        url = base._replace(netloc=address.lower(), path=prefix + path, fragment="")
        return cls(url, sent, tuple(s for s in secrets if len(s) >= _SHORTEST_SECRET))

    def __str__(self) -> str:
        return self.url._replace(query="").geturl()

    @property
    def host(self) -> str:
        return self.url.hostname or ""

    def mask(self, text: str) -> str:
        """Hide the secrets in a server's message. Some gateways quote the key that they refuse."""
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return text
