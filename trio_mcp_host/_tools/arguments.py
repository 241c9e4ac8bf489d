"""Mending a model's arguments where they are of the wrong JSON type.

Models write an object as a string of JSON, a number in quotes, or `null` for what they mean to
leave out. A value is changed only if the schema refuses its type and it has one clear meaning.
Anything else goes to the server as it came, and the server's complaint goes to the model.

Leaving an argument out can widen a call, as from one owner's rows to all. So a `null` is dropped
only with `drop_nulls`, which is for tools that change nothing.

The schemas here are those that `schemas.define` makes, so they have few keywords and no `$ref`.
"""

import json
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, TypeAlias

Schema: TypeAlias = Mapping[str, Any]

_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}
_ONE_WORD = re.compile(r"[^\s,;\[\]]+")


def json_type(value: object) -> str:
    return _JSON_TYPES.get(type(value), "string")


def mend(value: Any, schema: Schema, *, drop_nulls: bool) -> Any:
    """`value` as `schema` wants it. What is passed in is never changed."""
    for reading in _readings(value):
        if forms := _forms_for(reading, schema):
            # Under alternatives that disagree, its meaning is not clear.
            first, *others = (_mend_parts(reading, form, drop_nulls) for form in forms)
            return first if all(other == first for other in others) else reading
    if _is_one_item(value):
        for form in _forms_for([], schema):
            item = mend(value, form["items"], drop_nulls=drop_nulls)
            if _forms_for(item, form["items"]):
                return [item]
    return value


def read_exactly(text: str) -> Any:
    """The JSON value in `text`. Raises `ValueError` unless it can be sent on as it was written."""
    try:
        value = json.loads(text, parse_float=_exact_float)
        # Python reads NaN and half a surrogate pair, neither of which can be sent on.
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (RecursionError, ArithmeticError):
        raise ValueError("it is nested too deeply, or has a number out of range") from None
    return value


def _exact_float(text: str) -> float:
    if Decimal(repr(number := float(text))) != Decimal(text):
        raise ValueError(f"{text[:40]} would be rounded")
    return number


def _readings(value: Any) -> Iterator[Any]:
    """What a value may stand for, the likeliest first."""
    yield value
    if isinstance(value, str):
        try:
            value = read_exactly(value.lower() if value in ("True", "False") else value)
        except ValueError:
            return
        yield value
    elif isinstance(value, int):  # Not a float: 1.10 has lost a digit by now.
        yield json.dumps(value)
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        yield int(value)


def _is_one_item(value: object) -> bool:
    """A string such as "a, b" or "ls -l" could be meant as one item or as several."""
    return bool(_ONE_WORD.fullmatch(value)) if isinstance(value, str) else value is not None


def _forms_for(value: object, schema: Schema) -> list[Schema]:
    """Those of the schema's alternatives that take a value of this type."""
    if "anyOf" in schema:
        forms = [form for inner in schema["anyOf"] for form in _forms_for(value, inner)]
        if isinstance(value, dict):
            return [form for form in forms if _could_describe(form, value)] or forms
        return forms
    kind = json_type(value)
    wanted = schema.get("type", kind)
    return [schema] if wanted == kind or (wanted, kind) == ("number", "integer") else []


def _could_describe(form: Schema, value: dict[str, Any]) -> bool:
    """Alternative objects are told apart by what they require, or by a tag such as `kind`."""
    return all(name in value for name in form.get("required", ())) and all(
        value[name] in inner["enum"]
        for name, inner in form.get("properties", {}).items()
        if "enum" in inner and isinstance(value.get(name), str)
    )


def _mend_parts(value: Any, form: Schema, drop_nulls: bool) -> Any:
    if isinstance(value, list) and form.get("items"):
        return [mend(item, form["items"], drop_nulls=drop_nulls) for item in value]
    if not isinstance(value, dict):
        return value
    properties, others = form.get("properties", {}), form.get("additionalProperties")
    mended = {}
    for name, given in value.items():
        schema = properties.get(name, others if isinstance(others, Mapping) else {})
        means_absent = given is None and name in properties and not _forms_for(None, schema)
        if not (drop_nulls and means_absent) or name in form.get("required", ()):
            mended[name] = mend(given, schema, drop_nulls=drop_nulls)
    return mended
