"""Converts an MCP result into content blocks that any model API accepts.

The APIs take text that is not blank, images and PDFs. Anything else, such as audio or a link to a
resource, becomes a text that describes it.
"""

import base64
import contextlib
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from .._json import JsonObject

Block: TypeAlias = dict[str, Any]
Part: TypeAlias = str | Block  # Text is kept as a `str` until neighbours have been joined.

MAX_BLOCKS = 64  # In a result with more blocks, neighbouring texts are joined.
MAX_COMPARED = 10_000  # With more blocks, `structuredContent` is shown without a comparison.
MAX_HEADING = 200  # Characters of prose that may come before the JSON in a text.
MAX_TITLE = 500
PDF = "application/pdf"

_DECODER = json.JSONDecoder()
_WRAPPER_KEYS = ("result", "content")  # Servers wrap a plain value, as in `{"result": 5}`.
# For each type of MCP block, the fields that may hold its data.
_PAYLOAD_KEYS = {
    "text": ("text",),
    "image": ("data",),
    "audio": ("data",),
    "resource": ("text", "blob"),
    "resource_link": ("uri",),
}
_SIGNATURES = {
    b"\x89PNG\r\n\x1a\n": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF87a": "image/gif",
    b"GIF89a": "image/gif",
}


def text_block(text: str) -> Block:
    return {"type": "text", "text": text}


def of_result(result: JsonObject) -> list[Block]:
    """Return the blocks that a model gets for a tool's result, whose MCP blocks must be valid."""
    blocks = _worth_sending(map(_of_block, result["content"]))
    if (data := _not_yet_shown(result.get("structuredContent"), result["content"])) is not None:
        blocks.append(text_block(json.dumps(data, ensure_ascii=False, separators=(",", ":"))))
    return blocks or [text_block("(The tool returned nothing.)")]


def text_of(blocks: Iterable[Mapping[str, Any]]) -> str:
    return "\n".join(block["text"] for block in blocks if block.get("type") == "text")


def is_text_document(block: Mapping[str, Any]) -> bool:
    """Whether a model's block is a document that holds text or other blocks, and not a file."""
    match block:
        case {"type": "document", "source": {"type": "text", "data": str()}}:
            return True
        case {"type": "document", "source": {"type": "content", "content": str() | list()}}:
            return True
    return False


def is_pdf(block: Mapping[str, Any]) -> bool:
    """Whether a model's block is a document that is a file, and not text."""
    has_source = block.get("type") == "document" and isinstance(block.get("source"), Mapping)
    return has_source and not is_text_document(block)


