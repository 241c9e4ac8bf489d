"""This module keeps a request's images and documents within what its model and API accept.

An attachment stays in the history, so one that is refused would fail every later request too. It is
therefore replaced by a note that tells the model what is missing. An attachment in the newest
prompt is an error instead, since the user is asking about it and can still send something else.
"""

import base64
import logging
import struct
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from .._errors import ModelError
from .._tools.content import as_plain_blocks, is_pdf, is_text_document, text_block
from ._abilities import Abilities
from ._features import Features
from ._history import Block, blocks_of

logger = logging.getLogger("trio_mcp_host.models")

# In a request with more than 20 images, Anthropic refuses any over 2,000 pixels a side. Bedrock and
# Vertex count documents among the 20.
MAX_IMAGES = 20
MAX_SIDE_AMONG_MANY = 2000
# Bytes of base64. Bedrock refuses a request over 20 MB, and any gateway may lead there. The other 4
# MB are left for the text.
MAX_ATTACHED = 16_000_000
# Dropping an old image invalidates the prompt cache, so several are dropped at once.
IMAGES_DROPPED_TOGETHER = 10
# A JPEG gives its size in a frame header, after at most a few blocks of metadata.
_JPEG_FRAMES = (0xC0, 0xC1, 0xC2)
_JPEG_HEAD = 128 * 1024

NO_ROOM = "the request has no room for it"
_PART_REFUSAL = r"content\W{0,8}type|message format|unknown variant|multi-?modal"
ATTACHMENT_REFUSALS = {
    "image": rf"image|vision|{_PART_REFUSAL}",
    "document": rf"pdf|document\b|(\b|_)file|{_PART_REFUSAL}",
}


def fit_attachments(
    messages: Sequence[Block],
    abilities: Abilities,
    features: Features,
    objection: Callable[[Block], str | None],
    *,
    has_text_documents: bool = False,
) -> Sequence[Block]:
    """Return the messages with a note in place of each attachment that cannot be sent.

    `objection` returns the reason why the API would refuse a block, or `None`. Unless the API
    `has_text_documents`, a text document is converted to plain text.

    Raises:
        ModelError: An attachment in the newest prompt cannot be sent.
    """
    if not (found := list(_attachments(messages))):
        return messages
    if not has_text_documents and any(is_text_document(block) for block, _, _ in found):
        messages = _rewrite(messages, as_plain_blocks)
        found = list(_attachments(messages))
    reasons: dict[int, str] = {}
    kept_whole: set[int] = set()
    for n, (block, in_prompt, is_newest) in enumerate(found):
        reason = objection(block) or _ruled_out(block, abilities)
        if in_prompt and is_newest:
            if reason:
                message = f"the prompt's {block['type']} cannot be sent: {reason}"
                raise ModelError(message, kind="invalid_request")
            features.files.append(_feature(block))
        elif reason or _was_refused(block, abilities, features):
            reasons[n] = reason or "the model's API refused it"
            if in_prompt or is_newest:
                kind = block["type"]
                logger.warning("the model is not shown a block of type %r: %s", kind, reasons[n])
        if in_prompt and (is_newest or is_pdf(block)):
            kept_whole.add(n)
    sendable = {n: block for n, (block, _, _) in enumerate(found) if n not in reasons}
    reasons |= dict.fromkeys(without_room(sendable, kept_whole), NO_ROOM)
    if not reasons:
        return messages
    replaced = (note(b, reasons[n]) if n in reasons else b for n, (b, _, _) in enumerate(found))
    return _rewrite(messages, lambda block: [next(replaced)])


def without_room(attachments: Mapping[int, Block], kept_whole: Collection[int]) -> set[int]:
    """Return the keys of the oldest attachments that must be dropped for the rest to fit.

    Those in `kept_whole` are never dropped.
    """
    files = {n: b for n, b in attachments.items() if b["type"] == "image" or is_pdf(b)}
    images = [n for n, block in files.items() if block["type"] == "image"]
    counted, count = len(images), 0
    documents = sum(block["type"] == "document" for block in attachments.values())
    if documents and counted + documents > MAX_IMAGES:
        sides = (longest_side(files[n]["source"].get("data", "")) for n in images)
        counted += documents if any(side > MAX_SIDE_AMONG_MANY for side in sides) else 0
    while counted - count > MAX_IMAGES:
        count += IMAGES_DROPPED_TOGETHER
    dropped = set([n for n in images if n not in kept_whole][:count])
    sizes = {n: len(b["source"].get("data", "")) for n, b in files.items() if n not in dropped}
    excess = sum(sizes.values()) - MAX_ATTACHED
    for n, size in sizes.items():
        if excess > 0 and n not in kept_whole:
            dropped.add(n)
            excess -= size
    return dropped


def note(block: Block, reason: str) -> dict[str, str]:
    """Return the text block that tells the model why an attachment was left out."""
    what = "An image" if block["type"] == "image" else f"A {block['type']} block"
    return text_block(f"[{what} was left out: {reason}.]")


def openai_objection(block: Block, *, takes_pdf_urls: bool = True) -> str | None:
    """Return why OpenAI's APIs would refuse this block, or `None`."""
    if block["type"] != "image" and not is_pdf(block):
        return "this model cannot take it"
    kind = block["source"].get("type")
    if kind == "base64" or (kind == "url" and (takes_pdf_urls or block["type"] == "image")):
        return None
    return f"this API takes no source of type {kind!r}, so give its data as base64"


def _ruled_out(block: Block, abilities: Abilities) -> str | None:
    """Return a reason if the model is known not to read this kind of block."""
    if block["type"] == "image" and abilities.images is False:
        return "this model takes no images"
    return "this model takes no PDFs" if is_pdf(block) and abilities.pdfs is False else None


def _was_refused(block: Block, abilities: Abilities, features: Features) -> bool:
    """Whether the API has refused this file.

    Any model may refuse a PDF that is damaged or has a password. An image is blamed only if it is
    not known whether the model reads images.
    """
    if is_pdf(block) or (block["type"] == "image" and abilities.images is None):
        return not features.use_file(_feature(block))
    return False


def _feature(block: Block) -> str:
    """Name a file for `Features`. A `str` caches its hash, so the data is read only once."""
    source = block.get("source")
    values = source.values() if isinstance(source, Mapping) else ()
    return f"{block['type']}={hash(frozenset(v for v in values if isinstance(v, str)))}"


def _attachments(messages: Sequence[Block]) -> Iterator[tuple[Block, bool, bool]]:
    """Yield (block, is in a prompt, is in the last message) for each block that is not text."""
    for number, message in enumerate(messages, 1):
        for block in blocks_of(message) if message["role"] == "user" else ():
            in_prompt = block["type"] != "tool_result"
            for inner in (block,) if in_prompt else blocks_of(block):
                if inner["type"] != "text":
                    yield inner, in_prompt, number == len(messages)


def _rewrite(messages: Sequence[Block], change: Callable[[Block], Sequence[Block]]) -> list[Block]:
    """Apply `change` to what `_attachments` finds, in the same order."""

    def within(holder: Block) -> Block:
        content: list[Block] = []
        for block in blocks_of(holder):
            if block["type"] == "tool_result" and "role" in holder:
                content.append(within(block))
            else:
                content += [block] if block["type"] == "text" else change(block)
        return {**holder, "content": content}

    return [within(message) if message["role"] == "user" else message for message in messages]


def longest_side(data: str) -> int:
    """Return the longer side of a base64 PNG or JPEG in pixels, or 0 for any other data."""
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
