"""This module has the base class of the model clients, which streams a reply and retries.

A subclass says where its API is and builds the request's body. A `StreamTranslator` turns the API's
stream into Messages API events, and an `Assembly` builds the reply from those events.

A failed attempt is followed by another in two cases. If the server refused an optional part of the
request, the request is sent again at once without that part (see `_features.py`). If the failure
may be temporary, the same request is sent again after a wait (see `_failures.py`).
"""

import abc
import json
import logging
import os
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypedDict

import attrs
import trio

from .._concurrency import preload, require_trio
from .._errors import ConfigError, ModelError
from .._json import to_utf8
from ._abilities import abilities_of
from ._assembly import Assembly, StreamTranslator
from ._endpoint import ApiEndpoint, read_headers
from ._failures import FailedAttempt, stream_failure, well_formed
from ._features import Features, Refusals
from ._json import DONE, Json, to_json
from ._protocol import ModelReply, ModelRequest, OnEvent
from ._tokens import Tokens, estimated_usage

if TYPE_CHECKING:
    from .._net.pool import Pool

logger = logging.getLogger("trio_mcp_host.models")

DEFAULT_RETRIES = 4
CLOSE_TIMEOUT = 0.125
# How many characters of a server's message go into an error.
_MAX_REASON = 1000
# `extra_body` is merged into these objects instead of replacing them, since they also hold options
# that the client sets.
_SHARED_FIELDS = ("output_config", "reasoning")

# Seconds allowed for reporting a cancelled attempt's tokens. A report waits only if the price list
# has not loaded yet.
_REPORT_GRACE = 0.01

# A callback for each attempt that fails or is cancelled after using tokens, so that they can be
# charged. It may raise to prevent a retry. It is a context variable so that it still reaches a
# client that is wrapped in an application's own model.
on_broken_reply: ContextVar[Callable[[ModelReply], Awaitable[None]] | None] = ContextVar(
    "on_broken_reply", default=None
)


class ClientOptions(TypedDict, total=False):
    """The keywords that every client passes on to `ModelClient`."""

    api_key: str | None
    base_url: str | None
    headers: Mapping[str, str] | None
    client: object
    max_retries: int
    context_window: int | None
    extra_body: Mapping[str, Any] | None
    env: Mapping[str, str] | None


