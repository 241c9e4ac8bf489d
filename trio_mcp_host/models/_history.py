"""Repairs to a conversation that more than one API needs. Nothing is changed in place."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from .._tools.content import text_block
from .._tools.names import legal
from ._json import Json

Block: TypeAlias = Mapping[str, Any]

ERROR_MARK = "The tool reported an error:"
# Thinking from OpenAI's APIs has no signature. In its place goes this prefix and the field that it
# came in, which keeps it from an API that would refuse it.
REASONING_MARK = "openai:"
# Under this key, a block holds what one of those APIs wants back and a block has no field for.
OPENAI = "openai"


def blocks_of(holder: Block) -> Sequence[Block]:
    """The content of a message or a tool result, which may be given as a string."""
    content = holder.get("content") or ()
    return [text_block(content)] if isinstance(content, str) else content


def legal_name(name: str) -> str:
    """A model may call a tool by any name, which its own API then refuses in the history."""
    return legal(name)[:64] or "_"


def function_of(tool: Block) -> Json:
    """A tool as both of OpenAI's APIs describe it."""
    return {
        "name": tool["name"],
        "description": tool.get("description") or "",
        "parameters": {"properties": {}, **tool["input_schema"]},
    }


def short_id(call_id: str, limit: int) -> str:
    if len(call_id) <= limit:
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:limit]


def url_of(block: Block) -> str:
    source = block["source"]
    return source.get("url") or f"data:{source['media_type']};base64,{source['data']}"


def file_of(block: Block) -> Json:
    """A PDF as both of OpenAI's APIs take it. They tell a file's type by its name."""
    if block["source"]["type"] == "url":
        return {"file_url": url_of(block)}
    title = str(block.get("title") or "document").rstrip("/").rpartition("/")[2]
    return {"filename": f"{legal_name(title.removesuffix('.pdf'))}.pdf", "file_data": url_of(block)}


def context_of(block: Block) -> list[Block]:
    """Those APIs have no field for a document's `context`, so it goes before the file as text."""
    return [text_block(str(block["context"]))] if block.get("context") else []
