"""The models that an agent can talk to, and the protocol for bringing your own."""

import importlib
from typing import TYPE_CHECKING

from ._anthropic import AnthropicModel
from ._prices import Price
from ._protocol import Model, ModelReply, ModelRequest

if TYPE_CHECKING:
    from ._openai import OpenAIModel, OpenAIResponsesModel
else:
    # Every query imports this package, and most never use OpenAI's two APIs.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("._openai", __name__), name)

    def __dir__():
        return [*__all__]


__all__ = [
    "AnthropicModel",
    "Model",
    "ModelReply",
    "ModelRequest",
    "OpenAIModel",
    "OpenAIResponsesModel",
    "Price",
]
