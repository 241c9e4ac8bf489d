"""The clients for OpenAI's two APIs, and for the many servers that copy them."""

import re
from collections.abc import Mapping
from typing import ClassVar, Unpack

from .._errors import ConfigError
from .._marks import runs_on_trio
from ._attachments import ATTACHMENT_REFUSALS
from ._chat_request import (
    UNSIGNED_CALL,
    USER_AFTER_TOOL,
    chat_messages,
    chat_tool,
    most_needed_tools,
)
from ._chat_stream import ChatStream
from ._client import ClientOptions, ModelClient, check_count, logger
from ._endpoint import ApiEndpoint, has_credentials, read_headers, read_key, read_url
from ._failures import FailedAttempt
from ._features import Features
from ._json import Json
from ._protocol import ModelRequest
from ._responses_request import responses_request
from ._responses_search import SOURCES, search_fields
from ._responses_stream import ResponsesStream
from ._settings import EFFORT_REFUSAL, fit_to_window, openai_effort

_HOST = "api.openai.com"
# A gateway puts the maker before the name. The open-weight models are served by others.
_OPENAI_NAME = re.compile(r"(^|[/.:])(gpt-\d|o\d)")


def is_openai(env: Mapping[str, str]) -> bool:
    """Whether `env` leads to OpenAI's own service, or to one of its regions."""
    url = env.get("OPENAI_BASE_URL")
    return not url or _is_openai_host(read_url(url, "OPENAI_BASE_URL").hostname or "")


def _is_openai_host(host: str) -> bool:
    return f".{host}".endswith(f".{_HOST}")


def _field_patterns(*fields: str) -> dict[str, str]:
    """How servers refuse a field that they do not know."""
    return {name: rf"""["'`]{name}\b|\b{name}:|argument supplied: {name}""" for name in fields}


class _OpenAIClient(ModelClient):
    _PACKAGE = "openai"

    def _output_limit(self, request: ModelRequest) -> int | None:
        return self._max_tokens and fit_to_window(self._max_tokens, request, self.context_window)

    def _read_endpoint(
        self,
        api_key: str | None,
        base_url: str | None,
        headers: Mapping[str, str] | None,
        env: Mapping[str, str],
    ) -> ApiEndpoint:
        base = read_url(
            base_url or env.get("OPENAI_BASE_URL") or f"https://{_HOST}/v1",
            "base_url" if base_url else "OPENAI_BASE_URL",
        )
        custom = read_headers(headers, env, "OPENAI_CUSTOM_HEADERS")
        key = read_key(api_key, "api_key") or read_key(env.get("OPENAI_API_KEY"), "OPENAI_API_KEY")
        if key is None and _is_openai_host(base.hostname or "") and not has_credentials(custom):
            raise ConfigError(
                "no key for the model: set OPENAI_API_KEY, "
                "or OPENAI_BASE_URL for a server that needs none"
            )
        ours = {"authorization": f"Bearer {key}"} if key else {}
        return ApiEndpoint.at(base, self._PATH, ours, custom, key)


