"""This module has the client for Anthropic's Messages API."""

import re
from collections.abc import Mapping
from typing import ClassVar, Unpack

import attrs

from .._errors import ConfigError
from .._marks import runs_on_trio
from .._values import SWITCHES
from ._abilities import abilities_of
from ._anthropic_request import betas_of, has_new_form, image_objection, messages_request
from ._attachments import ATTACHMENT_REFUSALS, fit_attachments
from ._client import ClientOptions, ModelClient, environment
from ._endpoint import ApiEndpoint, has_credentials, read_headers, read_key, read_url
from ._failures import FailedAttempt
from ._features import Features
from ._json import Json
from ._protocol import ModelRequest
from ._settings import MESSAGES_REFUSALS, messages_settings

# Claude Code's switches for other platforms, and the client of `anthropic` for each.
_PLATFORMS = {
    "CLAUDE_CODE_USE_ANTHROPIC_AWS": "AsyncAnthropicAWS",
    "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD": "AsyncAnthropicGoogleCloud",
    "CLAUDE_CODE_USE_BEDROCK": "AsyncAnthropicBedrock",
    "CLAUDE_CODE_USE_FOUNDRY": "AsyncAnthropicFoundry",
    "CLAUDE_CODE_USE_MANTLE": "AsyncAnthropicBedrockMantle",
    "CLAUDE_CODE_USE_VERTEX": "AsyncAnthropicVertex",
}
SHORT_NAMES = {
    "sonnet": "claude-sonnet-5-6",
    "opus": "claude-opus-5-6",
    "haiku": "claude-haiku-5-5",
    "fable": "claude-fable-5-2",
}
_SYNONYMS = {"default": "sonnet", "best": "fable"}
_LONG_WINDOW = re.compile(r"\[1m\]$", re.IGNORECASE)
_HOST = "api.anthropic.com"
_CLAUDE = re.compile("claude|sonnet|opus|haiku|fable|mythos", re.IGNORECASE)
# Words in a refusal that show that it is about the API's form for tools that come later.
_LATER_TOOLS = "defer_loading|tool_reference|tool_addition|mid-conversation"


def _resolve(given: str, env: Mapping[str, str]) -> str:
    """The API's name for a model that may be given by one of Claude Code's aliases."""
    name = _LONG_WINDOW.sub("", given.strip())
    alias = _SYNONYMS.get(name.lower(), name.lower())
    if alias == "opusplan":
        raise ConfigError(
            f"the model {given!r} stands for two models; "
            "set the model or ANTHROPIC_MODEL to 'opus' or 'sonnet'"
        )
    if alias in SHORT_NAMES:
        name = env.get(f"ANTHROPIC_DEFAULT_{alias.upper()}_MODEL") or SHORT_NAMES[alias]
    wants_long_window = _LONG_WINDOW.search(given.strip()) or _LONG_WINDOW.search(name)
    name = _LONG_WINDOW.sub("", name)
    if wants_long_window and abilities_of(name).has_small_window:
        raise ConfigError(f"the model {name!r} has no window of a million tokens; remove '[1m]'")
    return name


