"""Rewrites a tool's input schema into the subset of JSON Schema that all model APIs accept.

One unsupported keyword gets the whole request refused, and each API refuses different keywords.
OpenAI refuses a `pattern` with lookaround. llama.cpp compiles a schema to a grammar, which fails on
an unanchored `pattern` or a large `maxLength`. Gemini refuses `$ref`, `prefixItems` and most
formats, and Moonshot a `type` beside `anyOf`. We cannot adapt to each API, because a model gateway
hides which API is behind it, and a definition cannot be changed once a model has seen it.

So only the shape of the arguments is sent as keywords: `type`, `properties`, `required`,
`additionalProperties`, `items`, `anyOf` and an `enum` of strings. Every other constraint is
appended to the `description` as JSON, where the model can still read it. The code calls those
constraints "notes". The server checks the arguments against its own, complete schema.
"""

import contextlib
import itertools
import json
import logging
import re
import urllib.parse
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import attrs

from .arguments import json_type, mend
from .info import ToolInfo

logger = logging.getLogger("trio_mcp_host")

Schema: TypeAlias = dict[str, Any]

MAX_SIZE = 100_000  # Characters in a rewritten schema: about the default limit for a result.
MAX_OUTLINED = 200  # In an outline: the most parameters, and characters of each description.
MAX_ALTERNATIVES = 32  # For one parameter, when alternative objects are merged.
MAX_DEPTH = 32
MAX_DESCRIPTION = 4096
_NODE_SIZE = 32  # Characters counted for each subschema, in addition to its own text.

_LEGAL_KEY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_TYPES = ("string", "number", "integer", "boolean", "object", "array", "null")
_TYPE_SYNONYMS = {
    "dict": "object",
    "list": "array",
    "str": "string",
    "float": "number",
    "int": "integer",
    "bool": "boolean",
}
# Keywords beside an `anyOf` that apply to each of its alternatives.
_SHAPE = ("type", "items", "enum", "const", "additionalProperties")
# Keywords that become notes. Keywords that are neither shape nor notes are dropped.
_NOTE_KEYWORDS = """
    format pattern minLength maxLength contentEncoding contentMediaType
    minimum maximum exclusiveMinimum exclusiveMaximum multipleOf
    minItems maxItems uniqueItems contains minContains maxContains
    minProperties maxProperties propertyNames patternProperties dependentRequired
    not if then else default examples deprecated
""".split()
# Values that are not worth a note. Zod gives every integer these bounds, and every record this
# `propertyNames`.
_UNINFORMATIVE = (None, 2**53 - 1, 1 - 2**53, {"type": "string"})


