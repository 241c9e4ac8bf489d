"""A `ModelRequest` as the Messages API wants it."""

from collections.abc import Mapping, Sequence

from ._history import ERROR_MARK, REASONING_MARK, Block, blocks_of, legal_name, text_block
from ._images import limit_images, longest_side
from ._json import Json
from ._protocol import ModelRequest

MAX_IMAGE_BASE64 = 5 * 1024 * 1024
MAX_IMAGE_SIDE = 8000


def messages_request(request: ModelRequest, *, native: bool, cache: bool) -> Json:
    """The `system`, `tools` and `messages` of a request; `None` for one that is left out."""
    references = _references(request) if native else {}
    messages = [
        {"role": message["role"], "content": content}
        for message in limit_images(request.messages, _image_objection)
        if (content := _content(message, references))
    ]
    # The model sees a deferred tool only through a reference. One that joined the conversation
    # in another way, such as by a direct call, has to be listed in the open.
    hidden = request.deferred & {name for names in references.values() for name in names}
    if all(tool["name"] in hidden for tool in request.tools):
        hidden = frozenset()  # The API wants at least one in the open.
    listed = [tool for tool in request.tools if tool["name"] not in hidden]
    deferred = [{**tool, "defer_loading": True} for tool in request.tools if tool["name"] in hidden]
    system: list[Block] = [text_block(request.system)] if request.system.strip() else []
    if cache:
        # The first breakpoint serves other conversations with the same start. The API looks only
        # 20 blocks back from a breakpoint, so the end of the previous request is marked too.
        # That leaves the last of the four to `extra_body`.
        turns = [message["content"] for message in messages if message["role"] == "user"]
        for blocks in filter(None, (system or listed, *turns[-2:])):
            blocks[-1] = {**blocks[-1], "cache_control": {"type": "ephemeral"}}
    return {"system": system or None, "tools": [*listed, *deferred] or None, "messages": messages}


def _references(request: ModelRequest) -> dict[str, list[str]]:
    """What each search in the history found, less the tools that have gone since."""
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
    content: list[Block] = []
    for block in blocks_of(message):
        if block["type"] == "tool_result":
            content.append(_result(block, references.get(block["tool_use_id"], ())))
        elif block["type"] == "tool_use":
            call = {**block, "name": legal_name(block["name"])}
            call.pop("extra_content", None)  # Left by a Chat Completions model.
            content.append(call)
        elif not (_is_blank(block) or str(block.get("signature")).startswith(REASONING_MARK)):
            content.append(block)
    if not content and message["role"] == "user":
        return [text_block("(empty)")]
    return content


def _result(block: Block, found: Sequence[str]) -> Block:
    if found:
        return {**block, "content": [{"type": "tool_reference", "tool_name": n} for n in found]}
    content = [inner for inner in blocks_of(block) if not _is_blank(inner)]
    if block.get("is_error") and (not content or any(c["type"] != "text" for c in content)):
        # The API takes `is_error` only on a result that is text, and all text.
        return {**block, "is_error": False, "content": [text_block(ERROR_MARK), *content]}
    return {**block, "content": content}


def _is_blank(block: Block) -> bool:
    return block["type"] == "text" and not block["text"].strip()


def _image_objection(source: Block) -> str | None:
    if len(source.get("data", "")) > MAX_IMAGE_BASE64:
        return "it is over the model's limit of 5 MB"
    if longest_side(source.get("data", "")) > MAX_IMAGE_SIDE:
        return f"a side of it is over the model's limit of {MAX_IMAGE_SIDE} pixels"
    return None
