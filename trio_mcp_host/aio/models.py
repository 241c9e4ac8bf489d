"""The model clients of `trio_mcp_host.models`, with methods that can be awaited on asyncio.

Use these to call a client yourself, or to extend one. As an option, either kind will do.
"""

from .. import models as _trio
from ..models import Model, ModelReply, ModelRequest, Price
from ._forms import on_either_loop


@on_either_loop
class AnthropicModel(_trio.AnthropicModel):
    """A client for Anthropic's Messages API, whose `reply` can be awaited on asyncio.

    See `trio_mcp_host.models.AnthropicModel` for the arguments.

    Example:
        options = AgentOptions(model=AnthropicModel("sonnet", max_tokens=4096))
    """


@on_either_loop
class OpenAIModel(_trio.OpenAIModel):
    """A client for OpenAI's Chat Completions API, whose `reply` can be awaited on asyncio.

    See `trio_mcp_host.models.OpenAIModel` for the arguments.

    Example:
        options = AgentOptions(model=OpenAIModel("gpt-5", max_tokens=4096))
    """


@on_either_loop
class OpenAIResponsesModel(_trio.OpenAIResponsesModel):
    """A client for OpenAI's Responses API, whose `reply` can be awaited on asyncio.

    See `trio_mcp_host.models.OpenAIResponsesModel` for the arguments.

    Example:
        options = AgentOptions(model=OpenAIResponsesModel("gpt-5", max_tokens=4096))
    """


__all__ = [
    "AnthropicModel",
    "Model",
    "ModelReply",
    "ModelRequest",
    "OpenAIModel",
    "OpenAIResponsesModel",
    "Price",
]
