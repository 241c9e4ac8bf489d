"""The seam between the agent loop and a model."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import attrs

OnEvent: TypeAlias = Callable[[dict[str, Any]], Awaitable[None]]


@attrs.frozen(kw_only=True)
class ModelRequest:
    """One turn's input. `messages` and `tools` have the shapes of Anthropic's Messages API.

    The last two fields are for APIs with a native form of tool search; others ignore them.
    `deferred` names those of `tools` that the conversation did not start with, and `references`
    gives, for the id of each `ToolSearch` call that found something, the names that it found.
    """

    system: str
    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] = ()
    deferred: frozenset[str] = frozenset()
    references: Mapping[str, Sequence[str]] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class ModelReply:
    """One turn's output, with the Messages API's content blocks, stop reasons and usage keys.

    A `tool_use` block whose arguments were cut off, or are not a JSON object, has `None` as its
    `input`. It is never run.
    """

    content: Sequence[Mapping[str, Any]]
    stop_reason: str | None = "end_turn"
    model: str = ""
    usage: Mapping[str, Any] = attrs.field(factory=dict)
    id: str | None = None


class Model(Protocol):
    """Anything that can continue a conversation."""

    async def reply(self, request: ModelRequest, on_event: OnEvent | None = None) -> ModelReply:
        """Produce the next assistant message, or raise `ModelError`.

        If `on_event` is given, await it with each Messages API stream event along the way.
        """
