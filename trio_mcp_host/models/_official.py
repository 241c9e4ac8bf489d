"""Sending through a user's `anthropic` or `openai` client, which knows its platform's credentials.

The body is ours and the response is handed back unread, so both ways of sending share the rest.
Neither package is imported here: a user who has a client has imported it already.
"""

import inspect
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Self
from urllib.parse import urlsplit

import attrs
import httpx2
import trio

from .._concurrency import on_callers_loop
from .._errors import ConfigError
from .._json import to_utf8
from ._endpoint import ApiEndpoint
from ._failures import FailedAttempt, response_failure, stream_failure
from ._http import DRAIN_TIMEOUT, EVENT_STREAM, network_failure
from ._json import to_json

_SECRET_ATTRIBUTES = (
    "api_key",
    "auth_token",
    "access_token",
    "aws_secret_key",
    "aws_session_token",
)


def official_endpoint(
    client: Any, package: str, path: str, headers: Mapping[str, str], **others: object
) -> ApiEndpoint:
    """`others` are the keywords that a client takes the place of."""
    packages = {base.__module__.partition(".")[0] for base in type(client).__mro__}
    if package not in packages or not inspect.iscoroutinefunction(getattr(client, "post", None)):
        raise ConfigError(
            f"client must be an async client of the {package} package, not {type(client).__name__}"
        )
    if given := [name for name, value in others.items() if value is not None]:
        raise ConfigError(f"give {' and '.join(given)} to the client, not beside it")
    keys = [key for name in _SECRET_ATTRIBUTES if isinstance(key := getattr(client, name, 0), str)]
    # A request's betas replace the client's, so they have to be known.
    betas = {k: v for k, v in client.default_headers.items() if k.lower() == "anthropic-beta"}
    endpoint = ApiEndpoint.at(urlsplit(str(client.base_url)), path, betas, headers, *keys)
    stream_class = sys.modules[package].AsyncStream[object]

    async def send(content: bytes, extra: Mapping[str, str]) -> Any:
        # The retries are ours, and a key never follows a redirect.
        options = {"headers": {**headers, **extra}, "max_retries": 0, "follow_redirects": False}
        # A cloud's client moves the model's name into the URL, so it needs the body parsed.
        sending = {"body": json.loads(content), "options": options, "cast_to": object}
        with _as_failure("could not be reached"):
            return await on_callers_loop(client.post)(
                path, **sending, stream=True, stream_cls=stream_class
            )

    async def post(content: bytes, extra: Mapping[str, str]) -> httpx2.Response:
        try:
            body = _OfficialClientBody(await send(content, extra))
        except FailedAttempt as failure:
            if failure.status != 401:
                raise
            # A client that renews its token has just dropped the one that was refused.
            body = _OfficialClientBody(await send(content, extra))
        request = httpx2.Request("POST", endpoint.url.geturl())
        return httpx2.Response(200, headers=body.headers, stream=body, request=request)

    return attrs.evolve(endpoint, post=post)


class _OfficialClientBody(httpx2.AsyncByteStream):
    """The body of a client's stream, as server-sent events."""

    def __init__(self, stream: Any) -> None:
        media_type = stream.response.headers.get("content-type", "")
        # Bedrock has a framing of its own, which only its client can read.
        self._framed = "amazon.eventstream" in media_type
        self._stream = stream
        self._source = stream if self._framed else stream.response.aiter_bytes()
        self.headers = {"content-type": EVENT_STREAM if self._framed else media_type}

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        with _as_failure("dropped the connection"):
            piece = await on_callers_loop(self._next_piece)()
        if piece is None:
            raise StopAsyncIteration
        return to_utf8(f"data: {to_json(piece)}\n\n") if self._framed else piece

    async def _next_piece(self) -> Any:
        return await anext(self._source, None)

    async def aclose(self) -> None:
        with trio.move_on_after(DRAIN_TIMEOUT, shield=True), suppress(httpx2.HTTPError, OSError):
            await on_callers_loop(self._stream.close)()


@contextmanager
def _as_failure(broken: str) -> Iterator[None]:
    """The two packages' errors have the same attributes, and no common base."""
    try:
        yield
    except Exception as error:
        response = getattr(error, "response", None)
        if isinstance(response, httpx2.Response) and not response.is_success:
            raise response_failure(response, response.text) from None
        if body := getattr(error, "body", None):
            raise stream_failure(body if isinstance(body, str) else json.dumps(body)) from None
        for cause in (error, error.__cause__):
            if isinstance(cause, httpx2.TransportError):
                raise network_failure(cause, broken) from None
        # Such as a cloud's own library that finds no credentials.
        raise FailedAttempt(
            f"could not be used by the client: {type(error).__name__}: {error}"
        ) from None
