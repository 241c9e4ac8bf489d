"""This module converts a `ModelRequest` into the body of a Messages API request.

The shapes are already the same. What remains is to declare the tools that came later, set cache
breakpoints, and repair history that the API would refuse, such as another model's call ids.
Claude's thinking, and blocks of unknown types, are sent back unchanged.
"""

import hashlib
from collections.abc import Mapping, Sequence

from .._tools.content import text_block
from .._tools.names import legal
from ._attachments import longest_side
from ._history import ERROR_MARK, REASONING_MARK, Block, blocks_of, legal_name
from ._json import Json
from ._protocol import ModelRequest

MAX_IMAGE_BASE64 = 5 * 1024 * 1024
MAX_IMAGE_SIDE = 8000
TOOL_CHANGES_BETA = "mid-conversation-tool-changes-2026-07-01"

_FOREIGN_FIELDS = {"extra_content", "openai"}  # Left by a model behind one of OpenAI's APIs.


def messages_request(request: ModelRequest, *, native: bool, cache: Json | None) -> Json:
    """Return the `system`, `tools` and `messages` of a request. `None` leaves a field out.

    `cache` is the `cache_control` for each breakpoint, or `None` for no breakpoints.

    With `native`, a tool that came later is sent with `defer_loading`, and enters the context at
    the point where it came. That is a `tool_reference` in a search's result, or a `tool_addition`
    in a system message. The system message has only the tool's name, so that text from a server
    never gets the authority of the system role.
    """
    references = _references(request) if native else {}
    additions = request.additions if native else {}
    messages: list[Json] = []
    for index, message in enumerate(request.messages):
        if content := _content(message, references):
            messages.append({"role": message["role"], "content": content})
        if names := additions.get(index):
            messages.append({"role": "system", "content": list(map(_addition, names))})
    later = request.deferred if native else frozenset()
    if all(tool["name"] in later for tool in request.tools):
        later = frozenset()  # The API needs at least one tool that is not deferred.
    reached = {name for names in (*references.values(), *additions.values()) for name in names}
    hidden = later & reached
    listed = [tool for tool in request.tools if tool["name"] not in later]
    deferred = [{**tool, "defer_loading": True} for tool in request.tools if tool["name"] in hidden]
    system: list[Block] = [text_block(request.system)] if request.system.strip() else []
    if cache:
        # The first breakpoint serves other conversations with the same start. The API looks only
        # 20 blocks back from a breakpoint, so the end of the previous request is marked too.
        # That leaves the last of the four to `extra_body`.
        turns = [message["content"] for message in messages if message["role"] == "user"]
        for blocks in filter(None, (system or listed, *turns[-2:])):
            blocks[-1] = {**blocks[-1], "cache_control": cache}
    tools = [*listed, *deferred, *request.server_tools]
    return {"system": system or None, "tools": tools or None, "messages": messages}


def betas_of(request: ModelRequest, *, native: bool) -> list[str]:
    return [*request.betas, *([TOOL_CHANGES_BETA] if native and request.additions else [])]


def has_new_form(request: ModelRequest) -> bool:
    """Whether the last message is the first to use `tool_reference` or `tool_addition`."""
    last = len(request.messages) - 1
    results = {b.get("tool_use_id") for m in request.messages[last:] for b in blocks_of(m)}
    references = request.references.keys()
    return request.additions.keys() == {last} or (bool(references) and references <= results)


def _addition(name: str) -> Block:
    return {"type": "tool_addition", "tool": {"type": "tool_reference", "name": name}}


def _references(request: ModelRequest) -> dict[str, list[str]]:
    """Return the tools that each search found, except those that the request no longer has."""
    if not request.references:
        return {}
    present = {tool["name"] for tool in request.tools}
    return {
        call: [name for name in request.references[call] if name in present]
        for message in request.messages
        for block in blocks_of(message)
        if block["type"] == "tool_result"
        and (call := block["tool_use_id"]) in request.references
        and not block.get("is_error")
    }


def _content(message: Block, references: Mapping[str, Sequence[str]]) -> list[Block]:
    """Return a message's blocks, repaired or left out where the API would refuse them."""
    content: list[Block] = []
    blocks = [block for block in blocks_of(message) if not _is_foreign(block)]
    for index, block in enumerate(blocks):
        if not _FOREIGN_FIELDS.isdisjoint(block):
            block = {key: value for key, value in block.items() if key not in _FOREIGN_FIELDS}
        if block["type"] == "tool_result":
            result = _result(block, references.get(block["tool_use_id"], ()))
            result["tool_use_id"] = _legal_id(block["tool_use_id"])
            content.append(result)
        elif block["type"] == "tool_use":
            mended = {"id": _legal_id(block["id"]), "name": legal_name(block["name"])}
            content.append({**block, **mended})
        elif not _is_blank(block) or (block["text"] and _is_thought(blocks[index + 1 : index + 2])):
            content.append(block)
    if not content and message["role"] == "user":
        return [text_block("(empty)")]
    return content


def _is_foreign(block: Block) -> bool:
    """Whether the block came from one of OpenAI's APIs and has no equivalent here."""
    if "signature" in block:
        return str(block["signature"]).startswith(REASONING_MARK)
    return bool(block["type"] == "openai_item")


def _is_thought(following: Sequence[Block]) -> bool:
    """Whether thinking follows. White space before it is covered by its signature, so stays."""
    return any(block["type"] in ("thinking", "redacted_thinking") for block in following)


def _legal_id(given: str) -> str:
    if given and legal(given) == given:
        return given
    return f"toolu_{hashlib.sha256(given.encode(errors='replace')).hexdigest()[:24]}"


def _result(block: Block, found: Sequence[str]) -> Json:
    if found:
        return {**block, "content": [{"type": "tool_reference", "tool_name": n} for n in found]}
    content = [inner for inner in blocks_of(block) if not _is_blank(inner)]
    if block.get("is_error") and (not content or any(c["type"] != "text" for c in content)):
        # The API accepts `is_error` only on a result that has text and nothing else.
        return {**block, "is_error": False, "content": [text_block(ERROR_MARK), *content]}
    return {**block, "content": content}


def _is_blank(block: Block) -> bool:
    return block["type"] == "text" and not block["text"].strip()


def image_objection(block: Block) -> str | None:
    """Return why the API would refuse this image, or `None`."""
    source = block["source"] if block["type"] == "image" else {}
    if len(source.get("data", "")) > MAX_IMAGE_BASE64:
        return "it is over the model's limit of 5 MB"
    if longest_side(source.get("data", "")) > MAX_IMAGE_SIDE:
        return f"a side of it is over the model's limit of {MAX_IMAGE_SIDE} pixels"
    return None
