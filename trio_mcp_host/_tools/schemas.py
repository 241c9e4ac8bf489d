"""Input schemas as the model APIs take them. One bad schema would get a whole request refused."""

import itertools
import logging
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import attrs
import pydantic_core

from .info import ToolInfo

logger = logging.getLogger("trio_mcp_host")

Schema: TypeAlias = dict[str, Any]

MAX_SIZE = 100_000  # Bytes: as much as a whole result may be.
MAX_OUTLINED = 200
MAX_FORMS = 32
MAX_DEPTH = 32
MAX_DESCRIPTION = 4096
_LEGAL_KEY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_TYPE_SYNONYMS = {
    "dict": "object",
    "list": "array",
    "str": "string",
    "float": "number",
    "int": "integer",
    "bool": "boolean",
}
_BRANCHES = ("anyOf", "oneOf", "allOf")
_SCHEMA_LISTS = (*_BRANCHES, "prefixItems")
_ONE_SCHEMA = frozenset(
    {"items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else"}
)
_SCHEMA_MAPS = frozenset({"properties", "patternProperties", "$defs", "definitions"})


def _is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_plain(value: object, depth: int = 0) -> bool:
    if isinstance(value, list | dict):
        inner = value.values() if isinstance(value, dict) else value
        return depth < MAX_DEPTH and all(_is_plain(item, depth + 1) for item in inner)
    return not isinstance(value, float) or math.isfinite(value)


def _each(keywords: str, check: Callable[[Any], bool]) -> dict[str, Callable[[Any], bool]]:
    return dict.fromkeys(keywords.split(), check)


# The keywords that hold plain values. Those that are not here tell a model nothing.
_VALUES = {
    **_each("title description format pattern $ref", lambda v: isinstance(v, str)),
    **_each("contentEncoding contentMediaType", lambda v: isinstance(v, str)),
    **_each("minimum maximum exclusiveMinimum exclusiveMaximum", _is_number),
    **_each("multipleOf", lambda v: _is_number(v) and v > 0),
    **_each("minLength maxLength minItems maxItems", lambda v: type(v) is int and v >= 0),
    **_each("minProperties maxProperties", lambda v: type(v) is int and v >= 0),
    **_each("uniqueItems deprecated", lambda v: isinstance(v, bool)),
    **_each("enum examples", lambda v: isinstance(v, list) and bool(v) and _is_plain(v)),
    **_each("const default", _is_plain),
}


