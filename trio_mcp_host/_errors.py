"""Every error that this package raises on purpose."""

from typing import Any, Literal, TypeAlias

from ._failure import Failure


class HostError(Exception):
    """The base of all our errors."""


class ConfigError(HostError):
    """An option, a setting or a config file cannot be used. Nothing was started."""


class UnknownNameError(HostError, LookupError):
    """The host has no server or tool of that name."""


class ClosedError(HostError):
    """The host has closed, the client is not connected, or a callback's event loop has ended."""


class AuthError(HostError):
    """`login` or `logout` could not finish."""


class CallError(HostError):
    """A request to a server ended without a result.

    `may_have_run` is false only when the server certainly did not act on the request, so that
    sending it again is safe. `failure` says why, as data. `code` and `data` are those of the
    JSON-RPC error, if the server answered with one.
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
    """A request ran into its deadline, or stayed silent for the idle timeout."""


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
    """A model gave no usable reply. `kind` says why, and `status` is the HTTP status, if any."""

    def __init__(
        self, message: str, *, status: int | None = None, kind: ModelErrorKind = "unknown"
    ) -> None:
        super().__init__(message)
        self.status = status
        self.kind = kind


class SessionStoreError(HostError):
    """A conversation cannot be found, read or stored. What was stored is as it was."""


class ResultError(HostError):
    """A one-shot query ended in an error result. `data` holds that `ResultMessage`'s fields."""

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
    """Never raised: there is no command to find."""


class CLIJSONDecodeError(HostError):
    """Never raised: unreadable JSON fails its own call or prompt."""
