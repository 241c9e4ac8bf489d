"""Mending what servers send, since the classes of `mcp.types` refuse a result for one bad field.

Fields that we do not know are kept. The classes take a fifth of a second to import, so whatever
start-up needs is mended as plain JSON, and the rest is called only once they have been loaded.
"""

import functools
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import trio

from .._json import JsonObject
from .._jsonrpc.failures import Fault
from .._jsonrpc.wire import BARE

if TYPE_CHECKING:
    import mcp_types
    import pydantic

Model = TypeVar("Model", bound="pydantic.BaseModel")


MAX_PARTS = 100_000  # Each costs about 10 µs here, and more in whatever uses the result.
_ITEMS_PER_CHECKPOINT = 500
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
_CALL_FIELDS = ("resultType", "isError", "_meta")


def dig(value: object, *path: str) -> Any:
    """What is at `path` in nested objects, or `None` if they are not as they should be."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def items(result: JsonObject, key: str) -> list[Any]:
    return as_list(result.get(key, result.get(BARE)))


def milliseconds(value: object) -> int:
    return int(value) if isinstance(value, int | float) and 0 < value < 2**53 else 0


def dump(model: "pydantic.BaseModel") -> JsonObject:
    return model.model_dump(by_alias=True, mode="json", exclude_none=True)


def capabilities(offered: object) -> JsonObject:
    """Each capability as an object, though some servers write `true`."""
    given = offered.items() if isinstance(offered, dict) else ()
    return {k: v if isinstance(v, dict) else {} for k, v in given if v not in (None, False)}


def server_info(info: object) -> dict[str, str] | None:
    if info is None:
        return None
    return {key: str(dig(info, key) or "") for key in ("name", "version")}


def tool(entry: object) -> JsonObject:
    """A tool's entry, less any field of a wrong type. Raises `ValueError` if it is past mending."""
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


def typed(model: type[Model], entry: object) -> Model:
    """Read an entry as `model`, less any field that is wrong and can be spared."""
    import pydantic

    try:
        return model.model_validate(entry)
    except pydantic.ValidationError as error:
        wrong = {problem["loc"][0] for problem in error.errors() if problem["loc"]}
    fields = entry.items() if isinstance(entry, dict) else ()
    try:
        return model.model_validate({k: v for k, v in fields if k not in wrong})
    except pydantic.ValidationError:
        raise ValueError(f"it lacks a valid {', '.join(map(str, wrong)) or 'form'}") from None


async def call_result(result: JsonObject) -> "mcp_types.CallToolResult":
    import mcp_types

    blocks = as_list(result.get("content"))
    structured = result.get("structuredContent")
    if structured is None and "content" not in result:
        # The earliest drafts have `toolResult`, and some servers return their value bare.
        rest = {k: v for k, v in result.items() if k not in _CALL_FIELDS and v is not None}
        value = rest.get("toolResult", rest.get(BARE, rest))
        blocks = as_list(value) if rest else []
        if not all(isinstance(b, dict) and ("type" in b or "text" in b) for b in blocks):
            blocks = [_as_text(value)]
    failed = result.get("isError", result.get("is_error")) in (True, "true")
    fields: JsonObject = {"isError": failed}
    if structured is not None:
        fields["structuredContent"] = structured
    fields |= _meta(result)
    if len(blocks) == 1:  # Nearly always, and this is the path of every call.
        fields["content"] = [_block(blocks[0])]
        return mcp_types.CallToolResult.model_validate(fields)
    return await _build(mcp_types.CallToolResult, fields, "content", blocks, _block)


async def resource_result(result: JsonObject, uri: str) -> "mcp_types.ReadResourceResult":
    import mcp_types

    scope = "public" if result.get("cacheScope") == "public" else "private"
    fields = {"ttlMs": milliseconds(result.get("ttlMs")), "cacheScope": scope, **_meta(result)}
    contents, mend = items(result, "contents"), functools.partial(_contents, uri=uri)
    return await _build(mcp_types.ReadResourceResult, fields, "contents", contents, mend)


async def prompt_result(result: JsonObject) -> "mcp_types.GetPromptResult":
    import mcp_types

    fields, messages = _meta(result), items(result, "messages")
    if isinstance(result.get("description"), str):
        fields["description"] = result["description"]
    return await _build(mcp_types.GetPromptResult, fields, "messages", messages, _prompt_message)


async def _build(
    model: type[Model],
    fields: JsonObject,
    key: str,
    parts: list[Any],
    mend: Callable[[Any], object],
) -> Model:
    """Other tasks run between batches of the parts."""
    if len(parts) > MAX_PARTS:
        raise Fault(f"its result is over the limit of {MAX_PARTS} blocks", kind="too-large")

    def batch(start: int) -> Model:
        mended = list(map(mend, parts[start : start + _ITEMS_PER_CHECKPOINT]))
        return model.model_validate(fields | {key: mended})

    whole = batch(0)
    for start in range(_ITEMS_PER_CHECKPOINT, len(parts), _ITEMS_PER_CHECKPOINT):
        await trio.lowlevel.checkpoint()
        getattr(whole, key).extend(getattr(batch(start), key))
    return whole


def _meta(result: JsonObject) -> JsonObject:
    return {"_meta": result["_meta"]} if isinstance(result.get("_meta"), dict) else {}


@functools.cache
def _block_type() -> "pydantic.TypeAdapter[mcp_types.ContentBlock]":
    import mcp_types
    import pydantic

    return pydantic.TypeAdapter(mcp_types.ContentBlock)


def _block(block: object) -> object:
    """A valid content block: as it was, or less its trimmings, or as text that shows it."""
    import mcp_types

    if not isinstance(block, dict):
        return _as_text(block)
    if "text" in block and block.get("type", "text") == "text":
        if len(block) == 1 + ("type" in block):
            # Given a dict, pydantic would try it as each kind of block in turn.
            return mcp_types.TextContent.model_validate(_as_text(block["text"]))
        if "type" in block:
            block = block | _as_text(block["text"])
    elif block.get("type") in ("image", "audio") and not block.get("mimeType"):
        block = block | {"mimeType": block.get("mime_type") or "application/octet-stream"}
    if "type" not in block:
        return _as_text(block)
    bare = {key: value for key, value in block.items() if key not in ("annotations", "_meta")}
    for candidate in (block, bare):
        try:
            return _block_type().validate_python(candidate)
        except ValueError:
            continue
    return _as_text(f"[Content that could not be read: {json.dumps(block, ensure_ascii=False)}]")


def _as_text(value: object) -> JsonObject:
    if not isinstance(value, str):
        value = "" if value is None else json.dumps(value, ensure_ascii=False)
    return {"type": "text", "text": value}


def _contents(item: object, uri: str) -> JsonObject:
    fields = item if isinstance(item, dict) else {"text": item}
    kept = {k: fields[k] for k in ("uri", "mimeType") if isinstance(fields.get(k), str)}
    if isinstance(fields.get("blob"), str) and not fields.get("text"):
        return {"uri": uri, **kept, **_meta(fields), "blob": fields["blob"]}
    return {"uri": uri, **kept, **_meta(fields), "text": _as_text(fields.get("text", item))["text"]}


def _prompt_message(message: object) -> JsonObject:
    fields = message if isinstance(message, dict) else {"content": message}
    role = "assistant" if fields.get("role") == "assistant" else "user"
    return {"role": role, "content": _block(fields.get("content"))}
