"""JSON as the model APIs take it, which is stricter than Python's."""

import json
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]
# Stands for the `[DONE]` that ends a stream of Chat Completions.
DONE: Json = {}

_strict = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=dict)


def to_json(value: object) -> str:
    """One NaN in a tool's schema must not cost the conversation, so it becomes `null`."""
    try:
        return _strict.encode(value)
    except ValueError:
        lenient = json.dumps(value, default=dict)
        return _strict.encode(json.loads(lenient, parse_constant=lambda _: None))


def parse_arguments(text: str) -> Json | None:
    """A call's arguments, or `None` if they are not a JSON object."""
    try:
        arguments = json.loads(text)
        _strict.encode(arguments)  # Python reads NaN and 1e999, which no server could.
    except (ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) else None
