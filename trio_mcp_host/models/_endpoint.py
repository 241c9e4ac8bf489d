"""Where a model API is, and the credentials that go there and nowhere else."""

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

# Local servers take any key, and masking a stand-in such as "x" would garble their messages.
_SHORTEST_SECRET = 8
_CREDENTIAL_HEADERS = {"authorization", "x-api-key", "api-key"}
_PUBLIC_HEADERS = {"anthropic-beta", "anthropic-version", "content-type", "user-agent"}
_FRAMING_HEADERS = {"content-length", "transfer-encoding"}

Post: TypeAlias = Callable[[bytes, Mapping[str, str]], Awaitable["httpx2.Response"]]


def read_key(value: str | None, source: str) -> str | None:
    """A key as a header can carry it. A pasted one often ends in a line break."""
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
    """The `Name: value` lines of a variable, and `given` over them. Names are in lower case."""
    if not isinstance(given, Mapping | None):
        raise ConfigError(f"headers must map names to values, and not be a {type(given).__name__}")
    lines = [
        line.partition(":") for line in (env or {}).get(variable, "").splitlines() if line.strip()
    ]
    found = [(variable, name, value if colon else None) for name, colon, value in lines]
    headers = {}
    for source, name, value in found + [("headers", *pair) for pair in (given or {}).items()]:
        # Nothing is quoted until it is known to be a name: it may be a key in the wrong place.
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
    """`post` is set if an official client does the sending."""

    url: SplitResult
    headers: Mapping[str, str]  # Names are in lower case.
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
        """`path` under `base`, which people also give with all of `path`, or with its "/v1"."""
        prefix = base.path.rstrip("/").removesuffix(path)
        if path.startswith("/v1/"):
            prefix = prefix.removesuffix("/v1")
        sent = {
            "accept": "text/event-stream",
            "accept-encoding": "identity",  # So that the cap on bytes read is one on memory.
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
        """Gateways quote the key that they refuse."""
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return text
