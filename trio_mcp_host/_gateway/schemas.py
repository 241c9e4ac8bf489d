"""This module mends tools' schemas, so that no client or model API refuses them.

Clients send every tool's input schema with each request to their model, and the API refuses the
whole request if one schema is not valid JSON Schema 2020-12. Some clients also compile every output
schema when they list the tools. So a mistake with one clear meaning is corrected, such as `"type":
"int"` or an older draft's tuple. Any other invalid keyword is left out, as is a `pattern` in
Python's own syntax. That loses no safety, since the server still checks its arguments.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from .._json import JsonObject
from .._tools.schemas import named_types, resolve

MAX_DEPTH = 64

_ONE_SCHEMA = frozenset(
    "additionalProperties additionalItems contains contentSchema else if items not propertyNames "
    "then unevaluatedItems unevaluatedProperties".split()
)
_LIST_OF_SCHEMAS = frozenset({"allOf", "anyOf", "oneOf", "prefixItems"})
_NAMED_SCHEMAS = frozenset(
    {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
)
# Regular-expression syntax that Python has and JavaScript lacks, such as `(?P<name>`, `(?i)`, `\Z`.
_NOT_JAVASCRIPT = re.compile(r"\(\?[P#>aiLmsux]|(?<!\\)\\[AZz]")


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value % 1 == 0


def _is_names(value: object) -> bool:
    return isinstance(value, list) and len({n for n in value if isinstance(n, str)}) == len(value)


def _is(kind: type) -> Callable[[object], bool]:
    return lambda value: isinstance(value, kind)


def _matches(pattern: str) -> Callable[[object], bool]:
    return lambda value: isinstance(value, str) and bool(re.fullmatch(pattern, value))


# For each keyword that holds no schema, a test of whether its value is valid.
_CHECKS: dict[str, Callable[[Any], bool]] = {
    keyword: check
    for keywords, check in (
        ("title description format $comment $ref $dynamicRef $schema", _is(str)),
        ("contentEncoding contentMediaType", _is(str)),
        ("uniqueItems deprecated readOnly writeOnly", _is(bool)),
        ("examples", _is(list)),
        ("enum", lambda value: isinstance(value, list) and bool(value)),
        ("minimum maximum exclusiveMinimum exclusiveMaximum", _is_number),
        ("multipleOf", lambda value: _is_number(value) and value > 0),
        ("minLength maxLength minItems maxItems minProperties maxProperties", _is_count),
        ("minContains maxContains", _is_count),
        ("pattern", lambda value: isinstance(value, str) and not _NOT_JAVASCRIPT.search(value)),
        ("$id", _matches(r"[^#]*#?")),
        ("$anchor $dynamicAnchor", _matches(r"[A-Za-z_][-A-Za-z0-9._]*")),
        ("dependentRequired", lambda v: isinstance(v, dict) and all(map(_is_names, v.values()))),
    )
    for keyword in keywords.split()
}


def input_schema(given: Mapping[str, Any]) -> JsonObject:
    return _of_an_object(_Mender(None).mend(given, 0))


def output_schema(given: Mapping[str, Any]) -> JsonObject:
    """As `input_schema`, but any type is allowed, and a `$ref` that leads nowhere is dropped."""
    schema = _Mender(given).mend(given, 0)
    return _of_an_object(schema) if schema.get("type") == "object" else schema


def _of_an_object(schema: JsonObject) -> JsonObject:
    """Meet MCP's own demands: the type `object` at the top, and an object for each property."""
    if "properties" in schema:
        schema["properties"] = {
            name: inner if isinstance(inner, dict) else {} if inner else {"not": {}}
            for name, inner in schema["properties"].items()
        }
    return schema | {"type": "object"}


class _Mender:
    """Copies a schema recursively, and keeps only what is valid."""

    def __init__(self, root: Mapping[str, Any] | None) -> None:
        self._root = root  # If given, a `$ref` that does not resolve in this is left out.

    def mend(self, given: Mapping[str, Any], depth: int) -> JsonObject:
        """Return a copy of a schema in which each malformed keyword is corrected or left out."""
        node: JsonObject = {}
        for key, value in _in_current_terms(given).items():
            if key == "type":
                if types := named_types(value):
                    node[key] = types if isinstance(value, list) else types[0]
            elif key == "required":
                if not isinstance(value, bool):
                    names = value if isinstance(value, list) else ()
                    node[key] = list(dict.fromkeys(n for n in names if isinstance(n, str)))
            elif key in _ONE_SCHEMA:
                node[key] = self._inner(value, depth)
            elif key in _LIST_OF_SCHEMAS:
                if isinstance(value, list) and value:
                    node[key] = [self._inner(inner, depth) for inner in value]
            elif key in _NAMED_SCHEMAS:
                named = value.items() if isinstance(value, Mapping) else ()
                node[key] = {name: self._inner(inner, depth) for name, inner in named}
            elif key == "dependencies":
                named = value.items() if isinstance(value, Mapping) else ()
                node[key] = {k: v if _is_names(v) else self._inner(v, depth) for k, v in named}
            elif key not in _CHECKS or _CHECKS[key](value):
                node[key] = value
        if "not" in node and node["not"] != given["not"]:
            del node["not"]  # A `not` that has lost a keyword would reject more values than before.
        if self._root and node.get("$ref", "").startswith("#/"):
            if resolve(node["$ref"], self._root) is None:
                del node["$ref"]
        if "type" in node and "array" in named_types(node["type"]):
            # OpenAI's API and VS Code refuse an array without `items`.
            node.setdefault("items", {})
        return node

    def _inner(self, given: object, depth: int) -> JsonObject | bool:
        if isinstance(given, bool):
            return given
        if isinstance(given, Mapping) and depth < MAX_DEPTH:
            return self.mend(given, depth + 1)
        return {}


def _in_current_terms(given: Mapping[str, Any]) -> JsonObject:
    """Translate the forms of older drafts into 2020-12, at the top level of `given` only."""
    node = dict(given)
    if isinstance(node.get("items"), list):  # A tuple.
        node["prefixItems"], node["items"] = node["items"], {}
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if node.get(exclusive) is True and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(properties := node.get("properties"), Mapping):
        inners = ((k, v) for k, v in properties.items() if isinstance(v, Mapping))
        if marked := [name for name, inner in inners if inner.get("required") is True]:
            listed = node.get("required")
            node["required"] = [*(listed if isinstance(listed, list) else ()), *marked]
    return node