class ModelClient(abc.ABC):
    """The base of the clients for model APIs.

    Attributes:
        name: The model's name, as it is sent to the API.
        context_window: The window that was given to the constructor, or `None`.
        fixed_tools: Whether tools that come later are called through `CallTool`.
        server_tools: Which of `web_search` and `web_fetch` the API can run.
    """

    _PACKAGE: ClassVar[str]  # The package that has the API's official client.
    _PATH: ClassVar[str]
    _TRANSLATOR: ClassVar[type[StreamTranslator]] = StreamTranslator
    _REFUSAL_PATTERNS: ClassVar[Mapping[str, str]]  # See `Refusals`.

    name: str
    fixed_tools = False
    server_tools: Collection[str] = ()

    def __init__(
        self,
        name: str,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        headers: Mapping[str, str] | None = None,
        client: object = None,
        max_tokens: int | None = None,
        max_retries: int = DEFAULT_RETRIES,
        context_window: int | None = None,
        extra_body: Mapping[str, Any] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        env = environment(env)
        if client is None:
            endpoint = self._read_endpoint(api_key, base_url, headers, env)
        else:
            from ._official import official_endpoint  # The client has imported httpx2 already.

            replaced = {"api_key": api_key, "base_url": base_url}
            custom = read_headers(headers)
            endpoint = official_endpoint(client, self._PACKAGE, self._PATH, custom, **replaced)
        if not name.strip():
            raise ConfigError("the model's name is empty")
        check_count("max_retries", max_retries, least=0)
        for keyword, count in (("max_tokens", max_tokens), ("context_window", context_window)):
            if count is not None:
                check_count(keyword, count)
        try:
            self._extra_body: Json = json.loads(json.dumps({**(extra_body or {})}, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise ConfigError(f"extra_body must be a JSON object: {error}") from None
        if taken := self._extra_body.keys() & {"input", "messages", "stream", "tools"}:
            raise ConfigError(f"extra_body cannot replace {', '.join(sorted(taken))}")
        self.name = name
        self.context_window = context_window
        self._endpoint = endpoint
        self._url = str(endpoint)  # Prices differ from one service to the next.
        self._abilities = abilities_of(name)
        self._max_tokens = max_tokens
        self._refusals = Refusals(self._REFUSAL_PATTERNS)
        self._max_retries = max_retries
        self._env = env
        self._pool: Pool | None = None
        self._users = 0

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} at {self._endpoint}>"

    # Each `async with` block and each reply in progress counts as a user, and the connections close
    # when the last user leaves. So queries can share a client whether or not it has been entered.

    async def __aenter__(self) -> Self:
        require_trio("trio_mcp_host.aio.models")
        await trio.lowlevel.checkpoint()
        self._users += 1
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._users -= 1
        if not self._users and (pool := self._pool):
            self._pool = None
            with trio.move_on_after(CLOSE_TIMEOUT, shield=True):
                await pool.aclose()

    @abc.abstractmethod
    def _read_endpoint(
        self,
        api_key: str | None,
        base_url: str | None,
        headers: Mapping[str, str] | None,
        env: Mapping[str, str],
    ) -> ApiEndpoint:
        """Find the URL and the credentials in the arguments, or else in `env`."""

    @abc.abstractmethod
    def _body(self, request: ModelRequest, features: Features) -> Json:
        """Build the request's JSON. A field whose value is `None` is left out."""

    def _headers(self, request: ModelRequest) -> dict[str, str]:
        return {}

    @abc.abstractmethod
    def _explain(self, failure: FailedAttempt, request: ModelRequest) -> None:
        """Give a failure of kind `invalid_request` a more exact kind or some advice, if any."""

    def _encode(self, request: ModelRequest, features: Features) -> bytes:
        """Return the bytes of the request's body, with `extra_body` applied."""
        try:
            ours = self._body(request, features)
            body = ours | self._extra_body
            for key in _SHARED_FIELDS:
                if ours.get(key) and isinstance(body[key], dict):
                    body[key] = ours[key] | body[key]
            text = to_json({key: value for key, value in body.items() if value is not None})
            return to_utf8(text)
        except RecursionError:
            raise ModelError(
                "the request is nested too deeply to be sent as JSON", kind="invalid_request"
            ) from None

    async def reply(self, request: ModelRequest, on_event: OnEvent | None = None) -> ModelReply:
        """Ask the model for its next reply, retrying after failures that may be temporary.

        Args:
            request: The conversation so far, and the tools.
            on_event: Awaited with each Messages API stream event. After a retry in mid-stream it
                gets a second `message_start`, and should discard the events before that. On Chat
                Completions, each tool call comes whole, at the end of the reply.

        Raises:
            ModelError: There was no usable reply. Its `kind` says why.
        """
        if self.fixed_tools and request.deferred and request.prefix_id:
            # The agent did not see `fixed_tools`, because the application has wrapped this client
            # in a model of its own. This error makes the conversation change to `CallTool`.
            raise ModelError("this model's tools cannot grow", kind="unsupported_form")
        for tool in request.server_tools:
            if tool["name"] not in self.server_tools:
                raise ModelError(f"this model's API has no {tool['name']}", kind="invalid_request")
        first = features = self._refusals.first_attempt(request)
        content, headers = self._encode(request, features), self._headers(request)
        attempts = 1
        async with self:
            while True:
                translator, assembly = self._TRANSLATOR(), Assembly()
                try:
                    reply = await self._attempt(content, headers, on_event, translator, assembly)
                    if request.server_tools:
                        with well_formed():
                            reply = translator.with_server_blocks(reply)
                    self._refusals.learn(request, first, features)
                    # An error reports no tokens.
                    if translator.has_recovered and not translator.usage:
                        return attrs.evolve(reply, usage=estimated_usage(request, reply))
                    return reply
                except trio.Cancelled:
                    # The tokens used so far are billed, so report them. The callback raises only to
                    # prevent a retry, and there will be none.
                    with trio.move_on_after(_REPORT_GRACE, shield=True), suppress(Exception):
                        await _report_broken(assembly.partial_usage(request, translator.usage))
                    raise
                except FailedAttempt as failure:
                    # No form of the request is tried twice, so this cannot loop forever.
                    if fewer := self._refusals.next_attempt(request, features, failure):
                        logger.info("trying another form: %s", self._error(failure, 1))
                        features, content = fewer, self._encode(request, fewer)
                        continue
                    if failure.kind == "invalid_request":
                        self._explain(failure, request)
                    error = self._error(failure, attempts)
                    delay = failure.delay(attempts)
                # This is outside the `except` block, so that the failure, whose text may hold a
                # secret, does not become the error's `__context__`.
                await _report_broken(assembly.partial_usage(request, translator.usage))
                if delay is None or attempts > self._max_retries:
                    raise error
                logger.info("trying again in %.1f s: %s", delay, error)
                await trio.sleep(delay)
                attempts += 1

    async def _attempt(
        self,
        content: bytes,
        headers: Mapping[str, str],
        on_event: OnEvent | None,
        translator: StreamTranslator,
        assembly: Assembly,
    ) -> ModelReply:
        """Send the request once, and read its stream. Raise `FailedAttempt` if that fails."""
        # Imported late: httpx2 is slow to load, and `init` should not wait for it.
        if self._pool is None:
            await preload(f"{__package__}._http")
            from .._net.pool import Pool

            self._pool = self._pool or Pool(self._env)
        from ._http import open_events

        async def take(events: list[Json]) -> None:
            with well_formed():
                for event in events:
                    assembly.add(event)
            if on_event is not None:
                for event in events:
                    await on_event(event)

        try:
            async with open_events(self._pool, self._endpoint, content, headers) as stream:
                data: Json | None = {}
                while not (data is None or data is DONE or assembly.stopped):
                    data = await anext(stream, None)
                    await take(_translate(data, translator))
        except FailedAttempt as failure:
            rest = translator.recover(failure)
        else:
            rest = []
        await take(rest)
        if not assembly.stop_reason:
            raise FailedAttempt("ended the stream before the reply was complete", "connection")
        with well_formed():
            return assembly.reply()

    def _error(self, failure: FailedAttempt, attempts: int) -> ModelError:
        """Turn a failure into the public error, with secrets and control characters removed."""
        # Mask before shortening, or the start of a key could remain.
        reason = " ".join(self._endpoint.mask(str(failure)).split())[:_MAX_REASON]
        reason = "".join(c if c.isprintable() else "\ufffd" for c in reason)
        if failure.transient and failure.retry_after:
            reason += f" (it asks for a wait of {failure.retry_after:.0f} s)"
        if failure.advice:
            reason += f" ({failure.advice})"
        if attempts > 1:
            reason += f" (after {attempts} attempts)"
        message = f"the model API at {self._endpoint} {reason}"
        return ModelError(message, status=failure.status, kind=failure.kind)


async def _report_broken(reply: ModelReply) -> None:
    tokens = Tokens.of(reply.usage)
    if (tokens.prompt or tokens.output) and (report := on_broken_reply.get()):
        await report(reply)


def _translate(data: Json | None, translator: StreamTranslator) -> list[Json]:
    """Return the Messages API events for one event of the stream. `None` is the stream's end."""
    with well_formed():
        if data is None or data is DONE:
            return translator.finish(announced=data is DONE)
        if data.get("error"):
            raise stream_failure(to_json(data))
        return translator.translate(data)


def environment(given: Mapping[str, str] | None) -> Mapping[str, str]:
    """Return `given`, or `os.environ`. As a default argument, `help()` would print its secrets."""
    return os.environ if given is None else given


def check_count(name: str, value: object, *, least: int = 1) -> None:
    if type(value) is not int or value < least:
        raise ConfigError(f"{name} must be a whole number of at least {least}, not {value!r}")
