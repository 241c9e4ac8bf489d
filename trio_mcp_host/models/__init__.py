"""This package has the clients for model APIs, and the protocol for a model of your own.

`AnthropicModel`, `OpenAIResponsesModel` and `OpenAIModel` each speak one API. All three take a
`ModelRequest` and return a `ModelReply`, whose contents have the shapes of Anthropic's Messages
API. Any object that follows `Model` can take their place.
"""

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
