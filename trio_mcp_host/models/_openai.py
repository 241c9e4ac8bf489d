"""The client for Chat Completions: OpenAI's API, and the many servers that copy it."""

import os
from collections.abc import Mapping
from typing import Any

from .._errors import ConfigError
from ._client import DEFAULT_RETRIES, Client, Dialect, check_count, logger
from ._endpoint import Endpoint, read_key, read_url
from ._json import Json
from ._openai_request import chat_messages, chat_tool, most_needed_tools
from ._openai_stream import ChatStream
from ._protocol import ModelRequest

_HOST = "api.openai.com"


class OpenAIModel(Client):
    """A model behind Chat Completions. In `async with`, it keeps its connections between replies.

    `api_key` and `base_url` default to `OPENAI_API_KEY` and `OPENAI_BASE_URL` in `env`; only
    OpenAI's own URL needs a key. `extra_body` is added to every request. `max_tools` is how many
    tools the server takes in one request.
    """

    def __init__(
        self,
        name: str,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        max_tokens: int | None = None,
        max_tools: int = 128,
        max_retries: int = DEFAULT_RETRIES,
        extra_body: Mapping[str, Any] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        env = os.environ if env is None else env  # As a default, `help()` would print it.
        base = read_url(
            base_url or env.get("OPENAI_BASE_URL") or f"https://{_HOST}/v1",
            "base_url" if base_url else "OPENAI_BASE_URL",
        )
        key = read_key(api_key, "api_key") or read_key(env.get("OPENAI_API_KEY"), "OPENAI_API_KEY")
        if key is None and base.host == _HOST:
            raise ConfigError(
                "no key for the model: set OPENAI_API_KEY, "
                "or OPENAI_BASE_URL for a server that needs none"
            )
        if max_tokens is not None:
            check_count("max_tokens", max_tokens)
        check_count("max_tools", max_tools)
        headers = {"authorization": f"Bearer {key}"} if key else {}
        endpoint = Endpoint.at(base, "/chat/completions", headers, key)
        super().__init__(name, endpoint, max_retries, extra_body, env)
        # OpenAI's reasoning models refuse the old name, and some other servers know no other.
        self._limit = {"max_completion_tokens" if base.host == _HOST else "max_tokens": max_tokens}
        self._max_tools = max_tools
        self._warned = False

    def _body(self, request: ModelRequest) -> Json:
        tools = request.tools
        if len(tools) > self._max_tools:
            tools = most_needed_tools(request, self._max_tools)
            if not self._warned:
                self._warned = True
                logger.warning(
                    "%s is shown only %d of %d tools; turn tool search on, or raise "
                    "OpenAIModel's max_tools if the server takes more",
                    self.name,
                    len(tools),
                    len(request.tools),
                )
        return {
            "model": self.name,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self._limit,
            "tools": [chat_tool(tool) for tool in tools] or None,
            "messages": chat_messages(request),
        }

    def _dialect(self) -> Dialect:
        return ChatStream()
