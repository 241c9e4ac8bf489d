"""Repairs to a conversation that both APIs need. Nothing is changed in place."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from ._json import Json

Block: TypeAlias = Mapping[str, Any]

ERROR_MARK = "The tool reported an error:"
# Thinking from a Chat Completions server has no signature. In its place goes this prefix and the
# field that it came in, which keeps it from an API that would refuse it.
REASONING_MARK = "openai:"


def text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def blocks_of(holder: Block) -> Sequence[Block]:
    """The content of a message or a tool result, which may be given as a string."""
    content = holder.get("content") or ()
    return [text_block(content)] if isinstance(content, str) else content


def legal_name(name: str) -> str:
    """A model may call a tool by any name, which its own API then refuses in the history."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64] or "_"
