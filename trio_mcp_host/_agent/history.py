"""The conversation so far, kept in a form that the model APIs accept whatever the model did."""

import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from .._tools.content import Block
from .._tools.names import MAX_LENGTH, legal
from ..models import ModelReply


@attrs.frozen
class Call:
    id: str
    name: str
    input: dict[str, Any] | None  # `None` if it was cut off or malformed.


class History:
    def __init__(self) -> None:
        self.messages: tuple[Mapping[str, Any], ...] = ()
        self._ids: set[str] = set()

    def add(self, role: str, blocks: Sequence[Mapping[str, Any]]) -> None:
        earlier = self.messages
        if earlier and earlier[-1]["role"] == role:
            earlier, blocks = earlier[:-1], [*earlier[-1]["content"], *blocks]
        if blocks:
            self.messages = (*earlier, {"role": role, "content": list(blocks)})

    def add_reply(self, reply: ModelReply) -> tuple[list[Block], list[Call]]:
        """Return the reply's blocks as they were kept, and its calls."""
        blocks: list[Block] = []
        calls = []
        for given in reply.content:
            block = dict(given)
            if block.get("type") == "tool_use":
                cut_off = reply.stop_reason in _CUT_OFF and given is reply.content[-1]
                calls.append(call := self._call(block, cut_off))
                name = legal(call.name)[:MAX_LENGTH] or "unnamed"
                block |= {"id": call.id, "name": name, "input": call.input or {}}
            if block.get("type") != "text" or str(block.get("text") or "").strip():
                blocks.append(block)
        self.add("assistant", blocks)
        return blocks, calls

    def _call(self, block: Block, cut_off: bool) -> Call:
        id, arguments = str(block.get("id") or ""), block.get("input")
        if id in self._ids or not re.fullmatch(r"[\w-]{1,40}", id, re.ASCII):
            id = f"toolu_{uuid.uuid4().hex}"
        self._ids.add(id)
        whole = isinstance(arguments, dict) and not cut_off
        return Call(id, str(block.get("name") or ""), arguments if whole else None)


_CUT_OFF = ("max_tokens", "model_context_window_exceeded")
