"""Where a model API is, and the credentials that go there and nowhere else."""

import base64
import re
from collections.abc import Mapping

import attrs
import httpx2

from .._errors import ConfigError

# Local servers take any key, and masking a stand-in such as "x" would garble their messages.
_SHORTEST_SECRET = 8


def read_key(value: str | None, source: str) -> str | None:
    """A key as a header can carry it. A pasted one often ends in a line break."""
    key = (value or "").strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise ConfigError(
            f"{source} holds a space, a line break or a character outside ASCII, "
            "so it is no API key; copy the key again"
        )
    return key or None


def read_url(value: str, source: str) -> httpx2.URL:
    try:
        url = httpx2.URL(value.strip())
        if url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 65536:
            return url
    except (httpx2.InvalidURL, ValueError):
        pass
    # The value is left out: it may hold a password, or be a key in the wrong variable.
    raise ConfigError(f"{source} must be an http:// or https:// URL with a host name")


@attrs.frozen(repr=False)
class Endpoint:
    url: httpx2.URL
    headers: httpx2.Headers
    secrets: tuple[str, ...]

    @classmethod
    def at(
        cls, base: httpx2.URL, path: str, headers: Mapping[str, str], key: str | None
    ) -> "Endpoint":
        """`path` under `base`, which people also give with all of `path`, or with its "/v1"."""
        prefix = base.raw_path.decode().partition("?")[0].rstrip("/").removesuffix(path)
        if path.startswith("/v1/"):
            prefix = prefix.removesuffix("/v1")
        sent = httpx2.Headers(
            {
                "accept": "text/event-stream",
                "accept-encoding": "identity",  # So that the cap on bytes read is one on memory.
                "content-type": "application/json",
                "user-agent": "trio-mcp-host",
                **headers,
            }
        )
        secrets = [key or "", base.password, *base.params.values()]
        if base.userinfo:
            secrets.append(base64.b64encode(f"{base.username}:{base.password}".encode()).decode())
            sent["authorization"] = f"Basic {secrets[-1]}"
        url = base.copy_with(path=prefix + path, userinfo=b"", fragment=None)
        return cls(url, sent, tuple(s for s in secrets if len(s) >= _SHORTEST_SECRET))

    def __str__(self) -> str:
        return str(self.url.copy_with(query=None))

    def mask(self, text: str) -> str:
        """Gateways quote the key that they refuse."""
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return text
