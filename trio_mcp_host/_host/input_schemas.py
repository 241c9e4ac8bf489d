"""This module turns the `input_schema` of an in-process tool into JSON Schema.

A JSON Schema is used as it is. A `TypedDict`, or a dict of names to types, goes through pydantic.
"""

from collections.abc import Mapping
from types import UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    NotRequired,
    Required,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

import pydantic
from typing_extensions import ReadOnly, TypedDict, is_typeddict

from .._errors import ConfigError
from .._json import JsonObject

_typed_dict: Any = TypedDict
_JSON_TYPES = ("string", "integer", "number", "boolean", "array", "object")


def json_schema_for(tool: str, given: type | Mapping[str, Any]) -> JsonObject:
    """Return the JSON Schema of a tool's parameters. Raises `ConfigError` if there is none."""
    if isinstance(given, Mapping) and given.get("type") == "object":
        return dict(given)
    try:
        if isinstance(given, Mapping):
            kind = _typed_dict("Arguments", {name: _parameter(given[name]) for name in given})
        else:
            kind = _for_pydantic(given)
        schema = pydantic.TypeAdapter(kind).json_schema(schema_generator=_CompactSchemaGenerator)
        if schema.get("type", "object") != "object":
            raise TypeError("it must describe an object, such as {'text': str}")
    except (TypeError, NameError, RuntimeError) as error:  # Pydantic's own, and RecursionError.
        reason = str(error).partition("\n")[0].partition(". Set")[0]
        raise ConfigError(f"tool {tool!r}: its input_schema is not usable: {reason}") from None
    schema.pop("title", None)
    return schema


def _parameter(given: object) -> Any:
    """Convert one value of a dict of parameters: a type, a JSON Schema or a JSON type's name."""
    if isinstance(given, Mapping):
        return Annotated[Any, pydantic.WithJsonSchema(dict(given))]
    if given in _JSON_TYPES:
        return _parameter({"type": given})
    if isinstance(given, str | list):
        raise TypeError(f"{given!r} is not a type, and a JSON Schema needs 'type': 'object'")
    return _for_pydantic(given)


def _for_pydantic(kind: Any) -> Any:
    """Rewrite a type so that pydantic reads it as its author meant it.

    The text in `Annotated[str, "text"]` becomes a description. A `typing.TypedDict`, which pydantic
    refuses on Python 3.11, is copied to the one from `typing_extensions`.
    """
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        notes = (pydantic.Field(description=n) if isinstance(n, str) else n for n in arguments[1:])
        return Annotated[_for_pydantic(arguments[0]), *notes]
    if origin in (Required, NotRequired, ReadOnly):
        return _for_pydantic(arguments[0])
    if is_typeddict(kind):
        hints = get_type_hints(kind, include_extras=True)
        fields = {name: _field(hints[name], name in kind.__required_keys__) for name in hints}
        return _typed_dict(kind.__name__, fields)
    if arguments and origin is not Literal:
        generic: Any = Union if origin is UnionType else origin
        return generic[tuple(map(_for_pydantic, arguments))]
    return kind


def _field(hint: Any, required: bool) -> Any:
    """Convert one field of a `TypedDict`, keeping whether it is required."""
    # `__required_keys__` does not see a marker in an annotation that is a string.
    inner = hint
    while (marker := get_origin(inner)) in (Annotated, ReadOnly):
        inner = get_args(inner)[0]
    optional = marker is NotRequired or not (required or marker is Required)
    return NotRequired[_for_pydantic(hint)] if optional else _for_pydantic(hint)


class _CompactSchemaGenerator(pydantic.json_schema.GenerateJsonSchema):
    """Generates schemas without titles, which cost tokens, and with nested objects inline.

    A model reads a nested object more reliably in place than behind a `$ref`.
    """

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def generate_inner(self, schema: Any) -> JsonObject:
        if schema.get("type") != "typed-dict" or schema["cls"].__module__ != __name__:
            return super().generate_inner(schema)
        # `_for_pydantic` made this class for one use, so nothing else refers to it.
        inline: Any = {key: value for key, value in schema.items() if key != "ref"}
        return {k: v for k, v in super().generate_inner(inline).items() if k != "title"}