@runs_on_trio
class AnthropicModel(ModelClient):
    """A client for a model behind Anthropic's Messages API.

    Any number of queries can share a client. Inside `async with`, it keeps its connections open
    between replies. Outside, it closes them whenever no reply is in progress.

    A Claude model, recognized by its name at any URL, is sent up to three cache breakpoints. That
    leaves the API's fourth for a `cache_control` in `extra_body`, whose `ttl` the three then share.

    Args:
        name: The model, by default `ANTHROPIC_MODEL` or else `sonnet`. `sonnet`, `opus`, `haiku`
            and `fable` stand for the current models, or for the value of
            `ANTHROPIC_DEFAULT_SONNET_MODEL` and its equivalents. `default` is `sonnet`, and `best`
            is `fable`. A `[1m]` after the name is dropped, since current models have that window
            anyway.
        max_tokens: The longest reply, including thinking. The default is 32,000, or 64,000 at
            effort `xhigh` and `max`. It is lowered to a Claude model's limit, and to the room that
            is left in a `context_window` that you give.
        native_tool_search: Whether to use the API's own form for tools that come later. It is on by
            default at Anthropic's URL, and for a Claude model at any URL.
        **options: Any of the following keywords.
        api_key: The default is `ANTHROPIC_AUTH_TOKEN`, or else `ANTHROPIC_API_KEY`.
        base_url: The default is `ANTHROPIC_BASE_URL`, or else Anthropic's own URL.
        client: An async client of the `anthropic` package, in place of `api_key` and `base_url`.
            You close it. Its `timeout` applies as well as ours, and its `max_retries` is not used.
            After a 401 the request is sent once more, so that the client can renew its token.
        headers: Added to every request, overriding the `Name: value` lines of
            `ANTHROPIC_CUSTOM_HEADERS`. An `authorization`, `x-api-key` or `api-key` header counts
            as a key.
        max_retries: How many times to retry a failure that may be temporary. The default is 4.
        context_window: The most tokens that the model can read, by default its published figure.
        extra_body: Fields that are added to every request. A value of `None` removes a field.
        env: Where the variables are read, by default `os.environ`. A client that you make does not
            see `AgentOptions.env`.

    Raises:
        ConfigError: There is no key, or a setting is invalid. Also if the name is `opusplan`, or
            has `[1m]` on Claude 4.5 or earlier, or if a variable such as `CLAUDE_CODE_USE_BEDROCK`
            is on and neither `client` nor `base_url` is given.

    Example:
        async with AnthropicModel("opus", max_tokens=64_000) as model:
            async for message in query(prompt="Hello", options=AgentOptions(model=model)):
                print(message)
    """

    _PACKAGE = "anthropic"
    _PATH = "/v1/messages"
    _REFUSAL_PATTERNS: ClassVar = {
        "cache_control": r"\bcache_control\b",
        **MESSAGES_REFUSALS,
        **ATTACHMENT_REFUSALS,
    }

    def __init__(
        self,
        name: str | None = None,
        *,
        max_tokens: int | None = None,
        native_tool_search: bool | None = None,
        **options: Unpack[ClientOptions],
    ) -> None:
        env = environment(options.get("env"))
        name = _resolve(name or env.get("ANTHROPIC_MODEL") or "default", env)
        super().__init__(name, max_tokens=max_tokens, **options)
        self._is_claude = self._endpoint.host == _HOST or bool(_CLAUDE.search(name))
        self._native = self._is_claude if native_tool_search is None else native_tool_search
        self.fixed_tools = self._is_claude and not self._native
        self.server_tools = ("web_search", "web_fetch") if self._is_claude else ()

    def _read_endpoint(
        self,
        api_key: str | None,
        base_url: str | None,
        headers: Mapping[str, str] | None,
        env: Mapping[str, str],
    ) -> ApiEndpoint:
        """Work out the URL and the credentials, from the arguments or else the environment."""
        for variable, client in () if base_url else _PLATFORMS.items():
            if SWITCHES.get(env.get(variable, "").strip().lower() or "0", True):
                raise ConfigError(
                    f"{variable} asks for a platform that only its own client can reach: pass "
                    f"model=AnthropicModel(NAME, client=anthropic.{client}()), "
                    f"or set {variable}=0 to send prompts to Anthropic's API"
                )
        base = read_url(
            base_url or env.get("ANTHROPIC_BASE_URL") or f"https://{_HOST}",
            "base_url" if base_url else "ANTHROPIC_BASE_URL",
        )
        custom = read_headers(headers, env, "ANTHROPIC_CUSTOM_HEADERS")
        ours = {"anthropic-version": "2023-06-01"}
        if key := read_key(api_key, "api_key"):
            ours["x-api-key"] = key
        elif key := read_key(env.get("ANTHROPIC_AUTH_TOKEN"), "ANTHROPIC_AUTH_TOKEN"):
            # A token is meant for a gateway, so do not also send it the API key.
            ours["authorization"] = f"Bearer {key}"
        elif key := read_key(env.get("ANTHROPIC_API_KEY"), "ANTHROPIC_API_KEY"):
            ours["x-api-key"] = key
        elif not has_credentials(custom):
            raise ConfigError(
                "no key for the model: set ANTHROPIC_API_KEY or ANTHROPIC_AUTH_TOKEN, "
                "or choose another maker's model with the name 'openai:NAME'"
            )
        return ApiEndpoint.at(base, self._PATH, ours, custom, key)

    def _body(self, request: ModelRequest, features: Features) -> Json:
        """Build the body of a request to the Messages API."""
        # Only Claude gets text documents as they are. Other servers that copy this API may ignore a
        # document block silently.
        messages = fit_attachments(
            request.messages,
            self._abilities,
            features,
            image_objection,
            has_text_documents=self._is_claude,
        )
        request = attrs.evolve(request, messages=messages)
        cache = None
        is_cached = (self._native or self._is_claude) and not request.server_tools
        if is_cached and features.use("cache_control"):
            # The API refuses a breakpoint that lasts longer than an earlier one.
            given = self._extra_body.get("cache_control")
            cache = given if isinstance(given, dict) else {"type": "ephemeral"}
        limits = {"max_tokens": self._max_tokens, "window": self.context_window}
        return {
            "model": self.name,
            "stream": True,
            **messages_settings(request, self._abilities, features, **limits),
            **messages_request(request, native=self._native, cache=cache),
        }

    def _headers(self, request: ModelRequest) -> dict[str, str]:
        given = self._endpoint.headers.get("anthropic-beta", "").replace(",", " ").split()
        betas = dict.fromkeys([*given, *betas_of(request, native=self._native)])
        return read_headers({"anthropic-beta": ",".join(betas)}) if betas else {}

    def _explain(self, failure: FailedAttempt, request: ModelRequest) -> None:
        # A gateway may not say what it refuses. So also blame the form if this request is the
        # conversation's first to use it.
        if self._native and request.deferred:
            if failure.mentions(_LATER_TOOLS) or has_new_form(request):
                failure.kind = "unsupported_form"
