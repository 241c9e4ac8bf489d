"""This module has the types of the specification's schema, as functions that check plain JSON.

They stand in for the classes of `mcp.types`, which are slow to import. Each such reader returns a
copy that the matching class accepts, or raises `ValueError`. Unknown fields are kept, and optional
fields that are `null` are left out. As with those classes, a field may come in its Python spelling,
and a number or a boolean may come as a string.
"""

import contextlib
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from .._json import JsonObject

Reader: TypeAlias = Callable[[Any], Any]

MAX_CHOICES = 1000  # In one answer to a form. `mcp.types` refuses more.
_TRUE = (True, "true", "t", "yes", "y", "on", "1")
_FALSE = (False, "false", "f", "no", "n", "off", "0")


class Shape:
    """A reader for a JSON object, made from a reader for each required and optional field."""

    def __init__(self, required: Mapping[str, Reader], /, **optional: Reader) -> None:
        self._required = required
        self._fields = [
            (key, re.sub("([A-Z])", r"_\1", key).lower().lstrip("_"), read)
            for key, read in {**required, **optional}.items()
        ]

    def __call__(self, value: object, *, drop_invalid: bool = False) -> JsonObject:
        """Read `value`. With `drop_invalid`, an invalid optional field is left out."""
        if not isinstance(value, dict):
            raise ValueError("it lacks a valid form")
        fields = dict(value)
        for key, python_key, read in self._fields:
            source = key if key in fields else python_key
            if (given := fields.get(source)) is not None:
                try:
                    mended = read(given)
                except ValueError:
                    if source == key and not drop_invalid:
                        raise ValueError(f"it lacks a valid {key}") from None
                else:
                    del fields[source]
                    fields[key] = mended
                    continue
            if key in self._required:
                raise ValueError(f"it lacks a valid {key}")
            fields.pop(key, None)
        return fields


def _where(is_valid: Callable[[Any], bool]) -> Reader:
    def read(value: object) -> object:
        if not is_valid(value):
            raise ValueError
        return value

    return read


def _one_of(*choices: object) -> Reader:
    return _where(lambda value: value in choices)


def _either(*readers: Reader) -> Reader:
    def read(value: object) -> object:
        for reader in readers:
            with contextlib.suppress(ValueError):
                return reader(value)
        raise ValueError

    return read


def _by_type(**shapes: Reader) -> Reader:
    """Return a reader that picks one of `shapes` by the object's `type` field."""
    return lambda value: shapes[_one_of(*shapes)(_object(value).get("type"))](value)


def _list_of(read: Reader) -> Reader:
    return lambda value: list(map(read, _list(value)))


def _map_of(read: Reader) -> Reader:
    return lambda value: {key: read(inner) for key, inner in _object(value).items()}


def _number(value: object) -> float:
    number = float(value) if isinstance(value, str) else value
    if not (isinstance(number, int | float) and abs(number) < 1e308):
        raise ValueError
    return number + 0  # A boolean becomes 0 or 1.


def _integer(value: object) -> int:
    if (number := _number(value)) != int(number):
        raise ValueError
    return int(number)


def _fraction(value: object) -> float:
    if not 0 <= (number := _number(value)) <= 1:
        raise ValueError
    return number


def _boolean(value: object) -> bool:
    return _one_of(*_TRUE, *_FALSE)(value.lower() if isinstance(value, str) else value) in _TRUE


def is_form_value(value: object) -> bool:
    """Whether `value` is something that a field of an elicitation form can hold."""
    if isinstance(value, list):
        return len(value) <= MAX_CHOICES and all(isinstance(item, str) for item in value)
    return isinstance(value, str | int | float | None)


_string = _where(lambda value: isinstance(value, str))
_object = _where(lambda value: isinstance(value, dict))
_list = _where(lambda value: isinstance(value, list))
_role = _one_of("user", "assistant")

# Content

_annotations = Shape({}, audience=_list_of(_role), priority=_fraction, lastModified=_string)
_icon = Shape(
    {"src": _string}, mimeType=_string, sizes=_list_of(_string), theme=_one_of("light", "dark")
)
_ANNOTATED: dict[str, Reader] = {"annotations": _annotations, "_meta": _object}
_DESCRIBED: dict[str, Reader] = {"title": _string, "description": _string, "icons": _list_of(_icon)}

RESOURCE = Shape(
    {"name": _string, "uri": _string}, mimeType=_string, size=_integer, **_DESCRIBED, **_ANNOTATED
)
TEMPLATE = Shape(
    {"name": _string, "uriTemplate": _string}, mimeType=_string, **_DESCRIBED, **_ANNOTATED
)
_argument = Shape({"name": _string}, title=_string, description=_string, required=_boolean)
PROMPT = Shape({"name": _string}, arguments=_list_of(_argument), _meta=_object, **_DESCRIBED)
COMPLETION = Shape({"values": _list_of(_string)}, total=_integer, hasMore=_boolean)

_contents = _either(
    Shape({"uri": _string, "text": _string}, mimeType=_string, _meta=_object),
    Shape({"uri": _string, "blob": _string}, mimeType=_string, _meta=_object),
)
_binary = Shape({"data": _string, "mimeType": _string}, **_ANNOTATED)
_MEDIA = {"text": Shape({"text": _string}, **_ANNOTATED), "image": _binary, "audio": _binary}
BLOCK = _by_type(
    **_MEDIA, resource_link=RESOURCE, resource=Shape({"resource": _contents}, **_ANNOTATED)
)

# Questions, and their answers

_ANY_QUESTION: dict[str, Reader] = {
    "_meta": Shape({}, progressToken=_either(_string, _integer)),
    "task": Shape({}, ttl=_integer),
}
FORM_QUESTION = Shape(
    {"message": _string, "requestedSchema": _object}, mode=_one_of("form"), **_ANY_QUESTION
)
URL_QUESTION = Shape(
    {"message": _string, "url": _string},
    mode=_one_of("url"),
    elicitationId=_string,
    **_ANY_QUESTION,
)
FORM_FIELDS = _map_of(_object)
ELICITATION_ANSWER = Shape(
    {"action": _one_of("accept", "decline", "cancel")},
    content=_map_of(_where(is_form_value)),
    _meta=_object,
)

_sampled = _by_type(
    **_MEDIA,
    tool_use=Shape({"name": _string, "id": _string, "input": _object}, _meta=_object),
    tool_result=Shape(
        {"toolUseId": _string}, content=_list_of(BLOCK), isError=_boolean, _meta=_object
    ),
)
_message = Shape({"role": _role, "content": _either(_sampled, _list_of(_sampled))}, _meta=_object)
SAMPLING_QUESTION = Shape(
    {"messages": _list_of(_message), "maxTokens": _integer},
    modelPreferences=Shape(
        {},
        hints=_list_of(Shape({}, name=_string)),
        costPriority=_number,
        speedPriority=_number,
        intelligencePriority=_number,
    ),
    systemPrompt=_string,
    includeContext=_one_of("none", "thisServer", "allServers"),
    temperature=_number,
    stopSequences=_list_of(_string),
    metadata=_object,
    tools=_list,
    toolChoice=_object,
    **_ANY_QUESTION,
)
SAMPLING_ANSWER = Shape(
    {"role": _role, "content": _by_type(**_MEDIA), "model": _string},
    stopReason=_string,
    _meta=_object,
)
