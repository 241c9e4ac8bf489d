"""This module has the helpers that several request builders use to convert a conversation.

None of them modifies its argument, which is part of the transcript.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from .._tools.content import text_block
from .._tools.names import legal
from ._json import Json

Block: TypeAlias = Mapping[str, Any]

ERROR_MARK = "The tool reported an error:"
# Thinking from OpenAI's APIs has no signature. It is given this prefix and the name of the field
# that it came in, so that it goes back in that field and is never sent to the Messages API.
REASONING_MARK = "openai:"
# Under this key, a content block holds data that one of OpenAI's APIs wants back, and for which the
# Messages API has no field.
OPENAI = "openai"


def blocks_of(holder: Block) -> Sequence[Block]:
    """The content of a message or a tool result, which may be given as a string."""
    content = holder.get("content") or ()
    return [text_block(content)] if isinstance(content, str) else content


def legal_name(name: str) -> str:
    """Repair a tool's name. A model can invent a name that its own API refuses in the history."""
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
    """Describe a PDF for either of OpenAI's APIs, which tell a file's type from its name."""
    if block["source"]["type"] == "url":
        return {"file_url": url_of(block)}
    title = str(block.get("title") or "document").rstrip("/").rpartition("/")[2]
    return {"filename": f"{legal_name(title.removesuffix('.pdf'))}.pdf", "file_data": url_of(block)}


def context_of(block: Block) -> list[Block]:
    """Return a document's `context` as a text block, since OpenAI's APIs have no field for it."""
    return [text_block(str(block["context"]))] if block.get("context") else []
