"""This module builds what revision 2026-07-28 adds to each message.

That revision has no session, so each request carries the protocol version and the client's
capabilities in `_meta`. On HTTP, parts of the request are repeated in headers, so that a proxy can
route it without reading the body. A tool can mark arguments with `x-mcp-header` to have them
repeated too; these are called mirrors here. Each result has a `resultType`.
"""

import base64
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from .._json import JsonObject
from .._jsonrpc.failures import Fault
from .._version import VERSION

# The specification calls the revisions that begin with `initialize` legacy, and the others modern.
LEGACY = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
MODERN = "2026-07-28"

PREFIX = "io.modelcontextprotocol/"
APPS_EXTENSION = "io.modelcontextprotocol/ui"
TASKS_EXTENSION = f"{PREFIX}tasks"
CLIENT_INFO = {"name": "trio-mcp-host", "version": VERSION}

# For one tool: each header's name, and the keys that lead to its value in the arguments.
Mirrors: TypeAlias = dict[str, tuple[str, ...]]

# For each method, the parameter that goes in the `Mcp-Name` header.
_NAMED_BY = {
    "tools/call": "name",
    "prompts/get": "name",
    "resources/read": "uri",
    "tasks/get": "taskId",
    "tasks/update": "taskId",
    "tasks/cancel": "taskId",
}
_MARK = "x-mcp-header"
_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_KEYWORDS_WITH_SCHEMAS = frozenset(
    "additionalProperties allOf anyOf contains contentSchema else if items not oneOf prefixItems"
    " propertyNames then unevaluatedItems unevaluatedProperties".split()
)
_KEYWORDS_WITH_NAMED_SCHEMAS = ("$defs", "definitions", "dependentSchemas", "patternProperties")


def finished(result: JsonObject) -> JsonObject:
    """Return `result` if it is complete, or raise `Fault`.

    Without this check, a result of an unknown type would be read as an empty one.
    """
    if (kind := result.get("resultType") or "complete") != "complete":
        raise Fault(f"its result is of the type {kind!r}, which we do not know")
    return result


def modern_meta(capabilities: JsonObject) -> JsonObject:
    return {
        f"{PREFIX}protocolVersion": MODERN,
        f"{PREFIX}clientInfo": CLIENT_INFO,
        f"{PREFIX}clientCapabilities": capabilities,
    }


def modern_headers(
    method: str, params: JsonObject, mirrors: Mapping[str, Mirrors]
) -> dict[str, str]:
    """Return the HTTP headers that repeat parts of a request. `mirrors` is by tool name."""
    headers = {"mcp-protocol-version": MODERN, "mcp-method": _encoded(method)}
    if method in _NAMED_BY and isinstance(name := params.get(_NAMED_BY[method]), str):
        headers["mcp-name"] = _encoded(name)
        for header, path in mirrors.get(name, {}).items() if method == "tools/call" else ():
            value = params["arguments"]
            for key in path:
                value = value.get(key) if isinstance(value, dict) else None
            if isinstance(value, str | int | float):
                text = str(value).lower() if isinstance(value, bool) else str(value)
                headers[header] = _encoded(text)
    return headers


def _encoded(text: str) -> str:
    """Return `text` as a header value, in base64 if it would not survive as it is."""
    looks_encoded = text.startswith("=?base64?") and text.endswith("?=")
    if text.isascii() and text.isprintable() and text == text.strip() and not looks_encoded:
        return text
    return f"=?base64?{base64.b64encode(text.encode()).decode()}?="


def find_mirrors(schema: JsonObject) -> Mirrors:
    """Return the arguments that a tool wants in headers. Raises `ValueError` for a bad mark."""
    mirrors: Mirrors = {}
    for path, marked in _marked(schema, ()):
        name = marked[_MARK]
        if not path:
            problem = "can be reached by `properties` alone"
        elif not (isinstance(name, str) and _TOKEN.fullmatch(name)):
            problem = "has a header's name"
        elif marked.get("type") not in ("string", "integer", "boolean"):
            problem = "is a string, an integer or a boolean"
        elif f"mcp-param-{name.lower()}" in map(str.lower, mirrors):
            problem = "has a header of its own"
        else:
            mirrors[f"Mcp-Param-{name}"] = path
            continue
        raise ValueError(f"its {_MARK} {name!r} is invalid: it must mark a property that {problem}")
    return mirrors


def _marked(
    schema: Any, path: tuple[str, ...] | None
) -> Iterator[tuple[tuple[str, ...] | None, JsonObject]]:
    """Yield each subschema that has the mark, with its path in the arguments.

    The path is `None` if a keyword other than `properties` leads to the subschema.
    """
    if not isinstance(schema, dict):
        return
    if _MARK in schema:
        yield path, schema
    for keyword, value in schema.items():
        if keyword == "properties" and isinstance(value, dict):
            for name, inner in value.items():
                yield from _marked(inner, None if path is None else (*path, name))
        elif keyword in _KEYWORDS_WITH_NAMED_SCHEMAS and isinstance(value, dict):
            for inner in value.values():
                yield from _marked(inner, None)
        elif keyword in _KEYWORDS_WITH_SCHEMAS:
            for inner in value if isinstance(value, list) else [value]:
                yield from _marked(inner, None)
