"""This module classifies a model API's errors, and decides whether and when to retry.

A server's status and message are read once, here, into a `ModelErrorKind`. The rest of the package
acts on that kind.
"""

import json
import random
import re
from typing import TYPE_CHECKING, Any

from .._errors import ModelErrorKind
from .._net.pacing import retry_after

if TYPE_CHECKING:
    import httpx2

FIRST_BACKOFF = 0.5
LONGEST_BACKOFF = 16.0
LONGEST_RETRY_AFTER = 120.0

# An error in mid-stream comes after a 200, so its type is mapped to the status it would have had.
_STATUS_OF_TYPE = {
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "too_many_requests": 429,
    "api_error": 500,
    "server_error": 500,
    "server_is_overloaded": 503,
    "timeout_error": 504,
    "overloaded_error": 529,
    "throttlingException": 429,
    "internalServerException": 500,
    "modelStreamErrorException": 500,
    "serviceUnavailableException": 503,
}
# Servers do not agree on a status or a code for these kinds of error, so they are recognized by
# their messages.
_KIND_OF_MESSAGE: dict[ModelErrorKind, str] = {
    "too_long": r"(prompt|input) is too long|request_too_large|context_length_exceeded"
    r"|maximum (context|prompt) length|exceeds the maximum number of tokens"
    r"|exceed\w*[ _](the )?(available |model's |max )?context"
    r"|context (size has been|length|window) exceed|when context (the )?overflows"
    r"|(greater|longer) than the (model's )?(context|maximum model) length|context length is only"
    r"|`max_new_tokens` must be <=|maximum allowed (input )?length of [\d,]+ tokens"
    r"|reduce the length of the messages|exceeded model token limit",
    "thinking_mismatch": r"bound to a different conversation|invalid_encrypted_content"
    r"|invalid `?signature`? in `?thinking",
    "not_found": r"model_not_found",
    "quota": r"insufficient_quota|billing_error|billing_hard_limit|credit.balance"
    r"|spend_limit_(reached|exceeded)|reached your specified [\w ]*usage limits",
    "refusal": r'"(content_filter|invalid_prompt|\w+_policy(_violation)?)"|content filtering',
}
_KIND_OF_STATUS: dict[int, ModelErrorKind] = {
    401: "authentication",
    402: "quota",
    403: "authentication",
    404: "not_found",
    408: "server_error",
    413: "too_long",
    429: "rate_limit",
}
_ADVICE: dict[ModelErrorKind, str] = {
    "authentication": "refused the key",
    "not_found": "knows no such model or path; check the model's name and the base URL",
    "quota": "says that the account's credit or quota is used up",
    "refusal": "refused the request under its usage policy",
    "too_long": "says that the request is too long for the model; start a new conversation, "
    "turn tool search on or lower MAX_MCP_OUTPUT_TOKENS",
}
_TRANSIENT = ("connection", "rate_limit", "server_error")


class FailedAttempt(Exception):
    """The failure of one attempt at a request.

    The message is worded to follow "the model API at URL". It may quote a secret, so the client
    masks it and raises a `ModelError` instead.

    Attributes:
        kind, status: As in `ModelError`.
        body: What the server sent.
        transient: Whether the same request may succeed later.
        retry_after: The seconds that the server asked the client to wait.
        advice: What the user can do about it.
    """

    def __init__(
        self,
        reason: str,
        kind: ModelErrorKind = "unknown",
        *,
        status: int | None = None,
        body: str = "",
    ) -> None:
        super().__init__(reason)
        self.kind = kind
        self.status = status
        self.body = body
        self.transient = kind in _TRANSIENT
        self.retry_after: float | None = None
        self.advice = ""

    def mentions(self, pattern: str) -> bool:
        return re.search(pattern, self.body, re.IGNORECASE) is not None

    def delay(self, attempts: int) -> float | None:
        """Return the seconds to wait after this many attempts, or `None` not to retry."""
        if not self.transient:
            return None
        if self.retry_after is not None:
            return self.retry_after if self.retry_after <= LONGEST_RETRY_AFTER else None
        backoff = min(FIRST_BACKOFF * 2.0 ** min(attempts - 1, 32), LONGEST_BACKOFF)
        # Add jitter, so that queries that failed together do not retry together.
        return backoff * (1 - random.random() / 4)


class well_formed:
    """A context manager that reports an error from reading an event as a malformed reply.

    The stream readers index into events without checking their shape first. This is a class because
    it runs for every event, and `contextlib.contextmanager` is much slower.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, (ValueError, LookupError, TypeError, AttributeError, RecursionError)):
            raise FailedAttempt(
                f"sent a malformed reply ({type(error).__name__}: {error})"
            ) from None


def response_failure(response: "httpx2.Response", body: str) -> FailedAttempt:
    """The failure in a response that is not an event stream."""
    status = response.status_code
    if 300 <= status < 400:
        target = response.headers.get("location", "").partition("?")[0]
        return FailedAttempt(
            f"redirects to {target} (HTTP {status}), and a key never follows a redirect; "
            "if you trust that address, make it the base URL",
            status=status,
        )
    if status < 300:
        return FailedAttempt(
            f"did not answer with an event stream; check the base URL: {_message_in(body)}"
        )
    failure = _error_reply(status, body)
    if response.headers.get("x-should-retry") == "false":
        failure.transient = False
    failure.retry_after = _retry_after(response.headers)
    return failure


def stream_failure(data: str) -> FailedAttempt:
    """The failure in an error event."""
    error = error_object(data)
    code = error.get("status_code") or error.get("code")
    if isinstance(code, int) and 400 <= code < 600:
        return _error_reply(code, data)
    return _error_reply(
        _STATUS_OF_TYPE.get(str(code), _STATUS_OF_TYPE.get(str(error.get("type")))), data
    )


def _error_reply(status: int | None, body: str) -> FailedAttempt:
    kind = _kind(status, body)
    advice = "refused access" if status == 403 and kind == "authentication" else _ADVICE.get(kind)
    where = f" (HTTP {status})" if status else ""
    reason = f"{advice or 'answered with an error'}{where}: {_message_in(body)}"
    return FailedAttempt(reason, kind, status=status, body=body)


def _kind(status: int | None, body: str) -> ModelErrorKind:
    for kind, words in _KIND_OF_MESSAGE.items():
        if re.search(words, body, re.IGNORECASE):
            return kind
    if status is None:
        return "invalid_request" if "invalid_request" in body else "unknown"
    return _KIND_OF_STATUS.get(status, "server_error" if status >= 500 else "invalid_request")


def error_object(body: str) -> dict[str, Any]:
    """Return the error object in a response's body, or an empty dict if it is not JSON."""
    try:
        error = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    if isinstance(error, list) and error:  # Google wraps the error in a list.
        error = error[0]
    if isinstance(error, dict):
        error = error.get("error") or error
    return error if isinstance(error, dict) else {"message": error}


def _message_in(body: str) -> str:
    error = error_object(body)
    words = str(error.get("message") or body or "no reason given")
    # OpenRouter's own message is only "Provider returned error".
    if isinstance(metadata := error.get("metadata"), dict) and (raw := metadata.get("raw")):
        words += f": {error_object(str(raw)).get('message') or raw}"
    return words


def _retry_after(headers: "httpx2.Headers") -> float | None:
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", milliseconds := headers.get("retry-after-ms", "")):
        return float(milliseconds) / 1000
    # A negative number is no reason to skip the backoff.
    return None if headers.get("retry-after", "").startswith("-") else retry_after(headers)
