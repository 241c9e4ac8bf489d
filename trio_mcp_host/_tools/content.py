"""A server's content as blocks that any model API takes: text that is not empty, and images."""

import base64
import itertools
import json
from collections.abc import Iterable
from typing import Any, TypeAlias

import mcp_types

Block: TypeAlias = dict[str, Any]

MAX_BLOCKS = 64  # Beyond this, neighbouring texts are joined.

_SIGNATURES = {
    b"\x89PNG\r\n\x1a\n": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF87a": "image/gif",
    b"GIF89a": "image/gif",
}


def text_block(text: str) -> Block:
    return {"type": "text", "text": text}


def of_result(result: mcp_types.CallToolResult) -> list[Block]:
    blocks = _worth_sending(map(_of_block, result.content))
    if result.structured_content is not None and not any(b["type"] == "text" for b in blocks):
        blocks.insert(0, text_block(json.dumps(result.structured_content, ensure_ascii=False)))
    return blocks or [text_block("(The tool returned nothing.)")]


def of_resource(result: mcp_types.ReadResourceResult) -> list[Block]:
    blocks = _worth_sending(map(_of_contents, result.contents))
    return blocks or [text_block("(The resource is empty.)")]


def _worth_sending(blocks: Iterable[Block]) -> list[Block]:
    kept = [block for block in blocks if block["type"] != "text" or block["text"].strip()]
    if len(kept) <= MAX_BLOCKS:
        return kept
    joined: list[Block] = []
    for kind, neighbours in itertools.groupby(kept, lambda block: block["type"]):
        run = list(neighbours)
        joined += [text_block("\n".join(b["text"] for b in run))] if kind == "text" else run
    return joined


def _of_block(block: mcp_types.ContentBlock) -> Block:
    if isinstance(block, mcp_types.TextContent):
        return text_block(block.text)
    if isinstance(block, mcp_types.EmbeddedResource):
        return _of_contents(block.resource)
    if isinstance(block, mcp_types.ResourceLink):
        about = f": {block.description}" if block.description else ""
        return text_block(f"[Link to the resource {block.name} at {block.uri}{about}]")
    return _of_binary(block.type.capitalize(), block.data, block.mime_type)


def _of_contents(
    contents: mcp_types.TextResourceContents | mcp_types.BlobResourceContents,
) -> Block:
    if isinstance(contents, mcp_types.TextResourceContents):
        return text_block(f"[Resource {contents.uri}]\n{contents.text}")
    return _of_binary(f"Resource {contents.uri}", contents.blob, contents.mime_type or "unknown")


def _of_binary(what: str, encoded: str, label: str) -> Block:
    """The bytes decide what something is, since the API refuses a label that they belie."""
    if encoded.startswith("data:"):
        encoded = encoded.partition(",")[2]
    try:
        data = base64.b64decode(encoded.replace("-", "+").replace("_", "/") + "==")
    except ValueError:
        return text_block(f"[{what} of type {label}, whose data is not valid base64]")
    if media_type := _image_type(data):
        encoded = base64.b64encode(data).decode()
        source = {"type": "base64", "media_type": media_type, "data": encoded}
        return {"type": "image", "source": source}
    if label.startswith("text/") or label.partition(";")[0].endswith(("json", "xml")):
        return text_block(f"[{what} of type {label}]\n{data.decode(errors='replace')}")
    return text_block(f"[{what} of type {label}, {len(data)} bytes, which cannot be shown]")


def _image_type(data: bytes) -> str | None:
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        return "image/webp"
    return next((kind for start, kind in _SIGNATURES.items() if data.startswith(start)), None)
