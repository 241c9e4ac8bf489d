"""This module repairs the results and lists that servers send, wherever the meaning is clear.

Real servers depart from the specification, and a strict client refuses a whole result for one bad
field. The output here is plain JSON that the classes of `mcp.types` accept. Unknown fields are
kept, so that the gateway can pass them on.

In a list, the host accepts:
- a bare array, and a `nextCursor` that is `null`, empty, a number or one seen before;
- a tool with no `inputSchema`, or with `input_schema`, `parameters` or `[]` in its place;
- an optional field of the wrong type, which is dropped;
- one tool name twice, of which the first is kept.
An entry with no name, or whose schema is not an object, is dropped with a warning.

In a result, the host accepts:
- `content` as a string or as one block, and a block with no `type`;
- a bare value, or `toolResult`, which becomes text;
- a block of an unknown type, which is described in text;
- `structuredContent` that is not an object, in any revision.

In a handshake (`handshake.py`), the host accepts a reply with no capabilities, no `serverInfo` or a
revision before 2024-11-05, and asks such a server for its tools.

Most functions are named for what they return: `repair.tool(entry)` is a valid tool. A result that
was not a JSON object arrives here wrapped in one, under the key `BARE`.
"""

import contextlib
import functools
import json
from collections.abc import Callable
from typing import Any

import trio

from .._json import JsonObject
from .._jsonrpc.failures import Fault
from .._jsonrpc.wire import BARE
from . import shapes

MAX_PARTS = 100_000  # Each costs about 10 µs here, and more in whatever uses the result.
ITEMS_PER_CHECKPOINT = 500
_SCHEMA_KEYS = ("inputSchema", "input_schema", "parameters")
_TOOL_FIELDS = {
    "title": str,
    "description": str,
    "outputSchema": dict,
    "annotations": dict,
    "icons": list,
    "execution": dict,
    "_meta": dict,
}
# The fields that say something about a call's result, and are not part of its value.
_CALL_FIELDS = ("resultType", "isError", "_meta")
_USUAL_CALL_FIELDS = {"resultType", "isError", "content", "structuredContent"}
_TRUE = (True, "true")


def dig(value: object, *path: str) -> Any:
    """Return what is at `path` in nested objects, or `None` if there is no such place."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def as_list(value: object) -> list[Any]:
    """Return `value` as a list: `None` is empty, and anything else is one item."""
    return value if isinstance(value, list) else [] if value is None else [value]


def items(result: JsonObject, key: str) -> list[Any]:
    """Return the list under `key`, or the result itself if the server sent a bare array."""
    return as_list(result.get(key, result.get(BARE)))


def milliseconds(value: object) -> int:
    """Return a positive duration as an integer, or 0 for anything else."""
    return int(value) if isinstance(value, int | float) and 0 < value < 2**53 else 0


def capabilities(offered: object) -> JsonObject:
    """Return each offered capability as an object. Some servers write `true`."""
    given = offered.items() if isinstance(offered, dict) else ()
    return {k: v if isinstance(v, dict) else {} for k, v in given if v not in (None, False)}


def server_info(info: object) -> dict[str, str] | None:
    """Return a `serverInfo` with both its fields as strings, or `None` if there was none."""
    if info is None:
        return None
    return {key: str(dig(info, key) or "") for key in ("name", "version")}


def tool(entry: object) -> JsonObject:
    """Return a tool's entry without any mistyped field. Raises `ValueError` if it is unusable."""
    if not isinstance(entry, dict) or not isinstance(entry.get("name"), str) or not entry["name"]:
        raise ValueError("it has no name")
    given = (entry.get(key) for key in _SCHEMA_KEYS)
    schema: object = next((schema for schema in given if schema not in (None, [])), {})
    if not isinstance(schema, dict):
        raise ValueError("its inputSchema is not an object")
    fields = {
        key: value
        for key, value in entry.items()
        if key not in _SCHEMA_KEYS and isinstance(value, _TOOL_FIELDS.get(key, object))
    }
    return fields | {"inputSchema": schema}


def usual_call_result(result: JsonObject) -> JsonObject | None:
    """A fast path of `call_result` for the usual result of one block. Otherwise `None`."""
    blocks = result.get("content")
    if not (type(blocks) is list and len(blocks) == 1 and result.keys() <= _USUAL_CALL_FIELDS):
        return None
    fields: JsonObject = {"content": [block(blocks[0])], "isError": result.get("isError") in _TRUE}
    if (structured := result.get("structuredContent")) is not None:
        fields["structuredContent"] = structured
    return fields


async def call_result(result: JsonObject) -> JsonObject:
    """Return a valid result of `tools/call`, which always has `content` and `isError`."""
    blocks = as_list(result.get("content"))
    fields = _other_fields(result, "is_error", "structuredContent")
    if (structured := result.get("structuredContent")) is not None:
        fields["structuredContent"] = structured
    elif "content" not in result:
        # The earliest drafts have `toolResult`, and some servers return their value bare.
        rest = {k: v for k, v in result.items() if k not in _CALL_FIELDS and v is not None}
        fields = {key: fields[key] for key in _CALL_FIELDS if key in fields}
        value = rest.get("toolResult", rest.get(BARE, rest))
        blocks = as_list(value) if rest else []
        if not all(isinstance(b, dict) and ("type" in b or "text" in b) for b in blocks):
            blocks = [_as_text(value)]
    fields["isError"] = result.get("isError", result.get("is_error")) in _TRUE
    fields["content"] = await _mend_all(block, blocks)
    return fields


