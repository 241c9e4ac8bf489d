"""This module reads and writes strict JSON, without the NaN and Infinity that Python allows."""

import json
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]
# The marker for the `[DONE]` that ends a Chat Completions stream. Compare it with `is`.
DONE: Json = {}

_strict = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=dict)


def to_json(value: object) -> str:
    """Encode a value. NaN becomes `null`, so that one bad schema cannot fail every request."""
    try:
        return _strict.encode(value)
    except ValueError:
        lenient = json.dumps(value, default=dict)
        return _strict.encode(json.loads(lenient, parse_constant=lambda _: None))


def parse_arguments(text: str) -> Json | None:
    """A call's arguments, or `None` if they are not a JSON object."""
    try:
        arguments = json.loads(text)
        _strict.encode(arguments)  # Rejects NaN and 1e999, which Python reads and servers do not.
    except (ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) else None
