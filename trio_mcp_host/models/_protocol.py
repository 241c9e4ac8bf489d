"""This module defines what the agent loop sends to a model, and what it expects back."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Annotated, Any, Protocol, TypeAlias

import attrs

from .._marks import Holds

OnEvent: TypeAlias = Annotated[Callable[[dict[str, Any]], Awaitable[None]], Holds.CALLBACK]


@attrs.frozen(kw_only=True)
class ModelRequest:
    """Everything that a model needs to produce its next reply.

    A model of your own needs only `system`, `messages` and `tools`, and may ignore the rest.

    Attributes:
        system: The system prompt, which may be empty.
        messages: The conversation so far, in the shape of Anthropic's Messages API.
        tools: Every tool that the conversation has been given, the newest last. Each has a `name`,
            a `description` and an `input_schema`.
        deferred: The names of those `tools` that the conversation did not start with. This and the
            next two fields are for APIs that have a form of their own for such tools. A deferred
            tool that neither of those fields names was called without a search, and need not be
            sent.
        references: For the id of each `ToolSearch` call that found something, the names it found.
        additions: For the index of a user message, the names of the tools that arrived with it.
        prefix_id: Identifies a series of requests in which each extends the one before: `system` is
            the same, and tools and content are only added at the end.
        thinking, effort, betas: The values of the `AgentOptions` with these names.
        server_tools: Tools that the API runs itself, for a call of `WebSearch` or `WebFetch`. Such
            a request has no other tools, and is not part of a conversation.
    """

    system: str
    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] = ()
    deferred: frozenset[str] = frozenset()
    references: Mapping[str, Sequence[str]] = attrs.field(factory=dict)
    additions: Mapping[int, Sequence[str]] = attrs.field(factory=dict)
    prefix_id: str = ""
    thinking: Mapping[str, Any] | None = None
    effort: str | None = None
    betas: Sequence[str] = ()
    server_tools: Sequence[Mapping[str, Any]] = ()


@attrs.frozen(kw_only=True)
class ModelReply:
    """One reply of a model, in the shapes of Anthropic's Messages API.

    Attributes:
        content: The content blocks, such as `text`, `thinking` and `tool_use`. A `tool_use` block
            has `None` as its `input` if the arguments were cut off or are not a JSON object. Such a
            call is never run.
        stop_reason: Why the model stopped. `end_turn`, `stop_sequence`, `tool_use` and `None` mean
            that the reply is complete. `max_tokens`, `pause_turn`, `refusal` and
            `model_context_window_exceeded` are understood too. A reply with any other reason is
            discarded and asked for again.
        model: The name of the model that answered, if the API gave it.
        usage: The token counts: `input_tokens`, `output_tokens`, `cache_read_input_tokens` and
            `cache_creation_input_tokens`. Cached tokens are not part of `input_tokens`, and
            reasoning is part of `output_tokens`. Without counts, the cost is unknown.
        id: The API's id for the reply.
        stop_details: What the API said about a refusal.
    """

    content: Sequence[Mapping[str, Any]]
    stop_reason: str | None = "end_turn"
    model: str = ""
    usage: Mapping[str, Any] = attrs.field(factory=dict)
    id: str | None = None
    stop_details: Mapping[str, Any] | None = None


class Model(Protocol):
    """An object that can produce the next reply in a conversation.

    Only `reply` is required. The agent also reads these attributes, if they exist.

    Attributes:
        name: The model's name, which is reported in messages and used to look up its price.
        context_window: The most tokens that the model can read, which decides when to compact.
        fixed_tools: If true, `ModelRequest.tools` never grows. Tools that come later are described
            in the messages, and called through the tool `CallTool`.
        server_tools: Which of `web_search` and `web_fetch` the model's API can run.
    """

    async def reply(self, request: ModelRequest, on_event: OnEvent | None = None) -> ModelReply:
        """Produce the next assistant message.

        Args:
            request: The conversation so far, and the tools.
            on_event: If given, await it with each Messages API stream event as the reply is
                generated. A model that does not stream may ignore it.

        Raises:
            ModelError: There is no reply. Its `kind` decides what the agent tries next.
        """
