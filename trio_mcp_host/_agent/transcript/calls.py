"""This module reads the tool calls in a model's reply.

A model may repeat a call's id, leave it out, or give arguments that are cut off or are not a JSON
object. Such a reply is repaired before it is stored, so that an API will accept it as history.
"""

import json
import uuid
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from ..._calls.local import define
from ..._tools.content import Block
from ...models import ModelReply
from .endings import Ending, ending_of

# Arguments that are nested deeper than this count as malformed.
MAX_DEPTH = 64

# The tool through which a model calls later tools, if its list of tools cannot grow. `calls_in`
# turns such a call into a call to the tool that it names.
CALL_TOOL = define(
    "CallTool",
    "Call a tool whose definition was given in a message, and is not among your own tools.",
    ["name", "arguments"],
    name=("string", "The tool's full name"),
    arguments=("object", "Its arguments, as its input_schema describes them"),
)

# The types of block that are discarded when the API switches to another model in mid-reply.
_DECLINED = ("thinking", "redacted_thinking", "connector_text", "tool_use")


class ToolUse(NamedTuple):
    """One tool call that a model has asked for."""

    id: str
    name: str
    input: dict[str, Any] | None  # `None` if the arguments were cut off or malformed.


def read_reply(reply: ModelReply, used_ids: Container[str]) -> tuple[list[Block], list[str]]:
    """Return the reply's blocks, and the ids of the calls whose arguments cannot be used.

    A call gets a new id if it has none or repeats one, and empty arguments if its own were cut off
    or malformed. Anything that the APIs accept is left unchanged.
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
    """If the API switched models in mid-reply, drop the first model's thinking and calls."""
    handoff = max((n for n, b in enumerate(blocks) if b.get("type") == "fallback"), default=0)
    return [b for n, b in enumerate(blocks) if n >= handoff or b.get("type") not in _DECLINED]


def _unwrap(call: ToolUse) -> ToolUse:
    """Turn a `CallTool` call into a call to the tool it names, which rules and hooks then see."""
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
