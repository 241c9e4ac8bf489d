"""The conversation so far, kept in a form that the model APIs accept whatever the model did."""

import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from .._tools.content import Block, text_block
from ..models import ModelReply

MAX_DEPTH = 64

_CUT_OFF = ("max_tokens", "model_context_window_exceeded")
_THINKING = ("thinking", "redacted_thinking")
_LEFT_OUT = "[This result was left out, because the model's API refused the request that had it.]"


@attrs.frozen
class Call:
    id: str
    name: str
    input: dict[str, Any] | None  # `None` if it was cut off or malformed.


@attrs.frozen
class Outcome:
    blocks: list[Block]
    is_error: bool = False
    structured: Any = None

    def for_model(self, call: Call) -> Block:
        block = {"type": "tool_result", "tool_use_id": call.id, "content": self.blocks}
        return block | {"is_error": True} if self.is_error else block


class Refusal(Exception):
    """Its text is the call's error result."""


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
        """Return the reply's blocks, made valid, and its calls."""
        blocks: list[Block] = []
        calls = []
        for given in reply.content:
            block = dict(given)
            if block.get("type") == "tool_use":
                cut_off = reply.stop_reason in _CUT_OFF and given is reply.content[-1]
                calls.append(call := self._call(block, cut_off))
                block |= {"id": call.id, "name": call.name, "input": call.input or {}}
            if block.get("type") != "text" or str(block.get("text") or "").strip():
                blocks.append(block)
        kept = list(blocks)
        while kept and kept[-1].get("type") in _THINKING:  # It was cut off, and has no signature.
            kept.pop()
        self.add("assistant", kept)
        return blocks, calls

    def _call(self, block: Block, cut_off: bool) -> Call:
        id, arguments = str(block.get("id") or ""), block.get("input")
        if id in self._ids or not re.fullmatch(r"[\w-]{1,40}", id, re.ASCII):
            id = f"toolu_{uuid.uuid4().hex}"
        self._ids.add(id)
        whole = isinstance(arguments, dict) and not cut_off and _is_shallow(arguments)
        return Call(id, str(block.get("name") or ""), arguments if whole else None)

    def drop_results(self, start: int) -> None:
        """Keep the calls from message `start` on, so that the model knows that they ran."""

        def emptied(block: Block) -> Block:
            is_result = block.get("type") == "tool_result"
            return block | {"content": [text_block(_LEFT_OUT)]} if is_result else block

        later = ({**m, "content": list(map(emptied, m["content"]))} for m in self.messages[start:])
        self.messages = (*self.messages[:start], *later)


def _is_shallow(value: object, depth: int = 0) -> bool:
    if not isinstance(value, dict | list):
        return True
    inner = value.values() if isinstance(value, dict) else value
    return depth < MAX_DEPTH and all(_is_shallow(item, depth + 1) for item in inner)
