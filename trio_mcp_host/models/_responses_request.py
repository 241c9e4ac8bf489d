"""This module converts a `ModelRequest` into the body of a Responses API request.

The API silently drops earlier reasoning if anything before it has changed. So each reply is sent
back as the items that it came in, and a tool that came later is declared at the point where it
joined the conversation, in an `additional_tools` item.
"""

from collections.abc import Sequence

from ._abilities import Abilities
from ._attachments import fit_attachments, openai_objection
from ._features import Features
from ._history import (
    ERROR_MARK,
    OPENAI,
    Block,
    blocks_of,
    context_of,
    file_of,
    function_of,
    legal_name,
    short_id,
    url_of,
)
from ._json import Json, parse_arguments, to_json
from ._protocol import ModelRequest

MAX_CALL_ID = 64


def responses_request(
    request: ModelRequest, abilities: Abilities, features: Features, *, native: bool
) -> Json:
    """The `instructions`, `tools` and `input` of a request; `None` for one that is left out."""
    deferred = request.deferred if native else frozenset()
    waiting = {tool["name"]: tool for tool in request.tools if tool["name"] in deferred}
    declared: set[str] = set()
    items: list[Json] = []
    messages = fit_attachments(request.messages, abilities, features, openai_objection)
    for index, message in enumerate(messages):
        blocks = blocks_of(message)
        if message["role"] == "assistant":
            items += _assistant(blocks, declared)
            continue
        results = [block for block in blocks if block["type"] == "tool_result"]
        items += map(_output, results)
        names = [name for r in results for name in request.references.get(r["tool_use_id"], ())]
        names += request.additions.get(index, ())
        if tools := [_tool(waiting.pop(name)) for name in names if name in waiting]:
            items.append({"type": "additional_tools", "role": "developer", "tools": tools})
            declared.update(tool["name"] for tool in tools)
        if rest := _parts([block for block in blocks if block["type"] != "tool_result"]):
            items.append({"type": "message", "role": "user", "content": rest})
    return {
        "instructions": request.system if request.system.strip() else None,
        "tools": [_tool(tool) for tool in request.tools if tool["name"] not in deferred] or None,
        "input": items,
    }


def _tool(tool: Block) -> Json:
    # Without `strict: false`, the API makes every optional argument required.
    return {"type": "function", **function_of(tool), "strict": False}


def _assistant(blocks: Sequence[Block], declared: set[str]) -> list[Json]:
    items = [item for block in blocks if (item := _item(block, declared))]
    # The API refuses a reasoning item without the item that followed it, as in a reply that was cut
    # off. It also refuses an item's id without the reasoning that came before it.
    while items and items[-1]["type"] == "reasoning":
        items.pop()
    if any(item["type"] == "reasoning" for item in items):
        return items
    return [_without_id(item) for item in items]


def _item(block: Block, declared: set[str]) -> Json | None:
    """Return the input item for one block of a reply, or `None` to leave the block out."""
    item: Json = block.get(OPENAI, {}).get("item") or {}
    if block["type"] == "tool_use":
        call = {
            **item,
            "type": "function_call",
            "call_id": short_id(block["id"], MAX_CALL_ID),
            "name": legal_name(block["name"]),
        }
        if parse_arguments(item.get("arguments", "")) != block["input"]:
            call["arguments"] = to_json(block["input"])
        if not item and block["name"] in declared:  # Another model made this call.
            call["namespace"] = block["name"]
        return call
    if block["type"] == "text" and not item and block["text"]:
        return {"type": "message", "role": "assistant", "content": block["text"]}
    if item.get("type") == "reasoning" and not (
        item.get("encrypted_content") or item.get("content")
    ):
        return None  # The item has only an id, and the API has stored nothing under it.
    return item or None


def _without_id(item: Json) -> Json:
    if item["type"] == "function_call":
        return {key: value for key, value in item.items() if key != "id"}
    if item["type"] == "message" and "id" in item:
        text = "".join(part.get("text") or part.get("refusal") or "" for part in item["content"])
        phase = {"phase": item["phase"]} if item.get("phase") else {}
        return {"type": "message", "role": "assistant", "content": text, **phase}
    return item


def _output(result: Block) -> Json:
    parts = [{"type": "input_text", "text": ERROR_MARK}] if result.get("is_error") else []
    parts += _parts(blocks_of(result))
    output: object = parts
    if all(part["type"] == "input_text" for part in parts):  # Some servers take only a string.
        output = "\n".join(part["text"] for part in parts) or "(no output)"
    call_id = short_id(result["tool_use_id"], MAX_CALL_ID)
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def _parts(blocks: Sequence[Block]) -> list[Json]:
    return [_part(inner) for block in blocks for inner in (*context_of(block), block)]


def _part(block: Block) -> Json:
    if block["type"] == "image":
        return {"type": "input_image", "image_url": url_of(block), "detail": "auto"}
    if block["type"] == "document":
        return {"type": "input_file", **file_of(block)}
    return {"type": "input_text", "text": block["text"]}
