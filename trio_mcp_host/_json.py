"""This module turns an application's values into plain JSON, and text into valid UTF-8."""

import math
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

JsonObject: TypeAlias = dict[str, Any]

_IMMUTABLE_JSON_TYPES = frozenset({str, int, bool, type(None)})
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def to_utf8(text: str) -> bytes:
    """Encode text, with U+FFFD in place of any lone surrogate.

    Python's `errors="replace"` would write `?`, which a tool may read as a wildcard.
    """
    try:
        return text.encode()
    except UnicodeEncodeError:
        return _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text).encode()


def as_json(value: object) -> Any:
    """A copy of `value` that holds only JSON, so that its owner can no longer change it.

    Dates, models, sets and generators are converted as pydantic converts them, and NaN becomes
    `null`. Raises `ValueError` for a value that has no JSON form.
    """
    try:
        return _copy(value)
    except RecursionError:
        raise ValueError("it is nested too deeply, or contains itself") from None
    except TypeError as error:
        raise ValueError(error) from None


def _copy(value: Any) -> Any:
    kind = type(value)
    if kind in _IMMUTABLE_JSON_TYPES:
        return value
    if kind is dict or isinstance(value, Mapping):
        copy = {}
        for key, inner in value.items():
            is_plain = type(inner) in _IMMUTABLE_JSON_TYPES
            copy[key if type(key) is str else _key(key)] = inner if is_plain else _copy(inner)
        return copy
    if kind is list or kind is tuple:
        return [_copy(inner) for inner in value]
    if kind is float:
        return value if math.isfinite(value) else None
    import pydantic_core  # Imported late: most values are plain already.

    return pydantic_core.to_jsonable_python(value, inf_nan_mode="null")


def _key(key: object) -> str:
    """Convert a key that is not a string, as pydantic does."""
    import pydantic_core

    [text] = pydantic_core.to_jsonable_python({key: None})
    return str(text)
