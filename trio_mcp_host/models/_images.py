"""Keeping a request's images within the APIs' limits.

A refused image stays in the history, so it would fail every later request as well.
"""

import base64
import struct
from collections.abc import Callable, Sequence

from .._tools.content import text_block
from ._history import Block, blocks_of

# Past 20 images, Anthropic takes none over 2,000 pixels.
MAX_IMAGES = 20
# Bedrock takes no request over 20 MB, and any gateway may lead there. The rest is for the text.
MAX_IMAGE_TOTAL = 16_000_000
# Leaving out an old image spoils the prompt cache, so it is done seldom.
IMAGES_DROPPED_TOGETHER = 10
# A JPEG gives its size in a frame header, after at most a few blocks of metadata.
_JPEG_FRAMES = (0xC0, 0xC1, 0xC2)
_JPEG_HEAD = 128 * 1024


def limit_images(
    messages: Sequence[Block], objection: Callable[[Block], str | None] = lambda source: None
) -> Sequence[Block]:
    """Put text in place of each image that `objection` faults, and of the oldest if too many."""
    sources = _image_sources(messages)
    if not sources:
        return messages
    reasons = [objection(source) for source in sources]
    sizes = {n: len(sources[n].get("data", "")) for n, why in enumerate(reasons) if why is None}
    kept = list(sizes)
    while len(kept) > MAX_IMAGES:
        del kept[:IMAGES_DROPPED_TOGETHER]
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


def _image_sources(blocks: Sequence[Block]) -> list[Block]:
    sources = []
    for block in blocks:
        if (kind := block.get("type")) == "image":
            sources.append(block["source"])
        elif kind == "tool_result" or block.get("role") == "user":
            sources += _image_sources(blocks_of(block))
    return sources


def longest_side(data: str) -> int:
    """The pixels on the longer side of a PNG or a JPEG, as screenshots are; 0 if not known."""
    try:
        if data.startswith("iVBORw0KGg"):
            return int(max(struct.unpack_from(">II", base64.b64decode(data[:32]), 16)))
        if data.startswith("/9j/"):
            head, at = base64.b64decode(data[:_JPEG_HEAD]), 2
            while head[at + 1] not in _JPEG_FRAMES:
                at += 2 + struct.unpack_from(">H", head, at + 2)[0]
            return int(max(struct.unpack_from(">HH", head, at + 5)))
    except (ValueError, IndexError, struct.error):
        pass
    return 0