async def resource_result(result: JsonObject, uri: str) -> JsonObject:
    """Return a valid result of `resources/read`. An item with no URI of its own gets `uri`."""
    mend = functools.partial(_contents, uri=uri)
    return _other_fields(result) | {
        "ttlMs": milliseconds(result.get("ttlMs")),
        "cacheScope": "public" if result.get("cacheScope") == "public" else "private",
        "contents": await _mend_all(mend, items(result, "contents")),
    }


async def prompt_result(result: JsonObject) -> JsonObject:
    """Return a valid result of `prompts/get`."""
    fields = _other_fields(result)
    if not isinstance(fields.get("description"), str):
        fields.pop("description", None)
    return fields | {"messages": await _mend_all(_prompt_message, items(result, "messages"))}


def completion(found: object) -> JsonObject:
    """Return a valid `completion` object, given one or just its list of values."""
    fields = found if isinstance(found, dict) else {"values": found}
    values = [str(value) for value in as_list(fields.get("values"))]
    return shapes.COMPLETION(fields | {"values": values}, drop_invalid=True)


async def _mend_all(mend: Callable[[Any], JsonObject], parts: list[Any]) -> list[JsonObject]:
    """Apply `mend` to each part, and let other tasks run between batches."""
    if len(parts) > MAX_PARTS:
        raise Fault(f"its result is over the limit of {MAX_PARTS} blocks", kind="too-large")
    mended: list[JsonObject] = []
    for start in range(0, len(parts), ITEMS_PER_CHECKPOINT):
        if start:
            await trio.lowlevel.checkpoint()
        mended += map(mend, parts[start : start + ITEMS_PER_CHECKPOINT])
    return mended


def _other_fields(value: JsonObject, *left_out: str) -> JsonObject:
    """A copy without `left_out`, `resultType`, `BARE`, or a `_meta` that is not an object."""
    fields = value.copy()
    for key in ("resultType", BARE, *left_out):
        fields.pop(key, None)
    if "_meta" in fields and not isinstance(fields["_meta"], dict):
        del fields["_meta"]
    return fields


def is_block(value: object) -> bool:
    """Whether `value` is a valid content block as it stands. An optional field may be `null`."""

    def is_unchanged(read: Any, given: Any) -> bool:
        if isinstance(read, dict) and read is not given:
            return all(key in given and is_unchanged(read[key], given[key]) for key in read)
        # A list, such as `icons`, is never part of the content, so it may have been repaired.
        return read is given or isinstance(read, list) or read == given

    try:
        return is_unchanged(shapes.BLOCK(value), value)
    except ValueError:
        return False


def block(value: object) -> JsonObject:
    """Return a valid content block for `value`.

    An invalid block is tried without its annotations and `_meta`, and then shown as text.
    """
    if not isinstance(value, dict):
        return _as_text(value)
    if value.get("type") == "text" and "text" in value:
        if len(value) == 2 and type(value["text"]) is str:  # As nearly every block is.
            return value
        value = value | _as_text(value["text"])
    elif value.get("type") in ("image", "audio") and not value.get("mimeType"):
        value = value | {"mimeType": value.get("mime_type") or "application/octet-stream"}
    elif "type" not in value:
        return _as_text(value["text"] if value.keys() == {"text"} else value)
    unannotated = {
        key: inner for key, inner in value.items() if key not in ("annotations", "_meta")
    }
    for candidate in (value, unannotated):
        with contextlib.suppress(ValueError):
            return dict(shapes.BLOCK(candidate))
    return _as_text(f"[Content that could not be read: {json.dumps(value, ensure_ascii=False)}]")


def _as_text(value: object) -> JsonObject:
    if not isinstance(value, str):
        value = "" if value is None else json.dumps(value, ensure_ascii=False)
    return {"type": "text", "text": value}


def _contents(item: object, uri: str) -> JsonObject:
    """Return one item of a resource's contents, with a `uri` and either `text` or `blob`."""
    given = item if isinstance(item, dict) else {"text": item}
    fields = {"uri": uri} | _other_fields(given, "uri", "mimeType", "text", "blob")
    fields |= {key: given[key] for key in ("uri", "mimeType") if isinstance(given.get(key), str)}
    if isinstance(given.get("blob"), str) and not given.get("text"):
        return fields | {"blob": given["blob"]}
    return fields | {"text": _as_text(given.get("text", item))["text"]}


def _prompt_message(message: object) -> JsonObject:
    fields = message if isinstance(message, dict) else {"content": message}
    role = "assistant" if fields.get("role") == "assistant" else "user"
    return fields | {"role": role, "content": block(fields.get("content"))}