@attrs.frozen
class Definition:
    """A tool as a model is shown it, and the way back from the arguments that it then writes."""

    wire: Mapping[str, Any]
    _original_keys: Mapping[str, str]

    def restore(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {self._original_keys.get(key, key): value for key, value in arguments.items()}


def define(tool: ToolInfo) -> Definition:
    schema = _flatten(_clean(_within_size(tool), 0))
    legal = _legal_keys(list(schema["properties"]))
    schema["properties"] = {legal[key]: value for key, value in schema["properties"].items()}
    if "required" in schema:
        schema["required"] = [legal[key] for key in schema["required"]]
    _drop_dangling_references(schema, schema)
    wire = {
        "name": tool.name,
        "description": (tool.description or tool.title or tool.tool)[:MAX_DESCRIPTION],
        "input_schema": schema,
    }
    return Definition(wire, {new: old for old, new in legal.items() if new != old})


def _within_size(tool: ToolInfo) -> Mapping[str, Any]:
    """Once found, a huge schema would stay in every request. Its outline takes its place."""
    schema = tool.input_schema
    if len(pydantic_core.to_json(schema)) <= MAX_SIZE:
        return schema
    logger.warning(
        "%s has a schema of over %d bytes; the model gets an outline", tool.name, MAX_SIZE
    )
    properties = schema.get("properties")
    outline = {}
    for name, inner in itertools.islice(_as_mapping(properties).items(), MAX_OUTLINED):
        fields = _as_mapping(inner)
        about = str(fields.get("description", ""))[:200]
        outline[name[:200]] = {"type": fields.get("type"), "description": about}
    return {"properties": outline, "required": schema.get("required")}


def _as_mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _clean(node: object, depth: int) -> Schema:
    """Valid JSON Schema 2020-12, out of older drafts, OpenAPI and mistakes."""
    if isinstance(node, str):
        node = {"type": node}
    if not isinstance(node, Mapping) or depth > MAX_DEPTH:
        return {}
    schema: Schema = {}
    for key, value in node.items():
        if key == "type":
            if types := _clean_types(value):
                schema[key] = types[0] if len(types) == 1 else types
        elif key in _SCHEMA_MAPS and isinstance(value, Mapping):
            schema[key] = {name: _clean(inner, depth + 1) for name, inner in value.items()}
        elif key in (*_SCHEMA_LISTS, "items") and isinstance(value, list):
            if value:
                schema["prefixItems" if key == "items" else key] = [
                    _clean(inner, depth + 1) for inner in value
                ]
        elif key in _ONE_SCHEMA:
            schema[key] = value if isinstance(value, bool) else _clean(value, depth + 1)
        elif key == "required" and isinstance(value, list):
            schema[key] = list(dict.fromkeys(name for name in value if isinstance(name, str)))
        elif key in _VALUES and _VALUES[key](value):
            schema[key] = value
    if "properties" in schema:  # Draft 3 marks the property itself.
        given = node["properties"].items()
        marked = [k for k, v in given if isinstance(v, Mapping) and v.get("required") is True]
        if marked:
            schema["required"] = list(dict.fromkeys([*schema.get("required", ()), *marked]))
    types = _clean_types(schema.get("type"))
    if "array" in types and not isinstance(schema.get("items"), dict):
        schema["items"] = {}  # OpenAI insists.
    return schema


def _clean_types(value: object) -> list[str]:
    names = (str(name).lower() for name in (value if isinstance(value, list) else [value]))
    known = (_TYPE_SYNONYMS.get(name, name) for name in names)
    return list(dict.fromkeys(name for name in known if name in _TYPES))


def _resolve(reference: str, root: Schema) -> Schema | None:
    """The schema that a local reference points at. Pointing at anything else, it dangles."""
    first, *path = (part.replace("~1", "/").replace("~0", "~") for part in reference.split("/"))
    parts = iter(path)
    node: Any = root
    try:
        for keyword in parts:
            node = node[keyword]
            if keyword in _SCHEMA_MAPS:
                node = node[next(parts)]
            elif isinstance(node, list) and keyword in _SCHEMA_LISTS:
                node = node[int(next(parts))]
            elif keyword not in _ONE_SCHEMA:
                return None
    except (LookupError, TypeError, ValueError, StopIteration):
        return None
    return node if first == "#" and isinstance(node, dict) else None


def _flatten(root: Schema) -> Schema:
    """The top must be one plain object, so alternatives are merged. The server still checks."""
    properties: dict[str, list[Schema]] = {}
    seen: set[int] = set()

    def merge(node: Schema | None, depth: int) -> set[str]:
        """Gather the properties, and return those that every alternative requires."""
        if node is None or id(node) in seen or depth > MAX_DEPTH:
            return set()
        seen.add(id(node))
        for name, inner in node.get("properties", {}).items():
            forms = properties.setdefault(name, [])
            if len(forms) < MAX_FORMS and inner not in forms:
                forms.append(inner)
        required = set(node.get("required", ()))
        if "$ref" in node:
            required |= merge(_resolve(node["$ref"], root), depth + 1)
        for keyword in _BRANCHES:
            if parts := [merge(part, depth + 1) for part in node.get(keyword, ())]:
                required |= set.union(*parts) if keyword == "allOf" else set.intersection(*parts)
        return required

    required = merge(root, 0)
    kept = ("description", "additionalProperties", "$defs", "definitions")
    schema: Schema = {"type": "object", **{key: root[key] for key in kept if key in root}}
    schema["properties"] = {
        name: forms[0] if len(forms) == 1 else {"anyOf": forms}
        for name, forms in properties.items()
    }
    if required:
        schema["required"] = [name for name in properties if name in required]
    return schema


def _drop_dangling_references(node: object, root: Schema) -> None:
    if isinstance(node, dict):
        if "$ref" in node and _resolve(node["$ref"], root) is None:
            del node["$ref"]
        for key, value in node.items():
            if key in _SCHEMA_MAPS or key in _SCHEMA_LISTS:
                for inner in value.values() if isinstance(value, dict) else value:
                    _drop_dangling_references(inner, root)
            elif key in _ONE_SCHEMA:
                _drop_dangling_references(value, root)


def _legal_keys(keys: list[str]) -> dict[str, str]:
    """Anthropic's API refuses parameters such as `$filter` or `ids[]`."""
    legal = {key: key for key in keys if _LEGAL_KEY.fullmatch(key)}
    taken = set(legal)
    for number, key in enumerate(keys):
        if key not in legal:
            name = stem = re.sub(r"[^a-zA-Z0-9_.-]", "_", key)[:50] or "_"
            while name in taken:
                name = f"{stem}_{number}"
                number += 1
            legal[key] = name
            taken.add(name)
    return legal
