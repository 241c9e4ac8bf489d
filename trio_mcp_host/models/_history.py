"""Repairs to a conversation that both APIs need. Nothing is changed in place."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from ._json import Json

Block: TypeAlias = Mapping[str, Any]

ERROR_MARK = "The tool reported an error:"
# Thinking from a Chat Completions server has no signature. In its place goes this prefix and the
# field that it came in, which keeps it from an API that would refuse it.
REASONING_MARK = "openai:"

# Past 20 images, Anthropic takes none over 2,000 pixels; and no request over 32 MB.
MAX_IMAGES = 20
MAX_IMAGE_TOTAL = 24_000_000
# Leaving out an old image spoils the prompt cache, so it is done seldom.
_IMAGES_DROPPED_TOGETHER = 10


def text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def blocks_of(holder: Block) -> Sequence[Block]:
    """The content of a message or a tool result, which may be given as a string."""
    content = holder.get("content") or ()
    return [text_block(content)] if isinstance(content, str) else content


def legal_name(name: str) -> str:
    """A model may call a tool by any name, which its own API then refuses in the history."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64] or "_"


def limit_images(
    messages: Sequence[Block], objection: Callable[[Block], str | None] = lambda source: None
) -> Sequence[Block]:
    """Put text in place of each image that `objection` faults, and of the oldest if too many."""
    sources = [source for message in messages for source in _image_sources(message)]
    if not sources:
        return messages
    reasons = [objection(source) for source in sources]
    sizes = {n: len(sources[n].get("data", "")) for n, why in enumerate(reasons) if why is None}
    kept = list(sizes)
    while len(kept) > MAX_IMAGES:
        del kept[:_IMAGES_DROPPED_TOGETHER]
    while sum(sizes[n] for n in kept) > MAX_IMAGE_TOTAL:
        del kept[0]
    for n in sizes.keys() - kept:
        reasons[n] = "the request has no room for it"
    verdicts = iter(reasons)

    def replace(block: Block) -> Block:
        if block.get("type") == "image" and (reason := next(verdicts)):
            return text_block(f"[An image was left out: {reason}.]")
        if block.get("type") == "tool_result" or block.get("role") == "user":
            return {**block, "content": [replace(inner) for inner in blocks_of(block)]}
        return block

    return [replace(message) for message in messages] if any(reasons) else messages


def _image_sources(block: Block) -> list[Block]:
    if block.get("type") == "image":
        return [block["source"]]
    if block.get("type") == "tool_result" or block.get("role") == "user":
        return [source for inner in blocks_of(block) for source in _image_sources(inner)]
    return []
