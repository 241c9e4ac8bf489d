"""The client for Anthropic's Messages API."""

import os
from collections.abc import Mapping
from typing import Any

from .._errors import ConfigError
from ._anthropic_request import messages_request
from ._client import DEFAULT_RETRIES, Client, Dialect, check_count
from ._endpoint import Endpoint, read_key, read_url
from ._json import Json
from ._protocol import ModelRequest

DEFAULT_MODEL = "claude-sonnet-5-6"
_HOST = "api.anthropic.com"


class AnthropicModel(Client):
    """A model behind the Messages API. In `async with`, it keeps its connections between replies.

    `name`, `api_key` and `base_url` default to `ANTHROPIC_MODEL`, `ANTHROPIC_API_KEY` (or
    `ANTHROPIC_AUTH_TOKEN`) and `ANTHROPIC_BASE_URL` in `env`. `extra_body` is added to every
    request. `native_tool_search` is on by default only for Anthropic's own URL, since other
    servers may not know `defer_loading` and cache breakpoints.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        max_tokens: int = 32_000,
        max_retries: int = DEFAULT_RETRIES,
        extra_body: Mapping[str, Any] | None = None,
        native_tool_search: bool | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        env = os.environ if env is None else env  # As a default, `help()` would print it.
        base = read_url(
            base_url or env.get("ANTHROPIC_BASE_URL") or f"https://{_HOST}",
            "base_url" if base_url else "ANTHROPIC_BASE_URL",
        )
        headers = {"anthropic-version": "2023-06-01"}
        if key := read_key(api_key, "api_key"):
            headers["x-api-key"] = key
        elif key := read_key(env.get("ANTHROPIC_AUTH_TOKEN"), "ANTHROPIC_AUTH_TOKEN"):
            # A token is set for a gateway, which has no business seeing a key that is also set.
            headers["authorization"] = f"Bearer {key}"
        elif key := read_key(env.get("ANTHROPIC_API_KEY"), "ANTHROPIC_API_KEY"):
            headers["x-api-key"] = key
        else:
            raise ConfigError(
                "no key for the model: set ANTHROPIC_API_KEY or ANTHROPIC_AUTH_TOKEN, "
                "or choose a Chat Completions model with the name 'openai:NAME'"
            )
        check_count("max_tokens", max_tokens)
        name = name or env.get("ANTHROPIC_MODEL") or DEFAULT_MODEL
        endpoint = Endpoint.at(base, "/v1/messages", headers, key)
        super().__init__(name, endpoint, max_retries, extra_body, env)
        self._max_tokens = max_tokens
        self._native = base.host == _HOST if native_tool_search is None else native_tool_search
        self._cache = self._native or base.host == _HOST

    def _body(self, request: ModelRequest) -> Json:
        return {
            "model": self.name,
            "max_tokens": self._max_tokens,
            "stream": True,
            **messages_request(request, native=self._native, cache=self._cache),
        }

    def _dialect(self) -> Dialect:
        return _Unchanged()


class _Unchanged:
    def translate(self, data: Json) -> list[Json]:
        return [data]

    def finish(self, *, announced: bool) -> list[Json]:
        return []
