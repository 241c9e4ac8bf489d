"""This module converts a `ModelRequest` into the messages and tools of Chat Completions.

That API lacks several things that the Messages API has. A tool's result can only be text, so its
images and PDFs follow in a user message, and an error result says so in its first line. There is no
standard field for reasoning, so it goes back in whichever field the server sent it in.
"""

import functools
from collections.abc import Mapping, Sequence

from .._tools.content import text_block
from ._abilities import Abilities
from ._attachments import fit_attachments, openai_objection
from ._features import Features
from ._history import (
    ERROR_MARK,
    OPENAI,
    REASONING_MARK,
    Block,
    blocks_of,
    context_of,
    file_of,
    function_of,
    legal_name,
    short_id,
    url_of,
)
from ._json import Json, to_json
from ._protocol import ModelRequest

MAX_CALL_ID = 40
# The names of two optional features (see `_features.py`), each taken from the words of its refusal.
# Mistral refuses a user message straight after a tool message, and then gets a short assistant
# message between them. Gemini refuses a call without a signature, and then gets a placeholder.
USER_AFTER_TOOL = "role 'user' after role 'tool'"
UNSIGNED_CALL = "thought_signature"
# The signature that Google documents for a call that another model made.
_PLACEHOLDER_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


def most_needed_tools(request: ModelRequest, count: int) -> list[Block]:
    """Choose `count` tools: the built-in ones, then those last called or found, then the first."""
    last_used: dict[str, int] = {}
    for turn, message in enumerate(request.messages, 1):
        for block in blocks_of(message):
            if block["type"] == "tool_use":
                names = (block["name"], *request.references.get(block["id"], ()))
                last_used.update(dict.fromkeys(names, turn))
    ranked = sorted(
        (tool["name"] for tool in request.tools),
        key=lambda name: (name.startswith("mcp__"), -last_used.get(name, 0)),
    )
    kept = set(ranked[:count])
    return [tool for tool in request.tools if tool["name"] in kept]


def chat_tool(tool: Block) -> Json:
    return {"type": "function", "function": function_of(tool)}


def chat_messages(request: ModelRequest, abilities: Abilities, features: Features) -> list[Json]:
    """Translate a request's system prompt and messages into those of Chat Completions."""
    messages = [{"role": "system", "content": request.system}] if request.system.strip() else []
    ids: dict[str, str] = {}
    objection = functools.partial(openai_objection, takes_pdf_urls=False)
    for message in fit_attachments(request.messages, abilities, features, objection):
        blocks = blocks_of(message)
        if message["role"] == "assistant":
            ids = _call_ids(blocks)
            messages.append(reply := _assistant(blocks, ids))
            if _is_unsigned(reply) and (
                abilities.needs_signed_calls or not features.use(UNSIGNED_CALL)
            ):
                reply["tool_calls"][0]["extra_content"] = _PLACEHOLDER_SIGNATURE
            continue
        for new in _user(blocks, ids):
            after_tool = new["role"] == "user" and messages and messages[-1]["role"] == "tool"
            if after_tool and not features.use(USER_AFTER_TOOL):
                messages.append({"role": "assistant", "content": "I have the results."})
            messages.append(new)
    return messages


def _is_unsigned(reply: Json) -> bool:
    """Whether the first call lacks Gemini's signature, also in OpenRouter's `reasoning_details`."""
    calls = reply.get("tool_calls")
    return bool(calls and "extra_content" not in calls[0] and "reasoning_details" not in reply)


def _call_ids(blocks: Sequence[Block]) -> dict[str, str]:
    """Map each call's id to the id to send. The server's own id is sent back however long."""
    return {
        block["id"]: block.get(OPENAI, {}).get("id") or short_id(block["id"], MAX_CALL_ID)
        for block in blocks
        if block["type"] == "tool_use"
    }


def _assistant(blocks: Sequence[Block], ids: Mapping[str, str]) -> Json:
    """Translate a reply. Its reasoning goes back in the field in which the server sent it."""
    message: Json = {"role": "assistant", "content": _text(blocks)}
    thoughts: list[Json] = []
    for block in blocks:
        if block["type"] == "tool_use":
            function = {"name": legal_name(block["name"]), "arguments": to_json(block["input"])}
            call = {"id": ids[block["id"]], "type": "function", "function": function}
            if "extra_content" in block:
                call["extra_content"] = block["extra_content"]
            message.setdefault("tool_calls", []).append(call)
        elif block["type"] == "thinking" and block.get("signature", "").startswith(REASONING_MARK):
            field = block["signature"].removeprefix(REASONING_MARK)
            if field in ("reasoning", "reasoning_content"):
                message[field] = message.get(field, "") + block["thinking"]
            elif field == "reasoning_details":
                message[field] = block[OPENAI][field]
            elif field == "content":
                thoughts.append({"type": "thinking", "thinking": [text_block(block["thinking"])]})
    if thoughts:
        message["content"] = thoughts + ([text_block(_text(blocks))] if message["content"] else [])
    elif "tool_calls" in message and not message["content"]:
        message["content"] = None
    return message


def _user(blocks: Sequence[Block], ids: Mapping[str, str]) -> list[Json]:
    """Return a message for each tool result, and then a user message with everything else."""
    messages: list[Json] = []
    rest: list[Block] = []
    for block in blocks:
        if block["type"] != "tool_result":
            rest += [*context_of(block), block]
            continue
        call = ids.get(block["tool_use_id"], block["tool_use_id"])
        lines = [ERROR_MARK] if block.get("is_error") else []
        for inner in blocks_of(block):
            if inner["type"] != "text":
                what = "An image" if inner["type"] == "image" else "A document"
                rest += [text_block(f"{what} from the result of call {call}:"), inner]
                lines.append(f"[{what}, shown in the next user message.]")
            else:
                lines.append(_text([inner]))
        content = "\n".join(lines) or "(no output)"
        messages.append({"role": "tool", "tool_call_id": call, "content": content})
    if any(block["type"] != "text" for block in rest):
        messages.append({"role": "user", "content": [_part(block) for block in rest]})
    elif rest or not messages:
        # Send a plain string if possible, since servers for text-only models may refuse a list.
        messages.append({"role": "user", "content": "\n\n".join(_part(b)["text"] for b in rest)})
    return messages


def _part(block: Block) -> Json:
    if block["type"] == "image":
        return {"type": "image_url", "image_url": {"url": url_of(block)}}
    if block["type"] == "document":
        return {"type": "file", "file": file_of(block)}
    return text_block(block["text"])


def _text(blocks: Sequence[Block]) -> str:
    return "".join(block["text"] for block in blocks if block["type"] == "text")
