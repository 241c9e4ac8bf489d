"""This module defines `Failure`, which says as data why a call or a server failed."""

from typing import Any, Literal, TypeAlias

import attrs

FailureKind: TypeAlias = Literal[
    # Before there is a connection.
    "bad-config",  # The server's entry cannot be used.
    "command-not-found",
    "cwd-not-found",
    "spawn-failed",  # The system would not run the command.
    "sandbox",  # It must run in a sandbox, and that could not be made.
    "connection-refused",
    "unreachable",  # Its name does not resolve, or no route leads to it.
    "certificate",  # Its TLS certificate was refused.
    "tls",  # The TLS handshake failed in another way.
    "proxy",  # The proxy refused, or could not reach the server.
    "redirect",  # To a place where our credentials may not go, or in a loop.
    # The server answered.
    "auth",  # Credentials were refused, or could not be had.
    "http-error",
    "error-reply",  # A JSON-RPC error.
    "session-expired",
    "protocol",  # What it sent is not MCP as we know it.
    "too-large",
    # The server did not answer.
    "exited",
    "disconnected",
    "timeout",
    "idle-timeout",
    # The cause is on our side.
    "bad-request",  # The request cannot be sent as it is.
    "blocked",  # By a `PreToolUse` hook.
    "closed",  # The server was disabled, removed or reconnected, or the host was stopped.
]


@attrs.frozen(kw_only=True)
class Failure:
    """Why a call or a server failed, with secrets masked.

    Programs should decide by the fields. `str(failure)` is for people, and its wording may change.

    Attributes:
        kind: The kind of cause, such as "command-not-found", "exited" or "timeout". Later releases
            may add kinds, so treat an unknown kind as a general failure.
        cause: A clause about the server, such as "it exited with code 1".
        fix: What to do about it, if that is clear.
        http_status: The status of the server's HTTP response.
        exit_code: The process's exit code. It is negative for a signal, as in `subprocess`.
        code: The code of a JSON-RPC error.
        data: The data of that error.
        retry_after: The seconds that the server asked the host to wait.
        stderr: The end of the process's stderr. It may quote any user's call.
        stdout: The end of what the process wrote to stdout that was not MCP.
    """

    kind: FailureKind
    cause: str
    fix: str | None = None
    http_status: int | None = None
    exit_code: int | None = None
    code: int | None = None
    data: Any = attrs.field(default=None, hash=False)
    retry_after: float | None = None
    stderr: str = ""
    stdout: str = ""

    def __str__(self) -> str:
        text = self.cause
        if self.retry_after:
            text += f"; it asks for a wait of {self.retry_after:.0f} s (Retry-After)"
        if self.fix:
            text += f"; {self.fix}"
        if self.stderr:
            return f"{text}. Its stderr ends:\n{self.stderr}"
        return f"{text}. Its output ends:\n{self.stdout}" if self.stdout else text
