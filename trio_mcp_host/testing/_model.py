"""A model that says what it is told to."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import trio

from .._errors import ModelError
from ..models import ModelReply, ModelRequest
from ..models._protocol import OnEvent

_Part: TypeAlias = str | Mapping[str, Any]
_Reply: TypeAlias = _Part | Sequence[_Part] | ModelReply | Exception
Turn: TypeAlias = _Reply | Callable[[ModelRequest], _Reply]


def tool_call(name: str, /, **arguments: Any) -> dict[str, Any]:
    """A call, for a `ScriptedModel` to make."""
    return {"type": "tool_use", "name": name, "input": arguments}


class ScriptedModel:
    """Gives `turns` one after another, each after `delay` seconds, and keeps the `requests`.

    A turn is text, a `tool_call`, a list of those, a whole `ModelReply`, an exception to raise, or
    a function from the request to any of these.
    """

    name = "scripted"

    def __init__(self, turns: Iterable[Turn], *, delay: float = 0) -> None:
        self.requests: list[ModelRequest] = []
        self._turns = iter(turns)
        self._delay = delay

    async def reply(self, request: ModelRequest, on_event: OnEvent | None = None) -> ModelReply:
        self.requests.append(request)
        number = len(self.requests)
        await trio.sleep(self._delay)
        turn = next(self._turns, ModelError(f"the script has no turn {number}"))
        if callable(turn):
            turn = turn(request)
        if isinstance(turn, Exception):
            raise turn
        reply = turn if isinstance(turn, ModelReply) else _reply(turn, number)
        if on_event:
            for index, block in enumerate(reply.content):
                if block["type"] == "text":
                    delta = {"type": "text_delta", "text": block["text"]}
                    await on_event({"type": "content_block_delta", "index": index, "delta": delta})
        return reply


def _reply(turn: _Part | Sequence[_Part], number: int) -> ModelReply:
    blocks = []
    for index, part in enumerate([turn] if isinstance(turn, str | Mapping) else turn):
        block = {"type": "text", "text": part} if isinstance(part, str) else dict(part)
        if block["type"] == "tool_use":
            block.setdefault("id", f"call_{number}_{index}")
        blocks.append(block)
    calls = any(block["type"] == "tool_use" for block in blocks)
    return ModelReply(content=blocks, stop_reason="tool_use" if calls else "end_turn")
