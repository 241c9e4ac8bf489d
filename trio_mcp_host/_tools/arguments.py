"""Corrects a model's arguments where they are of the wrong JSON type.

Models write an object as a string of JSON, a number in quotes, or `null` for an argument that they
mean to leave out. A value is changed only if the schema refuses its type and the value has one
clear meaning. Anything else goes to the server unchanged, and the model gets the server's error.

Leaving an argument out can widen a call: without `owner`, a delete may take everybody's rows. So a
`null` is dropped only with `drop_nulls`, which is set for read-only tools.

The schemas here are those that `schemas.define` makes, so they have few keywords and no `$ref`.

A *form* is one alternative of a schema: a branch of its `anyOf`, or else the schema itself. A
*reading* is a value that the model may have meant, such as `5` for `"5"`.
"""

import json
import re
from collections.abc import Iterator, Mapping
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
    """Return `value` with the JSON types that `schema` asks for. `value` itself is not changed."""
    for reading in _readings(value):
        if forms := _forms_for(reading, schema):
            # If the schema's alternatives would correct the parts differently, leave them alone.
            first, *others = (_mend_parts(reading, form, drop_nulls) for form in forms)
            return first if all(other == first for other in others) else reading
    # A single item may have been given where the schema wants a list.
    if _is_one_item(value):
        for form in _forms_for([], schema):
            item = mend(value, form["items"], drop_nulls=drop_nulls)
            if _forms_for(item, form["items"]):
                return [item]
    return value


def read_exactly(text: str) -> Any:
    """Parse JSON. Raises `ValueError` if the value could not be sent on without a change."""
    try:
        value = json.loads(text, parse_float=_exact_float)
        # `loads` accepts NaN and lone surrogates, which cannot be sent. This line refuses them.
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (RecursionError, ArithmeticError):
        raise ValueError("it is nested too deeply, or has a number out of range") from None
    return value


def _exact_float(text: str) -> float:
    from decimal import Decimal  # Imported late: few models write a number as a string.

    if Decimal(repr(number := float(text))) != Decimal(text):
        raise ValueError(f"{text[:40]} would be rounded")
    return number


def _readings(value: Any) -> Iterator[Any]:
    """Yield `value`, and then the values of other types that the model may have meant by it."""
    yield value
    if isinstance(value, str):
        try:
            value = read_exactly(value.lower() if value in ("True", "False") else value)
        except ValueError:
            return
        yield value
    # This includes a boolean. It leaves out a float, since the version 1.10 would become "1.1".
    elif isinstance(value, int):
        yield json.dumps(value)
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        yield int(value)


def _is_one_item(value: object) -> bool:
    """Whether it is safe to wrap `value` in a list. "a, b" or "ls -l" might mean several items."""
    return bool(_ONE_WORD.fullmatch(value)) if isinstance(value, str) else value is not None


def _forms_for(value: object, schema: Schema) -> list[Schema]:
    """Return those of the schema's alternatives that accept a value of this type."""
    if "anyOf" in schema:
        forms = [form for inner in schema["anyOf"] for form in _forms_for(value, inner)]
        if isinstance(value, dict):
            return [form for form in forms if _could_describe(form, value)] or forms
        return forms
    kind = json_type(value)
    wanted = schema.get("type", kind)
    return [schema] if wanted == kind or (wanted, kind) == ("number", "integer") else []


def _could_describe(form: Schema, value: dict[str, Any]) -> bool:
    """Whether `value` has the keys that `form` requires, and fits its string `enum` fields.

    A field such as `kind` usually tells which alternative of a union an object is.
    """
    return all(name in value for name in form.get("required", ())) and all(
        value[name] in inner["enum"]
        for name, inner in form.get("properties", {}).items()
        if "enum" in inner and isinstance(value.get(name), str)
    )


def _mend_parts(value: Any, form: Schema, drop_nulls: bool) -> Any:
    """Correct the items of a list or the fields of an object. `form` has no alternatives."""
    if isinstance(value, list) and form.get("items"):
        return [mend(item, form["items"], drop_nulls=drop_nulls) for item in value]
    if not isinstance(value, dict):
        return value
    properties, others = form.get("properties", {}), form.get("additionalProperties")
    mended = {}
    for name, given in value.items():
        schema = properties.get(name, others if isinstance(others, Mapping) else {})
        means_absent = given is None and name in properties and not _forms_for(None, schema)
        is_dropped = drop_nulls and means_absent and name not in form.get("required", ())
        if not is_dropped:
            mended[name] = mend(given, schema, drop_nulls=drop_nulls)
    return mended
