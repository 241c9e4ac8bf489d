"""This module has the clients for OpenAI's two APIs, which many other servers also implement."""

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
# Matches OpenAI's hosted models, also after a gateway's prefix. It does not match `gpt-oss`, which
# other services run.
_OPENAI_NAME = re.compile(r"(^|[/.:])(gpt-\d|o\d)")


def is_openai(env: Mapping[str, str]) -> bool:
    """Whether `env` leads to OpenAI's own service, or to one of its regions."""
    url = env.get("OPENAI_BASE_URL")
    return not url or _is_openai_host(read_url(url, "OPENAI_BASE_URL").hostname or "")


def _is_openai_host(host: str) -> bool:
    return f".{host}".endswith(f".{_HOST}")


def _field_patterns(*fields: str) -> dict[str, str]:
    """Return, for each field, a pattern for the ways in which servers refuse it as unknown."""
    return {name: rf"""["'`]{name}\b|\b{name}:|argument supplied: {name}""" for name in fields}


class _OpenAIClient(ModelClient):
    """What the clients for Chat Completions and for the Responses API share."""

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
    """A client for a model behind Chat Completions, at OpenAI or any compatible server.

    Any number of queries can share a client. Inside `async with`, it keeps its connections open
    between replies. Outside, it closes them whenever no reply is in progress.

    Args:
        name: The model's name at the server.
        max_tokens: The longest reply, including reasoning. By default no limit is sent. It is
            lowered to the room that is left in a `context_window` that you give.
        max_tools: The most tools in one request. The default is OpenAI's limit. If there are more,
            a warning is logged, and the request has the built-in tools, then those last called or
            found, and then the first of the rest.
        **options: Any of the following keywords.
        api_key: The default is `OPENAI_API_KEY`. Only OpenAI's own URL requires a key.
        base_url: The default is `OPENAI_BASE_URL`, or else OpenAI's own URL. It usually ends in
            `/v1`.
        client: An async client of the `openai` package, in place of `api_key` and `base_url`. You
            close it. Its `timeout` applies as well as ours, and its `max_retries` is not used.
            After a 401 the request is sent once more, so that the client can renew its token.
        headers: Added to every request, overriding the `Name: value` lines of
            `OPENAI_CUSTOM_HEADERS`. An `authorization`, `x-api-key` or `api-key` header counts as a
            key.
        max_retries: How many times to retry a failure that may be temporary. The default is 4.
        context_window: The most tokens that the model can read, by default its published figure.
            Give it for a local model.
        extra_body: Fields that are added to every request. A value of `None` removes a field.
        env: Where the variables are read, by default `os.environ`. A client that you make does not
            see `AgentOptions.env`.

    Raises:
        ConfigError: OpenAI's own URL is used without a key, or a setting is invalid.

    Example:
        model = OpenAIModel("qwen3", base_url="http://localhost:8080/v1", context_window=32_768)
        async for message in query(prompt="Hello", options=AgentOptions(model=model)):
            print(message)
    """

    _PATH = "/chat/completions"
    _TRANSLATOR = ChatStream
    _REFUSAL_PATTERNS: ClassVar = {
        **_field_patterns("stream_options"),
        **ATTACHMENT_REFUSALS,
        # Require "not supported", since the error for a limit that is too high has both names too.
        "max_tokens": r"(?s)^(?=.*max_tokens)(?=.*max_completion_tokens).*(un|not )supported",
        USER_AFTER_TOOL: USER_AFTER_TOOL,
        UNSIGNED_CALL: f"missing a `?{UNSIGNED_CALL}",
        # If the error points to the Responses API, give advice instead of lowering the effort.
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
        # Claude signs its thinking over the list of tools, so the list must not grow. This API has
        # no other way to add a tool.
        self.fixed_tools = "claude" in name.lower()
        self._max_tools = max_tools
        self._warned = False

    def _body(self, request: ModelRequest, features: Features) -> Json:
        """Build the body of a request to the Chat Completions API."""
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
        # OpenAI's reasoning models refuse `max_tokens`, and some other servers do not know
        # `max_completion_tokens`. So elsewhere, start with the old name.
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
    """A client for a model behind OpenAI's Responses API.

    The service is asked to store nothing. Each request instead carries the earlier replies as they
    came, with their encrypted reasoning. The client is shared and closed like `OpenAIModel`.

    Args:
        name: The model's name at the server.
        max_tokens: The longest reply, including reasoning. By default no limit is sent. It is
            lowered to the room that is left in a `context_window` that you give.
        native_tool_search: Whether to send tools that come later as `additional_tools` items. It is
            on by default at OpenAI's URL, and for an OpenAI model's name at any URL.
        **options: `api_key`, `base_url`, `client`, `headers`, `max_retries`, `context_window`,
            `extra_body` and `env`, which mean the same as for `OpenAIModel`.

    Raises:
        ConfigError: OpenAI's own URL is used without a key, or a setting is invalid.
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
