"""This module defines `Fault`, the internal exception for a failed request or connection.

A fault's class says what is lost: one request, or the whole connection (`ConnectionLost`). Its
`kind` says why. Code decides by these and the other fields, and never by the text of `cause`. The
host turns a fault into a public `Failure` with `report`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from .._failure import Failure, FailureKind

F = TypeVar("F", bound="Fault")

MAX_CAUSE = 1000
MAX_OUTPUT = 2000


class Fault(Exception):
    """One request failed. The fields are those of `Failure`, but secrets are not masked yet.

    `transient` says that trying again later may succeed. `status` is the HTTP status, and `said` is
    the text of the server's refusal, if any. `had_begun` says that the server was seen working on
    the request, so no later error can prove that the request did not run.
    """

    def __init__(
        self,
        cause: str,
        *,
        kind: FailureKind = "protocol",
        fix: str | None = None,
        may_have_run: bool = True,
        transient: bool = False,
        status: int | None = None,
        exit_code: int | None = None,
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.kind = kind
        self.fix = fix
        self.may_have_run = may_have_run
        self.transient = transient
        self.status = status
        self.exit_code = exit_code
        self.retry_after: float | None = None
        self.said = ""
        self.had_begun = False

    def __str__(self) -> str:
        return self.cause

    def for_request(self, *, may_have_run: bool) -> "Fault":
        """Return a copy for one request to raise, since many share a connection's fault."""
        fault = self._copy(type(self))
        fault.may_have_run = may_have_run
        return fault

    def without_traceback(self: F) -> F:
        """Return a copy that refers to no frame and no other exception."""
        return self._copy(type(self))

    def as_drop(self) -> "ConnectionLost":
        """Return this fault as one that ends the whole connection."""
        return self if isinstance(self, ConnectionLost) else self._copy(ConnectionLost)

    def as_own(self) -> "Fault":
        """Return this fault as one that fails only its own request."""
        return self._copy(Fault) if isinstance(self, Unreachable) else self

    def _copy(self, cls: type[F]) -> F:
        fault = cls.__new__(cls, *self.args)
        vars(fault).update(vars(self))
        return fault

    def report(self, redact: Callable[[str], str], stderr: str = "", stdout: str = "") -> Failure:
        """Return the `Failure` for the user, with secrets masked and long text shortened.

        Masking comes first, because a secret that was cut in half would no longer be recognised.
        """
        return Failure(
            kind=self.kind,
            cause=redact(self.cause[: 64 * MAX_CAUSE])[:MAX_CAUSE],
            fix=self.fix and redact(self.fix),
            http_status=self.status,
            exit_code=self.exit_code,
            code=getattr(self, "code", None),
            data=_masked(getattr(self, "data", None), redact),
            retry_after=self.retry_after,
            stderr=_end_of(redact(stderr)),
            stdout=_end_of(redact(stdout)),
        )


class ErrorReply(Fault):
    """A JSON-RPC error that the server sent, or that is to be sent to the server."""

    def __init__(self, message: str, code: int, data: Any = None) -> None:
        super().__init__(message, kind="error-reply")
        self.code = code
        self.data = data
        self.said = message


class Silence(Fault):
    """Neither a reply nor progress came within the idle timeout."""


class Broken(Fault):
    """A request's own TCP connection failed after the request had begun to leave."""


class SessionExpired(Fault):
    """The server has forgotten our session, and so did not run the request."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause, kind="session-expired", may_have_run=False, transient=True)


class ConnectionLost(Fault):
    """The connection is gone, or could not be made."""

    def __init__(self, cause: str, *, kind: FailureKind = "disconnected", **fields: Any) -> None:
        super().__init__(cause, kind=kind, **fields)


class Unreachable(ConnectionLost):
    """A TCP connection could not be made, or its TLS or proxy could not be set up."""


class AuthNeeded(ConnectionLost):
    """The server wants credentials that we do not have."""

    def __init__(self, cause: str, challenge: str | None, status: int = 401) -> None:
        super().__init__(cause, kind="auth", may_have_run=False, status=status)
        self.challenge = challenge


def too_large(limit: int) -> Fault:
    cause = f"it sent a message over the limit of {limit} bytes (max_message_size)"
    return Fault(cause, kind="too-large")


def _end_of(output: str) -> str:
    return output if len(output) <= MAX_OUTPUT else f"...{output[-MAX_OUTPUT:]}"


def _masked(value: Any, redact: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {redact(key): _masked(item, redact) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, redact) for item in value]
    return redact(value) if isinstance(value, str) else value
