"""This module defines every error that the package raises on purpose."""

from typing import Any, Literal, TypeAlias

from ._failure import Failure


class HostError(Exception):
    """The base class of all the errors of this package.

    Raise it yourself in `on_elicitation` or `on_sampling` to refuse a server's question. The server
    is told the message.
    """


class ConfigError(HostError):
    """An option, a variable, a config file or a model key cannot be used. Nothing was started."""


class UnknownNameError(HostError, LookupError):
    """The host has no server or tool of that name."""


class ClosedError(HostError):
    """The host has closed, the client is not connected, or a callback's event loop has ended."""


class AuthError(HostError):
    """`login` or `logout` could not finish."""


class CallError(HostError):
    """A request to a server ended without a result.

    A tool that reports an error does not raise this: its result has `is_error` set. The message
    never includes the server's stderr, which is in `failure.stderr` and in the traceback.

    Args:
        message: What happened, for people.
        server: The server's name.
        may_have_run: False only if the server certainly did not act on the request, so that it is
            safe to send again.
        failure: The cause, as data.

    Attributes:
        server: As above.
        may_have_run: As above.
        failure: As above. It is never `None`.
        code: The code of the JSON-RPC error, if the server answered with one.
        data: The data of that error.
    """

    def __init__(
        self,
        message: str,
        *,
        server: str = "",
        may_have_run: bool = True,
        failure: Failure | None = None,
    ) -> None:
        super().__init__(message)
        self.server = server
        self.may_have_run = may_have_run
        self.failure = failure or Failure(kind="protocol", cause=message)
        self.code = self.failure.code
        self.data = self.failure.data


class CallTimeoutError(CallError):
    """A `CallError` for a request that reached its deadline or its idle timeout."""


ModelErrorKind: TypeAlias = Literal[
    "authentication",
    "connection",
    "invalid_request",
    "not_found",
    "quota",
    "rate_limit",
    "refusal",
    "server_error",
    "thinking_mismatch",
    "too_long",
    "unknown",
    "unsupported_form",
]


class ModelError(HostError):
    """A model gave no usable reply.

    A `Model` raises this, and the agent makes an error result of it.
    Args:
        message: What happened, for people.
        status: The HTTP status, if there was one. It is kept as an attribute.
        kind: The cause, such as "rate_limit" or "too_long". It is kept as an attribute.
    """

    def __init__(
        self, message: str, *, status: int | None = None, kind: ModelErrorKind = "unknown"
    ) -> None:
        super().__init__(message)
        self.status = status
        self.kind = kind


class SessionStoreError(HostError):
    """A conversation cannot be found, read or stored. What was already stored is unchanged."""


class ResultError(HostError):
    """A one-shot `query` ended in an error result.

    Args:
        message: What happened, for people.
        data: The fields of the `ResultMessage`.

    Attributes:
        data: As above.
        subtype: The result's subtype, such as "error_max_turns".
        errors: The result's error messages.
        result: The result's text, if any.
        api_error_status: The HTTP status of the model's error, if any.
        terminal_reason: Why the agent stopped.
        session_id: The conversation's id.
        exit_code: Always 1, for programs that catch this as `ProcessError`.
        stderr: Always `None`, for the same programs.
    """

    # Programs written for claude_agent_sdk catch this as `ProcessError`, and read these two.
    exit_code = 1
    stderr: str | None = None

    def __init__(self, message: str, data: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.data = data or {}
        self.subtype: str | None = self.data.get("subtype")
        self.errors: list[str] = self.data.get("errors") or []
        self.result: str | None = self.data.get("result")
        self.api_error_status: int | None = self.data.get("api_error_status")
        self.terminal_reason: str | None = self.data.get("terminal_reason")
        self.session_id: str | None = self.data.get("session_id")


# For the `except` clauses of programs that were written for claude_agent_sdk.


class CLINotFoundError(ClosedError):
    """Never raised. It exists for the `except` clauses of `claude_agent_sdk` programs."""


class CLIJSONDecodeError(HostError):
    """Never raised. It exists for the `except` clauses of `claude_agent_sdk` programs."""
