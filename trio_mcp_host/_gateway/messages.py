"""This module reads and writes the JSON-RPC messages that the gateway exchanges with clients.

The host tolerates many mistakes of servers, because its user cannot fix those. The gateway is
strict with clients: a message that breaks JSON-RPC gets an error that says what is wrong.
"""

import json
from typing import Any, NoReturn, Protocol, TypeAlias

from .._json import JsonObject
from .._jsonrpc.codes import (
    HEADER_MISMATCH,
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    PARSE_ERROR,
    RESOURCE_NOT_FOUND,
    UNSUPPORTED_VERSION,
)
from .._jsonrpc.wire import MAX_DEPTH, is_too_deep

RequestId: TypeAlias = int | str

MAX_REQUEST_SIZE = 4 * 1024 * 1024
LAST_WORDS = 0.05  # How long a stopping gateway waits to tell a client that its subscription ends.
# When a server sends one of these codes, it is about the server's connection to the gateway. They
# are not passed on, since a client would take them to be about its own connection.
CONNECTION_ERRORS = (
    PARSE_ERROR,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    RESOURCE_NOT_FOUND,
    HEADER_MISMATCH,
    UNSUPPORTED_VERSION,
)

_JSON_TYPES: dict[type, str] = {str: "a string", dict: "an object", list: "an array"}


class Send(Protocol):
    """Sends a message to a client. `encoded` is its JSON, if the caller has that already."""

    async def __call__(self, message: JsonObject, encoded: bytes = b"", /) -> None: ...


class ProtocolError(Exception):
    """A JSON-RPC error for a client. `status` is the HTTP status if the request is refused."""

    request: RequestId | None = None  # Set by `decode`, whose caller never sees the id.

    def __init__(self, code: int, message: str, data: Any = None, *, status: int = 400) -> None:
        super().__init__(message)
        self.code = code
        self.data = data
        self.status = status

    def reply_to(self, request: RequestId | None) -> JsonObject:
        error = {"code": self.code, "message": str(self)}
        data = {} if self.data is None else {"data": self.data}
        id = self.request if request is None else request
        return {"jsonrpc": "2.0", "id": id, "error": error | data}


def too_large() -> ProtocolError:
    problem = f"The message is over the limit of {MAX_REQUEST_SIZE} bytes"
    return ProtocolError(INVALID_REQUEST, problem, status=413)


def _not_json(constant: str) -> NoReturn:
    """Refuse `NaN` and `Infinity`, which Python's decoder accepts by default."""
    raise ValueError(constant)


_DECODER = json.JSONDecoder(parse_constant=_not_json)
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


def decode(data: bytes) -> JsonObject:
    try:
        message = _DECODER.decode(text := data.decode())
    except (ValueError, RecursionError):
        raise ProtocolError(PARSE_ERROR, "The message is not JSON in UTF-8") from None
    if not isinstance(message, dict):
        raise ProtocolError(INVALID_REQUEST, "A message is one JSON object; there are no batches")
    if is_too_deep(message, text):
        error = ProtocolError(INVALID_REQUEST, f"The message is nested more than {MAX_DEPTH} deep")
        error.request = id_of(message) if "method" in message else None
        raise error
    return message


def encode(message: JsonObject) -> bytes:
    return _ENCODER.encode(message).encode()


def id_of(message: JsonObject, key: str = "id") -> RequestId | None:
    """Return the id under `key`, or None unless it is an integer or a string."""
    given = message.get(key)
    return given if type(given) in (int, str) else None


def notification(method: str, params: JsonObject) -> JsonObject:
    return {"jsonrpc": "2.0", "method": method, "params": params}


def field(params: JsonObject, key: str, kind: type, default: object = None) -> Any:
    """Return a parameter of type `kind`, or raise `ProtocolError`. Null counts as missing."""
    value = params.get(key)
    value = default if value is None else value
    if not isinstance(value, kind):
        raise ProtocolError(INVALID_PARAMS, f"{key!r} must be {_JSON_TYPES[kind]}")
    return value
