"""The calls in a model's reply, made valid whatever the model did."""

import json
import uuid
from collections.abc import Container, Mapping, Sequence
from typing import Any

import attrs

from ..._calls.local import define
from ..._tools.content import Block
from ...models import ModelReply
from .endings import Ending, ending_of

MAX_DEPTH = 64

# For a model whose `tools` cannot grow. A call to it is unwrapped as soon as it is read.
CALL_TOOL = define(
    "CallTool",
    "Call a tool whose definition was given in a message, and is not among your own tools.",
    ["name", "arguments"],
    name=("string", "The tool's full name"),
    arguments=("object", "Its arguments, as its input_schema describes them"),
)

_DECLINED = ("thinking", "redacted_thinking", "connector_text", "tool_use")


@attrs.frozen
class ToolUse:
    id: str
    name: str
    input: dict[str, Any] | None  # `None` if it was cut off or malformed.


def read_reply(reply: ModelReply, used_ids: Container[str]) -> tuple[list[Block], list[str]]:
    """The reply's blocks, and the ids of the calls whose arguments were cut off or malformed.

    Only what no API would take back is changed.
    """
    blocks: list[Block] = []
    is_malformed: dict[str, bool] = {}
    ending = ending_of(reply.stop_reason, reply.content)
    for given in _after_fallback(reply.content):
        block = dict(given)
        if block.get("type") == "tool_use":
            id, name = str(block.get("id") or ""), str(block.get("name") or "")
            if not id or id in used_ids or id in is_malformed:
                id = f"toolu_{uuid.uuid4().hex}"
            cut_off = ending in (Ending.CUT_OFF, Ending.WINDOW_FULL) and given is reply.content[-1]
            arguments = (
                None if cut_off or ending is Ending.UNUSABLE else _arguments(block.get("input"))
            )
            block |= {"id": id, "name": name, "input": arguments or {}}
            is_malformed[id] = arguments is None
        blocks.append(block)
    return blocks, [id for id, malformed in is_malformed.items() if malformed]


def calls_in(entry: Mapping[str, Any]) -> list[ToolUse]:
    """The calls of a `reply` entry."""
    malformed = entry.get("malformed", ())
    return [
        _unwrap(ToolUse(b["id"], b["name"], None if b["id"] in malformed else b["input"]))
        for b in entry["content"]
        if b.get("type") == "tool_use"
    ]


def _after_fallback(blocks: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Where the API handed a turn to another model, the first one's thoughts and calls are void."""
    handoff = max((n for n, b in enumerate(blocks) if b.get("type") == "fallback"), default=0)
    return [b for n, b in enumerate(blocks) if n >= handoff or b.get("type") not in _DECLINED]


def _unwrap(call: ToolUse) -> ToolUse:
    """A call through `CallTool` is a call to the tool that it names, for rules and hooks too."""
    if call.name != CALL_TOOL["name"] or call.input is None:
        return call
    arguments = call.input.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None
    return ToolUse(call.id, str(call.input.get("name") or ""), _arguments(arguments))


def _arguments(value: object) -> dict[str, Any] | None:
    return value if isinstance(value, dict) and _is_shallow(value) else None


def _is_shallow(value: object, depth: int = 0) -> bool:
    if not isinstance(value, dict | list):
        return True
    inner = value.values() if isinstance(value, dict) else value
    return depth < MAX_DEPTH and all(_is_shallow(item, depth + 1) for item in inner)