@attrs.frozen
class Definition:
    """A tool's definition for a model, and the means to convert the model's arguments back.

    `wire` has the `name`, `description` and `input_schema` that go in a request.
    """

    wire: Mapping[str, Any]
    _original_keys: Mapping[str, str]
    _read_only: bool

    def restore(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments under the server's own names, and with the types that it wants."""
        mended = mend(dict(arguments), self.wire["input_schema"], drop_nulls=self._read_only)
        return {self._original_keys.get(key, key): value for key, value in mended.items()}


def define(tool: ToolInfo) -> Definition:
    """Make the definition of `tool` that a model gets."""
    schema = _within_size(tool)
    legal = _legal_keys(list(schema["properties"]))
    schema["properties"] = {legal[key]: value for key, value in schema["properties"].items()}
    if "required" in schema:
        schema["required"] = [legal[key] for key in schema["required"]]
    wire = {
        "name": tool.name,
        "description": (tool.description or tool.title or tool.tool)[:MAX_DESCRIPTION],
        "input_schema": schema,
    }
    return Definition(wire, {new: old for old, new in legal.items() if new != old}, tool.read_only)


def _within_size(tool: ToolInfo) -> Schema:
    """Rewrite the schema in the fullest form that fits `MAX_SIZE`.

    A loaded tool stays in every later request, so its size matters. The forms are: each `$ref`
    written out wherever it is used, each written out only once, and an outline.
    """
    for repeat_references in (True, False):
        with contextlib.suppress(_TooLarge):
            return _SchemaRewriter(tool.input_schema, repeat_references).rewrite_root()
    logger.warning(
        "%s has a schema of over %d bytes; the model gets an outline", tool.name, MAX_SIZE
    )
    return _outline(tool.input_schema)


def _outline(root: Mapping[str, Any]) -> Schema:
    """Make a schema of the first parameters, with only a type and a short description each."""
    top = _merge_alternatives(_expand(root, root)[0], root)
    properties = {}
    for name, inner in itertools.islice(top["properties"].items(), MAX_OUTLINED):
        node = inner if isinstance(inner, Mapping) else {}
        about = _description(node, name)[:MAX_OUTLINED]
        properties[name] = _described(_any_of(map(_bare, _types(node))), about)
    required = [name for name in properties if name in top["required"]]
    return {"type": "object", "properties": properties} | (
        {"required": required} if required else {}
    )


class _TooLarge(Exception):
    """The rewritten schema has passed `MAX_SIZE`."""


@attrs.define(eq=False, repr=False)
class _SchemaRewriter:
    """Rewrites one schema, with each `$ref` written out in place.

    A recursive reference becomes a sentence that says where its target was first written out.
    Without `repeat_references`, so does every use of a reference after the first.

    In the methods, `path` says where a subschema is, such as `filter.tags[]`. `notes` collects the
    constraints that go in its description.
    """

    _root: Mapping[str, Any]
    _repeat_references: bool
    # The path at which each reference's target was written out, by the target's `id()`.
    _written_at: dict[int, str] = attrs.field(factory=dict, init=False)
    _size: int = attrs.field(default=0, init=False)

    def rewrite_root(self) -> Schema:
        """Rewrite the whole schema as one object without alternatives, as every API requires."""
        node, targets = _expand(self._root, self._root)
        self._written_at = dict.fromkeys([id(self._root), *targets], "the arguments as a whole")
        node = _merge_alternatives(node, self._root)
        notes = _notes(node)
        schema = {"type": "object", "properties": {}, **self._object(node, notes, "", 0)}
        return self._describe(schema, _text(node, "description"), notes)

    def _rewrite(self, given: object, path: str, depth: int) -> Schema:
        """Rewrite the schema at `path` in the keywords that models take, with `$ref` expanded."""
        node, targets = _expand(given, self._root)
        self._spend(_NODE_SIZE * (1 + len(targets)))
        about = _description(node, path.rpartition(".")[2])
        earlier = self._written_at.get(targets[0]) if targets else None
        has_parts = node.keys() & {"properties", "items", "anyOf", "oneOf"}
        if depth > MAX_DEPTH or (earlier and has_parts):
            about += f" Has the same form as {earlier}." if earlier else ""
            return self._describe(_any_of(map(_bare, _types(node))), about.strip(), {})
        opened = [target for target in targets[:1] if target not in self._written_at]
        self._written_at |= dict.fromkeys(opened, f"`{path}`")
        if node.get("properties"):
            node = _merge_alternatives(node, self._root)
        notes = _notes(node)
        forms = self._forms(node, notes, path, depth + 1)
        if forms and node.get("nullable") is True:  # OpenAPI 3.0.
            forms.append(_bare("null"))
        if self._repeat_references:
            for target in opened:
                del self._written_at[target]
        return self._describe(_any_of(forms), about, notes)

    def _forms(self, node: Schema, notes: Schema, path: str, depth: int) -> list[Schema]:
        """Return a schema for each form that a value may take. An empty list means any value."""
        if alternatives := _alternatives(node):
            shared = {key: node[key] for key in _SHAPE if key in node}
            forms = []
            for alternative in alternatives:
                whole = shared | alternative if isinstance(alternative, dict) else alternative
                forms.append(self._rewrite(whole, path, depth))
            return forms if all(forms) else []
        choices = _choices(node)
        forms = []
        for kind in _types(node):
            form = _bare(kind)
            if kind == "object":
                form |= self._object(node, notes, path, depth)
            elif kind == "array":
                form["items"] = self._items(node, notes, path, depth)
            elif kind == "string" and choices and all(map(_is_portable_choice, choices)):
                if strings := [choice for choice in choices if choice is not None]:
                    form["enum"] = list(dict.fromkeys(strings))
                    self._spend(sum(len(choice) + 4 for choice in strings))
            forms.append(form)
        if choices and not any("enum" in form for form in forms):
            notes["enum"] = choices
        return forms

    def _object(self, node: Schema, notes: Schema, path: str, depth: int) -> Schema:
        """Rewrite an object's keywords. What cannot stay a keyword is added to `notes`."""
        schema: Schema = {}
        properties = {}
        for name, inner in node.get("properties", {}).items():
            self._spend(len(name))
            properties[name] = self._rewrite(inner, f"{path}.{name}" if path else name, depth)
        if properties:
            schema["properties"] = properties
        # Gemini and Moonshot refuse a required name that has no property.
        if required := [name for name in properties if name in node.get("required", ())]:
            schema["required"] = required
        if undeclared := [name for name in node.get("required", ()) if name not in properties]:
            notes["required"] = undeclared
        others = node.get("additionalProperties")
        if "patternProperties" in node:
            schema["additionalProperties"] = True
        elif isinstance(others, bool):
            schema["additionalProperties"] = others
        elif isinstance(others, Mapping):
            schema["additionalProperties"] = self._rewrite(others, f"{path}.*", depth) or True
        return schema

    def _items(self, node: Schema, notes: Schema, path: str, depth: int) -> Schema:
        items = node.get("items")
        # A tuple has `prefixItems`, or before 2020-12 a list of `items`.
        first = node.get("prefixItems", items)
        if not (isinstance(first, list) and first):
            return self._rewrite(items, f"{path}[]", depth)
        forms = [self._rewrite(inner, f"{path}[{n}]", depth) for n, inner in enumerate(first)]
        notes["prefixItems"] = forms.copy()
        if isinstance(items, Mapping):
            forms.append(self._rewrite(items, f"{path}[]", depth))
        return _any_of(forms) if all(forms) else {}

    def _describe(self, schema: Schema, about: str, notes: Schema) -> Schema:
        if notes:
            about = f"{about} {json.dumps(notes, ensure_ascii=False, default=str)}".lstrip()
        self._spend(len(about))
        return _described(schema, about)

    def _spend(self, size: int) -> None:
        """Count characters of output, so that a schema which expands hugely is stopped early."""
        self._size += size
        if self._size > MAX_SIZE:
            raise _TooLarge


# Reading a server's schema, which may follow an older draft or OpenAPI, or be malformed


def _expand(given: object, root: Mapping[str, Any]) -> tuple[Schema, list[int]]:
    """Merge a schema's `$ref` and `allOf` into its top level.

    Returns the merged schema, and the `id()` of each reference's target. In the merged schema,
    `properties` is a dict, and `required` is a dict with the names as its keys.
    """
    node: Schema = {}
    targets: dict[int, None] = {}
    parts = [{"type": given} if isinstance(given, str) else given]
    # The loop appends to `parts`. Earlier parts are nearer to `given`, so their keywords win.
    for part in parts:
        if not isinstance(part, Mapping):
            continue
        for key, value in part.items():
            if key not in ("properties", "required"):
                node.setdefault(key, value)
        required = [name for name in _list(part.get("required")) if isinstance(name, str)]
        if isinstance(properties := part.get("properties"), Mapping):
            merged = node.setdefault("properties", {})
            for name, inner in properties.items():
                merged[name] = {"allOf": [merged[name], inner]} if name in merged else inner
                if isinstance(inner, Mapping) and inner.get("required") is True:  # Draft 3.
                    required.append(name)
        if required:
            node.setdefault("required", {}).update(dict.fromkeys(required))
        target = resolve(part.get("$ref"), root)
        if target is not None and id(target) not in targets:
            targets[id(target)] = None
            parts.append(target)
        parts += _list(part.get("allOf"))
    return node, list(targets)


def resolve(reference: object, root: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Return the target of a `$ref` within `root`, or `None`. Nothing is ever fetched."""
    if not isinstance(reference, str):
        return None
    first, *steps = urllib.parse.unquote(reference).split("/")
    node: Any = root
    try:
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node[int(key) if isinstance(node, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return node if first == "#" and isinstance(node, Mapping) else None


def _merge_alternatives(node: Schema, root: Mapping[str, Any]) -> Schema:
    """Merge alternative objects into one, which requires only what all of them require."""
    forms: dict[str, list[object]] = {}
    seen: set[int] = set()

    def gather(part: Schema, depth: int) -> set[str]:
        for name, inner in part.get("properties", {}).items():
            known = forms.setdefault(name, [])
            if len(known) < MAX_ALTERNATIVES and inner not in known:
                known.append(inner)
        required = []
        for alternative in _alternatives(part) if depth < MAX_DEPTH else ():
            if id(alternative) not in seen:
                seen.add(id(alternative))
                required.append(gather(_expand(alternative, root)[0], depth + 1))
        return set(part.get("required", ())) | (set.intersection(*required) if required else set())

    required = gather(node, 0)
    merged = {key: value for key, value in node.items() if key not in ("anyOf", "oneOf")}
    merged["properties"] = {
        name: known[0] if len(known) == 1 else {"anyOf": known} for name, known in forms.items()
    }
    merged["required"] = dict.fromkeys(sorted(required))
    # If each alternative requires further names, keep that as a note.
    needs = [_expand(alternative, root)[0].get("required") for alternative in _alternatives(node)]
    if needs and all(need and need.keys() - required for need in needs):
        merged["requiredOneOf"] = [list(need or ()) for need in needs[:MAX_ALTERNATIVES]]
    return merged


def _alternatives(node: Mapping[str, Any]) -> list[Any]:
    given = _list(node.get("anyOf")) or _list(node.get("oneOf"))
    return [inner for inner in given if inner not in (False, {"not": {}})]  # These match nothing.


def _choices(node: Mapping[str, Any]) -> list[Any]:
    return [node["const"]] if "const" in node else _list(node.get("enum"))


def _is_portable_choice(choice: object) -> bool:
    """Whether all APIs take this `enum` value. Gemini needs a non-empty string; xAI, no slash."""
    return choice is None or (isinstance(choice, str) and bool(choice) and "/" not in choice)


def named_types(given: object) -> list[str]:
    """Return the JSON types that the value of a `type` keyword names, such as "int" or a list."""
    names = (str(name).lower() for name in _list(given) or [given])
    kinds = (_TYPE_SYNONYMS.get(name, name) for name in names)
    return list(dict.fromkeys(kind for kind in kinds if kind in _TYPES))


def _types(node: Mapping[str, Any]) -> list[str]:
    """Return the types that a schema names, or else those that its other keywords imply."""
    types = named_types(node.get("type")) or list(map(json_type, _choices(node)))
    if not types and "properties" in node:
        types = ["object"]
    elif not types and ("items" in node or "prefixItems" in node):
        types = ["array"]
    return list(dict.fromkeys(types))


def _description(node: Mapping[str, Any], name: str) -> str:
    """Return the description, or else the title unless it repeats the name, as pydantic's do."""
    title = _text(node, "title")
    repeats = title.replace(" ", "").casefold() == name.replace("_", "").casefold()
    return _text(node, "description") or ("" if repeats else title)


def _notes(node: Schema) -> Schema:
    keys = (*_NOTE_KEYWORDS, "requiredOneOf")
    return {key: node[key] for key in keys if node.get(key) not in _UNINFORMATIVE}


def _text(node: Mapping[str, Any], key: str) -> str:
    value = node.get(key)
    return value if isinstance(value, str) else ""


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


# Building the rewritten schema


def _bare(kind: str) -> Schema:
    """Make a schema that has only a type. OpenAI requires `items` on every array."""
    return {"type": kind, "items": {}} if kind == "array" else {"type": kind}


def _any_of(forms: Iterable[Schema]) -> Schema:
    """Make a schema that accepts any of `forms`, without duplicates or nested `anyOf`."""
    flat: dict[str, Schema] = {}
    for form in forms:
        for inner in form["anyOf"] if form.keys() == {"anyOf"} else [form]:
            flat.setdefault(repr(inner), inner)
    distinct = list(flat.values())
    return {"anyOf": distinct} if len(distinct) > 1 else distinct[0] if distinct else {}


def _described(schema: Schema, about: str) -> Schema:
    """Add `about` to the start of a schema's description, in a way that all APIs accept."""
    if not about:
        return schema
    # llama.cpp and Moonshot accept `{}` for any value, but refuse a description without a type.
    schema = schema or _any_of(_bare(kind) for kind in _TYPES if kind != "integer")
    forms = schema.get("anyOf", ())
    # Moonshot refuses a description both beside an `anyOf` and inside it.
    if any("description" in form for form in forms):
        return {"anyOf": [_described(forms[0], about), *forms[1:]]}
    return schema | {"description": f"{about} {schema.get('description', '')}".rstrip()}


def _legal_keys(keys: list[str]) -> dict[str, str]:
    """Map each parameter to a distinct legal name. Anthropic's API refuses `$filter` or `ids[]`."""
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