@runs_on_trio
class OpenAIModel(_OpenAIClient):
    """A model behind Chat Completions. In `async with`, it keeps its connections between replies.

    `api_key` and `base_url` default to `OPENAI_API_KEY` and `OPENAI_BASE_URL` in `env`; only
    OpenAI's own URL needs a key. `client`, an async client of the `openai` package, takes their
    place. `headers` and `extra_body` are added to every request. `max_tools` is how many tools the
    server takes in one request.
    """

    _PATH = "/chat/completions"
    _TRANSLATOR = ChatStream
    _REFUSAL_PATTERNS: ClassVar = {
        **_field_patterns("stream_options"),
        **ATTACHMENT_REFUSALS,
        # A limit that is merely too high draws both names as well.
        "max_tokens": r"(?s)^(?=.*max_tokens)(?=.*max_completion_tokens).*(un|not )supported",
        USER_AFTER_TOOL: USER_AFTER_TOOL,
        UNSIGNED_CALL: f"missing a `?{UNSIGNED_CALL}",
        # A model that takes an effort only on the other API gets advice, and not a lower effort.
        "effort": rf"{EFFORT_REFUSAL}(?!.*/v1/responses)",
    }

    def __init__(
        self,
        name: str,
        *,
        max_tokens: int | None = None,
        max_tools: int = 128,
        **options: Unpack[ClientOptions],
    ) -> None:
        super().__init__(name, max_tokens=max_tokens, **options)
        check_count("max_tools", max_tools)
        # Claude's thinking is bound to the list of tools, and this API has no form for later ones.
        self.fixed_tools = "claude" in name.lower()
        self._max_tools = max_tools
        self._warned = False

    def _body(self, request: ModelRequest, features: Features) -> Json:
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
        # OpenAI's reasoning models refuse the old name, and some other servers know no other.
        may_be_old = self._max_tokens and not _is_openai_host(self._endpoint.host)
        old_name = may_be_old and features.use("max_tokens")
        return {
            "model": self.name,
            "stream": True,
            "stream_options": {"include_usage": True} if features.use("stream_options") else None,
            "max_tokens" if old_name else "max_completion_tokens": self._output_limit(request),
            "reasoning_effort": openai_effort(request, self._abilities, features),
            "tools": [chat_tool(tool) for tool in tools] or None,
            "messages": chat_messages(request, self._abilities, features),
        }

    def _explain(self, failure: FailedAttempt, request: ModelRequest) -> None:
        if failure.mentions("/v1/responses"):
            failure.advice = f"name the model 'openai-responses:{self.name}' to use that API"


@runs_on_trio
class OpenAIResponsesModel(_OpenAIClient):
    """A model behind the Responses API, which is asked to store nothing.

    The keywords are those of `OpenAIModel`. `native_tool_search` sends tools that come later as
    `additional_tools` items. It is on by default for OpenAI's own URL and for its models' names.
    """

    _PATH = "/responses"
    _TRANSLATOR = ResponsesStream
    _REFUSAL_PATTERNS: ClassVar = {
        **_field_patterns("include", "prompt_cache_key"),
        **ATTACHMENT_REFUSALS,
        "effort": EFFORT_REFUSAL,
    }

    def __init__(
        self,
        name: str,
        *,
        max_tokens: int | None = None,
        native_tool_search: bool | None = None,
        **options: Unpack[ClientOptions],
    ) -> None:
        super().__init__(name, max_tokens=max_tokens, **options)
        is_openai_model = _is_openai_host(self._endpoint.host) or bool(_OPENAI_NAME.search(name))
        if native_tool_search is None:
            native_tool_search = is_openai_model
        self.fixed_tools = not native_tool_search
        self.server_tools = ("web_search",) if is_openai_model else ()

    def _body(self, request: ModelRequest, features: Features) -> Json:
        summarized = (request.thinking or {}).get("display") == "summarized"
        summarized = summarized and self._abilities.efforts != ()
        effort = openai_effort(request, self._abilities, features)
        reasoning = {"effort": effort, "summary": "auto" if summarized else None}
        has_cache_key = request.prefix_id and features.use("prompt_cache_key")
        include = SOURCES if request.server_tools else "reasoning.encrypted_content"
        return {
            "model": self.name,
            "stream": True,
            "store": False,
            "include": [include] if features.use("include") else None,
            "prompt_cache_key": request.prefix_id if has_cache_key else None,
            "max_output_tokens": self._output_limit(request),
            "reasoning": {key: value for key, value in reasoning.items() if value} or None,
            **responses_request(request, self._abilities, features, native=not self.fixed_tools),
            **(search_fields(*request.server_tools) if request.server_tools else {}),
        }

    def _explain(self, failure: FailedAttempt, request: ModelRequest) -> None:
        # Not every server names the type of item that it does not know.
        if request.deferred and failure.mentions("additional_tools|type of 'item'|item type"):
            failure.kind = "unsupported_form"
