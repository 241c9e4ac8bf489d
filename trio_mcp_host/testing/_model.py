"""A model for tests, which gives the replies that you wrote for it."""

import copy
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import trio

from .._errors import ModelError
from .._marks import runs_on_trio
from ..models import ModelReply, ModelRequest
from ..models._history import blocks_of
from ..models._protocol import OnEvent

_Part: TypeAlias = str | Mapping[str, Any]
_Reply: TypeAlias = _Part | Sequence[_Part] | ModelReply | Exception
Turn: TypeAlias = _Reply | Callable[[ModelRequest], _Reply]


def tool_call(name: str, /, **arguments: Any) -> dict[str, Any]:
    """Make a turn in which a `ScriptedModel` calls a tool.

    Args:
        name: The tool's full name, such as `mcp__shop__order`.
        **arguments: The tool's arguments.
    """
    return {"type": "tool_use", "name": name, "input": arguments}


@runs_on_trio
class ScriptedModel:
    """A model that gives your replies one after another, and records what it was sent.

    A request past the end of the script raises `ModelError`. Under `max_budget_usd` a turn costs
    nothing, unless it is a `ModelReply` with `usage`, and `prices` has an entry for `"scripted"`.

    Args:
        turns: The replies. Each is text, a `tool_call`, a list of those, a whole `ModelReply`, an
            exception to raise, or a function from the `ModelRequest` to any of these.
        delay: Seconds that each reply takes.
        append_only: Raise `AssertionError`, naming what changed, if a request does not extend the
            last request with the same `prefix_id`. Current Claude models refuse such a request, so
            use this if code of yours stands between the agent and the model.

    Attributes:
        requests: Every `ModelRequest` so far, in order.

    Example:
        model = ScriptedModel([tool_call("mcp__db__echo", text="hi"), "Done."])
        options = AgentOptions(model=model, mcp_servers={"db": FakeServer()})
    """

    name = "scripted"
    server_tools = ("web_search", "web_fetch")  # A call of `WebSearch` or `WebFetch` takes a turn.
    _is_free = True

    def __init__(
        self, turns: Iterable[Turn], *, delay: float = 0, append_only: bool = False
    ) -> None:
        self.requests: list[ModelRequest] = []
        self._turns = iter(turns)
        self._delay = delay
        self._append_only = append_only
        self._sent: dict[str, dict[str, list[Any]]] = {}

    async def reply(self, request: ModelRequest, on_event: OnEvent | None = None) -> ModelReply:
        """Record the request, and give the script's next turn.

        Args:
            request: What the agent sends.
            on_event: Awaited with one streaming event for each block of text.

        Raises:
            ModelError: The script has no more turns.
            AssertionError: With `append_only`, the request does not extend the last one.
        """
        self.requests.append(request)
        number = len(self.requests)
        if self._append_only and not request.server_tools:
            self._check_append_only(request, number)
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

    def _check_append_only(self, request: ModelRequest, number: int) -> None:
        parts = copy.deepcopy(_parts(request))
        for name, before in self._sent.get(request.prefix_id, {}).items():
            now = parts[name] if name in ("system", "open tools") else parts[name][: len(before)]
            for index, (old, new) in enumerate(itertools.zip_longest(before, now)):
                if old != new:
                    raise AssertionError(
                        f"request {number} does not extend the one before: "
                        f"item {index} of its {name} was {old!r}, and is {new!r}"
                    )
        self._sent[request.prefix_id] = parts


def _parts(request: ModelRequest) -> dict[str, list[Any]]:
    """Split a request into the lists that `append_only` compares.

    The system prompt and the open tools must not change. The other two lists may only grow.
    """
    return {
        "system": [request.system],
        "open tools": [tool for tool in request.tools if tool["name"] not in request.deferred],
        "later tools": [tool for tool in request.tools if tool["name"] in request.deferred],
        "content": [(m["role"], block) for m in request.messages for block in blocks_of(m)],
    }


def _reply(turn: _Part | Sequence[_Part], number: int) -> ModelReply:
    blocks = []
    for index, part in enumerate([turn] if isinstance(turn, str | Mapping) else turn):
        block = {"type": "text", "text": part} if isinstance(part, str) else dict(part)
        if block["type"] == "tool_use":
            block.setdefault("id", f"call_{number}_{index}")
        blocks.append(block)
    calls = any(block["type"] == "tool_use" for block in blocks)
    return ModelReply(content=blocks, stop_reason="tool_use" if calls else "end_turn")