def as_plain_blocks(block: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Unpack a text document into a heading and its body. Any other block is left as it is."""
    if not is_text_document(block):
        return [block]
    source = block["source"]
    body = source["data"] if source["type"] == "text" else source["content"]
    heading = f"[Document: {block['title']}]" if block.get("title") else "[Document]"
    heading += f"\n{block['context']}" if block.get("context") else ""
    if isinstance(body, str):
        return [text_block(f"{heading}\n{body}")]
    return [text_block(heading), *body]


def full_text_of(blocks: Iterable[Mapping[str, Any]]) -> str:
    """Return the text of the blocks, including that of the text documents among them."""
    return text_of(part for block in blocks for part in as_plain_blocks(block))


def _not_yet_shown(structured: Any, content: Sequence[JsonObject]) -> Any:
    """Return the part of `structuredContent` that `content` does not already show, or `None`.

    The specification asks a server to repeat the structured content as JSON in a text block, and
    sending both would double the tokens. But some servers write only "2 rows" in the text, so it
    cannot simply be dropped. Others wrap their text, as in `{"result": text}`, so each field is
    also compared separately.
    """
    if structured is None or not 0 < len(content) <= MAX_COMPARED:
        return structured
    payloads = list(map(_payload, content))
    values = list(map(_json_in, payloads))

    def is_shown(data: object) -> bool:
        if isinstance(data, list) and len(data) == len(content):  # A block for each item.
            blocks = [item for item in data if isinstance(item, dict) and "type" in item]
            if data == payloads or _is_same(data, values) or [*map(_payload, blocks)] == payloads:
                return True
        return data in payloads or any(_is_same(data, value) for value in values)

    if is_shown(structured):
        return None
    if not isinstance(structured, dict):
        return structured
    repeated = [key for key, value in structured.items() if is_shown(value)]
    if len(repeated) == len(structured) and all(
        key in _WRAPPER_KEYS or _is_long(value) for key, value in structured.items()
    ):
        return None
    # Only long values are left out. From a "0" in the text, a model cannot tell which field it is.
    return structured | {key: "(as above)" for key in repeated if _is_long(structured[key])}


def _is_same(one: object, other: object) -> bool:
    """Compare as JSON. `==` alone is not enough, because `0 == False` and `1 == True`."""
    return one == other and json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)


def _payload(block: JsonObject) -> str:
    """Return the text, base64 data or URI that an MCP block carries."""
    kind = block["type"]
    fields = block.get("resource") if kind == "resource" else block
    keys = _PAYLOAD_KEYS.get(kind, ()) if isinstance(kind, str) and isinstance(fields, dict) else ()
    return next((text for key in keys if isinstance(text := (fields or {}).get(key), str)), "")


def _json_in(text: str) -> object:
    """Return the JSON value in `text`, which may follow a heading or a fence, or else `text`."""
    for start in dict.fromkeys([0, text.find("{", 0, MAX_HEADING), text.find("[", 0, MAX_HEADING)]):
        if start >= 0:
            with contextlib.suppress(ValueError, RecursionError):
                value, end = _DECODER.raw_decode(text, start)
                if isinstance(value, dict | list) or end == len(text):
                    return value
    return text


def _is_long(value: object) -> bool:
    if isinstance(value, str):
        return len(value) > MAX_HEADING
    return isinstance(value, dict | list) and bool(value)


def _worth_sending(parts: Iterable[Part]) -> list[Block]:
    """Make blocks of the parts. Blank texts are dropped, and very many texts are joined."""
    kept = [part for part in parts if not isinstance(part, str) or part.strip()]
    if len(kept) > MAX_BLOCKS:
        runs: Iterable[tuple[type, Any]] = itertools.groupby(kept, type)
        kept = [part for kind, run in runs for part in (["\n".join(run)] if kind is str else run)]
    return [text_block(part) if isinstance(part, str) else part for part in kept]


def _of_block(block: JsonObject) -> Part:
    if block["type"] == "text":
        return str(block["text"])
    if block["type"] == "resource":
        return _of_contents(block["resource"])
    if block["type"] == "resource_link":
        about = f": {block['description']}" if block.get("description") else ""
        return f"[Link to the resource {block['name']} at {block['uri']}{about}]"
    return _of_binary(block["type"].capitalize(), block["data"], block["mimeType"])


def _of_contents(contents: JsonObject) -> Part:
    what = f"Resource {contents['uri']}"
    if isinstance(contents.get("text"), str):
        return f"[{what}]\n{contents['text']}"
    return _of_binary(
        what, contents["blob"], contents.get("mimeType") or "unknown", contents["uri"]
    )


def _of_binary(what: str, encoded: str, label: str, title: str = "") -> Part:
    """Convert base64 data to an image, a PDF or a text.

    The type is read from the bytes and not from the server's `label`, because an API refuses the
    whole request if an image has the wrong media type.
    """
    if encoded.startswith("data:"):
        encoded = encoded.partition(",")[2]
    try:
        data = base64.b64decode(encoded.replace("-", "+").replace("_", "/") + "==")
    except ValueError:
        return f"[{what} of type {label}, whose data is not valid base64]"
    if media_type := _image_type(data):
        return {"type": "image", "source": _source(media_type, data)}
    if data.startswith(b"%PDF-"):
        title = title[:MAX_TITLE] or "document.pdf"
        return {"type": "document", "source": _source(PDF, data), "title": title}
    if label.startswith("text/") or label.partition(";")[0].endswith(("json", "xml")):
        return f"[{what} of type {label}]\n{data.decode(errors='replace')}"
    return f"[{what} of type {label}, {len(data)} bytes, which cannot be shown]"


def _source(media_type: str, data: bytes) -> JsonObject:
    return {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}


def is_media(data: bytes) -> bool:
    """Whether a file is an image or a PDF that a model can be shown."""
    return bool(_image_type(data)) or data.startswith(b"%PDF-")


def _image_type(data: bytes) -> str | None:
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        return "image/webp"
    return next((kind for start, kind in _SIGNATURES.items() if data.startswith(start)), None)
