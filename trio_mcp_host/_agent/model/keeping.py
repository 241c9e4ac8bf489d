"""This module chooses and shortens the entries that a compaction keeps beside its summary.

A summary may drop details, so it must not replace anything that the model has not acted on yet,
such as the latest tool results. Those entries are kept. If one is too large, its content is saved
to a file that the model can read, and the entry keeps the file's name and the text's start and end.
"""

import json
from collections.abc import Iterator, Sequence

from ..._calls.saved import Outputs
from ..._tools.content import Block, as_plain_blocks, text_block, text_of
from ...models._tokens import estimate
from ..transcript.entries import Entry, call_ids, last_answer
from ..transcript.render import is_withdrawn, without_thinking

# Tokens. Shortening less would not help: the note that names the file is about this long.
_SMALLEST_SHARE = 64
# A notice with any of these fields is not kept. The compaction describes the servers, tools and
# skills afresh, `kept_skills` keeps the loaded skills, and an unfinished reply is dropped.
_OUTDATED = frozenset({"servers", "tools", "changed", "back", "gone", "unfinished"})
_OUTDATED |= {"skills", "skill"}


async def unseen(
    entries: Sequence[Entry],
    prompt: Sequence[Entry],
    share: int,
    outputs: Outputs,
    *,
    keep_media: bool,
) -> list[Entry]:
    """Return the entries that the model has not acted on, shortened where necessary.

    A result is kept together with the reply that made its call.

    Args:
        entries: The transcript's entries, with the revisions applied.
        prompt: The entries of the running prompt, which are never shortened here.
        share: The tokens that the replies may take in all. The other entries get as many again.
        outputs: Where content that does not fit is saved.
        keep_media: Whether images and documents stay in the entries, whatever their size.
    """
    waiting = list(_waiting(entries))
    replies = sum(entry["type"] == "reply" for entry in waiting)
    each = share // max(sum(entry not in prompt for entry in waiting) - replies, 1)
    kept = []
    for entry in waiting:
        if entry["type"] == "reply":
            entry = await _calls_of(entry, share // replies, outputs)
        elif entry not in prompt:
            entry = await shortened(entry, each, outputs, keep_media=keep_media)
        kept.append(entry)
    return kept


def _waiting(entries: Sequence[Entry]) -> Iterator[Entry]:
    """Yield the entries that a compaction must keep, from the model's last answer on."""
    calls: list[str] = []
    for entry in entries[last_answer(entries) :]:
        match entry["type"]:
            case _ if is_withdrawn(entry):
                pass
            case "reply" if calls := call_ids(entry):
                yield entry
            case "result" if entry["tool_use_id"] in calls:
                yield {k: v for k, v in entry.items() if k not in ("found", "tools")}
            case "prompt":
                yield entry
            case "notice" if _OUTDATED.isdisjoint(entry):
                yield entry


async def shortened(entry: Entry, share: int, outputs: Outputs, *, keep_media: bool) -> Entry:
    """Shorten the text of a prompt, result or notice to about `share` tokens."""
    if entry["type"] == "notice":
        return entry | {"text": await short_text(entry["text"], share, outputs)}
    if estimate(entry["content"]) <= max(share, _SMALLEST_SHARE):
        return entry
    blocks = [dict(part) for block in entry["content"] for part in as_plain_blocks(block)]
    text = await short_text(text_of(blocks), share, outputs)
    media = [block for block in blocks if block["type"] != "text"]
    if not keep_media:
        media = [await _in_a_file(block, outputs) for block in media]
    elif text == text_of(blocks):
        return entry
    return entry | {"content": [text_block(text), *media] if text.strip() else media}


async def _in_a_file(block: Block, outputs: Outputs) -> Block:
    """Save an image or a document, and return a note that says where it is."""
    saved = len(outputs.paths)
    fate = await outputs.set_aside([block])
    if len(outputs.paths) == saved:  # It could not be saved, so this is the only copy.
        return block
    return text_block(f"Left out for lack of room. {fate}")


async def short_text(text: str, share: int, outputs: Outputs) -> str:
    """Return `text` if it fits in `share` tokens. Otherwise save it, and return an excerpt."""
    if estimate(text) <= max(share, _SMALLEST_SHARE):
        return text
    saved = len(outputs.paths)
    fate = await outputs.save("result", text)
    if len(outputs.paths) == saved:  # It could not be saved, so this is the only copy.
        return text
    return f"This was too long to keep here. {fate}\nIn short:\n{clip(text, max(share, 2))}"


async def _calls_of(reply: Entry, share: int, outputs: Outputs) -> Entry:
    """Reduce a large reply to its calls, which must stay for their results to be accepted."""
    reply = without_thinking(reply) | {"usage": {}}
    if estimate(reply["content"]) <= share:
        return reply
    each = share // len(call_ids(reply))
    content: list[Block] = []
    for block in reply["content"]:
        if block.get("type") == "thinking":  # Some servers refuse a call without its thinking.
            content.append(block | {"thinking": clip(block["thinking"], _SMALLEST_SHARE)})
        elif block.get("type") == "tool_use":
            arguments = json.dumps(block["input"], ensure_ascii=False)
            if (short := await short_text(arguments, each, outputs)) != arguments:
                block = block | {"input": {"note_from_the_host": short}}
            content.append(block)
    return reply | {"content": content}


def clip(text: str, size: int) -> str:
    """Shorten `text` to about `size` characters by cutting out its middle."""
    return text if len(text) <= size else f"{text[: size // 2]} [...] {text[-(size // 2) :]}"
