"""A prompt and its requests to a model, as OpenTelemetry's GenAI conventions describe them."""

from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any

from .. import _telemetry as telemetry
from ..models import Model, ModelReply, ModelRequest
from ..models._client import Client
from ..models._protocol import OnEvent
from .conversation import Conversation, name_of_model
from .messages import ResultMessage

if TYPE_CHECKING:
    from opentelemetry.context import Context


async def traced_prompt(
    conversation: Conversation,
    parent: "Context | None",
    run: Callable[[], Awaitable[ResultMessage]],
) -> ResultMessage:
    if not telemetry.is_on():
        return await run()
    attributes = _attributes("invoke_agent", conversation, conversation.model)
    with telemetry.Operation(
        "invoke_agent", attributes, metric="gen_ai.invoke_agent.duration", parent=parent
    ) as prompt:
        result = await run()
        prompt.attributes |= _outcome(result.usage or {}, result.stop_reason)
        if result.is_error:
            prompt.attributes["error.type"] = result.terminal_reason or result.subtype
        return result


async def traced_reply(
    conversation: Conversation, model: Model, request: ModelRequest, on_event: OnEvent | None
) -> ModelReply:
    """A client's retries are all within the one span."""
    if not telemetry.is_on():
        return await model.reply(request, on_event)
    attributes = _attributes("chat", conversation, model)
    if isinstance(model, Client):
        attributes |= {"gen_ai.request.stream": True, **telemetry.address_of(model._url)}
    with telemetry.Operation(
        f"chat {name_of_model(model)}",
        attributes,
        metric="gen_ai.client.operation.duration",
        is_client=True,
    ) as chat:
        reply = await model.reply(request, on_event)
        chat.attributes |= _outcome(reply.usage, reply.stop_reason)
        chat.attributes["gen_ai.response.id"] = reply.id
        chat.attributes["gen_ai.response.model"] = reply.model or None
        for kind in ("input", "output"):
            if (count := chat.attributes[f"gen_ai.usage.{kind}_tokens"]) is not None:
                about = chat.attributes | {"gen_ai.token.type": kind}
                telemetry.record("gen_ai.client.token.usage", count, about)
        return reply


def _attributes(operation: str, conversation: Conversation, model: Model) -> dict[str, Any]:
    # The API that is spoken counts, whichever service answers.
    provider = model._PACKAGE if isinstance(model, Client) else "custom"
    return {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": provider,
        "gen_ai.request.model": name_of_model(model),
        "gen_ai.conversation.id": conversation.session_id,
    }


def _outcome(usage: Mapping[str, Any], stop_reason: str | None) -> dict[str, Any]:
    counts = {key: count for key, count in usage.items() if type(count) is int}
    read, written = map(counts.get, ("cache_read_input_tokens", "cache_creation_input_tokens"))
    # The conventions count cached tokens as input. The Messages API does not.
    if (total := counts.get("input_tokens")) is not None:
        total += (read or 0) + (written or 0)
    return {
        "gen_ai.usage.input_tokens": total,
        "gen_ai.usage.cache_read.input_tokens": read,
        "gen_ai.usage.cache_creation.input_tokens": written,
        "gen_ai.usage.output_tokens": counts.get("output_tokens"),
        "gen_ai.response.finish_reasons": [stop_reason] if stop_reason else None,
    }
