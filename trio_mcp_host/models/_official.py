"""This module sends requests through the application's `anthropic` or `openai` client.

Those clients know the URLs and credentials of platforms such as Bedrock and Azure. The official
client only posts our body and hands back the unread response. So retries, limits and errors are the
same as when we send the request ourselves.

Neither package is imported here: an application that has such a client has imported it already.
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

from .._context import on_callers_loop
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
    """Return an endpoint that posts through `client`, which must be from `package`.

    `others` are the keywords that the client replaces. It is an error if any of them is set.
    """
    packages = {base.__module__.partition(".")[0] for base in type(client).__mro__}
    if package not in packages or not inspect.iscoroutinefunction(getattr(client, "post", None)):
        raise ConfigError(
            f"client must be an async client of the {package} package, not {type(client).__name__}"
        )
    if given := [name for name, value in others.items() if value is not None]:
        raise ConfigError(f"give {' and '.join(given)} to the client, not beside it")
    keys = [key for name in _SECRET_ATTRIBUTES if isinstance(key := getattr(client, name, 0), str)]
    # A request's `anthropic-beta` header replaces the client's, so read the client's to merge them.
    betas = {k: v for k, v in client.default_headers.items() if k.lower() == "anthropic-beta"}
    endpoint = ApiEndpoint.at(urlsplit(str(client.base_url)), path, betas, headers, *keys)
    stream_class = sys.modules[package].AsyncStream[object]

    async def send(content: bytes, extra: Mapping[str, str]) -> Any:
        # We do our own retries, and never send a key on to a redirect's target.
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
            # A client that renews its token has now discarded the refused one, so try once more.
            body = _OfficialClientBody(await send(content, extra))
        request = httpx2.Request("POST", endpoint.url.geturl())
        return httpx2.Response(200, headers=body.headers, stream=body, request=request)

    return attrs.evolve(endpoint, post=post)


class _OfficialClientBody(httpx2.AsyncByteStream):
    """The body of an official client's streamed response, as the bytes of server-sent events."""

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
    """Turn an official client's exception into a `FailedAttempt`.

    The two packages' errors have no common base class, so they are recognized by their attributes.
    `broken` describes a network failure at this point.
    """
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
