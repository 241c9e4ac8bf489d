"""This module records spans and metrics for a prompt and for its requests to a model.

The names and attributes are those of OpenTelemetry's GenAI conventions.
"""

import collections
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any

from .. import _telemetry as telemetry
from ..models import Model, ModelReply, ModelRequest
from ..models._client import ModelClient, on_broken_reply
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
    """Await `run` within an `invoke_agent` span, whose parent is in the context `parent`."""
    if not telemetry.is_on():
        return await run()
    attributes = _attributes("invoke_agent", conversation, conversation.model)
    name = "invoke_agent"
    if agent := conversation.agent_fields:
        name += f" {agent['agent_type']}"
        attributes |= {
            "gen_ai.agent.name": agent["agent_type"],
            "gen_ai.agent.id": agent["agent_id"],
        }
    with telemetry.Operation(
        name, attributes, metric="gen_ai.invoke_agent.duration", parent=parent
    ) as prompt:
        result = await run()
        prompt.attributes |= _outcome(_tokens(result.usage or {}), result.stop_reason)
        if result.is_error:
            prompt.attributes["error.type"] = result.terminal_reason or result.subtype
        return result


async def traced_reply(
    conversation: Conversation, model: Model, request: ModelRequest, on_event: OnEvent | None
) -> ModelReply:
    """Ask the model within a `chat` span, which covers all of its client's retries."""
    if not telemetry.is_on():
        return await model.reply(request, on_event)
    attributes = _attributes("chat", conversation, model)
    if isinstance(model, ModelClient):
        attributes |= {"gen_ai.request.stream": True, **telemetry.address_of(model._url)}
    used: collections.Counter[str] = collections.Counter()
    charge = on_broken_reply.get()

    # A reply that broke off is retried by the client, but its tokens were still used.
    async def count_broken(reply: ModelReply) -> None:
        used.update(_tokens(reply.usage))
        if charge:
            await charge(reply)

    chat = telemetry.Operation(
        f"chat {name_of_model(model)}",
        attributes,
        metric="gen_ai.client.inference.duration",
        is_client=True,
    )
    token = on_broken_reply.set(count_broken)
    try:
        with chat:
            reply = await model.reply(request, on_event)
            used.update(_tokens(reply.usage))
            chat.attributes |= _outcome(used, reply.stop_reason)
            chat.attributes["gen_ai.response.id"] = reply.id
            chat.attributes["gen_ai.response.model"] = reply.model or None
            return reply
    finally:
        on_broken_reply.reset(token)
        _record_tokens(used, chat.attributes)


def _record_tokens(used: Mapping[str, int], attributes: telemetry.Attributes) -> None:
    """Record a request's tokens. As the conventions ask, a failed request with none records 0."""
    for kind in ("input_tokens", "output_tokens"):
        telemetry.record(f"gen_ai.client.inference.operation.{kind}", used.get(kind, 0), attributes)
    # A reply's usage does not tell the tokens of text from those of images.
    about = {**attributes, "error.type": None, "gen_ai.token.modality": "unknown"}
    for kind, count in used.items():
        if count > 0:
            telemetry.count_tokens(f"gen_ai.client.inference.usage.{kind}", count, about)


def _attributes(operation: str, conversation: Conversation, model: Model) -> dict[str, Any]:
    # The provider is named after the API, whichever service answers it.
    provider = model._PACKAGE if isinstance(model, ModelClient) else "custom"
    return {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": provider,
        "gen_ai.request.model": name_of_model(model),
        "gen_ai.conversation.id": conversation.session_id,
    }


def _outcome(used: Mapping[str, int], stop_reason: str | None) -> dict[str, Any]:
    return {
        **{f"gen_ai.usage.{kind}": count for kind, count in used.items()},
        "gen_ai.response.finish_reasons": [stop_reason] if stop_reason else None,
    }


def _tokens(usage: Mapping[str, Any]) -> dict[str, int]:
    """The token counts in `usage`, each under the last part of its name in the conventions."""
    counts = {key: count for key, count in usage.items() if type(count) is int}
    read, written = map(counts.get, ("cache_read_input_tokens", "cache_creation_input_tokens"))
    # The conventions count cached tokens as input. The Messages API does not.
    if (total := counts.get("input_tokens")) is not None:
        total += (read or 0) + (written or 0)
    named = {
        "input_tokens": total,
        "cache_read.input_tokens": read,
        "cache_write.input_tokens": written,
        "output_tokens": counts.get("output_tokens"),
    }
    return {kind: count for kind, count in named.items() if count is not None}
